"""What diffusers' CogVideoX classes would say of a config, without importing them.

That import takes twice as long as torch's, and checking clips or converting an adapter needs no more of it than this.
tests/model/test_stock.py holds all of it to diffusers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Every argument of each class, with its default. These are 2b's values.
TRANSFORMER_DEFAULTS: dict[str, Any] = {
    "num_attention_heads": 30,
    "attention_head_dim": 64,
    "in_channels": 16,
    "out_channels": 16,
    "flip_sin_to_cos": True,
    "freq_shift": 0,
    "time_embed_dim": 512,
    "ofs_embed_dim": None,
    "text_embed_dim": 4096,
    "num_layers": 30,
    "dropout": 0.0,
    "attention_bias": True,
    "sample_width": 90,
    "sample_height": 60,
    "sample_frames": 49,
    "patch_size": 2,
    "patch_size_t": None,
    "temporal_compression_ratio": 4,
    "max_text_seq_length": 226,
    "activation_fn": "gelu-approximate",
    "timestep_activation_fn": "silu",
    "norm_elementwise_affine": True,
    "norm_eps": 1e-5,
    "spatial_interpolation_scale": 1.875,
    "temporal_interpolation_scale": 1.0,
    "use_rotary_positional_embeddings": False,
    "use_learned_positional_embeddings": False,
    "patch_bias": True,
}
VAE_DEFAULTS: dict[str, Any] = {
    "in_channels": 3,
    "out_channels": 3,
    "down_block_types": 4 * ("CogVideoXDownBlock3D",),
    "up_block_types": 4 * ("CogVideoXUpBlock3D",),
    "block_out_channels": (128, 256, 256, 512),
    "latent_channels": 16,
    "layers_per_block": 3,
    "act_fn": "silu",
    "norm_eps": 1e-6,
    "norm_num_groups": 32,
    "temporal_compression_ratio": 4,
    "sample_height": 480,
    "sample_width": 720,
    "scaling_factor": 1.15258426,
    "shift_factor": None,
    "latents_mean": None,
    "latents_std": None,
    "force_upcast": True,
    "use_quant_conv": False,
    "use_post_quant_conv": False,
    "invert_scale_latents": False,
}
# Only the arguments that training depends on.
SCHEDULER_DEFAULTS: dict[str, Any] = {
    "num_train_timesteps": 1000,
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
    "trained_betas": None,
    "prediction_type": "epsilon",
    "rescale_betas_zero_snr": False,
    "snr_shift_scale": 3.0,
}


class LinearSize(NamedTuple):
    """The two widths of a linear layer, named as nn.Linear names them."""

    in_features: int
    out_features: int


def with_defaults(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a class: the config's value, or the default. Older configs lack the newer keys."""
    return {name: config.get(name, default) for name, default in defaults.items()}


def noise_table(scheduler: Mapping[str, Any]) -> Tensor:
    """Return alpha_bar, the signal's share at each timestep, in float64 and equal to the stock scheduler's."""
    config = with_defaults(scheduler, SCHEDULER_DEFAULTS)
    if config["beta_schedule"] != "scaled_linear" or config["trained_betas"] is not None:  # no published model's
        from diffusers import CogVideoXDDIMScheduler

        return CogVideoXDDIMScheduler.from_config(dict(scheduler)).alphas_cumprod.double()

    first_root = config["beta_start"] ** 0.5
    last_root = config["beta_end"] ** 0.5
    betas = torch.linspace(first_root, last_root, config["num_train_timesteps"], dtype=torch.float64) ** 2
    alpha_bar = torch.cumprod(1 - betas, dim=0)
    shift = config["snr_shift_scale"]
    alpha_bar = alpha_bar / (shift + (1 - shift) * alpha_bar)  # divides the signal-to-noise ratio by the shift
    if not config["rescale_betas_zero_snr"]:
        return alpha_bar

    # Stretch the signal's scale, so that it starts where it did and ends in pure noise.
    signal = alpha_bar.sqrt()
    stretch = signal[0] / (signal[0] - signal[-1])
    return ((signal - signal[-1]) * stretch) ** 2


def linear_layers(config: Mapping[str, Any]) -> dict[str, LinearSize]:
    """Return the size of each linear layer of the stock transformer, by name and in the model's order."""
    width = config["num_attention_heads"] * config["attention_head_dim"]
    time_width = config["time_embed_dim"]
    values_per_channel = config["patch_size"] ** 2 * (config["patch_size_t"] or 1)  # in one token
    is_gated = config["activation_fn"] in ("geglu", "swiglu")  # such a layer makes its gate too

    layers = {}
    if config["patch_size_t"]:  # before 1.5 it is a convolution
        layers["patch_embed.proj"] = LinearSize(config["in_channels"] * values_per_channel, width)
    layers["patch_embed.text_proj"] = LinearSize(config["text_embed_dim"], width)
    layers["time_embedding.linear_1"] = LinearSize(width, time_width)
    layers["time_embedding.linear_2"] = LinearSize(time_width, time_width)
    if ofs_width := config["ofs_embed_dim"]:
        layers["ofs_embedding.linear_1"] = LinearSize(ofs_width, ofs_width)
        layers["ofs_embedding.linear_2"] = LinearSize(ofs_width, ofs_width)

    modulation = LinearSize(time_width, 6 * width)  # a shift, a scale and a gate, for the video and for the text
    block = {
        "norm1.linear": modulation,
        "attn1.to_q": LinearSize(width, width),
        "attn1.to_k": LinearSize(width, width),
        "attn1.to_v": LinearSize(width, width),
        "attn1.to_out.0": LinearSize(width, width),
        "norm2.linear": modulation,
        "ff.net.0.proj": LinearSize(width, 8 * width if is_gated else 4 * width),
        "ff.net.2": LinearSize(4 * width, width),
    }
    for index in range(config["num_layers"]):
        for name, size in block.items():
            layers[f"transformer_blocks.{index}.{name}"] = size

    layers["norm_out.linear"] = LinearSize(time_width, 2 * width)
    layers["proj_out"] = LinearSize(width, config["out_channels"] * values_per_channel)
    return layers
