"""A first step that is taken, measured and taken back, with the programs that the run compiles anyway."""

from typing import Any

import jax
import numpy as np

from jsparse.data.batches import IGNORE
from jsparse.layers.stacks import is_on_host, to_numpy
from jsparse.training.fetching import fetch_between_steps
from jsparse.training.memory import fits_with_margin
from jsparse.training.methods.base import RAMP_STEPS
from jsparse.training.placement import device_bytes
from jsparse.training.state import TrainState
from jsparse.training.trainer import Trainer


class TrialStep:
    """Serves a window's first state. What a step changes is set aside: on the devices, or without room on the host."""

    def __init__(self, trainer: Trainer, state: TrainState) -> None:
        self.trainer = trainer
        changing = jax.tree.leaves(self._changing(state))
        copy = _on_devices if fits_with_margin(trainer, {}, device_bytes(changing)) else _to_host
        self._shards = [(_to_host if is_on_host(array) else copy)(array) for array in changing]

    def losses_after(self, state: TrainState, learning_rate: float, batch: Any) -> tuple[TrainState, np.ndarray]:
        """Return the losses of `batch` after the windows have taken one step of the full `learning_rate` on it.

        `state` is donated, and the one that is returned equals it bit for bit. The trainer must be rescheduled.
        """
        trainer = self.trainer
        trainer.reschedule(RAMP_STEPS * learning_rate, trainer.steps, warmup_ratio=0)
        state = self._restored(trainer.take_steps(state, trainer.stack([batch]), range(1))[0])
        losses = trainer.losses(state.weights, batch)
        # A step without targets learns nothing, but writes the restored master weights back to the matrices.
        empty, first = batch._replace(targets=np.full_like(batch.targets, IGNORE)), _to_host(state.step)
        state = trainer.take_steps(state, trainer.stack([empty]), range(1))[0]
        return state._replace(step=_in_place_of(state.step, first)), losses

    def _changing(self, state: TrainState) -> TrainState:
        """Return all that a step may change, except for the matrices that the windows are written to."""
        return state._replace(params=self.trainer.method.trained(state.params), host_copies=None)

    def _restored(self, state: TrainState) -> TrainState:
        leaves, structure = jax.tree.flatten(self._changing(state))
        restored = jax.tree.unflatten(structure, list(map(_in_place_of, leaves, self._shards)))
        self._shards = []
        return restored._replace(params=state.params | restored.params, host_copies=state.host_copies)


def _on_devices(array: jax.Array) -> dict[Any, Any]:
    return {shard.device: jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards}


def _to_host(array: jax.Array) -> dict[Any, Any]:
    """Copy this process's shards, by device, since `array` will be donated. Fetching from a CPU only gives a view."""
    if is_on_host(array):
        return {array.sharding: to_numpy(array)}
    fetched = {shard.device: fetch_between_steps(shard.data) for shard in array.addressable_shards}
    return {device: values.copy() if device.platform == "cpu" else values for device, values in fetched.items()}


def _in_place_of(array: jax.Array, shards: dict[Any, Any]) -> jax.Array:
    """Make an array of `shards` that is laid out like `array`, whose memory is freed first."""
    shape, sharding = array.shape, array.sharding
    array.delete()
    placed = [jax.device_put(values, place, may_alias=False) for place, values in shards.items()]
    if sharding in shards:
        return placed[0]
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)
