"""What a checkpoint records about its run: write it, compare it on a resume, and read it for an export."""

import re
import uuid
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import command_line, say, warn
from ..data.cache import files_digest, make_key
from ..data.footage import Footage
from ..data.sources import Source, content_of
from ..errors import UserError, bullets, first_few, user_input
from ..files.run_files import CONFIG, SCRIPT_COPY
from ..library_types import Transformer
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base
from ..model.downloads import is_hub_name
from ..model.exports import export_header
from ..settings.config_file import entry_tokens, read_config
from ..settings.derived import (
    base_in_header,
    export_notes,
    frame_stages,
    global_batch,
    main_shape,
    stored_settings,
    training_shapes,
    was_given,
    with_changes,
)
from ..settings.flags import make_parser
from ..toolbox import checkpointing
from .findings import finding_keys

_BASE_MODEL = "base model (--pretrained_model_name_or_path)"
_SUIT_INIT_LORA = ("--lora_alpha", "--id_token", "--image_latent_scale", "--optimizer", "global batch")
_ABOUT_THE_OUTPUT: tuple[str, ...] = ("output_dir", "resume_from_checkpoint", "save_dtype", "cache_dir")
_ABOUT_THE_OUTPUT += ("push_to_hub", "hub_model_id", "hub_private")
_FOR_EXPORTS = (
    "pretrained_model_name_or_path",
    "revision",
    "variant",
    "cache_dir",
    "rank",
    "lora_alpha",
    "lora_formats",
    "save_dtype",
    "video_resolution_buckets",
    "max_num_frames",
    "height",
    "width",
    "fps",
    "image_latent_scale",
    "id_token",
)


def run_notes(
    args: Namespace,
    base: Base,
    checkpoint: Path | None,
    footage: Footage,
    code: Mapping[str, str],
    matmul: str,
    header: Mapping[str, str],
) -> dict[str, Any]:
    """Collect what each checkpoint records about its run. On a resume, every change is either refused or announced."""
    saved = checkpointing.read_checkpoint_info(checkpoint) if checkpoint else {}
    weights = files_digest(
        Path(args.latent_cache_dir), checkpointing.weight_files(base.folder / "transformer", base.variant)
    )
    data_digest = make_key(
        [_identity(source) for source in [*footage.train, *footage.regularisation]] or len(footage.rows or ())
    )
    fixed = {
        "training script": "train_full_fsdp.py" if args.sharded else "train_cogvideox_lora.py",
        _BASE_MODEL: f"{base.kind} {weights[:12]}",
        "--rank": args.rank,
        "--lora_alpha": args.lora_alpha,
        "--target_modules": sorted(args.target_modules),
        "--id_token": args.id_token or None,
        "--image_latent_scale": args.image_latent_scale,
        "--optimizer": args.optimizer,
        "--controls": "given" if "needs" in header else "not given",
        "global batch (--train_batch_size x --gradient_accumulation_steps x processes)": global_batch(args),
    }
    notes: dict[str, Any] = {
        "run_id": saved.get("run_id", uuid.uuid4().hex[:12]),
        "fixed": fixed,
        "data": data_digest,
        "settings": stored_settings(args),
        "code": {name: make_key(text) for name, text in code.items()},
        "export_notes": header,
        "matmul": matmul,
        "findings": finding_keys(footage),
        "trained_files": sorted({*saved.get("trained_files", ()), *map(content_of, footage.train)}),
        "data_files": sorted(footage.contents),
        "held_out": sorted(footage.held_files),
    }
    if checkpoint:
        _compare_runs(args, checkpoint, saved, notes)
        _compare_data(args, checkpoint, saved, notes, footage)
    return notes | _eval_notes(args, saved, data_digest, make_key([_identity(source) for source in footage.eval]))


def _compare_runs(args: Namespace, checkpoint: Path, saved: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    """Refuse the changes that a resumed run cannot take, and announce the others."""
    # Earlier releases have these two only among their settings.
    before = {f"--{name}": saved["settings"].get(name) or None for name in ("id_token", "image_latent_scale")}
    if conflicts := _changes(before | saved["fixed"], notes["fixed"]):
        advice = f"Restore them ({checkpoint.parent / CONFIG} has them), or start a new run in another --output_dir"
        if has_lora_file(checkpoint) and all(name.startswith(_SUIT_INIT_LORA) for name in conflicts):
            no_word = ["--id_token", ""] if "--id_token" in conflicts and not args.id_token else []  # or it stays
            advice += f". With {command_line('--init_lora', checkpoint, *no_word)}, it starts from these weights"
        raise UserError(f"{checkpoint} cannot be resumed with these changes:{bullets([*conflicts.values()])}\n{advice}")
    for name, change in _changes(saved["settings"], stored_settings(args)).items():
        if name.startswith(("ema_", "lr_warmup")) and (saved["settings"][name] is None or not was_given(args, name)):
            continue  # the run keeps its own, or has no use for it
        unused = ", which a resumed run does not read" if name in ("init_lora", "init_lora_scale") else ""
        say(f"resuming with --{change}{unused}")
    known = {*vars(args), "data_rules"}  # which was a flag of ours
    if dropped := [name for name, value in saved["settings"].items() if value and name not in known]:
        warn(f"{checkpoint} comes from a script with other flags ({first_few(dropped)}): is this the right one?")
    if isinstance(saved.get("code"), dict) and saved["code"] != notes["code"]:  # earlier releases hashed the bytecode
        say(f"resuming with a script that has changed. The copy in {SCRIPT_COPY}/ moves aside, for comparing the two")


def _compare_data(
    args: Namespace, checkpoint: Path, saved: Mapping[str, Any], notes: Mapping[str, Any], footage: Footage
) -> None:
    """Refuse to continue the run in the output folder on another project's data, and announce any smaller change."""
    is_own_run = checkpoint.resolve().parent == Path(args.output_dir).resolve()
    if is_own_run and _is_another_project(args, saved, notes):
        raise UserError(
            f"{args.output_dir} holds a run on other data: most of what {checkpoint.name} was trained on is not in "
            "this data. Give this project another --output_dir. To carry that run on with this data, add "
            f"{command_line('--resume_from_checkpoint', checkpoint)} there"
        )
    # Earlier releases gave every bucket a whole step in each epoch, and chose frames without looking at masks.
    had_old_rules = "data_files" not in saved and saved["settings"].get("data_rules", 1) == 1
    has_other_steps = len(footage.shapes) > 1 and global_batch(args) > 1
    has_other_frames = bool(args.masks and frame_stages(args))
    if saved["data"] != notes["data"] or saved.get("data_files", notes["data_files"]) != notes["data_files"]:
        say("resuming with other clips, captions or frames than before, so the order of clips changes")
    elif had_old_rules and (has_other_steps or has_other_frames):
        say("resuming under today's rules for buckets and masks, so its steps get other clips or frames than before")


def _is_another_project(args: Namespace, saved: Mapping[str, Any], notes: Mapping[str, Any]) -> bool:
    """Whether little of what a checkpoint was trained on is still in the data. Adding or weeding out clips is fine."""
    if "data_files" not in saved and saved["data"] == notes["data"]:
        return False
    before = saved.get("data_files", saved.get("trained_files"))
    if not before:  # earlier releases may have recorded only where the data lay
        places = ("instance_data_root", "dataset_name", "dataset_file")
        return any(Path(saved["settings"].get(name) or "").name != Path(vars(args)[name] or "").name for name in places)
    still_here = set(before) & {*notes["data_files"], *notes["held_out"]}
    is_mostly_gone = len(still_here) < len(before) / 4
    is_mostly_replaced = len(still_here) < min(len(before), len(notes["data_files"])) / 2
    return is_mostly_gone or is_mostly_replaced


def _eval_notes(args: Namespace, saved: Mapping[str, Any], data_digest: str, eval_digest: str) -> dict[str, Any]:
    """Record which clips the eval loss is on, and say so if a resumed run has others."""
    notes = {"eval_digest": eval_digest, "eval_clips": int(eval_digest[:7], 16)}
    if not (saved and saved["settings"].get("eval_steps")):
        return notes
    if not args.eval_steps:  # so that a later resume still knows
        return {name: saved[name] for name in notes if name in saved}
    # Checkpoints of the first two releases do not say, and their rows have no number.
    same_data = saved["data"] == data_digest and saved["settings"].get("eval_data_root") == args.eval_data_root
    if saved.get("eval_digest", eval_digest if same_data else None) == eval_digest:
        return notes | {"eval_clips": saved.get("eval_clips")}
    say(f"the eval clips have changed, so the best checkpoint is chosen among those after step {saved['step']}")
    return notes


def _identity(source: Source) -> tuple[object, ...]:
    """Describe a clip for the digest by which a resume notices other data."""
    paired_files = [paired.digest for _, paired in source.paired_files]
    options = [source.region, source.clip.variants, source.clip.repeats > 1 and source.clip.repeats]
    return source.digest, source.clip.caption, source.shape, source.frames, *paired_files, *filter(None, options)


def as_trained(args: Namespace, checkpoint: Path) -> Namespace:
    """Return the settings that a checkpoint was trained with. Only where and how it is exported comes from `args`."""
    saved = checkpointing.read_checkpoint_info(checkpoint)
    settings = {name: value for name, value in saved["settings"].items() if name not in _ABOUT_THE_OUTPUT}
    formats = list(dict.fromkeys([*stored_formats(saved), *args.lora_formats]))
    trained = with_changes(args, **settings | {"lora_formats": formats})
    trained.flag_origins = replace(args.flag_origins, derived={})
    return trained


def stored_header(info: Mapping[str, Any]) -> dict[str, str]:
    """Read what a checkpoint says for the header of its exports. One of the first release has only its settings.

    The base model is left out, as earlier releases named a folder by its whole path.
    """
    settings = export_settings(info["settings"], Path("checkpoint.json"))
    header = info.get("export_notes") or export_notes(settings, main_shape(training_shapes(settings)))
    return {name: value for name, value in header.items() if not name.startswith("base_")}


def stored_kind(info: Mapping[str, Any]) -> str:
    """Name the base model of a checkpoint, as in CogVideoX-5b."""
    return str(info["fixed"].get(_BASE_MODEL)).partition(" ")[0]


def stored_formats(info: Mapping[str, Any]) -> list[str]:
    """List the formats that a checkpoint's run exports. Earlier releases allowed comfyui for any model."""
    formats = export_settings(info["settings"], Path("checkpoint.json")).lora_formats
    return [name for name in formats if name != "comfyui" or "1.5" in stored_kind(info)]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"{key}: {now} (was {before[key]})" for key, now in after.items() if before.get(key, now) != now}


def use_model_of_run(args: Namespace, sources: Sequence[str | Path]) -> None:
    """Unless the flags name a base model, take the one that the first of these exports or runs names."""
    if args.pretrained_model_name_or_path:
        return
    for path in (Path(source).expanduser() for source in sources):
        header = export_header(path)
        in_header = {"pretrained_model_name_or_path": base_in_header(header)}
        in_header |= {"revision": header.get("base_revision"), "variant": header.get("base_variant")}
        # An earlier release's header names none, and a run that was copied here may name a folder that is not.
        of_run = _model_flags(path)
        named = [flags for flags in (of_run | in_header, of_run) if flags.get("pretrained_model_name_or_path")]
        if found := next((flags for flags in named if not _is_gone(flags["pretrained_model_name_or_path"])), None):
            vars(args).update({name: value for name, value in found.items() if not getattr(args, name)})
            return say(f"{'model':11}{args.pretrained_model_name_or_path}, as in {path}")
        if named:
            gone = named[0]["pretrained_model_name_or_path"]
            raise UserError(f"{path} was trained on {gone}, which is not here: pass --pretrained_model_name_or_path")
    raise UserError(
        "these weights do not name their base model, or name a folder on another machine: "
        "pass --pretrained_model_name_or_path"
    )


def _is_gone(model: Transformer) -> bool:
    return not (Path(model).expanduser().is_dir() or is_hub_name(model))


def _model_flags(path: Path) -> dict[str, Any]:
    """Read the flags that name the base model of the run that a path is or lies in, from a checkpoint or its config."""
    names = ("pretrained_model_name_or_path", "revision", "variant", "cache_dir")
    folders = [path.absolute().parent if path.is_file() else path.absolute()]
    while re.fullmatch(r"ema|peft|transformer|(export|replaced)-\d+", folders[-1].name):
        folders.append(folders[-1].parent)
    for folder in folders:
        for checkpoint in [folder, *reversed(checkpointing.list_checkpoints(folder))]:
            with suppress(ValueError, KeyError, OSError):
                info = checkpointing.read_checkpoint_info(checkpoint)
                return {name: (info.get("minimal_flags") or info["settings"]).get(name) for name in names}
        if (folder / CONFIG).is_file():
            entries = read_config(folder / CONFIG)
            return {name: entries[name] for name in names if isinstance(entries.get(name), str)}
    return {}


def export_settings(settings: Mapping[str, Any], checkpoint: Path) -> Namespace:
    """Parse the stored settings that an export needs, with the same checks as flags."""
    parser = make_parser(sharded=True)
    with user_input(f"the settings in {checkpoint} are damaged: "):
        tokens = entry_tokens({name: settings.get(name) for name in _FOR_EXPORTS}, parser, "checkpoint.json")
        args = parser.parse_known_args(tokens)[0]
        needed = [args.pretrained_model_name_or_path, args.max_num_frames, args.height, args.width]
        if not all(needed) or (args.rank and not args.lora_alpha):
            raise ValueError("they lack the base model, the size or the adapter's alpha")
    return args
