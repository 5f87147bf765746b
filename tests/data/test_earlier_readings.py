"""What the first release made of data that now reads otherwise. It prepared `stored/unmasked_v2` from `MASKED`."""

import shutil
from pathlib import Path

import pytest

from jsparse.config.data import DataConfig
from jsparse.data import token_files
from jsparse.data.dataset import load_dataset, prepare_folder
from jsparse.data.downloads import cache_folder
from jsparse.data.resuming import load_resumed

STORED = Path(__file__).parent / "stored" / "unmasked_v2"
MASKED = '{"input_ids": [97, 98, 99], "loss_mask": [0, 0, 1]}\n'


def config(path, content=None, **settings):
    if content:
        path.write_bytes(content.encode())
    return DataConfig(path, "bytes", val_fraction=0.0, **settings)


def targets(data):
    return data.train.take([0]).targets[0, :2].tolist()


def test_cached_tokens_serve_the_run_that_began_on_them_and_no_other(tmp_path):
    masked, began_on = config(tmp_path / "a.jsonl", MASKED), load_dataset(config(STORED), 8).fingerprint
    assert load_resumed(masked, 8, began_on).fingerprint != began_on
    shutil.copytree(STORED, cache_folder() / "tokens" / token_files.open_folder(STORED).source[:32])
    assert targets(load_dataset(masked, 8)) == targets(load_resumed(masked, 8, "another run's")) == [-1, 99]
    resumed = load_resumed(masked, 8, began_on)
    assert (targets(resumed), "as an earlier jsparse read it" in resumed.notes[-1]) == ([98, 99], True)
    assert load_resumed(config(tmp_path / "a.jsonl", MASKED.replace("99", "98")), 8, began_on).fingerprint != began_on


@pytest.mark.parametrize(("table", "why"), [("text\nab\n", "reads tables as records"), ("prompt\nab\n", "refuses it")])
def test_a_run_that_read_a_table_as_text_goes_on_so_without_a_cache(tmp_path, table, why):
    began_on = load_dataset(config(tmp_path / "a.txt", table), 8).fingerprint
    shutil.rmtree(cache_folder())
    resumed = load_resumed(config(tmp_path / "a.csv", table), 8, began_on)
    assert (resumed.fingerprint, why in resumed.notes[-1]) == (began_on, True)


def test_a_folder_of_the_earlier_reading_is_neither_taken_for_the_new_one_nor_overwritten(tmp_path):
    out = Path(shutil.copytree(STORED, tmp_path / "out"))
    with pytest.raises(ValueError, match="as an earlier jsparse read them; delete it"):
        prepare_folder(config(tmp_path / "a.jsonl", MASKED), out)
    assert targets(load_dataset(config(out), 8)) == [98, 99]
