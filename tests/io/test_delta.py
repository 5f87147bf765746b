"""Deltas, and the reading of weights one tensor at a time."""

import os
import shutil
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jsparse import GPTConfig
from jsparse.io.delta import Base, fingerprint, write_delta
from jsparse.io.hub_export import write_hub_folder
from jsparse.io.parameters import stored_shapes
from jsparse.io.tensors import Tensors, bfloat16
from jsparse.io.weights import Header
from jsparse.store.sources import open_source
from tests.store.samples import PRETRAINED, STORED, bits, weights_of

SAMPLE = STORED / "gpt2_v1.delta"
"""Its base is the checkpoint `gpt2`."""


@pytest.mark.parametrize("base_type", ["float16", "float32", bfloat16()])
@pytest.mark.parametrize("types", [["float32"], [bfloat16()], [bfloat16(), "float32"]], ids=["full", "compact", "both"])
def test_a_delta_holds_just_the_changed_chunks_and_gives_every_bit_back(base_type, types, tmp_path):
    rng = np.random.default_rng(0)
    base = {
        name: rng.normal(size=shape).astype(base_type)
        for name, shape in {"m": (21, 3), "v": 21, "same": (4, 4)}.items()
    }
    base["m"][0, 0] = 0
    after = dict(base)
    for dtype in types:
        after = {name: tensor.astype(dtype) for name, tensor in after.items()}
    after["m"][0, 0], after["m"][20, 1], after["v"][7] = -0.0, 9, 9
    header = Header(GPTConfig(), "bytes", "")
    assert write_delta(tmp_path / "d", after, base, Base("base", ""), header, 4) == (4 + 1) * 3 + 21
    stored = load_file(tmp_path / "d")
    assert (stored.keys(), stored["chunks/m"].tolist()) == ({"chunks/m", "rows/m", "chunks/v", "rows/v"}, [0, 5])
    before = Tensors({name: tensor.shape for name, tensor in base.items()}, base.get)
    assert bits(open_source(tmp_path / "d").delta.applied(before).merged()) == bits(after)


def test_a_wrong_base_is_refused_though_it_differs_in_one_bit(tmp_path):
    path = shutil.copytree(PRETRAINED / "gpt2", tmp_path / "gpt2") / "model.safetensors"
    tensors = load_file(path)
    tensors["transformer.h.0.ln_1.bias"].view(np.uint16)[0] ^= 1
    save_file(tensors, path)
    for base, message in (
        (path.parent, "wrong base"),
        (PRETRAINED / "llama3", "cannot be the base"),
        (SAMPLE, "a delta itself"),
    ):
        with pytest.raises(ValueError, match=message):
            weights_of(SAMPLE, base)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-3], "cut off"),
        (lambda content: content[:-1] + b"\x55", "damaged"),
        (lambda content: content.replace(b'version\\": 1', b'version\\": 9'), "version 9"),
        (lambda content: content.replace(b'chunk_size\\": 8', b'chunk_size\\": 0'), "damaged"),
        (lambda content: content.replace(b'chunk_size\\": 8', b'chunk_size\\": 4'), "damaged"),
        (lambda content: content.replace(b"float32", b"float99"), "damaged"),
    ],
)
def test_a_damaged_delta_is_named(damage, message, tmp_path):
    (tmp_path / "my.delta").write_bytes(damage(SAMPLE.read_bytes()))
    with pytest.raises(ValueError, match=rf"my\.delta .*{message}"):
        weights_of(tmp_path / "my.delta", PRETRAINED / "gpt2")


def test_weights_come_one_at_a_time_padded_and_in_their_stored_type(tmp_path):
    config = GPTConfig(vocab_size=37, n_layer=4, n_embd=256, weight_tying=True)
    tensors = {name: np.ones(shape, bfloat16()) for name, shape in stored_shapes(config).items()}
    write_hub_folder(tmp_path / "base", tensors, config, {}, begin_id=None, stop_ids=[])
    base = Base(str(tmp_path / "base"), fingerprint(tensors))
    write_delta(tmp_path / "d", tensors, tensors, base, Header(config, "bytes", ""), 8)
    for origin in (tmp_path / "base", tmp_path / "d"):
        weights = open_source(origin).weights(config)
        tracemalloc.start()
        types = {weights[name].dtype for name in weights}
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert types == {bfloat16()}
        assert peak < sum(tensor.nbytes for tensor in tensors.values()) / 3
        assert weights["tok_emb.weight"].astype(float).sum(axis=1).tolist() == [256] * 37 + [0] * 91


def test_weights_that_are_not_finite_or_change_while_they_are_read_are_refused(tmp_path):
    path = shutil.copytree(PRETRAINED / "gpt2", tmp_path / "gpt2") / "model.safetensors"
    tensors = load_file(path)
    tensors["transformer.ln_f.bias"][3] = np.inf
    save_file(tensors, path)
    weights = open_source(path.parent).weights()
    with pytest.raises(ValueError, match=r"ln_f\.bias of .* is not finite"):
        weights["ln_f.bias"]
    shutil.copy(PRETRAINED / "gpt2" / path.name, path)
    os.utime(path, (0, 0))
    with pytest.raises(ValueError, match="replaced while it was being read"):
        weights["ln_f.weight"]
