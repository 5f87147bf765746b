import json
import shutil
from pathlib import Path

import pytest

from jsparse.config.data import DataConfig, SourceConfig
from jsparse.data.dataset import prepare_folder
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.data.tokens.token_files import open_folder
from jsparse.migrations import Reading
from jsparse.store.earlier_tokens import earlier_tokens
from tests.data.samples import CHATS, exported

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "integer"}}}}}
USER, RESULT, DONE = ({"role": r, "content": c} for r, c in [("user", "q"), ("tool", "R"), ("assistant", "ok")])


def template(body="{{ m.content }}", prompt="", head=""):
    turns = f"{{% for m in messages %}}{{{{ m.role[0] }}}}>{body}{{{{ eos_token }}}}{{% endfor %}}"
    return f"{head}{turns}{{% if add_generation_prompt %}}a>{prompt}{{% endif %}}"


def calls(arguments="c.function.arguments | tojson", of="m.tool_calls or []"):
    return f"{{% for c in {of} %}}[{{{{ c.function.name }}}} {{{{ {arguments} }}}}]{{% endfor %}}"


def calling(*arguments, content=None):
    made = [{"type": "function", "function": {"name": "f", "arguments": given}} for given in arguments]
    return {"role": "assistant", "content": content, "tool_calls": made}


def chat(*messages, **fields):
    return {"messages": [USER, *messages], **fields}


THINKS = "{% if m.role == 'assistant' and WHEN %}<think>{{ m.thinking }}</think>{% endif %}{{ m.content }}"
CALLS = template("{{ m.content }}" + calls(), head="{% if tools %}{{ tools | tojson }}{% endif %}")


@pytest.mark.parametrize(
    "answer",
    [
        *({key: "why"} for key in ("reasoning_content", "reasoning", "thinking")),
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "ok"}]},
        {"content": [{"type": "reasoning", "text": "why"}, "ok"], "thinking": ""},
    ],
)
def test_reasoning_trains_from_its_opener_under_any_key_or_its_loss_is_counted(read_as, answer):
    records = [chat(DONE | answer), chat(DONE)]
    wanted = ["u>q¶a>«<think>why</think>ok¶»", "u>q¶a>«<think></think>ok¶»"]
    assert read_as(records, template=template(THINKS.replace("WHEN", "true"))) == (wanted, [])
    assert read_as(records)[1] == ["chats whose reasoning the template leaves out, in some turns or in all: 1"]


def test_each_answer_follows_its_own_prompt_where_earlier_turns_are_rewritten(read_as):
    source, turn = (
        template(THINKS.replace("WHEN", "true"), head="{{ messages | length }}"),
        "u>q¶a>«<think></think>ok¶»",
    )
    texts, _ = read_as([chat(DONE, USER, DONE)], template=source)
    assert texts == [f"1{turn}", f"3u>q¶a><think></think>ok¶{turn}"]
    assert read_as([chat(DONE, USER, DONE)], template=source, whole_chats=True) == (["4" + turn * 2], [])


def test_a_long_chat_whose_turns_are_rewritten_gives_a_record_for_each_answer(read_as):
    texts, _ = read_as([{"messages": [USER, DONE] * 20}], template=template(head="{{ messages | length }}"))
    assert texts == [f"{2 * earlier + 1}{'u>q¶a>ok¶' * earlier}u>q¶a>«ok¶»" for earlier in range(20)]


def test_reasoning_that_only_a_last_turn_keeps_trains_in_a_record_for_each_turn(read_as):
    source = template(THINKS.replace("WHEN", "loop.last and m.thinking"))
    first, last = DONE | {"thinking": "one"}, DONE | {"thinking": "two"}
    texts, (note,) = read_as([chat(first, USER, last), chat(DONE, USER, DONE)], template=source)
    assert texts == ["u>q¶a>«<think>one</think>ok¶»", "u>q¶a>ok¶u>q¶a>«<think>two</think>ok¶»", "u>q¶a>«ok¶»" * 2]
    assert note.startswith("chats that train as several records")


@pytest.mark.parametrize("answer", [{"content": "<think>\nwhy\n</think>\n\nok"}, {"reasoning_content": "why"}])
@pytest.mark.parametrize("opener", ["", "<think>\n"])
def test_reasoning_that_a_template_cuts_from_every_answer_trains_after_the_prompt(read_as, answer, opener):
    source = template("{{ m.content.split('</think>')[-1].lstrip() }}", prompt=opener)
    trained = "<think>\nwhy\n</think>\n\nok¶".removeprefix(opener)
    texts, _ = read_as([chat(DONE | answer, USER, DONE | answer)], template=source)
    assert texts == [f"u>q¶a>{opener}«{trained}»", f"u>q¶a>ok¶u>q¶a>{opener}«{trained}»"]


@pytest.mark.parametrize(
    "source",
    [template("{{ m.content if thinking is not none }}"), template(THINKS.replace("WHEN", "true"), "<think></think>")],
)
def test_reasoning_that_has_no_place_after_the_prompt_is_refused_until_the_user_decides(read_as, source):
    records = [chat(DONE | {"thinking": "why"}), chat(DONE)]
    with pytest.raises(ValueError, match=r"line 1: .*reasoning.*`whole_chats`"):
        read_as(records, template=source, skip_bad_records=True)
    assert len(read_as(records, template=source, whole_chats=True)[0]) == 2


def test_an_opener_that_the_prompt_supplies_has_no_loss_and_answers_without_it_are_counted(read_as):
    records = [chat(DONE | {"content": content}) for content in ("<think>why</think>ok", "why</think>ok", "ok")]
    texts, (note,) = read_as(records, template=template(prompt="<think>"))
    assert texts == [*["u>q¶a><think>«why</think>ok¶»"] * 2, "u>q¶a><think>\n</think>\n\n«ok¶»"]
    assert ("generation prompt" in note, note[-3:]) == (True, ": 2")


def test_a_system_message_that_is_written_only_before_a_last_question_is_in_every_prompt(read_as):
    system = "{{ messages[0].content if loop.last and m.role == 'user' }}"
    source = f"{{% for m in messages[1:] %}}{{{{ m.role[0] }}}}>{system}{{{{ m.content ~ eos_token }}}}{{% endfor %}}"
    record = {"messages": [{"role": "system", "content": "S"}, USER, DONE, USER, DONE]}
    texts, _ = read_as([record], template=source + "{{ 'a>' if add_generation_prompt }}")
    assert texts == ["u>Sq¶a>«ok¶»", "u>q¶a>ok¶u>Sq¶a>«ok¶»"]


def test_each_record_gives_the_template_its_own_arguments(read_as):
    records = [chat(DONE, chat_template_kwargs=given) for given in ({"on": False}, {"on": None}, '{"on": false}')]
    texts, notes = read_as(records, template=template(head="{{ '-' if on is false else '+' }}"))
    assert ([text[0] for text in texts], notes) == (["-", "+", "-"], [])


@pytest.mark.parametrize(
    "record",
    [
        chat(calling({"a": 3}), RESULT, DONE, tools=[TOOL]),
        chat(calling('{"a":3}'), RESULT | {"name": "f", "tool_call_id": "1"}, DONE, tools=json.dumps([TOOL])),
        chat(
            {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": 3}'}},
            RESULT | {"role": "function", "name": "f"},
            DONE,
            functions=[TOOL["function"]],
        ),
        {
            "conversations": [
                {"from": "human", "value": "q"},
                {"from": "function_call", "value": '{"name": "f", "arguments": {"a": 3}}'},
                {"from": "observation", "value": "R"},
                {"from": "gpt", "value": "ok"},
            ],
            "tools": [TOOL],
        },
    ],
    ids=["object", "text", "legacy", "sharegpt"],
)
def test_the_usual_ways_to_write_a_call_read_alike(read_as, record):
    assert read_as([record], template=CALLS) == ([json.dumps([TOOL]) + 'u>q¶a>«[f {"a": 3}]¶»t>R¶a>«ok¶»'], [])


def test_arguments_stay_text_for_a_template_that_writes_text(read_as):
    source = template(calls("'' + c.function.arguments") + "{{ m.content }}")
    assert read_as([chat(calling('{"a":3}'))], template=source) == (['u>q¶a>«[f {"a":3}]¶»'], [])
    with pytest.raises(ValueError, match=r"line 1: a call has the arguments .*give a JSON object"):
        read_as([chat(calling('{"a":'))], template=CALLS)


def test_nulls_that_a_table_added_leave_and_meant_ones_stay(read_as):
    def tool(**nulls):
        inner = {"properties": {"x": {"default": None, **nulls}, **nulls}}
        return {"function": {"name": "f", "parameters": {"properties": {"a": {}, "b": inner, "c": {}, **nulls}}}}

    meant = {"a": None, "b": {"x": None}, "c": {"free": None}}
    added = meant | {"b": {"x": None, "other": None}, "other": None}
    texts, notes = read_as([chat(calling(added), tools=[tool(other=None)])], template=CALLS)
    assert (texts, notes) == ([f"{json.dumps([tool()])}u>q¶a>«[f {json.dumps(meant)}]¶»"], [])
    assert "null arguments" in read_as([chat(calling(added))], template=CALLS)[1][0]


def test_a_template_that_checks_results_against_calls_trains_the_call_up_to_its_closing_token(read_as):
    check = "{{ raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls }}"
    source = template(check + calls() + "{{ m.content }}")
    assert read_as([chat(calling({}), RESULT, DONE)], template=source)[0] == ["u>q¶a>«[f {}]¶»t>R¶a>«ok¶»"]


def test_a_result_that_a_template_writes_inside_the_calling_turn_does_not_train(read_as):
    body = calls() + "{% if m.tool_calls %}{{ eos_token }}{{ loop.nextitem.content if not loop.last }}{% endif %}"
    source = template(body + "{{ m.content if m.role != 'tool' }}")
    (text,), _ = read_as([chat(calling({}, content="so"), RESULT, DONE)], template=source)
    assert text == "u>q¶a>«[f {}]¶»Rso¶t>¶a>«ok¶»"


@pytest.mark.parametrize(
    ("source", "record", "lost"),
    [
        (
            template("{{ m.content if m.role != 'system' or loop.first }}"),
            chat(DONE, {"role": "system", "content": "S"}, USER, DONE),
            r"message 3 \(system\)",
        ),
        (template("{{ m.content }}" + calls(of="(m.tool_calls or [])[:1]")), chat(calling({}, {})), "'tool_calls'"),
        (template("{# tools #}{{ m.content }}"), chat(DONE, tools=[TOOL]), "'tools'"),
    ],
)
def test_what_a_template_drops_is_refused_in_any_record(read_as, source, record, lost):
    sound = {"messages": [{"role": "system", "content": "S"}, USER, DONE]}
    with pytest.raises(ValueError, match=f"line 2: the chat template leaves out {lost}"):
        read_as([sound, record], template=source)


def test_text_that_a_template_drops_beside_a_call_is_counted(read_as):
    source = template(calls() + "{{ m.content if not m.tool_calls }}")
    texts, (note,) = read_as([chat(calling({}, content="so"))], template=source)
    assert (texts, note[-21:]) == (["u>q¶a>«[f {}]¶»"], "beside a tool call: 1")


@pytest.mark.parametrize("in_files", [False, True])
def test_a_chat_with_tools_takes_the_template_for_them_and_an_export_keeps_both(read_as, tmp_path, in_files):
    folder = Path(shutil.copytree(CHATS / "byte_level", tmp_path / "model"))
    sources = {"default": f"\n{template()}  \n", "tool_use": f"\n{CALLS}\n"}
    records = [chat(DONE), chat(calling({}), tools=[TOOL])]
    wanted = [
        read_as([r], tokenizer=str(folder), template=s)[0][0] for r, s in zip(records, sources.values(), strict=True)
    ]
    (tmp_path / "plain.jsonl").write_text(json.dumps(records[0]))
    (folder / "chat_template.jinja").write_text(sources["default"])
    prepare_folder(SourceConfig(tmp_path / "plain.jsonl", str(folder)), tmp_path / "earlier")
    if in_files:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(sources["tool_use"])
    else:
        (folder / "chat_template.jinja").unlink()
        listed = [{"name": name, "template": source} for name, source in sources.items()]
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    export = exported(load_tokenizer(folder), tmp_path / "export")
    assert read_as(records, tokenizer=str(folder))[0] == read_as(records, tokenizer=str(export))[0] == wanted
    assert read_as(tmp_path / "earlier", tokenizer=str(folder))[0] == wanted[:1]


def test_gemma_4s_reasoning_trains_in_one_channel_of_its_own(read_as):
    """Its templates write reasoning only beside a call, and the prompt may open the channel or close it too."""
    opener, head = "<|channel>thought\n", "{% if think %}{% endif %}"
    body = f"{{% if m.tool_calls %}}{opener}{{{{ m.reasoning }}}}<channel|>{{% endif %}}{{{{ m.content }}}}"
    records = [chat(DONE | {"reasoning": "why"}), chat(DONE)]
    wanted = [f"u>q¶a>«{opener}why\n<channel|>ok¶»", "u>q¶a>«ok¶»"]
    assert read_as(records, template=template(body, "", head))[0] == wanted
    wanted = [f"u>q¶a>{opener}«why\n<channel|>ok¶»", f"u>q¶a>{opener}<channel|>«ok¶»"]
    assert read_as(records, template=template(body, opener, head))[0] == wanted
    with pytest.raises(ValueError, match="turns reasoning off"):
        read_as(records, template=template(body, f"{opener}<channel|>", head))


# As in Ministral 3's, reasoning is a part of the content, no prompt opens an answer, and plain turns must alternate.
MISTRAL = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != loop.index % 2 %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}"
    "{% endif %}" + calls() + "{{ eos_token }}{% endfor %}"
)


def test_mistrals_reasoning_is_a_part_of_the_content_and_calls_pass_its_check_of_the_roles(read_as):
    thinks = {"reasoning_content": "why"}
    records = [chat(calling({"a": 1}) | thinks, RESULT, calling({"a": 2}), RESULT, DONE | thinks, USER, DONE)]
    made = 'a>«[THINK]why[/THINK][f {"a": 1}]¶»t>R¶a>«[f {"a": 2}]¶»t>R¶'
    assert read_as(records, template=MISTRAL) == ([f"u>q¶{made}a>«[THINK]why[/THINK]ok¶»u>q¶a>«ok¶»"], [])


@pytest.mark.parametrize("opener", ["[THINK]", "THINK: "])
def test_a_template_with_mistrals_marks_that_reads_reasoning_from_a_key_still_gets_it_there(read_as, opener):
    body = "{% if m.reasoning_content %}" + opener + "{{ m.reasoning_content }}[/THINK]{% endif %}{{ m.content }}"
    wanted = [f"u>q¶a>«{opener}why[/THINK]ok¶»"]
    assert read_as([chat(DONE | {"reasoning_content": "why"})], template=template(body)) == (wanted, [])


@pytest.mark.parametrize("answer", [{"thinking": "why"}, {"content": [{"type": "thinking", "thinking": "why"}, "ok"]}])
def test_a_run_of_an_earlier_release_finds_its_tokens_without_mistrals_reasoning(tmp_path, answer):
    (tmp_path / "chat.jinja").write_text(MISTRAL)
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat(DONE | answer)))
    files = {"data": (str(tmp_path / "chats.jsonl"),), "chat_template": str(tmp_path / "chat.jinja")}
    found = earlier_tokens(DataConfig(tokenizer="bytes", whole_chats=True, **files), [Reading(True, None, ())])
    texts = [bytes(t for t in open_folder(sides["data"]).tokens.tolist() if t < 256) for sides in found]
    assert texts == [b"u>qa>[THINK]why[/THINK]ok", b"u>qa>ok"]
