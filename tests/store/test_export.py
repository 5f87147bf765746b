"""`jsparse export`, and runs that begin from an export."""

import contextlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import jsparse
from jsparse import load, read_nfv1, write_nfv1
from jsparse.cli.main import main
from jsparse.data.tokenizers.loading import TiktokenTokenizer
from jsparse.io.tensors import bfloat16
from jsparse.store.sources import open_source
from tests.store.samples import (
    BEGIN,
    END,
    ON_ONE_CPU,
    PRETRAINED,
    TEMPLATE,
    bits,
    checkpoint_weights,
    export,
    tensors_in,
    write_base,
)

TUNING = "--block_size 32 --batch_size 4 --chunk_size 8 --warmup_steps 0 --anneal_steps 0 --val_fraction 0"
COMPACT = "--optimizer_state compact --active_fraction 0.4 --policy random --steps 2 --learning_rate 0.01"


def train(*words):
    main([*map(str, words), *ON_ONE_CPU])


@pytest.fixture(scope="module")
def exports(finished, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    return {
        "safetensors": export(finished.path, folder / "model.safetensors"),
        "nfv1": export(finished.path, folder / "model.bin", "--format", "nfv1"),
        "run": finished.path,
    }


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a `run` that fine-tuned `base` on chats, and its exports. `base` has since become `moved`."""
    folder = tmp_path_factory.mktemp("tuned")
    write_base(folder / "base")
    turns = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n + 1}"}] for n in range(8)]
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in turns))
    (folder / "template").write_text(TEMPLATE)
    words = f"train --init_from base --data chats.jsonl --chat_template template --out run {TUNING} {COMPACT}".split()
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("JSPARSE_CACHE_DIR", str(folder / "cache"))
        train(*words)
        for kind in ("hf", "delta", "safetensors"):
            export("run", kind, "--format", kind)
    (folder / "base").rename(folder / "moved")
    return SimpleNamespace(folder=folder, run=folder / "run", words=words, base=folder / "moved")


def test_an_export_holds_the_checkpoints_weights_without_padding(exports, finished):
    expected = {name: array[:257] for name, array in checkpoint_weights(finished, 30).items()}
    assert expected["tok_emb.weight"].shape == expected["lm_head.weight"].shape == (257, 16)
    assert bits(tensors_in(exports["safetensors"])) == bits(read_nfv1(exports["nfv1"])) == bits(expected)


@pytest.mark.parametrize("kind", ["run", "hf", "delta", "safetensors"])
def test_every_export_of_a_tuned_run_gives_its_weights_bit_for_bit_and_its_tokenizer(tuned, run_at, kind):
    source = open_source(tuned.folder / kind, tuned.base if kind == "delta" else None)
    weights, tokenizer = dict(source.weights()), source.load_tokenizer()
    if kind in ("hf", "safetensors"):  # They have the bits of the float32 base that the run rounded away.
        assert {tensor.dtype.name for tensor in weights.values()} == {"float32"}
        weights |= {name: tensor.astype(bfloat16()) for name, tensor in weights.items() if tensor.ndim == 2}
    assert bits(weights) == bits(checkpoint_weights(run_at(tuned.run), 2))
    assert (source.model.vocab_size, source.model.positions, source.is_pretrained) == (260, 4096, kind != "run")
    assert (tokenizer.chat_template, tokenizer.begin_of_text, tokenizer.stop_ids) == (TEMPLATE, BEGIN, (256, END))


def test_a_delta_leaves_out_what_the_base_has_and_a_folder_names_its_stop_ids(tuned):
    stored = tensors_in(tuned.folder / "delta")
    rows = sum(tensor.size for name, tensor in stored.items() if name.startswith("rows/") and tensor.ndim == 2)
    assert 0 < rows < 0.5 * (64 * 16 + 3 * 32 * 16)
    assert b"pre_tokenizer" in (tuned.folder / "safetensors").read_bytes()
    assert b"pre_tokenizer" not in (tuned.folder / "delta").read_bytes()
    ids = json.loads((tuned.folder / "hf" / "generation_config.json").read_text())
    assert ids == {"bos_token_id": BEGIN, "eos_token_id": [256, END]}


def test_nfv1_widens_a_tuned_run_and_needs_no_record_of_its_base(tuned, run_at, tmp_path, refusal):
    damaged = shutil.copytree(tuned.run, tmp_path / "run")
    (damaged / "jsparse_base.json").write_text("{")
    assert "jsparse_base.json is damaged" in refusal("export", damaged, "--out", tmp_path / "model.delta")
    expected = {name: array[:260].astype("float32") for name, array in checkpoint_weights(run_at(tuned.run), 2).items()}
    for run in (tuned.run, damaged):
        assert bits(read_nfv1(export(run, tmp_path / "model.nfv1"))) == bits(expected)


@pytest.mark.parametrize("name", ["my_model", "Qwen2.5-0.5B", "llama3.1-tuned", "made.before"])
def test_a_name_without_a_files_ending_gets_a_hugging_face_folder(name, tmp_path):
    (tmp_path / "made.before").mkdir()
    out = export(PRETRAINED / "gpt2", tmp_path / name)
    assert bits(tensors_in(out)) == bits(tensors_in(PRETRAINED / "gpt2"))
    assert json.loads((out / "config.json").read_text())["model_type"] == "gpt2"


def test_a_delta_or_an_export_exports_again_as_its_run_does(tuned, tmp_path):
    delta = load(tuned.folder / "delta", base=tuned.base)
    for kind in ("delta", "safetensors", "hf"):
        assert bits(tensors_in(delta.export(tmp_path / kind, kind).path)) == bits(tensors_in(tuned.folder / kind))
    by_command = export(tuned.folder / "delta", tmp_path / "command", "--base", tuned.base)
    assert bits(tensors_in(by_command)) == bits(tensors_in(tuned.folder / "hf"))
    first = tuned.folder / "safetensors"
    assert export(first, tmp_path / "second.safetensors").read_bytes() == first.read_bytes()
    with pytest.raises(ValueError, match="the delta's own base"):
        delta.export(tuned.base, "hf")
    with pytest.raises(ValueError, match="where this model's weights are read from"):
        load(first).export(first, "safetensors")


def test_an_export_replaces_nothing_but_an_export(tuned, finished, refusal, text, tmp_path):
    theirs = shutil.copy(PRETRAINED.parent / "golden" / "tiny.nfv1", tmp_path)
    assert "is not an export" in refusal("export", finished.path, "--out", text, "--format", "safetensors")
    assert "is not an export" in refusal("export", finished.path, "--out", theirs)
    assert "is not an export" in refusal("export", finished.path, "--out", tuned.base / "model.safetensors")
    assert "is a file" in refusal("export", tuned.run, "--out", tuned.folder / "safetensors")
    assert "the run's own base" in refusal("export", tuned.run, "--out", tuned.base, "--base", tuned.base)
    assert "holds a model" in refusal("train", "--data", text, "--out", shutil.copytree(tuned.base, tmp_path / "hf"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "model.gguf"}, "no format ends in .gguf"),
        ({"path": "model", "format": "gguf"}, "`format` is 'gguf'"),
        ({"path": "model"}, "`use_head_bias` True.*give `format` safetensors"),
        ({"path": ".", "format": "safetensors"}, "`path` . is a folder"),
        ({"path": "model", "dtype": "int8"}, "`dtype` is 'int8'"),
        ({"path": "model.nfv1", "dtype": "bfloat16"}, "drop `dtype`"),
        ({"path": "model", "base": "other"}, "`base` has no effect"),
        ({"path": "model.delta"}, "its base is not known"),
    ],
)
def test_a_mistake_names_its_argument_and_writes_nothing(arguments, message, finished, tmp_path):
    with contextlib.chdir(tmp_path), pytest.raises(ValueError, match=message):
        jsparse.LanguageModel(finished.path).export(**arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["run", "safetensors", "nfv1"])
def test_init_from_starts_at_the_same_weights(tiny, exports, finished, tmp_path, run_at, kind):
    model = tiny[3:] if kind == "nfv1" else ["--batch_size", 4]
    still = ["--steps", 1, "--learning_rate", 1e-30, "--val_fraction", 0]
    train(*tiny[:3], *model, *still, "--init_from", exports[kind], "--out", tmp_path)
    np.testing.assert_equal(checkpoint_weights(run_at(tmp_path), 1), checkpoint_weights(finished, 30))


def test_init_from_names_what_does_not_fit(refusal, tiny, exports, tmp_path):
    def refused(origin, *flags):
        return refusal(*tiny, "--out", tmp_path / "run", "--init_from", origin, *flags)

    assert "--n_head 4 (it was 2)" in refused(exports["safetensors"], "--n_head", 4)
    assert "pos_emb.weight is [16, 16] and not [8, 16]" in refused(exports["run"], "--block_size", 8)
    assert "pos_emb.weight is not in the model" in refused(exports["nfv1"], "--use_rope")
    *kept, (lost, _) = read_nfv1(exports["nfv1"]).items()
    write_nfv1(tmp_path / "between.nfv1", dict(kept))
    assert f"between.nfv1 does not fit the model: {lost} is missing" in refused(tmp_path / "between.nfv1")
    for kind in ("nfv1", "safetensors"):
        (tmp_path / f"cut.{kind}").write_bytes(exports[kind].read_bytes()[:-5])
        assert f"cut.{kind} is cut off" in refused(tmp_path / f"cut.{kind}")


def test_a_run_resumes_by_its_first_command_though_its_source_is_gone(tuned, capsys):
    with contextlib.chdir(tuned.folder):
        train(*tuned.words, "--resume")
    assert "has finished" in capsys.readouterr().out


def test_a_run_from_a_delta_begins_at_its_weights_and_shares_its_base(tuned, run_at, tmp_path):
    origin = ["--init_from", tuned.folder / "delta", "--base", tuned.base, "--data", tuned.folder / "chats.jsonl"]
    still = "--optimizer_state full --active_fraction 1 --steps 1 --learning_rate 1e-30"
    train("train", *origin, *TUNING.split(), *still.split(), "--out", tmp_path / "run")
    first = {name: array.astype("float32") for name, array in checkpoint_weights(run_at(tuned.run), 2).items()}
    delta = export(tmp_path / "run", tmp_path / "second.delta")
    assert bits(open_source(delta).weights()) == bits(checkpoint_weights(run_at(tmp_path / "run"), 1)) == bits(first)
    assert tensors_in(delta).keys() == tensors_in(tuned.folder / "delta").keys()


def test_a_base_that_has_moved_or_changed_is_refused_until_it_is_pointed_to(refusal, tuned, tmp_path):
    words = ["export", tuned.run, "--out", tmp_path / "new.delta"]
    changed = write_base(tmp_path / "changed", change=lambda name, tensor: tensor + (name == "ln_f.weight"))
    assert "with --base" in refusal(*words)
    assert "its weights have changed" in refusal(*words, "--base", changed)
    assert "is the wrong base" in refusal("export", tuned.run, "--out", tmp_path / "folder", "--base", changed)
    assert "--base can point to" in refusal("sample", tuned.folder / "delta")
    assert "is not a delta" in refusal("sample", tuned.base, "--base", changed)
    assert not (tmp_path / "new.delta").exists()
    assert open_source(export(tuned.run, tmp_path / "new.delta", "--base", tuned.base)).kind == "delta"


def test_a_source_that_lacks_something_says_what_to_give(refusal, tuned, exports, text, tmp_path):
    (write_base(tmp_path / "bare") / "tokenizer.json").unlink()
    begin = ["train", "--data", text, "--out", tmp_path / "run", "--init_from"]
    assert "with --tokenizer" in refusal(*begin, tmp_path / "bare")
    assert "with --tokenizer" in refusal("sample", tmp_path / "bare")
    assert "and its tokenizer 259" in refusal("sample", PRETRAINED / "gpt2", "--tokenizer", tuned.base)
    assert "4096 positions" in refusal(*begin, tuned.base, "--block_size", 5000)
    assert "does not say what model" in refusal("sample", exports["nfv1"])
    swapped = {"pat_str": ".", "mergeable_ranks": {bytes([255 - i]): i for i in range(256)}, "special_tokens": {}}
    TiktokenTokenizer("other", **swapped).save(tmp_path / "other")
    assert "another --tokenizer" in refusal(*begin, tuned.base, "--tokenizer", tmp_path / "other")
