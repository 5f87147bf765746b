"""`jsparse.train` and `jsparse.tune` on language models, as a notebook or another program calls them."""

import contextlib
import gc
import io
import json
import logging
import os
import shutil
import signal
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import optax
import pytest
from flax import nnx

import jsparse
from jsparse.runs.settings import resolve

RECORDS = [{"text": f"{n} green bottles"} for n in range(12)]
ONE_CPU = {"device": "cpu", "data_parallel": 1, "log": None}
TINY = {"tokenizer": "bytes", "n_layer": 1, "n_embd": 8, "n_head": 2, "block_size": 8, "batch_size": 2, "dropout": 0}
TRAINING = TINY | {"steps": 6, "log_interval": 1, "eval_interval": 2}
TUNING = {"steps": 4, "batch_size": 2, "reselect_interval": 2, "log_interval": 1, "learning_rate": 0.01}


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    """For the fixtures that outlast a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSPARSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("JSPARSE_OFFLINE", "1")
        yield


def flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def global_state():
    return jax.config.values | {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "hooks": (sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout, sys.stderr),
        "logging": (logging.root.level, list(logging.root.handlers), logging.getLogger("absl").level),
        "warnings": (id(warnings.filters), list(warnings.filters)),
        "folder": Path.cwd(),
    }


@pytest.fixture(scope="module")
def called(text, tmp_path_factory):
    """A run from Python, with no log, as if on a terminal. Its callback prints each row."""
    out, seen = tmp_path_factory.mktemp("called") / "run", types.SimpleNamespace()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as printed:
        patch.setenv("FORCE_COLOR", "1")
        patch.setenv("TERM", "xterm")
        gc.collect()
        seen.before, arrays = global_state(), len(jax.live_arrays())
        seen.run = jsparse.train(data=text, out=out, callback=lambda row: print(json.dumps(row)), **TRAINING | ONE_CPU)
        seen.after, seen.arrays_left = global_state(), len(jax.live_arrays()) - arrays
    seen.printed = printed.getvalue()
    return seen


def test_train_gives_the_command_lines_result_bit_for_bit(called, text, start, tmp_path, run_at):
    start("train", "--data", text, "--out", tmp_path, *flags(TRAINING)).ends_with(0)
    run_at(called.run.path).assert_same_as(run_at(tmp_path), 6)


def test_the_result_holds_the_rows_and_the_step_with_the_lowest_validation_loss(called, run_at):
    rows = run_at(called.run.path).rows
    assert called.run.metrics == rows
    assert [row["step"] for row in rows] == list(range(1, 7))
    assert called.run.best_step == min((2, 4, 6), key=lambda step: rows[step - 1]["val_loss"])


def test_the_best_step_is_a_trained_one_with_a_finite_loss():
    losses = {0: 1.0, 2: 3.0, 4: 2.0, 6: None, 8: 2.5}
    assert jsparse.Run(Path(), [{"step": step, "val_loss": loss} for step, loss in losses.items()]).best_step == 4


def test_the_callback_hears_each_row_and_nothing_else_is_printed(called):
    assert called.printed == (called.run.path / "metrics.jsonl").read_text()


def test_a_run_changes_no_global_setting_and_leaves_no_array_on_the_device(called):
    assert called.after == called.before
    assert called.arrays_left <= 0


def without_last_checkpoint(run, folder):
    shutil.rmtree(max(shutil.copytree(run, folder).glob("checkpoints/*")))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model of GPT-2's form, trained in a thread on a list of records, with an optax optimizer."""
    form = {"use_head_bias": False, "weight_tying": True}
    settings = TINY | form | ONE_CPU | {"steps": 4, "save_interval": 2, "optimizer": optax.lion}
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(jsparse.train, data=RECORDS, out=tmp_path_factory.mktemp("base"), **settings).result()


def test_a_run_on_records_resumes_exactly_from_a_generator_of_them_and_not_from_others(base, tmp_path, run_at):
    settings = {"out": without_last_checkpoint(base, tmp_path / "run"), "optimizer": optax.lion, "resume": True}
    with pytest.raises(ValueError, match="the tokens are not those it was trained on"):
        jsparse.train(data=RECORDS[::-1], **settings)
    lines = []
    run = jsparse.train(data=(record for record in RECORDS), log=lines.append, **settings)
    assert "Resuming after step 2; compiling" in lines
    run_at(run).assert_same_as(run_at(base), 4)


def test_the_command_line_says_that_it_cannot_resume_a_run_with_an_optax_optimizer(base, refusal):
    assert "was an object of your own; give it again, from Python" in refusal("train", "--out", base.path, "--resume")


@pytest.fixture(scope="module")
def tuned(base, text, tmp_path_factory):
    return jsparse.tune(base, data=text, out=tmp_path_factory.mktemp("tuned"), **TUNING | ONE_CPU)


def test_tune_gives_the_command_lines_result_bit_for_bit(base, tuned, text, start, tmp_path, run_at):
    start("tune", base.path, "--data", text, "--out", tmp_path, *flags(TUNING)).ends_with(0)
    run_at(tuned).assert_same_as(run_at(tmp_path), 4)
    assert {row["active_fraction"] for row in tuned.metrics[1:]} == {0.25}


@pytest.mark.parametrize("form", ["delta", "safetensors", "hf"])
def test_tune_starts_from_the_weights_of_each_kind_of_export(tuned, text, tmp_path, form):
    source = tmp_path / "export"
    jsparse.load(tuned).export(source, format=form)
    settings = {"steps": 1, "batch_size": 2, "tokenizer": "bytes", "learning_rate": 0.1}
    first, last = jsparse.tune(source, data=text, out=tmp_path / "run", **settings | ONE_CPU).metrics
    best = min(row["val_loss"] for row in tuned.metrics[1:] if "val_loss" in row)
    assert first["val_loss"] == pytest.approx(best, abs=1e-6)
    assert first["val_loss"] != pytest.approx(tuned.metrics[0]["val_loss"], abs=1e-5)
    assert last["val_loss"] != first["val_loss"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rat": 0.1}, r"'learning_rat' is not a setting; did you mean learning_rate\?"),
        ({"steps": "ten"}, "`steps` is 'ten'; give a whole number"),
        ({"active_fraction": 2}, "`active_fraction`"),
        ({"steps": 2, "epochs": 1}, "`steps` and `epochs` both set"),
        ({"val_data": RECORDS, "val_fraction": 0.1}, "`val_fraction` and `val_data` both choose"),
        ({"out": None}, "`out` is missing"),
        ({"data": None}, "`data` is missing"),
        ({"callback": []}, "`callback` must be a function"),
        ({"optimizer": None}, "`optimizer` is None; give one of adam, muon"),
        ({"optimizer": optax.lion(0.1), "learning_rate": 0.1}, "`learning_rate` has no effect with an optax optimizer"),
        ({"optimizer": optax.lion, "weight_decay": 0.1}, "`weight_decay` has no effect with an optax optimizer"),
        ({"policy": lambda evidence: evidence.scores}, "`policy` has no effect with dense training"),
        ({"batch_size": 3, "grad_accum": 2}, "`grad_accum`"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_argument_and_no_flag(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message) as error:
        jsparse.train(**{"data": RECORDS, "out": tmp_path} | TINY | ONE_CPU | changes)
    assert "--" not in str(error.value)


def test_a_misspelt_setting_leaves_an_iterator_of_records_unread(tmp_path):
    records = iter(RECORDS)
    with pytest.raises(ValueError, match="'step' is not a setting"):
        jsparse.train(data=records, out=tmp_path, step=3)
    assert list(records) == RECORDS


def test_one_call_changes_no_default_of_the_next(tmp_path):
    def defaults():
        return [resolve({"out": tmp_path, "data": "text"}, verb).config for verb in ("train", "tune")]

    before = defaults()
    with pytest.raises(ValueError, match="`data` is empty"):
        jsparse.tune(nnx.Dropout(0.5), loss=print, data=[], out=tmp_path, optimizer=optax.sgd(0.1))
    assert defaults() == before
    assert before[1].method.relative_rate and not before[1].method.train_embeddings


def test_tune_needs_its_model_once(base, tmp_path):
    with pytest.raises(ValueError, match="the model to tune is missing"):
        jsparse.tune(data=RECORDS, out=tmp_path)
    with pytest.raises(ValueError, match="`init_from` is the same as the argument `model`; give it once"):
        jsparse.tune(base, init_from=base, data=RECORDS, out=tmp_path)
