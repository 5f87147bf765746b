import random
import struct
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from jsparse import read_nfv1, write_nfv1
from jsparse.io.weights import is_export, open_export

TINY = (Path(__file__).parents[1] / "golden" / "tiny.nfv1").read_bytes()


def record(name, shape, count, data=b""):
    return struct.pack(f"<I{len(name)}s{len(shape) + 2}I", len(name), name, len(shape), *shape, count) + data


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        (tmp_path / "a.nfv1").write_bytes(content)
        return read_nfv1(tmp_path / "a.nfv1")

    return write_and_read


@pytest.fixture
def tensors(golden):
    arrays = golden("train_lm")
    return {str(name): arrays[f"checkpoint/{name}"] for name in arrays["checkpoint_names"]}


@pytest.mark.parametrize("content", [TINY, b"LMH1" + TINY[4:], TINY + bytes(4) + b"more"], ids=["2", "1", "zero end"])
def test_the_reference_file_reads_as_its_tensors(read, tensors, content):
    found = read(content)
    assert list(found) == list(tensors)
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)


def test_writing_reproduces_the_reference_file_byte_for_byte(tensors, tmp_path):
    write_nfv1(tmp_path / "new folder; $x" / "a.nfv1", tensors)
    assert (tmp_path / "new folder; $x" / "a.nfv1").read_bytes() == TINY


def test_any_shape_layout_and_real_type_comes_back_as_float32(tmp_path):
    tensors = {
        "scalar": np.float64(1.5),
        "empty": np.zeros((0, 3)),
        "größe": np.arange(6, dtype=">f4").reshape(2, 3).T,
        "bf16": jnp.array([0.5, jnp.nan, -jnp.inf], jnp.bfloat16),
    }
    write_nfv1(tmp_path / "a.nfv1", tensors)
    found = read_nfv1(tmp_path / "a.nfv1")
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], np.asarray(tensor, np.float32), strict=True)


def test_a_tensor_that_was_never_allocated_reads_as_empty(read):
    assert read(b"LMH2" + record(b"bias", [], 0))["bias"].shape == (0,)


def test_a_file_cut_anywhere_inside_a_record_is_refused_by_name(read):
    first = record(b"w", [2, 1], 8, bytes(8))
    content = b"LMH2" + first + record(b"bias", [3], 12, bytes(12))
    for length in set(range(len(content))) - {4 + len(first)}:
        with pytest.raises(ValueError, match=r"a\.nfv1 (is cut off|does not begin)"):
            read(content[:length])


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        (record(b"w", [2], 4, bytes(4)), "4 bytes are not the float32 values of 'w'"),
        (record(b"w", [2**30 - 1], 2**32 - 4), "it ends at byte"),
        (record(b"w", [0, 2**31, 2**31, 2**31], 0), "not the float32 values"),
        (record(b"w", [1] * 99, 4, bytes(4)), "rank of 99"),
        (record(b"w", [1], 4, bytes(4)) * 2, "'w' twice"),
        (record(b"\xd3" * 4000, [2**31] * 32, 0), "values of .{,200}$"),
        (b"\xff" * 8, "name length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_record_that_lies_is_refused(read, records, cause):
    with pytest.raises(ValueError, match=rf"a\.nfv1 .*{cause}"):
        read(b"LMH2" + records)


def test_random_damage_is_refused_by_name_or_yields_no_more_than_the_file_holds(read):
    rng, sound = random.Random(0), b"LMH2" + b"".join(record(b"w%d" % i, [1, i], 4 * i, bytes(4 * i)) for i in range(4))
    for _ in range(300):
        content = bytearray(sound)
        content[rng.randrange(len(sound))] = rng.choice([0, 1, 2, 255])
        try:
            assert sum(tensor.nbytes for tensor in read(content).values()) < len(sound)
        except ValueError as error:
            assert "a.nfv1" in str(error)


@pytest.mark.parametrize(
    "bad",
    [{"": np.ones(1)}, {"z": np.ones(1, complex)}, {"big": np.broadcast_to(np.float32(0), 2**30)}],
    ids=list("ezb"),
)
def test_a_tensor_that_the_format_cannot_hold_leaves_the_old_file(tmp_path, bad):
    (tmp_path / "a.nfv1").write_bytes(TINY)
    with pytest.raises(ValueError, match=f"a.nfv1: .*'{next(iter(bad))}'"):
        write_nfv1(tmp_path / "a.nfv1", {"fine": np.ones(2), **bad})
    assert (tmp_path / "a.nfv1").read_bytes() == TINY


def test_an_export_is_read_one_tensor_at_a_time_and_never_from_two_files(tmp_path):
    path, large = tmp_path / "a.nfv1", "blocks.0.mlp.c_fc.weight"
    write_nfv1(path, {large: np.ones(2**20), "small": [1, 2]})
    tracemalloc.start()
    try:
        ours, small = is_export(path), (tensors := open_export(path))["small"]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ours and small.tolist() == [1, 2] and peak < 2**20
    write_nfv1(path, {large: np.zeros(3)})
    with pytest.raises(ValueError, match="was replaced while it was being read"):
        tensors[large]
