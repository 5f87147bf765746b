"""Finding the vision tower that a model was published with, so that its export serves where its base did."""

import dataclasses

from jsparse.io.delta import Base
from jsparse.io.hub_towers import Towers
from jsparse.models.families import FAMILIES
from jsparse.printable import Log
from jsparse.store import bases
from jsparse.store.model_source import FREE_SETTINGS, ModelSource
from jsparse.store.sources import HubSource, open_source


def towers_of(source: ModelSource, base: Base | None, log: Log) -> Towers | None:
    """Return the towers of `source`, or those of the first model that it was tuned from. A run does not hold them."""
    config = source.described_model()
    if config.model_type not in FAMILIES or FAMILIES[config.model_type].wrapper is None:
        return None
    if isinstance(source, HubSource):
        return source.towers()
    if base is None:
        return None
    name = list(bases.lineage(base))[-1].name
    try:
        first = open_source(name)
        if not isinstance(first, HubSource):
            return None
        free = {setting: getattr(config, setting) for setting in (*FREE_SETTINGS, "vocab_size")}
        if dataclasses.replace(first.described_model(), **free) != config:
            raise ValueError("it is another model by now")
        return first.towers()
    except (ValueError, OSError) as error:
        log(f"the export holds the language model alone, without any vision tower of {name}, since {error}")
        return None
