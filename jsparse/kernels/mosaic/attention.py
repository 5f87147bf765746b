"""Causal attention and its gradient, for queries that each see one range of keys: a window, or their own record.

A program is one warpgroup. It owns a block of one head's tokens, and streams through shared memory those blocks of the
other side that the ranges reach. Programs are small, so several share a core, and one multiplies while another takes
its exponentials or starts up. That suits rows of a few thousand tokens. The longest programs are launched first.

dQ and dK with dV have a kernel each. That repeats two matmuls, but needs no atomic sum and no pass to clear or round
one, and gives the same bits every time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jsparse.kernels.choice import ATOM
from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.mosaic.launch import Ref, laid_out, launch, load, one_by_one, plain_refs_only, program
from jsparse.kernels.mosaic.pipeline import blocks, divide, swizzled

_TILE = plgpu.Layout.WGMMA
_BY_ROW, _BY_COLUMN = _TILE.reduce(1), _TILE.reduce(0)
_LOG2_E = math.log2(math.e)
_STAGES = 2  # A third would leave room for fewer programs on a core.
_SECTION = 512


class _Settings(NamedTuple):
    batch: int
    tokens: int
    heads: int
    group: int
    """The query heads that share their keys."""
    size: int
    scale: float

    @property
    def blocks(self) -> int:
        return self.tokens // ATOM

    def place(self, heads: int) -> tuple[Array, Array, Array]:
        """Return this program's rank among the blocks, its row of the batch and its head.

        Rows go in sections, so that what is streamed stays in L2. A section has enough programs to end evenly.
        """
        enough = (n for n in range(1, self.batch) if self.batch % n == 0 and n * self.blocks * heads >= _SECTION)
        rest, head = divide(program(), heads)
        rows = next(enough, self.batch)
        rest, row = divide(rest, rows)
        section, rank = divide(rest, self.blocks)
        return rank, section * rows + row, head

    def tile(self, ref: Ref, row: Array, block: Array, head: Array) -> Ref:
        """Slice one head's block of tokens out of `[batch * tokens, heads * size]`."""
        return ref.at[blocks(row * self.blocks + block), blocks(head, self.size)]

    def numbers(self, ref: Ref, row: Array, block: Array, head: Array) -> Ref:
        """Slice one head's block of tokens out of `[batch * heads * tokens]`."""
        return ref.at[blocks((row * self.heads + head) * self.blocks + block)]


@functools.partial(jax.jit, static_argnames="scale")
def forward(q: Array, k: Array, v: Array, first: Array, scale: float) -> tuple[Array, Array]:
    """Return the result, and the base-2 logarithm of each query's normaliser.

    `q`, `k` and `v` are `[batch, tokens, heads, size]`, with multiples of `ATOM` as tokens and size. A query sees the
    keys from `first` `[batch, tokens]` up to itself, and `first` never falls along a row.
    """
    s = _settings(q, k, scale)

    def kernel(q: Ref, k: Ref, v: Ref, first: Ref, y: Ref, normalisers: Ref, memory: _Memory) -> None:
        at = _Queries(s, memory, [q], k, v, first)

        def add_keys(block: Array, tiles: Sequence[Ref], carry: tuple) -> tuple:
            total, peak, weight = carry
            (scores,) = _matmuls(at.own, tiles[:1], functools.partial(at.masked, block=block))
            higher = jnp.maximum(peak, scores.max(axis=1) * (s.scale * _LOG2_E))
            p, fade = jnp.exp2(scores * (s.scale * _LOG2_E) - _across(higher, scores)), jnp.exp2(peak - higher)
            weight = weight * fade + p.sum(axis=1)
            return _added([total * _across(fade, total)], [p], tiles[1:])[0], higher, weight

        start = _zeros(s), *(laid_out(jnp.full(ATOM, value, jnp.float32), _BY_ROW) for value in (-jnp.inf, 0))
        total, peak, weight = at.over_keys(add_keys, start)
        s.numbers(normalisers, *at.place)[...] = peak + jnp.log2(weight)
        _send(memory, [total * _across(1 / weight, total)], [s.tile(y, *at.place)])

    numbers = jax.ShapeDtypeStruct((q.size // s.size,), jnp.float32)
    y, normalisers = _launch(s, kernel, [q, k, v, first], [q, numbers], s.heads, "attention", own=1)
    return y.reshape(q.shape), normalisers


@functools.partial(jax.jit, static_argnames="scale")
def query_gradient(
    q: Array, k: Array, v: Array, first: Array, y: Array, normalisers: Array, g: Array, scale: float
) -> tuple[Array, Array]:
    """Compute dQ for the cotangent `g`, and each query's dot product of `g` and `y`."""
    s = _settings(q, k, scale)

    def kernel(*refs: Any) -> None:
        q, k, v, first, y, normalisers, g, dq, dots, memory = refs
        at = _Queries(s, memory, [q, g], k, v, first)
        normaliser, result = load(s.numbers(normalisers, *at.place), _BY_ROW), load(s.tile(y, *at.place), _TILE)
        dot = (result.astype(jnp.float32) * at.own[1][...].astype(jnp.float32)).sum(axis=1)
        s.numbers(dots, *at.place)[...] = dot

        def add_keys(block: Array, tiles: Sequence[Ref], total: Array) -> Array:
            def probabilities(scores: Array) -> Array:
                return jnp.exp2(at.masked(scores, block) * (s.scale * _LOG2_E) - _across(normaliser, scores))

            p, dp = _matmuls(at.own, tiles, probabilities)
            return _added([total], [p * (dp - _across(dot, dp))], tiles[:1])[0]

        _send(memory, [at.over_keys(add_keys, _zeros(s)) * s.scale], [s.tile(dq, *at.place)])

    dq, dots = _launch(s, kernel, [q, k, v, first, y, normalisers, g], [q, normalisers], s.heads, "attention_dq", own=2)
    return dq.reshape(q.shape), dots


@functools.partial(jax.jit, static_argnames="scale")
def key_gradients(
    q: Array, k: Array, v: Array, last: Array, normalisers: Array, dots: Array, g: Array, scale: float
) -> tuple[Array, Array]:
    """Compute dK and dV. A key is seen by the queries from itself up to `last` `[batch, tokens]`."""
    s = _settings(q, k, scale)

    def kernel(*refs: Any) -> None:
        q, k, v, last, normalisers, dots, g, dk, dv, memory = refs
        own_block, row, head = s.place(s.heads // s.group)
        _fetch_own(memory, [s.tile(ref, row, own_block, head) for ref in (k, v)])
        ends = last.at[blocks(row * s.blocks + own_block)]
        end, nearest, farthest = load(ends, _BY_ROW), ends[0], divide(ends[ATOM - 1], ATOM)[0]

        def place(step: Array) -> tuple[Array, Array, Array]:
            """Count from the row's end, so that programs which share queries read them at the same time."""
            back, member = divide(step, s.group)
            return row, farthest - back, head * s.group + member

        def sources(step: Array) -> list[Ref]:
            at = place(step)
            return [s.tile(q, *at), s.tile(g, *at), s.numbers(normalisers, *at), s.numbers(dots, *at)]

        stream = _Stream(memory, sources, (farthest + 1 - own_block) * s.group)
        own = _own(memory)

        def add_queries(step: Array, tiles: Sequence[Ref], totals: list[Array]) -> list[Array]:
            start = place(step)[1] * ATOM
            partly = (start == own_block * ATOM) | (start + ATOM - 1 > nearest)

            def probabilities(scores: Array) -> Array:
                scores = _masked(
                    partly, scores, lambda: (_iota(0) + (own_block * ATOM - start), _across(end - start, scores))
                )
                return jnp.exp2(scores * (s.scale * _LOG2_E) - _down(tiles[2]))

            p, dp = _matmuls(own, tiles[:2], probabilities)
            return _added(totals, [p * (dp - _down(tiles[3])), p], tiles[:2])

        keys, values = stream.run(add_queries, [_zeros(s), _zeros(s)])
        _send(memory, [keys * s.scale, values], [s.tile(ref, row, own_block, head) for ref in (dk, dv)])

    inputs = [q, k, v, last, normalisers, dots, g]
    dk, dv = _launch(s, kernel, inputs, [k, v], s.heads // s.group, "attention_dkv", own=2, numbers=2)
    return dk.reshape(k.shape), dv.reshape(v.shape)


class _Memory(NamedTuple):
    own: Ref
    """The program's own blocks, and at last its results."""
    landed: Ref
    ring: Sequence[Ref]
    """The stages of each array that is streamed."""
    full: Ref


class _Stream:
    """Starts to copy the `sources` of `steps` through the ring."""

    def __init__(self, memory: _Memory, sources: Callable[[Array], Sequence[Ref]], steps: Array) -> None:
        self.memory, self.sources, self.steps = memory, sources, steps
        self._fetch(jnp.int32(0), jnp.int32(0))
        for step in map(jnp.int32, range(1, _STAGES)):
            pl.when(step < steps)(functools.partial(self._fetch, step, step))

    def run(self, body: Callable[[Array, Sequence[Ref], Any], Any], carry: Any) -> Any:
        """Fold `body(step, tiles, carry)` over the steps. It must have finished with the tiles when it returns."""

        def turn(step: Array, carry: Any) -> Any:
            stage = lax.rem(step, jnp.int32(_STAGES))
            plgpu.barrier_wait(self.memory.full.at[stage])
            carry = body(step, [ring.at[stage] for ring in self.memory.ring], carry)
            pl.when(step + _STAGES < self.steps)(lambda: self._fetch(step + _STAGES, stage))
            return carry

        return lax.fori_loop(jnp.int32(0), self.steps, turn, carry)

    def _fetch(self, step: Array, stage: Array) -> None:
        for source, ring in zip(self.sources(step), self.memory.ring, strict=True):
            plgpu.copy_gmem_to_smem(source, ring.at[stage], self.memory.full.at[stage])


class _Queries:
    """A program's block of queries. Its keys come from the diagonal backwards, so every query sees one at once."""

    def __init__(self, s: _Settings, memory: _Memory, own: Sequence[Ref], k: Ref, v: Ref, first: Ref) -> None:
        rank, row, head = s.place(s.heads)
        self.block = s.blocks - 1 - rank
        self.place = row, self.block, head
        _fetch_own(memory, [s.tile(ref, *self.place) for ref in own])
        starts, shared = first.at[blocks(row * s.blocks + self.block)], divide(head, s.group)[0]
        self.first, self.latest = load(starts, _BY_ROW), starts[ATOM - 1]
        steps = self.block + 1 - divide(starts[0], ATOM)[0]
        self.stream = _Stream(memory, lambda i: [s.tile(ref, row, self.block - i, shared) for ref in (k, v)], steps)
        self.own = _own(memory)

    def over_keys(self, body: Callable[[Array, Sequence[Ref], Any], Any], carry: Any) -> Any:
        return self.stream.run(lambda step, *rest: body(self.block - step, *rest), carry)

    def masked(self, scores: Array, block: Array) -> Array:
        start = block * ATOM
        partly = (block == self.block) | (start < self.latest)
        return _masked(
            partly, scores, lambda: (_across(self.first - start, scores), _iota(0) + (self.block * ATOM - start))
        )


def _settings(q: Array, k: Array, scale: float) -> _Settings:
    batch, tokens, heads, size = q.shape
    return _Settings(batch, tokens, heads, heads // k.shape[2], size, scale)


def _launch(
    s: _Settings,
    kernel: Any,
    inputs: list[Array],
    outputs: list[Any],
    heads: int,
    name: str,
    own: int,
    numbers: int = 0,
) -> list[Array]:
    def flat(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (s.batch * s.tokens, shape[2] * s.size) if len(shape) == 4 else (math.prod(shape),)

    tiles = functools.partial(swizzled, dtype=inputs[0].dtype)
    ring = [tiles((_STAGES, ATOM, s.size))] * 2 + [plgpu.SMEM((_STAGES, ATOM), jnp.float32)] * numbers
    full = plgpu.Barrier(num_arrivals=len(ring), num_barriers=_STAGES)
    memory = _Memory(tiles((own, ATOM, s.size)), plgpu.Barrier(num_arrivals=own), ring, full)
    results = [jax.ShapeDtypeStruct(flat(out.shape), out.dtype) for out in outputs]
    options: dict[str, Any] = {"programs": s.batch * s.blocks * heads, "name": name, "approximate": True}
    run = one_by_one(lambda *arrays: launch(kernel, arrays, results, shared=[memory], **options))
    return run(*(array.reshape(flat(array.shape)) for array in inputs))


def _fetch_own(memory: _Memory, sources: Sequence[Ref]) -> None:
    for i, source in enumerate(sources):
        plgpu.copy_gmem_to_smem(source, memory.own.at[i], memory.landed)


def _own(memory: _Memory) -> list[Ref]:
    plgpu.barrier_wait(memory.landed)
    return [memory.own.at[i] for i in range(memory.own.shape[0])]


def _send(memory: _Memory, results: Sequence[Array], targets: Sequence[Ref]) -> None:
    for i, result in enumerate(results):
        memory.own.at[i][...] = result.astype(memory.own.dtype)
    plgpu.commit_smem()
    for i, target in enumerate(targets):
        plgpu.copy_smem_to_gmem(memory.own.at[i], target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=not interpreted())


def _matmuls(lefts: Sequence[Ref], rights: Sequence[Ref], first: Callable[[Array], Array]) -> list[Array]:
    """Compute each `left @ right.T`, and apply `first` to the first while the other is under way.

    The interpreters' wgmma takes no operand from registers.
    """
    pairs = list(zip(lefts, rights, strict=True))
    if interpreted():
        sums = [jnp.dot(left[...], right[...].T, preferred_element_type=jnp.float32) for left, right in pairs]
        return [first(sums[0]), *sums[1:]]

    def multiply(*sums: Ref) -> list[Array]:
        for total, (left, right) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, left, right.transpose((1, 0)))
        done = first(plgpu.wgmma_accumulator_load(sums[0], wait_n=len(sums) - 1))
        return [done, *(total[...] for total in sums[1:])]

    return pl.run_scoped(multiply, *[plgpu.ACC((ATOM, ATOM), jnp.float32)] * len(pairs))


def _added(totals: Sequence[Array], lefts: Sequence[Array], rights: Sequence[Ref]) -> list[Array]:
    """Compute each `total + left @ right`."""
    pairs = [(left.astype(right.dtype), right) for left, right in zip(lefts, rights, strict=True)]
    if interpreted():
        terms = (jnp.dot(left, right[...], preferred_element_type=jnp.float32) for left, right in pairs)
        return list(map(jnp.add, totals, terms))

    def multiply(sums: Sequence[Ref]) -> None:
        for total, pair in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, *pair)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])


def _masked(partly: Array, scores: Array, limits: Callable[[], tuple[Array, Array]]) -> Array:
    """Mask `scores` if the tile is only `partly` seen. `limits` then gives each row's first and last column."""

    def mask() -> Array:
        low, high = limits()
        return jnp.where((low <= _iota(1)) & (_iota(1) <= high), scores, -jnp.inf)

    return lax.cond(partly, mask, lambda: scores)


def _iota(axis: int) -> Array:
    if plain_refs_only():
        return lax.broadcasted_iota(jnp.int32, (ATOM, ATOM), axis)
    return plgpu.broadcasted_iota(jnp.int32, (ATOM, ATOM), axis, layout=_TILE)


def _zeros(s: _Settings) -> Array:
    return laid_out(jnp.zeros((ATOM, s.size), jnp.float32), _TILE)


def _across(by_row: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(by_row, like.shape, (0,))


def _down(by_column: Ref) -> Array:
    return lax.broadcast_in_dim(load(by_column, _BY_COLUMN), (ATOM, ATOM), (1,))
