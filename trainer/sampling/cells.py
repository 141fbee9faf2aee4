"""For sample.py: which weights each video takes, and what to refuse first."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from ..console import warn
from ..data.cache import make_key
from ..errors import UserError, first_few, user_input, without_keys
from ..files.run_files import EXTRA_FILE
from ..library_types import Transformer
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base, stock_name
from ..model.exports import find_extra_weights, sort_extra_weights, warn_if_outdated
from ..model.lora import initial_lora
from ..model.stacking import AdapterStack, find_stack, joint_adapter, joint_extras, joint_header
from ..settings.checks import precision_conflicts, raise_conflicts
from ..settings.hardware import lacks_bf16
from ..settings.warnings import warn_of_prompts
from ..toolbox import checkpointing, devices
from .sampler import sampling_flags

_INPUT_PROJECTION = "patch_embed.proj.weight"


class Cell(NamedTuple):
    """A prompt with the weights to sample it with."""

    name: str
    stack: AdapterStack
    strength: float  # of the whole stack
    prompt: str


def sample_grids(args: Namespace, downloads: Path) -> list[list[list[Cell]]]:
    """List a grid of one cell for each prompt, or with --compare one grid for all.

    That has a row for each prompt and strength, and a column for each adapter and the base.
    """
    if args.compare is None:
        stack = find_stack(args.lora, args.lora_scale if args.lora else [1.0], downloads)
        return [[[Cell("", stack, 1.0, prompt)]] for prompt in args.prompt]
    if bool(args.compare) == bool(args.lora):
        raise UserError("name the adapters, checkpoints or runs to compare either after --compare or after --lora")
    sources = [found for source in args.compare or args.lora for found in _checkpoints_of(source)]
    stacks = {name: find_stack([source], [1.0], downloads) for name, source in zip(_short_names(sources), sources)}
    rows, nothing = [], AdapterStack((), (), {})
    for prompt in (part.strip() for text in args.prompt for part in text.split(":::")):
        plain = Cell("no adapter", nothing, 1.0, prompt)
        for scale in args.lora_scale:
            rows.append(
                [plain, *(Cell(f"{name} at {scale:g}", stack, scale, prompt) for name, stack in stacks.items())]
            )
    return [rows]


def _checkpoints_of(source: str) -> list[str]:
    """Expand a run's folder to all of its checkpoints."""
    path = Path(source).expanduser()
    found = [str(checkpoint) for checkpoint in checkpointing.list_checkpoints(path) if has_lora_file(checkpoint)]
    return found or [str(path) if path.exists() else source]


def _short_names(sources: list[str]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    shown = [without_keys(source) for source in sources]
    if len(set(shown)) < len(set(sources)):  # URLs that differ only in what is hidden
        shown = [f"{name} ({number})" for number, name in enumerate(shown, 1)]
    paths = [Path(name).parts for name in shown]
    for length in range(1, max(map(len, paths))):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(set(sources)):
            return names
    return shown


def covering_adapter(base: Base, cells: list[Cell]) -> checkpointing.Adapter:
    """Make an adapter with every layer and the highest rank that any cell needs, so that one model serves them all."""
    covering: checkpointing.Adapter = {}
    for stack in dict.fromkeys(cell.stack for cell in cells):
        for module, pair in joint_adapter(base, stack).items():
            covering[module] = max(covering.get(module, pair), pair, key=lambda found: len(found[0]))
    return covering


@cache
def stack_digest(base: Base, stack: AdapterStack) -> str:
    """Hash what a stack does to the model, whichever files and formats it comes in."""
    tensors = joint_extras(stack)
    for module, (down, up) in joint_adapter(base, stack).items():
        tensors |= {f"{module}.down": down, f"{module}.up": up}
    return make_key(sorted(tensors), checkpointing.tensors_checksum(tensors))


@contextmanager
def cell_applied(base: Base, model: Transformer, cell: Cell, swaps_extras: bool) -> Iterator[None]:
    """Give the model a cell's weights inside the block. Layers that its adapter does not cover get zeros."""
    adapter = joint_adapter(base, cell.stack, cell.strength)
    model.load_state_dict(initial_lora(checkpointing.named_trainable(model), seed=0, start=adapter), strict=False)
    extras = joint_extras(cell.stack) if swaps_extras else {}
    params = {stock_name(name): p for name, p in model.named_parameters() if stock_name(name) in extras}
    if packed := [name for name in extras if name.startswith("transformer_blocks.") and name not in params]:
        raise UserError(f"--compare cannot change {first_few(packed)} in blocks that are quantised or in CPU RAM")
    before = {name: p.data for name, p in params.items()}
    for name, p in params.items():
        p.data = extras[name].to(p)
    yield
    for name, p in params.items():
        p.data = before[name]


def check_sampled_weights(args: Namespace, base: Base, tuned: Path | None, cells: list[Cell]) -> dict[str, str]:
    """Refuse weights that sample.py cannot run, and return what their headers say about sampling."""
    extras = list(dict.fromkeys([*extras_beside(tuned), *(path for cell in cells for path in cell.stack.extras)]))
    adapters = dict.fromkeys(path for cell in cells for path, _ in cell.stack.adapters)
    with user_input():
        trained = joint_header([*adapters, *(checkpointing.weight_files(tuned)[:1] if tuned else []), *extras])
    if args.transformer:
        warn_if_outdated(args.transformer)
    if script := trained.get("needs_script"):
        raise UserError(
            f"these weights need their training script, {script}, which has its own way to sample. "
            f"Give it {sampling_flags('RUN')}, where RUN is the run's folder"
        )
    _check_conditions(args, base, trained)
    widened = [path for path in extras if _check_extra_weights(path, base, bool(args.control))]
    if args.control and not (base.takes_control or widened or (tuned and _is_wider(tuned, base))):
        raise UserError(
            f"--control: {base.kind} takes none by itself, and these weights do not widen it. Give a control model "
            f"as the base, or the folder of a run with --controls, which holds {EXTRA_FILE}"
        )
    return trained


def _check_extra_weights(path: Path, base: Base, has_control: bool) -> bool:
    """Refuse weights that only their training script can run. Returns whether they take a control video."""
    fitting, resized, foreign = sort_extra_weights(path, base)
    is_widened = has_control and resized == [_INPUT_PROJECTION]
    is_alone = not has_lora_file(path.parent) and not (path.parent / "transformer").is_dir()
    if not is_widened and (resized or (is_alone and not fitting)):
        raise UserError(
            f"sample.py cannot apply {path}: only its training script has layers for {first_few(resized or foreign)}. "
            f"Sample with that script: {sampling_flags('RUN')}, where RUN is the run's folder"
        )
    if foreign:
        warn(f"sampling without {first_few(foreign)} in {path}: only the training script has those modules")
    return is_widened


def _check_conditions(args: Namespace, base: Base, trained: Mapping[str, str]) -> None:
    """Check --image, --last_image and --control against the model and the notes in the weights' header."""
    if base.takes_image != any(args.image) and not args.dry_run:
        raise UserError(f"{base.kind} {'needs' if base.takes_image else 'takes no'} --image")
    if args.last_image and not base.takes_image:
        raise UserError(f"{base.kind} takes no --last_image")
    if args.control and base.takes_image:
        raise UserError(f"{base.kind} takes an image, and no --control")
    if not args.control and (base.takes_control or trained.get("needs") == "control video"):
        raise UserError("these weights follow a control video: name one with --control")
    if args.last_image and "last_frame" not in trained:
        warn("these weights do not say that they were trained with --last_frame, so they may ignore --last_image")
    if trained.get("last_frame") == "1.0" and not args.last_image:
        warn("these weights were always given a last frame in training: pass --last_image")


def extras_beside(tuned: Path | None) -> list[Path]:
    found = find_extra_weights(tuned) if tuned else None
    return [found] if found else []


def _is_wider(tuned: Path, base: Base) -> bool:
    return json.loads((tuned / "config.json").read_text())["in_channels"] > base.transformer["in_channels"]


def check_inputs(args: Namespace, base: Base, prompts: Sequence[str], device: torch.device, dtype: torch.dtype) -> None:
    """Check the device, the prompts and the input and output files."""
    with user_input():
        devices.check_device(device, dtype)
    raise_conflicts(precision_conflicts(args))
    if dtype == torch.bfloat16 and lacks_bf16():
        warn("this GPU only emulates bf16, slowly and in far more memory than planned: leave out --mixed_precision")
    warn_of_prompts(base, "the prompt", [*prompts, args.negative_prompt])
    if args.image_latent_scale and not base.takes_image:
        warn(f"--image_latent_scale: no effect on {base.kind}, which takes no image")
    if args.negative_prompt and args.guidance_scale <= 1:
        warn("--negative_prompt: no effect unless --guidance_scale is above 1")
    if args.lora_scale != [1] and not (args.lora or args.compare):
        warn("--lora_scale: no effect without --lora")
    _check_output(args)


def is_several(args: Namespace) -> bool:
    """Whether the flags ask for more than one mp4."""
    prompts = len(args.prompt) if args.compare is None else 1
    return prompts * len(args.seed) * len(args.image) > 1


def output_folder(args: Namespace) -> Path:
    """The folder for several videos: --output itself, unless that names an mp4."""
    return args.output.parent if args.output.suffix.lower() == ".mp4" else args.output


def _check_output(args: Namespace) -> None:
    if is_several(args):
        folder = output_folder(args)
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=folder).close()
    if args.output.is_dir():
        raise UserError(f"--output {args.output} is a folder: name the mp4 file")
    inputs = [path for path in (*args.image, args.last_image, args.control) if path and path.exists()]
    if args.output.exists() and (args.output.suffix.lower() != ".mp4" or any(map(args.output.samefile, inputs))):
        raise UserError(f"--output would replace {args.output}, which cannot be an earlier sample")
    if args.output.suffix.lower() != ".mp4":
        warn(f"{args.output} will be an mp4 file, whatever its name")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=args.output.parent).close()


def warn_of_trigger(notes: Mapping[str, str], prompts: Sequence[str]) -> None:
    """Warn if no prompt has the trigger word that the weights were trained with."""
    words = notes.get("trigger", "").split()
    if missing := [word for word in words if not any(word in prompt for prompt in prompts)]:
        warn(f"the prompt lacks {' '.join(missing)!r}, which began every caption in training")
