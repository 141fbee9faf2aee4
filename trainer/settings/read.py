"""Read a run's settings: parse the command line and the config file, and fill in what depends on the model."""

import argparse
import os
import pickle
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..console import say
from ..engine.ddp import read_zero_config, uses_deepspeed
from ..errors import UserError, first_few, user_input
from ..model.adapter_files import adapter_ranks, find_adapter
from ..model.cogvideox import Base, check_shape
from ..model.exports import export_header
from ..model.finding import open_base
from ..model.loading import empty_transformer
from ..model.lora import target_layers
from ..model.subsets import AUTO_SHARE, subset_shape, takes_subsets, usual_count
from ..toolbox import checkpointing, devices, optimizers, samplers, schedules
from .checks import conflicts_in_flags, conflicts_with_machine, conflicts_with_model, raise_conflicts, warn_of_settings
from .config_file import config_layers, entry_tokens, is_stored_config, unset_flags
from .derived import (
    FlagOrigins,
    Settings,
    as_the_run_uses_it,
    base_in_header,
    optimizer_for,
    schedule_for,
    stored_settings,
    training_shapes,
)
from .flags import make_parser
from .hardware import announce_device, find_gpu_problem, lacks_bf16, refuse_old_gpu, refuse_the_cpu_by_accident
from .other_trainers import REASONS, join_factory_buckets, optimizer_name

_PATHS = (
    "instance_data_root",
    "dataset_file",
    "eval_data_root",
    "class_data_dir",
    "latent_cache_dir",
    "output_dir",
    "cache_dir",
    "dataset_name",
    "init_lora",
    "logging_dir",
    "video_column",
    "caption_column",
)
# Pairs of flags that say one thing in two ways. The command line's takes the place of a config's.
_REPLACES = {"eval_share": "eval_data_root", "eval_data_root": "eval_share", "num_train_epochs": "max_train_steps"}


def read_settings(
    argv: list[str] | None, sharded: bool, add_flags: Callable[..., None] | None = None
) -> tuple[Namespace, Base]:
    """Parse and check the flags, and read the base checkpoint's configs. No weights or data are read."""
    gpu_problem = find_gpu_problem()
    args = parse_flags(argv, sharded, add_flags)
    for name in _PATHS:
        setattr(args, name, getattr(args, name) and os.path.expanduser(getattr(args, name)))
    if (launched := os.environ.get("ACCELERATE_MIXED_PRECISION")) in ("fp16", "bf16"):
        args.mixed_precision = args.mixed_precision or launched
    if (args.sample_only or args.max_train_steps == 0) and "resume_from_checkpoint" not in args.flag_origins.typed:
        args.resume_from_checkpoint = None  # a config's, which is meant for training
    asked = stored_settings(args)
    if args.init_lora and not args.pretrained_model_name_or_path:
        args.pretrained_model_name_or_path = base_in_header(export_header(Path(args.init_lora)))
    with user_input("--optimizer: "):
        args.optimizer = optimizer_name(args.optimizer, args.use_8bit_adam, args.use_4bit, args.use_torchao)
    raise_conflicts(conflicts_in_flags(args))
    needs_device = not (args.dry_run or args.check_data)
    if gpu_problem:  # which may explain a refusal below
        announce_device(gpu_problem)
    if needs_device:
        refuse_old_gpu()
        raise_conflicts(conflicts_with_machine(args))
    if uses_deepspeed():
        read_zero_config()
    hub = {"cache_dir": args.cache_dir, "token": args.hub_token}
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, **hub)
    if needs_device:
        refuse_the_cpu_by_accident(gpu_problem, base)
    join_factory_buckets(args, base.native_shape)
    _fill_from_resumed_run(args)
    if args.init_lora and not resumed_settings(args):
        _fit_to_init_lora(args, base)
    _fill_defaults(args, base)
    if "auto" in (args.frame_schedule or ()):
        args.frame_schedule = _auto_frame_schedule(args, base)
    _drop_stored_comfyui(args, base)
    resolved = stored_settings(args)
    changed = [name for name in asked if asked[name] != resolved[name]]
    derived = {name: [asked[name], resolved[name]] for name in changed if not name.endswith(("buckets", "formats"))}
    args.flag_origins = replace(args.flag_origins, derived=derived)
    for shape in training_shapes(args):
        check_shape(base, shape)
    raise_conflicts(conflicts_with_model(args, base))
    base = as_the_run_uses_it(base, args)

    # Build each part once on dummy values, so that a bad option fails now and not after the encoding.
    _try_optimizer(args)
    with user_input("--lr_scheduler: "):
        schedule_for(args, args.max_train_steps or 1)
    with user_input("--timestep_sampler: "):
        samplers.timesteps_from_uniforms(
            torch.zeros(1), base.alphas_cumprod, args.timestep_sampler, args.timestep_sampler_args
        )
    if not gpu_problem:
        announce_device(None)
    warn_of_settings(args, base)
    return args, base


def parse_flags(argv: list[str] | None, sharded: bool, add_flags: Callable[..., None] | None = None) -> Namespace:
    """Parse the command line, over the config file, over the defaults. The file gets the same checks as flags."""
    parser, argv = make_parser(sharded, add_flags), sys.argv[1:] if argv is None else [str(token) for token in argv]
    repeated = parser.check_repeats(argv)
    required = [action for action in parser._actions if action.required]
    for action in required:  # checked below, since it may be in either the file or the command line
        action.required = False
    defaults = vars(parser.parse_known_args([])[0])

    def parse(words: list[str]) -> dict[str, Any]:
        parsed, unknown = parser.parse_known_args(words)
        parser.refuse_unknown(unknown, REASONS)
        return vars(parsed)

    parser._defaults.clear()
    for action in parser._actions:  # from here on, a result holds only the flags that were given
        action.default = argparse.SUPPRESS
    typed = parse(argv)
    from_file: dict[str, Any] = {}
    for path, entries in config_layers(typed["config"]) if typed.get("config") else ():
        tokens = entry_tokens(entries, parser, str(path))
        with user_input(f"{path}: "):
            from_file = _overruled(from_file, parse(tokens), unset_flags(entries, parser))
    stated = _overruled(from_file, typed)

    given = typed.keys() | {name for name, value in stated.items() if value != defaults[name]}
    if missing := [action.option_strings[0] for action in required if action.dest not in stated]:
        parser.error(f"this script needs {' and '.join(missing)}")
    args = Settings(**defaults | stated, sharded=sharded)
    args.flag_origins = FlagOrigins(list(defaults), parser.own_flags, set(typed), set(stated), given, repeated)
    return args


def _overruled(earlier: dict[str, Any], later: dict[str, Any], unset: Collection[str] = ()) -> dict[str, Any]:
    """Return the earlier flags under the later ones, without those that the later ones unset or replace."""
    replaced = {_REPLACES.get(name) for name in later}
    return {name: value for name, value in earlier.items() if name not in unset and name not in replaced} | later


def _try_optimizer(args: Namespace) -> None:
    """Build the optimizer on a dummy weight, so that a bad option fails before the encoding."""
    is_known = args.optimizer in optimizers.OPTIMIZERS
    weight = torch.ones(2, 2, device="cpu" if is_known else devices.best_device(), requires_grad=True)
    with user_input("--optimizer_args: "):
        optimizer = optimizer_for(args, [weight], offload=False)
    if is_known:
        return
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval") and args.optimizer_args.get("use_schedulefree", True):
        raise UserError(
            f"--optimizer {args.optimizer} is schedule-free: its results are in averaged weights, which the eval loss, "
            "samples and exports here would not use. A constant schedule with --use_ema does much the same"
        )
    weight.grad = torch.ones_like(weight)
    try:
        optimizer.step()
    except Exception as error:  # any class may be named, and may raise anything
        raise UserError(f"--optimizer {args.optimizer} cannot take a plain step: {error}") from error
    try:
        with tempfile.TemporaryDirectory() as folder:
            checkpointing.save_state(Path(folder), 1, {"weight": weight}, optimizer)
    except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
        raise UserError(f"a run with --optimizer {args.optimizer} could not be resumed: {error}") from error


def resumed_settings(args: Namespace) -> dict[str, Any]:
    """Read the settings of the run that is to be resumed. If there is none, or it is damaged, they are empty."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if not wanted:
        return {}
    paths = (
        checkpointing.list_checkpoints(folder)[::-1]
        if wanted == "latest"
        else [folder / wanted, Path(wanted).expanduser()]
    )
    for checkpoint in paths:
        with suppress(ValueError, KeyError, TypeError, OSError):
            return dict(checkpointing.read_checkpoint_info(checkpoint)["settings"])
    return {}


def _fill_from_resumed_run(args: Namespace) -> None:
    """Where no flag gives these values, keep those that the run started with, whatever today's defaults are."""
    if not (started := resumed_settings(args)):
        return
    kept = {}
    if started.get("lr_scheduler") in schedules.WARM_UP_BY_DEFAULT:
        kept["lr_warmup_steps"] = started.get("lr_warmup_steps")
    if started.get("use_ema"):
        kept |= {"ema_power": started.get("ema_power") or 0.0, "ema_inv_gamma": started.get("ema_inv_gamma")}
    if args.init_lora:  # which is not read again, and may be gone
        kept |= {name: started.get(name) for name in ("rank", "target_modules", "id_token", "image_latent_scale")}
    for name, value in kept.items():
        if name not in args.flag_origins.given:
            setattr(args, name, value)


def _drop_stored_comfyui(args: Namespace, base: Base) -> None:
    """Earlier releases wrote this format for every model. Their runs go on without it, where a new run is refused."""
    is_resumed = "comfyui" in resumed_settings(args).get("lora_formats", ())
    is_repeated = "lora_formats" not in args.flag_origins.typed and args.config and is_stored_config(args.config)
    if "comfyui" in args.lora_formats and not base.transformer["patch_size_t"] and (is_resumed or is_repeated):
        args.lora_formats.remove("comfyui")
        say(f"comfyui.safetensors is left out, since ComfyUI's own loader gives {base.kind} wrong positions")


def _fit_to_init_lora(args: Namespace, base: Base) -> None:
    """Take the rank, the layers, the trigger word and the image scale from --init_lora, unless flags give them."""
    info, path, found = args.flag_origins, Path(args.init_lora), {}
    with suppress(ValueError, OSError):  # it is no adapter, or its fault is named when it is loaded
        path = find_adapter(args.init_lora, Path(args.latent_cache_dir) / "downloads")
        found = _rank_and_layers(args, base, path)
    header = export_header(path)
    found["id_token"] = header.get("trigger")
    if header.get("trained_on") == base.kind:
        with suppress(KeyError, ValueError):
            found["image_latent_scale"] = float(header["image_latent_scale"])
    for name, value in found.items():
        if name not in info.stated and name not in info.own and value not in (None, getattr(args, name)):
            setattr(args, name, value)
            say(f"--{name} is {first_few(value, 8) if isinstance(value, list) else value}, as in {args.init_lora}")


def _rank_and_layers(args: Namespace, base: Base, adapter: Path) -> dict[str, Any]:
    model = empty_transformer(base)
    ranks = adapter_ranks(adapter, (name for name, _ in model.named_modules()))
    rank, usual = max(ranks.values()), target_layers(model, args.target_modules).keys()
    if usual == ranks.keys() or (usual > ranks.keys() and args.rank == rank):
        return {"rank": rank}
    endings = sorted({name.split(".", 2)[2] if "blocks" in name else name for name in ranks})
    is_regular = target_layers(model, endings).keys() == ranks.keys()
    return {"rank": rank, "target_modules": endings if is_regular else sorted(ranks)}


def _auto_frame_schedule(args: Namespace, base: Base) -> list[str] | None:
    """Return the recommended --frame_schedule for this model and shape. A resumed run keeps the one that it has."""
    if len(args.frame_schedule) > 1:
        raise UserError("--frame_schedule auto is a whole schedule: give it alone")
    if started := resumed_settings(args):
        return started.get("frame_schedule")
    longest = max(training_shapes(args))
    fewest = 1 + max(base.takes_image + bool(args.last_frame), bool(args.masks))  # one more than the model is given
    count = max(usual_count(base, longest), fewest)
    if not takes_subsets(base) or subset_shape(base, longest, count) == longest:
        return None
    return [f"{count}:{AUTO_SHARE}"]


def _fill_defaults(args: Namespace, base: Base) -> None:
    """Fill in the defaults that depend on the model, the device or other flags."""

    def default(name: str, value: Any) -> None:
        if getattr(args, name) is None:
            setattr(args, name, value)

    for name, value in zip(("max_num_frames", "height", "width"), base.native_shape):
        default(name, value)
    default("fps", float(base.native_fps))
    default("recompute", "full" if args.gradient_checkpointing else "auto")
    default("learning_rate", {"prodigy": 1.0, "muon": 3e-4}.get(args.optimizer))
    default("learning_rate", 1e-5 if args.sharded and not args.rank else 1e-4)
    default("lora_alpha", args.rank and float(args.rank))
    default("image_latent_scale", base.image_latent_scale if base.takes_image else None)
    default("eval_steps", args.checkpointing_steps if args.eval_data_root or args.eval_share else None)
    default("ema_power", 1.0 if args.ema_inv_gamma else 0.75)
    default("ema_inv_gamma", 1.0)
    args.lora_formats = list(dict.fromkeys(["diffusers", *args.lora_formats]))

    if devices.best_device().type == "cpu" and not args.dry_run:
        default("mixed_precision", "no")
    half = (base.native_dtype == torch.float16 or lacks_bf16()) and not args.sharded and not uses_deepspeed()
    default("mixed_precision", "fp16" if half else "bf16")
