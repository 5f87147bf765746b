"""The head and its cross-entropy as one operation, which holds the logits of one tile of tokens at a time."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying, sum_dtype, varying_axes, varying_over
from jsparse.kernels.xla import softmax
from jsparse.ops.fp8 import (
    E5M2,
    FP8Activation,
    Quantized,
    on_array,
    quantize,
    quantize_activation,
    rounding_kernels,
    scaled_matmul,
    unquantized,
)
from jsparse.ops.linear import add_bias, cast_for
from jsparse.ops.token_tiles import MAX_LOGIT_BYTES, Tiles, choose_tiles

_GRAD_SCALE = 2.0**-14  # A probability of 1 is near the top of the 8-bit range.
_ONES = 8  # So that a row stays a multiple of 16 bytes.


class _Settings(NamedTuple):
    tiles: Tiles
    axis_name: str | None
    implementation: str | None
    fp8: bool
    softcap: float | None
    logits_dtype: DTypeLike
    summed: bool = True
    """Whether a tile gives the sum of its losses, or each token's."""


class Patch(NamedTuple):
    """`change` `[n, width]` is added to these `rows` of the head's weight; one past the end is left out.

    Its gradient costs `n` rows, where the weight's would cost them all.
    """

    rows: Array
    change: Array


def head_logits(hidden: Array, weight: Array, bias: Array, patch: Patch | None, dtype: DTypeLike) -> Array:
    """The operands have the type of `hidden`, and the result has `dtype`."""

    def times(matrix: Array) -> Array:
        return jnp.einsum("...i,oi->...o", hidden, cast_for(hidden, matrix), preferred_element_type=dtype)

    logits = add_bias(times(weight), bias)
    return logits if patch is None else logits.at[..., patch.rows].add(times(patch.change), mode="drop")


def cross_entropy(
    hidden: Array,
    weight: Array,
    bias: Array,
    targets: Array,
    *,
    axis_name: str | None = None,
    implementation: str | None = None,
    fp8: bool = False,
    max_bytes: int = MAX_LOGIT_BYTES,
    softcap: float | None = None,
    patch: Patch | None = None,
    float32_logits: bool = False,
    skip_ignored: bool = False,
) -> Array:
    """Sum `-log softmax(hidden @ weight.T + bias)[target]` over the tokens whose target is not negative.

    `hidden` is `[tokens, width]`, `weight` `[vocabulary, width]`, `bias` `[vocabulary]` and `targets` `[tokens]`.
    With `fp8` the gradient of `hidden` is an 8-bit matmul. The logits never are, as their noise would enter the loss.
    With `axis_name`, the shards of that mesh axis hold consecutive parts of the vocabulary, and exchange three numbers
    a token. Each then gets its own share of the gradient of `hidden`. `softcap` caps the logits, but for those of
    ids that the bias rules out by `MASKED`. The logits have the type of `hidden`, unless they are `float32_logits`.
    `skip_ignored` gives the same result, and saves the work of the tokens whose target is negative.
    """
    dtype = sum_dtype(hidden) if float32_logits else hidden.dtype
    tiles = choose_tiles(len(hidden), weight, jnp.dtype(dtype).itemsize, max_bytes, skip_ignored=skip_ignored)
    settings = _Settings(tiles, axis_name, dispatch.resolve_dense(implementation, hidden), fp8, softcap, dtype)
    weight, bias, patch = varying_over((weight, bias, patch), varying_axes(hidden))
    hidden, targets = tiles.padded(hidden, targets)
    return _cross_entropy(settings, hidden, weight, bias, patch, targets)


def token_losses(
    hidden: Array,
    weight: Array,
    bias: Array,
    targets: Array,
    *,
    axis_name: str | None = None,
    implementation: str | None = None,
    softcap: float | None = None,
    patch: Patch | None = None,
    skip_ignored: bool = False,
) -> tuple[Array, Array]:
    """Return the terms `[tokens]` that `cross_entropy` sums, and whether each target is the likeliest token.

    Both come from float32 logits, and are not to be differentiated.
    """
    dtype = sum_dtype(hidden)
    tiles = choose_tiles(len(hidden), weight, jnp.dtype(dtype).itemsize, MAX_LOGIT_BYTES, skip_ignored=skip_ignored)
    settings = _Settings(tiles, axis_name, dispatch.resolve_dense(implementation, hidden), False, softcap, dtype)

    def of_tile(hidden: Array, targets: Array) -> tuple[Array, Array]:
        logits = head_logits(hidden, weight, bias, patch, dtype)
        return _losses_over_shards(settings, logits, targets)[0], _is_likeliest(logits, targets, axis_name)

    padded, targets = tiles.padded(hidden, targets)
    results = tiles.map(of_tile, padded, targets)
    return jax.tree.map(lambda values: tiles.in_order(values.ravel(), targets)[: len(hidden)], results)


def log_probs(
    hidden: Array,
    weight: Array,
    bias: Array,
    targets: Array,
    *,
    axis_name: str | None = None,
    implementation: str | None = None,
    fp8: bool = False,
    max_bytes: int = MAX_LOGIT_BYTES,
    softcap: float | None = None,
    patch: Patch | None = None,
    skip_ignored: bool = False,
) -> Array:
    """Return each target's log-probability `[tokens]` from float32 logits, and zero where it is negative.

    The arguments are those of `cross_entropy`. Any function of the result may be differentiated. That costs what the
    sum's gradient does, and the gradient of `weight` or `bias` needs the logits a second time.
    """
    dtype = sum_dtype(hidden)
    tiles = choose_tiles(len(hidden), weight, jnp.dtype(dtype).itemsize, max_bytes, skip_ignored=skip_ignored)
    settings = _Settings(tiles, axis_name, dispatch.resolve_dense(implementation, hidden), fp8, softcap, dtype, False)
    weight, bias, patch = varying_over((weight, bias, patch), varying_axes(hidden))
    padded, targets = tiles.padded(hidden, targets)
    return -_each_loss(settings, padded, weight, bias, patch, targets)[: len(hidden)]


def _is_likeliest(logits: Array, targets: Array, axis: str | None) -> Array:
    """Tell for each token whether its target's logit is above all others, those of other shards included."""
    columns = targets if axis is None else targets - lax.axis_index(axis) * logits.shape[1]
    right = softmax.pick(logits, columns)
    rival = jnp.where(jnp.arange(logits.shape[1]) == columns[:, None], -jnp.inf, logits).max(axis=1)
    if axis is not None:
        right, rival = lax.psum(right, axis), lax.pmax(rival, axis)
    return (targets >= 0) & (right > rival)


def _tile(
    settings: _Settings, hidden: Array, weight: Array, bias: Array, patch: Patch | None, targets: Array
) -> tuple[Array, Array | FP8Activation]:
    """Compute the loss of one tile, and its gradient in the logits."""
    loss, grad = _loss_and_grad(settings, head_logits(hidden, weight, bias, patch, settings.logits_dtype), targets)
    return loss, on_array(lambda array: array.astype(hidden.dtype), grad)


def _loss_and_grad(settings: _Settings, logits: Array, targets: Array) -> tuple[Array, Array | FP8Activation]:
    axis, kernels = settings.axis_name, dispatch.backend("softmax", settings.implementation)
    if axis is None or lax.axis_size(axis) == 1:
        if settings.fp8:
            losses, grad = _losses_and_fp8_grad(settings, *like_varying((logits, targets)))
        else:
            losses, grad = kernels.losses_and_grad(*like_varying((logits, targets)), settings.softcap)
        loss = losses.sum() if settings.summed else losses
        return loss if axis is None else lax.psum(loss, axis), grad
    losses, grad = _losses_over_shards(settings, logits, targets)
    return losses.sum() if settings.summed else losses, grad


def _losses_over_shards(settings: _Settings, logits: Array, targets: Array) -> tuple[Array, Array]:
    """Compute each token's loss, and its gradient in this shard's `logits`."""
    axis, counted = settings.axis_name, targets >= 0
    columns = targets if axis is None else targets - lax.axis_index(axis) * logits.shape[1]
    capped = softmax.capped(logits, settings.softcap)
    normaliser = dispatch.backend("softmax", settings.implementation).logsumexp(capped)
    right = softmax.pick(capped, columns)
    if axis is not None:
        peak = lax.pmax(normaliser, axis)
        total, right = lax.psum(jnp.stack([jnp.exp(normaliser - peak), right]), axis)
        normaliser = peak + jnp.log(total)
    grad = softmax.grad(logits, normaliser, columns, counted, settings.softcap)
    return jnp.where(counted, normaliser - right, 0), grad


def _losses_and_fp8_grad(settings: _Settings, logits: Array, targets: Array) -> tuple[Array, Array | FP8Activation]:
    """XLA computes only as much of the unquantised gradient as is read, which is none of it for a frozen head."""
    kernels, cap = rounding_kernels("softmax", settings.implementation, logits), settings.softcap
    losses, values, normaliser = kernels.losses_and_fp8_grad(logits, targets, cap, E5M2, _GRAD_SCALE)
    grad = softmax.grad(logits, normaliser, targets, targets >= 0, cap)
    return losses, FP8Activation(grad, Quantized(values, jnp.float32(_GRAD_SCALE)))


def _to_hidden(
    given: Array | FP8Activation, matrix: Array, transposed: Quantized | None, patch: Patch | None
) -> tuple[Array, Array | None]:
    """Take the gradient in a tile's logits back to its hidden states. Also return its columns for the `patch`."""
    grad = unquantized(given)
    if transposed is None:
        dh = grad @ matrix
    else:
        dh = scaled_matmul(quantize_activation(given, E5M2, 1), transposed, backward=True, exact_sum=True)
    if patch is None:
        return dh, None
    patched = grad.at[:, patch.rows].get(mode="fill", fill_value=0)
    return dh + patched @ patch.change.astype(grad.dtype), patched


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(
    settings: _Settings, hidden: Array, weight: Array, bias: Array, patch: Patch | None, targets: Array
) -> Array:
    def of_tile(hidden: Array, targets: Array) -> Array:
        return _tile(settings._replace(fp8=False), hidden, weight, bias, patch, targets)[0]

    return settings.tiles.map(of_tile, hidden, targets).sum()


def _forward(
    settings: _Settings, hidden: Array, weight: Array, bias: Array, patch: Patch | None, targets: Array
) -> tuple:
    """Takes the gradients at once, while a tile's logits exist. The backward rule only scales them."""
    dtype, matrix, width = sum_dtype(hidden), weight.astype(hidden.dtype), hidden.shape[1]
    tiles, transposed = settings.tiles, quantize(weight.T) if settings.fp8 else None

    def gradients(hidden: Array, targets: Array) -> tuple[Array, tuple[Array, Array, Array | None]]:
        loss, given = _tile(settings, hidden, matrix, bias, patch, targets)
        grad = unquantized(given)
        # Columns of ones make db a part of dW, which saves a pass over the grad.
        extended = jnp.pad(hidden, ((0, 0), (0, _ONES)), constant_values=1)
        dw = jnp.matmul(grad.T, extended, preferred_element_type=weight.dtype if tiles.number == 1 else dtype)
        dh, patched = _to_hidden(given, matrix, transposed, patch)
        return dw, (loss, dh, None if patched is None else jnp.matmul(patched.T, hidden, preferred_element_type=dtype))

    def add_tile(total: Array, tile: tuple[Array, Array]) -> tuple:
        dw, results = gradients(*tile)
        return total + dw, results

    if tiles.number == 1:
        dw, (loss, dh, dp) = gradients(hidden, targets)
    else:
        zeros = jnp.zeros_like(weight, dtype, (len(weight), width + _ONES))
        dw, (loss, dh, dp) = tiles.scan(add_tile, zeros, hidden, targets)
    if patch is not None and dp is not None:
        dp = dp.reshape(-1, *patch.change.shape).sum(axis=0).astype(patch.change.dtype)
    return loss.sum(), (
        tiles.in_order(dh.reshape(hidden.shape), targets),
        dw[:, :width].astype(weight.dtype),
        dw[:, width].astype(bias.dtype),
        dp,
    )


def _backward(settings: _Settings, gradients: tuple, g: Array) -> tuple:
    dh, dw, db, dp = jax.tree.map(lambda gradient: (g * gradient).astype(gradient.dtype), gradients)
    return dh, dw, db, None if dp is None else Patch(None, dp), None  # type: ignore[arg-type]


_cross_entropy.defvjp(_forward, _backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _each_loss(
    settings: _Settings, hidden: Array, weight: Array, bias: Array, patch: Patch | None, targets: Array
) -> Array:
    def of_tile(hidden: Array, targets: Array) -> Array:
        logits = head_logits(hidden, weight, bias, patch, settings.logits_dtype)
        return _losses_over_shards(settings, logits, targets)[0]

    return settings.tiles.joined(settings.tiles.map(of_tile, hidden, targets), targets)


def _each_forward(
    settings: _Settings, hidden: Array, weight: Array, bias: Array, patch: Patch | None, targets: Array
) -> tuple:
    """A token's loss depends on its own hidden state alone, so that gradient is taken now, and scaled later."""
    matrix, transposed = weight.astype(hidden.dtype), quantize(weight.T) if settings.fp8 else None

    def of_tile(hidden: Array, targets: Array) -> tuple[Array, Array, Array | None]:
        losses, given = _tile(settings, hidden, matrix, bias, patch, targets)
        return losses, *_to_hidden(given, matrix, transposed, patch)

    losses, dh, patched = settings.tiles.joined(settings.tiles.map(of_tile, hidden, targets), targets)
    return losses, (dh, patched, hidden, weight, bias, patch, targets)


def _each_backward(settings: _Settings, saved: tuple, g: Array) -> tuple:
    """The head's gradient is a weighted sum over the tokens. Its loop is dead code if the head is frozen."""
    dh, patched, hidden, weight, bias, patch, targets = saved
    dtype, matrix, width = sum_dtype(hidden), weight.astype(hidden.dtype), hidden.shape[1]
    weighted = (g[:, None] * jnp.pad(hidden, ((0, 0), (0, _ONES)), constant_values=1)).astype(hidden.dtype)

    def add_tile(total: Array, tile: tuple[Array, Array]) -> tuple:
        both, targets = tile
        grad = unquantized(_tile(settings._replace(fp8=False), both[:, :width], matrix, bias, patch, targets)[1])
        return total + jnp.matmul(grad.T, both[:, width:], preferred_element_type=dtype), ()

    zeros = jnp.zeros_like(weight, dtype, (len(weight), width + _ONES))
    dw, _ = settings.tiles.scan(add_tile, zeros, jnp.concatenate([hidden, weighted], axis=1), targets)
    if patch is not None:
        change = jnp.matmul(patched.T, weighted[:, :width], preferred_element_type=dtype)
        patch = Patch(None, change.astype(patch.change.dtype))  # type: ignore[arg-type]
    dh = (g[:, None] * dh).astype(hidden.dtype)
    return dh, dw[:, :width].astype(weight.dtype), dw[:, width].astype(bias.dtype), patch, None


_each_loss.defvjp(_each_forward, _each_backward)
