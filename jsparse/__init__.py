"""Sparse training in JAX that saves time and memory.

The names below are the public interface. Each is imported on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsparse.data.documents import read_documents
    from jsparse.formats.csr import load_csr, save_csr
    from jsparse.formats.nfv1 import read_nfv1, write_nfv1
    from jsparse.formats.pretrained import load_pretrained
    from jsparse.layers.compact import chunk_layout, sparse_value_and_grad
    from jsparse.layers.csr_linear import CSRLinear
    from jsparse.layers.linear import ChunkLinear
    from jsparse.layers.regrow import prune_and_regrow
    from jsparse.layouts.chunks import ChunkLayout, Compact, Selection
    from jsparse.layouts.csr import CSRPattern, csr_from_coordinates, csr_from_scipy
    from jsparse.models.config import GPTConfig
    from jsparse.models.gpt import GPT
    from jsparse.models.mlp import MLP
    from jsparse.ops.chunk_linear import chunk_linear
    from jsparse.ops.csr import csr_linear, sddmm, spmm
    from jsparse.optim.adam import apply_sparse_updates, chunked_adam
    from jsparse.optim.selection import Selector
    from jsparse.parallel.megatron import megatron_mlp

__version__ = "0.1.0"

_PUBLIC = {
    "data.documents": ["read_documents"],
    "formats.csr": ["load_csr", "save_csr"],
    "formats.nfv1": ["read_nfv1", "write_nfv1"],
    "formats.pretrained": ["load_pretrained"],
    "layers.compact": ["chunk_layout", "sparse_value_and_grad"],
    "layers.csr_linear": ["CSRLinear"],
    "layers.linear": ["ChunkLinear"],
    "layers.regrow": ["prune_and_regrow"],
    "layouts.chunks": ["ChunkLayout", "Compact", "Selection"],
    "layouts.csr": ["CSRPattern", "csr_from_coordinates", "csr_from_scipy"],
    "models.config": ["GPTConfig"],
    "models.gpt": ["GPT"],
    "models.mlp": ["MLP"],
    "ops.chunk_linear": ["chunk_linear"],
    "ops.csr": ["csr_linear", "sddmm", "spmm"],
    "optim.adam": ["apply_sparse_updates", "chunked_adam"],
    "optim.selection": ["Selector"],
    "parallel.megatron": ["megatron_mlp"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'jsparse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jsparse.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
