import hashlib

import pytest

from scripts.shakespeare import corpus as shakespeare
from scripts.shakespeare.corpus import load_shakespeare


def text_of(corpus):
    return corpus.tokenizer.decode([*corpus.train, *corpus.validation])


def test_a_text_is_split_nine_to_one_with_nothing_added(tmp_path):
    (tmp_path / "a.txt").write_bytes("é".encode("latin-1") + b"x" * 103)
    corpus = load_shakespeare(tmp_path / "a.txt", 10, tokenizer="bytes", encoding="latin-1")
    assert (len(corpus.train), len(corpus.validation), corpus.fallback) == (94, 11, False)
    assert text_of(corpus) == "é" + "x" * 103


def test_a_marker_in_the_text_becomes_the_end_of_text_token(tmp_path):
    (tmp_path / "a.txt").write_text("ab<|endoftext|>" + "c" * 30)
    assert load_shakespeare(tmp_path / "a.txt", 1, tokenizer="bytes").train[:4].tolist() == [97, 98, 256, 99]


def test_the_text_comes_from_the_flag_the_data_folder_the_cache_and_a_download_in_turn(
    server, data_folder, tmp_path, monkeypatch
):
    server.files["/input.txt"] = b"downloaded " * 50
    monkeypatch.setattr(shakespeare, "SHA256", hashlib.sha256(server.files["/input.txt"]).hexdigest())
    for _ in range(2):
        corpus = load_shakespeare(None, 4)
        assert (text_of(corpus), corpus.fallback, server.asked) == ("downloaded " * 50, False, ["/input.txt"])
    assert corpus.description.startswith("Tiny Shakespeare, gpt2")
    (data_folder / "tinyshakespeare.txt").write_text("local " * 50)
    assert text_of(load_shakespeare(None, 4)) == "local " * 50
    (tmp_path / "a.txt").write_text("given " * 50)
    assert text_of(load_shakespeare(tmp_path / "a.txt", 4)) == "given " * 50


def test_a_download_with_a_wrong_checksum_is_not_trained_on(server, data_folder):
    server.files["/input.txt"] = b"Log in to this network. " * 50
    corpus = load_shakespeare(None, 4)
    assert corpus.fallback
    assert corpus.description.startswith("Python's help topics, gpt2")


def test_offline_it_takes_pythons_help_in_bytes_and_says_so():
    corpus = load_shakespeare(None, 256)
    assert (corpus.fallback, corpus.tokenizer.name) == (True, "bytes")
    assert "Tiny Shakespeare and GPT-2's tokenizer could not be downloaded" in corpus.description
    assert "assert" in text_of(corpus)


def test_a_tokenizer_that_was_asked_for_is_never_replaced():
    with pytest.raises(ValueError, match="`tokenizer` gpt2"):
        load_shakespeare(None, 256, tokenizer="gpt2")


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "`data` .*does not exist"), (" \n", "is empty; give `data`"), ("x" * 100, "lower `block_size` to 9 ")],
)
def test_a_missing_empty_or_short_text_names_the_flag(tmp_path, text, message):
    if text:
        (tmp_path / "a.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_shakespeare(tmp_path / "a.txt", 10)
