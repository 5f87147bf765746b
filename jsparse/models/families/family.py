"""What a family's file says, and how it reads a `config.json`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jsparse.config.model import MAX_LAYERS, GPTConfig


class HubSettings:
    """Hands out each setting once, so that those that nothing asked for are known at the end."""

    def __init__(self, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"a JSON object is needed, not {values!r:.40}")
        self.left = {name: value for name, value in values.items() if value is not None}
        self._nulls = values.keys() - self.left.keys()

    def take(self, name: str, default: Any) -> Any:
        """The default gives the type, and is that of Transformers."""
        value = self.left.pop(name, default)
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise ValueError(f"{name} must be of type {type(default).__name__}, not {value!r}")
        if type(value) in (int, float) and not abs(value) < 2**63:
            raise ValueError(f"{name} is {value!r:.40}, which no model has; fetch its config.json again")
        if name in ("n_layer", "num_hidden_layers") and value > MAX_LAYERS:  # A family makes lists of that length.
            raise ValueError(f"{name} is {value!r}, and the limit is {MAX_LAYERS:,}; check the number")
        return value

    def optional(self, name: str, kind: type, default: Any = None) -> Any:
        """Take a setting that null turns off."""
        if name in self.left:
            return self.take(name, kind())
        return None if name in self._nulls else default

    def count(self, name: str, default: int) -> Any:
        value = self.take(name, float(default))
        if value < 1 or value % 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")
        return int(value)

    def numbers(self, name: str) -> tuple[float, ...]:
        values = self.take(name, [])
        if not all(type(value) in (int, float) and abs(value) < 2**63 for value in values):
            raise ValueError(f"{name} must be a list of numbers, not {values!r:.40}")
        return tuple(map(float, values))

    def ignore(self, *beginnings: str) -> None:
        """Take the settings whose names begin so, which the published models have and which change nothing."""
        self.left = {name: value for name, value in self.left.items() if not name.startswith(beginnings)}

    def refuse_rest(self, what: str) -> None:
        if self.left:
            raise ValueError(f"jsparse cannot reproduce the {what} {', '.join(self.left)}")

    def require(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        value = self.left.pop(name, allowed[0])
        if value not in allowed:
            raise ValueError(
                f"{name} is {value!r:.80}, and jsparse reproduces only {' or '.join(map(repr, allowed)):.200}"
            )
        return value


def read_gelu(settings: HubSettings, name: str, default: str) -> Literal["erf", "tanh"]:
    names = dict.fromkeys([default, "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"])
    return "erf" if settings.require(name, *names) == "gelu" else "tanh"


def plain_text_config(settings: HubSettings, *, tied: bool) -> dict[str, Any]:
    """Return the `text_config` of a wrapper, whose own config may tie the head. `tied` is the default."""
    text = {"tie_word_embeddings": tied} | settings.take("text_config", {})
    return text | {"tie_word_embeddings": settings.optional("tie_word_embeddings", bool, text["tie_word_embeddings"])}


class Wrapper(NamedTuple):
    """An architecture that holds a family's model beside others, such as a vision tower, which never run."""

    model_type: str
    architecture: str
    text_config: Callable[[HubSettings], dict[str, Any]]
    towers: tuple[str, ...]
    """How the other tensors' names begin, after the family's prefix."""
    prefixes: tuple[str, ...] = ("language_model.", "model.language_model.")
    """One of these stands before the names of the language model's tensors."""


class Family(NamedTuple):
    """One architecture of Transformers: its `config.json` both ways, and the names of its tensors."""

    model_type: str
    name: str
    """The name that messages use."""
    architecture: str
    read: Callable[[HubSettings], GPTConfig]
    """Takes every key that it reproduces. Those that are left are refused or warned of."""
    write: Callable[[GPTConfig], dict[str, Any]]
    """The keys other than `model_type`, `architectures`, `vocab_size` and `tie_word_embeddings`."""
    traits: Mapping[str, Any]
    """Settings of `GPTConfig` that all its models have. An export tries the families of which the model has most."""
    prefix: str
    """What stands before each tensor's name but the head's. A checkpoint may leave it out."""
    blocks: str
    """What stands before a block's number."""
    layers: Mapping[str, Sequence[str]]
    """For each of our layers, theirs, which it holds row after row. A block's are named from within the block.

    A parameter that is no `weight` or `bias` of a layer has an entry of its own. A name with `{}` stands for one
    layer of each expert. Without that, the experts are one tensor `[experts, in, out]`, and their bias ends in `_bias`.
    """
    buffers: tuple[str, ...] = ()
    """Endings of tensors that some checkpoints store, though the model has no use for them."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as `[in, out]`."""
    qkv_by_head: bool = False
    """Whether their fused matrix holds the first head's q, k and v, then the second's, and so on."""
    wrapper: Wrapper | None = None
    aliases: Mapping[str, str] = {}
    """Other values of `model_type` that mean the same, each with the name of its architecture."""

    @property
    def names_each_expert(self) -> bool:
        return "{}" in self.layers["mlp.c_fc"][0]
