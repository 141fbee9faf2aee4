"""The race's base model: a small 5b that is pretrained on pans with AdamW, and sampling from it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpointing import atomic_file
from common.device import autocast
from common.optimizers import make_optimizer, set_lr
from common.samplers import draw_uniforms, keyed_generator
from common.schedules import make_schedule
from tools.race.clips import CELL, FRAMES, HEIGHT, PANS, WIDTH, encode, film, fit_encoder, make_scene, stylise
from tools.tiny import published_configs
from trainer.console import progress
from trainer.engine.recompute import tune_blocks
from trainer.library_types import Transformer
from trainer.model.cogvideox import Base, Batch, Shape, latent_shape, make_inputs
from trainer.model.finding import base_from_configs

SHAPE = Shape(FRAMES, 8 * HEIGHT // CELL, 8 * WIDTH // CELL)
BLOCKS = 4
TEXT_TOKENS = 4
TEXT_WIDTH = 32
PRETRAINING_RATE = 2e-3
CPU = torch.device("cpu")
# bf16 takes half the time on a CPU that supports it, and many times longer on any other.
DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32


def tune_process() -> None:
    """Set the whole process to one thread, and to the kernels that are fastest for so small a model."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # these two hold for the CPU too
    torch.backends.cuda.enable_flash_sdp(torch.float32 == DTYPE)


@cache
def open_base(folder: Path) -> Base:
    """Return the configs of the small 5b whose weights lie in `folder`."""
    configs = published_configs("5b")
    transformer = configs["transformer"] | {
        "num_layers": BLOCKS,
        "num_attention_heads": 4,
        "attention_head_dim": 32,
        "time_embed_dim": 64,
        "text_embed_dim": TEXT_WIDTH,
        "max_text_seq_length": TEXT_TOKENS,
        "sample_height": SHAPE.height // 8,
        "sample_width": SHAPE.width // 8,
    }
    return base_from_configs(transformer, vae={"scaling_factor": 1.0}, scheduler=configs["scheduler"], folder=folder)


@cache
def embed(caption: str) -> Tensor:
    """Stand in for T5 with a fixed random vector for each word."""
    padded = caption.split() + ["<pad>"] * TEXT_TOKENS
    vectors = [torch.randn(TEXT_WIDTH, generator=keyed_generator("word", word)) for word in padded[:TEXT_TOKENS]]
    return torch.stack(vectors)


def make_batch(latents: Tensor, captions: Sequence[str], uniforms: Tensor, generator: torch.Generator) -> Batch:
    """Make a batch with fresh noise. `uniforms`, from 0 to 1, give the timesteps."""
    return Batch(
        latents=latents,
        text=torch.stack([embed(caption) for caption in captions]),
        image=None,
        noise=torch.randn(latents.shape, generator=generator),
        timesteps=(1000 * uniforms).long(),
    )


def make_clip(footage: Sequence[Tensor], concept: str, index: int, is_held_out: bool = False) -> tuple[Tensor, str]:
    """Make a video and its caption. `concept` is "look", "motion" or "pretraining"."""
    generator = keyed_generator(concept, index, is_held_out)
    motion = "swing" if concept == "motion" else list(PANS)[index % len(PANS)]
    scene = make_scene(footage, is_held_out, generator)
    video = film(scene, motion, generator)
    if concept == "look":
        return stylise(video), f"{motion} zxq"
    return video, motion


def pretrain(folder: Path, footage: Sequence[Tensor], clips: int, steps: int) -> None:
    """Write the encoder and the transformer. After an interruption, go on from the last hundredth step."""
    from diffusers import CogVideoXTransformer3DModel

    encoder = fit_encoder([make_clip(footage, "pretraining", index)[0] for index in range(min(clips, 100))])
    encoded = []
    for index in range(clips):
        video, caption = make_clip(footage, "pretraining", index)
        encoded.append((encode(video, encoder), caption))

    torch.manual_seed(0)
    base = open_base(folder)
    model = CogVideoXTransformer3DModel(**base.transformer)
    tune_blocks(model, ["none"] * BLOCKS)
    # Not Muon: a base that Muon has pretrained favours Muon's adapters, and CogVideoX is not known to be such a base.
    optimizer = make_optimizer("adamw", model, PRETRAINING_RATE, betas=(0.9, 0.95), weight_decay=0.01)
    lr_at = make_schedule("linear", PRETRAINING_RATE, steps, steps // 20)

    first_step = 0
    checkpoint = folder / "pretraining.pt"
    if checkpoint.exists():
        first_step, weights, optimizer_state = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(optimizer_state)

    with progress("pretraining", steps - first_step) as bar:
        for step in range(first_step, steps):
            inputs, target = make_inputs(base, _pretraining_batch(encoded, step), CPU, torch.float32)
            with autocast(CPU, DTYPE):
                prediction = model(**inputs).sample
            F.mse_loss(prediction.float(), target).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            set_lr(optimizer, lr_at(step))
            optimizer.step()
            model.zero_grad()
            done = step + 1
            if done % 100 == 0:
                with atomic_file(checkpoint) as partial:
                    torch.save([done, model.state_dict(), optimizer.state_dict()], partial)
            bar.update()

    model.save_pretrained(folder / "transformer")
    with atomic_file(folder / "encoder.pt") as partial:  # last, since it marks the base as finished
        torch.save(encoder, partial)
    checkpoint.unlink(missing_ok=True)


def _pretraining_batch(clips: Sequence[tuple[Tensor, str]], step: int, size: int = 4) -> Batch:
    """Draw a step's batch from the clips, each of which is its latents and its caption."""
    generator = keyed_generator("pretraining step", step)
    indices = torch.randint(len(clips), (size,), generator=generator).tolist()
    latents, captions = zip(*(clips[index] for index in indices))
    uniforms = draw_uniforms(size, generator)
    return make_batch(torch.stack(latents), captions, uniforms, generator)


@torch.no_grad()
def sample(base: Base, model: Transformer, captions: Sequence[str], steps: int = 15) -> Tensor:
    """Denoise full-length latents with the stock scheduler, without guidance."""
    from diffusers import CogVideoXDDIMScheduler

    scheduler = CogVideoXDDIMScheduler.from_config(base.scheduler)
    scheduler.set_timesteps(steps)
    zeros = torch.zeros(len(captions), *latent_shape(base, SHAPE))
    batch = make_batch(zeros, captions, torch.zeros(len(captions)), keyed_generator("samples"))
    inputs, _ = make_inputs(base, batch, CPU, DTYPE)  # for the text and the rotary tables
    latents = batch.noise
    for timestep in scheduler.timesteps:
        inputs["hidden_states"] = latents.to(DTYPE)
        inputs["timestep"] = timestep.expand(len(captions))
        v = model(**inputs).sample
        latents = scheduler.step(v.float(), timestep, latents).prev_sample.float()
    return latents
