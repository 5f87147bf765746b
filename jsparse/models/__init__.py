"""The GPT and the MLP."""
