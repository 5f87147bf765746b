"""Muon scaled by the inputs, in a real step: the squares are the plain model's, on every mesh."""

import jax
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT
from jsparse.config.methods import LoRA, Window
from jsparse.layers.linear import ChunkLinear
from jsparse.layers.window import window_starts
from jsparse.names import named_leaves, replace_leaves
from jsparse.training.trial_step import TrialStep

WINDOW = Window(0.3, reselect_interval=2)
LORA = LoRA(2)
FSDP = {"data_parallel": 2, "tensor_parallel": 2, "shard_weights": True}
EIGHT_BITS = {"precision": "fp8", "grad_accum": 2}


def input_squares(reference, weights, step):
    """Of each layer's input in the plain model, summed over the tokens that are not padding."""
    model, batch = GPT(reference.model, dtype="float32", rngs=nnx.Rngs(0)), reference.source(step)
    nnx.update(model, replace_leaves(nnx.state(model), jax.tree.map(jax.numpy.float32, weights)))
    names = {id(layer): ".".join(map(str, (*path, "weight"))) for path, layer in nnx.iter_modules(model)}
    squares, matmul = {}, ChunkLinear.matmul

    def recording(layer, x, bias):
        squares[names[id(layer)]] = np.square(np.float64(x))[batch.targets >= 0].sum(axis=0)
        return matmul(layer, x, bias)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChunkLinear, "matmul", recording)
        model(batch.inputs)
    return squares


def scaled_window(trained, how):
    """Only the run on one device goes on through a move."""
    return trained(WINDOW, "muon", 1 if how else 3, scaled=True, **how)


def stored_squares(run, step):
    (vector,) = [x for path, x in named_leaves(run.states[step].opt_state).items() if path.endswith("input_squares")]
    return {name: vector[places] for name, places in run.trainer.method.scaling.places.items()}


@pytest.mark.parametrize("how", [{}, {"sharded": True}, FSDP, EIGHT_BITS], ids=["single", "sharded", "fsdp", "fp8"])
def test_a_windows_first_step_is_scaled_by_its_own_inputs_without_the_padding(trained, reference, how):
    run, tolerance = scaled_window(trained, how), 0.15 if how is EIGHT_BITS else 2e-3
    first, method = scaled_window(trained, {}).states[0], run.trainer.method
    wanted, starts = input_squares(reference, first.params, 0), window_starts(method.windows, first.opt_state.turns)
    for name, got in stored_squares(run, 1).items():
        squares = np.float64(method.windows[name].take(wanted[name], starts[name]))
        reference.assert_close(got, squares, tolerance, name)
        parts = np.split(np.float64(run.first_gradient(name)), np.cumsum(reference.parts[name])[:-1])
        direction = np.vstack([reference.scaled_newton_schulz(part, np.float64(got)) for part in parts])
        old, new = run.states[0].method_state.master[name], run.states[1].method_state.master[name]
        reference.assert_close(new - old, -0.02 / 5 * (direction + 0.1 * old), 5e-3, name)
    assert stored_squares(run, 1).keys() == reference.parts.keys()


def test_the_squares_decay_during_a_hold_and_start_afresh_at_a_move(trained, reference):
    run, name = scaled_window(trained, {}), "blocks.0.attn.c_attn.weight"  # Its input never changes.

    def of_step(step):
        start = window_starts(run.trainer.method.windows, run.states[step + 1].opt_state.turns)[name]
        return input_squares(reference, run.states[0].params, step)[name][start : start + 5]

    reference.assert_close(stored_squares(run, 2)[name], 0.9 * of_step(0) + of_step(1), 1e-4)
    reference.assert_close(stored_squares(run, 3)[name], of_step(2), 1e-4)


@pytest.mark.parametrize("how", [{}, {"sharded": True, "shard_weights": True}], ids=["single", "fsdp"])
def test_loras_first_matrices_are_scaled_by_all_inputs(trained, reference, how):
    run = trained(LORA, "muon", 1, scaled=True, **how)
    plain = {name: weight for name, weight in run.states[0].params.items() if "lora" not in name}
    got = stored_squares(run, 1)
    for name, want in input_squares(reference, plain, 0).items():
        reference.assert_close(got.pop(name.replace("weight", "lora_a")), want, 1e-3, name)
    assert not got


@pytest.mark.parametrize("how", [{}, FSDP, EIGHT_BITS], ids=["single", "fsdp", "fp8"])
@pytest.mark.parametrize("room", [True, False], ids=["kept on the devices", "kept on the host"])
def test_a_trial_step_lowers_its_batchs_loss_and_leaves_the_state_as_it_was(trained, reference, monkeypatch, how, room):
    monkeypatch.setattr("jsparse.training.trial_step.fits_with_margin", lambda *arguments: room)
    run = scaled_window(trained, how)
    trainer = run.trainer
    state, batch, schedule = run.first_state(), reference.source(0), trainer.schedule
    fresh = jax.tree.map(np.array, state._replace(host_copies=None))
    before = trainer.losses(state.weights, batch)
    state, after = TrialStep(trainer, state).losses_after(state, 0.05, batch)
    trainer.schedule = schedule
    assert after.sum() < 0.99 * before.sum()
    now, then = (named_leaves(s) for s in (state._replace(host_copies=None), fresh))
    assert [name for name in then if np.array(now[name]).tobytes() != then[name].tobytes()] == []
