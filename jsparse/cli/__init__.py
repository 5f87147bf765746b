"""The command line: flags and output only."""
