import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jsparse.config.data import DataConfig
from jsparse.data import downloads
from jsparse.data.batches import IGNORE
from jsparse.data.dataset import load_dataset, load_whole
from jsparse.data.readers import decoding
from jsparse.data.tokenizers.loading import TiktokenTokenizer, load_tokenizer
from jsparse.data.tokens import token_files
from jsparse.data.tokens.prepare import prepare
from tests.data.samples import BYTES, STORED


def load(*data, vocab_size=None, **options):
    return load_dataset(DataConfig(data, **{"tokenizer": "bytes"} | options), 8, vocab_size=vocab_size)


def targets(examples):
    found = examples.take(range(len(examples))).targets
    return found[found != IGNORE].tolist()


@pytest.fixture
def write(tmp_path):
    def write_file(name, content):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


def test_a_folder_becomes_its_documents_each_ended_by_the_token(write, data_folder, prose, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", 500)
    texts = [prose(seed, 700) for seed in range(4)]
    write("books/a.txt", f"{texts[0]}<|endoftext|>{texts[1]}")
    write("books/b.jsonl", "\n".join(json.dumps({"text": text}) for text in (texts[2], " ", texts[3])))
    cover = write("books/cover.png", b"\x89PNG")
    data = load(cover.parent, tokenizer="gpt2", val_fraction=0.25, val_split="position")
    whole = [token for text in texts for token in (*data.tokenizer.encode(text), data.tokenizer.end_of_text)]
    cut = len(whole) - len(whole) // 4
    assert (targets(data.train), targets(data.validation)) == (whole[1:cut], whole[cut + 1 :])
    assert isinstance(data.train.tokens, np.memmap)
    assert data.notes == [
        f"files passed over for their endings or names: 1, such as {cover}",
        "empty files and records skipped: 1",
    ]


def test_the_default_validation_split_is_a_tenth_up_to_a_limit(write, monkeypatch):
    path = write("a.txt", "x" * 999)
    assert len(load(path).validation.tokens) == 100
    monkeypatch.setattr("jsparse.data.splitting.DEFAULT_MAX_VAL_TOKENS", 50)
    assert len(load(path).validation.tokens) == 50
    assert len(load(path, val_fraction=0.5).validation.tokens) == 500


@pytest.mark.parametrize("length", range(1, 24))
def test_a_tiny_text_trains_and_has_a_validation_target_or_a_note(write, length):
    data = load(write("a.txt", "x" * length))
    if length < 19:
        assert (data.validation, len(targets(data.train))) == (None, length)
        assert "`val_fraction`" in data.notes[0]
    else:
        assert (targets(data.validation), data.notes) == ([256], [])


def test_validation_data_of_its_own_leaves_the_training_data_whole(write):
    data = load(write("a.txt", "a" * 50), val_data=(write("b.txt", "bcd"),))
    assert (targets(data.train), targets(data.validation)) == ([97] * 49 + [256], [99, 100, 256])


def test_foreign_ids_are_refused_or_on_request_skipped_and_counted_like_short_samples(write):
    records = [[1, 2.0, 3], [], {"tokens": [99]}, {"input_ids": [77, 4, 10, -100, 10**30, 5]}, {"text": [6] * 20}]
    path = write("a.jsonl", "\n".join(map(json.dumps, records)))
    with pytest.raises(
        ValueError, match=r"5 of the 30 ids in .* are outside the vocabulary of 10; give the `tokenizer`"
    ):
        load(path, vocab_size=10)
    data = load(path, vocab_size=10, val_fraction=0.0, skip_bad_records=True)
    assert (targets(data.train), data.validation, data.vocab_size) == ([2, 3, 4, 5] + [6] * 19, None, 10)
    assert data.notes == ["samples under two tokens skipped: 2", "targets outside the vocabulary of 10 skipped: 3"]


def test_the_validation_split_keeps_samples_whole(write):
    data = load(write("a.jsonl", "[1,2,3]\n[4,5,6,7]\n[8,9,10]"), val_fraction=0.5, val_split="position")
    assert (targets(data.train), targets(data.validation)) == ([2, 3, 5, 6, 7], [9, 10])


def test_nanogpt_files_are_read_as_they_are(write):
    train, val = (
        write(f"n/{name}.bin", np.arange(n, dtype="<u2").tobytes()) for name, n in [("train", 30), ("val", 5)]
    )
    write("n/input.txt", "not read")
    write("n/meta.pkl", "not read")
    for data in (load(train.parent), load(val, train), load(train.parent / "*.bin")):
        assert (targets(data.train), targets(data.validation)) == ([*range(1, 30)], [1, 2, 3, 4])
        assert "meta.pkl is a pickle" in data.notes[0]
    assert targets(load_whole(DataConfig((val,)), 8, BYTES).train) == [1, 2, 3, 4]
    assert not list(downloads.cache_folder().iterdir())
    train.write_bytes(np.arange(20, dtype="<u2").tobytes())
    with pytest.raises(ValueError, match=r"no id above 19, so it is in the vocabulary of .*meta\.pkl"):
        load(train.parent)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "no text in .*a.txt; give `data`"),
        ("a.jsonl", "[1]\n[2]", "`data` .*a.jsonl leaves no two tokens"),
        ("a.jsonl", "[1, 999]", "every target in .*a.jsonl is outside"),
        ("a.jsonl", '[1, 2]\n{"text": "x"}', "line 1 and .*line 2 mix token lists with text"),
        ("train.bin", b"\1\0\1", "train.bin has 3 bytes, so it is cut off"),
        ("train.bin", b"\1\0\1\1", "train.bin holds the id 257.*`tokenizer`"),
        ("train.bin", b"", "`data` .*train.bin leaves no two tokens"),
    ],
)
def test_data_that_cannot_train_is_refused_by_name(write, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(write(name, content))


@pytest.mark.parametrize(
    "options",
    [
        {"val_fraction": 1.0},
        {"val_fraction": float("nan")},
        {"val_fraction": 0.1, "val_data": "b.txt"},
        {"encoding": "utf-9"},
        {"text_field": ""},
        {"data": ("",)},
        {"data": ()},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` "):
        load_dataset(DataConfig(**options), 8)


def test_the_fingerprint_follows_the_tokens_and_the_split_but_not_paths_or_line_ends(write):
    path = write("a.txt", "one\ntwo\n" * 9)
    before, times = load(path).fingerprint, path.stat()
    assert load(write("moved/b.txt", "one\r\ntwo\r\n" * 9)).fingerprint == before
    assert load(path, val_fraction=0.3).fingerprint != before
    os.utime(write("a.txt", "one\ntoo\n" * 9), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert load(path).fingerprint != before


def test_the_cache_is_used_again_and_mends_itself(write):
    path = write("a.txt", "some words " * 9)
    wanted = targets(load(path).train)
    (tokens,) = downloads.cache_folder().glob("tokens/*/tokens.bin")
    os.utime(tokens, (0, 0))
    assert targets(load(path).train) == wanted
    assert tokens.stat().st_mtime == 0
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert targets(load(path).train) == wanted


def test_processes_that_ask_at_once_prepare_once_and_none_imports_jax(write):
    program = """
import sys, time
from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset
print(flush=True), input()
data = load_dataset(DataConfig(sys.argv[1], "bytes"), 8, progress=lambda _: (print("wrote"), time.sleep(0.2)))
print(data.fingerprint, "jax" in sys.modules)
"""
    path = write("a.txt", "word " * 14000)
    command = [sys.executable, "-c", program, path]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen(command, **options) as first, subprocess.Popen(command, **options) as second:
        for child in (first, second):
            child.stdout.readline()
        for child in (first, second):
            print(file=child.stdin, flush=True)
        words = first.stdout.read().split() + second.stdout.read().split()
    assert sorted(words) == sorted(["wrote", *[load(path).fingerprint, "False"] * 2])


def test_a_failed_preparation_leaves_no_token_file_and_a_killed_one_is_cleared(write, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(ValueError, match="line 2"):
        prepare([write("a.jsonl", '{"text": "ab"}\n{')], DataConfig(), BYTES, out)
    assert not list(out.glob("[!.]*")) + list(out.glob("*.partial"))
    for name in (".jsparse.lock", f".{'0' * 32}.partial", "offsets.bin"):
        write(f"out/{name}", "left by a killed process")
    assert prepare([write("a.txt", "ab")], DataConfig(), BYTES, out).tokens.tolist() == [97, 98, 256]
    assert not list(out.glob("offsets.bin")) + list(out.glob("*.partial"))


@pytest.mark.parametrize(("last_id", "dtype"), [(2**16 - 1, np.uint16), (2**16, np.uint32)])
def test_the_integer_type_fits_the_vocabulary(write, bpe, last_id, dtype):
    special = {"<|endoftext|>": last_id}
    tokenizer = TiktokenTokenizer("wide", pat_str=".", mergeable_ranks=bpe.ranks, special_tokens=special)
    tokens = prepare([write("a.txt", "a")], DataConfig(), tokenizer).tokens
    assert (tokens.dtype, tokens.tolist()) == (dtype, [97, last_id])


@pytest.mark.parametrize(("kind", "wanted"), [("stream", [105, 256, 121, 111, 256]), ("samples", [2, 3, 5])])
def test_stored_token_files_of_version_1_open_with_their_own_tokenizer(kind, wanted):
    data = load_dataset(DataConfig((STORED / f"{kind}_v1",)), 8)
    assert (targets(data.train), data.tokenizer.name) == (wanted, "bytes")


def test_tokens_of_another_tokenizer_are_refused(hugging_face):
    with pytest.raises(ValueError, match="stream_v1 was prepared with another tokenizer"):
        load(STORED / "stream_v1", tokenizer=str(hugging_face()))
    with pytest.raises(ValueError, match="stream_v1 was prepared with another tokenizer"):
        load_whole(DataConfig((STORED / "stream_v1",)), 8, load_tokenizer(hugging_face()))


def test_evaluation_takes_all_of_the_data_in_the_tokenizer_given(write):
    examples = load_whole(DataConfig((write("a.txt", "a" * 99), STORED / "samples_v1")), 8, BYTES, vocab_size=300).train
    assert targets(examples) == [2, 3, 5] + [97] * 98 + [256]


def test_a_newer_version_is_refused_by_name(tmp_path):
    manifest = Path(shutil.copytree(STORED / "stream_v1", tmp_path / "new")) / token_files.MANIFEST
    manifest.write_text('{"version": 4}')
    with pytest.raises(ValueError, match="new has version 4, and this jsparse reads up to 3; upgrade"):
        load(manifest.parent)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("offsets.bin", np.array(bounds, "<i8").tobytes()) for bounds in ([], [1, 16], [0, 17], [0, -(2**63), 16])),
        ("answers.bin", b"\1" * 15),
    ],
    ids=["no offset", "late start", "past the end", "falling", "short answers"],
)
def test_files_that_do_not_fit_together_are_refused_even_with_a_right_checksum(tmp_path, name, content):
    folder = Path(shutil.copytree(STORED / "records_v2", tmp_path / "copy"))
    (folder / name).write_bytes(content)
    joined = b"".join((folder / f"{part}.bin").read_bytes() for part in ("tokens", "offsets", "answers"))
    manifest = json.loads((folder / token_files.MANIFEST).read_text()) | {"sha256": hashlib.sha256(joined).hexdigest()}
    (folder / token_files.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=rf"copy is damaged \({name} does not"):
        load(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("answers.bin", bytes(16), "checksum"),
        ("answers.bin", None, "missing"),
        (token_files.MANIFEST, b'{"version": "2"}', "not a whole number"),
        (token_files.MANIFEST, b" " * 1001, "passes the limit"),
    ],
    ids=["changed answers", "no answers", "version as text", "size"],
)
def test_damaged_records_are_refused_by_name(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(token_files, "MAX_MANIFEST_CHARACTERS", 1000)
    path = Path(shutil.copytree(STORED / "records_v2", tmp_path / "copy")) / name
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(ValueError, match=f"copy is damaged .*{cause}"):
        load(path.parent)


@pytest.mark.parametrize("name", [token_files.MANIFEST, token_files.TOKENS, token_files.OFFSETS])
def test_a_damaged_folder_is_refused_by_name_or_gives_the_same_tokens(tmp_path, name):
    folder, rng = Path(shutil.copytree(STORED / "samples_v1", tmp_path / "copy")), random.Random(0)
    sound, refused = (folder / name).read_bytes(), 0
    for _ in range(200):
        at = rng.randrange(len(sound))
        (folder / name).write_bytes(sound[:at] + rng.choice([b"", bytes([rng.randrange(128)]) + sound[at + 1 :]]))
        try:
            found = token_files.open_folder(folder)
        except ValueError as error:
            assert str(folder) in str(error)
            refused += 1
        else:
            assert (found.tokens.tolist(), found.offsets.tolist()) == ([1, 2, 3, 4, 5], [0, 3, 5])
    assert refused > 100


@pytest.mark.parametrize(("ending", "encoding"), [("txt", "utf-8"), ("bin", "utf-16-le")])
def test_validation_data_inside_the_training_data_is_not_trained_on(write, ending, encoding):
    names = ("train", "val") if ending == "bin" else ("first", "second")
    train, val = (write(f"d/{name}.{ending}", (name * 3).encode(encoding)) for name in names)
    data, apart = (load(source, val_data=val) for source in (train.parent, train))
    assert (targets(data.train), data.fingerprint) == (targets(apart.train), apart.fingerprint)
    assert data.notes == [f"files of `val_data` left out of training: 1, such as {val}"]
    assert "not on held-out data" in load(val, val_data=val).notes[0]


@pytest.mark.parametrize("dtype", ["<i4", "<i8"])
def test_bare_ids_of_too_wide_a_type_are_refused(write, dtype):
    with pytest.raises(ValueError, match="write the ids as uint16"):
        load(write("a.bin", np.arange(100, dtype=dtype).tobytes()))
