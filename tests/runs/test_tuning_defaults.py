"""What `tune` chooses by itself: the rate, the window, the length and the precision, and what it measures."""

import functools
import json
import math
import shutil
import threading
import types

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jsparse
from jsparse.config.recipes import default_epochs, window_fractions
from jsparse.config.settings import flatten
from jsparse.layers.formats import FP8Format
from jsparse.layers.window import count_turns
from jsparse.names import named_leaves
from jsparse.runs import precision_check
from jsparse.runs.learning_rate import rate_for, trial_effect
from jsparse.runs.plan import plan
from jsparse.runs.settings import resolve
from jsparse.store.folder import read_record
from jsparse.store.sources import open_source
from jsparse.training.rounding_error import RoundingError, Tokens, _compared, _Part, _without_blocks, rounding_error

PAIRS = [{"prompt": f"{a}{b}{c}", "completion": f" {c}{a}"} for a in "abcdef" for b in "ghijk" for c in "lmnop"]


def changed_copy(source, target, change):
    """A copy of a Hugging Face folder in which each tensor is `change(name, tensor)`."""
    for path in shutil.copytree(source, target).glob("*.safetensors"):
        tensors = safetensors.numpy.load_file(path)
        safetensors.numpy.save_file({name: change(name, tensor) for name, tensor in tensors.items()}, path)
    return target


def with_larger_norms(name, tensor):
    """The same function. The factor is a power of two, so that rounding is the same too."""
    after_a_norm = any(f"{layer}_proj.weight" in name for layer in ("q", "k", "v", "gate", "up"))
    return (tensor * (8 if "layernorm" in name else 1 / 8 if after_a_norm else 1)).astype(tensor.dtype)


@pytest.fixture(scope="module")
def tune(start, tmp_path_factory, run_at):
    """Tunes a model on sixteen records."""
    data = tmp_path_factory.mktemp("pairs") / "pairs.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in PAIRS[::9][:16]))

    def tune(model, *words):
        out = tmp_path_factory.mktemp("tuned") / "my run"
        return run_at(out, start("tune", model, "--data", data, "--out", out, "--no_pack", *words).ends_with(0).out)

    return tune


@pytest.fixture(scope="module")
def plain(tune, bases):
    return tune(bases / "llama3")


def job_and_plan(model, tmp_path, **settings):
    request = resolve({"init_from": model, "out": tmp_path, "data_parallel": 1, **settings}, "tune")
    lines = []
    job, trainer = plan(request, None, None, lines.append)
    return job, job.record.config, trainer, lines


def test_a_small_set_is_taught_whole_in_several_epochs(plain):
    config, epochs = read_record(plain.path).config, [row["epoch_loss"] for row in plain.rows if "epoch_loss" in row]
    assert (config.dataset.val_fraction, config.length.epochs, plain.rows[-1]["step"]) == (0, 12, 24)
    assert epochs == sorted(epochs, reverse=True)
    assert "note:" not in plain.printed


@pytest.mark.parametrize(
    "given", [{"data": PAIRS}, {"data": PAIRS[:50], "epochs": 1}, {"data": PAIRS[:50], "steps": 5}]
)
def test_a_larger_set_or_a_given_length_keeps_its_validation_data(bases, tmp_path, given):
    assert job_and_plan(bases / "llama3", tmp_path, **given)[0].validation is not None


@pytest.mark.parametrize(("given", "kept"), [({}, 1), ({"keep_checkpoints": 2}, 2), ({"save_interval": 5}, 3)])
def test_a_short_run_of_a_large_model_keeps_one_checkpoint_unless_told_how_to_save(
    bases, tmp_path, monkeypatch, no_compiling, given, kept
):
    monkeypatch.setattr("jsparse.store.retention._LARGE_BYTES", 0)
    assert job_and_plan(bases / "llama3", tmp_path, data=PAIRS, **given)[1].reporting.keep_checkpoints == kept


def test_a_default_run_has_enough_steps_however_few_an_epoch_has():
    assert [per_epoch * default_epochs(per_epoch) for per_epoch in (1, 2, 3, 4, 13, 39, 40)] == [
        24,
        24,
        24,
        32,
        52,
        78,
        40,
    ]


def test_a_run_ends_with_what_it_forgot_and_a_command_that_can_be_typed(plain):
    before, after = plain.rows[0]["other_loss"], plain.rows[-1]["other_loss"]
    assert f"The loss on other text went from {before:.4f} to {after:.4f}" in plain.printed
    assert plain.printed.endswith(f"Next: jsparse export '{plain.path}' --format hf --out '{plain.path}_model'\n")


def test_the_loss_on_other_data_is_that_of_an_evaluation_before_and_after(tune, bases, text):
    run = tune(bases / "llama3", "--other_data", text, "--block_size", 16, "--steps", 4)
    for source, row in ((bases / "llama3", run.rows[0]), (run.path, run.rows[-1])):
        want = jsparse.load(source, device="cpu").evaluate(text, block_size=16, data_parallel=1).loss
        assert row["other_loss"] == pytest.approx(want, rel=2e-3)


def test_records_of_other_data_are_scored_whole_however_short_the_runs_rows(bases, tmp_path):
    other = [{"prompt": "a" * 30, "completion": " b"}, {"prompt": "a", "completion": " c"}]
    job, _, trainer, _ = job_and_plan(bases / "llama3", tmp_path, data=PAIRS, other_data=other, block_size=8)
    loss = trainer.evaluate(trainer.init(0, job.first_weights()).weights, job.other)
    want = jsparse.load(bases / "llama3", device="cpu").evaluate(other, data_parallel=1).loss
    assert loss == pytest.approx(want, rel=2e-3)


def test_a_tokenizer_that_cannot_read_english_leaves_out_the_sample_and_the_trial_step(bases, tmp_path):
    model = shutil.copytree(bases / "llama3", tmp_path / "model")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?")).save(str(model / "tokenizer.json"))
    job = job_and_plan(model, tmp_path / "run", data=[{"input_ids": [0] * n} for n in range(2, 9)], batch_size=8)[0]
    assert job.rate_search is None
    assert job.other is None


def test_the_found_rate_is_stored_and_giving_it_makes_the_same_run(tune, bases, plain):
    rate = read_record(plain.path).config.optimizer.learning_rate
    assert f"--learning_rate is {rate:g} " in plain.printed
    assert max(row["lr"] or 0 for row in plain.rows) == pytest.approx(rate)
    tune(bases / "llama3", "--learning_rate", rate).assert_same_as(plain, 24)


def test_larger_norms_before_smaller_matrices_give_the_same_rate_and_losses(tune, bases, plain, tmp_path):
    run = tune(changed_copy(bases / "llama3", tmp_path / "model", with_larger_norms))
    assert read_record(run.path).config.optimizer == read_record(plain.path).config.optimizer
    np.testing.assert_allclose(*([row["loss"] for row in r.rows[1:]] for r in (run, plain)), atol=0.02)


def test_the_rate_falls_as_a_trial_step_does_more_and_an_overshoot_counts_as_much():
    before = np.full(512, 3.0)
    gentle, strong, overshoot = (trial_effect(before, after) for after in (before - 0.5, before - 1.5, before + 4))
    assert (gentle, strong, overshoot) == pytest.approx((3 * math.log(1.2), 3 * math.log(2), 2))
    assert [rate_for(effect, 8192, 100, 1) for effect in (0, 0.5, 1, 3)] == [0.05, 0.03, 0.015, 0.005]
    assert rate_for(1, 256, 100, 1) == rate_for(1, 8192, 64, 32) == 0.0075
    assert [rate_for(1, 8192, steps, 1) for steps in (200, 800, 20000)] == [0.013, 0.0065, 0.0013]


def test_plain_text_takes_at_most_three_quarters_of_the_rate_for_answers(bases, text, tmp_path):
    assert [rate_for(0.5, 8192, steps, 1, plain_text=True) for steps in (50, 200, 800)] == [0.022, 0.022, 0.013]
    searches = (job_and_plan(bases / "llama3", tmp_path, data=data)[0].rate_search for data in (text, PAIRS))
    assert [search.plain_text for search in searches] == [True, False]


def test_a_habitual_rate_is_refused_until_its_meaning_is_given(refusal, bases, text, tmp_path):
    for verb in (["tune"], ["train", "--init_from"]):
        message = refusal(*verb, bases / "gpt2", "--data", text, "--out", tmp_path, "--learning_rate", "2e-5")
        assert "--learning_rate 2e-05 would train almost nothing" in message
    for meaning in ({"relative_rate": True}, {"relative_rate": False}, {"lora": 4}):
        settings = {"init_from": bases / "gpt2", "out": "run", "learning_rate": 2e-5}
        assert resolve(settings | meaning, "tune").config.optimizer.learning_rate == 2e-5


def test_train_and_tune_have_one_recipe_for_a_pretrained_model_and_its_export(bases, tmp_path):
    jsparse.load(bases / "gpt2").export(tmp_path / "model.safetensors")
    for source in (bases / "gpt2", tmp_path / "model.safetensors"):
        train, tune = (resolve({"init_from": source, "out": "run"}, verb) for verb in ("train", "tune"))
        assert train._replace(source=None) == tune._replace(source=None)
        assert flatten(train.config)["input_scaling"]


def test_the_window_narrows_with_the_width_and_gets_round_in_any_run():
    assert [window_fractions(width, 1000)[0] for width in (576, 960, 2048, 4096)] == [0.25, 0.25, 0.1, 0.1]
    for steps in range(1, 120):
        assert all(count_turns(fraction) <= steps for fraction in window_fractions(4096, steps))


@pytest.mark.parametrize("steps", [1, 3, 7])
def test_every_column_trains_however_short_the_run(bases, tmp_path, steps):
    method = job_and_plan(bases / "llama3", tmp_path, data=PAIRS, steps=steps)[2].method
    places = 1 + sum(map(method.moves, range(steps)))
    assert all(places * window.width >= window.span for window in method.windows.values())


def test_the_streamed_check_gives_the_divergence_of_the_whole_models(bases):
    ids = np.random.default_rng(0).integers(30, size=(2, 16), dtype=np.int32)
    config, real = open_source(bases / "llama3").model, np.arange(16) < [[16], [9]]
    weights, tokens = open_source(bases / "llama3").weights(config), Tokens(ids, np.zeros_like(ids), real)
    error = rounding_error(config, weights, tokens, FP8Format(fp8_matmul=True), jax.devices("cpu")[0])
    models = (jsparse.load(bases / "llama3", dtype=dtype, device="cpu").model for dtype in ("float32", "bfloat16"))
    exact, narrow = (np.float64(jax.nn.log_softmax(jax.jit(model)(ids))) for model in models)
    assert error.activations == pytest.approx((np.exp(exact) * (exact - narrow)).sum(axis=2)[real].mean(), rel=0.5)
    assert error.eight_bits > 10 * error.activations > 0


def test_the_check_holds_no_copy_of_the_head_for_each_token():
    config, ids = jsparse.GPTConfig(4096, 200, 1, 2, 512, use_rope=True), np.zeros((1, 200), np.int32)
    ends = tuple(_Part.of(functools.partial(_without_blocks, config, dtype)) for dtype in ("float32", "bfloat16"))
    weights = {name: leaf.update(dtype="bfloat16") for name, leaf in named_leaves(ends[0].state).items()}
    streams = [jax.ShapeDtypeStruct((1, 200, 512), dtype) for dtype in ("float32", "bfloat16")]
    lowered = jax.jit(_compared, static_argnums=0).lower(ends, weights, streams, Tokens(ids, ids, ids == 0))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 8 * 4096 * 512 * 4


def test_large_logits_are_kept_in_float32_in_training_and_evaluation(bases, tmp_path, no_compiling):
    def shifted(name, tensor):
        """A shift of the last norm's result that is the same in all rows of the head raises all logits alike."""
        return tensor + 300 * name.endswith("ln_f.bias") if "wte" not in name else tensor - tensor.mean(1)[:, None] + 1

    model = changed_copy(bases / "gpt2", tmp_path / "model", shifted)
    _, config, trainer, lines = job_and_plan(model, tmp_path / "run", data=PAIRS, dtype="bfloat16", block_size=16)
    assert config.execution.float32_logits
    assert trainer.model_info.model.float32_logits
    assert any("bfloat16 logits move this model's predictions" in line for line in lines)
    assert jsparse.load(model, dtype="bfloat16").model(np.zeros((1, 2), np.int32)).dtype == np.float32


@pytest.mark.parametrize(
    ("given", "gap", "in_fp8"),
    [({}, 0.01, True), ({}, 0.5, False), ({}, math.nan, False), ({"precision": "fp8"}, 0.5, True)],
)
def test_auto_gives_up_eight_bits_that_move_the_predictions(
    bases, tmp_path, monkeypatch, no_compiling, given, gap, in_fp8
):
    monkeypatch.setattr("jsparse.training.layer_choice.takes_fp8", lambda execution, _: execution.precision != "bf16")
    monkeypatch.setattr(precision_check, "rounding_error", lambda *_: RoundingError(0, 0, gap))
    _, config, trainer, _ = job_and_plan(bases / "llama3", tmp_path, data=PAIRS, **given)
    assert trainer.layers.format.fp8_matmul == bool(trainer.model_info.scales) == in_fp8
    assert (config.execution.precision == "bf16") != in_fp8


def test_the_base_is_hashed_once_from_the_precision_check_on_and_holds_no_plan_up(
    bases, tmp_path, monkeypatch, no_compiling
):
    begun, planned, hashes = threading.Event(), threading.Event(), []

    def fingerprint(tensors):
        begun.set()
        hashes.append(planned.wait(60))
        return "digest"

    monkeypatch.setattr("jsparse.store.model_source.fingerprint", fingerprint)
    monkeypatch.setattr("jsparse.runs.head_start.fits_with_margin", lambda *_: False)
    monkeypatch.setattr(precision_check, "rounding_error", lambda *_: RoundingError(0, 0, 0))
    job, *_ = job_and_plan(bases / "llama3", tmp_path, data=PAIRS, dtype="bfloat16")
    assert begun.wait(60)
    planned.set()
    assert job.origin.as_base().fingerprint == "digest"
    assert hashes == [True]


@pytest.mark.parametrize(
    ("capability", "given", "gap", "stored"),
    [
        (8.6, {}, 0.01, "int8"),
        (8.6, {}, 0.5, "bf16"),
        (8.6, {"precision": "int8"}, 0.5, "int8"),
        (8.6, {"resting_precision": "fp8"}, 0.01, "bf16"),
        (8.6, {"method": "full"}, 0.01, "bf16"),
        (8.9, {}, 0.01, "auto"),
        (0, {}, 0.01, "bf16"),
    ],
)
def test_auto_takes_int8_on_ampere_alone_and_only_after_the_check(
    bases, tmp_path, monkeypatch, no_compiling, capability, given, gap, stored
):
    card = types.SimpleNamespace(on_nvidia=lambda: capability >= 8, has_fp8=lambda: capability >= 8.9)
    monkeypatch.setattr("jsparse.training.layer_choice.dispatch", card)
    monkeypatch.setattr("jsparse.training.layer_choice.LEAST_FP8_WIDTH", 1)
    monkeypatch.setattr("jsparse.runs.plan.check_while_starting", lambda *_: (RoundingError(0, 0, gap), None))
    _, config, trainer, _ = job_and_plan(bases / "llama3", tmp_path, data=PAIRS, **given)
    assert config.execution.precision == stored
    assert trainer.layers.format.precision == stored.replace("auto", "fp8")
