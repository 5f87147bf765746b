"""Flags from dataclasses."""

from collections.abc import Sequence
from typing import TypeVar

import tyro

Options = TypeVar("Options")


def parse(options: type[Options], argv: Sequence[str], *, prog: str) -> Options:
    """Fill `options` from flags. Nested dataclasses add no prefix, and `--n-layer` means `--n_layer`."""
    return tyro.cli(options, args=argv, prog=prog, use_underscores=True, config=(tyro.conf.OmitArgPrefixes,))
