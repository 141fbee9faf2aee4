"""The demo's pairs: a square follows a control video, and ends where a last frame puts it. No prompt says how."""

from pathlib import Path

import torch
from torch import Tensor

import export
import sample
import train_cogvideox_lora
import train_full_fsdp
from tools.demo.parts import (
    FOLDER,
    SIDE,
    SIZE,
    Outcome,
    generate,
    random_path,
    read_colour,
    read_path,
    square_on,
    training_flags,
)
from tools.tiny import TINY_SHAPE
from trainer.files.video import read_frames, to_pil, write_video
from trainer.model.cogvideox import accept_control

COLOURS = ("red", "green", "blue")
TRAINING_CLIPS = 150
HELD_OUT = 6
TOLERANCE = SIDE / 4  # pixels


def outline(path: Tensor) -> Tensor:
    """Draw the square's edges, which show its place and not its colour."""
    frames = torch.zeros(len(path), 3, *SIZE, dtype=torch.uint8)
    for frame, (top, left) in zip(frames, path.tolist()):
        frame[:, top : top + SIDE, left : left + SIDE] = 255
        frame[:, top + 3 : top + SIDE - 3, left + 3 : left + SIDE - 3] = 0
    return frames


def cases(count: int, seed: int, corners: int) -> list[tuple[str, Tensor]]:
    """Return a colour and a random path for each of `count` squares."""
    generator = torch.Generator().manual_seed(seed)
    return [(COLOURS[index % len(COLOURS)], random_path(generator, corners)) for index in range(count)]


def write_clips(folder: Path, corners: int, with_controls: bool) -> Path:
    for index, (colour, path) in enumerate(cases(TRAINING_CLIPS, seed=0, corners=corners)):
        write_video(folder / f"{index}.mp4", square_on(path, colour), fps=8)
        (folder / f"{index}.txt").write_text(f"a {colour} square")
        if with_controls:
            write_video(folder / f"edges/{index}.mp4", outline(path), fps=8)
    return folder


def distance(path: Tensor, true_path: Tensor) -> float:
    """Return the mean distance in pixels between two paths, or between two places."""
    return (path - true_path).norm(dim=-1).mean().item()


def follow_controls(base: Path) -> Outcome:
    """Train a control adapter on the text-to-video base, merge it, and check it in the stock control pipeline."""
    from diffusers import CogVideoXFunControlPipeline, CogVideoXPipeline, CogVideoXTransformer3DModel

    clips = write_clips(FOLDER / "control-clips", corners=3, with_controls=True)
    more = "--controls edges --max_train_steps 1500 --learning_rate 3e-3 --rank 32 --caption_dropout_p 0.1"
    train_cogvideox_lora.main(training_flags(base, "control", clips, more))
    merged = FOLDER / "control-merged"
    flags = f"--pretrained_model_name_or_path {base} --lora {FOLDER}/control --merge --output_dir {merged}"
    export.main(flags.split())
    transformer = CogVideoXTransformer3DModel.from_pretrained(merged, subfolder="transformer")
    pipeline = CogVideoXFunControlPipeline.from_pretrained(base, transformer=transformer)
    plain = CogVideoXPipeline.from_pretrained(base)

    row, faults = [], []
    for index, (colour, path) in enumerate(cases(HELD_OUT, seed=1, corners=3)):
        prompt = f"a {colour} square"
        control = outline(path)
        video = generate(pipeline, prompt, control_video=[to_pil(frame) for frame in control])
        missed = distance(read_path(video), path)
        unguided = distance(read_path(generate(plain, prompt)), path)
        print(f"control {index}: {read_colour(video)}, {missed:.1f} pixels off the path ({unguided:.1f} without it)")
        if missed > TOLERANCE or read_colour(video) != colour:
            faults.append(f"control {index}")
        row += [("a control video", control), (f"{prompt}, following it", video)]
    return Outcome(row[:6], faults)


def end_on_last_frames(base: Path) -> Outcome:
    """Fine-tune all weights of an I2V model with last frames, and check it in sample.py."""
    model = as_image_model(base)
    clips = write_clips(FOLDER / "last-clips", corners=2, with_controls=False)
    more = "--last_frame 0.8 --max_train_steps 1500 --learning_rate 2e-3"
    train_full_fsdp.main(training_flags(model, "last", clips, more))

    def run_sample_py(colour: str, more: str) -> Tensor:
        flags = f"--pretrained_model_name_or_path {model} --transformer {FOLDER}/last --num_inference_steps 20"
        flags += f" --guidance_scale 1 --image {FOLDER}/first.png --output {FOLDER}/last.mp4 {more}"
        sample.main([*flags.split(), "--prompt", f"a {colour} square"])
        return read_frames(FOLDER / "last.mp4", range(TINY_SHAPE.frames), SIZE)

    row, faults = [], []
    for index, (colour, path) in enumerate(cases(HELD_OUT, seed=2, corners=2)):
        truth = square_on(path, colour)
        to_pil(truth[0]).save(FOLDER / "first.png")
        to_pil(truth[-1]).save(FOLDER / "last.png")
        video = run_sample_py(colour, f"--last_image {FOLDER}/last.png")
        unguided_video = run_sample_py(colour, "")
        missed = distance(read_path(video)[-1], path[-1])
        unguided = distance(read_path(unguided_video)[-1], path[-1])
        print(f"last frame {index}: it ends {missed:.1f} pixels off ({unguided:.1f} without the last frame)")
        missed_start = distance(read_path(video)[0], path[0])
        if missed > TOLERANCE or missed_start > TOLERANCE:
            faults.append(f"last frame {index}")
        row += [("a last frame", truth[-1:]), ("ending on it", video)]
    return Outcome(row[:6], faults)


def as_image_model(base: Path) -> Path:
    """Write a copy of the base with 16 more input channels, as an I2V model has."""
    from diffusers import CogVideoXImageToVideoPipeline

    pipeline = CogVideoXImageToVideoPipeline.from_pretrained(base)
    accept_control(pipeline.transformer)
    pipeline.save_pretrained(FOLDER / "base-i2v")
    return FOLDER / "base-i2v"
