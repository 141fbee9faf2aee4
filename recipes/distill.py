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

import itertools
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
    args, scheduler = setup.args, setup.base.scheduler
    if "DDIM" not in scheduler.get("_class_name", "DDIM") or scheduler.get("timestep_spacing") != "trailing":
        raise UserError("the student learns CogVideoXDDIMScheduler's trailing steps, and this base has others")
    model = train_cogvideox_lora.make_model(setup)
    add_lora(model, args.rank, args.lora_alpha, args.target_modules, name="critic", seed=args.seed)
    return model


def levels(setup: Setup, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """How much of the clean video, and how much noise, a noisy one holds. Timestep -1 is the clean video."""
    alpha_bar = F.pad(setup.base.alphas_cumprod, (0, 1), value=1)[timesteps].view(-1, 1, 1, 1, 1)
    return alpha_bar.sqrt().float().to(setup.device), (1 - alpha_bar).sqrt().float().to(setup.device)


def denoise(setup: Setup, noisy: Tensor, v: Tensor, timesteps: Tensor, until: Tensor | None = None) -> Tensor:
    """One DDIM step, from `timesteps` to `until`, or else to the clean video."""
    signal, sigma = levels(setup, timesteps)
    clean, noise = signal * noisy - sigma * v, sigma * noisy + signal * v
    if until is None:
        return clean
    signal, sigma = levels(setup, until)
    return signal * clean + sigma * noise


def predict_v(setup: Setup, model: Transformer, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
    scale = setup.args.image_latent_scale
    inputs, _ = make_inputs(setup.base, batch.replace(timesteps=timesteps), setup.device, setup.dtype, scale)
    inputs["hidden_states"] = add_conditions(setup.base, batch, noisy, scale).to(setup.dtype)
    return model(**inputs).sample.float()


@torch.no_grad()
def teachers_v(setup: Setup, model: Transformer, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
    with adapter_off(model):
        guided = predict_v(setup, model, batch, noisy, timesteps)
        unguided = predict_v(setup, model, batch.replace(text=batch.extras["no_text"]), noisy, timesteps)
    return torch.lerp(unguided, guided, setup.args.teacher_guidance)


@torch.no_grad()
def students_input(setup: Setup, model: Transformer, batch: Batch, steps: int) -> tuple[Tensor, Tensor]:
    """The noisy video and its timesteps, after the student has taken so many of the stock sampler's steps."""
    total, count = len(setup.base.alphas_cumprod), setup.args.num_inference_steps
    schedule = [torch.full_like(batch.timesteps, round(total - step * total / count) - 1) for step in range(count)]
    noisy = batch.noise.to(setup.device)
    for now in schedule[:steps]:
        noisy = denoise(setup, noisy, predict_v(setup, model, batch, noisy, now), now, now - total // count)
    return noisy, schedule[steps]


def regression_target(setup: Setup, model: Transformer, batch: Batch, start: Tensor, timesteps: Tensor) -> Tensor:
    """The clean video with which the student's one step would end where the teacher's several do."""
    stride, noisy = len(setup.base.alphas_cumprod) // setup.args.num_inference_steps, start
    schedule = [timesteps - stride * step // TEACHER_STEPS for step in range(TEACHER_STEPS + 1)]
    for now, until in itertools.pairwise(schedule):
        noisy = denoise(setup, noisy, teachers_v(setup, model, batch, noisy, now), now, until)
    (signal, sigma), (end_signal, end_sigma) = levels(setup, timesteps), levels(setup, schedule[-1])
    return (sigma * noisy - end_sigma * start) / (sigma * end_signal - end_sigma * signal)


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    args = setup.args
    # An eval batch is always that of step 0, so the eval loss is the student's.
    rounds, place = batch.step // (args.critic_steps + 1), batch.step % (args.critic_steps + 1)
    is_students_turn = place == 0
    # The student and the critic each take the sampler's steps in turn, beginning with the whole way.
    turn = rounds if is_students_turn else batch.step - rounds
    start, at = students_input(setup, model, batch, args.num_inference_steps - 1 - turn % args.num_inference_steps)
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_students_turn):
        video = denoise(setup, start, predict_v(setup, model, batch, start, at), at)

    timesteps = batch.timesteps.clamp(20, 980)  # at the two ends, neither teacher nor critic has much to say
    signal, sigma = levels(setup, timesteps)
    noise = torch.stack([torch.randn(video.shape[1:], generator=s.generator) for s in batch.samples]).to(setup.device)
    noisy = signal * video.detach() + sigma * noise
    if not is_students_turn:
        with use_adapter(model, "critic"):
            loss = F.mse_loss(predict_v(setup, model, batch, noisy, timesteps), signal * noise - sigma * video)
        return {"loss": loss, "critic_loss": loss}

    with torch.no_grad():
        with use_adapter(model, "critic"):
            critics = denoise(setup, noisy, predict_v(setup, model, batch, noisy, timesteps), timesteps)
        teachers = denoise(setup, noisy, teachers_v(setup, model, batch, noisy, timesteps), timesteps)
        # Dividing by the teacher's own correction gives every noise level about the same say.
        direction = (teachers - critics) / (teachers - video).abs().mean(dim=(1, 2, 3, 4), keepdim=True).clamp(min=1e-4)
    loss = F.mse_loss(video, (video + direction).detach()) / 2
    if not args.regression_weight:
        return {"loss": loss, "student_loss": loss}
    regression = F.mse_loss(video, regression_target(setup, model, batch, start, at))
    return {"loss": loss + args.regression_weight * regression, "student_loss": loss, "regression_loss": regression}


def main(argv: list[str] | None = None) -> None:
    script = Script(
        make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, refuses=["frame_schedule", "masks"]
    )
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
