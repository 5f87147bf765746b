"""Times greedy answers to GSM8K's test questions, by jsparse and by Transformers' batched `generate`.

python kernels/time_generation.py my_model --test test.jsonl [--peer_python PYTHON]

The records have a `prompt`. Each library runs in a process of its own, twice: the first run includes compilation.
Transformers gets the prompts sorted by length. It prints seconds, peak GiB, and how many answers are the same.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Library = tuple[Callable[[list[str]], list[str]], Callable[[], int]]
"""A function that answers prompts, and one that returns the device's peak bytes, which are 0 on a CPU."""


def with_jsparse(options: argparse.Namespace) -> Library:
    import jax

    import jsparse

    model = jsparse.load(options.folder, dtype=options.dtype)
    jax.block_until_ready(model.model)
    settings = {"max_new_tokens": options.max_new_tokens, "batch_size": options.batch_size}
    return (
        lambda prompts: model.generate(prompts, temperature=0, **settings),
        lambda: (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0),
    )


def with_transformers(options: argparse.Namespace) -> Library:
    import torch
    import transformers

    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a kernel for every new length.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=options.dtype)
    model.to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    settings = {"max_new_tokens": options.max_new_tokens, "pad_token_id": tokenizer.eos_token_id}

    def answer(prompts: list[str]) -> list[str]:
        order = sorted(prompts, key=lambda prompt: len(tokenizer.encode(prompt)))
        answers: dict[str, str] = {}
        for start in range(0, len(order), options.peer_batch_size):
            batch = order[start : start + options.peer_batch_size]
            inputs = tokenizer(batch, padding=True, return_tensors="pt").to(device)
            written = model.generate(**inputs, do_sample=False, **settings)[:, inputs["input_ids"].shape[1] :]
            answers.update(zip(batch, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True))
        return [answers[prompt] for prompt in prompts]

    return answer, torch.cuda.max_memory_allocated if device == "cuda" else lambda: 0


LIBRARIES = {"jsparse": with_jsparse, "transformers": with_transformers}


def measure(options: argparse.Namespace) -> dict[str, Any]:
    prompts = [json.loads(line)["prompt"] for line in Path(options.test).read_text().splitlines()][: options.limit]
    answer, peak_bytes = LIBRARIES[options.only](options)
    result: dict[str, Any] = {}
    for name in ("first_seconds", "seconds"):
        start = time.perf_counter()
        result["answers"] = answer(prompts)
        result[name] = round(time.perf_counter() - start, 2)
    return result | {"peak_gib": round(peak_bytes() / 2**30, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--test", required=True)
    parser.add_argument("--limit", type=int, help="answer only so many")
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--peer_batch_size", type=int, default=256)
    parser.add_argument("--peer_python", default=sys.executable, help="an interpreter that has Transformers")
    parser.add_argument("--only", choices=LIBRARIES, help="run one library, and print its answers too")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(measure(options)))
        return
    answers = []
    for library, python in zip(LIBRARIES, (sys.executable, options.peer_python), strict=True):
        output = subprocess.check_output([python, __file__, *sys.argv[1:], "--only", library])
        result = json.loads(output.splitlines()[-1])
        answers.append(result.pop("answers"))
        print(library, json.dumps(result), flush=True)
    same = sum(ours == theirs for ours, theirs in zip(*answers, strict=True))
    print(f"{same} of {len(answers[0])} answers are the same")


if __name__ == "__main__":
    main()
