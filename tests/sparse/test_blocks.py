import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from flax import nnx

from jsparse import MLP, BlockPattern, BlockSparseLinear, block_linear, blocks_from_scipy, prune_and_regrow
from jsparse.sparse import regrow

MASK = np.array([[1, 0, 1, 1], [0, 0, 0, 0], [0, 0, 1, 0]], bool)
WEIGHT = np.random.default_rng(0).standard_normal((48, 64), np.float32)
X = np.random.default_rng(1).standard_normal((10, 64), np.float32)
KEY = jax.random.key(0)


def spread(mask):
    return np.kron(mask, np.ones((16, 16), bool))


def norms(matrix):
    return np.array(
        [[np.linalg.norm(b) for b in np.hsplit(r, r.shape[1] // 16)] for r in np.vsplit(matrix, len(matrix) // 16)]
    )


def test_a_pattern_and_its_values_are_scipys_bsr_arrays():
    want = scipy.sparse.bsr_array(WEIGHT * spread(MASK), blocksize=(16, 16))
    pattern = BlockPattern.from_mask(MASK, 16)
    assert (pattern.shape, pattern.n_blocks, pattern.nnz, pattern.density) == ((48, 64), 4, want.nnz, 1 / 3)
    np.testing.assert_array_equal(pattern.values_of(WEIGHT), want.data)
    np.testing.assert_array_equal(pattern.to_dense(want.data), want.toarray())
    for name in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(pattern.to_scipy(want.data), name), getattr(want, name))
    for got in (blocks_from_scipy(want), blocks_from_scipy(want.tocsc(), 16)):
        jax.tree.map(np.testing.assert_array_equal, got, (pattern, want.data))


def test_scipys_blocks_are_sorted_and_summed_and_a_block_of_zeros_keeps_its_place():
    data = np.array([1.0, 0, 2])[:, None, None] * np.ones((16, 16))
    pattern, values = blocks_from_scipy(scipy.sparse.bsr_array((data, [2, 0, 2], [0, 3]), shape=(16, 48)))
    assert (pattern.columns.tolist(), values.mean((1, 2)).tolist()) == ([0, 2], [0, 3])


def test_random_patterns_have_the_count_and_are_uniform():
    hits = np.bincount(
        np.ravel([BlockPattern.random(jax.random.key(s), (64, 80), 16, 0.25).positions() for s in range(400)])
    )
    assert hits.sum() == 5 * 400 and np.abs(hits - 100).max() < 35  # Four standard deviations.


def test_patterns_built_under_jit_equal_those_built_outside():
    def build(key, mask):
        drawn = BlockPattern.random(key, (96, 160), 32, 0.4)
        return drawn, drawn.with_positions(14 - drawn.positions()), BlockPattern.from_mask(mask, 16, n_blocks=4)

    same = functools.partial(np.testing.assert_array_equal, strict=True)
    jax.tree.map(same, jax.jit(build)(KEY, MASK), build(KEY, MASK))


def test_a_pruned_layer_keeps_the_blocks_with_the_largest_norms():
    layer = BlockSparseLinear.from_dense(WEIGHT, WEIGHT[:, 0], density=0.25, block_size=16)
    kept = norms(WEIGHT) >= np.sort(norms(WEIGHT), axis=None)[-3]
    np.testing.assert_allclose(layer(X), X @ (WEIGHT * spread(kept)).T + WEIGHT[:, 0], atol=1e-5)


def test_a_new_layer_keeps_the_signals_variance():
    layer = BlockSparseLinear(64, 512, density=0.25, block_size=16, rngs=nnx.Rngs(0))
    assert 0.8 < layer(X).var() / X.var() < 1.2


def loss(model, x):
    return jnp.mean((model(x) - 1) ** 2)


@pytest.mark.parametrize("rule", [{"key": KEY}, {"loss": loss, "batch": (X,)}], ids=["set", "rigl"])
def test_the_weakest_blocks_move_with_their_moments_and_the_step_is_not_compiled_again(rule, monkeypatch):
    monkeypatch.setattr(regrow, "PROBE_ELEMENTS", 2500)
    model = MLP([64, 80, 64], linear=functools.partial(BlockSparseLinear, density=0.5, block_size=16), rngs=nnx.Rngs(0))
    optimizer, traces = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param), []

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        optimizer.update(model, nnx.grad(loss)(model, X))

    def snapshot(i):
        layer, moment = model.layers[i], optimizer.opt_state[0].mu["layers"][i]["values"][...]
        return [layer.pattern.to_scipy(a).toarray() for a in (np.ones(moment.shape), layer.values[...], moment)]

    def dense(weights, x):
        first, second = (layer.bias[...] for layer in model.layers)
        return model.activation(x @ weights[0].T + first) @ weights[1].T + second

    step(model, optimizer)
    before = [snapshot(0), snapshot(1)]
    gradients = jax.jit(jax.grad(lambda w: loss(functools.partial(dense, w), X)))([old[1] for old in before])
    prune_and_regrow(model, optimizer, 0.3, **rule)
    for i, (old_ones, *old) in enumerate(before):
        ones, *new = snapshot(i)
        old_mask, mask, kept = norms(old_ones) > 0, norms(ones) > 0, norms(old[0]) >= np.sort(norms(old[0]), None)[-7]
        assert mask.sum() == 10 and new[1].any()
        np.testing.assert_array_equal(mask & old_mask, kept)
        np.testing.assert_array_equal(new, np.array(old) * spread(kept))
        if "loss" in rule:
            scores = norms(np.asarray(gradients[i])) * ~old_mask
            np.testing.assert_array_equal(mask & ~old_mask, scores >= np.sort(scores, None)[-3])
    step(model, optimizer)
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: BlockPattern.from_mask(MASK, 24), "block_size must be one of 16, 32, 64, 128, not 24"),
        (lambda p: BlockPattern.from_mask(MASK, 16.0), "block_size must be one of"),
        (lambda p: BlockPattern.from_mask(WEIGHT, 16), "matrix of booleans"),
        (lambda p: BlockPattern.from_mask(MASK, 16, n_blocks=3), "mask has 4 true"),
        (lambda p: jax.jit(lambda m: BlockPattern.from_mask(m, 16))(MASK), "under jit.*n_blocks"),
        (lambda p: BlockPattern.random(KEY, (48, 40), 16, 0.5), "multiples of block_size 16"),
        (lambda p: BlockPattern.random(KEY, (48, 64), 16, 25), "density must be between 0 and 1"),
        (lambda p: BlockPattern.random(KEY, (2**24, 2**24), 16, 0), "split it"),
        (lambda p: p.with_positions([3, 1, 3]), "3 is repeated"),
        (lambda p: p.with_positions([12]), "block index 12 is out of range"),
        (lambda p: p.to_dense(np.ones(4)), r"values must have shape \(4, 16, 16\)"),
        (lambda p: p.values_of(WEIGHT.T), r"matrix must have shape \(48, 64\)"),
        (lambda p: blocks_from_scipy(scipy.sparse.csr_array(WEIGHT)), "give block_size"),
        (lambda p: blocks_from_scipy(scipy.sparse.bsr_array(WEIGHT, blocksize=(16, 32))), "square blocks"),
        (lambda p: blocks_from_scipy(scipy.sparse.csr_array(WEIGHT * np.nan), 16), "not finite"),
        (lambda p: block_linear(X, p.values_of(WEIGHT), MASK), "must be a BlockPattern"),
        (lambda p: block_linear(X.T, p.values_of(WEIGHT), p), "last axis of x must have length 64"),
        (lambda p: block_linear(X > 0, p.values_of(WEIGHT), p), "not bool"),
        (lambda p: block_linear(X, p.values_of(WEIGHT), p, implementation="cuda"), "implementation must be"),
        (lambda p: BlockSparseLinear.from_blocks(p, p.values_of(WEIGHT), np.ones(64)), "bias must have shape"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(BlockPattern.from_mask(MASK, 16))
