"""Everything before the transformer loads, in the order that makes a mistake cheapest."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ..checkpointing import read_checkpoint_info
from ..dataset.batches import epoch_length
from ..dataset.cache import files_digest, make_key
from ..dataset.extras import Extra
from ..dataset.fingerprints import fingerprint
from ..dataset.pairing import LAST_IMAGE_COLUMNS
from ..dataset.sources import Source
from ..device import GIB, best_device, check_device, tf32
from ..engine.attention_kernel import fastest_attention
from ..engine.copying import copies_ahead
from ..engine.memory_trace import Job, trace_step
from ..formats.lora_files import Adapter, has_lora_file, module_key
from ..formats.lora_reading import find_adapter, read_adapter
from ..formats.video import read_picture
from ..formats.weights import check_weights, mapped_weights, read_tensors, weight_files
from ..model.batch import LAST_IMAGE
from ..model.cogvideox import Base, count_tokens
from ..model.exports import find_extra_weights, warn_if_outdated
from ..model.loading import check_task, empty_transformer, fetch_weights
from ..model.lora import check_adapter, target_layers
from ..system.console import forgiving_output, never_fatal, say, warn
from ..system.errors import RunError, UserError, user_input
from ..system.parallel import from_leader, process_group
from .advice import advice_on_out_of_memory, check_plan
from .budget import memory_budget
from .command_line import restore_script_settings
from .data_report import write_data_report
from .data_verdict import accept_data, warn_of_unread_columns
from .derived import compute_dtype, sample_shape, stock_flag, validation_inputs, was_given
from .dry_run import dry_run
from .hub import create_repository
from .matmul_choice import choose_matmul
from .notices import warn_of_length
from .output_folder import claim_folder, prepare_folder
from .pairs import FLAG_OF, validation_pair
from .planner import Plan, make_plan
from .prepare_data import Footage, encode_once, examine_data, run_length
from .rehearsal import rehearsal
from .resuming import find_resume, run_notes
from .run import Run
from .script import Script, extras_of


def stops_early(args: Namespace, base: Base, script: Script | None = None) -> bool:
    """Do what --dry_run, --check_data or --cache_only asks, and say whether one did."""
    extras = _check_script(args, base, script)
    if args.dry_run:
        _check_adapter_flags(args, base)
        sources: list[Source] = []
        if script and (args.instance_data_root or args.dataset_file):
            with never_fatal("planning without the data"):  # a few clips lend their columns and their files' sizes
                sources = examine_data(args, base, extras, limit=8).train
        dry_run(args, base, rehearsal(script, args, base, sources, best_device(), set()) if script else None)
    elif args.check_data or args.cache_only:
        with _connected(args) as device:
            footage = examine_data(args, base, extras)
            if args.check_data:
                from_leader(lambda: write_data_report(args, base, footage, extras))
            accept_data(args, footage)
            read = _source_names(args, script)
            if script and len(footage.train[0].clip.columns) > 2:  # only the script's own step shows what it reads
                step = rehearsal(script, args, base, footage.train, device, read)
                with suppress(Exception):
                    trace_step(
                        base, Job(footage.train[0].shape, compute_dtype(args), step=step), ["none"] * step.blocks
                    )
            warn_of_unread_columns(args, footage, read)
            if args.cache_only:
                _fetch_weights(args, base)
                encode_once(args, base, footage, device, extras, bool(script and script.predict))
                say(f"{len(footage.train)} clips are encoded in {args.latent_cache_dir}")
    return args.dry_run or args.check_data or args.cache_only


@contextmanager
def start_run(args: Namespace, base: Base, script: Script | None = None) -> Iterator[Run]:
    extras = _check_script(args, base, script)
    folder, cache, dtype = Path(args.output_dir), Path(args.latent_cache_dir), compute_dtype(args)
    with forgiving_output(), _connected(args) as device, claim_folder(folder):
        checkpoint = from_leader(lambda: find_resume(args))
        _check_adapter_flags(args, base)
        init_lora, init_extra = (None, None) if checkpoint else _starting_weights(args, base, script)
        for image in {image for _, image in validation_inputs(args) if image}:
            with user_input(f"--validation_images: {image} "):
                read_picture(image, *sample_shape(args)[1:])
        for index in range(len(validation_inputs(args))):
            validation_pair(args, index)
        footage = accept_data(args, examine_data(args, base, extras))
        repository = from_leader(lambda: create_repository(args)) if args.push_to_hub else None

        args._matmul = choose_matmul(args, base, device, checkpoint)
        plan = _plan(args, base, script, footage, device)
        _fetch_weights(args, base)
        files = weight_files(base.folder / "transformer", base.variant)
        data = make_key([_identity(source) for source in [*footage.train, *footage.regular]])
        code = make_key(fingerprint([script.make_model, script.step_loss])) if script else None
        weights = from_leader(lambda: f"{base.kind} {files_digest(cache, files)[:12]}")
        notes = from_leader(lambda: run_notes(args, checkpoint, weights, data, code))

        tokens, head_dim = count_tokens(base, plan.job.shape), base.transformer["attention_head_dim"]
        try:
            feed = encode_once(args, base, footage, device, extras, bool(script and script.predict))
        except torch.OutOfMemoryError as error:
            raise RunError(
                "out of memory while encoding (is another program using the card?). A lower --memory_budget makes T5 "
                "run layer by layer, and --enable_tiling helps the VAE. What has been encoded is kept"
            ) from error
        with advice_on_out_of_memory(args, base, plan, may_retry=True):
            epoch, total = epoch_length(feed), run_length(args, feed)
            warn_of_length(args, total)
            first = read_checkpoint_info(checkpoint)["step"] if checkpoint else 0
            steps = range(first, max(first, min(total, args.stop_at_step or total)))
            if not steps:
                say(f"{checkpoint} is already at step {first}: raise --max_train_steps or --stop_at_step to train on")
            if not checkpoint:  # otherwise `resume` does it, once the checkpoint has loaded
                from_leader(lambda: prepare_folder(args, None))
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
def _connected(args: Namespace) -> Iterator[torch.device]:
    device = best_device()
    with user_input():
        check_device(device, compute_dtype(args))
    # Under a launcher, accelerate would otherwise make a lone process a group that takes no CPU tensors.
    even_alone = args.sharded or "LOCAL_RANK" in os.environ
    with process_group(device, args.nccl_timeout, even_alone), tf32(args.allow_tf32):
        yield device


def _fetch_weights(args: Namespace, base: Base) -> None:
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir, token=args.hub_token)


def _check_adapter_flags(args: Namespace, base: Base) -> None:
    """Try the adapter's flags on a model without weights."""
    if not args.rank:
        return
    layers = target_layers(empty_transformer(base), args.target_modules)
    if stock_flag(args, "controls") and not base.takes_control and "patch_embed.proj" in layers:
        raise UserError("--controls trains all of patch_embed.proj: leave it out of --target_modules")
    for name, lora_format in itertools.product(layers, args.lora_formats):
        module_key(name, lora_format)
    size = 4 * args.rank * sum(layer.in_features + layer.out_features for layer in layers.values())
    if size > psutil.virtual_memory().total / 3:
        raise UserError(f"an adapter of --rank {args.rank} takes {size / GIB:,.0f} GiB by itself: 16 to 256 is usual")


def _starting_weights(
    args: Namespace, base: Base, script: Script | None
) -> tuple[Adapter | None, dict[str, Tensor] | None]:
    """The adapter that --init_lora names, and the other weights that were exported there."""
    if not args.init_lora:
        return None, None
    warn_if_outdated(Path(args.init_lora))
    extra = find_extra_weights(Path(args.init_lora))
    if extra and not script:
        warn(f"{extra} is not loaded: this script builds its model without `build_model`")
    whole = Path(args.init_lora) / "transformer"
    if whole.is_dir() and not (script and args.sharded and not args.rank):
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
    adapter = {name: (down, up * args.init_lora_scale) for name, (down, up) in adapter.items()}
    return adapter, read_tensors(extra) if extra else None


def _plan(args: Namespace, base: Base, script: Script | None, footage: Footage, device: torch.device) -> Plan:
    read = _source_names(args, script)
    step = rehearsal(script, args, base, footage.train, device, read) if script else None
    is_tight = bool(args.memory_budget) or device.type == "cuda"
    plan = make_plan(args, base, footage.shapes, memory_budget(args, device), count_samples=is_tight, step=step)
    check_plan(args, base, plan)
    warn_of_unread_columns(args, footage, read)
    if step:
        step.make_model.cache_clear()  # type: ignore[attr-defined]  # its stand-in holds a real adapter
    return plan


def _source_names(args: Namespace, script: Script | None) -> set[str]:
    extras = extras_of(script, args)
    names = {extra.source for extra in extras.values() if extra.source}
    return names | set(LAST_IMAGE_COLUMNS) if LAST_IMAGE in extras else names


def _check_script(args: Namespace, base: Base, script: Script | None) -> dict[str, Extra]:
    """Returns what the script asks for with each clip."""
    restore_script_settings(args)
    if not script:  # a copy from before `Script`: it may have parsed a flag of one of these names by itself
        args._own = {*args._own, *(name for name in FLAG_OF.values() if not was_given(args, name))}
        if flags := [f"--{name}" for name in ("controls", "masks") if stock_flag(args, name)]:
            raise UserError(f"this script has no make_model and step_loss to heed {flags[0]}: copy today's script")
    if not (script and (script.clip_extras or script.predict)):  # such a script may know what the model takes
        check_task(base)
        if base.takes_control and not stock_flag(args, "controls"):
            raise UserError(f"{base.folder} is a model that takes a control video: name each clip's with --controls")
    return extras_of(script, args)


def _identity(source: Source) -> tuple[object, ...]:
    partners = [partner.digest for _, partner in source.partners]
    options = [source.region, source.clip.variants, source.clip.repeats > 1 and source.clip.repeats]
    return source.digest, source.clip.caption, source.shape, source.frames, *partners, *filter(None, options)
