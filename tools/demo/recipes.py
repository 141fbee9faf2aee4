"""The demo's recipes: an adapter that samples in four steps, and one that restores a hidden square."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

from recipes import distill, inpaint
from tools.demo.parts import FOLDER, SIDE, Row, generate, read_colour, read_path, training_flags
from tools.tiny import DIRECTIONS, TINY_SHAPE, moving_square
from trainer.files.video import read_frames, write_video
from trainer.library_types import Pipeline

CASES = list(itertools.product(("red", "green", "blue"), DIRECTIONS))
SEEDS = range(100, 108)  # no training step draws its noise from these
GUIDANCE = 2


def samples(pipeline: Pipeline, steps: int, guidance: float) -> Tensor:
    """uint8 videos, by prompt and seed."""
    options = {"num_inference_steps": steps, "guidance_scale": guidance}
    prompts = [f"a {colour} square moving {direction}" for colour, direction in CASES]
    videos = [
        generate(pipeline, prompt, generator=torch.Generator().manual_seed(seed), **options)
        for prompt, seed in itertools.product(prompts, SEEDS)
    ]
    return torch.stack(videos).unflatten(0, (len(CASES), len(SEEDS)))


def distance(ours: Tensor, theirs: Tensor) -> float:
    """From each video to the nearest of the other set with its prompt, as an RMS of 255. The mean of both directions.

    Distribution matching does not keep a seed's video, so sets are compared. Blur and lost variety both count against.
    """
    apart = torch.cdist(ours.flatten(2).double(), theirs.flatten(2).double()) / ours[0, 0].numel() ** 0.5
    return (apart.amin(dim=1).mean() + apart.amin(dim=2).mean()).item() / 2


def sample_in_four_steps(base: Path) -> tuple[Row, list[str]]:
    from diffusers import CogVideoXPipeline

    more = f"--max_train_steps 1800 --learning_rate 2e-3 --rank 16 --teacher_guidance {GUIDANCE}"
    more += " --critic_steps 2 --regression_weight 50"
    distill.main(training_flags(base, "distill", FOLDER / "full-clips", more))
    pipeline = CogVideoXPipeline.from_pretrained(base)
    target = samples(pipeline, 50, GUIDANCE)
    found = {"4 steps, guided": samples(pipeline, 4, GUIDANCE), "4 steps": samples(pipeline, 4, 1)}
    pipeline.load_lora_weights(FOLDER / "distill")
    found["4 steps, distilled"] = samples(pipeline, 4, 1)

    distances = {name: distance(videos, target) for name, videos in found.items()}
    print("from the 50-step samples: " + "; ".join(f"{value:.2f} with {name}" for name, value in distances.items()))
    row = [(name, videos[case, 0]) for case in (0, 3) for name, videos in {"50 steps": target, **found}.items()]
    is_nearest = min(distances, key=distances.__getitem__) == "4 steps, distilled"
    return [pair for pair in row if pair[0] != "4 steps"], [] if is_nearest else ["four steps"]


def restore_a_square(base: Path) -> tuple[Row, list[str]]:
    """The caption gives no colour and no path, so only the visible frames can."""
    clips, held_out = FOLDER / "inpaint-clips", FOLDER / "inpaint-held-out"
    for (colour, direction), level in itertools.product(CASES, range(9)):
        write_video(clips / f"{colour}-{direction}-{level}.mp4", moving_square(colour, direction, level=level / 8), 8)
    truths = [moving_square(*case, level=level) for case, level in zip(CASES, (0.06, 0.2, 0.44, 0.57, 0.8, 0.94))]
    masks = [_over_the_square(truth) for truth in truths]
    for index, (truth, mask) in enumerate(zip(truths, masks)):
        write_video(held_out / f"{index}.mp4", truth, 8)
        write_video(held_out / f"masks/{index}.mp4", mask, 8)

    more = "--id_token square --rank 32 --learning_rate 3e-3 --max_train_steps 1500"
    inpaint.main(training_flags(base, "inpaint", clips, more))
    run = FOLDER / "inpaint"
    flags = f"--config {run}/config.yaml --init_lora {run} --sample_only --data_root {held_out} --paint masks"
    inpaint.main(f"{flags} --num_inference_steps 20 --guidance_scale 1".split())

    row, faults = [], []
    for index, (truth, mask) in enumerate(zip(truths, masks)):
        video = read_frames(run / f"samples/{index}-{index}-seed0.mp4", range(TINY_SHAPE.frames), TINY_SHAPE[1:])
        miss = (read_path(video) - read_path(truth))[_HIDDEN].norm(dim=1).mean()
        colour = read_colour(video[_HIDDEN])
        print(f"hidden square {index}: it comes back {colour}, {miss:.1f} pixels from its place")
        if miss > 4 or colour != read_colour(truth):
            faults.append(f"hidden square {index}")
        if index % 2:
            row += [("hidden", truth.masked_fill(mask > 0, 0)), ("painted", video)]
    return row, faults


_HIDDEN = slice(5, None)  # the frames of the last latent


def _over_the_square(video: Tensor) -> Tensor:
    """A mask that hides the square in the later frames: a box that is larger than its path there."""
    path, mask = read_path(video)[_HIDDEN].round().int(), torch.zeros_like(video)
    (top, left), (bottom, right) = (path.amin(dim=0) - 6).clamp(min=0), path.amax(dim=0) + SIDE + 6
    mask[_HIDDEN, :, top:bottom, left:right] = 255
    return mask
