import jax
import jax.numpy as jnp
import numpy as np

from jsparse.ops.norm import norm_and_bypass
from tests.ops.helpers import on_each_backend


def plain(x, weight, bias):
    centred = x if bias is None else x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-3) * weight + (0 if bias is None else bias), x


def values_and_gradients(function, operands, cotangents):
    values, pull_back = jax.vjp(function, *operands)
    return values, pull_back(cotangents)


@on_each_backend(
    "shape centred dtype",
    [((3, 49, 147), True, "float32"), ((27, 768), True, "bfloat16"), ((1, 5, 3, 16), False, "float32")],
    gpu_only=[((2200, 768), True, "bfloat16")],
)
def test_values_and_gradients_match_autodiff_in_float64(monkeypatch, implementation, shape, centred, dtype):
    if implementation == "triton":  # So that a few rows give each program several turns, the last of them not full.
        monkeypatch.setattr("jsparse.kernels.triton.norm._WARPS_IN_ALL", 24)
    rng = np.random.default_rng(0)
    x, g, bypass = (rng.normal(0.5, 1, shape).astype(jnp.dtype(dtype)) for _ in range(3))
    weight, bias = rng.standard_normal((2, shape[-1]), "float32")
    arguments = (x, weight, bias if centred else None), (g, bypass)
    run = jax.jit(values_and_gradients, static_argnums=0)
    got = run(lambda *operands: norm_and_bypass(*operands, eps=1e-3, implementation=implementation), *arguments)
    with jax.enable_x64():
        want = jax.device_get(run(plain, *jax.tree.map(lambda array: array.astype("float64"), arguments)))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        tolerance = 1e-5 if a.dtype == "float32" else 5e-3
        assert np.linalg.norm(np.asarray(a, "float64") - b) < tolerance * np.linalg.norm(b)
