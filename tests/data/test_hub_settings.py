"""The files beside a `tokenizer.json`. The ids are those that Transformers 5.27 gives for the same files.

If `TRANSFORMERS_PYTHON` names a Python that has Transformers, that is asked too.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from jsparse.data.tokenizers.loading import load_tokenizer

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


def exported(tokenizer, folder):
    folder.mkdir()
    for name, content in tokenizer.hub_files().items():
        (folder / name).write_bytes(content)
    return folder


def assert_transformers_gives(ids, *folders):
    if python := os.environ.get("TRANSFORMERS_PYTHON"):
        shown = subprocess.check_output([python, "-c", ASK, json.dumps(CHAT), *folders], text=True)
        assert shown.splitlines() == [str(ids)] * len(folders)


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
    tokenizer = load_tokenizer(Path(__file__).parent / "stored" / "huggingface_v3")
    assert (tokenizer.encode_chat(CHAT).tolist(), tokenizer.stop_ids) == ([0, 3, 8], (1, 7, 8))
    assert (tokenizer.options, tokenizer.generation["temperature"]) == ({"padding_side": "left"}, 0.3)
