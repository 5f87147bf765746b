import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

from jsparse.ops.activations import swiglu


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.012), ("float16", 0.003)])
def test_swiglu_and_its_gradient_hold_at_any_gate_and_at_zero(dtype, tolerance):
    rng = np.random.default_rng(0)
    gate = np.concatenate([[0, -0.0, 1e-30, -1e-20, 1e-6, -1.28, -30, -200, 200], 3 * rng.standard_normal(200)])
    gate, values, g = (a.astype(jnp.dtype(dtype)) for a in (gate, *rng.standard_normal((2, len(gate)))))
    y, pull_back = jax.vjp(jax.jit(swiglu), np.concatenate([gate, values]))
    got = np.concatenate([y, *pull_back(g)]).astype("float64")

    gate, values, g = (a.astype("float64") for a in (gate, values, g))
    silu, slope = gate * expit(gate), expit(gate) * (1 + gate * expit(-gate))
    np.testing.assert_allclose(got, np.concatenate([silu * values, g * values * slope, g * silu]), tolerance, 1e-6)
