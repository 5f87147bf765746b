"""A LoRA run holds its adapters and needs its base. It and its exports go on as the same adapters."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file

import jsparse
from jsparse.io.parameters import padded
from jsparse.io.tensors import bfloat16
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.sources import open_source
from tests.store.samples import END, LLAMA, ONE_CPU, TEMPLATE, bits, export, tensors_in, weights_of, write_base

BRIEF = {"steps": 4, "batch_size": 2, "block_size": 16, "eval_interval": 2, "save_interval": 2, **ONE_CPU}
LORA = {"lora": 2, "lora_alpha": 6, "lora_targets": ["v_proj", "up_proj"], "learning_rate": 0.02}
ADAPTERS = {f"params.blocks.0.{layer}.lora_{x}" for layer in ("attn.c_attn", "mlp.c_fc") for x in "ab"}


@pytest.fixture(scope="module")
def made(text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("private-project")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSPARSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        jsparse.tune(write_base(folder / "base", "float16"), data=text, out=folder / "run", **LORA, **BRIEF)
    return SimpleNamespace(base=folder / "base", run=folder / "run")


@pytest.fixture
def stopped(made, tmp_path, run_at):
    """A copy of the run after its second step, whose base was at a place that is now empty."""
    run = run_at(shutil.copytree(made.run, tmp_path / "run"))
    shutil.rmtree(run.checkpoint(4))
    record = json.loads((run.path / "jsparse_base.json").read_text())
    (run.path / "jsparse_base.json").write_text(json.dumps(record | {"name": str(tmp_path / "old" / "base")}))
    return run


def test_a_checkpoint_and_a_delta_hold_the_adapters_and_no_weight_of_the_base(made, run_at, tmp_path):
    assert {name for name in run_at(made.run).arrays(4) if name.startswith("params.")} == ADAPTERS
    delta = export(made.run, tmp_path / "my.delta")
    assert sorted(tensor.shape for tensor in tensors_in(delta).values()) == [(2, 16), (2, 16), (16, 2), (32, 2)]
    assert bits(weights_of(delta)) == bits(weights_of(made.run))


def test_the_run_is_its_bases_own_bits_plus_alpha_over_the_rank_times_its_products(made, run_at):
    arrays, wanted = run_at(made.run).arrays(4), {n: np.float32(t) for n, t in weights_of(made.base).items()}
    for layer in ("blocks.0.attn.c_attn", "blocks.0.mlp.c_fc"):
        a, b = (arrays[f"params.{layer}.lora_{x}"] for x in "ab")
        wanted[f"{layer}.weight"][-len(b) :] += 3 * b @ a
    for name, tensor in open_source(made.run, step=4).own_weights().items():
        np.testing.assert_allclose(tensor, wanted[name], rtol=0, atol=1e-6)


def test_a_base_that_is_gone_or_changed_is_named_and_one_that_moved_resumes_bit_for_bit(
    made, stopped, tmp_path, refusal, run_at, monkeypatch
):
    other = write_base(tmp_path / "other", "float16", lambda name, tensor: tensor + 1e-2 * (name == "ln_f.weight"))
    before = stopped.files
    for words in (["sample", stopped.path, "--step", 2], ["tune", "--out", stopped.path, "--resume"]):
        assert "old/base does not exist any more; give the one that the run began from with --base" in refusal(*words)
        assert "other is the wrong base, or its weights have changed" in refusal(*words, "--base", other)
    assert stopped.files == before
    jsparse.tune(out=stopped.path, resume=True, base=made.base, **ONE_CPU)
    stopped.assert_same_as(run_at(made.run), 4)
    monkeypatch.setenv("JSPARSE_CACHE_DIR", str(tmp_path / "another cache"))
    assert bits(weights_of(stopped.path)) == bits(weights_of(made.run))


def test_a_base_that_moved_with_the_run_is_found_and_no_export_replaces_it(made, stopped, tmp_path, refusal):
    base = export(made.base, tmp_path / "base")
    jsparse.tune(out=stopped.path, resume=True, **ONE_CPU)
    assert "holds a base" in refusal("export", write_base(tmp_path / "other"), "--out", base)


def test_an_exported_adapter_has_pefts_names_a_card_and_no_path_and_knows_its_base(made, tmp_path, refusal):
    folder = export(made.run, tmp_path / "adapter", "--format", "peft")
    settings = json.loads((folder / "adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["target_modules"]) == (2, 6, ["up_proj", "v_proj"])
    assert "library_name: peft" in (folder / "README.md").read_text()
    assert not any(b"private-project" in path.read_bytes() for path in folder.iterdir())
    assert bits(weights_of(folder)) == bits(weights_of(made.run))
    assert jsparse.load(folder).tokenizer.fingerprint == jsparse.load(made.run).tokenizer.fingerprint
    other = write_base(tmp_path / "other", "float32")
    assert "other is the wrong base" in refusal("sample", folder, "--base", other)
    assert "has no LoRA adapters" in refusal("export", made.base, "--format", "peft", "--out", folder)
    narrow = export(made.run, folder, "--format", "peft", "--dtype", "float16") / "adapter_model.safetensors"
    assert {tensor.dtype.name for tensor in load_file(narrow).values()} == {"float16"}


@pytest.mark.parametrize("form", ["peft", *(pytest.param(form, marks=pytest.mark.slow) for form in ("run", "delta"))])
def test_tune_goes_on_with_the_same_adapters_and_needs_only_their_base(form, made, text, tmp_path, run_at):
    source = tmp_path / "source"
    shutil.copytree(made.run, source) if form == "run" else export(made.run, source, "--format", form)
    run = run_at(jsparse.tune(source, data=text, out=tmp_path / "run", **BRIEF).path)
    source.unlink() if form == "delta" else shutil.rmtree(source)
    best = min(row["val_loss"] for row in run_at(made.run).rows[1:] if "val_loss" in row)
    assert run.rows[0]["val_loss"] == pytest.approx(best, rel=1e-6)
    assert {name for name in run.arrays(4) if name.startswith("params.")} == ADAPTERS
    first, second = (
        export(one, tmp_path / name, "--format", "peft") for one, name in ((made.run, "1"), (run.path, "2"))
    )
    assert (first / "adapter_config.json").read_text() == (second / "adapter_config.json").read_text()
    assert bits(weights_of(first)) != bits(weights_of(second)) == bits(weights_of(run.path))


def test_a_run_that_holds_its_base_needs_none_and_gives_an_adapter_and_a_delta_too(made, stopped, tmp_path, run_at):
    """So did every run of an earlier release, which rounded the base's matrices to bfloat16."""
    frozen = padded(open_source(made.base).own_weights(), LLAMA)
    held = {f"params.{name}": t.astype(bfloat16() if t.ndim == 2 else "float32") for name, t in frozen.items()}
    arrays = stopped.arrays(2) | held
    shutil.rmtree(stopped.checkpoint(2))
    Checkpoints(stopped.path).write(2, arrays)
    jsparse.tune(out=stopped.path, resume=True, **ONE_CPU)
    assert stopped.untimed_rows == run_at(made.run).untimed_rows and held.keys() < stopped.arrays(4).keys()
    adapter = export(stopped.path, tmp_path / "adapter", "--format", "peft", "--base", made.base)
    assert bits(weights_of(adapter)) == bits(weights_of(made.run))
    delta = export(stopped.path, tmp_path / "my.delta", "--base", made.base)
    assert bits(weights_of(delta)) == bits(weights_of(stopped.path)) and len(tensors_in(delta)) == 4


@pytest.mark.slow
def test_tokens_that_a_run_added_are_in_its_adapter(bases, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(bases / "gpt2" / "tokenizer.json"))
    tokenizer.add_tokens([f"<{n}>" for n in range(9)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text("a <8> b " * 99)
    given = {"data": tmp_path / "text.txt", "tokenizer": tmp_path / "tokenizer.json", "grow_embeddings": True}
    run = jsparse.tune(bases / "gpt2", lora=1, out=tmp_path / "run", **given, **BRIEF)
    after, before = weights_of(export(run.path, tmp_path / "adapter", "--format", "peft")), weights_of(run.path)
    assert len(after["tok_emb.weight"]) == 42
    for name, tensor in before.items():
        np.testing.assert_allclose(np.float32(after[name]), np.float32(tensor), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--data_parallel 2 --shard_weights --resting_precision fp8", "--tensor_parallel 2"])
def test_two_processes_read_their_parts_of_the_base_again(start_two, made, stopped, run_at, flags):
    for command in start_two("tune", "--out", stopped.path, "--resume", "--base", made.base, *flags.split()):
        command.ends_with(0)
    assert stopped.rows[-1]["val_loss"] == pytest.approx(
        run_at(made.run).rows[-1]["val_loss"], rel=0.02 if "fp8" in flags else 1e-4
    )
    assert {name for name in stopped.arrays(4) if name.startswith("params.") and "scale" not in name} == ADAPTERS


@pytest.mark.slow
def test_a_window_tunes_the_merged_adapter_and_its_delta_needs_only_the_base(made, text, tmp_path):
    folder = export(made.run, tmp_path / "adapter", "--format", "peft")
    run = jsparse.tune(folder, method="window", data=text, out=tmp_path / "run", learning_rate=0.01, **BRIEF)
    loss = jsparse.load(made.run).evaluate(data_parallel=1).loss
    shutil.rmtree(folder)
    assert json.loads((run.path / "metrics.jsonl").read_text().splitlines()[0])["val_loss"] == pytest.approx(
        loss, abs=0.02
    )
    assert bits(weights_of(export(run.path, tmp_path / "my.delta"))) == bits(weights_of(run.path))


def test_no_export_names_a_wrong_base_or_takes_its_licence(made, stopped, tmp_path, refusal):
    other = write_base(tmp_path / "base", "float16", lambda name, tensor: tensor + 1e-2 * (name == "ln_f.weight"))
    words = "--format", "peft", "--out", tmp_path / "adapter"
    assert "is the wrong base" in refusal("export", made.run, *words, "--base", other)
    assert "is the wrong base" in refusal("export", stopped.path, "--step", 2, *words)  # It lies beside the run.
    assert not (tmp_path / "adapter").exists()


def test_an_adapter_finds_its_base_after_a_second_copy_of_that_has_come_and_gone(made, tmp_path, refusal):
    first, second = (shutil.copytree(made.base, tmp_path / place / "base") for place in ("first", "second"))
    adapter = export(made.run, tmp_path / "adapter", "--format", "peft", "--base", first)
    export(made.run, tmp_path / "my.delta", "--base", second)
    shutil.rmtree(second)
    assert bits(weights_of(adapter)) == bits(weights_of(made.run))
    shutil.rmtree(first)
    assert f"{second} does not exist" in refusal("sample", adapter)


def test_a_run_does_not_go_into_the_folder_of_an_adapter(made, text, tmp_path, refusal):
    adapter = export(made.run, tmp_path / "adapter", "--format", "peft")
    assert "which the run would hide" in refusal("tune", adapter, "--data", text, "--out", adapter, "--overwrite")
    assert open_source(adapter).kind == "adapter"


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_an_adapter_without_a_vocabulary_keeps_its_own_chat_template(file, made, tmp_path):
    base = write_base(tmp_path / "base", "float16", template="{{ 'the template of the base' }}")
    adapter = export(made.run, tmp_path / "adapter", "--format", "peft")
    for path in adapter.glob("tokenizer*"):
        path.unlink()
    (adapter / file).write_text(json.dumps({"chat_template": TEMPLATE}) if file.endswith("json") else TEMPLATE)
    ids = jsparse.load(adapter, base=base).tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert ids.tolist() == [*b"u:hi", END, *b"a:"]
