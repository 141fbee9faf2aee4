"""Everything before the transformer loads, in the order that makes a mistake cheapest."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..checkpointing import read_checkpoint_info
from ..dataset.buckets import steps_per_epoch
from ..dataset.cache import files_digest, make_key
from ..device import best_device, check_device, tf32
from ..engine.attention_kernel import fastest_attention
from ..formats.lora_files import Adapter, find_adapter, module_key, read_adapter
from ..formats.video import read_picture
from ..formats.weights import weight_files
from ..model.cogvideox import Base, count_tokens
from ..model.loading import empty_transformer, fetch_weights
from ..model.lora import check_adapter, target_layers
from ..system.console import say
from ..system.errors import UserError, user_input
from ..system.parallel import from_leader, process_group
from .advice import advice_on_out_of_memory, check_plan
from .budget import memory_budget
from .data_report import write_data_report
from .derived import compute_dtype, training_shapes, validation_inputs
from .dry_run import dry_run
from .hub import create_repository
from .output_folder import claim_folder, find_resume, prepare_folder, run_notes
from .planner import make_plan
from .prepare_data import accept_data, encode_once, examine_data
from .run import Run


def stops_early(args: Namespace, base: Base) -> bool:
    """Do what --dry_run, --check_data or --cache_only asks, and say whether one did."""
    if args.dry_run:
        _check_adapter_flags(args, base)
        dry_run(args, base)
    elif args.check_data or args.cache_only:
        with _connected(args) as device:
            footage = examine_data(args, base)
            if args.check_data:
                from_leader(lambda: write_data_report(args, base, footage))
            accept_data(args, footage)
            if args.cache_only:
                _fetch_weights(args, base)
                encode_once(args, base, footage, device)
                say(f"{len(footage.train)} clips are encoded in {args.latent_cache_dir}")
    return args.dry_run or args.check_data or args.cache_only


@contextmanager
def start_run(args: Namespace, base: Base) -> Iterator[Run]:
    folder, cache, dtype = Path(args.output_dir), Path(args.latent_cache_dir), compute_dtype(args)
    with _connected(args) as device, claim_folder(folder):
        checkpoint = from_leader(lambda: find_resume(args))
        init_lora = _check_adapter_flags(args, base, read=not checkpoint)
        for image in {image for _, image in validation_inputs(args) if image}:
            with user_input(f"--validation_images: {image} "):
                read_picture(image, *training_shapes(args)[0][1:])
        footage = accept_data(args, examine_data(args, base))
        repository = from_leader(lambda: create_repository(args)) if args.push_to_hub else None

        tight = bool(args.memory_budget) or device.type == "cuda"
        plan = make_plan(args, base, footage.shapes, memory_budget(args, device), count_samples=tight)
        check_plan(args, base, plan)
        _fetch_weights(args, base)
        files = weight_files(base.folder / "transformer", base.variant)
        data = make_key([(s.digest, s.clip.caption, s.shape, s.frames) for s in footage.train])
        notes = from_leader(lambda: run_notes(args, checkpoint, f"{base.kind} {files_digest(cache, files)[:12]}", data))

        tokens, head_dim = count_tokens(base, plan.job.shape), base.transformer["attention_head_dim"]
        with advice_on_out_of_memory(args, base, plan):
            feed = encode_once(args, base, footage, device)
            epoch = steps_per_epoch(feed.shapes, feed.global_batch)
            total = args.max_train_steps or args.num_train_epochs * epoch
            first = read_checkpoint_info(checkpoint)["step"] if checkpoint else 0
            steps = range(first, max(first, min(total, args.stop_at_step or total)))
            if not steps:
                say(f"{checkpoint} is already at step {first}: raise --max_train_steps or --stop_at_step to train on")
            from_leader(lambda: prepare_folder(args, checkpoint))
            with fastest_attention(device, dtype, head_dim, tokens) as attention:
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


def _check_adapter_flags(args: Namespace, base: Base, read: bool = False) -> Adapter | None:
    """Try the adapter's flags on a model without weights. With `read`, return what --init_lora names."""
    if not args.rank:
        return None
    model = empty_transformer(base)
    layers = target_layers(model, args.target_modules)
    for name in layers:
        for lora_format in args.lora_formats:
            module_key(name, lora_format)
    if not (read and args.init_lora):
        return None
    try:
        path = find_adapter(args.init_lora, Path(args.latent_cache_dir) / "downloads")
        adapter = read_adapter(path, (name for name, _ in model.named_modules()))
        check_adapter(adapter, layers, args.rank)
    except UserError as error:
        raise UserError(f"--init_lora: {error}") from error
    return adapter
