"""From nothing to videos that follow their prompts, with no published weights: the one check on pixels.

It trains a tiny VAE, then a tiny transformer with train_full_fsdp.py on moving squares. On that base it teaches a new
word, with and without harm to an old one, then a control video, a last frame, four-step sampling and
inpainting. Each result is sampled, and the pixels are checked.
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
from tools.demo.pairs import end_on_last_frames, follow_controls
from tools.demo.parts import (
    FOLDER,
    TEXT_LENGTH,
    Row,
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
from tools.tiny import COLOURS, DIRECTIONS, make_tiny_model, moving_square
from trainer.console import run_script
from trainer.errors import RunError
from trainer.files.video import write_video
from trainer.library_types import Pipeline

KNOWN = {"red": "red", "green": "green", "blue": "blue"}  # the word in the prompt, and the colour in the clip
NEW = {"zump": "yellow"}


def prompt(word: str, direction: str) -> str:
    return f"a {word} square moving {direction}"


def write_clips(folder: Path, words: dict[str, str]) -> Path:
    for (word, colour), direction, level in itertools.product(words.items(), DIRECTIONS, (0.25, 0.5, 0.75)):
        clip = folder / f"{word}-{direction}-{level}.mp4"
        write_video(clip, moving_square(colour, direction, level=level), fps=8)
        clip.with_suffix(".txt").write_text(prompt(word, direction))
    return folder


def read_square(video: Tensor) -> tuple[str, str]:
    """The square's colour, and the way that it moves."""
    left = read_path(video)[:, 1]
    moved = left[-2:].mean() - left[:2].mean()
    return read_colour(video), "nowhere" if abs(moved) < 8 else "right" if moved > 0 else "left"


def sample(pipeline: Pipeline, stage: str, words: dict[str, str]) -> dict[tuple[str, str], Tensor]:
    videos = {}
    for word, direction in itertools.product(words, DIRECTIONS):
        videos[word, direction] = generate(pipeline, prompt(word, direction))
        write_video(FOLDER / stage / f"{word}-{direction}.mp4", videos[word, direction], fps=8)
        print(f"{stage:7}{prompt(word, direction):30}shows {' moving '.join(read_square(videos[word, direction]))}")
    return videos


def watched_flags(model: Path, name: str, words: dict[str, str], more: str) -> list[str]:
    more += " --num_inference_steps 20 --guidance_scale 2 --eval_steps 50"
    prompts = ":::".join(prompt(word, way) for word, way in zip([*words, *words], DIRECTIONS))
    clips = write_clips(FOLDER / f"{name}-clips", words)
    return [*training_flags(model, name, clips, more), "--validation_prompt", prompts]


def make_base() -> Path:
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    torch.manual_seed(0)
    untrained = make_tiny_model(
        FOLDER / "untrained",
        "5b",
        vae={"block_out_channels": (16, 16, 32, 32)},
        transformer={"num_attention_heads": 4, "text_embed_dim": 64, "max_text_seq_length": TEXT_LENGTH},
        text_encoder={"d_model": 64},
    )
    looks = list(itertools.product(COLOURS, DIRECTIONS, (0.25, 0.5, 0.75))) * 5
    clips = [moving_square(colour, direction, level=level) for colour, direction, level in looks]
    clips += [square_on(random_path(torch.default_generator, corners=3), colour) for colour, _, _ in looks]
    train_vae(untrained / "vae", torch.stack(clips)[torch.randperm(len(clips))])

    more = "--max_train_steps 1200 --validation_steps 400 --learning_rate 2e-3 --caption_dropout_p 0.1"
    train_full_fsdp.main(watched_flags(untrained, "full", KNOWN, more))
    transformer = CogVideoXTransformer3DModel.from_pretrained(FOLDER / "full", subfolder="transformer")
    CogVideoXPipeline.from_pretrained(untrained, transformer=transformer).save_pretrained(FOLDER / "base")
    return FOLDER / "base"


def teach_a_word(base: Path) -> tuple[Row, list[str]]:
    """An adapter, run by the stock pipeline. Returns any faults too."""
    from diffusers import CogVideoXPipeline

    pipeline = CogVideoXPipeline.from_pretrained(base)
    before = sample(pipeline, "before", KNOWN | NEW)
    more = "--max_train_steps 450 --validation_steps 150 --learning_rate 3e-3 --rank 16 --lora_alpha 32"
    train_cogvideox_lora.main(watched_flags(base, "lora", NEW, more))
    pipeline.load_lora_weights(FOLDER / "lora")
    after = sample(pipeline, "after", NEW)

    wrong = [key for key in before if key[0] in KNOWN and read_square(before[key]) != (KNOWN[key[0]], key[1])]
    wrong += [key for key in after if read_square(after[key]) != (NEW[key[0]], key[1])]
    wrong += [key for key in after if read_colour(before[key]) == NEW[key[0]]]  # it must have needed the adapter
    row = [(f"{word}, {way}", before[word, way]) for word, way in zip(KNOWN, itertools.cycle(DIRECTIONS))]
    row.append(("zump, left: before", before["zump", "left"]))
    row += [(f"zump, {way}: with LoRA", after["zump", way]) for way in DIRECTIONS]
    return row, [prompt(*key) for key in wrong]


def keep_an_old_word(base: Path) -> tuple[Row, list[str]]:
    """Yellow squares, captioned "zump a red square". A plain run then draws "a red square" yellow too."""
    from diffusers import CogVideoXPipeline

    clips = write_clips(FOLDER / "trigger-clips", {"red": "yellow"})
    common = "--id_token zump --max_train_steps 400 --learning_rate 3e-3 --rank 16"
    runs = {
        "plain": (train_cogvideox_lora, ""),
        "class": (train_cogvideox_lora, f"--class_data_dir {FOLDER}/full-clips"),
        "preserve": (preserve, ""),
    }
    row, faults = [], []
    for name, (script, more) in runs.items():
        folder = f"trigger-{name}"
        script.main(training_flags(base, folder, clips, f"{common} {more}"))
        pipeline = CogVideoXPipeline.from_pretrained(base)
        pipeline.load_lora_weights(FOLDER / folder)
        for direction in DIRECTIONS:
            new, old = (generate(pipeline, token + prompt("red", direction)) for token in ("zump ", ""))
            print(f"{name}, moving {direction}: with zump it is {read_colour(new)}, and without {read_colour(old)}")
            if read_colour(new) != "yellow" or (read_colour(old) == "red") == (name == "plain"):
                faults.append(f"{name}, moving {direction}")
        row += [(f"{name}: zump a red square", new), (f"{name}: a red square", old)]
    return row, faults


def main() -> None:
    started = time.monotonic()
    shutil.rmtree(FOLDER, ignore_errors=True)
    base = make_base()
    parts = teach_a_word, keep_an_old_word, follow_controls, end_on_last_frames, sample_in_four_steps, restore_a_square
    results = [part(base) for part in parts]
    write_gif(FOLDER / "demo.gif", [row for row, _ in results])
    if wrong := [fault for _, faults in results for fault in faults]:
        raise RunError(f"the samples are wrong for: {'; '.join(wrong)}. See {FOLDER}/demo.gif")
    print(f"OK in {(time.monotonic() - started) / 60:.1f} minutes: see {FOLDER}/demo.gif and {FOLDER}/lora/report.html")


if __name__ == "__main__":
    run_script(main)
