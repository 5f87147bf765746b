"""Megatron's two-layer MLP over a mesh (Shoeybi et al., 2019, section 3)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jsparse.checks import divisors
from jsparse.ops.activations import gelu
from jsparse.parallel.axis import Axis
from jsparse.parallel.mesh import AnyMesh

Operand = Array | np.ndarray


def megatron_mlp(
    x: Operand,
    a: Operand,
    b: Operand,
    hidden_bias: Operand | None = None,
    output_bias: Operand | None = None,
    *,
    mesh: AnyMesh,
    axis_name: str = "model",
) -> Array:
    """Compute `gelu(x @ a + hidden_bias) @ b + output_bias`, with the hidden units split over the axis `axis_name`.

    `x` is `[batch, sequence, D]`, `a` `[D, F]`, `b` `[F, D]`, and the biases `[F]` and `[D]`; all are float32 or all
    float64. A shard holds some columns of `a` and the same rows of `b`, so GELU needs no exchange: the shards sum their
    outputs once in the forward pass, and their shares of dX once in the backward pass.

    Bad operands raise `ValueError`. Values that are not finite are found only outside `jit` and other transformations.
    """
    biases = {"hidden_bias": hidden_bias, "output_bias": output_bias}
    _check(
        {"x": x, "a": a, "b": b} | {name: bias for name, bias in biases.items() if bias is not None}, mesh, axis_name
    )
    return _run(x, a, b, hidden_bias, output_bias, mesh=mesh, axis_name=axis_name)


def partial_output(x: Array, a: Array, b: Array, hidden_bias: Array | None) -> Array:
    """Compute one shard's term of the output, from its columns of `a` and its rows of `b`."""
    return gelu(x @ a if hidden_bias is None else x @ a + hidden_bias) @ b


def operand_specs(axis_name: str) -> tuple[P, ...]:
    """Say how `x`, `a`, `b` and `hidden_bias` are split."""
    return P(), P(None, axis_name), P(axis_name), P(axis_name)


@functools.partial(jax.jit, static_argnames=["mesh", "axis_name"])
def _run(
    x: Array, a: Array, b: Array, hidden_bias: Array | None, output_bias: Array | None, *, mesh: AnyMesh, axis_name: str
) -> Array:
    axis, specs = Axis(axis_name, mesh.shape[axis_name]), (*operand_specs(axis_name), P())

    def on_shard(x: Array, a: Array, b: Array, hidden_bias: Array | None, output_bias: Array | None) -> Array:
        y = axis.leave(partial_output(axis.enter(x), a, b, hidden_bias))
        return y if output_bias is None else y + output_bias

    operands = x, a, b, hidden_bias, output_bias
    if mesh.axis_types[mesh.axis_names.index(axis_name)] == AxisType.Explicit:  # Such a mesh moves nothing by itself.
        operands = jax.tree.map(lambda spec, array: jax.reshard(array, NamedSharding(mesh, spec)), specs, operands)
    return jax.shard_map(on_shard, mesh=mesh, in_specs=specs, out_specs=P())(*operands)


def _check(operands: dict[str, Operand], mesh: AnyMesh, axis_name: str) -> None:
    for name, array in operands.items():
        if not isinstance(array, jax.Array | np.ndarray):
            raise ValueError(f"{name} must be an array, not {type(array).__name__}")
        if array.dtype not in (np.float32, np.float64) or array.dtype != operands["x"].dtype:
            raise ValueError(f"{name} is {array.dtype}; all operands must be float32, or all float64")
        if not array.size:
            raise ValueError(f"{name} has shape {list(array.shape)}; no dimension may be zero")
        if not isinstance(array, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                if not (np if isinstance(array, np.ndarray) else jnp).isfinite(array).all():
                    raise ValueError(f"{name} holds values that are not finite")
    x, a = operands["x"], operands["a"]
    if x.ndim != 3 or a.ndim != 2:
        raise ValueError(f"x must be [batch, sequence, D] and a [D, F], not {list(x.shape)} and {list(a.shape)}")
    width, hidden = x.shape[2], a.shape[1]
    shapes = {"a": (width, hidden), "b": (hidden, width), "hidden_bias": (hidden,), "output_bias": (width,)}
    for name, shape in shapes.items():
        if name in operands and operands[name].shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, not {list(operands[name].shape)}")
    if axis_name not in mesh.axis_names:
        raise ValueError(f"the mesh has no axis {axis_name!r}; give axis_name as one of {mesh.axis_names}")
    if hidden % mesh.shape[axis_name]:
        raise ValueError(
            f"the hidden width F = {hidden} is not divisible by {mesh.shape[axis_name]} shards; "
            f"use one of {divisors(hidden)} shards"
        )
