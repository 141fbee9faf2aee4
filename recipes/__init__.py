"""Short variations on the two training scripts. Each holds only what differs, and is meant to be copied."""

import sys
from pathlib import Path

if __name__ != "recipes":  # installed, as cogtune.recipes: they import `trainer` and the scripts as a copy of one would
    sys.path.append(str(Path(__file__).resolve().parent.parent))
