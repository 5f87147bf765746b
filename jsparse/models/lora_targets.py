"""The layers that LoRA adapts, under the names that Transformers and PEFT give them."""

from collections.abc import Iterator

from jsparse.config.methods import ALL_LINEAR, LoRA
from jsparse.layers.lora import LoRASpec, Place, ends_with
from jsparse.models.families import FAMILIES, common


def lora_spec(config: LoRA) -> LoRASpec:
    targets = () if ALL_LINEAR in config.lora_targets else config.lora_targets
    return LoRASpec(config.lora, config.scale, frozenset(place for target in targets for place in places_of(target)))


def places_of(target: str) -> Iterator[Place]:
    """Yield what `target` may mean. Every family's names serve for all, so `q_proj` is a third of GPT-2's `c_attn`."""
    yield Place(target, None)
    for family in FAMILIES.values():
        for layer, names in family.layers.items():
            for index, name in enumerate(names):
                if ends_with(name, target):
                    yield Place(layer, index - len(names) if len(names) > 1 else None)


def target_of(layer: str, part: int) -> str:
    """Return the narrowest target that takes in this part, counted from the end, of the `GPT`'s `layer`.

    Experts have more parts than names, and any of the names takes in all of them.
    """
    tables = [common.LAYERS, *(family.layers for family in FAMILIES.values())]
    names = next(names for table in tables for ours, names in table.items() if ends_with(layer, ours))
    name = names[max(part, -len(names))]
    if ".shared." in layer:  # Its last part alone would take in the other experts too.
        return name.removeprefix("mlp.")
    return name.rpartition(".")[2]
