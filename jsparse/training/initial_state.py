"""The state before the first step, made in place on the mesh."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.config.model import GPTConfig
from jsparse.models.gpt import GPT
from jsparse.names import named_leaves
from jsparse.training.placement import Placement
from jsparse.training.state import TrainState, Weights
from jsparse.training.step import Step


class InitialState:
    """`build(config, key)` makes a model.

    One program draws a block, and runs once for each. In one program, their draws would take XLA several times as
    long to compile as the train step.
    """

    def __init__(
        self, config: GPTConfig, build: Callable[[GPTConfig, Any], GPT], rule: Step, placement: Placement
    ) -> None:
        self.config, self.build, self.rule, self.placement = config, build, rule, placement
        shardings = placement.shardings(placement.specs())
        self._in_block = [name.removeprefix("blocks.0.") for name in placement.shapes if name.startswith("blocks.0.")]
        self._block = jax.jit(self._draw_block, out_shardings=[shardings.params[name] for name in self._names(0)])
        self._state = jax.jit(
            lambda seed, sent: placement.to_sharded(self.whole(seed), sent), out_shardings=shardings, donate_argnums=1
        )

    def create(self, seed: int, weights: Mapping[str, Any]) -> TrainState:
        """`weights` replace the random ones."""
        word, sent = np.uint32(seed % 2**32), self.placement.send(weights, self.placement.storage.dtypes)
        for index in range(self.config.n_layer):
            if not sent.keys() >= set(names := self._names(index)):
                sent = dict(zip(names, self._block(word, np.int32(index)), strict=True)) | sent
        return self._state(word, sent)

    def whole(self, seed: Any = 0) -> TrainState:
        """In the form that is the same on every mesh, and with zeros for the blocks' parameters."""
        (init_key, _, run_key), plan, placement = _keys(seed), self.rule.plan, self.placement
        drawn = {name: leaf for name, leaf in self._draw(init_key).items() if not name.startswith("blocks.")}
        params = {n: jnp.zeros(leaf.shape, placement.storage.dtypes[n]) for n, leaf in placement.shapes.items()} | drawn
        adam, master = self.rule.update.init({name: params[name] for name in placement.storage.with_moments})
        scores = jnp.zeros(0, jnp.float32) if plan is None else plan.selector.init()
        # Compact state starts with no chunk in its pools, and full state with all chunks active.
        rested = jnp.full(len(scores) if plan and plan.holds else 0, placement.compact, jnp.int32)
        return TrainState(jnp.int32(0), jax.random.key_data(run_key), params, {}, adam, scores, rested, master)

    def _draw_block(self, seed: Array, index: Array) -> list[Array]:
        drawn = self._draw(jax.random.fold_in(_keys(seed)[1], index))
        return [self.placement.cut(name, drawn[name]) for name in self._names(0)]

    def _draw(self, key: Array) -> Weights:
        """The parameters of a model with one block."""
        drawn = named_leaves(nnx.state(self.build(dataclasses.replace(self.config, n_layer=1), key)))
        return {name: leaf.astype(self.placement.storage.dtypes[name]) for name, leaf in drawn.items()}

    def _names(self, block: int) -> list[str]:
        return [f"blocks.{block}.{name}" for name in self._in_block]


def _keys(seed: Any) -> tuple[Array, Array, Array]:
    """For the parameters outside the blocks, for the blocks, and for the run."""
    init_key, run_key = jax.random.split(jax.random.key(seed))
    outside, blocks = jax.random.split(init_key)
    return outside, blocks, run_key
