"""`scripts/megatron_mlp.py`."""

import dataclasses
import json
import sys
from collections.abc import Sequence

from jsparse.checks import check_range
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors

PROG = "megatron_mlp.py"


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

    import jax

    from jsparse.parallel.smoke import SHARDS, smoke_report

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", max(SHARDS))
    enough_gpus = jax.default_backend() == "gpu" and jax.device_count() >= max(SHARDS)
    print(json.dumps(smoke_report(options.seed, jax.devices("gpu" if enough_gpus else "cpu")), indent=2))
