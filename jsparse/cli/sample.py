"""`jsparse sample`."""

import dataclasses

from jsparse.cli.sampling import Sampling, checked
from jsparse.printable import printable


@dataclasses.dataclass(frozen=True)
class Options(Sampling):
    """Continue a prompt with a model, or with a checkpoint of a run."""

    prompt: str = ""
    """The text to continue. Without one, the model begins a new document."""
    chat: bool = False
    """Put the prompt in a user's turn of the chat template, and print only the answer."""
    parse_special_tokens: bool = False
    """Read a special token that the prompt spells, such as <|im_end|>, as that token. Not with --chat."""
    special_tokens_as_text: bool = False
    """Read it as text, even if it is one of the chat template's."""


def run(options: Options) -> None:
    settings, opening, prompt = options.settings, options.opening, checked("--prompt", options.prompt)
    if options.chat and not prompt:
        raise ValueError("--chat needs the user's words; give --prompt")
    if opening and not options.chat:
        raise ValueError("--system has no effect without --chat; add that, or drop it")
    if options.chat and options.parse_special_tokens:
        raise ValueError("--chat writes the template itself, and its prompt stays text; drop --parse_special_tokens")
    model = options.open()
    if options.chat:
        print(printable(model.chat([*opening, {"role": "user", "content": prompt}], **settings)))
    else:  # The prompt is shown as the model read it.
        settings["parse_special_tokens"] = options.parse_special_tokens
        settings["special_tokens_as_text"] = options.special_tokens_as_text
        print(printable(model.tokenizer.decode(model.tokenizer.encode(prompt)) + model.generate(prompt, **settings)))
