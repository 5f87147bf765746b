"""Muon against Newton-Schulz in float64: alone, and as the optimizer of dense and chunk-sparse training."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Chunks, Full
from jsparse.config.training import Optimizer
from jsparse.optim.muon import Matrix, orthogonalize
from tests.training.helpers import make_trainer

CHUNKS = {"active_fraction": 0.4, "chunk_size": 8, "warmup_steps": 0, "anneal_steps": 0, "policy": "random"}
ANYWHERE = pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


def orthogonalized(grads, matrices, dtype, device="cpu"):
    rule = orthogonalize({name: matrices.get(name, Matrix()) for name in grads}, dtype)
    grads = jax.device_put({name: np.float32(grad) for name, grad in grads.items()}, jax.devices(device)[0])
    return jax.device_get(jax.jit(lambda grads: rule.update(grads, rule.init(grads))[0])(grads))


def with_spectrum(values, rows, seed=0):
    rng = np.random.default_rng(seed)
    left, right = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (rows, len(values)))
    return left * values @ right.T


def test_tall_wide_tiny_and_zero_matrices_get_the_five_steps_of_newton_schulz(reference):
    rng = np.random.default_rng(0)
    shapes = {"tall": (40, 12), "wide": (12, 40), "row": (1, 7), "small": (40, 12), "large": (40, 12), "zero": (40, 12)}
    sizes = {"small": 1e-10, "large": 1e10, "zero": 0}
    grads = {name: rng.normal(size=shape) * sizes.get(name, 1) for name, shape in shapes.items()}
    grads["low rank"] = with_spectrum(np.r_[1, 0.1, np.zeros(10)], 40)
    for name, update in orthogonalized(grads, {}, jnp.float32).items():
        reference.assert_close(update, reference.newton_schulz(grads[name]), 1e-3, name)


@pytest.mark.parametrize(("columns", "strip", "cuts"), [(48, 16, [16, 32]), (35, 16, [16, 32]), (13, 16, [])])
def test_each_strip_of_each_part_is_a_matrix_of_its_own(reference, columns, strip, cuts):
    grad = np.random.default_rng(0).normal(size=(40, columns)) * np.geomspace(1, 100, 40)[:, None]
    want = np.block([[reference.newton_schulz(s) for s in np.hsplit(part, cuts)] for part in np.split(grad, [24, 32])])
    reference.assert_close(orthogonalized({"w": grad}, {"w": Matrix((24, 8, 8), strip)}, jnp.float32)["w"], want, 1e-3)


@ANYWHERE
def test_in_bfloat16_an_update_is_finite_and_close_for_any_spectrum(reference, device):
    ranks = np.arange(1, 257.0)
    spectra = {"flat": ranks**0, "slow": ranks**-0.5, "fast": ranks**-1, "steep": ranks**-2}
    spectra |= {"rank 1": 1.0 * (ranks <= 1), "rank 8": 1.0 * (ranks <= 8)}
    grads = {name: 1e-4 * with_spectrum(values, 384) for name, values in spectra.items()}
    grads["outlier"] = grads["slow"] * np.where(ranks == 7, 100, 1)
    grads["constant"] = np.ones((384, 256))
    for name, update in orthogonalized(grads, {}, jnp.bfloat16, device).items():
        want = reference.newton_schulz(np.float32(grads[name]).astype(jnp.bfloat16).astype(np.float64))
        # Where singular values are missing, the steps blow up the rounding noise in their place.
        reference.assert_close(update, want, 0.05 if name in ("flat", "slow", "fast", "outlier") else 0.4, name)


def test_dense_training_on_a_mesh_takes_muons_steps_on_the_matrices_and_adams_on_the_rest(trained, reference):
    run = trained(Full(), "muon", 3, sharded=True)
    rules = {
        n: reference.muon(reference.parts[n]) if n in reference.parts else reference.adam()
        for n in run.states[0].params
    }
    for step, (old, new) in enumerate(zip(run.states, run.states[1:], strict=False)):
        _, grads = reference.loss_and_gradient(old.params, step)
        for name, rule in rules.items():
            if not step:
                reference.assert_close(run.first_gradient(name), grads[name], 1e-4, name)
            want = rule(grads[name], old.params[name])
            reference.assert_close(new.params[name] - old.params[name], want, 2e-3, name)


@pytest.mark.slow
def test_each_active_chunk_takes_muons_step_with_the_momentum_of_its_own_active_steps(trained, reference):
    run, rules = trained(Chunks(**CHUNKS), "muon", 4), {}
    chunks = [(name, slice(row, row + 8)) for name, parts in reference.parts.items() for row in range(0, sum(parts), 8)]
    for step, (old, new) in enumerate(zip(run.states, run.states[1:], strict=False)):
        _, grads = reference.loss_and_gradient(old.params, step)
        for index, ((name, rows), active) in enumerate(zip(chunks, run.records[step].active, strict=True)):
            for leaf, fresh in ((name, reference.muon((8,))), (name.replace("weight", "bias"), reference.adam())):
                before, rule = old.params[leaf][rows], rules.setdefault((leaf, index), fresh)
                want = rule(grads[leaf][rows], before) if active else 0 * before
                np.testing.assert_allclose(new.params[leaf][rows] - before, want, atol=2e-5 * active, err_msg=leaf)
    assert len({record.active.tobytes() for record in run.records}) > 1


@pytest.mark.slow
def test_with_compact_state_each_held_chunk_takes_muons_steps_at_a_rising_rate(trained, reference):
    run = trained(Chunks(**CHUNKS, optimizer_state="compact", reselect_interval=4), "muon", 4)
    chunks = [(name, slice(row, row + 8)) for name, parts in reference.parts.items() for row in range(0, sum(parts), 8)]
    grads = [reference.loss_and_gradient(state.params, step)[1] for step, state in enumerate(run.states[:-1])]
    for (name, rows), active in zip(chunks, run.records[0].active, strict=True):
        want, rule = np.float64(run.states[0].params[name][rows]), reference.muon((8,))
        for step in range(4 * active):
            want += (step + 1) / 5 * rule(grads[step][name][rows], want)
        np.testing.assert_allclose(np.float64(run.states[4].params[name][rows]), want, rtol=2**-8, atol=2e-5)
    assert run.records[0].active.any()


@pytest.mark.slow
def test_chunks_in_fp8_keep_near_the_exact_losses(trained):
    losses = [
        [r.loss for r in trained(Chunks(**CHUNKS), "muon", 4, **how).records] for how in ({"precision": "fp8"}, {})
    ]
    assert losses[0] != losses[1]
    np.testing.assert_allclose(*losses, rtol=0.03)


def test_chunks_with_muon_refuse_tensor_parallelism_and_name_what_works():
    model, muon = GPTConfig(n_layer=1, n_head=2, n_embd=16), Optimizer(optimizer="muon")
    with pytest.raises(ValueError, match="`optimizer` adam, or `method` window"):
        make_trainer(model, Chunks(**CHUNKS), muon, device="cpu", tensor_parallel=2)


@pytest.mark.parametrize(("rows", "columns", "strip"), [(40, 12, None), (40, 20, 8), (6, 24, None)])
def test_scaling_by_the_inputs_is_the_formula_in_each_strip(reference, rows, columns, strip):
    rng = np.random.default_rng(0)
    grads, squares = rng.normal(size=(2, rows, columns)), np.exp(2 * rng.normal(size=(2, columns)))
    rule = orthogonalize({"w": Matrix(None, strip, inputs=np.arange(columns))}, jnp.float32)
    state = rule.init({"w": grads[0]})
    for grad, square in zip(jnp.float32(grads), np.float32(squares), strict=True):
        got, state = rule.update({"w": grad}, state, input_squares=square)
    for start in range(0, columns, strip or columns):
        own = slice(start, start + (strip or columns))
        want = reference.scaled_newton_schulz(grads[1][:, own], (0.9 * squares[0] + squares[1])[own])
        reference.assert_close(got["w"][:, own], want, 2e-3)
