"""What the linear layers of a model are built as."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from jsparse.layers.experts import ExpertLinear, LoRAExpertLinear
from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.linear import ChunkLinear, Linear, fused_rows
from jsparse.layers.lora import LoRALinear, LoRASpec
from jsparse.layers.parallel import VocabularyTable
from jsparse.layers.stacks import NO_STACKS, Stacks
from jsparse.layers.taps import chunk_layers
from jsparse.parallel.axis import SINGLE, Axis


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """The weight format, the adapter and the sharding of the matrices in a model's blocks."""

    format: WeightFormat = PLAIN
    lora: LoRASpec | None = None
    shards: Axis = SINGLE
    """The axis of tensor parallelism."""
    replicas: Axis = SINGLE
    """The axis of FSDP."""
    stacks: Stacks = NO_STACKS
    """With stacks, only their first blocks are built, and are then given arrays that have a leading axis."""

    def block_linear(self, in_features: int, out_features: int, *, name: str = "", **options: Any) -> Linear:
        """Build a layer that the training method acts on. `name` ends its path, and `options` are those of `Linear`."""
        options |= {"weight_format": self.format, "replicas": self.replicas}
        parts, experts = fused_rows(options.get("split"), out_features), options.get("experts", 1)
        plain, adapted = (ChunkLinear, LoRALinear) if experts == 1 else (ExpertLinear, LoRAExpertLinear)
        if experts > 1:  # Experts rest in the format, and are widened for their matmuls.
            options["weight_format"] = self.format.widened()
        if self.lora and (rows := self.lora.adapted_rows(name, parts, experts)):
            return adapted(in_features, out_features, spec=self.lora, adapted=rows, shards=self.shards, **options)
        return plain(in_features, out_features, **options)

    def dense_linear(self, in_features: int, out_features: int, **options: Any) -> Linear:
        """Build a layer outside the blocks, which is neither quantised, adapted nor sharded."""
        return Linear(in_features, out_features, weight_format=WeightFormat(self.format.fp8_matmul), **options)

    def convert(self, model: nnx.Module) -> Any:
        """Return a copy of a model that its user has built, with the adapters and the matmuls of this spec."""
        model = nnx.clone(model)
        for _, module in nnx.iter_modules(model):
            if isinstance(module, Linear | VocabularyTable):
                module.format = self.format
        if not self.lora:
            return model
        adapted = {
            id(layer): self._with_adapters(layer, names.weight.removesuffix(".weight"))
            for layer, names in chunk_layers(model)
        }
        for _, module in list(nnx.iter_modules(model)):
            for name, value in list(vars(module).items()):
                members, structure = jax.tree.flatten(value, is_leaf=lambda node: isinstance(node, nnx.Module))
                if any(id(member) in adapted for member in members):
                    vars(module)[name] = jax.tree.unflatten(
                        structure, [adapted.get(id(member), member) for member in members]
                    )
        return adapted.get(id(model), model)

    def _with_adapters(self, layer: Linear, name: str) -> Linear:
        sizes = layer.in_features, layer.out_features
        adapted = self.block_linear(*sizes, name=name, dtype=layer.dtype, split=layer.split, rngs=nnx.Rngs(0))
        adapted.weight, adapted.bias, adapted.promotes = layer.weight, layer.bias, layer.promotes
        return adapted


DEFAULT_LAYERS = LayerSpec()
