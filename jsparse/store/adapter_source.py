"""A PEFT adapter as the source of a model. Opening it opens its base too, since only that describes the model."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsparse.data.tokenizers.loading import load_tokenizer
from jsparse.io.adapters import Adapted
from jsparse.io.delta import Base
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_model import ADAPTER_CONFIG, with_commit
from jsparse.io.peft import FittedAdapter, PeftAdapter
from jsparse.io.tensors import Tensors
from jsparse.store import bases, carried_tokenizer
from jsparse.store.folder import absolute_source
from jsparse.store.model_source import ModelSource
from jsparse.store.sources import is_adapter, open_base, open_source


class AdapterSource(ModelSource):
    """`base` replaces the base that the adapter names. If jsparse wrote the adapter, the base's weights are checked."""

    kind = "adapter"
    is_pretrained = True

    def __init__(self, name: str, base: str | None) -> None:
        super().__init__(name)
        self._adapter = PeftAdapter(name)
        folder = self._adapter.folder_with(bases.BASE_FILE)
        self._on_record = None if folder is None else bases.read_base(folder)
        try:
            self._base = self._open_base(base or self._named_base())
            model = self._base.described_model()
            family = model.model_type or hub_settings(model)["model_type"]
        except ValueError as error:
            raise ValueError(f"{self} needs its base, which `base` can point to ({error})") from None
        self._fitted = FittedAdapter(self._adapter, family, model, self._base.name)
        self.model, self.lora_rank = self._fitted.config, self._adapter.settings.rank

    @functools.cached_property
    def own_tokenizer(self) -> str | None:
        if folder := self._adapter.tokenizer_folder():
            return folder
        of_base, settings = self._base.own_tokenizer, self._adapter.tokenizer_settings()
        if of_base is None or not settings:
            return of_base
        return carried_tokenizer.in_cache(load_tokenizer(of_base).hub_files() | settings)

    @functools.cached_property
    def generation(self) -> Mapping[str, Any]:
        return {**self._base.generation, **self._adapter.generation()}

    def own_weights(self) -> Tensors:
        return self.adapted().merged()

    def adapted(self) -> Adapted:
        return self._adapted

    def _notes(self) -> list[str]:
        if not self._fitted.adapts_towers:
            return []
        return [f"{self} adapts a vision or audio tower too, and only what it does to the language model is taken"]

    def with_base(self, base: str) -> ModelSource:
        return self if base == self._base.name else AdapterSource(self.name, base)

    def tuned_from(self) -> Base:
        if self._on_record is None:
            return self._base_as_found
        return self._on_record._replace(name=with_commit(self._base.name))

    def as_base(self) -> Base:
        """A run that begins from an adapter shares its base, and so does not need the adapter again."""
        return self.tuned_from()

    @functools.cached_property
    def _adapted(self) -> Adapted:
        config = self.described_model()
        adapted = self._fitted.applied(self._base.unpadded_weights(config))
        if self._on_record is not None:
            try:
                open_base(self.tuned_from())
            except ValueError as error:
                raise ValueError(
                    f"{self}: {error}, or delete the adapter's {bases.BASE_FILE} to use it on any model"
                ) from None
        return adapted

    @functools.cached_property
    def _base_as_found(self) -> Base:
        return self._base.as_base()

    def _named_base(self) -> str:
        settings = self._adapter.settings
        if not settings.base:
            raise ValueError(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
        name = settings.base
        if self._on_record is not None:
            name = bases.locate(self._on_record._replace(name=name), self.path).name
        name = absolute_source(name)
        return f"{name}@{settings.revision}" if settings.revision and not Path(name).is_absolute() else name

    def _open_base(self, name: str) -> ModelSource:
        if is_adapter(name):
            raise ValueError(f"{name} is an adapter itself")
        source = open_source(name)
        if source.kind == "delta":
            raise ValueError(f"{name} is a delta")
        if source.kind == "run" and self._on_record is not None:
            return open_source(name, step=self._on_record.step)
        return source
