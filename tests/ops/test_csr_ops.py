"""`csr_linear`, `spmm` and `sddmm` on every back end and by both methods, against dense float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

from jsparse import CSRPattern, csr_from_scipy, csr_linear, sddmm, spmm
from jsparse.kernels import dispatch
from tests.ops.helpers import data_parallel, lower_data_parallel, on_each_backend, passes

both_methods = pytest.mark.parametrize("method", ["sparse", "dense"])


@functools.cache
def jitted_passes(implementation, method, feature_major=False):
    layer = functools.partial(csr_linear, implementation=implementation, method=method, feature_major=feature_major)
    return jax.jit(functools.partial(passes, layer))


def operands(mask, tokens, seed=0):
    """x, values, pattern, dy; and y, dX and dValues from dense float64."""
    rng = np.random.default_rng(seed)
    weight = rng.standard_normal(mask.shape, np.float32) * mask
    dy, x = (rng.standard_normal((tokens, features), np.float32) for features in mask.shape)
    w64, x64, dy64 = (array.astype(np.float64) for array in (weight, x, dy))
    return (x, weight[mask], CSRPattern.from_mask(mask), dy), (x64 @ w64.T, dy64 @ w64, (dy64.T @ x64)[mask])


def random_mask(shape, density, seed=0):
    return np.random.default_rng(seed).random(shape) < density


def assert_close(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(np.asarray(a, np.float64), b, rtol=0, atol=tolerance * np.abs(b).max(initial=1))


@on_each_backend(
    "method case kind",
    [("sparse", "thin", "f32"), ("sparse", "thick", "bf16"), ("dense", "thin", "bf16"), ("dense", "thick", "f32")],
    gpu_only=[
        ("sparse", "thin", "bf16"),
        ("sparse", "thick", "f32"),
        ("dense", "thin", "f32"),
        ("dense", "thick", "bf16"),
    ],
)
def test_matches_the_reference_program(golden, implementation, method, case, kind):
    data = {key.removeprefix(f"{case}/").removeprefix(f"{kind}/"): a for key, a in golden("csr_linear").items()}
    matrix = scipy.sparse.csr_array((data["values"], data["columns"], data["crow"]), shape=tuple(data["shape"]))
    pattern, values = csr_from_scipy(matrix)
    dtype = jnp.float32 if kind == "f32" else jnp.bfloat16
    x, dy = (data[name].astype(dtype) for name in ("x", "grad"))
    y, dx, dvalues = jitted_passes(implementation, method)(x, values, pattern, dy)

    assert (y.dtype, dx.dtype, dvalues.dtype) == (dtype, dtype, jnp.float32)
    np.testing.assert_allclose(dvalues, data["dvalues"], rtol=1e-5, atol=1e-5)
    for got, want in ((y, data["y"]), (dx, data["dx"])):
        atol = 0.02 * np.abs(want).max() if (kind, method) == ("bf16", "dense") else 1e-5
        np.testing.assert_allclose(np.asarray(got, np.float32), want, rtol=1e-5 if kind == "f32" else 2**-7, atol=atol)


ODD_SIZES = [
    ((1, 1), 1, 1),
    ((1, 147), 1000, 0.9),
    ((147, 1000), 1, 0.02),
    ((1000, 1), 147, 0.3),
    ((33, 147), 1100, 0.1),
]


# Only the sparse method has tiles of tokens. The dense one has a path for patterns with a bitmap, and one without.
@on_each_backend(
    "method shape tokens density",
    [("sparse", *size) for size in ODD_SIZES] + [("dense", *size) for size in ODD_SIZES[:3]],
    gpu_only=[("dense", *size) for size in ODD_SIZES[3:]],
)
def test_sizes_that_fit_no_tile_match_float64(implementation, method, shape, tokens, density):
    args, want = operands(random_mask(shape, density), tokens)
    assert_close(jitted_passes(implementation, method)(*args), want)


@both_methods
def test_any_pattern_of_one_shape_and_count_matches_float64_with_one_compilation(implementation, method):
    shape, nnz = (150, 200), 600
    run = None
    for seed in (0, 1, 3, 4, 7, 10) if dispatch.interpreted() else range(12):
        rng = np.random.default_rng(seed)
        # From even to so skewed that a few rows and columns are full and most are empty.
        odds = np.outer(*(rng.random(size) ** (seed**2) for size in shape)) + 1e-200
        mask = np.zeros(shape, bool)
        mask.flat[np.argsort(-np.log(odds).ravel() - rng.gumbel(size=odds.size))[:nnz]] = True
        if seed % 4 == 3:
            mask[:] = False
            (mask if seed % 8 == 3 else mask.T).flat[:nnz] = True
        args, want = operands(mask, 24, seed)
        run = run or jitted_passes(implementation, method).lower(*args).compile()
        assert_close(run(*args), want)


@both_methods
def test_one_very_long_row_and_column_among_empty_ones(implementation, method):
    mask = np.zeros((700, 3000), bool)
    mask[5], mask[100:, 17] = True, True
    args, want = operands(mask, 9)
    got = jitted_passes(implementation, method)(*args)
    assert_close(got, want)
    assert not np.asarray(got[0])[:, 6:100].any()


@both_methods
@pytest.mark.parametrize(("density", "tokens"), [(0, 4), (0.5, 0)])
def test_no_entries_or_no_tokens_give_zeros(implementation, method, density, tokens):
    args, want = operands(random_mask((5, 7), density), tokens)
    assert_close(jitted_passes(implementation, method)(*args), want, tolerance=0)
    x, _, pattern, dy = args
    assert_close([sddmm(dy.T, x.T, pattern, implementation=implementation, method=method)], want[2:], tolerance=0)


@on_each_backend("method side", [("sparse", 272), ("dense", 272)], gpu_only=[("sparse", 1024), ("dense", 1024)])
def test_long_bfloat16_sums_stay_exact(implementation, method, side):
    # In bfloat16, 256 + 1 is 256. Here y, dX and dValues each add up more ones than that.
    mask = np.zeros((side, side), bool)
    mask[0], mask[:, 0] = True, True
    pattern, ones = CSRPattern.from_mask(mask), np.ones((side + 7, side), jnp.bfloat16)
    y, dx, dvalues = jitted_passes(implementation, method)(ones, np.ones(pattern.nnz, np.float32), pattern, ones)
    for got in (y, dx):
        np.testing.assert_array_equal(np.asarray(got, np.float32), np.broadcast_to(mask.sum(0), got.shape))
    np.testing.assert_array_equal(dvalues, side + 7)


def test_sparse_method_never_touches_features_outside_the_pattern(implementation):
    mask = random_mask((20, 30), 0.2)
    mask[[0, -1]], mask[:, [0, -1]] = False, False
    (x, values, pattern, dy), want = operands(mask, 5)
    x[:, [0, -1]], dy[:, [0, -1]] = np.inf, np.nan
    assert_close(jitted_passes(implementation, "sparse")(x, values, pattern, dy), want)


@on_each_backend(
    "method feature_major", [("sparse", True), ("dense", False)], gpu_only=[("sparse", False), ("dense", True)]
)
def test_takes_any_batch_axes_in_both_layouts(implementation, method, feature_major):
    (x, values, pattern, dy), (y, dx, dvalues) = operands(random_mask((9, 14), 0.3), 6)

    def fold(array):
        return array.T.reshape(-1, 2, 3) if feature_major else array.reshape(2, 3, -1)

    got = jitted_passes(implementation, method, feature_major)(fold(x), values, pattern, fold(dy))
    assert_close(got, (fold(y), fold(dx), dvalues))


@on_each_backend("method", [["sparse"]], gpu_only=[["dense"]])
def test_vmap_gives_each_example_its_own_gradient(implementation, method):
    mask = random_mask((9, 140), 0.6)
    (x, values, pattern, dy), (y, dx, _) = operands(mask, 3)
    got = jax.jit(jax.vmap(jitted_passes(implementation, method), (0, None, None, 0)))(x, values, pattern, dy)
    assert_close(got, (y, dx, np.einsum("to,ti->toi", dy, x)[:, mask]))


@both_methods
def test_vmap_runs_over_stacked_patterns(implementation, method):
    mask = random_mask((9, 140), 0.6)
    cases = [operands(mask, 3, seed=0), operands(mask[::-1, ::-1], 3, seed=1)]
    args, want = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    assert_close(jax.jit(jax.vmap(jitted_passes(implementation, method)))(*args), want)


@both_methods
def test_spmm_and_sddmm_and_their_gradients_match_float64(implementation, method):
    mask = random_mask((9, 140), 0.6)
    (x, values, pattern, dy), (y, dx, dvalues) = operands(mask, 6)
    options = {"implementation": implementation, "method": method}

    @jax.jit
    def run(b, a, values):
        # Each gradient is asked for alone, which takes other kernels than asking for both.
        product, to_b = jax.vjp(lambda b: spmm(values, pattern, b, **options), b)
        _, to_values = jax.vjp(lambda values: spmm(values, pattern, b, **options), values)
        dots, to_both = jax.vjp(lambda a, b: sddmm(a, b, pattern, **options), a, b)
        return product, *to_b(a), *to_values(a), dots, *to_both(values)

    assert_close(run(x.T, dy.T, values), (y.T, dx.T, dvalues, dvalues, y.T, dx.T))


@both_methods
def test_data_parallel_gradient_is_summed_once(method):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("data",))
    with jax.default_device(mesh.devices[0]):
        args, want = operands(random_mask((9, 140), 0.6), 8)
        run = data_parallel(mesh, csr_linear, implementation="xla", method=method).lower(*args).compile()
        assert_close(run(*args), want)
    assert len(re.findall(r" all-reduce(-start)?\(", run.as_text())) == 1


@both_methods
def test_triton_kernels_lower_for_cuda_under_shard_map(method):
    args, _ = operands(random_mask((9, 140), 0.6), 8)
    text = lower_data_parallel(args, csr_linear, implementation="triton", method=method)
    assert ("csr_spmm_sddmm" if method == "sparse" else "csr_densify") in text
    assert text.count("stablehlo.all_reduce") == 1


def test_places_in_the_values_beyond_sixteen_bits_are_found():
    mask = random_mask((300, 256), 0.9)
    args, want = operands(mask, 4)
    assert args[2].nnz > 2**16 and args[2].by_column.permutation.dtype == np.uint16
    assert_close(jitted_passes("triton", "sparse")(*args), want)


@pytest.mark.parametrize("shape", [(200, 6000), (20, 70000)])
def test_the_dense_method_also_serves_a_pattern_too_sparse_to_hold_a_bitmap(shape):
    mask = random_mask(shape, 0.001)
    mask[3, ::17] = True
    args, want = operands(mask, 2)
    assert args[2].bitmap is None
    assert_close(jitted_passes("triton", "dense")(*args), want)


@pytest.mark.parametrize(
    ("density", "kernels"),
    [
        (0.002, {"csr_spmm", "csr_spmm_sddmm", "csr_join"}),
        (0.05, {"csr_densify_rows"}),
        (0.2, {"csr_densify", "csr_sample"}),
    ],
)
def test_an_h100_gets_sparse_kernels_or_matmuls_by_density(lower_for_cuda, density, kernels):
    pattern = CSRPattern.random(jax.random.key(0), (2048, 2048), density)
    x = jax.ShapeDtypeStruct((1024, 2048), jnp.bfloat16)
    values = jax.ShapeDtypeStruct((pattern.nnz,), jnp.float32)
    text = lower_for_cuda(functools.partial(passes, csr_linear), x, values, pattern, x)
    assert set(re.findall(r'name = "(csr_\w+)"', text)) == kernels
    assert ("dot_general" in text) == (density > 0.002)


def test_xla_temporaries_do_not_grow_with_the_entries_times_the_tokens():
    def temporaries(density):
        pattern = CSRPattern.random(jax.random.key(0), (512, 512), density)
        x, values = jax.ShapeDtypeStruct((4096, 512), jnp.float32), jax.ShapeDtypeStruct((pattern.nnz,), jnp.float32)
        compiled = jitted_passes("xla", "sparse").lower(x, values, pattern, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes, pattern.nnz

    (few_bytes, few), (many_bytes, many) = temporaries(0.05), temporaries(0.5)
    assert many_bytes - few_bytes < 64 * (many - few)  # A row of tokens for each entry would be 16,384 bytes.


@pytest.mark.gpu
@both_methods
@pytest.mark.parametrize(("tokens", "density"), [(1024, 0.005), (2500, 0.005), (1024, 0.2)])
def test_a_full_size_skewed_layer_matches_float64_and_repeats_bit_for_bit(method, tokens, density):
    mask = random_mask((3072, 3072), density) | np.outer(random_mask(3072, 0.3), random_mask(3072, 0.01, seed=1))
    mask[7] = True
    (x, values, pattern, dy), want = operands(mask, tokens)
    run = jitted_passes(None, method)
    assert_close(run(x, values, pattern, dy), want)
    rounded = x.astype(jnp.bfloat16), values, pattern, dy.astype(jnp.bfloat16)
    first = run(*rounded)
    assert_close(first, want, tolerance=1e-2)
    for _ in range(3):
        jax.tree.map(np.testing.assert_array_equal, run(*rounded), first)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, v, p: csr_linear(x.T, v, p), r"last axis of x must have length 7.*\(7, 3\)"),
        (lambda x, v, p: csr_linear(x, v[1:], p), "values must have shape"),
        (lambda x, v, p: csr_linear(x, v * 1j, p), "values are complex"),
        (lambda x, v, p: csr_linear(x.astype(np.int32), v, p), "x must be bfloat16 or float32, not int32"),
        (lambda x, v, p: csr_linear(x, p, v), "pattern must be a CSRPattern"),
        (lambda x, v, p: csr_linear(x, v, p, method="fast"), "method must be None or one of"),
        (lambda x, v, p: csr_linear(x, v, p, implementation="cuda"), "implementation must be None or one of"),
        (lambda x, v, p: spmm(v, p, x), "first axis of b must have length 7"),
        (lambda x, v, p: sddmm(np.ones((5, 2), np.float32), x.T, p), r"shapes \(5, k\) and \(7, k\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    (x, values, pattern, _), _ = operands(random_mask((5, 7), 0.5), 3)
    with pytest.raises(ValueError, match=message):
        call(x, values, pattern)
