"""Meshes and the Megatron partition."""
