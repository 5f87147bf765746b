"""`kernels/xla/short_convolution.py` for rows that have no past. A program owns a tile of one head's tokens.

It reads the tile once for each tap, mostly from its cache. The backward pass takes the gradient through the activation
in one kernel, and through the taps in a second.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.primitives import Ref, launch, span
from jsparse.kernels.xla.short_convolution import Part

_TOKENS = 16


class _Tile:
    """The rows of the batch lie end to end, in arrays `[tokens, channels]`. `places` keeps them apart."""

    def __init__(self, taps: Ref, places: Ref, size: int) -> None:
        self.taps, self.places, self.size = taps, places, size
        self.tokens, self.head = span(pl.program_id(0), _TOKENS), pl.program_id(1)

    def load(self, ref: Ref, first_head: int = 0, shift: int = 0, mask: Array | None = None) -> Array:
        at, mask = self._locate(first_head, shift, mask)
        return plt.load(ref.at[at], mask=mask, other=0).astype(jnp.float32)

    def store(self, ref: Ref, values: Array, first_head: int = 0) -> None:
        at, mask = self._locate(first_head, 0, None)
        plt.store(ref.at[at], values.astype(ref.dtype), mask=mask)

    def convolved(self, ref: Ref, *, transposed: bool = False) -> Array:
        y = jnp.zeros((_TOKENS, self.size), jnp.float32)
        for lag in range(self.taps.shape[0]):
            readers = self.tokens + lag * transposed
            reads = plt.load(self.places.at[readers], mask=readers < self.places.shape[0], other=-1) >= lag
            tap = self.taps[self.taps.shape[0] - 1 - lag, span(self.head, self.size)]
            y += tap[None, :] * self.load(ref, shift=lag if transposed else -lag, mask=reads)
        return y

    def _locate(self, first_head: int, shift: int, mask: Array | None) -> tuple[tuple[Array, Array], Array]:
        mask = self.tokens < self.places.shape[0] if mask is None else mask
        at = (self.tokens + shift)[:, None], span(self.head - first_head, self.size)[None, :]
        return at, jnp.broadcast_to(mask[:, None], (_TOKENS, self.size))

    def by_part(self, parts: Sequence[Part], refs: Sequence[Ref], work: Callable[[Part, Ref, int], None]) -> None:
        """Call `work` with the part that this head belongs to, that part's array, and its first head."""
        first = 0
        for part, ref in zip(parts, refs, strict=True):
            pl.when((first <= self.head) & (self.head < first + part.heads))(functools.partial(work, part, ref, first))
            first += part.heads


@functools.partial(jax.jit, static_argnames="parts")
def forward(x: Array, taps: Array, places: Array, parts: tuple[Part, ...]) -> list[Array]:
    """All `parts` have heads of the same size, which is a power of two."""

    def activate(tile: _Tile, x: Ref, *results: Ref) -> None:
        y = tile.convolved(x)
        tile.by_part(parts, results, lambda part, ref, first: tile.store(ref, part.activated(y), first))

    outputs = [jax.ShapeDtypeStruct((places.size, part.heads * part.size), x.dtype) for part in parts]
    results = _launch(activate, taps, places, [x], outputs, parts[0].size)
    return [result.reshape(*places.shape, -1, parts[0].size) for result in results]


@functools.partial(jax.jit, static_argnames="parts")
def backward(x: Array, taps: Array, places: Array, parts: tuple[Part, ...], grads: list[Array]) -> tuple[Array, Array]:
    """Return the gradients of `x`, and of the convolution's result."""

    def through_activation(tile: _Tile, x: Ref, *refs: Ref) -> None:
        y = tile.convolved(x)

        def pull_back(part: Part, grad: Ref, first: int) -> None:
            tile.store(refs[-1], jax.vjp(part.activated, y)[1](tile.load(grad, first))[0])

        tile.by_part(parts, refs[:-1], pull_back)

    def through_taps(tile: _Tile, dy: Ref, dx: Ref) -> None:
        tile.store(dx, tile.convolved(dy, transposed=True))

    outputs, size = [jax.ShapeDtypeStruct((places.size, x.shape[-1]), x.dtype)], parts[0].size
    (dy,) = _launch(through_activation, taps, places, [x, *grads], outputs, size)
    (dx,) = _launch(through_taps, taps, places, [dy], outputs, size)
    return dx.reshape(x.shape), dy.reshape(x.shape)


def _launch(kernel: Any, taps: Array, places: Array, inputs: list[Array], outputs: Any, size: int) -> list[Array]:
    def body(taps: Ref, places: Ref, *refs: Ref) -> None:
        kernel(_Tile(taps, places, size), *refs)

    arrays = [taps.astype(jnp.float32), places.ravel(), *(array.reshape(places.size, -1) for array in inputs)]
    grid = pl.cdiv(places.size, _TOKENS), taps.shape[1] // size
    return launch(body, arrays, outputs, grid=grid, name=f"convolution_{kernel.__name__}")
