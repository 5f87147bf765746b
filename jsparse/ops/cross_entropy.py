"""The head and its cross-entropy as one operation, which holds the logits of one block of tokens at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.layouts.chunks import sum_dtype
from jsparse.ops.chunk_linear import linear
from jsparse.ops.varying import varying_axes, varying_over

MAX_LOGITS = 2**28


class _Settings(NamedTuple):
    blocks: int
    axis_name: str | None
    implementation: str | None


def cross_entropy(
    hidden: Array,
    weight: Array,
    bias: Array,
    targets: Array,
    *,
    axis_name: str | None = None,
    implementation: str | None = None,
    max_logits: int = MAX_LOGITS,
) -> Array:
    """The sum, over tokens whose target is not negative, of `-log softmax(hidden @ weight.T + bias)[target]`.

    `hidden` is `[tokens, width]`, `weight` `[vocabulary, width]`, `bias` `[vocabulary]` and `targets` `[tokens]`.
    With `axis_name`, the shards of that mesh axis hold consecutive parts of the vocabulary, and exchange three numbers
    a token. Each then gets its own share of the gradient of `hidden`.
    """
    blocks = max(1, -(-len(hidden) // max(1, max_logits // len(weight))))
    padding = -len(hidden) % blocks
    hidden, targets = jnp.pad(hidden, ((0, padding), (0, 0))), jnp.pad(targets, (0, padding), constant_values=-1)
    settings = _Settings(blocks, axis_name, dispatch.resolve(implementation, hidden.dtype))
    weight, bias = varying_over((weight, bias), varying_axes(hidden))
    return _cross_entropy(settings, hidden, weight, bias, targets)


def _block(settings: _Settings, hidden: Array, weight: Array, bias: Array, targets: Array) -> tuple[Array, Array]:
    """The summed loss of one block, and its gradient in the logits."""
    logits, counted, axis = linear(hidden, weight, bias), targets >= 0, settings.axis_name
    normaliser = dispatch.backend("logsumexp", settings.implementation).logsumexp(logits)
    column = targets if axis is None else targets - lax.axis_index(axis) * len(weight)
    right = jnp.take_along_axis(logits, column[:, None], axis=1, mode="clip")[:, 0].astype(normaliser.dtype)
    if axis is not None:
        peak = lax.pmax(normaliser, axis)
        shares = jnp.stack([jnp.exp(normaliser - peak), jnp.where((column >= 0) & (column < len(weight)), right, 0)])
        total, right = lax.psum(shares, axis)
        normaliser = peak + jnp.log(total)
    slope = jnp.exp(logits.astype(normaliser.dtype) - normaliser[:, None]) - (
        jnp.arange(len(weight)) == column[:, None]
    )
    return jnp.where(counted, normaliser - right, 0).sum(), jnp.where(counted[:, None], slope, 0).astype(hidden.dtype)


def _in_blocks(settings: _Settings, hidden: Array, targets: Array) -> tuple[Array, Array]:
    return hidden.reshape(settings.blocks, -1, hidden.shape[1]), targets.reshape(settings.blocks, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(settings: _Settings, hidden: Array, weight: Array, bias: Array, targets: Array) -> Array:
    losses = lax.map(lambda b: _block(settings, b[0], weight, bias, b[1])[0], _in_blocks(settings, hidden, targets))
    return losses.sum()


def _forward(settings: _Settings, hidden: Array, weight: Array, bias: Array, targets: Array) -> tuple:
    """Takes the gradients at once, while a block's logits exist. The backward rule only scales them."""
    dtype, matrix = sum_dtype(hidden), weight.astype(hidden.dtype)

    def gradients(hidden: Array, targets: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        loss, slope = _block(settings, hidden, matrix, bias, targets)
        dw = jnp.matmul(slope.T, hidden, preferred_element_type=weight.dtype if settings.blocks == 1 else dtype)
        return (dw, slope.sum(axis=0, dtype=dtype)), (loss, slope @ matrix)

    def add_block(sums: tuple[Array, Array], block: tuple[Array, Array]) -> tuple:
        terms, results = gradients(*block)
        return jax.tree.map(jnp.add, sums, terms), results

    if settings.blocks == 1:
        (dw, db), (loss, dh) = gradients(hidden, targets)
    else:
        zeros = jnp.zeros_like(weight, dtype), jnp.zeros_like(bias, dtype)
        (dw, db), (loss, dh) = lax.scan(add_block, zeros, _in_blocks(settings, hidden, targets))
    return loss.sum(), (dh.reshape(hidden.shape), dw.astype(weight.dtype), db.astype(bias.dtype))


def _backward(settings: _Settings, gradients: tuple[Array, ...], g: Array) -> tuple:
    return *((g * gradient).astype(gradient.dtype) for gradient in gradients), None


_cross_entropy.defvjp(_forward, _backward)
