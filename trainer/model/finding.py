"""Find a base model, in a folder or on the Hub: read its configs, and download its weights."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError
from .cogvideox import Base
from .downloads import download
from .stock import SCHEDULER_DEFAULTS, TRANSFORMER_DEFAULTS, VAE_DEFAULTS, noise_table, with_defaults

PARTS = ("transformer", "vae", "text_encoder")
# Only files that diffusers fetches too, so that a model which it has cached loads offline.
_SMALL_FILES = ["model_index.json", *(f"{part}/config.json" for part in PARTS), "scheduler/*.json", "tokenizer/*"]


def open_base(name: str, revision: str | None = None, variant: str | None = None, **hub: Any) -> Base:
    """Read a checkpoint's configs. From the Hub only small files are fetched; see `fetch_weights`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = download(name, "model", revision=revision, allow_patterns=_SMALL_FILES, **hub)
    if not (folder / "transformer/config.json").is_file():
        if (folder.absolute().parent / "transformer/config.json").is_file():
            advice = "give the folder above it"
        else:
            advice = "it should hold transformer/, vae/, text_encoder/ and so on"
        raise UserError(f"{name} is not a CogVideoX model in diffusers' layout (no transformer/config.json): {advice}")
    if not (folder / "vae").exists() and not (folder / "scheduler").exists():
        raise UserError(
            f"{name} is a fine-tune, with no VAE or T5: give its base model here, and it as --transformer to sample.py "
            "or as --init_lora to train_full_fsdp.py"
        )
    transformer = read_config(folder / "transformer/config.json", "CogVideoXTransformer3DModel")
    vae = read_config(folder / "vae/config.json", "AutoencoderKLCogVideoX")
    scheduler = read_config(folder / "scheduler/scheduler_config.json", "CogVideoX")
    base = base_from_configs(transformer, vae, scheduler, folder, variant)
    return replace(base, takes_control=_takes_control(base))


def base_from_configs(
    transformer: Mapping[str, Any],
    vae: Mapping[str, Any],
    scheduler: Mapping[str, Any],
    folder: Path = Path(),
    variant: str | None = None,
) -> Base:
    """Make a `Base` from the three configs, with diffusers' defaults for any key that they lack."""
    prediction_type = with_defaults(scheduler, SCHEDULER_DEFAULTS)["prediction_type"]
    if prediction_type != "v_prediction":
        raise UserError(f"the scheduler in {folder} predicts {prediction_type}; CogVideoX predicts v")
    return Base(
        folder=folder,
        variant=variant,
        transformer=with_defaults(transformer, TRANSFORMER_DEFAULTS),
        vae=with_defaults(vae, VAE_DEFAULTS),
        scheduler=dict(scheduler),
        alphas_cumprod=noise_table(scheduler),
    )


def read_config(path: Path, expected_class: str) -> dict[str, Any]:
    """Read a part's config. Refuse a quantised part, and one whose class does not begin with `expected_class`."""
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        class_name = str(config.get("_class_name", expected_class))
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is missing or is not a config: download the model again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    refuse_quantised(path.parent, config)
    if not class_name.startswith(expected_class):
        raise UserError(f"{path} describes a {class_name}, not a {expected_class}: this is not a CogVideoX model")
    return config


def refuse_quantised(folder: Path, config: Mapping[str, Any]) -> None:
    if config.get("quantization_config"):
        raise UserError(f"{folder} is quantised. Give the plain model: --base_precision quantises it here")


def _takes_control(base: Base) -> bool:
    """Whether the base is a control model. Only the pipeline named in model_index.json tells one from an I2V model."""
    pipeline = ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        index = json.loads((base.folder / "model_index.json").read_text(encoding="utf-8"))
        pipeline = str(index["_class_name"])
    has_i2v_parts = base.has_one_shape or base.transformer["ofs_embed_dim"]
    names_control = "control" in pipeline.lower()
    names_text_to_video = pipeline == "CogVideoXPipeline" and not has_i2v_parts
    # `takes_image` means doubled input channels. In a text-to-video pipeline, those can only be for a control video.
    return base.takes_image and (names_control or names_text_to_video)


def check_task(base: Base) -> None:
    """Refuse a base whose input is not a video, alone or with its first frame or a control video."""
    channels = base.transformer["in_channels"]
    latent_channels = base.vae["latent_channels"]
    if channels == 2 * latent_channels + 1:
        kind = "an inpainting model, such as CogVideoX-Fun's InP"
        advice = "train and sample it with recipes/inpaint.py"
    elif channels not in (latent_channels, 2 * latent_channels) or base.transformer["out_channels"] != latent_channels:
        kind = "a model with widened layers"
        advice = "docs/hacking.md shows how a script can feed them"
    else:
        return
    raise UserError(f"{base.folder} is {kind}, with {channels} input channels: {advice}")


def download_weights(base: Base, name: str, parts: Sequence[str], **hub: Any) -> None:
    """Download the weights of these parts, in the base's variant only."""
    if base.variant:
        files = [f"*{base.variant}*.safetensors", f"*.safetensors.index.{base.variant}.json"]
        other_variants = []
    else:
        files = ["*.safetensors", "*.safetensors.index.json"]
        other_variants = ["*.fp16*", "*.bf16*"]
    download(
        name,
        "model",
        # The snapshot's folder is named after its commit, so the weights belong to the configs already read.
        revision=base.folder.name,
        allow_patterns=[f"{part}/{file}" for part, file in itertools.product(parts, files)],
        ignore_patterns=other_variants,
        # A file that is cut off starts again, so with one at a time a cut costs one shard at most.
        max_workers=1,
        **hub,
    )
