"""PEFT's `adapter_config.json`: which modules have a pair, at what scale, and what jsparse cannot reproduce."""

import math
import re
from collections.abc import Mapping
from typing import Any

import regex

from jsparse.config.methods import ALL_LINEAR
from jsparse.models.families.family import HubSettings

# These act only in training, or say what the tensors show too.
_HARMLESS = re.compile(
    r"auto_mapping|inference_mode|fan_in_fan_out|layers_pattern|eva_config|runtime_config|(target_)?modules_to_tie"
)
# The others, such as PiSSA and OLoRA, change the base's weights too.
_PLAIN_INITIALISATIONS = True, False, "gaussian", "eva", "orthogonal"
_SECONDS_TO_MATCH = 1


class PeftConfig:
    """The settings of a LoRA adapter. A `module` is a dotted name in the model that Transformers builds."""

    def __init__(self, values: Any) -> None:
        settings = HubSettings(values)
        if "peft_type" not in settings.left:
            raise ValueError("peft_type is missing, so PEFT did not write it")
        settings.require("peft_type", "LORA")
        settings.require("task_type", "CAUSAL_LM")
        settings.require("init_lora_weights", *_PLAIN_INITIALISATIONS)
        self.base: str = settings.take("base_model_name_or_path", "")
        self.revision: str = settings.take("revision", "")
        self.rank: int = settings.count("r", 8)
        self.use_dora: bool = settings.take("use_dora", False)
        self.keeps_tying: bool = settings.take("ensure_weight_tying", False)
        self._alpha, self._use_rslora = settings.take("lora_alpha", 8.0), settings.take("use_rslora", False)
        ranks, alphas = (HubSettings(settings.take(name, {})) for name in ("rank_pattern", "alpha_pattern"))
        self._ranks = {key: ranks.count(key, 1) for key in list(ranks.left)}
        self._alphas = {key: alphas.take(key, 1.0) for key in list(alphas.left)}
        self._targets, self._excluded = (_names(settings, name) for name in ("target_modules", "exclude_modules"))
        self._saved = _list(settings.take("modules_to_save", []), str, "modules_to_save")
        blocks = settings.left.pop("layers_to_transform", [])
        self._blocks = _list([blocks] if type(blocks) is int else blocks, int, "layers_to_transform")
        self._tokens = settings.left.pop("trainable_token_indices", [])
        for name, value in settings.left.items():
            # A switch, a list or a table turns a variant on. A number only tunes one, and a text is a remark.
            if value and isinstance(value, bool | list | dict) and not _HARMLESS.fullmatch(name):
                raise ValueError(
                    f"{name:.80} is {value!r:.40}, which jsparse cannot reproduce; merge the adapter with PEFT first"
                )

    @property
    def scale(self) -> float:
        """The factor of the pairs that no pattern names."""
        return self._scale(self._alpha, self.rank)

    def rank_of(self, module: str) -> int:
        return _by_pattern(self._ranks, module, self.rank)

    def scale_of(self, module: str) -> float:
        return self._scale(_by_pattern(self._alphas, module, self._alpha), self.rank_of(module))

    def adapts(self, module: str) -> bool | None:
        """Return whether PEFT gives `module` a pair, or `None` if the settings do not list the modules."""
        if not self._targets or self._targets in (ALL_LINEAR, [ALL_LINEAR]):
            return None
        if _is_among(module, self._excluded) or any(f".{name}." in f".{module}." for name in self._saved):
            return False
        block = re.search(r"\.(\d+)\.", module)
        in_any_block = not self._blocks or isinstance(self._targets, str) or module in self._targets
        return _is_among(module, self._targets) and (in_any_block or bool(block and int(block[1]) in self._blocks))

    def saves(self, module: str) -> bool:
        """Return whether the adapter has a whole copy of `module`."""
        return module.endswith(tuple(self._saved))

    def token_ids(self, module: str) -> list[int]:
        """Return the ids whose rows of the table `module` the adapter replaces."""
        ids = self._tokens
        if isinstance(ids, dict):
            ids = next((some for name, some in ids.items() if module.endswith(name)), [])
        return _list(ids, int, "trainable_token_indices")

    def _scale(self, alpha: float, rank: int) -> float:
        return alpha / (math.sqrt(rank) if self._use_rslora else rank)


def _names(settings: HubSettings, name: str) -> str | list[str]:
    """Take a setting that is a regular expression, or a list of the ends of modules' names."""
    value = settings.left.pop(name, [])
    return value if isinstance(value, str) else _list(value, str, name)


def _list(values: Any, kind: type, name: str) -> list[Any]:
    if not isinstance(values, list) or any(type(value) is not kind for value in values):
        raise ValueError(f"{name} must be a list of {'names' if kind is str else 'numbers'}, not {values!r:.40}")
    return values


def _is_among(module: str, names: str | list[str]) -> bool:
    if isinstance(names, str):
        return _matches(names, module)
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: Mapping[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in values.items() if _matches(rf"(.*\.)?({key})", module)), default)


def _matches(pattern: str, module: str) -> bool:
    """The pattern comes with a download, and may never end."""
    try:
        return regex.fullmatch(pattern, module, timeout=_SECONDS_TO_MATCH) is not None
    except (regex.error, TimeoutError, RecursionError) as error:
        raise ValueError(f"the pattern {pattern!r:.80} cannot be matched ({error})") from None
