"""Scores a Hugging Face folder with Transformers, so that no code of jsparse judges its own result.

python kernels/score_export.py my_model --test test.jsonl --english shakespeare.txt [--answers]

The test records have `text`, `prompt` and `completion`, or `messages`. It prints their loss and that of the English
text. With `--answers` it also answers each record greedily: a completion is right if the number after its `####` is,
and a chat if all of the answer is. A chat model is then also asked twenty ordinary questions.
"""

import argparse
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

ROW, TOKENS_AT_ONCE, ANSWERS_AT_ONCE, NEW_TOKENS = 1024, 4096, 256, 256
QUESTIONS = """What is the capital of France?|How many legs does a spider have?|Who wrote Romeo and Juliet?
What is photosynthesis?|Tell me a joke.|How do I make a cup of tea?|What is 7 times 8?|Name three primary colours.
Why do leaves change colour in autumn?|What is the largest planet?|Can you recommend a good book?
How does a rainbow form?|Write a short greeting for a birthday card.|What language is spoken in Brazil?
What is the boiling point of water?|Give me a tip for sleeping better.|What is a noun?
How far is the Moon from the Earth?|Describe a dog in one sentence.|When did the Second World War end?"""

Record = dict[str, Any]
Pair = tuple[list[int], list[int]]
"""The ids of a context, and those after it that carry a loss."""


class Scorer:
    def __init__(self, folder: str) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        # GPT-2's logits are too large for bfloat16.
        dtype = (
            torch.float32 if transformers.AutoConfig.from_pretrained(folder).model_type == "gpt2" else torch.bfloat16
        )
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=self.device)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def pairs(self, record: Record) -> list[Pair]:
        end = self.tokenizer.eos_token_id
        if "text" in record:
            ids = self._ids(record["text"])
            return [(ids[i : i + 1], ids[i + 1 : i + ROW]) for i in range(0, len(ids) - 1, ROW - 1)]
        if "messages" in record:
            render = functools.partial(self.tokenizer.apply_chat_template, tokenize=False)
            prompt = render(record["messages"][:-1], add_generation_prompt=True)
            answer = render(record["messages"]).removeprefix(prompt).partition(self.tokenizer.eos_token)[0]
            return [(self._ids(prompt), [*self._ids(answer), end])]
        return [(self._ids(record["prompt"]), [*self._ids(record["completion"]), end])]

    def loss(self, records: Sequence[Record]) -> float:
        pairs = sorted((pair for record in records for pair in self.pairs(record)), key=lambda p: -sum(map(len, p)))
        total, count = 0.0, sum(len(answer) for _, answer in pairs)
        while pairs:
            length = sum(map(len, pairs[0]))
            batch, pairs = pairs[: TOKENS_AT_ONCE // length], pairs[TOKENS_AT_ONCE // length :]
            ids = self._tensor([(c + a + [0] * length)[:length] for c, a in batch])
            labels = self._tensor([([-100] * len(c) + a + [-100] * length)[1:length] for c, a in batch])
            logits = self.model(ids[:, :-1], use_cache=False).logits.float()
            total += torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum").item()
        return total / count

    def answers(self, records: Sequence[Record], new_tokens: int = NEW_TOKENS) -> list[str]:
        prompts = [self.pairs(record)[0][0] for record in records]
        order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
        written: dict[int, list[int]] = {}
        for start in range(0, len(order), ANSWERS_AT_ONCE):
            batch = order[start : start + ANSWERS_AT_ONCE]
            written.update(zip(batch, self._greedy([prompts[index] for index in batch], new_tokens), strict=True))
        return [self.tokenizer.decode(written[index]) for index in range(len(prompts))]

    def _greedy(self, prompts: list[list[int]], new_tokens: int) -> list[list[int]]:
        """Decode greedily. Unlike `generate`, this drops a row that has ended, which more than halves the time."""
        longest = max(map(len, prompts))
        ids = self._tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
        mask = self._tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        written: list[list[int]] = [[] for _ in prompts]
        live, cache = written, transformers.DynamicCache()
        for _ in range(new_tokens):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            result = self.model(
                ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
            )
            tokens = result.logits[:, -1].argmax(-1).tolist()
            rows = [row for row, token in enumerate(tokens) if token != self.tokenizer.eos_token_id]
            if not rows:
                break
            if len(rows) < len(live):
                cache.batch_select_indices(self._tensor(rows))
                live, mask, tokens = [live[row] for row in rows], mask[rows], [tokens[row] for row in rows]
            for answer, token in zip(live, tokens, strict=True):
                answer.append(token)
            ids, mask = self._tensor(tokens)[:, None], torch.nn.functional.pad(mask, (0, 1), value=1)
        return written

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, device=self.device)


def is_right(answer: str, record: Record) -> bool:
    if "messages" in record:
        return answer.strip() == record["messages"][-1]["content"]
    got, wanted = (re.findall(r"#### (\S+)", text.replace(",", ""))[:1] for text in (answer, record["completion"]))
    return got == wanted


@torch.inference_mode()
def score(folder: str, test: str, english: str, *, answers: bool = False) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would build a kernel for every new length.
    scorer, records = Scorer(folder), [json.loads(line) for line in Path(test).read_text().splitlines()]
    result: dict[str, Any] = {
        "loss": scorer.loss(records),
        "english": scorer.loss([{"text": Path(english).read_text()}]),
    }
    if answers:
        result |= {"right": sum(map(is_right, scorer.answers(records), records)), "of": len(records)}
    if answers and "messages" in records[0]:
        unanswered = {"role": "assistant", "content": ""}
        chats = [[{"role": "user", "content": question}, unanswered] for question in re.split(r"[|\n]", QUESTIONS)]
        result["ordinary"] = scorer.answers([{"messages": chat} for chat in chats], 48)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--test", required=True)
    parser.add_argument("--english", required=True)
    parser.add_argument("--answers", action="store_true")
    print(json.dumps(score(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
