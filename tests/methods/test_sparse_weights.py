"""Steps and moves of a GPT with sparse weights, beside the plain model with zeros in their place."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
import scipy.stats
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.config.methods import Full
from jsparse.config.pruning import Pruning
from jsparse.config.training import Execution, Optimizer
from jsparse.names import named_leaves, replace_leaves
from jsparse.parallel.mesh import abstract_mesh
from jsparse.tasks.pruned import PrunedTask
from jsparse.training.trainer import MOVE, Trainer
from tests.training.helpers import train, uneven_batches

MODEL = GPTConfig(vocab_size=23, block_size=6, n_layer=1, n_head=2, n_embd=32, dropout=0, use_bias=False)
SHAPES = {"blocks.0.mlp.c_fc": (128, 32), "blocks.0.mlp.c_proj": (32, 128)}
OPTIMIZER = Optimizer(0.02, adam_eps=1e-4, grad_clip=0.1, warmup_ratio=0, lr_min_ratio=1)
STEPS = 8


source = uneven_batches(MODEL, [6] * 4)


@functools.cache
def trainer(block, schedule="rigl", optimizer="adam", **execution):
    moving = {} if schedule == "gradual" else {"regrow_share": 0.6}
    task = PrunedTask(Pruning(0.375, block, weight_schedule=schedule, prune_interval=2, **moving), MODEL)
    rule, how = dataclasses.replace(OPTIMIZER, optimizer=optimizer), Execution(**{"data_parallel": 1} | execution)
    return Trainer(task, Full(), rule, dataclasses.replace(how, dtype="float32"), batch_size=4, steps=STEPS)


def trained(trainer, stop, state=None):
    return train(trainer, source, stop, state)[0]


def cells(params, layer, block):
    rows, columns = (side // block for side in SHAPES[layer])
    return np.unpackbits(np.asarray(params[f"{layer}.mask"]))[: rows * columns].reshape(rows, columns) == 1


def with_zeros(arrays, params, block):
    """`arrays` in the plain model's form, by scipy."""
    dense = {name: np.array(array) for name, array in arrays.items() if ".mlp." not in name}
    for layer, shape in SHAPES.items():
        grid = scipy.sparse.csr_array(cells(params, layer, block))
        values = np.array(arrays[f"{layer}.values"]).reshape(-1, block, block)
        dense[f"{layer}.weight"] = scipy.sparse.bsr_array((values, grid.indices, grid.indptr), shape).toarray()
    return dense


def norms(matrix, block):
    return np.sqrt((np.float64(matrix) ** 2).reshape(len(matrix) // block, block, -1, block).sum(axis=(1, 3)))


def best(scores, count):
    """Of equals, the first."""
    return scipy.stats.rankdata(-scores, "ordinal").reshape(scores.shape) <= count


@jax.jit
@jax.grad
def gradient(weights, batch):
    graph, state = nnx.split(nnx.eval_shape(lambda: GPT(MODEL, dtype="float32", rngs=nnx.Rngs(0))))
    logits = nnx.merge(graph, replace_leaves(state, weights))(batch.inputs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean()


@pytest.mark.parametrize("block", [16, pytest.param(1, marks=pytest.mark.slow)])
def test_steps_and_regrowth_are_those_of_adamw_and_rigl_on_a_masked_dense_model(block):
    decays = functools.partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    rule = optax.chain(
        optax.clip_by_global_norm(0.1), optax.adamw(0.02, b2=0.95, eps=1e-4, weight_decay=0.1, mask=decays)
    )
    update = jax.jit(rule.update)
    state = trainer(block).init(0)
    weights = with_zeros(state.params, state.params, block)
    masks, opt_state = {layer: cells(state.params, layer, block) for layer in SHAPES}, rule.init(weights)
    first = dict(masks)

    def masked(arrays):
        return arrays | {
            f"{n}.weight": arrays[f"{n}.weight"] * np.kron(m, np.ones((block, block), "f")) for n, m in masks.items()
        }

    for step in range(STEPS):
        if step in (2, 4):  # The schedule ends at step 6.
            grads = gradient(weights, source(step))
            grown = {}
            for layer, mask in masks.items():
                moved = round(0.6 * (1 + np.cos(np.pi * step / 6)) / 2 * mask.sum())
                grown[layer] = best(np.where(mask, -1, norms(grads[f"{layer}.weight"], block)), moved)
                masks[layer] = best(norms(weights[f"{layer}.weight"], block), mask.sum() - moved)
            moments = {name: masked(optax.tree.get(opt_state, name)) for name in ("mu", "nu")}
            weights, opt_state = masked(weights), optax.tree.set(opt_state, **moments)
            masks = {layer: mask | grown[layer] for layer, mask in masks.items()}
        updates, opt_state = update(masked(gradient(weights, source(step))), opt_state, weights)
        weights = {name: weight + np.asarray(updates[name]) for name, weight in weights.items()}

    state = trained(trainer(block), STEPS, state)
    for layer, mask in masks.items():
        np.testing.assert_array_equal(cells(state.params, layer, block), mask)
        assert (mask != first[layer]).any()
    for name, weight in with_zeros(state.params, state.params, block).items():
        np.testing.assert_allclose(weight, weights[name], atol=2e-5, err_msg=name)


def test_first_patterns_fill_rows_and_columns_evenly_and_keep_the_dense_layers_gain():
    params = trainer(16).init(1).params
    dense = with_zeros(params, params, 16)
    for layer in SHAPES:
        mask = cells(params, layer, 16)
        assert (mask.sum(), np.ptp(mask.sum(axis=0)) <= 1, np.ptp(mask.sum(axis=1)) <= 1) == (6, True, True)
        # Uniform within 1 over the root of the inputs gives an output a third of its input's variance.
        assert np.square(dense[f"{layer}.weight"]).sum(axis=1).mean() == pytest.approx(1 / 3, rel=0.1)


@pytest.mark.slow
def test_replicas_with_micro_batches_and_remat_reach_the_pattern_and_weights_of_one_device():
    alone = trained(trainer(16), STEPS)
    shared = trained(trainer(16, data_parallel=2, grad_accum=2, remat=True), STEPS)
    for name, leaf in named_leaves(shared.params).items():
        for replica in leaf.addressable_shards:
            np.testing.assert_allclose(replica.data, alone.params[name], atol=2e-5, err_msg=name)


@pytest.mark.slow
def test_random_regrowth_carries_any_rules_state_and_starts_new_blocks_at_zero():
    run = trainer(16, "set", "muon")
    before = jax.tree.map(np.array, state := trained(run, 2))
    after = run.method.on_host(run.compile([2])[MOVE](state, run.stack([source(2)])))

    def stores(state):
        adam = {name: leaf for name, leaf in named_leaves(state.opt_state).items() if ".mlp." in name}
        moments = [{n[n.index("blocks.") :]: a for n, a in adam.items() if f".{kind}." in n} for kind in ("mu", "nu")]
        return [with_zeros(arrays, state.params, 16) for arrays in (state.params, *moments)]

    for layer in SHAPES:
        old, new = (cells(s.params, layer, 16) for s in (before, after))
        kept = best(norms(stores(before)[0][f"{layer}.weight"], 16), 3)
        assert (new.sum(), (old & new).tolist()) == (6, kept.tolist())
        for was, now in zip(stores(before), stores(after), strict=True):
            assert now[f"{layer}.weight"].any()
            np.testing.assert_array_equal(
                now[f"{layer}.weight"], was[f"{layer}.weight"] * np.kron(kept, np.ones((16, 16)))
            )


@pytest.mark.parametrize(("block", "optimizer"), [(1, "adam"), pytest.param(16, "muon", marks=pytest.mark.slow)])
def test_gradual_pruning_removes_the_smallest_along_a_cubic_and_they_stay_zero(block, optimizer):
    run = trainer(block, "gradual", optimizer)
    state, size = run.init(0), 128 * 32 // block**2
    expected = {layer: np.ones(size, bool) for layer in SHAPES}
    for step in range(STEPS):
        if step in (2, 4, 6):
            count = round(size * (0.375 + 0.625 * (1 - step / 6) ** 3))
            expected = {layer: best(norms(state.params[f"{layer}.weight"], block), count) for layer in SHAPES}
        state = trained(run, step + 1, state)
        for layer, kept in expected.items():
            np.testing.assert_array_equal(norms(state.params[f"{layer}.weight"], block).ravel() > 0, kept.ravel())
    assert [kept.mean() for kept in expected.values()] == [0.375] * 2


@pytest.mark.parametrize("block", [pytest.param(1, marks=pytest.mark.slow), 64])
def test_the_step_and_the_move_lower_for_two_cards_without_a_call_to_the_host(block):
    task = PrunedTask(Pruning(0.25, block), dataclasses.replace(MODEL, n_embd=128, block_size=128, use_bias=True))
    run = Trainer(
        task, Full(), OPTIMIZER, Execution(steps_per_call=1), batch_size=4, steps=1000, mesh=abstract_mesh(2, 1)
    )
    assert run.programs(100) == [MOVE, None]
    for program in run.programs(100):
        text = run.lower(program).as_text()
        assert "all_reduce" in text
        assert "callback" not in text
