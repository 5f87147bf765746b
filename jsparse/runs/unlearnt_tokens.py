"""Tokens that a base never learnt, such as its end of turn. With frozen embeddings it could hardly learn them."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.config.settings import updated
from jsparse.data.dataset import Dataset
from jsparse.io.tensors import Tensors
from jsparse.layers.parallel import TUNED_ROWS
from jsparse.printable import Log
from jsparse.store.model_source import ModelSource

TWIN_COSINE, TWINS = 0.98, 2
"""A row says nothing if it has such a cosine with so many other rows."""
NEGLIGIBLE = 0.05
"""A row says nothing if it is this near to zero or the mean, as a share of the rows' median distance from that."""
_ROWS_AT_ONCE, _NAMED = 1024, 5


def with_tuned_tokens(config: RunConfig, source: ModelSource | None, data: Dataset, log: Log) -> RunConfig:
    """Return `config` with the `train_tokens` of a run that begins. Every process must call this."""
    method, model = config.method, config.model
    outside = [id_ for id_ in method.train_tokens if id_ not in range(model.vocab_size)]
    if outside:
        raise ValueError(f"`train_tokens` holds {outside[0]}, and the model's ids are 0 to {model.vocab_size - 1}")
    if method.train_tokens and source is None:
        raise ValueError("`train_tokens` has no effect without `init_from`; add that, or drop it")
    if method.train_tokens or source is None or not method.freezes_embeddings:
        return config
    used = data.holds(data.tokenizer.added_ids)
    if not used:
        return config
    weights = source.own_weights()
    tables = [f"{table}.weight" for table in model.tables if f"{table}.weight" in weights]
    rows = min([model.vocab_size, *(weights.shapes[name][0] for name in tables)])
    old, new = [id_ for id_ in used if id_ < rows], [id_ for id_ in used if id_ >= rows]
    found = sorted({id_ for name in tables if old for id_ in unlearnt(weights[name], old)})
    chosen = found + new if method.train_unlearnt_tokens else new

    def named(ids: Sequence[int]) -> str:
        more = f" and {len(ids) - _NAMED:,} more" if len(ids) > _NAMED else ""
        return ", ".join(repr(data.tokenizer.decode([id_])) for id_ in ids[:_NAMED]) + more

    if chosen:
        log(f"note: the model never learnt {named(chosen)}, whose rows of the embedding and the head train too")
    if found and not method.train_unlearnt_tokens:
        log(
            f"note: the model never learnt {named(found)}, and can hardly learn that while its embeddings are frozen; "
            "add `train_unlearnt_tokens`"
        )
    return updated(config, {"train_tokens": tuple(chosen)})


def unlearnt(table: np.ndarray, ids: Sequence[int]) -> list[int]:
    """Return those of `ids` whose rows of `table` `[vocabulary, width]` say nothing of their own.

    Tokens that never occur all get the same gradients, so their rows end up as twins, or decay to zero. Those that
    were added afterwards lie at the mean.
    """
    own, parts = table[list(ids)].astype(np.float32), np.split(table, range(_ROWS_AT_ONCE, len(table), _ROWS_AT_ONCE))

    def twins_and_distances(part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = np.subtract(part, mean, dtype=np.float32)
        distances = np.sqrt(np.einsum("ri,ri->r", rows, rows))
        return (directions @ rows.T > TWIN_COSINE * distances).sum(axis=1), distances

    with ThreadPoolExecutor(os.cpu_count(), "jsparse-rows") as threads:
        sums = threads.map(lambda part: part.sum(axis=0, dtype=np.float64), parts)
        mean = (np.sum(list(sums), axis=0) / len(table)).astype(np.float32)
        directions = _directions(own - mean)
        counts, distances = zip(*threads.map(twins_and_distances, parts), strict=True)
    twins = np.sum(counts, axis=0)
    nearest = np.minimum(np.linalg.norm(own, axis=1), np.linalg.norm(own - mean, axis=1))
    blank = (twins > TWINS) | (nearest < NEGLIGIBLE * np.median(np.concatenate(distances)))  # Each is its own twin.
    return [id_ for id_, is_blank in zip(ids, blank, strict=True) if is_blank]


def with_tuned_rows(weights: Tensors, tables: Sequence[str], ids: Sequence[int]) -> Mapping[str, np.ndarray]:
    """Return `weights` with a copy of the rows `ids` of each of the embedding `tables`, which train by themselves."""
    sources = {f"{table}.{TUNED_ROWS}": f"{table}.weight" for table in tables if ids}
    shapes = {name: (len(ids), weights.shapes[table][1]) for name, table in sources.items()}
    return weights.replaced(shapes, lambda name: weights[sources[name]][list(ids)])


def _directions(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
