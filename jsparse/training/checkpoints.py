"""Checkpoints on disk: named arrays in Orbax's format, under a manifest that holds every file's checksum.

A checkpoint is written as `step_N.partial` and renamed when it is complete. Older ones are removed only after that.
"""

import contextlib
import functools
import hashlib
import json
import logging
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jsparse.formats.atomic import atomic_write
from jsparse.parallel import hosts
from jsparse.training.run_folder import CHECKPOINTS

VERSION = 1
MANIFEST, ARRAYS = "jsparse_checkpoint.json", "arrays"


class Checkpoints:
    """Those of one run folder. With several processes, all call `write` and `read`, on a shared file system."""

    def __init__(self, run: Path) -> None:
        self.run, self.folder = run, run.resolve() / CHECKPOINTS

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def steps(self) -> list[int]:
        """Those that were completed, oldest first."""
        names = (re.fullmatch(r"step_(\d{8,})", path.name) for path in self.folder.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self, say: Callable[[str], None]) -> int | None:
        """The newest step whose files are sound, or `None` if none was ever completed."""
        steps = self.steps()
        for step in reversed(steps):
            if not (fault := self._fault(step)):
                return step
            say(f"the checkpoint of step {step} is damaged ({fault}), and is passed over")
        if steps:
            raise ValueError(f"every checkpoint in {self.folder} is damaged; copy one again, or delete them all")
        return None

    def clear_after(self, step: int) -> None:
        """Remove unfinished saves, and set aside the damaged checkpoints after `step`, which will be written anew."""
        for partial in self.folder.glob("step_*.partial"):
            shutil.rmtree(partial)
        for path in (self.path(later) for later in self.steps() if later > step):
            path.rename(path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))

    def write(self, step: int, arrays: Mapping[str, Any]) -> None:
        """It runs no collective on a device, so a thread may call it while training goes on."""
        partial = self.path(step).with_suffix(".partial")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _orbax() as checkpointer, _plainly_named(self.folder) as folder:
                stored = {name: array for name, array in arrays.items() if array.size}  # Orbax refuses an empty one.
                checkpointer.save(folder / partial.name / ARRAYS, stored)
            if hosts.is_first():
                files = sorted(path for path in partial.rglob("*") if path.is_file())
                sums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
                with atomic_write(partial / MANIFEST) as file:
                    file.write(json.dumps({"version": VERSION, "step": step, "sha256": sums}, indent=2).encode())
                partial.rename(self.path(step))
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            shutil.rmtree(partial, ignore_errors=True)
            cause = re.sub(r" \[\w[\w ]*='.*", "", str(error), flags=re.DOTALL)
            raise OSError(
                f"could not write {self.path(step)} ({cause}); earlier checkpoints are intact, "
                "so make room on the disk and add --resume"
            ) from error

    def prune(self, keep: int) -> None:
        for step in self.steps()[:-keep] if hosts.is_first() else []:
            shutil.rmtree(self.path(step).rename(self.path(step).with_suffix(".partial")))

    def read(self, step: int, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """The arrays that `wanted` describes: on their sharding where they have one, else in NumPy."""

        def how(like: Any) -> ocp.RestoreArgs:
            if getattr(like, "sharding", None) is None:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape)

        stored = {name: like for name, like in wanted.items() if like.size}
        request = ocp.args.PyTreeRestore(stored, {n: how(like) for n, like in stored.items()}, partial_restore=True)
        with _orbax() as checkpointer, _plainly_named(self.path(step)) as folder:
            found = checkpointer.metadata(folder / ARRAYS).item_metadata.tree
            if odd := [name for name, like in stored.items() if name not in found or found[name].shape != like.shape]:
                raise ValueError(
                    f"{self.path(step)} does not fit the settings of {self.run}, as its {odd[0]} is missing or has "
                    "another shape; restore the run's own files"
                )
            arrays = checkpointer.restore(folder / ARRAYS, request)
        return {name: arrays[name] if like.size else np.zeros(like.shape, like.dtype) for name, like in wanted.items()}

    def _fault(self, step: int) -> str | None:
        path = self.path(step)
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
            if (version := manifest["version"]) == VERSION:
                changed = (name for name, digest in manifest["sha256"].items() if _checksum(path / name) != digest)
                return next((f"{name} has changed" for name in changed), None)
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError, AttributeError):
            return f"{MANIFEST} cannot be read"
        raise ValueError(f"{path} has version {version}, and this jsparse reads {VERSION}; upgrade jsparse")


@contextlib.contextmanager
def _orbax() -> Iterator[ocp.Checkpointer]:
    _quieten_orbax()
    # Naming the processes makes Orbax wait for them through the coordinator, and not through the devices.
    everyone = set(range(jax.process_count())) if hosts.several() else None
    options = ocp.options.MultiprocessingOptions(active_processes=everyone)
    # Trained float32 values hardly compress.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=options)
    with contextlib.closing(ocp.Checkpointer(handler, multiprocessing_options=options)) as checkpointer:
        yield checkpointer


@functools.cache
def _quieten_orbax() -> None:
    """It logs the errors that it also raises, and after one, each write still under way prints a traceback."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else report(event)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """`folder`, or a link to it. Orbax takes a path for a glob: under `[a]` it saves, silently, what it cannot read."""
    if re.fullmatch(r"[\w/. -]+", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        (link := Path(temporary, folder.name)).symlink_to(folder)
        yield link


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
