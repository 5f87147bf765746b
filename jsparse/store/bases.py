"""Where the base of a tuned model is: the weights that it began from, against which its deltas are written.

A run names its base in a file of its own. A delta is made to be shared, so it names a local base only by its
fingerprint and the last part of its path. Its whole paths stay in this machine's cache, under the fingerprint.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from jsparse import migrations
from jsparse.atomic import atomic_write, write_json
from jsparse.data.downloads import cache_folder
from jsparse.io.delta import Base
from jsparse.io.tensors import FLOAT_TYPES

BASE_FILE = "jsparse_base.json"

_LOCAL = "./"  # No name on the hub begins so.


def write_base(run: Path, base: Base | None) -> None:
    if base is None:  # An earlier start in this folder may have failed, and left its base.
        (run / BASE_FILE).unlink(missing_ok=True)
        return
    content = {"version": migrations.BASE_RECORD.version, **base._asdict()}
    write_json(run / BASE_FILE, content)


def read_base(run: Path) -> Base | None:
    """Return the base of a run, or `None` if it has none on record."""
    path = run / BASE_FILE
    if not path.is_file():
        return None
    with migrations.reporting_damage(path, "copy it again"):
        content = migrations.BASE_RECORD.upgraded(json.loads(path.read_bytes()), path)
        base = Base(str(content["name"]), content["fingerprint"], content["step"], dict(content["types"]))
        if not set(base.types.values()) <= set(FLOAT_TYPES):
            raise ValueError("its types are misspelt")
        return base.checked()


def lineage(base: Base | None) -> Iterator[Base]:
    """Yield `base`, and while that is a tuned run, its base in turn."""
    seen = set()
    with contextlib.suppress(ValueError, OSError):
        while base is not None and base.name not in seen:
            yield base
            seen.add(base.name)
            base = read_base(Path(base.name))


def shareable(base: Base) -> Base:
    """Return `base`, whose name is an absolute path or a name on the hub, as a delta may name it."""
    path = Path(base.name)
    return base._replace(name=_LOCAL + path.name) if path.is_absolute() else base


def remember(base: Base) -> None:
    """Add a place where a local base lies. If the cache cannot be written, users of what needs it must give `base`."""
    if Path(base.name).is_absolute():
        places = dict.fromkeys([base.name, *_places_of(base)])
        with contextlib.suppress(OSError), atomic_write(cache_folder() / "bases" / base.fingerprint) as file:
            file.write(b"\0".join(map(os.fsencode, places)))


def remembered() -> list[Base]:
    """Return the local bases of the deltas, adapters and LoRA runs that were written on this machine."""
    bases = []
    for path in (cache_folder() / "bases").glob("[0-9a-f]*"):
        with contextlib.suppress(OSError):
            bases += [Base(os.fsdecode(place), path.name) for place in path.read_bytes().split(b"\0")]
    return bases


def _places_of(base: Base) -> list[str]:
    """Return where these weights have been seen, the latest first."""
    return [known.name for known in remembered() if known.fingerprint == base.fingerprint]


def locate(base: Base, holder: Path) -> Base:
    """Find the local `base` of the delta, adapter or run at `holder`. The caller checks its fingerprint.

    It may be wherever it has been before, or beside it, or if it is `shareable` in the working folder.
    """
    path = Path(base.name)
    if not (path.is_absolute() or base.name.startswith(_LOCAL)):
        return base
    places = [base.name] if path.is_absolute() else []
    places += [*_places_of(base), str(holder.absolute().parent / path.name), base.name]
    return base._replace(name=next((place for place in places if Path(place).exists()), places[0]))
