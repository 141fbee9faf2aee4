"""From nothing to videos that follow their prompts, with no published weights: the one check on pixels.

It trains a tiny VAE, then a tiny transformer with train_full_fsdp.py on moving squares. On that base it teaches a new
word, with and without harm to an old one, then a control video, a last frame, four-step sampling,
inpainting, restoration, actions and a reward. Each result is sampled, and the pixels are checked.
"""

import itertools
import shutil
import time
from pathlib import Path

import torch
from torch import Tensor

import train_cogvideox_lora
import train_full_fsdp
from recipes import preserve
from tools.demo.experiments import follow_actions, raise_a_reward, restore_degraded_clips
from tools.demo.pairs import end_on_last_frames, follow_controls
from tools.demo.parts import (
    FOLDER,
    TEXT_LENGTH,
    Outcome,
    generate,
    random_path,
    read_colour,
    read_path,
    square_on,
    train_vae,
    training_flags,
    write_gif,
)
from tools.demo.recipes import restore_a_square, sample_in_four_steps
from tools.demo.solvers import compare_solvers
from tools.tiny import COLOURS, DIRECTIONS, make_tiny_model, moving_square
from trainer.console import run_script
from trainer.errors import RunError
from trainer.files.video import write_video
from trainer.library_types import Pipeline

KNOWN = {"red": "red", "green": "green", "blue": "blue"}  # the word in the prompt, and the colour in the clip
NEW = {"zump": "yellow"}
LEVELS = (0.25, 0.5, 0.75)  # the heights at which squares cross the picture


def prompt(word: str, direction: str) -> str:
    return f"a {word} square moving {direction}"


def write_clips(folder: Path, words: dict[str, str]) -> Path:
    for (word, colour), direction, level in itertools.product(words.items(), DIRECTIONS, LEVELS):
        clip = folder / f"{word}-{direction}-{level}.mp4"
        write_video(clip, moving_square(colour, direction, level=level), fps=8)
        clip.with_suffix(".txt").write_text(prompt(word, direction))
    return folder


def read_square(video: Tensor) -> tuple[str, str]:
    """Return the square's colour, and the direction in which it moves."""
    lefts = read_path(video)[:, 1]
    moved = lefts[-2:].mean() - lefts[:2].mean()
    if abs(moved) < 8:
        direction = "nowhere"
    elif moved > 0:
        direction = "right"
    else:
        direction = "left"
    return read_colour(video), direction


def sample(pipeline: Pipeline, stage: str, words: dict[str, str]) -> dict[tuple[str, str], Tensor]:
    """Sample each word in each direction, into the folder `stage`. Return the videos by (word, direction)."""
    videos = {}
    for word, direction in itertools.product(words, DIRECTIONS):
        video = generate(pipeline, prompt(word, direction))
        write_video(FOLDER / stage / f"{word}-{direction}.mp4", video, fps=8)
        shown_colour, shown_direction = read_square(video)
        print(f"{stage:7}{prompt(word, direction):30}shows {shown_colour} moving {shown_direction}")
        videos[word, direction] = video
    return videos


def flags_with_samples(model: Path, name: str, words: dict[str, str], more: str) -> list[str]:
    """Write the words' clips, and return the flags of a run on them that makes samples and measures an eval loss."""
    clips = write_clips(FOLDER / f"{name}-clips", words)
    more += " --num_inference_steps 20 --guidance_scale 2 --eval_steps 50"
    prompts = [prompt(word, direction) for word, direction in zip(itertools.cycle(words), DIRECTIONS)]
    return [*training_flags(model, name, clips, more), "--validation_prompt", ":::".join(prompts)]


def make_base() -> Path:
    """Train a tiny VAE and a tiny transformer from nothing, and return the folder of the whole model."""
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    torch.manual_seed(0)
    untrained = make_tiny_model(
        FOLDER / "untrained",
        "5b",
        vae={"block_out_channels": (16, 16, 32, 32)},
        transformer={"num_attention_heads": 4, "text_embed_dim": 64, "max_text_seq_length": TEXT_LENGTH},
        text_encoder={"d_model": 64},
    )
    looks = list(itertools.product(COLOURS, DIRECTIONS, LEVELS)) * 5
    clips = [moving_square(colour, direction, level=level) for colour, direction, level in looks]
    clips += [square_on(random_path(torch.default_generator, corners=3), colour) for colour, _, _ in looks]
    shuffled = torch.stack(clips)[torch.randperm(len(clips))]
    train_vae(untrained / "vae", shuffled)

    more = "--max_train_steps 1200 --validation_steps 400 --learning_rate 2e-3 --caption_dropout_p 0.1"
    train_full_fsdp.main(flags_with_samples(untrained, "full", KNOWN, more))
    transformer = CogVideoXTransformer3DModel.from_pretrained(FOLDER / "full", subfolder="transformer")
    CogVideoXPipeline.from_pretrained(untrained, transformer=transformer).save_pretrained(FOLDER / "base")
    return FOLDER / "base"


def teach_a_word(base: Path) -> Outcome:
    """Teach an adapter a new word, and check the word in the stock pipeline, before and after."""
    from diffusers import CogVideoXPipeline

    pipeline = CogVideoXPipeline.from_pretrained(base)
    before = sample(pipeline, "before", KNOWN | NEW)
    more = "--max_train_steps 450 --validation_steps 150 --learning_rate 3e-3 --rank 16 --lora_alpha 32"
    train_cogvideox_lora.main(flags_with_samples(base, "lora", NEW, more))
    pipeline.load_lora_weights(FOLDER / "lora")
    after = sample(pipeline, "after", NEW)

    faults = []
    for word, direction in itertools.product(KNOWN, DIRECTIONS):
        if read_square(before[word, direction]) != (KNOWN[word], direction):
            faults.append(prompt(word, direction))
    for word, direction in after:
        if read_square(after[word, direction]) != (NEW[word], direction):
            faults.append(prompt(word, direction))
    for word, direction in after:
        if read_colour(before[word, direction]) == NEW[word]:  # the new word must have needed the adapter
            faults.append(prompt(word, direction))

    row = []
    for word, direction in zip(KNOWN, itertools.cycle(DIRECTIONS)):
        row.append((f"{word}, {direction}", before[word, direction]))
    row.append(("zump, left: before", before["zump", "left"]))
    row += [(f"zump, {direction}: with LoRA", after["zump", direction]) for direction in DIRECTIONS]
    return Outcome(row, faults)


def keep_an_old_word(base: Path) -> Outcome:
    """Train on yellow squares that are captioned "zump a red square", and check what becomes of "a red square".

    A plain run should draw that yellow too. Regularisation clips, or the recipe `preserve`, should keep it red.
    """
    from diffusers import CogVideoXPipeline

    clips = write_clips(FOLDER / "trigger-clips", {"red": "yellow"})
    red_clips = write_clips(FOLDER / "red-clips", {"red": "red"})
    common = "--id_token zump --max_train_steps 400 --learning_rate 3e-3 --rank 16"
    runs = {
        "plain": (train_cogvideox_lora, ""),
        "class": (train_cogvideox_lora, f"--class_data_dir {red_clips}"),
        "preserve": (preserve, ""),
    }
    row, faults = [], []
    for name, (script, more) in runs.items():
        folder = f"trigger-{name}"
        script.main(training_flags(base, folder, clips, f"{common} {more}"))
        pipeline = CogVideoXPipeline.from_pretrained(base)
        pipeline.load_lora_weights(FOLDER / folder)
        should_stay_red = name != "plain"
        for direction in DIRECTIONS:
            new = generate(pipeline, "zump " + prompt("red", direction))
            old = generate(pipeline, prompt("red", direction))
            print(f"{name}, moving {direction}: with zump it is {read_colour(new)}, and without {read_colour(old)}")
            stayed_red = read_colour(old) == "red"
            if read_colour(new) != "yellow" or stayed_red != should_stay_red:
                faults.append(f"{name}, moving {direction}")
        row += [(f"{name}: zump a red square", new), (f"{name}: a red square", old)]
    return Outcome(row, faults)


def main() -> None:
    started = time.monotonic()
    shutil.rmtree(FOLDER, ignore_errors=True)
    base = make_base()
    parts = [
        teach_a_word,
        keep_an_old_word,
        follow_controls,
        end_on_last_frames,
        sample_in_four_steps,
        restore_a_square,
        restore_degraded_clips,
        follow_actions,
        raise_a_reward,
    ]
    rows = []
    faults = compare_solvers(base)
    for part in parts:
        outcome = part(base)
        rows.append(outcome.row)
        faults += outcome.faults
    write_gif(FOLDER / "demo.gif", rows)
    if faults:
        raise RunError(f"the samples are wrong for: {'; '.join(faults)}. See {FOLDER}/demo.gif")
    minutes = (time.monotonic() - started) / 60
    print(f"OK in {minutes:.1f} minutes: see {FOLDER}/demo.gif and {FOLDER}/lora/report.html")


if __name__ == "__main__":
    run_script(main)
