"""Load a script's model for a job that takes no step: --sample_only, or an eval without training."""

import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..console import warn
from ..data.extras import Extra
from ..data.footage import Footage
from ..engine.attention import fastest_attention
from ..engine.offload import check_pinning, copies_ahead
from ..engine.precision import place_model
from ..engine.recompute import tune_blocks
from ..errors import UserError, first_few
from ..library_types import Transformer
from ..model.cogvideox import Shape, stock_name
from ..model.exports import export_header
from ..plan.advice import plan_sampling_only
from ..plan.arithmetic import pinned_for_step
from ..plan.search import Plan, find_budget, plan_samples, plan_step
from ..sampling.sampler import trained_shape
from ..settings.asked import was_given, with_changes
from ..settings.derived import main_shape, training_shapes
from ..settings.hardware import choose_matmul
from ..toolbox import checkpointing
from .build import build_model
from .feed import encode_once
from .planning import largest_shape, make_job
from .run import Run
from .script import Script, Setup
from .start import fetch_base

_SIZE_FLAGS = ("max_num_frames", "height", "width")
# What only training does to its clips.
_WITHOUT_AUGMENTATION = {"frame_schedule": None, "random_flip": 0.0, "video_reshape_mode": "center"}


def as_validation_saw_it(args: Namespace) -> tuple[Namespace, Shape]:
    """Return the settings with the weights, size, fps and conditions of --init_lora's run, and that size.

    Flags that are given still count.
    """
    changes: dict[str, Any] = dict(_WITHOUT_AUGMENTATION)
    if args.use_ema and args.init_lora:
        changes["init_lora"] = _averaged_weights(args.init_lora)
    header = export_header(Path(args.init_lora)) if args.init_lora else {}
    sizes = dict(zip(_SIZE_FLAGS, trained_shape(header, main_shape(training_shapes(args)))))
    sizes |= {name: getattr(args, name) for name in _SIZE_FLAGS if name in args.asked.typed}

    trained: dict[str, Any] = dict(sizes)
    for name, kind in {"fps": float, "last_frame": float, "num_inference_steps": int, "guidance_scale": float}.items():
        with suppress(KeyError, ValueError):  # another trainer's header may mean something else by the word
            trained[name] = kind(header[name])
    changes |= {name: value for name, value in trained.items() if not was_given(args, name)}
    return with_changes(args, **changes), Shape(*sizes.values())


def _averaged_weights(source: str) -> str:
    if Path(source, "ema").is_dir():
        return os.path.join(source, "ema")
    if "ema" not in Path(source).parts:
        raise UserError(f"--use_ema: {source} has no ema/. Pass --no-use_ema, or run export.py on a checkpoint")
    return source


@contextmanager
def loaded_model(
    setup: Setup, script: Script, footage: Footage, extras: Mapping[str, Extra], shapes: Collection[Shape]
) -> Iterator[tuple[Run, Any]]:
    """Plan for videos of these shapes, encode the footage, and yield a run without steps, with its model."""
    args, base, device = setup.args, setup.base, setup.device
    plan = _plan(setup, script, largest_shape(base, shapes))
    check_pinning(device, pinned_for_step(plan.job, modes=()))
    fetch_base(args, base)
    feed, folder = encode_once(args, base, footage, device, extras, script), Path(args.output_dir)
    run = Run(setup=setup, script=script, footage=footage, feed=feed, plan=plan, folder=folder)
    head_dim = base.transformer["attention_head_dim"]
    with fastest_attention(device, setup.dtype, head_dim, plan.job.tokens), copies_ahead(plan.job.copies_ahead):
        yield run, _load_model(run)


def _plan(setup: Setup, script: Script, shape: Shape) -> Plan:
    args, base = setup.args, setup.base
    job = make_job(setup, script, shape, choose_matmul(args, base, setup.device, None))
    job = replace(job, optimizer="none", ema=False, ddp=False, shards=None, shards_on_host=False, context_parallel=1)
    budget = find_budget(setup.device, args.memory_budget, args.host_memory_budget)
    plan_for = partial(
        plan_samples, base, shape=shape, budget=budget, is_guided=args.guidance_scale > 1, tiling=args.enable_tiling
    )
    sampling = plan_sampling_only(plan_for, job, budget, args.blocks_to_swap or None)
    return replace(plan_step(sampling.job, budget, "none"), job=sampling.job, sampling=sampling)


def _load_model(run: Run) -> Transformer:
    args, model = run.args, build_model(run)
    loaded = run.setup.init_extra
    untrained = [
        name for name in checkpointing.named_trainable(model) if ".lora_" not in name and stock_name(name) not in loaded
    ]
    if not args.init_lora:
        warn("without --init_lora, this is the untrained model")
    elif untrained:
        warn(f"{args.init_lora} lacks {first_few(untrained)}: give a run's folder, or export.py's copy of a checkpoint")
    place_model(model, run.device, run.dtype, args.base_precision, run.plan.job.blocks_to_swap, run.plan.job.matmul)
    tune_blocks(model, ["none"] * len(model.transformer_blocks), args.compile)
    return model
