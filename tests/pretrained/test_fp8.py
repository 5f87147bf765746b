"""FP8 checkpoints, against the weights that Transformers widens them to, whose hashes `make_fp8.py` stored."""

import hashlib
import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import jsparse
from jsparse.store.sources import open_source

FP8 = Path(__file__).parent / "fp8"
DOWN = "model.layers.0.mlp.down_proj.weight"
TYPES = {"F8_E4M3": ml_dtypes.float8_e4m3fn, "BF16": ml_dtypes.bfloat16, "F32": np.float32}
COMPRESSED = json.loads((FP8 / "compressed" / "config.json").read_text())["quantization_config"]


def stored(folder):
    entries = safetensors.deserialize((folder / "model.safetensors").read_bytes())
    return {name: np.frombuffer(one["data"], TYPES[one["dtype"]]).reshape(one["shape"]) for name, one in entries}


def hashes_of_export(source, folder):
    jsparse.load(source).export(folder)
    return {name: hashlib.sha256(tensor.tobytes()).hexdigest()[:16] for name, tensor in stored(folder).items()}


def widened(name):
    return json.loads((FP8 / name / "widened.json").read_text())


@pytest.mark.parametrize("name", ["blocks", "whole", "compressed"])
def test_an_export_has_the_bits_that_transformers_widens_to_and_is_not_quantised(name, tmp_path):
    assert hashes_of_export(FP8 / name, tmp_path / "out") == widened(name)
    assert "quant" not in (tmp_path / "out" / "config.json").read_text()


def test_some_rows_are_those_of_the_whole_matrix():
    weights, name = open_source(FP8 / "blocks").own_weights(), "blocks.0.attn.c_attn.weight"
    for rows in (slice(0, 3), slice(3, 41), slice(50, None)):
        np.testing.assert_array_equal(weights.rows(name, rows), weights[name][rows])


def test_factors_may_lie_in_another_shard(copy_of, tmp_path):
    folder = copy_of("fp8/blocks")
    tensors = stored(folder)
    where = {name: f"model-0000{1 + ('scale' in name)}-of-00002.safetensors" for name in tensors}
    for file in set(where.values()):
        save_file({name: tensors[name] for name in tensors if where[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    assert hashes_of_export(folder, tmp_path / "out") == widened("blocks")


def test_the_last_blocks_may_be_cut_short_and_a_float32_model_is_widened_exactly(copy_of):
    settings = {"quant_method": "fp8", "weight_block_size": [5, 7]}
    folder, rng = copy_of("fp8/blocks", quantization_config=settings, dtype="float32"), np.random.default_rng(0)
    tensors = stored(folder)
    for name in [name for name in tensors if name.endswith("_scale_inv")]:
        rows, columns = tensors[name.removesuffix("_scale_inv")].shape
        tensors[name] = rng.random(((rows + 4) // 5, (columns + 6) // 7), np.float32)
    save_file(tensors, folder / "model.safetensors")
    wanted = tensors[DOWN].astype("float32") * np.kron(tensors[f"{DOWN}_scale_inv"], np.ones((5, 7), "f"))[:16, :24]
    np.testing.assert_array_equal(open_source(folder).own_weights()["blocks.0.mlp.c_proj.weight"], wanted, strict=True)


def test_a_tuned_model_is_exported_unquantised(bases, text, tmp_path):
    base = shutil.copytree(FP8 / "blocks", tmp_path / "base")
    settings = {"lora": 2, "learning_rate": 0.01, "steps": 1, "block_size": 16, "batch_size": 2, "data_parallel": 1}
    shutil.copy(bases / "llama3" / "tokenizer.json", base)
    jsparse.tune(base, data=text, out=tmp_path / "run", export=tmp_path / "out", log=None, **settings)
    tensors = load_file(tmp_path / "out" / "model.safetensors")
    assert tensors.keys() == widened("blocks").keys()
    assert {tensor.dtype.name for tensor in tensors.values()} == {"bfloat16"}
    assert "quant" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "bitsandbytes", "load_in_4bit": True},
        {"quant_method": "fbgemm_fp8"},
        {"group_size": 64, "bits": 4},
        {"quant_method": "fp8", "weight_block_size": [0, 8]},
        {"quant_method": "fp8", "weight_block_size": "128"},
        {"quant_method": "compressed-tensors"},
        COMPRESSED | {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
        COMPRESSED | {"config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 8, "strategy": "block"}}}},
        "fp8",
    ],
)
def test_any_other_quantisation_is_refused_with_advice(settings, copy_of):
    with pytest.raises(ValueError, match=r"my \[model\]: it is quantised.*; take the unquantised model"):
        open_source(copy_of("fp8/blocks", quantization_config=settings))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{DOWN}_scale_inv", None, "is not a matrix with a .*weight_scale_inv; take the unquantised"),
        (f"{DOWN}_scale_inv", np.transpose, "does not fit the blocks"),
        (f"{DOWN}_scale_inv", lambda factors: factors.astype("uint8"), "has type U8; take the unquantised"),
        (DOWN, lambda matrix: matrix.view("int8"), "has type I8; take the unquantised"),
        (DOWN, lambda matrix: matrix.astype("float32"), "hold .*weight_scale_inv"),
    ],
)
def test_a_matrix_and_factors_that_do_not_belong_together_are_refused(name, change, message, copy_of):
    tensors = stored(folder := copy_of("fp8/blocks"))
    tensor = tensors.pop(name)
    save_file(tensors | ({name: change(tensor).copy()} if change else {}), folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        open_source(folder).own_weights()


def test_fp8_matrices_are_refused_if_the_config_does_not_say_how_to_widen_them(copy_of):
    with pytest.raises(ValueError, match="has type F8_E4M3; take the unquantised"):
        open_source(copy_of("fp8/blocks", quantization_config=None)).own_weights()
