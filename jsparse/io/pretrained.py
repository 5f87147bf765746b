"""Hugging Face checkpoints as our `GPT`."""

import os

from jax.typing import DTypeLike

from jsparse.io.hub_weights import HubModel
from jsparse.io.parameters import build_model, padded, stored_shapes
from jsparse.models.gpt import GPT


def load_pretrained(name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> GPT:
    """The model in a folder, or of that name on the Hugging Face hub, on the default device and without dropout.

    By default the parameters are float32, so that small updates are not lost, and the activations are bfloat16 on an
    accelerator. `dtype` is the type of both the activations and the matrices. The host holds one tensor at a time.
    Pickled weights, remote code and any setting that `GPT` cannot reproduce raise `ValueError`.
    """
    hub = HubModel(name_or_folder)
    weights = padded(hub.tensors(stored_shapes(hub.config)), hub.config)
    return build_model(hub.config, weights, dtype, matrix_dtype="float32" if dtype is None else dtype)
