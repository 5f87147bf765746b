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

from jsparse.kernels.array_types import like_varying, sum_dtype

CHUNK = 64


def gated_delta_rule(
    q: Array, k: Array, v: Array, log_decay: Array, beta: Array, state: Array, begins: Array | None = None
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
    size = min(CHUNK, 1 << (tokens - 1).bit_length())

    def in_chunks(x: Array) -> Array:
        """A token that pads the last chunk neither decays the state nor writes to it."""
        x = jnp.pad(x, [(0, 0), (0, -tokens % size), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), (1, 2), (0, 3))

    begins = jnp.zeros((batch, tokens), bool) if begins is None else begins
    y, state = _chunks(state, *map(in_chunks, (q, k, v, log_decay, beta, begins[..., None])))
    return jnp.moveaxis(y, (0, 3), (1, 2)).reshape(batch, -1, *v.shape[2:])[:, :tokens].astype(v.dtype), state


def _one_token(state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array) -> tuple[Array, Array]:
    state = jnp.exp(log_decay)[..., None, None] * state
    written = beta[..., None] * (v - (k[..., None] * state).sum(axis=-2))
    state += k[..., None] * written[..., None, :]
    return (q[..., None] * state).sum(axis=-2), state


def _chunks(
    state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, begins: Array
) -> tuple[Array, Array]:
    """All but `state` are `[chunks, batch, heads, tokens in a chunk, ...]`."""
    dtype = v.dtype

    def matmul(a: Array, b: Array) -> Array:
        return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=sum_dtype(v))

    total, record = jnp.cumsum(log_decay, axis=-1), jnp.cumsum(begins, axis=-1)
    sees = jnp.tril(record[..., :, None] == record[..., None, :])
    # What a token has left of each earlier token's writing, and of the state before the chunk.
    between = jnp.exp(jnp.where(sees, total[..., :, None] - total[..., None, :], -jnp.inf))
    from_start = jnp.where(record == 0, jnp.exp(total), 0)

    solver = _inverse(jnp.tril(beta[..., None] * between * matmul(k, k.mT), -1)) * beta[..., None, :]
    values, readers = matmul(solver, v).astype(dtype), matmul(solver * from_start[..., None, :], k).astype(dtype)
    writers = (k * between[..., -1, :, None]).astype(dtype)

    def through_chunk(state: Array, chunk: list[Array]) -> tuple[Array, Any]:
        values, readers, writers, left = chunk
        written = (values - matmul(readers, state)).astype(dtype)
        return left[..., None, None] * state + matmul(writers.mT, written), (state.astype(dtype), written)

    state, chunks = like_varying((state, [values, readers, writers, from_start[..., -1]]))
    state, by_chunk = lax.scan(through_chunk, state, chunks)
    states, written = by_chunk
    return from_start[..., None] * matmul(q, states) + matmul(between * matmul(q, k.mT), written), state


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Invert the identity plus a strictly lower triangular matrix, whose side is a power of two.

    The inverses of the diagonal blocks are joined in pairs. A power series would cancel badly where keys repeat.
    """
    size = lower.shape[-1]
    apart = jnp.arange(size)[:, None] ^ jnp.arange(size)
    inverse = jnp.eye(size, dtype=lower.dtype) - jnp.where(apart == 1, lower, 0)
    for level in range(1, size.bit_length() - 1):
        inverse -= inverse @ jnp.where(apart >> level == 1, lower, 0) @ inverse
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ tangents[0] @ inverse
