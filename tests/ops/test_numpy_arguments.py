"""The public functions and their backward passes take NumPy arrays, outside `jit` too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jsparse

MASK = np.random.default_rng(0).random((8, 8)) < 0.4
PATTERN, VALUES, SQUARE = jsparse.CSRPattern.from_mask(MASK), (MASK.sum(),), (8, 8)
CALLS = {
    "csr_linear": (lambda x, v, **how: jsparse.csr_linear(x, v, PATTERN, **how), SQUARE, VALUES),
    "feature_major": (lambda x, v, **how: jsparse.csr_linear(x, v, PATTERN, feature_major=True, **how), SQUARE, VALUES),
    "spmm": (lambda v, x, **how: jsparse.spmm(v, PATTERN, x, **how), VALUES, SQUARE),
    "sddmm": (lambda a, b, **how: jsparse.sddmm(a, b, PATTERN, **how), SQUARE, SQUARE),
}


def assert_takes_numpy(function, *shapes):
    def passes(convert):
        rng = np.random.default_rng(1)
        y, pull_back = jax.vjp(function, *(convert(rng.standard_normal(shape, np.float32)) for shape in shapes))
        plain = function(*(convert(rng.standard_normal(shape, np.float32)) for shape in shapes))
        return plain, y, *pull_back(convert(rng.standard_normal(y.shape, np.float32)))

    for ours, theirs in zip(passes(np.asarray), passes(jnp.asarray), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "method"), [*((name, "sparse") for name in CALLS), ("csr_linear", "dense"), ("sddmm", "dense")]
)
def test_the_csr_matmuls(name, method):
    function, *shapes = CALLS[name]
    assert_takes_numpy(functools.partial(function, method=method), *shapes)


@pytest.mark.parametrize("sparse_dx", [False, True])
def test_the_chunk_matmul(sparse_dx):
    def matmul(x, weight, bias):
        return jsparse.chunk_linear(x, weight, bias, np.array([True, False]), chunk_size=4, sparse_dx=sparse_dx)

    assert_takes_numpy(matmul, SQUARE, SQUARE, (8,))
