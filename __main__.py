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
    commands = dict(SCRIPTS)
    for path in sorted(root.glob("recipes/[!_]*.py")):
        commands[f"recipe {path.stem}"] = f"recipes/{path.name}"

    sys.path.insert(0, str(root))  # for the imports of `common` and `trainer`, here and in the script
    arguments = sys.argv[1:]
    if arguments == ["--version"]:
        from common import __version__

        print(f"cogtune {__version__}")
        return

    length = 2 if arguments[:1] == ["recipe"] else 1  # a recipe's command has two words
    words = arguments[:length]
    script = commands.get(" ".join(words))
    if words and words[0].endswith(".py") and Path(words[0]).is_file():  # a user's own script
        script = str(Path(words[0]).resolve())
        sys.path.insert(0, str(Path(script).parent))  # as `python` would
    if not script:
        if words and words[-1] in ("-h", "--help"):
            print(usage(commands))
            sys.exit(0)
        print(usage(commands), file=sys.stderr)
        sys.exit(2)

    sys.argv[1:] = arguments[length:]
    runpy.run_path(str(root / script), run_name="__main__")


def usage(commands: dict[str, str]) -> str:
    lines = [
        "usage: cogtune COMMAND [--help] [flags]",
        "       cogtune YOUR_SCRIPT.py [flags]",
        "       cogtune --version",
        "commands, each with the file that the manual calls it by:",
    ]
    lines += [f"  {command:20}{file}" for command, file in commands.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    main()
