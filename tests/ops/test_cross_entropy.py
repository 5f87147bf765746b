import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from scipy.special import logsumexp

from jsparse.kernels import dispatch
from jsparse.ops.cross_entropy import Patch, cross_entropy, log_probs
from jsparse.ops.linear import linear


def plain(hidden, weight, bias, targets):
    losses = optax.softmax_cross_entropy_with_integer_labels(hidden @ weight.T + bias, jnp.maximum(targets, 0))
    return jnp.where(targets >= 0, losses, 0).sum()


@pytest.mark.parametrize(("vocabulary", "max_bytes", "scale"), [(1, 400, 1), (37, 600, 1), (16400, 10**7, 30)])
def test_loss_and_gradients_match_dense_autodiff_in_float64(implementation, vocabulary, max_bytes, scale):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, "float32") for shape in [(11, 8), (vocabulary, 8), vocabulary]]
    arrays[0] *= scale
    targets = np.where(np.arange(11) % 4 == 0, -1, rng.integers(vocabulary, size=11)).astype("int32")

    def ours(*arrays):
        return 0.5 * cross_entropy(*arrays, targets, implementation=implementation, max_bytes=max_bytes)

    got, value = jax.jit(lambda *a: (jax.value_and_grad(ours, (0, 1, 2))(*a), ours(*a)))(*arrays)
    with jax.enable_x64():
        reference = jax.jit(jax.value_and_grad(lambda *a: 0.5 * plain(*a, targets), (0, 1, 2)))
        want = jax.device_get(reference(*(array.astype("float64") for array in arrays)))
    chex.assert_trees_all_close(jax.device_get((got, value)), (want, want[0]), rtol=1e-4, atol=2e-5 * scale**2)


def test_a_padded_vocabulary_in_bfloat16_gives_the_padding_no_probability(implementation):
    rng, bias = np.random.default_rng(0), np.where(np.arange(384) < 257, 0, -1e30).astype("float32")
    hidden, weight = (rng.integers(-1, 2, (n, 16)).astype(jnp.bfloat16) for n in (5, 384))
    targets = np.array([0, 256, -1, 7, 100], "int32")
    ours = jax.value_and_grad(lambda b: cross_entropy(hidden, weight, b, targets, implementation=implementation))
    got, want = jax.jit(ours)(bias), jax.value_and_grad(plain, 2)(hidden.astype("f"), weight.astype("f"), bias, targets)
    chex.assert_trees_all_close(got, want, rtol=1e-5, atol=0.01)
    assert not got[1][257:].any()
    for stray in (257, 999):
        assert cross_entropy(hidden, weight, bias, np.full(5, stray, "int32"), implementation=implementation) > 1e29


@pytest.mark.parametrize("fp8", [False, True])
def test_a_soft_cap_spares_the_padding_and_has_the_gradients_of_dense_autodiff(implementation, fp8):
    rng, bias = np.random.default_rng(0), np.where(np.arange(384) < 257, 0, -1e30).astype("float32")
    hidden, weight = (rng.integers(-2, 3, (n, 16)).astype(jnp.bfloat16) for n in (16, 384))
    targets = np.where(np.arange(16) % 4, rng.integers(257, size=16), -1).astype("int32")
    options = {"implementation": implementation, "softcap": 6.0, "fp8": fp8}

    def dense(hidden, weight):
        return plain(6 * jnp.tanh(hidden @ weight[:257].T / 6), jnp.eye(257), 0, targets)

    ours = jax.value_and_grad(lambda *both: cross_entropy(*both, bias, targets, **options), (0, 1))
    loss, grads = jax.jit(ours)(hidden, weight)
    with jax.enable_x64():
        right, wanted = jax.device_get(jax.value_and_grad(dense, (0, 1))(hidden.astype(float), weight.astype(float)))
    np.testing.assert_allclose(loss, right, rtol=1e-5)
    for got, want, tolerance in zip(grads, wanted, (0.1 if fp8 else 0.01, 0.01), strict=True):
        assert np.linalg.norm(np.asarray(got, float) - want) < tolerance * np.linalg.norm(want)


@pytest.mark.parametrize("vocabulary", [37, 16400])
def test_the_normaliser_that_vocabulary_shards_take_matches_scipy(implementation, vocabulary):
    logits = 30 * np.random.default_rng(0).standard_normal((5, vocabulary), "float32")
    got = jax.jit(dispatch.backend("softmax", implementation).logsumexp)(logits)
    np.testing.assert_allclose(got, logsumexp(logits.astype("float64"), axis=1), rtol=1e-6)


def test_blocks_never_hold_all_logits():
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 8), (1024, 8), (1024,)]]
    gradient = jax.grad(lambda *a: cross_entropy(*a, jnp.zeros(4096, "int32"), max_bytes=2**18), (0, 1, 2))
    assert jax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 4096 * 1024


@pytest.mark.parametrize(("shards", "cap", "skip"), [(1, None, False), (2, 2.0, True)])
def test_any_function_of_the_log_probabilities_has_the_gradients_of_dense_autodiff(shards, cap, skip):
    rng, rows = np.random.default_rng(0), np.array([3, 20])
    arrays = [rng.standard_normal(shape, "float32") for shape in [(131, 8), (36, 8), 36, (2, 8)]]
    targets = np.where(rng.random(131) < 0.4, rng.integers(36, size=131), -1).astype("int32")

    def ours(hidden, weight, bias, change):
        own = rows - 36 // shards * jax.lax.axis_index("model")
        patch = Patch(jnp.where(own < 0, 36, own), change)
        options = {"axis_name": "model", "max_bytes": 4000, "softcap": cap, "patch": patch, "skip_ignored": skip}
        return log_probs(jax.lax.pcast(hidden, "model", to="varying"), weight, bias, targets, **options)

    def dense(hidden, weight, bias, change):
        logits = hidden @ weight.at[rows].add(change).T + bias
        logits = logits if cap is None else cap * jnp.tanh(logits / cap)
        return (targets >= 0) * jax.nn.log_softmax(logits)[np.arange(131), targets]

    def results(function):
        return jax.jit(lambda *a: (function(*a), jax.grad(lambda b: jnp.sin(function(*b)).sum())(a)))(*arrays)

    mesh, specs = jax.sharding.Mesh(jax.devices("cpu")[:shards], "model"), (P(), P("model"), P("model"), P())
    got = results(jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=P()))
    chex.assert_trees_all_close(jax.device_get(got), jax.device_get(results(dense)), rtol=1e-4, atol=5e-5)


def test_log_probabilities_never_hold_all_logits_and_a_frozen_head_computes_them_once():
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(4096, 8), (1024, 8), (1024,)]]

    def compiled(trained):
        gradient = jax.grad(lambda *a: jnp.sin(log_probs(*a, jnp.zeros(4096, "int32"), max_bytes=2**18)).sum(), trained)
        return jax.jit(gradient).lower(*shapes).compile()

    whole, frozen = compiled((0, 1, 2)), compiled(0)
    assert whole.memory_analysis().temp_size_in_bytes < 4096 * 1024
    assert [program.as_text().count(" while(") for program in (whole, frozen)] == [2, 1]


def test_a_dense_layer_sums_its_bias_gradient_in_float32():
    x = jnp.ones((4099, 4), jnp.bfloat16)
    db = jax.jit(jax.grad(lambda bias: linear(x, jnp.ones((8, 4)), bias).sum(dtype="float32")))(jnp.zeros(8))
    chex.assert_trees_all_equal(db, np.full(8, 4099, "float32"))
