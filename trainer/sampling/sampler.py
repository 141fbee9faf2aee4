"""The one sampler behind sample.py, --sample_only and validation: a video's size, its name, its tags and its making."""

import argparse
import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..console import say_once, warn, warn_once
from ..data.cache import make_key
from ..data.encoding import posterior
from ..data.frames import frames_at, pick_frames
from ..data.sources import Source
from ..distributed import rank
from ..errors import user_input
from ..files.video import (
    MUCH_CROPPED,
    cover_size,
    crop,
    cropped_share,
    read_frames,
    read_picture,
    scan_video,
    write_video,
)
from ..library_types import VAE, Transformer
from ..model.cogvideox import CONTROL, LAST_IMAGE, Base, Shape, check_shape, clean_latents, sample_shape
from ..model.loading import release_memory
from ..model.sampling import SMALLER_TILES, decode_latents, generate_latents, make_pipeline
from ..plan.search import SamplePlan
from ..settings.values import parse_shape

Predict = Callable[[dict[str, Any]], Tensor]  # from the transformer's arguments to its output


class VideoRequest(NamedTuple):
    """One video to make."""

    number: int  # of its prompt, or its row
    prompt: str
    seed: int
    shape: Shape
    image: Path | None = None
    control: Tensor | None = None  # uint8 frames, as is the next
    last_image: Tensor | None = None
    label: str | None = None  # in its name, in place of the prompt

    @property
    def name(self) -> str:
        label = self.label or f"{short_name(self.prompt)}-{make_key(self.prompt, self.image and self.image.name)[:6]}"
        return f"{self.number}-{label}-seed{self.seed}"


class VideoJob(NamedTuple):
    """A video for a training script to make."""

    video: VideoRequest
    source: Source | None = None  # the row of the data that lends its extras
    is_row: bool = False  # all the video's inputs are that row's, and none comes from a flag
    has_clip: bool = True  # if not, the row's file is a stand-in


class InputFile(NamedTuple):
    """A picture or a video that sampling reads, with the flag that names it in messages."""

    flag: str
    path: Path | None


@dataclass(frozen=True)
class Sampler:
    """What all the videos from one load of a model share."""

    base: Base
    device: torch.device
    vae: VAE  # it waits in CPU RAM
    plan: SamplePlan
    options: dict[str, Any]  # by SAMPLER_FLAGS
    image_scale: float | None
    fps: float


def short_name(text: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", text.lower()))[:32]


def trained_shape(header: Mapping[str, str], otherwise: Shape) -> Shape:
    """Read the shape that an export's header names. Another trainer's header may mean something else by the word."""
    with suppress(KeyError, argparse.ArgumentTypeError):
        return parse_shape(header["shape"])
    return otherwise


def video_shape(
    base: Base,
    trained: Shape,
    image: Path | None,
    frames: int | None = None,
    height: int | None = None,
    width: int | None = None,
) -> Shape:
    """Choose a video's shape: that of training, but for the sizes that are given."""
    usual = sample_shape(base, trained)
    if not (height or width):
        usual = _following_the_image(base, usual, image)
    shape = Shape(frames or usual.frames, height or usual.height, width or usual.width)
    check_shape(base, shape)
    return shape


def _following_the_image(base: Base, usual: Shape, path: Path | None) -> Shape:
    """Give the shape the proportions of --image, if much of that would be cropped away and the model allows it.

    Only 1.5-5B-I2V was trained at more than one size: its short side is fixed, and its long side has a limit.
    """
    if not (path and base.takes_image and base.transformer["patch_size_t"]):
        return usual
    with user_input(f"--image: {path} "):
        size = scan_video(path, seconds=0)[1:3]
    if cropped_share(size, *usual[1:]) <= MUCH_CROPPED:
        return usual
    short, longest = sorted(usual[1:])
    long = min(longest, 16 * round(short * max(size) / min(size) / 16))
    shape = Shape(usual.frames, long, short) if size[0] > size[1] else Shape(usual.frames, short, long)
    say_once(
        f"the video will be {shape.width}x{shape.height}, to suit {path}. --height and --width choose another size"
    )
    return shape


def with_inputs(
    video: VideoRequest, fps: float, *, image: InputFile, control: InputFile, last_image: InputFile
) -> VideoRequest:
    """Give a video its image, control video and last image, cropped as in training."""
    shape = video.shape
    read_still = partial(read_picture, height=shape.height, width=shape.width)
    _read_input(image, shape, read_still)  # only to check the file: the pipeline reads it again
    return video._replace(
        image=image.path,
        control=_read_input(control, shape, partial(_read_control, shape=shape, fps=fps)),
        last_image=_read_input(last_image, shape, read_still),
    )


def _read_input(file: InputFile, shape: Shape, read: Callable[[Path], Tensor]) -> Tensor | None:
    """Read a flag's file, if the flag names one, and say so if much of the picture is cropped away."""
    flag, path = file
    if not path:
        return None
    with user_input(f"{flag}: {path} "):
        scan = scan_video(path, seconds=0)
        frames = read(path)
    share = cropped_share((scan.height, scan.width), shape.height, shape.width)
    if share > MUCH_CROPPED:
        say_once(
            f"{flag} {path} is {scan.width}x{scan.height}, "
            f"so {share:.0%} of it is cropped away to make {shape.width}x{shape.height}"
        )
    return frames


def _read_control(path: Path, shape: Shape, fps: float) -> Tensor:
    scan = scan_video(path, shape.frames / fps, shape.frames)
    if len(scan.times) < shape.frames:  # enough only if its frame rate is low
        with user_input(f"has {len(scan.times)} frames, too few for a sample of {shape.frames} at {fps:g} fps: it "):
            indices, slowdown = frames_at(scan.times, [k / fps for k in range(shape.frames)]), 1.0
    else:
        indices, slowdown = pick_frames(scan.times, shape.frames, fps)
    if slowdown > 1.1:
        warn_once(f"{path} is too short for {shape.frames} frames at {fps:g} fps, so it is slowed down to fill them")
    frames = read_frames(path, indices, cover_size((scan.height, scan.width), shape.height, shape.width))
    return crop(frames, shape.height, shape.width)


@torch.no_grad()
def encode_inputs(sampler: Sampler, pixels: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Encode each of these uint8 videos or pictures to its posterior's mode, as a batch of one."""
    found = {}
    for name, frames in pixels.items():
        if frames is not None:
            with _vae_on_device(sampler) as vae:
                found[name] = posterior(vae, frames)["mean"][None]
    return found


@torch.no_grad()
def denoise(
    sampler: Sampler,
    model: Transformer,
    video: VideoRequest,
    texts: tuple[Tensor, Tensor],
    predict: Predict | None = None,
    conditions: Mapping[str, Tensor] | None = None,
    **options: Any,
) -> Tensor:
    """Make a video's latents with the stock pipeline. `texts` are T5's outputs for the prompt and the negative one.

    `conditions` holds the latents of a control video and a last frame, where they do not come with the `video`.
    """
    base = sampler.base
    conditions = conditions or encode_inputs(sampler, {CONTROL: video.control, LAST_IMAGE: video.last_image})

    def call(inputs: dict[str, Any]) -> Tensor:  # the stock pipelines cannot pass these two to every model
        hidden = inputs["hidden_states"].clone()
        if LAST_IMAGE in conditions:
            scale = sampler.image_scale or base.image_latent_scale
            hidden[:, -1:, -conditions[LAST_IMAGE].shape[2] :] = (conditions[LAST_IMAGE] * scale).to(hidden)
        if CONTROL in conditions:
            control = clean_latents(base, conditions[CONTROL], sampler.device).to(hidden)
            hidden = torch.cat([hidden, control.expand_as(hidden)], dim=2)
        inputs = inputs | {"hidden_states": hidden}
        return predict(inputs) if predict else model(**inputs).sample

    transformer = _Transformer(call, model, base, sampler.plan.split_guidance)
    pipeline = make_pipeline(base, transformer, sampler.vae, sampler.device, sampler.image_scale)
    pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2, disable=rank() > 0)
    text, negative = (text.to(sampler.device, sampler.vae.dtype) for text in texts)
    with _vae_on_device(sampler) if base.takes_image else nullcontext():
        return generate_latents(
            pipeline, video.shape, text, negative, video.image, video.seed, **sampler.options, **options
        )


class _Transformer(nn.Module):
    """Takes the transformer's place in a pipeline, and passes each call to a function. It shows the base's config."""

    def __init__(self, call: Predict, model: Transformer, base: Base, splits_guidance: bool) -> None:
        super().__init__()
        self.call, self.splits_guidance = call, splits_guidance
        self.cache_context, self.config = model.cache_context, SimpleNamespace(**base.transformer)
        if not base.takes_image:  # the pipeline makes the noisy channels, and `call` adds any others
            self.config.in_channels = base.vae["latent_channels"]

    def forward(self, return_dict: bool = False, attention_kwargs: None = None, **inputs: Any) -> tuple[Tensor]:
        if not self.splits_guidance:
            return (self.call(inputs),)
        batched = ("hidden_states", "encoder_hidden_states", "timestep")
        rows = range(len(inputs["hidden_states"]))
        return (torch.cat([self.call(inputs | {name: inputs[name][i : i + 1] for name in batched}) for i in rows]),)


def decode(sampler: Sampler, latents: Tensor, shape: Shape) -> Tensor:
    """Decode to uint8 frames in the plan's tiles, or in smaller ones if the GPU runs out of memory all the same."""
    with _vae_on_device(sampler) as vae:
        vae = copy.copy(vae)  # or the next image would be encoded in these tiles
        if sampler.plan.decode_tile:
            vae.enable_tiling(*sampler.plan.decode_tile)
        for tile in SMALLER_TILES:
            with suppress(torch.OutOfMemoryError):
                return decode_latents(sampler.base, vae, latents.to(sampler.device), shape)
            warn(f"out of memory in decoding: trying tiles of {tile[1]}x{tile[0]}")
            release_memory()
            vae.enable_tiling(*tile)
        return decode_latents(sampler.base, vae, latents.to(sampler.device), shape)


def write_sample(sampler: Sampler, path: Path, frames: Tensor, video: VideoRequest, **facts: Any) -> None:
    """Write an mp4, with its prompt as the title, and all that makes it again as JSON in the comment."""
    facts |= {"prompt": video.prompt, "seed": video.seed, "image": video.image and video.image.name} | sampler.options
    comment = json.dumps({name: value for name, value in facts.items() if value is not None}, default=str)
    title = video.prompt.encode(errors="replace").decode()
    write_video(path, frames, sampler.fps, {"title": title, "comment": comment})


@contextmanager
def _vae_on_device(sampler: Sampler) -> Iterator[Any]:
    try:
        yield sampler.vae.to(sampler.device)
    finally:
        sampler.vae.to("cpu")


def sampling_flags(folder: str) -> str:
    """Return the flags with which a training script samples its own export."""
    return f"--config {folder}/config.yaml --init_lora {folder} --sample_only --output_dir NEW --validation_prompt TEXT"
