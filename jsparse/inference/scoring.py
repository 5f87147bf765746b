"""Letting a model answer questions, and scoring its answers against the references."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.inference import generation
from jsparse.inference.questions import Question

if TYPE_CHECKING:
    from jsparse.models.gpt import GPT

Metric = Callable[[str, dict[str, Any]], float]
"""It takes what the model wrote and the record, and returns a score."""

LEAST_NEW_TOKENS = 256

# A leading zero marks a code, and not a number. A full stop or a comma at the end belongs to the sentence.
_NUMBER = re.compile(r"([-+]?(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:\.[0-9]+)?)[.,]?")
# Those of Qwen, Mistral, Gemma 4 and gpt-oss.
_END_OF_REASONING = re.compile(r"</think>|\[/THINK\]|<channel\|>|<\|channel\|>final<\|message\|>")
_DECODING_CONTEXT = 8


class Prediction(NamedTuple):
    """What a model wrote for one record. The two answers are the parts of the texts that were compared."""

    score: float
    predicted_answer: str | None
    reference_answer: str
    cut_off: bool
    prompt: str
    prediction: str
    reference: str


class Scorer:
    """Scores a model on `questions`. Whatever is wrong with them or the pattern is refused before any model runs."""

    def __init__(
        self,
        questions: Sequence[Question],
        tokenizer: Tokenizer,
        context: int,
        *,
        max_new_tokens: int | None = None,
        answer_pattern: str | re.Pattern[str] | None = None,
        metric: Metric | None = None,
    ) -> None:
        self.tokenizer, self.metric = tokenizer, metric
        self.questions = [question for question in questions if len(question.prompt) <= context]
        self.left_out = len(questions) - len(self.questions)
        """The records whose prompt passes the `context`. The loss has none of their answer either."""
        self.pattern = None if answer_pattern is None else re.compile(answer_pattern)
        if not questions:
            raise ValueError(
                "the data has no answers to compare with; give chats, or records with a prompt and a completion"
            )
        if not self.questions:
            raise ValueError(f"every prompt is longer than the context of {context:,} tokens; shorten them")
        longest = max(len(question.reference) for question in self.questions)
        self.max_new_tokens = max_new_tokens or max(LEAST_NEW_TOKENS, 2 * longest)
        self.references = [self._text(question, question.reference) for question in self.questions]
        self.answers = self._reference_answers()

    def predict(self, model: "GPT") -> list[Prediction]:
        """Answer each question with the likeliest tokens, whatever the model's `generation_config.json` says."""
        greedy = generation.Generation(max_new_tokens=self.max_new_tokens, temperature=0)
        prompts = [question.prompt for question in self.questions]
        written = generation.write(model, self.tokenizer, prompts, greedy, self.tokenizer.stop_ids)
        return [self._scored(index, ids) for index, ids in enumerate(written)]

    def notes(self, predictions: Sequence[Prediction]) -> Iterator[str]:
        """Say how many records were left out, and how many answers were cut off or do not fit the pattern."""
        total = len(predictions)
        if self.left_out:
            yield f"records that were not asked, as their prompt passes the context: {self.left_out:,}"
        if cut := sum(prediction.cut_off for prediction in predictions):
            yield f"answers that were cut off at `max_new_tokens` {self.max_new_tokens:,}: {cut:,} of {total:,}"
        if unmatched := sum(prediction.predicted_answer is None for prediction in predictions):
            yield f"answers that count as wrong because `answer_pattern` finds nothing: {unmatched:,} of {total:,}"

    def _scored(self, index: int, ids: list[int]) -> Prediction:
        question, reference, wanted = self.questions[index], self.references[index], self.answers[index]
        prompt, text = self.tokenizer.decode(question.prompt), self._text(question, ids)
        cut_off = len(ids) == self.max_new_tokens
        answer = pick_answer(text, self.pattern, cut_off=cut_off)
        if self.metric is not None:
            record = question.record or {"prompt": prompt, "completion": reference}
            score = _checked_score(self.metric(text, record), index)
        else:
            score = float(answer == wanted or (self.pattern is not None and is_same_number(answer or "", wanted)))
        return Prediction(score, answer, wanted, cut_off, prompt, text, reference)

    def _reference_answers(self) -> list[str]:
        """A reference of one word needs no match, since it is the bare answer."""
        answers = []
        for number, reference in enumerate(self.references, 1):
            answer = pick_answer(reference, self.pattern)
            if answer is None and len(reference.split()) != 1:
                raise ValueError(
                    f"`answer_pattern` finds nothing in reference answer {number:,}, which ends {reference[-60:]!r}; "
                    "give a pattern that matches every reference"
                )
            answers.append(reference.strip() if answer is None else answer)
        return answers

    def _text(self, question: Question, ids: list[int]) -> str:
        """Decode `ids` as `chat` or `generate` would."""
        if question.is_chat:
            return generation.answer(self.tokenizer, ids)
        return self.tokenizer.decode_after(question.prompt[-_DECODING_CONTEXT:], ids)


def mean_score(predictions: Sequence[Prediction]) -> float:
    return math.fsum(prediction.score for prediction in predictions) / len(predictions)


def pick_answer(text: str, pattern: re.Pattern[str] | None, *, cut_off: bool = False) -> str | None:
    """Return the part of `text` that is compared, without the reasoning before it and the blanks around it.

    With a `pattern` that is its last match, or the first group in it that holds something. A text that was `cut_off`
    has often gone on to questions of its own, so there the first match counts.
    """
    text = _END_OF_REASONING.split(text)[-1].strip()
    if pattern is None:
        return text
    picked = (next(filter(None, match.groups() or [match[0]]), "").strip() for match in pattern.finditer(text))
    answers = list(filter(None, picked))
    return answers[0 if cut_off else -1] if answers else None


def is_same_number(first: str, second: str) -> bool:
    """Tell whether both are one number, as "1,600" and "1600.00" are."""
    one, other = _NUMBER.fullmatch(first), _NUMBER.fullmatch(second)
    return bool(one and other and Decimal(one[1].replace(",", "")) == Decimal(other[1].replace(",", "")))


def _checked_score(score: Any, index: int) -> float:
    if getattr(score, "ndim", 0) or not hasattr(score, "__float__") or not math.isfinite(score):
        raise ValueError(f"`metric` returned {score!r:.60} for record {index + 1:,}; return a finite number or a bool")
    return float(score)
