"""Start a run: find its checkpoint, check the data, plan the memory and encode the clips. The result is a `Run`."""

import itertools
import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import torch
from torch import Tensor

from ..console import ignore_broken_output, say, warn
from ..data.batches import drawing_ahead, epoch_length
from ..data.encoding import encoder_files
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.hashing import hash_ahead, hashing_threads
from ..distributed import from_rank_zero, process_group, rank, world_size
from ..engine.attention import fastest_attention
from ..engine.offload import check_pinning, copies_ahead
from ..errors import UserError, plural, user_input
from ..fast_paths import fast_paths
from ..files.checkpoints import RunRecord
from ..files.weights import check_weights, mapped_weights, read_tensors
from ..model.adapter_files import find_adapter, has_lora_file, read_adapter
from ..model.cogvideox import CONTROL, Base, Shape, count_tokens
from ..model.exports import export_header, find_extra_weights, warn_if_outdated, warn_of_formats
from ..model.finding import check_task
from ..model.loading import collector_paused, empty_transformer, fetch_weights
from ..model.lora import check_adapter, matching_layers, target_layers
from ..model.stock import linear_layers
from ..plan.advice import check_plan
from ..plan.arithmetic import pinned_for_step
from ..plan.search import Budget, find_budget
from ..reports.data_report import write_data_report
from ..settings.base_model import ModelSource, base_header
from ..settings.checks import data_conflicts, dataset_conflicts, pair_conflicts, pipeline_conflicts, raise_conflicts
from ..settings.derived import DISTILLED_FLAGS, compute_dtype, with_fewer_frames
from ..settings.hardware import choose_matmul
from ..settings.stored import settings_header
from ..settings.warnings import warn_of_long_warmup
from ..toolbox import checkpointing, devices
from .dataset import examine_data, open_rows, read_all_rows, run_shape
from .dry_run import dry_run
from .feed import encode_once, run_length, sample_sources
from .findings import accept_data
from .folder import claim_folder, find_resume, prepare_folder
from .hub import create_repository
from .planning import largest_shape, plan_run
from .record import describe_run, stored_header, with_schedule
from .run import Run
from .script import Script, Setup, extras_of, script_name, settings_for
from .videos import prompt_jobs


def stops_early(args: Namespace, base: Base, script: Script) -> bool:
    """Do what --dry_run, --check_data or --cache_only asks, and say whether one did."""
    args = settings_for(script, args)
    extras = check_script(args, base, script)
    if args.dry_run:
        with fast_paths(args.fast_paths), collector_paused():
            dry_run(make_setup(args, base, devices.best_device(), extras, reads_init_lora=False), script)
    elif args.check_data or args.cache_only:
        with connected(args) as device:
            _check_or_cache(args, base, script, extras, device)
    return args.dry_run or args.check_data or args.cache_only


def _check_or_cache(
    args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra], device: torch.device
) -> None:
    """Check all the data, and with --cache_only encode it too."""
    if script.dataset:
        footage = open_rows(args, base, script, resumed=None)
    else:
        footage = examine_data(args, base, extras)
        if args.check_data:
            folder = Path(args.output_dir)
            workers = args.dataloader_num_workers
            from_rank_zero(lambda: write_data_report(folder, base, footage, extras, fps=args.fps, workers=workers))
        accept_data(args, footage, extras)

    if args.cache_only:
        fetch_base(args, base)
        encode_once(args, base, footage, device, extras, script)
        encoded = "the captions" if footage.rows else plural(len(footage.train), "clip")
        precision = f"--mixed_precision {args.mixed_precision}"
        say(f"{args.latent_cache_dir} has the encodings of {encoded}, for runs with {precision}")
    elif footage.rows:
        read_all_rows(footage)
        say(f"every row can be used: {len(footage.rows) + len(footage.held_files):,} in all")


@contextmanager
def start_run(
    args: Namespace, base: Base, script: Script, texts: Mapping[str, str], leaner: Budget | None = None
) -> Iterator[Run]:
    """Do everything before the transformer loads, in the order that makes a mistake cheapest, and yield the `Run`.

    `texts` are the script's files. After running out of memory, a run plans for a `leaner` budget.
    """
    extras = check_script(args, base, script)
    folder = Path(args.output_dir)
    with ignore_broken_output(), connected(args) as device, claim_folder(folder), hashing_threads():
        _hash_base_ahead(args, base)

        # 1. Where does it start: at a checkpoint, at --init_lora, or at the base?
        resumed = from_rank_zero(lambda: find_resume(args))
        saved = resumed.record if resumed else None
        setup = make_setup(args, base, device, extras, reads_init_lora=not resumed)

        # 2. Check every clip, the files for samples, and the login to the Hub.
        footage = checked_data(args, base, script, extras, saved)
        shape = run_shape(args, footage)
        samples = prompt_jobs(args, base, shape, sample_sources(args, footage, script))
        repository = from_rank_zero(lambda: create_repository(args)) if args.push_to_hub else None

        # 3. Plan the memory.
        budget = leaner or find_budget(device, args.memory_budget, args.host_memory_budget)
        sample_shape = largest_shape(base, {job.video.shape for job in samples}) if samples else None
        matmul = choose_matmul(args, base, device, saved)
        plan = plan_run(setup, script, footage.shapes, sample_shape, budget, matmul)
        check_plan(plan)
        check_pinning(device, pinned_for_step(plan.job, plan.modes))

        # 4. Download the weights, and compare this run with the one that it resumes.
        fetch_base(args, base)
        _hash_base_ahead(args, base)
        header = _export_header(setup, script, shape)
        describe = partial(
            describe_run, args, base, footage, resumed=resumed, script_texts=texts, matmul=matmul, header=header
        )
        compared = from_rank_zero(describe) if resumed else None

        # 5. Encode what the cache lacks. A new run needs the transformer's digest only after that.
        feed = encode_once(args, base, footage, device, extras, script)
        record = compared or from_rank_zero(describe)

        # 6. Which steps are left?
        total = run_length(args, feed)
        first = resumed.step if resumed else 0
        last = min(total, args.stop_at_step or total)
        steps = range(first, max(first, last))
        warn_of_long_warmup(args, total)
        record = with_schedule(record, args, total)
        if resumed and not steps:  # its exports describe the run that trained the weights
            header = stored_header(resumed, ModelSource.from_flags(vars(args)))
            record = replace(record, settings=resumed.record.settings, export_notes=header)
        if not resumed:  # otherwise `resume` does it, once the checkpoint has loaded
            from_rank_zero(lambda: prepare_folder(args, None))

        # 7. Choose the attention kernel, draw batches in a thread, and hand over to the script.
        head_dim = base.transformer["attention_head_dim"]
        data_rank = rank() // args.context_parallel  # the ranks of a context-parallel group share their batches
        data_ranks = world_size() // args.context_parallel
        token_counts = {count_tokens(base, shape) for shape in with_fewer_frames(args, base, footage.shapes)}
        with (
            fastest_attention(device, setup.dtype, head_dim, plan.job.tokens, token_counts) as attention,
            copies_ahead(plan.job.copies_ahead),
            drawing_ahead(steps.stop, data_rank, data_ranks) as draw,
        ):
            torch.manual_seed(args.seed)  # layers that a script makes by itself start alike on every rank
            yield Run(
                setup=setup,
                script=script,
                footage=footage,
                feed=feed,
                plan=plan,
                folder=folder,
                draw=draw,
                samples=samples,
                attention=attention,
                resumed=resumed,
                record=record,
                script_texts=texts,
                hub_repository=repository,
                steps_per_epoch=epoch_length(feed),
                total_steps=total,
                steps=steps,
            )


@contextmanager
def connected(args: Namespace) -> Iterator[torch.device]:
    """Check the device, and join the other ranks."""
    device = devices.best_device()
    with user_input():
        devices.check_device(device, compute_dtype(args))
    # Under a launcher, accelerate would otherwise make a lone process a group that takes no CPU tensors.
    even_alone = args.sharded or "LOCAL_RANK" in os.environ
    with (
        process_group(device, args.nccl_timeout, even_alone),
        devices.tf32(args.allow_tf32),
        fast_paths(args.fast_paths),
    ):
        yield device


def checked_data(
    args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra], resumed: RunRecord | None
) -> Footage:
    """Check the clips, or open the script's dataset. `resumed` is the record of the checkpoint to go on from."""
    if script.dataset:
        return open_rows(args, base, script, resumed)
    footage = examine_data(args, base, extras, resumed)
    known_findings = resumed.findings if resumed else None
    return accept_data(args, footage, extras, known_findings or ())


def fetch_base(args: Namespace, base: Base) -> None:
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir, token=args.hub_token)


def _hash_base_ahead(args: Namespace, base: Base) -> None:
    """Start to hash the base's weights, which the cache keys and the record will need."""
    if rank() > 0:
        return
    with suppress(Exception):  # they are not here yet, or `fetch_base` will say what is wrong with them
        vae_files, text_files = encoder_files(base)
        transformer_files = checkpointing.weight_files(base.folder / "transformer", base.variant)
        hash_ahead(Path(args.latent_cache_dir), [*vae_files, *text_files, *transformer_files])


def _check_adapter_flags(args: Namespace, base: Base, has_controls: bool) -> None:
    """Try the adapter's flags on the sizes of the model's layers."""
    if not args.rank:
        return
    layers = matching_layers(linear_layers(base.transformer), args.target_modules)
    if has_controls and not base.takes_control and "patch_embed.proj" in layers:
        raise UserError("--controls trains all of patch_embed.proj: leave it out of --target_modules")
    with user_input():
        for name, lora_format in itertools.product(layers, args.lora_formats):
            checkpointing.adapter_keys(name, lora_format)
    parameters = args.rank * sum(layer.in_features + layer.out_features for layer in layers.values())
    size = parameters * torch.float32.itemsize
    if size > psutil.virtual_memory().total / 3:
        raise UserError(
            f"an adapter of --rank {args.rank} takes {size / devices.GIB:,.0f} GiB by itself: 16 to 256 is usual"
        )


def make_setup(
    args: Namespace, base: Base, device: torch.device, extras: Mapping[str, Extra], reads_init_lora: bool = True
) -> Setup:
    """Collect what the script's functions get."""
    setup = Setup(args, base, device, compute_dtype(args), has_controls=CONTROL in extras)
    if not (args.init_lora and reads_init_lora):
        return setup
    adapter, extra_weights = _starting_weights(args, base)
    return replace(setup, init_lora=adapter, init_extra=extra_weights)


def _starting_weights(args: Namespace, base: Base) -> tuple[checkpointing.Adapter | None, dict[str, Tensor]]:
    """Read the adapter that --init_lora names, and any other weights that were exported with it."""
    export = Path(args.init_lora)
    warn_if_outdated(export)
    extra_file = find_extra_weights(export)
    extra_weights = read_tensors(extra_file) if extra_file else {}
    if (export / "transformer").is_dir():
        return None, _fine_tuned_weights(args, export / "transformer") | extra_weights
    if extra_file and not has_lora_file(extra_file.parent):
        return None, extra_weights
    return _starting_adapter(args, base), extra_weights


def _fine_tuned_weights(args: Namespace, folder: Path) -> dict[str, Tensor]:
    if args.rank or not args.sharded:
        raise UserError(
            f"--init_lora: {args.init_lora} is a full fine-tune, which needs train_full_fsdp.py and no --rank"
        )
    with user_input("--init_lora: "):
        check_weights(checkpointing.weight_files(folder))
    return mapped_weights(folder)


def _starting_adapter(args: Namespace, base: Base) -> checkpointing.Adapter:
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
    trained_on = export_header(path).get("trained_on", base.kind)
    if trained_on != base.kind:
        warn(f"{path} was trained on {trained_on}, and is applied to {base.kind}")
    return {name: (down, up * args.init_lora_scale) for name, (down, up) in adapter.items()}


def check_script(args: Namespace, base: Base, script: Script) -> dict[str, Extra]:
    """Check that the script can feed this base model, and return what it loads with each clip."""
    extras = extras_of(script, args)
    raise_conflicts(dataset_conflicts(args, extras) if script.dataset else data_conflicts(args))
    raise_conflicts(pair_conflicts(args, base, CONTROL in extras))
    if not script.sample:
        raise_conflicts(pipeline_conflicts(args, base))
    _check_adapter_flags(args, base, CONTROL in extras)
    if not (script.clip_extras or script.has_own_sampling):  # such a script may know what the model takes
        check_task(base)
        if base.takes_control and not args.controls:
            raise UserError(f"{base.folder} is a model that takes a control video: name each clip's with --controls")
    if script.has_own_sampling and not args.sample_only:
        warn_of_formats(args.lora_formats, script_name(script))
    return extras


def _export_header(setup: Setup, script: Script, shape: Shape) -> dict[str, str]:
    """Collect what the header of each exported file says about the base model, the settings and the script."""
    args = setup.args
    header = settings_header(args, shape) | base_header(ModelSource.from_flags(vars(args)))
    header["trained_on"] = setup.base.kind
    for name in DISTILLED_FLAGS:
        # A script that distils states these. Other programs would apply them to the stock solver.
        if args.asked.flags[name].by_script and args.solver == "stock":
            header[name] = str(getattr(args, name))
    if setup.has_controls:
        header["needs"] = "control video"
    if script.has_own_sampling:
        header["needs_script"] = script_name(script)
    return header
