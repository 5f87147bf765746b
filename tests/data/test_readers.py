"""Each format and encoding of file gives back its text, or is refused with its place."""

import csv
import gzip
import io
import json
import os
import random
import re
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from jsparse import read_documents
from jsparse.data.readers import arrow_files, decoding
from jsparse.data.readers.formats import READERS

PAIRS = [{"prompt": 'Größe, "x";\n\ny', "completion": " 007"}, {"prompt": "NA", "completion": "羅\u2028\t|]"}]
WANTED = [f"{pair['prompt']}«{pair['completion']}¶»" for pair in PAIRS]
CHAT = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]}


def as_csv(records, header=None, **dialect):
    writer = csv.writer(out := io.StringIO(), **dialect)
    writer.writerows([header or records[0], *(record.values() for record in records)])
    return out.getvalue()


def as_parquet(records):
    parquet.write_table(pa.Table.from_pylist(records), out := io.BytesIO(), row_group_size=25)
    return out.getvalue()


def as_arrow(records, new=pa.ipc.new_stream):
    table = pa.Table.from_pylist(records)
    with new(out := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=30)
    return out.getvalue()


WRITERS = {
    "a.csv": as_csv,
    "a.TSV": lambda records: as_csv(records, delimiter="\t"),
    "a.csv.gz": lambda records: gzip.compress(as_csv(records, delimiter=";", quoting=csv.QUOTE_ALL).encode("utf-16")),
    "a.parquet": as_parquet,
    "a.arrow": as_arrow,
    "a.feather": lambda records: as_arrow(records, pa.ipc.new_file),
    "a.json": json.dumps,
    "indented.json": lambda records: "\ufeff" + json.dumps(records, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "from jq.jsonl": lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_gives_back_any_text(read_as, name, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", 7)
    rng = random.Random(name)
    texts = ["".join(rng.choices([*",;\t|\"'\\\n []{}é😀", "null", "1.0"], k=9)) + "x" for _ in range(80)]
    pairs = [{"prompt": a, "completion": b} for a, b in zip(texts[::2], texts[1::2], strict=True)]
    wanted = [f"{pair['prompt']}«{pair['completion']}¶»" for pair in pairs]
    assert read_as(WRITERS[name](pairs + PAIRS), name) == (wanted + WANTED, [])


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_holds_chats_and_masked_ids(read_as, name):
    def stored(record):
        return [{k: json.dumps(v) for k, v in record.items()} if "sv" in name.lower() else record]

    assert read_as(WRITERS[name](stored(CHAT)), name) == (["User: hi\n\nAssistant:« yo¶»\n\n"], [])
    assert read_as(WRITERS[name](stored({"input_ids": [*b"abc"], "loss_mask": [0, 0, 1]})), name) == (["ab«c»"], [])


def test_values_of_arrows_json_type_are_parsed_and_other_texts_are_not(read_as, tmp_path):
    contents = pa.array(['"hi"', '[{"text": "yo"}]'], pa.json_())
    turns = pa.StructArray.from_arrays([["user", "assistant"], contents], ["role", "content"])
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns), "system": ['"S"']})
    parquet.write_table(table, tmp_path / "a.parquet")
    assert read_as(tmp_path / "a.parquet")[0] == ['System: "S"\n\nUser: hi\n\nAssistant:« yo¶»\n\n']


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.arrow", "a.json"])
def test_a_container_is_never_whole_in_memory(tmp_path, name, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_BYTES", 1 << 14)
    monkeypatch.setattr(arrow_files, "BATCH_ROWS", 8)
    rng = random.Random(0)
    content = WRITERS[name]([{"text": rng.randbytes(4000).hex()} for _ in range(400)])
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_documents(tmp_path / name)) == 400
        assert tracemalloc.get_traced_memory()[1] < len(content) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + as_csv(PAIRS, [" Prompt", "COMPLETION "], delimiter=";"),
        "sep=;\r\n" + as_csv(PAIRS, delimiter=";") + ";\r\n\r\n",
        ",,\n\n" + as_csv([pair | {"": ""} for pair in PAIRS], lineterminator="\n,,\n"),
        as_csv([{"": i} | pair for i, pair in enumerate(PAIRS)]),
        as_csv(PAIRS[:1]) + "\ufeff" + as_csv(PAIRS[1:]),
        as_csv(PAIRS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    ],
    ids=["semicolons", "sep line", "empty rows and column", "index", "joined", "typed"],
)
def test_a_csv_as_it_is_really_saved_reads_like_a_clean_one(read_as, content):
    assert read_as(content, "a.csv") == (WANTED, [])


def test_a_title_above_the_header_is_skipped_and_named(read_as):
    texts, (note,) = read_as('Text\n"Garden; 2024",\n' + as_csv(PAIRS), "a.csv")
    assert (texts, note.endswith("skipped: 2, such as 'Text'")) == (WANTED, True)


def test_one_column_keeps_its_unquoted_commas(read_as):
    assert read_as('text\na, b; c\n"d\ne"\n', "a.csv") == (["«a, b; c¶»", "«d\ne¶»"], [])


def test_a_table_with_no_known_column_is_refused_unless_columns_are_named(read_as):
    content = "Question,answer\na,b\n"
    for table in (content, content + 'c,text\nd,"\ntext\n"', "input,output\na,b", "id,question,answer,email\n1,a,b,c"):
        with pytest.raises(ValueError, match=r"no known column in its header.*`columns`"):
            read_as(table, "a.csv")
    assert read_as(content, "a.csv", columns=("prompt=question", "completion=answer")) == (["a«b¶»"], [])
    assert read_as(content, "a.csv", text_field="answer")[0] == ["«b¶»"]
    with pytest.raises(ValueError, match="no known column in its header, 'Question,answer'"):
        read_as(content, "a.csv", columns="text=body")
    with pytest.raises(ValueError, match=r"row 1: there is no field 'text', only \['q'\].*`columns`"):
        read_as(as_parquet([{"q": "a"}]), "a.parquet")


@pytest.mark.parametrize(
    "content", ['{"q": "a"}', '[\n [{"role": "user"}]]', "Prompt\tCompletion\na\tb", "n,question,answer\n"]
)
def test_records_under_the_ending_of_a_text_are_refused(read_as, content):
    with pytest.raises(ValueError, match=r"a\.txt holds .*end its name in \.(jsonl|csv)"):
        read_as(content, "a.txt")


@pytest.mark.parametrize("content", ["Prompt, please, answer\n", "{a note}", "Question,then silence\n"])
def test_prose_that_only_begins_like_records_is_text(read_as, content):
    assert read_as(content, "a.txt") == ([f"«{content}¶»"], [])


def test_quotes_in_a_tsv_file_do_not_swallow_whole_rows(read_as):
    rows = 'prompt\tcompletion\nA\t"To be\nB\tplain\nC\tor not"\nD\t"def f():\n\treturn"\n'
    assert read_as(rows, "a.tsv")[0] == ['A«"To be¶»', "B«plain¶»", 'C«or not"¶»', "D«def f():\n\treturn¶»"]


def test_a_list_of_texts_is_an_array_of_records_only_in_a_json_file(read_as):
    assert read_as('["Why?", "Because"]\n', "a.json")[0] == ["«Why?¶»", "«Because¶»"]
    for content, name in (('["Why?", "Because"]\n', "a.jsonl"), ('["a", "b"]\n["c", "d"]', "a.json")):
        with pytest.raises(ValueError, match=r"line 1: the record is .*neither text nor"):
            read_as(content, name)


def test_messages_as_json_win_over_text_in_a_table(read_as):
    chat = json.dumps([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}])
    assert read_as(as_csv([{"messages": chat, "text": "other"}]), "a.csv")[0] == ["User: q\n\nAssistant:« a¶»\n\n"]


def test_an_arrow_stream_that_ends_between_two_batches_is_refused(read_as):
    with pytest.raises(ValueError, match="lacks the mark that ends an Arrow stream"):
        read_as(as_arrow(PAIRS)[:-8], "a.arrow")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_columns_that_python_cannot_hold_do_no_harm(read_as, tmp_path, name):
    time = pa.array([1700000000123456789], pa.timestamp("ns"))
    turns = [pa.array(["user", "assistant"]), pa.array(["q", "a"]), pa.concat_arrays([time, time])]
    columns = {
        "messages": pa.ListArray.from_arrays([0, 2], pa.StructArray.from_arrays(turns, ["role", "content", "sent"])),
        "created": time,
        "due": pa.array([2**30], pa.date32()),
        "tags": pa.array([[("k", 1), ("k", 2)]], pa.map_(pa.string(), pa.int8())),
    }
    (parquet.write_table if name == "a.parquet" else feather.write_feather)(pa.table(columns), tmp_path / name)
    texts, (note,) = read_as(tmp_path / name)
    assert texts == ["User: q\n\nAssistant:« a¶»\n\n"]
    assert "not used: 'created', 'due', 'tags', 'sent' in a turn" in note


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells, and the header 2"),
        ("a.csv", "prompt,completion,\na,b,c\n", "line 2: it has 3 cells"),
        ("a.csv", 'prompt,completion\na,b\nc,"d\ne,f\n', "line 3 has a stray or unclosed quote"),
        ("a.csv", "prompt,completion\na\n", "line 2: the field 'completion' is null"),
        ("a.csv", "prompt,answer\na,b\n", "no field 'completion', only .*`columns`"),
        ("a.csv", "text,Text\na,b\n", "the column 'text' twice"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', r"line 3 is not JSON \(the array is cut off"),
        ("a.json", '[\n{"text": "a"},\n{"text":\n b}]', "line 4 is not JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": 1}]', "line 3, record 2: the field 'text' is 1"),
        ("a.json", "[" * 100_000, "line 1 is not JSON"),
        ("a.parquet", as_parquet(PAIRS)[:-9], "damaged or is not Parquet"),
        ("a.arrow", as_arrow(PAIRS)[:-20], "damaged or is not Arrow"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_malformed_file_is_refused_with_its_place(read_as, name, content, message):
    with pytest.raises(ValueError, match=message):
        read_as(content, name)


@pytest.mark.parametrize("encoding", [None, "latin-1", "cp437", "utf-8", "utf-16-le"])
@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a"])
def test_a_binary_file_is_never_read_as_text(read_as, name, encoding):
    noise = random.Random(0).randbytes(3000)
    for content in (as_parquet(PAIRS), as_arrow(PAIRS), b"%PDF-1.7 " + noise, noise, noise.replace(b"\0", b"")):
        with pytest.raises(ValueError, match=rf"/{name}\b"):
            read_as(content, name, encoding=encoding)


def test_bad_records_are_skipped_on_request_counted_and_listed(read_as):
    lines = [json.dumps(CHAT), '{"prompt": "a", "completion": null}', "{cut", '{"messages": [{"role": "tool"}]}']
    lines += [json.dumps({"messages": [{"role": "tool", "content": "4"}, *CHAT["messages"]]}), json.dumps(PAIRS[0])]
    with pytest.raises(ValueError, match=r"line 2: the field 'completion' is null.*`skip_bad_records`"):
        read_as("\n".join(lines))
    texts, (count, *listed) = read_as("\n".join(lines), skip_bad_records=True)
    assert (len(texts), texts[1], count) == (2, WANTED[0], "bad records skipped: 4")
    assert [f"a.jsonl, line {number}: " in note for number, note in enumerate(listed, 2)] == [True] * 4
    assert read_as("\n".join(lines[:1] + lines[1:2] * 70), skip_bad_records=True)[1][0].endswith("the first 50 follow")
    with pytest.raises(ValueError, match=r"once bad records are skipped, such as .*line 1"):
        read_as(lines[1], skip_bad_records=True)


def test_a_saved_data_set_gives_its_training_split_alone(read_as, tmp_path):
    files = {
        "dataset_dict.json": b"{}",
        "README.md": b"About it",
        "train/state.json": b"{}",
        "train/cache-12ab.arrow": as_arrow(PAIRS),
        "train/data-00000-of-00002.arrow": as_arrow(PAIRS[:1]),
        "train/data-00001-of-00002.arrow": as_arrow(PAIRS[1:]),
        "test/data-00000-of-00001.arrow": as_arrow(PAIRS[1:]),
    }
    for name, content in files.items():
        (tmp_path / "set" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "set" / name).write_bytes(content)
    texts, (note,) = read_as(tmp_path / "set")
    assert (texts, "left out: test/data-00000-of-00001.arrow" in note) == (WANTED, True)
    assert read_as(tmp_path / "set" / "test") == (WANTED[1:], [])


def test_a_new_format_needs_only_its_reader_and_a_line_in_the_table(read_as, tmp_path, monkeypatch):
    def read_pairs(path, encoding, *_):
        yield str(path), dict(zip(("prompt", "completion"), path.read_text(encoding).split("|"), strict=True))

    monkeypatch.setitem(READERS, ".pair", read_pairs)
    for split in ("train", "test"):
        (tmp_path / f"{split}.pair").write_text(f"{split}|ing")
    assert read_as(tmp_path)[0] == ["train«ing¶»"]


def test_a_table_beside_texts_stays_out_of_a_folder(read_as, tmp_path):
    (tmp_path / "a.txt").write_text("a book")
    (tmp_path / "list.csv").write_text("text\na title")
    assert read_as(tmp_path) == (
        ["«a book¶»"],
        [f"files passed over for their endings or names: 1, such as {tmp_path}/list.csv"],
    )


def test_an_arrow_stream_that_claims_an_absurd_length_is_named(tmp_path):
    batch = pa.RecordBatch.from_pylist([{"text": "x" * 100}])
    length = pa.ipc.read_message(message := batch.serialize()).body.size.to_bytes(8, "little")
    claiming = message.to_pybytes().replace(length, (2**60).to_bytes(8, "little"), 1)
    (tmp_path / "a.arrow").write_bytes(batch.schema.serialize().to_pybytes() + claiming)
    with pytest.raises(ValueError, match=r"a\.arrow is damaged, or has a batch too large"):
        list(read_documents(tmp_path / "a.arrow"))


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
