"""`--export`: a run writes its Hugging Face folder when it ends, and refuses at its start what it could not write."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from flax import nnx

import jsparse

SHORT = "--block_size 16 --batch_size 4 --steps 12 --log_interval 1"
HOLD_THE_LAST_SAVE = """
from jsparse.store.checkpoints import Checkpoints
write = Checkpoints.write
def held(self, step, *arrays):
    while step == 12 and not os.path.exists(words[words.index("--export") + 1]):
        time.sleep(0.01)
    write(self, step, *arrays)
Checkpoints.write = held
"""
LOWEST_AT_STEP_6 = """
losses = iter([5, 5, 4, 4, 3, 3, 4, 4, 4, 4])
Trainer.measure = lambda *_: {"loss": float(next(losses))}
"""


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_is_the_runs_export(folder, run):
    jsparse.load(run).export(folder.with_name("afterwards"), "hf")
    assert files(folder) == files(folder.with_name("afterwards"))


@pytest.fixture
def tune(bases, text, tmp_path):
    """The words of a short run, without its export."""
    return ["tune", bases / "llama3", "--data", text, "--out", tmp_path / "run", *SHORT.split()]


@pytest.mark.parametrize(
    ("flags", "prelude", "step"),
    [
        ("--lora 2 --learning_rate 0.01", "", 12),
        pytest.param("--lora 2 --learning_rate 0.01", LOWEST_AT_STEP_6, 6, marks=pytest.mark.slow),
        pytest.param("--learning_rate 0.05", "", 12, marks=pytest.mark.slow),
        pytest.param("--learning_rate 0.05 --resting_precision fp8", "", 12, marks=pytest.mark.slow),
    ],
    ids=["lora", "an earlier best", "window", "quantised"],
)
def test_the_folder_is_that_of_an_export_and_does_not_wait_for_the_last_checkpoint(
    start, tune, tmp_path, flags, prelude, step
):
    folder = tmp_path / "my model"
    command = start(*tune, *flags.split(), "--export", folder, prelude=HOLD_THE_LAST_SAVE + prelude).ends_with(0)
    assert f"weights of step {step} to {folder}" in command.out
    assert command.out.endswith(f"Next: jsparse sample '{folder}'\n")
    assert_is_the_runs_export(folder, tmp_path / "run")


@pytest.mark.slow
def test_a_stopped_run_exports_nothing_until_it_is_resumed_and_a_finished_one_exports_again(start, tune, tmp_path):
    folder, stop = tmp_path / "model", "before_step(5, lambda state: os.kill(os.getpid(), signal.SIGTERM))"
    start(*tune, "--lora", 2, "--export", folder, prelude=stop).ends_with(143)
    assert not folder.exists()
    for name in ("model", "again"):
        start("tune", "--out", tmp_path / "run", "--resume", "--export", tmp_path / name).ends_with(0)
        assert_is_the_runs_export(tmp_path / name, tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--shard_weights"])
def test_the_first_of_two_processes_exports(start_two, tune, tmp_path, flags):
    for command in start_two(*tune, "--learning_rate", 0.05, *flags.split(), "--export", tmp_path / "model"):
        command.ends_with(0)
    assert_is_the_runs_export(tmp_path / "model", tmp_path / "run")


@pytest.mark.slow
def test_a_pruned_model_is_exported_with_its_zeros(bases, text, tmp_path):
    settings = {"block_size": 16, "steps": 2, "data_parallel": 1, "export": tmp_path / "model"}
    run = jsparse.prune(bases / "llama3", density=0.5, data=text, out=tmp_path / "run", **settings)
    assert_is_the_runs_export(tmp_path / "model", run)


@pytest.mark.slow
def test_a_folder_that_was_taken_during_the_run_is_left_alone_and_the_run_is_saved(start, tune, tmp_path, run_at):
    take = f"before_step(5, lambda state: os.makedirs({str(tmp_path / 'model' / 'mine')!r}))"
    command = start(*tune, "--lora", 2, "--export", tmp_path / "model", prelude=take).ends_with(2)
    assert "the run is saved" in command.err and "holds mine" in command.err
    assert "12" in run_at(tmp_path / "run").checkpoints


@pytest.mark.slow
def test_a_base_that_has_moved_to_the_folder_is_not_replaced(start, bases, text, tmp_path):
    jsparse.load(bases / "llama3").export(tmp_path / "base")
    words = ["tune", "--data", text, "--out", tmp_path / "run", "--lora", 2, *SHORT.split()]
    stop = "before_step(5, lambda state: os.kill(os.getpid(), signal.SIGTERM))"
    start(*words, "--init_from", tmp_path / "base", prelude=stop).ends_with(143)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    command = start(*words, "--resume", "--base", moved, "--export", moved).ends_with(2)
    assert "is the run's own base" in command.err and "the run is saved" not in command.err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run", "would replace files of the run"),
        (".", "would replace files of the run"),
        ("run/checkpoints/model", "would replace files of the run"),
        ("mine", "holds notes, which is not part of an export"),
        ("mine/notes", "is a file"),
        ("mine/notes/model", "give a folder that can be written"),
        ("model.safetensors", "names a file"),
    ],
)
def test_a_folder_that_cannot_be_written_is_refused_before_the_run_has_one(refusal, tune, tmp_path, name, message):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes").touch()
    line = refusal(*tune, "--export", tmp_path / name)
    assert "--export" in line and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_base_is_not_replaced(refusal, tune, bases):
    assert "is the run's own base" in refusal(*tune, "--export", bases / "llama3")


def test_a_model_that_no_folder_can_hold_is_refused_before_it_trains(refusal, tiny, tmp_path):
    line = refusal(*tiny, "--out", tmp_path / "run", "--export", tmp_path / "model")
    assert "cannot hold --use_head_bias" in line and "leave out --export" in line


def test_a_disk_that_is_too_small_is_refused(refusal, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    line = refusal(*tiny, "--weight_tying", "--out", tmp_path / "run", "--export", tmp_path / "model")
    assert "takes at least" in line


def test_your_own_model_has_no_export(tmp_path):
    with pytest.raises(ValueError, match="`export` has no effect with your own model"):
        jsparse.train(model=nnx.Module(), loss=max, data=[], out=tmp_path, export=Path("model"))
