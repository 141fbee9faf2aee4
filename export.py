"""Write loadable weights from a checkpoint, or convert, combine and bake adapters. One process; no GPU and no data.

python export.py --checkpoint cogvideox-full/checkpoint-500 --output_dir exported
python export.py --lora RUN OTHER --lora_scale 1 0.6 --output_dir both
python export.py --lora RUN --merge --output_dir baked
"""

import argparse
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from common.checkpointing import (
    LORA_FILES,
    Adapter,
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
from trainer.files.earlier_releases import adapter_scales_without_layout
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


@dataclass(frozen=True)
class Output:
    """What to write."""

    merge: bool  # bake any adapter into the base, and write a whole transformer
    lora_formats: Sequence[str]  # of an adapter. Empty if the flag was not given
    single_file_format: str | None  # whose names the tensors get, if the transformer is joined into one file
    save_dtype: str | None


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    source = ModelSource.from_flags(vars(args))
    if args.lora:
        source = find_base_model(source, args.lora)
    output = choose_output(args)
    folder = args.output_dir
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty: choose another --output_dir")

    if args.lora:
        base = _open_base(source, with_weights=output.merge)
        stack = find_stack(args.lora, args.lora_scale, _DOWNLOADS)
        export_adapters(folder, stack, base, source, output)
        print(f"wrote {first_few(sorted(folder.iterdir()), 6)}")
    else:
        with user_input():
            checkpoint = verified_checkpoint(args.checkpoint)
            source = source.filled_from(_base_of(checkpoint))
            export_checkpoint(folder, checkpoint, "weights", source, output)
            if checkpoint.has_ema:
                export_checkpoint(folder / "ema", checkpoint, "ema", source, output)
        print(f"weights after step {checkpoint.step} are in {folder}")


# ---- Flags ----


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
    if args.checkpoint and args.lora_scale != [1]:
        parser.error("--lora_scale goes with --lora, which takes a checkpoint's folder too")
    if args.single_file and args.lora_formats not in (None, ["diffusers"], ["comfyui"]):
        parser.error("with --single_file, --lora_formats is either diffusers (for kijai's wrapper) or comfyui")
    if args.merge and args.lora_formats and not args.single_file:
        parser.error("--merge writes a whole transformer, so --lora_formats does not apply")
    return args


def choose_output(args: argparse.Namespace) -> Output:
    """Return what the flags ask to write."""
    formats = args.lora_formats or []
    if args.single_file:  # any adapter is baked in, and the format only names the tensors
        file_format = formats[0] if formats else "diffusers"
        return Output(merge=True, lora_formats=[], single_file_format=file_format, save_dtype=args.save_dtype)
    return Output(merge=args.merge, lora_formats=formats, single_file_format=None, save_dtype=args.save_dtype)


# ---- From a checkpoint ----


def export_checkpoint(folder: Path, checkpoint: Checkpoint, part: str, source: ModelSource, output: Output) -> None:
    """Export one `part` of a checkpoint: its "weights" or its "ema"."""
    weights = checkpoint_weights(checkpoint.path, checkpoint.is_sharded, part)
    shapes = {name: weight.shape for name, weight in weights.items()}
    settings = export_settings(checkpoint.record.settings, checkpoint.path)

    # A full fine-tune takes whatever did not train from the base. An adapter needs no base.
    is_full_fine_tune = bool(checkpoint.layout["config"]) if checkpoint.layout else not settings.rank
    base = _open_base(source, with_weights=True) if is_full_fine_tune else None
    layout = _layout_of(checkpoint, shapes, base, settings.lora_alpha)
    if base and layout.config:
        check_base(base, layout.config, shapes, checkpoint.changed_frozen)
    if output.lora_formats and not layout.adapter:
        raise UserError(f"{checkpoint.path} holds no adapter: --lora_formats does not apply")

    header = stored_header(checkpoint, source)
    if output.merge and not is_full_fine_tune:
        # Export the adapter first, and then bake it in like any other.
        with tempfile.TemporaryDirectory() as adapter_folder:
            write_exports(Path(adapter_folder), weights, layout, base, header=header)
            stack = find_stack([adapter_folder], [1.0], _DOWNLOADS)
            export_adapters(folder, stack, _open_base(source, with_weights=True), source, output)
        return

    _check_formats(output.lora_formats, shapes, header)
    _check_for_comfyui(output, checkpoint.record.model_kind, header)
    formats = _with_diffusers(output.lora_formats or stored_formats(checkpoint))
    dtype = DTYPES.get(output.save_dtype or settings.save_dtype)
    write_exports(folder, weights, layout, base, formats=formats, dtype=dtype, header=header)
    if output.single_file_format:
        _write_single_file(folder, output.single_file_format)


def _layout_of(
    checkpoint: Checkpoint, shapes: Mapping[str, torch.Size], base: Base | None, lora_alpha: float
) -> ExportLayout:
    """Return the layout that a checkpoint records, or else work one out. Only a full fine-tune has a `base`."""
    if checkpoint.layout:
        return ExportLayout(**checkpoint.layout)
    if base:
        return ExportLayout(adapter={}, config=fitted_config(base.transformer, shapes))
    return ExportLayout(adapter=adapter_scales_without_layout(lora_alpha, shapes), config=None)


def _base_of(checkpoint: Checkpoint) -> ModelSource:
    """Return a checkpoint's base model. It need not be here, since an adapter is exported without it."""
    settings = export_settings(checkpoint.record.settings, checkpoint.path)
    source = ModelSource.from_flags(vars(settings))
    folder = base_in_header(checkpoint.record.export_notes).pretrained_model_name_or_path
    if folder and Path(folder).is_dir():  # the flag may have been relative to another working folder
        return source._replace(pretrained_model_name_or_path=folder)
    return source


# ---- From adapters ----


def export_adapters(folder: Path, stack: AdapterStack, base: Base, source: ModelSource, output: Output) -> None:
    """Sum the adapters into one, and write the sum as an adapter or baked into the base."""
    stack = replace(stack, header={**stack.header, **base_header(source)})
    header = stack.header
    adapter = joint_adapter(base, stack)
    extras = joint_extras(stack)
    dtype = DTYPES.get(output.save_dtype or "")
    _check_for_comfyui(output, base.kind, header)

    if output.merge:
        _write_baked(folder, base, adapter, extras, dtype, header)
        if output.single_file_format:
            _write_single_file(folder, output.single_file_format)
    else:
        _check_formats(output.lora_formats, extras, header)
        _write_adapter_files(folder, adapter, extras, _with_diffusers(output.lora_formats), dtype, header)


def _write_baked(
    folder: Path,
    base: Base,
    adapter: Adapter,
    extras: Mapping[str, torch.Tensor],
    dtype: torch.dtype | None,
    header: Mapping[str, str],
) -> None:
    """Write transformer/: the base, with the adapter and the extra weights baked in."""
    if header.get("needs") == "control video" and not (base.takes_control or extras):
        raise UserError(f"this adapter needs a control model as its base, or the {EXTRA_FILE} that came with it")
    with user_input():
        check_output_folder(folder)
    with atomic_folder(folder / "transformer") as unfinished:
        write_merged(unfinished, base, adapter, extras, dtype, header)


def _write_adapter_files(
    folder: Path,
    adapter: Adapter,
    extras: Mapping[str, torch.Tensor],
    formats: list[str],
    dtype: torch.dtype | None,
    header: Mapping[str, str],
) -> None:
    """Write the adapter in each format, and the extra weights beside it."""
    with user_input():  # so that nothing is written if one format has no name for a layer
        for module in adapter:
            for lora_format in formats:
                adapter_keys(module, lora_format)
    if adapter:
        write_adapter(folder, adapter, formats, dtype or torch.float32, header)
    if extras:
        tensors = {name: tensor.to(dtype or tensor.dtype) for name, tensor in extras.items()}
        save_tensors(tensors, folder / EXTRA_FILE, header)


# ---- For both ----


def _open_base(source: ModelSource, with_weights: bool) -> Base:
    """Read the base model's configs, and download its transformer if the weights are needed."""
    name = source.pretrained_model_name_or_path
    base = open_base(name, revision=source.revision, variant=source.variant, cache_dir=source.cache_dir)
    if with_weights:
        fetch_weights(base, name, cache_dir=source.cache_dir, parts=["transformer"])
    return base


def _with_diffusers(formats: Sequence[str]) -> list[str]:
    """Return the formats without repeats, after diffusers' own, which is always written."""
    return list(dict.fromkeys(["diffusers", *formats]))


def _write_single_file(folder: Path, file_format: str) -> None:
    """Join the shards of transformer/ into one file, with that format's names for the tensors."""
    rename = comfyui_name if file_format == "comfyui" else str  # str leaves a name as it is
    join_shards(folder / "transformer", folder / SINGLE_FILE, rename)


def _check_formats(formats: Sequence[str], tensor_names: Collection[str], header: Mapping[str, str]) -> None:
    """Refuse formats that cannot carry the wider input layer of --controls. Their loaders would ignore the control."""
    others = [name for name in formats if name != "diffusers"]
    has_wider_input = header.get("needs") == "control video" and "patch_embed.proj.weight" in tensor_names
    if others and has_wider_input:
        raise UserError(f"the {others[0]} format cannot carry the wider input projection of --controls: use --merge")
    warn_of_formats(others, header.get("needs_script"))


def _check_for_comfyui(output: Output, model_kind: str, header: Mapping[str, str]) -> None:
    """Refuse a file that ComfyUI's own loader would run wrongly, and warn of an image scale that ComfyUI lacks."""
    formats = {output.single_file_format, *output.lora_formats}
    if "comfyui" in formats and "1.5" not in model_kind:
        raise UserError(not_for_comfyui(model_kind))
    advice = comfyui_scale_advice(float(header.get("image_latent_scale", 0)))
    if not advice:
        return
    if output.single_file_format or "comfyui" in formats or "kohya" in formats:
        warn(advice)
    else:
        say(advice)


if __name__ == "__main__":
    run_script(main)
