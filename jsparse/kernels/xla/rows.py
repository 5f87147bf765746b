"""A function of whole rows, such as one that is elementwise but for a scale that it takes from each row."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

RowFunction = Callable[..., Sequence[Sequence[Array]]]


def map_rows(function: RowFunction, arrays: Sequence[Array], width: int, name: str) -> list[Array]:
    """`function(*parts)`, for the parts `[rows, width]` that lie side by side in `arrays`.

    It gives the parts of each result, which are `[rows, width]`, or one `[rows, 1]`. It may be given any of the rows,
    and further columns of zeros. `name` is the kernel's.
    """
    parts = [part for array in arrays for part in jnp.split(array, array.shape[1] // width, axis=1)]
    return [jnp.concatenate(result, axis=1) for result in function(*parts)]
