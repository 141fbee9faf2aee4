"""The output folder: lock it, find the checkpoint to resume from, and move aside what a run would overwrite."""

import itertools
import os
import re
import shutil
import time
import uuid
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..console import command_line, say, warn, warn_on_error
from ..data.cache import files_digest, make_key
from ..data.scan import ScannedClip
from ..distributed import any_rank, from_rank_zero, world_size
from ..errors import UserError, bullets, first_few, user_input
from ..metrics import column_points, on_latest_clips, read_metrics, write_metrics
from ..model.cogvideox import Base
from ..model.exports import export_header, exported_step
from ..model.loading import is_hub_name
from ..model.lora import has_lora_file
from ..run_files import BASELINE_FILE, CONFIG, METRICS, REPORT, SCRIPT_COPY, exports_in
from ..settings.config_file import entry_tokens, is_written_by_a_run, read_config, write_config
from ..settings.derived import (
    config_entries,
    export_notes,
    global_batch,
    main_shape,
    stored_settings,
    training_shapes,
    was_given,
    with_changes,
)
from ..settings.flags import make_parser
from ..toolbox import (
    DamagedCheckpoint,
    atomic_file,
    checkpoint_folders,
    checkpoint_step,
    list_checkpoints,
    move,
    read_checkpoint_info,
    recover_checkpoints,
    verify_checkpoint,
    weight_files,
)
from .data_report import finding_keys
from .dataset import ScannedDataset, content_of

_SHARING_SECONDS = 10  # for which a node waits to see a file that another has written
_OF_OTHER_TRAINERS = ("*.bin", "random_states*", "trainer_state.json", "optimizer*", "zero_to_fp32.py")
_BASE_MODEL = "base model (--pretrained_model_name_or_path)"
_SUIT_INIT_LORA = ("--lora_alpha", "--id_token", "--image_latent_scale", "--optimizer", "global batch")
_RECORDS = (METRICS, BASELINE_FILE, REPORT)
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


@contextmanager
def claim_folder(folder: Path) -> Iterator[None]:
    """Lock the output folder against a second run. The lock ends with the process, however that ends."""
    lock = FileLock(folder / ".lock")

    def acquire() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"another run is writing to {folder}: wait for it, or pass another --output_dir") from None
        except NotImplementedError:
            warn(f"the file system of {folder} has no locks: do not start two runs there")

    from_rank_zero(acquire)
    try:
        _check_all_ranks_see(folder)
        yield
    finally:
        lock.release()


def _check_all_ranks_see(folder: Path) -> None:
    """Refuse an output folder that is another one on another node. Each would hold a part of every checkpoint."""
    if world_size() == 1:
        return
    mark = folder / from_rank_zero(lambda: f".shared-{uuid.uuid4().hex}")
    from_rank_zero(mark.touch)
    deadline = time.monotonic() + _SHARING_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
        with suppress(OSError):
            os.listdir(folder)  # or NFS would remember that the file is missing
    is_apart = any_rank(not mark.exists())
    from_rank_zero(mark.unlink)
    if is_apart:
        raise UserError(f"the nodes do not see the same {folder}: put --output_dir on a file system that they share")


def find_resume(args: Namespace) -> Path | None:
    """Find and verify the checkpoint to resume from, if any. Refuses to start where another run's output lies."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    recover_checkpoints(folder)
    checkpoint = None
    if wanted == "latest":
        checkpoint = _newest_intact(folder, may_start_afresh=args.overwrite_output_dir)
    elif wanted:
        checkpoint = next((path for path in (folder / wanted, Path(wanted).expanduser()) if path.is_dir()), None)
        if checkpoint is None:
            there = first_few([path.name for path in reversed(list_checkpoints(folder))]) or "none"
            raise UserError(f"there is no checkpoint {wanted} (in {folder}: {there})")
        with user_input():
            verified_info(checkpoint)
        _warn_of_later_damage(folder, checkpoint)
    check_folder_is_free(args, checkpoint)
    if args.overwrite_output_dir and wanted == "latest" and checkpoint:
        warn("--overwrite_output_dir: no effect, since --resume_from_checkpoint latest has found a checkpoint")
    if wanted and not checkpoint:
        say(f"no checkpoint in {folder}: starting afresh")
    return checkpoint


def _newest_intact(folder: Path, may_start_afresh: bool) -> Path | None:
    """Find the newest checkpoint that passes its checksums, and warn of any later one that does not."""
    faults = []
    for path in reversed(checkpoint_folders(folder)):
        try:
            step = verified_info(path)["step"]
        except DamagedCheckpoint as error:
            faults.append(str(error))
            continue
        except ValueError as error:  # a later release's or another script's, which must not be skipped in silence
            raise UserError(str(error)) from error
        if step != checkpoint_step(path):
            faults.append(f"{path} holds step {step}, and is someone's copy")
            continue
        for fault in faults:
            warn(f"skipping a checkpoint: {fault}")
        return path
    if faults and not may_start_afresh:
        raise UserError(
            f"no checkpoint in {folder} is intact:{bullets(faults)}\n"
            "Restore one from a copy, or pass --overwrite_output_dir to move them aside and start afresh"
        )
    return None


def _warn_of_later_damage(folder: Path, checkpoint: Path) -> None:
    for path in checkpoint_folders(folder):
        if checkpoint_step(path) > read_checkpoint_info(checkpoint)["step"]:
            try:
                verify_checkpoint(path)
            except ValueError as error:
                warn(f"skipping a checkpoint: {error}")


def verified_info(checkpoint: Path) -> dict[str, Any]:
    """Verify a checkpoint of these scripts, and return its checkpoint.json."""
    if not (checkpoint / "checkpoint.json").exists() and (inside := list_checkpoints(checkpoint)):
        raise DamagedCheckpoint(f"{checkpoint} is a run's folder: name one of its checkpoints, such as {inside[-1]}")
    if not checkpoint.is_dir():
        raise DamagedCheckpoint(f"there is no folder {checkpoint}")
    if not (checkpoint / "checkpoint.json").exists() and any(any(checkpoint.glob(name)) for name in _OF_OTHER_TRAINERS):
        raise ValueError(
            f"{checkpoint} is another trainer's, whose optimizer state is not read. To go on from its adapter, start a "
            f"run in another --output_dir with {command_line('--init_lora', checkpoint)}, and do not resume from it"
        )
    info = verify_checkpoint(checkpoint)
    if "minimal_flags" in info:
        raise ValueError(f"{checkpoint} is train_minimal.py's: resume it there, or give it as --init_lora or --lora")
    expected = {"run_id": str, "fixed": dict, "data": str, "settings": dict}
    if not all(isinstance(info.get(key), kind) for key, kind in expected.items()):
        raise DamagedCheckpoint(f"{checkpoint} does not describe a run of these scripts")
    return info


def check_folder_is_free(args: Namespace, checkpoint: Path | None) -> None:
    """Refuse a folder that holds the results of a run which this one does not continue."""
    folder, wanted = Path(args.output_dir), args.resume_from_checkpoint
    if folder.resolve() == Path(args.pretrained_model_name_or_path).expanduser().resolve():
        raise UserError(f"{folder} is the base model's folder: pass another --output_dir")
    is_data = args.instance_data_root and folder.resolve() == Path(args.instance_data_root).resolve()
    if is_data and not (folder / CONFIG).exists() and (clashes := exports_in(folder)):
        raise UserError(f"{clashes[0]} is in the data folder, and has an export's name: pass another --output_dir")
    if args.overwrite_output_dir or _continues(folder, checkpoint):
        return
    other_ways = "another --output_dir, or --overwrite_output_dir to move it aside"
    if list_checkpoints(folder):
        advice = (
            f"Pass {other_ways}" if wanted else f"Pass --resume_from_checkpoint latest to go on with it, {other_ways}"
        )
        raise UserError(f"{folder} holds the output of another run. {advice}")
    # A run that died before its first checkpoint has left no final exports, and `latest` may start it again.
    if exports_in(folder) or (not wanted and [*folder.glob(METRICS), *folder.glob("export-*")]):
        raise UserError(
            f"{folder} holds the output of another run, with no checkpoint to go on from. Pass {other_ways}"
        )


def run_notes(
    args: Namespace,
    base: Base,
    checkpoint: Path | None,
    footage: ScannedDataset,
    code: Mapping[str, str],
    matmul: str,
    header: Mapping[str, str],
) -> dict[str, Any]:
    """Collect what each checkpoint records about its run. On a resume, every change is either refused or announced."""
    saved = read_checkpoint_info(checkpoint) if checkpoint else {}
    weights = files_digest(Path(args.latent_cache_dir), weight_files(base.folder / "transformer", base.variant))
    data_digest = make_key([_identity(source) for source in [*footage.train, *footage.regular]])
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
        "held_out": sorted(footage.held_files),
    }
    if checkpoint:
        _compare_runs(args, checkpoint, saved, notes)
    return notes | _eval_notes(args, saved, data_digest, make_key([_identity(source) for source in footage.eval]))


def _compare_runs(args: Namespace, checkpoint: Path, saved: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
    """Refuse the changes that a resumed run cannot take, and announce the others."""
    # Earlier releases have these two only among their settings.
    before = {f"--{name}": saved["settings"].get(name) or None for name in ("id_token", "image_latent_scale")}
    if conflicts := _changes(before | saved["fixed"], notes["fixed"]):
        advice = "Restore them, or start a new run in another --output_dir, without resuming"
        if has_lora_file(checkpoint) and all(name.startswith(_SUIT_INIT_LORA) for name in conflicts):
            no_word = (
                ["--id_token", ""] if "--id_token" in conflicts and not args.id_token else []
            )  # or it is inherited
            advice += f". With {command_line('--init_lora', checkpoint, *no_word)}, it starts from these weights"
        raise UserError(f"{checkpoint} cannot be resumed with these changes:{bullets([*conflicts.values()])}\n{advice}")
    for name, change in _changes(saved["settings"], stored_settings(args)).items():
        if name.startswith(("ema_", "lr_warmup")) and (saved["settings"][name] is None or not was_given(args, name)):
            continue  # the run keeps its own, or has no use for it
        unused = ", which a resumed run does not read" if name in ("init_lora", "init_lora_scale") else ""
        say(f"resuming with --{change}{unused}")
    if dropped := [name for name, value in saved["settings"].items() if value and name not in vars(args)]:
        warn(f"{checkpoint} comes from a script with other flags ({first_few(dropped)}): is this the right one?")
    if isinstance(saved.get("code"), dict) and saved["code"] != notes["code"]:  # earlier releases hashed the bytecode
        say(f"resuming with a script that has changed. The copy in {SCRIPT_COPY}/ moves aside, for comparing the two")
    if saved["data"] != notes["data"]:
        say("resuming with other clips, captions or frames than before, so the order of clips changes")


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


def _identity(source: ScannedClip) -> tuple[object, ...]:
    """Describe a clip for the digest by which a resume notices other data."""
    partners = [partner.digest for _, partner in source.partners]
    options = [source.region, source.clip.variants, source.clip.repeats > 1 and source.clip.repeats]
    return source.digest, source.clip.caption, source.shape, source.frames, *partners, *filter(None, options)


def as_trained(args: Namespace, checkpoint: Path) -> Namespace:
    """Return the settings that a checkpoint was trained with. Only where and how it is exported comes from `args`."""
    saved = read_checkpoint_info(checkpoint)
    settings = {name: value for name, value in saved["settings"].items() if name not in _ABOUT_THE_OUTPUT}
    formats = list(dict.fromkeys([*stored_formats(saved), *args.lora_formats]))
    trained = with_changes(args, **settings | {"lora_formats": formats})
    trained.flag_origins = replace(args.flag_origins, derived={})
    return trained


def stored_header(info: Mapping[str, Any]) -> dict[str, str]:
    """Read what a checkpoint says for the header of its exports. One of the first release has only its settings."""
    settings = export_settings(info["settings"], Path("checkpoint.json"))
    return info.get("export_notes") or export_notes(settings, main_shape(training_shapes(settings)))


def stored_kind(info: Mapping[str, Any]) -> str:
    """Name the base model of a checkpoint, as in CogVideoX-5b."""
    return str(info["fixed"].get(_BASE_MODEL)).partition(" ")[0]


def stored_formats(info: Mapping[str, Any]) -> list[str]:
    """List the formats that a checkpoint's run exports. Earlier releases allowed comfyui for any model."""
    formats = export_settings(info["settings"], Path("checkpoint.json")).lora_formats
    return [name for name in formats if name != "comfyui" or "1.5" in stored_kind(info)]


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    return {key: f"{key}: {now} (was {before[key]})" for key, now in after.items() if before.get(key, now) != now}


def best_checkpoint(folder: Path, column: str = "eval_loss") -> tuple[Path, float] | None:
    """Find the checkpoint with the lowest value in a column of metrics.csv, and that value. Of equals, the later.

    Only losses on the latest eval clips count.
    """
    losses = dict(column_points(on_latest_clips(read_metrics(folder / METRICS)), column))
    found = [
        (path, losses[checkpoint_step(path)]) for path in list_checkpoints(folder) if checkpoint_step(path) in losses
    ]
    return min(reversed(found), key=lambda pair: pair[1], default=None)


def use_model_of_run(args: Namespace, sources: Sequence[str | Path]) -> None:
    """Unless the flags name a base model, take the one that the first of these exports or runs names."""
    if args.pretrained_model_name_or_path:
        return
    for path in (Path(source).expanduser() for source in sources):
        header = export_header(path)
        in_header = {"pretrained_model_name_or_path": header.get("base_model")}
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
    raise UserError("these weights do not name their base model: pass --pretrained_model_name_or_path")


def _is_gone(model: Any) -> bool:
    return not (Path(model).expanduser().is_dir() or is_hub_name(model))


def _model_flags(path: Path) -> dict[str, Any]:
    """Read the flags that name the base model of the run that a path is or lies in, from a checkpoint or its config."""
    names = ("pretrained_model_name_or_path", "revision", "variant", "cache_dir")
    folders = [path.absolute().parent if path.is_file() else path.absolute()]
    while re.fullmatch(r"ema|peft|transformer|export-\d+", folders[-1].name):
        folders.append(folders[-1].parent)
    for folder in folders:
        for checkpoint in [folder, *reversed(list_checkpoints(folder))]:
            with suppress(ValueError, KeyError, OSError):
                info = read_checkpoint_info(checkpoint)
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


def prepare_folder(args: Namespace, checkpoint: Path | None, trains: bool = True) -> None:
    """Move aside what this run would replace, and write its config. Unless it `trains`, that is the checkpoint's."""
    folder = Path(args.output_dir)
    continues = _continues(folder, checkpoint)
    step = read_checkpoint_info(checkpoint)["step"] if checkpoint else 0
    rows = read_metrics(folder / METRICS) if continues else []
    # Move later checkpoints aside, so that `latest` and pruning ignore them.
    old = [path for path in _numbered(folder) if not continues or _is_after_checkpoint(path, checkpoint, step)]
    old = [path for path in old if not (checkpoint and path.samefile(checkpoint))]
    is_rewound = any(path.name.startswith("checkpoint") for path in old) or _exported_step(folder) > step
    if is_rewound or not continues:
        old += exports_in(folder)
        old += [
            folder / name for name in _RECORDS if (folder / name).exists() and (name != BASELINE_FILE or not continues)
        ]
    if args.overwrite_output_dir and not continues and is_written_by_a_run(folder / CONFIG):
        old.append(folder / CONFIG)
    move_aside(folder, old)
    if trains or checkpoint is None:
        _write_config(args, folder)
    elif is_rewound or not continues or not (folder / CONFIG).exists():
        _write_config(as_trained(args, checkpoint), folder)
    if checkpoint:
        with warn_on_error("the earlier rows of metrics.csv could not be restored"):
            _restore_metrics(folder, checkpoint, step, rows)


def keep_script_copy(folder: Path, texts: Mapping[str, str]) -> None:
    """Write the script's files into the run's folder. An earlier copy that differs moves aside."""
    paths = {folder / SCRIPT_COPY / name: text.encode() for name, text in texts.items()}
    move_aside(folder, [path for path, text in paths.items() if path.exists() and path.read_bytes() != text])
    for path, text in paths.items():
        with atomic_file(path) as partial:
            partial.write_bytes(text)


def move_aside(folder: Path, paths: Sequence[Path]) -> None:
    """Move these, which are inside `folder`, into a new `replaced-N/` there. Nothing is deleted."""
    if not paths:
        return
    aside = next(path for n in itertools.count(1) if not (path := folder / f"replaced-{n}").exists())
    for path in paths:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        move(path, target)
    say(f"moved {first_few([path.relative_to(folder).as_posix() for path in paths], 6)} to {aside}")


def _numbered(folder: Path) -> list[Path]:
    """List the checkpoints, interim exports and samples, latest first, so an interrupted move leaves a valid run."""
    found = [*folder.glob("checkpoint-*"), *folder.glob("export-*"), *folder.glob("samples/step-*.mp4")]
    ours = [path for path in found if re.fullmatch(r"(checkpoint|export)-[0-9]+|step-[0-9]+-.*", path.name)]
    return sorted(ours, key=_number, reverse=True)


def _is_after_checkpoint(path: Path, checkpoint: Path | None, step: int) -> bool:
    if path.name != f"checkpoint-{step}" or checkpoint is None:
        return _number(path) > step
    try:  # the same step of another branch of the run
        return read_checkpoint_info(path).get("files") != read_checkpoint_info(checkpoint).get("files")
    except ValueError:
        return True


def _exported_step(folder: Path) -> int:
    """Find the step of the folder's export. The first release's do not record it, so their metrics are used."""
    steps = [exported_step(folder) or 0]
    if exports_in(folder) and not steps[0]:
        steps += [int(row["step"]) for row in read_metrics(folder / METRICS)]
    return max(steps)


def _number(path: Path) -> int:
    return int(path.name.split("-")[1])


def _continues(folder: Path, checkpoint: Path | None) -> bool:
    """Whether the checkpoint is one of the run in this folder, or a copy of one."""
    if checkpoint is None:
        return False
    run_ids = set()
    for path in list_checkpoints(folder):
        with suppress(ValueError):
            run_ids.add(str(read_checkpoint_info(path).get("run_id")))
    run_id = read_checkpoint_info(checkpoint)["run_id"]
    return run_id in run_ids or run_id == export_header(folder).get("run_id")


def _write_config(args: Namespace, folder: Path) -> None:
    names = (f"config.{n}.yaml" if n > 1 else CONFIG for n in itertools.count(1))
    path = next(path for name in names if not (path := folder / name).exists() or is_written_by_a_run(path))
    if path.name != CONFIG:
        say(f"{folder / CONFIG} was written or edited by hand, and stays; the run's settings go to {path.name}")
    write_config(path, config_entries(args))


def _restore_metrics(folder: Path, checkpoint: Path, step: int, own_rows: list[dict[str, str]]) -> None:
    """Rewrite metrics.csv up to the checkpoint's step, from its copy and the run's own file. Either may be missing."""
    rows: dict[int, dict[str, str]] = {}
    for row in [*read_metrics(checkpoint / METRICS), *own_rows]:
        known = rows.setdefault(int(row["step"]), dict.fromkeys(row, ""))
        known |= {name: value for name, value in row.items() if not known.get(name)}
    write_metrics(folder / METRICS, [rows[number] for number in sorted(rows) if number <= step])
    if (checkpoint / BASELINE_FILE).is_file():
        shutil.copyfile(checkpoint / BASELINE_FILE, folder / BASELINE_FILE)
