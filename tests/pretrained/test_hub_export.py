"""Hugging Face folders, against those that Transformers itself wrote."""

import dataclasses
import json
import os
import time
from pathlib import Path

import pytest
import safetensors

from jsparse import GPTConfig
from jsparse.io import hub_export
from jsparse.io.hub_config import hub_settings, parse_config
from jsparse.io.tensors import Tensors
from jsparse.store.sources import open_source

HERE = Path(__file__).parent
GPT2 = GPTConfig(use_head_bias=False)
LLAMA = GPTConfig(use_head_bias=False, use_rope=True, use_swiglu=True, norm="rms")


def export(name, folder, change=lambda tensors: tensors):
    config = open_source(HERE / name).model
    tensors = change(open_source(HERE / name).own_weights())
    hub_export.write_hub_folder(folder, tensors, config, {"tokenizer.json": b"{}"}, begin_id=1, stop_ids=[2])
    return folder


def tensors_in(folder):
    """By name: the file, and the type, shape and bytes."""
    return {
        name: (path.name, tensor)
        for path in folder.glob("*.safetensors")
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["gpt2", "llama3", "llama_biased"])
def test_the_tensors_and_settings_are_those_that_transformers_wrote(name, tmp_path):
    folders = export(name, tmp_path / "out"), HERE / name
    ours, theirs = ({name: tensor for name, (_, tensor) in tensors_in(folder).items()} for folder in folders)
    assert ours == theirs
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert ours.keys() - theirs.keys() <= {"torch_dtype", "rope_theta", "rope_scaling", "n_ctx"}
    assert all(
        ours[key] == theirs[key] for key in ours.keys() & theirs.keys() if not key.endswith(("token_id", "version"))
    )
    assert ours["transformers_version"] == "5.0.0"
    assert parse_config(ours) == parse_config(theirs)
    assert json.loads((folders[0] / "generation_config.json").read_text()) == {"bos_token_id": 1, "eos_token_id": 2}
    assert len({path.stat().st_mode for path in folders[0].iterdir()}) == 1


def test_a_large_model_is_sharded_with_a_true_index_and_replaces_an_earlier_export(tmp_path, monkeypatch):
    whole = tensors_in(export("llama3", tmp_path / "out"))
    monkeypatch.setattr(hub_export, "SHARD_BYTES", 4000)
    shards = tensors_in(export("llama3", tmp_path / "out"))
    index, theirs = (
        json.loads((f / "model.safetensors.index.json").read_text()) for f in (tmp_path / "out", HERE / "llama3")
    )
    assert index["weight_map"] == {name: file for name, (file, _) in shards.items()}
    assert index["metadata"]["total_size"] == theirs["metadata"]["total_size"]
    assert all(shards[name][1] == tensor for name, (_, tensor) in whole.items())
    for file in set(index["weight_map"].values()):
        assert sum(len(tensor["data"]) for where, tensor in shards.values() if where == file) <= 4000
    assert not (tmp_path / "out" / "model.safetensors").exists()


def test_a_failed_export_leaves_the_earlier_one(tmp_path):
    def failing(tensors):
        return Tensors(tensors.shapes, lambda name: 1 / 0 if name == "tok_emb.weight" else tensors[name])

    export("gpt2", tmp_path / "out")
    before = contents(tmp_path)
    with pytest.raises(ZeroDivisionError):
        export("llama3", tmp_path / "out", failing)
    assert contents(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_nothing_but_an_export_is_replaced(copy_of, tmp_path, monkeypatch):
    theirs = copy_of("gpt2")
    (export("gpt2", tmp_path / "out") / "README.md").write_text("A model card.")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = contents(tmp_path)
    for out, message in (
        (theirs, "holds config.json"),
        (tmp_path / "out", "holds README.md"),
        (theirs / "config.json", "is a file"),
        (Path(), "the working folder"),
    ):
        with pytest.raises(ValueError, match=message):
            export("gpt2", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [(GPT2, "use_bias", False), (GPT2, "n_kv_head", 2), (GPT2, "norm", "rms")]
    + [(LLAMA, "use_swiglu", False), (LLAMA, "norm", "layer"), (LLAMA, "use_rope", False)]
    + [(LLAMA, name, True) for name in ("use_head_bias", "use_qk_norm", "use_bridge", "parallel_residual")]
    + [(GPT2, name, 2) for name in ("causal_window_size", "sae_k", "ntm_memory_slots")],
)
def test_an_option_that_fits_no_family_is_refused_by_name(family, option, value):
    with pytest.raises(ValueError, match=f"cannot hold `{option}` {value}, as"):
        hub_settings(dataclasses.replace(family, **{option: value}))


def test_any_rotary_scaling_keeps_its_frequencies():
    config = dataclasses.replace(LLAMA, rope_factor=3, rope_short_wavelength=70.7, rope_long_wavelength=333.3)
    assert parse_config(hub_settings(config))[1].rope_frequencies == pytest.approx(config.rope_frequencies, rel=1e-12)


def test_an_export_that_was_saved_over_is_not_replaced(tmp_path):
    weights = export("gpt2", tmp_path / "out") / "model.safetensors"
    os.utime(weights, (0, weights.stat().st_mtime + 60))
    with pytest.raises(ValueError, match=r"model\.safetensors has changed since it was exported"):
        export("gpt2", tmp_path / "out")


def test_an_older_file_that_was_moved_into_an_export_is_not_lost(tmp_path):
    (mine := tmp_path / "mine.json").write_text("my settings")
    config = export("gpt2", tmp_path / "out") / "config.json"
    time.sleep(0.05)  # File times advance in ticks.
    mine.replace(config)
    with pytest.raises(ValueError, match=r"config\.json has changed since it was exported"):
        export("gpt2", tmp_path / "out")
    assert config.read_text() == "my settings"


def test_changing_an_exports_permissions_does_not_hide_an_edit(tmp_path):
    folder = export("gpt2", tmp_path / "out")
    time.sleep(0.05)
    (folder / "config.json").write_text("my settings")
    for path in sorted(folder.iterdir(), key=lambda path: path.name == "jsparse_export.json"):
        path.chmod(0o600)
    with pytest.raises(ValueError, match="has changed since it was exported"):
        export("gpt2", folder)
    assert (folder / "config.json").read_text() == "my settings"
