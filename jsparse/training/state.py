"""The training state, and the form in which it holds each parameter."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

Weights = dict[str, Array]


class TrainState(NamedTuple):
    """Everything that the next step depends on. The step number is also the place in the data."""

    step: Array
    key: Array
    """The run's random key, as raw data. Each step folds in its number."""
    params: Weights
    """The model's weights, in the types of `Storage`."""
    compute_params: Weights
    """The float32 weights that feed matmuls, cast to the compute type, so that inactive rows are not cast again."""
    opt_state: Any = None
    """The optimizer's state. Its `count` is the number of steps that were not skipped."""
    method_state: Any = None
    """What else the method keeps. A checkpoint holds its fields under their own names."""
    host_copies: Any = None
    """What `QuantizedWeights` keeps on the host, if `params` is quantised. A compiled program gets `None` here."""

    @property
    def weights(self) -> Weights:
        """What the forward pass reads."""
        return self.params | self.compute_params

    def added(self, updates: Mapping[str, Array]) -> "TrainState":
        """Add full-size `updates` to the parameters, and cast their copies anew."""
        params = {name: self.params[name] + update for name, update in updates.items()}
        copies = {name: params[name].astype(old.dtype) for name, old in self.compute_params.items() if name in params}
        return self._replace(params=self.params | params, compute_params=self.compute_params | copies)

    def step_keys(self) -> "StepKeys":
        return StepKeys(*jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(self.key), self.step), 4))


class StepKeys(NamedTuple):
    dropout: Array
    choice: Array
    probe: Array
    rounding: Array


class Storage(NamedTuple):
    """What trains, and in which types it is kept."""

    dtypes: dict[str, np.dtype]
    """The type of every parameter."""
    frozen: frozenset[str]
    trained: tuple[str, ...]
    """The parameters that are their own master weights, and have full-size optimizer state."""
    copied: tuple[str, ...]
    """The parameters that have a copy in the compute type."""
