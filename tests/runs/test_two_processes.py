"""Two real processes on loopback, and checkpoints that move between meshes."""

import re
import shutil

import numpy as np
import pytest

DIE_AFTER_A_SAVE = """
def die(state):
    while not os.path.exists(os.path.join(words[words.index("--out") + 1], "checkpoints", "step_00000008")):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
before_step(10, die)  # That step is the best so far, and its save must not begin.
"""
ASK_TO_STOP = """
before_step(13, lambda state: os.kill(os.getpid(), signal.SIGINT))
before_step(14, lambda state: time.sleep(5))  # JAX looks for the signal once a second.
"""


def assert_close(run, other):
    assert [row.keys() for row in run.rows] == [row.keys() for row in other.rows]
    for mine, theirs in zip(run.untimed_rows, other.untimed_rows, strict=True):
        assert mine == pytest.approx(theirs, rel=1e-4)
    mine, theirs = run.arrays(30), other.arrays(30)
    for arrays in (mine, theirs):  # The key bias learns from rounding noise.
        arrays["params.blocks.0.attn.c_attn.bias"][16:32] = 0
    for name in theirs:
        np.testing.assert_allclose(mine[name], theirs[name], rtol=1e-3, atol=1e-4, err_msg=name)
    np.testing.assert_array_equal(mine["history.activity"], theirs["history.activity"])


@pytest.mark.slow
def test_a_run_outlives_a_killed_process_and_a_signal_and_moves_between_meshes(
    start, start_two, standard, finished, tmp_path, run_at
):
    run = run_at(tmp_path / "run [2]")
    shutil.copytree(finished.path, run.path)  # The new run replaces it.
    first, second = start_two(*standard, "--out", run.path, "--overwrite", second=DIE_AFTER_A_SAVE)
    second.ends_with(-9)
    assert re.search("error: process 0 lost another process.*--resume", first.ends_with(2).err)
    assert run.checkpoints == ["4", "8"] and "2 x 1 cpu" in first.out

    first, second = start_two("train", "--out", run.path, "--resume", "--tensor_parallel", 2, second=ASK_TO_STOP)
    first.ends_with(143), second.ends_with(130)
    assert "1 x 2 cpu" in first.out and "Resuming after step 8" in first.out
    assert all(line.startswith("[Gloo]") for line in second.out.splitlines())  # Only the first process logs.
    stopped = re.search(r"saved after step (\d+)", first.out)[1]

    alone = start("train", "--out", run.path, "--resume", "--tensor_parallel", 1).ends_with(0)
    assert "1 x 1 cpu" in alone.out and f"Resuming after step {stopped}" in alone.out
    assert_close(run_at(run.path.rename(tmp_path / "run")), finished)


@pytest.mark.slow
def test_processes_begin_from_a_run_as_one_does(start, start_two, finished, text, tmp_path, run_at):
    source = shutil.copytree(finished.path, tmp_path / "source")  # A run's base gets a mark.
    words = "train", "--init_from", source, "--data", text, "--batch_size", 4, "--steps", 2, "--out"
    for command in (*start_two(*words, tmp_path / "two"), start(*words, tmp_path / "one")):
        command.ends_with(0)
    two, one = (run_at(tmp_path / name) for name in ("two", "one"))
    assert two.rows[0]["loss"] == pytest.approx(one.rows[0]["loss"], rel=1e-4)
    assert (two.path / "jsparse_base.json").read_text() == (one.path / "jsparse_base.json").read_text()


@pytest.mark.slow
def test_processes_with_unequal_numbers_of_devices_are_refused(start_two, standard, tmp_path):
    for command in start_two(*standard, "--out", tmp_path, second="jax.config.update('jax_num_cpu_devices', 3)"):
        assert "some processes have 1 devices and some 3" in command.ends_with(2).err


@pytest.mark.slow
def test_a_checkpoint_from_one_device_resumes_on_four(start, unfinished, finished):
    flags = ["--resume", "--tensor_parallel", 2, "--data_parallel", 2, "--remat", "--steps_per_call", 4]
    command = start("train", "--out", unfinished.path, *flags, prelude="jax.config.update('jax_num_cpu_devices', 4)")
    assert "2 x 2 cpu" in command.ends_with(0).out
    assert_close(unfinished, finished)
