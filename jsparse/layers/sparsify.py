"""Turning the `nnx.Linear` layers of any model into `ChunkLinear`."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import jax.numpy as jnp
from flax import nnx

from jsparse.layers.linear import ChunkLinear, transposed
from jsparse.names import dotted

Model = TypeVar("Model")
Path = tuple[Any, ...]

_DEFAULTS = inspect.signature(nnx.Linear.__init__).parameters
_MATMUL_OPTIONS = "precision", "dot_general", "promote_dtype", "preferred_element_type"


def sparsify(model: Model, where: Callable[..., bool] | None = None) -> Model:
    """Turn the `nnx.Linear` layers of `model` into `ChunkLinear` with the same outputs, in place, and return `model`.

    A layer's `kernel` `[in, out]` becomes its `weight` `[out, in]`, so build the optimizer afterwards. A layer that
    `ChunkLinear` cannot replace, such as one with a tied kernel, stays as it is; if `where` picks it, that is an error.

    Args:
        model: an NNX module, which may be abstract or itself an `nnx.Linear`.
        where: picks layers, as `where(path, layer)` or `where(path)`. `path` is a dotted name such as `blocks.0.up`.
    """
    if not isinstance(model, nnx.Module):
        raise ValueError(f"`model` must be an nnx.Module, not {type(model).__name__}; nnx.merge makes one of a state")
    modules, picks = dict(nnx.iter_modules(model)), _predicate(where)
    shared = {path for paths in nnx.find_duplicates(model) for path in paths}
    wrappers = [path for path, module in modules.items() if isinstance(module, nnx.SpectralNorm | nnx.WeightNorm)]
    layers, obstacles = [], []
    for path, layer in modules.items():
        name = dotted(*path)
        if isinstance(layer, nnx.Linear) and picks(name, layer):
            obstacle = _obstacle(layer, path, shared, wrappers)
            if obstacle:
                obstacles.append(f"{name or 'the layer'} cannot become a ChunkLinear, as {obstacle}")
            else:
                layers.append(layer)
    if obstacles and where is not None:
        raise ValueError(f"{obstacles[0]}; leave it out with `where`")
    if obstacles and not layers and not any(isinstance(module, ChunkLinear) for module in modules.values()):
        raise ValueError(f"{obstacles[0]}, and no other layer can; change that, or train the model densely")
    for layer in layers:
        _convert(layer)
    return model


def _predicate(where: Callable[..., bool] | None) -> Callable[[str, nnx.Linear], bool]:
    if where is None:
        return lambda path, layer: True
    if not callable(where) or isinstance(where, type):
        raise ValueError(f"`where` must be a function such as `lambda path, layer: path != 'head'`, not {where!r}")
    return (lambda path, _: where(path)) if len(inspect.signature(where).parameters) == 1 else where


def _obstacle(layer: nnx.Linear, path: Path, shared: Collection[Path], wrappers: Collection[Path]) -> str | None:
    """Say why a `ChunkLinear` in the place of `layer` would compute something else, or could not train."""
    kind = type(layer)
    if kind.__call__ is not nnx.Linear.__call__ or set(dir(kind)) - set(dir(nnx.Linear)):
        return f"{kind.__name__} has methods of its own"
    for option in _MATMUL_OPTIONS:
        if getattr(layer, option) is not _DEFAULTS[option].default:
            return f"it sets `{option}`"
    if not all(isinstance(param, nnx.Param) for param in (layer.kernel, layer.bias) if param is not None):
        return "its kernel or bias is no nnx.Param"
    if len(layer.kernel.shape) != 2:
        return "it is a stack of layers made by nnx.vmap or nnx.scan"
    if not jnp.issubdtype(layer.kernel.dtype, jnp.floating):
        return f"its kernel holds {layer.kernel.dtype}"
    if (*path, "kernel") in shared or (*path, "bias") in shared:
        return "its kernel or bias is tied to another parameter"
    if any(path[: len(wrapper)] == wrapper for wrapper in wrappers):
        return "SpectralNorm or WeightNorm rewrites its kernel"
    return None


def _convert(layer: Any) -> None:
    """Change the object itself, so that every container and closure that holds it follows."""
    layer.weight = transposed(layer.kernel)
    for name in ("kernel", *_MATMUL_OPTIONS):
        delattr(layer, name)
    layer.__class__ = ChunkLinear
    layer.promotes = True
