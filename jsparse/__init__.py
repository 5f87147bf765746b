"""Sparse training in JAX that saves time and memory.

The names below are the public interface. Each is imported on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsparse.api import plan, prune, train, tune
    from jsparse.chunks.gradient import chunk_layout, sparse_value_and_grad
    from jsparse.chunks.layer import ChunkLinear
    from jsparse.chunks.layout import ChunkLayout, Compact, Selection
    from jsparse.chunks.products import chunk_linear
    from jsparse.chunks.selection import Policy, Selector
    from jsparse.chunks.sparsify import sparsify
    from jsparse.config.model import GPTConfig
    from jsparse.csr.block_layer import BlockSparseLinear
    from jsparse.csr.block_pattern import BlockPattern, blocks_from_scipy
    from jsparse.csr.block_products import block_linear
    from jsparse.csr.files import load_csr, save_csr
    from jsparse.csr.layer import CSRLinear
    from jsparse.csr.pattern import CSRPattern, csr_from_coordinates, csr_from_scipy
    from jsparse.csr.products import csr_linear, sddmm, spmm
    from jsparse.csr.regrow import prune_and_regrow
    from jsparse.data.texts import read_documents
    from jsparse.io.nfv1 import read_nfv1, write_nfv1
    from jsparse.io.pretrained import load_pretrained
    from jsparse.models.gpt import GPT
    from jsparse.models.mlp import MLP
    from jsparse.optim.adam import apply_sparse_updates, chunked_adam
    from jsparse.optim.chunked import chunked
    from jsparse.parallel.megatron import megatron_mlp
    from jsparse.runs.language_model import LanguageModel, load
    from jsparse.runs.result import Plan, PrunedRun, Run

__version__ = "0.1.0"

_PUBLIC = {
    "api": ["plan", "prune", "train", "tune"],
    "runs.result": ["Plan", "PrunedRun", "Run"],
    "data.texts": ["read_documents"],
    "csr.files": ["load_csr", "save_csr"],
    "io.nfv1": ["read_nfv1", "write_nfv1"],
    "io.pretrained": ["load_pretrained"],
    "chunks.gradient": ["chunk_layout", "sparse_value_and_grad"],
    "csr.block_layer": ["BlockSparseLinear"],
    "csr.block_pattern": ["BlockPattern", "blocks_from_scipy"],
    "csr.block_products": ["block_linear"],
    "csr.layer": ["CSRLinear"],
    "chunks.layer": ["ChunkLinear"],
    "csr.regrow": ["prune_and_regrow"],
    "chunks.layout": ["ChunkLayout", "Compact", "Selection"],
    "csr.pattern": ["CSRPattern", "csr_from_coordinates", "csr_from_scipy"],
    "config.model": ["GPTConfig"],
    "models.gpt": ["GPT"],
    "models.mlp": ["MLP"],
    "chunks.products": ["chunk_linear"],
    "csr.products": ["csr_linear", "sddmm", "spmm"],
    "optim.adam": ["apply_sparse_updates", "chunked_adam"],
    "optim.chunked": ["chunked"],
    "chunks.selection": ["Policy", "Selector"],
    "chunks.sparsify": ["sparsify"],
    "parallel.megatron": ["megatron_mlp"],
    "runs.language_model": ["LanguageModel", "load"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'jsparse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jsparse.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
