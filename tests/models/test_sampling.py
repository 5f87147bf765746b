"""Drawing tokens."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.models import sampling
from jsparse.models.sampling import Sampler, generate

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])
SMALL = {"vocab_size": 23, "block_size": 8, "n_layer": 1, "n_head": 2, "n_embd": 16}
EVERY_OPTION = {"n_kv_head": 1, "norm": "rms", "causal_window_size": 3, "sae_k": 8, "ntm_memory_slots": 2} | {
    f"use_{name}": True for name in ("rope", "swiglu", "qk_norm", "bridge")
}


def build(**options):
    return nnx.jit(lambda: GPT(GPTConfig(**SMALL, **options), dtype="float32", rngs=nnx.Rngs(1)))()


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(), SHARES),
        (Sampler(temperature=0.5), SHARES**2),
        (Sampler(temperature=0), [0, 1, 0, 0, 0]),
        (Sampler(temperature=1e-50), [0, 1, 0, 0, 0]),
        (Sampler(top_k=2), [0, 4, 0, 3, 0]),
        (Sampler(top_k=99), SHARES),
        (Sampler(top_p=0.75), [0, 4, 0, 3, 1.5]),
        (Sampler(top_p=1e-50), [0, 1, 0, 0, 0]),
        (Sampler(top_k=3, top_p=0.75), [0, 4, 0, 3, 0]),
    ],
)
def test_tokens_are_drawn_as_often_as_the_rule_says(sampler, weights):
    draws = jax.jit(jax.vmap(sampler, (None, 0)))(jnp.log(SHARES), jax.random.split(jax.random.key(0), 20_000))
    shares, expected = np.bincount(draws, minlength=5) / len(draws), np.divide(weights, np.sum(weights))
    np.testing.assert_allclose(shares, expected, atol=0.015)
    np.testing.assert_array_equal(shares == 0, expected == 0)


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_cached_sampling_equals_the_full_forward_pass_also_past_the_context(options):
    model, tokens = build(**options), [3, 1, 4, 1]
    written = list(itertools.islice(generate(model, tokens, Sampler(temperature=0), seed=0), 14))
    forward, first = nnx.jit(lambda model, row: model(row)), 0
    for _ in range(14):
        first = len(tokens) - 4 if len(tokens) - first > 8 else first
        seen = tokens[first:]
        tokens = [*tokens, int(forward(model, np.array([seen + [0] * (8 - len(seen))]))[0, len(seen) - 1].argmax())]
    assert written == tokens[4:]
    assert len(set(written)) > 2


def test_an_id_that_pads_the_vocabulary_is_never_drawn():
    model = build()
    model.lm_head.bias[...] = jnp.where(jnp.arange(128) < 23, 0.0, 100.0)
    drawn = set(itertools.islice(generate(model, list(range(20)), Sampler(temperature=5), seed=0), 400))
    assert drawn == set(range(23))


def test_the_cache_grows_with_the_text_and_a_long_prompt_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(sampling, "_PIECE", 4)
    model, tokens = build(use_rope=True), [3, 1, 4, 1, 5]
    model.config = dataclasses.replace(model.config, block_size=2**40)  # No machine could hold that cache.

    def touchy(logits, key=None):
        return (300 * logits[..., 0]).astype(int) % 23

    written = list(itertools.islice(generate(model, tokens, touchy, seed=0), 10))
    logits = nnx.jit(lambda model, row: model(row))(model, np.array([tokens + written]))
    assert written == touchy(logits[0, 4:-1]).tolist()
    assert len(set(written)) > 2
