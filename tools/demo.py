"""From nothing to videos that follow their prompts, with no published weights: the one check on pixels.

It trains a tiny VAE, then a tiny transformer with train_full_fsdp.py on moving squares, then teaches that a new word
with train_cogvideox_lora.py. The stock pipeline samples before and after, and the pixels are checked.
"""

import itertools
import shutil
import time
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import train_cogvideox_lora
import train_full_fsdp
from common.device import best_device
from common.formats.video import to_pil, write_video
from common.model.tiny import COLOURS, DIRECTIONS, make_tiny_model, moving_square
from common.system.console import progress
from common.system.errors import RunError
from common.system.process import run_script

FOLDER = Path("runs/demo")
KNOWN = {"red": "red", "green": "green", "blue": "blue"}  # the word in the prompt, and the colour in the clip
NEW = {"zump": "yellow"}
STILL_STEPS, CLIP_STEPS = 700, 350


def prompt(word: str, direction: str) -> str:
    return f"a {word} square moving {direction}"


def write_clips(folder: Path, words: dict[str, str]) -> Path:
    for (word, colour), direction, level in itertools.product(words.items(), DIRECTIONS, (0.25, 0.5, 0.75)):
        clip = folder / f"{word}-{direction}-{level}.mp4"
        write_video(clip, moving_square(colour, direction, level=level), fps=8)
        clip.with_suffix(".txt").write_text(prompt(word, direction))
    return folder


def train_vae(folder: Path) -> None:
    """Stills first, since they are nine times cheaper. The posterior's mean is trained; its spread stays small."""
    from diffusers import AutoencoderKLCogVideoX

    device, steps = best_device(), STILL_STEPS + CLIP_STEPS
    vae = AutoencoderKLCogVideoX.from_pretrained(folder).to(device)
    looks = itertools.product(COLOURS, DIRECTIONS, (0.25, 0.5, 0.75))
    clips = torch.stack([moving_square(c, d, level=level) for c, d, level in looks]).transpose(1, 2).to(device)
    clips = clips / 127.5 - 1
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.05, cycle_momentum=False)
    with progress("training the VAE", steps) as bar:
        for step in range(steps):
            if step < STILL_STEPS:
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
        vae.register_to_config(scaling_factor=1 / vae.encode(clips).latent_dist.mean.std().item())
    vae.save_pretrained(folder)


def read_square(video: Tensor) -> tuple[str, str]:
    """The colour of what stands out from the background, and the way that it moves."""
    bright = (video.amax(dim=1) > 110).float()
    if min(bright[:2].sum(), bright[-2:].sum()) < 50:
        return "nothing", "nowhere"
    mean = (video * bright[:, None]).sum(dim=(0, 2, 3)) / bright.sum()
    colour = max(COLOURS, key=lambda name: F.cosine_similarity(mean, torch.tensor(COLOURS[name]), dim=0).item())
    start, end = ((part * torch.arange(video.shape[-1])).sum() / part.sum() for part in (bright[:2], bright[-2:]))
    return colour, "nowhere" if abs(end - start) < 8 else "right" if end > start else "left"


def sample(pipeline: Any, stage: str, words: dict[str, str]) -> dict[tuple[str, str], Tensor]:
    videos = {}
    for word, direction in itertools.product(words, DIRECTIONS):
        options = {"num_inference_steps": 20, "guidance_scale": 3, "generator": torch.Generator().manual_seed(0)}
        video = pipeline(prompt(word, direction), output_type="pt", **options).frames[0]
        videos[word, direction] = (video * 255).round().byte().cpu()
        write_video(FOLDER / stage / f"{word}-{direction}.mp4", videos[word, direction], fps=8)
        print(f"{stage:7}{prompt(word, direction):30}shows {' moving '.join(read_square(videos[word, direction]))}")
    return videos


def write_gif(path: Path, rows: list[list[tuple[str, Tensor]]]) -> None:
    frames = []
    for index in range(len(rows[0][0][1])):
        sheet = Image.new("RGB", (152 * len(rows[0]), 120 * len(rows)), "white")
        for y, row in enumerate(rows):
            for x, (label, video) in enumerate(row):
                sheet.paste(
                    to_pil(video[index]).resize((144, 96), Image.Resampling.BICUBIC), (152 * x + 4, 120 * y + 20)
                )
                ImageDraw.Draw(sheet).text((152 * x + 4, 120 * y + 5), label, fill="black", font_size=11)
        frames.append(sheet)
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=125, loop=0)


def main() -> None:
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    started = time.monotonic()
    shutil.rmtree(FOLDER, ignore_errors=True)
    torch.manual_seed(0)
    untrained = make_tiny_model(
        FOLDER / "untrained",
        "5b",
        vae={"block_out_channels": (16, 16, 32, 32)},
        transformer={"num_attention_heads": 4, "text_embed_dim": 64},
        text_encoder={"d_model": 64},
    )
    train_vae(untrained / "vae")

    def flags(model: Path, name: str, words: dict[str, str], more: str) -> list[str]:
        text = f"--pretrained_model_name_or_path {model} --data_root {write_clips(FOLDER / f'{name}-clips', words)}"
        text += f" --output_dir {FOLDER / name} --latent_cache_dir {FOLDER / 'cache'} --train_batch_size 6 {more}"
        text += " --lr_scheduler cosine --lr_warmup_steps 30 --num_inference_steps 20 --guidance_scale 3"
        prompts = ":::".join(prompt(word, way) for word, way in zip([*words, *words], DIRECTIONS))
        return [*text.split(), "--eval_steps", "50", "--validation_prompt", prompts]

    more = "--max_train_steps 1200 --validation_steps 400 --learning_rate 2e-3 --caption_dropout_p 0.1"
    train_full_fsdp.main(flags(untrained, "full", KNOWN, more))
    transformer = CogVideoXTransformer3DModel.from_pretrained(FOLDER / "full", subfolder="transformer")
    pipeline = CogVideoXPipeline.from_pretrained(untrained, transformer=transformer)
    pipeline.save_pretrained(FOLDER / "base")
    pipeline.to(best_device()).set_progress_bar_config(disable=True)
    before = sample(pipeline, "before", KNOWN | NEW)

    more = "--max_train_steps 450 --validation_steps 150 --learning_rate 3e-3 --rank 16 --lora_alpha 32"
    train_cogvideox_lora.main(flags(FOLDER / "base", "lora", NEW, more))
    pipeline.load_lora_weights(FOLDER / "lora")
    after = sample(pipeline, "after", NEW)

    rows = [
        [(f"{word}, {way}", before[word, way]) for word in KNOWN]
        + [
            (f"{word}, {way}: {when}", videos[word, way])
            for word in NEW
            for when, videos in (("before", before), ("with LoRA", after))
        ]
        for way in DIRECTIONS
    ]
    write_gif(FOLDER / "demo.gif", rows)
    wrong = [key for key in before if key[0] in KNOWN and read_square(before[key]) != (KNOWN[key[0]], key[1])]
    wrong += [key for key in after if read_square(after[key]) != (NEW[key[0]], key[1])]
    wrong += [key for key in after if read_square(before[key])[0] == NEW[key[0]]]  # it must have needed the adapter
    if wrong:
        raise RunError(f"the samples are wrong for: {'; '.join(prompt(*key) for key in wrong)}. See {FOLDER}/demo.gif")
    print(f"OK in {(time.monotonic() - started) / 60:.1f} minutes: see {FOLDER}/demo.gif and {FOLDER}/lora/report.html")


if __name__ == "__main__":
    run_script(main)
