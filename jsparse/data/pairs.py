"""Whether a prompt and its completion are a question and its answer, or the two halves of one text."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jsparse.config.data import SourceConfig
from jsparse.data import copies
from jsparse.data.documents import Document
from jsparse.data.instructions import Completion, question_and_answer
from jsparse.data.tally import Ambiguous
from jsparse.data.tokenizers.loading import Tokenizer

SAMPLE = 200
"""The records at the start of a file that decide for all of its pairs."""


def with_pairs_as_chats(
    documents: Iterable[Document], config: SourceConfig, tokenizer: Tokenizer
) -> Iterator[Document]:
    """`documents` of instructions, with a chat in the place of each pair that is one."""
    has_choice = config.prompt_format == "auto" and tokenizer.has_own_template
    for _, of_file in itertools.groupby(documents, lambda document: document.path):
        head = list(itertools.islice(of_file, SAMPLE))
        are_chats = _are_questions(head, config, tokenizer) if has_choice else config.prompt_format == "chat"
        for document in itertools.chain(head, of_file):
            pair = document.content
            if not isinstance(pair, Completion):
                yield document
            elif pair.chat is not None:
                if not (are_chats or has_choice):
                    name = pair.chat_fields[0]
                    raise Ambiguous(
                        f"{document.place}: a plain 'prompt' has no place for {name!r}; read the record as a chat "
                        f"with `prompt_format` chat, or leave that field out with `ignore_fields` {name}"
                    )
                yield replace(document, content=pair.chat)
            elif are_chats and not (has_choice and _is_written_out(pair, config, tokenizer)):
                yield replace(document, content=question_and_answer(pair.prompt, pair.completion, {}))
            else:
                yield document


def _are_questions(head: Sequence[Document], config: SourceConfig, tokenizer: Tokenizer) -> bool:
    """Whether the pairs are chats. Those that are meant to be joined have a blank where they meet."""
    pairs = [document.content for document in head if isinstance(document.content, Completion)]
    pairs = [pair for pair in pairs if pair.completion.strip() and not _is_written_out(pair, config, tokenizer)]
    joined = sum(pair.chat is None and _meet_at_a_blank(pair) for pair in pairs)
    if len(pairs) / 4 < joined < len(pairs) * 3 / 4:
        raise Ambiguous(
            f"{copies.label(head[0].path)} has prompts that their completions continue ({joined} of the first "
            f"{len(pairs)}) and others that read as questions; give `prompt_format` chat to write all with the "
            "model's chat template, or `prompt_format` plain to join them as they are"
        )
    return joined <= len(pairs) / 4


def _meet_at_a_blank(pair: Completion) -> bool:
    """A blank after a whole sentence is more likely a slip of the keyboard."""
    is_sentence = pair.prompt.rstrip(" ").endswith((".", "?", "!"))
    return pair.completion[0].isspace() or (pair.prompt[-1].isspace() and not is_sentence)


def _is_written_out(pair: Completion, config: SourceConfig, tokenizer: Tokenizer) -> bool:
    """Whether the pair asks nothing, or the user may have applied a template to it already."""
    if not pair.prompt.strip():
        return True
    return not config.special_tokens_as_text and tokenizer.marker_in(pair.prompt + pair.completion) is not None
