"""Tiny random adapters that PEFT wrote, each with its logits. Needs torch, transformers and peft, and no jsparse.

python make_adapters.py                  writes `adapters.zip`, with a folder for each family and for each of `VARIANTS`
python make_adapters.py FOLDER...        compares PEFT's logits for exported adapters with those in FOLDER.npz
"""

import json
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers as hf

HERE = Path(__file__).parent
TOKENS = [[5, 30, 3, 17, 36, 9]]
PLAIN = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "v_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 1}, "alpha_pattern": {r"1\.self_attn\.[qv]_proj": 7}, "use_rslora": True}
VARIANTS = {
    "patterns": ("families/mistral", PATTERNS),
    "one_block": ("families/mistral", {"layers_to_transform": [1], "exclude_modules": ["v_proj"]}),
    "regex": ("families/gemma3_vision", {"target_modules": r".*language_model.*\.up_proj|.*vision.*\.q_proj"}),
    "dora": ("families/qwen2", {"use_dora": True}),
    "dora_transposed": ("gpt2", {"use_dora": True, "target_modules": ["c_attn"]}),
    "dora_by_head": ("families/gpt_neox_serial", {"use_dora": True, "target_modules": ["query_key_value"]}),
    "biases": ("families/qwen2", {"bias": "all", "modules_to_save": ["model.norm", "k_proj"]}),
    "tables": ("families/mistral", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "renamed_head": ("families/gpt_neox_serial", {"target_modules": ["dense"], "modules_to_save": ["lm_head"]}),
    "tied_pair": ("families/qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
    "tied_pairs": ("families/qwen2", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    "tied_head": ("families/qwen2", {"modules_to_save": ["lm_head"]}),
    "tied_tables": ("families/qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied_rows": ("families/qwen2", {"trainable_token_indices": [30, 3]}),
    "own_rows": ("families/mistral", {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}}),
    "shared_expert": ("families/qwen3_5_moe_vision", {"target_modules": ["q_proj", "gate_proj", "down_proj"]}),
    "more_tokens": ("families/qwen2", {"vocabulary": 40}),
    "fewer_tokens": ("families/mistral", {"vocabulary": 33}),
}
"""For each kind of adapter, its base and its settings. With `vocabulary`, the base is resized first."""
WITH_EXPERTS = "gpt_oss", "qwen3_5_moe_vision", "qwen3_moe"
"""Their adapters leave the experts alone."""


def load(folder, vocabulary=None):
    """With eager attention, since the default leaves out Gemma 2's soft cap."""
    architecture = getattr(hf, json.loads((folder / "config.json").read_text())["architectures"][0])
    model = architecture.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    if vocabulary not in (None, model.get_input_embeddings().num_embeddings):
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def make(folder, base, vocabulary=None, **settings):
    """Every value is one of bfloat16, so that the files compress."""
    torch.manual_seed(0)
    model = peft.get_peft_model(load(HERE / base, vocabulary), peft.LoraConfig(**PLAIN | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.copy_(((parameter + torch.randn_like(parameter) * 0.2) * 16).round() / 16)
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config = {
        key: sorted(value) if key.endswith("_modules") and type(value) is list else value
        for key, value in config.items()
    }
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": f"./{base}"}))
    model = peft.PeftModel.from_pretrained(load(HERE / base, vocabulary), folder)
    tokens = torch.tensor(TOKENS) % (vocabulary or 37)
    np.savez(folder / "reference.npz", tokens=tokens.int().numpy(), logits=model(tokens).logits[0, -2:].numpy())


def make_all():
    bases = ["gpt2", *(f"families/{path.name}" for path in sorted((HERE / "families").iterdir()))]
    adapters = {Path(base).name: (base, {"target_modules": "all-linear"}) for base in bases} | VARIANTS
    adapters |= {name: (f"families/{name}", {"target_modules": ["q_proj", "o_proj"]}) for name in WITH_EXPERTS}
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(HERE / "adapters.zip", "w") as archive:
        for name, (base, settings) in adapters.items():
            make(Path(folder, name), base, **settings)
            for path in sorted(Path(folder, name).iterdir()):
                archive.writestr(zipfile.ZipInfo(f"{name}/{path.name}"), path.read_bytes(), zipfile.ZIP_DEFLATED, 9)


def compare(folder):
    """FOLDER.npz holds the `base`, the `tokens` and our `logits`. Any warning of PEFT is an error."""
    with np.load(folder.with_suffix(".npz")) as ours:
        base = load(Path(str(ours["base"])), ours["logits"].shape[-1])
        with warnings.catch_warnings(action="error"):
            model = peft.PeftModel.from_pretrained(base, folder)
        error = np.abs(model(torch.tensor(ours["tokens"])).logits.numpy() - ours["logits"]).max()
    print(f"{folder.name}: {type(base).__name__}, logits within {error:.1e}")
    assert error < 1e-4


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hf.logging.disable_progress_bar()
    for folder in sys.argv[1:]:
        compare(Path(folder))
    if not sys.argv[1:]:
        make_all()
