"""The schedulers that take a video from noise to its clean latents, by --solver. Both are diffusers'."""

import math

import torch
from torch import Tensor

from ..errors import UserError
from ..library_types import Scheduler
from .cogvideox import Base

SOLVERS = ("stock", "multistep")


def make_scheduler(base: Base, solver: str) -> Scheduler:
    """Return the model's own scheduler, or a deterministic one of second order for the same noise table."""
    if solver not in SOLVERS:
        raise UserError(f"there is no solver {solver!r}: choose from {', '.join(SOLVERS)}")
    return _stock_scheduler(base) if solver == "stock" else _multistep_scheduler(base)


def guided_steps(steps: int, share: float) -> int:
    """Count the first steps that are guided. Guidance doubles a step's work, and matters most at the noisy end."""
    return round(share * steps)


def _stock_scheduler(base: Base) -> Scheduler:
    import diffusers

    is_dpm = base.scheduler.get("_class_name") == "CogVideoXDPMScheduler"
    stock = diffusers.CogVideoXDPMScheduler if is_dpm else diffusers.CogVideoXDDIMScheduler

    class Exact(stock):  # type: ignore[valid-type,misc]
        def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
            """Set exactly this many timesteps, of which the last ends at the clean video.

            For some counts, the stock schedule has a step too many, or ends before all the noise is gone.
            """
            super().set_timesteps(num_inference_steps, device)
            self.timesteps: Tensor = self.timesteps[:num_inference_steps]
            if self.config.timestep_spacing == "trailing":
                # A step goes down by total // count, and reaches the clean video only if that takes it below 0.
                self.timesteps[-1] = self.config.num_train_timesteps // num_inference_steps - 1

    return Exact.from_config(base.scheduler)


def _multistep_scheduler(base: Base) -> Scheduler:
    """Return DPM-Solver++ (2M), which also uses the step before to see how the prediction is changing."""
    from diffusers import DPMSolverMultistepScheduler

    class Multistep(DPMSolverMultistepScheduler):
        def set_timesteps(self, num_inference_steps: int, device: torch.device | None = None) -> None:
            timesteps = _dense_at_both_ends(num_inference_steps, self.config.num_train_timesteps)
            super().set_timesteps(device=device, timesteps=timesteps)

    # This scheduler does not know 2b's shift of the noise table, so it gets the finished table as betas.
    alphas_cumprod = base.alphas_cumprod
    before = torch.cat([alphas_cumprod.new_ones(1), alphas_cumprod[:-1]])
    return Multistep(
        num_train_timesteps=len(alphas_cumprod),
        trained_betas=(1 - alphas_cumprod / before).tolist(),
        rescale_betas_zero_snr=bool(alphas_cumprod[-1] == 0),  # it then takes that 0 as 2^-24, which it can divide by
        prediction_type="v_prediction",
    )


def _dense_at_both_ends(steps: int, total: int) -> list[int]:
    """Return falling timesteps from pure noise on, which lie closest together at the start and at the end.

    A video's layout is settled in the first few timesteps, and its fine detail in the last few. With even spacing,
    those two ends make most of the error, which a solver of higher order does not shrink.
    """
    timesteps = []
    for index in range(steps):
        share = (1 + math.cos(math.pi * index / steps)) / 2
        steps_left = steps - 1 - index  # each needs a timestep of its own below this one
        timesteps.append(steps_left + round(share * (total - steps)))
    return timesteps
