"""DeltaNet's convolution with its activation, against a dense sum over each record's tokens in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse.config.model import GPTConfig
from jsparse.kernels.xla.short_convolution import Part
from jsparse.models.gpt import GPT
from jsparse.ops.short_convolution import convolved_heads, in_triton

LENGTHS = [[1, 2, 13, 5], [21]]
PLACES = np.array([np.concatenate([np.arange(length) for length in row]) for row in LENGTHS])


def dense(x, taps, places, parts):
    places = np.indices(PLACES.shape)[1] if places is None else places
    weights = np.zeros((len(taps), *places.shape, places.shape[1]))
    for (row, token), place in np.ndenumerate(places):
        for lag in range(min(len(taps), place + 1)):
            weights[-1 - lag, row, token, token - lag] = 1
    y = jnp.einsum("nbts,nc,bsc->btc", weights, taps, x)
    y = (y / (1 + jnp.exp(-y))).reshape(*x.shape[:2], -1, parts[0].size)
    q, k, v = jnp.split(y, np.cumsum([part.heads for part in parts[:2]]), axis=2)
    q, k = (part / jnp.sqrt((part**2).sum(-1, keepdims=True) + 1e-6) for part in (q, k))
    return [0.25 * q, k, v]


def operands(size):
    rng, parts = np.random.default_rng(0), (Part(1, size, 0.25), Part(1, size, 1), Part(2, size, None))
    return rng.normal(size=(*PLACES.shape, 4 * size)), rng.normal(size=(4, 4 * size)), parts


def results_and_gradients(function, x, taps, places, parts):
    results, pull_back = jax.vjp(lambda x, taps: function(x, taps, places, parts), x, taps)
    grads = [np.random.default_rng(1).normal(size=result.shape).astype(result.dtype) for result in results]
    return *results, *pull_back(grads)


@pytest.mark.parametrize("places", [None, PLACES], ids=["whole", "packed"])
@pytest.mark.parametrize(
    ("function", "dtype", "size", "tolerance"),
    [
        (convolved_heads, "float32", 6, 1e-5),
        (in_triton, "float32", 16, 1e-5),
        pytest.param(in_triton, "bfloat16", 128, 0.01, marks=pytest.mark.gpu),
    ],
)
def test_results_and_gradients_are_those_of_the_dense_sum(function, dtype, size, tolerance, places):
    x, taps, parts = operands(size)
    x, taps = jnp.asarray(x, dtype), jnp.asarray(taps, "float32")
    got = jax.jit(lambda x, taps: results_and_gradients(function, x, taps, places, parts))(x, taps)
    with jax.enable_x64():
        wide = x.astype(float), taps.astype(float)
        want = jax.jit(lambda: results_and_gradients(dense, *wide, places, parts))()
    for ours, theirs in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert np.linalg.norm(ours.astype(float) - theirs) < tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("dtype", "size", "taken"), [("bfloat16", 128, True), ("bfloat16", 96, False), ("float32", 128, False)]
)
def test_a_card_takes_the_kernels_for_the_heads_that_they_suit(lower_for_cuda, dtype, size, taken):
    x, taps, parts = operands(size)
    arrays = jnp.asarray(x, dtype), jnp.asarray(taps, "float32")
    program = lower_for_cuda(lambda *arrays: results_and_gradients(convolved_heads, *arrays, PLACES, parts), *arrays)
    assert ("convolution_through_taps" in program) == taken


def test_a_model_gives_the_same_logits_on_the_kernels_as_on_xla():
    sizes = {"linear_key_heads": 1, "linear_value_heads": 2, "linear_key_dim": 128, "linear_value_dim": 128}
    config = GPTConfig(32, 21, 1, 2, 16, use_rope=True, linear_attention_layers=(0,), **sizes)
    tokens, ids = np.random.default_rng(0).integers(32, size=PLACES.shape), np.cumsum(PLACES == 0, axis=1)

    @functools.partial(jax.jit, static_argnums=0)
    def logits(implementation):
        model = GPT(config, dtype="bfloat16", implementation=implementation, rngs=nnx.Rngs(0))
        model.blocks[0].attn.c_out.weight[...] *= 30  # So that the layer outweighs the embeddings.
        return model(tokens, segment_ids=ids)

    assert "convolution_activate" in str(logits.trace("triton").jaxpr)
    assert np.linalg.norm(logits("triton") - logits("xla")) < 0.02 * np.linalg.norm(logits("xla"))
