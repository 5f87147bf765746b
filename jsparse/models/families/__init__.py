"""The Hugging Face model families that the one decoder reproduces. This needs no JAX."""

from jsparse.models.families import gpt2, llama

FAMILIES = {family.model_type: family for family in (gpt2.FAMILY, llama.FAMILY)}
"""A model that several of them can hold is exported as the first, unless it was loaded as another."""
