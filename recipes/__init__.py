"""Short variations on the two training scripts. Each holds only what differs, and is meant to be copied."""

import sys
from pathlib import Path

# When installed, this package is cogtune.recipes. A recipe still imports `trainer` and the training
# scripts by their plain names, so that a copy of the recipe works too.
if __name__ != "recipes":
    sys.path.append(str(Path(__file__).resolve().parent.parent))
