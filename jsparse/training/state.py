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
    """The float32 weights that feed matrix products, in the compute type, so that inactive rows are not cast again."""
    opt_state: Any
    """The update rule's. Its `count` is the number of steps that were not skipped."""
    scores: Array
    """`[chunks]`: the running mean of each chunk's gradient norm."""
    rested: Array
    """int32 `[chunks]`: selections since each chunk was active, so 0 for the active. Empty if every step selects."""
    master: Any
    """The float32 weights of the active chunks or of the windows, where `params` has none. Else empty."""
    host_copies: Any = None
    """Where `params` holds matrices in 8 bits: their `HostCopies`. A compiled step gets `None` here. A move
    gets the originals of the windows that enter, and leaves those of the windows that it has left."""

    @property
    def weights(self) -> Weights:
        """What the forward pass reads."""
        return self.params | self.compute_params

    def added(self, updates: Mapping[str, Array]) -> "TrainState":
        """With full-size `updates` added to the parameters, and their copies cast anew."""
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
    """Of every parameter."""
    frozen: frozenset[str]
    trained: tuple[str, ...]
    """Those that are their own master weights, and have full-size optimizer state."""
    copied: tuple[str, ...]
    """Those that have a copy in the compute type."""
