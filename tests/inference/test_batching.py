"""Generation in the slots of a cache, against the plain forward pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jsparse import GPT, GPTConfig
from jsparse.inference import batching, decoder
from jsparse.inference.batching import generate
from jsparse.models.attention import Scoring
from jsparse.models.sampling import Sampler
from jsparse.models.slots import Slots

SMALL = {"vocab_size": 23, "block_size": 8, "n_layer": 1, "n_head": 2, "n_embd": 16}
EVERY_OPTION = {"n_kv_head": 1, "norm": "rms", "causal_window_size": 3, "sae_k": 8, "ntm_memory_slots": 2} | {
    f"use_{name}": True for name in ("rope", "swiglu", "qk_norm", "bridge")
}


def build(**options):
    return nnx.jit(lambda: GPT(GPTConfig(**SMALL | options), dtype="float32", rngs=nnx.Rngs(1)))()


@nnx.jit
def forward(model, tokens):
    return model(tokens)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Touchy(Sampler):
    """A small error in the logits changes its choice, as it would seldom change the likeliest."""

    def __call__(self, logits, key=None):
        return (300 * logits[..., 0]).astype(jnp.int32) % 23


@pytest.fixture
def started(monkeypatch):
    """The decoders whose cache was made. A block has three tokens."""
    decoders, start = [], decoder.Decoder.start
    monkeypatch.setattr(decoder, "BLOCK", 3)
    monkeypatch.setattr(decoder.Decoder, "start", lambda self: decoders.append(self) or start(self))
    return decoders


@pytest.mark.parametrize("options", [{}, EVERY_OPTION])
def test_each_text_equals_the_full_forward_pass_in_a_used_slot_and_past_the_context(options, started):
    model, prompts = build(**options), [[3, 1, 4, 1], [5], list(range(11)), [2, 7], [9] * 7]
    write = functools.partial(generate, model, prompts, Sampler(0.0), [0] * 5, max_new_tokens=14, batch_size=2)
    rows = write()
    for prompt, written in zip(prompts, rows, strict=True):
        seen, expected = prompt[-8:], []
        for _ in range(14):
            expected.append(int(forward(model, np.array([seen + [0] * (8 - len(seen))]))[0, len(seen) - 1].argmax()))
            seen = [*seen, expected[-1]][-4 if len(seen) == 8 else 0 :]
        assert written == expected
    assert len(set(rows[0])) > 2
    stop = rows[0][3]
    assert write(stop_ids=[stop]) == [row[: [*row, stop].index(stop)] for row in rows]
    assert [each.slots for each in started] == [2, 2]


def test_a_recurrent_layer_remembers_just_its_own_text_and_a_borrower_reads_its_lenders_slot(started):
    sizes = {"linear_key_heads": 1, "linear_value_heads": 2, "linear_key_dim": 4, "linear_value_dim": 4}
    model = build(n_layer=3, block_size=16, linear_attention_layers=[0], shared_kv_layers=1, **sizes)
    rng = np.random.default_rng(0)
    prompts = [rng.integers(23, size=1 + number % 11).tolist() for number in range(24)]
    rows = generate(model, prompts, Touchy(), [0] * 24, max_new_tokens=4, batch_size=16)
    for prompt, written in zip(prompts, rows, strict=True):
        logits = forward(model, np.array([[*prompt, *written, *[0] * (12 - len(prompt))]]))[0]
        assert written == Touchy()(logits[len(prompt) - 1 : len(prompt) + 3]).tolist()
    assert [each.slots for each in started] == [16]


def test_a_token_is_drawn_with_the_key_of_its_seed_and_its_count_in_any_slot(started):
    model, sampler, seed = build(), Sampler(2.0, top_p=0.9), 2**31 + 5
    prompts, heard = [[3, 1], [7], [4, 4, 4], [3, 1]], []
    write = functools.partial(generate, model, prompts, sampler, [seed, 1, 2, seed], max_new_tokens=6, batch_size=2)
    written, *_, again = write()
    logits = forward(model, np.array([[3, 1, *written]]))[0, 1:-1]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), jnp.arange(6))
    assert written == again == jax.jit(jax.vmap(sampler))(logits, keys).tolist()
    write(on_token=lambda rows: heard.append(list(rows[0])))
    assert heard[:6] == [written[:count] for count in range(1, 7)]


def test_an_id_that_pads_the_vocabulary_is_never_drawn(started):
    model = build()
    model.lm_head.bias[...] = jnp.where(jnp.arange(128) < 23, 0.0, 100.0)
    drawn = generate(model, [list(range(20))] * 2, Sampler(5.0), [0, 1], max_new_tokens=200)
    assert {*drawn[0], *drawn[1]} == set(range(23))


def test_the_cache_grows_with_the_text_and_a_long_prompt_goes_in_pieces(monkeypatch, started):
    monkeypatch.setattr(batching, "_SHORTEST_SLOT", 4)
    monkeypatch.setattr(batching, "_MOST_ROOM", 1)
    model, prompts = build(use_rope=True), [[3, 1, 4, 1, 5, 9, 2], [6, 5]]
    model.config = dataclasses.replace(model.config, block_size=2**31 - 1)  # That cache would not fit in memory.
    rows = generate(model, prompts, Touchy(), [0, 0], max_new_tokens=8)
    expected = Touchy()(forward(model, np.array([prompts[0] + rows[0], prompts[1] + rows[1] + [0] * 5])))
    assert rows == [expected[0, 6:14].tolist(), expected[1, 1:9].tolist()]
    assert len(set(rows[0])) > 2
    assert len(started) == 2


@pytest.mark.parametrize("window", [None, 5])
def test_decoding_reads_no_block_that_is_empty_or_behind_the_window(window):
    random, slots, positions = np.random.default_rng(0), np.array([2, 3, 0]), np.array([[13], [9], [2]])
    q, (k, v) = random.normal(size=(3, 1, 4, 8)), random.normal(size=(2, 3, 20, 2, 8))
    expected = [
        jax.nn.dot_product_attention(q[row], *(part[slot, :end][-(window or end) :] for part in (k, v)))
        for row, slot, end in [(0, 2, 14), (2, 0, 3)]
    ]
    v[1], v[2, 16:], v[0, 4:], v[2, : 8 if window else 0] = np.nan, np.nan, np.nan, np.nan
    cache = Slots(k.reshape(3, 5, 4, 2, 8), v.reshape(3, 5, 4, 2, 8), slots)
    y = jax.jit(Slots.attend, static_argnums=3)(cache, q, positions, Scoring(None, None, window))
    np.testing.assert_allclose(y[::2], expected, atol=1e-5)


def test_the_batch_is_the_largest_that_fits_and_takes_little_beside_the_weights_and_the_cache(monkeypatch):
    config = GPTConfig(vocab_size=23, block_size=512, n_layer=4, n_head=1, n_embd=32)
    model = nnx.eval_shape(lambda: GPT(config, dtype="float32", rngs=nnx.Rngs(1)))
    model, slot_bytes = jax.tree.map(lambda a: jax.device_put(np.zeros(a.shape, a.dtype)), model), 4 * 2 * 512 * 32 * 4
    monkeypatch.setattr(batching, "_free_bytes", lambda *_: 15 * slot_bytes)
    chosen = batching._decoder_that_fits(model, Sampler(), np.zeros(23, bool), 32, 512)
    assert chosen.slots == 8
    assert 8 * slot_bytes < chosen.needed_bytes() < 1.15 * 8 * slot_bytes


@pytest.mark.slow
def test_one_text_in_bfloat16_is_written_as_in_a_batch():
    model = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), build(**EVERY_OPTION))
    model.dtype = jnp.dtype(jnp.bfloat16)
    write = functools.partial(generate, model, [[3, 1], [7]], Sampler(), [0, 1], max_new_tokens=5)
    assert write(batch_size=1) == write()


def test_a_batch_that_runs_out_of_memory_goes_on_with_fewer_slots(monkeypatch, started):
    model, decode, most = build(), decoder.Decoder.decode, 1
    write = functools.partial(generate, model, [[3, 1], [7]], Sampler(), [0, 1], max_new_tokens=12)
    expected = write()

    def decode_or_fail(self, state, rows, *arguments):
        if self.slots > most and rows.drawn.any():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.")
        return decode(self, state, rows, *arguments)

    monkeypatch.setattr(decoder.Decoder, "decode", decode_or_fail)
    assert write() == expected
    assert [each.slots for each in started] == [2, 2, 1]
    most = 0
    with pytest.raises(ValueError, match="no room for a text of 8 tokens"):
        write()
