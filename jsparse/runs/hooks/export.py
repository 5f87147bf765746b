"""Writing the Hugging Face folder of `export` when the run ends, and refusing beforehand what could not be written."""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from jsparse.atomic import workspace
from jsparse.io.delta import Base
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_export import check_replaceable
from jsparse.printable import Verbatim, format_size
from jsparse.runs.loop import Hook, Loop
from jsparse.store import folder
from jsparse.store.export import FORMAT_BY_ENDING, check_no_delta_needs, export
from jsparse.store.model_source import ModelSource
from jsparse.store.sources import FinishedRun, open_source


class Export(Hook):
    """Exports a finished run while its last checkpoint is being written. A failure is raised once that is on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_end(self, loop: Loop) -> None:
        if loop.abandoned or not loop.finished or loop.error is not None:
            return
        if not loop.curve.finite or loop.curve.is_broken(loop.step):
            return
        began, source = time.perf_counter(), _result(loop)
        loop.check_folder()
        try:
            done = export(source, self.path, "hf", lambda note: loop.log(f"note: {note}"))
        except (ValueError, OSError) as error:
            kind = ValueError if isinstance(error, ValueError) else OSError
            cause = str(error).replace("`path`", "`export`")
            loop.error = kind(f"the run is saved for jsparse export, but was not exported: {cause}")
            return
        seconds = time.perf_counter() - began
        loop.log(
            Verbatim(f"Exported {done.weights:,} weights of step {source.step:,} to {self.path} in {seconds:.1f} s")
        )


def _result(loop: Loop) -> ModelSource:
    """Return the model that the run stands for, in memory if it is that of the last step and this host has it all."""
    if loop.step == loop.start:
        return open_source(loop.out.absolute())
    best = loop.curve.best_of({*loop.checkpoints.steps(), loop.step}) or loop.step
    if best != loop.step:
        return FinishedRun(loop.out, best, None, loop.saver.in_base)
    arrays = loop.saver.last_arrays()
    if arrays is None:
        loop.saver.wait()
    return FinishedRun(loop.out, best, arrays, loop.saver.in_base)


def check_path(path: Path, out: Path, init_from: str | None) -> None:
    """Refuse a `path` that an export may not replace, or where it cannot write."""
    place, run = path.resolve(), out.resolve()
    if path.suffix.lower() in (*FORMAT_BY_ENDING, ".gguf"):
        raise ValueError(f"`export` writes a Hugging Face folder, and {path} names a file; give a folder's name")
    if run.is_relative_to(place) or any(place.is_relative_to(run / name) for name in folder.OWN_NAMES):
        raise ValueError(f"`export` {path} would replace files of the run in {out}; give another folder")
    if init_from is not None:
        _check_is_not(path, init_from)
    try:
        with _as_the_setting():
            check_replaceable(path)
        with workspace(path):
            pass
    except OSError as error:
        raise ValueError(f"`export` {path}: {error.strerror}; give a folder that can be written") from None


def check_model(loop: Loop, path: Path) -> None:
    """Refuse a run whose result could not be exported to `path`."""
    with _as_the_setting():
        family = hub_settings(loop.config.model)["model_type"]
    assert loop.job.tokenizer is not None
    loop.job.tokenizer.hub_files(family)
    if loop.start and not loop.finished and not all(map(loop.curve.covers, loop.checkpoints.steps())):
        raise ValueError(
            f"{loop.out} has lost rows of {folder.METRICS}, so its best step is not known; "
            "leave out `export`, and give jsparse export a `step`"
        )
    least, free = 2 * loop.job.parameters, shutil.disk_usage(path.resolve().parent).free
    if 0 < free < least:  # A mounted bucket may report no size at all.
        raise ValueError(
            f"`export` {path} takes at least {format_size(least)}, and its disk has {format_size(free)} free; "
            "make room, or give a folder on another disk"
        )


def check_bases(path: Path, base: Base | None) -> None:
    """Refuse a `path` that is the run's `base`, or holds the only copy of a base that deltas need."""
    if base is not None:
        _check_is_not(path, base.name)
    with _as_the_setting():
        check_no_delta_needs(path, base, None)


def _check_is_not(path: Path, base: str) -> None:
    if folder.absolute_source(base) == str(path.resolve()):
        raise ValueError(f"`export` {path} is the run's own base, which its deltas need; give another folder")


@contextlib.contextmanager
def _as_the_setting() -> Iterator[None]:
    """Reword a refusal of `jsparse export` for a run, whose setting is `export` and which has no `format`."""
    try:
        yield
    except ValueError as error:
        advice = "leave out `export`, and write a .safetensors file with jsparse export"
        raise ValueError(
            str(error).replace("`path`", "`export`").replace("give `format` safetensors", advice)
        ) from None
