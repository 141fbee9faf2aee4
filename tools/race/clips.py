"""The race's clips: a camera moves over a scene, and a fixed linear encoder stands in for the VAE."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import UserError, user_input
from trainer.files.video import VIDEO_SUFFIXES, cover_size, read_frames, scan_video

FRAMES, HEIGHT, WIDTH = 49, 32, 48
CELL = 4  # pixels of a latent's side, where the VAE has 8, so that the clips are quick to make
SCENE = 80  # pixels of a scene's side
PANS = {"still": (0, 0), "left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SPEED = 0.5  # of the camera, on average, in pixels a frame


def read_footage(folder: Path) -> list[Tensor]:
    """Read the first frames of each video in a folder, at a small size."""
    videos = []
    for path in sorted(path for path in folder.rglob("*") if path.suffix.lower() in VIDEO_SUFFIXES):
        with user_input(f"{path} "):
            scan = scan_video(path, seconds=10)
            size = cover_size((scan.height, scan.width), 2 * SCENE, 2 * SCENE)
            videos.append(read_frames(path, range(min(len(scan.times), 250)), size))
    if not videos:
        raise UserError(f"{folder} holds no videos")
    return videos


def make_scene(footage: Sequence[Tensor], is_held_out: bool, generator: torch.Generator) -> Tensor:
    """A square video in -1 to 1: a random window of the footage, or without footage, a heap of discs.

    Held-out windows come from the bottom half of the picture, and all others from the top half.
    """
    if not footage:
        return _discs(generator)
    choice, start, down, across = torch.rand(4, generator=generator).tolist()
    half = footage[int(choice * len(footage))].chunk(2, dim=2)[is_held_out]
    top, left = int(down * (half.shape[2] - SCENE + 1)), int(across * (half.shape[3] - SCENE + 1))
    # It plays at a quarter of its speed, or its own motion would drown the camera's in so small a window.
    indices = int(start * max(0, len(half) - FRAMES // 4)) + torch.arange(FRAMES) // 4
    return half[..., top : top + SCENE, left : left + SCENE][indices.clamp(max=len(half) - 1)] / 127.5 - 1


def _discs(generator: torch.Generator) -> Tensor:
    """Discs of all sizes hide each other, which gives the edges and the spectrum of a photo. The top two drift."""
    y, x = torch.meshgrid(torch.arange(SCENE), torch.arange(SCENE), indexing="ij")
    time, count = torch.arange(FRAMES).view(-1, 1, 1, 1), 60
    centres, speeds = SCENE * torch.rand(count, 2, generator=generator), torch.rand(count, 2, generator=generator) - 0.5
    radii = (4 / torch.rand(count, generator=generator).clamp(min=0.04).sqrt()).sort(descending=True).values
    shades = torch.rand(count + 1, 4, 1, 1, generator=generator) - 0.5
    colours = 1.3 * shades[:, :1] + 0.7 * shades[:, 1:]
    scene = colours[-1].expand(1, 3, SCENE, SCENE)
    for index in range(count):
        moved = 0.5 * time if index >= count - 2 else 0
        left, top = (centres[index, axis] + speeds[index, axis] * moved for axis in (0, 1))
        inside = (radii[index] + 0.5 - torch.hypot(x - left, y - top)).clamp(0, 1)
        scene = torch.lerp(scene, colours[index], inside)
    return scene


def camera_path(motion: str) -> Tensor:
    """Where a camera of speed 1 is in each frame: for one of `PANS`, or "swing", which goes right and comes back."""
    time = torch.arange(FRAMES)[:, None] - FRAMES // 2
    return (FRAMES // 4 - time.abs()) * torch.tensor([1, 0]) if motion == "swing" else time * torch.tensor(PANS[motion])


def film(scene: Tensor, motion: str, generator: torch.Generator) -> Tensor:
    """Move the camera over a scene, at a random speed."""
    speed = SPEED * (0.8 + 0.4 * torch.rand((), generator=generator))
    view = torch.zeros(FRAMES, 2, 3)
    view[:, 0, 0], view[:, 1, 1] = WIDTH / SCENE, HEIGHT / SCENE
    view[:, :, 2] = 2 / SCENE * speed * camera_path(motion)
    grid = F.affine_grid(view, [FRAMES, 3, HEIGHT, WIDTH], align_corners=False)
    return F.grid_sample(scene, grid, align_corners=False)


def stylise(video: Tensor) -> Tensor:
    """The new look: flat orange for what is bright, teal for what is dark, and black outlines."""
    grey = video.mean(dim=1, keepdim=True)
    bright = torch.sigmoid(12 * (grey - grey.median()))
    orange, teal = torch.tensor([[0.9, 0.3, -0.6], [-0.7, 0.0, 0.2]]).view(2, 3, 1, 1)
    edges = torch.hypot(*torch.gradient(grey, dim=(2, 3)))
    return torch.lerp(torch.lerp(teal, orange, bright), -torch.ones(()), (4 * edges).clamp(max=1))


def cells(video: Tensor) -> Tensor:
    """Cut a video as the VAE does, the first frame alone and the rest in fours: (frames, height, width, values)."""
    padded = torch.cat([video[:1].expand(3, -1, -1, -1), video])
    return F.pixel_unshuffle(padded, CELL).unflatten(0, (-1, 4)).flatten(1, 2).movedim(1, -1)


def fit_encoder(videos: Sequence[Tensor]) -> Tensor:
    """Find the cells' 16 principal components, half whitened, and scaled so that latents have a spread of 1."""
    values = torch.cat([cells(video).flatten(0, 2) for video in videos])
    variances, directions = torch.linalg.eigh(values.T @ values / len(values))
    encoder = directions[:, -16:] * variances[-16:] ** -0.25
    return encoder / (values @ encoder).std()


def encode(video: Tensor, encoder: Tensor) -> Tensor:
    return (cells(video) @ encoder).movedim(-1, 1)


def decode(latents: Tensor, encoder: Tensor) -> Tensor:
    values = latents.movedim(1, -1) @ torch.linalg.pinv(encoder)
    return F.pixel_shuffle(values.movedim(-1, 1).unflatten(1, (4, -1)).flatten(0, 1), CELL)[3:]


def motion_shown(video: Tensor, motion: str) -> float:
    """Fit the optical flow to a camera's path. That path at the usual speed gives 1, and no such motion 0."""
    grey = F.avg_pool2d(video[4::4].mean(dim=1, keepdim=True), CELL, stride=1)[:, 0]  # which hides the cells' edges
    grey = F.avg_pool2d(grey, 3, stride=1)
    down, across = torch.gradient((grey[1:] + grey[:-1]) / 2, dim=(1, 2))
    slopes, changes = torch.stack([across, down], dim=-1).flatten(1, 2), grey.diff(dim=0).flatten(1)[..., None]
    moves = torch.linalg.solve(slopes.mT @ slopes + 1e-6 * torch.eye(2), slopes.mT @ changes)[..., 0]
    wanted = SPEED * camera_path(motion)[4::4].diff(dim=0)
    return ((moves * wanted).sum() / wanted.square().sum()).item()
