"""Fields and pairs whose meaning decides what a record teaches."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jsparse.cli.spelling import spelt

TINY = str(Path(__file__).parent / "chats" / "byte_level")
ARROWS = "{% for m in messages %}{{ m.role[0] }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ALPACA = {"instruction": "Q", "output": "A"}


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


@pytest.mark.parametrize("beside", [{"messages": TURNS}, {"prompt": "Q"}, {}])
def test_preference_data_is_refused_by_name(read_as, beside):
    with pytest.raises(ValueError, match="line 1: it is preference data, with 'chosen' and 'rejected'"):
        read_as([beside | {"chosen": "good", "rejected": "bad"}], skip_bad_records=True)


def test_preference_data_is_never_told_to_name_a_text_field(read_as):
    table = "question,chosen,rejected\nQ,good,bad"
    with pytest.raises(ValueError, match="line 2: it is preference data"):
        read_as(table, "a.csv")
    with pytest.raises(ValueError, match=r"no field 'prompt', .*; name the right one, as in `columns` prompt="):
        read_as(table, "a.csv", columns="completion=chosen")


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
