"""Flags from dataclasses."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import tyro

Options = TypeVar("Options")


def parse(options: type[Options], argv: Sequence[str], *, prog: str, default: Any = tyro.MISSING_NONPROP) -> Options:
    """Fill `options` from flags. Nested dataclasses add no prefix, and `--n-layer` means `--n_layer`."""
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            config = (tyro.conf.OmitArgPrefixes,)
            return tyro.cli(options, args=argv, prog=prog, default=default, use_underscores=True, config=config)
    except SystemExit as stop:
        if not stop.code:
            raise
        # tyro draws a box around its message.
        raise ValueError(
            " ".join(re.sub(r"\x1b\[[\d;]*m|[\u2500-\u257f]", " ", complaint.getvalue()).split())
        ) from None


def fields_for(config: type[Options], options: Any, **others: Any) -> Options:
    """Build `config` from the fields of `options` that have its fields' names."""
    names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
    return config(**{name: getattr(options, name) for name in names if hasattr(options, name)} | others)
