"""Text readers, tokenizers, token files and batches."""
