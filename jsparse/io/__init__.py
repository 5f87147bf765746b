"""Weights in files: Hugging Face folders, safetensors, deltas and `.nfv1`."""
