"""`jsparse eval` and `jsparse sample`."""

import itertools
import json
import math
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.special
from flax import nnx

from jsparse import load
from jsparse.cli.main import main
from tests.store.samples import BEGIN, END, PRETRAINED, TEMPLATE, write_base


@pytest.fixture
def printed(capsys, monkeypatch):
    """`printed(*words)` runs a command in this process, and gives its standard output."""
    monkeypatch.setattr("jsparse.cli.compile_cache.keep_compiled_steps", lambda: None)

    def printed(verb, *words):
        main([verb, *map(str, words), "--device", "cpu", *(["--data_parallel", "1"] if verb == "eval" else [])])
        return capsys.readouterr().out

    return printed


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("chat") / "model", template=TEMPLATE)


def logits_of(source, ids):
    model = load(source, dtype="float32").model
    return np.asarray(nnx.jit(lambda model: model(np.array([ids])))(model)[0], np.float64)


def test_eval_gives_the_runs_own_validation_loss(printed, finished):
    result = json.loads(printed("eval", finished.path, "--json"))
    assert result["loss"] == pytest.approx(finished.rows[-1]["val_loss"], rel=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_eval_of_a_text_is_the_mean_cross_entropy_of_its_tokens(printed, finished, tmp_path):
    (tmp_path / "short.txt").write_text("9 green walls")
    ids = [*b"9 green walls", 256]
    logits = logits_of(finished.path, ids[:-1])
    expected = -scipy.special.log_softmax(logits, axis=1)[range(13), ids[1:]].mean()
    words = printed("eval", finished.path, "--data", tmp_path / "short.txt").split()
    assert words[:4:2] == ["loss", "perplexity"]
    assert float(words[1]) == pytest.approx(expected, abs=1e-4)
    assert words[-1] == f"{np.mean(logits.argmax(axis=1) == ids[1:]):.1%}" != "0.0%"


def test_eval_of_a_chat_is_the_cross_entropy_of_the_answer(printed, chat_model, tmp_path):
    turns = [{"role": "user", "content": "0?"}, {"role": "assistant", "content": "1"}]
    (tmp_path / "one.jsonl").write_text(json.dumps({"messages": turns}))
    ids = [*b"u:0?", END, *b"a:1", END]
    expected = -scipy.special.log_softmax(logits_of(chat_model, ids[:-1])[-2:], axis=1)[[0, 1], ids[-2:]].mean()
    result = json.loads(printed("eval", chat_model, "--data", tmp_path / "one.jsonl", "--json"))
    assert result["loss"] == pytest.approx(expected, abs=1e-4)


def test_eval_gives_a_huge_perplexity_as_a_power_of_ten(printed, finished, monkeypatch):
    monkeypatch.setattr(
        "jsparse.inference.evaluation.measure_sources", lambda *_: {"loss": 290.6, "token_accuracy": 0.9999}
    )
    assert printed("eval", finished.path) == "loss 290.6000  perplexity 1.6e+126  token accuracy 99.9%\n"


def test_sample_continues_the_prompt_and_prints_no_terminal_escape(printed, finished):
    prompt = "\x1b[2J[b] green"
    likeliest = chr(logits_of(finished.path, list(prompt.encode()))[-1].argmax())
    text = printed("sample", finished.path, "--prompt", prompt, "--temperature", 0, "--max_new_tokens", 1)
    assert text == f"\\x1b[2J[b] green{likeliest}\n"


def test_the_seed_decides_the_sample(printed, finished):
    words = "sample", finished.path, "--top_k", 8, "--max_new_tokens", 30, "--seed"
    first, again, other = (printed(*words, seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("flags", "prompt", "text"),
    [
        (["--chat"], [*b"u:hi", END, *b"a:"], "o\n"),
        ([], [BEGIN, *b"hi"], "hio<end>k\n"),
        (["--prompt", "<s>u:<end>", "--parse_special_tokens"], [BEGIN, *b"u:", END], "<s>u:<end>o<end>k\n"),
        (["--prompt", "u:<end>", "--special_tokens_as_text"], [BEGIN, *b"u:<end>"], "u:<end>o<end>k\n"),
    ],
)
def test_a_chat_stops_at_the_end_of_its_turn_and_a_text_at_its_own(
    printed, chat_model, monkeypatch, flags, prompt, text
):
    def generate(model, prompts, sampler, seeds, stop_ids, **_):
        assert (prompts, model.config.block_size) == ([prompt], 4096)
        return [list(itertools.takewhile(lambda id_: id_ not in stop_ids, [*b"o", END, *b"k", 256, *b"!"]))]

    monkeypatch.setattr("jsparse.inference.batching.generate", generate)
    assert printed("sample", chat_model, "--prompt", "hi", *flags) == text


def test_the_commands_say_what_to_give(refusal, chat_model):
    assert "give --data" in refusal("eval", chat_model)
    assert "give --parse_special_tokens" in refusal("sample", chat_model, "--prompt", "u:hi<end>a:")
    assert "give --prompt" in refusal("sample", chat_model, "--chat")
    assert "--top_p must" in refusal("sample", chat_model, "--top_p", 0)


def test_the_commands_refuse_what_they_can_before_jax_is_imported(finished):
    code = """
import contextlib, sys
from jsparse.cli.main import main
for words in ("eval --data absent.txt", "sample --top_p 2", "sample --chat", "export --out model.gguf"):
    with contextlib.suppress(SystemExit):
        main([words.split()[0], sys.argv[1], *words.split()[1:]])
assert "jax" not in sys.modules
"""
    command = [sys.executable, "-c", code, finished.path]
    ended = subprocess.run(command, cwd=PRETRAINED.parents[1], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("error: --")) == (0, 4), ended.stderr


def test_info_names_the_versions_and_devices(capsys):
    main(["info", "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["jax"] == jax.__version__
    assert facts["devices"] == f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    assert facts["kernels"] == ("triton" if jax.default_backend() == "gpu" else "xla")
