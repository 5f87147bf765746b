"""Check Megatron's MLP on 1, 2 and 4 real shards. See `--help`."""

import dataclasses
import hashlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Runs from a checkout that is not installed, too.

from jsparse.checks import check_range
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.ops.activations import gelu
from jsparse.parallel import megatron
from jsparse.parallel.mesh import MODEL

PROG = "megatron_mlp.py"
SHARDS = (1, 2, 4)
SHAPES = {"x": (2, 3, 4), "a": (4, 8), "b": (8, 4), "hidden_bias": (8,), "output_bias": (4,)}
GRADIENTS = ("dx", "da", "db", "hidden_bias", "output_bias")


@dataclasses.dataclass(frozen=True)
class Options:
    """Run Megatron's MLP on 1, 2 and 4 shards in float64, and print its errors against the unsplit MLP as JSON."""

    smoke: bool = False
    """Run the check. Required."""
    seed: int = 7
    """The seed of the inputs."""


def main(argv: Sequence[str] | None = None) -> None:
    with one_line_errors(PROG):
        options = parse(Options, sys.argv[1:] if argv is None else argv, prog=PROG)
        if not options.smoke:
            raise ValueError("--smoke is required")
        check_range(options, "seed", 0)

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", max(SHARDS))
    enough_gpus = jax.default_backend() == "gpu" and jax.device_count() >= max(SHARDS)
    print(json.dumps(smoke_report(options.seed, jax.devices("gpu" if enough_gpus else "cpu")), indent=2))


def smoke_report(seed: int, devices: Sequence[Any]) -> dict[str, Any]:
    """Compare each shard count with the unsplit MLP, on inputs that NumPy draws from `seed`."""
    rng = np.random.default_rng(seed)
    operands = [rng.standard_normal(shape) for shape in SHAPES.values()]
    target = rng.standard_normal(SHAPES["x"])
    dense = _evaluate(lambda x, a, b, c, d: gelu(x @ a + c) @ b + d, operands, target)
    observations = []
    for shards in SHARDS:
        got = on_shards(Mesh(np.array(devices[:shards]), (MODEL,)), operands, target)
        errors = {name: float(np.abs(got[name] - want).max()) for name, want in dense.items()}
        observations.append(
            {
                "shards": shards,
                "hidden_shape": [*target.shape[:2], SHAPES["a"][1] // shards],
                "partial_shape": list(got["partials"].shape[1:]),
                "loss": float(got["loss"]),
                "output_norm": float(np.linalg.norm(got["output"])),
                "output_max_error": errors["output"],
                "gradient_norms": {name: float(np.linalg.norm(got[name])) for name in GRADIENTS},
                "gradient_max_errors": {name: errors[name] for name in GRADIENTS},
                "dx_partial_norms": [float(np.linalg.norm(part)) for part in got["dx_parts"]],
            }
        )
    return {
        "source_sha256": hashlib.sha256(Path(megatron.__file__).read_bytes()).hexdigest(),
        "seed": seed,
        "reductions": {
            "forward_g": "one all-reduce of the shards' outputs, and then the output bias",
            "backward_f": "one all-reduce of the shards' shares of dX",
            "loss": "half the sum of squared errors, counted once",
            "scope": f"shard_map over {devices[0].platform} devices, float64, erf GELU, no dropout",
        },
        "shapes": {name: list(shape) for name, shape in SHAPES.items()},
        "observations": observations,
        "row_split": {name: np.asarray(value).tolist() for name, value in wrong_split().items()},
    }


def on_shards(mesh: Mesh, operands: Sequence[Any], target: Any) -> dict[str, np.ndarray]:
    """Compute the output, loss and gradients, and each shard's terms of the two sums: `partials` and `dx_parts`."""
    whole = _evaluate(lambda *arrays: megatron.megatron_mlp(*arrays, mesh=mesh), operands, target)

    def terms(g: Array, x: Array, *weights: Any) -> tuple[Array, Array]:
        x, g = jax.lax.pcast((x, g), MODEL, to="varying")
        partial, pull_back = jax.vjp(lambda x: megatron.partial_output(x, *weights), x)
        return partial[None], pull_back(g)[0][None]

    per_shard = jax.shard_map(terms, mesh=mesh, in_specs=(P(), *megatron.operand_specs(MODEL)), out_specs=P(MODEL))
    partials, dx_parts = jax.device_get(jax.jit(per_shard)(whole["output"] - target, *operands[:4]))
    return whole | {"partials": partials, "dx_parts": dx_parts}


def wrong_split() -> Mapping[str, Array]:
    """Show why `a` is split by columns. Split by rows, its terms would have to be summed before GELU."""
    x, a = jnp.array([[[0.7, -1.2]]]), jnp.array([[1.1, -0.4], [0.6, 1.3]])
    parts = jnp.einsum("bsi,io->ibso", x, a)
    correct, wrong = gelu(parts.sum(axis=0)), gelu(parts).sum(axis=0)
    return {"preactivation_parts": parts, "correct": correct, "wrong": wrong, "max_error": abs(correct - wrong).max()}


def _evaluate(mlp: Callable[..., Array], operands: Sequence[Any], target: Any) -> dict[str, np.ndarray]:
    def loss(arrays: Sequence[Array]) -> tuple[Array, Array]:
        output = mlp(*arrays)
        return 0.5 * jnp.square(output - target).sum(), output

    (value, output), gradients = jax.device_get(jax.jit(jax.value_and_grad(loss, has_aux=True))(operands))
    return {"loss": value, "output": output, **dict(zip(GRADIENTS, gradients, strict=True))}


if __name__ == "__main__":
    main()
