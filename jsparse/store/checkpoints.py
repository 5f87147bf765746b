"""Checkpoints on disk: named arrays in Orbax's format, under a manifest that holds every file's checksum.

A checkpoint is written as `step_N.partial` and renamed when all of it is on the disk. Older ones go only after that.
Frozen arrays may lie apart, in files that a run's checkpoints share as hard links, so each folder is still complete.
A LoRA run leaves out the weights that its base has, and the manifest names them.
"""

import contextlib
import ctypes
import errno
import hashlib
import json
import logging
import mmap
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jsparse import migrations
from jsparse.atomic import write_json
from jsparse.parallel import hosts
from jsparse.store.folder import CHECKPOINTS, METRICS, saved_steps


@contextlib.contextmanager
def _logging_left_alone() -> Iterator[None]:
    """Orbax logs through absl, even on import, and absl gives the root logger a handler for good if it finds none.

    So one stands in meanwhile. Unless the program has its own, it prints warnings as Python does without any, but not
    Orbax's, which repeat the errors that it raises.
    """
    stand_in = logging.StreamHandler()
    stand_in.setLevel(logging.WARNING)
    stand_in.addFilter(lambda record: record.name != "absl" and logging.root.handlers[:1] == [stand_in])
    logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


with _logging_left_alone():
    import orbax.checkpoint as ocp

MANIFEST, ARRAYS, FROZEN = "jsparse_checkpoint.json", "arrays", "frozen"
PIN = "jsparse_keep"

_MIN_FILE_BYTES = _MIN_SHARED_BYTES = 64 << 20
_THREADS = min(8, max(1, (os.cpu_count() or 1) // 2))  # The training loop needs a core too.
_READ_BYTES = 4 << 20  # Each read takes the GIL back from the training loop, so they are few.


class Checkpoints:
    """The checkpoints of one run. With several processes, all call `write` and `read`, on a shared file system.

    `check_own` is called before anything is written or removed, and raises if the folder is no longer this run's.
    """

    def __init__(self, run: Path, check_own: Callable[[], None] = lambda: None) -> None:
        self.run, self.folder, self._check_own = run, run.resolve() / CHECKPOINTS, check_own
        self._latest, self._frozen_sums = "", dict[str, str]()
        """The name of the checkpoint that this object wrote last, and the checksums of its frozen arrays' files."""

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step:08d}"

    def steps(self) -> list[int]:
        return saved_steps(self.folder.parent)

    def newest(self, log: Callable[[str], None]) -> int | None:
        """Return the newest step whose files are sound, or `None` if no checkpoint was ever completed."""
        steps = self.steps()
        for step in reversed(steps):
            fault = self.fault(step)
            if not fault:
                return step
            log(f"the checkpoint of step {step} is damaged ({fault}), and is passed over")
        if steps:
            raise ValueError(f"every checkpoint in {self.folder} is damaged; copy one again, or delete them all")
        return None

    def clear_after(self, step: int) -> None:
        """Remove unfinished saves, and set aside the damaged checkpoints after `step`, which will be written anew."""
        self._check_own()
        for partial in self.folder.glob("step_*.partial"):
            shutil.rmtree(partial)
        for path in (self.path(later) for later in self.steps() if later > step):
            path.rename(path.with_suffix(f".damaged-{uuid.uuid4().hex[:8]}"))

    def write(
        self, step: int, arrays: Mapping[str, Any], frozen: Collection[str] = (), in_base: Collection[str] = ()
    ) -> None:
        """Write a checkpoint. This runs no collective on a device, so a thread may call it while training goes on.

        NumPy arrays are written from where they lie, and must not change meanwhile. The arrays named in `frozen` must
        be the same in every call. If they are most of a large checkpoint, a single process writes them only once.
        `in_base` names the model's weights that are not among `arrays`.
        """
        stored = {name: array for name, array in arrays.items() if array.size}  # Orbax refuses an empty one.
        shared = {name: array for name, array in stored.items() if name in frozen}
        if hosts.is_distributed() or _size(shared) < max(_MIN_SHARED_BYTES, _size(stored) / 2):
            shared = {}
        self._check_own()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _wherever_it_goes(self.folder) as held, _plainly_named(held) as folder:
                own = {name: stored[name] for name in stored if name not in shared}
                self._write_into(folder, step, own, shared, in_base)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            self._check_own()
            intact = "earlier checkpoints are intact, so " if self.steps() else ""
            raise OSError(
                f"{_cause(error)}: could not write {self.path(step)}; {intact}make room on the disk and add `resume`"
            ) from error
        _trim_heap()

    def _write_into(
        self, folder: Path, step: int, arrays: Mapping[str, Any], shared: Mapping[str, Any], in_base: Collection[str]
    ) -> None:
        partial = folder / f"{self.path(step).name}.partial"
        try:
            _save(partial / ARRAYS, arrays)
            linked = self._link_frozen(partial) if shared else {}
            if shared and not linked:
                _save(partial / FROZEN, shared)
            if hosts.is_first():
                self._complete(step, partial, linked, in_base)
        except (OSError, ValueError):
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def _link_frozen(self, partial: Path) -> dict[str, str]:
        """Link the frozen arrays of the checkpoint before into `partial`, and return the checksums of their files.

        It links none if they are gone or damaged, or if the file system has no hard links.
        """
        with contextlib.suppress(OSError):
            for name in self._frozen_sums:
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(partial.parent / self._latest / name, partial / name)
            if _checksums(partial, self._frozen_sums) == self._frozen_sums:
                return self._frozen_sums
        shutil.rmtree(partial / FROZEN, ignore_errors=True)
        return {}

    def pin(self, step: int) -> None:
        """Keep this checkpoint for good, as it is another run's base. A run that may only be read stays as it is."""
        with contextlib.suppress(OSError):
            (self.path(step) / PIN).touch()

    def prune(self, kept: Callable[[list[int]], Collection[int]]) -> None:
        """Remove all but `kept(steps)` and those that are pinned."""
        steps = self.steps()
        if not steps or not hosts.is_first():
            return
        for step in sorted(set(steps).difference(kept(steps))):
            self._check_own()
            if not (self.path(step) / PIN).exists():
                shutil.rmtree(self.path(step).rename(self.path(step).with_suffix(".partial")))

    def read(self, step: int, wanted: Mapping[str, Any], optional: Collection[str] = ()) -> dict[str, Any]:
        """Return the arrays that `wanted` describes: on their sharding where they have one, else in NumPy.

        Those that are `optional` and not stored are left out. A process can read alone if it wants only NumPy arrays.
        """
        alone = all(getattr(like, "sharding", None) is None for like in wanted.values())
        with _plainly_named(self.path(step)) as folder:
            parts = [folder / ARRAYS, folder / FROZEN] if (folder / FROZEN).is_dir() else [folder / ARRAYS]
            listings = {part: _listing(part, alone=alone) for part in parts}
            found = {name: array for listing in listings.values() for name, array in listing.items()}
            wanted = {name: like for name, like in wanted.items() if name in found or name not in optional}
            stored = {name: like for name, like in wanted.items() if like.size}
            if odd := [name for name, like in stored.items() if name not in found or found[name].shape != like.shape]:
                raise ValueError(
                    f"{self.path(step)} does not fit the settings of {self.run}, as its {odd[0]} is missing or has "
                    "another shape; restore the run's own files"
                )
            arrays: dict[str, Any] = {}
            for part, listing in listings.items():
                if here := {name: like for name, like in stored.items() if name in listing}:
                    arrays |= _restore(part, here, alone=alone)
        return {name: arrays[name] if like.size else np.zeros(like.shape, like.dtype) for name, like in wanted.items()}

    def _complete(self, step: int, partial: Path, linked: Mapping[str, str], in_base: Collection[str]) -> None:
        """Add the manifest, and rename. TensorStore flushes its files, but Orbax neither its metadata nor folders."""
        paths = sorted(partial.rglob("*"))
        names = [path.relative_to(partial).as_posix() for path in paths if path.is_file()]
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(_flush, paths))
        sums = _checksums(partial, [name for name in names if name not in linked]) | dict(linked)
        manifest = {"version": migrations.CHECKPOINT.version, "step": step, "sha256": sums}
        write_json(partial / MANIFEST, manifest | ({"in_base": sorted(in_base)} if in_base else {}))
        _flush(partial)
        if (self.run / METRICS).exists():  # It says which checkpoint is the best.
            _flush(self.run / METRICS)
        partial.rename(partial.with_suffix(""))
        _flush(partial.parent)
        _flush(partial.parent / "..")
        self._latest = partial.stem
        self._frozen_sums = {name: digest for name, digest in sums.items() if name.startswith(f"{FROZEN}/")}

    def in_base(self, step: int) -> frozenset[str]:
        """Return the names of the weights that a sound checkpoint leaves to the run's base."""
        path = self.path(step) / MANIFEST
        with migrations.reporting_damage(path, "copy it again"):
            return frozenset(json.loads(path.read_bytes()).get("in_base", ()))

    def fault(self, step: int) -> str | None:
        """Say what is damaged, if anything. This reads every file."""
        path = self.path(step)
        try:
            sums = migrations.CHECKPOINT.upgraded(json.loads((path / MANIFEST).read_bytes()), path)["sha256"]
            found = _checksums(path, sums)
            return next((f"{name} has changed" for name, digest in sums.items() if found[name] != digest), None)
        except migrations.UnknownVersion:
            raise
        except FileNotFoundError as error:
            return f"{Path(error.filename).name} is missing"
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return f"{MANIFEST} cannot be read"


def _size(arrays: Mapping[str, Any]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _save(folder: Path, arrays: Mapping[str, Any]) -> None:
    # Many files are written and hashed side by side. But Orbax cuts an array that is larger than a file by the
    # divisors of its shape, which for a prime number of rows is into single rows.
    file_bytes = max([_MIN_FILE_BYTES, *(array.nbytes for array in arrays.values())])
    request = ocp.args.PyTreeSave(dict(arrays), ocdbt_target_data_file_size=file_bytes)
    _with_orbax(lambda checkpointer: checkpointer.save(folder, request))


def _listing(folder: Path, *, alone: bool) -> dict[str, Any]:
    """Return what is known of each array in `folder`, without reading it."""
    return _with_orbax(lambda checkpointer: checkpointer.metadata(folder), alone=alone).item_metadata.tree


def _restore(folder: Path, wanted: dict[str, Any], *, alone: bool) -> dict[str, Any]:
    def how(like: Any) -> ocp.RestoreArgs:
        if getattr(like, "sharding", None) is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape)

    request = ocp.args.PyTreeRestore(wanted, {name: how(like) for name, like in wanted.items()}, partial_restore=True)
    return _with_orbax(lambda checkpointer: checkpointer.restore(folder, request), alone=alone)


def _cause(error: Exception) -> str:
    """Return the operating system's words, which TensorStore buries among paths of its own."""
    if found := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(found[1]))
    return getattr(error, "strerror", None) or re.sub(r" \[\w[\w ]*='.*", "", str(error), flags=re.DOTALL)


def _with_orbax(action: Callable[[ocp.Checkpointer], Any], *, alone: bool = False) -> Any:
    """Run `action` in a thread of its own, since Orbax unsets or patches the event loop of the calling thread."""

    def act() -> Any:
        with contextlib.closing(_checkpointer(alone=alone)) as checkpointer:
            return action(checkpointer)

    with _logging_left_alone(), ThreadPoolExecutor(1, "jsparse-orbax") as thread:
        return thread.submit(act).result()


def _checkpointer(*, alone: bool) -> ocp.Checkpointer:
    # Naming the processes makes Orbax wait for them through the coordinator, and not through the devices.
    everyone = set(range(jax.process_count())) if hosts.is_distributed() else None
    options = ocp.options.MultiprocessingOptions(active_processes=everyone)
    if alone and hosts.is_distributed():
        own = jax.process_index()
        options = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handlers = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)),
        *((kind, ocp.type_handlers.get_type_handler(kind)) for kind in (np.number, jax.Array)),
    )
    # Trained float32 values hardly compress.
    handler = ocp.PyTreeCheckpointHandler(
        use_compression=False, multiprocessing_options=options, type_handler_registry=handlers
    )
    return ocp.Checkpointer(handler, multiprocessing_options=options)


@contextlib.contextmanager
def _wherever_it_goes(folder: Path) -> Iterator[Path]:
    """Yield a path that follows `folder` if that is moved, so that a long save cannot land in another run of its name.

    Only Linux has such paths. Elsewhere it is `folder`.
    """
    if sys.platform != "linux":
        yield folder
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        held = Path(f"/proc/self/fd/{descriptor}")
        yield held if held.is_dir() else folder
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yield `folder`, or a link to it. Orbax takes a path for a glob, and cannot read what it saved under `[a]`."""
    if re.fullmatch(r"[\w/. -]+", str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, folder.name)
        link.symlink_to(folder)
        yield link


def _checksums(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor(_THREADS) as threads:
        return dict(zip(names, threads.map(_checksum, map(folder.joinpath, names)), strict=True))


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    # From malloc, a freed buffer would stay at the top of its thread's arena, which not even `malloc_trim` gives back.
    # The threads of each save are new and land in other arenas, of which glibc has eight for each core.
    with path.open("rb", buffering=0) as file, mmap.mmap(-1, _READ_BYTES) as pages, memoryview(pages) as buffer:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.hexdigest()


def _trim_heap() -> None:
    """Give back the pages that TensorStore's many threads have freed. glibc would keep more of them with each save."""
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "malloc_trim"):  # musl has none.
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))


def _flush(path: Path) -> None:
    """Make a file, or the names in a folder, outlast a power cut."""
    if os.name != "posix":  # Windows flushes only what is open for writing.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot flush a folder.
            raise
    finally:
        os.close(descriptor)
