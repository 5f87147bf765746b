"""Chats become token ids through a model's template."""
