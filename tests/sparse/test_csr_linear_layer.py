import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

from jsparse import CSRLinear
from jsparse.models.mlp import MLP


def dense_weight(layer):
    return layer.pattern.to_scipy(layer.values[...]).toarray()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def sparse_mlp(seed=0, **options):
    return MLP([12, 20, 6], linear=functools.partial(CSRLinear, density=0.3, **options), rngs=nnx.Rngs(seed))


@pytest.mark.parametrize("method", ["sparse", "dense"])
def test_an_mlp_trains_under_plain_optax_as_a_masked_dense_one_does(method):
    model, x, target, adamw = sparse_mlp(method=method), normal(8, 12), normal(8, 6, seed=1), optax.adamw(0.01)
    dense = [(dense_weight(layer), layer.bias[...]) for layer in model.layers]
    masks = [weight != 0 for weight, _ in dense]
    optimizer, dense_state = nnx.Optimizer(model, adamw, wrt=nnx.Param), adamw.init(dense)

    def dense_loss(layers):
        (w0, b0), (w1, b1) = layers
        return jnp.mean((model.activation(x @ (w0 * masks[0]).T + b0) @ (w1 * masks[1]).T + b1 - target) ** 2)

    @jax.jit
    def dense_step(layers, state):
        updates, state = adamw.update(jax.grad(dense_loss)(layers), state, layers)
        return optax.apply_updates(layers, updates), state

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(x) - target) ** 2))(model))

    for _ in range(10):
        step(model, optimizer)
        dense, dense_state = dense_step(dense, dense_state)
    for layer, (weight, bias) in zip(model.layers, dense, strict=True):
        np.testing.assert_allclose(dense_weight(layer), weight, atol=1e-4)
        np.testing.assert_allclose(layer.bias[...], bias, atol=1e-4)


def test_data_parallel_gradients_equal_those_of_one_device():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    with jax.default_device(mesh.devices[0]):
        graph, params, rest = nnx.split(sparse_mlp(method="sparse"), nnx.Param, ...)

        def loss(params, rest, x):
            return jnp.sum(nnx.merge(graph, params, rest)(x) ** 2)

        @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P(), check_vma=True)
        def sharded_loss(*args):
            return jax.lax.psum(loss(*args), "data")

        got, want = (jax.jit(jax.grad(f))(params, rest, normal(8, 12)) for f in (sharded_loss, loss))
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5), got, want)


def test_from_dense_keeps_the_largest_magnitudes_and_the_first_of_equals():
    weight = np.array([[1, -5, 2], [2, 0, -2]], np.float32)
    layer = CSRLinear.from_dense(weight, [10, 20], density=0.5)
    np.testing.assert_array_equal(dense_weight(layer), [[0, -5, 2], [2, 0, 0]])
    np.testing.assert_array_equal(layer(np.ones(3, np.float32)), [7, 22])
    assert CSRLinear.from_dense(weight.astype(jnp.bfloat16), density=1).pattern.nnz == 6


def test_feature_major_layers_add_the_bias_along_the_first_axis_and_keep_bfloat16():
    weight, bias, x = normal(4, 5), normal(4), normal(5, 4, 4).astype(jnp.bfloat16)
    layer = CSRLinear.from_dense(weight, bias, density=1, feature_major=True, method="sparse")
    y = nnx.jit(CSRLinear.__call__)(layer, x)
    assert y.dtype == jnp.bfloat16
    want = np.tensordot(weight, x.astype(np.float32), 1) + bias[:, None, None]
    np.testing.assert_allclose(np.asarray(y, np.float32), want, atol=0.05)


def test_a_new_layer_keeps_the_variance_of_its_input():
    layer = CSRLinear(1000, 500, density=0.01, use_bias=False, rngs=nnx.Rngs(0))
    assert layer.pattern.nnz == 5000 and layer.bias is None
    assert (normal(64, 1000) @ dense_weight(layer).T).var() == pytest.approx(1, abs=0.1)


def test_a_checkpoint_restores_the_pattern_into_an_abstract_model(tmp_path):
    model = sparse_mlp(seed=1)
    graph, abstract = nnx.split(nnx.eval_shape(sparse_mlp))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
        abstract = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=here), abstract)
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", abstract))
    for got, want in zip(restored.layers, model.layers, strict=True):
        np.testing.assert_array_equal(dense_weight(got), dense_weight(want))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CSRLinear(4, 4, density=1.5, rngs=nnx.Rngs(0)), "density must be between 0 and 1"),
        (lambda: CSRLinear(0, 4, density=0.5, rngs=nnx.Rngs(0)), "4 x 0 is outside the limit"),
        (lambda: CSRLinear.from_dense(np.ones(4), density=0.5), "weight must be a matrix"),
        (lambda: CSRLinear.from_dense(np.full((2, 2), np.nan), density=0.5), "finite numbers"),
        (lambda: CSRLinear.from_dense(np.ones((2, 3)), np.ones(3), density=0.5), r"bias must have shape \(2,\)"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
