"""The refusal to fill in the zeros of a model that was pruned, by jsparse or by any other program."""

import statistics
from collections.abc import Collection

import numpy as np

from jsparse.config.pruning import WEIGHT_BLOCKS, Pruning
from jsparse.config.run import RunConfig
from jsparse.parallel import hosts
from jsparse.store.model_source import ModelSource

_DENSE = 0.91
"""A matrix with more of its weights than this counts as dense, since rounding and dead neurons leave some zeros."""
_FIRST_ROWS, _FULL = 512, 0.99
"""A matrix whose first rows are this full is not read further, which keeps the start short."""
_LAYERS = {"mlp": "mlp.c_", "attention": "attn.c_"}


def check_zeros_stay(config: RunConfig, source: ModelSource, given: Collection[str]) -> None:
    """Refuse a run that would train the zeros of its source, unless the `given` settings ask for that."""
    pruning = config.pruning
    deciding = "sparse_layers" if pruning.prunes else "weight_density"
    if deciding in given or pruning.sparse_layers == "all":
        return
    found = _pruning_of(source, config)
    if pruning.prunes and found.sparse_layers == "all":
        raise ValueError(
            f"the attention of {source} is pruned too, and this run would fill in its zeros; "
            "give `sparse_layers` all to keep them, or `sparse_layers` mlp to fill them"
        )
    if found.prunes and not pruning.prunes:
        command = f"jsparse prune {source} `density` {found.weight_density:.8g}"
        if found.weight_block > 1:
            command += f" `weight_block` {found.weight_block}"
        if found.sparse_layers == "all":
            command += " `sparse_layers` all"
        raise ValueError(
            f"{source} is pruned, and this run would fill in its zeros; to keep them, train it with {command}, "
            f"or to fill them, with jsparse train `init_from` {source} `weight_density` 1"
        )


def _pruning_of(source: ModelSource, config: RunConfig) -> Pruning:
    """Return how `source` is pruned. Only the first process reads it, unless all are to refuse it."""
    if source.record is not None:
        return source.record.config.pruning
    reads = hosts.is_first()
    found = _measured(source, config) if reads else Pruning()
    if any(hosts.gather(found.prunes)) and not reads:
        return _measured(source, config)
    return found


def _measured(source: ModelSource, config: RunConfig) -> Pruning:
    """Return the settings that keep the zeros of `source`, going by its first, middle and last layer."""
    weights, n_layer = source.weights(config.model), config.model.n_layer
    pruned: dict[str, list[tuple[float, int]]] = {}
    for group, layers in _LAYERS.items():
        beginnings = tuple(f"blocks.{index}.{layers}" for index in (0, n_layer // 2, n_layer - 1))
        names = [name for name in weights if name.startswith(beginnings) and name.endswith(".weight")]
        first_rows = (weights.rows(name, slice(0, min(_FIRST_ROWS, weights.shapes[name][0]))) for name in names)
        if all((rows != 0).mean() > _FULL for rows in first_rows):
            continue
        patterns = [_pattern(weights[name] != 0) for name in names]
        patterns = [pattern for pattern in patterns if pattern[0] > 0]  # A new layer may begin at zero on purpose.
        if patterns and statistics.median_low(density for density, _ in patterns) <= _DENSE:
            pruned[group] = patterns
    if not pruned:
        return Pruning()
    densities, blocks = zip(*(pattern for patterns in pruned.values() for pattern in patterns), strict=True)
    return Pruning(min(densities), min(blocks), "all" if "attention" in pruned else "mlp")


def _pattern(occupied: np.ndarray) -> tuple[float, int]:
    """Return the density of bool `[outputs, inputs]`, and the side of the largest blocks that are full or empty."""
    rows, columns = occupied.shape
    for side in reversed(WEIGHT_BLOCKS[1:]):
        if rows % side == 0 and columns % side == 0:
            counts = occupied.reshape(rows // side, side, columns // side, side).sum(axis=(1, 3))
            if np.isin(counts, (0, side * side)).all():
                return float(occupied.mean()), side
    return float(occupied.mean()), 1
