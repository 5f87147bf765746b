"""Which back end runs an operation, and with which tiles."""

import functools
import importlib
import json
import os
import re
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, get_args

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsparse.implementations import Implementation

TABLES = Path(__file__).parent / "tiles"


def target() -> tuple[str, str]:
    """Return the platform (`cpu`, `gpu`, `tpu`) and the kind of the device that the code being traced will run on."""
    device: Any = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    return device.platform, device.device_kind


def interpreted() -> bool:
    """Tell whether kernels run in Pallas's interpreter, one program after another, as they do off a GPU."""
    return target()[0] != "gpu"


def on_nvidia() -> bool:
    """Tell whether the target runs Triton kernels and cuDNN, which need the Ampere generation or a later one."""
    capability = _capability()
    if 0 < capability < 8:
        _warn_once(f"The {target()[1]} is too old for Triton and cuDNN attention, so jsparse uses slower XLA kernels.")
    return capability >= 8


def on_hopper() -> bool:
    """Tell whether the target runs the Mosaic kernels. Neither earlier nor later generations have wgmma."""
    return int(_capability()) == 9


def kernel_backends() -> list[str]:
    """List the back ends beside XLA that the target runs without an interpreter."""
    runs = {"triton": on_nvidia() and has_triton(), "mosaic": on_hopper()}
    return [name for name in runs if runs[name]]


def has_fp8() -> bool:
    """Tell whether the target multiplies 8-bit floats itself, as cards do from the Ada generation on."""
    return _capability() >= 8.9


def resolve(implementation: str | None, dtype: DTypeLike = "float32") -> str:
    """Choose a back end that has every operation. A named one is never replaced.

    `None` picks the best for `dtype`. So does `"mosaic"`, which has only some operations; `choice.py` picks those.
    """
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(f"implementation must be None or one of {get_args(Implementation)}, not {implementation!r}")
    if implementation == "mosaic" and not interpreted() and not on_hopper():
        raise ValueError(f"implementation 'mosaic' needs a Hopper card (H100, H200), not {target()[1]}; leave it out")
    if implementation == "triton" and not interpreted() and 0 < _capability() < 8:
        raise ValueError(f"implementation 'triton' needs an Ampere card or later, not {target()[1]}; leave it out")
    if implementation is None or implementation == "mosaic":
        return "triton" if np.dtype(dtype).itemsize <= 4 and on_nvidia() and has_triton() else "xla"
    return implementation


def resolve_dense(implementation: str | None, x: Array) -> str:
    """Choose a back end for a dense operation on `x`.

    XLA cannot cut a kernel among devices, and would gather its operands.
    """
    return "xla" if implementation is None and partitioned(x) else resolve(implementation, x.dtype)


def partitioned(x: Array) -> bool:
    """Tell whether `x` may lie on several devices, outside `shard_map`."""
    meshes = jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh()
    return any(size > 1 and axis not in mesh.manual_axes for mesh in meshes for axis, size in mesh.shape.items())


def limit_programs(tiles: dict[str, Any]) -> dict[str, Any]:
    """Limit Mosaic's `tiles` to as many programs as the target has cores, which differ among the cards of one name."""
    cores = getattr(_local_target(), "core_count", None)
    return tiles | {"programs": min(tiles["programs"], cores)} if cores else tiles


@functools.cache
def has_triton() -> bool:
    try:
        importlib.import_module("jax.experimental.pallas.triton")
    except ImportError:
        _warn_once("This JAX has no Pallas Triton back end, so jsparse uses slower XLA kernels for most operations.")
        return False
    return True


def backend(operation: str, implementation: str | None) -> ModuleType:
    """Return the kernels of `operation` in the back end that `resolve` picks."""
    return kernel_module(resolve(implementation), operation)


def kernel_module(name: str, operation: str) -> ModuleType:
    """Import `kernels/NAME/OPERATION.py`. Each back end gives its functions the same signatures."""
    return importlib.import_module(f"jsparse.kernels.{name}.{operation}")


def tiles(operation: str) -> dict[str, Any]:
    """Read the target's settings from `tiles/OPERATION.json`: the defaults, overlaid by each card named in its kind."""
    table, kind = _table(operation), target()[1]
    return table["default"] | {key: value for card in table if card in kind for key, value in table[card].items()}


def card_name(card: str | None) -> str:
    """Return the name under which a tuner files the target's settings: `card`, or by default its whole kind."""
    kind = target()[1]
    if card and card not in kind:
        raise ValueError(f"`card` {card} is no part of this device's kind, {kind!r}, so it would never be read")
    return card or kind


def save_tiles(path: Path, card: str, settings: dict[str, Any]) -> None:
    """Update one card's entry in a table. What is traced next uses it."""
    table = json.loads(path.read_text())
    table[card] = table.get(card, {}) | settings
    text = json.dumps(table, indent=2)
    path.write_text(re.sub(r"\[[^][]*\]|\{[^][{}]*\}", lambda row: json.dumps(json.loads(row[0])), text) + "\n")
    _table.cache_clear()


def compiler_options(platform: str, *, tuned: bool = True) -> dict[str, Any]:
    """Return options for `jax.jit`.

    Unless `tuned`, XLA times no kernels, which in a short run costs more than it saves.
    """
    if platform == "cpu":  # These save memory: XLA would start work early, and copy Adam's moments.
        return {
            "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
            "xla_cpu_copy_insertion_use_region_analysis": True,
        }
    # cuBLAS is faster than XLA's own matmuls, and takes less time to compile.
    options = {"xla_gpu_enable_triton_gemm": False} | ({} if tuned else {"xla_gpu_autotune_level": 0})
    return options if platform == "gpu" else {}


@functools.cache
def _table(operation: str) -> dict[str, dict[str, Any]]:
    return json.loads((TABLES / f"{operation}.json").read_text())


def _local_target() -> Any:
    """Return a device of the target's kind, or `None` if that is only lowered for."""
    return next((device for device in jax.local_devices() if device.device_kind == target()[1]), None)


def _capability() -> float:
    """Return the compute capability to go by. `$JSPARSE_COMPUTE_CAPABILITY` makes a card take an older one's paths."""
    given = os.environ.get("JSPARSE_COMPUTE_CAPABILITY")
    if given and not re.fullmatch(r"[1-9]\d?\.\d", given):
        raise ValueError(f"JSPARSE_COMPUTE_CAPABILITY is {given!r}; set it to a version such as 8.6, or unset it")
    return min(_own_capability(), float(given or "inf"))


def _own_capability() -> float:
    """Return the target's CUDA compute capability, or 0. A card that is only lowered for is judged by its name."""
    platform, kind = target()
    if platform != "gpu":
        return 0
    device = _local_target()
    if device is not None:
        return float(device.compute_capability) if device.compute_capability[0].isdigit() else 0
    if not kind.startswith("NVIDIA"):
        return 0
    return 9 if re.search(r"\bG?H\d", kind) else 8


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
