"""A chat template cannot take the time or the memory that it likes, and the metering changes no text."""

import json
import random
import subprocess
import sys
from pathlib import Path

import jinja2.sandbox
import pytest

from jsparse.cli.main import main
from jsparse.data.chat import template_limits
from jsparse.data.chat.template import ChatTemplate
from jsparse.data.chat.template_limits import PastLimit
from jsparse.data.records.instructions import Conversation
from jsparse.data.tokenizers.loading import load_tokenizer

TURNS = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Red."}]
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
BIG = "{% set s = 'x' * 500000 %}{% set n = namespace(v=['x']) %}"


def doubled(expression):
    return "{% for i in range(60) %}{% set n.v = " + expression + " %}{% endfor %}{{ n.v }}"


ENDLESS = [
    LOOPS,
    "{{ 9 ** (9 ** 9) }}",
    "{% for m in messages %}{{ m.content }}{{ ' pad' * 5000000 }}{% endfor %}",
    "{% for i in range(99999) %}{% for j in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% macro f(d) %}{% if d %}{{ f(d - 1) }}{{ f(d - 1) }}{{ s }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% macro f(d) %}{{ f(d - 1, varargs, varargs) if d else varargs }}{% endmacro %}{{ f(60) }}",
    "{% set t %}{% for i in range(99999) %}{{ s[1:] }}{% endfor %}{% endset %}",
    "{% filter center(10 ** 11) %}x{% endfilter %}",
    "{% set n.v = 3 %}" + doubled("n.v * n.v"),
    *map(doubled, ["n.v ~ n.v", "n.v + n.v", "[n.v, n.v]", "(n.v, n.v)", "dict(a=n.v, b=n.v)", "n.v|string|tojson"]),
    *(
        "{{ " + expression + " }}"
        for expression in [
            "[0] * 10 ** 11",
            "dict(range(99999)|batch(2))",
            " ~ ".join("s" * 9000),
            "'%99999999999d' % 1",
            "'%*d' % (10 ** 11, 1)",
            "'%(a(b))99999999999d' % {'a(b)': 1}",
            "'%99999999999d'|format(1)",
            "'{:{}}'.format(1, 10 ** 11)",
            "('{0}' * 99999).format(s)",
            "('{0[}]:99999999999}').format({'}': 1})",
            "s.replace('x', s)",
            "s|replace('', s)",
            "s|replace(old='x', new=s)",
            "s.join(s)",
            "range(99999)|map('string')|join(s)",
            "s.translate({120: s})",
            "[s]|map('center', 10 ** 11)|list",
            "range(99999)|map(attribute='a', default=s)|list",
            "[1]|slice(10 ** 11)|list",
            "[[[1]]]|tojson(indent=10 ** 11)",
            "1.5|round(10 ** 9, 'ceil')",
            "s.rfind('x' * 99999 ~ 'y' ~ 'x' * 99999)",
            "(1).to_bytes(10 ** 11, 'big')",
            "strftime_now('%999999Y' * 99999)",
        ]
    ),
]
UNDER_CAPS = """
import json, resource, sys
from jsparse.data.chat.template import ChatTemplate
from jsparse.data.records.instructions import Conversation
for source in json.load(sys.stdin):
    resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
    try:
        print(len(ChatTemplate(source, {}).render(Conversation([{"role": "user", "content": "a"}], []))[0]))
    except ValueError as error:
        print(str(error)[:60])
"""


def under_caps(sources):
    command, one_thread = [sys.executable, "-c", UNDER_CAPS], {"OPENBLAS_NUM_THREADS": "1"}
    root = Path(__file__).parents[2]
    return subprocess.check_output(command, input=json.dumps(sources), text=True, cwd=root, env=one_thread).splitlines()


def test_every_way_to_take_time_or_memory_ends_at_the_limit():
    said = under_caps([BIG + source for source in ENDLESS])
    assert [(source[:80], line) for source, line in zip(ENDLESS, said, strict=True) if "its limit" not in line] == []


@pytest.mark.slow
def test_filters_tests_and_methods_stay_under_the_limit_with_huge_arguments():
    jinja, arguments = jinja2.Environment(), ["", "10 ** 11", "s", "s, s", "10 ** 11, s", "1, 10 ** 11"]
    subjects = ["s", "('\\t\\n<a> ' * 99999)", "range(20000)", "([[1]] * 9999)", "7", "s.encode()"]
    calls = [f"|{name}" for name in jinja.filters] + [f" is {name}" for name in jinja.tests if name.isalpha()]
    calls += [f".{name}" for name in {*dir(str), *dir(int), *dir(list)} if name[0] != "_"]
    sources = [f"{BIG}{{{{ {x}{call}({a}) }}}}" for call in sorted(calls) for x in subjects for a in arguments]
    said = under_caps(random.Random(0).sample(sources, 2000))
    assert not [line for line in said if "MemoryError" in line or (line.isdecimal() and int(line) > 2**21)]


def test_slow_steps_end_at_the_limit_of_time(monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_SECONDS", 0.05)
    source = BIG + "{% for i in range(99999) %}{{ 'xy' in s }}{% endfor %}"
    with pytest.raises(PastLimit, match=r"0\.05 seconds"):
        ChatTemplate(source, {}).render(Conversation(TURNS, []))


@pytest.mark.parametrize(("turns", "characters"), [(2, 3_000_000), (1000, 2000)])
def test_the_limits_grow_with_the_chat_and_the_text_is_jinjas_own(turns, characters):
    source = """{% set n = namespace(text='') %}{% for m in messages[:] %}
    {% set n.text = n.text + '%s: ' % m.role + m.content.split('</think>')[-1].replace('\\n', '<br>')|trim %}
    {{ '{}{:>3}'.format(loop.index, m.keys()|length) ~ loop.last ~ (m.items is callable) }}{% endfor %}{{ n.text }}"""
    messages = [{"role": "user", "content": "a line\n" * (characters // 7), "items": 1} for _ in range(turns)]
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    assert ChatTemplate(source, {}).render(Conversation(messages, []))[0] == plain.render(messages=messages)


def test_the_limit_is_not_taken_for_a_bad_record_or_a_refused_probe(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(template_limits, "MAX_TOTAL", 10**5)
    (tmp_path / "t.jinja").write_text(LOOPS)
    (tmp_path / "c.jsonl").write_text(json.dumps({"messages": TURNS}))
    flags = f"--data {tmp_path}/c.jsonl --chat_template {tmp_path}/t.jinja --out {tmp_path}/out --tokenizer bytes"
    with pytest.raises(SystemExit):
        main(["prepare", *flags.split(), "--skip_bad_records"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "the chat template went past its limit" in line
    tokenizer = load_tokenizer("bytes").with_template(LOOPS)
    for use in (lambda: tokenizer.stop_ids, lambda: tokenizer.encode_chat(TURNS[:1])):
        with pytest.raises(ValueError, match="went past its limit"):
            use()
