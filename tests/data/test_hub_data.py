"""Data sets and tokenizers by name, through the real client and a hub of our own on the loopback address."""

import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub.constants
import pytest

from jsparse import read_documents
from jsparse.config.data import DataConfig
from jsparse.data.dataset import load_dataset
from jsparse.data.sources import hub_datasets
from jsparse.data.tokenizers.loading import load_tokenizer

COMMIT = "1" * 40
SPLITS = ("data/train-0.jsonl", "data/train-1 [b].jsonl", "data/test-0.jsonl")
CARD_SPLITS = ("train_sft", "train_gen", "val_sft", "val_gen", "test_sft")
CARD = "---\nconfigs:\n- config_name: default\n  data_files:\n{}---\n".format(
    "".join(f"  - {{split: {split}, path: d/{split}*}}\n" for split in CARD_SPLITS)
)


def texts(*names):
    return {name: json.dumps({"text": name}).encode() for name in names}


REPOSITORIES = {
    "me/splits": texts(*SPLITS) | {"README.md": b"a", "train.csv": b"b"},
    "me/subsets": {f"{name}/train.csv": f"text\n{name}".encode() for name in ("en", "fr")},
    "me/card": texts(*(f"d/{split}.jsonl" for split in CARD_SPLITS)) | {"README.md": CARD.encode()},
    "me/years": texts("data/2023/a.jsonl", "data/2024/a.jsonl"),
    "me/model": load_tokenizer("bytes").with_template("{{ messages }}").hub_files(),
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/datasets").removeprefix("/models")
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
        self.send_response(self.server.status or (404 if error else 200))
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
        server.status = None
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
    hub_datasets.list_files.cache_clear()


@pytest.mark.parametrize(
    ("address", "wanted"),
    [
        ("hf://datasets/me/splits", SPLITS[:2]),
        (f"hf://me/splits@{COMMIT}/data/", SPLITS[:2]),
        ("hf://datasets/me/splits/**/test-*", SPLITS[2:]),
        (f"hf://datasets/me/splits/{SPLITS[1]}", SPLITS[1:2]),
        ("hf://datasets/me/splits@refs/convert/parquet/data", SPLITS[:2]),
        ("hf://datasets/me/card/train_gen", ("d/train_gen.jsonl",)),
        ("hf://datasets/me/years", ("data/2023/a.jsonl", "data/2024/a.jsonl")),
    ],
)
def test_an_address_fetches_only_its_files_and_then_works_offline(hub, monkeypatch, address, wanted):
    assert (tuple(read_documents(address)), hub.asked - {"README.md"}) == (wanted, set(wanted))
    hub_datasets.list_files.cache_clear()
    hub.asked.clear()
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    assert (tuple(read_documents(address)), hub.asked) == (wanted, set())


def test_the_validation_split_of_the_card_validates_and_no_other_is_fetched(hub):
    data = load_dataset(DataConfig("hf://datasets/me/card/train_sft", "bytes"), 64)
    assert data.tokenizer.decode(data.validation.tokens[:-1]) == "d/val_sft.jsonl"
    assert hub.asked == {"README.md", "d/train_sft.jsonl", "d/val_sft.jsonl"}


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_part_in_the_cache_is_not_taken_for_the_whole(monkeypatch, tmp_path, is_listed):
    list(read_documents(f"hf://datasets/me/splits@{COMMIT}/data"))
    (tmp_path / "datasets--me--splits" / "snapshots" / COMMIT / SPLITS[1]).unlink()
    hub_datasets.list_files.cache_clear()
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    if not is_listed:
        monkeypatch.setenv("JSPARSE_CACHE_DIR", str(tmp_path / "another"))
        shutil.rmtree(tmp_path / "datasets--me--splits" / "trees", ignore_errors=True)
    with pytest.raises(ValueError, match="go online once"):
        list(read_documents(f"hf://datasets/me/splits@{COMMIT}/data"))


def test_a_cached_data_set_is_read_while_the_hub_is_down(hub):
    wanted = list(read_documents("hf://datasets/me/splits"))
    hub_datasets.list_files.cache_clear()
    hub.status = 503
    assert list(read_documents("hf://datasets/me/splits")) == wanted


def test_a_template_that_was_never_fetched_is_not_taken_for_absent(monkeypatch, tmp_path):
    load_tokenizer("me/model")
    snapshot = tmp_path / "models--me--model" / "snapshots" / COMMIT
    (snapshot / "chat_template.jinja").unlink()
    (snapshot / "tokenizer_config.json").write_text("{}")
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    with pytest.raises(ValueError, match=r"its chat_template\.jinja is not in the Hugging Face cache"):
        load_tokenizer("me/model")


def test_a_model_that_was_downloaded_whole_needs_no_answer_for_the_files_that_it_lacks(hub, monkeypatch):
    huggingface_hub.snapshot_download("me/model")
    hub.asked.clear()
    assert load_tokenizer("me/model").chat_template == "{{ messages }}"
    assert hub.asked <= {"tokenizer.json"}


def test_one_of_several_subsets_must_be_named():
    with pytest.raises(ValueError, match="me/subsets: it has the subsets en, fr; add one"):
        list(read_documents("hf://datasets/me/subsets"))
    assert list(read_documents("hf://datasets/me/subsets/fr")) == ["fr"]


@pytest.mark.parametrize(
    ("address", "offline", "message"),
    [
        ("hf://datasets/me/none", "0", "no such data set"),
        ("hf://datasets/me/splits/other", "0", "no file of records there, among README.md"),
        ("hf://datasets/me/card", "0", "several training splits, train_sft, train_gen; add the one"),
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
