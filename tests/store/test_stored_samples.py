"""Every file that an earlier version stored opens, and every run resumes. `tests/data` has those of data."""

import json
import shutil

import numpy as np
import pytest

import jsparse
from jsparse import migrations
from jsparse.io.tensors import bfloat16
from jsparse.store.bases import read_base
from jsparse.store.sources import open_source
from tests.store.samples import ONE_CPU, PRETRAINED, STORED, bits, checkpoint_weights, weights_of

RUNS = sorted(path.parent.name for path in STORED.glob("*/jsparse_run.json"))
QUICK = ("run_v1", "lora_v2", "lora_v4", "adapters_v4", "splits_second_v2", "window_v2", "window_v3")


@pytest.fixture
def among_the_samples(tmp_path, monkeypatch):
    """The runs name their data and their bases by relative paths."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in RUNS])
@pytest.mark.every_case
def test_a_run_has_the_loss_that_it_had_and_resumes_to_the_end_that_it_reached(name, among_the_samples, run_at):
    """Each has a checkpoint of step 2, and the rows of the whole run."""
    stored, heard = run_at(name).untimed_rows, []
    for row in stored:
        if row["step"] == 2 and "val_loss" in row:
            loss = jsparse.load(name, device="cpu").evaluate(data_parallel=1).loss
            assert loss == pytest.approx(row["val_loss"], rel=1e-5)
    jsparse.train(out=name, resume=True, callback=heard.append, **ONE_CPU)
    rows, stored = ([row for row in some if row["step"] > 2] for some in (run_at(name).untimed_rows, stored))
    assert [row["step"] for row in heard] == [row["step"] for row in stored] != []
    for row, then in zip(rows, stored, strict=True):
        if name.startswith("window"):  # The noise with which a move rounds is no part of the format.
            assert row.pop("grad_norm") == pytest.approx(then.pop("grad_norm"), rel=1e-2)
        assert {key: row[key] for key in then} == pytest.approx(then, rel=5e-5)
    record = json.loads((run_at(name).path / "jsparse_run.json").read_text())
    assert record["version"] == migrations.RUN_RECORD.version
    assert weights_of(name).keys() == weights_of(STORED / name).keys()


@pytest.mark.slow
def test_compact_state_resumes_on_two_shards_through_its_next_selection(among_the_samples, run_at):
    stored = run_at("compact_v1").untimed_rows
    jsparse.train(out="compact_v1", resume=True, tensor_parallel=2, **ONE_CPU)
    assert len(stored) == 6
    for row, then in zip(run_at("compact_v1").untimed_rows, stored, strict=True):
        assert {key: row[key] for key in then} == pytest.approx(then, rel=1e-3)


@pytest.mark.parametrize("name", ["weights_v1.safetensors", "checksums_v1.safetensors", "weights_v1.nfv1"])
def test_the_exports_of_version_1_hold_the_stored_runs_weights(name, run_at):
    config, source = open_source(STORED / "weights_v1.safetensors").model, open_source(STORED / name)
    assert (config.n_embd, config.weight_tying) == (4, True)
    assert source.model == (None if name.endswith("nfv1") else config)
    assert bits(source.weights(config)) == bits(checkpoint_weights(run_at(STORED / "run_v1"), 2))


def test_the_delta_of_version_1_applies_to_its_base_wherever_that_is():
    """It names the checkpoint `gpt2` as `tiny-gpt2`, has chunks of 8 rows, and sets three weights to 7."""
    delta, base = STORED / "gpt2_v1.delta", PRETRAINED / "gpt2"
    expected = {name: t.astype(bfloat16() if t.ndim == 2 else "float32") for name, t in weights_of(base).items()}
    for name, index in {"blocks.1.mlp.c_fc.weight": (9, 3), "tok_emb.weight": (36, 0), "ln_f.bias": 2}.items():
        expected[name][index] = 7
    assert bits(weights_of(delta, base)) == bits(expected)
    assert open_source(delta).is_pretrained
    with pytest.raises(ValueError, match=r"needs its base, which `base` can point to .*tiny-gpt2"):
        weights_of(delta)


def test_the_delta_and_the_export_of_version_2_keep_the_settings_of_their_family():
    """The delta sets the final norm of `gemma2` to 7, and the export holds what it gives."""
    base, delta, export = PRETRAINED / "families/gemma2", STORED / "gemma2_v2.delta", STORED / "gemma2_v2.safetensors"
    assert open_source(delta).model == open_source(export).model == open_source(base).model
    expected = weights_of(base) | {"ln_f.weight": np.full(16, 7, bfloat16())}
    assert bits(weights_of(delta, base)) == bits(weights_of(export)) == bits(expected)


def test_the_delta_of_version_3_and_the_base_record_of_version_2_name_a_runs_step():
    """The delta lies beside the run `run_v1`, and sets its final norm to 7."""
    expected = weights_of(STORED / "run_v1") | {"ln_f.weight": np.full(4, 7, "float32")}
    assert bits(weights_of(STORED / "of_a_run_v3.delta")) == bits(expected)
    base = read_base(STORED / "base_v2")
    assert (base.step, base.fingerprint) == (2, open_source(STORED / "of_a_run_v3.delta").delta.base.fingerprint)
    assert base.types == dict.fromkeys(expected, "float32")


def test_the_delta_of_version_3_holds_the_adapters_of_its_run():
    delta = STORED / "adapters_v3.delta"
    assert {name.split("/")[0] for name in open_source(delta).delta.file} == {"lora_a", "lora_b"}
    assert bits(weights_of(delta)) == bits(weights_of(STORED / "adapters_v4"))


def test_the_export_of_version_3_keeps_its_key_of_yarn_and_its_tokenizer_of_version_4():
    source = open_source(STORED / "yarn_v3.safetensors")
    assert source.model.yarn_unused_values == {"attn_factor": 0.878}
    assert source.load_tokenizer().sentencepiece == b"\n\x03\xff\x00a stand-in"
