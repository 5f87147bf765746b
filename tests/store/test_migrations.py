"""The steps between versions, and runs of both earlier releases whose data a new run would read otherwise.

`stored/earlier_data.json` holds small data sets, each with the fingerprint that each release computed for it.
"""

import json
import shutil
from pathlib import Path

import pytest

from jsparse import migrations
from jsparse.data.downloads import cache_folder
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.data.tokens import token_files
from jsparse.store.folder import RECORD, check_data, read_record, write_record
from jsparse.store.kept_tokens import run_dataset
from tests.store.samples import STORED

CASES = json.loads((STORED / "earlier_data.json").read_text())
UNMASKED = Path(__file__).parents[1] / "data" / "stored" / "unmasked_v2"


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """`begun(case, release)` writes the case's files and the record of a run on them, and gives the run's folder."""
    monkeypatch.chdir(tmp_path)

    def write(case, release):
        for name, content in CASES[case]["files"].items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(content.encode(errors="surrogateescape"))
        settings = {"tokenizer": "bytes", "block_size": 32} | ({"columns": []} if release == "2" else {})
        record = {"version": 2, "settings": settings | CASES[case]["settings"], "tokenizer_fingerprint": ""}
        (tmp_path / "run").mkdir()
        (tmp_path / "run" / RECORD).write_text(
            json.dumps(record | {"data_fingerprint": CASES[case]["fingerprints"][release]})
        )
        return tmp_path / "run"

    return write


def goes_on(run):
    """Whether a resumed run gets its own data. It then stores its record in the present version."""
    saved = read_record(run)
    data = run_dataset(saved.config, run, saved)
    write_record(run, saved, None)
    return data.fingerprint == saved.data_fingerprint


@pytest.mark.parametrize(
    ("case", "release"), [(name, release) for name in CASES for release in CASES[name]["fingerprints"]]
)
def test_a_run_gets_its_own_tokens_and_split_without_a_cache_and_again_once_it_is_stored_anew(begun, case, release):
    run = begun(case, release)
    assert goes_on(run)
    shutil.rmtree(cache_folder())
    assert goes_on(run)


def test_settings_are_enough_where_the_files_read_as_they_did(begun):
    assert goes_on(run := begun("tail", "2"))
    assert [path.name for path in run.iterdir()] == [RECORD]
    assert json.loads((run / RECORD).read_text())["settings"]["val_split"] == "position"


def test_fields_that_a_release_passed_over_beside_a_pair_do_not_stop_its_run(begun):
    run, path = begun("tail", "2"), Path("a.jsonl")
    path.write_text(path.read_text().replace("}", ', "text": "A passage.", "instruction": "Be brief."}'))
    assert goes_on(run)


def test_changed_files_are_not_taken_for_those_of_the_run(begun):
    run = begun("splits", "2")
    Path("d/test.jsonl").write_text('{"prompt": "c1?", "completion": "b"}')
    assert not goes_on(run)


def test_a_run_whose_utf8_files_now_read_in_its_encoding_stops_if_its_tokens_cannot_be_made_again(begun):
    run = begun("mixed_encodings", "2")
    saved = read_record(run)._replace(earlier_readings=())
    data = run_dataset(saved.config, run, saved)
    assert "Größe".encode().decode("cp1252") in data.tokenizer.decode(data.files[0].tokens)
    with pytest.raises(ValueError, match="the tokens are not those it was trained on"):
        check_data(run, saved._replace(data_fingerprint=data.fingerprint), saved)


def test_the_tokens_that_a_release_left_in_the_cache_serve_its_run(begun, monkeypatch):
    run = begun("masks", "1")
    shutil.copytree(UNMASKED, cache_folder() / "tokens" / token_files.open_folder(UNMASKED).source[:32])
    monkeypatch.setattr("jsparse.store.earlier_tokens._prepared_anew", None)
    load_tokenizer("bytes").save(run)
    assert goes_on(run)


def test_a_file_goes_through_the_steps_from_its_own_version_and_a_later_one_is_refused():
    form = migrations.Format(lambda content: content | {"a": 1}, lambda content: content | {"b": content["a"] + 1})
    assert form.upgraded({"version": 1}, Path()) == {"a": 1, "b": 2}
    assert form.upgraded({"version": 2, "a": 5}, Path()) == {"a": 5, "b": 6}
    assert form.upgraded({"version": form.version}, Path()) == {}
    for version, message in (
        (4, "^f has version 4.* upgrade"),
        ("3", "^f is damaged"),
        (True, "^f is damaged"),
    ):
        with pytest.raises(ValueError, match=message), migrations.reporting_damage(Path("f"), "copy it again"):
            form.upgraded({"version": version}, Path("f"))
