"""`cogtune COMMAND ...` and `python -m cogtune COMMAND ...` run the scripts beside this file, as they are."""

import runpy
import sys
from pathlib import Path

SCRIPTS = {
    "lora": "train_cogvideox_lora.py",
    "fsdp": "train_full_fsdp.py",
    "sample": "sample.py",
    "export": "export.py",
    "benchmark": "benchmark.py",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else ""
    if command not in SCRIPTS:
        asked = command in ("-h", "--help")
        print(f"usage: cogtune {'|'.join(SCRIPTS)} [--help] [flags]", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    script = Path(__file__).resolve().with_name(SCRIPTS[command])
    sys.path.insert(0, str(script.parent))  # for its `from common import ...`
    del sys.argv[1]
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
