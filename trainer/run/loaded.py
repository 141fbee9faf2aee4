"""Load a script's model for a job that takes no step: --sample_only, or an eval without training."""

import os
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..console import warn
from ..data.extras import Extra
from ..data.footage import Footage
from ..errors import UserError, first_few
from ..library_types import Transformer
from ..model.cogvideox import Shape, stock_name
from ..model.exports import export_header
from ..plan.search import Plan, find_budget, plan_step
from ..sampling.frozen import check_frozen_pinning, place_frozen_model, plan_frozen_model, running_as_planned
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

_SIZE_FLAGS = ("max_num_frames", "height", "width")  # in the order of a Shape
# The flags that an export's header may set, each with its type.
_FLAGS_IN_HEADER = {"fps": float, "last_frame": float, "num_inference_steps": int, "guidance_scale": float}
# These values turn off what only training does to its clips.
_WITHOUT_AUGMENTATION = {"frame_schedule": None, "random_flip": 0.0, "video_reshape_mode": "center"}


@contextmanager
def loaded_model(
    setup: Setup, script: Script, footage: Footage, extras: Mapping[str, Extra], shapes: Collection[Shape]
) -> Iterator[tuple[Run, Transformer]]:
    """Plan for videos of these shapes, encode the footage, and yield a run without steps, with its model."""
    args = setup.args
    base = setup.base
    plan = _plan(setup, script, largest_shape(base, shapes))
    check_frozen_pinning(setup.device, plan.job)
    fetch_base(args, base)
    feed = encode_once(args, base, footage, setup.device, extras, script)
    run = Run(setup=setup, script=script, footage=footage, feed=feed, plan=plan, folder=Path(args.output_dir))
    with running_as_planned(base, setup.device, plan.job):
        yield run, _load_model(run)


def _plan(setup: Setup, script: Script, shape: Shape) -> Plan:
    """Plan for sampling, and wrap the result in the `Plan` that every run has."""
    args = setup.args
    matmul = choose_matmul(args, setup.base, setup.device, None)
    job = make_job(setup, script, shape, matmul)
    budget = find_budget(setup.device, args.memory_budget, args.host_memory_budget)
    sampling = plan_frozen_model(
        setup.base,
        job,
        shape,
        budget,
        is_guided=args.guidance_scale > 1,
        blocks_to_swap=args.blocks_to_swap or None,  # a training script's default is 0
        tiling=args.enable_tiling,
    )
    plan = plan_step(sampling.job, budget, asked="none")
    return replace(plan, job=sampling.job, sampling=sampling)


def _load_model(run: Run) -> Transformer:
    model = build_model(run)
    _warn_of_untrained_weights(run, model)
    place_frozen_model(model, run.device, run.plan.job, compiles=run.args.compile)
    return model


def _warn_of_untrained_weights(run: Run, model: Transformer) -> None:
    """Warn if the script's model has trainable weights that --init_lora does not hold."""
    source = run.args.init_lora
    if not source:
        warn("without --init_lora, this is the untrained model")
        return
    beside_adapter = [name for name in checkpointing.named_trainable(model) if ".lora_" not in name]
    untrained = [name for name in beside_adapter if stock_name(name) not in run.setup.init_extra]
    if untrained:
        warn(f"{source} lacks {first_few(untrained)}: give a run's folder, or export.py's copy of a checkpoint")


def as_validation_saw_it(args: Namespace) -> tuple[Namespace, Shape]:
    """Return the settings with the weights, size, fps and conditions of --init_lora's run, and that size.

    Flags that are given still count.
    """
    changes: dict[str, Any] = dict(_WITHOUT_AUGMENTATION)
    if args.use_ema and args.init_lora:
        changes["init_lora"] = _averaged_weights(args.init_lora)
    header = export_header(Path(args.init_lora)) if args.init_lora else {}

    shape = trained_shape(header, otherwise=main_shape(training_shapes(args)))
    sizes = dict(zip(_SIZE_FLAGS, shape))
    for name in _SIZE_FLAGS:
        if name in args.asked.typed:
            sizes[name] = getattr(args, name)

    trained: dict[str, Any] = dict(sizes)
    for name, kind in _FLAGS_IN_HEADER.items():
        with suppress(KeyError, ValueError):  # another trainer's header may mean something else by the word
            trained[name] = kind(header[name])
    changes |= {name: value for name, value in trained.items() if not was_given(args, name)}
    return with_changes(args, **changes), Shape(*sizes.values())


def _averaged_weights(source: str) -> str:
    """Return the folder of an export's EMA weights. `source` may be that folder already."""
    if Path(source, "ema").is_dir():
        return os.path.join(source, "ema")
    if "ema" not in Path(source).parts:
        raise UserError(f"--use_ema: {source} has no ema/. Pass --no-use_ema, or run export.py on a checkpoint")
    return source
