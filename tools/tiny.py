"""The published checkpoints' configs, tiny random models of the same structure, and synthetic clips."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.files.video import write_video
from trainer.model.cogvideox import Shape

KINDS = ("2b", "5b", "5b-I2V", "1.5-5B", "1.5-5B-I2V")
TINY_SHAPE = Shape(9, 32, 48)
COLOURS = {"red": (230, 40, 40), "green": (40, 210, 40), "blue": (50, 70, 240), "yellow": (235, 225, 40)}
DIRECTIONS = ("left", "right")
_SMALL: dict[str, dict[str, Any]] = {
    # A transformer narrower than its patch (64 values, 128 for 1.5) cannot learn.
    "transformer": {
        "num_layers": 2,
        "num_attention_heads": 6,
        "attention_head_dim": 32,
        "time_embed_dim": 64,
        "text_embed_dim": 32,
        "sample_frames": 9,
        "sample_height": 4,
        "sample_width": 6,
    },
    # Tiles are half the sample size. At 48x80 their overlaps are whole latents, as the real VAE's are.
    "vae": {
        "block_out_channels": (8, 8, 8, 16),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "sample_height": 96,
        "sample_width": 160,
    },
    "scheduler": {},
    "text_encoder": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "vocab_size": 128},
}


def published_configs(kind: str) -> dict[str, dict[str, Any]]:
    """Return constructor arguments by part, where they differ from diffusers' defaults (which are 2b's)."""
    if kind not in KINDS:
        raise ValueError(f"unknown checkpoint {kind!r}: choose from {', '.join(KINDS)}")
    transformer: dict[str, Any] = {"in_channels": 32 if kind.endswith("I2V") else 16}
    vae: dict[str, Any] = {}
    if kind != "2b":
        transformer |= {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
        vae["scaling_factor"] = 0.7
    if kind == "5b-I2V":
        transformer["use_learned_positional_embeddings"] = True
    if kind.startswith("1.5"):
        transformer |= {"patch_size_t": 2, "patch_bias": False}
        transformer |= {"sample_frames": 81, "sample_height": 96, "sample_width": 170}
        vae["invert_scale_latents"] = True
    if kind == "1.5-5B-I2V":
        transformer["ofs_embed_dim"] = 512
    scheduler = {
        "clip_sample": False,
        "prediction_type": "v_prediction",
        "timestep_spacing": "trailing",
        "rescale_betas_zero_snr": True,
        "snr_shift_scale": 3.0 if kind == "2b" else 1.0,
    }
    text_encoder = {
        "d_model": 4096,
        "d_ff": 10240,
        "num_layers": 24,
        "num_heads": 64,
        "feed_forward_proj": "gated-gelu",
    }
    return {"transformer": transformer, "vae": vae, "scheduler": scheduler, "text_encoder": text_encoder}


def make_tiny_model(folder: Path, kind: str = "2b", seed: int = 0, **changes: dict[str, Any]) -> Path:
    """Write a diffusers folder that the stock pipeline loads. `changes` override constructor arguments, by part."""
    import diffusers
    from transformers import T5Config, T5EncoderModel, T5Tokenizer

    configs = published_configs(kind)
    for part in configs:
        configs[part] |= _SMALL[part] | changes.get(part, {})
    if configs["transformer"].get("ofs_embed_dim"):  # that embedding is added to the timestep's
        configs["transformer"]["ofs_embed_dim"] = configs["transformer"]["time_embed_dim"]

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        vae = diffusers.AutoencoderKLCogVideoX(**configs["vae"])
        posterior = vae.encoder.conv_out.conv  # its first 16 channels are the mean, and the rest the log variance
        posterior.weight[:16] *= 5  # latents of about the noise's size, as the real ones are
        posterior.bias[16:] = -10  # a random posterior's spread would drown the clip
        text_encoder = T5EncoderModel(T5Config(**configs["text_encoder"]))
        transformer = diffusers.CogVideoXTransformer3DModel(**configs["transformer"])
        if transformer.config.use_learned_positional_embeddings:
            table = transformer.patch_embed.pos_embedding  # made unlike sin-cos, so that losing it shows
            transformer.patch_embed.pos_embedding = 0.5 * torch.randn(table.shape)

    letters = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    pipeline_class = diffusers.CogVideoXImageToVideoPipeline if kind.endswith("I2V") else diffusers.CogVideoXPipeline
    pipeline = pipeline_class(
        tokenizer=T5Tokenizer(vocab=[(letter, -1.0) for letter in letters], extra_ids=0, model_max_length=226),
        text_encoder=text_encoder,
        vae=vae,
        transformer=transformer,
        scheduler=diffusers.CogVideoXDDIMScheduler(**configs["scheduler"]),
    )
    pipeline.save_pretrained(folder)
    return folder


def write_published_configs(folder: Path, kind: str) -> Path:
    """Write a full-size checkpoint's configs with no weights, which is all that `--dry_run` reads."""
    for part, config in published_configs(kind).items():
        (folder / part).mkdir(parents=True, exist_ok=True)
        name = "scheduler_config.json" if part == "scheduler" else "config.json"
        (folder / part / name).write_text(json.dumps(config))
    return folder


def moving_square(colour: str, direction: str, shape: Shape = TINY_SHAPE, level: float = 0.5) -> Tensor:
    """Draw a square that crosses a dark field, as uint8 (frames, 3, height, width).

    A `level` of 0 puts the square at the top, and 1 at the bottom.
    """
    frames = torch.full((shape.frames, 3, shape.height, shape.width), 20, dtype=torch.uint8)
    rgb = torch.tensor(COLOURS[colour]).view(3, 1, 1)
    side = min(shape.height, shape.width) // 2
    top = round(level * (shape.height - side))
    lefts = torch.linspace(0, shape.width - side, shape.frames).round().int().tolist()
    for frame, left in zip(frames, lefts):
        frame[:, top : top + side, left : left + side] = rgb
    return frames if direction == "right" else frames.flip(-1)


def make_clips(folder: Path, count: int = 4, shape: Shape = TINY_SHAPE, fps: int = 8) -> Path:
    """Write `count` clips of moving squares, with `videos.txt` and `prompts.txt`."""
    looks = list(itertools.product(COLOURS, DIRECTIONS))
    names = []
    prompts = []
    for index in range(count):
        colour, direction = looks[index % len(looks)]
        level = (0.5 + 0.37 * index) % 1  # so that clips of the same look differ
        name = f"videos/{index:03}.mp4"
        write_video(folder / name, moving_square(colour, direction, shape, level), fps)
        names.append(name)
        prompts.append(f"a {colour} square moving {direction}")
    (folder / "videos.txt").write_text("\n".join(names) + "\n")
    (folder / "prompts.txt").write_text("\n".join(prompts) + "\n")
    return folder
