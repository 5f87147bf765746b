"""The refusal to export over a base that deltas need. A base is known by its content, so it may have moved."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from jsparse.io.delta import Base, fingerprint
from jsparse.io.tensors import Tensors
from jsparse.store import base_places
from jsparse.store.base import read_base
from jsparse.store.weights import matching_weights, own_weights


def check_not_needed(path: Path, base: Base | None, tensors: Tensors) -> None:
    """Refuse to replace the export at `path` with other `tensors`, if it is the only known copy of a base.

    The bases are `base`, those that it descends from, and those of the deltas that were written on this machine.
    """
    known = [*_lineage(base), *base_places.remembered()]
    if not known or (present := _fingerprint_at(path)) is None:
        return
    needed = [candidate for candidate in known if candidate.fingerprint == present]
    if needed and not any(_lies_elsewhere(one, path) for one in needed) and fingerprint(tensors) != present:
        raise ValueError(f"`path` {path} holds a base that deltas need, as a run was tuned from it; give another name")


def _lineage(base: Base | None) -> Iterator[Base]:
    """`base`, and while that is a tuned run, its base in turn."""
    seen = set()
    with contextlib.suppress(ValueError, OSError):
        while base is not None and base.name not in seen:
            yield base
            seen.add(base.name)
            base = read_base(Path(base.name))


def _fingerprint_at(path: Path) -> str | None:
    try:
        return fingerprint(own_weights(path.absolute(), lambda _: None))
    except ValueError:  # What cannot be read serves no delta.
        return None


def _lies_elsewhere(base: Base, path: Path) -> bool:
    place = Path(base.name)
    if not place.is_absolute():  # The hub has it.
        return True
    try:
        return place.resolve() != path.resolve() and matching_weights(base) is not None
    except (ValueError, OSError):
        return False
