"""Drawing tokens."""

import dataclasses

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


def touchy(logits, key=None):
    return (300 * logits[..., 0]).astype(int) % 23


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_each_row_of_a_batch_equals_the_full_forward_pass_also_past_the_context(options):
    model, prompts = build(**options), [[3, 1, 4, 1], [5], list(range(11))]
    forward = nnx.jit(lambda model, row: model(row))
    *rows, padding = generate(model, [*prompts, []], Sampler(temperature=0), [0] * 4, max_new_tokens=14)
    for prompt, written in zip(prompts, rows, strict=True):
        seen, expected = prompt[-8:], []
        for _ in range(14):
            expected.append(int(forward(model, np.array([seen + [0] * (8 - len(seen))]))[0, len(seen) - 1].argmax()))
            seen = [*seen, expected[-1]][-4 if len(seen) == 8 else 0 :]
        assert written == expected
    assert len(set(rows[0])) > 2
    assert padding == []
    stop = rows[0][3]
    stopped = generate(model, [*prompts, []], Sampler(temperature=0), [0] * 4, max_new_tokens=14, stop_ids=[stop])
    assert stopped[:3] == [row[: [*row, stop].index(stop)] for row in rows]


def test_a_token_is_drawn_with_the_key_of_its_seed_and_its_count():
    model, sampler, seed = build(), Sampler(temperature=2.0), 2**31 + 5
    (written,) = generate(model, [[3, 1]], sampler, [seed], max_new_tokens=6)
    logits = nnx.jit(lambda model, row: model(row))(model, np.array([[3, 1, *written]]))[0, 1:-1]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), jnp.arange(6))
    assert written == jax.jit(jax.vmap(sampler))(logits, keys).tolist()


def test_an_id_that_pads_the_vocabulary_is_never_drawn():
    model = build()
    model.lm_head.bias[...] = jnp.where(jnp.arange(128) < 23, 0.0, 100.0)
    (drawn,) = generate(model, [list(range(20))], Sampler(temperature=5.0), [0], max_new_tokens=400)
    assert set(drawn) == set(range(23))


def test_the_cache_grows_with_the_text_and_a_long_prompt_goes_in_pieces(monkeypatch):
    monkeypatch.setattr(sampling, "_PIECE", 4)
    monkeypatch.setattr(sampling, "_SHORTEST_PIECE", 3)
    model, prompts = build(use_rope=True), [[3, 1, 4, 1, 5, 9, 2], [6, 5]]
    model.config = dataclasses.replace(model.config, block_size=2**31 - 1)  # That cache would not fit in memory.
    rows = generate(model, prompts, jax.tree_util.Partial(touchy), [0, 0], max_new_tokens=8)
    texts = np.array([prompts[0] + rows[0], prompts[1] + rows[1] + [0] * 5])
    expected = touchy(nnx.jit(lambda model, row: model(row))(model, texts))
    assert rows == [expected[0, 6:14].tolist(), expected[1, 1:9].tolist()]
    assert len(set(rows[0])) > 2
