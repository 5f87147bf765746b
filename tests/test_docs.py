"""What the pages tell a reader to type, works."""

import contextlib
import importlib
import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest

from jsparse.bench.quality import parse_recipe
from jsparse.cli.flags import parse
from jsparse.cli.main import VERBS
from jsparse.cli.run_flags import parse_settings, settings_of_verb
from jsparse.config.settings import kinds
from jsparse.runs.settings import KINDS
from jsparse.runs.settings_file import read_toml

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md"]
RUN_VERBS = "train", "tune", "prune"
COMMAND = re.compile(rf"\bjsparse ({'|'.join(VERBS)})\b(.*)")


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def options_of(verb):
    return importlib.import_module(f"jsparse.cli.{VERBS[verb][0]}").Options


def flags_of(verb):
    return {"help", *([*settings_of_verb(verb), "help_all"] if verb in RUN_VERBS else kinds(options_of(verb)))}


@pages_with("python")
@pytest.mark.slow
@pytest.mark.every_case
def test_a_pages_code_runs_and_its_assertions_hold(page, tmp_path):
    with contextlib.chdir(tmp_path):
        exec("\n".join(blocks(page, "python")), {})


@pages_with("sh|bash")
def test_a_pages_commands_parse(page):
    for line in "".join(blocks(page, "sh|bash")).replace("\\\n", " ").splitlines():
        if command := COMMAND.search(line):
            lexer = shlex.shlex(command[2], posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            words = [*lexer, ";"]
            words = words[: min(words.index(end) for end in (";", "|", ">", ">>", "&&", "&") if end in words)]
            if "--help" in words:
                continue
            if command[1] in RUN_VERBS:
                assert parse_settings(command[1], words)
                continue
            options = parse(options_of(command[1]), words, prog=line)
            if command[1] == "bench quality":
                assert all(map(parse_recipe, options.recipes))


def test_commands_within_sentences_name_real_flags():
    spans = [(page.name, span) for page in PAGES for span in re.findall(r"`(jsparse [^`]+)`", page.read_text())]
    named = [
        (page, command[1], flag.replace("-", "_"))
        for page, span in spans
        if (command := COMMAND.match(" ".join(span.split())))
        for flag in re.findall(r" --(?:no[-_])?([\w-]+)", command[2])
    ]
    assert named
    assert [(page, verb, flag) for page, verb, flag in named if flag not in flags_of(verb)] == []


@pages_with("toml")
def test_a_pages_settings_are_read(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(block)
        assert read_toml(tmp_path / "run.toml", KINDS)


def test_every_link_leads_to_a_file_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?(.*?)\)", page.read_text())]
    assert links
    broken = [
        f"{page.name}: {name}#{anchor}"
        for page, name, anchor in links
        if not (target := page.parent / (name or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_every_flag_that_a_page_names_exists():
    """The changelog is left out, as it names the flags that are gone."""
    flags = {flag for verb in VERBS for flag in flags_of(verb)}
    spans = [(page.name, span) for page in MANUAL for span in re.findall(r"`(--[^`]+)`", page.read_text())]
    named = [(page, flag) for page, span in spans for flag in re.findall(r"--(?:no_)?(\w+)", span)]
    assert named
    assert [(page, flag) for page, flag in named if not {flag, f"no_{flag}"} & flags] == []


def test_every_path_that_a_page_names_exists():
    pattern = re.compile(r"(?<![\w/.])(?:jsparse|kernels|scripts|examples|tests)/[\w/.]*[\w/]")
    paths = [(page.name, path) for page in MANUAL for path in pattern.findall(page.read_text())]
    assert paths
    assert [(page, path) for page, path in paths if not (ROOT / path).exists()] == []


def test_the_readme_leads_to_every_page_and_every_image_is_shown():
    readme, text = (ROOT / "README.md").read_text(), "".join(page.read_text() for page in MANUAL)
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []
    assert [image.name for image in (ROOT / "docs" / "img").iterdir() if f"img/{image.name})" not in text] == []


@pytest.mark.parametrize("change", [{}, {"text": "b"}, {"ending": "length"}, {"prompt_tokens": 4}])
def test_the_check_of_serving_fails_on_any_difference(change):
    script = runpy.run_path(str(ROOT / "scripts" / "check_serving.py"))
    answer, chat = script["Answer"]("a", "stop", 3, 2), [{"content": "?"}, {"content": "a"}]
    assert script["report"]([chat], {"one": [answer], "other": [answer._replace(**change)]}) == (not change)


def test_the_check_of_serving_runs_the_commands_of_its_page():
    page, script = ROOT / "docs" / "serving.md", runpy.run_path(str(ROOT / "scripts" / "check_serving.py"))
    commands = {script[name] for name in ("EXPORT", "CONVERT", "LLAMA_SERVER", "OLLAMA_CREATE")}
    assert commands <= set("".join(blocks(page, "sh")).splitlines())
    code = inspect.getsource(script["in_transformers"]).replace("MAX_TOKENS", str(script["MAX_TOKENS"]))
    lines = [line for line in blocks(page, "py")[0].splitlines() if not line.startswith(("messages =", "print("))]
    assert [line for line in lines if line not in code] == []
