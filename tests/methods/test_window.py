"""Training a moving window of columns, against a masked dense reference."""

import dataclasses
import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Window
from jsparse.config.training import Optimizer
from jsparse.layers.window import window_starts
from jsparse.names import named_leaves
from jsparse.training.methods.window import WindowState
from jsparse.training.trainer import MOVE
from tests.training.helpers import make_trainer, unsharded

HOLD, STEPS = 2, 8
FROZEN = Window(0.3, reselect_interval=HOLD)
EVERYTHING = dataclasses.replace(FROZEN, relative_rate=True, train_embeddings=True)
WIDTHS = {"attn.c_attn": (16, 5), "attn.c_proj": (8, 2), "mlp.c_fc": (16, 5), "mlp.c_proj": (32, 10)}
"""The columns in a group, and in its window. Two shards could cut the columns of each `c_proj`."""
LLAMA = {"use_rope": True, "use_swiglu": True, "norm": "rms", "use_bias": False}


@pytest.fixture(scope="module")
def single(trained):
    return trained(EVERYTHING, "muon", STEPS)


@pytest.fixture(scope="module")
def sharded(trained):
    return trained(EVERYTHING, "muon", STEPS, sharded=True)


@pytest.fixture(scope="module")
def frozen(trained):
    return trained(FROZEN, "adam", STEPS)


def columns(run, state):
    """For each matrix: bool `[in]`, the columns of the window in `state`."""
    masks = {}
    for name, start in window_starts(run.trainer.method.windows, state.opt_state.turns).items():
        span, width = WIDTHS[name.removeprefix("blocks.0.").removesuffix(".weight")]
        masks[name] = np.isin(np.arange(state.params[name].shape[1]) % span, int(start) + np.arange(width))
    return masks


def moved(run, state):
    """`state` after a move, on one device."""
    trainer, state = run.trainer, jax.device_put(state, jax.devices("cpu")[0])
    batch = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), trainer.task.batch_shapes(4))
    return jax.tree.map(np.array, trainer.compile([HOLD])[MOVE](state, trainer.stack([batch])))


def planned(model, method, steps=1):
    return make_trainer(model, method, Optimizer(optimizer="muon"), steps=steps, device="cpu")


@pytest.mark.parametrize("which", ["single", "sharded", "frozen"])
def test_the_raw_gradient_is_the_windows_part_of_the_dense_one(request, reference, which):
    run = request.getfixturevalue(which)
    first = run.states[0]
    (loss, grads), masks = reference.loss_and_gradient(first.params, 0), columns(run, first)
    wanted = ({} if which == "frozen" else grads) | {name: grads[name][:, mask] for name, mask in masks.items()}
    for name, want in wanted.items():
        reference.assert_close(run.first_gradient(name), want, 1e-4, name)
    norm = np.sqrt(sum(np.sum(grad**2) for grad in wanted.values()))
    assert (run.records[0].loss, run.records[0].grad_norm) == pytest.approx((loss, norm), rel=1e-5)
    assert run.fused == ({"apart", "forward", "backward"} if which == "sharded" else set())


@pytest.mark.parametrize("which", ["single", "frozen"])
def test_steps_and_moves_are_those_of_a_masked_dense_rule_that_starts_afresh_in_each_window(request, reference, which):
    run, with_muon = request.getfixturevalue(which), which == "single"
    others = {name: reference.adam() for name in run.states[0].params if with_muon and name not in reference.parts}

    def scale(name):
        """With the relative rate, the first root mean square of each part."""
        first = np.float64(run.states[0].params[name])
        parts = np.split(first, np.cumsum(reference.parts.get(name, [0]))[:-1])
        rows = np.concatenate([np.full(len(part), np.sqrt(np.mean(part**2))) for part in parts])
        return rows.reshape(-1, *[1] * (first.ndim - 1)) if with_muon else 1

    for step, (old, new) in enumerate(itertools.pairwise(run.states)):
        masks = columns(run, new)
        if step % HOLD == 0:
            old = moved(run, old) if step else old
            rules = {
                n: reference.muon(parts) if with_muon else reference.adam() for n, parts in reference.parts.items()
            }
            masters = {name: np.float32(old.params[name][:, mask]) for name, mask in masks.items()}
        _, grads = reference.loss_and_gradient(old.params, step)
        for name, mask in masks.items():
            want = (step % HOLD + 1) / 5 * scale(name) * rules[name](grads[name][:, mask], masters[name])
            reference.assert_close(new.method_state.master[name] - masters[name], want, 2e-3, name)
            masters[name], weight = new.method_state.master[name], old.params[name].copy()
            weight[:, mask] = masters[name]
            assert new.params[name].tobytes() == weight.tobytes()
        for name, rule in others.items():
            want = scale(name) * rule(grads[name], old.params[name])
            reference.assert_close(new.params[name] - old.params[name], want, 2e-3, name)


def test_a_mesh_with_accumulation_and_rematerialisation_trains_the_weights_of_one_device(single, sharded, reference):
    first, want, got = single.states[0], single.states[-1], sharded.states[-1]
    for name, start in first.params.items():
        change = np.float64(want.params[name]) - np.float64(start)
        reference.assert_close(np.float64(got.params[name]) - np.float64(start), change, 0.02, name)


@pytest.mark.parametrize(
    "mesh",
    [{"data_parallel": 4}, pytest.param({"sharded": True}, marks=pytest.mark.slow)],
    ids=["4x1", "2x2"],
)
def test_fsdp_trains_the_weights_of_one_device(trained, single, mesh):
    trained(EVERYTHING, "muon", STEPS, shard_weights=True, **mesh).assert_same_as(single)


@pytest.mark.slow
def test_under_fsdp_muon_takes_the_same_strips_though_the_last_is_not_full(trained, monkeypatch):
    monkeypatch.setattr("jsparse.training.methods.window.STRIP", 8)
    run = functools.partial(trained, dataclasses.replace(EVERYTHING, active_fraction=0.29), "muon", 4)
    run(shard_weights=True, data_parallel=8).assert_same_as(run())


def test_a_state_from_the_middle_of_a_hold_goes_on_through_a_move_on_another_mesh(single, sharded, reference):
    states, _ = sharded.go_on(sharded.placed(single.states[HOLD + 1]), 2 * HOLD + 1)
    chex.assert_trees_all_equal(states[0], single.states[HOLD + 1])
    chex.assert_trees_all_close(
        states[-1].method_state.master, single.states[2 * HOLD + 1].method_state.master, atol=1e-5
    )


def test_nothing_outside_the_windows_changes_by_a_bit_under_weight_decay(frozen):
    for old, new in itertools.pairwise(frozen.states):
        before, after = columns(frozen, old), columns(frozen, new)
        for name, weight in old.params.items():
            still = ~(before[name] | after[name]) if name in before else slice(None)
            assert new.params[name][..., still].tobytes() == weight[..., still].tobytes(), name


def test_every_column_has_changed_after_one_round(frozen, reference):
    for name in reference.parts:
        assert (frozen.states[-1].params[name] != frozen.states[0].params[name]).any(axis=0).all(), name


@pytest.mark.parametrize("fraction", [0.25, 1 / 6, 0.1])
def test_by_default_a_run_of_a_hundred_steps_gets_round_all_columns(fraction):
    model = GPTConfig(vocab_size=23, n_layer=1, n_head=32, n_kv_head=8, n_embd=2048, **LLAMA)
    method = planned(model, Window(fraction), steps=100).method
    places = 1 + sum(map(method.moves, range(100)))
    assert all(places * window.width >= window.span for window in method.windows.values())


def test_only_the_windows_have_masters_and_muon_has_one_moment_for_them():
    model = GPTConfig(vocab_size=23, n_layer=1, n_head=2, n_embd=64, swiglu_intermediate_size=128, **LLAMA)
    trainer = planned(model, Window(0.25))
    state, windows = trainer.abstract_state, [(64, 16), (64, 32), (192, 16), (256, 16)]
    for part in (state.method_state.master, state.opt_state):
        assert sorted(leaf.shape for leaf in jax.tree.leaves(part) if leaf.size > len(windows)) == windows
    assert not state.compute_params
    assert {leaf.dtype.name for leaf in state.params.values() if leaf.ndim == 2} == {"bfloat16"}
    assert trainer.method.matrices["blocks.0.mlp.c_fc.weight"].parts == (128, 128)


def test_moves_to_other_places_compile_nothing(single, reference, caplog):
    state = single.placed(single.states[-1])
    unsharded(single.trainer, state)
    with jax.log_compiles():
        states, _ = single.go_on(state, STEPS + 2 * HOLD)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    assert (states[-1].opt_state.turns == states[0].opt_state.turns + 2).all()


def test_updates_under_half_a_unit_in_the_last_place_survive_a_move_on_average(frozen):
    state, unit, kept = frozen.states[HOLD], 2.0**-7, []
    masks, ones = columns(frozen, state), jax.tree.map(np.ones_like, state.params)
    master = jax.tree.map(lambda leaf: np.full_like(leaf, 1 + unit / 8), state.method_state.master)
    for step in range(20):
        after = moved(frozen, state._replace(step=np.int32(step), params=ones, method_state=WindowState(master)))
        kept.append(np.concatenate([np.float64(after.params[name][:, mask]).ravel() for name, mask in masks.items()]))
    assert set(np.unique(kept)) == {1, 1 + unit}
    assert np.mean(kept) - 1 == pytest.approx(unit / 8, rel=0.1)
    assert np.all(np.mean(kept, axis=0) - 1 < 0.6 * unit)  # Each move has noise of its own.


@pytest.mark.parametrize("which", ["single", "frozen"])
def test_a_step_that_is_not_finite_changes_nothing(request, which):
    run = request.getfixturevalue(which)
    state = run.states[1]
    state = state._replace(params=state.params | {"ln_f.bias": np.full(16, np.inf, np.float32)})
    (_, after), (record,) = run.go_on(run.placed(state), 2)
    assert record.skipped
    before, after = (named_leaves(s._replace(step=None)) for s in (state, after))
    assert [name for name in before if after[name].tobytes() != before[name].tobytes()] == []


@pytest.mark.slow
def test_in_fp8_the_losses_stay_near_the_exact_ones(trained, frozen):
    rough = trained(FROZEN, "adam", 4, precision="fp8")
    losses = [[record.loss for record in run.records[:4]] for run in (rough, frozen)]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.03)


def test_a_relative_rate_moves_weights_of_any_size_by_the_same_share(single, reference):
    first, name = single.states[0], "blocks.0.mlp.c_proj.weight"
    shares = []
    for factor in (1, 1 / 16):
        weights = first.params | {name: first.params[name] * jnp.bfloat16(factor)}
        (old, new), _ = single.go_on(single.trainer.init(0, weights), 1)
        shares.append(
            np.linalg.norm(new.method_state.master[name] - old.method_state.master[name])
            / np.linalg.norm(old.method_state.master[name])
        )
    assert shares[1] == pytest.approx(shares[0], rel=0.1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_in_bfloat16_the_gradient_and_the_step_are_near_those_in_float32(trained, single, reference, device):
    run = trained(EVERYTHING, "muon", HOLD + 1, device=device, dtype="bfloat16", steps_per_call=2)
    for name in reference.parts:
        reference.assert_close(run.first_gradient(name), single.first_gradient(name), 0.05, name)
        got, want = (
            r.states[HOLD].method_state.master[name] - r.states[0].method_state.master[name] for r in (run, single)
        )
        reference.assert_close(got, want, 0.2, name)
    assert run.records[HOLD].loss == pytest.approx(single.records[HOLD].loss, rel=0.01)
