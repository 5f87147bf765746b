"""Writes the two tiny tokenizers here, and the ids that Transformers gives the chats. It needs `transformers`."""

import json
import string
from pathlib import Path

import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

HERE = Path(__file__).parent
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [("user", "What is 2 + 2?"), ("assistant", "4")],
    [
        ("system", "Be short. "),
        ("user", "  Say the word\n"),
        ("assistant", "\n<think>which?</think> the word "),
        ("user", "the word"),
        ("assistant", "<think>again</think>naïve {{ x }} <b>\n"),
    ],
]


def write_tokenizer(name, pre_tokenizer, decoder):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    special = ["<s>", "</s>", "<|head|>", "<|body|>", "<|eot|>", "<|call|eot|>"]
    special.append(tokenizers.AddedToken("<|line|>", rstrip=True, special=True))
    texts = [f"{role}\n\n{content}" for chat in CHATS for role, content in chat] * 3
    trainer = trainers.BpeTrainer(vocab_size=160, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator([*texts, string.printable[:-3]], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    (HERE / name).mkdir(exist_ok=True)
    tokenizer.save(str(HERE / name / "tokenizer.json"), pretty=False)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (HERE / name / "tokenizer_config.json").write_text(json.dumps(config))


def results(source, template=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        tagged = "endgeneration" in (template or "")
        whole = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=tagged)
        asked = tokenizer.apply_chat_template(messages[:-1], chat_template=template, add_generation_prompt=True)
        mask = whole.get("assistant_masks")
        yield {"messages": messages, "ids": whole["input_ids"], "asked": asked["input_ids"], "mask": mask}


if __name__ == "__main__":
    write_tokenizer("byte_level", pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel())
    first = {"prepend_scheme": "first"}
    write_tokenizer("metaspace", pre_tokenizers.Metaspace(**first, split=False), decoders.Metaspace(**first))
    found = {REAL: list(results(REAL))}
    for name in ("byte_level", "metaspace"):
        for path in sorted(HERE.glob("*.jinja")):
            found[f"{name} {path.stem}"] = list(results(HERE / name, path.read_text()))
    (HERE / "references.json").write_text(json.dumps(found, separators=(",", ":")) + "\n")
