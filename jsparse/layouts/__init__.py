"""Plain pytrees that say which weights exist or train."""
