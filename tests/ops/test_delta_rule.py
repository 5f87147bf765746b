"""The gated delta rule in chunks, against its recurrence token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse.ops.delta_rule import gated_delta_rule


def recurrence(q, k, v, log_decay, beta, state, begins):
    def step(state, token):
        q, k, v, log_decay, beta, begins = token
        state = jnp.where(begins[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None, None]
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, v - jnp.einsum("bhk,bhkv->bhv", k, state))
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    state, y = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta, begins)])
    return y.swapaxes(0, 1), state


def operands(tokens):
    """The first head forgets slowly, and the second within a token."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, tokens, 2, size)) for size in (6, 6, 5))
    log_decay, beta = -rng.uniform(size=(2, tokens, 2)) * [0.02, 40], rng.uniform(size=(2, tokens, 2))
    return q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, beta, rng.normal(size=(2, 2, 6, 5))


@pytest.mark.parametrize(("tokens", "starts"), [(1, None), (5, None), (150, [0, 3, 4, 64, 127, 149])])
def test_results_and_gradients_are_those_of_the_recurrence_in_float64(tokens, starts):
    begins = np.stack([np.isin(np.arange(tokens), starts or []), np.zeros(tokens, bool)])

    def results_and_gradients(rule, begins):
        results, pull_back = jax.vjp(lambda *arrays: rule(*arrays, begins), *map(jnp.asarray, operands(tokens)))
        return *results, *pull_back(jax.tree.map(jnp.cos, results))

    with jax.enable_x64():
        got = jax.jit(lambda: results_and_gradients(gated_delta_rule, begins if starts else None))()
        want = jax.jit(lambda: results_and_gradients(recurrence, begins))()
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_a_key_that_repeats_and_is_never_forgotten_loses_no_precision(dtype, tolerance):
    q, k, v, log_decay, beta, state = (x.astype(np.float32) for x in operands(128))
    qkv = [jnp.asarray(x, dtype) for x in (q, np.broadcast_to(k[:, :1], k.shape), v)]
    rest = 0 * log_decay, 0 * beta + 0.99, state
    with jax.default_matmul_precision("highest"):
        got, _ = jax.jit(gated_delta_rule)(*qkv, *rest)
        want, _ = recurrence(*(x.astype(np.float32) for x in qkv), *rest, np.zeros((2, 128), bool))
    assert np.linalg.norm(got.astype(np.float32) - want) < tolerance * np.linalg.norm(want)
