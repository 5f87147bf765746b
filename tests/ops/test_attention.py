"""jsparse's own attention kernels, against dense autodiff in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.kernels import dispatch
from jsparse.kernels.mosaic import attention as kernels
from jsparse.ops import attention
from tests.ops.helpers import skip_without_mosaic

pytestmark = pytest.mark.usefixtures("quick_mosaic_interpreter")


@pytest.fixture(autouse=True)
def _hopper_or_no_card():
    skip_without_mosaic()


def reach_of(batch, tokens, longest, window):
    """Records of random lengths up to `longest`, some of one token."""
    rng = np.random.default_rng(0)
    rows = [[np.arange(n) for n in rng.choice([1, *rng.integers(1, longest, 4)], tokens)] for _ in range(batch)]
    places = np.stack([np.concatenate(row)[:tokens] for row in rows]) if longest < tokens else np.arange(tokens)
    return np.broadcast_to(np.minimum(places, window - 1), (batch, tokens))


def both_passes(function, *operands, g):
    y, pull_back = jax.vjp(function, *operands)
    return y, *pull_back(g)


def in_float64(operands, g, reach, scale):
    back = np.subtract.outer(*[np.arange(reach.shape[1])] * 2)
    seen = (back >= 0) & (back <= reach[:, None, :, None])

    def attend(q, k, v, sinks=None):
        k, v = (jnp.repeat(part, q.shape[2] // part.shape[2], axis=2) for part in (k, v))
        scores = jnp.where(seen, scale * jnp.einsum("bthd,bshd->bhts", q, k), -jnp.inf)
        if sinks is not None:
            scores = jnp.append(scores, jnp.broadcast_to(sinks[:, None, None], (*scores.shape[:3], 1)), axis=3)
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores)[..., : v.shape[1]], v)

    with jax.enable_x64():
        return jax.device_get(
            jax.jit(lambda *a: both_passes(attend, *a[:-1], g=a[-1]))(*map(np.float64, (*operands, g)))
        )


@pytest.mark.parametrize(
    ("batch", "tokens", "heads", "shared", "size", "longest", "window"),
    [
        (1, 192, 2, 1, 64, 192, 192),
        (2, 200, 1, 1, 128, 150, 100),
        *(
            pytest.param(*case, marks=pytest.mark.gpu)
            for case in [
                (4, 1024, 16, 4, 64, 1024, 1024),
                (6, 1024, 16, 16, 128, 500, 1024),
                (3, 777, 9, 3, 64, 300, 1024),
                (2, 2048, 8, 2, 128, 2048, 200),
                (5, 1, 2, 1, 64, 2, 1),
            ]
        ),
    ],
)
def test_each_query_sees_its_record_within_its_window(monkeypatch, batch, tokens, heads, shared, size, longest, window):
    if dispatch.interpreted():  # So that small batches go in sections too.
        monkeypatch.setattr(kernels, "_SECTION", 1)
    rng, reach = np.random.default_rng(1), reach_of(batch, tokens, longest, window)
    *operands, g = (
        rng.normal(size=(batch, tokens, n, size)).astype(jnp.bfloat16) for n in (heads, shared, shared, heads)
    )
    run = jax.jit(lambda *a: both_passes(lambda *qkv: attention.attend(*qkv, reach, 0.2), *a[:3], g=a[3]))
    found = jax.device_get(run(*operands, g))
    for got, want in zip(found, in_float64(operands, g, reach, 0.2), strict=True):
        assert np.linalg.norm(np.float64(got) - want) <= 0.01 * np.linalg.norm(want) + 1e-3
        assert np.abs(np.float64(got) - want).max() <= 0.03 * np.abs(want).max() + 1e-4
    for _ in range(0 if dispatch.interpreted() else 3):
        jax.tree.map(np.testing.assert_array_equal, run(*operands, g), found)


def test_a_model_gives_the_kernels_its_records_its_window_and_its_scale():
    config = GPTConfig(23, 40, 1, 1, 64, dropout=0, use_rope=True, sliding_window=9, attention_scale=2.0)
    tokens, ids = np.random.default_rng(0).integers(23, size=(1, 40)), np.repeat([[0, 1]], [13, 27], axis=1)
    forward = jax.jit(lambda model: model(tokens, segment_ids=ids))
    own, exact = (
        GPT(config, dtype=d, implementation=i, rngs=nnx.Rngs(0))
        for d, i in (("bfloat16", "mosaic"), ("float32", "xla"))
    )
    assert "name=attention" in str(forward.trace(own).jaxpr)
    np.testing.assert_allclose(np.float32(forward(own)), forward(exact), atol=0.04)


@pytest.mark.parametrize(
    ("size", "tokens", "dtype", "taken"),
    [
        (64, 100, "bfloat16", True),
        (128, 8192, "bfloat16", True),
        (128, 8256, "bfloat16", False),
        (96, 64, "bfloat16", False),
        (64, 64, "float32", False),
    ],
)
def test_an_h100_takes_the_kernels_where_they_fit_and_are_faster(lower_for_cuda, size, tokens, dtype, taken):
    model = nnx.eval_shape(lambda: GPT(GPTConfig(23, tokens, 1, 1, size, dropout=0), dtype=dtype, rngs=nnx.Rngs(0)))
    program = lower_for_cuda(nnx.grad(lambda model, ids: model.loss(ids, ids)), model, np.zeros((1, tokens), "int32"))
    assert ("key_gradients" in program) == taken


def test_a_sink_takes_its_share_of_the_softmax():
    rng, reach, sinks = np.random.default_rng(1), reach_of(2, 50, 50, 9), jnp.array([2.0, -0.5])
    q, k, v, g = (jnp.asarray(rng.normal(size=(2, 50, heads, 64)), jnp.bfloat16) for heads in (2, 1, 1, 2))

    def attend(q, k, v, sinks):
        return attention.attend(q, k, v, reach, 0.125, sinks)

    found = jax.jit(lambda *operands: both_passes(attend, *operands, g=g))(q, k, v, sinks)
    for got, want in zip(found, in_float64((q, k, v, sinks), g, reach, 0.125), strict=True):
        assert np.linalg.norm(np.float64(got) - want) < 0.02 * np.linalg.norm(want)
