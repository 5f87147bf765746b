"""Write this folder's tiny random checkpoints, and the logits that Transformers gives. Needs torch and transformers."""

from pathlib import Path

import numpy as np
import torch
import transformers as hf

HERE = Path(__file__).parent
REAL = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
LLAMA = {"vocab_size": 37, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 3}
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
TINY = {
    "gpt2": hf.GPT2Config(
        vocab_size=37, n_positions=48, n_embd=12, n_layer=2, n_head=3, bos_token_id=0, eos_token_id=0
    ),
    "llama3": hf.LlamaConfig(
        **LLAMA, num_key_value_heads=1, rope_parameters={"rope_type": "llama3", "rope_theta": 100.0, **SCALING}
    ),
    "llama_biased": hf.LlamaConfig(**LLAMA, attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
}


def logits(origin, vocab_size, stride):
    tokens = np.random.default_rng(0).integers(vocab_size, size=(2, 40))
    model = hf.AutoModelForCausalLM.from_pretrained(origin, dtype=torch.float32).eval()
    return {"tokens": tokens.astype("int32"), "logits": model(torch.tensor(tokens)).logits[..., ::stride].numpy()}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    results = {name: logits(name, 49152, 997) for name in REAL}
    for name, config in TINY.items():
        model = hf.AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():
            parameter.normal_(0, 0.5)
        model.to(torch.bfloat16).save_pretrained(HERE / name, max_shard_size="8KB" if name == "llama3" else "1MB")
        (HERE / name / "generation_config.json").unlink()
        results[name] = logits(HERE / name, 37, 1)
    np.savez(HERE / "logits.npz", **{f"{name}/{k}": array for name in results for k, array in results[name].items()})
