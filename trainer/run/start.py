"""Start a run: find its checkpoint, check the data, plan the memory and encode the clips. The result is a `Run`."""

import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ..console import ignore_broken_output, say, warn, warn_on_error
from ..data.batches import EncodedDataset, epoch_length
from ..data.cache import files_digest, make_key
from ..data.extras import Extra
from ..data.fingerprint import fingerprint
from ..data.pairing import LAST_IMAGE_COLUMNS
from ..data.scan import ScannedClip
from ..distributed import from_rank_zero, process_group
from ..engine.attention import fastest_attention
from ..engine.offload import copies_ahead
from ..engine.trace import Job, trace_step
from ..errors import RunError, UserError, user_input
from ..fast_paths import fast_paths
from ..model.cogvideox import CONTROL, LAST_IMAGE, Base, count_tokens
from ..model.exports import export_header, find_extra_weights, warn_if_outdated, warn_of_formats
from ..model.loading import check_task, empty_transformer, fetch_weights
from ..model.lora import Adapter, check_adapter, find_adapter, has_lora_file, module_key, read_adapter, target_layers
from ..settings.checks import pair_conflicts, raise_conflicts
from ..settings.derived import (
    SAMPLING_FLAGS,
    base_notes,
    compute_dtype,
    export_notes,
    sample_shape,
    settings_info,
    split_list,
    validation_inputs,
    warmup_steps,
    with_fewer_frames,
)
from ..settings.hardware import choose_matmul
from ..toolbox import GIB, WARM_UP_BY_DEFAULT, best_device, check_device, read_checkpoint_info, tf32
from ..video import read_picture
from ..weights import check_weights, mapped_weights, read_tensors, weight_files
from .advice import advice_on_out_of_memory, check_plan, dry_run
from .data_report import accept_data, finding_keys, warn_of_unread_columns, write_data_report
from .dataset import ScannedDataset, content_of, encode_once, examine_data, run_length
from .folder import as_trained, claim_folder, eval_notes, find_resume, prepare_folder, run_notes
from .hub import create_repository
from .planner import Plan, make_plan, memory_budget, why_uncounted
from .script import Script, Setup, extras_of, say_what_is_cropped, traceable_step, validation_pair


@dataclass(frozen=True)
class Run:
    """What is settled before training starts. Nothing here changes during it."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype
    footage: ScannedDataset
    feed: EncodedDataset
    plan: Plan
    attention: str
    init_lora: Adapter | None
    folder: Path
    checkpoint: Path | None  # to resume from
    notes: dict[str, Any]  # for its checkpoints
    hub_repository: str | None
    steps_per_epoch: int
    total_steps: int  # the schedule's length
    steps: range  # those that this process takes, from 0
    script: Script
    init_extra: dict[str, Tensor] | None = None  # the extra weights that go with --init_lora

    @cached_property
    def setup(self) -> Setup:
        has_controls = CONTROL in extras_of(self.script, self.args)
        return Setup(self.args, self.base, self.device, self.dtype, self.init_lora, has_controls)


def is_due(run: Run, step: int, every: int | None) -> bool:
    """Whether something that happens `every` so many steps, and at the end of the schedule, happens after `step`."""
    return step == run.total_steps or bool(every and step % every == 0)


def stops_early(args: Namespace, base: Base, script: Script) -> bool:
    """Do what --dry_run, --check_data or --cache_only asks, and say whether one did."""
    extras = check_script(args, base, script)
    if args.dry_run:
        check_adapter_flags(args, base, CONTROL in extras)
        sources: list[ScannedClip] = []
        if args.instance_data_root or args.dataset_file:
            with warn_on_error("planning without the data"):  # a few clips lend their columns and their files' sizes
                sources = examine_data(args, base, extras, limit=8).train
        with fast_paths(args.fast_paths):
            dry_run(args, base, traceable_step(script, args, base, sources, best_device(), set()))
    elif args.check_data or args.cache_only:
        with connected(args) as device:
            footage = examine_data(args, base, extras)
            if args.check_data:
                from_rank_zero(lambda: write_data_report(args, base, footage, extras))
            accept_data(args, footage)
            _check_columns(args, base, script, footage, device)
            if args.cache_only:
                fetch_base(args, base)
                encode_once(args, base, footage, device, extras, script.has_own_sampling, bool(script.sample))
                precision = f"--mixed_precision {args.mixed_precision}"
                say(f"{len(footage.train)} clips are encoded in {args.latent_cache_dir}, for runs with {precision}")
    return args.dry_run or args.check_data or args.cache_only


@contextmanager
def start_run(args: Namespace, base: Base, script: Script) -> Iterator[Run]:
    """Do everything before the transformer loads, in the order that makes a mistake cheapest, and yield the `Run`."""
    extras = check_script(args, base, script)
    folder, cache, dtype = Path(args.output_dir), Path(args.latent_cache_dir), compute_dtype(args)
    with ignore_broken_output(), connected(args) as device, claim_folder(folder):
        checkpoint = from_rank_zero(lambda: find_resume(args))
        check_adapter_flags(args, base, CONTROL in extras)
        init_lora, init_extra = (None, None) if checkpoint else starting_weights(args, base)
        check_validation_files(args)
        saved = read_checkpoint_info(checkpoint) if checkpoint else {}
        footage = examine_data(args, base, extras, resumed=saved)
        data = make_key([_identity(source) for source in [*footage.train, *footage.regular]])
        is_known_data = saved.get("data") == data
        accept_data(args, footage, saved.get("findings", ()))
        repository = from_rank_zero(lambda: create_repository(args)) if args.push_to_hub else None

        # Before the planner runs the script's functions, which may change its globals.
        code = make_key(fingerprint([script.make_model, script.step_loss]))
        plan = _plan(args, base, script, footage, device, choose_matmul(args, base, device, checkpoint), is_known_data)
        fetch_base(args, base)
        files = weight_files(base.folder / "transformer", base.variant)
        weights = from_rank_zero(lambda: f"{base.kind} {files_digest(cache, files)[:12]}")
        header = _header_notes(args, base, script, CONTROL in extras)
        notes = from_rank_zero(lambda: run_notes(args, checkpoint, weights, data, code, plan.job.matmul, header))
        notes |= eval_notes(args, checkpoint, data, make_key([_identity(source) for source in footage.eval]))
        notes["findings"] = finding_keys(footage)
        notes["trained_files"] = sorted({*saved.get("trained_files", ()), *map(content_of, footage.train)})
        if args.eval_share:
            notes["held_out"] = sorted(footage.held_files)

        tokens, head_dim = count_tokens(base, plan.job.shape), base.transformer["attention_head_dim"]
        try:
            feed = encode_once(args, base, footage, device, extras, script.has_own_sampling, bool(script.sample))
        except torch.OutOfMemoryError as error:
            raise RunError(
                "out of memory while encoding (is another program using the GPU?). A lower --memory_budget makes T5 "
                "run layer by layer, and --enable_tiling helps the VAE. What has been encoded is kept"
            ) from error
        with advice_on_out_of_memory(args, base, plan, may_retry=True):
            epoch, total = epoch_length(feed), run_length(args, feed)
            if args.lr_scheduler in WARM_UP_BY_DEFAULT:  # so that it stays if the run is made longer
                notes["settings"]["lr_warmup_steps"] = warmup_steps(args, total)
            first = saved.get("step", 0)
            steps = range(first, max(first, min(total, args.stop_at_step or total)))
            if checkpoint and not steps:  # its exports describe the run that trained the weights
                trained = saved.get("export_notes") or export_notes(as_trained(args, checkpoint))
                notes |= {"settings": saved["settings"], "export_notes": trained | base_notes(args)}
            if not checkpoint:  # otherwise `resume` does it, once the checkpoint has loaded
                from_rank_zero(lambda: prepare_folder(args, None))
            runs_ahead = plan.job.copies_ahead and device.type == "cuda"
            with fastest_attention(device, dtype, head_dim, tokens) as attention, copies_ahead(runs_ahead):
                torch.manual_seed(args.seed)  # layers that a script makes by itself start alike on every rank
                yield Run(
                    args=args,
                    base=base,
                    device=device,
                    dtype=dtype,
                    footage=footage,
                    feed=feed,
                    plan=plan,
                    attention=attention,
                    init_lora=init_lora,
                    folder=folder,
                    checkpoint=checkpoint,
                    notes=notes,
                    hub_repository=repository,
                    steps_per_epoch=epoch,
                    total_steps=total,
                    steps=steps,
                    script=script,
                    init_extra=init_extra,
                )


@contextmanager
def connected(args: Namespace) -> Iterator[torch.device]:
    """Check the device, and join the other ranks."""
    device = best_device()
    with user_input():
        check_device(device, compute_dtype(args))
    # Under a launcher, accelerate would otherwise make a lone process a group that takes no CPU tensors.
    even_alone = args.sharded or "LOCAL_RANK" in os.environ
    with process_group(device, args.nccl_timeout, even_alone), tf32(args.allow_tf32), fast_paths(args.fast_paths):
        yield device


def fetch_base(args: Namespace, base: Base) -> None:
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir, token=args.hub_token)


def check_validation_files(args: Namespace) -> None:
    for image in {image for _, image in validation_inputs(args) if image}:
        with user_input(f"--validation_images: {image} "):
            read_picture(image, *sample_shape(args)[1:])
    for index in range(len(validation_inputs(args))):
        validation_pair(args, index)
    for name in ("validation_images", "validation_last_images", "validation_controls"):
        for file in dict.fromkeys(split_list(args, getattr(args, name)) if args.validation_prompt else ()):
            say_what_is_cropped({f"--{name}": Path(file).expanduser()}, sample_shape(args))


def check_adapter_flags(args: Namespace, base: Base, has_controls: bool) -> None:
    """Try the adapter's flags on a model without weights."""
    if not args.rank:
        return
    layers = target_layers(empty_transformer(base), args.target_modules)
    if has_controls and not base.takes_control and "patch_embed.proj" in layers:
        raise UserError("--controls trains all of patch_embed.proj: leave it out of --target_modules")
    for name, lora_format in itertools.product(layers, args.lora_formats):
        module_key(name, lora_format)
    size = 4 * args.rank * sum(layer.in_features + layer.out_features for layer in layers.values())
    if size > psutil.virtual_memory().total / 3:
        raise UserError(f"an adapter of --rank {args.rank} takes {size / GIB:,.0f} GiB by itself: 16 to 256 is usual")


def starting_weights(args: Namespace, base: Base) -> tuple[Adapter | None, dict[str, Tensor] | None]:
    """Read the adapter that --init_lora names, and any other weights that were exported with it."""
    if not args.init_lora:
        return None, None
    warn_if_outdated(Path(args.init_lora))
    extra = find_extra_weights(Path(args.init_lora))
    whole = Path(args.init_lora) / "transformer"
    if whole.is_dir() and (args.rank or not args.sharded):
        raise UserError(
            f"--init_lora: {args.init_lora} is a full fine-tune, which needs train_full_fsdp.py and no --rank"
        )
    if whole.is_dir():
        with user_input("--init_lora: "):
            check_weights(weight_files(whole))
        return None, mapped_weights(whole) | (read_tensors(extra) if extra else {})
    if extra and not has_lora_file(extra.parent):
        return None, read_tensors(extra)
    if not args.rank:
        raise UserError(
            "--init_lora takes an adapter, with --rank; or the folder that holds a full fine-tune's transformer/, "
            "which export.py makes from a checkpoint"
        )
    model = empty_transformer(base)
    with user_input("--init_lora: "):
        path = find_adapter(args.init_lora, Path(args.latent_cache_dir) / "downloads")
        adapter = read_adapter(path, (name for name, _ in model.named_modules()))
        check_adapter(adapter, target_layers(model, args.target_modules), args.rank)
    if (kind := export_header(path).get("trained_on", base.kind)) != base.kind:
        warn(f"{path} was trained on {kind}, and is applied to {base.kind}")
    adapter = {name: (down, up * args.init_lora_scale) for name, (down, up) in adapter.items()}
    return adapter, read_tensors(extra) if extra else None


def _plan(
    args: Namespace,
    base: Base,
    script: Script,
    footage: ScannedDataset,
    device: torch.device,
    matmul: str,
    is_known_data: bool,
) -> Plan:
    """Plan the memory for the script's own step, and check that it fits."""
    read = _source_names(args, script)
    step = traceable_step(script, args, base, footage.train, device, read)
    is_tight = bool(args.memory_budget) or device.type == "cuda"
    plan = make_plan(
        args, base, with_fewer_frames(args, base, footage.shapes), memory_budget(args, device), is_tight, step, matmul
    )
    check_plan(args, base, plan)
    if plan.peak and not is_known_data:  # without a peak, the trace ended before it had read them all
        warn_of_unread_columns(args, footage, read)
    step.make_model.cache_clear()  # type: ignore[attr-defined]  # its dummy model holds a real adapter
    return plan


def _check_columns(args: Namespace, base: Base, script: Script, footage: ScannedDataset, device: torch.device) -> None:
    """Warn of a table's columns that nothing reads. Only the script's own step shows what it reads."""
    if len(footage.train[0].clip.columns) <= 2:
        return
    read = _source_names(args, script)
    step = traceable_step(script, args, base, footage.train, device, read)
    try:
        trace_step(base, Job(footage.train[0].shape, compute_dtype(args), step=step), ["none"] * step.blocks)
    except UserError:
        raise
    except Exception as error:
        return warn(f"{why_uncounted(error)}. So it is not known which columns of the table it reads")
    warn_of_unread_columns(args, footage, read)


def _source_names(args: Namespace, script: Script) -> set[str]:
    """Name the columns that the extras read."""
    extras = extras_of(script, args)
    names = {extra.source for extra in extras.values() if extra.source}
    return names | set(LAST_IMAGE_COLUMNS) if LAST_IMAGE in extras else names


def check_script(args: Namespace, base: Base, script: Script) -> dict[str, Extra]:
    """Check that the script can feed this base model, and return what it loads with each clip."""
    extras = extras_of(script, args)
    raise_conflicts(pair_conflicts(args, base, CONTROL in extras))
    if not (script.clip_extras or script.has_own_sampling):  # such a script may know what the model takes
        check_task(base)
        if base.takes_control and not args.controls:
            raise UserError(f"{base.folder} is a model that takes a control video: name each clip's with --controls")
    if script.has_own_sampling and not args.sample_only:
        warn_of_formats(args.lora_formats, _script_name(script.sample or script.predict))
    for extra in extras.values():
        _ = extra.key  # fixed now, since an encoder that has run may have left its model in a global
    return extras


def _header_notes(args: Namespace, base: Base, script: Script, has_controls: bool) -> dict[str, str]:
    """Collect what the header of each exported file says about the base model, the settings and the script."""
    notes = export_notes(args) | base_notes(args) | {"trained_on": base.kind}
    notes |= {name: str(getattr(args, name)) for name in SAMPLING_FLAGS if name in settings_info(args).own}
    if has_controls:
        notes["needs"] = "control video"
    if script.has_own_sampling:
        notes["needs_script"] = _script_name(script.sample or script.predict)
    return notes


def _script_name(function: Any) -> str:
    """Name the file that defines a function, or the command that runs it if it lies in a package."""
    names = getattr(getattr(function, "func", function), "__globals__", {})
    if names.get("__package__") and (spec := names.get("__spec__")):
        return f"python -m {spec.name}"
    return Path(names.get("__file__", sys.argv[0])).name


def _identity(source: ScannedClip) -> tuple[object, ...]:
    """Describe a clip for the digest by which a resume notices other data."""
    partners = [partner.digest for _, partner in source.partners]
    options = [source.region, source.clip.variants, source.clip.repeats > 1 and source.clip.repeats]
    return source.digest, source.clip.caption, source.shape, source.frames, *partners, *filter(None, options)
