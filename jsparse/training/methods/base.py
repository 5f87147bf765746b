"""The interface of a training method, and what all methods share."""

import abc
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.chunks.layout import ChunkLayout
from jsparse.layers.spec import LayerSpec
from jsparse.optim.factory import OptimizerFactory
from jsparse.training.objective import Aux, Bind, Loss, Objective
from jsparse.training.offload import Offload
from jsparse.training.placement import Placement, device_bytes
from jsparse.training.quantized import QuantizedWeights
from jsparse.training.state import Storage, TrainState, Weights

RAMP_STEPS = 5
"""An optimizer's first step moves every weight by the whole learning rate. So weights whose optimizer state starts
afresh reach their learning rate over this many steps."""


class Gradient(NamedTuple):
    loss: Array
    aux: Aux
    grads: Any
    """The gradient, in the form that the method's `update` takes."""
    squared_norm: Array
    """The sum of its squares over all shards, with every parameter counted once."""
    active: Array | None = None
    """bool `[chunks]`, if the method has a `chunk_layout`."""
    extra: Any = None
    """What else the method's `update` needs."""


class Method(abc.ABC):
    """A way to train: which weights get gradients and optimizer state, and when that changes.

    `init` makes `opt_state` and `method_state`, which nothing else looks into. `gradient` and `update` take a step, and
    `move` runs between two steps where `moves` says so. `init` sees the unsharded state, and the others one device's.
    """

    storage: Storage
    """A subclass sets it."""
    chunk_layout: ChunkLayout | None = None
    """The chunks that a step's `active` speaks of."""
    interval, steady_from = 1, 0
    """From step `steady_from` on, every `interval` steps run the same programs."""
    inputs_kept = 1.0
    """The share of a linear layer's input that is kept for the backward pass."""
    moves_reset_state = False
    """Whether a move overwrites state that it does not read."""
    takes_stacks = False
    """Whether the blocks' arrays may be held in `Stacks`."""
    smaller_state = "`optimizer_state` compact"
    """The setting to advise if the state does not fit."""

    def __init__(self, config: Any, objective: Objective, optimizer: OptimizerFactory) -> None:
        self.config, self.objective, self.optimizer = config, objective, optimizer
        self.model_info = objective.model_info
        self.matrices = self.model_info.matrices(self.model_info.splits)
        execution, stacks = objective.execution, self.model_info.stacks
        on_host = filter(stacks.holds, self.model_info.block_layers) if execution.offloads else ()
        self.offload = Offload(stacks, frozenset(on_host), execution.offload_optimizer)

    @classmethod
    def adapt_layers(cls, config: Any, layers: LayerSpec) -> LayerSpec:
        """Add to `layers` what the method needs of them, before the model is built."""
        return layers

    @abc.abstractmethod
    def describe(self) -> str:
        """Say in a few words what trains."""

    @abc.abstractmethod
    def init(self, state: TrainState) -> TrainState:
        """Complete a `state` that has its weights and its key."""

    @abc.abstractmethod
    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient: ...

    def scaled(self, gradient: Gradient, factor: Array) -> Gradient:
        """Return the gradient that `update` takes after clipping."""
        return gradient._replace(grads=optax.tree.scale(factor, gradient.grads))

    @abc.abstractmethod
    def update(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> TrainState:
        """Apply `gradient`. Where `skip` is true, nothing changes."""

    def move(self, state: TrainState, batch: Any) -> TrainState:
        """Change what trains, before the step on `batch`."""
        return state

    def on_host(self, state: TrainState) -> TrainState:
        """Finish a first state, or a move, with what no compiled program can do. `state` is on the mesh."""
        return state

    def moves(self, step: int) -> bool:
        return False

    def variant(self, step: int) -> int | None:
        """Steps of one variant share a compiled program."""
        return None

    def reschedule(self, steps: int) -> None:  # noqa: B027
        """Adapt the moves to a run of that many steps."""

    def will_shrink(self, step: int) -> bool:
        """Whether the model has yet to lose weights after this many steps."""
        return False

    def share(self, active: np.ndarray) -> float:
        """Return the weights that trained in a step, as a share of the block layers' weights."""
        return 1.0

    def notes(self, steps: int) -> Iterator[str]:
        """Point out settings that were likely meant otherwise."""
        return iter(())

    def chosen_settings(self) -> dict[str, Any]:
        """Return the settings that the method has chosen itself, so that the run stores them."""
        return {}

    def initial_weights(self, seed: int) -> Mapping[str, np.ndarray]:
        """Return the first values of the parameters that `adapt_layers` has added."""
        return {}

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        """Say how the leaves of `opt_state` and `method_state` are cut among shards, by the last key of their path."""
        return self.model_info.splits

    def gradient_bytes(self, placed: TrainState, micro_batches: int) -> int:
        """Estimate what gradients take on a device. Those of one micro-batch take the room of its activations."""
        return device_bytes(self.trained(placed.params)) if micro_batches > 1 else 0

    def quantized_weights(self, placement: Placement) -> QuantizedWeights:
        return QuantizedWeights(placement)

    def why_not_fsdp(self) -> str | None:
        return "serves a window, `lora` and dense training, and neither chunks nor sparse weights"

    @property
    def n_chunks(self) -> int:
        return 0 if self.chunk_layout is None else self.chunk_layout.n_chunks

    def require_block_layers(self) -> None:
        if not self.model_info.block_layers:
            model = type(self.model_info.model).__name__
            raise ValueError(f"{model} has no ChunkLinear layer; call jsparse.sparsify on it first")

    def trained(self, leaves: Weights) -> Weights:
        return {name: leaves[name] for name in self.storage.trained}

    def unfrozen(self, leaves: Weights) -> Weights:
        """What is dropped from a gradient here is never computed."""
        return {name: leaf for name, leaf in leaves.items() if name not in self.storage.frozen}

    def without_idle_experts(self, updates: Weights, grads: Weights) -> Weights:
        """Drop what momentum and weight decay would do to an expert that no token has given a gradient."""
        info = self.model_info

        def masked(name: str, update: Array, gradient: Array) -> Array:
            count = info.experts[name] // (info.replicas.size if name in info.fsdp_layers else 1)
            used = (gradient.reshape(count, -1) != 0).any(axis=1, keepdims=True)
            used = info.axis.sum(used.astype(jnp.int32)) > 0 if name in info.splits else used
            return jnp.where(used, update.reshape(count, -1), -0.0).reshape(update.shape)

        return updates | {
            name: info.stacks.over(name, functools.partial(masked, name))(updates[name], grads[name])
            for name in updates
            if name in info.experts
        }

    def dense_gradient(self, state: TrainState, batch: Any) -> tuple[tuple[Array, Aux], Weights]:
        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            return jax.value_and_grad(lambda some: loss(bind(weights | some)), has_aux=True)(self.unfrozen(weights))

        return self.objective.summed(differentiate, state, batch)

    def squared_norms(self, dense: Weights, chunks: Array | None = None) -> tuple[Array, Array]:
        """Sum this shard's squares by chunk over all shards. Return them, and their total with those of `dense`."""
        info = self.model_info

        def squares(names: list[str]) -> Array:
            total = _sum_of_squares([dense[name] for name in names if name not in info.fsdp_weights])
            rows = [dense[name] for name in names if name in info.fsdp_weights]
            return total + info.replicas.sum(_sum_of_squares(rows)) if rows else total

        chunks = jnp.zeros(0, jnp.float32) if chunks is None else chunks
        sums = info.axis.sum(jnp.append(chunks, squares([name for name in dense if name in info.splits])))
        return sums[:-1], sums[:-1].sum() + sums[-1] + squares([name for name in dense if name not in info.splits])


def _sum_of_squares(arrays: list[Array]) -> Array:
    """Matrices are reduced to vectors and all vectors together, since each reduction is a kernel launch."""
    arrays = [a.reshape(-1, a.shape[-1]) if a.ndim > 2 else a for a in arrays]
    vectors = [jnp.square(a).sum(axis=1) if a.ndim == 2 else jnp.square(a).ravel() for a in arrays]
    # Without the barrier XLA turns the sum of a concatenation back into many sums.
    return jax.lax.optimization_barrier(jnp.concatenate(vectors)).sum() if vectors else jnp.float32(0)
