"""A chunk-sparse run on two replicas of two shards each, on the text of this file. It needs no accelerator.

python examples/sharded_run.py

With four cards, leave out `device`. Each setting is also a flag of `jsparse train`.
"""

import tempfile
from pathlib import Path
from typing import Any

import jax

import jsparse

MESH = {"device": "cpu", "data_parallel": 2, "tensor_parallel": 2}
MODEL = {"tokenizer": "bytes", "n_layer": 1, "n_head": 2, "n_embd": 32, "block_size": 16}
SPARSITY = {"active_fraction": 0.25, "chunk_size": 8, "policy": "random", "warmup_steps": 0, "anneal_steps": 0}


def main(out: Path) -> list[dict[str, Any]]:
    settings: dict[str, Any] = MESH | MODEL | SPARSITY
    rows = jsparse.train(data=__file__, out=out, steps=40, learning_rate=1e-2, val_fraction=0, **settings).metrics
    print(f"loss {rows[0]['loss']:.2f} at the start, {rows[-1]['loss']:.2f} at the end")
    return rows


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # Virtual ones. It must come before JAX first looks for a device.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
