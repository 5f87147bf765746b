"""Reading some rows of a model, and writing one that memory does not hold."""

import tracemalloc

import numpy as np
import pytest

from jsparse import GPTConfig
from jsparse.io.delta import Base, write_delta
from jsparse.io.tensors import Tensors, bfloat16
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
