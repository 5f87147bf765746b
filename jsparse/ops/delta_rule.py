"""The gated delta rule: attention whose memory is one matrix `S` `[key size, value size]` for each head.

    S = exp(log_decay[t]) * S
    S = S + beta[t] * outer(k[t], v[t] - k[t] @ S)
    y[t] = q[t] @ S

Within a chunk of tokens, what they write solves one triangular system. So all is matmuls, and only the state passes
from chunk to chunk.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying

CHUNK = 64
KERNEL_SIZE = 128
_MOST_VALUES = 2**30  # The chunks' states are twice as many numbers, and the kernels count them in 32 bits.


def gated_delta_rule(
    q: Array,
    k: Array,
    v: Array,
    log_decay: Array,
    beta: Array,
    state: Array,
    begins: Array | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Return `y`, like `v`, and the state after the last token.

    `q`, `k` and `v` are `[batch, tokens, heads, size]`, and their type is that of the matmuls' operands. `log_decay`
    and `beta` `[batch, tokens, heads]`, and `state` `[batch, heads, key size, value size]`, are at least float32. The
    state is emptied before each token at which `begins` `[batch, tokens]` is true.
    """
    batch, tokens = q.shape[:2]
    if tokens == 1 and begins is None:
        y, state = _one_token(state, *(x[:, 0].astype(state.dtype) for x in (q, k, v, log_decay, beta)))
        return y[:, None].astype(v.dtype), state
    suits = q.dtype == jnp.bfloat16 and q.shape[-1] == v.shape[-1] == KERNEL_SIZE and v.size < _MOST_VALUES
    if suits and tokens >= CHUNK and dispatch.resolve_dense(implementation, q) == "triton":
        return in_triton(q, k, v, log_decay, beta, state, begins)
    size = min(CHUNK, tokens)

    def in_chunks(x: Array) -> Array:
        """A token that pads the last chunk neither decays the state nor writes to it."""
        x = jnp.pad(x, [(0, 0), (0, -tokens % size), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), (1, 2), (0, 3))

    records = jnp.zeros(size, int) if begins is None else jnp.cumsum(in_chunks(begins[..., None]), axis=-1)
    y, state = _chunks(state, records, *map(in_chunks, (q, k, v, log_decay, beta)))
    return jnp.moveaxis(y, (0, 3), (1, 2)).reshape(batch, -1, *v.shape[2:])[:, :tokens], state


def in_triton(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array, begins: Array | None
) -> tuple[Array, Array]:
    """Do as `gated_delta_rule` does, for heads whose sizes are powers of two."""
    batch, tokens = q.shape[:2]

    def padded(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, -tokens % CHUNK), *[(0, 0)] * (x.ndim - 2)])

    def summed(x: Array) -> Array:
        return jnp.cumsum(x.reshape(-1, CHUNK), axis=1, dtype=x.dtype).reshape(x.shape)

    records = padded(jnp.zeros((batch, tokens), jnp.int32) if begins is None else begins.astype(jnp.int32))
    inputs = _kernels().Inputs(*map(padded, (q, k, v)), summed(padded(log_decay).mT), padded(beta).mT, summed(records))
    y, state = _in_triton(*like_varying((inputs, state)))
    return y[:, :tokens], state


def _kernels() -> Any:
    return dispatch.kernel_module("triton", "delta_rule")


@jax.custom_vjp
def _in_triton(inputs: Any, state: Array) -> tuple[Array, Array]:
    return _forward(inputs, state)[0]


def _forward(inputs: Any, state: Array) -> tuple[tuple[Array, Array], Any]:
    y, state, saved = _kernels().forward(inputs, state)
    return (y, state), (inputs, saved)


_in_triton.defvjp(_forward, lambda saved, grads: _kernels().backward(*saved, *grads))


def _one_token(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    state = jnp.exp(log_decay)[..., None, None] * state
    written = beta[..., None] * (v - (k[..., None] * state).sum(axis=-2))
    state += k[..., None] * written[..., None, :]
    return (q[..., None] * state).sum(axis=-2), state


def _chunks(
    state: Array, records: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[Array, Array]:
    """All but `state` are `[chunks, batch, heads, tokens in a chunk, ...]`. `records` counts a chunk's beginnings."""
    dtype, total = v.dtype, jnp.cumsum(log_decay, axis=-1)
    sees = jnp.tril(records[..., :, None] == records[..., None, :])
    # What a token has left of each earlier token's writing, and of the state before the chunk.
    between = jnp.exp(jnp.where(sees, total[..., :, None] - total[..., None, :], -jnp.inf))
    from_start = jnp.where(records == 0, jnp.exp(total), 0)

    solver = _inverse(jnp.tril(beta[..., None] * between * _overlaps(k, k), -1)) * beta[..., None, :]
    values, readers = solver.astype(dtype) @ v, (solver * from_start[..., None, :]).astype(dtype) @ k
    writers = (k * between[..., -1, :, None]).astype(dtype)

    def through_chunk(state: Array, chunk: list[Array]) -> tuple[Array, Any]:
        (values, readers, writers, left), rounded = chunk, state.astype(dtype)
        written = values - readers @ rounded
        return left[..., None, None] * state + jnp.einsum("...tk,...tv->...kv", writers, written), (rounded, written)

    state, chunks = like_varying((state, [values, readers, writers, from_start[..., -1]]))
    state, by_chunk = lax.scan(through_chunk, state, chunks)
    states, written = by_chunk
    within = (between * _overlaps(q, k)).astype(dtype) @ written
    return (from_start[..., None] * (q @ states) + within).astype(dtype), state


def _overlaps(a: Array, b: Array) -> Array:
    return jnp.einsum("...id,...jd->...ij", a, b)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Invert the identity plus a strictly lower triangular matrix. Its derivative takes only matmuls."""
    identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
    return lax.linalg.triangular_solve(*like_varying((lower, identity)), left_side=True, lower=True, unit_diagonal=True)


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
