"""However a run is stopped, resuming it gives the unbroken run, bit for bit."""

import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import jsparse

NEVER_FINISH = "before_step(30, lambda state: time.sleep(600))"
DIE_IN_THE_SECOND_SAVE = """
import orbax.checkpoint as ocp
finalize, calls = ocp.PyTreeCheckpointHandler.finalize, []
def hooked(self, folder):
    calls.append(folder)
    if len(calls) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    finalize(self, folder)
ocp.PyTreeCheckpointHandler.finalize = hooked
"""
DIE_IN_THE_LAST_SAVE = """
from jsparse.store.checkpoints import Checkpoints
complete = Checkpoints._complete
def hooked(self, step, *files):
    if step == 14:
        os.kill(os.getpid(), signal.SIGKILL)
    complete(self, step, *files)
Checkpoints._complete = hooked
"""
NO_ROOM_FOR_A_COPY = "import jsparse.store.saver as saver; saver.Saver.copy_fits = False"
NO_PLOT = """
import matplotlib.figure
def full(*_, **__):
    raise OSError(28, "No space left on device")
matplotlib.figure.Figure.savefig = full
"""
FILL_THE_DISK = """
import asyncio, resource

async def fail_unawaited():  # As Orbax's other writes do now and then, when the first has failed.
    asyncio.get_running_loop().create_future().set_exception(ValueError("OUT_OF_RANGE: Error writing"))

before_step(29, lambda state: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
before_step(29, lambda state: asyncio.run(fail_unawaited()))
"""


@pytest.fixture
def killed(start, tmp_path, run_at):
    """Runs 14 steps, and is killed when all of its last checkpoint is written. So it is its own unbroken twin."""

    def killed(*words):
        run, length = run_at(tmp_path / "run"), "--steps 14 --save_interval 6 --eval_interval 0 --log_interval 1"
        printed = start(*words, *length.split(), "--out", run.path, prelude=DIE_IN_THE_LAST_SAVE).ends_with(-9).out
        assert run.checkpoints == ["12", "14.partial", "6"]
        return run_at(run.path, printed), run.as_if_finished(14)

    return killed


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", id="dense"),
        pytest.param("--lora 2", id="lora"),
        pytest.param(
            "--active_fraction 0.4 --chunk_size 8 --warmup_steps 0 --anneal_steps 0 --policy random "
            "--grad_accum 2 --dtype bfloat16",
            id="random chunks",
        ),
    ],
)
def test_a_killed_run_ends_like_an_unbroken_one(start, killed, tiny, flags):
    run, unbroken = killed(*tiny, *flags.split())
    assert "Resuming after step 12" in start("train", "--out", run.path, "--resume").ends_with(0).out
    run.assert_same_as(unbroken, 14)


@pytest.mark.slow
def test_an_offloaded_tuning_that_is_killed_ends_like_an_unbroken_resident_one(
    start, killed, bases, text, tmp_path, run_at
):
    tune = "tune", bases / "llama3", "--data", text, "--resting_precision", "fp8", "--batch_size", 2, "--block_size", 16
    tune = *tune, "--data_parallel", 1
    run, _ = killed(*tune, "--offload_optimizer")
    assert "Resuming after step 12" in start("tune", "--out", run.path, "--resume").ends_with(0).out
    start(*tune, "--steps", 14, "--eval_interval", 0, "--out", tmp_path / "resident").ends_with(0)
    ours, theirs = (each.arrays(14) for each in (run, run_at(tmp_path / "resident")))
    assert {name: ours[name].tobytes() for name in ours} == {name: theirs[name].tobytes() for name in theirs}


@pytest.mark.slow
def test_killed_compact_state_resumes_at_the_end_of_a_held_selection_and_inside_one(start, killed, tiny):
    flags = "--optimizer_state compact --active_fraction 0.4 --chunk_size 8 --reselect_interval 4 --grad_accum 2"
    run, unbroken = killed(*tiny, *flags.split())
    assert "compact state, embeddings frozen" in run.printed
    assert len({mask.tobytes() for mask in unbroken.arrays(14)["history.activity"]}) == 4
    for step in (12, 6):
        assert f"Resuming after step {step}" in start("train", "--out", run.path, "--resume").ends_with(0).out
        run.assert_same_as(unbroken, 14)
        for later in (12, 14):
            shutil.rmtree(run.checkpoint(later))


@pytest.mark.slow
def test_chunks_killed_in_mid_save_and_at_a_random_moment_end_like_an_unbroken_run(
    start, standard, finished, tmp_path, run_at
):
    words, run = [*standard, "--resume", "--out", tmp_path], run_at(tmp_path)
    start(*words, prelude=DIE_IN_THE_SECOND_SAVE).ends_with(-9)
    assert run.checkpoints == ["4", "8.partial"]

    step, delay = random.randint(13, 28), random.uniform(0, 0.1)
    print(f"killed {delay} s after step {step}")
    command = start(*words, prelude=NEVER_FINISH)
    command.wait_until(lambda: (run.path / "metrics.jsonl").read_text().count("\n") >= step)
    time.sleep(delay)
    command.process.kill()
    command.ends_with(-9)
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2')

    assert "Resuming after" in start(*words).ends_with(0).out
    run.assert_same_as(finished)
    assert len({mask.tobytes() for mask in run.arrays(30)["history.activity"]}) > 1


@pytest.mark.slow
def test_a_window_survives_kills_in_a_move_in_a_save_and_while_the_best_is_replaced():
    command = [sys.executable, Path(__file__).with_name("kill_trial.py"), "--kills", "4"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.splitlines()[-1].startswith("4 kills")


@pytest.mark.slow
def test_ctrl_c_saves_its_step_and_saving_without_room_for_a_copy_changes_nothing(
    start, standard, finished, tmp_path, run_at
):
    run, send = run_at(tmp_path), "before_step(19, lambda state: os.kill(os.getpid(), signal.SIGINT))"
    command = start(*standard, "--out", tmp_path, "--save_interval", 0, prelude=send)
    assert "saved after step 19" in command.ends_with(128 + signal.SIGINT).out
    assert run.checkpoints == ["19"]
    start("train", "--out", tmp_path, "--resume", "--save_interval", 4, prelude=NO_ROOM_FOR_A_COPY).ends_with(0)
    run.assert_same_as(finished)
    run.assert_same_as(finished, 24)


def test_a_full_disk_loses_no_earlier_checkpoint(start, unfinished):
    before = {path: content for path, content in unfinished.files.items() if "checkpoints" in path.parts}
    flags = ["--resume", "--keep_checkpoints", 1, "--no_tensorboard"]
    command = start("train", "--out", unfinished.path, *flags, prelude=FILL_THE_DISK).ends_with(2)
    assert command.err.count("\n") == 1
    assert "error: File too large: could not write" in command.err and "step_00000030; earlier" in command.err
    assert before and before.items() <= unfinished.files.items()
    assert "30" not in unfinished.checkpoints


def test_a_resume_passes_over_a_damaged_checkpoint_takes_moved_data_and_logs_each_step_once(
    start, unfinished, finished, text
):
    largest = max((p for p in unfinished.checkpoint(28).rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    moved = shutil.copy(text, unfinished.path.parent / "moved.txt")
    command = start("train", "--out", unfinished.path, "--resume", "--data", moved).ends_with(0)
    assert "step 28 is damaged" in command.out and "Resuming after step 24" in command.out
    unfinished.assert_same_as(finished)
    assert [name.partition("-")[0] for name in unfinished.checkpoints] == ["24", "28", "28.damaged", "30"]
    events = [e for file in unfinished.path.glob("tensorboard/*") for e in LegacyEventFileLoader(str(file)).Load()]
    losses = [(event.step, v.simple_value) for event in events for v in event.summary.value if v.tag == "loss"]
    assert losses == [(row["step"], row["loss"]) for row in finished.rows]


def test_a_finished_run_trains_no_further_and_a_plot_that_cannot_be_written_is_no_failure(
    start, finished, tmp_path, run_at
):
    run = run_at(shutil.copytree(finished.path, tmp_path / "run"))
    printed = start("train", "--out", run.path, "--resume", prelude=NO_PLOT, plots=True).ends_with(0).out
    assert re.search("has finished.*the plots could not be saved.*No space.*loss.png", printed, re.DOTALL)
    assert (run.rows, run.checkpoints) == (finished.rows, finished.checkpoints)


@pytest.mark.slow
def test_a_run_goes_on_with_other_data_only_on_request_though_its_length_changes(tmp_path):
    def train(count, **settings):
        records = [{"q": "a", "completion": str(i)} for i in range(count)]
        return jsparse.train(data=records, out=tmp_path, resume=True, log=lines.append, **settings)

    lines, tiny = [], {"tokenizer": "bytes", "n_layer": 1, "n_embd": 16, "n_head": 2, "block_size": 8, "batch_size": 2}
    train(4, columns={"prompt": "q"}, val_fraction=0, active_fraction=0.5, chunk_size=8, data_parallel=1, **tiny)
    with pytest.raises(ValueError, match="go on with `allow_changed_data`"):
        train(6)
    assert train(6, allow_changed_data=True).metrics[-1]["step"] == 3
    assert any("goes on with the new ones" in line for line in lines)
