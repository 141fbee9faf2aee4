"""The five published checkpoints' configs, for benchmarks and test models. Training reads a model's own."""

from typing import Any

KINDS = ("2b", "5b", "5b-I2V", "1.5-5B", "1.5-5B-I2V")


def published_configs(kind: str) -> dict[str, dict[str, Any]]:
    """Constructor arguments by part, where they differ from diffusers' defaults (which are 2b's)."""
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
