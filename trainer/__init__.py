"""What the two full scripts add to the toolbox in `common/`: data handling, memory planning, speed and reports.

The names below are public, and keep working in later releases. Every module under this package is internal.
docs/reference.md describes the names, and says what is where.
"""

from .console import run_script
from .data.extras import (
    Extra,
    edited_video,
    encoded,
    paired_image,
    paired_mask,
    paired_video,
    pixels,
    rewritten_caption,
    tensor_file,
)
from .engine.precision import place_model
from .engine.recompute import tune_blocks
from .errors import UserError
from .files.text import read_lines
from .library_types import Transformer
from .model.cogvideox import (
    Batch,
    accept_control,
    add_conditions,
    clean_latents,
    join_batches,
    make_inputs,
    masked_mean,
    pad_frames,
    vae_latents,
)
from .model.exports import load_extra_weights
from .model.loading import load_transformer, load_vae
from .model.lora import adapter_off, add_lora, initial_lora, use_adapter
from .model.pixels import decode_pixels, encode_pixels, to_uint8
from .model.sampling import decode_latents, generate_latents, make_pipeline
from .model.subsets import keep_frames
from .run.build import apply_ddp, apply_fsdp, build_model, build_optimizer, print_summary
from .run.denoising import denoise
from .run.logs import history
from .run.loop import monitor, run_training, step_batches
from .run.losses import batch_losses
from .run.planning import vae_gib
from .run.run import Run, is_due, samples_due
from .run.saving import finish, resume
from .run.script import Script, Setup
from .run.start import stops_early
from .run.validation import mean_losses
from .settings.asked import parse_flags
from .settings.derived import schedule_for
from .settings.read import read_settings
from .settings.values import number

__all__ = [
    # A script's functions, and what they get
    "Script",
    "Setup",
    "Batch",
    "Transformer",
    "Extra",
    "UserError",
    "number",
    "read_lines",
    # For make_model
    "load_transformer",
    "load_vae",
    "add_lora",
    "initial_lora",
    "accept_control",
    "load_extra_weights",
    # For step_loss
    "clean_latents",
    "add_conditions",
    "keep_frames",
    "masked_mean",
    "make_inputs",
    "pad_frames",
    "join_batches",
    "adapter_off",
    "use_adapter",
    # For clip_extras
    "pixels",
    "paired_video",
    "paired_image",
    "paired_mask",
    "tensor_file",
    "edited_video",
    "encoded",
    "rewritten_caption",
    # For pixels
    "encode_pixels",
    "decode_pixels",
    "vae_latents",
    "to_uint8",
    "vae_gib",
    # For sampling by hand
    "denoise",
    "make_pipeline",
    "generate_latents",
    "decode_latents",
    # For main
    "run_script",
    "parse_flags",
    "read_settings",
    "stops_early",
    "run_training",
    # For train
    "Run",
    "build_model",
    "place_model",
    "tune_blocks",
    "apply_ddp",
    "apply_fsdp",
    "print_summary",
    "build_optimizer",
    "schedule_for",
    "resume",
    "monitor",
    "step_batches",
    "batch_losses",
    "mean_losses",
    "is_due",
    "samples_due",
    "history",
    "finish",
]
