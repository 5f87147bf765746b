"""Sparse training in JAX that saves time and memory.

The names below are the public interface. Each is imported on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jsparse.api import plan, prune, train, tune
    from jsparse.chunks.layout import ChunkLayout, Compact, Selection
    from jsparse.chunks.matmul import chunk_linear
    from jsparse.chunks.selection import Policy, Selector
    from jsparse.config.model import GPTConfig
    from jsparse.data.dataset import read_documents
    from jsparse.inference.language_model import LanguageModel, load, load_pretrained
    from jsparse.io.nfv1 import read_nfv1, write_nfv1
    from jsparse.layers.chunks import chunk_layout, sparse_value_and_grad
    from jsparse.layers.linear import ChunkLinear
    from jsparse.layers.sparsify import sparsify
    from jsparse.models.gpt import GPT
    from jsparse.models.mlp import MLP
    from jsparse.optim.adam import apply_sparse_updates, chunked_adam
    from jsparse.optim.chunked import chunked
    from jsparse.parallel.megatron import megatron_mlp
    from jsparse.runs.result import Plan, PrunedRun, Run
    from jsparse.sparse.block_layer import BlockSparseLinear
    from jsparse.sparse.block_matmul import block_linear
    from jsparse.sparse.block_pattern import BlockPattern, blocks_from_scipy
    from jsparse.sparse.files import load_csr, save_csr
    from jsparse.sparse.layer import CSRLinear
    from jsparse.sparse.matmul import csr_linear, sddmm, spmm
    from jsparse.sparse.pattern import CSRPattern, csr_from_coordinates, csr_from_scipy
    from jsparse.sparse.regrow import prune_and_regrow

__version__ = "0.1.0"

_PUBLIC = {
    "api": ["plan", "prune", "train", "tune"],
    "runs.result": ["Plan", "PrunedRun", "Run"],
    "data.dataset": ["read_documents"],
    "sparse.files": ["load_csr", "save_csr"],
    "io.nfv1": ["read_nfv1", "write_nfv1"],
    "layers.chunks": ["chunk_layout", "sparse_value_and_grad"],
    "sparse.block_layer": ["BlockSparseLinear"],
    "sparse.block_pattern": ["BlockPattern", "blocks_from_scipy"],
    "sparse.block_matmul": ["block_linear"],
    "sparse.layer": ["CSRLinear"],
    "layers.linear": ["ChunkLinear"],
    "sparse.regrow": ["prune_and_regrow"],
    "chunks.layout": ["ChunkLayout", "Compact", "Selection"],
    "sparse.pattern": ["CSRPattern", "csr_from_coordinates", "csr_from_scipy"],
    "config.model": ["GPTConfig"],
    "models.gpt": ["GPT"],
    "models.mlp": ["MLP"],
    "chunks.matmul": ["chunk_linear"],
    "sparse.matmul": ["csr_linear", "sddmm", "spmm"],
    "optim.adam": ["apply_sparse_updates", "chunked_adam"],
    "optim.chunked": ["chunked"],
    "chunks.selection": ["Policy", "Selector"],
    "layers.sparsify": ["sparsify"],
    "parallel.megatron": ["megatron_mlp"],
    "inference.language_model": ["LanguageModel", "load", "load_pretrained"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'jsparse' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jsparse.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
