"""Checkpoints as files: where they can lie, which one is chosen, and when a copy of the state is made."""

import errno
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Full
from jsparse.config.training import Execution, Optimizer
from jsparse.store.checkpoints import MANIFEST, Checkpoints
from jsparse.store.saver import Saver
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer


def written(run, *steps):
    checkpoints = Checkpoints(run)
    for step in steps:
        checkpoints.write(step, {"a.b": np.arange(2000.0) + step, "empty": np.zeros(0)})
    return checkpoints


@pytest.mark.parametrize("name", ["run [1]", "a\\b", "$(x) *?#%20é"])
def test_a_checkpoint_reads_back_under_any_folder_name(tmp_path, name):
    arrays = written(tmp_path / name, 3).read(3, {"a.b": np.zeros(2000), "empty": np.zeros(0)})
    np.testing.assert_array_equal(arrays["a.b"], np.arange(3, 2003))
    assert arrays["empty"].shape == (0,)


@pytest.mark.parametrize("saved_as", [np.asarray, jnp.asarray])
def test_bfloat16_arrays_come_back_as_they_were_stored(tmp_path, saved_as):
    values = np.random.default_rng(0).normal(size=(3, 5)).astype(jnp.bfloat16)
    (checkpoints := Checkpoints(tmp_path)).write(1, {"w": saved_as(values)})
    for like in (values, jnp.asarray(values), jax.ShapeDtypeStruct(values.shape, np.float32)):
        found = checkpoints.read(1, {"w": like})["w"]
        assert (found.dtype, found.tobytes()) == (jnp.bfloat16, values.tobytes())


def test_a_save_allocates_no_large_buffer_and_its_manifest_holds_plain_sha256(tmp_path):
    checkpoints, array = written(tmp_path, 1), np.arange(5_000_001.0)
    tracemalloc.start()
    checkpoints.write(2, {"a": array})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20  # Neither a copy of the array nor the buffer that a file is hashed through.
    folder = checkpoints.path(2)
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    sums = {path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    assert json.loads((folder / MANIFEST).read_text())["sha256"] == sums


def test_all_of_a_checkpoint_is_flushed_before_it_gets_its_name_and_the_name_before_the_save_ends(
    tmp_path, monkeypatch
):
    flushed, final = set(), Checkpoints(tmp_path).path(1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed.add((os.fstat(descriptor).st_ino, final.exists())))
    written(tmp_path, 1)
    assert flushed >= {(path.stat().st_ino, False) for path in (final, *final.rglob("*"))}
    assert flushed >= {(path.stat().st_ino, True) for path in (final.parent, tmp_path)}


def test_a_checkpoint_that_cannot_be_flushed_is_not_counted(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpoints = written(tmp_path, 1)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"^No space left[^;]*; make room"):  # No earlier one is promised.
        written(tmp_path / "first", 1)
    with pytest.raises(OSError, match=r"No space left.*earlier checkpoints are intact"):
        written(tmp_path, 2)
    assert list(checkpoints.folder.iterdir()) == [checkpoints.path(1)]


def test_any_file_that_is_cut_off_or_missing_makes_the_one_before_the_newest(tmp_path):
    checkpoints = written(tmp_path, 9, 10)
    files = [path for path in checkpoints.path(10).rglob("*") if path.is_file()]
    assert len(files) > 4
    for path in files:
        content, said = path.read_bytes(), []
        path.write_bytes(content[: len(content) // 2])
        assert checkpoints.newest(said.append) == 9
        path.unlink()
        assert checkpoints.newest(said.append) == 9
        path.write_bytes(content)
        assert checkpoints.newest(said.append) == 10
        assert [path.name in line for line in said] == [True, True]


@pytest.fixture
def save_with_frozen(tmp_path, monkeypatch):
    """It saves a step, checks that all of it reads back, and returns the inodes of its frozen arrays' files."""
    monkeypatch.setattr("jsparse.store.checkpoints._MIN_SHARED_BYTES", 1)
    checkpoints = Checkpoints(tmp_path)

    def save(step):
        arrays = {"frozen": np.arange(2000.0), "trained": np.arange(9.0) + step}
        checkpoints.write(step, arrays, ["frozen"])
        assert checkpoints.fault(step) is None
        np.testing.assert_equal(checkpoints.read(step, arrays), arrays)
        return {path: path.stat().st_ino for path in checkpoints.path(step).glob("frozen/**/*") if path.is_file()}

    return save


def test_frozen_arrays_are_written_once_and_outlive_the_checkpoint_that_wrote_them(save_with_frozen, tmp_path):
    first, second = save_with_frozen(1), save_with_frozen(2)
    Checkpoints(tmp_path).prune(lambda steps: [2])
    assert set(first.values()) == set(second.values()) == set(save_with_frozen(3).values()) != set()
    max(second, key=lambda path: path.stat().st_size).write_bytes(b"damage")
    assert "has changed" in Checkpoints(tmp_path).fault(3)


@pytest.mark.parametrize("trouble", ["damaged", "removed", "no links"])
def test_frozen_arrays_that_cannot_be_shared_are_written_anew(save_with_frozen, tmp_path, monkeypatch, trouble):
    def refuse(source, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    first = save_with_frozen(1)
    if trouble == "damaged":
        max(first, key=lambda path: path.stat().st_size).write_bytes(b"damage")
    elif trouble == "removed":
        shutil.rmtree(Checkpoints(tmp_path).path(1))
    else:
        monkeypatch.setattr(os, "link", refuse)
    assert {path.stat().st_nlink for path in save_with_frozen(2)} == {1}


def test_a_run_does_not_start_afresh_over_damaged_or_newer_checkpoints(tmp_path):
    assert Checkpoints(tmp_path).newest(print) is None
    checkpoints = written(tmp_path, 1)
    (checkpoints.path(1) / MANIFEST).write_text("[]")
    with pytest.raises(ValueError, match=r"every checkpoint .* is damaged"):
        checkpoints.newest(print)
    (checkpoints.path(1) / MANIFEST).write_text(json.dumps({"version": 99}))
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        checkpoints.newest(print)


@pytest.mark.parametrize("wanted", [{"a.b": np.zeros(7)}, {"other": np.zeros(7)}])
def test_an_array_that_does_not_fit_is_named(tmp_path, wanted):
    with pytest.raises(ValueError, match=f"its {next(iter(wanted))} is missing or has another shape"):
        written(tmp_path, 1).read(1, wanted)


def test_saves_and_restores_work_in_threads_and_event_loops_and_change_no_global_setting(tmp_path):
    code = """
import asyncio, logging, pathlib, signal, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import jax, numpy as np
from jsparse.store.checkpoints import Checkpoints

def settings():
    loggers = logging.root, logging.getLogger("absl"), logging.getLogger("jax")
    return {
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, signal.getsignal(signal.SIGINT)),
        "logging": [(each.level, list(each.handlers), list(each.filters)) for each in loggers],
        "warnings": list(warnings.filters),
        "asyncio": (asyncio.get_event_loop_policy(), asyncio.get_event_loop(), asyncio.run, asyncio.Task),
        "jax": dict(jax.config.values),
    }

def save_and_restore(step):
    checkpoints = Checkpoints(pathlib.Path(sys.argv[1], str(step)))
    arrays = {"host": np.arange(9.0) + step, "device": jax.numpy.arange(5) * step}
    checkpoints.write(step, arrays)
    np.testing.assert_equal(jax.device_get(checkpoints.read(step, arrays)), jax.device_get(arrays))

async def cell():
    save_and_restore(4)

asyncio.set_event_loop(loop := asyncio.new_event_loop())
before = settings()
assert not logging.root.handlers
save_and_restore(1)
with ThreadPoolExecutor(2) as threads:
    list(threads.map(save_and_restore, [2, 3]))
loop.run_until_complete(cell())
print([name for name, value in settings().items() if value != before[name]])
"""
    # In a new process, since pytest has hooks and handlers of its own.
    ended = subprocess.run([sys.executable, "-c", code, tmp_path], cwd=Path(__file__).parents[2], capture_output=True)
    assert ended.stdout.split() == [b"[]"], ended.stderr.decode()


def test_the_state_is_copied_on_the_device_only_if_there_is_room(tmp_path):
    model = GPTConfig(vocab_size=10, block_size=4, n_layer=1, n_head=1, n_embd=4)
    trainer = Trainer(LanguageTask(model), Full(), Optimizer(), Execution(data_parallel=1), batch_size=1, steps=1)
    saver = Saver(trainer, Checkpoints(tmp_path))
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trainer.abstract_state))
    for used, fits in ((7, True), (8, False)):
        stats = {"bytes_limit": 10 * size, "peak_bytes_in_use": used * size}
        saver._device = SimpleNamespace(memory_stats=stats.copy)
        assert saver.copy_fits == fits
        del saver.copy_fits
