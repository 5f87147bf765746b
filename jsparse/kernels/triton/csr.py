"""CSR matmuls on the CUDA cores; `kernels/xla/csr.py` describes the arguments.

Dense operands are feature-major, so each non-zero selects one contiguous run of tokens, which a warp reads with wide
loads from the L2 cache. A program is a single warp. It owns one segment of a row and one tile of tokens (or several
segments, if the tokens are few), keeps their float32 sums in registers, and never waits for another warp.

SpMM adds up the gathered runs, weighted by the values. SDDMM takes the dot product of each with the row's own run.
Both gather the same runs, so one walk over the transposed pattern gives dX and dValues together.

The dense method needs the matrix filled in from the values, and the reverse. There a program owns a run of the
flattened matrix. The pattern's bitmap tells it which elements are entries, and counting the bits below one gives its
place in the values. So the matrix is passed over once, in order, it needs no clearing first, and no index is read for
an entry. A thin pattern has no bitmap: there a program clears one row and then writes its entries, while the row is
still in L2.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from jsparse.kernels.csr_operands import MIN_DENSITY, NARROW, WORD, Pattern, Rows, whole_place
from jsparse.kernels.dispatch import interpreted, tiles
from jsparse.kernels.triton.primitives import Ref, launch
from jsparse.kernels.xla import csr as xla

_WARP_BYTES = 512  # What a warp reads with one 16-byte load in each thread.
_WORDS_PER_PROGRAM = 64
_ZEROS_PER_STEP, _ENTRIES_PER_STEP = 1024, 256
Entries = tuple[Array, Array]


class Tile(NamedTuple):
    """The longest run of tokens that a program owns, and how much it keeps in flight; both in bytes."""

    run: int
    in_flight: int


def spmm(pattern: Pattern, values: Array, b: Array, *, transpose: bool = False) -> Array:
    return walk(pattern, b, values, None, Tile(**tiles("csr")["forward"]), transpose=transpose)[0]


def sddmm(pattern: Pattern, a: Array, b: Array) -> Array:
    return walk(pattern, b, None, a, Tile(**tiles("csr")["backward"]))[0]


def backward(pattern: Pattern, values: Array, dy: Array, x: Array) -> tuple[Array, Array]:
    dx, dvalues = walk(pattern, dy, values, x, Tile(**tiles("csr")["backward"]), transpose=True)
    return dx, dvalues


def walk(
    pattern: Pattern, b: Array, values: Array | None, a: Array | None, tile: Tile, *, transpose: bool = False
) -> list[Array]:
    """Make one pass over the pattern or its transpose, which gathers from `b` [columns, tokens].

    It returns the SpMM `[rows, tokens]` if there are `values` [nnz], and then the SDDMM `[nnz]` if there is an `a`
    [rows, tokens].
    """
    rows = pattern.by_column if transpose else pattern.by_row
    tokens, segments = b.shape[1], rows.segments.shape[1]
    width = min(tile.run // b.dtype.itemsize, pl.next_power_of_2(tokens))
    run = width * b.dtype.itemsize
    height, unroll = min(max(_WARP_BYTES // run, 1), 32), min(tile.in_flight // run, 4)
    grid = pl.cdiv(segments, height), pl.cdiv(tokens, width)
    inputs = {"segments": rows.segments, "columns": rows.columns, "b": b}
    inputs |= {k: v for k, v in {"permutation": rows.permutation, "values": values, "a": a}.items() if v is not None}
    if rows.permutation is not None and rows.permutation.dtype == jnp.uint16 and rows.nnz > NARROW:
        row_starts = pattern.by_row.offsets.at[rows.columns.astype(jnp.int32)]
        starts = row_starts.get(mode="promise_in_bounds", wrap_negative_indices=False)
        inputs["permutation"] = whole_place(rows.permutation.astype(jnp.int32), starts)
    outputs = {}
    if values is not None:
        outputs["result"] = jax.ShapeDtypeStruct((rows.count, tokens), b.dtype)
        outputs["partial"] = jax.ShapeDtypeStruct((rows.slots, tokens), jnp.float32)
    if a is not None:
        outputs["dots"] = jax.ShapeDtypeStruct((grid[1], rows.nnz), jnp.float32)

    def kernel(*refs: Ref) -> None:
        _walk_segments(dict(zip([*inputs, *outputs], refs, strict=True)), height, width, unroll)

    name = "csr_sddmm" if values is None else "csr_spmm" if a is None else "csr_spmm_sddmm"
    done = launch(kernel, list(inputs.values()), list(outputs.values()), grid=grid, name=name, warps=1)
    results = [] if values is None else [_join_cut_rows(rows, done[0], done[1])]
    return results if a is None else [*results, done[-1].sum(0)]


def _walk_segments(refs: dict[str, Ref], height: int, width: int, unroll: int) -> None:
    first, token_tile = pl.program_id(0) * height, pl.program_id(1)
    segment, token = first + jnp.arange(height), token_tile * width + jnp.arange(width)
    row, start, length, slot = (
        plt.load(refs["segments"].at[field, segment], mask=segment < refs["segments"].shape[1], other=unused)
        for field, unused in enumerate((-1, 0, 0, -1))
    )
    own = _load_runs(refs["a"], row, token, row >= 0) if "a" in refs else None
    k = jnp.arange(unroll)[:, None]

    def look_up(step: Array | int) -> Entries:
        """Return the column of each entry of a step, and its place in `values`; both `[unroll, height]`."""
        entry, live = start + step * unroll + k, step * unroll + k < length
        place = plt.load(refs["permutation"].at[entry], mask=live, other=0) if "permutation" in refs else entry
        return plt.load(refs["columns"].at[entry], mask=live, other=0).astype(jnp.int32), place.astype(jnp.int32)

    def add_step(step: Array, carry: tuple[Array, Entries]) -> tuple[Array, Entries]:
        # All loads come first, the next step's indices among them, so that the warp waits for memory once a step.
        (total, (column, place)), live = carry, step * unroll + k < length
        value = plt.load(refs["values"].at[place], mask=live, other=0.0) if "values" in refs else None
        runs = _load_runs(refs["b"], column, token, live)
        upcoming = look_up(step + 1)
        if value is not None:
            total += (value[..., None] * runs).sum(0)
        if own is not None:
            dots = refs["dots"]
            plt.store(dots.at[token_tile, _only(live, place, dots.shape[1])], (runs * own).sum(2), mask=live)
        return total, upcoming

    steps = pl.cdiv(refs["segments"][2, first], unroll)  # The first segment is the longest.
    total, _ = lax.fori_loop(0, steps, add_step, (jnp.zeros((height, width), jnp.float32), look_up(0)))
    if "values" in refs:
        _store_runs(refs["result"], row, token, (row >= 0) & (slot < 0), total)
        _store_runs(refs["partial"], slot, token, slot >= 0, total)


def _join_cut_rows(rows: Rows, result: Array, partial: Array) -> Array:
    """Fill in the rows of `result` that were cut, from their `partial` sums. The order is fixed: no atomics."""
    cuts, tokens = rows.cuts.shape[1], result.shape[1]
    width, depth = min(1024, pl.next_power_of_2(tokens)), 8

    def kernel(cuts_ref: Ref, partial_ref: Ref, _: Ref, result_ref: Ref) -> None:
        row, first_slot, count = (cuts_ref[field, pl.program_id(0)] for field in range(3))
        token = pl.program_id(1) * width + jnp.arange(width)

        def add_step(step: Array, total: Array) -> Array:
            piece = step * depth + jnp.arange(depth)
            return total + _load_runs(partial_ref, first_slot + piece, token, piece < count).sum(0)

        @pl.when(count > 0)
        def join() -> None:
            total = lax.fori_loop(0, pl.cdiv(count, depth), add_step, jnp.zeros(width, jnp.float32))
            plt.store(result_ref.at[row, token], total.astype(result.dtype), mask=token < tokens)

    grid = cuts, pl.cdiv(tokens, width)
    return launch(kernel, [rows.cuts, partial, result], [result], grid=grid, name="csr_join", in_place={2: 0})[0]


def _load_runs(ref: Ref, row: Array, token: Array, live: Array) -> Array:
    """Load `ref[row, token]` as float32 `[*rows, tokens]`, with zeros for rows that are not `live` and past the end."""
    runs, mask = _runs(ref, row, token, live)
    return plt.load(runs, mask=mask, other=0.0).astype(jnp.float32)


def _store_runs(ref: Ref, row: Array, token: Array, live: Array, values: Array) -> None:
    runs, mask = _runs(ref, _only(live, row, ref.shape[0]), token, live)
    plt.store(runs, values.astype(ref.dtype), mask=mask)


def _runs(ref: Ref, row: Array, token: Array, live: Array) -> tuple[Any, Array]:
    whole_tiles, token = ref.shape[1] % len(token) == 0, jnp.expand_dims(token, range(row.ndim))
    return ref.at[row[..., None], token], live[..., None] if whole_tiles else live[..., None] & (token < ref.shape[1])


def _only(live: Array, index: Array, size: int) -> Array:
    """Send an index that is not `live` out of range, since the interpreter's masked store writes old values back."""
    return jnp.where(live, index, size)


def densify(pattern: Pattern, values: Array, dtype: DTypeLike) -> Array:
    if not _has_bitmap(pattern):
        return _by_rows(pattern, values, dtype) if pattern.shape[1] <= NARROW else xla.densify(pattern, values, dtype)
    size = math.prod(pattern.shape)

    def kernel(words: Ref, starts: Ref, values: Ref, matrix: Ref) -> None:
        element, is_entry, place = _locate(words, starts)
        run = plt.load(values.at[place], mask=is_entry, other=0.0).astype(dtype)
        plt.store(matrix.at[element], run, mask=element < size)

    return _over_bitmap(kernel, pattern, values, jax.ShapeDtypeStruct((size,), dtype), "csr_densify").reshape(
        pattern.shape
    )


def sample(pattern: Pattern, matrix: Array) -> Array:
    if not _has_bitmap(pattern) or pattern.density < MIN_DENSITY:
        return xla.sample(pattern, matrix)
    nnz = pattern.nnz

    def kernel(words: Ref, starts: Ref, matrix: Ref, values: Ref) -> None:
        element, is_entry, place = _locate(words, starts)
        # If Triton saw that the elements are contiguous, it would load them wide and reorder them in shared memory.
        run = plt.load(matrix.at[jnp.where(is_entry, element, 0)], mask=is_entry, other=0.0)
        plt.store(values.at[jnp.where(is_entry, place, nnz)], run, mask=is_entry)

    return _over_bitmap(kernel, pattern, matrix.ravel(), jax.ShapeDtypeStruct((nnz,), matrix.dtype), "csr_sample")


def _has_bitmap(pattern: Pattern) -> bool:
    return pattern.bitmap is not None and pattern.bitmap.words is not None


def _by_rows(pattern: Pattern, values: Array, dtype: DTypeLike) -> Array:
    height, width = pattern.shape

    def kernel(offsets: Ref, columns: Ref, values: Ref, matrix: Ref) -> None:
        row = pl.program_id(0)
        first, last = offsets[row], offsets[row + 1]

        @pl.loop(0, pl.cdiv(width, _ZEROS_PER_STEP))
        def _clear(step: Array) -> None:
            column = step * _ZEROS_PER_STEP + jnp.arange(_ZEROS_PER_STEP)
            plt.store(matrix.at[row, column], jnp.zeros(_ZEROS_PER_STEP, dtype), mask=column < width)

        if not interpreted():  # An entry's zero was written by another thread.
            plt.debug_barrier()

        @pl.loop(0, pl.cdiv(last - first, _ENTRIES_PER_STEP))
        def _fill(step: Array) -> None:
            entry = first + step * _ENTRIES_PER_STEP + jnp.arange(_ENTRIES_PER_STEP)
            column, value = (plt.load(ref.at[entry], mask=entry < last, other=0) for ref in (columns, values))
            column = jnp.where(entry < last, column.astype(jnp.int32), width)
            plt.store(matrix.at[row, column], value.astype(dtype), mask=entry < last)

    inputs = [pattern.by_row.offsets, pattern.by_row.columns, values]
    matrix = jax.ShapeDtypeStruct(pattern.shape, dtype)
    return launch(kernel, inputs, [matrix], grid=(height,), name="csr_densify_rows")[0]


def _over_bitmap(
    kernel: Callable[..., None], pattern: Any, source: Array, target: jax.ShapeDtypeStruct, name: str
) -> Array:
    words, starts = pattern.bitmap.words, pattern.bitmap.starts
    grid = (pl.cdiv(len(words), _WORDS_PER_PROGRAM),)
    return launch(kernel, [words, starts, source], [target], grid=grid, name=name)[0]


def _locate(words: Ref, starts: Ref) -> tuple[Array, Array, Array]:
    """Return this program's elements, whether each is an entry, and its place in the values; all `[words, 32]`."""
    index = pl.program_id(0) * _WORDS_PER_PROGRAM + jnp.arange(_WORDS_PER_PROGRAM)
    word, start = (plt.load(ref.at[index], mask=index < ref.shape[0], other=0) for ref in (words, starts))
    word, bit = word[:, None], lax.broadcasted_iota(jnp.int32, (_WORDS_PER_PROGRAM, WORD), 1)
    place = start[:, None] + lax.population_count(word & ((1 << bit) - 1))
    return index[:, None] * WORD + jnp.arange(WORD)[None, :], (word >> bit) & 1 == 1, place
