"""Train a LoRA for any of the five CogVideoX models: on one device, with DDP, or with DeepSpeed.

    python train_cogvideox_lora.py --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips
    accelerate launch --multi_gpu train_cogvideox_lora.py ...

`make_model` and `step_loss` are the only definitions of the model and the loss: the eval loss and the exports
follow whatever you make of them. Samples use the live model in the stock pipeline, so if you change the
model's inputs, give the script a `predict` or a `sample` too. docs/hacking.md shows how.
The memory plan is for one forward pass. If your loss keeps more, give the script `passes`.

The only progress state is `step`. Clips, noise, timesteps, dropout, the learning rate and the EMA's decay are
functions of (seed, step), which is what makes a resume exact. Keep it so when you change this file.
"""

import math
import time

import torch
import torch.nn.functional as F

import trainer
from common.checkpointing import named_trainable
from common.device import to_device
from common.ema import ema_decay, init_ema, update_ema
from common.optimizers import effective_lr, set_lr, stepped_parameters
from common.rope import rotary_tables
from trainer import Batch, Run, Script, Setup, Transformer, accept_control, add_lora, load_transformer, masked_mean


def make_model(setup: Setup) -> Transformer:
    """Return the model to train. Whatever requires a gradient is optimised, averaged, saved and exported."""
    args = setup.args
    model = load_transformer(setup.base)
    if setup.has_controls:
        accept_control(model)
    add_lora(model, args.rank, args.lora_alpha, args.target_modules, seed=args.seed, start=setup.init_lora)
    return model


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, torch.Tensor]:
    """Return the loss of one micro-batch. Any other number in the result is logged."""
    base, device, dtype = setup.base, setup.device, setup.dtype
    # The VAE has already turned each clip into latents, and T5 each caption into embeddings. Both come from the cache.
    clean = trainer.clean_latents(base, batch.latents, device)  # scaled: (batch, frames, 16, height / 8, width / 8)
    noise = to_device(batch.noise, device)
    timesteps = batch.timesteps  # drawn as --timestep_sampler says

    # The noise schedule: alpha_bar, the signal's share, falls from almost 1 at timestep 0 to exactly 0 at 999.
    # It stays in float64 until after the roots. In bf16, the first timesteps would get no noise at all.
    # Samples use the base model's own scheduler, and do not follow a change here: see docs/hacking.md.
    alpha_bar = base.alphas_cumprod[timesteps].view(-1, 1, 1, 1, 1)
    signal = to_device(alpha_bar.sqrt().float(), device)
    sigma = to_device((1 - alpha_bar).sqrt().float(), device)
    noisy = signal * clean + sigma * noise
    target = signal * noise - sigma * clean  # "v", which is what CogVideoX predicts

    # A first frame (I2V) or a control video goes in as 16 more channels. Text-to-video has neither.
    hidden_states = trainer.add_conditions(base, batch, noisy, setup.args.image_latent_scale)
    _, frames, _, height, width = noisy.shape
    inputs = {
        "hidden_states": hidden_states.to(dtype),
        "encoder_hidden_states": to_device(batch.text, device).to(dtype),
        "timestep": to_device(timesteps, device),
        "image_rotary_emb": rotary_tables(base.transformer, frames, height, width, device),  # None for 2b
        "ofs": torch.full((1,), 2.0, device=device, dtype=dtype),  # a constant that only 1.5-5B-I2V reads
    }
    # With --frame_schedule, these three shrink to some of the frames, while `noisy` and `clean` stay whole.
    batch, inputs, target = trainer.keep_frames(base, batch, inputs, target)
    prediction = model(**inputs).sample.float()
    errors = F.mse_loss(prediction, target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}  # without --masks, the plain mean


def train(run: Run) -> None:
    """Build the model and its optimizer, take the run's steps, and export the result."""
    args, device = run.args, run.device

    # Frozen weights go to the GPU in the compute type (or quantised), and trainable ones in fp32.
    model = trainer.build_model(run)  # calls make_model
    trainer.place_model(model, device, run.dtype, args.base_precision, args.blocks_to_swap, run.plan.job.matmul)
    many_shapes = len(run.footage.shapes) > 1
    trainer.tune_blocks(model, run.plan.modes, args.compile, many_shapes, by_size=run.plan.by_size)  # what to recompute
    trainer.print_summary(run, model)

    # A checkpoint holds the trainable weights, the optimizer, the EMA and the fp16 loss scaler.
    params = named_trainable(model)
    optimizer = trainer.build_optimizer(run, params)
    accelerator, losses_of, optimizer = trainer.apply_ddp(run, model, optimizer)  # losses_of(batch) calls step_loss
    ema = init_ema(params) if args.use_ema else None
    scaler = torch.amp.GradScaler(device.type, enabled=run.dtype == torch.float16)
    trainer.resume(run, params, optimizer, ema, scaler)

    lr_at = trainer.schedule_for(args, run.total_steps)
    with trainer.monitor(run, model, params, optimizer, ema, scaler) as (log, guard_update, after_step):
        for step in run.steps:
            started = time.perf_counter()
            losses = []
            for batch in trainer.step_batches(run, step):
                with accelerator.accumulate(losses_of):  # averages over micro-batches; ranks meet after the last
                    losses.append(losses_of(batch))
                    accelerator.backward(scaler.scale(losses[-1]["loss"]))

            scaler.unscale_(optimizer)
            norm = accelerator.clip_grad_norm_(stepped_parameters(optimizer), args.max_grad_norm or math.inf).item()
            numbers = trainer.mean_losses(losses)  # over the micro-batches of all ranks
            set_lr(optimizer, lr_at(step))
            with guard_update(step, numbers["loss"], norm) as is_finite:  # a step with a NaN is skipped
                if is_finite:
                    optimizer.step()
                    if ema:
                        update_ema(ema, params, ema_decay(step, args.ema_decay, args.ema_power, args.ema_inv_gamma))
                scaler.update()
                optimizer.zero_grad()

            done = step + 1
            numbers |= {"grad_norm": norm, "lr": lr_at(step), "skipped": int(not is_finite)}
            log(done, **numbers, effective_lr=effective_lr(optimizer), step_time=time.perf_counter() - started)

            # What follows this step: the eval, checkpoint-N/ (save_checkpoint in trainer/run/saving.py) and samples.
            evaluate = trainer.is_due(run, done, args.eval_steps)
            sample = trainer.samples_due(run, done)
            save = sample or trainer.is_due(run, done, args.checkpointing_steps)  # in case the sampling fails
            was_stopped = after_step(done, evaluate=evaluate, save=save, sample=sample)
            if was_stopped:  # by Ctrl-C or another signal
                return

    trainer.finish(run, model, params, ema)  # the exports and the model card


def main(argv: list[str] | None = None, script: Script | None = None) -> None:
    """Read the flags and run the job. A recipe passes a `script` with its own functions."""
    script = script or Script(make_model, step_loss)
    args, base = trainer.read_settings(argv, sharded=False, add_flags=script.add_flags)
    if not trainer.stops_early(args, base, script):  # --dry_run, --check_data, --cache_only
        trainer.run_training(train, args, base, script)  # checks the data, plans the memory, encodes, and calls train


if __name__ == "__main__":
    trainer.run_script(main)
