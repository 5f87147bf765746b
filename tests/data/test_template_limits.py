"""A chat template cannot take the time or the memory that it likes."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import jinja2.sandbox
import pytest

from jsparse.cli.main import main
from jsparse.data.chat import worker
from tests.data.samples import BYTES

TURNS = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Red."}]
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
SWELLS = "{% for m in messages %}{{ m.content }}{{ ' pad' * 500000 }}{% endfor %}"


def written(source, messages=TURNS[:1]):
    return bytes(BYTES.with_template(source).encode_chat(messages).tolist()).decode()


def running():
    return worker._worker(os.getpid())


@pytest.fixture
def lower(monkeypatch):
    """`lower(name, value)` changes a cap, for which the worker must start again."""
    running().stop()
    yield lambda name, value: monkeypatch.setattr(worker, name, value)
    running().stop()


def assert_stopped_in_a_thread(source, limit):
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match=f"went past its limit of {limit}"):
        pool.submit(written, source).result()


@pytest.mark.parametrize(
    "source",
    [
        LOOPS,
        "{% macro f(d) %}{% if d %}{{ f(d - 1) }}{{ f(d - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 10 ** (10 ** 10) }}",
    ],
    ids=["loops", "recursion", "power"],
)
def test_a_slow_template_is_stopped(lower, source):
    lower("MAX_SECONDS", 0.1)
    assert_stopped_in_a_thread(source, "0.1 seconds")


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{{ 'a' * 10 ** 10 }}", "100 MiB"),
        ("{{ 'a'|center(10 ** 11 + messages|length) }}", "100 MiB"),
        ("{% set n = namespace(v='x') %}{% for i in range(60) %}{% set n.v = n.v ~ n.v %}{% endfor %}", "100 MiB"),
        (SWELLS, r"1,0\d\d,\d{3} characters"),
    ],
    ids=["repetition", "filter", "doubling", "padding"],
)
def test_a_swelling_template_is_stopped(lower, source, limit):
    lower("MAX_MIB", 100)
    assert_stopped_in_a_thread(source, limit)


def test_the_cap_holds_though_the_caller_ignores_the_timer_and_the_next_template_works(lower):
    lower("MAX_SECONDS", 0.1)
    handler = signal.signal(signal.SIGPROF, signal.SIG_IGN)
    try:
        with pytest.raises(ValueError, match="went past its limit"):
            _ = BYTES.with_template(LOOPS).stop_ids
    finally:
        signal.signal(signal.SIGPROF, handler)
    assert written(ECHO) == "Name a colour."


def test_the_cap_is_not_taken_for_a_bad_record(tmp_path, capsys):
    (tmp_path / "t.jinja").write_text(SWELLS)
    (tmp_path / "c.jsonl").write_text(json.dumps({"messages": TURNS}))
    flags = f"--data {tmp_path}/c.jsonl --chat_template {tmp_path}/t.jinja --out {tmp_path}/out --tokenizer bytes"
    with pytest.raises(SystemExit):
        main(["prepare", *flags.split(), "--skip_bad_records"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "c.jsonl, line 1: the chat template went past its limit" in line


@pytest.mark.parametrize(("turns", "characters"), [(2, 1_000_000), (1000, 1200)])
def test_a_large_chat_is_within_the_cap_and_its_text_is_jinjas_own(turns, characters):
    source = """{% for m in messages %}{{ '%s: ' % m.role + m.content.replace('\\n', '<br>') }}
    {{ '{}{:>3}'.format(loop.index, m.keys()|length) ~ loop.last ~ (m.items is callable) }}{% endfor %}"""
    messages = [{"role": "user", "content": "a line\n" * (characters // 7), "items": 1}] * turns
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    assert written(source, messages) == plain.render(messages=messages)


def test_threads_with_their_own_templates_get_their_own_texts():
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(written, [f"{number}{ECHO}" for number in range(20)]))
    assert texts == [f"{number}Name a colour." for number in range(20)]


def test_the_reply_to_an_interrupted_request_is_not_given_to_the_next(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    written(ECHO)
    monkeypatch.setattr(running()._process.stdout, "readline", interrupt)
    with pytest.raises(KeyboardInterrupt):
        written(f"first {ECHO}")
    assert written(f"second {ECHO}") == "second Name a colour."
