import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import ChunkLinear, Selection, apply_sparse_updates, chunk_layout, sparse_value_and_grad
from jsparse.layers.window import ColumnWindow, window_value_and_grad

X = np.random.default_rng(0).standard_normal((5, 4)).astype("float32")


class Pair(nnx.Module):
    def __init__(self):
        self.a, self.b = (ChunkLinear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(2))
        self.delta = nnx.Param(jnp.eye(4))

    def __call__(self, x):
        return self.b(jnp.tanh(self.a(x)))


def scanned(function):
    scan = nnx.scan(lambda carry: (carry[0], function(*carry)), in_axes=(nnx.Carry,), out_axes=nnx.Carry, length=2)
    return lambda model, x: scan((model, x))[1]


def scale(model):
    model.a.weight[...] *= 2
    return model


def mask_bias(model):
    model.b.bias.set_value(model.b.bias[...] * jnp.arange(4))
    return model


def replace(model):
    layer = nnx.clone(model.a)
    layer.weight = nnx.Param(jnp.tanh(layer.weight[...]))
    return layer


def freeze(model):
    nnx.update(model.b, jax.lax.stop_gradient(nnx.state(model.b, nnx.Param)))
    return model


def merge_scaled(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return nnx.merge(graph, jax.tree.map(lambda p: 2 * p, params), rest, copy=True)


def scale_all_state(model):
    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map(lambda p: 2 * p, state), copy=True)


def swap(model):
    model.a.weight[...], model.b.weight[...] = model.b.weight[...], model.a.weight[...]
    return model


def add_a_dense_parameter(model):
    model.a.weight[...] += model.delta[...]
    return model


def drop_bias(model):
    layer = nnx.clone(model.a)
    layer.bias = None
    return layer


def gradient(forward):
    model = Pair()
    selection = Selection.from_mask(chunk_layout(model, 2), np.ones(4, bool))
    grads = sparse_value_and_grad(lambda m: jnp.square(forward(m)).sum())(model, selection)[1]
    return apply_sparse_updates(jax.tree.map(jnp.zeros_like, nnx.state(model)), grads, selection)


def assert_refused(forward, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: gradient(forward))


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (scale, "a.weight"),
        (mask_bias, "b.bias"),
        (replace, "a.weight"),
        (freeze, "b.weight"),
        (merge_scaled, "a.weight"),
        (scale_all_state, "a.weight"),
        (swap, "a.weight"),
        (add_a_dense_parameter, "a.weight"),
        (drop_bias, "a.bias"),
    ],
)
def test_every_kind_of_change_inside_a_transformation_is_refused_by_name(change, name):
    assert_refused(lambda m: nnx.remat(lambda m, x: change(m)(x))(m, X), f"changes {name}")


@pytest.mark.parametrize("transform", [nnx.remat, nnx.jit, scanned])
def test_a_change_before_inside_or_after_any_transformation_is_refused(transform):
    run = transform(Pair.__call__)
    assert_refused(lambda m: run(scale(m), X), "changes a.weight")
    assert_refused(lambda m: transform(lambda m, x: scale(m)(x))(m, X), "changes a.weight")
    assert_refused(lambda m: run(m, X) + scale(m)(X), "changes a.weight")
    assert_refused(lambda m: run(m, X) @ m.b.weight[...], "uses b.weight outside")


@pytest.mark.parametrize("change", [scale, add_a_dense_parameter])
def test_a_change_that_reaches_only_the_next_turn_of_a_scan_is_refused(change):
    assert_refused(lambda m: scanned(lambda m, x: (m(x), change(m))[0])(m, X), "changes a.weight")


def test_a_bias_that_the_loss_adds_is_refused():
    def loss_fn(layer):
        layer.bias = nnx.data(nnx.Param(jnp.ones(4)))
        return layer(X).sum()

    layer = ChunkLinear(4, 4, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="changes a bias"):
        sparse_value_and_grad(loss_fn)(layer, Selection.from_mask(chunk_layout(layer, 2), np.ones(2, bool)))


def shifted(model, x):
    model.a.weight[...] += 0.25
    return model(x)


def rounded_straight_through(model, x):
    weight = model.b.weight[...]
    model.b.weight[...] += jax.lax.stop_gradient(jnp.round(4 * weight) / 4 - weight)
    return model(x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m: scanned(shifted)(m, X),
        lambda m: nnx.jit(nnx.remat(rounded_straight_through))(m, X),
        lambda m: (nnx.remat(Pair.__call__)(m, X), scale(m))[0],
        lambda m: m(X) - jax.lax.stop_gradient(nnx.jit(lambda m: merge_scaled(m)(X))(m)),
    ],
)
def test_a_change_that_leaves_the_gradient_alone_gives_the_dense_gradient(forward):
    want = jax.jit(lambda: nnx.grad(lambda m: jnp.square(forward(m)).sum())(Pair()))()
    chex.assert_trees_all_close(jax.jit(lambda: gradient(forward))(), want, rtol=1e-4, atol=1e-6)


def test_a_window_refuses_a_changed_weight_and_follows_a_changed_bias():
    def loss_after(change):
        return lambda model: nnx.remat(lambda m: jnp.square(change(m)(X)).sum())(model)

    names = "a.weight", "b.weight"
    windows = dict.fromkeys(names, ColumnWindow(4, 2)), dict.fromkeys(names, jnp.int32(1))
    with pytest.raises(ValueError, match=r"changes a\.weight"):
        jax.eval_shape(lambda: window_value_and_grad(loss_after(scale), Pair(), *windows))
    _, got, _ = jax.jit(lambda: window_value_and_grad(loss_after(mask_bias), Pair(), *windows))()
    want = jax.jit(lambda: nnx.grad(loss_after(mask_bias))(Pair()))()
    chex.assert_trees_all_close(
        (got["a.weight"], got["b.bias"]), (want["a"]["weight"][:, 1:3], want["b"]["bias"][...]), atol=1e-6
    )


def test_the_check_leaves_nothing_of_a_weights_size_in_the_compiled_step():
    def step(model, selection):
        return sparse_value_and_grad(lambda m: nnx.remat(lambda m: m(X).sum())(m))(model, selection)

    layer = ChunkLinear(4, 14, rngs=nnx.Rngs(0))
    text = jax.jit(step).lower(layer, Selection.from_mask(chunk_layout(layer, 2), np.arange(7) < 1, 5)).as_text()
    assert "tensor<14x4xf32>" in text
    assert not [line for line in text.splitlines() if "broadcast" in line and line.endswith("tensor<14x4xf32>")]
