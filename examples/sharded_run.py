"""A chunk-sparse run on two replicas of two shards each, on the text of this file. It needs no accelerator.

python examples/sharded_run.py

With four cards, leave out `--device cpu`; the same flags work in a shell, after `jsparse train`.
"""

import json
import tempfile
from pathlib import Path

import jax

from jsparse.cli.main import main as jsparse

MESH = "--device cpu --data_parallel 2 --tensor_parallel 2"
MODEL = "--tokenizer bytes --n_layer 1 --n_head 2 --n_embd 32 --block_size 16"
SPARSITY = "--active_fraction 0.25 --chunk_size 8 --policy random --warmup_steps 0 --anneal_steps 0"
COURSE = "--steps 40 --learning_rate 1e-2 --val_fraction 0"


def main(out: Path) -> list[dict[str, float]]:
    jsparse(["train", "--data", __file__, "--out", str(out), *f"{MESH} {MODEL} {SPARSITY} {COURSE}".split()])
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    print(f"loss {rows[0]['loss']:.2f} at the start, {rows[-1]['loss']:.2f} at the end")
    return rows


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # Virtual ones. It must come before JAX first looks for a device.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
