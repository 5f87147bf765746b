"""The whole job of `jsparse tune --export` in plain PEFT, to be timed from outside.

time python kernels/peer_job.py MODEL train.jsonl OUT [--compile]

The records have a `prompt` and a `completion`. LoRA trains in bfloat16 for one epoch on the nine tenths of them that
jsparse would, in packed rows, and is merged and saved. Nothing is evaluated and no checkpoint is written.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

ROWS, LENGTH, RANK, TRAINED_SHARE, IGNORE = 8, 1024, 16, 0.9, -100


def packed(tokenizer: Any, path: Path) -> torch.Tensor:
    """Return `[rows, LENGTH, 3]`: each token's id, label and position. A record goes to the first row with room."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    records = random.Random(0).sample(records, round(TRAINED_SHARE * len(records)))
    prompts, answers = (tokenizer([record[key] for record in records]).input_ids for key in ("prompt", "completion"))
    rows: list[list[tuple[int, int, int]]] = []
    for prompt, answer in sorted(zip(prompts, answers, strict=True), key=lambda pair: -len(pair[0]) - len(pair[1])):
        ids = [*prompt, *answer, tokenizer.eos_token_id][:LENGTH]
        row = next((row for row in rows if len(row) + len(ids) <= LENGTH), None)
        if row is None:
            rows.append(row := [])
        row += [(id_, IGNORE if place < len(prompt) else id_, place) for place, id_ in enumerate(ids)]
    random.Random(0).shuffle(rows)
    whole = rows[: len(rows) // ROWS * ROWS]  # A last, smaller batch would be compiled anew.
    return torch.tensor([row + [(0, IGNORE, place) for place in range(LENGTH - len(row))] for row in whole])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "data", "out"):
        parser.add_argument(name)
    parser.add_argument(
        "--compile", action="store_true", help="compile the blocks, which share a program, and the loss"
    )
    options, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    base: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16", device_map=device)
    batches = packed(tokenizer, Path(options.data)).to(device).split(ROWS)
    adapters = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters, autocast_adapter_dtype=False).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    adam = torch.optim.AdamW(trained, 1e-3, weight_decay=0, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(adam, len(batches) // 10, len(batches))

    def head_loss(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = base.lm_head(hidden).flatten(0, 1).float()
        return torch.nn.functional.cross_entropy(logits, labels.roll(-1, 1).flatten(), ignore_index=IGNORE)

    loss_of = torch.compile(head_loss, dynamic=False, disable=not options.compile)
    for block in base.model.layers if options.compile else ():
        block.compile(dynamic=False)
    began = time.perf_counter()
    for batch in batches:
        ids, labels, positions = batch.unbind(-1)
        loss = loss_of(base.model(input_ids=ids, position_ids=positions, use_cache=False).last_hidden_state, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        adam.step()
        schedule.step()
        adam.zero_grad()
    print(f"loss {loss.item():.3f} after {len(batches)} steps, in {time.perf_counter() - began:.1f} s")
    model.merge_and_unload().save_pretrained(options.out)
    tokenizer.save_pretrained(options.out)
    if device == "cuda":
        print(f"peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
