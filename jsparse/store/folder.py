"""A run's folder: what is in it, who may write to it, and the record of its settings."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import filelock

import jsparse
from jsparse import migrations
from jsparse.atomic import write_json
from jsparse.config.run import RunConfig
from jsparse.config.settings import flatten, kinds, typed, updated
from jsparse.data.hub import is_hub_name
from jsparse.data.in_memory import is_copy
from jsparse.data.sources import paths
from jsparse.data.sources.hub_datasets import is_address
from jsparse.data.tokenizers.loading import SAVED_FILE, Tokenizer
from jsparse.io.hub_model import ADAPTER_CONFIG, CONFIG
from jsparse.store.bases import BASE_FILE

RECORD, METRICS, CHECKPOINTS = paths.RUN_RECORD, paths.RUN_METRICS, paths.RUN_CHECKPOINTS
TENSORBOARD, WANDB, LOSS_PLOT, CHUNK_PLOT = "tensorboard", "wandb", "loss.png", "chunks.png"
COSTS, REFERENCE = "jsparse_costs.json", "jsparse_reference.npz"
LOCK = ".jsparse_run.lock"

_WRITTEN_BY_A_RUN = (METRICS, CHECKPOINTS, TENSORBOARD, LOSS_PLOT, CHUNK_PLOT, SAVED_FILE)
OWN_NAMES = (*_WRITTEN_BY_A_RUN, RECORD, BASE_FILE, COSTS, REFERENCE, WANDB, paths.RUN_TOKENS)


class RunRecord(NamedTuple):
    config: RunConfig
    data_fingerprint: str
    tokenizer_fingerprint: str
    objects: tuple[str, ...] = ()
    """The arguments that were Python objects, which no record can hold: `model`, `loss`, `optimizer` or `policy`."""
    model_fingerprint: str = ""
    """A hash of the names and shapes in a `model` that was an object."""
    earlier_readings: tuple[migrations.Reading, ...] = ()
    """The ways other than today's in which the run may have read its data. Only a migration gives any."""
    validation_fingerprint: str = ""
    """A hash of the validation data alone. Earlier releases stored none."""

    @property
    def objective(self) -> str:
        """The objective by which the run trains. Only that of a supervised run may be stored as `auto`."""
        return self.config.dataset.objective.replace("auto", "sft")


def is_run(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def saved_steps(folder: Path) -> list[int]:
    """Return the steps whose checkpoints were completed, oldest first."""
    names = (re.fullmatch(r"step_(\d{8,})", path.name) for path in (folder / CHECKPOINTS).glob("step_*"))
    return sorted(int(name[1]) for name in names if name)


def read_record(folder: Path) -> RunRecord:
    path = folder / RECORD
    if not is_run(folder):
        raise ValueError(f"{folder} is not a run, as it has no {RECORD}; give the `out` of jsparse train")
    with migrations.reporting_damage(path, "copy it again, or upgrade", "is damaged or from a newer jsparse"):
        content = migrations.RUN_RECORD.upgraded(json.loads(path.read_bytes()), path)
        return RunRecord(
            updated(RunConfig(), typed(content["settings"], kinds(RunConfig), path)),
            content["data_fingerprint"],
            content["tokenizer_fingerprint"],
            tuple(map(str, content.get("objects", ()))),
            content.get("model_fingerprint", ""),
            content.get("earlier_readings", ()),
            str(content.get("validation_fingerprint", "")),
        )


def write_record(folder: Path, record: RunRecord, tokenizer: Tokenizer | None) -> None:
    content = {
        "version": migrations.RUN_RECORD.version,
        "jsparse": jsparse.__version__,
        "settings": flatten(with_absolute_paths(record.config)),
        "data_fingerprint": record.data_fingerprint,
        "tokenizer_fingerprint": record.tokenizer_fingerprint,
        "objects": record.objects,
        "model_fingerprint": record.model_fingerprint,
        "validation_fingerprint": record.validation_fingerprint,
    }
    write_json(folder / RECORD, content)
    if tokenizer is not None:
        tokenizer.save(folder)


def with_absolute_paths(config: RunConfig) -> RunConfig:
    """Return `config` as it is stored, so that the run resumes from any working folder."""
    dataset, init = config.dataset, config.init
    changes = {
        "data": _absolute_data(dataset.data),
        "val_data": _absolute_data(dataset.val_data),
        "other_data": _absolute_data(config.reporting.other_data),
        "chat_template": dataset.chat_template and str(Path(dataset.chat_template).expanduser().absolute()),
        "init_from": init.init_from and absolute_source(init.init_from),
        "base": init.base and absolute_source(init.base),
    }
    return updated(config, changes)


def absolute_source(source: str | os.PathLike[str]) -> str:
    """Return a model's path as an absolute one. A name on the hub stays as it is."""
    name = os.fspath(source)
    return name if is_hub_name(name) else str(Path(name).expanduser().resolve())


def _absolute_data(patterns: Iterable[str]) -> tuple[str, ...]:
    here, absolute = str(Path.cwd()), []
    for pattern in patterns:
        name = pattern if os.path.lexists(pattern) else os.path.expanduser(pattern)  # noqa: PTH111
        if is_copy(Path(name)):  # Records that were given in memory have no lasting place, only a name.
            absolute.append(Path(name).name)
        elif is_address(name):
            absolute.append(name)
        else:
            absolute.append(str(Path(here if os.path.lexists(name) else glob.escape(here), name)))
    return tuple(absolute)


@contextlib.contextmanager
def claimed(folder: Path, *, resume: bool) -> Iterator[None]:
    """Hold the folder for one run. The lock is the operating system's, so it ends with the process."""
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(f"`out` {folder} is in use by a live run; stop that, or give another folder") from None
    except OSError as error:
        raise ValueError(f"`out` {folder}: {error.strerror}; give a folder that can be written") from None
    try:
        if not is_run(folder):
            if taken := [name for name in _WRITTEN_BY_A_RUN if (folder / name).exists()]:
                raise ValueError(f"`out` {folder} is not a run, and its {taken[0]} would be lost; give another folder")
            if any((folder / name).exists() for name in (CONFIG, ADAPTER_CONFIG)) and any(folder.glob("*.safetensors")):
                raise ValueError(f"`out` {folder} holds a model, which the run would hide; give another folder")
        elif not resume and _has_results(folder):
            raise ValueError(
                f"`out` {folder} holds a run; add `resume` to continue it or `overwrite` to replace it, "
                "or give another folder"
            )
        yield
    finally:
        lock.release()


def own_folder_check(out: Path) -> Callable[[], None]:
    """Return a check that `out` is still the folder just claimed, since a lock cannot keep it from being moved.

    The check knows the folder by its lock file. That is open while the run lives, so no other file can get its inode.
    """
    lock = out.absolute() / LOCK
    original = lock.stat()

    def check() -> None:
        try:
            is_own = os.path.samestat(lock.stat(), original)
        except (FileNotFoundError, NotADirectoryError):
            is_own = False
        if not is_own:
            raise ValueError(
                f"`out` {out} was moved, removed or replaced while the run was training, so the run has stopped; "
                "if it was moved, give its new place as `out`, with `resume`"
            )

    return check


def check_settings(folder: Path, config: RunConfig, objects: Collection[str], saved: RunRecord) -> None:
    """Refuse to resume a run with settings that would change what it learns."""
    for name in sorted(set(objects) ^ set(saved.objects)):
        was, advice = ("was", "give it again, from Python") if name in saved.objects else ("was not", "leave it out")
        raise ValueError(f"cannot resume {folder}, as its `{name}` {was} an object of your own; {advice}")
    if changed := differences(with_absolute_paths(config).fixed, saved.config.fixed):
        raise ValueError(f"cannot resume {folder} with {changed}; leave that out, or {_new_run(folder)}")


def check_data(folder: Path, record: RunRecord, saved: RunRecord) -> list[str]:
    """Refuse to resume a run on other data, or return a note if that is allowed."""
    now, before = (flatten(with_absolute_paths(one.config).dataset) for one in (record, saved))
    if record.tokenizer_fingerprint != saved.tokenizer_fingerprint:
        raise ValueError(
            f"cannot resume {folder} with `tokenizer` {now['tokenizer']}, as it was trained with another; leave it out"
        )
    if record.data_fingerprint == saved.data_fingerprint:
        return []
    if now.pop("allow_changed_data"):
        return ["the tokens are not those that the run was trained on so far, and it goes on with the new ones"]
    cause = differences(now, before)
    raise ValueError(
        f"cannot resume {folder} with {cause or 'the `data` files as they are now'}, as the tokens are not those it "
        f"was trained on; give the same data, go on with `allow_changed_data`, or {_new_run(folder)}"
    )


def differences(now: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    """Describe the settings of `now` that had other values `before`. The text is empty if there are none."""

    def shown(value: Any) -> str:
        if value in (None, ()):
            return "unset"
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def meaning(name: str, value: Any) -> Any:
        # Once the folder `models/base` is deleted, its spelling passes for a hub name.
        return Path(value).resolve() if name == "init_from" and value else value

    changed = [name for name in now if name in before and meaning(name, now[name]) != meaning(name, before[name])]
    return ", ".join(f"`{name}` {shown(now[name])} (it was {shown(before[name])})" for name in changed)


def _new_run(folder: Path) -> str:
    return f"start a new run with `init_from` {folder}" if saved_steps(folder) else "start a new run in another folder"


def _has_results(folder: Path) -> bool:
    """A run that failed before its first logged step has nothing to lose."""
    metrics = folder / METRICS
    return (metrics.exists() and metrics.stat().st_size > 0) or any((folder / CHECKPOINTS).glob("*"))
