"""Text that is safe to show on a terminal."""

import re
import sys
from collections.abc import Callable

Log = Callable[[str], None]
"""A function that shows the user one message."""


class Verbatim(str):
    """A message that quotes a user's text, so that nothing in it is the name of a setting."""


def printable(text: str) -> str:
    """Escape control characters in `text`, other than line feeds and tabs.

    A file name's stray bytes are escaped too, and so are characters that the encoding of standard output lacks.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_size(size: float) -> str:
    """Write a number of bytes in MiB or GiB."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"
