"""Operands that their producers round to 8 bits: against NumPy, and against layers that round their own."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from scipy.special import expit, ndtr

from jsparse import GPTConfig
from jsparse.config.methods import Chunks, Full, LoRA, Window
from jsparse.config.training import Optimizer
from jsparse.layers.linear import takes_fp8_input
from jsparse.names import named_leaves
from jsparse.ops.fp8 import FP8Activation, Quantized, quantize_by_token
from jsparse.ops.fp8_activations import Activation, fp8_activation
from jsparse.ops.norm import fp8_norm_and_bypass
from tests.training.helpers import drawn_state, make_trainer, train, unsharded

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
LLAMA = GPTConfig(23, 6, 1, 4, 16, dropout=0, use_rope=True, use_swiglu=True, swiglu_intermediate_size=24, norm="rms")
# With the embeddings in training, every dX of the block is compared.
WINDOW, LORA = Window(0.5, train_embeddings=True), LoRA(2, train_embeddings=True)
CHUNKS = Chunks(0.5, chunk_size=4, warmup_steps=0, anneal_steps=0, policy="random")
MESH = {"data_parallel": 2, "tensor_parallel": 2, "remat": True, "shard_weights": True}
WIDTHS = [24, 4100, *(pytest.param(width, marks=pytest.mark.gpu) for width in (2048, 14336))]


def tokens_of_all_sizes(seed, width):
    rng = np.random.default_rng(seed)
    return np.float32(rng.standard_normal((2, 3, width)) * 10 ** rng.uniform(-3, 1, (2, 3, 1)))


def assert_rounds(quantized, exact, dtype, top):
    """Each token's largest value lies between `top / 2` and `top`. A value at a tie may fall either way."""
    exact = exact.reshape(-1, exact.shape[-1])
    scale = 2.0 ** np.frexp(np.abs(exact).max(axis=1, keepdims=True))[1] / top
    np.testing.assert_array_equal(quantized.scale, scale)
    assert quantized.values.dtype == dtype
    assert np.mean(np.float64(quantized.values) == np.float64((exact / scale).astype(dtype))) > 0.99


@pytest.mark.parametrize("width", WIDTHS)
def test_each_token_is_rounded_by_its_own_scale(implementation, width):
    x = tokens_of_all_sizes(0, width)
    assert_rounds(jax.jit(lambda x: quantize_by_token(x, implementation))(x).quantized, np.float64(x), E4M3, 256)


CURVES = {
    "silu": lambda x: x * expit(x),
    "erf": lambda x: x * ndtr(x),
    "tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
}
KINDS = [("silu", True, False), ("silu", True, True), ("tanh", True, False), ("tanh", True, True), ("erf", False, True)]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", [Activation(*kind) for kind in KINDS], ids=str)
def test_an_activation_rounds_its_result_and_its_gradient(implementation, kind, width):
    x, g = tokens_of_all_sizes(1, (1 + kind.gated) * width), tokens_of_all_sizes(2, width)

    @jax.jit
    def both_ways(x, g):
        place = Quantized(np.zeros((6, x.shape[-1]), E5M2), np.zeros((6, 1), "float32"))
        y, pull_back = jax.vjp(lambda x: fp8_activation(x, kind, implementation), FP8Activation(x, place))
        return y, *pull_back(dataclasses.replace(y, array=g))

    y, dx = both_ways(x, g)
    gate, values = np.split(np.float64(x), 2, axis=-1) if kind.gated else (np.float64(x), 1)
    curve = CURVES[kind.curve]
    exact, slope = curve(gate) * values, (curve(gate + 1e-6) - curve(gate - 1e-6)) / 2e-6
    exact_dx = np.concatenate([g * values * slope, g * curve(gate)][: 1 + kind.gated], axis=-1)
    fit = 1e-4 if kind.curve == "erf" else 1e-12
    np.testing.assert_allclose(y.array, exact, rtol=1e-4, atol=fit)
    np.testing.assert_allclose(
        dx.array, exact_dx, rtol=1e-3, atol=1e-5 * np.abs(exact_dx).max() + fit * np.abs(g).max()
    )
    assert_rounds(y.quantized, np.float64(y.array), E4M3, 256)
    assert_rounds(dx.quantized, np.float64(dx.array), E5M2, 32768)


@pytest.mark.parametrize("centred", [False, True])
def test_a_norms_scale_holds_a_token_that_is_all_in_one_feature(centred):
    weight, bias = np.random.default_rng(0).normal(0, 3, (2, 64)).astype("float32")
    y, _ = fp8_norm_and_bypass(1e4 * np.eye(64, dtype="float32"), weight, bias if centred else None, eps=1e-6)
    np.testing.assert_allclose(y.quantized.widened(np.float32), y.array, rtol=2**-4, atol=1e-3)


def first_gradient(model, method, source, **execution):
    """Ten times less, as Adam's first moment holds it."""
    trainer = make_trainer(model, method, Optimizer(grad_clip=0), device="cpu", **execution)
    state, _ = train(trainer, source, 1, drawn_state(trainer, model))
    moments = named_leaves(unsharded(trainer, state).opt_state)
    return {name: np.float64(leaf) for name, leaf in moments.items() if "mu." in name and leaf.any()}


@pytest.mark.parametrize(
    ("method", "changes", "execution"),
    [
        (WINDOW, {}, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (CHUNKS, {"use_swiglu": False, "swiglu_intermediate_size": None, "gelu": "tanh"}, {}),
                (WINDOW, {"use_bias": False}, MESH),
                (LORA, {}, MESH),
                (WINDOW, {"gate_activation": "gelu", "gelu": "tanh"}, {}),
                (CHUNKS, {}, MESH | {"shard_weights": False}),
                (Full(), {"norm": "layer", "parallel_residual": True}, MESH),
                (Full(), {"norm_placement": "post"}, {"implementation": "triton"}),
            ]
        ),
    ],
)
def test_a_models_gradient_is_that_of_layers_that_round_their_own_operands(
    reference, monkeypatch, method, changes, execution
):
    """Scales are powers of two, so only values near underflow can tell one for each token from one for all."""
    model, answers = dataclasses.replace(LLAMA, **changes), []
    folded = first_gradient(model, method, reference.source, precision="fp8", **execution)
    for module in ("gpt", "attention"):
        monkeypatch.setattr(f"jsparse.models.{module}.takes_fp8_input", lambda *x: answers.append(takes_fp8_input(*x)))
    apart = first_gradient(model, method, reference.source, precision="fp8", **execution)
    assert any(answers)
    assert folded.keys() == apart.keys() != set()
    for name in apart:
        reference.assert_close(folded[name], apart[name], 0.01, name)
