import gzip
import json
import os
import random
import re

import pytest

from jsparse import read_documents
from jsparse.data.readers import decoding

TEXT = "Größe “eins”\n\n羅生門 😀 <b>\u2028ende"


@pytest.fixture(params=[7, 1 << 18], ids=["tiny pieces", "one piece"])
def read(request, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", request.param)

    def write_and_read(content, name="a.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_documents(tmp_path / name, **options))

    return write_and_read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_marks_line_ends_and_gzip_change_nothing(read, encoding, line_end):
    def saved(text):
        return ("\ufeff" + text.replace("\n", line_end)).encode(encoding)

    assert read(saved(TEXT)) == read(gzip.compress(saved(TEXT)), "a.txt.gz") == [TEXT]
    records = f'{json.dumps({"text": TEXT}, ensure_ascii=False)}\n\n  \n\ufeff{{"id": 1, "text": "007"}}'
    assert read(saved(records), "a.jsonl") == read(gzip.compress(saved(records)), "A.JSON.GZ") == [TEXT, "007"]


@pytest.mark.parametrize(
    ("content", "offset"),
    [
        ("ééé, schön".encode() + b"\xe4 x", 14),
        (b"123456\xe4 x", 6),
        (b"\xef\xbb\xbfabc\x93", 6),
        ("cut 門".encode()[:-1], 4),
    ],
)
def test_another_encoding_is_named_by_file_offset_and_flag(read, content, offset):
    with pytest.raises(ValueError, match=rf"a\.txt: byte offset {offset} .*`encoding`"):
        read(content)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("“Größe” \u2013 x", "cp1252"), ("羅生門", "shift_jis"), ("羅生門", "iso-2022-jp"), ("plain", "utf-16-le")],
)
def test_a_named_encoding_is_used_unless_the_file_has_a_mark(read, text, encoding):
    for saved in (encoding, "utf-8-sig", "utf-16"):
        assert read(text.encode(saved), encoding=encoding) == [text]


@pytest.mark.parametrize("saved", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_without_the_mark_of_utf_16_is_refused_and_not_misread(tmp_path, saved):
    (tmp_path / "a.txt").write_text("ab", saved)
    with pytest.raises(ValueError, match=r"a\.txt is full of control characters.*`encoding`"):
        list(read_documents(tmp_path / "a.txt"))


@pytest.mark.parametrize("encoding", ["klingon", "hex", "ascii"])
def test_a_wrong_encoding_is_refused(read, encoding):
    with pytest.raises(ValueError, match="`encoding`"):
        read(b"sch\xf6n", encoding=encoding)


def test_the_marker_parts_documents_wherever_a_piece_ends(read):
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(["<|endoftext|>", "<|endof", "<", "|>", "word", "\n", " " * 9], k=12))
        assert read(text) == [piece for piece in text.split("<|endoftext|>") if piece.strip()]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ('{"text": "cut', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[", "one whole record on each line"),
        ('{"body": "x"}', "only ['body']; name the right one with `text_field`"),
        ('{"text": null}', "is null"),
        ('{"text": 7}', "is 7"),
        ('[{"text": "x"}]', "one record on each line"),
        ("[1, 2.5]", "neither text nor"),
        ("[1, 2]", "token ids"),
        ('{"text": "\\ud83d"}', "half a character"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_record_is_named_by_file_and_line(read, record, cause):
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3\b.*{re.escape(cause)}"):
        read(f'{{"text": "fine"}}\n\n{record}\n', "a.jsonl")


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_RECORD_CHARACTERS", 20)
    with pytest.raises(ValueError, match="line 1 passes 20 characters"):
        read(json.dumps({"text": "x" * 50}), "a.jsonl")


def test_a_named_field_is_read(read):
    assert read('{"text": "no", "body": "yes"}', "a.jsonl", text_field="body") == ["yes"]


def test_documents_come_before_the_rest_of_the_file_is_read(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"first<|endoftext|>" + b"x" * 3 * decoding.PIECE_BYTES + b"\xff")
    found = read_documents(tmp_path / "a.txt")
    assert next(found) == "first"
    with pytest.raises(ValueError, match="byte offset"):
        next(found)


def test_cut_off_gzip_and_other_archives_are_refused_by_name(read):
    with pytest.raises(ValueError, match=r"a\.gz is a damaged or cut-off gzip"):
        read(gzip.compress(TEXT.encode())[:-6], "a.gz")
    with pytest.raises(ValueError, match=r"a\.zip is an archive; unpack"):
        read(b"PK\x03\x04\0\0", "a.zip", encoding="latin-1")


def test_folders_and_globs_give_each_file_once_in_order_whatever_their_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "my [books] $(x); é*"
    (folder / "b").mkdir(parents=True)
    for name in ("c.md", "a.TXT", "b/-d.txt", "e.py", ".hidden.txt"):
        (folder / name).write_text(name)
    (folder / "b" / "circle").symlink_to(folder)
    (folder / "z.txt").symlink_to(folder / "c.md")
    assert list(read_documents(folder.name)) == ["a.TXT", "b/-d.txt", "c.md"]
    assert list(read_documents("my*/*.py")) == ["e.py"]


def test_a_path_without_text_is_refused_by_name(tmp_path):
    (tmp_path / "bare").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"gone": "does not exist", "bare": "holds no file", "pipe": "is a pipe"}.items():
        with pytest.raises(ValueError, match=f"{name} {cause}"):
            list(read_documents(tmp_path / name))
