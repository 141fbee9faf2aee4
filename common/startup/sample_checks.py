"""What sample.py refuses or warns of, before its minutes of work."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ..device import check_device
from ..formats.lora_files import has_lora_file
from ..formats.video import read_picture
from ..formats.weights import weight_files
from ..model.cogvideox import Base, Shape
from ..model.exports import EXTRA_FILE, find_extra_weights, sort_extra_weights, warn_if_outdated
from ..model.stacking import joint_notes
from ..system.console import warn
from ..system.errors import UserError, first_few, user_input
from .hardware import lacks_bf16
from .model_card import sampling_flags
from .notices import warn_of_prompts
from .sample_cells import Cell

_INPUT_PROJECTION = "patch_embed.proj.weight"


def _check_extra_weights(path: Path, base: Base, has_control: bool) -> bool:
    """Refuse weights that only their training script can run. Returns whether they take a control video."""
    fitting, resized, foreign = sort_extra_weights(path, base)
    is_widened = has_control and resized == [_INPUT_PROJECTION]
    is_alone = not has_lora_file(path.parent) and not (path.parent / "transformer").is_dir()
    if not is_widened and (resized or (is_alone and not fitting)):
        raise UserError(
            f"sample.py cannot apply {path}: only its training script has layers for {first_few(resized or foreign)}. "
            f"Sample with that script: {sampling_flags(str(path.parent))}"
        )
    if foreign:
        warn(f"sampling without {first_few(foreign)} in {path}: only the training script has those modules")
    return is_widened


def _check_conditions(args: Namespace, base: Base, trained: Mapping[str, str]) -> None:
    """`trained` holds the notes in the weights' header."""
    if base.takes_image != bool(args.image) and not args.dry_run:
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


def check_inputs(
    args: Namespace, base: Base, shape: Shape, prompts: Sequence[str], device: torch.device, dtype: torch.dtype
) -> None:
    with user_input():
        check_device(device, dtype)
    if device.type == "mps" and args.base_precision == "fp8":
        raise UserError("Apple's GPU has no fp8: use --base_precision int8")
    if dtype == torch.bfloat16 and lacks_bf16():
        warn("this card only emulates bf16, slowly and in far more memory than planned: leave out --mixed_precision")
    if args.image:
        with user_input(f"--image: {args.image} "):
            read_picture(args.image, shape.height, shape.width)
    warn_of_prompts(base, "the prompt", [*prompts, args.negative_prompt])
    if args.image_latent_scale and not base.takes_image:
        warn(f"--image_latent_scale: no effect on {base.kind}, which takes no image")
    if args.negative_prompt and args.guidance_scale <= 1:
        warn("--negative_prompt: no effect unless --guidance_scale is above 1")
    if args.lora_scales != [1] and not (args.lora or args.compare):
        warn("--lora_scale: no effect without --lora")
    _check_output(args)


def warn_of_trigger(notes: Mapping[str, str], prompts: Sequence[str]) -> None:
    words = notes.get("trigger", "").split()
    if missing := [word for word in words if not any(word in prompt for prompt in prompts)]:
        warn(f"the prompt lacks {' '.join(missing)!r}, which began every caption in training")


def _check_output(args: Namespace) -> None:
    if args.output.is_dir():
        raise UserError(f"--output {args.output} is a folder: name the mp4 file")
    inputs = [path for path in (args.image, args.last_image, args.control) if path and path.exists()]
    if args.output.exists() and (args.output.suffix.lower() != ".mp4" or any(map(args.output.samefile, inputs))):
        raise UserError(f"--output would replace {args.output}, which cannot be an earlier sample")
    if args.output.suffix.lower() != ".mp4":
        warn(f"{args.output} will be an mp4 file, whatever its name")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=args.output.parent).close()


def check_sampled_weights(args: Namespace, base: Base, tuned: Path | None, cells: list[Cell]) -> dict[str, str]:
    """Returns what their headers say about sampling."""
    extras = list(dict.fromkeys([*extras_beside(tuned), *(path for cell in cells for path in cell.stack.extras)]))
    adapters = dict.fromkeys(path for cell in cells for path, _ in cell.stack.adapters)
    with user_input():
        trained = joint_notes([*adapters, *(weight_files(tuned)[:1] if tuned else []), *extras])
    if args.transformer:
        warn_if_outdated(args.transformer)
    _check_conditions(args, base, trained)
    widened = [path for path in extras if _check_extra_weights(path, base, bool(args.control))]
    if args.control and not (base.takes_control or widened or (tuned and _is_wider(tuned, base))):
        raise UserError(
            f"--control: {base.kind} takes none by itself, and these weights do not widen it. Give a control model "
            f"as the base, or the folder of a run with --controls, which holds {EXTRA_FILE}"
        )
    return trained


def extras_beside(tuned: Path | None) -> list[Path]:
    found = find_extra_weights(tuned) if tuned else None
    return [found] if found else []


def _is_wider(tuned: Path, base: Base) -> bool:
    return json.loads((tuned / "config.json").read_text())["in_channels"] > base.transformer["in_channels"]
