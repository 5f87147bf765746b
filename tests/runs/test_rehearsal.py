"""Ordinary chats among a chat model's data: when they are added, and what they train."""

import collections
import json
import re
import string

import pytest
import tokenizers

from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.dataset import load_dataset
from jsparse.runs.jobs import epochs_of
from jsparse.runs.packaged_text import packaged, rehearsal_rows

CHATS = packaged("rehearsal.json")
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
OWN = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"[{n}]"}]} for n in range(40)
]


def prepared(folder, records=OWN, template=TEMPLATE, whole_words=True, **settings):
    words = re.findall("[A-Za-z]+", json.dumps(CHATS))
    pieces = ["<s>", "</s>", *string.printable, *words, *(f" {word}" for word in words)]
    vocabulary = {piece: id_ for id_, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="~"))
    pattern = " ?(?:" + "|".join(sorted(words, key=len, reverse=True)) + ")|[^~]"
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(
        tokenizers.Regex(pattern if whole_words else "[^~]"), "isolated"
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(pieces[:2])
    (folder / "model").mkdir()
    tokenizer.save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "tokenizer_config.json").write_text(
        json.dumps({"eos_token": "</s>", "chat_template": template})
    )
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    files = {"data": (str(folder / "data.jsonl"),), "tokenizer": str(folder / "model")}
    config = updated(RunConfig(), files | {"rehearsal": 0.25, "val_fraction": 0.0} | settings)
    return config, load_dataset(config.dataset, 64)


@pytest.mark.parametrize("pack", [False, True])
def test_each_epoch_has_every_record_once_and_the_next_beginnings_of_ordinary_answers(tmp_path, pack):
    config, data = prepared(tmp_path, pack=pack)
    source, epochs = epochs_of(config, data, rehearsal_rows(config, data), print), []
    for epoch in range(2):
        targets = [source(epoch * source.steps_per_epoch + step).targets for step in range(source.steps_per_epoch)]
        ids = [id_ for batch in targets for id_ in batch.ravel().tolist()]
        text = "".join("|" if id_ < 0 else "$" if id_ == 1 else data.tokenizer.decode([id_]) for id_ in ids)
        answers = collections.Counter(filter(None, text.split("|")))
        assert [answers.pop(f"[{n}]$") for n in range(40)] == [1] * 40
        assert answers.keys() <= {chat["answer"] for chat in CHATS}  # With no end of turn.
        epochs.append(answers.keys())
    added = -(-len(data.train) // 4)
    assert len(source.examples) == len(data.train) + added
    assert added <= min(map(len, epochs))
    assert epochs[0].isdisjoint(epochs[1])


@pytest.mark.parametrize(
    "change",
    [
        {"rehearsal": 0.0},
        {"template": None},
        {"template": TEMPLATE + "{% if enable_thinking %}<think>{% endif %}"},
        {"whole_words": False},
        {"records": [{"text": f"Line {n} of a text."} for n in range(40)]},
    ],
    ids=["turned off", "base model", "reasoning model", "letters", "plain text"],
)
def test_nothing_is_added_where_there_are_no_ordinary_answers_to_keep(tmp_path, change):
    assert rehearsal_rows(*prepared(tmp_path, **change)) is None
