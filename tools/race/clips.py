"""The race's clips: a camera moves over a scene, and a fixed linear encoder stands in for the VAE."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.errors import UserError, user_input
from trainer.files.video import VIDEO_SUFFIXES, cover_size, read_frames, scan_video

FRAMES = 49
HEIGHT = 32
WIDTH = 48
CELL = 4  # pixels of a latent's side, where the VAE has 8, so that the clips are quick to make
SCENE = 80  # pixels of a scene's side
PANS = {"still": (0, 0), "left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SPEED = 0.5  # of the camera, on average, in pixels a frame


def read_footage(folder: Path) -> list[Tensor]:
    """Read the first frames of each video in a folder, at a small size."""
    videos = []
    paths = [path for path in folder.rglob("*") if path.suffix.lower() in VIDEO_SUFFIXES]
    for path in sorted(paths):
        with user_input(f"{path} "):
            scan = scan_video(path, seconds=10)
            size = cover_size((scan.height, scan.width), 2 * SCENE, 2 * SCENE)
            videos.append(read_frames(path, range(min(len(scan.times), 250)), size))
    if not videos:
        raise UserError(f"{folder} holds no videos")
    return videos


def make_scene(footage: Sequence[Tensor], is_held_out: bool, generator: torch.Generator) -> Tensor:
    """Make a square video in -1 to 1: a random window of the footage, or without footage, a heap of discs.

    Held-out windows come from the bottom half of the picture, and all others from the top half.
    """
    if not footage:
        return _discs(generator)
    choice, start, down, across = torch.rand(4, generator=generator).tolist()
    video = footage[int(choice * len(footage))]
    top_half, bottom_half = video.chunk(2, dim=2)
    half = bottom_half if is_held_out else top_half
    frames, _, height, width = half.shape
    top = int(down * (height - SCENE + 1))
    left = int(across * (width - SCENE + 1))
    window = half[..., top : top + SCENE, left : left + SCENE]

    # The footage plays at a quarter of its speed, or its motion would drown the camera's in so small a window.
    first = int(start * max(0, frames - FRAMES // 4))
    indices = (first + torch.arange(FRAMES) // 4).clamp(max=frames - 1)
    return window[indices] / 127.5 - 1


def _discs(generator: torch.Generator) -> Tensor:
    """Draw discs of all sizes over each other, which gives the edges and the spectrum of a photo. The top two drift."""
    count = 60
    centres = SCENE * torch.rand(count, 2, generator=generator)
    speeds = torch.rand(count, 2, generator=generator) - 0.5
    radii = 4 / torch.rand(count, generator=generator).clamp(min=0.04).sqrt()  # from 4 to 20, and mostly small
    radii = radii.sort(descending=True).values
    shades = torch.rand(count + 1, 4, 1, 1, generator=generator) - 0.5  # a brightness, and a tint of three values
    colours = 1.3 * shades[:, :1] + 0.7 * shades[:, 1:]

    y, x = torch.meshgrid(torch.arange(SCENE), torch.arange(SCENE), indexing="ij")
    time = torch.arange(FRAMES).view(-1, 1, 1, 1)
    scene = colours[-1].expand(1, 3, SCENE, SCENE)  # the background
    for index in range(count):
        moved = 0.5 * time if index >= count - 2 else 0
        centre_x = centres[index, 0] + speeds[index, 0] * moved
        centre_y = centres[index, 1] + speeds[index, 1] * moved
        inside = (radii[index] + 0.5 - torch.hypot(x - centre_x, y - centre_y)).clamp(0, 1)
        scene = torch.lerp(scene, colours[index], inside)
    return scene


def camera_path(motion: str) -> Tensor:
    """Return the (x, y) of a camera of speed 1 in each frame. `motion` is one of `PANS`, or "swing"."""
    time = torch.arange(FRAMES)[:, None] - FRAMES // 2
    if motion == "swing":  # to the right, and back again
        return (FRAMES // 4 - time.abs()) * torch.tensor([1, 0])
    return time * torch.tensor(PANS[motion])


def film(scene: Tensor, motion: str, generator: torch.Generator) -> Tensor:
    """Move the camera over a scene, at a random speed."""
    speed = SPEED * (0.8 + 0.4 * torch.rand((), generator=generator))
    # Each frame has an affine map into the scene, whose sides run from -1 to 1: two scales, and a shift.
    view = torch.zeros(FRAMES, 2, 3)
    view[:, 0, 0] = WIDTH / SCENE
    view[:, 1, 1] = HEIGHT / SCENE
    view[:, :, 2] = 2 / SCENE * speed * camera_path(motion)
    grid = F.affine_grid(view, [FRAMES, 3, HEIGHT, WIDTH], align_corners=False)
    return F.grid_sample(scene, grid, align_corners=False)


def stylise(video: Tensor) -> Tensor:
    """Give a video the new look: flat orange for what is bright, teal for what is dark, and black outlines."""
    grey = video.mean(dim=1, keepdim=True)
    bright = torch.sigmoid(12 * (grey - grey.median()))
    orange, teal = torch.tensor([[0.9, 0.3, -0.6], [-0.7, 0.0, 0.2]]).view(2, 3, 1, 1)
    edges = torch.hypot(*torch.gradient(grey, dim=(2, 3)))
    flat = torch.lerp(teal, orange, bright)
    black = -torch.ones(())
    return torch.lerp(flat, black, (4 * edges).clamp(max=1))


def cells(video: Tensor) -> Tensor:
    """Cut a video as the VAE does, the first frame alone and the rest in fours: (frames, height, width, values)."""
    padded = torch.cat([video[:1].expand(3, -1, -1, -1), video])
    patches = F.pixel_unshuffle(padded, CELL)  # (frames, 3 * CELL * CELL, height, width)
    in_fours = patches.unflatten(0, (-1, 4)).flatten(1, 2)
    return in_fours.movedim(1, -1)


def fit_encoder(videos: Sequence[Tensor]) -> Tensor:
    """Find the cells' 16 principal components, half whitened, and scaled so that latents have a spread of 1."""
    values = torch.cat([cells(video).flatten(0, 2) for video in videos])
    variances, directions = torch.linalg.eigh(values.T @ values / len(values))  # the largest come last
    encoder = directions[:, -16:] * variances[-16:] ** -0.25
    return encoder / (values @ encoder).std()


def encode(video: Tensor, encoder: Tensor) -> Tensor:
    return (cells(video) @ encoder).movedim(-1, 1)


def decode(latents: Tensor, encoder: Tensor) -> Tensor:
    values = latents.movedim(1, -1) @ torch.linalg.pinv(encoder)
    patches = values.movedim(-1, 1).unflatten(1, (4, -1)).flatten(0, 1)
    return F.pixel_shuffle(patches, CELL)[3:]  # without the first frame's three copies


def motion_shown(video: Tensor, motion: str) -> float:
    """Fit the optical flow to a camera's path. That path at the average speed gives 1, and no such motion gives 0."""
    grey = video[4::4].mean(dim=1, keepdim=True)  # the last frame of each four
    grey = F.avg_pool2d(grey, CELL, stride=1)[:, 0]  # this blur hides the cells' edges
    grey = F.avg_pool2d(grey, 3, stride=1)

    # Lucas-Kanade over the whole picture: solve `slopes @ move = changes` by least squares, for each two frames.
    down, across = torch.gradient((grey[1:] + grey[:-1]) / 2, dim=(1, 2))
    slopes = torch.stack([across, down], dim=-1).flatten(1, 2)
    changes = grey.diff(dim=0).flatten(1)[..., None]
    moves = torch.linalg.solve(slopes.mT @ slopes + 1e-6 * torch.eye(2), slopes.mT @ changes)[..., 0]

    camera_moves = SPEED * camera_path(motion)[4::4].diff(dim=0)
    return ((moves * camera_moves).sum() / camera_moves.square().sum()).item()
