"""The training state, and the form in which it holds each parameter."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.chunks.layer import ChunkLinear
from jsparse.models.gpt import GPT
from jsparse.names import named_leaves
from jsparse.optim.adam import ChunkedAdamState

Weights = dict[str, Array]

POOL = "pool"
"""The name under which compact state's moments lie beside those of the dense parameters."""

_TABLES = ("tok_emb.", "pos_emb.", "lm_head.")


class TrainState(NamedTuple):
    """Everything that the next step depends on. The step number is also the place in the data."""

    step: Array
    key: Array
    """The run's random key, as raw data. Each step folds in its number."""
    params: Weights
    """The model's weights, in the types of `Storage`."""
    rounded: Weights
    """The float32 weights that feed matrix products, in the compute type, so that inactive rows are not cast again."""
    adam: ChunkedAdamState
    scores: Array
    """`[chunks]`: the running mean of each chunk's gradient norm."""
    rested: Array
    """int32 `[chunks]`: selections since each chunk was active, so 0 for the active. Empty if every step selects."""
    master: Array
    """Compact state's float32 weights of the active chunks, laid out like the gradient pool. Else empty."""

    @property
    def weights(self) -> Weights:
        """What the forward pass reads."""
        return self.params | self.rounded


class Storage(NamedTuple):
    """What trains, and in which types it is kept."""

    dtypes: dict[str, np.dtype]
    """Of every parameter: bfloat16 for a matrix that has no master weights, or has them in the pool."""
    frozen: frozenset[str]
    with_moments: tuple[str, ...]
    """Those that have full-size moments."""
    rounded: tuple[str, ...]


def storage_of(model: GPT, *, compact: bool, adapted: bool, train_embeddings: bool) -> Storage:
    """`adapted` freezes the blocks' linear layers, for a model in which adapters train in their place."""
    leaves = dict(sorted(named_leaves(nnx.state(model)).items()))
    linear = {
        ".".join(map(str, (*path, name)))
        for path, module in nnx.iter_modules(model)
        if isinstance(module, ChunkLinear)
        for name in ("weight", "bias")
    } & leaves.keys()
    frozen = set(linear) if adapted else set()
    if (compact or adapted) and not train_embeddings:
        frozen |= {name for name in leaves if name.startswith(_TABLES)}
    bare = frozen | linear if compact else frozen
    # An embedding's gradient is a long sum, so it stays in float32, also where it is the head too.
    operands = set() if model.dtype == np.float32 else (linear | {"lm_head.weight"}) - bare
    return Storage(
        {n: jnp.dtype(jnp.bfloat16 if n in bare and leaf.ndim == 2 else jnp.float32) for n, leaf in leaves.items()},
        frozenset(frozen),
        tuple(name for name in leaves if name not in bare),
        tuple(name for name in leaves if name in operands),
    )
