"""Records become token files, which are cached."""
