"""Read a run's settings: parse its flags, check them, and fill in what depends on the model."""

import pickle
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch

from ..engine.ddp import read_zero_config, uses_deepspeed
from ..errors import UserError, user_input
from ..model.cogvideox import Base, check_shape
from ..model.exports import export_header
from ..model.finding import open_base
from ..model.loading import collector_paused
from ..toolbox import checkpointing, devices, optimizers, samplers
from .asked import parse_flags
from .base_model import base_in_header
from .checks import conflicts_in_flags, conflicts_with_machine, conflicts_with_model, raise_conflicts
from .defaults import fill_open_flags
from .derived import as_the_run_uses_it, optimizer_for, schedule_for, training_shapes
from .hardware import announce_device, find_gpu_problem, refuse_old_gpu, refuse_the_cpu_by_accident
from .other_trainers import optimizer_name
from .warnings import warn_of_settings


def read_settings(
    argv: list[str] | None, sharded: bool, add_flags: Callable[..., None] | None = None
) -> tuple[Namespace, Base]:
    """Return the checked flags, and the base model's configs. No weights or data are read."""
    gpu_problem = find_gpu_problem()  # before anything touches CUDA
    args = parse_flags(argv, sharded, add_flags)

    # 1. What can be settled without the model.
    takes_no_step = args.sample_only or args.max_train_steps == 0
    if takes_no_step and "resume_from_checkpoint" not in args.asked.typed:
        args.resume_from_checkpoint = None  # a config's, which is meant for training
    if args.init_lora and not args.pretrained_model_name_or_path:
        source = base_in_header(export_header(Path(args.init_lora)))
        args.pretrained_model_name_or_path = source.pretrained_model_name_or_path
    with user_input("--optimizer: "):
        args.optimizer = optimizer_name(args.optimizer, args.use_8bit_adam, args.use_4bit, args.use_torchao)
    raise_conflicts(conflicts_in_flags(args))

    # 2. The machine.
    needs_device = not (args.dry_run or args.check_data)
    if gpu_problem:  # which may explain a refusal below
        announce_device(gpu_problem)
    if needs_device:
        refuse_old_gpu()
        raise_conflicts(conflicts_with_machine(args))
    if uses_deepspeed():
        read_zero_config()

    # 3. The model.
    base = open_base(
        args.pretrained_model_name_or_path, args.revision, args.variant, cache_dir=args.cache_dir, token=args.hub_token
    )
    if needs_device:
        refuse_the_cpu_by_accident(gpu_problem, base)
    fill_open_flags(args, base)
    for shape in training_shapes(args):
        check_shape(base, shape)
    raise_conflicts(conflicts_with_model(args, base))
    base = as_the_run_uses_it(base, args)

    # 4. Build each part once on dummy values, so that a bad option fails now and not after the encoding.
    if not args.check_data:  # which uses neither, and would spend most of its time importing what they need
        with collector_paused():
            _try_optimizer(args)
            with user_input("--lr_scheduler: "):
                schedule_for(args, args.max_train_steps or 1)
    with user_input("--timestep_sampler: "):
        uniform = torch.zeros(1)
        samplers.timesteps_from_uniforms(
            uniform, base.alphas_cumprod, args.timestep_sampler, args.timestep_sampler_args
        )

    if not gpu_problem:
        announce_device(None)
    warn_of_settings(args, base)
    return args, base


def _try_optimizer(args: Namespace) -> None:
    """Build the optimizer on a dummy weight. One that is named by its import path must also step and be saved."""
    is_known = args.optimizer in optimizers.OPTIMIZERS
    weight = torch.ones(2, 2, device="cpu" if is_known else devices.best_device(), requires_grad=True)
    with user_input("--optimizer_args: "):
        optimizer = optimizer_for(args, [weight], offload=False)
    if is_known:
        return

    has_modes = hasattr(optimizer, "train") and hasattr(optimizer, "eval")
    if has_modes and args.optimizer_args.get("use_schedulefree", True):
        raise UserError(
            f"--optimizer {args.optimizer} is schedule-free: its results are in averaged weights, which the eval loss, "
            "samples and exports here would not use. A constant schedule with --use_ema does much the same"
        )
    weight.grad = torch.ones_like(weight)
    try:
        optimizer.step()
    except Exception as error:  # any class may be named, and may raise anything
        raise UserError(f"--optimizer {args.optimizer} cannot take a plain step: {error}") from error
    try:
        with tempfile.TemporaryDirectory() as folder:
            checkpointing.save_state(Path(folder), 1, {"weight": weight}, optimizer)
    except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
        raise UserError(f"a run with --optimizer {args.optimizer} could not be resumed: {error}") from error
