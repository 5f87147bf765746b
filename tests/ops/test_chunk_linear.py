import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import chunk_linear
from jsparse.kernels import dispatch
from tests.ops.helpers import on_each_backend, skip_without_mosaic

pytestmark = pytest.mark.usefixtures("quick_mosaic_interpreter")
BACKENDS = "xla", "triton", "mosaic"
on_every_backend = on_each_backend("", [()], backends=BACKENDS)


@pytest.fixture(autouse=True)
def _mosaic_needs_a_hopper_card_or_none(request):
    if "mosaic" in request.node.name:
        skip_without_mosaic()


@pytest.fixture(autouse=True)
def _few_programs(monkeypatch):
    """An interpreter runs one program after another, so it gets a few where the tiles ask for one on each core."""
    tiles = dispatch.tiles

    def limited(operation):
        table = tiles(operation)
        launches = [name for name, entry in table.items() if isinstance(entry, dict) and "programs" in entry]
        return table | {name: table[name] | {"programs": 3} for name in launches if dispatch.interpreted()}

    monkeypatch.setattr(dispatch, "tiles", limited)


@functools.partial(jax.jit, static_argnames=["chunk_size", "sparse_dx", "implementation"])
def value_and_gradients(x, weight, bias, active, g, **options):
    y, pull_back = jax.vjp(lambda *operands: chunk_linear(*operands, active, **options), x, weight, bias)
    return y, *pull_back(g)


def by_hand(x, weight, bias, active, g, *, sparse_dx):
    """Compute the same four arrays by dense float64 matmuls."""
    x, weight, g = (np.asarray(array, np.float64) for array in (x, weight, g))
    kept = g * np.repeat(active, len(weight) // len(active))
    flat = kept.reshape(-1, len(weight))
    y = x @ weight.T + (0 if bias is None else np.asarray(bias, np.float64))
    dw = flat.T @ x.reshape(-1, x.shape[-1])
    return y, (kept if sparse_dx else g) @ weight, dw, None if bias is None else flat.sum(0)


def draw(seed, tokens, n_in, n_out, dtype):
    rng = np.random.default_rng(seed)
    x, g = (rng.standard_normal((*tokens, n)).astype(jnp.dtype(dtype)) for n in (n_in, n_out))
    weight, bias = (rng.standard_normal(shape).astype(x.dtype).astype("float32") for shape in [(n_out, n_in), n_out])
    return x, weight, bias, g


def assert_relative_error_below(got, want, bound):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        chex.assert_equal_shape([a, b])
        assert np.linalg.norm(np.asarray(a, np.float64) - b) <= bound * np.linalg.norm(b)


@on_each_backend(
    "mode dtype",
    [("full_dx", "float32"), ("sparse_dx", "float64")],
    gpu_only=[("sparse_dx", "float32"), ("full_dx", "float64")],
    backends=BACKENDS,
)
def test_matches_the_reference(golden, implementation, mode, dtype):
    tolerance = 1e-5 if dtype == "float32" else 1e-12
    if dtype == "float64" and (
        implementation == "mosaic" or (implementation == "triton" and not dispatch.interpreted())
    ):
        pytest.skip("float64 runs on the XLA back end")
    data = golden("chunked_linear")
    with jax.enable_x64(dtype == "float64"):
        x, weight, bias, g = (data[name].astype(dtype) for name in ("x", "weight", "bias", "grad_y"))
        for case in ("none", "one", "scattered", "all"):
            active = np.isin(np.arange(6), data[f"{case}/active"])
            options = {"chunk_size": 8, "sparse_dx": mode == "sparse_dx", "implementation": implementation}
            got = value_and_gradients(x, weight, bias, active, g, **options)
            want = tuple(data[f"{case}/{mode}/{name}"] for name in ("y", "dx", "dw", "db"))
            chex.assert_trees_all_close(got, want, rtol=tolerance, atol=tolerance)
            assert not np.asarray(got[2])[np.repeat(~active, 8)].any()


# Tokens, inputs, chunk size, chunks, type, whether there is a bias, and whether dX is sparse.
SMALL = [
    ((), 1, 1, 3, "float32", True, True),
    ((3, 23), 67, 24, 4, "float32", False, True),
    ((135,), 130, 80, 2, "bfloat16", True, True),
    ((128,), 128, 64, 3, "bfloat16", True, True),
]
FURTHER = [
    ((), 5, 3, 2, "float32", True, False),
    ((1,), 1, 1, 3, "float32", True, True),
    ((3, 49), 147, 24, 7, "float32", True, True),
    ((1000,), 130, 200, 3, "float32", False, True),
    ((2, 333), 300, 16, 21, "bfloat16", True, True),
    ((512,), 256, 64, 5, "bfloat16", False, False),
    ((512,), 256, 64, 5, "bfloat16", True, True),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", FURTHER)
def test_mosaic_matches_dense_matmuls_at_further_sizes(case):
    test_matches_dense_matmuls_at_any_size("mosaic", case)


@on_each_backend("case", [[case] for case in SMALL], gpu_only=[[case] for case in FURTHER], backends=BACKENDS)
def test_matches_dense_matmuls_at_any_size(implementation, case):
    tokens, n_in, chunk_size, chunks, dtype, use_bias, sparse_dx = case
    for seed in [1] if implementation == "mosaic" and dispatch.interpreted() else range(3):
        x, weight, bias, g = draw(seed, tokens, n_in, chunk_size * chunks, dtype)
        bias = bias if use_bias else None
        active = np.random.default_rng(seed).random(chunks) < 0.3 * (seed + 1)
        options = {"chunk_size": chunk_size, "sparse_dx": sparse_dx, "implementation": implementation}
        got = value_and_gradients(x, weight, bias, active, g, **options)
        want = by_hand(x, weight, bias, active, g, sparse_dx=sparse_dx)
        assert [array.dtype for array in got[:3]] == [x.dtype, x.dtype, weight.dtype]
        assert_relative_error_below(got[:2], want[:2], 1e-5 if dtype == "float32" else 1e-2)
        assert_relative_error_below(got[2:], want[2:], 1e-5)


@on_every_backend
def test_long_bfloat16_sums_stay_exact(implementation):
    tokens = 515 if dispatch.interpreted() else 4099  # In bfloat16, 256 + 1 is 256.
    x, g = np.ones((tokens, 16), jnp.bfloat16), np.ones((tokens, 32), jnp.bfloat16)
    operands = x, np.ones((32, 16), "f"), np.ones(32, "f"), np.array([False, True]), g
    *_, dw, db = value_and_gradients(*operands, chunk_size=16, implementation=implementation)
    chex.assert_trees_all_equal((dw[16:], db[16:]), (np.full((16, 16), tokens, "f"), np.full(16, tokens, "f")))


@on_every_backend
def test_vmap_gives_each_example_its_own_mask_and_inactive_chunks_are_never_read(implementation):
    x, weight, bias, g = draw(0, (2, 20), 12, 32, "float32")
    active = np.array([[True, False, True, False], [False, True, False, False]])
    rows = np.repeat(active, 8, axis=1)
    poisoned = np.where(rows.any(axis=0)[:, None], weight, np.nan), bias, active, np.where(rows[:, None], g, np.nan)
    run = functools.partial(value_and_gradients, chunk_size=8, sparse_dx=True, implementation=implementation)
    y, *gradients = jax.device_get(jax.vmap(run, (0, None, None, 0, 0))(x, *poisoned))
    for i in range(2):
        want_y, *want = by_hand(x[i], weight, bias, active[i], g[i], sparse_dx=True)
        assert_relative_error_below([y[i, :, :24], *(array[i] for array in gradients)], [want_y[:, :24], *want], 1e-5)


@on_every_backend
def test_no_tokens_give_zero_gradients(implementation):
    x, weight, bias, g = draw(0, (0,), 4, 8, "float32")
    y, _, dw, _ = value_and_gradients(x, weight, bias, np.ones(2, bool), g, chunk_size=4, implementation=implementation)
    assert y.shape == (0, 8)
    chex.assert_trees_all_equal(dw, jnp.zeros((8, 4)))


@pytest.mark.parametrize(
    ("tokens", "n_in", "chunk_size", "dtype", "named", "prefix"),
    [
        (2048, 512, 64, "bfloat16", None, "mosaic"),
        (2048, 512, 64, "bfloat16", "triton", "chunk"),
        (7, 147, 3, "float32", None, "chunk"),
    ],
)
def test_an_h100_gets_a_kernel_for_each_of_the_three_parts(
    lower_for_cuda, tokens, n_in, chunk_size, dtype, named, prefix
):
    x, weight, bias, g = draw(0, (tokens,), n_in, 8 * chunk_size, dtype)
    run = functools.partial(value_and_gradients, chunk_size=chunk_size, sparse_dx=True, implementation=named)
    program = lower_for_cuda(run, x, weight, bias, np.ones(8, bool), g)
    launched = {name for name in ("chunk_dw", "chunk_dx", "chunk_map") if f'name = "{name}"' in program}
    assert launched == ({"chunk_map"} if prefix == "mosaic" else {"chunk_dw", "chunk_dx", "chunk_map"})
    assert program.count("custom_call @mosaic_gpu") == (3 if prefix == "mosaic" else 0)  # dW has a second, to sum.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"chunk_size": 5}, "chunk_size 5 does not divide the 8 rows"),
        ({"chunk_size": 0}, "at least 1"),
        ({"active": np.ones(3, bool)}, r"active must be bool\[2\]"),
        ({"active": np.array([0, 1])}, r"active must be bool\[2\]"),
        ({"x": np.ones((2, 4), "f")}, r"weight \[out, in\]"),
        ({"x": np.ones((2, 3), "i")}, "x must hold floating-point"),
        ({"bias": np.ones(3, "f")}, r"bias must be \[8\]"),
        ({"implementation": "cuda"}, "implementation must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": np.ones((2, 3), "f"), "weight": np.ones((8, 3), "f"), "bias": None, "active": np.ones(2, bool)}
    with pytest.raises(ValueError, match=message):
        chunk_linear(**{**good, "chunk_size": 4, **change})


def test_bfloat16_weights_are_widened_one_at_a_time_and_give_the_same_numbers():
    def dx(x, weights):
        def loss(x):
            for weight in weights:
                x = chunk_linear(jnp.tanh(x), weight, None, np.ones(4, bool), chunk_size=64, implementation="xla")
            return x.sum()

        return jax.grad(loss)(x)

    rng = np.random.default_rng(0)
    x = rng.standard_normal((8, 256), "f")
    weights = list((rng.standard_normal((8, 256, 256)) / 16).astype(jnp.bfloat16))
    x[0, 0] = np.nan
    x = jax.device_put(x, jax.devices("cpu")[0])
    program = jax.jit(dx).lower(x, weights).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * weights[0].size * 4
    want = jax.jit(dx)(x, [weight.astype("f") for weight in weights])
    assert np.isfinite(want[1:]).all()
    np.testing.assert_allclose(program(x, weights), want, rtol=1e-4, atol=1e-6)
