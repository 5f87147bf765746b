"""`jsparse info`."""

import collections
import dataclasses
import importlib.metadata
import json
import platform

import jsparse
from jsparse.data.downloads import cache_folder
from jsparse.printable import printable

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tiktoken", "tokenizers")


@dataclasses.dataclass(frozen=True)
class Options:
    """Show versions, devices and the back ends in use."""

    json: bool = False
    """Print one JSON object."""


def run(options: Options) -> None:
    import jax
    import jax.numpy as jnp

    from jsparse.kernels import dispatch
    from jsparse.models.attention import widest_fused_head
    from jsparse.models.gpt import default_dtype
    from jsparse.ops.attention import SIZES

    dtype = jnp.dtype(default_dtype())
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    attention = f"cudnn, for heads of 8, 16, ... {widest_fused_head()} features" if dispatch.on_nvidia() else "xla"
    if dispatch.on_hopper():
        attention = f"mosaic, for heads of {' or '.join(map(str, SIZES))} features; else {attention}"
    facts = {
        "jsparse": jsparse.__version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in _PACKAGES},
        "platform": jax.default_backend(),
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "dtype": dtype.name,
        "kernels": dispatch.resolve(None, dtype),
        "attention": attention,
        "cache": str(cache_folder()),
    }
    print(json.dumps(facts) if options.json else printable("\n".join(f"{k:<18}{v}" for k, v in facts.items())))
