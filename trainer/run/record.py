"""Describe a run for its checkpoints, and compare it with the run that it resumes."""

import uuid
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import command_line, say, warn
from ..data.cache import file_digest, make_key
from ..data.footage import Footage
from ..data.hashing import files_digest
from ..data.sources import Source, content_of
from ..errors import UserError, bullets, first_few, without_url_secrets
from ..files.checkpoints import BASE_MODEL, Checkpoint, RunRecord
from ..files.earlier_releases import formats_that_still_work
from ..files.run_files import CONFIG, SCRIPT_COPY
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base
from ..settings.asked import flags_with, was_given, with_changes
from ..settings.base_model import ModelSource, base_header
from ..settings.derived import frame_stages, global_batch, warmup_steps
from ..settings.stored import export_settings, stored_settings
from ..toolbox import checkpointing, schedules
from ..versions import installed_versions
from .findings import finding_keys

_GLOBAL_BATCH = "global batch (--train_batch_size x --gradient_accumulation_steps x processes)"
# With other values for these, a new run can still start from the checkpoint's adapter.
_SUIT_INIT_LORA = {"--lora_alpha", "--id_token", "--image_latent_scale", "--optimizer", _GLOBAL_BATCH}


def describe_run(
    args: Namespace,
    base: Base,
    footage: Footage,
    *,
    resumed: Checkpoint | None,
    script_texts: Mapping[str, str],
    matmul: str,
    header: dict[str, str],
) -> RunRecord:
    """Return what each checkpoint records about this run. On a resume, every change is either refused or announced."""
    weight_files = checkpointing.weight_files(base.folder / "transformer", base.variant)
    weights_digest = files_digest(Path(args.latent_cache_dir), weight_files)
    clips = [_identity(source) for source in [*footage.train, *footage.regularisation]]
    eval_digest = make_key([_identity(source) for source in footage.eval])
    trained_files = set(map(content_of, footage.train))
    if resumed:
        trained_files.update(resumed.record.trained_files or ())

    record = RunRecord(
        run_id=resumed.record.run_id if resumed else uuid.uuid4().hex[:12],
        settings=stored_settings(args),
        fixed={
            "training script": "train_full_fsdp.py" if args.sharded else "train_cogvideox_lora.py",
            BASE_MODEL: f"{base.kind} {weights_digest[:12]}",
            "--controls": "given" if "needs" in header else "not given",
            _GLOBAL_BATCH: global_batch(args),
            **_fixed_paths(args),
        },
        export_notes=header,
        data=make_key(clips or len(footage.rows or ())),
        code={name: make_key(text) for name, text in script_texts.items()},
        versions=installed_versions(),
        matmul=matmul,
        findings=finding_keys(footage),
        data_files=sorted(footage.contents),
        trained_files=sorted(trained_files),
        held_out=sorted(footage.held_files),
        eval_digest=eval_digest,
        eval_clips=int(eval_digest[:7], 16),
    )
    if not resumed:
        return record
    _refuse_fixed_changes(args, resumed, record)
    _announce_changes(args, resumed, record)
    _compare_data(args, resumed, record, footage)
    return _with_eval_history(args, resumed, record)


def with_schedule(record: RunRecord, args: Namespace, total_steps: int) -> RunRecord:
    """Add the schedule's length, and the warm-up that follows from it, which then stays if the run is made longer."""
    settings = dict(record.settings)
    if args.lr_scheduler in schedules.WARM_UP_BY_DEFAULT:
        settings["lr_warmup_steps"] = warmup_steps(args, total_steps)
    return replace(record, settings=settings, total_steps=total_steps)


def _fixed_paths(args: Namespace) -> dict[str, str]:
    """Say what each `fixed` flag that is a path leads to. The same words may name another file in another folder."""
    targets = {}
    for name in flags_with(args, "fixed"):
        value = getattr(args, name)
        if value and args.asked.flags[name].path:
            paths = value if isinstance(value, list) else [value]
            targets[f"--{name}"] = ", ".join(_target_of(str(path), Path(args.latent_cache_dir)) for path in paths)
    return targets


def _target_of(name: str, cache: Path) -> str:
    path = Path(name)
    if path.is_file():
        return f"a file with the checksum {file_digest(cache, path)[:12]}"
    if path.is_dir():
        return str(path.resolve())
    return without_url_secrets(name)


def _identity(source: Source) -> tuple[object, ...]:
    """Describe a clip for the digest by which a resume notices other data."""
    paired_files = [paired.digest for _, paired in source.paired_files]
    repeats = source.clip.repeats if source.clip.repeats > 1 else None
    options = filter(None, [source.region, source.clip.variants, repeats])
    return source.digest, source.clip.caption, source.shape, source.frames, *paired_files, *options


# ---- What has changed since the checkpoint ----


def _refuse_fixed_changes(args: Namespace, resumed: Checkpoint, record: RunRecord) -> None:
    """Raise if the run differs from its checkpoint in something that a resume may not change."""
    conflicts = _changes(_fixed_values(args, resumed.record), _fixed_values(args, record))
    if not conflicts:
        return
    advice = f"Restore them ({resumed.path.parent / CONFIG} has them), or start a new run in another --output_dir"
    if has_lora_file(resumed.path) and conflicts.keys() <= _SUIT_INIT_LORA:
        flags = ["--init_lora", str(resumed.path)]
        if "--id_token" in conflicts and not args.id_token:
            flags += ["--id_token", ""]  # or the new run would take the adapter's trigger word
        advice += f". With {command_line(*flags)}, it starts from these weights"
    raise UserError(f"{resumed.path} cannot be resumed with these changes:{bullets([*conflicts.values()])}\n{advice}")


def _fixed_values(args: Namespace, record: RunRecord) -> dict[str, Any]:
    """Return all that a resume may not change in a record, with the flags that are declared as `fixed`."""
    values = dict(record.fixed)
    for name in flags_with(args, "fixed"):
        if args.asked.flags[name].path and f"--{name}" in values:
            continue
        value = record.settings.get(name, args.asked.flags[name].default)
        if name == "target_modules":
            value = sorted(value or ())
        values[f"--{name}"] = None if value == "" else value
    return values


def _announce_changes(args: Namespace, resumed: Checkpoint, record: RunRecord) -> None:
    """Say which flags, and whether the script, differ from the checkpoint's."""
    saved = resumed.record
    for name, change in _changes(saved.settings, record.settings).items():
        is_inherited = name.startswith(("ema_", "lr_warmup"))
        if is_inherited and (saved.settings[name] is None or not was_given(args, name)):
            continue  # the run keeps its own, or has no use for it
        if name in ("init_lora", "init_lora_scale"):
            change += ", which a resumed run does not read"
        say(f"resuming with --{change}")

    unknown_flags = [name for name, value in saved.settings.items() if value and name not in vars(args)]
    if unknown_flags:
        names = first_few(unknown_flags)
        warn(f"{resumed.path} comes from a script with other flags ({names}): is this the right one?")
    if upgrades := _changes(saved.versions or {}, record.versions or {}):
        say(f"resuming with other versions: {', '.join(upgrades.values())}")
    if saved.code not in (None, record.code):
        say(f"resuming with a script that has changed. The copy in {SCRIPT_COPY}/ moves aside, for comparing the two")


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Describe each value that both mappings have, and that differs."""
    changed = [key for key in after if key in before and before[key] != after[key]]
    return {key: f"{key}: {after[key]} (was {before[key]})" for key in changed}


def _compare_data(args: Namespace, resumed: Checkpoint, record: RunRecord, footage: Footage) -> None:
    """Refuse to continue the run in the output folder on another project's data, and announce any smaller change."""
    saved = resumed.record
    is_same_data = saved.data == record.data and saved.data_files in (None, record.data_files)
    if is_same_data:
        buckets_share_steps = len(footage.shapes) > 1 and global_batch(args) > 1
        masks_choose_frames = args.masks and frame_stages(args)
        if resumed.had_other_order and (buckets_share_steps or masks_choose_frames):
            say(
                "resuming under today's rules for buckets and masks, so its steps get other clips or frames than before"
            )
        return

    is_in_output_folder = resumed.path.resolve().parent == Path(args.output_dir).resolve()
    if is_in_output_folder and _is_another_project(saved, record):
        raise UserError(
            f"{args.output_dir} holds a run on other data: most of what {resumed.path.name} was trained on is not in "
            "this data. Give this project another --output_dir. To carry that run on with this data, add "
            f"{command_line('--resume_from_checkpoint', resumed.path)} there"
        )
    say("resuming with other clips, captions or frames than before, so the order of clips changes")


def _is_another_project(saved: RunRecord, record: RunRecord) -> bool:
    """Whether little of what a checkpoint was trained on is still in the data. Adding or weeding out clips is fine."""
    before = saved.data_files or saved.trained_files
    if not before:  # then all that is known is where the data lay
        return _data_names(saved) != _data_names(record)
    now = record.data_files or []
    still_here = set(before) & {*now, *(record.held_out or ())}
    is_mostly_gone = len(still_here) < len(before) / 4
    is_mostly_replaced = len(still_here) < min(len(before), len(now)) / 2
    return is_mostly_gone or is_mostly_replaced


def _data_names(record: RunRecord) -> list[str]:
    """Return the names of the data's folder and table, which stay the same when a project is moved."""
    flags = ("instance_data_root", "dataset_name", "dataset_file")
    return [Path(record.settings.get(flag) or "").name for flag in flags]


def _with_eval_history(args: Namespace, resumed: Checkpoint, record: RunRecord) -> RunRecord:
    """Keep the checkpoint's name for its eval clips while they are the same. If they are not, say so."""
    saved = resumed.record
    if not saved.settings.get("eval_steps"):
        return record
    if not args.eval_steps:  # so that a later resume still knows
        return replace(record, eval_digest=saved.eval_digest, eval_clips=saved.eval_clips)
    if saved.eval_digest:
        has_same_clips = saved.eval_digest == record.eval_digest
    else:
        has_same_clips = saved.data == record.data and saved.settings.get("eval_data_root") == args.eval_data_root
    if has_same_clips:
        return replace(record, eval_clips=saved.eval_clips)
    say(f"the eval clips have changed, so the best checkpoint is chosen among those after step {resumed.step}")
    return record


# ---- The run that trained a checkpoint, as its exports describe it ----


def as_trained(args: Namespace, checkpoint: Checkpoint) -> Namespace:
    """Return the settings that a checkpoint was trained with. Only where and how it is exported comes from `args`."""
    for_output = flags_with(args, "for_output")
    settings = {name: value for name, value in checkpoint.record.settings.items() if name not in for_output}
    settings["lora_formats"] = list(dict.fromkeys([*stored_formats(checkpoint), *args.lora_formats]))
    return with_changes(args, **settings)


def stored_header(checkpoint: Checkpoint, source: ModelSource) -> dict[str, str]:
    """Return the header for a checkpoint's exports, naming the base model as it is found today."""
    header = checkpoint.record.export_notes
    without_base = {name: value for name, value in header.items() if not name.startswith("base_")}
    return without_base | base_header(source)


def stored_formats(checkpoint: Checkpoint) -> list[str]:
    """List the formats that a checkpoint's run exports."""
    settings = export_settings(checkpoint.record.settings, checkpoint.path)
    return formats_that_still_work(settings.lora_formats, checkpoint.record.model_kind)
