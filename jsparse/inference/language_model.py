"""A trained model to use: generate, chat, evaluate and export. JAX is imported only when a weight is needed."""

import contextlib
import dataclasses
import functools
import numbers
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from jsparse.config.data import SourceConfig
from jsparse.config.scoring import check_scoring
from jsparse.config.training import Execution
from jsparse.data.dataset import Dataset
from jsparse.data.in_memory import Data, as_paths, removed_afterwards
from jsparse.data.loader import with_chosen_template
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.inference.evaluation import Evaluation, chosen_data, evaluate
from jsparse.inference.generation import AnswerStream, answer, continuation, generation_for, prompt_ids, write
from jsparse.inference.predictions_file import predictions_writer
from jsparse.inference.questions import questions_in, read_questions
from jsparse.inference.scoring import Metric, Scorer, mean_score
from jsparse.printable import Log, printable
from jsparse.store.export import Export, Format, export
from jsparse.store.sources import Name, Step, open_source

if TYPE_CHECKING:
    from jax.typing import DTypeLike

    from jsparse.models.gpt import GPT

Messages = Sequence[Mapping[str, Any]]


def load(
    source: Name,
    *,
    step: Step = None,
    base: Name | None = None,
    dtype: "DTypeLike | None" = None,
    tokenizer: Name | None = None,
    device: str = "auto",
    log: Log | None = None,
) -> "LanguageModel":
    """Load a run's folder, an export, a delta, or a Hugging Face model or PEFT adapter in a folder or on the hub.

    `step` names a run's checkpoint: a number, "best" for the lowest validation loss, or "last". By default it is the
    best of a run that has ended, and else the last. `base` is where the base of a delta, an adapter or a LoRA run is
    now, if it has moved. `dtype` is that of the activations: by default bfloat16 on an accelerator, and float32 on a
    CPU. `tokenizer` is for a model that comes without one, or brings another chat template. `log` is called with each
    note; by default they go to standard error.
    """
    loaded = LanguageModel(source, step=step, base=base, dtype=dtype, tokenizer=tokenizer, device=device, log=log)
    loaded._tokenizer_if_any()
    loaded._source.weights(log=loaded._log)
    return loaded


def load_pretrained(name_or_folder: Name, *, dtype: "DTypeLike | None" = None) -> "GPT":
    """Return the `GPT` of `load(name_or_folder)` in a form to train, on the default device.

    By default the parameters are float32, so that small updates are not lost, and the activations are bfloat16 on an
    accelerator. `dtype` is the type of both the activations and the matrices. The host holds one tensor at a time.
    """
    return LanguageModel(name_or_folder)._build(dtype, matrix_dtype="float32" if dtype is None else dtype)


class LanguageModel:
    """A model with its tokenizer, as `load` returns it.

    The constructor takes `load`'s arguments, but reads the tokenizer and the weights only when they are first needed.
    """

    def __init__(
        self,
        source: Name,
        *,
        step: Step = None,
        base: Name | None = None,
        dtype: "DTypeLike | None" = None,
        tokenizer: Name | None = None,
        device: str = "auto",
        log: Log | None = None,
    ) -> None:
        chosen: dict[str, Any] = {"device": device, "dtype": _type_name(dtype)}
        self._execution = Execution(**chosen)
        self._source = open_source(source, base, step=step)
        self._config = self._source.described_model()
        self._given_tokenizer = os.fspath(tokenizer) if tokenizer else None
        self._log = _note if log is None else log

    def __repr__(self) -> str:
        step = "" if self.step is None else f", step={self.step}"
        return f"LanguageModel({self._source.name!r}{step})"

    @property
    def step(self) -> int | None:
        """The step of a run's checkpoint, and `None` for another source."""
        return self._source.step

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Its `encode` gives the ids of a text, and its `decode` the text of ids."""
        return self._source.load_tokenizer(self._given_tokenizer)

    @functools.cached_property
    def model(self) -> "GPT":
        """The `GPT`, with its whole context. Its weights go to the device when this is first used."""
        return self._on_its_device(self._log)

    @overload
    def generate(self, prompt: str = "", **settings: Any) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, prompt: Iterable[str], **settings: Any) -> list[str]: ...
    def generate(
        self,
        prompt: str | Iterable[str] = "",
        *,
        parse_special_tokens: bool = False,
        special_tokens_as_text: bool = False,
        **settings: Any,
    ) -> str | list[str]:
        """Return the text that follows `prompt`, up to the end of the document. A list of prompts gives a list.

        The settings are `max_new_tokens` (200), `seed` (0), `temperature` (0 takes the likeliest token), `top_k`,
        `top_p`, `min_p` and `repetition_penalty`. The last five follow the model's `generation_config.json`; where it
        is silent, the temperature is 0.8 and the others are off. As many prompts are continued at once as fit the free
        memory, up to `batch_size`, which is by default 512 on an accelerator and 32 on a CPU.

        A prompt that seems to have been through a template needs `parse_special_tokens` or `special_tokens_as_text`.
        """
        if parse_special_tokens and special_tokens_as_text:
            raise ValueError("`parse_special_tokens` and `special_tokens_as_text` contradict each other; give one")
        several = isinstance(prompt, Iterable) and not isinstance(prompt, str | bytes | Mapping)
        texts: list[Any] = list(prompt) if several else [prompt]
        tokenizer = self.tokenizer
        encode = functools.partial(prompt_ids, tokenizer, parse=parse_special_tokens, as_text=special_tokens_as_text)
        prompts = _encoded(encode, texts, "prompt")
        written = self._write(prompts, settings, tokenizer.end_ids)
        results = [continuation(tokenizer, text, ids) for text, ids in zip(texts, written, strict=True)]
        return results if several else results[0]

    @overload
    def chat(self, messages: Messages, *, stream: Callable[[str], object] | None = None, **settings: Any) -> str: ...
    @overload
    def chat(self, messages: Sequence[Messages], **settings: Any) -> list[str]: ...
    def chat(
        self, messages: Messages | Sequence[Messages], *, stream: Callable[[str], object] | None = None, **settings: Any
    ) -> str | list[str]:
        """Return the assistant's answer to `messages`, dicts with `role` and `content`, under the chat template.

        A list of conversations gives a list. The settings are those of `generate`. `stream` is called with each piece
        of one conversation's answer as it is written.
        """
        tokenizer = self.tokenizer

        def encode(conversation: Messages) -> list[int]:
            if isinstance(conversation, list | tuple) and not conversation:
                raise ValueError("the conversation is empty; give at least the user's turn")
            return tokenizer.encode_chat(conversation).tolist()

        several = isinstance(messages, list | tuple) and any(isinstance(first, list | tuple) for first in messages[:1])
        prompts = _encoded(encode, messages if several else [messages], "messages")
        if stream is not None and (several or not callable(stream)):
            raise ValueError("`stream` must be a function, and goes with one conversation")
        pieces = None if stream is None else AnswerStream(tokenizer, stream)
        answers = [answer(tokenizer, ids) for ids in self._write(prompts, settings, tokenizer.stop_ids, pieces)]
        if pieces is not None:
            pieces.show(answers[0])
        return answers if several else answers[0]

    def evaluate(
        self,
        data: Data | None = None,
        *,
        generate: bool = False,
        max_new_tokens: int | None = None,
        answer_pattern: str | re.Pattern[str] | None = None,
        metric: Metric | None = None,
        predictions: Name | None = None,
        batch_size: int | None = None,
        block_size: int | None = None,
        encoding: str | None = None,
        text_field: str = SourceConfig.text_field,
        chat_template: Name | None = None,
        columns: Mapping[str, str] | Sequence[str] = (),
        ignore_fields: Sequence[str] = (),
        objective: str = SourceConfig.objective,
        prompt_format: str = SourceConfig.prompt_format,
        whole_chats: bool = False,
        parse_special_tokens: bool = False,
        special_tokens_as_text: bool = False,
        skip_bad_records: bool = False,
        pack: bool = False,
        tensor_parallel: int = Execution.tensor_parallel,
        data_parallel: int | None = None,
    ) -> Evaluation:
        """Return the `loss`, `perplexity` and `token_accuracy` on `data`, by default a run's validation data.

        With `generate` the model also writes each record's last answer, greedily, and `exact_match` is the share that
        it gets right. `answer_pattern` picks the part to compare out of both texts. Or `metric(prediction, record)`
        gives each answer's score, and `exact_match` is their mean. `predictions` names a JSON Lines file for the
        answers. `max_new_tokens` is by default twice the longest reference, and at least 256.

        On pairs, a DPO run gives its own `loss`, with `margin` and `ranking_accuracy` against the model that it began
        from. Any other model is scored on the chosen answers. `objective` decides otherwise.

        It scores the stored weights, not `model`, and they are on the devices only during the call.
        """
        scoring: dict[str, Any] = {"max_new_tokens": max_new_tokens, "answer_pattern": answer_pattern, "metric": metric}
        check_scoring("generate", generate, **scoring, predictions=predictions)
        if generate and tensor_parallel > 1:
            raise ValueError("`generate` needs the whole model on one device; leave out it or `tensor_parallel`")
        for name, size in (("batch_size", batch_size), ("block_size", block_size)):
            if size is not None and not (isinstance(size, numbers.Integral) and size >= 1):
                raise ValueError(f"`{name}` must be a whole number of at least 1, not {size!r}")
        execution = dataclasses.replace(self._execution, tensor_parallel=tensor_parallel, data_parallel=data_parallel)
        template = None if chat_template is None else os.fspath(chat_template)
        source = SourceConfig(
            as_paths(data, "data"),
            encoding=encoding,
            text_field=text_field,
            chat_template=template,
            columns=columns,  # type: ignore[arg-type]
            ignore_fields=ignore_fields,  # type: ignore[arg-type]
            objective=objective,  # type: ignore[arg-type]
            prompt_format=prompt_format,  # type: ignore[arg-type]
            whole_chats=whole_chats,
            parse_special_tokens=parse_special_tokens,
            special_tokens_as_text=special_tokens_as_text,
            skip_bad_records=skip_bad_records,
        )
        if not source.data and self._source.record and (block_size or template or self._given_tokenizer):
            raise ValueError(
                "a run's validation data has its own context, tokenizer and template; give `data` to change them"
            )
        with removed_afterwards(source.data), contextlib.ExitStack() as stack:
            if predictions is not None:
                save = stack.enter_context(predictions_writer(Path(predictions).expanduser(), self._files_of(source)))
            chosen = chosen_data(self._source, source)
            scorer = self._scorer(chosen, **scoring) if generate else None
            result = evaluate(
                self._source, self.tokenizer, chosen, execution, batch_size, block_size, self._log, pack=pack
            )
            if scorer is None:
                return result
            with self._on_device():
                predicted = scorer.predict(self._on_its_device(log=lambda repeated_note: None))
            if predictions is not None:
                save(predicted)
        for note in scorer.notes(predicted):
            self._log(note)
        return result._replace(exact_match=mean_score(predicted), answers=len(predicted))

    def export(
        self, path: Name, format: Format | None = None, *, base: Name | None = None, dtype: "DTypeLike | None" = None
    ) -> Export:
        """Write the stored weights without using a device. Only an earlier export is replaced.

        `format` is "safetensors", "hf" (a Hugging Face folder), "peft" (LoRA's adapters), "delta" (what changed since
        the base) or "nfv1"; by default as `path` ends, and "hf" if it has no ending. A Hugging Face folder has the
        types of the base, and the others lose no bit. `dtype` gives all tensors one type instead. `base` is where the
        base is now, if it has moved. A run that has diverged or not finished is exported only if it was loaded with a
        `step`.
        """
        return export(
            self._source,
            Path(path).expanduser(),
            format,
            self._log,
            tokenizer=self._tokenizer_if_any(),
            base=None if base is None else os.fspath(base),
            dtype=None if dtype is None else _type_name(dtype),
        )

    def _tokenizer_if_any(self) -> Tokenizer | None:
        """Return `None` for a model without a tokenizer, so that only what needs one refuses it."""
        return self.tokenizer if self._given_tokenizer or self._source.own_tokenizer else None

    def _files_of(self, given: SourceConfig) -> tuple[str, ...]:
        """Return the names of the data that is `given`, and of that which the model's run reads."""
        run = self._source.record and self._source.record.config
        return given.data + (run.dataset.data + run.dataset.val_data + run.reporting.other_data if run else ())

    def _scorer(self, data: SourceConfig | Dataset, **settings: Any) -> Scorer:
        if isinstance(data, Dataset):
            tokenizer, questions = self.tokenizer, questions_in(data.validation_parts, self.tokenizer)
            if self._source.record and settings["metric"] is None:  # It is scored as the run scored it.
                stored = vars(self._source.record.config.reporting)
                settings |= {name: settings[name] or stored[name] for name in ("answer_pattern", "max_new_tokens")}
        else:
            tokenizer = with_chosen_template(self.tokenizer, data)
            questions = read_questions(data, self.tokenizer, with_records=settings["metric"] is not None)
        return Scorer(questions, tokenizer, self._config.positions, **settings)

    def _on_its_device(self, log: Log) -> "GPT":
        dtype = self._execution.dtype
        with self._on_device():
            return self._build(None if dtype == "auto" else dtype, log=log)

    def _build(
        self, dtype: "DTypeLike | None", matrix_dtype: "DTypeLike | None" = None, log: Log | None = None
    ) -> "GPT":
        from jsparse.io.parameters import build_model, default_dtype

        config = dataclasses.replace(self._config, block_size=self._config.positions)
        matrix_dtype = matrix_dtype or dtype or default_dtype()
        weights = self._source.weights(config, log or self._log, bfloat16=_type_name(matrix_dtype) == "bfloat16")
        return _out_of_cycles(build_model(config, weights, dtype, matrix_dtype=matrix_dtype))

    def _write(
        self,
        prompts: list[list[int]],
        settings: dict[str, Any],
        stop_ids: Collection[int],
        on_token: AnswerStream | None = None,
    ) -> list[list[int]]:
        generation, context = generation_for(self.tokenizer.generation, settings), self._config.positions
        if not prompts:
            return []
        self.tokenizer.check_rows(list(map(max, prompts)), self._config.vocab_size, "the prompt")
        longest = max(map(len, prompts))
        if longest > context:
            which = "prompt" if len(prompts) == 1 else "longest prompt"
            raise ValueError(f"the {which} has {longest:,} tokens, and the model's context is {context:,}; shorten it")
        with self._on_device():
            return write(self.model, self.tokenizer, prompts, generation, stop_ids, on_token)

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        import jax

        from jsparse.parallel.mesh import find_devices

        return jax.default_device(find_devices(self._execution.device)[0])


def _encoded(encode: Callable[[Any], list[int]], items: Sequence[Any], argument: str) -> list[list[int]]:
    encoded = []
    for number, item in enumerate(items, 1):
        try:
            encoded.append(encode(item))
        except ValueError as error:
            which = f", item {number}" if len(items) > 1 else ""
            raise ValueError(f"`{argument}`{which}: {error}") from None
    return encoded


def _out_of_cycles(merged: "GPT") -> "GPT":
    """`nnx.merge` leaves its variables in a reference cycle, which would hold their arrays until a collection."""
    import jax
    from flax import nnx

    model = jax.tree.map(lambda array: array, merged)
    nnx.update(merged, jax.tree.map(lambda _: 0, nnx.state(merged)))
    return model


def _type_name(dtype: Any) -> str:
    if dtype is None or isinstance(dtype, str):
        return "auto" if dtype is None else dtype
    try:
        return np.dtype(dtype).name
    except TypeError:  # Such as PyTorch's, which `Execution` then refuses.
        return str(dtype)


def _note(message: str) -> None:
    print(f"note: {printable(message)}", file=sys.stderr)
