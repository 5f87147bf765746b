"""The loop and its hooks, on a stub trainer whose losses are given. Nothing is compiled."""

import math
import os
import re
import signal
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from jsparse.config.run import Reporting, RunConfig
from jsparse.runs import hooks, progress, training
from jsparse.runs.loop import Hook, Loop
from jsparse.runs.result import Interrupted
from jsparse.store.folder import LOCK, own_folder_check
from jsparse.store.metrics import read_rows
from jsparse.training.step import Metrics


class State(NamedTuple):
    """The number of steps done stands in for the weights."""

    step: int
    weights: int
    params: int


class StubTrainer:
    rows, evaluation_model, task = slice(None), None, SimpleNamespace(reported=dict)
    method = SimpleNamespace(share=lambda active: 1.0, will_shrink=lambda step: False, n_chunks=0, chunk_layout=None)

    def __init__(self, steps, loss, val_loss, before_step):
        self.steps, self.loss, self.val_loss, self.before_step, self.dispatched = steps, loss, val_loss, before_step, 0

    def calls(self, start, stop):
        return (range(index, index + 1) for index in range(start, stop))

    def stack(self, batches):
        return batches

    def take_steps(self, state, batches, indices):
        assert state.step == indices.start
        step = self.dispatched = indices.stop
        self.before_step(step)
        loss = self.loss(step)
        values = [np.array([value]) for value in (loss, 8, 1.0, 0.1, not math.isfinite(loss), np.zeros(0, bool))]
        return State(step, step, step), Metrics(*values, task={"accuracy": np.array([step / 100])})

    def evaluate(self, weights, examples):
        return self.val_loss(weights)

    def measure(self, weights, examples):
        return {"loss": self.evaluate(weights, examples)}


class StubSaver:
    """A checkpoint is a folder with only the history in it."""

    waited = ended = 0.0

    def __init__(self, checkpoints):
        self.checkpoints, self.saved = checkpoints, []

    def save(self, step, state, extras, kept, last):
        assert state.step == step
        self.saved.append(step)
        self.checkpoints.path(step).mkdir(parents=True)
        np.savez(self.checkpoints.path(step) / "history.npz", **extras)
        self.checkpoints.prune(kept)
        return state

    def restore(self, step, extras):
        with np.load(self.checkpoints.path(step) / "history.npz") as arrays:
            return State(step, step, step), dict(arrays)

    def wait(self):
        pass

    check = close = wait


class StubRun:
    """Each call of `train` begins or resumes the run in one folder."""

    def __init__(self, out):
        self.out, self.lines, self.received, self.plotted = out, [], [], []
        self.check_folder, self.export_to = lambda: None, None

    def train(self, steps, *, loss=lambda step: 5 / step, val_loss=None, before_step=bool, callback=None, **reporting):
        job = SimpleNamespace(
            record=SimpleNamespace(config=RunConfig(reporting=Reporting(**reporting))),
            source=lambda index, rows: np.zeros(1),
            steps_per_epoch=25,
            validation=val_loss,
            other=None,
            scorer=None,
            sources=(),
            sample=lambda model, weights: f"after {weights}\x1b",
            receive=self.received.append,
        )
        if "sample_prompt" not in reporting:
            job.sample = None
        start = max(self.checkpoints, default=0)
        trainer = StubTrainer(steps, loss, val_loss, before_step)
        self.loop = loop = Loop(job, trainer, self.out, self.check_folder, self.lines.append, False, start)
        loop.saver, loop.state = StubSaver(loop.checkpoints), State(0, 0, 0)
        if start:
            training.restore(loop, start)
        training.run_loop(loop, callback, self.export_to)

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.out.glob("checkpoints/*"))

    @property
    def rows(self):
        return [row | {"tokens_per_second": 0} for row in read_rows(self.out)]

    def steps_with(self, name):
        return [row["step"] for row in self.rows if name in row]

    @property
    def printed(self):
        return "\n".join(self.lines)


@pytest.fixture
def run(tmp_path, monkeypatch):
    run = StubRun(tmp_path)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setattr(hooks.plot, "headline", lambda job, trainer: "")
    monkeypatch.setattr(hooks.plot, "plot_losses", lambda runs, path, title: run.plotted.append(runs["loss"][-1]))
    return run


def lowest_at(best):
    return lambda step: 2 + abs(step - best) / 100


def test_a_new_hook_gets_the_state_at_its_interval_and_its_numbers_reach_the_rows(run, monkeypatch):
    class WeightNorm(Hook):
        interval = 7

        def on_step(self, loop):
            if loop.is_due(self.interval):
                loop.measurements["weight_norm"] = float(loop.state.weights)

    monkeypatch.setattr(training, "hooks_for", lambda *arguments: [WeightNorm(), *hooks.hooks_for(*arguments)])
    run.train(20)
    assert {row["step"]: row["weight_norm"] for row in run.rows if "weight_norm" in row} == {7: 7, 14: 14, 20: 20}
    assert "step 14  weight_norm 14.0000" in run.lines


def test_the_device_is_ahead_of_the_hooks_except_at_the_first_step_an_evaluation_a_save_and_the_end(run):
    def hear(row):
        if run.loop.trainer.dispatched == row["step"]:
            waits.append(row["step"])

    waits = []
    run.train(40, val_loss=lowest_at(40), callback=hear, log_interval=1, eval_interval=15, save_interval=20)
    assert waits == [1, 15, 20, 30, 40]


def test_every_printed_step_has_a_row_and_so_have_early_steps_intervals_and_the_ends_of_epochs(run, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    run.train(33, val_loss=lowest_at(33), eval_interval=14, eval_at_start=True)
    assert run.steps_with("step") == [0, 1, 2, 4, 8, 10, 14, 20, 25, 28, 30, 33]
    assert sorted({int(step) for step in re.findall(r"step (\d+)", run.printed)}) == run.steps_with("step")
    assert (run.steps_with("val_loss"), run.steps_with("epoch")) == ([0, 14, 28, 33], [25])


def test_a_tasks_own_metrics_reach_the_rows(run):
    run.train(3)
    assert [row["accuracy"] for row in run.rows] == [0.01, 0.02, 0.03]


def test_a_sample_is_shown_at_each_evaluation_without_control_characters(run):
    run.train(5, sample_prompt="a", eval_interval=2, eval_at_start=True)
    shown = [line for line in run.lines if "sample" in line]
    assert shown == [f"step {n}  sample: after {n}\\x1b" for n in (0, 2, 4, 5)]


@pytest.mark.parametrize(("save_interval", "saved", "kept"), [(10, [4, 8, 10, 12, 20, 30], [12, 30]), (0, [30], [30])])
def test_each_interval_and_each_new_best_are_saved_and_the_best_is_handed_back(run, save_interval, saved, kept):
    run.train(30, val_loss=lowest_at(12), eval_interval=4, save_interval=save_interval, keep_checkpoints=1)
    assert (run.loop.saver.saved, run.checkpoints, run.received) == (saved, kept, kept[:1])
    assert ("The run stands for step 12" in run.printed) == (12 in kept)


def test_a_finished_run_takes_no_step_but_removes_what_a_kill_left(run):
    run.train(12, save_interval=4)
    rows = run.rows
    run.train(12, save_interval=4, keep_checkpoints=1)
    assert (run.loop.trainer.dispatched, run.rows, run.checkpoints, run.received) == (0, rows, [12], [12, 12])


def test_patience_stops_a_run_for_good_until_it_is_raised(run):
    settings = {"val_loss": lowest_at(8), "eval_interval": 4}
    for _ in range(2):
        run.train(40, patience=2, **settings)
        assert (run.rows[-1]["step"], run.checkpoints, run.received[-1]) == (16, [8, 16], 8)
        assert "Stopped early after step 16, as 2 evaluations in a row were no better" in run.lines[-2]
    run.train(40, patience=99, **settings)
    assert (run.steps_with("val_loss"), run.checkpoints) == (list(range(4, 41, 4)), [8, 16, 40])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [1, 7, 8])
def test_a_signal_saves_the_step_at_which_it_arrives_and_the_rows_go_on_as_if_unbroken(run, number, step):
    settings, handler = {"val_loss": lowest_at(30), "eval_interval": 8}, signal.getsignal(number)
    with pytest.raises(Interrupted) as stop:
        run.train(30, before_step=lambda now: now == step and os.kill(os.getpid(), number), **settings)
    assert (stop.value.signal, stop.value.step, run.checkpoints, run.received) == (number, step, [step], [step])
    assert signal.getsignal(number) == handler
    run.train(30, **settings)
    unbroken = StubRun(run.out / "unbroken")
    unbroken.out.mkdir()
    unbroken.train(30, **settings)
    assert run.rows == unbroken.rows


def test_a_second_ctrl_c_waits_for_no_save(run):
    with pytest.raises(Interrupted, match="without a save"):
        run.train(30, before_step=lambda step: step == 3 and [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert run.checkpoints == []


@pytest.mark.parametrize(("step", "saved"), [(6, 6), (8, 11)])
def test_a_callbacks_error_is_raised_once_the_steps_under_way_are_saved(run, step, saved):
    def hear(row):
        heard.append(row["step"])
        if row["step"] == step:
            raise LookupError("enough")

    heard = []
    with pytest.raises(LookupError, match="enough"):
        run.train(30, callback=hear, log_interval=1, save_interval=6)
    assert (heard, run.checkpoints[-1], run.rows[-1]["step"]) == (list(range(1, step + 1)), saved, saved)


@pytest.mark.parametrize("save_interval", [4, 19])
def test_ten_skipped_steps_in_a_row_end_a_run_that_keeps_its_last_good_checkpoint(run, save_interval):
    with pytest.raises(ValueError, match=r"10 steps in a row, up to step 19, were not finite; .*`learning_rate`"):
        run.train(30, loss=lambda step: 5 if step < 10 else math.nan, save_interval=save_interval, keep_checkpoints=1)
    assert "step 10 was skipped" in run.printed
    assert [(row["loss"], row["skipped"]) for row in run.rows[-10:]] == [(None, n) for n in range(1, 11)]
    assert (run.checkpoints, run.received) == ([8] if save_interval == 4 else [], [])
    assert run.plotted[-1]["step"] == 19
    run.train(30, loss=lambda step: 5, log_interval=1)
    assert (run.steps_with("skipped"), run.steps_with("loss")[-22:]) == ([], list(range(9, 31)))


def test_fewer_skipped_steps_are_counted_and_left_out_of_the_epochs_loss(run):
    run.train(25, loss=lambda step: math.inf if step % 12 in range(2, 11) else 4)
    assert (run.rows[-2]["skipped"], run.rows[-1]["epoch_loss"]) == (18, 4)


def test_an_exploding_loss_is_warned_of_once_and_fails_the_run_after_its_best_weights_are_handed_back(run):
    def exploding(step):
        return 5 - step / 10 if step <= 8 else 50.0

    with pytest.raises(ValueError, match=r"far above the first at step 30, .*step 8 is the best"):
        run.train(30, loss=exploding, val_loss=exploding, eval_interval=4)
    assert len(re.findall("diverging: since step 9 .*the best step so far is 8", run.printed)) == 1
    assert run.printed.index("diverging") < run.printed.index("step 16 ")
    assert (run.received, len(run.plotted)) == ([8], 1)


@pytest.mark.parametrize(("bad", "since"), [(50.0, 9), (math.nan, 9), (math.nan, 30)])
def test_a_run_that_has_diverged_exports_nothing(run, bad, since):
    run.export_to = run.out / "model"
    with pytest.raises(ValueError, match="the run has diverged"):
        run.train(30, loss=lambda step: 5 if step < since else bad, save_interval=4)
    assert not run.export_to.exists()


def test_a_run_whose_folder_is_moved_stops_at_its_next_row_and_makes_no_new_folder(run):
    (run.out / LOCK).touch()
    run.check_folder = own_folder_check(run.out)
    with pytest.raises(ValueError, match="was moved, removed or replaced"):
        run.train(30, before_step=lambda step: step == 2 and run.out.rename(f"{run.out}_moved"))
    assert not run.out.exists()
