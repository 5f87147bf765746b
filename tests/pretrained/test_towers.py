"""A model that was published with a vision tower is exported with it."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jsparse
from jsparse.io.tensors import bfloat16

TOWER = {"model.visual.limit": np.array(2.5, np.float32), "mtp.position_ids": np.arange(3)}


@pytest.fixture
def base(copy_of):
    folder = copy_of("families/qwen3_5_vision", _name_or_path="/home/ada/model")
    bfloat16()
    save_file(load_file(folder / "model.safetensors") | TOWER, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    vocabulary = {"type": "WordLevel", "vocab": {f"w{i}": i for i in range(37)}, "unk_token": "w0"}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [{"id": 37, "content": "<new>", "special": True, **flags}]
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": vocabulary, "added_tokens": added}))
    return folder


def test_a_tuned_model_is_exported_with_the_towers_of_its_base_or_says_why_not(base, tmp_path):
    data = [{"input_ids": [3, 37, 5, 8, 13, 21]}] * 2
    settings = {"steps": 2, "batch_size": 2, "data_parallel": 1, "learning_rate": 0.1, "grow_embeddings": True}
    out = tmp_path / "out"
    run = jsparse.tune(base, data=data, val_data=data, out=tmp_path / "run", export=out, log=None, **settings)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, out))
    assert after.keys() == before.keys()
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "model.language_model.layers.0.linear_attn.in_proj_z.weight" in changed
    assert all(name.startswith("model.language_model.") for name in changed)
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, base))
    assert all(ours[key] == theirs[key] for key in ("architectures", "model_type", "vision_config", "image_token_id"))
    assert ours["text_config"]["vocab_size"] == jsparse.load(out).model.config.vocab_size == 38
    assert "/home/ada" not in json.dumps(ours)
    assert (out / "preprocessor_config.json").read_text() == '{"patch_size": 2}'

    shutil.rmtree(base)
    notes = []
    jsparse.load(run.path, log=notes.append).export(tmp_path / "alone")
    assert any("holds the language model alone" in note for note in notes)
    assert json.loads((tmp_path / "alone" / "config.json").read_text())["architectures"] == ["Qwen3_5ForCausalLM"]
