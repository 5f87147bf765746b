"""Check Megatron's MLP on real shards. See `--help`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Runs from a checkout that is not installed, too.

from jsparse.cli.megatron import main

if __name__ == "__main__":
    main()
