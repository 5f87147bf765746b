"""Trainers of tiny models, their batches, and the forms of their states."""

import functools

import jax
import numpy as np

from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Batch
from jsparse.io.parameters import held_shapes
from jsparse.ops import fused
from jsparse.ops.activations import gelu
from jsparse.tasks.language import LanguageTask
from jsparse.training.loop import advance
from jsparse.training.trainer import Trainer


def make_trainer(
    model,
    method,
    optimizer=None,
    *,
    batch_size=4,
    steps=4,
    mesh=None,
    custom_optimizer=None,
    quick_start=False,
    **execution,
):
    """By default it runs on one device."""
    execution = Execution(**{"data_parallel": 1} | execution)
    sizes = {"batch_size": batch_size, "steps": steps, "mesh": mesh, "quick_start": quick_start}
    return Trainer(
        LanguageTask(model), method, optimizer or Optimizer(), execution, **sizes, custom_optimizer=custom_optimizer
    )


def uneven_batches(model, lengths):
    """Return a source of random rows that have these numbers of targets. Further rows repeat them."""

    def source(step, rows=slice(None)):
        shape = 2, len(lengths), model.block_size
        inputs, targets = np.random.default_rng(step).integers(model.vocab_size, size=shape, dtype="int32")
        targets = np.where(np.arange(model.block_size) < np.c_[lengths], targets, -1)
        taken = np.arange(rows.start or 0, rows.stop or len(lengths)) % len(lengths)
        return Batch(inputs[taken], targets[taken])

    return source


def train(trainer, source, stop, state=None):
    """Return the state after `stop` steps, and the records of those that were taken."""
    records = []
    return advance(trainer, trainer.init(0) if state is None else state, source, stop, records.append), records


def drawn_state(trainer, model, given=()):
    """Return a first state whose weights NumPy draws, which spares compiling the programs that would."""
    rng, weights = np.random.default_rng(0), {}
    for name, shape in held_shapes(model).items():
        is_gain = len(shape) == 1 and not name.endswith("bias")
        weights[name] = np.float32(is_gain + rng.normal(0, 0.1, shape))
    return trainer.init(0, weights | dict(given))


def unsharded(trainer, state):
    """Copy the form of `state` that is the same on every mesh to the host."""
    return jax.tree.map(np.array, _unsharding(trainer)(state._replace(host_copies=None)))


@functools.lru_cache(4)
def _unsharding(trainer):
    return jax.jit(trainer.placement.to_unsharded)


def placed(trainer, state):
    """Put an `unsharded` state on the trainer's mesh."""
    shardings = jax.tree.map(lambda leaf: leaf.sharding, trainer.placed_state)
    return jax.jit(trainer.placement.to_sharded, out_shardings=shardings)(state)


def lowered_step(trainer):
    return trainer.lower(trainer.method.variant(0)).as_text()


def force_fused_paths(patch):
    """Take the fused paths at any size, with XLA in place of the GELU kernels. Return the set of those that ran."""
    taken = set()

    def in_place_of_mosaic(name, left, weight, other):
        taken.add(name)
        if name == "backward":
            return jax.vjp(gelu, other)[1](left @ weight)[0]
        hidden = left @ weight.T + other
        return hidden, gelu(hidden)

    patch.setattr(fused, "_gelu_kernel", in_place_of_mosaic)
    patch.setattr("jsparse.models.gpt.fuses_gelu", lambda *_: True)
    patch.setattr(fused, "_splits_weight", lambda _: not taken.add("apart"))
    return taken
