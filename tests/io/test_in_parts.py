"""Reading some rows of a model, and writing one that memory does not hold."""

import json
import threading
import tracemalloc
import zlib

import numpy as np
import pytest
import safetensors.numpy

from jsparse import GPTConfig
from jsparse.io.delta import Base, write_delta
from jsparse.io.tensors import (
    Safetensors,
    Tensors,
    bfloat16,
    read_ahead,
    rounded_stochastically,
    stacked,
    write_safetensors,
)
from jsparse.io.weights import Header, write_weights
from jsparse.store.sources import open_source
from tests.store.samples import PRETRAINED

SOURCES = ["gpt2", "llama3", "families/gpt_neox", "families/phi3", "../store/stored/gemma2_v2.safetensors"]


@pytest.mark.parametrize("source", SOURCES)
def test_any_rows_are_those_of_the_whole_tensor(source):
    weights, rng = open_source(PRETRAINED / source).weights(), np.random.default_rng(0)
    for name, whole in weights.items():
        for _ in range(3):
            rows = slice(*sorted(rng.choice(len(whole) + 1, 2, replace=False).tolist()))
            part = weights.rows(name, rows)
            assert (part.shape, part.dtype, part.tobytes()) == (whole[rows].shape, whole.dtype, whole[rows].tobytes())


@pytest.mark.parametrize("kind", ["safetensors", "delta"])
def test_an_export_holds_only_a_part_in_memory_and_is_the_same_file(kind, tmp_path, monkeypatch):
    shapes, header = {str(n): (255, 257) for n in range(64)}, Header(GPTConfig(), "bytes", "")
    before = Tensors(shapes, lambda name: np.zeros(shapes[name], np.float32))
    model = Tensors(shapes, lambda name: np.full(shapes[name], int(name), bfloat16() if "1" in name else np.float32))

    def written(path):
        tracemalloc.start()
        write_weights(path, model, header) if kind != "delta" else write_delta(
            path, model, before, Base("", ""), header, 8
        )
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return path.read_bytes(), peak

    whole, all_held = written(tmp_path / "whole")
    monkeypatch.setattr("jsparse.io.tensors.HELD_BYTES", 2**19)
    in_parts, some_held = written(tmp_path / "in_parts")
    assert in_parts == whole
    assert 4 * some_held < len(whole) < all_held
    assert len(list(tmp_path.iterdir())) == 2


def test_tensors_are_read_ahead_in_order_and_only_so_far(monkeypatch):
    monkeypatch.setattr("jsparse.io.tensors._WEIGHTS_AHEAD", 30)
    read = []
    tensors = Tensors(dict.fromkeys("hgfedcba", (10,)), lambda name: read.append(name) or np.full(10, ord(name)))
    for taken, (name, tensor) in enumerate(read_ahead(tensors)):
        assert name == chr(tensor[0]) == "abcdefgh"[taken] and len(read) <= taken + 4
    assert sorted(read) == list("abcdefgh")


def test_a_large_models_tensors_are_read_side_by_side_though_each_is_over_the_usual_amount(monkeypatch):
    monkeypatch.setattr("jsparse.io.tensors._WEIGHTS_AHEAD", 5)
    pair = threading.Barrier(2, timeout=10)
    monkeypatch.setattr("jsparse.io.tensors._THREADS", 2)
    tensors = Tensors(dict.fromkeys(map(str, range(48)), (10,)), lambda name: np.full(10, pair.wait()))
    assert sum(tensor[0] for _, tensor in read_ahead(tensors)) == 24


@pytest.mark.parametrize("types", [[bfloat16()] * 3, [bfloat16(), "float32", "float16"], ["float32", bfloat16()]])
def test_parts_are_stacked_as_by_numpy_and_none_is_rounded(types):
    rng = np.random.default_rng(0)
    parts = [rng.normal(size=(3, 5)).astype(dtype).T for dtype in types]
    whole = stacked(len(parts), parts.__getitem__)
    assert whole.flags.c_contiguous and whole.dtype == (types[0] if len(set(types)) == 1 else "float32")
    np.testing.assert_array_equal(whole.astype("f4"), np.stack([part.astype("f4") for part in parts]))


def test_a_file_is_laid_out_as_by_the_safetensors_library(tmp_path):
    types = "float16", bfloat16(), "float32", "float64", "int32"
    tensors = {f"{n}é{i}": np.arange(3 * n).reshape(3, n).astype(t) for i, t in enumerate(types) for n in (5, 0, 1)}
    write_safetensors(tmp_path / "ours", tensors, {"format": "pt"})
    files = (
        (tmp_path / "ours").read_bytes(),
        safetensors.numpy.save(tensors, Safetensors(tmp_path / "ours", "").metadata),
    )
    end = 8 + int.from_bytes(files[1][:8], "little")
    ours, theirs = ((file[:8], json.loads(file[8:end]), file[end:]) for file in files)
    assert ours == theirs


def test_rounding_in_parts_draws_the_noise_of_one_call_and_leaves_what_is_not_finite():
    tensor = np.random.default_rng(0).normal(size=(515, 513)).astype(np.float32)
    tensor[-1, :3] = np.inf, -np.inf, np.uint32(0x7FFFFFFF).view(np.float32)
    noise = np.random.default_rng(zlib.crc32(b"name")).integers(2**16, size=tensor.shape, dtype=np.uint16)
    expected = (tensor.view(np.uint32) + np.where(np.isfinite(tensor), noise, 0)) >> 16
    np.testing.assert_array_equal(rounded_stochastically("name", tensor).view(np.uint16), expected)
