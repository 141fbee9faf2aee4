"""The race's base model: a small 5b that is pretrained on pans, and sampling from it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpointing import atomic_file
from common.device import autocast
from common.optimizers import set_lr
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
CPU = torch.device("cpu")
# bf16 takes half the time on a CPU that supports it, and many times longer on any other.
DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
CONCEPTS = ("look", "motion")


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
    """Make a video and its caption. `concept` is one of `CONCEPTS`, or "pretraining"."""
    generator = keyed_generator(concept, index, is_held_out)
    motion = "swing" if concept == "motion" else list(PANS)[index % len(PANS)]
    scene = make_scene(footage, is_held_out, generator)
    video = film(scene, motion, generator)
    if concept == "look":
        return stylise(video), f"{motion} zxq"
    return video, motion


@torch.no_grad()
def _muon_step(momenta: dict[Tensor, Tensor], lr: float) -> None:
    """Step each matrix along its orthogonalised momentum. torch's Muon takes 1 s for that on a CPU without bf16."""
    for p, momentum in momenta.items():
        assert p.grad is not None
        momentum.lerp_(p.grad, 0.05)
        x = p.grad.lerp(momentum, 0.95)  # Nesterov's look ahead
        norm = x.norm().clamp(min=1e-12)
        is_tall = x.shape[0] > x.shape[1]
        if is_tall:
            x = x.T  # so that x @ x.T is the smaller square
        x = x / norm
        for _ in range(5):  # Newton-Schulz, which takes all singular values to about 1
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
        if is_tall:
            x = x.T
        update = 0.2 * max(p.shape) ** 0.5 * x  # about as large as Adam's
        weight_decay = 0.01 * p
        p -= lr * (update + weight_decay)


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
    # Muon trains the blocks' matrices, and Adam everything else.
    momenta = {p: torch.zeros_like(p) for p in model.transformer_blocks.parameters() if p.ndim == 2}
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in momenta], betas=(0.9, 0.95), weight_decay=0)
    lr_at = make_schedule("linear", 3e-3, steps, steps // 50)

    first_step = 0
    checkpoint = folder / "pretraining.pt"
    if checkpoint.exists():
        first_step, weights, adam_state, saved_momenta = torch.load(checkpoint)
        model.load_state_dict(weights)
        adam.load_state_dict(adam_state)
        momenta = dict(zip(momenta, saved_momenta))

    with progress("pretraining", steps - first_step) as bar:
        for step in range(first_step, steps):
            inputs, target = make_inputs(base, _pretraining_batch(encoded, step), CPU, torch.float32)
            with autocast(CPU, DTYPE):
                prediction = model(**inputs).sample
            F.mse_loss(prediction.float(), target).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            _muon_step(momenta, lr_at(step))
            set_lr(adam, lr_at(step))
            adam.step()
            model.zero_grad()
            done = step + 1
            if done % 100 == 0:
                with atomic_file(checkpoint) as partial:
                    torch.save([done, model.state_dict(), adam.state_dict(), list(momenta.values())], partial)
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
