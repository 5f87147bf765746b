"""The library's messages in the command line's words."""

import functools
import re
import sys

from jsparse.config.run import RunConfig
from jsparse.config.settings import kinds
from jsparse.printable import Verbatim, printable

# Flags that are no settings of a run. Only known names are respelt, since a message may quote a user's text.
_OTHER_FLAGS = """
    card chat config coordinator density export format generate lora min_p num_processes out overwrite plot predictions
    pretrain_rate pretrain_seconds process_id prompt recipes records repetition_penalty resume seconds seeds step
    target_share temperature top_k top_p tune
"""
# What stands in quotes is the user's text. A quote that was cut short ends at the semicolon before the advice.
_QUOTED_OR_SETTING = re.compile(r"""(?<![\w`])(?:'(?:(?!; )[^'\n])*'|"(?:(?!; )[^"\n])*")(?!\w)|`(\w+)`""")


def spelt(message: str) -> str:
    """`message` with each setting as its flag, and safe to show on a terminal."""
    if isinstance(message, Verbatim):
        return printable(message)
    return printable(
        _QUOTED_OR_SETTING.sub(lambda found: f"--{found[1]}" if found[1] in _flags() else found[0], message)
    )


def log(message: str) -> None:
    print(spelt(message), flush=True)


def log_aside(message: str) -> None:
    """Print on standard error, apart from the command's result."""
    print(spelt(message), file=sys.stderr)


def note(message: str) -> None:
    log_aside(f"note: {message}")


@functools.cache
def _flags() -> frozenset[str]:
    return frozenset([*kinds(RunConfig), *_OTHER_FLAGS.split()])
