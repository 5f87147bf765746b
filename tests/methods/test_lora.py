"""LoRA against dense autodiff of `W + B A`."""

import itertools

import numpy as np
import pytest

from jsparse.config.methods import LoRA
from jsparse.io.adapters import merged, pairs_in

RANK = 3
QKV, OUTPUT, UP, DOWN = (f"blocks.0.{name}.weight" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"))
EVERY_PART = {QKV: [range(16), range(16, 24), range(24, 32)], OUTPUT: [range(16)], UP: [range(64)], DOWN: [range(16)]}
SOME_PARTS = {QKV: [range(16), range(24, 32)], DOWN: [range(16)]}
SOME = LoRA(RANK, lora_alpha=7.5, lora_targets=("q_proj", "self_attn.v_proj", "dense_4h_to_h"))
RUNS = {
    "adam": ((LoRA(RANK), "adam", 3), {}),
    "muon on a mesh": ((LoRA(RANK, train_embeddings=True), "muon", 3), {"sharded": True}),
    "some targets on a mesh": ((SOME, "muon", 3), {"sharded": True}),
}


@pytest.fixture(scope="module", params=RUNS)
def run(request, trained):
    arguments, options = RUNS[request.param]
    return trained(*arguments, **options)


def adapted(run):
    """Return the rows that have a pair in each weight, and alpha over the rank."""
    return (SOME_PARTS, 2.5) if run.trainer.method.config is SOME else (EVERY_PART, 1)


def pairs(params, weight, parts):
    """Return the rows, `B` and `A` of each part."""
    a, b = (np.float64(params[weight.replace("weight", name)]) for name in ("lora_a", "lora_b"))
    return list(zip(parts, np.split(b, np.cumsum(list(map(len, parts)))[:-1]), np.split(a, len(parts)), strict=True))


def summed(run, params):
    (adapters, scale), weights = adapted(run), {n: np.float64(leaf) for n, leaf in params.items() if "lora" not in n}
    for name, parts in adapters.items():
        for rows, b, a in pairs(params, name, parts):
            weights[name][rows] += scale * b @ a
    return weights


def loss_and_gradient(run, reference, params, step):
    """The adapters' follow from that of the sum by the chain rule."""
    (adapters, scale), (loss, grads) = adapted(run), reference.loss_and_gradient(summed(run, params), step)
    for name, parts in adapters.items():
        each = [(scale * grads[name][rows], b, a) for rows, b, a in pairs(params, name, parts)]
        grads[name.replace("weight", "lora_a")] = np.vstack([b.T @ grad for grad, b, _ in each])
        grads[name.replace("weight", "lora_b")] = np.vstack([grad @ a.T for grad, _, a in each])
    return loss, grads


def test_it_starts_as_the_base_model(run, reference):
    base = {name: leaf for name, leaf in run.states[0].params.items() if "lora" not in name}
    assert run.records[0].loss == pytest.approx(reference.loss_and_gradient(base, 0)[0], rel=1e-5)


def test_gradients_and_steps_are_those_of_the_dense_sum_and_the_rest_is_frozen(run, reference):
    with_muon, rules = run.trainer.optimizer.optimizer == "muon", {}
    for name, parts in adapted(run)[0].items():
        for adapter, rows in (("lora_a", (RANK,) * len(parts)), ("lora_b", list(map(len, parts)))):
            rules[name.replace("weight", adapter)] = reference.muon(rows) if with_muon else reference.adam()
    if run.trainer.method.config.train_embeddings:
        rules = {name: reference.adam() for name in run.states[0].params if name not in reference.parts} | rules
    for step, (old, new) in enumerate(itertools.pairwise(run.states)):
        (loss, grads), record = loss_and_gradient(run, reference, old.params, step), run.records[step]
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
@pytest.mark.parametrize("method", [LoRA(RANK), SOME])
def test_fsdp_trains_the_adapters_of_one_device(trained, method):
    arguments = method, "adam", 3
    trained(*arguments, shard_weights=True, data_parallel=4).assert_same_as(trained(*arguments), gradients=())


@pytest.mark.slow
@pytest.mark.parametrize("method", [LoRA(RANK), SOME])
def test_in_fp8_the_losses_stay_near_the_exact_ones(trained, method):
    arguments = method, "adam", 3
    losses = [[record.loss for record in trained(*arguments, **how).records] for how in ({"precision": "fp8"}, {})]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.03)


def test_merged_weights_keep_what_the_adapters_learnt(run, reference):
    params, (adapters, scale) = run.states[-1].params, adapted(run)
    for name, parts in adapters.items():
        before, after = np.float64(params[name]), merged(params[name], pairs_in(params, name, parts), scale)
        reference.assert_close(after - before, summed(run, params)[name] - before, 1e-4, name)


@pytest.mark.parametrize("target", ["gate_proj", "lm_head", "proj", "blocks.0.attn.c_attn", "q_proj,v_proj", ""])
def test_a_target_that_is_no_layer_of_every_block_is_refused_with_those_that_are(trained, target):
    with pytest.raises(ValueError, match=r"give some of q_proj k_proj v_proj o_proj up_proj down_proj$"):
        trained(LoRA(RANK, lora_targets=("v_proj", target)), "adam", 1)
