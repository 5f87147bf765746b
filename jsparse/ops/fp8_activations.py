"""An MLP's activation between two 8-bit matmuls. It quantises its result and its gradient as it makes them."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.gelu_fit import inverse_tanh_of_erf
from jsparse.ops.activations import gate_and_result, nonzero_gate, swiglu_gradients
from jsparse.ops.fp8 import E4M3, E5M2, FP8Activation, Quantized, by_token, rounding_kernels

_LOGITS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x,
    "tanh": lambda x: x * (1.5957691216057308 + 0.07135481627260025 * x * x),
    "erf": lambda x: 2 * inverse_tanh_of_erf(x)[0],
}
"""Each curve is `x * sigmoid(logit(x))`."""


class Activation(NamedTuple):
    """Describes an MLP's activation function."""

    curve: str
    """`silu`, or the GELU by `erf` or by `tanh`."""
    gated: bool
    """Whether the input's first half goes through the curve, and is multiplied by the second."""
    keeps_result: bool
    """Whether the next layer keeps all of it for its dW. If not, nothing but the 8 bits is written."""

    @property
    def keeps_gate(self) -> bool:
        """Whether the backward pass reads the gate and the result, as that of `swiglu` does, and not the input."""
        return self.keeps_result and self.gated and self.curve == "silu"

    def of(self, first: Array, *values: Array) -> Array:
        x = first.astype(sum_dtype(first))
        return functools.reduce(jnp.multiply, values, x * jax.nn.sigmoid(_LOGITS[self.curve](x)))

    def gradients(self, parts: Sequence[Array], g: Array) -> list[Array]:
        if self.keeps_gate:  # A kernel's further columns are zeros, even where the gate was kept.
            return swiglu_gradients((nonzero_gate(parts[0]), parts[1]), g)
        x, wide, *values = (array.astype(sum_dtype(g)) for array in (parts[0], g, *parts[1:]))
        curve, dx = jax.jvp(self.of, [x], [functools.reduce(jnp.multiply, values, wide)])
        return [part.astype(g.dtype) for part in (dx, curve * wide)[: len(parts)]]


def fp8_activation(x: FP8Activation, kind: Activation, implementation: str | None = None) -> FP8Activation:
    """Activate a layer's result, whose input was marked `quantizes_gradient`. Each token gets its own scale."""
    return _activated(kind, rounding_kernels("quantize", implementation, x.array).quantize_rows, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _activated(kind: Activation, quantize_rows: Callable, x: FP8Activation) -> FP8Activation:
    return _forward(kind, quantize_rows, x)[0]


def _forward(kind: Activation, quantize_rows: Callable, x: FP8Activation) -> tuple[FP8Activation, list[Array]]:
    def forward(*parts: Array) -> list[list[Array]]:
        results = gate_and_result(*parts) if kind.keeps_gate else [kind.of(*parts).astype(parts[0].dtype)]
        return [[result] for result in results]

    rows, width = x.array.reshape(-1, x.array.shape[-1]), x.array.shape[-1] // (1 + kind.gated)
    values, scale, *kept = quantize_rows(by_token(forward, E4M3, "activation", keeps=kind.keeps_result), [rows], width)
    y = kept[-1] if kept else forward(*jnp.split(rows, 1 + kind.gated, axis=-1))[0][0]  # XLA computes what is read.
    quantized, kept = jax.lax.optimization_barrier((Quantized(values, scale), kept))
    return FP8Activation(y.reshape(*x.array.shape[:-1], width), quantized), kept if kind.keeps_gate else [rows]


def _backward(kind: Activation, quantize_rows: Callable, saved: list[Array], cotangent: FP8Activation) -> tuple:
    how = by_token(lambda *parts: [kind.gradients(parts[:-1], parts[-1])], E5M2, "activation_gradient", keeps=True)
    *leading, width = cotangent.array.shape
    *quantized, dx = quantize_rows(how, [*saved, cotangent.array.reshape(-1, width)], width)
    return (FP8Activation(dx.reshape(*leading, -1), Quantized(*quantized)),)


_activated.defvjp(_forward, _backward)
