"""8-bit matmuls, emulated: against NumPy's rounding, and a step against float64 autodiff."""

import jax
import ml_dtypes
import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.config.methods import Full
from jsparse.data.batches import TextRows
from jsparse.kernels import dispatch
from jsparse.ops.linear import linear
from jsparse.parallel.mesh import abstract_mesh
from tests.training.helpers import make_trainer


def rounded(x, dtype, top):
    """With the largest value between `top / 2` and `top`."""
    scale = 2.0 ** np.frexp(np.abs(np.float64(x)).max())[1] / top
    return np.float64((np.float64(x) / scale).astype(dtype)) * scale


@jax.jit
def value_and_gradients(x, weight, g):
    y, pull_back = jax.vjp(lambda x, weight: linear(x, weight, None, fp8=True), x, weight)
    return y, *pull_back(g)


@pytest.mark.parametrize("seed", [*range(8), pytest.param(8, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (ml_dtypes.bfloat16, 4e-3)])
def test_forward_and_dx_multiply_rounded_operands_of_any_size_and_dw_the_unrounded(seed, dtype, tolerance, reference):
    rng = np.random.default_rng(seed)
    x, weight, g = (
        (rng.standard_t(2, shape) * 10.0 ** rng.uniform(-8, 4)).astype(dtype)
        for shape in ((2, 5, 48), (32, 48), (2, 5, 32))
    )
    with jax.default_matmul_precision("highest"):
        y, dx, dw = value_and_gradients(x, weight, g)
    small = rounded(weight, ml_dtypes.float8_e4m3fn, 256)
    reference.assert_close(y, rounded(x, ml_dtypes.float8_e4m3fn, 256) @ small.T, max(tolerance, 1e-3))
    reference.assert_close(dx, rounded(g, ml_dtypes.float8_e5m2, 32768) @ small, max(tolerance, 1e-3))
    reference.assert_close(dw, np.einsum("bto,bti->oi", np.float64(g), np.float64(x)), tolerance)


@pytest.mark.gpu
def test_xla_gives_the_forward_matmul_and_dx_to_the_cards_fp8_units():
    if not dispatch.has_fp8():
        pytest.skip("this card has none")
    x, weight, g = (np.ones(shape, ml_dtypes.bfloat16) for shape in ((2, 512, 256), (384, 256), (2, 512, 384)))
    compiled = value_and_gradients.lower(x, weight, g).compile({"xla_gpu_enable_triton_gemm": False})
    assert compiled.as_text().count('custom_call_target="__cublas$lt$matmul$f8"') == 2


def test_zeros_stay_zeros_and_a_value_that_is_not_finite_is_not_hidden():
    x, weight, g = np.ones((2, 5, 48), "float32"), np.ones((32, 48), "float32"), np.ones((2, 5, 32), "float32")
    assert not any(result.any() for result in value_and_gradients(0 * x, 0 * weight, 0 * g))
    for bad in (np.inf, np.nan):
        x[0, 0, 0] = g[0, 0, 0] = bad
        y, dx, _ = value_and_gradients(x, weight, g)
        assert not np.isfinite(y[0, 0]).any()
        assert not np.isfinite(dx[0, 0]).any()


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_is_the_exact_one_but_for_rounding_and_the_held_out_loss_is_exact(trained, reference, sharded):
    run = trained(Full(), "adam", 1, sharded=sharded, precision="fp8")
    loss, grads = reference.loss_and_gradient(first := run.states[0].params, 0)
    assert 1e-5 < abs(run.records[0].loss - loss) < 0.02 * loss
    assert not run.fused
    for name in reference.parts:
        assert 0.02 < np.linalg.norm(run.first_gradient(name) - grads[name]) / np.linalg.norm(grads[name]) < 0.3

    text, plain = TextRows(np.arange(25) % 23, 6), make_trainer(reference.model, Full(), device="cpu")
    held_out = [trainer.evaluate(trainer.place(first), text) for trainer in (run.trainer, plain)]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-6)


@pytest.mark.parametrize(
    ("card", "width", "precision", "taken"),
    [
        ("H100", 1024, "auto", False),
        ("H100", 1152, "auto", True),
        ("A100", 2048, "auto", False),
        ("A100", 64, "fp8", True),
        ("H100", 2048, "bf16", False),
    ],
)
def test_auto_needs_a_card_with_fp8_and_a_wide_model(card, width, precision, taken):
    model, mesh = GPTConfig(n_layer=1, n_head=16, n_embd=width), abstract_mesh(1, 1, f"NVIDIA {card}")
    assert make_trainer(model, Full(), mesh=mesh, precision=precision).layers.format.fp8_matmul == taken
