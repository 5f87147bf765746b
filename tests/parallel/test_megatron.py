import json
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from jsparse import megatron_mlp
from scripts.megatron_mlp import SHAPES, on_shards, wrong_split
from tests.parallel.collectives import collectives

GOOD = {name: np.random.default_rng(0).standard_normal(shape, "float32") for name, shape in SHAPES.items()}


def mesh_of(shards):
    return Mesh(np.array(jax.devices("cpu")[:shards]), ("model",))


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_outputs_gradients_and_each_shards_terms_match_the_reference(golden, shards):
    data = golden("megatron_mlp")
    with jax.enable_x64():
        got = on_shards(mesh_of(shards), [data[name] for name in SHAPES], data["target"])
    want = {name: data[f"shards{shards}/{'d_' * name.endswith('bias')}{name}"] for name in got}
    chex.assert_trees_all_close(got, want, rtol=1e-12, atol=1e-12)


def test_the_wrong_split_matches_the_reference(golden):
    data = golden("megatron_mlp")
    with jax.enable_x64():
        got = jax.device_get(wrong_split())
    chex.assert_trees_all_close(got, {name: data[f"wrong_split/{name}"] for name in got}, rtol=1e-12, atol=1e-12)


def test_there_is_one_sum_forward_and_one_backward():
    def loss(operands):
        return (megatron_mlp(**operands, mesh=mesh_of(4)) ** 2).sum()

    for function, count in ((loss, 1), (jax.grad(loss), 2)):
        found = collectives(jax.jit(function).lower(GOOD).compile().as_text())
        assert [(c.kind, c.shape) for c in found] == [("all-reduce", (2, 3, 4))] * count


def test_biases_are_optional_on_an_explicit_mesh_with_other_axes():
    mesh = jax.make_mesh((2, 2), ("data", "tp"), devices=jax.devices("cpu")[:4])
    x, a, b = GOOD["x"], GOOD["a"], GOOD["b"]
    with jax.set_mesh(mesh):
        got = jax.value_and_grad(lambda a: megatron_mlp(x, a, b, mesh=mesh, axis_name="tp").sum())(a)
    want = jax.value_and_grad(lambda a: (jax.nn.gelu(x @ a, approximate=False) @ b).sum())(a)
    chex.assert_trees_all_close(jax.device_get(got), jax.device_get(want), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": GOOD["x"].tolist()}, "x must be an array"),
        ({"b": None}, "b must be an array"),
        ({"x": GOOD["x"].astype("float16")}, "x is float16"),
        ({"a": GOOD["a"].astype("float64")}, "a is float64"),
        ({"b": GOOD["b"] * np.inf}, "b holds values that are not finite"),
        ({"x": GOOD["x"][0]}, r"x must be \[batch, sequence, D\]"),
        ({"x": GOOD["x"][:0]}, "no dimension may be zero"),
        ({"b": GOOD["a"]}, r"b must have shape \[8, 4\]"),
        ({"hidden_bias": GOOD["output_bias"]}, r"hidden_bias must have shape \[8\]"),
        ({"output_bias": GOOD["hidden_bias"]}, r"output_bias must have shape \[4\]"),
        ({"mesh": mesh_of(3)}, "F = 8 is not divisible by 3 shards"),
        ({"axis_name": "tp"}, "no axis 'tp'"),
    ],
)
def test_bad_operands_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        megatron_mlp(**GOOD | {"mesh": mesh_of(2)} | change)


def test_the_script_makes_its_own_devices_and_reports_rounding_errors_only():
    script = Path(__file__).parents[2] / "scripts" / "megatron_mlp.py"
    report = json.loads(subprocess.check_output([sys.executable, script, "--smoke", "--seed", "3"]))
    assert list(report) == ["source_sha256", "seed", "reductions", "shapes", "observations", "row_split"]
    assert [len(seen["dx_partial_norms"]) for seen in report["observations"]] == [1, 2, 4]
    for seen in report["observations"]:
        assert max(seen["output_max_error"], *seen["gradient_max_errors"].values()) < 1e-11
    assert report["row_split"]["max_error"] > 0.01
