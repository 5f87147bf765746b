"""An elementwise function whose result is quantised, with a scale for each row."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike


class RowQuantizer(NamedTuple):
    function: Callable[..., Sequence[Sequence[Array]]]
    """Maps the inputs' parts to those of each result. It may be given any piece of them, and further zeros."""
    keeps: bool
    """Whether the results are also written unquantised."""
    dtype: DTypeLike
    scale_over: Callable[[Array], Array]
    """Gives a row's scale from its largest absolute value."""
    name: str

    def quantized(self, part: Array, scale: Array) -> Array:
        return (part.astype(jnp.float32) * (1 / scale)).astype(self.dtype)


def largest(parts: Sequence[Array]) -> Array:
    """Return the largest absolute value among `parts`, element by element."""
    return functools.reduce(jnp.maximum, (jnp.abs(part.astype(jnp.float32)) for part in parts))


def quantize_rows(how: RowQuantizer, arrays: Sequence[Array], width: int) -> list[Array]:
    """Return the last result quantised, its scales `[rows, 1]`, and the results that are kept.

    The parts `[rows, width]` lie side by side, in `arrays` and in each result.
    """
    results = how.function(*(part for array in arrays for part in jnp.split(array, array.shape[1] // width, axis=1)))
    scale = how.scale_over(largest(results[-1]).max(axis=1, keepdims=True))
    written = [[how.quantized(part, scale) for part in results[-1]], [scale], *(results if how.keeps else ())]
    return [jnp.concatenate(parts, axis=1) for parts in written]
