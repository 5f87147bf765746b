"""Grouped matmuls in plain XLA: each tile of rows gathers its group's matrix, and many tiles are one batched matmul.

`lax.ragged_dot` would not do. For a GPU, XLA expands it to a masked product of every row with every matrix.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype

_HEIGHTS = tuple(2**power for power in range(11))
_GATHER_ROWS = 192
"""By an H100's peak rates, copying a matrix takes about as long as gathering and multiplying this many rows."""
GATHERED_BYTES = 2**28
"""The most that a batch's matrices take. Those of all tiles would be up to three times all the groups' weights."""


def tiling(rows: int, groups: int, heights: Iterable[int] = _HEIGHTS) -> tuple[int, int]:
    """Return the number and the height of the tiles that hold `rows`, however these fall into `groups`."""
    options = [((rows + min(groups, rows) * (height - 1)) // height, height) for height in heights]
    return min(options, key=lambda option: option[0] * (option[1] + _GATHER_ROWS))


def matmul(
    x: Array, weight: Array, scale: Array | None, owners: Array, groups: int, *, transposed: bool = False
) -> Array:
    """Map `[tiles, height, in]` to `[tiles, height, out]` by `weight` `[groups * out, in]`, or back if `transposed`.

    A quantised weight has a `scale`: one number, or one for each row. A tile of zeros may have the owner `groups`.
    """

    def product(tiles: tuple[Array, Array]) -> Array:
        x, owners = tiles
        own = weight.reshape(groups, -1, weight.shape[1]).at[owners].get(mode="clip").astype(x.dtype)
        if scale is not None:
            own *= (scale.reshape(groups, -1, 1).at[owners].get(mode="clip") if scale.ndim else scale).astype(x.dtype)
        return x @ own if transposed else jnp.einsum("...ri,...oi->...ro", x, own)

    # A CPU gains nothing by a batch, and would keep the forward pass's copies for the backward pass.
    if dispatch.target()[0] == "cpu":
        return lax.map(product, (x, owners))
    at_once = max(GATHERED_BYTES // (weight.size // groups * x.dtype.itemsize), 1)
    return product((x, owners)) if at_once >= len(x) else lax.map(product, (x, owners), batch_size=at_once)


def weight_gradient(g: Array, x: Array, owners: Array, groups: int, dtype: DTypeLike) -> Array:
    """Sum `g.T @ x` over each group's tiles into `[groups * out, in]`. A scatter's sums would have no fixed order."""
    by_tile = jnp.einsum("tro,tri->toi", g, x, preferred_element_type=sum_dtype(g))
    members = jax.nn.one_hot(owners, groups, dtype=by_tile.dtype)
    return jnp.einsum("tg,toi->goi", members, by_tile).reshape(-1, x.shape[-1]).astype(dtype)
