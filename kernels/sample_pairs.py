"""Samples several answers to GSM8K's questions, and pairs right ones with wrong ones for preference tuning.

python kernels/sample_pairs.py my_model --data train.jsonl --out pairs.jsonl --held_out test_pairs.jsonl

The records have a `prompt` and a `completion`. An answer is right if it ends in the completion's `####` and number.
One that ends in no `####` and number was cut off or is malformed, and is not used. No answer is in two pairs, and no
question is in both files.
"""

import argparse
import json
import random
import re
import time
from collections.abc import Iterable
from pathlib import Path

import jsparse
from jsparse.inference.scoring import is_same_number

RESULT = re.compile(r"#### (\S+)\s*\Z")

Record = dict[str, str]


def right_and_wrong(answers: Iterable[str], reference: str) -> tuple[list[str], list[str]]:
    """Sort the `answers` that end in a result by whether that is the result of `reference`."""
    (wanted,) = RESULT.findall(reference)
    right: list[str] = []
    wrong: list[str] = []
    for answer in answers:
        if result := RESULT.search(answer):
            (right if is_same_number(result[1], wanted) else wrong).append(answer)
    return right, wrong


def pairs_of(prompt: str, right: list[str], wrong: list[str]) -> list[Record]:
    """Pair the distinct answers in the order in which they were sampled."""
    both = zip(dict.fromkeys(right), dict.fromkeys(wrong), strict=False)
    return [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for chosen, rejected in both]


def write(path: Path, questions: list[list[Record]]) -> int:
    """Write the pairs of all `questions` as JSON Lines, and return their number."""
    lines = [json.dumps(pair) + "\n" for pairs in questions for pair in pairs]
    path.write_text("".join(lines))
    return len(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--held_out", type=Path, required=True)
    parser.add_argument("--held_out_share", type=float, default=0.1, help="of the questions that give a pair")
    parser.add_argument("--limit", type=int, help="ask only so many questions")
    parser.add_argument("--samples", type=int, default=4, help="answers to each question")
    parser.add_argument("--temperature", type=float, default=0.8)
    parser.add_argument("--max_new_tokens", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    records = [json.loads(line) for line in options.data.read_text().splitlines()][: options.limit]
    prompts = [record["prompt"] for record in records for _ in range(options.samples)]
    settings = {name: getattr(options, name) for name in ("temperature", "max_new_tokens", "seed")}
    start = time.perf_counter()
    answers = jsparse.load(options.model).generate(prompts, **settings)
    counts = {"seconds": round(time.perf_counter() - start), "answers": len(answers), "right": 0, "wrong": 0}

    questions = []
    for number, record in enumerate(records):
        own = answers[number * options.samples : (number + 1) * options.samples]
        right, wrong = right_and_wrong(own, record["completion"])
        counts["right"] += len(right)
        counts["wrong"] += len(wrong)
        if pairs := pairs_of(record["prompt"], right, wrong):
            questions.append(pairs)
    random.Random(options.seed).shuffle(questions)
    held = round(options.held_out_share * len(questions))
    counts["questions_with_a_pair"] = len(questions)
    counts["pairs"] = write(options.out, questions[held:])
    counts["held_out_pairs"] = write(options.held_out, questions[:held])
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
