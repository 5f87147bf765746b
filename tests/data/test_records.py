"""What each form of record teaches, and the fields and pairs that decide it."""

import itertools
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jsparse.cli.spelling import spelt
from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset
from jsparse.data.readers import decoding
from tests.data.samples import ARROWS, TINY

PAIR = {"prompt": "a", "completion": "b"}


TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ALPACA = {"instruction": "Q", "output": "A"}


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def test_alpaca_is_a_chat(read_as):
    records = [
        {"instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "input": "I", "output": "A", "system": "S", "history": [["q", "a"]]},
    ]
    assert read_as(records, template=ARROWS) == (["u>Q¶a>«A¶»", "s>S¶u>q¶a>«a¶»u>Q\n\nI¶a>«A¶»"], [])


def test_alpaca_wins_over_text_beside_it_unless_columns_choose(read_as):
    records = [{"instruction": "Q", "output": "A", "text": "Q: A"}]
    texts, (note,) = read_as(records, template=ARROWS)
    assert (texts, "not used: 'text'" in note) == (["u>Q¶a>«A¶»"], True)
    assert read_as(records, columns="text=text")[0] == ["«Q: A¶»"]


def test_columns_map_other_names_and_win_over_known_ones(read_as):
    records = [{"q": "a", "A": "b", "messages": [turn("user", "x")], "prompt": "y"}, {"prompt": "c", "completion": "d"}]
    texts, (note,) = read_as(records, columns={"prompt": "q", "completion": "a"})
    assert (texts, "not used: 'messages', 'prompt';" in note) == (["a«b¶»", "c«d¶»"], True)
    with pytest.raises(ValueError, match="`columns` names 'typo', which no record has"):
        read_as(records, columns={"prompt": "q", "completion": "a", "system": "typo"})
    assert read_as([PAIR], columns=("prompt=completion", "completion=prompt"))[0] == ["b«a¶»"]


@pytest.mark.parametrize("columns", ["question=prompt", "prompt", "text=", ("prompt=a", "completion=a")], ids=str)
def test_bad_columns_are_refused(columns):
    with pytest.raises(ValueError, match="`columns` has "):
        DataConfig(columns=columns)


def test_unused_fields_are_named_once_wherever_they_first_stand(read_as):
    chat = {"messages": [turn("system", "S"), turn("user", "q", name="Al", train=True), turn("assistant", "a", tone=1)]}
    records = [PAIR | {"id": 1, "empty": None, "none": float("nan")}, *[PAIR | {"topic": "i", "score": 0}] * 2]
    records.append(chat | {"author": "x", "system": "S", "chat_template_kwargs": {"effort": 1}})
    texts, (note,) = read_as(records, template=ARROWS)
    assert len(texts) == 4
    assert note.partition("; ")[0] == (
        "fields that are not used: 'topic', 'score', 'author', 'effort' in chat_template_kwargs, "
        "'name' in a turn, 'train' in a turn, 'tone' in a turn"
    )


@pytest.mark.parametrize("mark", ["weight", "loss_weight", "train", "trainable", "loss_mask", "loss"])
@pytest.mark.parametrize(("off", "on"), [(0, 1.0), (False, True), ("0", "TRUE")])
def test_a_turn_that_is_marked_off_stays_as_context(read_as, mark, off, on):
    messages = [turn("user", "q"), turn("assistant", "no", **{mark: off}), turn("assistant", "yes", **{mark: on})]
    assert read_as([{"messages": messages}], template=ARROWS) == (["u>q¶a>no¶a>«yes¶»"], [])


def test_a_completion_that_is_labelled_false_is_skipped_and_counted(read_as):
    wanted = ["a«b¶»"], ["records whose 'label' is false skipped: 1"]
    assert read_as([PAIR | {"label": True}, {"prompt": "c", "completion": "d", "label": False}]) == wanted
    assert read_as("prompt,completion,label\na,b,TRUE\nc,d,FALSE", "a.csv") == wanted


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks", "loss_mask"])
def test_only_ids_that_every_mark_allows_carry_a_loss_and_they_win_over_text(read_as, mask):
    record = {"text": "other", "input_ids": [*b"abcd"], mask: [1, 0, 1, True]}
    labels = {"labels": [*b"abc", -100]}
    assert read_as([record, record | labels, record | labels | {mask: None}]) == (["ab«cd»", "ab«c»d", "a«bc»d"], [])


@pytest.mark.parametrize("field", ["position_ids", "seq_lengths", "attention_mask"])
@pytest.mark.parametrize("labelled", [True, False])
def test_packed_rows_give_the_records_that_they_were_packed_from(read_as, field, labelled):
    rng = random.Random(0)

    def example():
        ids = rng.choices(range(97, 123), k=rng.randint(2, 6))
        return {"input_ids": ids, "labels": [rng.choice([i, -100]) for i in ids[:-1]] + ids[-1:]}

    def pack(row):
        lengths = [len(part["input_ids"]) for part in row]
        marks = {
            "position_ids": [i for length in lengths for i in range(length)] + [0, 0],
            "seq_lengths": lengths,
            "attention_mask": [n for n, length in enumerate(lengths, 1) for _ in range(length)] + [0, 0],
        }
        joined = {key: [value for part in row for value in part[key]] + [0, 0] for key in row[0]}
        return joined | {"attention_mask": [1] * sum(lengths) + [0, 0], field: marks[field]}

    keys = ["input_ids", "labels"][: 1 + labelled]
    rows = [[{k: v for k, v in example().items() if k in keys} for _ in range(rng.randint(1, 4))] for _ in range(9)]
    assert read_as(list(map(pack, rows))) == read_as(list(itertools.chain(*rows)))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [turn("user", "q"), turn("assistant", "a", weight=0.1)]}, "message 2 has the 'weight' 0.1"),
        ({"messages": [turn("assistant", [{"text": "a", "train": False}])]}, "a loss mark on a part"),
        ({"input_ids": [1, 2], "loss_mask": [0, 0.5]}, "'loss_mask' holds 0.5"),
        ({"input_ids": [1, 2], "completion_mask": [1]}, "one number for each of the 2 ids"),
        ({"input_ids": [1, 2], "seq_lengths": [1, 2]}, "add up to the 2 ids"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "a list of pairs"),
        ({"messages": [], "chat_template_kwargs": {"messages": []}}, "holds 'messages'"),
        ({"conversations": [{"from": "function_call", "value": "f(1)"}]}, "has the call"),
    ],
)
def test_what_cannot_be_honoured_is_refused(read_as, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        read_as([record])


def test_any_value_in_any_field_is_read_or_refused_and_never_crashes(read_as):
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": None}}}
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"items": {}}}}}}]
    answer = turn("assistant", [{"type": "text", "text": "a"}], tool_calls=[call], reasoning="r", weight=1)
    sound = [
        {"messages": [turn("user", "q"), answer], "tools": tools, "system": "s", "chat_template_kwargs": {"a": 1}},
        {"input_ids": [1, 2], "labels": [1, 2], "position_ids": [0, 1], "seq_lengths": [2], "loss_mask": [1, 1]},
        {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]], "label": True},
    ]
    rng, values = random.Random(0), [None, "", "x", "\ud800", 0, 1e999, [], [[]], [1], {}, {"a": []}, "[1]", '"x"']

    def spoilt(value):
        if rng.random() < 0.06:
            return rng.choice(values)
        if isinstance(value, dict):
            return {key: spoilt(item) for key, item in value.items()}
        return list(map(spoilt, value)) if isinstance(value, list) else value

    records = [{key: spoilt(value) for key, value in rng.choice(sound).items()} for _ in range(3000)]
    records = [record for record in records if "input_ids" not in record or record["labels"] == [1, 2]]
    template = "{{ tools | tojson }}{{ messages | tojson }}{{ eos_token }}"
    texts, notes = read_as(records, template=template, skip_bad_records=True, ignore_fields="label")
    assert 0 < len(texts) < len(records)
    assert any(note.startswith("bad records skipped") for note in notes)


@pytest.mark.parametrize(
    ("record", "parsed"),
    [
        ({"text": "<s>a<|eot|>b"}, "«<s>a<|eot|>b¶»"),
        ({"text": "a</s>b</s>\n"}, "«<s>a¶b¶\n»"),
        ({"prompt": "<s><|head|>a", "completion": "b<|eot|>"}, "<s><|head|>a«b<|eot|>»"),
        ({"prompt": "a", "completion": "b</s>"}, "<s>a«b¶»"),
        ({"prompt": "a", "completion": "b<|body|>"}, "<s>a«b<|body|>¶»"),
        ({"messages": [turn("user", "a</s>"), turn("assistant", "b")]}, "a¶<|eot|>«b<|eot|>»"),
    ],
)
def test_spelled_special_tokens_are_refused_until_they_are_called_text_or_parsed_without_doubling(
    read_as, record, parsed
):
    options = {"tokenizer": TINY, "template": "{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}"}
    if "messages" not in record:
        with pytest.raises(ValueError, match=r"line 1 spells .*`parse_special_tokens`.*`special_tokens_as_text`"):
            read_as([record], skip_bad_records=True, **options)
    assert read_as([record] * 2, parse_special_tokens=True, **options) == ([parsed] * 2, [])
    (text, _), (note,) = read_as([record] * 2, special_tokens_as_text=True, prompt_format="plain", **options)
    assert note.endswith("stay text unless `parse_special_tokens` is given: 2")
    assert text.count("¶") == ("messages" not in record)


def test_a_special_token_is_found_wherever_a_piece_of_text_ends(tmp_path, monkeypatch):
    rng = random.Random(0)
    (tmp_path / "a.txt").write_text("".join(rng.choices(["<|call|eot|>", "<|eot|>", "the word", " ", "<|"], k=3000)))
    (tmp_path / "b.txt").write_text("x" * 298 + "<|eot|>")

    def load(name, **settings):
        return load_dataset(DataConfig(tmp_path / name, TINY, val_fraction=0.0, **settings), 8)

    monkeypatch.setattr(decoding, "PIECE_BYTES", 300)
    data = load("a.txt", parse_special_tokens=True)
    assert (
        data.train.tokens[1:].tolist()[:-1] == data.tokenizer.encode_spelled((tmp_path / "a.txt").read_text()).tolist()
    )
    assert "`parse_special_tokens`" in load("b.txt", special_tokens_as_text=True).notes[0]


def pairs(*texts):
    return [dict(zip(("prompt", "completion"), text.split("|"), strict=True)) for text in texts]


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"messages": TURNS, "system_prompt": "S"}, "s>S¶u>Q¶a>«A¶»"),
        (ALPACA | {"System Prompt": "S"}, "s>S¶u>Q¶a>«A¶»"),
        ({"prompt": "Q", "completion": "A", "system": "S", "input": "I"}, "s>S¶u>Q\n\nI¶a>«A¶»"),
        ({"instruction": "Q", "context": "C", "response": "A"}, "u>Q\n\nC¶a>«A¶»"),
        (
            {"messages": [turn | {"content": [{"type": "text", "value": turn["content"]}]} for turn in TURNS]},
            "u>Q¶a>«A¶»",
        ),
        ({"messages": TURNS, "input": "Q"}, "u>Q¶a>«A¶»"),
        ({"messages": TURNS, "id": 7, "label": "billing"}, "u>Q¶a>«A¶»"),
        (ALPACA | {"Label": "algebra"}, "u>Q¶a>«A¶»"),
    ],
)
def test_fields_with_a_plain_meaning_are_used(read_as, record, wanted):
    assert read_as([record], template=ARROWS)[0] == [wanted]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"text": "A fine film.", "label": 1}, "label"),
        ({"text": "A long story.", "Summary": "Short."}, "Summary"),
        ({"messages": TURNS, "context": "A passage."}, "context"),
        ({"messages": [{"role": "system", "content": "S"}, *TURNS], "system_prompt": "Another."}, "system_prompt"),
        ({"prompt": "Q", "completion": "A", "input": "I"}, "input"),
        ({"messages": [*TURNS, TURNS[0]], "response": "The last answer."}, "response"),
        (ALPACA | {"text": "A passage to sum up."}, "text"),
        (ALPACA | {"question": "What is asked?"}, "question"),
        ({"instruction": "Translate this.", "prompt": "Q", "completion": "A"}, "instruction"),
        (ALPACA | {"label": 0}, "label"),
        ({"messages": TURNS, "label": "Bad answer"}, "label"),
        ({"messages": [*TURNS, TURNS[0]], "label": "billing"}, "label"),
        (ALPACA | {"weight": 0.5}, "weight"),
    ],
)
def test_a_field_that_would_change_the_record_is_not_dropped_unasked(read_as, record, field):
    with pytest.raises(ValueError, match=f"line 1: .*'{field}'.*`(columns|ignore_fields)`"):
        read_as([record], skip_bad_records=True)
    without = {name: value for name, value in record.items() if name != field}
    assert read_as([record], ignore_fields=(field,)) == read_as([without])


def test_columns_say_whether_a_label_is_learnt(read_as):
    records = [{"text": "Fine.", "label": 1}]
    assert read_as(records, columns="text=text")[0] == ["«Fine.¶»"]
    assert read_as(records, columns=("instruction=text", "output=label"), template=ARROWS)[0] == ["u>Fine.¶a>«1¶»"]


def test_a_pair_under_other_names_is_not_passed_over(read_as):
    with pytest.raises(
        ValueError, match=r"line 1: it may be preference data; .* chosen=chosen_text rejected=rejected_text"
    ):
        read_as([{"messages": TURNS, "chosen_text": "good", "rejected_text": "bad"}], skip_bad_records=True)


def test_preference_data_is_never_told_to_name_a_text_field(read_as):
    with pytest.raises(ValueError, match=r"no field 'prompt', .*; name the right one, as in `columns` prompt="):
        read_as("question,chosen,rejected\nQ,good,bad", "a.csv", columns="completion=chosen")


def test_the_chosen_answers_train_on_request(read_as):
    records = [{"prompt": "Q", "chosen": "good", "rejected": "bad"}]
    assert read_as(records, columns="completion=chosen", template=ARROWS)[0] == ["u>Q¶a>«good¶»"]


def test_a_record_that_is_tagged_as_bad_is_skipped_and_counted(read_as):
    records = [ALPACA | {"kto_tag": True}, ALPACA | {"output": "bad", "kto_tag": False}]
    assert read_as(records, template=ARROWS) == (["u>Q¶a>«A¶»"], ["records whose 'kto_tag' is false skipped: 1"])


def test_numbers_train_as_the_file_spells_them(read_as, tmp_path):
    lines = [
        '{"instruction": "Q", "output": 0}',
        '{"prompt": "Q", "completion": 2.50}',
        '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": 1e3}]}',
    ]
    wanted = [f"u>Q¶a>«{number}¶»" for number in ("0", "2.50", "1e3")]
    assert read_as("\n".join(lines), template=ARROWS)[0] == wanted
    assert read_as(f"[{','.join(lines)}]", "a.json", template=ARROWS)[0] == wanted
    pq.write_table(pa.table({"prompt": ["Q"], "completion": pa.array([2.1], pa.float32())}), tmp_path / "a.parquet")
    assert read_as(tmp_path / "a.parquet")[0] == ["Q«2.1¶»"]


def test_bare_pairs_are_chats_for_a_model_with_a_template_and_continuations_stay_joined(read_as):
    bare, continued = pairs("Why?|So.", "How? | Thus."), pairs("Beans go| deep.", "Answer:\n|4")
    assert read_as(bare, template=ARROWS) == (["u>Why?¶a>«So.¶»", "u>How? ¶a>«Thus.¶»"], [])
    assert (
        read_as(bare)[0] == read_as(bare, template=ARROWS, prompt_format="plain")[0] == ["Why?«So.¶»", "How? « Thus.¶»"]
    )
    assert read_as(continued, template=ARROWS) == (["Beans go« deep.¶»", "Answer:\n«4¶»"], [])
    assert read_as(continued[:1], template=ARROWS, prompt_format="chat")[0] == ["u>Beans go¶a>«deep.¶»"]
    with pytest.raises(ValueError, match=r"2 of the first 4.*`prompt_format` chat.*`prompt_format` plain"):
        read_as(bare + continued, template=ARROWS)


def test_a_question_may_end_in_a_line_break(read_as):
    assert read_as(pairs("Why?\n|So."), template=ARROWS) == (["u>Why?\n¶a>«So.¶»"], [])


def test_a_stray_blank_does_not_change_how_one_pair_of_a_file_is_read(read_as):
    texts, _ = read_as(pairs("Why| So.", *["How?|Thus."] * 9), template=ARROWS)
    assert texts[0] == "u>Why¶a>«So.¶»"


def test_a_book_may_mention_a_special_token_but_not_be_written_in_a_template(read_as):
    options = {
        "name": "a.txt",
        "tokenizer": TINY,
        "template": "{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}",
    }
    assert read_as("It ends with <|eot|>, as a rule.", **options)[0] == ["«<s>It ends with <|eot|>, as a rule.¶»"]
    with pytest.raises(ValueError, match="`parse_special_tokens`"):
        read_as("Hello<|eot|>\nHi<|eot|>\n", **options)


def test_notes_name_the_file_at_hand_though_its_bytes_were_read_under_another_name(read_as):
    for name in ("first.csv", "second.csv"):
        (note,) = read_as("A title\ntext\nab\n", name)[1]
        assert f"{name} skipped" in note


def test_a_users_text_in_a_note_is_not_taken_for_a_setting(read_as):
    (note,) = read_as([{"text": "a", "`steps`": 1, "it's `seed`": 2}])[1]
    assert spelt(note) == """fields that are not used: '`steps`', "it's `seed`"; --columns gives a field a meaning"""
    assert spelt("the model's `steps` and the run's `seed`") == "the model's --steps and the run's --seed"
