"""Whole runs of DPO, KTO and a loss of one's own, on the tiny pretrained samples."""

import itertools
import json
import math
import runpy
import shutil
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import jsparse
from jsparse.io.delta import Base
from jsparse.ops.norm import norm_and_bypass
from jsparse.runs.objective import with_objective
from jsparse.runs.settings import resolve
from jsparse.store.folder import read_record
from jsparse.store.reference import read_reference

WORDS = ["".join(letters) for letters in itertools.product("abc", "defg", "hijk")]
# Each side fits GPT-2's 48 positions, and the two together do not.
PAIRS = [
    {"prompt": f"{word} " * (1 + n % 7), "chosen": " yes it is.", "rejected": " no"} for n, word in enumerate(WORDS)
]
QUICK = {"steps": 8, "batch_size": 4, "log_interval": 1, "eval_interval": 4, "save_interval": 4, "log": None}
QUICK |= {"val_fraction": 0.2, "data_parallel": 1}
FIRST_LOSSES = {"dpo": math.log(2), "kto": 0.5}


def log_prob(model, tokenizer, prompt, answer):
    """Sum an answer's log-probabilities from the logits of its text alone."""
    ids = [*tokenizer.encode(prompt + answer), tokenizer.end_of_text]
    logits = jax.jit(lambda tokens: model(tokens))(np.pad(ids, (0, 48 - len(ids)))[None])[0]
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(ids) - 1), ids[1:]][len(prompt) - 1 :].sum()


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in PAIRS))
    return path


@pytest.fixture(scope="module")
def dpo(start, bases, pairs, tmp_path_factory, run_at):
    """The plain command, but for its length and its packed rows."""
    out, base = tmp_path_factory.mktemp("dpo") / "run", bases / "gpt2"
    flags = ["--steps", 8, "--batch_size", 4, "--log_interval", 1, "--save_interval", 4, "--val_fraction", 0.2]
    return run_at(out, start("tune", base, "--data", pairs, "--out", out, *flags).ends_with(0).out)


def test_pairs_train_by_dpo_from_ln_2_and_the_chosen_answers_gain(dpo):
    before, first, *_, last = dpo.rows
    assert [before["val_loss"], first["loss"]] == pytest.approx([math.log(2)] * 2, abs=1e-5)
    assert before["val_ranking_accuracy"] == first["ranking_accuracy"] == 0.5
    assert last["val_loss"] < math.log(2) - 1e-4
    assert last["val_ranking_accuracy"] == 1
    gains = [last[f"val_{side}_log_prob"] - before[f"val_{side}_log_prob"] for side in ("chosen", "rejected")]
    assert last["val_margin"] == pytest.approx(gains[0] - gains[1], abs=1e-4)
    assert first["answer_tokens"] == len(" yes it is.") + len(" no") + 2
    config = read_record(dpo.path).config
    assert (config.dataset.objective, config.preference.beta, config.init.rehearsal) == ("dpo", 0.1, 0)
    assert "The first record, rejected: " in dpo.printed


def test_eval_gives_the_dpo_loss_that_the_logits_of_both_models_give(dpo, bases):
    tuned, base, some = jsparse.load(dpo.path), jsparse.load(bases / "gpt2"), PAIRS[4:7]
    ratios = [
        [
            log_prob(tuned.model, tuned.tokenizer, pair["prompt"], pair[side])
            - log_prob(base.model, base.tokenizer, pair["prompt"], pair[side])
            for side in ("chosen", "rejected")
        ]
        for pair in some
    ]
    margins = -np.diff(ratios)
    result = tuned.evaluate(some, data_parallel=1)
    assert (result.loss, result.margin) == pytest.approx(
        (np.logaddexp(0, -0.1 * margins).mean(), margins.mean()), abs=1e-4
    )
    assert tuned.evaluate(data_parallel=1).loss == pytest.approx(dpo.rows[-1]["val_loss"], abs=1e-5)
    chosen = [log_prob(base.model, base.tokenizer, pair["prompt"], pair["chosen"]) for pair in some]
    assert base.evaluate(some, data_parallel=1).loss == pytest.approx(-np.mean(chosen) / 12, abs=1e-5)


def test_a_resumed_run_takes_its_stored_reference_and_ends_bit_for_bit(dpo, start, tmp_path, run_at):
    run = run_at(shutil.copytree(dpo.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoint(8))
    assert "Scoring" not in start("tune", "--out", run.path, "--resume").ends_with(0).out
    run.assert_same_as(dpo, 8)


def test_a_resume_without_its_own_reference_is_refused(dpo, pairs, tmp_path, run_at, no_compiling, monkeypatch):
    run = run_at(shutil.copytree(dpo.path, tmp_path / "run"))
    shutil.rmtree(run.checkpoint(8))
    resume = {"out": run.path, "resume": True, "log": None}
    with pytest.raises(ValueError, match="knows its reference only for the data"):
        jsparse.tune(data=PAIRS[1:], allow_changed_data=True, **resume)
    with pytest.raises(ValueError, match="`objective` sft, as it has trained by dpo"):
        jsparse.tune(objective="sft", allow_changed_data=True, **resume)
    with pytest.raises(ValueError, match=r"`beta` 0.5 \(it was 0.1\)"):
        jsparse.tune(beta=0.5, **resume)
    with pytest.raises(ValueError, match="its reference had no 8-bit weights"):
        jsparse.tune(resting_precision="fp8", **resume)
    with pytest.raises(ValueError, match="its reference had no 8-bit weights"):
        jsparse.tune(precision="int8", **resume)
    stored = run.path / "jsparse_reference.npz"
    whole = stored.read_bytes()
    for damaged in (whole[:-30], whole[:900] + b"xxxx" + whole[904:], b""):
        stored.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"jsparse_reference.npz is missing or damaged"):
            jsparse.tune(**resume)


@pytest.mark.parametrize(
    ("settings", "first_loss"),
    [
        ({"precision": "fp8", "dtype": "bfloat16", "float32_logits": True, "learning_rate": 0.02}, math.log(2)),
        pytest.param({"precision": "int8", "learning_rate": 0.02}, math.log(2), marks=pytest.mark.slow),
        ({"objective": "kto", "lora": 2, "learning_rate": 0.01, "data_parallel": 2, "shard_weights": True}, 0.5),
        ({"precision": "fp8", "offload": True, "grad_accum": 2, "learning_rate": 0.02}, math.log(2)),
    ],
    ids=["dpo in 8 bits", "dpo in int8", "kto with sharded lora", "offloaded dpo"],
)
def test_no_rounding_shows_as_a_margin_at_the_start(bases, pairs, tmp_path, settings, first_loss):
    before, first, *_, last = jsparse.tune(bases / "llama3", data=pairs, out=tmp_path, **QUICK | settings).metrics
    assert [before["val_loss"], first["loss"]] == pytest.approx([first_loss] * 2, abs=1e-5)
    assert last["val_loss"] < first_loss - 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("method", [{}, {"lora": 2}], ids=["window", "lora"])
@pytest.mark.parametrize(("precision", "objective"), [("bf16", "dpo"), ("fp8", "dpo"), ("bf16", "kto")])
def test_nor_does_it_with_the_kernels_of_a_card(bases, pairs, tmp_path, method, precision, objective):
    settings = QUICK | method | {"precision": precision, "objective": objective, "learning_rate": 0.02}
    before, first, *_, last = jsparse.tune(bases / "llama3", data=pairs, out=tmp_path, **settings).metrics
    assert [before["val_loss"], first["loss"]] == pytest.approx([FIRST_LOSSES[objective]] * 2, abs=1e-5)
    assert last["val_loss"] < FIRST_LOSSES[objective] - 1e-3


def test_a_card_takes_the_same_norm_for_the_reference_as_for_a_step(lower_for_cuda):
    def normed(x):
        return norm_and_bypass(x, np.ones(64, "float32"), None, eps=1e-6)[0]

    x = jax.ShapeDtypeStruct((8, 64), "bfloat16")
    assert all("norm_fork" in lower_for_cuda(f, x) for f in (normed, lambda x: jax.vjp(normed, x)[0]))


@pytest.mark.slow
@pytest.mark.parametrize("exported", [False, True], ids=["a run", "a PEFT adapter"])
def test_lora_that_goes_on_with_the_adapters_of_a_source_has_that_as_its_reference(bases, pairs, tmp_path, exported):
    settings = QUICK | {"data": pairs, "learning_rate": 0.02}
    first = jsparse.tune(bases / "llama3", objective="sft", lora=2, out=tmp_path / "sft", **settings)
    source = jsparse.load(first.path).export(tmp_path / "adapter", "peft").path if exported else first.path
    second = jsparse.tune(source, out=tmp_path / "dpo", **settings | {"val_fraction": None, "val_data": PAIRS[:3]})
    assert second.metrics[1]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    again = jsparse.load(second.path, step="last").evaluate(PAIRS[2::-1], data_parallel=1)
    assert again.margin == pytest.approx(second.metrics[-1]["val_margin"], abs=1e-3)


def test_a_loss_of_ones_own_gets_each_targets_log_probability_and_its_records_numbers(bases, tmp_path):
    records = [{"prompt": word, "completion": " ok" * (1 + n % 3), "reward": n / 4} for n, word in enumerate(WORDS[:9])]
    base = jsparse.load(bases / "llama3")
    sums = [log_prob(base.model, base.tokenizer, record["prompt"], record["completion"]) for record in records]
    targets = sum(len(record["completion"]) + 1 for record in records)
    want = -np.dot(sums, [record["reward"] for record in records]) / targets

    def loss(log_probs, batch):
        return -(batch["reward"] * log_probs).sum() / batch["mask"].sum()

    # The last of the micro-batches is empty, so this loss divides by zero there.
    settings = QUICK | {"val_fraction": 0, "block_size": 48, "grad_accum": 4, "steps": 2}
    before, first, second = jsparse.tune(bases / "llama3", data=records, loss=loss, out=tmp_path, **settings).metrics
    assert first["loss"] == pytest.approx(want, abs=1e-5)
    assert second["loss"] < first["loss"]
    assert before["other_loss"] > 1  # It is the ordinary loss, though that text has no reward.
    with pytest.raises(ValueError, match="its `loss` was an object of your own"):
        jsparse.tune(out=tmp_path, resume=True, log=None)


@pytest.mark.slow
def test_the_example_learns_the_answer_with_the_higher_reward(bases, tmp_path):
    rewards = {" ab": 0, " cd": 1}
    records = [{"prompt": word, "completion": c, "reward": reward} for word in WORDS for c, reward in rewards.items()]
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "reward_weighted.py"))["main"]
    run = main(bases / "llama3", records, tmp_path, **QUICK | {"lora": 4, "learning_rate": 0.03, "steps": 20})
    tuned = jsparse.load(run.path)
    assert (
        log_prob(tuned.model, tuned.tokenizer, "adh", " cd") > log_prob(tuned.model, tuned.tokenizer, "adh", " ab") + 2
    )
    assert math.isfinite(tuned.evaluate(data_parallel=1).perplexity)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (
            lambda log_probs, batch: -batch["score"] * log_probs,
            "reads 'score', and the batch has only inputs, mask, rew",
        ),
        (lambda log_probs, batch: -log_probs.sum(axis=1), r"shape of log_probs, \[4, 64\], .* not shape \[4\]"),
    ],
)
def test_a_loss_that_does_not_fit_the_batch_is_refused(bases, tmp_path, loss, words):
    records = [{"prompt": "a", "completion": " b", "reward": 1, "score": score} for score in (1, None)]
    with pytest.raises(ValueError, match=words):
        jsparse.tune(bases / "llama3", data=records, loss=loss, out=tmp_path, **QUICK)


def test_train_from_a_run_lowers_its_learning_rate_for_pairs_only_if_that_run_was_supervised(dpo, finished, tmp_path):
    def learning_rate(source):
        request = resolve({"init_from": source.path, "out": tmp_path}, "train")
        return with_objective(request, None, types.SimpleNamespace(objective="dpo")).optimizer.learning_rate

    assert learning_rate(finished) == 0.001
    assert learning_rate(dpo) == read_record(dpo.path).config.optimizer.learning_rate


def test_pairs_take_a_learning_rate_as_low_as_those_that_their_runs_find(bases, tmp_path):
    request = resolve({"init_from": bases / "gpt2", "out": tmp_path, "learning_rate": 8e-4}, "tune")
    assert with_objective(request, None, types.SimpleNamespace(objective="dpo")).optimizer.learning_rate == 8e-4


def test_a_reference_of_the_first_version_opens():
    stored = read_reference(Path(__file__).parent / "stored_v1", "abc")
    assert stored.log_probs.tolist() == [[[0, -1.5, -2.5]], [[0, -1.25, -2.25]]]
    assert stored[2:] == ("bfloat16", True, Base("owner/name", "0f", 7), False)


def test_settings_that_do_not_fit_the_objective_are_refused(refusal, bases, pairs, text, tmp_path):
    tune, out = ("tune", bases / "gpt2"), ("--out", tmp_path / "run")
    assert "--beta has no effect" in refusal(*tune, "--data", text, "--beta", 0.1, *out)
    assert "would train almost nothing" in refusal(*tune, "--data", text, "--learning_rate", 8e-4, *out)
    assert "would train almost nothing" in refusal(*tune, "--data", pairs, "--learning_rate", 5e-6, *out)
    assert "--beta must" in refusal(*tune, "--data", pairs, "--beta", 0, *out)
    assert "needs records with 'chosen' and 'rejected'" in refusal(*tune, "--data", text, "--objective", "dpo", *out)
    assert "--rehearsal has no effect" in refusal(*tune, "--data", pairs, "--rehearsal", 0.5, *out)
    assert "of one kind" in refusal(*tune, "--data", pairs, "--val_data", text, *out)
    assert "needs a function" in refusal(*tune, "--data", pairs, "--objective", "custom", *out)
    assert "needs a trained model" in refusal("train", "--data", pairs, "--tokenizer", "bytes", *out)
