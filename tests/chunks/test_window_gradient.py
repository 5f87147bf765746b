"""The column window's places and its gradient, for layers of any width."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import jaxprs_in_params

from jsparse.layers.window import ColumnWindow, window_starts, window_value_and_grad
from jsparse.models.mlp import MLP
from jsparse.names import named_leaves, replace_leaves

NAMES = "layers.0.weight", "layers.1.weight"
WINDOWS, STARTS = (
    dict(zip(NAMES, [ColumnWindow(20, 5), ColumnWindow(28, 7)], strict=True)),
    dict.fromkeys(NAMES, np.int32(1)),
)


def random_mlp(widths, rng, activation=jnp.tanh):
    graph, state = nnx.split(nnx.eval_shape(lambda: MLP(widths, activation=activation, rngs=nnx.Rngs(0))))
    weights = {name: np.float32(0.3 * rng.normal(size=leaf.shape)) for name, leaf in named_leaves(state).items()}
    return weights, lambda weights: nnx.merge(graph, replace_leaves(state, weights))


def dense_gradient(weights, x):
    """Of the sum of the output's squares, by hand in float64."""
    w0, b0, w1, b1 = (np.float64(weights[f"layers.{i}.{part}"]) for i in (0, 1) for part in ("weight", "bias"))
    x = np.float64(x).reshape(-1, x.shape[-1])
    hidden = np.tanh(x @ w0.T + b0)
    g1 = 2 * (hidden @ w1.T + b1)
    g0 = g1 @ w1 * (1 - hidden**2)
    return {NAMES[0]: g0.T @ x, NAMES[1]: g1.T @ hidden, "layers.0.bias": g0.sum(0), "layers.1.bias": g1.sum(0)}


def test_a_window_is_near_its_share_and_gets_round_all_columns_in_the_fewest_turns():
    spans = [*range(1, 40), 576, 688, 1000, 2048, 4736]
    for span, groups, fraction in itertools.product(spans, (1, 3, 8), (1, 0.7, 1 / 3, 0.25, 0.16667, 0.1, 0.08333)):
        window = ColumnWindow.of(span * groups, fraction, groups)
        assert abs(window.width - fraction * span) <= max(1, 0.03 * fraction * span)
        assert window.turns <= math.ceil(1 / fraction - 0.001)


@pytest.mark.parametrize("width", [1, 4, 5, 12])
def test_from_any_place_a_round_of_turns_meets_every_column(width):
    window = ColumnWindow(12, width)
    for first in range(window.turns):
        starts = [int(window_starts({"w": window}, np.int32([first + i]))["w"]) for i in range(window.turns)]
        assert {column for start in starts for column in range(start, start + width)} == set(range(12))


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_is_the_windows_slice_of_the_dense_one_at_every_place(seed):
    rng = np.random.default_rng(seed)
    groups, spans = rng.integers(1, 4, 2).tolist(), rng.integers(1, 24, 2).tolist()
    widths = [groups[0] * spans[0], groups[1] * spans[1], int(rng.integers(1, 9))]
    windows = {
        n: ColumnWindow.of(width, rng.uniform(0.05, 1), g) for n, width, g in zip(NAMES, widths, groups, strict=False)
    }
    (weights, build), x = random_mlp(widths, rng), np.float32(rng.normal(size=(2, 3, widths[0])[seed % 3 :]))
    forward, want = nnx.remat(MLP.__call__) if seed % 2 else MLP.__call__, dense_gradient(weights, x)

    @jax.jit
    def gradient(weights, starts):
        return window_value_and_grad(lambda model: jnp.sum(forward(model, x) ** 2), build(weights), windows, starts)[1]

    for start in range(max(spans)):
        starts = {name: min(start, window.span - window.width) for name, window in windows.items()}
        got = gradient(weights, starts)
        assert got.keys() == want.keys()
        for name, dense in want.items():
            if window := windows.get(name):
                place = np.arange(dense.shape[1]) % window.span - starts[name]
                dense = dense[:, (place >= 0) & (place < window.width)]
            np.testing.assert_allclose(got[name], dense, rtol=1e-4, atol=1e-5)


def product_shapes(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            yield tuple(sorted(equation.outvars[0].aval.shape))
        for inner in jaxprs_in_params(equation.params):
            yield from product_shapes(inner)


def windowed_gradient(model, x):
    return window_value_and_grad(lambda tapped: tapped(x).sum(), model, WINDOWS, STARTS)


def test_no_product_has_the_shape_of_a_whole_weight():
    weights, build = random_mlp([20, 28, 12], np.random.default_rng(0))
    program = jax.make_jaxpr(lambda weights, x: windowed_gradient(build(weights), x))(weights, np.ones((3, 20)))
    assert {shape for shape in product_shapes(program.jaxpr) if 3 not in shape} == {(5, 28), (7, 12)}


def test_only_the_windows_columns_of_an_input_are_kept_for_the_backward_pass(monkeypatch):
    (weights, build), kept, vjp = random_mlp([20, 28, 12], np.random.default_rng(0), jnp.negative), set(), jax.vjp

    def recording(*args, **kwargs):
        result = vjp(*args, **kwargs)
        kept.update(leaf.shape for leaf in jax.tree.leaves(result[1]) if np.any(leaf))  # Zeros are not stored.
        return result

    monkeypatch.setattr(jax, "vjp", recording)
    windowed_gradient(build(weights), jnp.ones((3, 20)))
    assert {shape for shape in kept if shape[:1] == (3,)} == {(3, 5), (3, 7)}
