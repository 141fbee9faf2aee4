"""The race's third course: an image model that others pretrained, its adapter, and its loss on frames with the look."""

from argparse import Namespace
from collections.abc import Sequence
from functools import cache
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.samplers import draw_uniforms, keyed_generator, timesteps_from_uniforms
from tools.race.base import make_clip
from trainer.errors import UserError
from trainer.model.lora import initial_lora

MODEL = "google/ddpm-cifar10-32"  # a U-Net of 36 million weights, which predicts the noise in pictures of 32 by 32
SIDE = 32
BATCH_SIZE = 2
ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
CONVOLUTIONS = ("conv1", "conv2")  # the two of each residual block


class Adapted(nn.Module):
    """A frozen linear layer or convolution, plus B A.

    peft would hold a convolution's A as (rank, channels, 3, 3), which Muon would step as Adam does. Here A is a matrix.
    """

    def __init__(self, layer: nn.Linear | nn.Conv2d, rank: int) -> None:
        super().__init__()
        self.layer = layer
        outputs, inputs = layer.weight.flatten(1).shape
        self.lora_A = nn.Linear(inputs, rank, bias=False)
        self.lora_B = nn.Linear(rank, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.layer, nn.Linear):
            return self.layer(x) + self.lora_B(self.lora_A(x))
        kernels = self.lora_A.weight.unflatten(1, self.layer.weight.shape[1:])
        low_rank = F.conv2d(x, kernels, stride=self.layer.stride, padding=self.layer.padding)
        return self.layer(x) + self.lora_B(low_rank.movedim(1, -1)).movedim(-1, 1)


def add_adapter(model: nn.Module, rank: int, seed: int) -> None:
    """Freeze the model, and add an adapter that starts as the LoRA script's does: a random A and a zero B."""
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if name.endswith(ATTENTION + CONVOLUTIONS):
            model.set_submodule(name, Adapted(layer, rank))
    model.load_state_dict(initial_lora(dict(model.named_parameters()), seed), strict=False)


def download() -> None:
    """Fetch the model's 143 MB unless they are in the cache, so that a race that cannot have them stops at once."""
    from diffusers import UNet2DModel

    try:
        UNet2DModel.from_pretrained(MODEL)
        alphas_cumprod()
    except OSError as error:
        raise UserError(
            f"cannot download {MODEL}, which the race needs: check the network and HF_HUB_OFFLINE"
        ) from error


def make_model(rank: int, seed: int) -> nn.Module:
    """Return the published model with a new adapter."""
    from diffusers import UNet2DModel

    model = UNet2DModel.from_pretrained(MODEL)
    model.to(memory_format=torch.channels_last)  # a CPU's convolutions are fastest so
    add_adapter(model, rank, seed)
    return model


@cache
def alphas_cumprod() -> Tensor:
    """Return the signal's share at each of the model's timesteps."""
    from diffusers import DDPMScheduler

    return DDPMScheduler.from_pretrained(MODEL).alphas_cumprod


def make_videos(footage: Sequence[Tensor], indices: range, is_held_out: bool) -> list[Tensor]:
    """Return the clips that the course `look` has at these indices, as pixels."""
    return [make_clip(footage, "look", index, is_held_out)[0] for index in indices]


def draw_pictures(videos: Sequence[Tensor], generator: torch.Generator) -> Tensor:
    """Return a random square of a random frame of each video: (videos, 3, SIDE, SIDE)."""
    pictures = []
    for video in videos:
        frames, _, _, width = video.shape
        frame = torch.randint(frames, (), generator=generator)
        left = torch.randint(width - SIDE + 1, (), generator=generator)
        pictures.append(video[frame, :, :, left : left + SIDE])
    return torch.stack(pictures)


def noise_loss(model: nn.Module, pictures: Tensor, timesteps: Tensor, generator: torch.Generator) -> Tensor:
    """Return the loss that the model was pretrained with: the mean squared error of the noise that it predicts."""
    noise = torch.randn(pictures.shape, generator=generator)
    alpha_bar = alphas_cumprod()[timesteps].view(-1, 1, 1, 1)
    noisy = alpha_bar.sqrt() * pictures + (1 - alpha_bar).sqrt() * noise
    prediction = model(noisy.contiguous(memory_format=torch.channels_last), timesteps).sample
    return F.mse_loss(prediction, noise)


def training_loss(model: nn.Module, videos: Sequence[Tensor], args: Namespace, step: int) -> Tensor:
    """Return the loss of a step's batch, which depends on the seed and the step alone."""
    generator = keyed_generator(args.seed, step)
    chosen = torch.randperm(len(videos), generator=generator)[:BATCH_SIZE]
    pictures = draw_pictures([videos[index] for index in chosen], generator)
    uniforms = draw_uniforms(len(pictures), generator)
    timesteps = timesteps_from_uniforms(uniforms, alphas_cumprod(), args.timestep_sampler, args.timestep_sampler_args)
    return noise_loss(model, pictures, timesteps, generator)


@torch.no_grad()
def held_out_loss(model: nn.Module, videos: Sequence[Tensor]) -> float:
    """Return the loss on two pictures of each video. Every run gets the same pictures, timesteps and noise."""
    generator = keyed_generator("held out")
    pictures = draw_pictures([*videos, *videos], generator)
    # The loss is steep at the first timesteps, so each picture takes the middle of an equal part of the schedule.
    uniforms = (torch.arange(len(pictures)) + 0.5) / len(pictures)
    timesteps = timesteps_from_uniforms(uniforms, alphas_cumprod())
    losses = []
    for two_pictures, two_timesteps in zip(pictures.split(2), timesteps.split(2)):
        losses.append(noise_loss(model, two_pictures, two_timesteps, generator).item())
    return fmean(losses)
