"""The check of a stored file's format version."""

from collections.abc import Collection
from pathlib import Path


class UnknownVersion(ValueError):
    """The file is not damaged, so a reader that reports damage lets this pass."""


def check_version(path: Path, version: object, known: Collection[int]) -> int:
    """`version`, if it is one of the `known` ones. Anything but a whole number is damage, and a `TypeError`."""
    if type(version) is not int:
        raise TypeError("its version is not a whole number")
    if version not in known:
        readable = " and ".join(map(str, sorted(known)))
        raise UnknownVersion(f"{path} has version {version}, and this jsparse reads {readable}; upgrade jsparse")
    return version
