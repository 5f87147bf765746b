"""A run, from its settings and its plan to its loop and that loop's hooks."""
