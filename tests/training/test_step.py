import dataclasses

import chex
import jax
import numpy as np
import optax
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Chunks, Full
from jsparse.config.training import Execution, Optimizer
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer
from tests.training.helpers import drawn_state, make_trainer, train, uneven_batches

MODEL = GPTConfig(vocab_size=23, block_size=8, n_layer=1, n_head=2, n_embd=16, dropout=0.2, attention_dropout=0.1)
DENSE, SPARSE = Full(), Chunks(0.3, 8, warmup_steps=0, anneal_steps=0)
ADAMW = Optimizer(learning_rate=0.01, adam_eps=1e-4, grad_clip=0.2, warmup_ratio=0)


source = uneven_batches(MODEL, [8, 0, 3, 6])


def trainer_for(method, model=MODEL, **execution):
    return make_trainer(model, method, ADAMW, **{"dtype": "float32"} | execution)


@pytest.fixture(scope="module", params=[DENSE, SPARSE], ids=["dense", "sparse"])
def plain(request):
    return request.param, trainer_for(request.param)


@pytest.mark.slow
def test_accumulation_rematerialisation_and_longer_calls_give_the_same_update_with_dropout_on(plain):
    method, trainer = plain
    other = trainer_for(method, grad_accum=4, remat=True, steps_per_call=2)
    got, want = (train(each, source, 3, drawn_state(each, MODEL)) for each in (other, trainer))
    chex.assert_trees_all_close(got, want, rtol=1e-4, atol=1e-6)


def test_no_argument_of_a_step_is_still_on_the_host(plain, monkeypatch):
    """Its transfer would begin inside the call, and on a GPU could break the loading of cuDNN's graphs."""
    call, kinds = jax.stages.Compiled.__call__, set()

    def watched(program, *arguments):
        kinds.update(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))
        return call(program, *arguments)

    monkeypatch.setattr(jax.stages.Compiled, "__call__", watched)
    train(plain[1], source, 1)
    assert kinds == {True}


def test_a_step_that_is_not_finite_changes_nothing_but_the_step_number(plain):
    _, trainer = plain
    state, _ = train(trainer, source, 1)
    state.params["pos_emb.weight"] = state.params["pos_emb.weight"].at[0, 0].set(np.inf)
    before = jax.tree.map(np.array, state)
    after, (record,) = train(trainer, source, 2, state)
    assert record.skipped
    chex.assert_trees_all_equal(jax.device_get(after), before._replace(step=np.int32(2)))


def gradient_of(trainer):
    def loss(weights, batch):
        return trainer.objective.bind(weights).loss(*batch) / np.sum(source(0).targets >= 0)

    return jax.jit(jax.grad(loss))


def test_the_dense_step_is_optaxs_clipped_adamw_with_decay_on_matrices():
    trainer = trainer_for(DENSE, dataclasses.replace(MODEL, dropout=0, attention_dropout=0))
    matrices = lambda params: {name: leaf.ndim == 2 for name, leaf in params.items()}  # noqa: E731
    adamw = optax.adamw(trainer.schedule, b2=0.95, eps=1e-4, weight_decay=0.1, mask=matrices)
    optimizer, gradient = optax.chain(optax.clip_by_global_norm(0.2), adamw), gradient_of(trainer)
    params, update = trainer.init(0).params, jax.jit(optimizer.update)
    state, (got, records) = optimizer.init(params), train(trainer, source, 3)
    for step, record in enumerate(records):
        grads = gradient(params, source(step))
        assert record.grad_norm == pytest.approx(float(optax.tree.norm(grads)), rel=1e-4)
        assert record.grad_norm > 0.2
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(got.params, params, atol=1e-5)


@pytest.mark.slow
def test_the_oracle_takes_the_true_top_k_of_this_steps_gradient():
    model = dataclasses.replace(MODEL, dropout=0, attention_dropout=0)
    trainer = trainer_for(dataclasses.replace(SPARSE, policy="oracle_current"), model)
    state, gradient = drawn_state(trainer, model), gradient_of(trainer)
    for step in range(3):
        grads = jax.device_get(gradient(state.params, source(step)))
        layers = [np.column_stack([grads[name] for name in layer.names]) for layer in trainer.method.plan.layout.layers]
        norms = np.concatenate([np.linalg.norm(rows.reshape(len(rows) // 8, -1), axis=1) for rows in layers])
        state, (record,) = train(trainer, source, step + 1, state)
        assert set(np.flatnonzero(record.active)) == set(np.argsort(norms)[-5:])


@pytest.mark.slow
def test_the_bfloat16_copies_are_always_the_rounded_masters(implementation):
    trainer = trainer_for(SPARSE, dtype="bfloat16", implementation=implementation or "auto")
    state, records = train(trainer, source, 3, drawn_state(trainer, MODEL))
    assert not any(record.skipped for record in records)
    assert set(trainer.method.plan.layout.names) < set(state.compute_params)
    chex.assert_trees_all_equal(
        state.compute_params, {name: state.params[name].astype("bfloat16") for name in state.compute_params}
    )


@pytest.mark.parametrize(("warmup", "anneal", "budget"), [(50, 200, "chunks"), (0, 7, "weights"), (3, 0, "chunks")])
def test_a_whole_run_needs_at_most_three_steps_and_each_pool_is_large_enough(warmup, anneal, budget):
    plan = trainer_for(Chunks(0.1, 64, warmup, anneal, budget=budget), GPTConfig()).method.plan
    capacities = [plan.capacity(step) for step in range(1000)]
    assert len(set(capacities)) <= 3
    for step, capacity in enumerate(capacities[:300]):
        allowance = int(plan.selector.allowance(plan.fraction(step)))
        assert (capacity is None) == (plan.fraction(step) >= 0.999)
        assert capacity is None or capacity >= plan.selector.capacity(allowance)


def test_a_call_never_spans_two_executables():
    trainer = trainer_for(Chunks(0.1, 8, warmup_steps=4, anneal_steps=3), steps_per_call=3)
    assert [list(call) for call in trainer.calls(1, 11)] == [[1, 2, 3], [4], [5, 6], [7, 8, 9], [10]]


def test_a_tasks_own_metrics_arrive_as_means_over_the_targets_of_all_micro_batches():
    class Counting(LanguageTask):
        def loss(self, model, batch, keys, *, remat):
            total, _ = super().loss(model, batch, keys, remat=remat)
            return total, {"odd": ((batch.targets > 0) & (batch.targets % 2 == 1)).sum()}

    trainer = Trainer(Counting(MODEL), DENSE, ADAMW, Execution(data_parallel=1, grad_accum=2), batch_size=4, steps=1)
    (record,), targets = train(trainer, source, 1)[1], source(0).targets
    assert record.metrics == pytest.approx({"odd": np.mean(targets[targets >= 0] % 2)})
