"""Distribution matching (DMD2, Yin et al. 2024): an adapter that samples in four steps, without guidance.

    python -m recipes.distill --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips

Three models share the frozen weights. The teacher is the base with guidance, and the student is the default adapter.
The critic is a second adapter, which learns to denoise the student's videos. The student moves each of its videos away
from what the critic expects, and towards what the teacher does.

Matching a guided teacher overshoots its colours. So in place of DMD2's adversarial loss, a regression loss holds each
of the student's steps near where the teacher's own steps go.

The clips give only their captions and shapes, and for I2V their first frames. The student's and the critic's losses
do not fall, since each chases the other, so judge a run by its samples and its regression loss.
"""

from argparse import Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import train_cogvideox_lora
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    Transformer,
    UserError,
    adapter_off,
    add_conditions,
    add_lora,
    denoise,
    make_inputs,
    number,
    rewritten_caption,
    run_script,
    use_adapter,
)

TEACHER_STEPS = 5  # for each of the student's, in the regression loss


def add_flags(flag: Callable[..., None]) -> None:
    flag("num_inference_steps", number(int, 1, 50), 4, "the steps in which the student learns to sample")
    flag("guidance_scale", number(float, 0), 1.0, "of samples; the student needs none")
    flag("teacher_guidance", number(float, 1), 6.0, "the guidance whose look the student learns")
    flag("regression_weight", number(float, 0), 10.0, "of following the teacher's own steps; 0 only matches")
    flag("critic_steps", number(int, 1), 5, "the critic's steps after each of the student's")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"no_text": rewritten_caption(lambda text: "")}


def make_model(setup: Setup) -> Transformer:
    args = setup.args
    scheduler = setup.base.scheduler
    is_ddim = "DDIM" in scheduler.get("_class_name", "DDIM")
    if not is_ddim or scheduler.get("timestep_spacing") != "trailing":
        raise UserError("the student learns CogVideoXDDIMScheduler's trailing steps, and this base has others")
    model = train_cogvideox_lora.make_model(setup)  # its adapter is the student
    add_lora(model, args.rank, args.lora_alpha, args.target_modules, name="critic", seed=args.seed)
    return model


def signal_and_sigma(setup: Setup, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two factors in `noisy = signal * clean + sigma * noise`. Timestep -1 is the clean video."""
    alpha_bars = F.pad(setup.base.alphas_cumprod, (0, 1), value=1)  # index -1 finds the appended 1
    alpha_bar = alpha_bars[timesteps].view(-1, 1, 1, 1, 1)
    signal = alpha_bar.sqrt().float().to(setup.device)
    sigma = (1 - alpha_bar).sqrt().float().to(setup.device)
    return signal, sigma


def predicted_video(setup: Setup, noisy: Tensor, v: Tensor, timesteps: Tensor) -> Tensor:
    """Return the clean video that a prediction v stands for."""
    signal, sigma = signal_and_sigma(setup, timesteps)
    return signal * noisy - sigma * v


def predict_v(setup: Setup, model: Transformer, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """Run the model, with whichever adapter is active, on `noisy` in place of the batch's own clips."""
    inputs, _ = make_inputs(setup.base, batch.replace(timesteps=timesteps), setup.device, setup.dtype)
    inputs["hidden_states"] = add_conditions(setup.base, batch, noisy).to(setup.dtype)
    return model(**inputs).sample.float()


@torch.no_grad()
def teachers_v(setup: Setup, model: Transformer, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
    """Return the base model's prediction with classifier-free guidance."""
    uncaptioned = batch.replace(text=batch.extras["no_text"])
    with adapter_off(model):
        conditional = predict_v(setup, model, batch, noisy, timesteps)
        unconditional = predict_v(setup, model, uncaptioned, noisy, timesteps)
    return torch.lerp(unconditional, conditional, setup.args.teacher_guidance)


def students_input(setup: Setup, model: Transformer, batch: Batch, taken: int) -> tuple[Tensor, Tensor]:
    """Let the student take so many of the stock sampler's steps. Return the noisy video and its timesteps."""
    noisy = denoise(setup, model, batch, guidance_scale=1, solver="stock", part=slice(taken))
    total = len(setup.base.alphas_cumprod)
    timestep = round(total - taken * total / setup.args.num_inference_steps) - 1  # 999, 749, 499 or 249
    return noisy, torch.full_like(batch.timesteps, timestep)


def regression_target(
    setup: Setup, model: Transformer, batch: Batch, start: Tensor, timesteps: Tensor, taken: int
) -> Tensor:
    """Return the clean video that the student must predict for its next step to end where the teacher's steps do."""
    args = setup.args
    with adapter_off(model):
        noisy = denoise(
            setup,
            model,
            batch.replace(noise=start),
            negative=batch.extras["no_text"],
            steps=TEACHER_STEPS * args.num_inference_steps,
            guidance_scale=args.teacher_guidance,
            guidance_share=1,
            solver="stock",
            part=slice(TEACHER_STEPS * taken, TEACHER_STEPS * (taken + 1)),
        )
    stride = len(setup.base.alphas_cumprod) // args.num_inference_steps

    # One DDIM step keeps `clean` and `noise` fixed, so solve these two for `clean`:
    #   start = signal * clean + sigma * noise
    #   noisy = end_signal * clean + end_sigma * noise
    signal, sigma = signal_and_sigma(setup, timesteps)
    end_signal, end_sigma = signal_and_sigma(setup, timesteps - stride)
    return (sigma * noisy - end_sigma * start) / (sigma * end_signal - end_sigma * signal)


def add_noise(setup: Setup, batch: Batch, video: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Noise the student's video afresh. Return the noisy video, its timesteps, and the v that denoises it."""
    timesteps = batch.timesteps.clamp(20, 980)  # at the two ends, neither teacher nor critic has much to say
    signal, sigma = signal_and_sigma(setup, timesteps)
    noises = [torch.randn(video.shape[1:], generator=sample.generator) for sample in batch.samples]
    noise = torch.stack(noises).to(setup.device)
    noisy = signal * video + sigma * noise
    v = signal * noise - sigma * video
    return noisy, timesteps, v


def critic_loss(setup: Setup, model: Transformer, batch: Batch, video: Tensor) -> Tensor:
    """Return the critic's plain diffusion loss on the student's video."""
    noisy, timesteps, target = add_noise(setup, batch, video)
    with use_adapter(model, "critic"):
        prediction = predict_v(setup, model, batch, noisy, timesteps)
    return F.mse_loss(prediction, target)


@torch.no_grad()
def matching_target(setup: Setup, model: Transformer, batch: Batch, video: Tensor) -> Tensor:
    """Return the student's video, moved away from the critic's denoising and towards the teacher's."""
    noisy, timesteps, _ = add_noise(setup, batch, video)
    with use_adapter(model, "critic"):
        critic_v = predict_v(setup, model, batch, noisy, timesteps)
    critic_video = predicted_video(setup, noisy, critic_v, timesteps)
    teacher_v = teachers_v(setup, model, batch, noisy, timesteps)
    teacher_video = predicted_video(setup, noisy, teacher_v, timesteps)

    # Dividing by the teacher's own correction gives every noise level about the same say.
    correction = (teacher_video - video).abs().mean(dim=(1, 2, 3, 4), keepdim=True)
    direction = (teacher_video - critic_video) / correction.clamp(min=1e-4)
    return video + direction


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    args = setup.args
    # A round is one step of the student's, and then --critic_steps of the critic's.
    # An eval batch is always that of step 0, so the eval loss is the student's.
    rounds, place = divmod(batch.step, args.critic_steps + 1)
    is_students_turn = place == 0

    # The student and the critic each cycle through the sampler's steps, from the last to the first.
    turn = rounds if is_students_turn else batch.step - rounds
    steps_taken = args.num_inference_steps - 1 - turn % args.num_inference_steps
    start, timesteps = students_input(setup, model, batch, steps_taken)
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_students_turn):
        v = predict_v(setup, model, batch, start, timesteps)
        video = predicted_video(setup, start, v, timesteps)

    if not is_students_turn:
        loss = critic_loss(setup, model, batch, video)
        return {"loss": loss, "critic_loss": loss}

    matching = F.mse_loss(video, matching_target(setup, model, batch, video)) / 2
    if not args.regression_weight:
        return {"loss": matching, "student_loss": matching}
    regression = F.mse_loss(video, regression_target(setup, model, batch, start, timesteps, steps_taken))
    return {
        "loss": matching + args.regression_weight * regression,
        "student_loss": matching,
        "regression_loss": regression,
    }


def main(argv: list[str] | None = None) -> None:
    script = Script(
        make_model,
        step_loss,
        add_flags=add_flags,
        clip_extras=clip_extras,
        runs_again=True,  # the teacher and the critic run while the student's pass is kept
        refuses=["frame_schedule", "masks"],
    )
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
