"""Fill in the flags that were left open: from the run that is resumed, from --init_lora, and from the model."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..console import say
from ..engine.ddp import uses_deepspeed
from ..errors import UserError, first_few
from ..files.checkpoints import read_checkpoint
from ..files.earlier_releases import formats_that_still_work, is_stored_config
from ..model.adapter_files import adapter_ranks, find_adapter
from ..model.cogvideox import Base
from ..model.exports import export_header
from ..model.loading import empty_transformer
from ..model.lora import target_layers
from ..model.subsets import AUTO_SHARE, default_frame_count, subset_shape, takes_subsets
from ..toolbox import checkpointing, schedules
from .asked import was_given
from .config_file import read_config
from .derived import training_shapes
from .hardware import default_precision
from .other_trainers import join_factory_buckets


def fill_open_flags(args: Namespace, base: Base) -> None:
    """Give every flag that was left open its value for this model, in place."""
    join_factory_buckets(args, base.native_shape)
    resumed = _resumed_settings(args)
    if resumed:
        _fill_from_resumed_run(args, resumed)
    elif args.init_lora:
        _fill_from_init_lora(args, base)
    _fill_defaults(args, base)

    if "auto" in (args.frame_schedule or ()):
        if len(args.frame_schedule) > 1:
            raise UserError("--frame_schedule auto is a whole schedule: give it alone")
        args.frame_schedule = _auto_frame_schedule(args, base)
    if _has_stored_formats(args, resumed):
        formats = formats_that_still_work(args.lora_formats, base.kind)
        if formats != args.lora_formats:
            say(f"comfyui.safetensors is left out, since ComfyUI's own loader gives {base.kind} wrong positions")
        args.lora_formats = formats


def _resumed_settings(args: Namespace) -> dict[str, Any]:
    """Return the settings of the run that is to be resumed. If there is none, or it is damaged, they are empty."""
    folder = Path(args.output_dir)
    name = args.resume_from_checkpoint
    if not name:
        return {}
    candidates = [folder / name, Path(name)]
    if name == "latest":
        candidates = checkpointing.list_checkpoints(folder)[::-1]
    for path in candidates:
        with suppress(ValueError, OSError):
            return read_checkpoint(path).record.settings
    return {}


def _fill_from_resumed_run(args: Namespace, resumed: dict[str, Any]) -> None:
    """Keep the values that the run started with, where their defaults may have changed since."""
    names = ["frame_schedule"]
    if resumed.get("lr_scheduler") in schedules.WARM_UP_BY_DEFAULT:
        names.append("lr_warmup_steps")
    if resumed.get("use_ema"):
        names += ["ema_power", "ema_inv_gamma"]
    if args.init_lora:  # which is not read again, and may be gone
        names += ["rank", "target_modules", "id_token", "image_latent_scale"]
    for name in names:
        if not was_given(args, name):
            setattr(args, name, resumed.get(name))


def _fill_from_init_lora(args: Namespace, base: Base) -> None:
    """Take the rank, the layers, the trigger word and the image scale from --init_lora, unless flags give them."""
    path = Path(args.init_lora)
    inherited: dict[str, Any] = {}
    with suppress(ValueError, OSError):  # it is no adapter, or its fault is named when it is loaded
        path = find_adapter(args.init_lora, Path(args.latent_cache_dir) / "downloads")
        inherited = _rank_and_layers(args, base, path)
    header = export_header(path)
    inherited["id_token"] = header.get("trigger")
    if header.get("trained_on") == base.kind:
        with suppress(KeyError, ValueError):
            inherited["image_latent_scale"] = float(header["image_latent_scale"])

    for name, value in inherited.items():
        is_open = name not in args.asked.values and not args.asked.flags[name].by_script
        if is_open and value not in (None, getattr(args, name)):
            setattr(args, name, value)
            shown = first_few(value, 8) if isinstance(value, list) else value
            say(f"--{name} is {shown}, as in {args.init_lora}")


def _rank_and_layers(args: Namespace, base: Base, adapter: Path) -> dict[str, Any]:
    """Return the --rank, and if they must change the --target_modules, that fit an adapter's file."""
    model = empty_transformer(base)
    ranks = adapter_ranks(adapter, (name for name, _ in model.named_modules()))
    rank = max(ranks.values())
    adapted = ranks.keys()
    targeted = target_layers(model, args.target_modules).keys()
    if targeted == adapted or (targeted > adapted and args.rank == rank):
        return {"rank": rank}

    # A name without its block, such as attn1.to_q, stands for that layer in every block.
    endings = sorted({name.split(".", 2)[2] if "blocks" in name else name for name in adapted})
    is_in_every_block = target_layers(model, endings).keys() == adapted
    return {"rank": rank, "target_modules": endings if is_in_every_block else sorted(adapted)}


def _fill_defaults(args: Namespace, base: Base) -> None:
    """Fill in the defaults that depend on the model, the device or other flags."""
    holds_clips_out = args.eval_data_root or args.eval_share
    has_loss_scaler = not args.sharded and not uses_deepspeed()
    defaults = {
        "max_num_frames": base.native_shape.frames,
        "height": base.native_shape.height,
        "width": base.native_shape.width,
        "fps": float(base.native_fps),
        "recompute": "full" if args.gradient_checkpointing else "auto",
        "learning_rate": _default_learning_rate(args),
        "lora_alpha": float(args.rank) if args.rank else None,
        "image_latent_scale": base.stock_image_scale if base.takes_image else None,
        "eval_steps": args.checkpointing_steps if holds_clips_out else None,
        "ema_power": 1.0 if args.ema_inv_gamma else 0.75,
        "ema_inv_gamma": 1.0,
        "mixed_precision": default_precision(base, args.dry_run, may_be_fp16=has_loss_scaler),
    }
    for name, value in defaults.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    if args.window_stride and not was_given(args, "windows"):
        args.windows = 0  # all of them
    args.lora_formats = list(dict.fromkeys(["diffusers", *args.lora_formats]))


def _default_learning_rate(args: Namespace) -> float:
    if args.optimizer == "prodigy":
        return 1.0
    if args.optimizer == "muon":
        return 3e-4
    trains_all_weights = args.sharded and not args.rank
    return 1e-5 if trains_all_weights else 1e-4


def _auto_frame_schedule(args: Namespace, base: Base) -> list[str] | None:
    """Return the recommended --frame_schedule for this model and shape, or None if no frame can be left out."""
    longest = max(training_shapes(args))
    # A step must keep a frame to learn from, beside those that the model is given, or that a mask may leave out.
    given_frames = base.takes_image + bool(args.last_frame)
    fewest = 1 + max(given_frames, bool(args.masks))
    count = max(default_frame_count(base, longest), fewest)
    if not takes_subsets(base) or subset_shape(base, longest, count) == longest:
        return None
    return [f"{count}:{AUTO_SHARE}"]


def _has_stored_formats(args: Namespace, resumed: dict[str, Any]) -> bool:
    """Whether --lora_formats is that of a stored run. Such a run goes on without a format that a new one refuses."""
    if "comfyui" in resumed.get("lora_formats", ()):
        return True
    if "lora_formats" in args.asked.typed or not args.config:
        return False
    return is_stored_config(read_config(Path(args.config)))
