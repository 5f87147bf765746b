"""Readers turn a file into rows."""
