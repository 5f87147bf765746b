"""`jsparse.load` and the model that it returns."""

import contextlib
import gc
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

from jsparse import load, read_nfv1
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.inference.generation import continuation

TESTS = Path(__file__).parents[1]
GREEDY = {"temperature": 0, "max_new_tokens": 5}
SHORT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] + ': ' + m.content }}{% endfor %}{{ 'a:' * add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def lm(finished):
    return load(finished.path)


def logits_of(lm, ids):
    padded = np.array([[*ids, *[0] * (16 - len(ids))]])
    return np.asarray(forward(lm.model, padded)[0, : len(ids)], np.float64)


@nnx.jit
def forward(model, tokens):
    return model(tokens)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **_):
        events.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_a_list_gives_each_prompts_own_continuation(lm):
    prompts, expected = ["9 green b", "w", "on a"], []
    for prompt in prompts:
        ids = list(prompt.encode())
        for _ in range(5):
            ids.append(int(logits_of(lm, ids)[-1].argmax()))
        expected.append(bytes(ids[len(prompt) :]).decode())
    assert lm.generate(prompts, **GREEDY) == [lm.generate(prompt, **GREEDY) for prompt in prompts] == expected
    assert lm.generate(iter(prompts), batch_size=1, **GREEDY) == expected
    assert lm.generate([]) == []
    first, *others = lm.generate(["a"] * 3, seed=4, max_new_tokens=12)
    assert first == lm.generate("a", seed=4, max_new_tokens=12)
    assert len({first, *others}) == 3


def test_other_prompts_and_settings_compile_nothing_new(lm):
    with compilations() as events:
        lm.generate(["a", "bc", "d"] * 3, max_new_tokens=2)
        assert events
        events.clear()
        for settings in ({"temperature": 0}, {"temperature": np.float32(2), "top_p": 0.5, "seed": -1}):
            lm.generate(["green bottle", "", "wall", "7"] * 4, top_k=7, max_new_tokens=3, **settings)
    assert events == []


def test_a_chat_is_the_continuation_of_its_template(finished, tmp_path):
    load_tokenizer("bytes").with_template(SHORT_TEMPLATE).save(tmp_path)
    lm, chats = load(finished.path, tokenizer=tmp_path), [[{"role": "user", "content": text}] for text in ("a", "wall")]
    expected = [lm.generate(lm.tokenizer.decode(lm.tokenizer.encode_chat(chat)), **GREEDY) for chat in chats]
    assert [lm.chat(chat, **GREEDY) for chat in chats] == [text.removeprefix(" ") for text in expected]
    assert lm.chat([*chats, chats[0]], **GREEDY) == [text.removeprefix(" ") for text in [*expected, expected[0]]]


def test_a_continuation_keeps_the_blank_that_its_tokenizer_drops_at_the_start():
    tokenizer = load_tokenizer(TESTS / "data/chats/metaspace")
    written = tokenizer.encode("and a dog")[len(tokenizer.encode("and")) :]
    assert (tokenizer.decode(written), continuation(tokenizer, "and", written)) == ("a dog", " a dog")


def test_evaluate_takes_records_and_shards(lm):
    ids = [*b"9 green walls", 256]
    expected = -scipy.special.log_softmax(logits_of(lm, ids[:-1]), axis=1)[range(13), ids[1:]].mean()
    result = lm.evaluate([{"body": "9 green walls"}], text_field="body", tensor_parallel=2, data_parallel=1)
    assert (result.loss, result.perplexity) == pytest.approx((expected, math.exp(expected)), rel=1e-5)
    assert 0 < result.token_accuracy == np.mean(logits_of(lm, ids[:-1]).argmax(axis=1) == ids[1:])


def test_a_model_works_in_a_thread_and_gives_its_memory_back_when_it_is_dropped(finished, tmp_path):
    def use():
        gc.collect()
        known = jax.live_arrays()

        def held():
            return sum(array.size for array in jax.live_arrays() if not any(array is other for other in known))

        lm = load(finished.path)
        lm.export(tmp_path / "model.safetensors")
        assert held() == 0
        assert lm.evaluate(data_parallel=1).loss == pytest.approx(finished.rows[-1]["val_loss"], rel=1e-5)
        assert held() < 16  # The trainer's schedule waits for the collector.
        lm.generate("a", **GREEDY)
        assert held() > 10_000
        del lm
        assert held() < 16

    gc.disable()
    try:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(use).result()
    finally:
        gc.enable()


def test_the_step_is_chosen_among_the_checkpoints_and_then_kept(unfinished, tmp_path, monkeypatch):
    notes, losses = [], {10: 0.5, 24: 1.0, 28: 2.0, 30: None}
    rows = "".join(json.dumps({"step": step, "val_loss": loss}) + "\n" for step, loss in losses.items())
    with pytest.raises(ValueError, match="has a validation loss; give as `step` one of 24, 28"):
        load(unfinished.path, step="best")
    (unfinished.path / "metrics.jsonl").write_text(rows)
    assert load(unfinished.path, step="best", log=notes.append).step == 24
    assert notes == ["the validation loss was lowest at step 10, which has no checkpoint, so step 24 is taken"]
    with pytest.raises(ValueError, match="no checkpoint of `step` 10; give one of 24, 28"):
        load(unfinished.path, step=10)

    monkeypatch.chdir(tmp_path)
    newest, older = load("run", step="last"), load("run", step=np.int64(24))
    monkeypatch.chdir("run")
    shutil.copytree(unfinished.checkpoint(24), unfinished.checkpoint(32))
    for lm, step in ((newest, 28), (older, 24)):
        weights = read_nfv1(lm.export(tmp_path / "model.nfv1").path)
        np.testing.assert_array_equal(weights["ln_f.weight"], unfinished.arrays(step)["params.ln_f.weight"])
    shutil.rmtree(unfinished.checkpoint(24))
    with pytest.raises(ValueError, match=r"step 24 .* was removed or replaced"):
        older.generate("a")
    (unfinished.checkpoint(28) / "arrays" / "_METADATA").write_text("{}")
    with pytest.raises(ValueError, match=r"step 28 .* is damaged"):
        load(unfinished.path, step=28)


def test_a_model_that_is_no_run_has_no_step_and_needs_a_tokenizer_only_to_generate():
    bare = load(TESTS / "pretrained/llama_biased", dtype=jnp.bfloat16)
    assert (bare.step, bare.model.tok_emb.weight.dtype) == (None, jnp.bfloat16)
    with pytest.raises(ValueError, match="give its tokenizer with `tokenizer`"):
        bare.generate("a")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm, run: load(run, step="first"), "`step` is 'first'"),
        (lambda lm, run: load(TESTS / "pretrained/gpt2", step=1), "`step` has no effect"),
        (lambda lm, run: load(run, dtype="float16"), "`dtype` must be one of"),
        (lambda lm, run: load(None), "`source` is of type NoneType"),
        (lambda lm, run: lm.generate(["a", 7]), "`prompt`, item 2: it is of type int"),
        (lambda lm, run: lm.generate("\ud800"), "`prompt`: the text holds half a character"),
        (lambda lm, run: lm.generate("a", max_length=7), "`max_length` is not a setting"),
        (lambda lm, run: lm.generate("a", max_new_tokens=1.5), "`max_new_tokens` is 1.5; give a whole number"),
        (lambda lm, run: lm.generate("a", temperature=-1), "`temperature` must be at least 0"),
        (lambda lm, run: lm.generate(["a", "b" * 17]), "longest prompt has 17 tokens, and the model's context is 16"),
        (lambda lm, run: lm.chat("Hello"), "`messages`: .* give a list of objects"),
        (lambda lm, run: lm.chat([]), "`messages`: the conversation is empty"),
        (lambda lm, run: lm.evaluate([]), "`data` is empty"),
        (lambda lm, run: lm.evaluate(batch_size=0), "`batch_size` must be"),
        (lambda lm, run: lm.evaluate(block_size=8), "give `data` to change them"),
    ],
)
def test_a_mistake_names_its_argument(lm, finished, call, message):
    with pytest.raises(ValueError, match=message):
        call(lm, finished.path)
