"""The weights that a run began from, by name and fingerprint, which a delta is written against."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.config.run import RunConfig
from jsparse.io.delta import Base, fingerprint, read_delta
from jsparse.parallel import hosts
from jsparse.runs.anchoring import anchored_source
from jsparse.runs.sources import kind_of
from jsparse.runs.weights import own_weights
from jsparse.versions import UnknownVersion, check_version

VERSION = 1
BASE_FILE = "jsparse_base.json"


@contextlib.contextmanager
def finding_base(config: RunConfig | None) -> Iterator[Future[Base | None]]:
    """The base of a run that is about to begin, which the first process reads in a thread while the caller goes on.

    Every process must call this, since they read a checkpoint together.
    """
    source = None if config is None else config.init.init_from
    together = source is not None and hosts.is_distributed() and kind_of(source) == "run"
    with ThreadPoolExecutor(1, "jsparse-base") as thread:
        base = thread.submit(_find_base, config if together or hosts.is_first() else None)
        if together:
            base.result()
        yield base
    base.result()


def _find_base(config: RunConfig | None) -> Base | None:
    """A run that begins from a delta shares its base, so deltas never form a chain."""
    if config is None or (source := config.init.init_from) is None:
        return None
    if kind_of(source) == "delta" and (delta := read_delta(Path(source).expanduser())):
        return delta.base._replace(name=anchored_source(config.init.base or delta.base.name))
    return Base(anchored_source(source), fingerprint(own_weights(source, lambda _: None)))


def write_base(run: Path, base: Base | None) -> None:
    if base is None:  # An earlier start in this folder may have failed.
        return (run / BASE_FILE).unlink(missing_ok=True)
    with atomic_write(run / BASE_FILE) as file:
        file.write(json.dumps({"version": VERSION, **base._asdict()}, indent=2).encode() + b"\n")


def read_base(run: Path) -> Base:
    if not (path := run / BASE_FILE).is_file():
        raise ValueError(f"{run} has no {BASE_FILE}, so its base is not known; give another `format`")
    try:
        content = json.loads(path.read_bytes())
        check_version(path, content["version"], [VERSION])
        return Base(str(content["name"]), content["fingerprint"])
    except UnknownVersion:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); copy it again") from None
