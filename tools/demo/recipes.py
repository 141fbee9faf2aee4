"""The demo's recipes: an adapter that samples in four steps, and one that restores a hidden square."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

from recipes import distill, inpaint
from tools.demo.parts import FOLDER, SIDE, SIZE, Outcome, generate, read_colour, read_path, training_flags
from tools.tiny import DIRECTIONS, TINY_SHAPE, moving_square
from trainer.files.video import read_frames, write_video
from trainer.library_types import Pipeline

CASES = list(itertools.product(("red", "green", "blue"), DIRECTIONS))
SEEDS = range(100, 108)  # no training step draws its noise from these
GUIDANCE = 2
HIDDEN_FRAMES = slice(5, None)  # the frames of the last latent


def samples(pipeline: Pipeline, steps: int, guidance: float) -> Tensor:
    """Sample each case with each seed. Return uint8 (cases, seeds, frames, 3, height, width)."""
    videos = []
    for (colour, direction), seed in itertools.product(CASES, SEEDS):
        prompt = f"a {colour} square moving {direction}"
        generator = torch.Generator().manual_seed(seed)
        videos.append(
            generate(pipeline, prompt, generator=generator, num_inference_steps=steps, guidance_scale=guidance)
        )
    return torch.stack(videos).unflatten(0, (len(CASES), len(SEEDS)))


def distance(videos: Tensor, targets: Tensor) -> float:
    """Return how far two sets of samples are apart, as an RMS of pixel values from 0 to 255.

    Each video is compared with the nearest video of the other set that has its prompt, and both directions count.
    Distribution matching does not keep a seed's video, so sets are compared. Blur and lost variety both count against.
    """
    values_per_video = videos[0, 0].numel()
    apart = torch.cdist(videos.flatten(2).double(), targets.flatten(2).double())  # (cases, seeds, seeds)
    rms = apart / values_per_video**0.5
    return (rms.amin(dim=1).mean() + rms.amin(dim=2).mean()).item() / 2


def sample_in_four_steps(base: Path) -> Outcome:
    """Distil the base, and check that the adapter's four steps come nearer to 50 steps than the base's four do."""
    from diffusers import CogVideoXPipeline

    more = f"--max_train_steps 1800 --learning_rate 2e-3 --rank 16 --teacher_guidance {GUIDANCE}"
    more += " --critic_steps 2 --regression_weight 50"
    distill.main(training_flags(base, "distill", FOLDER / "full-clips", more))
    pipeline = CogVideoXPipeline.from_pretrained(base)
    targets = samples(pipeline, steps=50, guidance=GUIDANCE)
    guided = samples(pipeline, steps=4, guidance=GUIDANCE)
    unguided = samples(pipeline, steps=4, guidance=1)
    pipeline.load_lora_weights(FOLDER / "distill")
    distilled = samples(pipeline, steps=4, guidance=1)

    distances = {
        "4 steps, guided": distance(guided, targets),
        "4 steps": distance(unguided, targets),
        "4 steps, distilled": distance(distilled, targets),
    }
    print("from the 50-step samples: " + "; ".join(f"{value:.2f} with {name}" for name, value in distances.items()))
    nearest = min(distances, key=lambda name: distances[name])
    faults = [] if nearest == "4 steps, distilled" else ["four steps"]

    row = []
    for case in (0, 3):
        row.append(("50 steps", targets[case, 0]))
        row.append(("4 steps, guided", guided[case, 0]))
        row.append(("4 steps, distilled", distilled[case, 0]))
    return Outcome(row, faults)


def restore_a_square(base: Path) -> Outcome:
    """Train the inpainting recipe, and check that it paints a hidden square back in its colour and place.

    The caption gives no colour and no path, so only the visible frames can.
    """
    clips = FOLDER / "inpaint-clips"
    for (colour, direction), level in itertools.product(CASES, range(9)):
        video = moving_square(colour, direction, level=level / 8)
        write_video(clips / f"{colour}-{direction}-{level}.mp4", video, fps=8)

    held_out = FOLDER / "inpaint-held-out"
    unseen_levels = (0.06, 0.2, 0.44, 0.57, 0.8, 0.94)
    truths = [moving_square(*case, level=level) for case, level in zip(CASES, unseen_levels)]
    masks = [_mask_over_the_square(truth) for truth in truths]
    for index, (truth, mask) in enumerate(zip(truths, masks)):
        write_video(held_out / f"{index}.mp4", truth, fps=8)
        write_video(held_out / f"masks/{index}.mp4", mask, fps=8)

    more = "--id_token square --rank 32 --learning_rate 3e-3 --max_train_steps 1500"
    inpaint.main(training_flags(base, "inpaint", clips, more))
    run = FOLDER / "inpaint"
    flags = f"--config {run}/config.yaml --init_lora {run} --sample_only --data_root {held_out} --paint masks"
    inpaint.main(f"{flags} --num_inference_steps 20 --guidance_scale 1".split())

    row, faults = [], []
    for index, (truth, mask) in enumerate(zip(truths, masks)):
        video = read_frames(run / f"samples/{index}-{index}-seed0.mp4", range(TINY_SHAPE.frames), SIZE)
        offsets = read_path(video) - read_path(truth)
        missed = offsets[HIDDEN_FRAMES].norm(dim=1).mean()
        colour = read_colour(video[HIDDEN_FRAMES])
        print(f"hidden square {index}: it comes back {colour}, {missed:.1f} pixels from its place")
        if missed > 4 or colour != read_colour(truth):
            faults.append(f"hidden square {index}")
        if index % 2:  # one of each colour
            row += [("hidden", truth.masked_fill(mask > 0, 0)), ("painted", video)]
    return Outcome(row, faults)


def _mask_over_the_square(video: Tensor) -> Tensor:
    """Return a mask that hides the square in the later frames: a box around its whole path there."""
    margin = 6
    path = read_path(video)[HIDDEN_FRAMES].round().int()
    top, left = (path.amin(dim=0) - margin).clamp(min=0)
    bottom, right = path.amax(dim=0) + SIDE + margin
    mask = torch.zeros_like(video)
    mask[HIDDEN_FRAMES, :, top:bottom, left:right] = 255
    return mask
