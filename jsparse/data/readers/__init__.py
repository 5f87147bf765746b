"""Readers turn a file into records and documents."""
