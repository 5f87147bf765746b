"""A sparse run's budget at every step, and the short ladder of pool sizes that holds it."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.layouts.chunks import ChunkLayout
from jsparse.optim.schedules import active_fraction
from jsparse.optim.selection import Selector
from jsparse.parallel.axis import Axis
from jsparse.parallel.chunks import ShardChunks
from jsparse.parallel.split import Split
from jsparse.training.config import Sparsity


class SparsePlan:
    """A pool's size is static, so a run compiles up to three steps: dense, one for the anneal, and one for the rest."""

    def __init__(self, layout: ChunkLayout, config: Sparsity, splits: Mapping[str, Split], axis: Axis) -> None:
        self.layout, self.config = layout, config
        self.selector = Selector(layout, config.policy, config.budget)
        self.shard = ShardChunks(layout, splits, axis)
        self._allowances = self.selector.allowance(
            self.fraction(config.warmup_steps + np.arange(config.anneal_steps + 1))
        )
        self._everything = int(self.selector.allowance(1))
        first_sparse = self._allowances[np.argmax(self._allowances < self._everything)]
        self._anneal_capacity, self._final_capacity = map(self._worst_case, (first_sparse, self._allowances[-1]))

    @property
    def steady_from(self) -> int:
        """The first step after the anneal."""
        return self.config.warmup_steps + self.config.anneal_steps

    def fraction(self, step: np.typing.ArrayLike) -> np.ndarray:
        config = self.config
        return active_fraction(
            step, target=config.active_fraction, warmup=config.warmup_steps, anneal=config.anneal_steps
        )

    def capacity(self, step: int) -> int | None:
        """Lines in each shard's pool at `step`, or `None` while every chunk is active."""
        elapsed = min(step - self.config.warmup_steps, self.config.anneal_steps)
        if elapsed < 0 or self._allowances[elapsed] == self._everything:
            return None
        return self._final_capacity if self._allowances[elapsed] == self._allowances[-1] else self._anneal_capacity

    def choose(self, scores: Array, key: Array, step: Array) -> Array:
        """bool `[chunks]`: the choice at a step after the warm-up."""
        allowance = jnp.take(self._allowances, step - self.config.warmup_steps, mode="clip")
        return self.selector.choose(scores, key, allowance)

    def _worst_case(self, allowance: int) -> int:
        lines = np.zeros((len(self.shard.ids), self.layout.n_chunks), np.int64)
        np.put_along_axis(lines, self.shard.ids, self.shard.local.lines[None], axis=1)
        return max(self.selector.capacity(int(allowance), of_shard) for of_shard in lines)
