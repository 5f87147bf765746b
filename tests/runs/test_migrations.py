"""Runs of both earlier releases, whose data a new run would read otherwise.

`stored/earlier_data.json` holds small data sets, each with the fingerprint that each release computed for it.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

import jsparse
from jsparse.data.downloads import cache_folder
from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.data.tokens import token_files
from jsparse.store.folder import RECORD, read_record, write_record
from jsparse.store.kept_tokens import run_dataset

STORED = Path(__file__).parent / "stored"
CASES = json.loads((STORED / "earlier_data.json").read_text())
UNMASKED = Path(__file__).parents[1] / "data" / "stored" / "unmasked_v2"


@pytest.fixture
def begun(tmp_path, monkeypatch):
    """`begun(case, release)` writes the case's files and the record of a run on them, and gives the run's folder."""
    monkeypatch.chdir(tmp_path)

    def write(case, release):
        for name, content in CASES[case]["files"].items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(content.encode())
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


def test_the_tokens_that_a_release_left_in_the_cache_serve_its_run(begun, monkeypatch):
    run = begun("masks", "1")
    shutil.copytree(UNMASKED, cache_folder() / "tokens" / token_files.open_folder(UNMASKED).source[:32])
    monkeypatch.setattr("jsparse.store.earlier_tokens._prepared_anew", None)
    load_tokenizer("bytes").save(run)
    assert goes_on(run)


@pytest.mark.parametrize("name", [pytest.param("splits_first_v2", marks=pytest.mark.slow), "splits_second_v2"])
def test_a_stored_run_on_a_folder_of_splits_resumes_to_the_losses_that_it_reached_then(name, tmp_path, run_at):
    with contextlib.chdir(shutil.copytree(STORED, tmp_path / "stored")):
        rows = run_at(name).untimed_rows
        jsparse.train(data="splits", out=name, resume=True, device="cpu", data_parallel=1, log=None)
        assert run_at(name).untimed_rows[2:] == [pytest.approx(row, rel=5e-5) for row in rows[2:]]
