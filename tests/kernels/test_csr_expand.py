import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import CSRPattern, csr_linear
from jsparse.kernels import csr_method, dispatch


@pytest.fixture
def turn_on(monkeypatch):
    table = dispatch.tiles("csr") | {"expand": {"up_to_tokens": 40, "side": 64, "tokens": 16}}
    return lambda: monkeypatch.setattr(csr_method, "tiles", lambda _: table)


def both_passes(pattern, feature_major, x, values, dy):
    options = {"implementation": "triton", "method": "dense", "feature_major": feature_major}
    y, pull_back = jax.vjp(lambda x, values: csr_linear(x, values, pattern, **options), x, values)
    return y, *pull_back(dy)


def operands(tokens, columns=160):
    """Small integers, so that all sums are exact. No entry lies in the columns from 64 up to 128."""
    rng = np.random.default_rng(0)
    matrix = rng.choice([-1.0, 0, 0, 0, 1], (70, columns)) * (np.arange(columns) // 64 != 1)
    x, dy = (rng.integers(-1, 2, (tokens, n)).astype(jnp.bfloat16) for n in (columns, 70))
    return matrix, CSRPattern.from_coordinates(*matrix.nonzero(), matrix.shape), x, matrix[matrix != 0].astype("f"), dy


@pytest.mark.parametrize("feature_major", [False, True])
def test_expanded_products_are_exact_and_read_nothing_for_empty_blocks(turn_on, feature_major):
    turn_on()
    matrix, pattern, x, values, dy = operands(21)
    want = x.astype("f") @ matrix.T, dy.astype("f") @ matrix, (dy.astype("f").T @ x.astype("f"))[matrix != 0]
    x[:, 64:128] = np.nan
    orient = np.transpose if feature_major else np.asarray
    y, dx, dvalues = jax.jit(functools.partial(both_passes, pattern, feature_major))(orient(x), values, orient(dy))
    for a, b in zip((orient(y), orient(dx), dvalues), want, strict=True):
        np.testing.assert_array_equal(np.asarray(a, "f"), b)


def test_expansion_lowers_for_a_gpu_only_where_the_table_and_the_shape_allow(turn_on, lower_for_cuda):
    def expansions(tokens, columns=160, feature_major=False):
        _, pattern, x, values, dy = operands(tokens, columns)
        arrays = (x.T, values, dy.T) if feature_major else (x, values, dy)
        return lower_for_cuda(functools.partial(both_passes, pattern, feature_major), *arrays).count('"csr_expand"')

    assert expansions(21) == 0
    turn_on()
    assert [expansions(21), expansions(21, feature_major=True), expansions(41), expansions(21, 161)] == [2, 2, 0, 0]


@pytest.mark.parametrize(("stored", "want"), [([1, 1], 0), ([6, 6], 4), ([9, 9], 8), ([1, 9], 0)])
def test_the_tuner_turns_it_on_only_up_to_where_it_always_won(stored, want):
    search = runpy.run_path(str(Path(__file__).parents[2] / "kernels" / "tune_csr.py"))["_best_expansion"]
    tuner = search.__globals__
    tuner["time_jobs"] = lambda jobs: [*stored, 20, 20, 5, 8, 7, 30][: len(jobs)]
    assert search(tuner["Options"](sides=(32,), tokens=(8, 4))) == {"up_to_tokens": want, **tuner["EXPANSIONS"][1]}
