"""Count the disk space of a whole job, for --dry_run. Samples and reports are small, and are left out."""

import math
from argparse import Namespace
from contextlib import suppress

import torch
from torch import nn

from ..data.encoding import NOISED_IMAGES
from ..model.cogvideox import Base, Shape
from ..model.loading import empty_text_encoder, empty_transformer
from ..plan.arithmetic import FP32, Job, state_bytes_per_parameter, vae_parameters
from ..plan.sizes import ModelSize
from ..settings.derived import DTYPES, validation_prompts
from ..toolbox import checkpointing
from .whole_job import JobSize, count_views

# Beside the newest checkpoints: the best, the last that is known to be good, and the one that is being written.
_BEYOND_THE_LIMIT = 3


def disk_bytes(args: Namespace, base: Base, job: Job, shape: Shape, size: JobSize) -> dict[str, int]:
    """Count each part on a machine that has none of them yet. A part that needs absent data is left out."""
    parts = {"model": _model_bytes(base)}
    if size.clips:
        parts["cache"] = _cache_bytes(args, base, job.dtype, shape, size.encoded_clips)
    if size.steps:
        parts["checkpoints"] = _count_checkpoints(args, size) * _checkpoint_bytes(args, job)
    exports = 1 + size.steps // args.export_steps if args.export_steps else 1
    parts["exports"] = exports * _export_bytes(args, job.model)
    return parts


def _model_bytes(base: Base) -> int:
    """Count the base's weights in the types that they are published in, or as they lie here if that is more."""
    text_encoder = empty_text_encoder(base)
    text_dtype = text_encoder.config.dtype or base.native_dtype
    published = {
        "transformer": _count_parameters(empty_transformer(base)) * base.native_dtype.itemsize,
        "vae": vae_parameters(base) * FP32,
        "text_encoder": _count_parameters(text_encoder) * text_dtype.itemsize,
    }
    total = 0
    for part, size in published.items():
        stored = 0
        with suppress(OSError, ValueError):  # it has not been downloaded
            stored = sum(path.stat().st_size for path in checkpointing.weight_files(base.folder / part, base.variant))
        total += max(size, stored)
    return total


def _count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def _cache_bytes(args: Namespace, base: Base, dtype: torch.dtype, shape: Shape, clips: int) -> int:
    """Count the encodings of clips that each have a caption of their own. A script's own extras are left out."""
    latent_frames = shape.latent_frames * (2 if args.controls else 1)
    if base.takes_image:
        latent_frames += 1 + NOISED_IMAGES
    values_per_frame = base.vae["latent_channels"] * (shape.height // 8) * (shape.width // 8)
    video_values = clips * count_views(args) * latent_frames * 2 * values_per_frame  # a mean and a deviation

    captions = clips + len(validation_prompts(args)) + 1  # and the empty one
    text_values = captions * base.text_tokens * base.transformer["text_embed_dim"]
    return (video_values + text_values) * dtype.itemsize


def _count_checkpoints(args: Namespace, size: JobSize) -> int:
    """Count the most checkpoints that are on the disk at once. One is written before each round of samples too."""
    intervals = [args.checkpointing_steps]
    if args.validation_prompt:
        intervals += [args.validation_steps, (args.validation_epochs or 0) * size.steps_per_epoch]
    saved_steps = {size.steps}
    for interval in filter(None, intervals):
        saved_steps.update(range(interval, size.steps, interval))
    if args.checkpoints_total_limit:
        return min(len(saved_steps), args.checkpoints_total_limit + _BEYOND_THE_LIMIT)
    return len(saved_steps)


def _checkpoint_bytes(args: Namespace, job: Job) -> int:
    """Count the trainable weights, the optimizer's state, the EMA, and the loadable copy that an adapter gets."""
    bytes_per_parameter = FP32 + state_bytes_per_parameter(job.optimizer)
    if job.ema:
        bytes_per_parameter += FP32
    if _has_adapter(job.model):
        bytes_per_parameter += _export_itemsize(args)
    return math.ceil(job.model.trainable * bytes_per_parameter)


def _export_bytes(args: Namespace, model: ModelSize) -> int:
    """Count one export with its EMA: an adapter in each of its formats, a whole transformer, or what else trains."""
    trains_base = any(layer.is_trained for block in model.blocks for layer in block.layers.values())
    parameters = model.trainable
    if _has_adapter(model):
        parameters *= len({"diffusers", *args.lora_formats})
    elif args.sharded and trains_base:
        parameters += model.frozen
    sets_of_weights = 2 if args.use_ema else 1
    return sets_of_weights * parameters * _export_itemsize(args)


def _export_itemsize(args: Namespace) -> int:
    """Return the bytes of an exported value. Without --save_dtype, even a whole transformer may need fp32."""
    return DTYPES.get(args.save_dtype, torch.float32).itemsize


def _has_adapter(model: ModelSize) -> bool:
    return any(layer.rank for block in model.blocks for layer in block.layers.values())
