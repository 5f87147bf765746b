import json
import random
import re
import shutil
from datetime import datetime
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import tokenizers

from jsparse.data.chat.template import ChatTemplate
from jsparse.data.chat.writing import ChatWriter
from jsparse.data.records.instructions import Conversation, parse_instruction
from jsparse.data.report import Report
from jsparse.data.tokenizers.loading import TiktokenTokenizer, load_tokenizer
from tests.data.samples import BYTES, CHATS, exported

REFERENCES = json.loads((CHATS / "references.json").read_text())
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": "<2>"}}}]}


def tiny(name, template):
    return load_tokenizer(CHATS / name).with_template((CHATS / f"{template}.jinja").read_text())


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": content} for i, content in enumerate(contents)]


def encode(tokenizer, messages, **fields):
    return tokenizer.chat.encode(parse_instruction({"messages": messages, **fields}))


def answers(tokenizer, messages, **fields):
    """The text of each run of tokens that carry a loss."""
    ids, mask = encode(tokenizer, messages, **fields)
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return [tokenizer.decode(part) for part in np.split(ids, edges)[1::2]]


def assert_matches_transformers(tokenizer, references):
    for wanted in references:
        ids, mask = encode(tokenizer, wanted["messages"])
        assert ids.tolist() == wanted["ids"]
        assert tokenizer.encode_chat(wanted["messages"][:-1]).tolist() == wanted["asked"]
        assert wanted["mask"] in (None, mask.tolist())


@pytest.mark.parametrize("case", sorted(REFERENCES.keys() - {REAL}))
def test_ids_and_tagged_answers_match_transformers(case):
    assert_matches_transformers(tiny(*case.split()), REFERENCES[case])


@pytest.mark.slow
def test_a_real_instruction_model_matches_transformers(online):
    files = [huggingface_hub.hf_hub_download(REAL, f"tokenizer{end}.json") for end in ("", "_config")]
    tokenizer = load_tokenizer(Path(files[0]).parent)
    assert_matches_transformers(tokenizer, REFERENCES[REAL])
    assert answers(tokenizer, turns("a", "b<|im_end|>", "c", "d")) == ["b<|im_end|><|im_end|>", "d<|im_end|>"]
    assert (tokenizer.stop_ids, tokenizer.begin_of_text) == ((2,), None)


@pytest.mark.parametrize(
    ("template", "wanted", "endings"),
    [
        ("headers", ["<think>a</think>the word<|eot|>", "<think>b</think>4<|eot|>"], "</s><|eot|>"),
        ("brackets", [" <think>a</think>the word </s>", " <think>b</think>4 </s>"], "</s>"),
        ("thinking", ["the word <|eot|>", "<think>b</think>4<|eot|>"], "</s><|eot|>"),
        ("tagged", ["Well, <think>a</think>the word <|eot|>\n", "Well, <think>b</think>4<|eot|>\n"], "</s><|eot|>"),
    ],
)
def test_loss_falls_on_every_answer_and_the_token_that_ends_it(template, wanted, endings):
    tokenizer = tiny("byte_level", template)
    messages = turns("the word", "<think>a</think>the word ", "4", "<think>b</think>4")
    assert answers(tokenizer, messages) == wanted
    assert tokenizer.decode(tokenizer.stop_ids) == endings
    messages[1]["weight"] = 0
    assert answers(tokenizer, messages) == wanted[1:]


@pytest.mark.parametrize("name", ["bytes", "gpt2", CHATS / "byte_level"], ids=["bytes", "gpt2", "with a start token"])
def test_the_plain_template_needs_only_words_and_the_end_of_text(name, data_folder):
    tokenizer = load_tokenizer(name)
    start, end = tokenizer.decode(tokenizer.opening), tokenizer.decode(tokenizer.separator)
    messages = [{"role": "system", "content": "S"}, *turns("a", "b", "c", "d")]
    asked = f"{start}System: S\n\nUser: a\n\nAssistant: b{end}\n\nUser: c\n\nAssistant:"
    ids, mask = encode(tokenizer, messages)
    assert tokenizer.decode(ids) == f"{asked} d{end}\n\n"
    assert answers(tokenizer, messages) == [f" b{end}", f" d{end}"]
    prompt = tokenizer.encode_chat(messages[:-1])
    assert (tokenizer.decode(prompt), prompt.tolist()) == (asked, ids[: len(prompt)].tolist())
    assert mask[len(prompt) - 1 : len(prompt) + 1].tolist() == [False, True]
    assert tokenizer.stop_ids == (tokenizer.end_of_text,)


@pytest.mark.parametrize("name", ["byte_level", "metaspace"])
@pytest.mark.parametrize("template", ["headers", "brackets", "thinking", "tagged"])
def test_a_special_token_in_a_message_stays_text(name, template):
    tokenizer, rng = tiny(name, template), random.Random(0)

    def special(ids):
        return [i for i in ids.tolist() if i in tokenizer.special_tokens.values()]

    frame, _ = encode(tokenizer, turns("Q0", "Q1", "Q2", "Q3"))
    for _ in range(10):
        texts = ["".join(rng.choices([*tokenizer.special_tokens, "<", "|>", "the word"], k=4)) for _ in range(4)]
        ids, mask = encode(tokenizer, turns(*texts))
        assert special(ids) == special(frame)
        assert tokenizer.decode(ids) == re.sub(r"Q(\d)", lambda m, t=texts: t[int(m[1])], tokenizer.decode(frame))
        assert len(special(ids[mask])) == 2


def test_tool_calls_carry_a_loss_and_their_results_do_not():
    tokenizer = tiny("byte_level", "headers")
    messages = [*turns("2?"), CALL, {"role": "tool", "content": "4"}, {"role": "assistant", "content": "four"}]
    call = '{"name": "add", "arguments": {"a": "<2>"}}<|call|eot|>'
    assert answers(tokenizer, messages, tools=[{"name": "add"}]) == [call, "four<|eot|>"]
    ids, _ = encode(tokenizer, messages, tools=[{"name": "add"}])
    assert tokenizer.decode(ids).startswith('<s><|head|>tools<|body|>[{"name": "add"}]')


@pytest.mark.parametrize(
    ("message", "fields", "cause"),
    [
        (CALL, {}, "'tool_calls'"),
        ({"role": "tool", "content": "4"}, {}, r"message 3 \(tool\)"),
        ({"role": "user", "content": "4"}, {"tools": [{}]}, "'tools'"),
    ],
)
def test_what_a_template_would_drop_is_refused(message, fields, cause):
    with pytest.raises(ValueError, match=f"leaves out {cause}.*`chat_template`"):
        encode(tiny("byte_level", "brackets"), [*turns("a", "b"), message], **fields)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", r"\(roles must alternate\)"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("\n{% for %}", "not valid Jinja at its line 2"),
        ("{{ messages }}", "rewrites a special token"),
    ],
)
def test_a_failing_template_gives_one_line(source, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        BYTES.with_template(source).encode_chat(turns("<|endoftext|>"))
    assert "\n" not in str(caught.value)


def test_a_template_can_ask_for_the_date():
    before = datetime.now().year
    ids = BYTES.with_template("{{ strftime_now('%Y') }}{{ messages[0].content }}").encode_chat(turns(""))
    assert before <= int(BYTES.decode(ids)) <= datetime.now().year


@pytest.mark.parametrize(
    ("declared", "file", "wanted"),
    [
        ("A", None, "A"),
        ("A", "\ufeffB\r\n", "B\n"),
        ([{"name": "rag", "template": "A"}, {"name": "default", "template": "C"}], None, "C"),
        (None, None, None),
    ],
)
def test_a_folder_gives_its_template_and_named_tokens_and_saving_keeps_them(tmp_path, declared, file, wanted):
    folder = Path(shutil.copytree(CHATS / "metaspace", tmp_path / "model"))
    config = {"chat_template": declared, "pad_token": {"content": "<|eot|>"}, "unk_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if file:
        (folder / "chat_template.jinja").write_bytes(file.encode())
    load_tokenizer(folder).save(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, (folder, tmp_path / "saved")):
        assert (tokenizer.chat_template, tokenizer.begin_of_text) == (wanted, 0)
        assert tokenizer.named_tokens == {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<|eot|>"}
        assert tokenizer.fingerprint == load_tokenizer(CHATS / "metaspace").fingerprint


@pytest.mark.parametrize("name", ["bytes", "gpt2", CHATS / "metaspace"], ids=["bytes", "gpt2", "hugging face"])
def test_hub_files_give_the_same_ids_template_and_fingerprint(name, data_folder, tmp_path, prose):
    assert "chat_template.jinja" not in load_tokenizer(name).hub_files()
    tokenizer = load_tokenizer(name).with_template("{{ eos_token }}")
    again = load_tokenizer(exported(tokenizer, tmp_path))
    for field in ("fingerprint", "chat_template", "named_tokens", "begin_of_text"):
        assert getattr(again, field) == getattr(tokenizer, field)
    other = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    other = other.compile() if hasattr(other, "compile") else other
    text = prose(7, 400) + "".join(map(chr, range(300)))
    ids = other.encode(text + tokenizer.decode(tokenizer.separator), add_special_tokens=False).ids
    assert ids == [*tokenizer.encode(text), tokenizer.end_of_text]


def test_hub_files_that_were_edited_are_read_as_they_are(tmp_path):
    content = json.loads((exported(BYTES, tmp_path) / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(content | {"normalizer": {"type": "Lowercase"}}))
    assert load_tokenizer(tmp_path).encode("A").tolist() == [97]


def test_an_encoding_with_no_exact_hub_form_is_refused_by_name(bpe):
    tokenizer = TiktokenTokenizer("odd", pat_str=".", mergeable_ranks=bpe.ranks, special_tokens={})
    with pytest.raises(ValueError, match="odd has no exact Hugging Face form"):
        tokenizer.hub_files()


@pytest.mark.parametrize("name", ["brackets", "headers", "tagged", "thinking"])
def test_a_long_chat_is_rendered_a_few_times_and_masked_as_a_short_one_would_be(name, monkeypatch):
    tokenizer = tiny("metaspace", name)
    template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens, name, datetime.now())
    writer = ChatWriter(template, tokenizer.spellings.pattern)
    messages = turns(*(f"word {number}" + " " * (number == 31) for number in range(120)))
    chat = Conversation(messages, list(range(1, 120, 2)))
    with mock.patch.object(template, "render_with_blocks", wraps=template.render_with_blocks) as render:
        surveyed = writer.write(chat, parse_special=False, whole=True)
    assert 0 < render.call_count < 40
    monkeypatch.setattr("jsparse.data.chat.answers._CHECKED_ANSWERS", 1000)
    assert surveyed == writer.write(chat, parse_special=False, whole=True)


def test_a_token_that_ends_reasoning_too_stops_no_answer_and_no_answer_learns_to_end_with_it():
    tokenizer = tiny("byte_level", "headers").with_template(
        "{% for m in messages %}{{ m.role }}:{% if m.thinking and loop.last %}{{ m.thinking }}<|eot|>{% endif %}"
        "{{ m.content }}{{ '</s>' if loop.last and m.role == 'assistant' else '<|eot|>' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    assert tokenizer.decode(tokenizer.stop_ids) == "</s>"
    chat = Conversation(turns("a", "b", "c", "d"), [1, 3])
    records = tokenizer.chat.records(chat, Report(), parse_special=False, whole=False)
    assert [tokenizer.decode(ids[mask]) for ids, mask in records] == ["b</s>", "d</s>"]
