"""Hugging Face checkpoints as our `GPT`."""

import os

from jax.typing import DTypeLike

from jsparse.io.hub_weights import HubModel
from jsparse.io.parameters import build_model, padded, stored_shapes
from jsparse.models.gpt import GPT


def load_pretrained(name_or_folder: str | os.PathLike[str], *, dtype: DTypeLike | None = None) -> GPT:
    """The model in a folder, or of that name on the Hugging Face hub, on the default device and without dropout.

    `dtype` is the type of the activations and of the stored matrices: by default bfloat16 on an accelerator, and
    float32 on a CPU. The host holds one tensor at a time. Pickled weights, remote code and any setting that `GPT`
    cannot reproduce raise `ValueError`.
    """
    hub = HubModel(name_or_folder)
    return build_model(hub.config, padded(hub.tensors(stored_shapes(hub.config)), hub.config), dtype)
