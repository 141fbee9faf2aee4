"""Reward fine-tuning (DRaFT, Clark et al. 2023): an adapter that raises a differentiable score of its own videos.

    python -m recipes.reward --pretrained_model_name_or_path zai-org/CogVideoX-5b --prompt_file prompts.txt \\
        --eval_share 0.1

It needs no clips. Each step samples a video for a prompt and decodes it. The reward's gradient goes back through the
decoder and the last --gradient_steps of the sampling. --eval_share holds out the first prompts, for `eval_reward`.
By count, 5b at its native 49x480x720 and rank 128 fits a GPU of 80 GB, as `--dry_run --memory_budget 79` shows.

The reward here is how colourful a video is, which needs no download. Put your own in `reward`. Set a reward model on
the transformer as the VAE is, and add its activations in `extra_gib`. A reward can always be overdone, so watch the
samples of --validation_prompt.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

import train_cogvideox_lora
import train_full_fsdp
import trainer
from trainer import Batch, Extra, Script, Setup, Transformer, UserError, number


def add_flags(flag: Callable[..., None]) -> None:
    flag("prompt_file", Path, None, "the prompts to train on, one on each line", required=True)
    flag("gradient_steps", number(int, 1), 1, "the last sampling steps, through which the gradient goes")
    flag("solver", str, "multistep")
    flag("num_inference_steps", int, 25)
    flag("guidance_share", float, 0.8, "guide only this first share of the steps, so the last step keeps one pass")
    flag("fsdp", bool, False, "train with the loop of train_full_fsdp.py")


def dataset(args: Namespace) -> list[dict[str, str]]:
    prompts = [line for line in trainer.read_lines(args.prompt_file) if line]
    if not prompts:
        raise UserError(f"{args.prompt_file} has no prompt")
    return [{"caption": prompt} for prompt in prompts]


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"no_text": trainer.rewritten_caption(lambda text: "")}


def make_model(setup: Setup) -> Transformer:
    if setup.base.takes_image or setup.base.takes_control:
        raise UserError(f"training on prompts alone needs a text-to-video model, and not {setup.base.kind}")
    model = train_full_fsdp.make_model(setup)  # it suits both loops: it adds an adapter if there is a --rank
    model.vae = trainer.load_vae(setup.base, torch.device("cpu"), setup.dtype, setup.args.enable_tiling)
    return model


def reward(videos: Tensor) -> Tensor:
    """Return each video's colourfulness (Hasler and Süsstrunk 2003), for (batch, frames, 3, height, width) in -1..1."""
    # Past -1 and 1 nothing more can be seen, so nothing more is earned.
    red, green, blue = videos.clamp(-1, 1).transpose(1, 2).flatten(2).unbind(dim=1)
    opponents = torch.stack([red - green, (red + green) / 2 - blue], dim=1)  # (batch, 2, pixels)
    spread = opponents.std(dim=2).norm(dim=1)
    tint = opponents.mean(dim=2).norm(dim=1)
    return spread + 0.3 * tint


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    negative = batch.extras["no_text"]
    latents = trainer.denoise(setup, model, batch, negative=negative, gradient_steps=setup.args.gradient_steps)
    videos = trainer.decode_pixels(model.vae, trainer.vae_latents(setup.base, latents))
    mean_reward = reward(videos).mean()
    return {"loss": -mean_reward, "reward": mean_reward}


def kept_passes(args: Namespace) -> int:
    """Count the forward passes that wait for the backward pass: one for each gradient step, or two if it is guided."""
    steps = args.num_inference_steps
    guided_count = round(args.guidance_share * steps) if args.guidance_scale > 1 else 0
    gradient_steps = range(steps)[-args.gradient_steps :]
    return sum(2 if step < guided_count else 1 for step in gradient_steps)


def extra_gib(setup: Setup) -> float:
    return trainer.vae_gib(setup, decodes=True)


def main(argv: list[str] | None = None) -> None:
    args = trainer.parse_flags(argv, sharded=False, add_flags=add_flags)
    script = Script(
        make_model,
        step_loss,
        add_flags=add_flags,
        clip_extras=clip_extras,
        dataset=dataset,
        passes=kept_passes(args),
        extra_gib=extra_gib,
        refuses=["frame_schedule"],
    )
    loop = train_full_fsdp if args.fsdp else train_cogvideox_lora
    loop.main(argv, script)


if __name__ == "__main__":
    trainer.run_script(main)
