"""Sources are the files that a user's paths, globs and addresses name."""
