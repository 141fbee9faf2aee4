"""The one sampler behind sample.py, --sample_only and validation: a video's size, its name, its tags and its making."""

import argparse
import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..console import say_once, warn_once
from ..data.cache import make_key
from ..data.encoding import posterior
from ..data.frames import frames_at, pick_frames
from ..data.sources import Source
from ..distributed import rank
from ..errors import plural, user_input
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
from ..model.sampling import BATCHED_INPUTS, decode_latents, generate_latents, in_tiles_that_fit, make_pipeline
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
    control: Tensor | None = None  # uint8 frames
    last_image: Tensor | None = None  # one uint8 frame
    label: str | None = None  # in its name, in place of the prompt

    @property
    def name(self) -> str:
        label = self.label
        if not label:  # the hash tells apart prompts that begin alike, and one prompt's images
            image_name = self.image.name if self.image else None
            label = f"{short_name(self.prompt)}-{make_key(self.prompt, image_name)[:6]}"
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
    options: dict[str, Any]  # the pipeline's, by SAMPLER_FLAGS
    image_scale: float | None  # the factor on an encoded image, if it is not the base's
    fps: float


def short_name(text: str) -> str:
    """Return the start of a text in a form that suits a file's name."""
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "-".join(words)[:32]


def sampling_flags(folder: str) -> str:
    """Return the flags with which a training script samples its own export."""
    return f"--config {folder}/config.yaml --init_lora {folder} --sample_only --output_dir NEW --validation_prompt TEXT"


# ---- A video's shape and inputs ----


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
    """Choose a video's shape: the shape of training, except for the sizes that are given."""
    default = sample_shape(base, trained)
    if image and not (height or width):
        default = _following_the_image(base, default, image)
    shape = Shape(frames or default.frames, height or default.height, width or default.width)
    check_shape(base, shape)
    return shape


def _following_the_image(base: Base, default: Shape, image: Path) -> Shape:
    """Return a shape with the image's proportions, if `default` would crop much away and the model allows another.

    Only 1.5-5B-I2V was trained at more than one size: its short side is fixed, and its long side has a limit.
    """
    if not (base.takes_image and base.transformer["patch_size_t"]):
        return default
    with user_input(f"--image: {image} "):
        scan = scan_video(image, seconds=0)
    image_size = (scan.height, scan.width)
    if cropped_share(image_size, default.height, default.width) <= MUCH_CROPPED:
        return default

    short_side, most_long_side = sorted([default.height, default.width])
    long_side = 16 * round(short_side * max(image_size) / min(image_size) / 16)
    long_side = min(most_long_side, long_side)
    if scan.height > scan.width:
        shape = Shape(default.frames, height=long_side, width=short_side)
    else:
        shape = Shape(default.frames, height=short_side, width=long_side)
    say_once(
        f"the video will be {shape.width}x{shape.height}, to suit {image}. --height and --width choose another size"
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
    """Read a control video's first frames at this fps, cropped to the shape."""
    scan = scan_video(path, shape.frames / fps, shape.frames)
    if len(scan.times) < shape.frames:  # that is enough only if the file's frame rate is low
        sample_times = [frame / fps for frame in range(shape.frames)]
        with user_input(
            f"has {plural(len(scan.times), 'frame')}, too few for a sample of {shape.frames} at {fps:g} fps: it "
        ):
            indices = frames_at(scan.times, sample_times)
    else:
        indices, slowdown = pick_frames(scan.times, shape.frames, fps)
        if slowdown > 1.1:
            warn_once(
                f"{path} is too short for {shape.frames} frames at {fps:g} fps, so it is slowed down to fill them"
            )
    size = cover_size((scan.height, scan.width), shape.height, shape.width)
    frames = read_frames(path, indices, size)
    return crop(frames, shape.height, shape.width)


# ---- Making a video ----


@torch.no_grad()
def encode_inputs(sampler: Sampler, pixels: Mapping[str, Tensor | None]) -> dict[str, Tensor]:
    """Encode each of these uint8 videos or pictures to its posterior's mode, as a batch of one."""
    latents = {}
    for name, frames in pixels.items():
        if frames is not None:
            with _vae_on_device(sampler) as vae:
                latents[name] = posterior(vae, frames)["mean"][None]
    return latents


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

    `conditions` holds the latents of a control video and a last frame. Without it, those of `video` are encoded.
    """
    base = replace(sampler.base, sampler_options=sampler.options)
    if not conditions:
        conditions = encode_inputs(sampler, {CONTROL: video.control, LAST_IMAGE: video.last_image})

    def call(inputs: dict[str, Any]) -> Tensor:
        inputs = inputs | {"hidden_states": _with_conditions(sampler, inputs["hidden_states"], conditions)}
        return predict(inputs) if predict else model(**inputs).sample

    transformer = _Transformer(call, model, base, sampler.plan.split_guidance)
    pipeline = make_pipeline(base, transformer, sampler.vae, sampler.device, sampler.image_scale)
    pipeline.set_progress_bar_config(desc="sampling", leave=False, delay=2, disable=rank() > 0)
    text, negative = (embedding.to(sampler.device, sampler.vae.dtype) for embedding in texts)
    with _vae_on_device(sampler) if base.takes_image else nullcontext():  # the pipeline encodes the image
        return generate_latents(pipeline, video.shape, text, negative, video.image, video.seed, **options)


def _with_conditions(sampler: Sampler, hidden: Tensor, conditions: Mapping[str, Tensor]) -> Tensor:
    """Add a last frame and a control video to the transformer's input (batch, frames, channels, height, width).

    The stock pipelines cannot pass these two to every model.
    """
    hidden = hidden.clone()
    if LAST_IMAGE in conditions:
        scale = sampler.image_scale or sampler.base.image_latent_scale
        last_image = conditions[LAST_IMAGE] * scale
        channels = last_image.shape[2]
        hidden[:, -1:, -channels:] = last_image.to(hidden)  # the image's channels follow the noisy ones
    if CONTROL in conditions:
        control = clean_latents(sampler.base, conditions[CONTROL], sampler.device).to(hidden)
        hidden = torch.cat([hidden, control.expand_as(hidden)], dim=2)
    return hidden


class _Transformer(nn.Module):
    """Takes the transformer's place in a pipeline, and passes each call to a function. It shows the base's config."""

    def __init__(self, call: Predict, model: Transformer, base: Base, splits_guidance: bool) -> None:
        super().__init__()
        self.call = call
        self.splits_guidance = splits_guidance
        self.cache_context = model.cache_context
        self.config = SimpleNamespace(**base.transformer)
        if not base.takes_image:  # the pipeline makes the noisy channels, and `call` adds any others
            self.config.in_channels = base.vae["latent_channels"]

    def forward(self, return_dict: bool = False, attention_kwargs: None = None, **inputs: Any) -> tuple[Tensor]:
        if not self.splits_guidance:
            return (self.call(inputs),)
        # Run the two halves of guidance one after the other, which takes less memory.
        predictions = []
        for row in range(len(inputs["hidden_states"])):
            half = {name: inputs[name][row : row + 1] for name in BATCHED_INPUTS}
            predictions.append(self.call(inputs | half))
        return (torch.cat(predictions),)


def decode(sampler: Sampler, latents: Tensor, shape: Shape) -> Tensor:
    """Decode to uint8 frames in the plan's tiles, or in smaller ones if the GPU runs out of memory all the same."""
    with _vae_on_device(sampler) as vae:
        vae = copy.copy(vae)  # or the next image would be encoded in these tiles
        if sampler.plan.decode_tile:
            vae.enable_tiling(*sampler.plan.decode_tile)
        return in_tiles_that_fit(vae, lambda vae: decode_latents(sampler.base, vae, latents.to(sampler.device), shape))


def changed_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling options without those that the stock pipeline lacks, if they leave it as it is."""
    as_stock = {"solver": "stock", "guidance_share": 1.0}
    return {name: value for name, value in options.items() if (name, value) not in as_stock.items()}


def write_sample(sampler: Sampler, path: Path, frames: Tensor, video: VideoRequest, **tags: Any) -> None:
    """Write an mp4. Its title is the prompt, and its comment is JSON of the settings that would make it again."""
    image_name = video.image.name if video.image else None
    tags |= {"prompt": video.prompt, "seed": video.seed, "image": image_name}
    tags |= changed_options(sampler.options)
    comment = json.dumps({name: value for name, value in tags.items() if value is not None}, default=str)
    title = video.prompt.encode(errors="replace").decode()  # a command line may hold bytes that are not UTF-8
    write_video(path, frames, sampler.fps, {"title": title, "comment": comment})


@contextmanager
def _vae_on_device(sampler: Sampler) -> Iterator[VAE]:
    try:
        yield sampler.vae.to(sampler.device)
    finally:
        sampler.vae.to("cpu")
