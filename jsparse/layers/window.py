"""The column window: the input columns of a matrix that train, and their gradient."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.chunks.layout import ChunkedLayer
from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.layers.formats import WeightFormat
from jsparse.layers.input_squares import InputMeter, squares_sink
from jsparse.layers.stacks import NO_STACKS, Stacks
from jsparse.layers.taps import Tap, tapped_value_and_grad, with_narrow_gradient
from jsparse.names import named_leaves
from jsparse.ops.fp8 import FP8Activation, quantize_activation
from jsparse.ops.linear import check_operands
from jsparse.ops.slices import unstack

# Matmuls want rows of 16 bytes, and Muon cuts a wide window into equal strips.
_MULTIPLES = 64, 32, 16, 8
_SLACK = 0.03


@dataclasses.dataclass(frozen=True)
class ColumnWindow:
    """The columns of a matrix lie in groups of `span`. In each group, `width` neighbours train.

    A matrix is one group, unless tensor parallelism may cut its columns. Then every shard holds whole groups, so all
    shards have the same share and every mesh trains the same weights. The methods take a shard's piece too.
    """

    span: int
    width: int
    rotated: int = 1
    """The number of neighbouring columns that the weight's format encodes together. It divides `span`."""

    @classmethod
    def of(cls, in_features: int, fraction: float, groups: int = 1, rotated: int = 1) -> "ColumnWindow":
        """Take `fraction` of the columns, or a round number of them that is within 3% of that.

        It is never rounded down so far that it needs one more turn, which would train nearly the same columns twice.
        """
        span = in_features // groups
        wanted, least = fraction * span, -(-span // count_turns(fraction))
        near = sorted(range(least, span + 1), key=lambda width: abs(width - wanted))
        close = [width for width in near if abs(width - wanted) <= _SLACK * wanted]
        width = next((w for multiple in _MULTIPLES for w in close if w * groups % multiple == 0), near[0])
        return cls(span, width, rotated)

    @property
    def turns(self) -> int:
        """The number of places that the window takes to get round all columns."""
        return -(-self.span // self.width)

    def take(self, x: Array, start: Array) -> Array:
        """Cut `[..., columns in the window]` out of `x` `[..., in]`."""
        return lax.dynamic_slice_in_dim(self._grouped(x), start, self.width, -1).reshape(*x.shape[:-1], -1)

    def put(self, x: Array, values: Array, start: Array) -> Array:
        """Return `x` with `values` in the window, rounded to its type."""
        values = values.astype(x.dtype).reshape(*x.shape[:-1], -1, self.width)
        return lax.dynamic_update_slice_in_dim(self._grouped(x), values, start, -1).reshape(x.shape)

    def overlaid(self, values: Array, start: Array, newer: Array, newer_start: Array) -> Array:
        """Return the window `values`, with the columns that it shares with the window `newer` taken from there."""
        places = jnp.arange(self.width) + jnp.int32(start) - jnp.int32(newer_start)
        values, newer = (x.reshape(*x.shape[:-1], -1, self.width) for x in (values, newer))
        shared = (places >= 0) & (places < self.width)
        return jnp.where(shared, newer.take(places, axis=-1, mode="clip"), values).reshape(*values.shape[:-2], -1)

    def columns(self, in_features: int) -> int:
        return in_features // self.span * self.width

    @functools.cached_property
    def frame(self) -> "ColumnWindow":
        """The columns that must be encoded anew when the window changes. Those outside the window are its margins."""
        starts = np.minimum(np.arange(self.turns) * self.width, self.span - self.width)
        widest = int(np.max(starts % self.rotated)) + self.width
        return ColumnWindow(self.span, -(-widest // self.rotated) * self.rotated)

    @property
    def has_margins(self) -> bool:
        return self.frame.width > self.width

    @property
    def alignment(self) -> int:
        """A number that divides the span, and the frame's width and first column at every place."""
        return self.rotated if self.has_margins else math.gcd(self.span, self.width)

    def frame_start(self, start: Any) -> Any:
        """Return the frame's first column, from the window's."""
        return (start - start % self.rotated).clip(max=self.span - self.frame.width) if self.has_margins else start

    def framed(self, values: Array, margins: Array | None, start: Array) -> Array:
        """Return the frame, in the type of the window `values`. `margins` are its other columns, in their order."""
        if margins is None:
            return values
        inside, before = ColumnWindow(self.frame.width, self.width), start - self.frame_start(start)
        margins = margins.astype(values.dtype).reshape(len(values), -1, inside.span - self.width)
        left, right = (jnp.pad(margins, ((0, 0), (0, 0), ends)) for ends in ((0, self.width), (self.width, 0)))
        around = jnp.where(jnp.arange(inside.span) < jnp.int32(before), left, right)
        return inside.put(around.reshape(len(values), -1), values, before)

    def unframed(self, frame: Array, start: Array) -> tuple[Array, Array | None]:
        """Cut a frame into the window and its margins, which are in bfloat16 as on the host."""
        if not self.has_margins:
            return frame, None
        inside, before = ColumnWindow(self.frame.width, self.width), start - self.frame_start(start)
        left, right = inside._grouped(frame)[..., : -self.width], inside._grouped(frame)[..., self.width :]
        margins = jnp.where(jnp.arange(inside.span - self.width) < jnp.int32(before), left, right)
        return inside.take(frame, before), margins.reshape(len(frame), -1).astype(jnp.bfloat16)

    def _grouped(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], -1, self.span)


def count_turns(fraction: float) -> int:
    """Return the most places that a window of that share needs. A third may be written as 0.333."""
    return math.ceil(round(1 / fraction, 2))


def window_starts(windows: Mapping[str, ColumnWindow], turns: Any, stacks: Stacks = NO_STACKS) -> dict[str, Any]:
    """Return each window's first column in a group, or a vector of them for a stack.

    `turns` has an entry for each window of each block. The last two places of a window may overlap.
    """
    each = stacks.for_each_block(windows).values()
    span, width, places = np.array([(w.span, w.width, w.turns) for w in each], np.int32).T
    starts = (turns % places * width).clip(max=span - width)
    if not isinstance(starts, np.ndarray):  # Else XLA would compile this, and a test of its sign, into every slice.
        starts = lax.optimization_barrier(starts.astype(jnp.uint32))
    if stacks.blocks:
        return {name: starts[where[..., 0]] for name, where in stacks.places(dict.fromkeys(windows, 1)).items()}
    return dict(zip(windows, unstack(starts), strict=True))


def window_value_and_grad(
    loss_fn: Callable[[Any], Any],
    model: nnx.Module,
    windows: Mapping[str, ColumnWindow],
    starts: Mapping[str, Array],
    *,
    has_aux: bool = False,
    dtype: DTypeLike | None = None,
    measured: Collection[str] = (),
    real: Array | None = None,
    checked: bool = True,
) -> tuple[Any, dict[str, Array], dict[str, Array]]:
    """Compute `loss_fn(model)`, its gradient by name, and the squares of the `measured` windows' inputs.

    `windows` and `starts` name the weight of every `ChunkLinear`, whose gradient is `[out, columns in the window]`.
    No other part of dW is computed, and only those columns of a layer's input are kept for it. It is float32
    unless `dtype` is given. The squares are those of an `InputMeter`, for the `real` tokens. `checked` is that of
    `tapped_value_and_grad`.
    """
    leaves = named_leaves(nnx.state(model, nnx.Param))

    def sink(weight: Array, window: ColumnWindow) -> Array:
        shape = *weight.shape[:-1], window.columns(weight.shape[-1])
        return jnp.zeros_like(weight, sum_dtype(weight) if dtype is None else dtype, shape)

    sinks = {name: sink(weight, windows[name]) for name, weight in leaves.items() if name in windows}
    squares = {name: squares_sink(leaves[name], sinks[name].shape[-1]) for name in measured}

    def make_taps(all_sinks: tuple[dict[str, Array], dict[str, Array]]) -> Callable[[ChunkedLayer], Tap]:
        sinks, squares = all_sinks

        def tap(layer: ChunkedLayer) -> Tap:
            name = layer.weight
            meter = InputMeter(squares[name], real) if name in squares else None
            return WindowTap(windows[name], starts[name], sinks[name], meter)

        return tap

    value, dense, (grads, squares) = tapped_value_and_grad(
        loss_fn, model, windows, (sinks, squares), make_taps, has_aux=has_aux, checked=checked
    )
    return value, dense | grads, squares


class WindowTap(Tap):
    """Sends the window's columns of dW to `sink`."""

    keeps_input = False

    def __init__(self, window: ColumnWindow, start: Array, sink: Array, meter: InputMeter | None) -> None:
        self.window, self.start, self.sink = nnx.static(window), nnx.Variable(start), nnx.Variable(sink)
        self.meter = meter

    def __call__(self, x: Array | FP8Activation, weight: Any, bias: Array | None, weight_format: WeightFormat) -> Array:
        check_operands(x, weight, bias)
        x, start = like_varying((quantize_activation(x) if weight_format.fp8_matmul else x, self.start[...]))
        # Without the barrier XLA would cut the window out in the backward pass, and keep all of `x`.
        if isinstance(x, FP8Activation):  # Then `x` itself need never be written.
            quantized, kept = lax.optimization_barrier(
                lax.stop_gradient((x.quantized, self.window.take(x.array, start)))
            )
            x = dataclasses.replace(x, quantized=quantized)
        else:
            x, kept = self.keeping(x, start)
        y = with_narrow_gradient(weight_format.matmul(x, weight, bias, frozen=True), kept, self.sink[...])
        return y if self.meter is None else self.meter(y, kept)

    def keeping(self, x: Array, start: Array) -> tuple[Array, Array]:
        """Return `x` and its window."""
        return _keeping(self.window, x, start)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _keeping(window: ColumnWindow, x: Array, start: Array) -> tuple[Array, Array]:
    """Return `x` and its window."""
    return lax.optimization_barrier((x, window.take(x, start)))


@_keeping.defjvp
def _keeping_jvp(window: ColumnWindow, primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Any, Any]:
    x, kept = _keeping(window, *primals)
    return (x, kept), (tangents[0], jnp.zeros_like(kept))
