"""CSR products on the CUDA cores.

Dense operands are feature-major, so each non-zero selects one contiguous run of tokens, which a warp reads with wide
loads from the L2 cache. A program is a single warp. It owns one segment of a row and one tile of tokens (or several
segments, if the tokens are few), keeps their float32 sums in registers, and never waits for another warp.

SpMM adds up the gathered runs, weighted by the values. SDDMM takes the dot product of each with the row's own run.
Both gather the same runs, so one walk over the transposed pattern gives dX and dValues together.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.csr_operands import NARROW, Pattern, Rows, whole_place
from jsparse.kernels.dispatch import tiles
from jsparse.kernels.triton.csr_dense import densify, sample
from jsparse.kernels.triton.launch import launch

__all__ = ["backward", "densify", "sample", "sddmm", "spmm"]

_WARP_BYTES = 512  # What a warp reads with one 16-byte load in each thread.
Entries = tuple[Array, Array]


class Tile(NamedTuple):
    """The longest run of tokens that a program owns, and how much it keeps in flight; both in bytes."""

    run: int
    in_flight: int


def spmm(pattern: Pattern, values: Array, b: Array, *, transpose: bool = False) -> Array:
    """`W @ b` for `values` [nnz] and `b` [columns, tokens]; or `W.T @ b` for `b` [rows, tokens]."""
    return walk(pattern, b, values, None, Tile(**tiles("csr")["forward"]), transpose=transpose)[0]


def sddmm(pattern: Pattern, a: Array, b: Array) -> Array:
    """`a @ b.T` at the entries, float32 [nnz], for `a` [rows, tokens] and `b` [columns, tokens]."""
    return walk(pattern, b, None, a, Tile(**tiles("csr")["backward"]))[0]


def backward(pattern: Pattern, values: Array, dy: Array, x: Array) -> tuple[Array, Array]:
    """dX [columns, tokens] and dValues [nnz] of `W @ x`, for `dy` [rows, tokens] and `x` [columns, tokens]."""
    dx, dvalues = walk(pattern, dy, values, x, Tile(**tiles("csr")["backward"]), transpose=True)
    return dx, dvalues


def walk(
    pattern: Pattern, b: Array, values: Array | None, a: Array | None, tile: Tile, *, transpose: bool = False
) -> list[Array]:
    """One pass over the pattern or its transpose, which gathers from `b` [columns, tokens].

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
        outputs["product"] = jax.ShapeDtypeStruct((rows.count, tokens), b.dtype)
        outputs["partial"] = jax.ShapeDtypeStruct((rows.slots, tokens), jnp.float32)
    if a is not None:
        outputs["dots"] = jax.ShapeDtypeStruct((grid[1], rows.nnz), jnp.float32)

    def kernel(*refs: Any) -> None:
        _walk_segments(dict(zip([*inputs, *outputs], refs, strict=True)), height, width, unroll)

    name = "csr" + "_spmm" * (values is not None) + "_sddmm" * (a is not None)
    done = launch(kernel, list(inputs.values()), list(outputs.values()), grid=grid, name=name, warps=1)
    product = [] if values is None else [_join_cut_rows(rows, done[0], done[1])]
    return product + ([] if a is None else [done[-1].sum(0)])


def _walk_segments(refs: dict[str, Any], height: int, width: int, unroll: int) -> None:
    first, token_tile = pl.program_id(0) * height, pl.program_id(1)
    segment, token = first + jnp.arange(height), token_tile * width + jnp.arange(width)
    row, start, length, slot = (
        plt.load(refs["segments"].at[field, segment], mask=segment < refs["segments"].shape[1], other=unused)
        for field, unused in enumerate((-1, 0, 0, -1))
    )
    own = _load_runs(refs["a"], row, token, row >= 0) if "a" in refs else None
    k = jnp.arange(unroll)[:, None]

    def look_up(step: Any) -> Entries:
        """The column of each entry of a step, and its place in `values`; both `[unroll, height]`."""
        entry, live = start + step * unroll + k, step * unroll + k < length
        place = plt.load(refs["permutation"].at[entry], mask=live, other=0) if "permutation" in refs else entry
        return plt.load(refs["columns"].at[entry], mask=live, other=0).astype(jnp.int32), place.astype(jnp.int32)

    def add_step(step: Any, carry: tuple[Array, Entries]) -> tuple[Array, Entries]:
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
        _store_runs(refs["product"], row, token, (row >= 0) & (slot < 0), total)
        _store_runs(refs["partial"], slot, token, slot >= 0, total)


def _join_cut_rows(rows: Rows, product: Array, partial: Array) -> Array:
    """Fill in the rows of `product` that were cut, from their `partial` sums. The order is fixed: no atomics."""
    cuts, tokens = rows.cuts.shape[1], product.shape[1]
    width, depth = min(1024, pl.next_power_of_2(tokens)), 8

    def kernel(cuts_ref: Any, partial_ref: Any, _: Any, product_ref: Any) -> None:
        row, first_slot, count = (cuts_ref[field, pl.program_id(0)] for field in range(3))
        token = pl.program_id(1) * width + jnp.arange(width)

        def add_step(step: Any, total: Array) -> Array:
            piece = step * depth + jnp.arange(depth)
            return total + _load_runs(partial_ref, first_slot + piece, token, piece < count).sum(0)

        @pl.when(count > 0)
        def join() -> None:
            total = lax.fori_loop(0, pl.cdiv(count, depth), add_step, jnp.zeros(width, jnp.float32))
            plt.store(product_ref.at[row, token], total.astype(product.dtype), mask=token < tokens)

    grid = cuts, pl.cdiv(tokens, width)
    return launch(kernel, [rows.cuts, partial, product], [product], grid=grid, name="csr_join", in_place={2: 0})[0]


def _load_runs(ref: Any, row: Array, token: Array, live: Array) -> Array:
    """`ref[row, token]` as float32 `[*rows, tokens]`; zero where the row is not `live` or the token is past the end."""
    runs, mask = _runs(ref, row, token, live)
    return plt.load(runs, mask=mask, other=0.0).astype(jnp.float32)


def _store_runs(ref: Any, row: Array, token: Array, live: Array, values: Array) -> None:
    runs, mask = _runs(ref, _only(live, row, ref.shape[0]), token, live)
    plt.store(runs, values.astype(ref.dtype), mask=mask)


def _runs(ref: Any, row: Array, token: Array, live: Array) -> tuple[Any, Array]:
    whole_tiles, token = ref.shape[1] % len(token) == 0, jnp.expand_dims(token, range(row.ndim))
    return ref.at[row[..., None], token], live[..., None] if whole_tiles else live[..., None] & (token < ref.shape[1])


def _only(live: Array, index: Array, size: int) -> Array:
    """An index for a masked store. The interpreter writes old values back where the mask is off: send those away."""
    return jnp.where(live, index, size)
