"""Measure how far each way of sampling ends from the exact solution of the model's own equation, with full guidance."""

from typing import NamedTuple

import torch
from torch import Tensor

from trainer import Batch, Setup, Transformer, denoise
from trainer.model.solvers import guided_steps


class Way(NamedTuple):
    """The flags of one way to sample."""

    solver: str
    steps: int
    guidance_share: float = 1.0

    @property
    def passes(self) -> int:
        return self.steps + guided_steps(self.steps, self.guidance_share)


STOCK = Way("stock", 50)
MULTISTEP = Way("multistep", 20)
WAYS = (STOCK, Way("stock", 20), MULTISTEP, Way("multistep", 20, 0.8), Way("multistep", 20, 0.5))


@torch.no_grad()
def solver_distances(
    setup: Setup, model: Transformer, batch: Batch, negative: Tensor, exact_steps: int
) -> dict[Way, float]:
    """Return each way's distance in latents, as a share of the exact solution's size and a mean over the batch.

    Both solvers tend to the same solution. The multistep one gets there sooner, so `exact_steps` of it stand for that.
    """

    def sample(way: Way) -> Tensor:
        latents = denoise(
            setup,
            model,
            batch,
            negative=negative,
            steps=way.steps,
            solver=way.solver,
            guidance_share=way.guidance_share,
        )
        return latents.flatten(1)

    exact = sample(Way("multistep", exact_steps))
    return {way: ((sample(way) - exact).norm(dim=1) / exact.norm(dim=1)).mean().item() for way in WAYS}


def distance_table(distances: dict[Way, float]) -> str:
    """Write the distances as Markdown."""
    lines = ["| Solver | Steps | Guidance share | Passes | Distance |", "|---|---|---|---|---|"]
    for way, distance in distances.items():
        lines.append(f"| {way.solver} | {way.steps} | {way.guidance_share:g} | {way.passes} | {distance:.1%} |")
    return "\n".join(lines)
