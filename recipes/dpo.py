"""Diffusion-DPO (Wallace et al. 2023): learn to denoise a preferred clip better than the rejected one beside it.

    python -m recipes.dpo --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips --rejected rejected

The clips are the preferred ones. The reference is the same model with its adapter switched off, so it takes no memory.
The loss starts at ln 2. `accuracy` is the share of pairs on which the model has moved towards the preferred clip.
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
    adapter_off,
    keep_frames,
    make_inputs,
    number,
    paired_video,
    run_script,
)


def add_flags(flag: Callable[..., None]) -> None:
    flag("rejected", str, None, "the rejected video for each clip: a column, a list file or a folder", required=True)
    flag("dpo_beta", number(float, above=0), 500.0, "higher holds the model closer to the reference")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"rejected": paired_video(args.rejected, sample=True)}


def denoising_errors(setup: Setup, model: Transformer, batch: Batch) -> Tensor:
    """Return the plain diffusion loss of each sample by itself."""
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    batch, inputs, target = keep_frames(setup.base, batch, inputs, target)
    errors = (model(**inputs).sample.float() - target).square()
    return errors.flatten(1).mean(dim=1)


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    # Both clips of a pair get the same caption, noise and timestep, so that only the clips differ.
    preferred = batch
    rejected = batch.replace(latents=batch.extras["rejected"])

    # A gap is how much better a model denoises the preferred clip than the rejected one.
    with torch.no_grad(), adapter_off(model):
        reference_gap = denoising_errors(setup, model, rejected) - denoising_errors(setup, model, preferred)
    preferred_errors = denoising_errors(setup, model, preferred)
    gap = denoising_errors(setup, model, rejected) - preferred_errors

    margin = gap - reference_gap
    return {
        "loss": -F.logsigmoid(setup.args.dpo_beta * margin).mean(),
        "accuracy": (1 + margin.sign()).mean() / 2,  # a tie counts half
        "margin": margin.mean(),
        "preferred_error": preferred_errors.mean(),  # if it climbs, the model wins by getting worse at both
    }


def main(argv: list[str] | None = None) -> None:
    script = Script(
        train_cogvideox_lora.make_model,
        step_loss,
        add_flags=add_flags,
        clip_extras=clip_extras,
        passes=2,
        refuses=["masks"],
    )
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
