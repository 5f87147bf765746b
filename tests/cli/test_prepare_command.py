import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jsparse.cli.main import main


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my $book; 1.txt").write_bytes(b"caf\xe9\r\n")
    return lambda *flags: main(["prepare", "--data", "my $book; 1.txt", "--tokenizer", "bytes", *flags])


def test_prepare_writes_plain_ids_and_can_be_run_again(prepare, capsys):
    for _ in range(2):
        prepare("--out", "a b/`c`", "--encoding", "latin-1")
        assert capsys.readouterr().out == "a b/`c`: 7 tokens (bytes, uint16)\n"
    assert np.fromfile("a b/`c`/tokens.bin", "<u2").tolist() == [*"café\n".encode(), 256]


def test_prepare_writes_chats_with_the_template_named_and_marks_their_answers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    Path("c.jsonl").write_text(json.dumps({"messages": messages}))
    Path("t.jinja").write_text("{% for m in messages %}>{{ m.content }}{{ eos_token }}{% endfor %}")
    main(["prepare", "--data", "c.jsonl", "--tokenizer", "bytes", "--chat_template", "t.jinja", "--out", "o"])
    assert capsys.readouterr().out == "o: 6 tokens (bytes, int32), 2 of them in answers\n"
    assert np.fromfile("o/tokens.bin", "<i4").tolist() == [*b">a", 256, *b">b", 256]
    assert list(Path("o/answers.bin").read_bytes()) == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out", "new"], "byte offset 3"),
        (["--out", ".", "--encoding", "cp437"], "holds other files"),
        (["--out", "done", "--encoding", "cp437"], "prepared from other data"),
        (["--out", "my $book; 1.txt", "--encoding", "cp437"], "choose another --out"),
    ],
)
def test_a_refusal_is_one_line_and_overwrites_nothing(prepare, capsys, flags, cause):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("[!.]*") if path.is_file()}

    prepare("--out", "done", "--encoding", "latin-1")
    before = files()
    with pytest.raises(SystemExit, match="2"):
        prepare(*flags)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert files() == before


@pytest.mark.slow
def test_ten_times_the_chats_are_prepared_in_the_same_memory(tmp_path):
    def peak_bytes(count):
        turns = [{"role": role, "content": "some words " * 40} for role in ("user", "assistant")]
        data = tmp_path / f"{count}.jsonl"
        data.write_text(f"{json.dumps({'messages': turns})}\n" * count)
        command = [sys.executable, "-m", "jsparse", "prepare", "--data", data, "--tokenizer", "bytes"]
        # A child's peak starts from its parent's, so a small process stands between.
        launch = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
        printed = subprocess.check_output([sys.executable, "-c", launch, *command, "--out", tmp_path / str(count)])
        assert b" tokens (bytes" in printed
        return int(printed.split()[-1]) * (1 if sys.platform == "darwin" else 1024)

    assert peak_bytes(5000) < peak_bytes(500) + 10e6  # Their tokens alone take 22 MB.
