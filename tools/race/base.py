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
from trainer.model.loading import base_from_configs

SHAPE = Shape(FRAMES, 8 * HEIGHT // CELL, 8 * WIDTH // CELL)
BLOCKS, CPU = 4, torch.device("cpu")
# A CPU that has bf16 takes half the time in it, and one that has not takes many times longer.
DTYPE = torch.bfloat16 if torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
CONCEPTS = ("look", "motion")


def tune_process() -> None:
    """Take one thread, and the kernels that are fastest for so small a model. They stay so for the whole process."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # these two hold for the CPU too
    torch.backends.cuda.enable_flash_sdp(torch.float32 == DTYPE)


@cache
def open_base(folder: Path) -> Base:
    configs = published_configs("5b")
    small = {"num_layers": BLOCKS, "num_attention_heads": 4, "attention_head_dim": 32}
    small |= {"time_embed_dim": 64, "text_embed_dim": 32}
    small |= {"max_text_seq_length": 4, "sample_height": SHAPE.height // 8, "sample_width": SHAPE.width // 8}
    return base_from_configs(configs["transformer"] | small, {"scaling_factor": 1.0}, configs["scheduler"], folder)


@cache
def embed(caption: str) -> Tensor:
    """Stand in for T5 with a fixed random vector for each word."""
    words = [*caption.split(), *["<pad>"] * 4][:4]
    return torch.stack([torch.randn(32, generator=keyed_generator("word", word)) for word in words])


def make_batch(latents: Tensor, captions: Sequence[str], u: Tensor, generator: torch.Generator) -> Batch:
    noise = torch.randn(latents.shape, generator=generator)
    return Batch(latents, torch.stack(list(map(embed, captions))), None, noise, (1000 * u).long())


def make_clip(footage: Sequence[Tensor], concept: str, index: int, is_held_out: bool = False) -> tuple[Tensor, str]:
    """A video and its caption, of one of `CONCEPTS` or for "pretraining"."""
    generator = keyed_generator(concept, index, is_held_out)
    motion = "swing" if concept == "motion" else list(PANS)[index % len(PANS)]
    video = film(make_scene(footage, is_held_out, generator), motion, generator)
    return (stylise(video), f"{motion} zxq") if concept == "look" else (video, motion)


@torch.no_grad()
def _muon_step(momenta: dict[Tensor, Tensor], lr: float) -> None:
    """Step each matrix along its orthogonalised momentum. torch's Muon takes 1 s for that on a CPU without bf16."""
    for p, momentum in momenta.items():
        assert p.grad is not None
        x = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95)
        x = (x.T if len(x) > x.shape[1] else x) / x.norm().clamp(min=1e-12)
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
        p -= lr * (0.2 * max(p.shape) ** 0.5 * (x if x.shape == p.shape else x.T) + 0.01 * p)


def pretrain(folder: Path, footage: Sequence[Tensor], clips: int, steps: int) -> None:
    """Write the encoder and the transformer. After an interruption it goes on from the last hundredth step."""
    from diffusers import CogVideoXTransformer3DModel

    encoder = fit_encoder([make_clip(footage, "pretraining", index)[0] for index in range(min(clips, 100))])
    videos = (make_clip(footage, "pretraining", index) for index in range(clips))
    latents, captions = zip(*((encode(video, encoder), caption) for video, caption in videos))
    torch.manual_seed(0)
    base, state = open_base(folder), folder / "pretraining.pt"
    model = CogVideoXTransformer3DModel(**base.transformer)
    tune_blocks(model, ["none"] * BLOCKS)
    momenta = {p: torch.zeros_like(p) for p in model.transformer_blocks.parameters() if p.ndim == 2}
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in momenta], betas=(0.9, 0.95), weight_decay=0)
    first, lr_at = 0, make_schedule("linear", 3e-3, steps, steps // 50)
    if state.exists():
        first, weights, moments, saved = torch.load(state)
        model.load_state_dict(weights)
        adam.load_state_dict(moments)
        momenta = dict(zip(momenta, saved))
    with progress("pretraining", steps - first) as bar:
        for step in range(first, steps):
            generator = keyed_generator("pretraining step", step)
            chosen = torch.randint(clips, (4,), generator=generator).tolist()
            clean, u = torch.stack([latents[i] for i in chosen]), draw_uniforms(4, generator)
            batch = make_batch(clean, [captions[i] for i in chosen], u, generator)
            inputs, target = make_inputs(base, batch, CPU, torch.float32)
            with autocast(CPU, DTYPE):
                prediction = model(**inputs).sample
            F.mse_loss(prediction.float(), target).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            _muon_step(momenta, lr_at(step))
            set_lr(adam, lr_at(step))
            adam.step()
            model.zero_grad()
            if step % 100 == 99:
                with atomic_file(state) as partial:
                    torch.save([step + 1, model.state_dict(), adam.state_dict(), list(momenta.values())], partial)
            bar.update()
    model.save_pretrained(folder / "transformer")
    with atomic_file(folder / "encoder.pt") as partial:  # last, since it marks the base as finished
        torch.save(encoder, partial)
    state.unlink(missing_ok=True)


@torch.no_grad()
def sample(base: Base, model: Transformer, captions: Sequence[str], steps: int = 15) -> Tensor:
    """Denoise full-length latents with the stock scheduler, without guidance."""
    from diffusers import CogVideoXDDIMScheduler

    scheduler = CogVideoXDDIMScheduler.from_config(base.scheduler)
    scheduler.set_timesteps(steps)
    zeros = torch.zeros(len(captions), *latent_shape(base, SHAPE))
    batch = make_batch(zeros, captions, torch.zeros(len(captions)), keyed_generator("samples"))
    latents, inputs = batch.noise, make_inputs(base, batch, CPU, DTYPE)[0]
    for timestep in scheduler.timesteps:
        v = model(**inputs | {"hidden_states": latents.to(DTYPE), "timestep": timestep.expand(len(captions))}).sample
        latents = scheduler.step(v.float(), timestep, latents).prev_sample.float()
    return latents
