"""Write loadable weights from a checkpoint, or convert, combine and bake adapters. One process; no GPU and no data.

python export.py --checkpoint cogvideox-full/checkpoint-500 --output_dir exported
python export.py --lora RUN OTHER --lora_scale 1 0.6 --output_dir both
python export.py --lora RUN --merge --output_dir baked
"""

import argparse
import itertools
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from common.checkpointing import (
    LORA_FILES,
    adapter_keys,
    atomic_folder,
    check_output_folder,
    comfyui_name,
    save_tensors,
    write_adapter,
)
from trainer.console import run_script, say, warn
from trainer.errors import UserError, first_few, user_input
from trainer.files.checkpoints import Checkpoint, verified_checkpoint
from trainer.files.earlier_releases import adapter_scales_of_first_release
from trainer.files.run_files import EXTRA_FILE
from trainer.files.weights import join_shards
from trainer.model.cogvideox import Base
from trainer.model.exports import (
    ExportLayout,
    check_base,
    checkpoint_weights,
    fitted_config,
    warn_of_formats,
    write_exports,
)
from trainer.model.finding import open_base
from trainer.model.loading import fetch_weights
from trainer.model.stacking import AdapterStack, find_stack, joint_adapter, joint_extras, write_merged
from trainer.run.record import stored_formats, stored_header
from trainer.settings.base_model import ModelSource, base_header, base_in_header, find_base_model
from trainer.settings.checks import not_for_comfyui
from trainer.settings.derived import DTYPES
from trainer.settings.parser import Parser
from trainer.settings.stored import export_settings
from trainer.settings.values import number
from trainer.settings.warnings import comfyui_scale_advice

SINGLE_FILE = "transformer.safetensors"
_DOWNLOADS = Path(".cache/cogtune/downloads")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--checkpoint", single=True, type=Path, help="a checkpoint-N folder of either full training script")
    add(
        "--lora",
        path=True,
        single=True,
        nargs="+",
        help="or else adapters to convert or combine: files, runs' folders or URLs",
    )
    add("--lora_scale", type=number(float), nargs="+", default=[1.0], help="their strengths (1, as trained)")
    add("--merge", action="store_true", help="bake them into the base, as transformer/")
    add(
        "--single_file", action="store_true", help="write a baked or fully trained transformer as one file, for ComfyUI"
    )
    add("--output_dir", type=Path, required=True, help="a new or empty folder; the EMA goes to its ema/")
    add("--lora_formats", nargs="+", choices=tuple(LORA_FILES), help="of an adapter (the run's, or diffusers)")
    add("--save_dtype", choices=("fp32", "bf16", "fp16"), help="type to write (the run's; fp32; the base's to merge)")
    add("--pretrained_model_name_or_path", metavar="MODEL", help="the base; a run knows its own")
    add("--revision", help="branch, tag or commit of a Hub model")
    add("--variant", help="variant of the weight files, such as fp16")
    add("--cache_dir", path=True, help="where Hub downloads go")
    args = parser.parse_args(argv)
    if bool(args.checkpoint) == bool(args.lora):
        parser.error("give either --checkpoint or --lora")
    if args.lora:
        vars(args).update(find_base_model(ModelSource.from_flags(vars(args)), args.lora)._asdict())
    if args.checkpoint and args.lora_scale != [1]:
        parser.error("--lora_scale goes with --lora, which takes a checkpoint's folder too")
    args.single_format = None
    if args.single_file:  # then the format names its tensors, and any adapter is baked in
        if args.lora_formats not in (None, ["diffusers"], ["comfyui"]):
            parser.error("with --single_file, --lora_formats is either diffusers (for kijai's wrapper) or comfyui")
        args.merge, args.single_format, args.lora_formats = True, (args.lora_formats or ["diffusers"])[0], None
    if args.merge and args.lora_formats:
        parser.error("--merge writes a whole transformer, so --lora_formats does not apply")
    return args


def export_checkpoint(folder: Path, checkpoint: Checkpoint, part: str, args: argparse.Namespace) -> None:
    """Export one `part` of a checkpoint: its "weights" or its "ema"."""
    weights = checkpoint_weights(checkpoint.path, checkpoint.is_sharded, part)
    shapes = {name: weight.shape for name, weight in weights.items()}
    settings = export_settings(checkpoint.record.settings, checkpoint.path)
    is_whole = checkpoint.layout["config"] if checkpoint.layout else not settings.rank
    base = _open_base(args, with_weights=True) if is_whole else None  # what did not train comes from the base

    if checkpoint.layout:
        layout = ExportLayout(**checkpoint.layout)
    elif base:
        layout = ExportLayout(adapter={}, config=fitted_config(base.transformer, shapes))
    else:
        layout = ExportLayout(adapter=adapter_scales_of_first_release(settings.lora_alpha, shapes), config=None)
    if base and layout.config:
        check_base(base, layout.config, shapes, checkpoint.changed_frozen)
    if args.lora_formats and not layout.adapter:
        raise UserError(f"{checkpoint.path} holds no adapter: --lora_formats does not apply")

    header = stored_header(checkpoint, ModelSource.from_flags(vars(args)))
    if args.merge and not is_whole:
        with tempfile.TemporaryDirectory() as adapter:
            write_exports(Path(adapter), weights, layout, base, header=header)
            stack = find_stack([adapter], [1.0], _DOWNLOADS)
            _export_stack(folder, stack, _open_base(args, with_weights=True), args)
        return
    _check_formats(args.lora_formats, shapes, header)
    _check_for_comfyui(args, checkpoint.record.model_kind, header)
    formats = list(dict.fromkeys(["diffusers", *(args.lora_formats or stored_formats(checkpoint))]))
    dtype = DTYPES.get(args.save_dtype or settings.save_dtype)
    write_exports(folder, weights, layout, base, formats, dtype, header)
    _join_if_asked(folder, args)


def _export_stack(folder: Path, stack: AdapterStack, base: Base, args: argparse.Namespace) -> None:
    stack = replace(stack, header={**stack.header, **base_header(ModelSource.from_flags(vars(args)))})
    adapter, extras, dtype = joint_adapter(base, stack), joint_extras(stack), DTYPES.get(args.save_dtype)
    _check_for_comfyui(args, base.kind, stack.header)
    if args.merge:
        if stack.header.get("needs") == "control video" and not (base.takes_control or extras):
            raise UserError(f"this adapter needs a control model as its base, or the {EXTRA_FILE} that came with it")
        with user_input():
            check_output_folder(folder)
        with atomic_folder(folder / "transformer") as partial:
            write_merged(partial, base, adapter, extras, dtype, stack.header)
        return _join_if_asked(folder, args)
    _check_formats(args.lora_formats, extras, stack.header)
    formats = list(dict.fromkeys(["diffusers", *(args.lora_formats or ())]))
    with user_input():
        for module, lora_format in itertools.product(adapter, formats):
            adapter_keys(module, lora_format)  # so that nothing is written if one format has no name for a layer
    if adapter:
        write_adapter(folder, adapter, formats, dtype or torch.float32, stack.header)
    if extras:
        save_tensors({name: t.to(dtype or t.dtype) for name, t in extras.items()}, folder / EXTRA_FILE, stack.header)


def _check_for_comfyui(args: argparse.Namespace, kind: str, notes: Mapping[str, str]) -> None:
    """Refuse a file that ComfyUI's own loader would run wrongly, and warn of an image scale that it lacks."""
    if "comfyui" in (args.single_format, *(args.lora_formats or ())) and "1.5" not in kind:
        raise UserError(not_for_comfyui(kind))
    if advice := comfyui_scale_advice(float(notes.get("image_latent_scale", 0))):
        is_for_comfyui = args.single_format or {"comfyui", "kohya"} & set(args.lora_formats or ())
        (warn if is_for_comfyui else say)(advice)


def _join_if_asked(folder: Path, args: argparse.Namespace) -> None:
    if args.single_format:
        rename = comfyui_name if args.single_format == "comfyui" else str
        join_shards(folder / "transformer", folder / SINGLE_FILE, rename)


def _check_formats(formats: list[str] | None, names: Collection[str], notes: Mapping[str, str]) -> None:
    """Refuse formats that cannot carry the wider input layer of --controls. Their loaders would ignore the control."""
    others = [name for name in formats or () if name != "diffusers"]
    if others and notes.get("needs") == "control video" and "patch_embed.proj.weight" in names:
        raise UserError(f"the {others[0]} format cannot carry the wider input projection of --controls: use --merge")
    warn_of_formats(others, notes.get("needs_script"))


def _open_base(args: argparse.Namespace, with_weights: bool) -> Base:
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, cache_dir=args.cache_dir)
    if with_weights:
        fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir, parts=["transformer"])
    return base


def _base_of(checkpoint: Checkpoint) -> ModelSource:
    """Return a checkpoint's base model. It need not be here, since an adapter is exported without it."""
    settings = export_settings(checkpoint.record.settings, checkpoint.path)
    source = ModelSource.from_flags(vars(settings))
    folder = base_in_header(checkpoint.record.export_notes).pretrained_model_name_or_path
    if folder and Path(folder).is_dir():  # the flag may have been relative to another working folder
        return source._replace(pretrained_model_name_or_path=folder)
    return source


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.output_dir.exists() and any(args.output_dir.iterdir()):
        raise UserError(f"{args.output_dir} is not empty: choose another --output_dir")
    if args.lora:
        base = _open_base(args, with_weights=args.merge)
        _export_stack(args.output_dir, find_stack(args.lora, args.lora_scale, _DOWNLOADS), base, args)
        return print(f"wrote {first_few(sorted(args.output_dir.iterdir()), 6)}")
    with user_input():
        checkpoint = verified_checkpoint(args.checkpoint)
        source = ModelSource.from_flags(vars(args)).filled_from(_base_of(checkpoint))
        vars(args).update(source._asdict())
        export_checkpoint(args.output_dir, checkpoint, "weights", args)
        if checkpoint.has_ema:
            export_checkpoint(args.output_dir / "ema", checkpoint, "ema", args)
    print(f"weights after step {checkpoint.step} are in {args.output_dir}")


if __name__ == "__main__":
    run_script(main)
