"""Training a moving window of each matrix's input columns."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.config.methods import HELD_STEPS, Window
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.input_squares import InputScaling
from jsparse.layers.window import ColumnWindow, count_turns, window_starts, window_value_and_grad
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.muon import Matrix, strip_width
from jsparse.optim.rounding import round_with
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split, pieces
from jsparse.training.methods.base import RAMP_STEPS, Gradient, Method
from jsparse.training.methods.quantized_windows import QuantizedWindows
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.offload import Columns
from jsparse.training.placement import Placement, held_bytes
from jsparse.training.quantized import HOST_DTYPE, QuantizedWeights
from jsparse.training.state import TrainState, Weights

STRIP = 256
"""The most columns of a window that Muon takes together."""
LEAST_SCALE = 1e-3
"""A relative learning rate is relative to this for a parameter that starts at zero."""


class WindowOptState(NamedTuple):
    count: Array  # type: ignore[assignment]
    turns: Array
    """int32 `[layers]`: each window's place."""
    scales: Array
    """With a relative learning rate, the first RMS of each part of each parameter that trains, ordered by name."""
    windows: Any
    """The optimizer's state for the windows, which starts afresh at every move."""
    others: Any


class WindowState(NamedTuple):
    master: Weights
    """The float32 weights of each window, `[out, columns in the window]`."""
    exchange: Weights | None = None
    """A move of quantised weights gets the frames that enter here, from the host, and puts here those that leave."""
    margins: Weights | None = None
    """The originals of the frozen columns in a window's frame, if it has any. No checkpoint holds them."""


class WindowExtra(NamedTuple):
    """What an update needs beside the gradient."""

    starts: dict[str, Array]
    squares: dict[str, Array]
    """The further arguments of the optimizer."""
    factor: Array | float = 1.0
    """The clipping, which is put off so that offloaded blocks need no scaled copy of all their gradients."""


class WindowMethod(Method):
    """Only the windows have float32 masters, gradients and optimizer state. Each step writes them to the weights."""

    config: Window
    smaller_state = "a lower `active_fraction`"
    moves_reset_state = takes_stacks = True

    def __init__(self, config: Window, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        self.require_block_layers()
        info = self.model_info
        self.windows, self.splits, self.stacks, columns = {}, dict(info.splits), info.stacks, {}
        for name in info.row_parts:
            in_features, shards_cut_columns = info.shapes[name].shape[1], name in self.splits and self.splits[name].dim
            groups = info.roles.most_shards if shards_cut_columns else 1
            rotated = info.formats[name].group if name in info.formats else 1
            self.windows[name] = ColumnWindow.of(in_features, config.active_fraction, groups, rotated)
            columns[name] = self.windows[name].columns(in_features)
            if shards_cut_columns:
                self.splits[name] = Split(1, (columns[name],))
        frozen = () if config.train_embeddings else info.shapes.keys() - self.windows.keys()
        self.storage = info.storage(frozen=frozen, partial=self.windows)
        self.scaling = InputScaling(columns if optimizer.scales_by_inputs else {}, self.splits, info.axis, self.stacks)
        self.matrices = self.scaling.placed(info.matrices(self.splits, STRIP))
        if info.replicas.size > 1 and not objective.task.user_built:
            for name, matrix in self.matrices.items():
                self.matrices[name] = by_strips(
                    matrix, columns[name], self.splits[name], info.replicas, optimizer.dtype
                )
        # Where every byte counts, dW comes in the type of its operands, as it does in dense training.
        self.gradient_dtype = info.roles.compute_dtype if info.scales or info.fsdp_weights else None
        self.turns = max(window.turns for window in self.windows.values())
        shares = [window.width / window.span for window in self.windows.values()]
        self.inputs_kept = float(np.average(shares, weights=list(map(info.size, self.windows))))
        relative = sorted([*self.windows, *self.storage.trained]) if config.relative_rate else []
        parts = {name: len(info.row_parts[name]) if name in self.windows else 1 for name in relative}
        self._scale_places = self.stacks.places(parts, sorted)

    def describe(self) -> str:
        every = f"{self.interval} steps" if self.interval > 1 else "step"
        moving = f" that moves every {every}" if self.turns > 1 else ""
        frozen = "" if self.config.train_embeddings else ", embeddings frozen"
        return f"a window of {100 * self.config.active_fraction:.3g}% of the columns{moving}{frozen}"

    def chosen_settings(self) -> dict[str, Any]:
        return {"reselect_interval": self.interval}

    def notes(self, steps: int) -> Iterator[str]:
        places, turns = -(-steps // self.interval), count_turns(self.config.active_fraction)
        if places < turns:
            yield (
                f"the window gets to only {places} of its {turns} places, so some columns never train; "
                "more `steps` or `epochs`, or a lower `reselect_interval`, would reach them"
            )

    def init(self, state: TrainState) -> TrainState:
        count = len(self.stacks.for_each_block(self.windows))
        turns = jax.random.randint(state.step_keys().choice, (count,), 0, 2**20, jnp.int32)
        state, squares = self.offload.by_block(self._with_windows, state, self._starts(turns))
        return state._replace(opt_state=state.opt_state._replace(turns=turns, scales=self._scales(squares)))

    def _with_windows(self, state: TrainState, starts: Weights, _: Array | None) -> tuple[TrainState, Weights]:
        """Return the first state but for its turns and scales, and the mean squares that the scales are made of."""
        # Masters that come from quantised weights only hold the place of those that the host will send.
        params, info, margins = dict(state.params), self.model_info, {}
        for name, scale in info.scales.items():
            params[name] = self.stacks.over(name, info.formats[name].decode)(params[name], params[scale])
            if (window := self.windows[name]).has_margins:
                *rows, columns = params[name].shape
                margins[name] = jnp.zeros((*rows, window.frame.columns(columns) - window.columns(columns)), HOST_DTYPE)
        master, optimizer = self._masters(params, starts), self.optimizer.at(0, self.matrices)
        windows, others = optimizer.init(master), optimizer.init(self.trained(state.params))
        opt_state = WindowOptState(jnp.int32(0), jnp.zeros(0), jnp.zeros(0), windows, others)
        state = state._replace(opt_state=opt_state, method_state=WindowState(master, margins=margins or None))
        return state, self._mean_squares(params)

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        starts = self._starts(state.opt_state.turns)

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
                checked=self.objective.task.user_built,
            )
            return value, self.unfrozen(grads), self.scaling.for_optimizer(squares)

        (loss, aux), grads, squares = self.objective.summed(differentiate, state, batch)
        squared_norm = self.squared_norms(grads)[1]
        if self.gradient_dtype is not None:  # These were made in that type, and now wait for their block's turn.
            grads |= {name: grads[name].astype(self.gradient_dtype) for name in self.offload.matrices}
        return Gradient(loss, aux, grads, squared_norm, extra=WindowExtra(starts, squares))

    def scaled(self, gradient: Gradient, factor: Array) -> Gradient:
        return gradient._replace(extra=gradient.extra._replace(factor=factor))

    def update(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> TrainState:
        scales = self.stacks.parts(state.opt_state.scales, self._scale_places)
        updated = functools.partial(self._updated, learning_rate, skip)
        return self.offload.by_block(updated, state, gradient.grads, gradient.extra, scales)[0]

    def _updated(
        self,
        learning_rate: Array,
        skip: Array,
        state: TrainState,
        grads: Weights,
        extra: WindowExtra,
        scales: Weights,
        members: Array | None,
    ) -> tuple[TrainState, None]:
        matrices = {name: matrix._replace(members=members) for name, matrix in self.matrices.items()}
        optimizer, (starts, squares, factor) = self.optimizer.at(learning_rate, matrices), extra
        old, master = state.opt_state, state.method_state.master
        grads = {name: factor * leaf.astype(sum_dtype(leaf)) for name, leaf in grads.items()}
        window_grads = {name: grads[name] for name in self.windows}
        window_updates, windows = optimizer.update(window_grads, old.windows, master, skip=skip, **squares)
        other_updates, others = optimizer.update(self.trained(grads), old.others, self.trained(state.params), skip=skip)
        updates = self.without_idle_experts(self._relative(window_updates | other_updates, scales), grads)
        ramp = jnp.minimum(windows.count / RAMP_STEPS, 1)
        master = {name: master[name] + ramp * updates.pop(name) for name in self.windows}
        written: dict[str, Any] = {}
        for name, window in self.windows.items():
            frame = self._encoded(state.params, name, self._framed(state, name, master[name], starts[name]))
            if name in self.offload.matrices:
                written[name] = Columns(frame, starts[name], window)
            else:
                written[name] = self._written(state.params, name, frame, starts[name])
        opt_state = old._replace(count=old.count + ~skip, windows=windows, others=others)
        method_state = state.method_state._replace(master=master)
        state = state._replace(params=state.params | written, opt_state=opt_state, method_state=method_state)
        return state.added(updates), None

    def move(self, state: TrainState, batch: Any) -> TrainState:
        turns = state.opt_state.turns
        return self.offload.by_block(self._moved, state, self._starts(turns), self._starts(turns + 1))[0]

    def _moved(self, state: TrainState, starts: Weights, following: Weights, _: Any) -> tuple[TrainState, None]:
        old, key, params = state.opt_state, state.step_keys().rounding, dict(state.params)
        (master, entering, _), rounded = state.method_state, {}
        margins: Weights = {}
        # Windows of one shape share their noise, since a generator for each would take longer to compile than the step.
        noise = functools.cache(lambda *shape: lax.optimization_barrier(jax.random.bits(key, shape, jnp.uint16)))
        for name in self.windows:
            # To the nearest bfloat16, a window would lose every update under half a unit in the last place, each time.
            if params[name].dtype == jnp.bfloat16 or name in self.model_info.scales:
                rounded[name] = self._framed(state, name, self._rounded(name, master[name], noise), starts[name])
                # Without the barrier XLA would copy such large masters, for which there may be no room.
                if name in self.model_info.experts or self.stacks.holds(name):
                    narrow = lax.optimization_barrier(rounded[name].astype(jnp.bfloat16))
                    rounded[name] = narrow.astype(rounded[name].dtype)
                params[name] = self._written(params, name, self._encoded(params, name, rounded[name]), starts[name])
        if entering is None:
            master, leaving = self._masters(params, following), None
        else:  # The host has yet to hear of the columns that the two places share.
            master = {}
            for name, window in self.windows.items():
                new, left = window.frame_start(following[name]), window.frame_start(starts[name])
                frame = self.stacks.over(name, window.frame.overlaid)(entering[name], new, rounded[name], left)
                master[name], own = self.stacks.over(name, window.unframed)(frame, following[name])
                margins |= {} if own is None else {name: own}
            leaving = {name: rounded[name].astype(jnp.bfloat16) for name in self.windows}
        opt_state = old._replace(turns=old.turns + 1, windows=self.optimizer.at(0, self.matrices).init(master))
        method_state = WindowState(master, leaving, margins or None)
        return state._replace(params=params, opt_state=opt_state, method_state=method_state), None

    def moves(self, step: int) -> bool:
        return self.turns > 1 and step > 0 and step % self.interval == 0

    def reschedule(self, steps: int) -> None:
        self.interval = self.config.reselect_interval or min(max(steps // self.turns, 1), HELD_STEPS)
        self.steady_from = self.interval

    def share(self, active: np.ndarray) -> float:
        return self.inputs_kept

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        return self.splits

    def gradient_bytes(self, placed: TrainState, micro_batches: int) -> int:
        windows = held_bytes(placed.method_state.master)
        if micro_batches == 1 and self.gradient_dtype is not None:
            windows = windows * self.gradient_dtype.itemsize // 4
        return windows + super().gradient_bytes(placed, micro_batches)

    def quantized_weights(self, placement: Placement) -> QuantizedWeights:
        if not self.model_info.scales:
            return super().quantized_weights(placement)
        return QuantizedWindows(placement, self.windows, self.splits)

    def why_not_fsdp(self) -> str | None:
        return "would show an optax `optimizer` only a replica's rows" if self.optimizer.custom else None

    def _starts(self, turns: Array) -> dict[str, Array]:
        return window_starts(self.windows, turns, self.stacks)

    def _parts(self, name: str, array: Array) -> list[Array]:
        return pieces(array, self.model_info.row_parts[name], 0) if name in self.windows else [array]

    def _mean_squares(self, params: Weights) -> Weights:
        """Return the mean square of each part of each parameter whose learning rate is relative."""

        def sizes(name: str, array: Array) -> Array:
            return jnp.stack([jnp.mean(jnp.square(part.astype(jnp.float32))) for part in self._parts(name, array)])

        return {n: self.stacks.over(n, functools.partial(sizes, n))(params[n]) for n in self._scale_places}

    def _scales(self, mean_squares: Weights) -> Array:
        """Return the vector of the sizes to which the learning rate is relative."""
        places = self._scale_places
        if not places:
            return jnp.zeros(0, jnp.float32)
        squares = [mean_squares[name].ravel() for name in places]
        order = np.argsort(np.concatenate([where.ravel() for where in places.values()]))
        return jnp.maximum(jnp.sqrt(jnp.concatenate(squares)[order]), LEAST_SCALE)

    def _relative(self, updates: Weights, scales: Weights) -> Weights:
        """Multiply each part of each update by its entry in `scales`."""
        info = self.model_info

        def scaled(name: str, update: Array, own: Array) -> Array:
            if name not in self.windows:
                return update * own[0]
            # A replica's rows may end inside a part.
            rows = self._parts(name, jnp.ones((info.shard_rows(name), 1)))
            return update * info.replicas.own(jnp.concatenate([ones * own[i] for i, ones in enumerate(rows)]))

        return updates | {
            name: self.stacks.over(name, functools.partial(scaled, name))(updates[name], own)
            for name, own in scales.items()
        }

    def _framed(self, state: TrainState, name: str, values: Array, start: Array) -> Array:
        margins = (state.method_state.margins or {}).get(name)
        return self.stacks.over(name, self.windows[name].framed)(values, margins, start)

    def _encoded(self, params: Weights, name: str, frame: Array) -> Array:
        """Return a frame in its matrix's format."""
        info = self.model_info
        if name in info.scales:
            weight_format, scale = info.formats[name], params[info.scales[name]]
            scale = info.replicas.own(scale) if weight_format.scales_rows else scale
            frame = self.stacks.over(name, weight_format.encode)(frame, scale)
        return frame

    def _written(self, params: Weights, name: str, frame: Array, start: Array) -> Array:
        """Return the matrix with the encoded `frame` of the window that begins at `start`."""
        window = self.windows[name]
        return self.stacks.over(name, window.frame.put)(params[name], frame, window.frame_start(start))

    def _masters(self, params: Weights, starts: Weights) -> Weights:
        def master(name: str, start: Array) -> Array:
            return self.stacks.over(name, self.windows[name].take)(params[name], start).astype(sum_dtype(params[name]))

        return {name: master(name, start) for name, start in starts.items()}

    def _rounded(self, name: str, master: Array, noise: Callable[..., Array]) -> Array:
        """Round to bfloat16 stochastically, with the noise that the unsharded window would get."""
        info, split = self.model_info, self.splits.get(name)
        shape = [master.shape[-2] * info.replicas.size, master.shape[-1]]
        if split is not None:
            shape[split.dim] *= info.axis.size
        bits = noise(*shape) if split is None else split.piece(noise(*shape), info.axis)
        return round_with(master, info.replicas.own(bits))


def by_strips(matrix: Matrix, columns: int, split: Split, replicas: Axis, dtype: DTypeLike) -> Matrix:
    """Muon needs whole columns, so under FSDP each replica trades its rows of a window for all rows of some strips."""
    width = strip_width(columns, matrix.strip)
    padding = -columns % (width * replicas.size)
    # Muon sizes the step of a strip by its width, and cannot know that zeros fill the last.
    real = np.minimum(columns - np.arange(columns) // width * width, width)

    def trade(rows: Array) -> Array:
        return lax.all_to_all(jnp.pad(rows, ((0, 0), (0, padding))), replicas.name, 1, 0, tiled=True)

    def trade_back(strips: Array) -> Array:
        rows = lax.all_to_all(strips.astype(dtype), replicas.name, 0, 1, tiled=True)[:, :columns]
        return rows * np.sqrt(real / width, dtype=np.float32)

    def gather(rows: Array) -> Array:
        return trade(matrix.gather(rows)) if split.dim else matrix.gather(trade(rows))

    def piece(strips: Array) -> Array:
        return matrix.piece(trade_back(strips)) if split.dim else trade_back(matrix.piece(strips))

    def gathered_columns(numbers: Array) -> Array:
        return replicas.own(jnp.pad(numbers, (0, padding)))

    return matrix._replace(strip=width, gather=gather, piece=piece, gathered_columns=gathered_columns)


METHOD = WindowMethod
