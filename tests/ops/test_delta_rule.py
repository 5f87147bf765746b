"""The gated delta rule in chunks, against its recurrence token by token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse.ops.delta_rule import gated_delta_rule, in_triton


def recurrence(q, k, v, log_decay, beta, state, begins):
    def step(state, token):
        q, k, v, log_decay, beta, begins = token
        state = jnp.where(begins[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None, None]
        state += jnp.einsum("bh,bhk,bhv->bhkv", beta, k, v - jnp.einsum("bhk,bhkv->bhv", k, state))
        return state, jnp.einsum("bhk,bhkv->bhv", q, state)

    state, y = jax.lax.scan(step, state, [x.swapaxes(0, 1) for x in (q, k, v, log_decay, beta, begins)])
    return y.swapaxes(0, 1), state


def operands(tokens, sizes=(6, 5)):
    """The first head forgets slowly, and the second within a token."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(2, tokens, 2, size)) for size in (sizes[0], *sizes))
    log_decay, beta = -rng.uniform(size=(2, tokens, 2)) * [0.02, 40], rng.uniform(size=(2, tokens, 2))
    return q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, log_decay, beta, rng.normal(size=(2, 2, *sizes))


def results_and_gradients(rule, arrays, begins):
    results, pull_back = jax.vjp(lambda *arrays: rule(*arrays, begins), *map(jnp.asarray, arrays))
    return *results, *pull_back(jax.tree.map(jnp.cos, results))


@pytest.mark.parametrize(("tokens", "starts"), [(1, None), (5, None), (150, [0, 3, 4, 64, 127, 149])])
def test_results_and_gradients_are_those_of_the_recurrence_in_float64(tokens, starts):
    begins = np.stack([np.isin(np.arange(tokens), starts or []), np.zeros(tokens, bool)])
    with jax.enable_x64():
        got = jax.jit(lambda: results_and_gradients(gated_delta_rule, operands(tokens), begins if starts else None))()
        want = jax.jit(lambda: results_and_gradients(recurrence, operands(tokens), begins))()
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == np.float64
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "sizes", "tolerance"),
    [("float32", (16, 128), 1e-5), pytest.param("bfloat16", (128, 128), 0.05, marks=pytest.mark.gpu)],
)
def test_the_kernels_give_the_results_and_gradients_of_the_recurrence(dtype, sizes, tolerance):
    begins = np.stack([np.isin(np.arange(150), [0, 3, 4, 64, 127, 149]), np.zeros(150, bool)])
    q, *rest = (x.astype(np.float32) for x in operands(150, sizes))
    wide = [q / sizes[0], *rest]
    narrow = [*(jnp.asarray(x, dtype) for x in wide[:3]), *wide[3:]]
    with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
        got = jax.jit(lambda: results_and_gradients(in_triton, narrow, begins))()
        want = jax.jit(lambda: results_and_gradients(recurrence, wide, begins))()
    for ours, theirs in zip(got, want, strict=True):
        assert np.linalg.norm(ours.astype(np.float32) - theirs) < tolerance * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("dtype", "size", "taken"), [("bfloat16", 128, True), ("bfloat16", 96, False), ("float32", 128, False)]
)
def test_a_card_takes_the_kernels_for_the_heads_that_they_suit(dtype, size, taken):
    arrays = [jnp.asarray(x, dtype if i < 3 else "float32") for i, x in enumerate(operands(100, (size, size)))]
    card = jax.sharding.AbstractDevice("NVIDIA A100", None, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        traced = jax.jit(lambda *arrays: results_and_gradients(gated_delta_rule, arrays, None)).trace(*arrays)
        assert ("delta_rule_gradients" in traced.lower(lowering_platforms=("cuda",)).as_text()) == taken


@pytest.mark.parametrize(
    ("implementation", "dtype", "tolerance"),
    [("xla", "float32", 1e-5), ("xla", "bfloat16", 0.03), ("triton", "bfloat16", 0.03)],
)
def test_a_key_that_repeats_and_is_never_forgotten_loses_no_precision(implementation, dtype, tolerance):
    q, k, v, log_decay, beta, state = (
        x.astype(np.float32) for x in operands(128, (128, 128) if implementation == "triton" else (6, 5))
    )
    qkv = [jnp.asarray(x, dtype) for x in (q, np.broadcast_to(k[:, :1], k.shape), v)]
    rest = 0 * log_decay, 0 * beta + 0.99, state
    with jax.default_matmul_precision("highest"):
        got, _ = jax.jit(lambda: gated_delta_rule(*qkv, *rest, None, implementation))()
        want, _ = recurrence(*(x.astype(np.float32) for x in qkv), *rest, np.zeros((2, 128), bool))
    assert np.linalg.norm(got.astype(np.float32) - want) < tolerance * np.linalg.norm(want)
