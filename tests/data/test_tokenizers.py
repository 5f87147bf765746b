import base64
import hashlib
import json
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import tiktoken
from tiktoken_ext import openai_public

from jsparse.data import downloads
from jsparse.data.tokenizers import hub_tokenizer, loading
from jsparse.data.tokenizers.loading import SAVED_FILE, TiktokenTokenizer, load_tokenizer
from jsparse.data.tokens import encoder
from jsparse.data.tokens.encoder import encode_pieces

STORED = Path(__file__).parent / "stored"
HUB_FILE = "/openai-community/gpt2/resolve/main/vocab.json"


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
