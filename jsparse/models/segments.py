"""Packed rows: several sequences in a row, none of which sees another."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


class Segments(NamedTuple):
    """The sequences of each row."""

    positions: Array
    """int32 `[batch, tokens]`: each token's place in its own sequence."""
    offsets: Array | None
    """int32 `[batch, max_segments + 1]`, if that is known: where each begins, and then `tokens`."""

    @classmethod
    def from_ids(cls, segment_ids: ArrayLike, shape: tuple[int, ...], max_segments: int | None = None) -> Self:
        """A sequence is a run of equal `segment_ids`. A row that has more than `max_segments` must not be given."""
        ids = jnp.asarray(segment_ids)
        if ids.shape != shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                f"segment_ids must be integers {list(shape)}, as the tokens, not {ids.dtype}{list(ids.shape)}"
            )
        places = jnp.arange(shape[1], dtype=jnp.int32)
        begins = (ids != jnp.roll(ids, 1, axis=1)) & (places > 0)
        positions = places - lax.cummax(jnp.where(begins, places, 0), axis=1)
        if max_segments is None:
            return cls(positions, None)
        earlier = jnp.cumsum(begins, axis=1)[:, None] < jnp.arange(max_segments + 1)[:, None]
        return cls(positions, earlier.sum(axis=2, dtype=jnp.int32))

    def mask(self, window: int | None = None) -> Array:
        """Return a mask `[batch, queries, keys]` that hides earlier sequences and what lies before the window."""
        places = jnp.arange(self.positions.shape[1])
        reach = self.positions if window is None else jnp.minimum(self.positions, window - 1)
        return places >= (places - reach)[:, :, None]

    def lengths(self) -> Array:
        """Return the length of each token's sequence, `[batch, tokens]`."""
        tokens = self.positions.shape[1]
        places = jnp.arange(tokens)
        is_last = jnp.roll(self.positions, -1, axis=1) == 0
        return lax.cummin(jnp.where(is_last, places, tokens), axis=1, reverse=True) - places + self.positions + 1
