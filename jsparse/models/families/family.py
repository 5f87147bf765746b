"""What a family's file says, and how it reads a `config.json`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jsparse.config.model import GPTConfig


class HubSettings:
    """Hands out each setting once, so that those that nothing asked for are known at the end."""

    def __init__(self, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"a JSON object is needed, not {values!r:.40}")
        self.left = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, default: Any) -> Any:
        """The default gives the type, and is that of Transformers."""
        value = self.left.pop(name, default)
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise ValueError(f"{name} must be of type {type(default).__name__}, not {value!r}")
        return value

    def require(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        if (value := self.left.pop(name, allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, and jsparse reproduces only {' or '.join(map(repr, allowed))}")
        return value


class Family(NamedTuple):
    """One architecture of Transformers: its `config.json` both ways, and the names of its tensors."""

    model_type: str
    name: str
    """For messages."""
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
    """For each of our layers, theirs, which it holds row after row. A block's are named from within the block."""
    buffers: tuple[str, ...] = ()
    """Endings of tensors that old checkpoints store, though they follow from the settings."""
    transposed: bool = False
    """Whether the blocks' matrices are stored as `[in, out]`."""
