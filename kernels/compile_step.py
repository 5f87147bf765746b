"""The memory of a fine-tuning step as XLA compiles it for H100 cards that need not be there.

    python kernels/compile_step.py llama-70b window,active_fraction=0.25 --data_parallel 4 --shard_weights

It needs JAX's CUDA plugin, but no card and no driver. Nothing is allocated or run, and nothing is autotuned.
"""

import json
import os
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
import tyro
from jax.experimental import topologies

from jsparse.bench.quality import parse_recipe
from jsparse.bench.shapes import LLAMAS
from jsparse.bench.train import peak_bytes, tuning_trainer
from jsparse.config.settings import flatten
from jsparse.config.training import GIB, Execution
from jsparse.kernels import ragged_attention
from jsparse.kernels.array_types import like_varying
from jsparse.models import attention
from jsparse.parallel.mesh import DATA, MODEL
from jsparse.training import trainer as trainers
from jsparse.training.memory import plan_memory
from jsparse.training.trainer import MOVE, Trainer

H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def in_place_of_cudnn(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None = None, **_: Any) -> Any:
    """cuDNN needs a card even to compile. This keeps as much for the backward pass, and takes as large a workspace.

    That holds the queries' gradient in float32, and those of the keys and values for each head of the queries.
    """

    def call(like: Any, *operands: jax.Array) -> Any:
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
        return like_varying((jax.ffi.ffi_call("cu_threefry2x32_ffi", shapes)(*operands), like))[0]

    def backward(saved: tuple[jax.Array, ...], g: jax.Array) -> tuple[Any, ...]:
        workspace = jnp.zeros((len(q), q.shape[1] + k.shape[1], *q.shape[2:]), jnp.float32)
        return *call((*saved[:3], workspace), *saved, g)[:3], *[None] * len(bias)

    def forward(*operands: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        y = attend(*operands)
        return y, (*operands, y)

    bias = [] if mask is None else [mask.astype(q.dtype)]
    attend = jax.custom_vjp(lambda *operands: call(operands[0], *operands))
    attend.defvjp(forward, backward)
    return attend(q, k, v, *bias)


def main(
    shape: str,
    recipe: str,
    /,
    execution: tyro.conf.OmitArgPrefixes[Execution],
    rows: int | None = None,
    layers: int | None = None,
    tokens: int | None = None,
    record_tokens: int | None = None,
    short: bool = False,
    dump: Path | None = None,
) -> None:
    """Print GiB for each card, as JSON.

    Args:
        shape: A model of jsparse bench finetune.
        recipe: Settings of jsparse tune, written as in jsparse bench quality.
        rows: Sequences for each replica. Default: the shape's.
        layers: Take only so many of the shape's.
        tokens: In a row. Default: the shape's.
        record_tokens: Pack each row with records of this length.
        short: Compile the step of a short run, which scans the blocks of a deep model.
        dump: A folder for the compiled programs, as text.
    """
    grid, size = (execution.data_parallel or 1, execution.tensor_parallel), LLAMAS[shape].with_rows_of(tokens)
    size = size.with_layers(layers)._replace(batch_size=(rows or size.batch_size) * grid[0])
    size = size._replace(record_tokens=record_tokens, short=short)
    cards: Any = topologies.get_topology_desc("", "cuda", target_config=H100, topology=f"1x1x{np.prod(grid)}").devices
    mesh = jax.sharding.Mesh(np.reshape(cards, grid), (DATA, MODEL))
    jax.nn.dot_product_attention, attention.can_fuse = in_place_of_cudnn, attention.suits_cudnn  # type: ignore
    ragged_attention.attend = lambda q, k, v, *_: in_place_of_cudnn(q, k, v)  # type: ignore
    # Such cards can hold no array, and cannot be JAX's default device.
    put = jax.device_put
    jax.device_put = lambda arrays, to: put(arrays, to) if isinstance(to, jax.memory.Space) else arrays  # type: ignore
    Trainer.target = lambda _: jax.sharding.use_abstract_mesh(mesh.abstract_mesh)  # type: ignore
    # A given mesh would put even one card under `shard_map`. Only an abstract one can name the host's memory here.
    trainers.make_mesh = lambda *_, **__: mesh.abstract_mesh if execution.offloads else mesh
    trainer = tuning_trainer(size, flatten(execution) | parse_recipe(recipe))
    found = {"plan": plan_memory(trainer).total}
    for program in trainer.programs(trainer.method.interval):
        lowered: Any = trainer.lower(program)
        lowered._lowering.compile_args["backend"] = cards[0].client  # An abstract mesh would get the CPU's.
        compiled = lowered.compile(device_assignment=tuple(cards))
        name = MOVE if program == MOVE else "step"
        found[name] = peak_bytes(compiled)
        if on_host := compiled.memory_analysis().host_temp_size_in_bytes:  # type: ignore[union-attr]
            found["host"] = on_host
        if dump is not None:
            dump.mkdir(parents=True, exist_ok=True)
            (dump / f"{name}.txt").write_text(compiled.as_text() or "")
    print(json.dumps({name: round(size / GIB, 2) for name, size in found.items()}))


if __name__ == "__main__":
    tyro.cli(main)
