"""8-bit products, emulated: against NumPy's rounding, and every method's step against float64 autodiff."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jsparse import GPTConfig
from jsparse.config.methods import COMPACT_RECIPE, Chunks, Full, LoRA, Window
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import TextRows
from jsparse.kernels import dispatch
from jsparse.ops.linear import linear
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer

METHODS = {
    "dense": Full(),
    "chunks": Chunks(**COMPACT_RECIPE),
    "window": Window(0.125),
    "lora": LoRA(16),
}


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
def test_xla_gives_the_forward_product_and_dx_to_the_cards_fp8_units():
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

    text, plain = TextRows(np.arange(25) % 23, 6), trained(Full(), "adam", 0).trainer
    held_out = [trainer.evaluate(trainer.place(first), text) for trainer in (run.trainer, plain)]
    assert held_out[0] == pytest.approx(held_out[1], rel=1e-6)


@pytest.mark.parametrize(
    "sparsity",
    [Chunks(0.5, 4, 0, 0), Window(0.5), LoRA(2)],
    ids=["chunks", "window", "lora"],
)
@pytest.mark.slow
def test_every_method_keeps_to_its_exact_losses(trained, sparsity):
    rough, exact = ([r.loss for r in trained(sparsity, "adam", 4, precision=p).records] for p in ("fp8", "bf16"))
    assert rough != exact
    np.testing.assert_allclose(rough, exact, rtol=0.03)


def trainer_on(card, sparsity, width, precision):
    mesh = AbstractMesh((1, 1), ("data", "model"), (AxisType.Auto,) * 2, abstract_device=AbstractDevice(card, 1, "gpu"))
    task = LanguageTask(GPTConfig(vocab_size=640, block_size=1280, n_layer=2, n_head=16, n_embd=width))
    return Trainer(task, sparsity, Optimizer(), Execution(precision=precision), batch_size=8, steps=1, mesh=mesh)


@pytest.mark.parametrize("method", METHODS)
def test_on_an_h100_xla_casts_the_operands_that_no_kernel_rounds_and_the_weights_that_do_not_rest(method):
    trainer = trainer_on("NVIDIA H100", METHODS[method], 2048, "auto")
    program = trainer.lower(trainer.method.variant(0)).as_text()
    casts = set(re.findall(r"convert .*-> tensor<(\d+x\d+)xf8(E\d)", program))
    weights = {(f"{a}x{b}", "E4") for n in (2048, 6144, 8192) for a, b in ((2048, n), (n, 2048))}
    windows = {(shape, "E4") for shape in ("6144x256", "2048x256", "8192x256", "2048x1024")}
    weights = {"window": windows, "lora": set()}.get(method, weights) | {("2048x640", "E4")}
    gradients = {(f"10240x{n}", "E5") for n in (2048, 6144)}
    assert casts == weights | gradients | {("10240x2048", "E4")}
    assert all(name in program for name in ("round_tokens", "activation_gradient", "rounded_softmax"))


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
    assert trainer_on(f"NVIDIA {card}", Full(), width, precision).layers.format.fp8_matmul == taken
