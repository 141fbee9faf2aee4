"""--controls, --masks and --last_frame: what they load with each clip, and what they cannot be combined with."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from ..dataset.buckets import frames_at, pick_frames
from ..dataset.extras import Extra, paired_mask, paired_video
from ..formats.video import cover_size, crop, read_frames, read_picture, scan_video
from ..model.batch import CONTROL, LAST_IMAGE, MASK
from ..model.cogvideox import Base, Shape
from ..system.console import warn_once
from ..system.errors import user_input
from .derived import per_prompt, sample_shape, split_list, stock_flag

FLAG_OF = {CONTROL: "controls", MASK: "masks", LAST_IMAGE: "last_frame"}


def pair_extras(args: Namespace) -> dict[str, Extra]:
    extras = {}
    if stock_flag(args, "controls"):
        extras[CONTROL] = paired_video(args.controls)
    if stock_flag(args, "masks"):
        extras[MASK] = paired_mask(args.masks)
    if stock_flag(args, "last_frame"):
        extras[LAST_IMAGE] = Extra("last frame", None, sample=True)
    return extras


def pair_conflicts(args: Namespace, base: Base) -> Iterator[str]:
    """Each reason to refuse these flags."""
    controls, prompts = stock_flag(args, "controls"), split_list(args, args.validation_prompt)
    for name in ("controls", "masks"):
        if stock_flag(args, name) == "":
            yield f"--{name} needs a column, a list file or a folder"
    if controls and base.takes_image:
        yield f"--controls needs a text-to-video or a control model, and {base.kind} takes an image"
    if stock_flag(args, "last_frame") and not base.takes_image:
        yield f"--last_frame needs an image-to-video model, and {base.kind} takes no image"
    if controls and not base.takes_control and (formats := args.lora_formats[1:]):
        yield (
            f"--lora_formats {' '.join(formats)} cannot carry the wider input projection that --controls trains: "
            "drop them, and afterwards make a whole transformer with export.py --merge"
        )
    if controls and prompts and not args.validation_controls:
        yield "with --controls, samples need a control video too: pass --validation_controls"
    for name, needed in (("validation_controls", "controls"), ("validation_last_images", "last_frame")):
        files = split_list(args, getattr(args, name))
        if files and not stock_flag(args, needed):
            yield f"--{name} needs --{needed}"
        if prompts and len(files) not in (0, 1, len(prompts)):
            yield f"--{name} has {len(files)} files for {len(prompts)} prompts: give one, or one per prompt"


def validation_pair(args: Namespace, index: int, shape: Shape | None = None) -> tuple[Tensor | None, Tensor | None]:
    """The frames of this prompt's control video and of its last image, where it has them."""
    shape = shape or sample_shape(args)
    control = per_prompt(args, args.validation_controls, index)
    last_image = per_prompt(args, args.validation_last_images, index)
    return read_pair(control, last_image, shape, args.fps, ("--validation_controls", "--validation_last_images"))


def read_pair(
    control: Path | None, last_image: Path | None, shape: Shape, fps: float, flags: tuple[str, str]
) -> tuple[Any, Any]:
    """uint8 frames, picked and cropped as a training clip's are. Errors name the two `flags`."""
    with user_input(f"{flags[0]}: {control} "):
        frames = _read_control(control, shape, fps) if control else None
    with user_input(f"{flags[1]}: {last_image} "):
        picture = read_picture(last_image, shape.height, shape.width) if last_image else None
    return frames, picture


def _read_control(path: Path, shape: Shape, fps: float) -> Tensor:
    scan = scan_video(path, shape.frames / fps, shape.frames)
    if len(scan.times) < shape.frames:  # enough only if its rate is low
        with user_input(f"has {len(scan.times)} frames, too few for a sample of {shape.frames} at {fps:g} fps: it "):
            indices, slowdown = frames_at(scan.times, [k / fps for k in range(shape.frames)]), 1.0
    else:
        indices, slowdown = pick_frames(scan.times, shape.frames, fps)
    if slowdown > 1.1:
        warn_once(f"{path} is too short for {shape.frames} frames at {fps:g} fps, so it is slowed down to fill them")
    frames = read_frames(path, indices, cover_size((scan.height, scan.width), shape.height, shape.width))
    return crop(frames, shape.height, shape.width)
