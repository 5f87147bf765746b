"""Drawing tokens."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jsparse.models.sampling import Sampler

SHARES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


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


@pytest.mark.parametrize("spread", [0, 0.1, 3])
def test_the_filters_keep_exactly_what_a_sort_would_also_among_equals(spread):
    logits = np.random.default_rng(0).normal(0, spread, 3001).round(2).astype(np.float32)
    order, filtered = np.argsort(-logits, kind="stable"), jax.jit(Sampler.filtered)
    for top_k, top_p, min_p in itertools.product([0, 1, 50, 2999], [1.0, 0.95, 0.31], [0.0, 0.02, 1.0]):
        shares = scipy.special.softmax(logits[order[: top_k or None]].astype(float) / 0.7)
        kept = (np.cumsum(shares) - shares < top_p + (top_p == 1)) & (shares >= min_p * shares[0])
        scores = filtered(Sampler(0.7, top_k, top_p, min_p=min_p), logits)
        assert set(np.flatnonzero(np.isfinite(scores))) == set(order[: kept.sum()])
