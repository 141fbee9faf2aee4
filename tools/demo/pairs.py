"""The demo's pairs: a square follows a control video, and ends where a last frame puts it. No prompt says how."""

import itertools
from pathlib import Path

import torch
from torch import Tensor

import export
import sample
import train_cogvideox_lora
import train_full_fsdp
from tools.demo.parts import FOLDER, SIDE, Row, generate, random_path, read_colour, read_path, square_on, training_flags
from tools.tiny import TINY_SHAPE
from trainer.files.video import read_frames, to_pil, write_video
from trainer.model.cogvideox import accept_control

COLOURS = ("red", "green", "blue")
TRAINING_CLIPS, HELD_OUT = 150, 6
TOLERANCE = SIDE / 4  # pixels


def outline(path: Tensor) -> Tensor:
    """An edge map of the square: it shows the place, and not the colour."""
    frames = torch.zeros(len(path), 3, *TINY_SHAPE[1:], dtype=torch.uint8)
    for frame, (top, left) in zip(frames, path.tolist()):
        frame[:, top : top + SIDE, left : left + SIDE] = 255
        frame[:, top + 3 : top + SIDE - 3, left + 3 : left + SIDE - 3] = 0
    return frames


def cases(count: int, seed: int, corners: int) -> list[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    return [(colour, random_path(generator, corners)) for _, colour in zip(range(count), itertools.cycle(COLOURS))]


def write_clips(folder: Path, corners: int, with_controls: bool) -> Path:
    for index, (colour, path) in enumerate(cases(TRAINING_CLIPS, 0, corners)):
        write_video(folder / f"{index}.mp4", square_on(path, colour), fps=8)
        (folder / f"{index}.txt").write_text(f"a {colour} square")
        if with_controls:
            write_video(folder / f"edges/{index}.mp4", outline(path), fps=8)
    return folder


def distance(found: Tensor, wanted: Tensor) -> float:
    return (found - wanted).norm(dim=-1).mean().item()


def follow_controls(base: Path) -> tuple[Row, list[str]]:
    """An adapter on the text-to-video base, baked in and run by the stock control pipeline. Returns any faults too."""
    from diffusers import CogVideoXFunControlPipeline, CogVideoXPipeline, CogVideoXTransformer3DModel

    clips = write_clips(FOLDER / "control-clips", corners=3, with_controls=True)
    more = "--controls edges --max_train_steps 1500 --learning_rate 3e-3 --rank 32 --caption_dropout_p 0.1"
    train_cogvideox_lora.main(training_flags(base, "control", clips, more))
    merged = FOLDER / "control-merged"
    export.main(f"--pretrained_model_name_or_path {base} --lora {FOLDER}/control --merge --output_dir {merged}".split())
    transformer = CogVideoXTransformer3DModel.from_pretrained(merged, subfolder="transformer")
    pipeline = CogVideoXFunControlPipeline.from_pretrained(base, transformer=transformer)
    plain = CogVideoXPipeline.from_pretrained(base)

    row, faults = [], []
    for index, (colour, path) in enumerate(cases(HELD_OUT, 1, corners=3)):
        video = generate(pipeline, f"a {colour} square", control_video=[to_pil(frame) for frame in outline(path)])
        missed, unguided = (distance(read_path(v), path) for v in (video, generate(plain, f"a {colour} square")))
        print(f"control {index}: {read_colour(video)}, {missed:.1f} pixels off the path ({unguided:.1f} without it)")
        if missed > TOLERANCE or read_colour(video) != colour:
            faults.append(f"control {index}")
        row += [("a control video", outline(path)), (f"a {colour} square, following it", video)]
    return row[:6], faults


def end_on_last_frames(base: Path) -> tuple[Row, list[str]]:
    """A full fine-tune of an I2V model, run by sample.py. Returns any faults too."""
    model, clips = _as_image_model(base), write_clips(FOLDER / "last-clips", corners=2, with_controls=False)
    more = "--last_frame 0.8 --max_train_steps 1500 --learning_rate 2e-3"
    train_full_fsdp.main(training_flags(model, "last", clips, more))

    def generated(colour: str, more: str) -> Tensor:
        flags = f"--pretrained_model_name_or_path {model} --transformer {FOLDER}/last --num_inference_steps 20"
        flags += f" --guidance_scale 1 --image {FOLDER}/first.png --output {FOLDER}/last.mp4 {more}"
        sample.main([*flags.split(), "--prompt", f"a {colour} square"])
        return read_frames(FOLDER / "last.mp4", range(TINY_SHAPE.frames), TINY_SHAPE[1:])

    row, faults = [], []
    for index, (colour, path) in enumerate(cases(HELD_OUT, 2, corners=2)):
        truth = square_on(path, colour)
        to_pil(truth[0]).save(FOLDER / "first.png")
        to_pil(truth[-1]).save(FOLDER / "last.png")
        video = generated(colour, f"--last_image {FOLDER}/last.png")
        missed, unguided = (distance(read_path(v)[-1], path[-1]) for v in (video, generated(colour, "")))
        print(f"last frame {index}: it ends {missed:.1f} pixels off ({unguided:.1f} without the last frame)")
        if missed > TOLERANCE or distance(read_path(video)[0], path[0]) > TOLERANCE:
            faults.append(f"last frame {index}")
        row += [("a last frame", truth[-1:]), ("ending on it", video)]
    return row[:6], faults


def _as_image_model(base: Path) -> Path:
    """The base with 16 more input channels, as an I2V model has."""
    from diffusers import CogVideoXImageToVideoPipeline

    pipeline = CogVideoXImageToVideoPipeline.from_pretrained(base)
    accept_control(pipeline.transformer)
    pipeline.save_pretrained(FOLDER / "base-i2v")
    return FOLDER / "base-i2v"
