"""How the squares of the layers' inputs get from the backward pass to Muon, as one vector that every mesh agrees on."""

import itertools
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.optim.muon import Matrix
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split


class InputScaling:
    """`columns` gives the number of input columns that train in each scaled matrix, before `splits` cut it."""

    def __init__(self, columns: Mapping[str, int], splits: Mapping[str, Split], axis: Axis) -> None:
        self.columns, self.axis = dict(columns), axis
        self.cut = {name for name in columns if name in splits and splits[name].dim == 1}

    def placed(self, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """`matrices`, of which the scaled ones know their places in the vector."""
        bounds = itertools.pairwise(itertools.accumulate(self.columns.values(), initial=0))
        places = dict(zip(self.columns, itertools.starmap(range, bounds), strict=True))
        return {name: matrix._replace(inputs=places.get(name)) for name, matrix in matrices.items()}

    def vector(self, squares: Mapping[str, Array]) -> Array:
        """The vector of the whole model, from the cotangents of one shard's `squares_sink`s."""
        if not self.columns:
            return jnp.zeros(0, jnp.float32)
        own = jnp.concatenate([squares[name] for name in self.columns], axis=1).sum(axis=0)
        by_shard = self.axis.stack(own)
        if self.axis.size == 1:
            return by_shard[0]
        places = np.arange(by_shard.size).reshape(by_shard.shape)
        layers = np.split(places, np.cumsum([squares[name].shape[1] for name in self.columns])[:-1], axis=1)
        # Shards that do not cut a layer's columns all saw the same input.
        wanted = [p.ravel() if name in self.cut else p[0] for name, p in zip(self.columns, layers, strict=True)]
        return by_shard.ravel()[np.concatenate(wanted)]
