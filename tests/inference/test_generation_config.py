"""Sampling follows a model's `generation_config.json`, under the caller's settings."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jsparse
from jsparse.cli.main import main
from jsparse.inference.generation import Generation, generation_for
from jsparse.models.sampling import Sampler
from tests.store.samples import PRETRAINED


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokens are the numbers 0 to 36, and it always takes the likeliest, under a penalty."""
    folder = shutil.copytree(PRETRAINED / "llama_biased", tmp_path_factory.mktemp("model") / "model")
    vocabulary = {"type": "WordLevel", "vocab": {str(i): i for i in range(37)}, "unk_token": "0"}
    content = {"version": "1.0", "model": vocabulary, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(content))
    settings = {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "eos_token_id": []}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_the_models_top_k_and_penalty_decide_the_text_whatever_the_seed(folder, capsys, monkeypatch):
    lm, forward = jsparse.load(folder), nnx.jit(lambda model, tokens: model(tokens))

    def likeliest(penalty):
        ids = [5, 9]
        for _ in range(8):
            logits = np.array(forward(lm.model, np.array([ids + [0] * (10 - len(ids))]))[0, len(ids) - 1])
            for id_ in set(ids):
                logits[id_] *= 1 / penalty if logits[id_] > 0 else penalty
            ids.append(int(logits.argmax()))
        return " ".join(map(str, ids))

    assert likeliest(3) != likeliest(1.01)
    assert {"5 9" + lm.generate("5 9", max_new_tokens=8, seed=seed) for seed in range(3)} == {likeliest(3)}
    monkeypatch.setattr("jsparse.cli.compile_cache.keep_compiled_steps", lambda: None)
    for flags, penalty in (([], 3), (["--repetition_penalty", "1.01"], 1.01)):
        main(["sample", str(folder), "--prompt", "5 9", "--max_new_tokens", "8", *flags])
        assert capsys.readouterr().out == likeliest(penalty) + "\n"


@pytest.mark.parametrize(
    ("published", "given", "wanted"),
    [
        ({}, {}, {"temperature": 0.8}),
        ({"do_sample": True, "top_k": -1}, {}, {"temperature": 1}),
        ({"temperature": 0.6, "top_p": 0.9, "min_p": 0.1}, {"top_p": 1}, {"temperature": 0.6, "min_p": 0.1}),
        ({"do_sample": False, "temperature": 0.6}, {}, {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.6}, {"top_k": 5}, {"temperature": 0.6, "top_k": 5}),
        ({"top_p": 7}, {"top_p": 0.5}, {"top_p": 0.5}),
    ],
)
def test_what_is_given_wins_over_the_file_and_that_over_the_defaults(published, given, wanted):
    assert generation_for(published, given) == Generation(**wanted)


def test_a_bad_value_in_the_file_is_named():
    with pytest.raises(ValueError, match=r"generation_config\.json, `top_p` must"):
        generation_for({"top_p": 7}, {})


def test_min_p_keeps_the_tokens_near_the_likeliest():
    logits, keys = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32)), jax.random.split(jax.random.key(0), 200)
    assert set(jax.vmap(Sampler(min_p=0.25), (None, 0))(logits, keys).tolist()) == {1, 2, 3}
