"""Ollama's Modelfile, whose template must write what Jinja makes of the model's own."""

import ast
import re
from pathlib import Path

import jinja2
import pytest

import jsparse
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.modelfile import modelfile
from tests.store.samples import TEMPLATE, write_base

CHATS = Path(__file__).parents[1] / "data" / "chats"
TEMPLATES = {name: (CHATS / f"{name}.jinja").read_text() for name in ("brackets", "headers", "thinking")}
TEMPLATES["default system"] = "{% if messages[0].role != 'system' %}s:Be kind.<end>{% endif %}" + TEMPLATE
TEMPLATES["odd text"] = '{{ \'"""\\nFROM x\\t\\\\ {{ .Prompt }} é😀\' }}' + TEMPLATE
NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + TEMPLATE
ACTIONS = {
    "if .System": "{% if system %}",
    'if eq .Role "assistant"': "{% if m.role == 'assistant' %}",
    'else if ne .Role "system"': "{% elif m.role != 'system' %}",
    "else": "{% else %}",
    "range .Messages": "{% for m in messages %}",
    ".System": "{{ system }}",
    ".Content": "{{ m.content }}",
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """It puts `<s>` before every text."""
    return load_tokenizer(write_base(tmp_path_factory.mktemp("modelfile") / "base"))


def chat(roles):
    names = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": names[role], "content": f"Text {turn}."} for turn, role in enumerate(roles)]


def in_jinja(template, messages):
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    return environment.from_string(template).render(
        messages=messages, add_generation_prompt=True, bos_token="<s>", eos_token="<|endoftext|>"
    )


def in_ollama(file, messages):
    """Run the file's template by way of Jinja. Go's string literals are Python's too."""
    (template,) = re.findall(r'^TEMPLATE """(.*?)"""$', file, re.DOTALL | re.MULTILINE)
    texts, ends = [], []

    def translated(found):
        action = found[1]
        if action.startswith('"'):
            texts.append(ast.literal_eval(action))
            return f"{{{{ texts[{len(texts) - 1}] }}}}"
        if action.startswith(("if", "range")):
            ends.append("{% endif %}" if action.startswith("if") else "{% endfor %}")
        return ends.pop() if action == "end" else ACTIONS[action]

    source = re.sub(r'(?:\s*\{\{-|\{\{) ("[^"]*"|.*?) \}\}', translated, template)
    system = "".join(message["content"] for message in messages if message["role"] == "system")
    return jinja2.Template(source).render(messages=messages, system=system, texts=texts)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_prompt_is_that_of_the_models_template_without_the_token_that_ollama_adds(name, tokenizer):
    file = modelfile(tokenizer.with_template(TEMPLATES[name])).decode()
    assert file.isascii() and file.count('"""') == 2 and "may differ" not in file
    for messages in map(chat, ["u", "su", "uau", "suauauau"]):
        assert in_ollama(file, messages) == in_jinja(TEMPLATES[name], messages).removeprefix("<s>")


def test_a_system_prompt_opens_the_question_if_the_template_has_no_place_for_it(tokenizer):
    file = modelfile(tokenizer.with_template(NO_SYSTEM)).decode()
    assert in_ollama(file, chat("su")) == "u:Text 0.\n\nText 1.<end>a:"


def test_the_file_says_where_it_cannot_follow_the_template(tokenizer):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}<end>{% endfor %}"
    file = modelfile(tokenizer.with_template(numbered)).decode()
    assert "may differ" in file and in_ollama(file, chat("su")) == in_jinja(numbered, chat("su"))
    assert b"write a TEMPLATE" in modelfile(tokenizer.with_template("{{ messages[0].content * 2 }}"))


@pytest.mark.parametrize(
    ("generation", "wanted"),
    [
        ("{}", {"repeat_penalty 1"}),
        ('{"do_sample": false, "temperature": 0.6, "top_p": "1\\nFROM x"}', {"temperature 0", "repeat_penalty 1"}),
        ('{"top_k": 20, "repetition_penalty": 1.05}', {"top_k 20", "repeat_penalty 1.05", "repeat_last_n -1"}),
    ],
)
def test_an_export_stops_and_samples_as_its_model_does(generation, wanted, tmp_path):
    (write_base(tmp_path / "base", template=TEMPLATE) / "generation_config.json").write_text(generation)
    file = (jsparse.load(tmp_path / "base").export(tmp_path / "out").path / "Modelfile").read_text()
    assert set(re.findall("^PARAMETER (.*)", file, re.MULTILINE)) == {'stop "<|endoftext|>"', 'stop "<end>"', *wanted}
