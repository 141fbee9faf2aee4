"""The demo's solvers: how far each ends from the exact solution, on a model that was really trained."""

from pathlib import Path

import torch

import trainer
from tools.demo.parts import TEXT_LENGTH
from tools.demo.recipes import CASES
from tools.solver_distances import MULTISTEP, STOCK, distance_table, solver_distances
from tools.tiny import TINY_SHAPE
from trainer.model.cogvideox import latent_shape


def compare_solvers(folder: Path) -> list[str]:
    """Print the solvers' distances with guidance. Return a fault unless 20 multistep steps are as near as 50 stock."""
    from diffusers import CogVideoXPipeline

    pipeline = CogVideoXPipeline.from_pretrained(folder)
    prompts = 3 * [f"a {colour} square moving {direction}" for colour, direction in CASES]
    with torch.no_grad():
        text, negative = pipeline.encode_prompt(prompts, max_sequence_length=TEXT_LENGTH)

    args, base = trainer.read_settings(["--pretrained_model_name_or_path", str(folder)], sharded=False)
    setup = trainer.Setup(args, base, torch.device("cpu"), torch.float32)
    noise = torch.randn(len(prompts), *latent_shape(base, TINY_SHAPE), generator=torch.Generator().manual_seed(0))
    batch = trainer.Batch(latents=noise, text=text, image=None, noise=noise, timesteps=torch.zeros(len(prompts)))
    distances = solver_distances(setup, pipeline.transformer, batch, negative, exact_steps=200)
    print(distance_table(distances))
    return [] if distances[MULTISTEP] <= distances[STOCK] else ["the multistep solver"]
