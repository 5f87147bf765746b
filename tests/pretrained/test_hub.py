"""Models by name, through the real client and a hub of our own on the loopback address."""

import hashlib
import http.server
import threading
import zipfile
from pathlib import Path

import huggingface_hub.constants
import pytest

from jsparse.config.run import Initialisation, RunConfig
from jsparse.data.tokenizers.loading import ByteTokenizer, load_tokenizer
from jsparse.io import hub_model
from jsparse.store.folder import with_absolute_paths
from jsparse.store.sources import open_source

NAME, FIRST, SECOND = "someone/tiny", "1" * 40, "2" * 40
FILES = {path.name: path.read_bytes() for path in (Path(__file__).parent / "llama3").iterdir()}
TEMPLATE = "{{ messages[0].content }}?"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, (revision, file) = self.server, self.path.split("/")[-2:]
        commit = hub.main if revision == "main" else revision
        hub.asked.append(file)
        content = hub.commits.get(commit, {}).get(file, b"")
        status, code = hub.answers.pop(0) if hub.answers else (200, "") if content else (404, hub.missing)
        self.send_response(status)
        headers = {"ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content), "X-Error-Code": code}
        for name, value in (headers | {"X-Repo-Commit": commit}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.commits = {FIRST: FILES | ByteTokenizer().with_template(TEMPLATE).hub_files(), SECOND: {}}
        server.main, server.asked, server.answers, server.missing = FIRST, [], [], "EntryNotFound"
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("JSPARSE_OFFLINE")
        huggingface_hub.close_session()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
    huggingface_hub.close_session()
    hub_model._snapshot.cache_clear()


def count_tensors(name):
    return len(open_source(name).weights())


@pytest.mark.parametrize("missing", ["EntryNotFound", ""], ids=["hub", "mirror"])
def test_describing_fetches_the_tokenizer_and_its_template_and_no_weights(hub, missing):
    hub.missing = missing
    source = open_source(NAME)
    model, tokenizer, pretrained = source.model, source.own_tokenizer, source.is_pretrained
    assert (model.block_size, model.max_positions, pretrained) == (1024, 2048, True)
    assert load_tokenizer(tokenizer).chat_template == TEMPLATE
    assert not any("safetensors" in file for file in hub.asked)
    assert count_tensors(NAME) == 15


@pytest.mark.parametrize("beside", [{}, {"config.json": FILES["config.json"]}], ids=["alone", "with a config"])
def test_an_adapter_is_fetched_by_its_name_and_a_pickle_never_is(hub, beside):
    with zipfile.ZipFile(Path(__file__).with_name("adapters.zip")) as archive:
        files = {name: archive.read(f"gpt2/{name}") for name in ("adapter_config.json", "adapter_model.safetensors")}
    hub.commits[FIRST], base = files | beside, Path(__file__).with_name("gpt2")
    assert len(open_source(NAME, base).adapted().pairs) == 8
    hub.commits[SECOND] = {"adapter_config.json": files["adapter_config.json"], "adapter_model.bin": b"."}
    with pytest.raises(ValueError, match="a pickle such as"):
        open_source(f"{NAME}@{SECOND}", base)
    assert "adapter_model.bin" not in hub.asked


def test_all_files_come_from_one_commit_though_the_branch_moves(hub):
    open_source(NAME)
    hub.main = SECOND
    assert count_tensors(NAME) == count_tensors(f"{NAME}@{FIRST}") == 15


@pytest.mark.parametrize("switch", ["JSPARSE_OFFLINE", "HF_HUB_OFFLINE"])
def test_offline_only_the_cache_is_read_and_what_it_lacks_is_named(hub, monkeypatch, switch):
    count_tensors(NAME)
    config = open_source("someone/described").model
    hub_model._snapshot.cache_clear()
    hub.asked.clear()
    monkeypatch.setenv(switch, "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", switch == "HF_HUB_OFFLINE")
    assert count_tensors(NAME) == 15
    with pytest.raises(ValueError, match=f"described: its weights are not all in .* {switch} is set"):
        open_source("someone/described").weights(config)
    with pytest.raises(ValueError, match=f"other: .* not in the Hugging Face cache, and {switch} is set"):
        open_source("someone/other")
    assert hub.asked == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, "GatedRepo"), "gated; accept its terms"),
        ((401, "RepoNotFound"), "no such model"),
        ((404, "RevisionNotFound"), "no revision"),
        ((403, ""), "403"),
    ],
)
def test_a_refusal_of_the_hub_is_one_line_with_its_cause(hub, answer, message):
    hub.answers = [answer]
    with pytest.raises(ValueError, match=f"^{NAME}: .*could not be downloaded: .*{message}.*$"):
        open_source(NAME)


def test_a_passing_failure_is_tried_again_and_a_lasting_one_is_not_taken_for_a_missing_file(hub):
    hub.answers = [(503, "")]
    config = open_source(NAME).model
    hub.answers = [(403, "")]
    with pytest.raises(ValueError, match=r"model\.safetensors could not be downloaded"):
        open_source(NAME).weights(config)


def test_a_base_is_named_with_its_commit_and_its_sentencepiece_model_is_fetched(hub):
    hub.commits[FIRST]["tokenizer.model"] = b"pieces"
    assert hub_model.with_commit(NAME) == hub_model.with_commit(f"{NAME}@main") == f"{NAME}@{FIRST}"
    assert load_tokenizer(open_source(NAME).own_tokenizer).hub_files()["tokenizer.model"] == b"pieces"


def test_a_name_stays_a_name_and_a_folder_of_that_name_wins(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    config = RunConfig(init=Initialisation(init_from=NAME))
    assert with_absolute_paths(config).init.init_from == NAME
    (tmp_path / NAME).mkdir(parents=True)
    assert with_absolute_paths(config).init.init_from == str(tmp_path / NAME)
