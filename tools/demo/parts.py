"""What the demo's parts share: squares on any path, a VAE that can draw them, and reading a sample's pixels."""

from pathlib import Path
from typing import Any, NamedTuple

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
TEXT_LENGTH = 40  # at the published 226 tokens, text would be nine tenths of the work
SIDE = 16  # of a square, in pixels
SIZE = (TINY_SHAPE.height, TINY_SHAPE.width)
Row = list[tuple[str, Tensor]]  # a row of the GIF: videos, each after its label


class Outcome(NamedTuple):
    """What one part of the demo gives."""

    row: Row
    faults: list[str]  # the names of the samples that came out wrong


def random_path(generator: torch.Generator, corners: int = 2) -> Tensor:
    """Return the square's (top, left) in each frame, along straight lines through some random places."""
    room = torch.tensor(SIZE) - SIDE
    places = torch.rand(corners, 2, generator=generator) * room
    path = F.interpolate(places.T[None], TINY_SHAPE.frames, mode="linear", align_corners=True)  # (1, 2, frames)
    return path[0].T.round().int()


def square_on(path: Tensor, colour: str) -> Tensor:
    """Draw a square that follows a path over a dark field, as uint8 frames."""
    frames = torch.full((len(path), 3, *SIZE), 20, dtype=torch.uint8)
    for frame, (top, left) in zip(frames, path.tolist()):
        frame[:, top : top + SIDE, left : left + SIDE] = torch.tensor(COLOURS[colour]).view(3, 1, 1)
    return frames


def train_vae(folder: Path, clips: Tensor, still_steps: int = 700, clip_steps: int = 650) -> None:
    """Train the VAE in `folder` to reconstruct the clips, and save it there again.

    Stills come first, since they are nine times cheaper. The posterior's mean is trained, and its spread stays small.
    """
    from diffusers import AutoencoderKLCogVideoX

    device = best_device()
    steps = still_steps + clip_steps
    vae = AutoencoderKLCogVideoX.from_pretrained(folder).to(device)
    clips = clips.transpose(1, 2).to(device) / 127.5 - 1  # (clips, 3, frames, height, width)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, max_lr=2e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    with progress("training the VAE", steps) as bar:
        for step in range(steps):
            if step < still_steps:
                clip_indices = torch.randint(len(clips), (6,))
                frame_indices = torch.randint(clips.shape[2], (6,))
                batch = clips[clip_indices, :, frame_indices][:, :, None]
            else:
                batch = clips[torch.randint(len(clips), (2,))]
            posterior = vae.encode(batch).latent_dist
            # The decoder gets noisy latents, since the transformer's will be rough too.
            noise = 0.1 * posterior.mean.std().detach() * torch.randn_like(posterior.mean)
            loss = F.mse_loss(vae.decode(posterior.mean + noise).sample, batch)
            spread_penalty = (posterior.logvar + 10).square().mean()
            (loss + 1e-3 * spread_penalty).backward()
            torch.nn.utils.clip_grad_norm_(vae.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            bar.set_postfix(loss=f"{loss.item():.4f}", refresh=False)
            bar.update()
    with torch.no_grad():
        latents = vae.encode(clips[:32]).latent_dist.mean
    vae.register_to_config(scaling_factor=1 / latents.std().item())
    vae.save_pretrained(folder)


def training_flags(model: Path, name: str, clips: Path, more: str) -> list[str]:
    """Return the flags that all of the demo's runs share, followed by `more`, which may set another batch size."""
    text = f"--pretrained_model_name_or_path {model} --data_root {clips} --output_dir {FOLDER / name}"
    text += f" --latent_cache_dir {FOLDER / 'cache'} --lr_scheduler cosine --lr_warmup_steps 30"
    if "--train_batch_size" not in more:
        text += " --train_batch_size 6"
    return f"{text} --checkpointing_steps 9999 {more}".split()


def generate(pipeline: Pipeline, prompt: str, **more: Any) -> Tensor:
    """Sample uint8 frames from a stock pipeline. `more` overrides the pipeline's options."""
    pipeline.to(best_device()).set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 20, "guidance_scale": 2, "max_sequence_length": TEXT_LENGTH} | more
    options.setdefault("generator", torch.Generator().manual_seed(0))
    video = pipeline(prompt=prompt, output_type="pt", **options).frames[0]
    return (video * 255).round().byte().cpu()


def read_colour(video: Tensor) -> str:
    """Name the colour of the bright pixels. It is "nothing" if the video starts or ends without any."""
    bright = _bright(video)
    if min(bright[:2].sum(), bright[-2:].sum()) < 50:
        return "nothing"
    mean = (video * bright[:, None]).sum(dim=(0, 2, 3)) / bright.sum()

    def similarity(colour: str) -> float:
        return F.cosine_similarity(mean, torch.tensor(COLOURS[colour]), dim=0).item()

    return max(COLOURS, key=similarity)


def read_path(video: Tensor) -> Tensor:
    """Return the (top, left), in each frame, of a square with the same centre as the bright pixels."""

    def centre(counts: Tensor) -> Tensor:
        places = torch.arange(counts.shape[1])
        return (counts * places).sum(dim=1) / counts.sum(dim=1).clamp(min=1)

    bright = _bright(video)
    centre_y = centre(bright.sum(dim=2))
    centre_x = centre(bright.sum(dim=1))
    return torch.stack([centre_y, centre_x], dim=1) - (SIDE - 1) / 2


def write_gif(path: Path, rows: list[Row]) -> None:
    """Write all videos side by side, each under its label."""
    sheets = [_draw_sheet(rows, frame).quantize(64) for frame in range(TINY_SHAPE.frames)]
    # It pauses at the end, so that a sample's last frame can be compared with the one that it was given.
    milliseconds = [125] * (len(sheets) - 1) + [700]
    sheets[0].save(path, save_all=True, append_images=sheets[1:], duration=milliseconds, loop=0)


def _draw_sheet(rows: list[Row], frame: int) -> Image.Image:
    """Draw one frame of every video. A shorter video stays on its last frame."""
    cell_width = 152
    cell_height = 120
    columns = max(len(row) for row in rows)
    sheet = Image.new("RGB", (cell_width * columns, cell_height * len(rows)), "white")
    for y, row in enumerate(rows):
        for x, (label, video) in enumerate(row):
            left = cell_width * x + 4
            top = cell_height * y
            picture = to_pil(video[min(frame, len(video) - 1)])
            sheet.paste(picture.resize((144, 96), Image.Resampling.BICUBIC), (left, top + 20))
            ImageDraw.Draw(sheet).text((left, top + 5), label, fill="black", font_size=11)
    return sheet


def _bright(video: Tensor) -> Tensor:
    """Return 1 for each pixel that stands out from the dark field, and 0 for the others."""
    return (video.amax(dim=1) > 110).float()
