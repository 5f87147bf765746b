"""Training a moving window of each matrix's input columns."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.config.training import HELD_STEPS, Sparsity
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.fsdp import by_strips
from jsparse.layers.parallel import pieces
from jsparse.layers.window import Window, window_starts, window_value_and_grad
from jsparse.ops.fp8 import encode_weight
from jsparse.ops.slices import unstack
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.rounding import round_with
from jsparse.parallel.split import Split
from jsparse.training.input_scaling import InputScaling
from jsparse.training.methods.base import RAMP_STEPS, Gradient, Method
from jsparse.training.model_info import ModelInfo
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.state import TrainState, Weights

STRIP = 256
"""The most columns of a window that Muon takes together."""
LEAST_SCALE = 1e-3
"""What a relative rate is relative to, for a parameter that starts at zero."""


class WindowState(NamedTuple):
    count: Array  # type: ignore[assignment]
    turns: Array
    """int32 `[layers]`: each window's place."""
    scales: Array
    """With a relative rate, the first RMS of each part of each parameter that trains, in the order of their names."""
    windows: Any
    """The rule's state for the windows, which starts afresh at every move."""
    others: Any


class WindowMethod(Method):
    """Only the windows have float32 masters, gradients and optimizer state. Each step writes them to the weights."""

    smaller_state = "a lower `active_fraction`"
    moves_reset_state = True

    def __init__(self, objective: Objective, rule: OptimizerFactory, config: Sparsity) -> None:
        model_info, self.config = objective.model_info, config
        self.windows, self.splits = {}, dict(model_info.splits)
        for name, _, _, in_features in model_info.layers:
            by_column = name in self.splits and self.splits[name].dim == 1
            self.windows[name] = Window.of(
                in_features, config.active_fraction, model_info.roles.most_shards if by_column else 1
            )
            if by_column:
                self.splits[name] = Split(1, (self.windows[name].columns(in_features),))
        frozen = () if config.train_embeddings else model_info.shapes.keys() - self.windows.keys()
        super().__init__(objective, rule, model_info.storage(frozen=frozen, partial=self.windows))
        columns = {name: window.columns(model_info.shapes[name].shape[1]) for name, window in self.windows.items()}
        self.scaling = InputScaling(columns if rule.scales_by_inputs else {}, self.splits, model_info.axis)
        self.matrices = self.scaling.placed(model_info.matrices(self.splits, STRIP))
        for name in self.windows if model_info.replicas.size > 1 else ():
            cut = self.splits[name].dim == 1
            self.matrices[name] = by_strips(
                self.matrices[name], columns[name], model_info.replicas, rule.dtype, shards_cut_columns=cut
            )
        # Where every byte counts, dW comes in the type of its operands, as it does in dense training.
        self.gradient_dtype = model_info.roles.compute_dtype if model_info.scales or model_info.fsdp_weights else None
        self.turns = max(window.turns for window in self.windows.values())
        shares = [window.width / window.span for window in self.windows.values()]
        self.inputs_kept = float(np.average(shares, weights=[model_info.shapes[name].size for name in self.windows]))

    def init(self, state: TrainState) -> TrainState:
        turns = jax.random.randint(state.step_keys().choice, (len(self.windows),), 0, 2**20, jnp.int32)
        # Masters that come from 8 bits only hold the place of those that the host will send.
        scales = self.model_info.scales
        params = state.params | {n: state.params[n].astype(jnp.float32) * state.params[s] for n, s in scales.items()}
        master, rule = self._masters(params, turns), self.rule.at(0, self.matrices)
        parts = [part for name in self._scaled for part in self._parts(name, params[name])]
        sizes = jnp.array([jnp.sqrt(jnp.mean(jnp.square(part.astype(jnp.float32)))) for part in parts], jnp.float32)
        rules = rule.init(master), rule.init(self.trained(state.params))
        return state._replace(
            master=master, opt_state=WindowState(jnp.int32(0), turns, jnp.maximum(sizes, LEAST_SCALE), *rules)
        )

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        starts = window_starts(self.windows, state.opt_state.turns)

        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            value, grads, squares = window_value_and_grad(
                loss,
                bind(weights),
                self.windows,
                starts,
                has_aux=True,
                dtype=self.gradient_dtype,
                measured=self.scaling.columns,
                real=self.objective.task.real_tokens(part),
            )
            return value, self.unfrozen(grads), self.scaling.vector(squares)

        key = state.step_keys().dropout
        (loss, changes), grads, squares = self.objective.summed(differentiate, state.weights, batch, key)
        return Gradient(loss, changes, grads, self.squared_norms(grads)[1], jnp.ones(0, bool), starts, squares)

    def step(self, state: TrainState, gradient: Gradient, rate: Array, skip: Array) -> TrainState:
        rule, old, grads = self.rule.at(rate, self.matrices), state.opt_state, gradient.grads
        updates, windows = rule.update(
            {name: grads[name] for name in self.windows}, old.windows, state.master, skip=skip, **gradient.for_rule
        )
        others, rest = rule.update(self.trained(grads), old.others, self.trained(state.params), skip=skip)
        updates, ramp = self._relative(updates | others, old.scales), jnp.minimum(windows.count / RAMP_STEPS, 1)
        master = {name: state.master[name] + ramp * updates.pop(name) for name in self.windows}
        written = {name: self._written(state.params, name, master[name], gradient.extra[name]) for name in self.windows}
        opt_state = old._replace(count=old.count + ~skip, windows=windows, others=rest)
        return state._replace(params=state.params | written, master=master, opt_state=opt_state).added(updates)

    def move(self, state: TrainState, batch: Any) -> TrainState:
        old, key, params = state.opt_state, state.step_keys().rounding, dict(state.params)
        starts, rounded = window_starts(self.windows, old.turns), {}
        noise = functools.cache(lambda *shape: jax.lax.optimization_barrier(jax.random.bits(key, shape, jnp.uint16)))
        for name in self.windows:
            # To the nearest bfloat16, a window would lose every update under half a unit in the last place, each time.
            if params[name].dtype == jnp.bfloat16 or name in self.model_info.scales:
                rounded[name] = _rounded(state.master[name], noise, self.splits.get(name), self.model_info)
                params[name] = self._written(params, name, rounded[name], starts[name])
        if state.host_copies is None:
            master = self._masters(params, old.turns + 1)
        else:  # The host has yet to hear of the columns that the two places share.
            following, entering = window_starts(self.windows, old.turns + 1), state.host_copies
            master = {n: w.overlaid(entering[n], following[n], rounded[n], starts[n]) for n, w in self.windows.items()}
            state = state._replace(host_copies={name: rounded[name].astype(jnp.bfloat16) for name in self.windows})
        opt_state = old._replace(turns=old.turns + 1, windows=self.rule.at(0, self.matrices).init(master))
        return state._replace(params=params, master=master, opt_state=opt_state)

    def moves(self, step: int) -> bool:
        return self.turns > 1 and step > 0 and step % self.interval == 0

    def reschedule(self, steps: int) -> None:
        self.interval = self.config.reselect_interval or min(max(steps // self.turns, 1), HELD_STEPS)
        self.steady_from = self.interval

    def share(self, active: np.ndarray) -> float:
        return self.inputs_kept

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        return self.splits

    @property
    def _scaled(self) -> list[str]:
        return sorted([*self.windows, *self.storage.trained]) if self.config.relative_rate else []

    def _parts(self, name: str, array: Array) -> list[Array]:
        return pieces(array, self.model_info.row_parts[name], 0) if name in self.windows else [array]

    def _relative(self, updates: Weights, scales: Array) -> Weights:
        each, scaled = iter(unstack(scales) if len(scales) else ()), {}
        for name in self._scaled:
            if name in self.model_info.fsdp_layers:  # A replica's rows may end inside a part.
                ones = self._parts(name, jnp.ones((self.model_info.shard_rows(name), 1)))
                scaled[name] = updates[name] * self.model_info.replicas.own(
                    jnp.concatenate([x * next(each) for x in ones])
                )
                continue
            parts = [part * next(each) for part in self._parts(name, updates[name])]
            scaled[name] = jnp.concatenate(parts) if len(parts) > 1 else parts[0]
        return updates | scaled

    def _written(self, params: Weights, name: str, master: Array, start: Array) -> Array:
        scale = self.model_info.scales.get(name)
        return self.windows[name].put(
            params[name], master if scale is None else encode_weight(master, params[scale]), start
        )

    def _masters(self, params: Weights, turns: Array) -> Weights:
        starts = window_starts(self.windows, turns)
        return {n: w.take(params[n], starts[n]).astype(sum_dtype(params[n])) for n, w in self.windows.items()}


def _rounded(master: Array, noise: Callable[..., Array], split: Split | None, model_info: ModelInfo) -> Array:
    """Stochastically, with the noise that the unsharded window would get.

    Windows of one shape share it, since a generator for each would take longer to compile than the step.
    """
    shape = [len(master) * model_info.replicas.size, master.shape[1]]
    if split is not None:
        shape[split.dim] *= model_info.axis.size
    return round_with(
        master, model_info.replicas.own(noise(*shape) if split is None else split.piece(noise(*shape), model_info.axis))
    )
