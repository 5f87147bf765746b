import json
import random
import re

import numpy as np
import pytest

from jsparse import read_documents
from jsparse.config.data import DataConfig
from jsparse.data.batches import IGNORE, in_order
from jsparse.data.dataset import load_dataset, load_whole
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.data.tokens.prepare import prepare
from tests.data.samples import ARROWS, BYTES, CHATS, STORED, TINY

END = "<|endoftext|>"
USER, ANSWER = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}
CHAT = {"messages": [USER, ANSWER]}


@pytest.fixture
def write(tmp_path):
    def write_records(*records, name="a.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
        return tmp_path / name

    return write_records


@pytest.fixture
def template(tmp_path):
    def write_template(source):
        (tmp_path / "t.jinja").write_text(source)
        return str(tmp_path / "t.jinja")

    return write_template


def load(*data, block_size=200, **options):
    return load_dataset(DataConfig(data, **{"tokenizer": "bytes", "val_fraction": 0.0} | options), block_size)


def rows(examples, tokenizer=BYTES):
    """For each row, the text before its first loss, and the text of all that carries one."""
    return [
        (tokenizer.decode(inputs[: np.argmax(targets != IGNORE) + 1]), tokenizer.decode(targets[targets != IGNORE]))
        for inputs, targets in zip(*examples.take(range(len(examples))), strict=True)
    ]


def test_completions_and_chats_mix_and_only_answers_carry_a_loss(write):
    records = [{"prompt": "2+2=", "completion": "4", "messages": None}, CHAT, {"prompt": "", "completion": END}]
    data = load(write(*records), special_tokens_as_text=True)
    assert rows(data.train) == [("2+2=", "4" + END), ("User: hi\n\nAssistant:", " yo" + END), (END, END + END)]
    assert np.count_nonzero(data.train.take([2]).targets == 256) == 1
    assert data.tokenizer.chat_template == BYTES.plain_template
    assert ["without a chat template" in note for note in data.notes] == [True, False]
    assert data.notes[1].endswith("stay text unless `parse_special_tokens` is given: 1")


def test_completions_alone_give_the_tokenizer_no_template(write):
    data = load(write({"prompt": "a", "completion": "b"}))
    assert (data.tokenizer.chat_template, data.notes) == (None, [])


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "system", "content": "S"}, USER, ANSWER], "text": "passed over", "prompt": "too"},
        {"system": "S", "messages": [USER | {"name": None}, ANSWER | {"tool_calls": []}], "tools": []},
        {"system": "S", "messages": [USER | {"role": "User"}, ANSWER | {"content": ["y", {"text": "o"}]}]},
        {"system": "S", "messages": [USER | {"content": [{"type": "text", "text": "hi"}]}, ANSWER]},
        {"system": "S", "conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"system": "S", "prompt": [USER], "completion": [ANSWER]},
    ],
)
def test_the_usual_ways_to_write_a_chat_read_alike(write, record):
    assert rows(load(write(record)).train) == [("System: S\n\nUser: hi\n\nAssistant:", " yo" + END)]


def test_assistant_turns_in_a_prompt_carry_no_loss(write):
    record = {"prompt": [USER, ANSWER, USER], "completion": [ANSWER | {"content": "last"}]}
    assert rows(load(write(record)).train)[0][1] == " last" + END


def test_a_named_text_field_wins_over_messages(write):
    assert rows(load(write(CHAT | {"body": "abc"}), text_field="body").train) == [("a", "bc" + END)]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "hi"}, "give a list of objects"),
        ({"messages": [USER, "yo"]}, 'message 2 is "yo"'),
        ({"messages": [{"role": "user", "text": "hi"}]}, "'role' and 'content'"),
        ({"messages": [USER, ANSWER | {"role": "bot"}]}, 'message 2 has the role "bot"'),
        ({"messages": [USER | {"content": [{"type": "image_url"}]}]}, "which is not text"),
        ({"messages": [USER, {"role": "tool", "content": "4"}, ANSWER]}, "no place for a tool turn"),
        ({"messages": [USER, ANSWER] * 501}, "the limit is 1,000"),
        ({"messages": [USER, ANSWER | {"content": "\ud800"}]}, "half a character"),
        ({"messages": [USER, ANSWER | {"deep": json.loads("[" * 40 + "]" * 40)}]}, "nested too deeply"),
        ({"prompt": "a", "completion": {}}, "'completion' is {}"),
        ({"prompt": "a", "completion": None}, "the field 'completion' is null"),
        ({"text": "a"}, "mix instructions with text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_file_and_line(write, record, cause):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 2\b.*{re.escape(cause)}"):
        load(write(CHAT, record))


def test_read_documents_refuses_instructions(write):
    with pytest.raises(ValueError, match="line 1 holds an instruction, not text"):
        list(read_documents(write(CHAT)))


def test_records_without_an_answer_are_counted_and_above_a_tenth_refused(write):
    silent = [{"messages": [USER]}, {"messages": []}, {"prompt": "a", "completion": " "}]
    with pytest.raises(ValueError, match=r"3 of 4 records have no answer .* line 1; .*`skip_bad_records`"):
        load(write(*silent, CHAT))
    assert len(load(write(*silent, *[CHAT] * 27)).train) == 27
    data = load(write(*silent, {"prompt": "a", "completion": "b"}), skip_bad_records=True)
    assert (len(data.train), data.notes) == (1, ["records without an answer skipped: 3"])
    with pytest.raises(ValueError, match=r"no record in .*a\.jsonl has an answer"):
        load(write(*silent))


@pytest.mark.parametrize("seed", range(5))
def test_long_records_are_cut_or_skipped_and_counted(write, seed):
    rng, block = random.Random(seed), 10
    sizes = [(10, 5), (11, 1), (5, 5), (5, 6), *((rng.randint(1, 14), rng.randint(1, 9)) for _ in range(20))]
    path = write(*({"prompt": "p" * prompt, "completion": "c" * answer} for prompt, answer in sizes))
    data = load(path, block_size=block)
    kept = [(p, BYTES.decode([*b"c" * c, 256][: block + 1 - p])) for p, c in sizes if p <= block]
    assert rows(data.train) == [("p" * p, text) for p, text in kept]
    long, skipped = sum(p + c > block for p, c in sizes), len(sizes) - len(kept)
    assert data.notes == [
        f"records in {path} longer than `block_size` 10: {long} of 24 ({long - skipped} cut short, "
        f"{skipped} skipped as no answer fits); the longest needs {max(map(sum, sizes))}"
    ]


def test_data_in_which_no_answer_fits_is_refused(write):
    with pytest.raises(ValueError, match="no answer within `block_size` 8; raise"):
        load(write(CHAT), block_size=8)


@pytest.mark.parametrize(("need", "length"), [(2, 64), (64, 64), (65, 128), (193, 200), (900, 200)])
@pytest.mark.parametrize("kind", ["records", "token lists"])
def test_rows_are_as_long_as_the_longest_needs_in_both_parts(write, kind, need, length):
    def record(size):
        return {"prompt": "p", "completion": "c" * (size - 1)} if kind == "records" else [1] * (size + 1)

    held_out = write(record(need), name="b.jsonl")
    data = load(write(record(2)), val_fraction=None, val_data=(held_out,))
    alone = load_whole(DataConfig((held_out,)), 200, BYTES).train
    for examples in (data.train, data.validation, alone):
        assert (examples.length, next(in_order(examples, 3)).targets.shape) == (length, (3, length))


def test_a_stream_among_records_keeps_the_whole_context(write):
    data = load(STORED / "stream_v1", write(CHAT))
    assert (data.train.length, data.train.take([0, 1]).inputs.shape) == (200, (2, 200))


def test_the_validation_split_keeps_records_whole_with_their_answers(write):
    data = load(write(*({"prompt": "p" * (1 + i % 3), "completion": str(i)} for i in range(20))), val_fraction=0.3)
    assert sorted(rows(data.train) + rows(data.validation)) == sorted(
        ("p" * (1 + i % 3), f"{i}{END}") for i in range(20)
    )
    assert len(data.validation) == 6


def test_a_start_token_opens_documents_and_prompts_and_is_not_doubled_in_chats(write):
    options = {"tokenizer": TINY}
    data = load(write("ab", "cd"), **options)
    assert data.tokenizer.decode(data.train.tokens) == "<s>ab</s><s>cd</s>"
    records = write({"prompt": "a", "completion": "b"}, {"prompt": "", "completion": "c"}, CHAT)
    data = load(records, chat_template=str(CHATS / "brackets.jinja"), prompt_format="plain", **options)
    assert rows(data.train, data.tokenizer) == [
        ("<s>a", "b</s>"),
        ("<s>", "c</s>"),
        ("<s>[INST] hi [/INST]", " yo </s>"),
    ]


@pytest.mark.parametrize(("name", "keeps_prompt"), [("byte_level", True), ("metaspace", False)])
def test_a_word_across_prompt_and_completion_changes_no_text(write, name, keeps_prompt):
    data = load(write({"prompt": "the wo", "completion": "rd"}), tokenizer=str(CHATS / name))
    assert data.tokenizer.decode(data.train.tokens).replace("<s> ", "<s>") == "<s>the word</s>"
    assert (rows(data.train, data.tokenizer) == [("<s>the wo", "rd</s>")]) == keeps_prompt


def test_the_cache_and_the_fingerprint_follow_template_and_answers(write, template):
    path = write(CHAT)
    arrows = load(path, chat_template=template(ARROWS))
    assert (rows(arrows.train), arrows.tokenizer.chat_template) == ([(f"u>hi{END}a>", "yo" + END)], ARROWS)
    others = [load(path), load(path, chat_template=template(ARROWS + "{{ 'a>' if add_generation_prompt }}"))]
    others += [load(write({"prompt": "abc"[:cut], "completion": "abc"[cut:]})) for cut in (1, 2)]
    assert len({data.fingerprint for data in (arrows, *others)}) == 5
    assert {data.tokenizer.fingerprint for data in (arrows, *others)} == {BYTES.fingerprint}


def test_the_saved_tokenizer_of_a_run_gives_the_same_data_again(write, template, tmp_path):
    for chosen in (None, template(ARROWS)):
        data = load(write(CHAT), chat_template=chosen)
        data.tokenizer.save(tmp_path / "run")
        assert load(write(CHAT), tokenizer=str(tmp_path / "run")).fingerprint == data.fingerprint


def test_a_prepared_folder_brings_its_template_and_refuses_another(write, template, tmp_path):
    prepare([write(CHAT)], DataConfig(), BYTES.with_template(ARROWS), tmp_path / "out")
    BYTES.save(tmp_path / "base")
    assert load(tmp_path / "out", tokenizer=str(tmp_path / "base")).tokenizer.chat_template == ARROWS
    with pytest.raises(ValueError, match="out was prepared with another chat template"):
        load(tmp_path / "out", chat_template=template(ARROWS + "."))


def test_a_template_that_ends_no_answer_gets_the_end_token_unless_chats_stay_whole(write, template):
    unended = template(ARROWS.replace("{{ eos_token }}", "<|im_end|>"))
    assert rows(load(write(CHAT), chat_template=unended).train) == [("u>hi<|im_end|>a>", "yo" + END)]
    data = load(write(CHAT), chat_template=unended, whole_chats=True)
    assert rows(data.train) == [("u>hi<|im_end|>a>", "yo")]
    assert data.notes[0].endswith("cannot learn to stop: 1")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"`chat_template` .*t\.jinja is not a file"),
        (" \n", r"`chat_template` .*t\.jinja is empty"),
        ("\n\n{% if %}", r"`chat_template` .*t\.jinja is not valid Jinja at its line 3"),
        (
            "{{ raise_exception('no') if messages | length > 2 }}" + ARROWS,
            r"a\.jsonl, line 2: the chat template failed",
        ),
        ("no answer", r"a\.jsonl, line 1: the chat template leaves out"),
    ],
)
def test_a_bad_template_is_named(write, template, tmp_path, source, message):
    file = template(source) if source else str(tmp_path / "t.jinja")
    with pytest.raises(ValueError, match=message):
        load(write(CHAT, {"messages": [USER, ANSWER] * 2}), chat_template=file)


def test_stored_token_files_of_version_2_open_with_their_answers_and_template():
    data = load_dataset(DataConfig((STORED / "records_v2",), val_fraction=0.0), 64)
    assert rows(data.train) == [("2+2=", "4" + END), (f"u>hi{END}a>", "yo" + END)]
    assert data.tokenizer.chat_template == load_tokenizer(STORED / "records_v2").chat_template == ARROWS


def test_tokenized_records_keep_their_labels_and_lose_their_padding(write):
    padded = {"input_ids": [0, *b"2+2=4!", 0], "attention_mask": [0, 1, 1, 1, 1, 1, 1, 0]}
    assert rows(load(write(padded)).train) == [("2", "+2=4!")]
    labelled = padded | {"labels": [-100] * 5 + [*b"4!", 0]}
    data = load(write(labelled, padded | {"labels": [-100] * 8}, {"input_ids": [*b"ab"], "labels": [*b"ab"]}))
    assert rows(data.train) == [("2+2=", "4!"), ("a", "b")]
    assert data.notes == ["records without an answer skipped: 1"]


def test_tools_may_be_json_text_and_a_chat_may_be_called_conversation(write, template):
    source = template("{% for t in tools or [] %}{{ t.name }};{% endfor %}" + ARROWS)
    records = CHAT | {"tools": '[{"name": "f"}]'}, {"conversation": [USER, ANSWER], "tools": "[]"}
    assert [asked for asked, _ in rows(load(write(*records), chat_template=source).train)] == [
        f"f;u>hi{END}a>",
        f"u>hi{END}a>",
    ]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "the id 1 has the label 2; .* unshifted"),
        ({"input_ids": [1, 2, 3], "attention_mask": [1]}, "one number for each of the 3 ids"),
        ({"system": "Be brief.", "prompt": "hi", "completion": "yo"}, "no place for 'system'"),
        (CHAT | {"tools": "a hammer"}, "'tools' is .* give a list"),
    ],
)
def test_a_field_that_would_be_misread_is_refused(write, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        load(write(record))
