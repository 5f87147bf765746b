"""Writes `mxfp4/`: a tiny gpt-oss with random MXFP4 experts, and Transformers' logits. Needs torch and transformers."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from safetensors.torch import save_file

HERE = Path(__file__).parent / "mxfp4"
SIZES = {"vocab_size": 11, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 4}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3, "num_experts_per_tok": 2}

torch.manual_seed(0)
torch.set_grad_enabled(False)
config, tensors = hf.GptOssConfig(**SIZES, architectures=["GptOssForCausalLM"]), {}
for name, weight in hf.GptOssForCausalLM(config).state_dict().items():
    if name.endswith("_proj"):
        experts, columns, rows = weight.shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (experts, rows, columns // 32), dtype=torch.uint8)
    else:
        tensors[name] = (weight + 0.3 * torch.randn_like(weight)).bfloat16()
HERE.mkdir(exist_ok=True)
save_file(tensors, HERE / "model.safetensors", {"format": "pt"})
settings = config.to_diff_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
(HERE / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
model = hf.AutoModelForCausalLM.from_pretrained(HERE, quantization_config=hf.Mxfp4Config(dequantize=True)).float()
tokens = torch.randint(11, (1, 16))
np.savez(HERE / "reference.npz", tokens=tokens.int().numpy(), logits=model(tokens).logits.numpy())
