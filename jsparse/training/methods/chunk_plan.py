"""A sparse run's budget at every step, the steps at which it selects, and the short ladder of pool sizes."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.chunks.layout import ChunkLayout
from jsparse.chunks.selection import DENSE_FROM, Policy, Selector
from jsparse.config.training import HELD_STEPS, Sparsity
from jsparse.optim.schedules import active_fraction
from jsparse.parallel.axis import Axis
from jsparse.parallel.chunks import ShardChunks
from jsparse.parallel.split import Split


class SparsePlan:
    """A pool's size is static, so a run compiles up to three steps: dense, one for the anneal, and one for the rest.

    Compact state is a pool too, so it has one size for the whole run: that of the first step.
    """

    def __init__(
        self, layout: ChunkLayout, config: Sparsity, policy: Policy, splits: Mapping[str, Split], axis: Axis
    ) -> None:
        self.layout, self.config, self.compact = layout, config, config.optimizer_state == "compact"
        self.selector = Selector(layout, policy, config.budget)
        self.policy = policy
        self.shard = ShardChunks(layout, splits, axis)
        must_hold = self.compact or policy.probe == "projected"
        self.interval = config.reselect_interval or (HELD_STEPS if must_hold else 1)
        self.holds = must_hold or self.interval > 1
        """Whether the selection is part of the state and made between steps, and not made anew inside each."""

        # From the last step of the warm-up to the first after the anneal.
        self._allowances = self.selector.allowance(
            self.fraction(config.warmup_steps + np.arange(-1, config.anneal_steps + 1))
        )
        self._everything = int(self.selector.allowance(1))
        first_sparse = self._allowances[np.argmax(self._allowances < self._everything)]
        self._first_capacity, self._anneal_capacity, self._final_capacity = map(
            self._worst_case, (self._allowance(0), first_sparse, self._allowances[-1])
        )

    @property
    def steady_from(self) -> int:
        """The first step whose selection was made after the anneal."""
        return self.config.warmup_steps + -(-self.config.anneal_steps // self.interval) * self.interval

    @property
    def unsharded_capacity(self) -> int:
        """Lines in compact state's pools when they are not sharded."""
        return self.selector.capacity(self._allowance(0))

    def fraction(self, step: np.typing.ArrayLike) -> np.ndarray:
        config = self.config
        return active_fraction(
            step, target=config.active_fraction, warmup=config.warmup_steps, anneal=config.anneal_steps
        )

    def selected_at(self, step: int) -> int:
        """The step whose selection `step` uses."""
        return 0 if step < self.config.warmup_steps else step - (step - self.config.warmup_steps) % self.interval

    def reselects(self, step: int) -> bool:
        """Whether a selection that is held is made before `step`."""
        return self.holds and self.selected_at(step) == step and self.capacity(step) is not None

    def capacity(self, step: int) -> int | None:
        """Lines in each shard's pool at `step`, or `None` for the dense step."""
        if self.compact:
            return self._first_capacity
        if (allowance := self._allowance(self.selected_at(step))) == self._everything:
            return None
        return self._final_capacity if allowance == self._allowances[-1] else self._anneal_capacity

    def allowance(self, step: Array) -> Array:
        """The budget of a selection at `step`, on the device."""
        return jnp.take(self._allowances, jnp.maximum(step - self.config.warmup_steps + 1, 0), mode="clip")

    def _allowance(self, step: int) -> int:
        return int(self._allowances[min(max(step - self.config.warmup_steps + 1, 0), len(self._allowances) - 1)])

    def _worst_case(self, allowance: int) -> int:
        lines = np.zeros((len(self.shard.ids), self.layout.n_chunks), np.int64)
        np.put_along_axis(lines, self.shard.ids, self.shard.local.lines[None], axis=1)
        return max(self.selector.capacity(int(allowance), of_shard) for of_shard in lines)


def warm_up_note(sparsity: Sparsity, steps: int) -> str | None:
    """For a user who may have meant the learning rate's warm-up, as other trainers do by that flag."""
    dense, other = sparsity.warmup_steps, "`warmup_ratio` sets the learning rate's warm-up"
    if sparsity.active_fraction >= DENSE_FROM or sparsity.method == "window":
        return None if dense in (0, Sparsity.warmup_steps) else f"a run without chunks has no `warmup_steps`; {other}"
    if dense >= steps:
        return f"every step is dense, as `warmup_steps` is {dense:,}; {other}"
    if dense and sparsity.optimizer_state == "compact":
        return f"`warmup_steps` {dense:,} are dense, so the state holds every chunk; {other}"
    return None
