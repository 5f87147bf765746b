"""Which chunks train: policies that rank all chunks of a model, and one budget that they share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jsparse.chunks.layout import ChunkLayout, Selection
from jsparse.config.methods import DENSE_FROM

SCORE_DECAY = 0.95


class Evidence(NamedTuple):
    """What a policy may go by."""

    scores: Array
    """`[chunks]`: gradient norms."""
    waited: Array
    """`[chunks]`: the time since each chunk was active, where 1 is the wait if all chunks took turns."""
    key: Array


class Policy(NamedTuple):
    """A way to rank all chunks."""

    priority: Callable[[Evidence], Array]
    """`[chunks]`. The highest win, and ties are broken at random."""
    probe: Literal["exact", "projected"] | None = None
    """Where the scores come from, if not from the running means: a dense backward pass, or one without any dW."""


def _importance(evidence: Evidence) -> Array:
    """Sample without replacement, by the squared gradient over its mean.

    No chunk starves: a zero gradient still weighs a hundredth of the mean, and a weight doubles with each turn missed.
    """
    squares = jnp.square(evidence.scores / jnp.maximum(evidence.scores.max(), 1e-30))
    weights = squares / jnp.maximum(squares.mean(), 1e-30) + 0.01
    return jnp.log(weights) + math.log(2) * evidence.waited + jax.random.gumbel(evidence.key, weights.shape)


POLICIES = {
    "predicted_magnitude": Policy(lambda evidence: evidence.scores),
    "oracle_current": Policy(lambda evidence: evidence.scores, "exact"),
    "random": Policy(lambda evidence: jnp.zeros_like(evidence.scores)),
    "importance": Policy(_importance, "projected"),
}


def as_policy(policy: str | Policy | Callable[[Evidence], Array]) -> Policy:
    """Make a policy from its name, or from its `priority` alone."""
    if isinstance(policy, Policy):
        return policy
    if callable(policy):
        return Policy(policy)
    if not isinstance(policy, str) or policy not in POLICIES:
        raise ValueError(f"`policy` must be one of {', '.join(POLICIES)}, not {policy!r}")
    return POLICIES[policy]


@dataclasses.dataclass(frozen=True)
class Selector:
    """Chooses the active chunks on the device, by one ranking over the whole model.

    `budget` says what a fraction is a fraction of. `"chunks"` ranks by score. `"weights"` ranks by score over the root
    of the chunk's size, so that a wide chunk does not win by its width, and takes chunks while they fit.
    """

    layout: ChunkLayout
    policy: str | Policy | Callable[[Evidence], Array] = "predicted_magnitude"
    budget: str = "chunks"

    def __post_init__(self) -> None:
        as_policy(self.policy)
        if self.budget not in ("chunks", "weights"):
            raise ValueError(f"budget must be chunks or weights, not {self.budget!r}")

    @property
    def costs(self) -> np.ndarray:
        """`[chunks]`: what each chunk takes from the budget."""
        return (self.layout.lines if self.budget == "weights" else np.ones(self.layout.n_chunks)).astype(np.int32)

    def init(self) -> Array:
        """Return the scores `[chunks]` before the first step."""
        return jnp.zeros(self.layout.n_chunks, jnp.float32)

    def select(self, scores: Array, key: Array, fraction: float, *, rested: ArrayLike = 0) -> Selection:
        """Select the best `fraction` of the model, in a pool that holds any choice at that fraction. See `choose`."""
        if isinstance(fraction, jax.core.Tracer):
            raise ValueError("fraction sets the size of the pool, so it must be static; name it in static_argnames")
        if not 0 < fraction <= 1:
            raise ValueError(f"fraction must lie in (0, 1], not {fraction}")
        allowance = int(self.allowance(fraction))
        return Selection.from_mask(self.layout, self.choose(scores, key, allowance, rested), self.capacity(allowance))

    def observe(self, scores: Array, squared_norms: Array, active: Array) -> Array:
        """Move each active chunk's score, a running mean, toward its gradient's norm if finite. All are `[chunks]`."""
        norms = jnp.sqrt(squared_norms + 1e-30).astype(scores.dtype)
        return jnp.where(active & jnp.isfinite(norms), SCORE_DECAY * scores + (1 - SCORE_DECAY) * norms, scores)

    def allowance(self, fraction: np.typing.ArrayLike) -> np.ndarray:
        """Return the budget at `fraction`, in the unit of `costs`."""
        share, total = np.asarray(fraction), self.costs.sum()
        return np.where(share >= DENSE_FROM, total, np.maximum(1, share * total)).astype(np.int32)

    def capacity(self, allowance: int, lines: np.ndarray | None = None) -> int:
        """Count the lines of the pool that the largest legal selection takes, or a little more.

        `lines` `[chunks]` is what each chunk takes in the pool, if that is a shard's and holds only part of the model.
        """
        lines, costs = self.layout.lines if lines is None else lines, self.costs
        # The knapsack's bound: fill the allowance with the chunks that take the most lines for their cost.
        order = np.argsort(-lines / costs, kind="stable")
        spent = np.clip(allowance - (np.cumsum(costs[order]) - costs[order]), 0, costs[order])
        return int(max(lines.max(), np.ceil((spent * lines[order] / costs[order]).sum())))

    def choose(self, scores: Array, key: Array, allowance: ArrayLike, rested: ArrayLike = 0) -> Array:
        """Choose the best chunks within `allowance`, and never none, as bool `[chunks]`.

        `rested` `[chunks]` counts the choices that have passed each chunk over since it was last active.
        """
        costs, chunks = self.costs, jnp.arange(self.layout.n_chunks)
        waited = jnp.asarray(rested, jnp.float32) * allowance / np.float32(costs.sum())
        evidence = Evidence(scores / np.sqrt(costs).astype(np.float32), waited, jax.random.fold_in(key, 1))
        priority = as_policy(self.policy).priority(evidence)
        if jnp.shape(priority) != costs.shape:
            raise ValueError(
                f"`policy` must give a number for each of {len(costs)} chunks, not {list(jnp.shape(priority))}"
            )
        *_, order, cost = lax.sort(
            (-1.0 * priority, jax.random.bits(key, costs.shape, jnp.uint32), chunks, jnp.asarray(costs)), num_keys=2
        )
        taken = (jnp.cumsum(cost) <= allowance) | (chunks == 0)
        return jnp.zeros_like(taken).at[order].set(taken, unique_indices=True)
