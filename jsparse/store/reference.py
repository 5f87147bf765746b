"""The file in which a preference run keeps the log-probabilities of its reference."""

import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsparse import migrations
from jsparse.atomic import atomic_write
from jsparse.io.delta import Base
from jsparse.store.folder import REFERENCE


class Reference(NamedTuple):
    log_probs: np.ndarray
    data_fingerprint: str
    dtype: str
    """The type of the activations that gave `log_probs`."""
    quantized: bool
    """Whether the weights that gave them were in 8 bits."""
    model: Base | None = None
    """The reference, if it is not the run's base, as when LoRA has gone on with its source's adapters."""
    int8: bool = False
    """Whether the 8 bits were integers."""

    @property
    def weight_format(self) -> str:
        if not self.quantized:
            return "plain"
        return "int8" if self.int8 else "fp8"


def write_reference(run: Path, reference: Reference) -> None:
    header = reference._asdict() | {"version": migrations.REFERENCE.version}
    log_probs, header["model"] = header.pop("log_probs"), reference.model and reference.model[:3]
    with atomic_write(run / REFERENCE) as file:
        np.savez(file, header=json.dumps(header), log_probs=log_probs)


def read_reference(run: Path, data_fingerprint: str) -> Reference:
    """Return the run's reference, which must be that for this data."""
    path = run / REFERENCE
    with migrations.reporting_damage(path, "copy it again, or start a new run", "is missing or damaged"):
        try:
            with zipfile.ZipFile(path) as archive:  # It checks each array against its checksum.
                text, log_probs = (
                    np.lib.format.read_array(archive.open(f"{name}.npy")) for name in ("header", "log_probs")
                )
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            raise ValueError(error) from None
        header = migrations.REFERENCE.upgraded(json.loads(text.item()), path)
        if header["data_fingerprint"] != data_fingerprint:
            raise ValueError("it is for other data")
        header["model"] = header["model"] and Base(*header["model"]).checked()
        return Reference(log_probs, **header)
