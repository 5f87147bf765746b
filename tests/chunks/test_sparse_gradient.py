import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jsparse
from jsparse import MLP, ChunkLinear, Selection, Selector, chunk_layout, sparse_value_and_grad
from jsparse.names import named_leaves

X = np.random.default_rng(0).standard_normal((5, 8)).astype("float32")
ACTIVE = np.array([True, False, False, True])


class Square(nnx.Module):
    """Two layers that can be applied any number of times, and a dense parameter."""

    def __init__(self):
        self.a = ChunkLinear(8, 8, rngs=nnx.Rngs(0))
        self.b = ChunkLinear(8, 8, use_bias=False, rngs=nnx.Rngs(1))
        self.scale = nnx.Param(jnp.full(8, 1.5))

    def __call__(self, x):
        return self.b(jnp.tanh(self.a(x))) * self.scale[...]


def assert_matches_dense_autodiff(loss_fn, model, selection, implementation=None):
    """The compact gradient, spread over zeros, is the dense gradient with the inactive rows set to zero."""
    graph, params = nnx.split(model)
    layout = selection.layout

    @jax.jit
    def both(params, selection):
        compute = sparse_value_and_grad(loss_fn, implementation=implementation)
        value, grads = compute(nnx.merge(graph, params), selection)
        zeros = jax.tree.map(jnp.zeros_like, params)
        spread = jsparse.apply_sparse_updates(zeros, grads, selection, implementation=implementation)
        dense = jax.value_and_grad(lambda p: loss_fn(nnx.merge(graph, p)))(params)
        return (value, spread), dense, selection.squared_norms(grads.pool)

    (value, got), (dense_value, want), norms = both(params, selection)
    want = named_leaves(want)
    chex.assert_trees_all_close(norms, layout.squared_norms(want) * selection.active, rtol=1e-4)
    for layer, mask in zip(layout.layers, np.split(selection.active, layout.offsets[1:-1]), strict=True):
        for name in layer.names:
            want[name] = (want[name].T * np.repeat(mask, layout.chunk_size)).T
    chex.assert_trees_all_close((value, named_leaves(got)), (dense_value, want), rtol=1e-4, atol=1e-6)


def twice(model):
    return model(model(X))


def rematerialised(model):
    run = nnx.remat(Square.__call__)
    return run(model, run(model, X))


def jitted(model):
    run = nnx.jit(Square.__call__)
    return run(model, run(model, X))


def scanned_with_the_model_broadcast(model):
    return model(nnx.scan(lambda m, x: m(x), in_axes=(None, nnx.Carry), out_axes=nnx.Carry, length=3)(model, model(X)))


def scanned_with_the_model_carried(model):
    scan = nnx.scan(lambda m, x: (m, m(x)), in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0))
    return model(scan(model, model(X))[1])


@pytest.mark.parametrize(
    "forward", [twice, rematerialised, jitted, scanned_with_the_model_broadcast, scanned_with_the_model_carried]
)
def test_repeated_and_transformed_layers_match_dense_autodiff(forward, implementation):
    model = Square()
    selection = Selection.from_mask(chunk_layout(model, 4), ACTIVE)
    assert_matches_dense_autodiff(lambda m: jnp.square(forward(m)).sum(), model, selection, implementation)


def under_other_control_flow(model):
    x = nnx.cond(model(X).sum() > 0, Square.__call__, lambda m, x: 2 * m(x), model, X)
    model, x = nnx.fori_loop(0, 2, lambda _, carry: (carry[0], carry[0](carry[1])), (model, model(x)))
    return model(x)


def test_a_layer_still_runs_after_transformations_have_handed_its_parameters_back():
    model = Square()
    selection = Selection.from_mask(chunk_layout(model, 4), ACTIVE)
    forwards = jitted, rematerialised, twice, under_other_control_flow
    assert_matches_dense_autodiff(lambda m: sum(forward(m).sum() for forward in forwards), model, selection)


@pytest.mark.parametrize("check_vma", [True, False])
def test_under_a_users_shard_map_the_pool_is_summed_as_the_dense_gradients_are(check_vma):
    graph, params = nnx.split(Square())
    selection = Selection.from_mask(chunk_layout(Square(), 4), np.ones(4, bool))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))

    def loss_fn(model, x):
        model, x = nnx.fori_loop(0, 2, lambda _, carry: (carry[0], carry[0](carry[1])), (model, x))
        return jnp.square(x).mean()

    def both(params, x):
        _, compact = sparse_value_and_grad(loss_fn)(nnx.merge(graph, params), selection, x)
        return jax.lax.pmean((compact, nnx.grad(loss_fn)(nnx.merge(graph, params), x)), "data")

    mapped = jax.shard_map(both, mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    compact, dense = jax.device_get(jax.jit(mapped)(jax.device_get(params), X[:4]))
    want = named_leaves(dense)
    chex.assert_trees_all_close(compact.dense["scale"], want["scale"], rtol=1e-5)
    chex.assert_trees_all_close(selection.squared_norms(compact.pool), selection.layout.squared_norms(want), rtol=1e-4)


def with_a_frozen_teacher(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return model(X) - nnx.merge(graph, jax.lax.stop_gradient(params), rest, copy=True)(2 * X)


def with_a_scaled_bias(model):
    model.a.bias[...] *= 2
    return model(X)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m: m(nnx.vmap(Square.__call__, in_axes=(None, 0))(m, X)), "vmap"),
        (lambda m: jax.vmap(m)(X), "vmap"),
        (lambda m: jax.lax.map(m, X), "closure inside vmap, scan"),
        (lambda m: m(X) @ m.a.weight[...], "uses a.weight outside its ChunkLinear"),
        (with_a_frozen_teacher, "changes a.weight"),
        (with_a_scaled_bias, "changes a.bias"),
        (lambda m: nnx.SpectralNorm(m.b, rngs=nnx.Rngs(0))(X), "changes b.weight"),
        (lambda m: nnx.grad(lambda m, x: m(x).sum(), argnums=1)(m, X) ** 2, "no second derivatives"),
    ],
)
def test_what_the_pool_cannot_follow_is_refused_by_name(forward, message):
    model = Square()
    selection = Selection.from_mask(chunk_layout(model, 4), ACTIVE)
    with pytest.raises(ValueError, match=message):
        sparse_value_and_grad(lambda m: forward(m).sum())(model, selection)


def test_stacked_layers_are_refused_by_name():
    stack = nnx.vmap(lambda key: ChunkLinear(8, 8, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    with pytest.raises(ValueError, match=r"stacked by nnx\.vmap or nnx\.scan"):
        chunk_layout(stack, 4)


def test_a_selection_for_another_model_is_refused():
    selection = Selection.from_mask(chunk_layout(Square(), 4), ACTIVE)
    with pytest.raises(ValueError, match="another model"):
        sparse_value_and_grad(lambda m: m(X).sum())(MLP([8, 8, 8], rngs=nnx.Rngs(0)), selection)
    with pytest.raises(ValueError, match="must be a Selection, not ndarray"):
        sparse_value_and_grad(lambda m, x: m(x).sum())(Square(), X)


@pytest.mark.parametrize("budget", ["chunks", "weights"])
def test_the_pool_holds_the_worst_legal_selection(budget, implementation):
    model = MLP([8, 40, 16, 8], rngs=nnx.Rngs(0))
    layout = chunk_layout(model, 4)
    widest_first = jnp.asarray(layout.lines, "float32")
    fraction = 0.25 if budget == "chunks" else 164.5 / layout.lines.sum()
    selection = Selector(layout, budget=budget).select(widest_first, jax.random.key(0), fraction)
    assert np.flatnonzero(selection.active).tolist() == [10, 11, 12, 13]
    assert selection.capacity == 4 * 41
    assert_matches_dense_autodiff(lambda m: jnp.square(m(X)).sum(), model, selection, implementation)


def test_no_full_size_gradient_exists_in_the_sparse_step():
    model = MLP([256, 512, 256], rngs=nnx.Rngs(0))
    graph, params = nnx.split(model)
    optimizer = jsparse.chunked_adam(1e-3, chunk_size=8, weight_decay=0.1)
    selector = Selector(chunk_layout(model, 8), "random", "weights")
    selection = selector.select(selector.init(), jax.random.key(0), 0.05)

    def step(params, state, selection, x):
        _, grads = sparse_value_and_grad(lambda m: jnp.square(m(x)).sum())(nnx.merge(graph, params), selection)
        updates, state = optimizer.update(grads, state, params, active=selection)
        return jsparse.apply_sparse_updates(params, updates, selection), state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), selection, jnp.ones((4, 256)))
    assert not re.search(r"dot_general.*-> tensor<(256x512|512x256)x", lowered.as_text())
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 256 * 512 * 4 / 2


def test_a_users_own_model_trains_with_public_names_and_compiles_once():
    class Classifier(nnx.Module):
        def __init__(self, rngs):
            self.hidden = jsparse.ChunkLinear(8, 64, rngs=rngs)
            self.norm = nnx.BatchNorm(64, rngs=rngs)
            self.out = jsparse.ChunkLinear(64, 8, rngs=rngs)

        def __call__(self, x):
            return self.out(jax.nn.relu(self.norm(self.hidden(x))))

    def loss_fn(model, x):
        logits = model(x)
        accuracy = jnp.mean(logits.argmax(1) == x.argmax(1))
        return optax.softmax_cross_entropy_with_integer_labels(logits, x.argmax(1)).mean(), accuracy

    model = Classifier(nnx.Rngs(0))
    graph, params, statistics = nnx.split(model, nnx.Param, ...)
    selector = jsparse.Selector(jsparse.chunk_layout(model, 4), policy="random")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), jsparse.chunked_adam(3e-2, chunk_size=4))

    @jax.jit
    @chex.assert_max_traces(1)
    def step(params, statistics, state, selection, x):
        model = nnx.merge(graph, params, statistics)
        (_, accuracy), grads = jsparse.sparse_value_and_grad(loss_fn, has_aux=True)(model, selection, x)
        updates, state = optimizer.update(grads, state, params, active=selection)
        return (
            jsparse.apply_sparse_updates(params, updates, selection),
            nnx.state(model, nnx.BatchStat),
            state,
            accuracy,
        )

    state, rng, accuracies = optimizer.init(params), np.random.default_rng(0), []
    for i in range(150):
        selection = selector.select(selector.init(), jax.random.key(i), 0.25)
        x = rng.standard_normal((128, 8), "float32")
        params, statistics, state, accuracy = step(params, statistics, state, selection, x)
        accuracies.append(accuracy)
    assert accuracies[0] < 0.3
    assert np.mean(accuracies[-10:]) > 0.8
    assert np.abs(statistics["norm"]["mean"][...]).max() > 0.01
