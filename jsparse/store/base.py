"""The weights that a run began from, which its deltas are written against and its exports take their types from."""

import contextlib
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from jsparse.atomic import atomic_write
from jsparse.config.run import RunConfig
from jsparse.io.delta import Base, fingerprint, read_delta
from jsparse.io.hub_files import with_commit
from jsparse.io.tensors import FLOAT_TYPES, Tensors
from jsparse.parallel import hosts
from jsparse.store.absolute_paths import anchored_source
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.sources import base_of, kind_of
from jsparse.store.steps import choose_step
from jsparse.store.weights import own_weights, run_weights
from jsparse.versions import UnknownVersion, check_version

VERSION = 2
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
    path, kind = Path(source).expanduser(), kind_of(source)
    if kind == "delta" and (delta := read_delta(path)):
        return delta.base._replace(name=anchored_source(base_of(delta, config.init.base)))
    if kind != "run":
        return _measured(with_commit(anchored_source(source)), own_weights(source, lambda _: None))
    step = choose_step(path, None, lambda _: None).step
    Checkpoints(path).pin(step)
    base = _measured(anchored_source(source), run_weights(path, step))._replace(step=step)
    with contextlib.suppress(
        ValueError
    ):  # A checkpoint's types are those of training, so a tuned run hands on its own.
        base = base._replace(types=read_base(path).types)
    return base


def _measured(name: str, tensors: Tensors) -> Base:
    """The base with its fingerprint and its types, from one pass over its tensors."""
    types = {}

    def read(key: str) -> np.ndarray:
        tensor = tensors[key]
        types[key] = tensor.dtype.name
        return tensor

    return Base(name, fingerprint(Tensors(tensors.shapes, read)), types=types)


def write_base(run: Path, base: Base | None) -> None:
    if base is None:  # An earlier start in this folder may have failed.
        return (run / BASE_FILE).unlink(missing_ok=True)
    with atomic_write(run / BASE_FILE) as file:
        file.write(json.dumps({"version": VERSION, **base._asdict()}, indent=2).encode() + b"\n")


def has_base(run: Path) -> bool:
    return (run / BASE_FILE).is_file()


def read_base(run: Path) -> Base:
    path = run / BASE_FILE
    if not has_base(run):
        raise ValueError(f"{run} has no {BASE_FILE}, so its base is not known; give another `format`")
    try:
        content = json.loads(path.read_bytes())
        check_version(path, content["version"], [1, VERSION])
        base = Base(str(content["name"]), content["fingerprint"], content.get("step"), dict(content.get("types", {})))
        if not set(base.types.values()) <= set(FLOAT_TYPES):
            raise ValueError("its types are misspelt")
        return base.checked()
    except UnknownVersion:
        raise
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged ({error}); copy it again") from None
