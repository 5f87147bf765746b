"""Long rows: attention and the MLP in tiles, and inputs on the host, against the same work done whole."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.config.methods import Chunks, Full, LoRA, Window
from jsparse.config.training import Execution, Optimizer
from jsparse.kernels import dispatch
from jsparse.kernels.jax_private import cudnn
from jsparse.models import attention, recomputation
from jsparse.models.segments import Segments
from jsparse.tasks.language import LanguageTask
from jsparse.training.trainer import Trainer
from tests.training.helpers import drawn_state, make_trainer, uneven_batches

LLAMA = {"norm": "rms", "use_rope": True, "use_swiglu": True, "use_bias": False, "dropout": 0}
MUON = Optimizer(optimizer="muon", input_scaling=True)
LEAN = {"tile_mlp": True, "offload_activations": True}


def dense_attention(q, k, v, ids, window):
    back = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    mask = (ids[:, :, None] == ids[:, None]) & (back >= 0) & (back < (window or np.inf))
    k, v = (jnp.repeat(part, q.shape[2] // k.shape[2], axis=2) for part in (k, v))
    scores = jnp.where(mask[:, None], jnp.einsum("bthd,bshd->bhts", q, k) * q.shape[3] ** -0.5, -jnp.inf)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), v)


def with_gradients(attend, *operands):
    y, pull_back = jax.vjp(attend, *operands[:3])
    return y, *pull_back(operands[3])


@pytest.mark.parametrize("window", [None, 6])
def test_fused_tiles_keep_records_apart_whatever_lies_in_the_keys_that_are_skipped(monkeypatch, window):
    attend = jax.nn.dot_product_attention

    def in_place_of_cudnn(q, k, v, *, implementation, key_value_seq_lengths, **options):
        skipped = jnp.arange(k.shape[1]) >= key_value_seq_lengths[:, None]
        spoil = jax.custom_vjp(lambda x, _: x)
        spoil.defvjp(lambda x, at: (x, at), lambda at, g: (jnp.where(at[..., None, None], jnp.nan, g), None))
        return attend(q, spoil(k, skipped), spoil(v, skipped), key_value_seq_lengths=key_value_seq_lengths, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_place_of_cudnn)
    monkeypatch.setattr(attention, "LONGEST_WHOLE", 8)
    monkeypatch.setattr(attention, "FUSED_QUERY_TILE", 4)
    ids = np.stack([np.repeat(np.arange(len(row)), row) for row in ([3, 1, 13, 2], [19], [8, 4, 7])])
    arrays = [np.random.default_rng(i).standard_normal((3, 19, h, 8), "float32") for i, h in enumerate([4, 2, 2, 4])]
    others = attention.Scoring(None, None, window), Segments.from_ids(ids, ids.shape)
    got = jax.jit(lambda: with_gradients(lambda *qkv: attention._fused(*qkv, *others), *arrays))()
    want = jax.jit(lambda: with_gradients(lambda *qkv: dense_attention(*qkv, ids, window), *arrays))()
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 700])
def test_cudnn_in_tiles_is_close_to_float32(window):
    ids = np.stack([np.repeat(np.arange(len(row)), row) for row in ([300, 1, 2500, 200], [3001])])
    shapes = [(2, 3001, heads, 128) for heads in (4, 2, 2, 4)]
    arrays = [jax.random.normal(jax.random.key(i), shape, jnp.bfloat16) for i, shape in enumerate(shapes)]
    others = attention.Scoring(None, None, window), Segments.from_ids(ids, ids.shape)
    got = jax.jit(lambda *all: with_gradients(lambda *qkv: attention._fused(*qkv, *others), *all))(*arrays)
    want = with_gradients(lambda *qkv: dense_attention(*qkv, ids, window), *map(jnp.float32, arrays))
    for ours, theirs in zip(got, want, strict=True):
        assert np.linalg.norm(np.float32(ours) - theirs) < 0.02 * np.linalg.norm(theirs)


def test_a_long_prompt_is_read_in_tiles_after_what_the_cache_holds(monkeypatch):
    config = GPTConfig(23, 20, 2, 2, 16, **LLAMA, sliding_window=5, full_attention_layers=(1,))
    model, tokens = GPT(config, rngs=nnx.Rngs(0)), np.random.default_rng(0).integers(23, size=(2, 17))
    want = jax.jit(lambda: model(tokens)[:, -1])()
    monkeypatch.setattr(attention, "LONGEST_WHOLE", 4)
    monkeypatch.setattr(attention, "QUERY_TILE", 4)
    got = jax.jit(lambda: model.extend(tokens[:, 3:], model.extend(tokens[:, :3], model.empty_cache(2))[1])[0])()
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_each_tile_drops_other_probabilities_and_keeps_their_mean(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 64)
    zeros, values = jnp.zeros((1, 192, 1, 192)), jnp.eye(192)[None, :, None]
    scoring, keys = attention.Scoring(None, None, None), jax.random.split(jax.random.key(0), (1, 1))
    weights = jax.jit(lambda: attention._attend_in_tiles(zeros, zeros, values, scoring, None, 0, 0.5, keys))()[0, :, 0]
    assert float(weights.sum(axis=1).mean()) == pytest.approx(1, abs=0.05)
    assert np.mean((weights[64:128, :64] > 0) == (weights[128:, :64] > 0)) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("capability", "dtype", "changes", "records"),
    [
        ("8.6", "bfloat16", {}, 4),
        ("8.6", "bfloat16", {"head_dim": 256}, None),
        ("9.0", "bfloat16", {}, 64),
        ("9.0", "float32", {"attention_dropout": 0.1}, 4),
    ],
)
def test_no_path_has_an_array_of_tokens_by_tokens(monkeypatch, capability, dtype, changes, records):
    model = dataclasses.replace(GPTConfig(64, 3072, 1, 2, 32, **LLAMA), **changes)
    execution = Execution("cpu", dtype=dtype, implementation="xla", data_parallel=1)
    trainer = Trainer(LanguageTask(model, max_segments=records), Full(), Optimizer(), execution, batch_size=1, steps=4)
    monkeypatch.setenv("JSPARSE_COMPUTE_CAPABILITY", capability)
    monkeypatch.setattr(dispatch, "target", lambda: ("gpu", "NVIDIA H100"))
    monkeypatch.setattr(attention, "can_fuse", attention.suits_cudnn)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: capability == "9.0")
    program = trainer.trace(None).lower(lowering_platforms=("cuda",)).as_text()
    sizes = [np.prod([*map(int, shape.split("x"))]) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", program))]
    assert max(sizes) < 3072**2
    assert ("fmhaScaleBiasSoftmaxBackward" in program) == (not changes)


def test_a_capability_that_is_no_version_is_refused(monkeypatch):
    monkeypatch.setenv("JSPARSE_COMPUTE_CAPABILITY", "sm_86")
    with pytest.raises(ValueError, match=r"JSPARSE_COMPUTE_CAPABILITY is 'sm_86'.*such as 8\.6"):
        dispatch.on_hopper()


@pytest.mark.parametrize(
    ("method", "optimizer", "changes", "options"),
    [
        (Window(0.5), MUON, {"norm_placement": "sandwich"}, {"quick_start": True, "resting_precision": "fp8"}),
        (LoRA(2), MUON, {"n_layer": 1, "dropout": 0.1}, {"data_parallel": 2, "tensor_parallel": 2}),
        (Chunks(chunk_size=8, warmup_steps=0, anneal_steps=0), None, {"n_layer": 1, "parallel_residual": True}, {}),
        (Window(0.5), MUON, {"n_layer": 1, "n_experts": 4, "active_experts": 2}, {}),
    ],
    ids=["stacked window", "sharded lora", "chunks", "experts"],
)
def test_tiles_and_inputs_on_the_host_give_the_same_gradient(monkeypatch, method, optimizer, changes, options):
    monkeypatch.setattr("jsparse.training.trainer._LEAST_FOLDED", 1)
    monkeypatch.setattr(recomputation, "MLP_TILE", 5)
    model = dataclasses.replace(GPTConfig(23, 7, 2, 2, 16, **LLAMA, swiglu_intermediate_size=32), **changes)
    whole, lean = (make_trainer(model, method, optimizer, device="cpu", **options, **own) for own in ({}, LEAN))
    batch, rng = uneven_batches(model, [7, 3, 5, 6])(0), np.random.default_rng(0)

    def filled(leaf):
        if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        return jnp.asarray(rng.uniform(0.1, 0.4, leaf.shape) * rng.choice([-1, 1], leaf.shape), leaf.dtype)

    state = drawn_state(whole, model) if isinstance(method, Chunks) else jax.tree.map(filled, whole.abstract_state)

    def gradient(trainer):
        def norms(state, batch):
            found = trainer.method.gradient(state, batch, trainer.method.variant(0))
            return found.loss, found.squared_norm, found.extra, None if trainer.mesh.size > 1 else found.grads

        return trainer.compiler.jit(norms, (trainer.placement.specs(state), jax.P("data")), jax.P())

    traced = gradient(lean).trace(state, batch)
    assert "<host>" in str(traced.jaxpr)
    got, want = traced.lower().compile()(state, batch), gradient(whole)(state, batch)
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert np.linalg.norm(np.float32(ours) - np.float32(theirs)) <= 1e-3 * np.linalg.norm(np.float32(theirs))
