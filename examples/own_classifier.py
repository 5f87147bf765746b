"""One's own NNX model in jsparse's loop: chunk-sparse training that is stopped and resumed, then the column window.

python examples/own_classifier.py

The model tells three spirals apart. It is then tuned to spirals that wind tighter.
"""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array

import jsparse

ARMS, WIDTH, ROWS = 3, 64, 128


class Classifier(nnx.Module):
    """Flax's own layers only."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.first = nnx.Linear(2, WIDTH, bias_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.hidden = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.05, rngs=rngs)
        self.head = nnx.Linear(WIDTH, ARMS, rngs=rngs)

    def __call__(self, points: Array) -> Array:
        """Map points `[rows, 2]` to logits `[rows, ARMS]`."""
        x = self.hidden(jax.nn.relu(self.first(points)))
        return self.head(self.dropout(jax.nn.relu(self.norm(x))))


def build() -> Classifier:
    """The large matrix trains sparsely, and the two small ones densely."""
    return jsparse.sparsify(Classifier(nnx.Rngs(0)), where=lambda path: path == "hidden")


def loss(model: Classifier, batch: dict[str, Array]) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["points"]), batch["arms"]).mean()


def spirals(step: int, twist: float) -> dict[str, np.ndarray]:
    """Return a batch that depends on its step alone, so a resumed run gets the same ones."""
    rng = np.random.default_rng(step)
    arms, radius = rng.integers(ARMS, size=ROWS), rng.uniform(0.3, 3, ROWS)
    angle = 2 * np.pi * arms / ARMS + twist * radius + rng.normal(0, 0.1, ROWS)
    return {"points": radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), "arms": arms}


def task(twist: float, steps: int) -> dict[str, Any]:
    held_out = [spirals(steps + index, twist) for index in range(4)]
    return {"loss": loss, "data": functools.partial(spirals, twist=twist), "val_data": held_out, "steps": steps}


class Enough(Exception):
    pass


def main(out: Path, steps: int = 200) -> tuple[jsparse.Run, jsparse.Run]:
    def stop_halfway(row: dict[str, Any]) -> None:
        if row["step"] >= steps // 2:
            raise Enough  # As at Ctrl-C, the run saves a checkpoint first.

    chunks = {"active_fraction": 0.25, "chunk_size": 8, "policy": "random", "warmup_steps": 0, "anneal_steps": 0}
    settings: dict[str, Any] = task(1.0, steps) | chunks | {"out": out / "chunks", "learning_rate": 0.02}
    with contextlib.suppress(Enough):
        jsparse.train(model=build(), callback=stop_halfway, **settings)

    model = build()  # As another process would. The checkpoint brings the weights and the batch statistics.
    trained = jsparse.train(model=model, resume=True, **settings)

    # `model` now holds the trained weights. Muon trains a moving quarter of the large matrix's columns.
    tuned = jsparse.tune(model, out=out / "window", active_fraction=0.25, **task(1.5, steps))
    print(f"held-out loss {trained.metrics[-1]['val_loss']:.3f} after training")
    print(f"on tighter spirals {tuned.metrics[0]['val_loss']:.3f}, and {tuned.metrics[-1]['val_loss']:.3f} once tuned")
    return trained, tuned


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
