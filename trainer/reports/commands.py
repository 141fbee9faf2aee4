"""The commands that report.html gives its reader to paste: those that export a checkpoint, and those that sample it."""

import sys
from argparse import Namespace
from html import escape
from pathlib import Path
from typing import NamedTuple

from ..console import HOME, as_installed, command_line
from ..files.checkpoints import Checkpoint
from ..files.run_files import CONFIG, EXTRA_FILE, SAMPLES
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base
from ..model.exports import sort_extra_weights
from ..sampling.request import DEFAULT_OUTPUT
from ..settings.derived import per_prompt, validation_prompts


class _Input(NamedTuple):
    training_flag: str  # that gives a training script the same input
    placeholder: str  # for a run that has none to lend


_INPUTS = {  # by sample.py's flags
    "--prompt": _Input("--validation_prompt", "YOUR PROMPT"),
    "--image": _Input("--validation_images", "FIRST_FRAME.png"),
    "--last_image": _Input("--validation_last_images", "LAST_FRAME.png"),
    "--control": _Input("--validation_controls", "CONTROL.mp4"),
}


def how_to_export(checkpoint: Path) -> str:
    """Return the HTML of the commands that export a checkpoint."""
    return _code_block([_export_command(checkpoint)])


def how_to_sample(checkpoint: Checkpoint, base: Base, is_averaged: bool) -> str:
    """Return the HTML that says how to make a video with a checkpoint's weights, or with their average (EMA)."""
    commands = []
    weights = checkpoint.path
    # A checkpoint has its plain adapter ready to load. All other weights are only in its training state.
    if is_averaged or not has_lora_file(checkpoint.path):
        commands.append(_export_command(checkpoint.path))
        weights = _export_folder(checkpoint.path)
    if is_averaged:
        weights = weights / "ema"

    inputs = _inputs(checkpoint, base)
    if script := _script_needed(checkpoint, base):
        output = Path(f"{_export_folder(checkpoint.path)}-videos")
        commands.append(_script_command(script, checkpoint, weights, inputs, output, is_averaged))
        result = f"The videos will be in <code>{escape(_shown(output / SAMPLES))}</code>."
    else:
        weights_flag = "--transformer" if _is_full_fine_tune(checkpoint) else "--lora"
        flags = [word for pair in inputs.items() for word in pair]
        commands.append(f"{_python(HOME / 'sample.py')} {command_line(weights_flag, _shown(weights), *flags)}")
        result = f"The video will be <code>{DEFAULT_OUTPUT}</code>."

    placeholders = [kind.placeholder for kind in _INPUTS.values() if kind.placeholder in commands[-1]]
    if placeholders:
        result = f"Replace {' and '.join(placeholders)} with your own. {result}"
    which = "this checkpoint's averaged weights" if is_averaged else "this checkpoint"
    return f"<p>To make a video with {which}, run:</p>{_code_block(commands)}<p>{result}</p>"


def _export_command(checkpoint: Path) -> str:
    flags = command_line("--checkpoint", _shown(checkpoint), "--output_dir", _shown(_export_folder(checkpoint)))
    return f"{_python(HOME / 'export.py')} {flags}"


def _export_folder(checkpoint: Path) -> Path:
    """Return a folder beside the run's. Its name has the step, since another checkpoint may become the best."""
    return Path(f"{checkpoint.parent.resolve()}-{checkpoint.name}")


def _script_command(
    script: str, checkpoint: Checkpoint, weights: Path, inputs: dict[str, str], output: Path, is_averaged: bool
) -> str:
    """Return the command with which a training script samples these weights."""
    flags = ["--config", _shown(checkpoint.path.parent / CONFIG), "--init_lora", _shown(weights), "--sample_only"]
    if checkpoint.has_ema and not is_averaged:
        flags.append("--no-use_ema")
    if not checkpoint.record.settings.get("validation_prompt"):  # or else the config has them, with their files
        for flag, value in inputs.items():
            flags += [_INPUTS[flag].training_flag, value]
    return f"{script} {command_line(*flags, '--output_dir', _shown(output))}"


# ---- What the weights need ----


def _inputs(checkpoint: Checkpoint, base: Base) -> dict[str, str]:
    """Return sample.py's flags for a prompt and for the files that the weights need: the run's own, or placeholders."""
    header = checkpoint.record.export_notes
    args = Namespace(**checkpoint.record.settings)
    given: dict[str, str | Path | None] = {"--prompt": next(iter(validation_prompts(args)), None)}
    if base.takes_image:
        given["--image"] = per_prompt(args, args.validation_images, index=0)
    if "last_frame" in header:
        given["--last_image"] = per_prompt(args, args.validation_last_images, index=0)
    if "needs" in header:
        given["--control"] = per_prompt(args, args.validation_controls, index=0)

    inputs = {flag: str(value or _INPUTS[flag].placeholder) for flag, value in given.items()}
    trigger = header.get("trigger", "")
    if trigger not in inputs["--prompt"]:
        inputs["--prompt"] = f"{trigger} {inputs['--prompt']}"
    return inputs


def _is_full_fine_tune(checkpoint: Checkpoint) -> bool:
    if checkpoint.layout:
        return bool(checkpoint.layout["config"])
    return not checkpoint.record.settings.get("rank")


def _script_needed(checkpoint: Checkpoint, base: Base) -> str | None:
    """Return the start of the command that runs the training script, or None if sample.py can run the weights."""
    name = checkpoint.record.export_notes.get("needs_script")
    if not name and checkpoint.record.code and not _fits_stock_model(checkpoint, base):
        name = next(iter(checkpoint.record.code))  # the file that has `make_model`
    if not name:
        return None
    if name.startswith("python -m "):
        return name
    started = Path(sys.argv[0])  # the records have only the file's name, and the command needs its folder too
    return _python(started if started.name == name else Path(name))


def _fits_stock_model(checkpoint: Checkpoint, base: Base) -> bool:
    """Whether the stock model, or the one that a control video widens, has a place for what was trained."""
    has_control = "needs" in checkpoint.record.export_notes
    if _is_full_fine_tune(checkpoint):
        config = checkpoint.layout["config"] if checkpoint.layout else base.transformer
        channels = ["out_channels"] if has_control else ["in_channels", "out_channels"]
        return all(config[name] == base.transformer[name] for name in channels)
    extra_file = checkpoint.path / EXTRA_FILE
    if not extra_file.is_file():
        return has_lora_file(checkpoint.path)
    _, resized, _ = sort_extra_weights(extra_file, base)
    return not resized or (has_control and resized == ["patch_embed.proj.weight"])


# ---- Words for the shell ----


def _code_block(commands: list[str]) -> str:
    """Return commands as HTML, after one that goes to the folder which the run's relative paths start from."""
    lines = [command_line("cd", Path.cwd()), *commands]
    text = "\n".join(lines)
    return f"<pre><code>{escape(text)}</code></pre>"


def _python(script: Path) -> str:
    """Return the words that run a script. In the installed package, each of our scripts has a command instead."""
    path = script.resolve()
    if path.is_relative_to(HOME):
        in_checkout = f"python {path.relative_to(HOME).as_posix()}"
        if as_installed(in_checkout) != in_checkout:
            return as_installed(in_checkout)
    return command_line("python", _shown(path))


def _shown(path: Path) -> str:
    """Return a path from the working folder if it lies in there, and otherwise in full."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
