"""The softmax's normaliser in one pass over the logits, and its gradient in a second that reads them from L2.

A program owns one token. It is large, so that few rows are under way at once and they fit the cache. It therefore
loads each block a turn ahead, and its threads keep their own sums until the row ends.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.triton.primitives import Ref, launch, span
from jsparse.kernels.xla.softmax import MASKED, through_cap

_MAX_BLOCK, _PER_THREAD = 8192, 8


def logsumexp(logits: Array) -> Array:
    def kernel(logits: Ref, out: Ref) -> None:
        token = pl.program_id(0)
        out[token] = _normaliser(logits, token, None)

    return _by_token(kernel, [logits], "logsumexp")[0]


def losses_and_grad(logits: Array, targets: Array, cap: float | None) -> tuple[Array, Array]:
    """Write the gradient over the logits, in place."""

    def kernel(_: Ref, targets: Ref, losses: Ref, logits: Ref) -> None:
        _write_grad(logits, targets, losses, logits, cap, 1)

    losses, grad = _by_token(kernel, [logits, targets.astype(jnp.int32)], "softmax", logits, in_place={0: 1})
    return losses, grad


def losses_and_fp8_grad(
    logits: Array, targets: Array, cap: float | None, dtype: DTypeLike, scale: float
) -> tuple[Array, ...]:
    def kernel(logits: Ref, targets: Ref, losses: Ref, grad: Ref, normalisers: Ref) -> None:
        normalisers[pl.program_id(0)] = _write_grad(logits, targets, losses, grad, cap, 1 / scale)

    outputs = jax.ShapeDtypeStruct(logits.shape, dtype), jax.ShapeDtypeStruct(targets.shape, sum_dtype(logits))
    return tuple(_by_token(kernel, [logits, targets.astype(jnp.int32)], "rounded_softmax", *outputs))


def _write_grad(logits: Ref, targets: Ref, losses: Ref, grads: Ref, cap: float | None, factor: float) -> Array:
    """Writes this program's loss, and its grad times `factor`. It gives the normaliser."""
    vocabulary, block, token = logits.shape[1], _block(logits), pl.program_id(0)
    last, target = pl.cdiv(vocabulary, block) - 1, targets[token]
    right, normaliser = logits[token, jnp.clip(target, 0, vocabulary - 1)], _normaliser(logits, token, cap)
    losses[token] = jnp.where(target >= 0, normaliser - _capped(right, cap), 0)

    def write(turn: Array, found: Array) -> Array:
        """Write from the row's end, which is the likeliest to be cached."""
        column, upcoming = span(last - turn, block), _load(logits, token, last - turn - 1)
        z = _capped(found, cap)
        probabilities = _exp(z - normaliser) * factor
        grad = through_cap(jnp.where(column == target, probabilities - factor, probabilities), z, cap)
        grad = jnp.where(target >= 0, grad, 0)
        plt.store(grads.at[token, column], grad.astype(grads.dtype), mask=column < vocabulary)
        return upcoming

    lax.fori_loop(jnp.int32(0), jnp.int32(last + 1), write, _load(logits, token, jnp.int32(last)))
    return normaliser


def _normaliser(logits: Ref, token: Array, cap: float | None) -> Array:
    """Compute a row's log-sum-exp. A thread's sum is rescaled when its maximum rises."""
    threads, dtype = _block(logits) // _PER_THREAD, sum_dtype(logits)

    def add_block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (peaks, totals, found), upcoming = carry, _load(logits, token, index + 1)
        z = _capped(found, cap).reshape(threads, _PER_THREAD)
        new_peaks = jnp.maximum(peaks, z.max(axis=1))
        return new_peaks, totals * _exp(peaks - new_peaks) + _exp(z - new_peaks[:, None]).sum(axis=1), upcoming

    start = jnp.full(threads, jnp.finfo(dtype).min), jnp.zeros(threads, dtype), _load(logits, token, jnp.int32(0))
    blocks = jnp.int32(pl.cdiv(logits.shape[1], _block(logits)))
    peaks, totals, _ = lax.fori_loop(jnp.int32(0), blocks, add_block, start)
    peak = peaks.max()
    return peak + jnp.log((totals * _exp(peaks - peak)).sum())


def _capped(logits: Array, cap: float | None) -> Array:
    """Do as the XLA back end's `capped` does, with a tanh that is made of `_exp`."""
    z = logits.astype(sum_dtype(logits))
    return z if cap is None else jnp.where(z > MASKED / 2, cap - 2 * cap / (1 + _exp(z * (2 / cap))), z)


def _exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))  # A power of two is one instruction.


def _load(logits: Ref, token: Array, index: Array) -> Array:
    """Load a block of the row, or minus infinity if there is none at `index`."""
    column = span(index, _block(logits))
    return plt.load(logits.at[token, column], mask=(index >= 0) & (column < logits.shape[1]), other=-jnp.inf)


def _block(logits: Ref) -> int:
    return min(_MAX_BLOCK, max(32 * _PER_THREAD, pl.next_power_of_2(logits.shape[1])))


def _by_token(kernel: Any, inputs: list[Array], name: str, *outputs: Any, **options: Any) -> list[Array]:
    """Launch a program for each token. Before `outputs` comes one with a number for each token."""
    logits = inputs[0]
    numbers, warps = jax.ShapeDtypeStruct(logits.shape[:1], sum_dtype(logits)), _block(logits) // (32 * _PER_THREAD)
    return launch(kernel, inputs, [numbers, *outputs], grid=(len(logits),), name=name, warps=warps, **options)
