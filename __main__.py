"""`cogtune COMMAND ...` and `python -m cogtune COMMAND ...` run the scripts beside this file, as they are."""

import runpy
import sys
from pathlib import Path

SCRIPTS = {
    "prepare": "prepare.py",
    "minimal": "train_minimal.py",
    "lora": "train_cogvideox_lora.py",
    "fsdp": "train_full_fsdp.py",
    "sample": "sample.py",
    "export": "export.py",
    "benchmark": "benchmark.py",
}


def main() -> None:
    root = Path(__file__).resolve().parent
    recipes = {f"recipe {path.stem}": f"recipes/{path.name}" for path in sorted(root.glob("recipes/[!_]*.py"))}
    words = sys.argv[1:3] if sys.argv[1:2] == ["recipe"] else sys.argv[1:2]
    script = (SCRIPTS | recipes).get(" ".join(words))
    if not script:
        asked = words[-1:] in (["-h"], ["--help"])
        usage = "usage: cogtune COMMAND [--help] [flags]\ncommands, each with the file that the manual calls it by:"
        usage += "".join(f"\n  {command:20}{file}" for command, file in (SCRIPTS | recipes).items())
        print(usage, file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    sys.path.insert(0, str(root))  # for its imports of `common` and `trainer`
    del sys.argv[1 : 1 + len(words)]
    runpy.run_path(str(root / script), run_name="__main__")


if __name__ == "__main__":
    main()
