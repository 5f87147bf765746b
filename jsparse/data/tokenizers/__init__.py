"""Tokenizers: bytes, tiktoken's encodings and Hugging Face's files."""
