"""Which chunks train: rules that rank all chunks of a model, and one budget that they share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsparse.layouts.chunks import ChunkLayout, Selection

SCORE_DECAY = 0.95
DENSE_FROM = 0.999  # At this fraction or above, every chunk is active.


class Policy(NamedTuple):
    priority: Callable[[Array], Array]
    """Scores `[chunks]` -> priorities `[chunks]`. The highest win, and ties are broken at random."""
    probes: bool = False
    """Whether the scores are this step's own gradient norms, from an extra dense backward pass."""


POLICIES = {
    "predicted_magnitude": Policy(lambda scores: scores),
    "oracle_current": Policy(lambda scores: scores, probes=True),
    "random": Policy(jnp.zeros_like),
}


def check_policy(policy: str) -> None:
    if policy not in POLICIES:
        raise ValueError(f"--policy must be one of {', '.join(POLICIES)}, not {policy!r}")


@dataclasses.dataclass(frozen=True)
class Selector:
    """Chooses the active chunks on the device, by one ranking over the whole model.

    `budget` says what a fraction is a fraction of. `"chunks"` ranks by score. `"weights"` ranks by score over the root
    of the chunk's size, so that a wide chunk does not win by its width, and takes chunks while they fit.
    """

    layout: ChunkLayout
    policy: str = "predicted_magnitude"
    budget: str = "chunks"

    def __post_init__(self) -> None:
        check_policy(self.policy)
        if self.budget not in ("chunks", "weights"):
            raise ValueError(f"budget must be chunks or weights, not {self.budget!r}")

    @property
    def costs(self) -> np.ndarray:
        """`[chunks]`: what each chunk takes from the budget."""
        return (self.layout.lines if self.budget == "weights" else np.ones(self.layout.n_chunks)).astype(np.int32)

    def init(self) -> Array:
        """`[chunks]`: the scores before the first step."""
        return jnp.zeros(self.layout.n_chunks, jnp.float32)

    def select(self, scores: Array, key: Array, fraction: float) -> Selection:
        """The best `fraction` (static) of the model, in a pool that holds any choice at that fraction."""
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must lie in (0, 1], not {fraction}")
        allowance = int(self.allowance(fraction))
        return Selection.from_mask(self.layout, self.choose(scores, key, allowance), self.capacity(allowance))

    def observe(self, scores: Array, squared_norms: Array, active: Array) -> Array:
        """Move each active chunk's score, a running mean, toward its gradient's norm. All are `[chunks]`."""
        norms = jnp.sqrt(squared_norms + 1e-30).astype(scores.dtype)
        return jnp.where(active, SCORE_DECAY * scores + (1 - SCORE_DECAY) * norms, scores)

    def allowance(self, fraction: np.typing.ArrayLike) -> np.ndarray:
        """The budget at `fraction`, in the unit of `costs`."""
        share, total = np.asarray(fraction), self.costs.sum()
        return np.where(share >= DENSE_FROM, total, np.maximum(1, share * total)).astype(np.int32)

    def capacity(self, allowance: int, lines: np.ndarray | None = None) -> int:
        """Lines of the pool that the largest legal selection takes, or a little more.

        `lines` `[chunks]` is what each chunk takes in the pool, if that is a shard's and holds only part of the model.
        """
        lines, costs = self.layout.lines if lines is None else lines, self.costs
        # The knapsack's bound: fill the allowance with the chunks that take the most lines for their cost.
        order = np.argsort(-lines / costs, kind="stable")
        spent = np.clip(allowance - (np.cumsum(costs[order]) - costs[order]), 0, costs[order])
        return int(max(lines.max(), np.ceil((spent * lines[order] / costs[order]).sum())))

    def choose(self, scores: Array, key: Array, allowance: ArrayLike) -> Array:
        """bool `[chunks]`: the best chunks within `allowance`, and never none."""
        costs, chunks = self.costs, jnp.arange(self.layout.n_chunks)
        priority = POLICIES[self.policy].priority(scores / np.sqrt(costs).astype(np.float32))
        *_, order, cost = lax.sort(
            (-priority, jax.random.bits(key, costs.shape, jnp.uint32), chunks, jnp.asarray(costs)), num_keys=2
        )
        taken = (jnp.cumsum(cost) <= allowance) | (chunks == 0)
        return jnp.zeros_like(taken).at[order].set(taken, unique_indices=True)
