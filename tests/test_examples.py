"""The programs in `examples/` learn what they say. `sparse_mlp.py` runs in `sparse/test_regrow.py`."""

import math
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.io
import scipy.stats

from jsparse.config.training import Optimizer
from jsparse.optim.schedules import warmup_cosine

ROOT = Path(__file__).parents[1]


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_ones_own_model_beats_the_frequencies_of_the_bytes():
    counts = np.bincount(list((ROOT / "examples" / "own_model.py").read_bytes()))
    assert example("own_model")(steps=100, warmup=0) < scipy.stats.entropy(counts) - 1


@pytest.mark.slow
def test_a_classifier_learns_in_chunks_across_a_resume_and_then_another_task_with_the_window(tmp_path, capsys):
    trained, tuned = example("own_classifier")(tmp_path, steps=80)
    assert "Resuming after step 4" in capsys.readouterr().out
    assert {row["active_fraction"] for row in trained.metrics + tuned.metrics[1:]} == {0.25}
    assert max(run.metrics[-1]["val_loss"] for run in (trained, tuned)) < math.log(3) / 4
    assert tuned.metrics[0]["val_loss"] > math.log(3)


def test_a_plain_optax_loop_fits_its_function():
    first, last = example("optax_loop")()
    assert last < first / 10


def test_a_pruned_layer_recovers_and_is_saved_with_its_pattern(tmp_path):
    first, last = example("pruned_layer")(tmp_path)
    assert last < first / 10
    pruned, mended = (scipy.io.mmread(tmp_path / name, spmatrix=False) for name in ("pruned.mtx", "mended.mtx"))
    np.testing.assert_array_equal(pruned.coords, mended.coords)
    assert not np.allclose(pruned.data, mended.data, atol=0.01)


@pytest.mark.slow
def test_a_sharded_run_learns_with_a_quarter_of_its_chunks(tmp_path, capsys):
    last = example("sharded_run")(tmp_path)[-1]
    assert "2 x 2 cpu" in capsys.readouterr().out
    assert last["active_fraction"] == 0.25
    assert last["loss"] < math.log(257) - 1.5


@pytest.mark.parametrize(("steps", "warmup_ratio"), [(100, 0.29), (7, 0), (7, 1), (1, 0.02)])
def test_the_peft_peer_follows_the_trainers_schedule(monkeypatch, steps, warmup_ratio):
    for name in ("torch", "transformers", "peft"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    rate = runpy.run_path(str(ROOT / "kernels" / "peer_lora.py"))["learning_rate"]
    config = Optimizer(learning_rate=0.3, warmup_ratio=warmup_ratio, lr_min_ratio=0.2)
    ours = warmup_cosine(peak=0.3, steps=steps, warmup_ratio=warmup_ratio, min_ratio=0.2)(np.arange(steps))
    np.testing.assert_allclose([rate(step, steps, config) for step in range(steps)], ours, rtol=1e-5)
