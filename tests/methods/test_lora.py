"""LoRA against dense autodiff of `W + B A`."""

import itertools

import numpy as np
import pytest

from jsparse.config.methods import LoRA
from jsparse.layers.lora import merged

RANK = 3
RUNS = {
    "adam": ((LoRA(RANK), "adam", 3), {}),
    "muon on a mesh": ((LoRA(RANK, train_embeddings=True), "muon", 3), {"sharded": True}),
}


@pytest.fixture(scope="module", params=RUNS)
def run(request, trained):
    arguments, options = RUNS[request.param]
    return trained(*arguments, **options)


def pairs(params, weight, parts):
    """`(B, A)` of each part."""
    a, b = (np.float64(params[weight.replace("weight", name)]) for name in ("lora_a", "lora_b"))
    return list(zip(np.split(b, np.cumsum(parts)[:-1]), np.split(a, len(parts)), strict=True))


def loss_and_gradient(reference, params, step):
    """The adapters' follow from that of the sum by the chain rule."""
    weights = {name: np.float64(leaf) for name, leaf in params.items() if "lora" not in name}
    for name, parts in reference.parts.items():
        weights[name] += np.vstack([b @ a for b, a in pairs(params, name, parts)])
    loss, grads = reference.loss_and_gradient(weights, step)
    for name, parts in reference.parts.items():
        each = list(zip(np.split(grads.pop(name), np.cumsum(parts)[:-1]), pairs(params, name, parts), strict=True))
        grads[name.replace("weight", "lora_a")] = np.vstack([b.T @ grad for grad, (b, _) in each])
        grads[name.replace("weight", "lora_b")] = np.vstack([grad @ a.T for grad, (_, a) in each])
    return loss, grads


def test_it_starts_as_the_base_model(run, reference):
    base = {name: leaf for name, leaf in run.states[0].params.items() if "lora" not in name}
    assert run.records[0].loss == pytest.approx(reference.loss_and_gradient(base, 0)[0], rel=1e-5)


def test_gradients_and_steps_are_those_of_the_dense_sum_and_the_rest_is_frozen(run, reference):
    with_muon, rules = run.trainer.optimizer.optimizer == "muon", {}
    for name, parts in reference.parts.items():
        for adapter, rows in (("lora_a", (RANK,) * len(parts)), ("lora_b", parts)):
            rules[name.replace("weight", adapter)] = reference.muon(rows) if with_muon else reference.adam()
    if with_muon:
        rules = {name: reference.adam() for name in run.states[0].params if name not in reference.parts} | rules
    for step, (old, new) in enumerate(itertools.pairwise(run.states)):
        (loss, grads), record = loss_and_gradient(reference, old.params, step), run.records[step]
        norm = np.sqrt(sum(np.sum(grads[name] ** 2) for name in rules))
        assert (record.loss, record.grad_norm) == pytest.approx((loss, norm), rel=1e-5)
        for name, before in old.params.items():
            if name not in rules:
                assert new.params[name].tobytes() == before.tobytes(), name
                continue
            if not step:
                reference.assert_close(run.first_gradient(name), grads[name], 1e-4, name)
            reference.assert_close(new.params[name] - before, rules[name](grads[name], before), 2e-3, name)


def test_it_takes_the_fused_paths(trained):
    arguments, options = RUNS["muon on a mesh"]
    assert trained(*arguments, **options).fused == {"apart", "forward", "backward"}


@pytest.mark.slow
def test_fsdp_trains_the_adapters_of_one_device(trained):
    arguments, _ = RUNS["adam"]
    trained(*arguments, shard_weights=True, data_parallel=4).assert_same_as(trained(*arguments), gradients=())


@pytest.mark.slow
def test_in_fp8_the_losses_stay_near_the_exact_ones(trained):
    arguments, _ = RUNS["adam"]
    losses = [[record.loss for record in trained(*arguments, **how).records] for how in ({"precision": "fp8"}, {})]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.03)


def test_merged_weights_keep_what_the_adapters_learnt(run, reference):
    params = run.states[-1].params
    for name, parts in reference.parts.items():
        change = np.vstack([b @ a for b, a in pairs(params, name, parts)])
        reference.assert_close(np.float64(merged(name, params, parts)) - np.float64(params[name]), change, 1e-4, name)
