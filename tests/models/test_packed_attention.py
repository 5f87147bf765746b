"""The two ways in which cuDNN keeps packed sequences apart: its ragged layout, and a mask."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.config.methods import Full
from jsparse.config.training import Execution, Optimizer
from jsparse.kernels import dispatch, ragged_attention
from jsparse.kernels.jax_private import cudnn
from jsparse.models.segments import Segments
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer

MODEL = GPTConfig(64, 512, n_layer=1, n_head=4, n_embd=256, n_kv_head=2, use_rope=True, dropout=0)


def segment_ids(*rows):
    return np.stack([np.repeat(np.arange(len(lengths)), lengths) for lengths in rows])


def attend(q, k, v, scale):
    """One sequence `[tokens, heads, size]`, in NumPy."""
    k, v = (np.repeat(part, q.shape[1] // part.shape[1], axis=1) for part in (k, v))
    weights = np.tril(np.exp(scale * np.einsum("thd,shd->hts", q, k)))
    return np.einsum("hts,shd->thd", weights / weights.sum(axis=2, keepdims=True), v)


def as_cudnn_reads(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, scale, mask_type, sliding_window_length):
    """It finds each sequence in flat memory, by the offsets that JAX makes of ours."""
    assert (mask_type, sliding_window_length) == (cudnn.MaskType.PADDING_CAUSAL, None)
    tables = jax.jit(cudnn._fix_seqlen_offsets)(q_seqlen, kv_seqlen, q_offsets, kv_offsets, q, k)
    out = np.full(q.size, np.nan, "float32")
    for length, _, q_at, kv_at in zip(*(np.ravel(table) for table in tables), strict=False):
        parts = [
            np.ravel(x)[at : at + length * x[0, 0].size].reshape(length, *x.shape[2:])
            for x, at in ((q, q_at), (k, kv_at), (v, kv_at))
        ]
        if length:
            out[q_at : q_at + parts[0].size] = attend(*parts, scale).ravel()
    return out.reshape(q.shape)


def test_the_offsets_lead_cudnn_to_each_sequence_and_its_shared_keys(monkeypatch):
    ids, rng = segment_ids([2, 4], [6], [1, 3, 2]), np.random.default_rng(0)
    q, k, v = (rng.standard_normal((3, 6, heads, 8), "float32") for heads in (4, 2, 2))
    own = [(row, ids[row] == number) for row in range(3) for number in np.unique(ids[row])]
    want = np.concatenate([attend(q[at], k[at], v[at], 8**-0.5) for at in own]).reshape(q.shape)
    monkeypatch.setattr(cudnn, "dot_product_attention", as_cudnn_reads)
    got = ragged_attention.attend(q, k, v, Segments.from_ids(ids, ids.shape, 3).offsets)
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(("card", "most", "ragged"), [("H100", 4, True), ("H100", 5, False), ("A100", 4, False)])
def test_a_packed_step_lowers_for_cuda_with_fused_attention(monkeypatch, card, most, ragged):
    """JAX lowers cuDNN's attention only for real devices, so the CPU stands in for the card."""
    execution = Execution("cpu", dtype="bfloat16", implementation="xla", data_parallel=1)
    trainer = Trainer(LanguageTask(MODEL, max_segments=most), Full(), Optimizer(), execution, batch_size=2, steps=4)
    monkeypatch.setattr(dispatch, "target", lambda: ("gpu", f"NVIDIA {card}"))
    monkeypatch.setattr("jsparse.models.attention.can_fuse", lambda *_: True)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: card == "H100")
    program = trainer.trace(None).lower(lowering_platforms=("cuda",)).as_text()
    kernel = "fmhaSoftmax" if ragged else "fmhaScaleBiasSoftmax"
    assert set(re.findall(r"__cudnn\$(\w+)", program)) == {kernel, f"{kernel}Backward"}
    assert set(re.findall(r"max_seg_per_batch\\22: (\d+)", program)) == {str(most if ragged else 1)}


@pytest.mark.gpu
@pytest.mark.parametrize("max_segments", [4, None], ids=["ragged", "masked"])
def test_fused_attention_on_packed_rows_is_close_to_float32(max_segments):
    ids = segment_ids([100, 311, 1, 100], [512], [37, 474, 1], [256, 256])
    tokens, targets = np.random.default_rng(0).integers(64, size=(2, *ids.shape), dtype="int32")

    @nnx.jit
    def gradient(model):
        return nnx.grad(lambda m: m.loss(tokens, targets, segment_ids=ids, max_segments=max_segments))(model)

    half, full = (
        GPT(MODEL, dtype=dtype, implementation="xla", rngs=nnx.Rngs(0)) for dtype in (jnp.bfloat16, jnp.float32)
    )
    ragged = max_segments and dispatch.on_hopper()
    assert ("fmhaSoftmax" if ragged else "fmhaScaleBiasSoftmax") in gradient.lower(half).compile().as_text()
    got, want = (gradient(model)["blocks"][0]["attn"]["c_attn"]["weight"][...] for model in (half, full))
    for rows in np.split(np.arange(512), [256, 384]):  # q, k and v
        assert np.linalg.norm(got[rows] - want[rows]) < 0.05 * np.linalg.norm(want[rows])
