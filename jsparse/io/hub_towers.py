"""What a checkpoint holds beside its language model, such as a vision tower. An export hands it on unchanged."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jsparse.io.hub_fp8 import QUANTISATION
from jsparse.io.tensors import Tensors

PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"
_CHANGING = "vocab_size", "vocab_size_per_layer_input", "tie_word_embeddings"
"""The keys in which a tuned model may differ from its base."""


class Towers(NamedTuple):
    settings: Mapping[str, Any]
    """The whole `config.json`."""
    names: Mapping[str, str]
    """The checkpoint's name for each tensor of the language model, by its name without a prefix."""
    tensors: Tensors
    """All other tensors."""
    files: Mapping[str, bytes]
    """The settings of the processors for images and sound."""

    def around(self, text: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `config.json` for a language model with the settings `text`, with `shared` at both levels."""
        outer = _public(self.settings) | {"tie_word_embeddings": text["tie_word_embeddings"], **shared}
        inner = (outer.get("text_config") or {}) | {key: text[key] for key in _CHANGING if key in text}
        return outer | {"text_config": {**inner, **shared}}


def _public(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out `_name_or_path`, which may be a local path, and the quantisation, which reading has undone."""
    kept = {key: value for key, value in settings.items() if key not in ("_name_or_path", QUANTISATION)}
    return {key: _public(value) if isinstance(value, dict) else value for key, value in kept.items()}
