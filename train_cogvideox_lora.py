"""Train a LoRA for any of the five CogVideoX checkpoints: on one device, with DDP, or with DeepSpeed.

    python train_cogvideox_lora.py --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips
    accelerate launch --multi_gpu train_cogvideox_lora.py ...

`make_model` and `step_loss` are the only definitions of the model and the loss: the memory planner, the eval loss and
the exports follow whatever you make of them. docs/hacking.md shows how.

The only progress state is `step`. Clips, noise, timesteps, dropout, the rate and the EMA's decay are functions of
(seed, step), which is what makes a resume exact. Keep it so when you change this file.
"""

import math
import time
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from common.checkpointing import named_trainable
from common.ema import ema_decay, init_ema, update_ema
from common.optimizers import effective_lr, set_lr, stepped_parameters
from trainer.console import run_script, say
from trainer.data.batches import batches_at
from trainer.distributed import rank, read_together, total, world_size
from trainer.engine.ddp import LossModule, accelerate_model
from trainer.engine.precision import place_model
from trainer.engine.recompute import tune_blocks
from trainer.model.cogvideox import Batch, accept_control, make_inputs, masked_mean
from trainer.model.loading import load_transformer
from trainer.model.lora import add_lora, initial_lora
from trainer.run.advice import leaner_attempts
from trainer.run.logs import open_log
from trainer.run.saving import finish, resume, save_checkpoint, save_on_error, stop_requests, update_guard
from trainer.run.script import Script, Setup
from trainer.run.start import Run, build_model, build_optimizer, is_due, print_summary, start_run, stops_early
from trainer.run.validation import batch_losses, evaluate, mean_losses, samples_due, write_samples
from trainer.settings.derived import schedule_for
from trainer.settings.read import read_settings


def make_model(setup: Setup) -> Any:
    """Whatever requires a gradient is optimised, averaged, saved and exported."""
    args = setup.args
    model = load_transformer(setup.base)
    if setup.has_controls:
        accept_control(model)
    add_lora(model, args.rank, args.lora_alpha, args.target_modules)
    values = initial_lora(named_trainable(model), args.seed, args.lora_alpha / args.rank, setup.init_lora)
    model.load_state_dict(values, strict=False)
    return model


def step_loss(setup: Setup, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
    """The loss of one micro-batch. Any other number in the result is logged."""
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype, setup.args.image_latent_scale)
    prediction = model(**inputs).sample.float()
    errors = F.mse_loss(prediction, target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}


def main(argv: list[str] | None = None, script: Script | None = None) -> None:
    script = script or Script(make_model, step_loss)
    args, base = read_settings(argv, sharded=False, add_flags=script.add_flags)
    if stops_early(args, base, script):  # --dry_run, --check_data, --cache_only
        return
    for attempt in leaner_attempts(args):  # one, unless the card runs out of memory
        # Checks the data, plans the memory and encodes the clips. T5 and the VAE are gone when it returns.
        with attempt, start_run(args, base, script) as run:
            train(run)


def train(run: Run) -> None:
    args, device = run.args, run.device

    # From make_model: frozen weights go to the compute type, and trainable ones to fp32.
    model = build_model(run)
    place_model(model, device, run.dtype, args.base_precision, args.blocks_to_swap, run.plan.job.matmul)
    tune_blocks(model, run.plan.modes, args.compile, many_shapes=len(run.footage.shapes) > 1, by_size=run.plan.by_size)
    print_summary(run, model)
    params = named_trainable(model)

    # Everything that a checkpoint holds. `losses_of` calls step_loss, and DDP or DeepSpeed wraps that call.
    losses_of = LossModule(model, partial(batch_losses, run))
    accelerator, losses_of, optimizer = accelerate_model(args, losses_of, build_optimizer(run, params), device)
    ema = init_ema(params) if args.use_ema else None
    scaler = torch.amp.GradScaler(device.type, enabled=run.dtype == torch.float16)
    resume(run, params, optimizer, ema, scaler)

    lr_at, is_sound = schedule_for(args, run.total_steps), update_guard(run.feed, scaler)
    with (
        open_log(run) as log,
        stop_requests() as stop_requested,
        save_on_error(run, params, optimizer, ema, scaler) as updating,
    ):
        if not run.checkpoint:
            log(0, **evaluate(run, 0, model, params, ema), videos=write_samples(run, 0, model, params, ema))

        for step in run.steps:
            started, losses = time.perf_counter(), []
            for batch in read_together(batches_at(run.feed, step, rank(), world_size())):
                with accelerator.accumulate(losses_of):  # averages over micro-batches; ranks meet after the last
                    losses.append(losses_of(batch))
                    accelerator.backward(scaler.scale(losses[-1]["loss"]))

            scaler.unscale_(optimizer)
            norm = accelerator.clip_grad_norm_(stepped_parameters(optimizer), args.max_grad_norm or math.inf).item()
            numbers = mean_losses(losses)
            set_lr(optimizer, lr_at(step))
            sound = is_sound(step, numbers["loss"], norm)
            with updating(step, sound):  # an error anywhere else is saved before it ends the run
                if sound:
                    optimizer.step()
                    if ema:
                        update_ema(ema, params, ema_decay(step, args.ema_decay, args.ema_power, args.ema_inv_gamma))
                scaler.update()
                optimizer.zero_grad()

            done = step + 1
            numbers |= {"grad_norm": norm, "lr": lr_at(step), "skipped": int(not sound)}
            log(done, **numbers, effective_lr=effective_lr(optimizer), step_time=time.perf_counter() - started)
            stop = total(stop_requested())[0]
            if not stop:  # a stop may come with a deadline
                log(done, **evaluate(run, done, model, params, ema))
            # Saved before sampling, so that nothing is lost if that fails.
            if stop or done == run.steps.stop or is_due(run, done, args.checkpointing_steps) or samples_due(run, done):
                save_checkpoint(run, done, params, optimizer, ema, scaler)
            if stop:
                return say(f"stopped after step {done}; go on with --resume_from_checkpoint latest")
            log(done, videos=write_samples(run, done, model, params, ema))

    finish(run, model, params, ema)


if __name__ == "__main__":
    run_script(main)
