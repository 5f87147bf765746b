"""Tiny FP8 checkpoints in `fp8/`, each with the hashes of the weights that Transformers widens it to.

It needs torch, transformers, accelerate and compressed-tensors, and no jsparse.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers as hf
from compressed_tensors import ModelCompressor, QuantizationConfig
from compressed_tensors.quantization import apply_quantization_config, preset_name_to_scheme
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

HERE = Path(__file__).parent
BLOCK = [4, 8]


def with_transformers(family, folder, **settings):
    """Qwen publishes blocks, and Mistral one factor for each matrix and one for its activations."""
    source, settings = HERE / "families" / family, {"quant_method": "fp8", **settings}
    quantise = Fp8Quantize(SimpleNamespace(quantization_config=hf.FineGrainedFP8Config(**settings))).convert
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight") and "vision" not in name]:
        tensors |= quantise({name: tensors[name]})
        if settings["activation_scheme"] == "static":
            tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].reshape(()).bfloat16()
            tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5).bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def with_compressed_tensors(family, folder):
    model = hf.AutoModelForCausalLM.from_pretrained(HERE / "families" / family)
    scheme = preset_name_to_scheme("FP8_BLOCK", ["Linear"])
    scheme.weights.block_structure, scheme.input_activations.group_size = BLOCK, BLOCK[1]
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.uniform_(0.003, 0.03)
    compressor = ModelCompressor.from_pretrained_model(model, "float-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()


def write_hashes(folder, loader, scratch, **options):
    """The model is saved again, so that its tensors have the names that checkpoints use."""
    model = loader.from_pretrained(folder, **options)
    weights = {name: weight for name, weight in model.state_dict().items() if "_scale" not in name}
    vars(model.config).pop("quantization_config", None)
    plain = loader.from_config(model.config)
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    plain.save_pretrained(scratch)
    tensors = load_file(scratch / "model.safetensors")
    assert {weight.dtype for weight in (*weights.values(), *tensors.values())} == {torch.bfloat16}
    hashes = {
        name: hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()[:16] for name, tensor in tensors.items()
    }
    (folder / "widened.json").write_text(json.dumps(hashes, indent=2) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    blocks, whole, compressed = (HERE / "fp8" / name for name in ("blocks", "whole", "compressed"))
    with_transformers("qwen3", blocks, activation_scheme="dynamic", fmt="e4m3", weight_block_size=BLOCK)
    with_transformers("ministral3_vision", whole, activation_scheme="static", weight_block_size=None)
    with_compressed_tensors("phi3", compressed)
    with tempfile.TemporaryDirectory() as scratch:
        write_hashes(blocks, hf.AutoModelForCausalLM, Path(scratch))
        write_hashes(whole, hf.AutoModelForImageTextToText, Path(scratch))
        widen = hf.CompressedTensorsConfig(run_compressed=False)
        write_hashes(compressed, hf.AutoModelForCausalLM, Path(scratch), quantization_config=widen)
