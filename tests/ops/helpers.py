"""What the tests of the kernels share."""

import functools

import jax
import pytest
from jax.sharding import PartitionSpec as P

from jsparse.kernels import dispatch


def on_each_backend(names, cases, *, gpu_only=(), backends=("xla", "triton")):
    """Parametrize `implementation` and `names`. The `backends` take `cases`, and a card's own choice `gpu_only` too."""
    named = [(backend, *case) for case in cases for backend in backends]
    on_a_card = [pytest.param(None, *case, marks=pytest.mark.gpu) for case in (*cases, *gpu_only)]
    return pytest.mark.parametrize(["implementation", *names.split()], named + on_a_card)


def skip_without_mosaic():
    if not (dispatch.interpreted() or dispatch.on_hopper()):
        pytest.skip("needs a Hopper card, or none")


def passes(layer, x, values, pattern, dy):
    """Return a sparse layer's y, dX and dValues."""
    y, pull_back = jax.vjp(lambda x, values: layer(x, values, pattern), x, values)
    return y, *pull_back(dy)


def data_parallel(mesh, layer, **options):
    """Return the jitted `passes` of `layer`, with the tokens split over the mesh."""
    layer = functools.partial(layer, **options)
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(P("data"), P(), P()), out_specs=P("data"))
    return jax.jit(functools.partial(passes, sharded))


def lower_data_parallel(args, layer, **options):
    """Return the program that `data_parallel` gives four H100s."""
    card = jax.sharding.AbstractDevice("NVIDIA H100", None, "gpu")
    mesh = jax.sharding.AbstractMesh((4,), ("data",), (jax.sharding.AxisType.Auto,), abstract_device=card)
    with jax.sharding.use_abstract_mesh(mesh):
        return data_parallel(mesh, layer, **options).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
