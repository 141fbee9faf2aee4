"""What the demo's parts share: squares on any path, a VAE that can draw them, and reading a sample's pixels."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from common.device import best_device
from tools.tiny import COLOURS, TINY_SHAPE
from trainer.console import progress
from trainer.files.video import to_pil
from trainer.library_types import Pipeline

FOLDER = Path("runs/demo")
TEXT_LENGTH = 40  # at the usual 226 tokens, text would be nine tenths of the work
SIDE = 16
Row = list[tuple[str, Tensor]]  # of the picture: videos, each with its label


def random_path(generator: torch.Generator, corners: int = 2) -> Tensor:
    """The square's top and left in each frame, along straight lines through some random places."""
    room = torch.tensor(TINY_SHAPE[1:]) - SIDE
    places = torch.rand(corners, 2, generator=generator) * room
    return F.interpolate(places.T[None], TINY_SHAPE.frames, mode="linear", align_corners=True)[0].T.round().int()


def square_on(path: Tensor, colour: str) -> Tensor:
    frames = torch.full((len(path), 3, *TINY_SHAPE[1:]), 20, dtype=torch.uint8)
    for frame, (top, left) in zip(frames, path.tolist()):
        frame[:, top : top + SIDE, left : left + SIDE] = torch.tensor(COLOURS[colour]).view(3, 1, 1)
    return frames


def train_vae(folder: Path, clips: Tensor, still_steps: int = 700, clip_steps: int = 650) -> None:
    """Stills first, since they are nine times cheaper. The posterior's mean is trained; its spread stays small."""
    from diffusers import AutoencoderKLCogVideoX

    device, steps = best_device(), still_steps + clip_steps
    vae = AutoencoderKLCogVideoX.from_pretrained(folder).to(device)
    clips = clips.transpose(1, 2).to(device) / 127.5 - 1
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05, cycle_momentum=False)
    with progress("training the VAE", steps) as bar:
        for step in range(steps):
            if step < still_steps:
                batch = clips[torch.randint(len(clips), (6,)), :, torch.randint(clips.shape[2], (6,))][:, :, None]
            else:
                batch = clips[torch.randint(len(clips), (2,))]
            posterior = vae.encode(batch).latent_dist
            shaken = posterior.mean + 0.1 * posterior.mean.std().detach() * torch.randn_like(posterior.mean)
            loss = F.mse_loss(vae.decode(shaken).sample, batch)  # the transformer's latents will be rough too
            (loss + 1e-3 * (posterior.logvar + 10).square().mean()).backward()
            torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
            bar.update()
    with torch.no_grad():
        vae.register_to_config(scaling_factor=1 / vae.encode(clips[:32]).latent_dist.mean.std().item())
    vae.save_pretrained(folder)


def training_flags(model: Path, name: str, clips: Path, more: str) -> list[str]:
    text = f"--pretrained_model_name_or_path {model} --data_root {clips} --output_dir {FOLDER / name}"
    text += f" --latent_cache_dir {FOLDER / 'cache'} --train_batch_size 6 --lr_scheduler cosine --lr_warmup_steps 30"
    return f"{text} --checkpointing_steps 9999 {more}".split()


def generate(pipeline: Pipeline, prompt: str, **more: Any) -> Tensor:
    """uint8 frames from a stock pipeline."""
    pipeline.to(best_device()).set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 20, "guidance_scale": 2, "max_sequence_length": TEXT_LENGTH} | more
    options.setdefault("generator", torch.Generator().manual_seed(0))
    video = pipeline(prompt=prompt, output_type="pt", **options).frames[0]
    return (video * 255).round().byte().cpu()


def read_colour(video: Tensor) -> str:
    """Of what stands out from the background."""
    bright = _bright(video)
    if min(bright[:2].sum(), bright[-2:].sum()) < 50:
        return "nothing"
    mean = (video * bright[:, None]).sum(dim=(0, 2, 3)) / bright.sum()
    return max(COLOURS, key=lambda name: F.cosine_similarity(mean, torch.tensor(COLOURS[name]), dim=0).item())


def read_path(video: Tensor) -> Tensor:
    """The top and left, in each frame, of a square with the same centre as what stands out."""
    bright = _bright(video)
    profiles = bright.sum(dim=2), bright.sum(dim=1)
    centres = [(p * torch.arange(p.shape[1])).sum(dim=1) / p.sum(dim=1).clamp(min=1) for p in profiles]
    return torch.stack(centres, dim=1) - (SIDE - 1) / 2


def write_gif(path: Path, rows: list[Row]) -> None:
    frames = []
    for index in range(TINY_SHAPE.frames):
        sheet = Image.new("RGB", (152 * max(map(len, rows)), 120 * len(rows)), "white")
        for y, row in enumerate(rows):
            for x, (label, video) in enumerate(row):
                picture = to_pil(video[min(index, len(video) - 1)]).resize((144, 96), Image.Resampling.BICUBIC)
                sheet.paste(picture, (152 * x + 4, 120 * y + 20))
                ImageDraw.Draw(sheet).text((152 * x + 4, 120 * y + 5), label, fill="black", font_size=11)
        frames.append(sheet.quantize(64))
    pause = [125] * (len(frames) - 1) + [700]  # on the last frame, to compare it with the one that was given
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=pause, loop=0)


def _bright(video: Tensor) -> Tensor:
    return (video.amax(dim=1) > 110).float()
