"""The vocabularies of tiktoken's encodings."""

import json
import os
from typing import Any

import tiktoken
import tiktoken.registry
from tiktoken_ext.openai_public import ENDOFTEXT, r50k_pat_str

from jsparse.data import downloads
from jsparse.data.tokenizers.hub_tokenizer import ranks_of

GPT2_FILE = "gpt2/vocab.json"
GPT2_SHA256 = "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783"
GPT2_URL = "https://openaipublic.blob.core.windows.net/gpt-2/encodings/main/encoder.json"
GPT2_PATTERN = r50k_pat_str
HUB_URL = "https://huggingface.co"


def gpt2_definition() -> dict[str, Any]:
    """Arguments of `tiktoken.Encoding`: from `$JSPARSE_DATA_DIR`, the cache, OpenAI, or the model hub."""
    hub = (os.environ.get("HF_ENDPOINT") or HUB_URL).rstrip("/")
    urls = GPT2_URL, f"{hub}/openai-community/gpt2/resolve/main/vocab.json"
    local = downloads.local_copy(GPT2_FILE)
    content = local.read_bytes() if local else downloads.fetch(GPT2_FILE, GPT2_SHA256, urls)
    try:
        ids = json.loads(content)
        special = {ENDOFTEXT: ids.pop(ENDOFTEXT)}
        # GPT-2 numbers its tokens in the order of their merges, so the list of merges adds nothing.
        ranks = ranks_of(ids)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{local} is not GPT-2's vocabulary; copy it again from openai-community/gpt2") from None
    return {"pat_str": GPT2_PATTERN, "mergeable_ranks": ranks, "special_tokens": special}


def definition(name: str) -> dict[str, Any]:
    """Arguments of `tiktoken.Encoding` for one of `tiktoken.list_encoding_names()`."""
    downloads.check_online()  # tiktoken's loader cannot be held to its cache.
    tiktoken.list_encoding_names()  # Fills the table of constructors.
    try:
        arguments = (tiktoken.registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (ValueError, OSError) as error:
        raise downloads.Unavailable(str(error)) from error
    return {key: arguments[key] for key in ("pat_str", "mergeable_ranks", "special_tokens")}
