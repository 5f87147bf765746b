"""How records with preferences are read, held out and laid into rows."""

import csv
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from jsparse.cli.main import main
from jsparse.config.data import DataConfig, SourceConfig
from jsparse.data.dataset import load_dataset, open_files
from tests.data.conftest import read_as  # noqa: F401

TEMPLATE = (
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content | trim }}"
    "{% if m.role == 'assistant' %}<|endoftext|>{% endif %}{% endfor %}{% if add_generation_prompt %}[a]{% endif %}"
)


def turns(*texts, first=0):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts, first)]


def shared(role, text):
    return {"from": role, "value": text}


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


SIDES = {"chosen": "Yes", "rejected": "No"}
WHOLE = {side: turns("Q?", text) for side, text in SIDES.items()}
LAST = {side: chat[1:] for side, chat in WHOLE.items()}
LAYOUTS = [
    {"prompt": "Q?", **SIDES},
    {"prompt": turns("Q?"), **LAST},
    {"prompt": turns("Q?"), **SIDES},
    {"prompt": "Q?", **LAST},
    WHOLE,
    {"prompt": "Q?", "messages": WHOLE["chosen"], **WHOLE},
    {"prompt": turns("Q?"), **WHOLE},
    {"messages": WHOLE["chosen"], **SIDES},
    {"conversations": [shared("human", "Q?")], **{side: shared("gpt", text) for side, text in SIDES.items()}},
    {"instruction": "Q?", "input": "", **SIDES},
    {"system": "", "Question": "Q?", **SIDES},
    {"input": "Q?", **SIDES},
]


@pytest.fixture
def read(read_as):  # noqa: F811
    return lambda content, **settings: read_as(content, template=TEMPLATE, **settings)[0]


def test_every_layout_gives_the_same_two_answers_also_from_a_table(read, tmp_path):
    want = ["[u]Q?[a]«Yes¶»", "[u]Q?[a]«No¶»"]
    assert read(LAYOUTS) == want * len(LAYOUTS)
    assert read(LAYOUTS, objective="sft") == want[:1] * len(LAYOUTS)
    for number, record in enumerate(LAYOUTS):
        with (tmp_path / f"{number}.csv").open("w", newline="") as file:
            cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()]
            csv.writer(file).writerows([record, cells])
        parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / f"{number}.parquet")
        assert read(tmp_path / f"{number}.csv") == read(tmp_path / f"{number}.parquet") == want


def test_only_what_follows_the_shared_prompt_carries_a_loss(read):
    chats = {side: turns("A", "B", "C", text) for side, text in SIDES.items()}
    assert read([chats | {"system": "S"}])[1] == "[s]S[u]A[a]B¶[u]C[a]«No¶»"
    texts = {"chosen": "Human: Hi\n\nAssistant: Hello you", "rejected": "Human: Hi\n\nAssistant: Hey"}
    assert read([texts]) == ["Human: Hi\n\nAssistant:« Hello you¶»", "Human: Hi\n\nAssistant:« Hey¶»"]
    assert read([{"prompt": "Q?", "chosen": '{"a": [1]}', "rejected": 7}]) == ['[u]Q?[a]«{"a": [1]}¶»', "[u]Q?[a]«7¶»"]
    renamed = read([{"q": "Q?", "good": "Yes", "bad": "No"}], columns=("prompt=q", "chosen=good", "rejected=bad"))
    assert renamed == read(LAYOUTS[:1])


def test_a_record_with_one_answer_stays_one(read):
    assert read([{"prompt": "Q?", "completion": "A", "chosen": 3, "rejected": 1}]) == ["[u]Q?[a]«A¶»"]
    assert read(LAYOUTS[:1], columns=("completion=chosen",)) == ["[u]Q?[a]«Yes¶»"]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "Q?", "chosen": "Yes", "rejected": "Yes "}, "answers are the same"),
        (WHOLE | {"rejected": WHOLE["chosen"]}, "answers are the same"),
        (WHOLE | {"rejected": turns("Q?", "Yes\n")}, "as tokens, its chosen and rejected answers are the same"),
        ({"prompt": "Q?", "chosen": " ", "rejected": "No"}, "chosen answer is empty"),
        ({"prompt": "Q?", "chosen": "", "rejected": ""}, "chosen answer is empty"),
        ({"prompt": "Q?", "chosen": "Yes", "rejected": None}, "rejected answer is empty or missing"),
        ({"prompt": "Q?", "chosen": "Yes"}, "rejected answer is empty or missing"),
        (WHOLE | {"rejected": turns("Q?", "")}, "rejected answer is empty"),
        (WHOLE | {"rejected": turns("Q?")}, "rejected answer is empty"),
        (WHOLE | {"rejected": []}, "rejected answer is empty"),
        (WHOLE | {"rejected": turns("Other?", "No")}, "different prompts, which part at message 1"),
        ({"chosen": turns("Q", "A", "B", "C"), "rejected": turns("Q", "X", "Y", "Z")}, "part at message 3"),
        (WHOLE | {"prompt": "Other?"}, "'prompt' and the chats of its answers have different prompts"),
        ({"chosen": "Human: A\nAssistant: B", "rejected": "Human: X\nAssistant: B"}, "different prompts"),
        (SIDES, "do not begin with the same prompt"),
        ({"prompt": None, "chosen": "It is 1", "rejected": "It is 2"}, "'prompt' is null"),
        ({"prompt": "Q?", "chosen": None, "rejected": None}, "chosen answer is empty or missing"),
        (LAST, "follow no prompt"),
        ({"query": "Q?", "chosen": "It is", "rejected": "It is not"}, "give `columns` prompt=query"),
        ({"prompt": "Q?", "chosen": {"text": "Yes"}, "rejected": "No"}, "in 'chosen', message 1"),
        ({"prompt": "Q?", "completion": "A"}, "mix preference pairs with instructions"),
    ],
)
def test_a_bad_pair_gets_one_line_that_names_it(read, record, words):
    with pytest.raises(ValueError, match=r"a\.jsonl, line 2") as error:
        read([LAYOUTS[0], record])
    assert words in str(error.value)


def test_kto_reads_labels_and_takes_a_pair_apart(read, tmp_path):
    records = [
        {"messages": turns("A", "B", "C", "D"), "kto_tag": "false"},
        {"prompt": "Q?", "completion": "A", "label": 1},
        LAYOUTS[0],
    ]
    assert read(records, objective="kto")[0] == "[u]A[a]B¶[u]C[a]«D¶»"
    (file,), *_ = open_files(SourceConfig(tmp_path / "a.jsonl", "bytes", objective="kto"), 64)
    assert file.fields["label"].tolist() == [0, 1, 1, 0]
    for label, words in ((None, "has no 'label'"), (0.5, "its 'label' is 0.5")):
        with pytest.raises(ValueError, match=f"line 1: .*{words}"):
            read([records[1] | {"label": label}], objective="kto")


@pytest.mark.parametrize("pack", [False, True])
def test_a_pair_stays_whole_in_one_row_and_its_prompt_on_one_side(tmp_path, pack):
    records = [{"prompt": f"{n // 2}: ", "chosen": f"good {n}", "rejected": "b" * (1 + n % 25)} for n in range(100)]
    data = load_dataset(DataConfig(write(tmp_path / "a.jsonl", records), "bytes", pack=pack), 24)
    found = {}
    for side, rows in (("train", data.train), ("validation", data.validation)):
        batch = rows.take(np.arange(len(rows)))
        for numbers, targets in zip(batch.numbers, batch.targets, strict=True):
            for first in np.unique(numbers[numbers % 2 == 1]):
                ids = (targets[(numbers == number) & (targets >= 0)][:-1] for number in (first, first + 1))
                found[first // 2] = side, *map(data.tokenizer.decode, ids)
    fitting = [n for n, record in enumerate(records) if len(record["prompt"] + record["rejected"]) <= 24]
    assert {n: found[n][1:] for n in found} == {n: (records[n]["chosen"], records[n]["rejected"]) for n in fitting}
    assert f"longer than `block_size` 24: {100 - len(fitting)} of 100" in data.notes[0]
    sides = [{n // 2 for n in found if found[n][0] == side} for side in ("train", "validation")]
    assert sides[1]
    assert sides[0].isdisjoint(sides[1])


def test_preview_shows_both_answers_and_a_prepared_folder_keeps_its_objective(tmp_path, capsys, refusal):
    data, folder = write(tmp_path / "a.jsonl", LAYOUTS[:1] * 2), tmp_path / "tokens"
    main(["prepare", "--data", str(data), "--tokenizer", "bytes", "--out", str(folder)])
    capsys.readouterr()
    main(["preview", "--data", str(folder), "--records", "1"])
    shown = capsys.readouterr().out
    assert [line[:18] for line in shown.splitlines() if "Record" in line] == [
        "Record 1, chosen: ",
        "Record 1, rejected",
    ]
    assert "2 pairs" in shown
    assert "prepared for --objective dpo" in refusal("preview", "--data", folder, "--objective", "sft")
    (folder / "fields.bin").write_bytes(np.ones(4, "<f4").tobytes())
    assert "checksum is wrong" in refusal("preview", "--data", folder)
