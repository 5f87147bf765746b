"""The gated delta rule of `ops/delta_rule.py`, with the operands read where they lie and the state in registers.

In a chunk that starts with the state `S`, where `solver` inverts `1 + tril(beta * between * (k @ k.T), -1)`:

    written = solver @ (beta * (v - from_start * (k @ S)))
    y = from_start * (q @ S) + (between * (q @ k.T)) @ written
    S = left * S + k.T @ (to_end * written)

Each pass has two kernels. In one, a program takes one head's chunk. In the other it walks through all of a head's
chunks, with some columns of the state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from jsparse.kernels.triton.primitives import Ref, launch

CHUNK = 64
_COLUMNS = 32
Head = tuple[Array, Array]
"""A row of the batch, and a head."""


class Inputs(NamedTuple):
    """The tokens are whole chunks, and the heads' sizes are powers of two."""

    q: Any
    """`[batch, tokens, heads, size]`, like `k` and `v`."""
    k: Any
    v: Any
    total: Any
    """float32 `[batch, heads, tokens]`, like `beta`: the sum of `log_decay` from the start of the chunk."""
    beta: Any
    records: Any
    """int32 `[batch, tokens]`: the beginnings from the start of the chunk."""


class _Chunk:
    """One head's chunk, and what its tokens have left of each other's writing and of the state."""

    def __init__(self, inputs: Inputs, head_of_row: Head, index: Array) -> None:
        (row, head), tokens = head_of_row, pl.ds(index * CHUNK, CHUNK)
        self.rows, self.numbers, self.state = (row, tokens, head), (row, head, tokens), (row, head, index)
        self.q, self.k, self.beta = inputs.q[self.rows], inputs.k[self.rows], inputs.beta[self.numbers][:, None]
        total, records, end = inputs.total[self.numbers], inputs.records[row, tokens], (index + 1) * CHUNK - 1
        last_total, last_record = inputs.total[row, head, end], inputs.records[row, end]
        self.i, self.j = (lax.broadcasted_iota(jnp.int32, (CHUNK, CHUNK), axis) for axis in range(2))
        sees = (self.i >= self.j) & (records[:, None] == records[None, :])
        self.between = jnp.where(sees, jnp.exp(total[:, None] - total[None, :]), 0)
        self.from_start = jnp.where(records == 0, jnp.exp(total), 0)[:, None]
        self.to_end = jnp.where(records == last_record, jnp.exp(last_total - total), 0)[:, None]
        self.left = jnp.where(last_record == 0, jnp.exp(last_total), 0)

    def dot(self, a: Array, b: Array, over: tuple[int, int] = (1, 0)) -> Array:
        """Multiply in the type of the inputs, summing `over` one axis of each."""
        return _dot(a.astype(self.k.dtype), b.astype(self.k.dtype), over)


def _dot(a: Array, b: Array, over: tuple[int, int] = (1, 0)) -> Array:
    return lax.dot_general(a, b, ((over[:1], over[1:]), ((), ())), preferred_element_type=jnp.float32)


def _store(ref: Ref, at: tuple[Any, ...], values: Array) -> None:
    ref[at] = values.astype(ref.dtype)


@jax.jit
def forward(inputs: Inputs, state: Array) -> tuple[Array, Array, tuple[Array, ...]]:
    """Return `y`, the last state, and what `backward` needs."""
    (batch, tokens, heads, size), v = inputs.q.shape, inputs.v
    chunks, width = tokens // CHUNK, min(_COLUMNS, v.shape[-1])

    def invert(inputs: Inputs, head: Head, solvers: Ref) -> None:
        """Blocks on the diagonal double in size. A series in the powers of `lower` would lose all its digits."""
        c = _Chunk(inputs, head, pl.program_id(0))
        lower, apart = jnp.where(c.i > c.j, c.beta * c.between * c.dot(c.k, c.k, (1, 1)), 0), c.i ^ c.j
        solver = jnp.where(apart == 0, 1, jnp.where(apart == 1, -lower, 0))
        for level in range(1, CHUNK.bit_length() - 1):
            solver -= _dot(_dot(solver, jnp.where(apart >> level == 1, lower, 0)), solver)
        _store(solvers, c.state, solver)

    def walk(
        inputs: Inputs, head: Head, solvers: Ref, first: Ref, y: Ref, last: Ref, states: Ref, writings: Ref
    ) -> None:
        columns = pl.ds(pl.program_id(0) * width, width)

        def through_chunk(index: Array, state: Array) -> Array:
            c = _Chunk(inputs, head, index)
            at = *c.rows, columns
            written = c.dot(solvers[c.state], c.beta * (inputs.v[at] - c.from_start * c.dot(c.k, state)))
            _store(y, at, c.from_start * c.dot(c.q, state) + c.dot(c.between * c.dot(c.q, c.k, (1, 1)), written))
            _store(states, (*c.state, slice(None), columns), state)
            _store(writings, at, written)
            return c.left * state + c.dot(c.k, c.to_end * written, (0, 0))

        own = *head, slice(None), columns
        last[own] = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), through_chunk, first[own])

    solvers = jax.ShapeDtypeStruct((batch, heads, chunks, CHUNK, CHUNK), v.dtype)
    states = jax.ShapeDtypeStruct((batch, heads, chunks, size, v.shape[-1]), v.dtype)
    (solvers,) = _launch(invert, inputs, [], [solvers], chunks)
    y, state, *saved = _launch(walk, inputs, [solvers, state], [v, state, states, v], v.shape[-1] // width, stages=2)
    return y, state, (solvers, *saved)


@jax.jit
def backward(inputs: Inputs, saved: tuple[Array, ...], dy: Array, d_state: Array) -> tuple[Inputs, Array]:
    """Return the gradients of the inputs and of the first state."""
    (solvers, states, writings), v = saved, inputs.v
    chunks, width = states.shape[2], min(_COLUMNS, v.shape[-1])

    def walk_back(
        inputs: Inputs, head: Head, solvers: Ref, dy: Ref, last: Ref, first: Ref, d_states: Ref, d_errors: Ref
    ) -> None:
        """An error is what `solver` multiplies."""
        columns = pl.ds(pl.program_id(0) * width, width)

        def through_chunk(turn: Array, d_state: Array) -> Array:
            c = _Chunk(inputs, head, chunks - 1 - turn)
            at = *c.rows, columns
            g = dy[at]
            d_written = c.dot(c.between * c.dot(c.q, c.k, (1, 1)), g, (0, 0)) + c.to_end * c.dot(c.k, d_state)
            d_error = c.dot(solvers[c.state], d_written, (0, 0))
            _store(d_states, (*c.state, slice(None), columns), d_state)
            _store(d_errors, at, d_error)
            read = c.dot(c.q, c.from_start * g, (0, 0)) - c.dot(c.k, c.from_start * c.beta * d_error, (0, 0))
            return c.left * d_state + read

        own = *head, slice(None), columns
        first[own] = lax.fori_loop(jnp.int32(0), jnp.int32(chunks), through_chunk, last[own])

    def gradients(inputs: Inputs, head: Head, *refs: Ref) -> None:
        c, (dq, dk, dv, d_total, d_beta) = _Chunk(inputs, head, pl.program_id(0)), refs[5:]
        states, d_states = refs[:2]
        written, g, d_error = (ref[c.rows] for ref in refs[2:5])
        _store(dv, c.rows, c.beta * d_error)
        for_beta = (d_error.astype(jnp.float32) * inputs.v[c.rows]).sum(1)

        d_qk = c.between * c.dot(g, written, (1, 1))
        d_lower = jnp.where(c.i > c.j, -c.between * c.dot(d_error, written, (1, 1)), 0)
        by_pair = d_lower * c.dot(c.k, c.k, (1, 1))
        for_beta += by_pair.sum(1)
        by_pair = c.beta * by_pair + d_qk * c.dot(c.q, c.k, (1, 1))
        for_total = by_pair.sum(1) - by_pair.sum(0)

        state = states[c.state]  # Read one after the other, the two states fit a small card's shared memory.
        for_q = c.from_start * c.dot(g, state, (1, 1))
        for_total += (for_q * c.q).sum(1)
        _store(dq, c.rows, for_q + c.dot(d_qk, c.k))

        reading = -c.from_start * c.dot(d_error, state, (1, 1))
        for_beta += (reading * c.k).sum(1)
        d_state = d_states[c.state]
        writing = c.to_end * c.dot(written, d_state, (1, 1))
        at_end = (writing * c.k).sum(1).sum() + c.left * (state.astype(jnp.float32) * d_state).sum(1).sum()
        for_total += ((c.beta * reading - writing) * c.k).sum(1)
        d_kk = c.beta * d_lower
        pairs = c.dot(d_qk, c.q, (0, 0)) + c.dot(d_kk, c.k) + c.dot(d_kk, c.k, (0, 0))
        _store(dk, c.rows, c.beta * reading + writing + pairs)
        d_total[c.numbers] = for_total + jnp.where(jnp.arange(CHUNK, dtype=jnp.int32) == CHUNK - 1, at_end, 0)
        d_beta[c.numbers] = for_beta

    slices = v.shape[-1] // width
    d_state, d_states, d_errors = _launch(
        walk_back, inputs, [solvers, dy, d_state], [d_state, states, v], slices, stages=2
    )
    grads = _launch(gradients, inputs, [states, d_states, writings, dy, d_errors], inputs[:5], chunks, warps=8)
    return Inputs._make([*grads, None]), d_state


def _launch(kernel: Any, inputs: Inputs, more: list[Array], outputs: Any, programs: int, **options: Any) -> list[Any]:
    """Run so many `programs` for each head of each row."""

    def body(*refs: Ref) -> None:
        kernel(Inputs(*refs[: len(inputs)]), (pl.program_id(1), pl.program_id(2)), *refs[len(inputs) :])

    grid = programs, *inputs.beta.shape[:2]
    return launch(body, [*inputs, *more], outputs, grid=grid, name=f"delta_rule_{kernel.__name__}", **options)
