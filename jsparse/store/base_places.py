"""Where this machine has the local bases of deltas.

A delta is made to be shared, so it names such a base only by its fingerprint and the last part of its path. The whole
path stays in the cache, under the fingerprint.
"""

import contextlib
import os
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.data.downloads import cache_folder
from jsparse.io.delta import Base, Delta

_LOCAL = "./"  # No name on the hub begins so.


def shareable(base: Base) -> Base:
    """`base` as a delta may name it. Its name is an absolute path, or a name on the hub."""
    path = Path(base.name)
    return base._replace(name=_LOCAL + path.name) if path.is_absolute() else base


def remember(base: Base) -> None:
    """Note where a local base lies. Without a cache that can be written, its deltas must be told."""
    if Path(base.name).is_absolute():
        with contextlib.suppress(OSError), atomic_write(_folder() / base.fingerprint) as file:
            file.write(os.fsencode(base.name))


def remembered() -> list[Base]:
    """The local bases for which deltas were written on this machine."""
    bases = []
    for path in _folder().glob("[0-9a-f]*"):
        with contextlib.suppress(OSError):
            bases.append(Base(os.fsdecode(path.read_bytes()), path.name))
    return bases


def find(delta: Delta) -> str:
    """The delta's base: where it was when the delta was written, else beside the delta, else in the working folder."""
    name = delta.base.name
    if not name.startswith(_LOCAL):
        return name
    places = [base.name for base in remembered() if base.fingerprint == delta.base.fingerprint]
    places.append(str(delta.file.path.absolute().parent / name))
    return next((place for place in places if Path(place).exists()), name)


def _folder() -> Path:
    return cache_folder() / "bases"
