"""Distribution matching (DMD2, Yin et al. 2024): an adapter that samples in four steps, without guidance.

    python -m recipes.distill --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips

Three models share the frozen weights. The teacher is the base with guidance, and the student is the default adapter.
The critic is a second adapter, which learns to denoise the student's videos. The student moves each of its videos away
from what the critic expects, and towards what the teacher does. DMD2's adversarial loss is left out.

The clips give only their captions and shapes, and for I2V their first frames. Neither loss falls as the student gets
better, since each chases the other, so judge a run by its samples.
"""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import train_cogvideox_lora
from common.checkpointing import named_trainable
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    UserError,
    adapter_off,
    add_conditions,
    add_lora,
    initial_lora,
    make_inputs,
    number,
    rewritten_caption,
    run_script,
    use_adapter,
)


def add_flags(flag: Callable[..., None]) -> None:
    flag("num_inference_steps", number(int, 1, 50), 4, "the steps in which the student learns to sample")
    flag("guidance_scale", number(float, 0), 1.0, "of samples; the student needs none")
    flag("teacher_guidance", number(float, 1), 6.0, "the guidance whose look the student learns")
    flag("critic_steps", number(int, 1), 5, "the critic's steps after each of the student's")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"no_text": rewritten_caption(lambda text: "")}


def make_model(setup: Setup) -> Any:
    args, scheduler = setup.args, setup.base.scheduler
    if "DDIM" not in scheduler.get("_class_name", "DDIM") or scheduler.get("timestep_spacing") != "trailing":
        raise UserError("the student learns CogVideoXDDIMScheduler's trailing steps, and this base has others")
    model = train_cogvideox_lora.make_model(setup)
    add_lora(model, args.rank, args.lora_alpha, args.target_modules, name="critic")
    critic = {name: p for name, p in named_trainable(model).items() if ".critic." in name}
    model.load_state_dict(initial_lora(critic, args.seed), strict=False)
    return model


def levels(setup: Setup, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """How much of the clean video, and how much noise, a noisy one holds."""
    alpha_bar = setup.base.alphas_cumprod[timesteps].view(-1, 1, 1, 1, 1)
    return alpha_bar.sqrt().float().to(setup.device), (1 - alpha_bar).sqrt().float().to(setup.device)


def predict_v(setup: Setup, model: Any, batch: Batch, noisy: Tensor, timesteps: Tensor) -> Tensor:
    scale = setup.args.image_latent_scale
    inputs, _ = make_inputs(setup.base, batch.replace(timesteps=timesteps), setup.device, setup.dtype, scale)
    inputs["hidden_states"] = add_conditions(setup.base, batch, noisy, scale).to(setup.dtype)
    return model(**inputs).sample.float()


def generate(setup: Setup, model: Any, batch: Batch, steps: int) -> Tensor:
    """The student's clean video after so many of the stock sampler's steps. Only the last has a gradient."""
    total, count = len(setup.base.alphas_cumprod), setup.args.num_inference_steps
    noisy = batch.noise.to(setup.device)
    for step in range(steps):
        timesteps = torch.full_like(batch.timesteps, round(total - step * total / count) - 1)
        signal, sigma = levels(setup, timesteps)
        with torch.set_grad_enabled(torch.is_grad_enabled() and step == steps - 1):
            v = predict_v(setup, model, batch, noisy, timesteps)
        clean, noise = signal * noisy - sigma * v, sigma * noisy + signal * v
        if step < steps - 1:
            signal, sigma = levels(setup, timesteps - total // count)
            noisy = signal * clean + sigma * noise
    return clean


def step_loss(setup: Setup, model: Any, batch: Batch) -> dict[str, Tensor]:
    args = setup.args
    # An eval batch is always that of step 0, so the eval loss is the student's.
    rounds, place = batch.step // (args.critic_steps + 1), batch.step % (args.critic_steps + 1)
    is_students_turn = place == 0
    # The student and the critic each take the sampler's steps in turn, beginning with the whole way.
    turn = rounds if is_students_turn else batch.step - rounds
    with torch.set_grad_enabled(torch.is_grad_enabled() and is_students_turn):
        video = generate(setup, model, batch, args.num_inference_steps - turn % args.num_inference_steps)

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
            critics = signal * noisy - sigma * predict_v(setup, model, batch, noisy, timesteps)
        with adapter_off(model):
            guided = predict_v(setup, model, batch, noisy, timesteps)
            unguided = predict_v(setup, model, batch.replace(text=batch.extras["no_text"]), noisy, timesteps)
        teachers = signal * noisy - sigma * torch.lerp(unguided, guided, args.teacher_guidance)
        # Dividing by the teacher's own correction gives every noise level about the same say.
        direction = (teachers - critics) / (teachers - video).abs().mean(dim=(1, 2, 3, 4), keepdim=True).clamp(min=1e-4)
    loss = F.mse_loss(video, (video + direction).detach()) / 2
    return {"loss": loss, "student_loss": loss}


def main(argv: list[str] | None = None) -> None:
    train_cogvideox_lora.main(argv, Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras))


if __name__ == "__main__":
    run_script(main)
