import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import expit, softmax

from jsparse import GPT, GPTConfig, Selection, apply_sparse_updates, chunk_layout, sparse_value_and_grad
from jsparse.models.attention import Attention
from jsparse.models.dropout import dropout
from jsparse.models.optional_blocks import ConvolutionGate, SlotMemory, SparseAutoencoder
from jsparse.names import named_leaves, replace_leaves
from jsparse.parallel.axis import SINGLE

BASE = GPTConfig(vocab_size=23, block_size=8, n_layer=1, n_head=4, n_embd=16, dropout=0)
OPTIONS = {
    "plain": {},
    "llama": {"use_rope": True, "use_swiglu": True, "swiglu_intermediate_size": 24, "n_kv_head": 2, "norm": "rms"},
    "tied": {"weight_tying": True, "use_qk_norm": True, "use_bridge": True},
    "no_bias": {"use_bias": False, "use_head_bias": False, "gelu": "tanh", "sae_k": 5},
    "remembering": {"causal_window_size": 3, "ntm_memory_slots": 3},
}
TOKENS, TARGETS = np.random.default_rng(0).integers(23, size=(2, 2, 8), dtype="int32")


def with_random_weights(build):
    """Drawn by NumPy, which compiles nothing, and far enough from the initial ones that norms and biases matter."""
    graph, params = nnx.split(nnx.eval_shape(lambda: build(nnx.Rngs(0))))
    rng = np.random.default_rng(1)
    leaves = {name: 0.4 * rng.standard_normal(leaf.shape, "float32") for name, leaf in named_leaves(params).items()}
    return nnx.merge(graph, replace_leaves(params, jax.device_put(leaves))), leaves


def gpt(dtype="float32", **options):
    return with_random_weights(lambda rngs: GPT(dataclasses.replace(BASE, **options), dtype=dtype, rngs=rngs))[0]


@pytest.mark.parametrize("option", OPTIONS)
def test_no_position_sees_the_future_and_the_cache_gives_the_full_pass(option):
    model = gpt(**OPTIONS[option])
    forward, extend = nnx.jit(lambda m, tokens: m(tokens)), nnx.jit(GPT.extend)
    logits, changed = forward(model, TOKENS), forward(model, np.where(np.arange(8) == 5, (TOKENS + 1) % 23, TOKENS))
    chex.assert_shape(logits, (2, 8, 23))
    chex.assert_trees_all_equal(logits[:, :5], changed[:, :5])
    assert np.abs(logits - changed)[:, 5:].max(axis=2).min() > 1e-6

    cache = model.empty_cache(2)
    for start, stop in [(0, 5), (5, 6), (6, 7), (7, 8)]:
        last, cache = extend(model, TOKENS[:, start:stop], cache)
        chex.assert_trees_all_close(last, logits[:, stop - 1], atol=1e-5)


@pytest.mark.parametrize("option", OPTIONS)
def test_every_parameter_learns_and_the_sparse_gradient_is_the_masked_dense_one(option):
    graph, params = nnx.split(gpt(**OPTIONS[option]))
    layout = chunk_layout(nnx.merge(graph, params), 8)
    active = np.arange(layout.n_chunks) % 2 == 0

    def from_logits(params):
        return -jnp.take_along_axis(jax.nn.log_softmax(nnx.merge(graph, params)(TOKENS)), TARGETS[..., None], 2).sum()

    @jax.jit
    def both(params):
        selection = Selection.from_mask(layout, active)
        _, grads = sparse_value_and_grad(GPT.loss)(nnx.merge(graph, params), selection, TOKENS, TARGETS)
        return apply_sparse_updates(jax.tree.map(jnp.zeros_like, params), grads, selection), jax.grad(from_logits)(
            params
        )

    got, want = map(named_leaves, jax.device_get(both(params)))
    assert [name for name, grad in want.items() if np.abs(grad).max() < 1e-6] == []
    for layer, mask in zip(layout.layers, np.split(active, layout.offsets[1:-1]), strict=True):
        want |= {name: (want[name].T * np.repeat(mask, 8)).T for name in layer.names}
    chex.assert_trees_all_close(got, want, rtol=1e-3, atol=2e-5)


def convolution_by_hand(w, x):
    for t in range(len(x)):
        c = sum(w["kernel"][:, k] * x[t - k] for k in range(3) if t >= k)
        yield x[t] * expit(w["gate.weight"] @ c)


def autoencoder_by_hand(w, x):
    for row in x:
        z = w["encode.weight"] @ row
        z[np.argsort(np.abs(z))[:-3]] = 0
        yield w["decode.weight"] @ z


def memory_by_hand(w, x):
    memory = w["initial"]
    for row in x:
        a = softmax(w["read.weight"] @ row)
        h = row + a @ memory
        memory = memory * (1 - np.outer(a, expit(w["erase.weight"] @ h))) + np.outer(a, np.tanh(w["write.weight"] @ h))
        yield h


@pytest.mark.parametrize(
    ("block", "by_hand"),
    [(ConvolutionGate, convolution_by_hand), (SparseAutoencoder, autoencoder_by_hand), (SlotMemory, memory_by_hand)],
)
def test_optional_blocks_follow_their_equations(block, by_hand):
    layer, weights = with_random_weights(lambda rngs: block(8, 3, rngs=rngs))
    x = np.random.default_rng(2).standard_normal((2, 7, 8), "float32")
    got = nnx.jit(lambda layer, x: layer(x, layer.start(2, x.dtype))[0])(layer, x)
    chex.assert_trees_all_close(got, np.array([list(by_hand(weights, one.astype("float64"))) for one in x]), atol=1e-5)


def test_grouped_rotary_normalised_attention_follows_its_equations():
    config = dataclasses.replace(BASE, n_kv_head=2, use_rope=True, rope_theta=100, use_qk_norm=True)
    layer, w = with_random_weights(lambda rngs: Attention(config, axis=SINGLE, rngs=rngs))
    x = np.random.default_rng(2).standard_normal((6, 16), "float32")
    q, k, v = (p.reshape(6, -1, 4) for p in np.split(x @ w["c_attn.weight"].T + w["c_attn.bias"], [16, 24], axis=1))

    def as_turned_pairs(heads, scale):
        heads = heads / np.sqrt(np.mean(heads**2, axis=-1, keepdims=True) + 1e-5) * scale
        return (heads[..., :2] + 1j * heads[..., 2:]) * np.exp(1j * np.arange(6)[:, None, None] * [1, 0.1])

    q, k = as_turned_pairs(q, w["q_norm.weight"]), as_turned_pairs(k, w["k_norm.weight"])
    mixed = [
        [softmax((k[: t + 1, h // 2].conj() @ q[t, h]).real / 2) @ v[: t + 1, h // 2] for h in range(4)]
        for t in range(6)
    ]
    want = np.reshape(mixed, (6, 16)) @ w["c_proj.weight"].T + w["c_proj.bias"]
    got = nnx.jit(lambda layer, x: layer(x, jnp.arange(6), None, None)[0])(layer, x[None])
    chex.assert_trees_all_close(got[0], want, atol=1e-5)


def test_weights_start_as_pytorchs_do_and_padding_starts_at_zero():
    config = dataclasses.replace(BASE, n_embd=64, vocab_size=200)
    leaves = jax.device_get(jax.jit(lambda: named_leaves(nnx.state(GPT(config, rngs=nnx.Rngs(0)))))())
    assert leaves["tok_emb.weight"][:200].std() == pytest.approx(1, rel=0.05)
    for name, fan_in in [("blocks.0.mlp.c_proj.weight", 256), ("blocks.0.mlp.c_fc.bias", 64), ("lm_head.weight", 64)]:
        assert 0.95 < np.abs(leaves[name]).max() * fan_in**0.5 <= 1
    assert not any(leaves[name][200:].any() for name in ("tok_emb.weight", "lm_head.weight", "lm_head.bias"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"full_attention_layers": (0,)}, "no effect without `sliding_window`"),
        ({"use_rope": True, "no_rope_layers": (1,)}, "`no_rope_layers` holds 1"),
        ({"use_rope": True, "rope_fraction": 0.25}, "times `rope_fraction` is 1"),
        ({"use_rope": True, "rope_scaling": "yarn"}, "`rope_original_positions` goes with"),
        ({"logit_softcap": 0}, "`logit_softcap` must be above 0"),
    ],
)
def test_settings_that_do_not_go_together_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(BASE, **options)


def test_dropout_keeps_the_mean_and_an_examples_mask_is_its_own():
    keys, x = jax.random.split(jax.random.key(0), 4), jnp.ones((4, 5000))
    dropped = dropout(x, 0.1, keys)
    assert np.mean(dropped == 0) == pytest.approx(0.1, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    chex.assert_trees_all_equal(dropout(x[2:], 0.1, keys[2:]), dropped[2:])


@pytest.mark.parametrize("option", ["dropout", "attention_dropout"])
def test_each_dropout_acts_only_with_keys(option):
    forward, keys = nnx.jit(lambda m, keys: m(TOKENS, dropout_keys=keys)), jax.random.split(jax.random.key(0), 2)
    model, plain = gpt(**{option: 0.5}), forward(gpt(), keys)
    chex.assert_trees_all_close(forward(model, None), plain, atol=1e-6)
    assert np.abs(forward(model, keys) - plain).max() > 0.01


@pytest.mark.parametrize("segment_ids", [None, np.array([[0, 0, 1, 1, 1, 1, 2], [0, 1, 1, 1, 2, 2, 2]])])
def test_fused_attention_gets_an_even_length_and_gives_the_same_logits(monkeypatch, segment_ids):
    model, tokens, lengths, attend = gpt(), np.arange(14).reshape(2, 7), [], jax.nn.dot_product_attention
    want = jax.jit(lambda: model(tokens, segment_ids=segment_ids))()

    def in_place_of_cudnn(q, k, v, *, implementation, **options):
        lengths.append(q.shape[1])
        return attend(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", in_place_of_cudnn)
    monkeypatch.setattr("jsparse.models.attention.can_fuse", lambda *sizes: True)
    np.testing.assert_allclose(jax.jit(lambda: model(tokens, segment_ids=segment_ids))(), want, atol=1e-5)
    assert set(lengths) == {8}


@pytest.mark.parametrize(
    "options", [{"causal_window_size": 3, "ntm_memory_slots": 3, "sae_k": 5}, {"n_kv_head": 2, "use_rope": True}]
)
def test_packed_rows_give_the_loss_and_gradient_of_their_sequences_apart(options):
    model, segment_ids = gpt(**options), np.array([[4, 4, 4, 1, 4, 4, 4, 4], [0, 0, 0, 0, 0, 0, 2, 2]])
    tokens, targets = np.zeros((5, 8), "int32"), np.full((5, 8), -1, "int32")
    for i, (row, start, stop) in enumerate([(0, 0, 3), (0, 3, 4), (0, 4, 8), (1, 0, 6), (1, 6, 8)]):
        tokens[i, : stop - start], targets[i, : stop - start] = TOKENS[row, start:stop], TARGETS[row, start:stop]
    packed = nnx.jit(nnx.value_and_grad(lambda m: m.loss(TOKENS, TARGETS, segment_ids=segment_ids, remat=True)))(model)
    apart = nnx.jit(nnx.value_and_grad(lambda m: m.loss(tokens, targets)))(model)
    chex.assert_trees_all_close(packed, apart, rtol=1e-4, atol=1e-4)
    with pytest.raises(ValueError, match=r"segment_ids must be integers \[2, 8\]"):
        model(TOKENS, segment_ids=segment_ids[0])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"n_kv_head": 2, "use_rope": True}])
def test_bfloat16_with_fused_attention_is_close_to_float32(options):
    tokens, targets = np.random.default_rng(0).integers(23, size=(2, 4, 37), dtype="int32")
    sizes = {"n_embd": 64, "block_size": 37} | options
    gradient = nnx.jit(nnx.grad(lambda m: m.loss(tokens, targets)))
    half, full = gpt("bfloat16", **sizes), gpt(**sizes)
    assert "cudnn" in gradient.lower(half).as_text()
    got, want = (np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient(m))]) for m in (half, full))
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


@pytest.mark.parametrize("tokens", [np.zeros((1, 9), int), np.zeros(4, int), np.zeros((1, 4)), np.full((1, 4), 23)])
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(ValueError, match="tokens must"):
        gpt()(tokens)
