"""Whether a prompt and its completion are a question and its answer, or the two halves of one text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from jsparse.config.data import SourceConfig
from jsparse.data import in_memory
from jsparse.data.readers.documents import Document
from jsparse.data.records.instructions import Completion, Conversation, question_and_answer
from jsparse.data.report import Ambiguous
from jsparse.data.tokenizers.loading import Tokenizer

SAMPLE = 200
"""The records at the start of a file that decide for all of its pairs."""

_JOINING_BLANK = re.compile(r"\A (?! )")


def with_pairs_as_chats(
    documents: Iterable[Document], config: SourceConfig, tokenizer: Tokenizer
) -> Iterator[Document]:
    """Yield `documents` of instructions, with a chat in the place of each pair that is one."""
    has_choice = config.prompt_format == "auto" and tokenizer.has_own_template
    for _, of_file in itertools.groupby(documents, lambda document: document.path):
        head = list(itertools.islice(of_file, SAMPLE))
        are_chats = _are_questions(head, config, tokenizer) if has_choice else config.prompt_format == "chat"
        for document in itertools.chain(head, of_file):
            pair = document.content
            if not isinstance(pair, Completion) or pair.is_one_text:
                yield document
            elif pair.chat is not None:
                if not (are_chats or has_choice):
                    name = pair.chat_fields[0]
                    raise Ambiguous(
                        f"{document.place}: a plain 'prompt' has no place for {name!r}; read the record as a chat "
                        f"with `prompt_format` chat, or leave that field out with `ignore_fields` {name}"
                    )
                yield _as_chats(document)
            elif are_chats and not (has_choice and _is_written_out(pair, config, tokenizer)):
                yield _as_chats(document)
            else:
                yield document


def _as_chats(document: Document) -> Document:
    """Return `document` with its completion as a chat, and the rejected one too if it has one."""

    def chat(pair: Any) -> Conversation:
        return pair.chat or question_and_answer(pair.prompt, _JOINING_BLANK.sub("", pair.completion), {})

    return replace(document, content=chat(document.content), rejected=document.rejected and chat(document.rejected))


def _are_questions(head: Sequence[Document], config: SourceConfig, tokenizer: Tokenizer) -> bool:
    """Tell whether the pairs are chats. Those that are meant to be joined have a blank where they meet."""
    pairs = [document.content for document in head if isinstance(document.content, Completion)]
    pairs = [pair for pair in pairs if pair.completion.strip() and not _is_written_out(pair, config, tokenizer)]
    joined = sum(pair.chat is None and _is_continued(pair) for pair in pairs)
    if len(pairs) / 4 < joined < len(pairs) * 3 / 4:
        raise Ambiguous(
            f"{in_memory.label(head[0].path)} has prompts that their completions continue ({joined} of the first "
            f"{len(pairs)}) and others that read as questions; give `prompt_format` chat to write all with the "
            "model's chat template, or `prompt_format` plain to join them as they are"
        )
    return joined <= len(pairs) / 4


def _is_continued(pair: Completion) -> bool:
    """Tell whether the two meet at a blank. One after a question, or at the end of a sentence, says nothing."""
    if pair.prompt.rstrip()[-1] in "?\N{FULLWIDTH QUESTION MARK}":
        return False
    end = pair.prompt.rstrip(" ")[-1]
    return pair.completion[0].isspace() or (pair.prompt[-1].isspace() and end not in ".!")


def _is_written_out(pair: Completion, config: SourceConfig, tokenizer: Tokenizer) -> bool:
    """Tell whether the pair asks nothing, or the user may have applied a template to it already."""
    if pair.is_one_text or not pair.prompt.strip():
        return True
    return not config.special_tokens_as_text and tokenizer.marker_in(pair.prompt + pair.completion) is not None
