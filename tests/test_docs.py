"""What the pages tell a reader to type, works."""

import contextlib
import importlib
import re
import shlex
from pathlib import Path

import pytest

from jsparse.cli import train
from jsparse.cli.flags import given_flags, parse
from jsparse.cli.main import VERBS
from jsparse.config.settings import kinds
from jsparse.runs.settings_file import read_toml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADS = re.compile(r"""load_pretrained\(["'][\w.-]+/[\w.-]+["']""")
COMMAND = re.compile(rf"\bjsparse ({'|'.join(VERBS)})\b(.*)")


def blocks(page, language):
    return re.findall(rf"```(?:{language})\n(.*?)```", page.read_text(), re.DOTALL)


def pages_with(language):
    pages = [page for page in PAGES if (found := blocks(page, language)) and not DOWNLOADS.search("".join(found))]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def options_of(verb):
    return importlib.import_module(f"jsparse.cli.{VERBS[verb][0]}").Options


@pages_with("python")
@pytest.mark.slow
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
            if command[1] in ("train", "tune"):  # Their own parsers would go on to open the TOML file.
                assert given_flags(options_of(command[1])(), words, prog=line)
            else:
                parse(options_of(command[1]), words, prog=line)


def test_commands_within_sentences_name_real_flags():
    spans = [(page.name, span) for page in PAGES for span in re.findall(r"`(jsparse [^`]+)`", page.read_text())]
    named = [
        (page, command[1], flag.replace("-", "_"))
        for page, span in spans
        if (command := COMMAND.match(" ".join(span.split())))
        for flag in re.findall(r" --(?!help)(?:no[-_])?([\w-]+)", command[2])
    ]
    assert named
    assert [(page, verb, flag) for page, verb, flag in named if flag not in kinds(options_of(verb))] == []


@pages_with("toml")
def test_a_pages_settings_are_read(page, tmp_path):
    for block in blocks(page, "toml"):
        (tmp_path / "run.toml").write_text(block)
        assert read_toml(tmp_path / "run.toml", kinds(train.Options))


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
