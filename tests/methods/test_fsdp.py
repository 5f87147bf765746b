"""Weights divided among the replicas, against one device."""

import dataclasses

import numpy as np
import pytest

from jsparse.bench.shapes import LLAMAS
from jsparse.bench.train import tuning_trainer
from jsparse.config.methods import Full, LoRA, Window
from jsparse.parallel.mesh import abstract_mesh
from jsparse.training.communication import communication
from jsparse.training.methods import window

WINDOW = Window(0.3, reselect_interval=2, relative_rate=True, train_embeddings=True)
METHODS = {"window": (WINDOW, "muon", 8), "dense": (Full(), "adam", 2), "lora": (LoRA(2), "muon", 3)}
METHODS["strips"] = dataclasses.replace(WINDOW, active_fraction=0.29), "muon", 4
MESH = {"data_parallel": 2, "tensor_parallel": 2}


@pytest.mark.parametrize(
    ("method", "mesh"),
    [
        ("window", {"data_parallel": 4}),
        pytest.param("window", MESH | {"grad_accum": 2, "remat": True}, marks=pytest.mark.slow),
        pytest.param("strips", {"data_parallel": 8}, marks=pytest.mark.slow),
        pytest.param("dense", MESH, marks=pytest.mark.slow),
        pytest.param("lora", {"data_parallel": 4}, marks=pytest.mark.slow),
    ],
)
def test_gradients_losses_and_weights_are_those_of_one_device(trained, reference, method, mesh, monkeypatch):
    if method == "strips":  # The MLP's window is then several of Muon's strips, and the last is not full.
        monkeypatch.setattr(window, "STRIP", 8)
    fsdp, single = trained(*METHODS[method], shard_weights=True, **mesh), trained(*METHODS[method])
    held = fsdp.trainer.placed_state.params["blocks.0.mlp.c_fc.weight"]
    assert np.prod(held.sharding.shard_shape(held.shape)) * fsdp.trainer.mesh.size == 64 * 16
    for name in reference.parts if method != "lora" else ():
        reference.assert_close(fsdp.first_gradient(name), single.first_gradient(name), 1e-4, name)
    losses, norms = ([[getattr(r, f) for r in run.records] for run in (fsdp, single)] for f in ("loss", "grad_norm"))
    np.testing.assert_allclose(*losses, rtol=2e-4)
    np.testing.assert_allclose(*norms, rtol=2e-3)
    for name, weight in single.states[-1].params.items():
        reference.assert_close(fsdp.states[-1].params[name], np.float64(weight), 1e-3, name)


@pytest.mark.parametrize("shards", [pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4)] + [8])
def test_a_window_of_a_tenth_sends_a_ninth_of_the_dense_gradients_however_many_shards_there_are(shards):
    shape = LLAMAS["llama-8b"]
    shape = shape._replace(model=dataclasses.replace(shape.model, n_layer=1))
    settings = {"method": "window", "active_fraction": 0.1, "precision": "bf16"}
    sent = communication(tuning_trainer(shape, settings, abstract_mesh(2, shards))).gradients
    dense = 4 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) / shards
    assert 9 < dense / sent < 11
