"""Data sets and tokenizers by name, through the real client and a hub of our own on the loopback address."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

from jsparse import read_documents
from jsparse.data import hub_datasets
from jsparse.data.tokenizers.loading import load_tokenizer

COMMIT = "1" * 40
SPLITS = ("data/train-0.jsonl", "data/train-1 [b].jsonl", "data/test-0.jsonl")
REPOSITORIES = {
    "me/splits": {name: json.dumps({"text": name}).encode() for name in SPLITS}
    | {"README.md": b"a", "train.csv": b"b"},
    "me/subsets": {f"{name}/train.csv": f"text\n{name}".encode() for name in ("en", "fr")},
    "me/model": load_tokenizer("bytes").with_template("{{ messages }}").hub_files(),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets")
        _, owner, name, verb, _, file = (*path.split("/", 5), "", "", "")[:6]
        files, content, error = REPOSITORIES.get(f"{owner}/{name}"), b"", ""
        if files is None:
            error = "RepoNotFound"
        elif verb == "resolve":
            content, error = files.get(file, b""), "" if file in files else "EntryNotFound"
            self.server.asked.add(file)
        elif verb == "tree":
            entries = [{"type": "file", "path": p, "size": len(c), "oid": digest(c)} for p, c in files.items()]
            content = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            content = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(404 if error else 200)
        headers = {"ETag": digest(content), "Content-Length": len(content), "X-Error-Code": error}
        for header in (headers | {"X-Repo-Commit": COMMIT}).items():
            self.send_header(*header)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, address = set(), f"http://127.0.0.1:{server.server_port}"
        constants = {"ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        constants["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        constants |= dict.fromkeys(["HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"], True)
        for constant in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, *constant)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("JSPARSE_OFFLINE")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()
    hub_datasets.download.cache_clear()


@pytest.mark.parametrize(
    ("address", "wanted"),
    [
        ("hf://datasets/me/splits", SPLITS[:2]),
        (f"hf://me/splits@{COMMIT}/data/", SPLITS[:2]),
        ("hf://datasets/me/splits/**/test-*", SPLITS[2:]),
        (f"hf://datasets/me/splits/{SPLITS[1]}", SPLITS[1:2]),
    ],
)
def test_an_address_fetches_only_its_files_and_then_works_offline(hub, monkeypatch, address, wanted):
    assert (tuple(read_documents(address)), hub.asked) == (wanted, set(wanted))
    hub_datasets.download.cache_clear()
    hub.asked.clear()
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    assert (tuple(read_documents(address)), hub.asked) == (wanted, set())


def test_one_of_several_subsets_must_be_named():
    with pytest.raises(ValueError, match="me/subsets: it has the subsets en, fr; add one"):
        list(read_documents("hf://datasets/me/subsets"))
    assert list(read_documents("hf://datasets/me/subsets/fr")) == ["fr"]


@pytest.mark.parametrize(
    ("address", "offline", "message"),
    [
        ("hf://datasets/me/none", "0", "no such data set"),
        ("hf://datasets/me/splits/other", "0", "no file of records there, among README.md"),
        ("hf://splits", "0", "write hf://datasets/OWNER/NAME"),
        ("hf://datasets/me/splits", "1", "not in the Hugging Face cache, and JSPARSE_OFFLINE is set"),
    ],
)
def test_a_wrong_address_is_one_line_with_its_cause(monkeypatch, address, offline, message):
    monkeypatch.setenv("JSPARSE_OFFLINE", offline)
    with pytest.raises(ValueError, match=f"{address}: .*{message}"):
        list(read_documents(address))


def test_a_tokenizer_comes_by_name_with_its_template_and_then_works_offline(monkeypatch):
    with pytest.raises(ValueError, match=r"`tokenizer` me/none is not a tokenizer .*no such model"):
        load_tokenizer("me/none")
    for offline in "01":
        monkeypatch.setenv("JSPARSE_OFFLINE", offline)
        tokenizer = load_tokenizer("me/model")
        assert (tokenizer.encode("ab").tolist(), tokenizer.chat_template) == ([97, 98], "{{ messages }}")
