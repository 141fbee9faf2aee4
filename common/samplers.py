"""Draw the timesteps, or noise levels, to train on. Imports no sibling, so it can be copied alone.

A noisy latent is sqrt(alpha) * clean + sqrt(1 - alpha) * noise, with the timestep's alpha from `alphas_cumprod`.
Its noise level is sigma = sqrt((1 - alpha) / alpha), the ratio of noise to signal. At a high sigma the model learns
layout and motion, and at a low sigma fine detail. So a density over sigma chooses where training spends its steps.

A draw has three parts:

1. `draw_uniforms` gives one u in [0, 1) for each clip.
2. A density turns u into a sigma. Most are an inverse CDF: u = 0.5 gives the median, and u = 0.9 the sigma that
   90% of draws lie below. The densities draw nothing themselves, so evenly spread u's cover any of them evenly.
3. `timesteps_from_uniforms` picks the timestep whose sigma is nearest.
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
    seed = int.from_bytes(digest[:8], "little")
    return torch.Generator().manual_seed(seed)


def draw_uniforms(count: int, generator: torch.Generator, stratified: bool = True) -> Tensor:
    """Draw `count` float64 numbers from [0, 1).

    Stratified, exactly one falls in each of `count` equal parts, in random order. Every batch then has both low and
    high noise levels, so the loss varies less between steps.
    """
    u = torch.rand(count, generator=generator, dtype=torch.float64)
    if not stratified:
        return u
    strata = torch.randperm(count, generator=generator)
    return (strata + u) / count


def timesteps_from_uniforms(
    u: Tensor,
    alphas_cumprod: Tensor,
    name: str = "uniform",
    options: Mapping[str, float] | None = None,
    image_d: int = 480,
) -> Tensor:
    """Return the timestep for each u: spread evenly, or the nearest in log sigma to what the named density gives."""
    options = options or {}
    accepted = _option_names(name)
    _check_options(name, options, accepted)
    if name == "uniform":
        timestep_count = len(alphas_cumprod)
        return (u * timestep_count).long().clamp(max=timestep_count - 1)

    alphas = alphas_cumprod[alphas_cumprod > 0].double()  # the last timestep is pure noise: its sigma is infinite
    sigmas = ((1 - alphas) / alphas).sqrt()
    defaults = {"min_value": sigmas[0].item(), "max_value": sigmas[-1].item(), "image_d": image_d}
    arguments = {key: value for key, value in defaults.items() if key in accepted}
    arguments.update(options)
    if arguments.get("min_value", 0) >= arguments.get("max_value", math.inf):
        raise ValueError("the sampler's min_value must be below its max_value")

    drawn_sigmas = DENSITIES[name](u.double(), **arguments)
    boundaries = (sigmas[:-1] * sigmas[1:]).sqrt()  # halfway between neighbouring timesteps, in log sigma
    return torch.bucketize(drawn_sigmas, boundaries)


def log_normal(u: Tensor, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    """Return sigmas whose logarithm is normal, with mean `loc` and standard deviation `scale` (Karras et al. 2022)."""
    z = torch.special.ndtri(u)  # the standard normal's inverse CDF
    return (loc + scale * z).exp()


def log_logistic(u: Tensor, min_value: float, max_value: float, loc: float = 0.0, scale: float = 1.0) -> Tensor:
    """Return sigmas whose logarithm is logistic, within the limits. This has heavier tails than `log_normal`."""
    # The logistic's CDF is the sigmoid, and its inverse the logit. Squeezing u between the limits' CDFs cuts the tails.
    log_limits = u.new_tensor([min_value, max_value]).log()
    min_cdf, max_cdf = ((log_limits - loc) / scale).sigmoid()
    cdf = min_cdf + u * (max_cdf - min_cdf)
    return (loc + scale * cdf.logit()).exp()


def log_uniform(u: Tensor, min_value: float, max_value: float) -> Tensor:
    """Return sigmas whose logarithm is uniform between the limits: every doubling of sigma gets as many draws."""
    return min_value * (max_value / min_value) ** u


def v_diffusion(u: Tensor, min_value: float, max_value: float, sigma_data: float = 1.0) -> Tensor:
    """Return the sigmas of a cosine schedule, within the limits.

    Write a noisy latent as cos(angle) * clean + sin(angle) * noise. The angle is uniform, and sigma is its tangent
    times `sigma_data`, the standard deviation of the clean data.
    """
    min_angle = math.atan(min_value / sigma_data)
    max_angle = math.atan(max_value / sigma_data)
    angle = min_angle + u * (max_angle - min_angle)
    return sigma_data * angle.tan()


def cosine_interpolated(
    u: Tensor,
    min_value: float,
    max_value: float,
    image_d: float,
    noise_d_low: float = 32,
    noise_d_high: float | None = None,
    sigma_data: float = 1.0,
) -> Tensor:
    """Return the sigmas of simple diffusion (Hoogeboom et al. 2023). Unlike the other densities', they fall as u rises.

    Noise averages out over neighbouring pixels, so a larger picture needs more noise to hide as much. A cosine schedule
    that suits a side of `noise_d` is shifted by `image_d / noise_d` to suit a side of `image_d`. This blends two such
    schedules in log sigma: `noise_d_low`'s counts most at high noise, and `noise_d_high`'s at low noise.
    """
    noise_d_high = noise_d_high or image_d
    for_low_d = v_diffusion(1 - u, min_value, max_value, sigma_data * image_d / noise_d_low)
    for_high_d = v_diffusion(1 - u, min_value, max_value, sigma_data * image_d / noise_d_high)
    return for_low_d ** (1 - u) * for_high_d**u


def split_log_normal(u: Tensor, loc: float = 0.0, scale_1: float = 1.0, scale_2: float = 1.0) -> Tensor:
    """Return sigmas whose logarithm is two half normals that meet at `loc`: `scale_1` wide below, `scale_2` above."""
    share_below = scale_1 / (scale_1 + scale_2)
    below = scale_1 * torch.special.ndtri(u / (2 * share_below))
    above = -scale_2 * torch.special.ndtri((1 - u) / (2 * (1 - share_below)))
    return (loc + torch.where(u < share_below, below, above)).exp()


DENSITIES: dict[str, Callable[..., Tensor]] = {
    "log_normal": log_normal,
    "log_logistic": log_logistic,
    "log_uniform": log_uniform,
    "v_diffusion": v_diffusion,
    "cosine_interpolated": cosine_interpolated,
    "split_log_normal": split_log_normal,
}


def _option_names(name: str) -> list[str]:
    """List the options that a sampler takes, which are its density's parameters after `u`."""
    if name in DENSITIES:
        return list(inspect.signature(DENSITIES[name]).parameters)[1:]
    if name == "uniform":
        return []
    raise ValueError(f"unknown timestep sampler {name!r}: choose from uniform, {', '.join(DENSITIES)}")


def _check_options(name: str, options: Mapping[str, float], accepted: list[str]) -> None:
    for key, value in options.items():
        if key not in accepted:
            raise ValueError(f"the {name} sampler has no option {key!r}; it takes {accepted or 'none'}")
        must_be_positive = key != "loc"
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not is_number or (must_be_positive and value <= 0):
            kind = "positive number" if must_be_positive else "number"
            raise ValueError(f"the sampler's {key} must be a {kind}: {value!r}")
