"""However a run is stopped, resuming it gives the unbroken run, bit for bit."""

import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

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
FILL_THE_DISK = """
import asyncio, resource

async def fail_unawaited():  # As Orbax's other writes do now and then, when the first has failed.
    asyncio.get_running_loop().create_future().set_exception(ValueError("OUT_OF_RANGE: Error writing"))

before_step(29, lambda state: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
before_step(29, lambda state: asyncio.run(fail_unawaited()))
"""


@pytest.mark.parametrize("flags", ["", "--grad_accum 2 --policy random --dtype bfloat16"])
@pytest.mark.slow
def test_a_run_killed_at_random_moments_and_in_mid_save_ends_like_an_unbroken_one(
    start, standard, finished, tmp_path, run_at, flags
):
    words, run, unbroken = [*standard, *flags.split(), "--resume", "--out"], run_at(tmp_path / "killed"), finished
    if flags:
        unbroken = run_at(tmp_path / "unbroken")
        start(*words, unbroken.path).ends_with(0)

    start(*words, run.path, prelude=DIE_IN_THE_SECOND_SAVE).ends_with(-9)
    assert run.checkpoints == ["4", "8.partial"]
    for first, last in ((13, 20), (21, 28)):
        step, delay = random.randint(first, last), random.uniform(0, 0.1)
        print(f"killed {delay} s after step {step}")
        command = start(*words, run.path, prelude=NEVER_FINISH)
        command.wait_until(lambda step=step: (run.path / "metrics.jsonl").read_text().count("\n") >= step)
        time.sleep(delay)
        command.process.kill()
        command.ends_with(-9)
    with (run.path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 2')
    assert "Resuming after" in start(*words, run.path).ends_with(0).out
    run.assert_same_as(unbroken)
    assert len({mask.tobytes() for mask in run.arrays(30)["history.activity"]}) > 1


@pytest.mark.slow
def test_sigint_and_sigterm_save_the_step_at_which_they_arrive(start, standard, finished, tmp_path, run_at):
    run = run_at(tmp_path)
    for number, step in ((signal.SIGINT, 7), (signal.SIGTERM, 20)):
        send = f"before_step({step}, lambda state: os.kill(os.getpid(), {number:d}))"
        command = start(*standard, "--out", tmp_path, "--resume", "--save_interval", 0, prelude=send)
        assert f"saved after step {step}" in command.ends_with(128 + number).out
    assert run.checkpoints == ["20", "7"]
    start("train", "--out", tmp_path, "--resume").ends_with(0)
    run.assert_same_as(finished)


@pytest.mark.slow
def test_saving_without_room_for_a_copy_changes_nothing(start, standard, finished, tmp_path, run_at):
    crowded = "import jsparse.store.saver as saver; saver.Saver.copy_fits = False"
    start(*standard, "--out", tmp_path, prelude=crowded).ends_with(0)
    run_at(tmp_path).assert_same_as(finished)
    run_at(tmp_path).assert_same_as(finished, 24)


def test_a_full_disk_loses_no_earlier_checkpoint(start, unfinished):
    before = {path: content for path, content in unfinished.files.items() if "checkpoints" in path.parts}
    flags = ["--resume", "--keep_checkpoints", 1, "--no_tensorboard"]
    command = start("train", "--out", unfinished.path, *flags, prelude=FILL_THE_DISK).ends_with(2)
    assert command.err.count("\n") == 1
    assert "error: File too large: could not write" in command.err and "step_00000030; earlier" in command.err
    assert before and before.items() <= unfinished.files.items()
    assert "30" not in unfinished.checkpoints


def test_a_damaged_newest_checkpoint_is_set_aside_and_moved_data_is_accepted(start, unfinished, finished, text):
    largest = max((p for p in unfinished.checkpoint(28).rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    moved = shutil.copy(text, unfinished.path.parent / "moved.txt")
    command = start("train", "--out", unfinished.path, "--resume", "--data", moved).ends_with(0)
    assert "step 28 is damaged" in command.out and "Resuming after step 24" in command.out
    unfinished.assert_same_as(finished)
    assert [name.partition("-")[0] for name in unfinished.checkpoints] == ["24", "28", "28.damaged", "30"]


def test_resuming_a_finished_run_trains_no_further(start, finished, tmp_path, run_at):
    run = run_at(shutil.copytree(finished.path, tmp_path / "run"))
    assert "has finished" in start("train", "--out", run.path, "--resume").ends_with(0).out
    assert run.rows == finished.rows
    assert run.checkpoints == finished.checkpoints


@pytest.mark.slow
def test_compact_state_resumes_inside_and_at_the_end_of_a_held_selection(start, tiny, tmp_path, run_at):
    flags = "--optimizer_state compact --active_fraction 0.4 --chunk_size 8 --reselect_interval 4 --grad_accum 2"
    words = [*tiny, *flags.split(), "--steps", 14, "--log_interval", 1, "--resume", "--out"]
    unbroken, stopped = run_at(tmp_path / "unbroken"), run_at(tmp_path / "stopped")
    assert "compact state, embeddings frozen" in start(*words, unbroken.path).ends_with(0).out
    for step in (6, 8):
        send = f"before_step({step}, lambda state: os.kill(os.getpid(), signal.SIGTERM))"
        start(*words, stopped.path, prelude=send).ends_with(128 + signal.SIGTERM)
    start(*words, stopped.path).ends_with(0)
    stopped.assert_same_as(unbroken, 14)
    assert len({mask.tobytes() for mask in stopped.arrays(14)["history.activity"]}) == 4


@pytest.mark.slow
def test_a_tuning_survives_kills_in_a_move_in_a_save_and_while_the_best_is_replaced():
    command = [sys.executable, Path(__file__).with_name("kill_trial.py"), "--kills", "4"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.splitlines()[-1].startswith("4 kills")
