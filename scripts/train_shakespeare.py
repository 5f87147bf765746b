"""Train a GPT on Tiny Shakespeare, dense and chunk-sparse, and compare the runs. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Runs from a checkout that is not installed, too.

from jsparse.cli.shakespeare import main

if __name__ == "__main__":
    main()
