"""Linear layers with a matrix for each expert.

The matrices lie one under another in a weight `[experts * out, in]`. So a column window covers a part of every expert,
and files, formats and meshes treat the weight like any other.
"""

from typing import Any, NamedTuple

from jax import Array, lax

from jsparse.kernels.array_types import like_varying
from jsparse.layers.input_squares import InputMeter
from jsparse.layers.linear import ChunkLinear, Linear
from jsparse.layers.lora import LoRALinear
from jsparse.ops.grouped import Routing, grouped_matmul, spread
from jsparse.parallel.split import Split


class Routed(NamedTuple):
    """What these layers take in place of `x`."""

    rows: Array
    """`[tiles, height, in]`."""
    routing: Routing


class _ByExpert(Linear):
    """`out_features` counts the rows of all `experts`."""

    def __init__(self, *sizes: int, experts: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.experts = experts

    @property
    def row_parts(self) -> tuple[int, ...]:
        return (self.out_features,)

    def splits(self) -> dict[str, Split]:
        """Where the shards' results are summed, each holds the whole bias, which is added after that."""
        return {name: split for name, split in super().splits().items() if not split.copied}

    def _product(self, x: Routed, bias: Array | None, trained: tuple[Array, Array] | None) -> Array:
        y = grouped_matmul(*self.format.in_same_basis(x.rows, self.operand), x.routing, self.experts, trained)
        if bias is None:
            return y
        return (y + bias.reshape(self.experts, 1, -1).at[x.routing.owners].get(mode="clip")).astype(y.dtype)


class ExpertLinear(_ByExpert, ChunkLinear):
    """Under a window it computes dW for the window's columns only."""

    def local_matmul(self, x: Any, bias: Array | None) -> Array:
        tap = self.tap
        if tap is None:
            return self._product(x, bias, None if self.format.quantized else (x.rows, self.weight[...]))
        rows, kept = tap.keeping(*like_varying((x.rows, tap.start[...])))
        y = self._product(x._replace(rows=rows), bias, (kept, tap.sink[...]))
        return _metered(tap.meter, y, x._replace(rows=kept))


class LoRAExpertLinear(_ByExpert, LoRALinear):
    """Each expert has one pair for its whole matrix."""

    def local_matmul(self, x: Any, bias: Array | None) -> Array:
        splits, change = self.splits(), x.rows
        for name, factor in (("lora_a", self.lora_a[...]), ("lora_b", self.scale * self.lora_b[...])):
            factor = factor if name in splits else self.shards.enter(factor)
            change = grouped_matmul(change, factor, x.routing, self.experts, (change, factor))
        return _metered(self.tap, self._product(x, bias, None) + change, x)

    def splits(self) -> dict[str, Split]:
        return super().splits() | ({"lora_b": self.split} if self.split and not self.split.dim else {})

    @property
    def adapter_parts(self) -> dict[str, tuple[int, ...]]:
        return {"lora_a": (self.rank * self.experts,), "lora_b": self.row_parts}


def _metered(meter: InputMeter | None, y: Array, x: Routed) -> Array:
    """Measure the inputs of all experts together, since a step may bring one of them only a few tokens."""
    if meter is None:
        return y
    real = None if meter.real is None else spread(meter.real[...].ravel(), x.routing)
    return InputMeter(meter.squares[...], real)(y, lax.stop_gradient(x.rows))
