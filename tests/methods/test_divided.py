"""Weights divided among the replicas, against one device and float64 autodiff."""

import numpy as np
import pytest

from jsparse.config.training import Sparsity

WINDOW = Sparsity(0.3, method="window", reselect_interval=2, relative_rate=True, train_embeddings=True)
METHODS = {"window": (WINDOW, "muon", 8), "dense": (Sparsity(1), "adam", 2), "lora": (Sparsity(1, lora=2), "muon", 3)}


@pytest.mark.parametrize(
    ("method", "mesh"),
    [
        ("window", {"data_parallel": 4}),
        ("window", {"data_parallel": 2, "tensor_parallel": 2, "grad_accum": 2, "remat": True}),
        ("dense", {"data_parallel": 2, "tensor_parallel": 2}),
        ("lora", {"data_parallel": 4}),
    ],
)
def test_gradients_losses_and_weights_are_those_of_one_device(trained, reference, method, mesh):
    divided, single = trained(*METHODS[method], shard_weights=True, **mesh), trained(*METHODS[method])
    for name in reference.parts if method != "lora" else ():
        reference.assert_close(divided.first_gradient(name), single.first_gradient(name), 1e-4, name)
    losses, norms = ([[getattr(r, f) for r in run.records] for run in (divided, single)] for f in ("loss", "grad_norm"))
    np.testing.assert_allclose(*losses, rtol=2e-4)
    np.testing.assert_allclose(*norms, rtol=2e-3)
    for name, weight in single.states[-1].params.items():
        reference.assert_close(divided.states[-1].params[name], np.float64(weight), 1e-3, name)
