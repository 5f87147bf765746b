"""A model as the trainer sees it: arrays by name, and what each is for."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jsparse.chunks.layout import ChunkedLayer
from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.chunks import chunk_layers
from jsparse.layers.fsdp import FSDPLinear
from jsparse.layers.linear import Linear
from jsparse.layers.parallel import VocabularyTable, model_splits, row_parts
from jsparse.names import named_leaves
from jsparse.ops.fp8 import VALUES
from jsparse.optim.muon import Matrix
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split
from jsparse.tasks.task import Roles
from jsparse.training.state import Storage


@dataclasses.dataclass(frozen=True, eq=False)
class ModelInfo:
    """`model` is abstract, and `axis` is the tensor-parallel one. Weights are divided among `replicas`."""

    model: nnx.Module
    roles: Roles
    axis: Axis
    replicas: Axis = SINGLE

    @functools.cached_property
    def shapes(self) -> dict[str, Any]:
        """Of all that the state holds: the parameters and the `variables`."""
        return dict(sorted(named_leaves(nnx.state(self.model, nnx.Not(nnx.RngState))).items()))

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """What is no parameter, and may change as the model runs, such as batch statistics."""
        return frozenset(self.shapes.keys() - named_leaves(nnx.state(self.model, nnx.Param)).keys())

    @functools.cached_property
    def layers(self) -> tuple[ChunkedLayer, ...]:
        return tuple(dict.fromkeys(layer for _, layer in chunk_layers(self.model)))

    @functools.cached_property
    def scales(self) -> dict[str, str]:
        """The weights that the devices hold in 8 bits, each with the name of its scale."""
        return {
            name: f"{name}_scale" for name, layer in self.weights_of(Linear).items() if layer.weight_scale is not None
        }

    @functools.cached_property
    def fsdp_layers(self) -> frozenset[str]:
        """The weights whose rows the replicas divide, and which their layers gather."""
        return frozenset(self.weights_of(FSDPLinear))

    @functools.cached_property
    def fsdp_tables(self) -> frozenset[str]:
        """Those that are gathered before the model runs. A table that the replicas do not divide stays whole."""
        tables = self.weights_of(VocabularyTable) if self.replicas.size > 1 else {}
        return frozenset(name for name in tables if self.shard_rows(name) % self.replicas.size == 0)

    @functools.cached_property
    def fsdp_weights(self) -> frozenset[str]:
        return self.fsdp_layers | self.fsdp_tables

    def weights_of(self, kind: Any) -> dict[str, Any]:
        """The modules of that kind, by the name of their weight."""
        modules = nnx.iter_modules(self.model)
        return {".".join(map(str, (*path, "weight"))): module for path, module in modules if isinstance(module, kind)}

    def shard_rows(self, name: str) -> int:
        """Of a parameter, on one tensor-parallel shard."""
        split = self.splits.get(name)
        return self.shapes[name].shape[0] if split is None or split.dim else split.indices(self.axis.size).shape[1]

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        return model_splits(self.model)

    @functools.cached_property
    def row_parts(self) -> dict[str, tuple[int, ...]]:
        """For the layers' weights, or their adapters: the rows of each matrix that is fused in them."""
        parts = row_parts(self.model)
        for path, module in nnx.iter_modules(self.model):
            parts |= {".".join(map(str, (*path, n))): rows for n, rows in getattr(module, "row_parts", dict)().items()}
        return parts

    def matrices(self, splits: Mapping[str, Split], strip: int | None = None) -> dict[str, Matrix]:
        """For a rule that sees the matrices, or columns of them, cut by `splits`."""

        def exchange(split: Split) -> tuple[Any, Any]:
            return functools.partial(split.gathered, axis=self.axis), functools.partial(split.piece, axis=self.axis)

        return {
            n: Matrix(rows, strip, *exchange(splits[n]) if n in splits else ()) for n, rows in self.row_parts.items()
        }

    def storage(self, *, frozen: Collection[str], partial: Collection[str] = ()) -> Storage:
        """`partial` parameters train a part at a time, and have their master weights apart."""
        frozen, roles = (
            frozenset(frozen) - self.roles.always_trained | self.variables | {*self.scales.values()},
            self.roles,
        )
        quantized = frozen | frozenset(partial)

        def dtype(name: str, leaf: Any) -> Any:
            if name not in quantized:
                return sum_dtype(leaf)
            if name in self.scales:
                return jnp.dtype(VALUES)
            matrix = leaf.ndim == 2 and name not in self.variables
            return roles.frozen_dtype if matrix and roles.frozen_dtype is not None else leaf.dtype

        trained = tuple(name for name in self.shapes if name not in quantized)
        copied = tuple(name for name in trained if name in roles.operands and roles.compute_dtype != jnp.float32)
        return Storage({name: dtype(name, leaf) for name, leaf in self.shapes.items()}, frozen, trained, copied)
