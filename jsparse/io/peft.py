"""A PEFT adapter in a folder or on the hub, and the model that it makes of its base.

Beside LoRA's pairs an adapter may hold whole tensors, rows of the embedding, and DoRA's magnitudes. Only the plain
pairs outside the tables stay apart. All else goes into the weights that they are added to.
"""

import dataclasses
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.data.tokenizers.hub_tokenizer import SETTINGS_FILES, TEMPLATE, read_json, read_settings
from jsparse.io.adapters import Adapted, Pair, merged
from jsparse.io.hub_model import ADAPTER_CONFIG, HubFiles
from jsparse.io.hub_names import Pieces, pieces_of, unwrapped, without_prefix
from jsparse.io.peft_config import PeftConfig
from jsparse.io.tensors import Safetensors, Tensors
from jsparse.models.families import FAMILIES

ADAPTER_WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
A, B, ROWS = "lora_A.weight", "lora_B.weight", "token_adapter.trainable_tokens_delta"
HEAD = "lm_head"

_PICKLE = "adapter_model.bin"
_TABLE_A, _TABLE_B, _MAGNITUDE = "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector"
_OF_A_PAIR = A, B, _TABLE_A, _TABLE_B, _MAGNITUDE
_KEY = re.compile(rf"(.+?)\.({'|'.join(map(re.escape, (*_OF_A_PAIR, ROWS)))}|[^.]+)")
_WRAPPING = re.compile(r"(\.token_adapter)?\.base_layer|\.modules_to_save|(?<=_vector)\.weight$")
_EMBEDDING, _HEAD = "tok_emb.weight", f"{HEAD}.weight"
_EXPERTS = ".experts."
_APART = "the two files do not belong together"


class _Module(NamedTuple):
    """What the adapter holds for one of the base's modules."""

    name: str
    """Its whole name in the model that the adapter was trained on."""
    keys: dict[str, str]
    """The file's key for each kind of tensor, such as `weight` or `lora_A.weight`."""

    @property
    def has_pair(self) -> bool:
        return any(kind in self.keys for kind in _OF_A_PAIR)


class _Change(NamedTuple):
    """What the adapter does to one of our parameters, in this order."""

    whole: dict[str, str]
    """The file's key for each of their tensors that is replaced."""
    rows: dict[int, np.ndarray]
    pairs: list[Pair]
    magnitudes: dict[range, np.ndarray]
    """The lengths to which DoRA brings these rows."""


class PeftAdapter(HubFiles):
    """An adapter's files. Its tensors are downloaded at once, since they say which model it makes."""

    def __init__(self, source: str) -> None:
        super().__init__(source)
        with self._named():
            self.settings = PeftConfig(read_json(self._need(ADAPTER_CONFIG, f"it has no {ADAPTER_CONFIG}")))
            absent = f"it has no {ADAPTER_WEIGHTS}, and a pickle such as {_PICKLE} is never loaded; save it again"
            weights = self._need(ADAPTER_WEIGHTS, f"{absent} with PEFT")
        self.file = Safetensors(weights, "fetch it again")

    def folder_with(self, file: str) -> Path | None:
        """Return the local folder of the adapter's `file`, or `None` if it has none."""
        with self._named():
            return self._folder if self._find(file) else None

    def tokenizer_settings(self) -> dict[str, bytes]:
        """Return its files with the chat template and the special tokens, which may come without a vocabulary."""
        with self._named():
            found = {file: self._find(file) for file in SETTINGS_FILES}
            template = read_settings(self._folder).chat_template
        files = {file: path.read_bytes() for file, path in found.items() if path}
        return files if template is None else {TEMPLATE: template.encode()} | files


class FittedAdapter:
    """An `adapter` on a base that is called `base_name`, and whose `model` is of that `family`.

    `config` is the model that results. It has the adapter's vocabulary, and its own head if PEFT would untie that.
    """

    def __init__(self, adapter: PeftAdapter, family: str, model: GPTConfig, base_name: str) -> None:
        self._name, self._file, self._settings = adapter.source, adapter.file, adapter.settings
        self._family, self._base_name, self._base_is_tied = family, base_name, model.weight_tying
        self._modules = _modules(adapter.file, family)
        self.adapts_towers = any(without_prefix(key.removeprefix(PREFIX), family) is None for key in adapter.file)
        self._adapts_experts = any(_EXPERTS in name for name in self._modules)
        self._tables = {name: _module_of(pieces_of(name, family, model).names[0]) for name in (_EMBEDDING, _HEAD)}
        tables = [self._modules[name] for name in self._tables.values() if name in self._modules]
        sizes = [self._file.shapes[table.keys["weight"]] for table in tables if "weight" in table.keys]
        apart = any(table.has_pair or self._settings.saves(table.name) for table in tables)
        apart |= ROWS in self._module(self._tables[_HEAD]).keys
        self.config = dataclasses.replace(
            model,
            vocab_size=next((shape[0] for shape in sizes if len(shape) == 2 and shape[0]), model.vocab_size),
            weight_tying=model.weight_tying and (self._settings.keeps_tying or not apart),
        )

    def applied(self, before: Tensors) -> Adapted:
        """Return the model, given the base's unpadded weights for `config`. Names and shapes are checked now."""
        pieces = {name: pieces_of(name, self._family, self.config) for name in before}
        try:
            self._check_all_have_a_place({theirs for name in before for theirs in pieces[name].names})
            changes = {name: self._change(name, pieces[name], before.shapes[name]) for name in before}
            if not any(any(change) for change in changes.values()):
                raise ValueError(f"{ADAPTER_WEIGHTS} holds nothing for the language model; save or fetch it again")
        except ValueError as error:
            raise ValueError(f"{self._name}: {error}") from None
        apart = {
            name: change.pairs
            for name, change in changes.items()
            if change.pairs and not change.magnitudes and not name.endswith(("_emb.weight", _HEAD))
        }
        changes |= {name: changes[name]._replace(pairs=[]) for name in apart}
        changed = {name: before.shapes[name] for name, change in changes.items() if any(change)}
        frozen = before.replaced(changed, lambda name: self._changed(before[name], pieces[name], changes[name]))
        return Adapted(frozen, apart, self._scale, frozenset(before.keys() - changed.keys()))

    @property
    def _scale(self) -> float:
        """The factor that all pairs share. That by which a pair's own differs goes into its `b`."""
        return self._settings.scale if self._settings.scale > 0 else 1.0

    def _module(self, name: str) -> _Module:
        """Return the module whose name is `name` without its prefix, which in a block is that of the other blocks."""
        if name in self._modules:
            return self._modules[name]
        others = (module.name.removesuffix(bare) for bare, module in self._modules.items() if _is_in_block(bare))
        return _Module(next(others, "") + name if name != self._tables[_HEAD] else name, {})

    def _check_all_have_a_place(self, tensors: set[str]) -> None:
        tensors |= {f"{self._tables[_HEAD]}.weight"}
        for name, module in self._modules.items():
            for kind, key in module.keys.items():
                tensor = f"{name}.{'weight' if kind in (*_OF_A_PAIR, ROWS) else kind}"
                if tensor not in tensors and not tensor.endswith(FAMILIES[self._family].buffers):
                    raise self._misfit(f"it holds {key.removeprefix(PREFIX)!r:.120}, for which that has no place")

    def _change(self, name: str, pieces: Pieces, shape: tuple[int, ...]) -> _Change:
        change = _Change({}, {}, [], {})
        bounds = itertools.pairwise([0, *pieces.starts, shape[0]])
        for (theirs, their_shape), rows in zip(pieces.shapes(shape).items(), bounds, strict=True):
            module, kind = self._module(_module_of(theirs)), theirs.rpartition(".")[2]
            own = module.keys.get(kind) or self._shared_table(name)
            if own is not None:
                change.whole[theirs] = self._checked(own, their_shape)
            elif self._settings.saves(module.name):
                raise _lacking(f"{module.name}.{kind}")
            if kind == "weight" and len(shape) == 2:
                self._add_pair(change, module, pieces, range(*rows), shape[1], in_block=name.startswith("blocks."))
                change.rows.update(self._rows(name, module, shape))
            elif kind == "weight" and (module.has_pair or ROWS in module.keys):
                raise ValueError(f"it adapts {module.name}, which is no matrix; merge the adapter with PEFT first")
        return change

    def _shared_table(self, name: str) -> str | None:
        """Return the key of the other tied table, if PEFT loads that into the weight which the two share."""
        if not self._base_is_tied or name not in self._tables:
            return None
        other = self._module(self._tables[_HEAD if name == _EMBEDDING else _EMBEDDING])
        return other.keys.get("weight") if self.config.weight_tying or not self._settings.saves(other.name) else None

    def _rows(self, name: str, module: _Module, shape: tuple[int, ...]) -> dict[int, np.ndarray]:
        """Return the rows that replace a table's. A tied head without any of its own takes the embedding's."""
        if name == _HEAD and self._base_is_tied and not (ROWS in module.keys or self._settings.saves(module.name)):
            module = self._module(self._tables[_EMBEDDING])
        if ROWS not in module.keys:
            if name == _EMBEDDING and self._settings.token_ids(module.name):
                raise _lacking(f"{module.name}.{ROWS}")
            return {}
        ids = self._settings.token_ids(module.name)
        if outside := [id_ for id_ in ids if id_ not in range(shape[0])]:
            raise self._misfit(f"it has a row for the token {outside[0]}, and that has {shape[0]:,} ids")
        return dict(zip(ids, self._read(module.keys[ROWS], (len(ids), shape[1])), strict=True))

    def _add_pair(
        self, change: _Change, module: _Module, pieces: Pieces, rows: range, columns: int, *, in_block: bool
    ) -> None:
        settings, keys = self._settings, module.keys
        is_target = settings.adapts(module.name)
        if not module.has_pair:
            # Transformers 5 fuses the experts, so there a target such as `gate_proj` reaches none of them.
            is_out_of_reach = _EXPERTS in module.name and not self._adapts_experts
            if is_target and in_block and not is_out_of_reach:
                raise _lacking(f"{module.name}.{A}")
            return
        if is_target is False and in_block:
            raise ValueError(f"it has a pair for {module.name}, which {ADAPTER_CONFIG} leaves out; {_APART}")
        is_table = _TABLE_A in keys or _TABLE_B in keys
        if settings.use_dora and is_table:
            raise ValueError("jsparse cannot reproduce use_dora on an embedding; merge the adapter with PEFT first")
        kinds = {_TABLE_A, _TABLE_B} if is_table else {A, B, _MAGNITUDE} if settings.use_dora else {A, B}
        if missing := kinds - keys.keys():
            raise _lacking(f"{module.name}.{min(missing)}")
        rank = settings.rank_of(module.name)
        if keys.keys() & set(_OF_A_PAIR) != kinds or self._file.shapes[keys[min(kinds)]][:1] != (rank,):
            raise ValueError(
                f"the tensors of {module.name} do not have the r or use_dora of {ADAPTER_CONFIG}; {_APART}"
            )
        ours = pieces._replace(transposed=False).joined  # A pair is never transposed, but its rows may go by head.
        if is_table:
            a, b = self._read(keys[_TABLE_B], (columns, rank)).T, self._read(keys[_TABLE_A], (rank, len(rows))).T
        else:
            a, b = self._read(keys[A], (rank, columns)), ours([self._read(keys[B], (len(rows), rank))])
        change.pairs.append(Pair(rows.start, a, b * (settings.scale_of(module.name) / self._scale)))
        if settings.use_dora:
            change.magnitudes[rows] = ours([self._read(keys[_MAGNITUDE], (len(rows),))])

    def _changed(self, tensor: np.ndarray, pieces: Pieces, change: _Change) -> np.ndarray:
        if change.whole:
            whole = pieces.split(tensor) | {theirs: self._file[key] for theirs, key in change.whole.items()}
            tensor = pieces.joined(list(whole.values()))
        if change.rows:
            tensor = tensor.astype(np.result_type(tensor.dtype, np.float32))
            tensor[list(change.rows)] = list(change.rows.values())
        if change.pairs:
            tensor = merged(tensor, change.pairs, self._scale)
        for rows, lengths in change.magnitudes.items():
            part = tensor[rows.start : rows.stop]
            part *= (lengths / np.linalg.norm(part, axis=1))[:, None]
        return tensor

    def _read(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        tensor = self._file[self._checked(key, shape)].astype(np.float32)
        if not np.isfinite(tensor).all():
            raise ValueError(f"{key.removeprefix(PREFIX)} is not finite; give an adapter that has not diverged")
        return tensor

    def _checked(self, key: str, shape: tuple[int, ...]) -> str:
        self._file.check_floats(key)
        if self._file.shapes[key] != shape:
            raise self._misfit(f"{key.removeprefix(PREFIX)} is {list(self._file.shapes[key])} and not {list(shape)}")
        return key

    def _misfit(self, cause: str) -> ValueError:
        return ValueError(
            f"it is not an adapter of {self._base_name}, as {cause}; give the model that it was trained on with `base`"
        )


def _modules(file: Safetensors, family: str) -> dict[str, _Module]:
    """Return the modules of the language model for which `file` has tensors, under their names without a prefix."""
    modules: dict[str, _Module] = {}
    for key in file:
        name = _WRAPPING.sub("", unwrapped(unwrapped(key).removeprefix(PREFIX)))
        found = _KEY.fullmatch(name)
        module, kind = found.groups() if found else (name, "")
        # Transformers builds every family's head under one name, though GPT-NeoX stores it under another.
        bare = without_prefix(f"{FAMILIES[family].layers[HEAD][0] if module == HEAD else module}.", family)
        if bare is not None and ".original_module." not in name:  # That is the base's own, which PEFT does not use.
            modules.setdefault(bare.removesuffix("."), _Module(module, {})).keys[kind] = key
    return modules


def _module_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def _is_in_block(module: str) -> bool:
    return any(part.isdigit() for part in module.split("."))


def _lacking(tensor: str) -> ValueError:
    return ValueError(
        f"{ADAPTER_WEIGHTS} lacks {tensor}, so it is damaged or is an adapter of another model; "
        "fetch it again, or give the model that it was trained on with `base`"
    )
