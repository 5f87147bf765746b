"""A model as the trainer sees it: its arrays by name, and what each is for."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jsparse.kernels.array_types import sum_dtype
from jsparse.layers.formats import WeightFormat
from jsparse.layers.linear import ChunkLinear, quantized_formats
from jsparse.layers.lora import LoRALinear
from jsparse.layers.parallel import VocabularyTable, row_parts
from jsparse.layers.spec import LayerSpec
from jsparse.layers.stacks import Stacks
from jsparse.names import dotted, named_leaves
from jsparse.optim.muon import Matrix
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split, model_splits
from jsparse.tasks.task import Roles
from jsparse.training.state import Storage


@dataclasses.dataclass(frozen=True, eq=False)
class ModelInfo:
    """`model` is abstract, and was built as `layers` says. A stack goes by the name and shape of its first block."""

    model: nnx.Module
    roles: Roles
    layers: LayerSpec

    @property
    def axis(self) -> Axis:
        """The axis of tensor parallelism."""
        return self.layers.shards

    @property
    def replicas(self) -> Axis:
        """The axis of FSDP."""
        return self.layers.replicas

    @property
    def stacks(self) -> Stacks:
        return self.layers.stacks

    def size(self, name: str) -> int:
        """Count the numbers that the devices hold under `name`."""
        return math.prod(self.stacks.shape(name, self.shapes[name].shape))

    @functools.cached_property
    def shapes(self) -> dict[str, Any]:
        """The abstract parameters and `variables`."""
        return dict(sorted(named_leaves(nnx.state(self.model, nnx.Not(nnx.RngState))).items()))

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """The arrays that are no parameters and may change as the model runs, such as batch statistics."""
        return frozenset(self.shapes.keys() - named_leaves(nnx.state(self.model, nnx.Param)).keys())

    @functools.cached_property
    def block_layers(self) -> list[str]:
        """The weights of the layers that a training method acts on."""
        return [dotted(*path, "weight") for path in self._modules(ChunkLinear | LoRALinear)]

    @functools.cached_property
    def scales(self) -> dict[str, str]:
        """The quantised weights, each with the name of its scale."""
        return {name: weight_format.scale_of(name) for name, weight_format in self.formats.items()}

    @functools.cached_property
    def formats(self) -> dict[str, WeightFormat]:
        """The quantised weights, each with its layer's format."""
        return quantized_formats(self.model)

    @functools.cached_property
    def fsdp_layers(self) -> frozenset[str]:
        """The weights whose rows the replicas share out, and which their layers gather."""
        return frozenset(() if self.replicas.name is None else self.block_layers)

    @functools.cached_property
    def fsdp_tables(self) -> frozenset[str]:
        """The tables that are gathered before the model runs. One whose rows the replicas do not divide stays whole."""
        if self.replicas.size == 1:
            return frozenset()
        tables = [dotted(*path, "weight") for path in self._modules(VocabularyTable)]
        return frozenset(name for name in tables if self.shard_rows(name) % self.replicas.size == 0)

    @functools.cached_property
    def fsdp_weights(self) -> frozenset[str]:
        return self.fsdp_layers | self.fsdp_tables

    @functools.cached_property
    def splits(self) -> dict[str, Split]:
        return model_splits(self.model)

    @functools.cached_property
    def row_parts(self) -> dict[str, tuple[int, ...]]:
        """The rows of each matrix that is fused in a block layer's weight, or in its adapters if it has any."""
        parts = row_parts(self.model)
        for path, layer in self._modules(LoRALinear).items():
            parts |= {dotted(*path, name): rows for name, rows in layer.adapter_parts.items()}
        return parts

    @functools.cached_property
    def experts(self) -> dict[str, int]:
        """The parameters whose rows belong to experts, each with the number of those."""
        layers = {dotted(*path): layer for path, layer in self._modules(ChunkLinear | LoRALinear).items()}
        scales = set(self.scales.values())
        owners = {name: layers.get(name.rpartition(".")[0]) for name in self.shapes if name not in scales}
        return {name: layer.experts for name, layer in owners.items() if layer is not None and layer.experts > 1}

    def shard_rows(self, name: str) -> int:
        """Count the rows of a parameter on one tensor-parallel shard."""
        split = self.splits.get(name)
        return self.shapes[name].shape[0] if split is None or split.dim else split.indices(self.axis.size).shape[1]

    def matrices(self, splits: Mapping[str, Split], strip: int | None = None) -> dict[str, Matrix]:
        """Describe the matrices to an optimizer that sees them, or columns of them, as `splits` cut them."""
        matrices = {
            name: Matrix(rows, strip, experts=self.experts.get(name, 1)) for name, rows in self.row_parts.items()
        }
        for name in matrices.keys() & splits.keys():
            gather = functools.partial(splits[name].gathered, axis=self.axis)
            piece = functools.partial(splits[name].piece, axis=self.axis)
            matrices[name] = matrices[name]._replace(gather=gather, piece=piece)
        return matrices

    def storage(self, *, frozen: Collection[str] = (), partial: Collection[str] = ()) -> Storage:
        """`partial` parameters train a part at a time, and the method holds their master weights."""
        roles = self.roles
        frozen = (frozenset(frozen) - roles.always_trained) | self.variables | frozenset(self.scales.values())
        trained = tuple(name for name in self.shapes if name not in frozen and name not in partial)

        def dtype(name: str, leaf: Any) -> Any:
            if name not in frozen and name not in partial:
                return sum_dtype(leaf)
            if name in self.scales:
                return self.layers.format.dtype
            is_matrix = leaf.ndim == 2 and name not in self.variables
            return roles.frozen_dtype if is_matrix and roles.frozen_dtype is not None else leaf.dtype

        copied = tuple(name for name in trained if name in roles.operands and roles.compute_dtype != jnp.float32)
        return Storage({name: dtype(name, leaf) for name, leaf in self.shapes.items()}, frozen, trained, copied)

    def _modules(self, kind: Any) -> dict[tuple[Any, ...], Any]:
        return {path: module for path, module in nnx.iter_modules(self.model) if isinstance(module, kind)}
