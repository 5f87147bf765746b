import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jsparse import CSRLinear
from jsparse.models.mlp import MLP
from jsparse.sparse import regrow
from jsparse.sparse.regrow import prune_and_regrow

X = np.random.default_rng(0).standard_normal((10, 10), np.float32)


def spread(layer, values):
    return layer.pattern.to_scipy(values).toarray()


def mask_of(layer):
    return spread(layer, np.ones(layer.pattern.nnz)) != 0


def loss(model, x):
    return jnp.mean((model(x) - 1) ** 2)


def sparse_mlp(density=0.2, **options):
    """Both layers have the same count, so a mix-up of their moments would not show as a wrong shape."""
    return MLP([10, 15, 10], linear=functools.partial(CSRLinear, density=density, **options), rngs=nnx.Rngs(0))


@nnx.jit
def step(model, optimizer):
    optimizer.update(model, nnx.grad(loss)(model, X))


@pytest.mark.parametrize("rule", [{"key": jax.random.key(0)}, {"loss": loss, "batch": (X,)}], ids=["set", "rigl"])
def test_the_smallest_weights_go_and_the_others_keep_their_values_and_moments(rule):
    model = sparse_mlp()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    step(model, optimizer)

    def snapshot(i):
        layer, adam = model.layers[i], optimizer.opt_state[0]
        arrays = layer.values, adam.mu["layers"][i]["values"], adam.nu["layers"][i]["values"]
        return mask_of(layer), np.stack([spread(layer, array[...]) for array in arrays])

    before = [snapshot(0), snapshot(1)]
    prune_and_regrow(model, optimizer, 0.3, **rule)
    for i, (old_mask, old) in enumerate(before):
        mask, new = snapshot(i)
        kept = np.abs(old[0]) >= np.sort(np.abs(old[0]), axis=None)[-21]
        assert old_mask.sum() == mask.sum() == 30
        np.testing.assert_array_equal(mask & old_mask, kept)
        np.testing.assert_array_equal(new, old * kept)
        assert new[1].any()
    step(model, optimizer)
    assert optimizer.opt_state[0].count[...] == 2


@pytest.mark.parametrize(("feature_major", "probe_elements"), [(False, 2**24), (False, 60), (True, 60)])
def test_rigl_grows_where_the_dense_gradient_is_largest(monkeypatch, feature_major, probe_elements):
    monkeypatch.setattr(regrow, "PROBE_ELEMENTS", probe_elements)
    model = sparse_mlp(feature_major=feature_major)
    masks = [mask_of(layer) for layer in model.layers]
    weights = [spread(layer, layer.values[...]) for layer in model.layers]
    gradients = jax.jit(jax.grad(lambda w: loss(lambda x: model.activation(x @ w[0].T) @ w[1].T, X)))(weights)

    prune_and_regrow(model, None, 0.3, loss=loss, batch=(X.T if feature_major else X,))
    for layer, mask, gradient in zip(model.layers, masks, gradients, strict=True):
        scores = np.abs(gradient) * ~mask
        np.testing.assert_array_equal(mask_of(layer) & ~mask, scores >= np.sort(scores, axis=None)[-9])
        assert layer.probe is None


def test_set_grows_uniformly_over_the_empty_positions():
    weight = np.array([[1, 0, 0], [2, 3, 0]], np.float32)
    hits = np.zeros((2, 3))
    for seed in range(150):
        layer = CSRLinear.from_dense(weight, density=0.5)
        prune_and_regrow(layer, None, 1 / 3, key=jax.random.key(seed))
        hits += mask_of(layer)
    np.testing.assert_allclose(hits, [[0, 50, 50], [150, 150, 50]], atol=20)


@pytest.mark.parametrize("density", [0, 0.98, 1])
def test_a_layer_moves_no_more_weights_than_it_has_empty_positions(density):
    model = sparse_mlp(density)
    before = mask_of(model.layers[0])
    prune_and_regrow(model, None, 1, key=jax.random.key(0))
    after = mask_of(model.layers[0])
    assert after.sum() == before.sum()
    assert (after & ~before).sum() == min(before.sum(), (~before).sum())


def test_a_jitted_optax_step_is_not_compiled_again_after_regrowing():
    model, sgd = sparse_mlp(), optax.chain(optax.clip(1.0), optax.sgd(0.1, momentum=0.9))
    graph, params, patterns = nnx.split(model, nnx.Param, ...)

    @jax.jit
    def step(params, patterns, state):
        updates, state = sgd.update(jax.grad(lambda p: loss(nnx.merge(graph, p, patterns), X))(params), state)
        return optax.apply_updates(params, updates), state

    params, state = step(params, patterns, sgd.init(params))
    nnx.update(model, params)
    state = prune_and_regrow(model, state, 0.5, key=jax.random.key(0))
    _, params, patterns = nnx.split(model, nnx.Param, ...)
    momentum = optax.tree.get(state, "trace")["layers"][1]["values"][...]
    assert not momentum[params["layers"][1]["values"][...] == 0].any() and momentum.any()
    step(params, patterns, state)
    assert step._cache_size() == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, key: prune_and_regrow(model, None, 30, key=key), "fraction must be between 0 and 1"),
        (lambda model, key: prune_and_regrow(model, None, 0.3), "either key.*or loss"),
        (lambda model, key: prune_and_regrow(nnx.Dropout(0.1), None, 0.3, key=key), "no CSRLinear"),
        (lambda model, key: nnx.jit(lambda m: prune_and_regrow(m, None, 0.3, key=key))(model), "outside jit"),
        (lambda model, key: prune_and_regrow(model, None, 0.3, loss=loss, batch=(X * np.nan,)), "not finite"),
    ],
)
def test_bad_calls_are_refused_and_change_nothing(call, message):
    model = sparse_mlp()
    with pytest.raises(ValueError, match=message):
        call(model, jax.random.key(0))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(model), nnx.state(sparse_mlp()))


@pytest.mark.slow
def test_the_example_learns_with_rigl_what_a_fixed_pattern_cannot():
    losses = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sparse_mlp.py"))["main"](steps=250)
    assert losses["RigL"] < 0.5 * losses["fixed"]
    assert losses["SET"] < 1


def test_one_layer_is_pruned_by_name_and_not_by_leaving_the_others_out():
    model = sparse_mlp()
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    step(model, optimizer)

    def snapshot(i):
        layer = model.layers[i]
        return np.stack([mask_of(layer), spread(layer, optimizer.opt_state[0].mu["layers"][i]["values"][...])])

    before, key = [snapshot(0), snapshot(1)], jax.random.key(0)
    with pytest.raises(ValueError, match="for a larger model"):
        prune_and_regrow(model.layers[0], optimizer, 0.3, key=key)
    with pytest.raises(ValueError, match=r"there are layers\.0, layers\.1"):
        prune_and_regrow(model, optimizer, {"layer.0": 0.3}, key=key)
    with pytest.raises(ValueError, match="batch must be a tuple"):
        prune_and_regrow(model, optimizer, 0.3, loss=loss, batch=X)
    prune_and_regrow(model, optimizer, {"layers.0": 0.3}, loss=loss, batch=(X,))
    assert (snapshot(0) != before[0])[0].sum() == 2 * 9
    np.testing.assert_array_equal(snapshot(1), before[1])
