"""What is concluded from a run's losses, and which checkpoints stay."""

import random
import shutil
from types import SimpleNamespace

import pytest

from jsparse.config.run import Reporting
from jsparse.store.metrics import LossCurve
from jsparse.store.retention import checkpoints_to_keep, disk_plan, kept, tuning_interval


def losses(*values, every=10):
    return [{"step": max(1, every * number), "loss": loss} for number, loss in enumerate(values)]


@pytest.mark.parametrize(
    "rows",
    [
        losses(5, 4, 50, 3),
        losses(5, 4, 50),
        losses(5, *[50] * 5, every=2),
        losses(0.01, 0.5, 0.9, 1.5),
        losses(-10, -12, -9, -8),
        losses(None, 5, None, None, 6),
        [*losses(2, 0.5), {"step": 20, "loss": 0.01, "val_loss": 9.0}],
        [{"step": 0, "val_loss": 3.0}, *losses(0.2, 3.5, 3.4, 3.6)],
    ],
)
def test_a_spike_noise_an_easy_first_batch_and_overfitting_are_no_divergence(rows):
    curve = LossCurve(rows)
    assert not curve.diverged and not curve.is_broken(rows[-1]["step"])


def test_a_lasting_rise_is_a_divergence_from_the_update_before_it():
    curve = LossCurve(losses(5, 4, 3, 50, 80))
    assert [curve.is_broken(step) for step in (20, 28, 29, 40)] == [False, False, True, True]
    assert "`step` 20" in curve.advice(40, [10, 20, 30, 40])


@pytest.mark.parametrize(("last", "said"), [(2.01, False), (2.1, True), (None, True)])
def test_only_a_clearly_better_step_is_advised(last, said):
    curve = LossCurve([{"step": 10, "loss": 2.0, "val_loss": 2.0}, {"step": 20, "loss": 1.0, "val_loss": last}])
    assert ("step 10 is the best" in (curve.advice(23, [10, 23]) or "")) == said


@pytest.mark.parametrize("seed", range(30))
def test_the_best_and_the_newest_regular_checkpoints_stay_and_no_other(seed):
    rng = random.Random(seed)
    keep, every, evaluated = rng.randint(1, 3), rng.randint(1, 9), rng.randint(1, 9)
    reporting, curve, saved, scores = Reporting(save_interval=every, keep_checkpoints=keep), LossCurve(), [], {}
    for step in range(1, 80):
        if step % evaluated == 0:
            scores[step] = rng.uniform(1, 2) - step / 200
        curve.add({"step": step, "loss": 2.0} | ({"val_loss": scores[step]} if step in scores else {}))
        best = min(scores, key=scores.get, default=None)
        if step % every == 0 or step == best:
            saved = sorted(kept([*saved, step], curve, reporting))
            regular = [*range(every, step, every), step][-keep:]
            assert set(regular) | ({best} - {None}) == set(saved)


def test_without_validation_the_last_checkpoint_before_a_divergence_stays():
    curve, reporting = LossCurve(losses(5, 4, 3, 50, 80, 90)), Reporting(save_interval=10, keep_checkpoints=1)
    assert kept([10, 20, 40, 50], curve, reporting) == {20, 50}


@pytest.mark.parametrize(
    ("steps", "epoch", "val_batches", "size", "interval"),
    [(1, 1, 1, 0, 1), (100, 100, 1, 0, 10), (600, 12, 2, 0, 12), (90, 90, 10, 0, 23), (10**5, 10**5, 9, 0, 500),
     (1000, 1000, 1, 2**34, 143), (132, 132, 1, 2**34, 132), (132, 44, 1, 2**34, 33)],
)  # fmt: skip
def test_tune_evaluates_often_but_not_at_the_cost_of_training(steps, epoch, val_batches, size, interval):
    assert tuning_interval(steps, epoch, val_batches, 8192, size) == interval


def test_only_a_short_run_of_a_large_model_keeps_no_spare_checkpoint():
    assert [checkpoints_to_keep(*run) for run in ((10**6, 2**32), (10**8, 2**32), (10**6, 2**29))] == [1, 3, 3]


@pytest.mark.parametrize(("steps", "free", "total"), [(9000, 60, 50), (400, 45, 10), (500, 15, 10)])
def test_the_disk_that_checkpoints_take_is_said(tmp_path, monkeypatch, steps, free, total):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free * 2**30))
    (plan,) = disk_plan(tmp_path, 10 * 2**30, Reporting(), range(steps + 1), validates=True)
    assert f"= {total}.0 GiB, and {free}.0 GiB is free" in plan


@pytest.mark.parametrize(("free", "name", "value"), [(45, "keep_checkpoints", 2), (25, "save_interval", 0)])
def test_a_run_that_would_fill_the_disk_is_refused_with_a_setting_that_fits(tmp_path, monkeypatch, free, name, value):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free * 2**30))
    with pytest.raises(ValueError, match=f"{50 - free}.0 GiB more than the disk has free; .*`{name}` {value}"):
        list(disk_plan(tmp_path, 10 * 2**30, Reporting(), range(9001), validates=True))
    assert list(disk_plan(tmp_path, 10 * 2**30, Reporting(**{name: value}), range(9001), validates=True))


def test_checkpoints_whose_rows_are_lost_stay():
    curve = LossCurve([{"step": step, "loss": 2.0, "val_loss": 2.0} for step in (30, 40, 50)])
    assert kept([10, 20, 30, 40, 50], curve, Reporting(save_interval=10, keep_checkpoints=1)) == {10, 20, 30, 50}


def test_a_loss_that_gradual_pruning_raises_is_no_divergence_but_one_that_rises_later_or_is_not_finite_is():
    rows = [{"step": 0, "val_loss": 1.2}]
    rows += [{"step": step, "loss": loss, "val_loss": loss, "pruning": 1} for step, loss in [(1, 1.1), (20, 9.0)]]
    rows += [{"step": 40, "loss": 8.0, "val_loss": 8.0}]
    curve = LossCurve(rows)
    assert (curve.diverged, curve.best_step, curve.untrained, curve.advice(40, [1, 20, 40])) == (False, 40, None, None)
    assert LossCurve([*rows, {"step": 60, "loss": 17.0, "val_loss": 17.0}]).is_broken(60)
    assert LossCurve([*rows[:2], {"step": 20, "loss": 9.0, "val_loss": None, "pruning": 1}]).is_broken(20)
