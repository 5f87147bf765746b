"""Small tokenizers of each kind, and a web server on the loopback address."""

import collections
import http.server
import itertools
import json
import random
import threading
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from jsparse.config.data import SourceConfig
from jsparse.data import preview
from jsparse.data.dataset import open_files

WORDS = "the they there then it's don't King thing nothing a an and 12 2024 ... -- naïve 羅生門 下人 😀 x_y".split()  # noqa: SIM905
GAPS = [" "] * 8 + ["", "  ", "\n", "\n\n", " \n ", "\t", ", ", ".\n", "。", "'"]


@pytest.fixture(scope="session")
def prose():
    """`prose(seed, words)`: words of several scripts, with every kind of gap between them."""

    def make(seed, words):
        rng = random.Random(seed)
        return "".join(rng.choice(WORDS) + rng.choice(GAPS) for _ in range(words))

    return make


@pytest.fixture(scope="session")
def bpe(prose):
    """Merges learned with no regard to word ends, so that a cut in the wrong place changes the tokens."""
    text = [bytes([byte]) for byte in prose(0, 600).encode()]
    ranks, merges = {bytes([byte]): byte for byte in range(256)}, []
    while len(merges) < 120:
        counts = collections.Counter(itertools.pairwise(text))
        pair = max((pair for pair in counts if b"".join(pair) not in ranks), key=counts.get)
        ranks[b"".join(pair)] = len(ranks)
        merges.append(pair)
        before, text = text, []
        for token in before:
            text.append(text.pop() + token if text and (text[-1], token) == pair else token)

    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]

    def spell(token):
        return "".join(chr(256 + hidden.index(byte)) if byte in hidden else chr(byte) for byte in token)

    return SimpleNamespace(
        ranks=ranks,
        vocab={spell(token): rank for token, rank in ranks.items()} | {"<|endoftext|>": len(ranks)},
        merges=[[spell(first), spell(second)] for first, second in merges],
    )


@pytest.fixture
def data_folder(bpe, tmp_path, monkeypatch):
    """`$JSPARSE_DATA_DIR`, with the small vocabulary in the place of GPT-2's."""
    folder = tmp_path / "data folder"
    (folder / "gpt2").mkdir(parents=True)
    (folder / "gpt2" / "vocab.json").write_text(json.dumps(bpe.vocab))
    monkeypatch.setenv("JSPARSE_DATA_DIR", str(folder))
    return folder


@pytest.fixture
def hugging_face(bpe, tmp_path):
    """`hugging_face(**parts)` writes a byte-level `tokenizer.json` with those parts replaced, and gives its folder."""

    def write(prefix_space=False, **parts):
        byte_level = {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True, "use_regex": True}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
        content = {
            "version": "1.0",
            "added_tokens": [{"id": len(bpe.ranks), "content": "<|endoftext|>", "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": bpe.vocab, "merges": bpe.merges},
        }
        (tmp_path / "hub model").mkdir(exist_ok=True)
        (tmp_path / "hub model" / "tokenizer.json").write_text(json.dumps(content | parts))
        return tmp_path / "hub model"

    return write


@pytest.fixture
def server(monkeypatch):
    """Serves `server.files` at `server.url` and lists `server.asked`. Every address that jsparse knows leads to it."""
    files, asked = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        url = f"http://127.0.0.1:{listener.server_port}"
        monkeypatch.delenv("JSPARSE_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr("jsparse.data.tokenizers.loading.GPT2_URL", f"{url}/encoder.json")
        monkeypatch.setattr("scripts.shakespeare.corpus.URL", f"{url}/input.txt")
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=url, files=files, asked=asked)
        listener.shutdown()


@pytest.fixture
def read_as(tmp_path):
    """`read_as(content, name, **settings)`: each record's text with its trained runs in « », and the notes.

    The content is a file's bytes or text, a list of records for JSON Lines, or a path. ¶ is the end-of-text token.
    """

    def read(content, name="a.jsonl", *, template=None, **settings):
        path = content if isinstance(content, Path) else tmp_path / name
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        if not isinstance(content, Path):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        if template:
            (tmp_path / "t.jinja").write_text(template)
            settings["chat_template"] = str(tmp_path / "t.jinja")
        files, tokenizer, notes = open_files(SourceConfig((path,), **{"tokenizer": "bytes"} | settings), 10**6)

        def shown(on, run):
            parts = itertools.groupby((i for i, _ in run), lambda i: i == tokenizer.end_of_text)
            text = "".join("¶" * len([*ids]) if ends else tokenizer.decode([*ids]) for ends, ids in parts)
            return f"«{text}»" if on else text

        texts = [
            "".join(itertools.starmap(shown, itertools.groupby(zip(*record, strict=True), itemgetter(1))))
            for record in preview.records(files, tokenizer, 10**6)
        ]
        return texts, [note for note in notes if "without a chat template" not in note]

    return read
