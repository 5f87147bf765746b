"""The card of an export, as the hub's client and a Markdown parser read it, and what no exported file may hold."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import jsparse
from jsparse.io.hub_card import code
from jsparse.store.model_card import model_card
from jsparse.store.sources import open_source
from tests.store.samples import ONE_CPU, TEMPLATE, export, write_base

COMMIT = "a" * 40
MARKDOWN = MarkdownIt().enable("table")


def card_of(folder):
    return ModelCard((folder / "README.md").read_text())


def spans(markdown):
    return [child for token in MARKDOWN.parse(markdown) for child in token.children or [token]]


def tables(card):
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in card.text.splitlines() if line[:1] == "|"]
    return {row[0]: row[1:] for row in rows}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A user's folder, which holds a model, and a run of it in which all that the user named has the word `private`."""
    home = write_base(tmp_path_factory.mktemp("home") / "private_user")
    (home / "README.md").write_text("---\nlicense: mit\nbase_model: private/folder\n---\nA private note.")
    (home / "generation_config.json").write_text(json.dumps({"_name_or_path": str(home)}))
    turns = [[{"role": "user", "content": f"private {n}"}, {"role": "assistant", "content": "no"}] for n in range(8)]
    (home / "private.jsonl").write_text("".join(json.dumps({"private_field": chat}) + "\n" for chat in turns))
    (home / "private.jinja").write_text(TEMPLATE)
    (home / "private.txt").write_text("private words " * 8)
    data = {"data": home / "private.jsonl", "columns": "messages=private_field", "val_fraction": 0.25, "rehearsal": 0}
    data |= {"chat_template": home / "private.jinja", "other_data": home / "private.txt", "block_size": 32}
    settings = {"lora": 2, "learning_rate": 0.01, "steps": 2, "batch_size": 2, "export": home.with_name("model")}
    jsparse.tune(home, out=home.with_name("private_run"), **data, **settings, **ONE_CPU)
    return home


@pytest.fixture
def run_on(home, tmp_path):
    """`run_on(name)` is a copy of that run with another base on record."""

    def run_on(name, folder="run"):
        run = shutil.copytree(home.with_name("private_run"), tmp_path / folder)
        base = json.loads((run / "jsparse_base.json").read_text())
        base |= open_source(name).as_base()._asdict() if (tmp_path / str(name)).exists() else {}
        (run / "jsparse_base.json").write_text(json.dumps(base | {"name": str(name)}))
        return run

    return run_on


@pytest.fixture
def cached(home, tmp_path, monkeypatch):
    """The base as the hub's client would have cached it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    folder = shutil.copytree(home, tmp_path / "hub" / "models--some_one--tiny" / "snapshots" / COMMIT)
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: tiny-1.0\nlicense_link: LICENSE\n---\n")
    (folder / ".gitattributes").touch()  # It marks a whole download.
    return folder


def test_the_card_has_the_licence_the_settings_and_the_losses(home, run_at):
    card, rows = card_of(home.with_name("model")), run_at(home.with_name("private_run")).rows
    assert (card.data.license, card.data.base_model, card.data.library_name) == ("mit", None, "transformers")
    shown = tables(card)
    assert [shown[name] for name in ("method", "lora", "learning_rate", "steps")] == [["lora"], ["2"], ["0.01"], ["2"]]
    assert shown["Validation loss"] == [f"{row['val_loss']:.4f}" for row in (rows[0], rows[-1])]
    assert shown["Training loss of one batch"] == [f"{row['loss']:.4f}" for row in rows[1:]]


def test_no_exported_file_holds_a_record_a_path_or_a_users_name(home, run_on, cached, tmp_path):
    files = list(home.with_name("model").iterdir())
    files.append(export(home.with_name("private_run"), tmp_path / "one.safetensors"))
    files.append(export(run := run_on(f"some_one/tiny@{COMMIT}"), tmp_path / "one.delta"))
    files += export(run, tmp_path / "adapter", "--format", "peft").iterdir()
    files += export(home, tmp_path / "converted").iterdir()
    for file in files:
        assert b"private" not in file.read_bytes() and bytes(home.parents[1]) not in file.read_bytes(), file


@pytest.mark.parametrize("way", ["name", "cache", "run", "export"])
def test_a_base_from_the_hub_is_named_however_it_was_reached(way, run_on, cached, tmp_path):
    base = cached if way == "cache" else f"some_one/tiny@{COMMIT}"
    if way in ("run", "export"):
        base = run_on(base, "first")
    if way == "export":
        base = export(base, tmp_path / "first model")
    card = card_of(export(run_on(base), tmp_path / "model"))
    link = f"https://huggingface.co/some_one/tiny/blob/{COMMIT}/LICENSE"
    assert (card.data.base_model, card.data.license, card.data.license_link) == ("some_one/tiny", "other", link)
    links = [span.attrs["href"] for span in spans(card.text) if span.type == "link_open"]
    assert links == ["https://huggingface.co/some_one/tiny", link]
    source = open_source(tmp_path / "run")
    of_adapter = ModelCard(model_card(source, source.tuned_from(), pytest.fail, is_adapter=True).decode())
    assert of_adapter.data.base_model == ("some_one/tiny" if way in ("name", "cache") else None)


@pytest.mark.parametrize(
    ("content", "licence"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: 'mit'\r\ntags:\r\n\t- a\r\n---\r\ncaf\xe9", "mit"),
        (b"---\nlicense:\n- mit\n- gemma\n---", ["mit", "gemma"]),
        (b"---\nlicense: mit\nlicense_name: '<b>x</b>'\nlicense_link: /home/me/LICENSE\n---", "mit"),
        (b"---\nlicense: mit\nlicense_link: 'https://a.example/) <b>x</b>'\n---", "mit"),
        (b"---\nlicense: {a: b}\n---", None),
        (b"---\nlicense: [\n---", None),
        (b"license: mit", None),
    ],
)
def test_only_names_and_web_addresses_are_taken_from_a_bases_card(content, licence, tmp_path):
    (write_base(tmp_path / "base") / "README.md").write_bytes(content)
    card = card_of(export(tmp_path / "base", tmp_path / "model"))
    assert (card.data.license, card.data.license_name, card.data.license_link) == (licence, None, None)
    assert {span.type for span in spans(card.text) if span.content} <= {"text", "code_inline"}
    assert ("not on record" in card.text) == (licence is None)


def test_a_licence_that_cannot_be_fetched_is_not_guessed(run_on, cached):
    (cached / "README.md").unlink()
    source, notes = open_source(run_on(f"some_one/tiny@{COMMIT}")), []
    card = ModelCard(model_card(source, source.tuned_from(), notes.append, is_adapter=True).decode())
    assert (card.data.base_model, card.data.license, card.data.library_name) == ("some_one/tiny", None, "peft")
    assert len(notes) == 1 and "JSPARSE_OFFLINE" in notes[0]


def test_an_adapter_from_the_hub_is_named_beside_its_base(run_on, cached, tmp_path):
    adapter = tmp_path / "hub" / "models--another--adapter" / "snapshots" / COMMIT
    export(run_on(f"some_one/tiny@{COMMIT}"), adapter, "--format", "peft")
    card = card_of(export(adapter, tmp_path / "model"))
    assert card.data.base_model == "some_one/tiny" and "https://huggingface.co/another/adapter" in card.text


def test_a_model_from_scratch_has_no_base(finished):
    card = ModelCard(model_card(open_source(finished.path), None, pytest.fail).decode())
    assert "from scratch" in card.text and "licence" not in card.text


def test_text_in_a_table_stays_text():
    table = f"| a |\n| --- |\n| {code('é` | <b>*x*</b>' + chr(10) + '# [a](b)')} |"
    assert [span.type for span in spans(table) if span.content] == ["text", "code_inline"]


def test_the_card_has_each_sources_loss_and_the_measures_of_preferences(run_on, home):
    run = run_on(home)
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    rows[0] |= {"val_loss_2": 3.0, "val_ranking_accuracy": 0.5}
    rows[-1] |= {"val_loss_2": 1.25, "val_ranking_accuracy": 0.75}
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    shown = tables(ModelCard(model_card(open_source(run), None, pytest.fail).decode()))
    assert shown["Validation loss of source 2"] == ["3.0000", "1.2500"]
    assert shown["Ranking accuracy"] == ["50.0%", "75.0%"]


def test_a_merged_local_adapter_is_mentioned_without_its_name(home, tmp_path):
    adapter = export(home.with_name("private_run"), tmp_path / "private_adapter", "--format", "peft")
    merged = card_of(export(adapter, tmp_path / "merged")).text
    assert "holds an adapter" in merged and "private" not in merged
    assert "holds an adapter" not in card_of(adapter).text
