"""Tokenizers, and the files beside a `tokenizer.json`.

The ids for those files are the ones of Transformers 5.27. If `TRANSFORMERS_PYTHON` names a Python that has it, that is
asked too.
"""

import base64
import hashlib
import json
import os
import shutil
import socket
import subprocess

import numpy as np
import pytest
import tiktoken
from tiktoken_ext import openai_public

from jsparse.data import downloads
from jsparse.data.tokenizers import hub_tokenizer, loading
from jsparse.data.tokenizers.loading import SAVED_FILE, TiktokenTokenizer, load_tokenizer
from jsparse.data.tokens import encoder
from jsparse.data.tokens.encoder import encode_pieces
from tests.data.samples import STORED, exported

HUB_FILE = "/openai-community/gpt2/resolve/main/vocab.json"


LETTERS = ["<s>", "</s>", "▁", "a", "<", "/", "s", ">"]
FLAGS = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
TEMPLATE = "{% for m in messages %}{{ bos_token + m.content + ENDING }}{% endfor %}"
CHAT = [{"role": "user", "content": "a"}]
END = {"content": "<end>", "special": True, **FLAGS}
ASK = """
import json, sys, transformers
for folder in sys.argv[2:]:
    print(transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(json.loads(sys.argv[1]))["input_ids"])
"""


CASES = {
    "the map wins": ({}, {"token_map": {"eos_token": "<end>"}, "added": [END]}, 8),
    "unless tokens are listed": (
        {"added_tokens_decoder": {}},
        {"token_map": {"eos_token": "<end>"}, "added": [END]},
        1,
    ),
    "only listed": ({"added_tokens_decoder": {"20": END, "9": END | {"content": "<b>"}}, "eos_token": "<end>"}, {}, 9),
    "extra": ({"extra_special_tokens": {"eot_token": "<end>"}}, {"added": [END], "ending": "eot_token"}, 8),
    "custom": ({"eot_token": "<end>", "add_eos_token": False}, {"added": [END], "ending": "eot_token"}, 8),
}


@pytest.fixture(params=["bytes", "gpt2", "hugging face"])
def tokenizer(request, data_folder, hugging_face):
    return load_tokenizer(hugging_face() if request.param == "hugging face" else request.param)


def test_text_comes_back_and_a_special_token_in_it_stays_text(tokenizer, prose):
    text = prose(1, 200) + "<|endoftext|>"
    ids = tokenizer.encode(text)
    assert ids.dtype == np.int32
    assert tokenizer.decode(ids) == text
    assert tokenizer.end_of_text == tokenizer.vocab_size - 1 > ids.max()
    assert tokenizer.decode([104, tokenizer.end_of_text, tokenizer.vocab_size + 5, -1]) == "h<|endoftext|>"
    assert len(tokenizer.encode("")) == 0


def test_gpt2_files_give_the_same_tokens_in_both_libraries(data_folder, hugging_face, prose):
    text = prose(2, 500) + "".join(map(chr, range(256)))
    ids = load_tokenizer("gpt2").encode(text)
    assert len(ids) < 0.8 * len(text.encode())
    np.testing.assert_array_equal(ids, load_tokenizer(hugging_face()).encode(text))


def test_a_saved_tokenizer_needs_nothing_else(tokenizer, data_folder, tmp_path, prose):
    tokenizer.save(tmp_path / "saved")
    shutil.rmtree(data_folder)
    shutil.rmtree(tmp_path / "hub model", ignore_errors=True)
    loaded = load_tokenizer(tmp_path / "saved")
    for field in ("name", "vocab_size", "end_of_text", "fingerprint"):
        assert getattr(loaded, field) == getattr(tokenizer, field)
    np.testing.assert_array_equal(loaded.encode(prose(3, 99)), tokenizer.encode(prose(3, 99)))


@pytest.mark.parametrize(("kind", "ids"), [("tiktoken", [256, 32, 256, 33]), ("huggingface", [1, 1, 2])])
def test_stored_tokenizers_of_version_1_open(kind, ids):
    assert load_tokenizer(STORED / f"{kind}_v1").encode("hi hi!").tolist() == ids


def test_the_fingerprint_follows_the_rules_and_not_the_place(hugging_face, tmp_path):
    plain = load_tokenizer(hugging_face()).fingerprint
    assert load_tokenizer(shutil.copy(hugging_face() / "tokenizer.json", tmp_path / "b.json")).fingerprint == plain
    assert load_tokenizer(hugging_face(prefix_space=True)).fingerprint != plain


def test_truncation_in_a_tokenizer_json_loses_no_text(hugging_face, prose):
    folder = hugging_face(truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"})
    tokenizer = load_tokenizer(folder)
    assert tokenizer.decode(tokenizer.encode(prose(4, 50))) == prose(4, 50)


@pytest.mark.parametrize("declared", ["#", {"content": "#"}])
def test_the_end_token_of_the_tokenizer_config_wins(hugging_face, declared):
    (hugging_face() / "tokenizer_config.json").write_text(json.dumps({"eos_token": declared}))
    assert load_tokenizer(hugging_face()).end_of_text == ord("#")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"kind": "bytes", "version": 9}', "has version 9"),
        ('{"kind": "tiktoken", "version": 1}', "is damaged"),
        ('{"kind": "byt', "is damaged"),
        ('{"model": 3}', "is damaged"),
        ("[]", "is damaged"),
        ('{"kind": "bytes", "version": "2"}', "is damaged"),
        ('{"kind": "bytes", "version": 2, "chat_template": 0}', "is damaged"),
        ("version https://git-lfs.github.com/spec/v1", "is only a Git LFS pointer"),
    ],
)
def test_a_damaged_or_newer_file_is_refused_by_name(tmp_path, content, cause):
    (tmp_path / SAVED_FILE).write_text(content)
    with pytest.raises(ValueError, match=f"{SAVED_FILE} {cause}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": 7}, "is damaged"),
        ({"special_tokens": {"<|endoftext|>": 2**31}}, "pass the limit of 16,777,216"),
        ({"pattern": "a*"}, "`tokenizer` tiny cannot encode"),
    ],
)
def test_a_saved_tokenizer_with_impossible_values_is_refused(tmp_path, change, message):
    (tmp_path / SAVED_FILE).write_text(
        json.dumps(json.loads((STORED / "tiktoken_v1" / SAVED_FILE).read_text()) | change)
    )
    with pytest.raises(ValueError, match=message):
        load_tokenizer(tmp_path).encode("hi")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"eos_token": 2}', "its eos_token is not text"),
        (b'{"eos_token": "\xe4"}', "not valid UTF-8; save it as UTF-8"),
        (b" " * 20_001, "passes the limit of 20,000 characters"),
    ],
    ids=["number", "encoding", "size"],
)
def test_bad_settings_beside_a_tokenizer_are_refused_by_their_own_name(hugging_face, monkeypatch, content, cause):
    monkeypatch.setattr(hub_tokenizer, "MAX_JSON_CHARACTERS", 20_000)
    (hugging_face() / "tokenizer_config.json").write_bytes(content)
    with pytest.raises(ValueError, match=rf"tokenizer_config\.json.*{cause}"):
        load_tokenizer(hugging_face())


def test_a_huge_id_is_refused_before_it_takes_any_memory(hugging_face):
    with pytest.raises(ValueError, match=r"tokenizer\.json .*pass the limit"):
        load_tokenizer(hugging_face(model={"type": "WordLevel", "vocab": {"a": 2**24}, "unk_token": "a"}))


def test_dropout_in_a_tokenizer_json_changes_no_id(hugging_face, bpe, prose):
    wanted = load_tokenizer(hugging_face()).encode(prose(4, 50))
    folder = hugging_face(model={"type": "BPE", "vocab": bpe.vocab, "merges": bpe.merges, "dropout": 0.5})
    np.testing.assert_array_equal(load_tokenizer(folder).encode(prose(4, 50)), wanted)


def test_a_malformed_mirror_counts_as_unavailable(server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "no scheme")
    with pytest.raises(downloads.Unavailable, match="no scheme/openai-community"):
        load_tokenizer("gpt2")


def test_the_fingerprints_of_stored_tokenizers_never_change():
    found = [load_tokenizer(STORED / f"{kind}_v1").fingerprint[:12] for kind in ("stream", "tiktoken", "huggingface")]
    assert found == ["eb929771327e", "aac33fd5441f", "4b152a54fb1c"]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"`tokenizer` gtp2 .*bytes, gpt2"):
        load_tokenizer("gtp2")


def test_gpt2_comes_from_the_data_folder_the_cache_openai_and_the_hub_in_turn(server, data_folder, monkeypatch):
    local = data_folder / "gpt2" / "vocab.json"
    content, wanted = local.read_bytes(), load_tokenizer("gpt2").fingerprint
    assert server.asked == []
    local.unlink()
    monkeypatch.setattr(loading, "GPT2_SHA256", hashlib.sha256(content).hexdigest())

    def asked_by_loading():
        server.asked.clear()
        assert load_tokenizer("gpt2").fingerprint == wanted
        return server.asked

    server.files.update({"/encoder.json": b"<html>Log in</html>", HUB_FILE: content})
    assert asked_by_loading() == ["/encoder.json", HUB_FILE]
    assert asked_by_loading() == []
    (downloads.cache_folder() / "gpt2" / "vocab.json").write_text("damaged")
    server.files["/encoder.json"] = content
    assert asked_by_loading() == ["/encoder.json"]


def test_any_tiktoken_encoding_is_downloaded_once(server, bpe, monkeypatch):
    def constructor():
        ranks = tiktoken.load.load_tiktoken_bpe(f"{server.url}/small.tiktoken")
        return {"name": "small", "pat_str": r"\S+|\s", "mergeable_ranks": ranks, "special_tokens": {"<|fim|>": 999}}

    tiktoken.list_encoding_names()
    monkeypatch.setitem(tiktoken.registry.ENCODING_CONSTRUCTORS, "small", constructor)
    with monkeypatch.context() as offline:
        offline.setenv("JSPARSE_OFFLINE", "1")
        with pytest.raises(downloads.Unavailable, match="JSPARSE_OFFLINE is set"):
            load_tokenizer("small")
    with pytest.raises(downloads.Unavailable, match=r"`tokenizer` small .*404.*`tokenizer` bytes"):
        load_tokenizer("small")
    server.files["/small.tiktoken"] = b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in bpe.ranks.items())
    first = load_tokenizer("small")
    monkeypatch.setenv("JSPARSE_OFFLINE", "1")
    second = load_tokenizer("small")
    assert len(server.asked) == 2
    assert (second.vocab_size, second.end_of_text, second.fingerprint) == (1000, None, first.fingerprint)


def test_a_source_that_never_answers_is_given_up_for_the_next(server, monkeypatch):
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(loading, "GPT2_URL", f"http://127.0.0.1:{silent.getsockname()[1]}/encoder.json")
        with pytest.raises(downloads.Unavailable, match=f"encoder.json: timed out; .*{HUB_FILE}"):
            load_tokenizer("gpt2")


def assert_pieces_match_whole(tokenizer, text, size):
    arrays = list(encode_pieces(tokenizer, (text[i : i + size] for i in range(0, len(text), size))))
    assert len(arrays) > len(text) / size / 2
    np.testing.assert_array_equal(np.concatenate(arrays), tokenizer.encode(text))


@pytest.mark.parametrize("spaces", [True, False])
@pytest.mark.parametrize("encoding", ["r50k_base", "cl100k_base", "o200k_base"])
def test_pieces_give_the_tokens_of_the_whole_under_each_tiktoken_pattern(encoding, spaces, bpe, prose, monkeypatch):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: bpe.ranks)
    pattern = getattr(openai_public, encoding)()["pat_str"]
    tokenizer = TiktokenTokenizer(encoding, pat_str=pattern, mergeable_ranks=bpe.ranks, special_tokens={})
    assert_pieces_match_whole(tokenizer, prose(5, 9000).replace(" ", " " if spaces else ""), 331)


@pytest.mark.parametrize(
    "parts",
    [
        {"prefix_space": True},
        {"normalizer": {"type": "Prepend", "prepend": "_"}},
        {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}},
    ],
    ids=["prefix space", "prepended mark", "tokens across words"],
)
def test_pieces_give_the_tokens_of_the_whole_under_hugging_face_rules(parts, hugging_face, prose):
    assert_pieces_match_whole(load_tokenizer(hugging_face(**parts)), prose(6, 5000), 401)


def test_a_megabyte_without_a_space_has_the_tokens_of_the_whole(data_folder):
    tokenizer, pieces = load_tokenizer("gpt2"), ["nothingthere" * 8739 + "t", "hing" * 26215] * 5
    arrays = list(encode_pieces(tokenizer, pieces))
    np.testing.assert_array_equal(np.concatenate(arrays), tokenizer.encode("".join(pieces)))


def test_a_megabyte_of_blanks_is_kept(data_folder):
    tokenizer, text = load_tokenizer("gpt2"), "\t" * 2**20 + "end"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_endless_word_is_cut_so_that_memory_stays_bounded(data_folder, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_UNCUT", 1000)
    tokenizer = load_tokenizer("gpt2")
    texts = [tokenizer.decode(ids) for ids in encode_pieces(tokenizer, ["thing" * 100] * 20)]
    assert "".join(texts) == "thing" * 2000
    assert max(map(len, texts)) <= 1500


def write(folder, config, *, token_map=None, added=(), ending="eos_token", normalized=False):
    tokens = [{"content": token, "special": True, **FLAGS, "normalized": normalized} for token in LETTERS[:2]]
    tokens = [token | {"id": id_} for token, id_ in zip([*tokens, *added], (0, 1, 8), strict=False)]
    model = {"type": "BPE", "vocab": {token: id_ for id_, token in enumerate(LETTERS)}, "merges": []}
    content = {"version": "1.0", "added_tokens": tokens, "model": model}
    content["normalizer"] = {"type": "Prepend", "prepend": "▁"} if normalized else None
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config = usual | {"chat_template": TEMPLATE.replace("ENDING", ending)} | config
    folder.mkdir()
    for name, value in (("tokenizer", content), ("tokenizer_config", config), ("special_tokens_map", token_map)):
        if value is not None:
            (folder / f"{name}.json").write_text(json.dumps(value))
    return folder


def assert_transformers_gives(ids, *folders):
    if python := os.environ.get("TRANSFORMERS_PYTHON"):
        shown = subprocess.check_output([python, "-c", ASK, json.dumps(CHAT), *folders], text=True)
        assert shown.splitlines() == [str(ids)] * len(folders)


@pytest.mark.parametrize(("config", "files", "end"), CASES.values(), ids=CASES)
def test_a_turn_ends_as_in_transformers_also_after_a_save_or_an_export(config, files, end, tmp_path):
    tokenizer = load_tokenizer(own := write(tmp_path / "own", config, **files))
    tokenizer.save(tmp_path / "saved")
    for loaded in map(load_tokenizer, (own, tmp_path / "saved", exported(tokenizer, tmp_path / "export"))):
        assert loaded.encode_chat(CHAT).tolist() == [0, 3, end]
        assert (loaded.fingerprint, loaded.named_tokens) == (tokenizer.fingerprint, tokenizer.named_tokens)
    assert_transformers_gives([0, 3, end], own, tmp_path / "export")


def test_an_export_matches_normalised_special_tokens_as_training_did(tmp_path):
    import tokenizers

    tokenizer = load_tokenizer(write(tmp_path / "own", {}, normalized=True))
    export, ids = exported(tokenizer, tmp_path / "export"), tokenizer.encode_chat(CHAT).tolist()
    library = tokenizers.Tokenizer.from_file(str(export / "tokenizer.json"))
    assert list(getattr(library, "compile", lambda: library)().encode("<s>a</s>").ids) == ids == [0, 2, 3, 1]
    assert_transformers_gives(ids, export)


def test_settings_that_change_no_id_survive_a_save_and_an_export(tmp_path):
    kept = {"padding_side": "left", "model_max_length": 77, "add_prefix_space": False}
    load_tokenizer(write(tmp_path / "own", kept)).save(tmp_path / "saved")
    config = json.loads(load_tokenizer(tmp_path / "saved").hub_files()["tokenizer_config.json"])
    assert kept.items() <= config.items()


@pytest.mark.parametrize("listed", [["<end>"], {"x": END}, {"8": "<end>"}, {"8": {"content": 8}}])
def test_a_damaged_list_of_added_tokens_is_named(listed, tmp_path):
    with pytest.raises(ValueError, match=r"tokenizer_config\.json is damaged, as its added_tokens_decoder"):
        load_tokenizer(write(tmp_path / "own", {"added_tokens_decoder": listed}))


def test_the_stored_tokenizer_of_version_3_opens():
    tokenizer = load_tokenizer(STORED / "huggingface_v3")
    assert (tokenizer.encode_chat(CHAT).tolist(), tokenizer.stop_ids) == ([0, 3, 8], (1, 7, 8))
    assert (tokenizer.options, tokenizer.generation["temperature"]) == ({"padding_side": "left"}, 0.3)
