"""Write TRL's losses, metrics and gradients for `trl_case`. Needs torch and trl; the files are from TRL 1.21.

python -m tests.preference.make_references
"""

import json
import string
import tempfile
from pathlib import Path

import datasets
import safetensors.torch
import tokenizers
import torch
import transformers
import trl

from tests.preference.trl_case import BETA, LABELLED, PAIRS, policy

HERE = Path(__file__).parent
CASES = {"dpo": (trl.DPOTrainer, trl.DPOConfig, PAIRS), "kto": (trl.KTOTrainer, trl.KTOConfig, LABELLED)}
METRICS = "logps/chosen", "logps/rejected", "rewards/margins", "rewards/accuracies", "kl"


def character_tokenizer():
    characters = ["<|endoftext|>", *string.ascii_lowercase, *" .\n012"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(characters)}, []))
    tokenizer.add_special_tokens(characters[:1])
    end = characters[0]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end, pad_token=end)


def results(name, scratch):
    trainer_class, config_class, records = CASES[name]
    folder = HERE.parent / "pretrained" / "llama3"
    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for _ in "ab")
    for weight in model.parameters():
        weight.data = torch.from_numpy(policy(weight.data.numpy()))
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    config = config_class(scratch, beta=BETA, per_device_train_batch_size=len(records), **plain)
    data = datasets.Dataset.from_list(records)
    # KTO mismatches each record with the one before. The training set is shuffled first, and the other is not.
    sets = {"train_dataset": data, "eval_dataset": data}
    trainer = trainer_class(model, reference, args=config, processing_class=character_tokenizer(), **sets)
    loss = trainer.compute_loss(model.train(), trainer.data_collator(list(trainer.eval_dataset)))
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    safetensors.torch.save_file(gradients, HERE / f"{name}_gradients.safetensors")
    logged = trainer._metrics["train"]
    return {"loss": loss.item()} | {metric: logged[metric][0] for metric in METRICS if metric in logged}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: results(name, scratch) for name in CASES}
    (HERE / "trl.json").write_text(json.dumps(found, indent=2) + "\n")
