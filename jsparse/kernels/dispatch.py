"""Which back end runs an operation, and with which tiles."""

import functools
import importlib
import importlib.resources
import json
import warnings
from types import ModuleType
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax.typing import DTypeLike

Implementation = Literal["xla", "triton"]


def target() -> tuple[str, str]:
    """Platform (`cpu`, `gpu`, `tpu`) and kind of the device that the code being traced will run on."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device.platform, device.device_kind


def on_nvidia() -> bool:
    """Whether the target runs Triton kernels and cuDNN, which need the Ampere generation or a later one."""
    platform, kind = target()
    if platform != "gpu" or not kind.startswith(("NVIDIA", "Tesla")):
        return False
    capabilities = [float(d.compute_capability) for d in jax.local_devices() if d.device_kind == kind]
    return all(capability >= 8 for capability in capabilities)


def resolve(implementation: str | None, dtype: DTypeLike = "float32") -> str:
    """The back end for `implementation`. `None` picks the best for `dtype`, and a named one is never replaced."""
    if implementation is None:
        return "triton" if np.dtype(dtype).itemsize <= 4 and on_nvidia() and _has_triton() else "xla"
    if implementation not in get_args(Implementation):
        raise ValueError(f"implementation must be None or one of {get_args(Implementation)}, not {implementation!r}")
    return implementation


def backend(operation: str, implementation: str | None) -> ModuleType:
    """The module `kernels/BACK_END/operation.py`. Each back end gives its functions the same signatures."""
    return importlib.import_module(f"jsparse.kernels.{resolve(implementation)}.{operation}")


def tiles(operation: str) -> dict[str, Any]:
    """Settings for the target from `tiles/operation.json`: its defaults, overlaid by each card named in the kind."""
    table, kind = _table(operation), target()[1]
    return table["default"] | {key: value for card in table if card in kind for key, value in table[card].items()}


@functools.cache
def _table(operation: str) -> dict[str, dict[str, Any]]:
    return json.loads((importlib.resources.files("jsparse.kernels") / "tiles" / f"{operation}.json").read_text())


@functools.cache
def _has_triton() -> bool:
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        warnings.warn("This JAX has no Pallas Triton back end, so jsparse uses its slower XLA kernels.", stacklevel=2)
        return False
    return True
