"""Draw the timesteps, or noise levels, to train on. Imports no sibling, so it can be copied alone.

Each density is an inverse CDF: it turns a uniform u into a sigma, the ratio of noise to signal.
"""

import hashlib
import inspect
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor


def keyed_generator(*key: object) -> torch.Generator:
    """Make a generator that depends on the key alone. It is on the CPU, so every device gets the same draws."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def draw_uniforms(count: int, generator: torch.Generator, stratified: bool = True) -> Tensor:
    """`count` float64 draws from [0, 1). Stratified: exactly one in each of `count` equal parts, in random order."""
    u = torch.rand(count, generator=generator, dtype=torch.float64)
    return (torch.randperm(count, generator=generator) + u) / count if stratified else u


def log_normal(u: Tensor, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    return (loc + scale * torch.special.ndtri(u)).exp()


def log_logistic(u: Tensor, min_value: float, max_value: float, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    low, high = ((u.new_tensor([min_value, max_value]).log() - loc) / scale).sigmoid()
    return (loc + scale * (low + u * (high - low)).logit()).exp()


def log_uniform(u: Tensor, min_value: float, max_value: float) -> Tensor:
    return min_value * (max_value / min_value) ** u


def v_diffusion(u: Tensor, min_value: float, max_value: float, sigma_data: float = 1.0) -> Tensor:
    low, high = math.atan(min_value / sigma_data), math.atan(max_value / sigma_data)
    return sigma_data * (low + u * (high - low)).tan()


def cosine_interpolated(
    u: Tensor,
    min_value: float,
    max_value: float,
    image_d: float,
    noise_d_low: float = 32,
    noise_d_high: float | None = None,
    sigma_data: float = 1.0,
) -> Tensor:
    """From simple diffusion (Hoogeboom et al. 2023). Unlike the others, it falls as u rises."""
    low, high = (
        v_diffusion(1 - u, min_value, max_value, sigma_data * image_d / d)
        for d in (noise_d_low, noise_d_high or image_d)
    )
    return low ** (1 - u) * high**u


def split_log_normal(u: Tensor, loc: float = 0.0, scale_1: float = 1.0, scale_2: float = 1.0) -> Tensor:
    left = scale_1 / (scale_1 + scale_2)  # the share of the mass below loc
    below = scale_1 * torch.special.ndtri(u / (2 * left))
    above = -scale_2 * torch.special.ndtri((1 - u) / (2 * (1 - left)))
    return (loc + torch.where(u < left, below, above)).exp()


_DENSITIES = (log_normal, log_logistic, log_uniform, v_diffusion, cosine_interpolated, split_log_normal)
DENSITIES: dict[str, Callable[..., Tensor]] = {density.__name__: density for density in _DENSITIES}


def timesteps_from_uniforms(
    u: Tensor,
    alphas_cumprod: Tensor,
    name: str = "uniform",
    options: Mapping[str, float] | None = None,
    image_d: int = 480,
) -> Tensor:
    """The timestep for each u: spread evenly, or the nearest in log sigma to what the density gives."""
    if name != "uniform" and name not in DENSITIES:
        raise ValueError(f"unknown timestep sampler {name!r}: choose from uniform, {', '.join(DENSITIES)}")
    accepted = list(inspect.signature(DENSITIES[name]).parameters)[1:] if name in DENSITIES else []
    for key, value in (options or {}).items():
        if key not in accepted:
            raise ValueError(f"the {name} sampler has no option {key!r}; it takes {accepted or 'none'}")
        if not isinstance(value, int | float) or not math.isfinite(value) or (value <= 0 and key != "loc"):
            raise ValueError(f"the sampler's {key} must be a {'' if key == 'loc' else 'positive '}number: {value!r}")
    if name == "uniform":
        return (u * len(alphas_cumprod)).long().clamp(max=len(alphas_cumprod) - 1)

    alphas = alphas_cumprod[alphas_cumprod > 0].double()  # the last timestep is pure noise: its sigma is infinite
    sigmas = ((1 - alphas) / alphas).sqrt()
    defaults = {"min_value": sigmas[0].item(), "max_value": sigmas[-1].item(), "image_d": image_d}
    arguments = {key: value for key, value in defaults.items() if key in accepted} | dict(options or {})
    if arguments.get("min_value", 0) >= arguments.get("max_value", math.inf):
        raise ValueError("the sampler's min_value must be below its max_value")
    boundaries = (sigmas[:-1] * sigmas[1:]).sqrt()
    return torch.bucketize(DENSITIES[name](u.double(), **arguments), boundaries)
