"""Compact state and the importance policy, through the real step."""

import dataclasses
import functools
import gc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import COMPACT_RECIPE, Chunks, Full
from jsparse.config.training import Optimizer
from jsparse.optim.rounding import round_stochastically
from jsparse.parallel.mesh import abstract_mesh
from jsparse.training.memory import plan_memory
from jsparse.training.trainer import MOVE
from tests.training.helpers import drawn_state, make_trainer, placed, train, uneven_batches, unsharded

MODEL = GPTConfig(vocab_size=23, block_size=8, n_layer=1, n_head=2, n_embd=16, dropout=0)
LLAMA = dataclasses.replace(MODEL, use_swiglu=True, swiglu_intermediate_size=32, use_rope=True, dropout=0.2)
COMPACT = Chunks(**COMPACT_RECIPE | {"active_fraction": 0.4}, chunk_size=8, reselect_interval=3)
ADAMW = Optimizer(learning_rate=0.003, adam_eps=1e-4, grad_clip=0.2, warmup_ratio=0, lr_min_ratio=1)


source = uneven_batches(MODEL, [8, 0, 3, 6])


@functools.cache
def trainer_for(method=COMPACT, model=MODEL, **execution):
    return make_trainer(model, method, ADAMW, steps=300, dtype="float32", **execution)


def chunks_of(layout, leaves):
    """Each chunk as float64 `[rows, inputs and bias]`."""
    layers = [np.column_stack([np.float64(leaves[name]) for name in layer.names]) for layer in layout.layers]
    return [chunk for rows in layers for chunk in np.split(rows, len(rows) // layout.chunk_size)]


def masters_of(layout, state):
    ids = np.flatnonzero(np.asarray(state.method_state.rested) == 0)
    return dict(
        zip(
            ids,
            (m.T for m in np.split(np.array(state.method_state.master), np.cumsum(layout.lines[ids]))),
            strict=False,
        )
    )


def rounded(x):
    return np.float64(np.float32(x).astype(jnp.bfloat16))


@functools.cache
def dense_gradient():
    model = trainer_for(implementation="xla").objective
    gradient = jax.jit(jax.grad(lambda weights, batch: model.bind(weights).loss(*batch) / 17))
    return lambda weights, batch: jax.device_get(gradient(jax.tree.map(np.float32, weights), batch))


def test_the_step_is_adamw_on_masters_that_stay_come_and_go_with_their_chunks(implementation):
    trainer = trainer_for(implementation=implementation or "auto")
    layout, state, held, stayed, left = trainer.method.plan.layout, trainer.init(0), {}, 0, 0
    first = jax.tree.map(np.array, state.params)
    for step in range(7):
        before = chunks_of(layout, state.params)
        if step % 3 == 0:  # The selection alone, to see the weights that the step starts from.
            probed = trainer.compile([step])[MOVE](jax.tree.map(jnp.copy, state), trainer.stack([source(step)]))
        weights = jax.tree.map(np.array, (probed if step % 3 == 0 else state).params)
        state, (record,) = train(trainer, source, step + 1, state)
        active, after = set(np.flatnonzero(record.active)), chunks_of(layout, state.params)
        assert step % 3 == 0 or active == set(held)
        stayed += step % 3 == 0 and len(active & set(held))
        for chunk in set(range(layout.n_chunks)) - active:
            if chunk in held:
                left += 1
                master = held.pop(chunk)[0]
                assert (abs(after[chunk] - master) <= abs(master) * 2**-7 + 1e-6).all()
                assert (after[chunk] != before[chunk]).any()
            else:
                np.testing.assert_array_equal(after[chunk], before[chunk])

        grads = dense_gradient()(weights, source(step))
        by_chunk, norms = chunks_of(layout, grads), [g for name, g in grads.items() if "ln" in name]
        norm = np.sqrt(sum(np.square(g).sum() for g in [*norms, *(by_chunk[chunk] for chunk in active)]))
        assert record.grad_norm == pytest.approx(norm, rel=1e-4)
        for chunk, got in masters_of(layout, state).items():
            w, m, v, t = held.get(chunk, (before[chunk], 0, 0, 0))
            g, t = by_chunk[chunk] * min(1, 0.2 / norm), t + 1
            m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
            direction = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.95**t)) + 1e-4)
            direction[:, :-1] += 0.1 * w[:, :-1]
            held[chunk] = w - 0.003 * min(1, t / 5) * direction, m, v, t
            np.testing.assert_allclose(got, held[chunk][0], atol=1e-6)
            np.testing.assert_array_equal(after[chunk], np.column_stack([rounded(got[:, :-1]), got[:, -1]]))
    assert stayed and left
    same = {name for name, leaf in state.params.items() if np.array_equal(leaf, first[name])}
    assert same >= {"tok_emb.weight", "pos_emb.weight", "lm_head.weight", "lm_head.bias"}
    assert "ln_f.weight" not in same


def test_stochastic_rounding_keeps_the_mean_of_an_update_that_nearest_rounding_loses():
    x = np.float32([1 + 2**-10, -3 - 2**-9, 0.5, 0, 1e-20, np.inf])
    draws = np.float64(round_stochastically(jnp.tile(x, (40_000, 1)), jax.random.key(0)))
    assert rounded(x[:2]).tolist() == [1, -3]
    np.testing.assert_allclose(draws.mean(axis=0), x, rtol=8e-5)
    np.testing.assert_array_equal(draws[:, :5], rounded(draws[:, :5]))
    assert [len(set(column)) for column in draws.T] == [2, 2, 1, 1, 2, 1]


def test_the_probe_estimates_every_chunks_gradient_norm_without_bias():
    trainer = trainer_for(implementation="xla")
    state, layout = trainer.init(0), trainer.method.plan.layout
    score = jax.jit(lambda step: trainer.method.scores(state._replace(step=step), source(0)))
    estimates = np.square([score(step) for step in range(200)])
    exact = [np.square(chunk[:, :-1]).sum() for chunk in chunks_of(layout, dense_gradient()(state.params, source(0)))]
    np.testing.assert_allclose(estimates.mean(axis=0), exact, rtol=0.08)
    assert (estimates.std(axis=0) < 0.4 * np.array(exact)).all()


def test_after_a_hundred_selections_every_chunk_has_trained_and_the_state_is_as_large_as_the_plan_says():
    def held():
        gc.collect()
        return sum({array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays() if one(array)}.values())

    def one(array):
        return len(array.devices()) == 1 and array.size

    trainer = trainer_for(implementation="xla")
    train(trainer, source, 1)
    plan, before = plan_memory(trainer), held()
    state, records = train(trainer, source, 300)
    active, shares = np.array([r.active for r in records]), [r.active_fraction for r in records]
    del records  # They are views of the devices' arrays.
    assert held() - before == plan.weights + plan.optimizer == sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    assert active.any(axis=0).all() and max(shares) <= 0.4


@functools.cache
def whole_run(method, **execution):
    trainer = trainer_for(method, LLAMA, device="cpu", **execution)
    state, records = train(trainer, source, 7, drawn_state(trainer, LLAMA))
    return unsharded(trainer, state), records


@pytest.mark.parametrize("state", ["compact", "full"])
@pytest.mark.slow
def test_shards_replicas_accumulation_and_rematerialisation_change_nothing(state):
    method = dataclasses.replace(COMPACT, optimizer_state=state, train_embeddings=True)
    mesh = {"tensor_parallel": 2, "data_parallel": 2, "grad_accum": 2, "remat": True, "steps_per_call": 2}
    (got, got_records), (want, want_records) = whole_run(method, **mesh), whole_run(method)
    assert len({record.active.tobytes() for record in want_records}) == 3
    chex.assert_trees_all_close(got_records, want_records, rtol=1e-3)
    chex.assert_trees_all_close(got._replace(params={}), want._replace(params={}), rtol=1e-2, atol=2e-5)
    for name, leaf in want.params.items():  # A master that differs in its last bit may round the other way.
        assert np.isclose(np.float32(got.params[name]), np.float32(leaf), atol=2e-5).mean() > 0.99

    trainer = trainer_for(method, LLAMA, device="cpu", **mesh)
    chex.assert_trees_all_equal(unsharded(trainer, placed(trainer, want)), want)


def test_a_step_that_is_not_finite_keeps_the_pools():
    trainer = trainer_for(implementation="xla")
    state, _ = train(trainer, source, 1)
    state.params["ln_f.bias"] = state.params["ln_f.bias"].at[0].set(np.inf)
    before = jax.tree.map(np.array, state)
    state, _ = train(trainer, source, 3, state)
    chex.assert_trees_all_equal(jax.device_get(state), before._replace(step=np.int32(3)))
    state, (record,) = train(trainer, source, 4, state)  # Its probe is not finite either.
    assert record.skipped and 0.2 < record.active_fraction <= 0.4
    chex.assert_tree_all_finite((state.method_state.master, state.opt_state))


def test_neither_program_makes_a_gradient_of_a_whole_matrix():
    model = dataclasses.replace(LLAMA, n_embd=40, swiglu_intermediate_size=56)

    def matrix_matmuls(method, program):
        trainer = make_trainer(model, method, ADAMW, mesh=abstract_mesh(2, 1))
        lines = trainer.lower(trainer.programs(0)[program]).as_text().splitlines()
        results = {line.rpartition("-> tensor<")[2].rpartition("x")[0] for line in lines if "dot_general" in line}
        shapes = [leaf.shape for leaf in trainer.model_info.shapes.values() if leaf.ndim == 2]
        shapes.append((model.padded_vocab_size, model.n_embd + 8))  # The head's, with the columns for its bias.
        return results & {f"{a}x{b}" for shape in shapes for a, b in (shape, shape[::-1])}

    assert len(matrix_matmuls(Full(), 0)) >= 5
    assert not matrix_matmuls(COMPACT, 0) | matrix_matmuls(COMPACT, 1)


@pytest.mark.parametrize(("warmup", "anneal", "state"), [(0, 0, "compact"), (2, 7, "compact"), (4, 7, "full")])
def test_a_held_selection_always_fits_its_pool_and_no_call_spans_two(warmup, anneal, state):
    method = dataclasses.replace(COMPACT, warmup_steps=warmup, anneal_steps=anneal, optimizer_state=state)
    trainer = trainer_for(method, steps_per_call=2)
    plan, needed = trainer.method.plan, None
    for call in trainer.calls(0, 20):
        assert not any(map(plan.reselects, call[1:]))
        if plan.reselects(call.start):
            needed = plan.selector.capacity(int(plan.selector.allowance(plan.fraction(call.start))))
        assert plan.capacity(call.start) is None if needed is None else plan.capacity(call.start) >= needed
    steady = [step for step in range(plan.steady_from, 20) if plan.reselects(step)]
    assert steady == list(range(plan.steady_from, 20, 3))
    assert plan.fraction(plan.steady_from) == pytest.approx(0.4)
