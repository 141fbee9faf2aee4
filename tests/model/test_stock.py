"""What we say of a config without diffusers, against diffusers itself."""

import inspect

import diffusers
import pytest
import torch
from helpers import ROOT, python

from tools import tiny
from trainer.model import stock


def defaults_of(cls):
    _self, *parameters = inspect.signature(cls.__init__).parameters.values()
    return [(parameter.name, parameter.default) for parameter in parameters]


def test_the_defaults_are_diffusers():
    assert list(stock.TRANSFORMER_DEFAULTS.items()) == defaults_of(diffusers.CogVideoXTransformer3DModel)
    assert list(stock.VAE_DEFAULTS.items()) == defaults_of(diffusers.AutoencoderKLCogVideoX)
    assert stock.SCHEDULER_DEFAULTS.items() <= dict(defaults_of(diffusers.CogVideoXDDIMScheduler)).items()


@pytest.mark.parametrize(
    "config",
    [
        {},
        tiny.published_configs("2b")["scheduler"],
        tiny.published_configs("5b")["scheduler"],
        {"num_train_timesteps": 300, "beta_start": 1e-4, "beta_end": 0.02, "rescale_betas_zero_snr": True},
        {"beta_schedule": "linear"},
        {"trained_betas": [0.1, 0.2, 0.3]},
    ],
)
def test_the_noise_table_has_the_schedulers_bits(config):
    table = stock.noise_table(config)
    assert table.dtype == torch.float64
    assert torch.equal(table, diffusers.CogVideoXDDIMScheduler(**config).alphas_cumprod.double())


@pytest.mark.parametrize(
    "config",
    [
        *(tiny.published_configs(kind)["transformer"] for kind in tiny.KINDS),
        *({"activation_fn": name} for name in ("gelu", "geglu", "geglu-approximate", "swiglu", "linear-silu")),
        {"patch_size_t": 2, "in_channels": 33, "out_channels": 20, "time_embed_dim": 48, "ofs_embed_dim": 48},
    ],
)
def test_the_linear_layers_are_the_transformers(config):
    config = stock.with_defaults(config | {"num_layers": 2}, stock.TRANSFORMER_DEFAULTS)
    with torch.device("meta"):
        model = diffusers.CogVideoXTransformer3DModel(**config)
    linears = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)]
    expected = [(name, (layer.in_features, layer.out_features)) for name, layer in linears]
    assert list(stock.linear_layers(config).items()) == expected


def test_checking_data_and_converting_adapters_import_no_model_library(train, flags, tmp_path):
    run = train()
    check = flags(tmp_path / "check", f"--config {ROOT}/examples/lora-fast.yaml --check_data")
    code = f"""
import sys, export, train_cogvideox_lora
train_cogvideox_lora.main({check})
export.main(["--lora", {str(run)!r}, "--lora_formats", "kohya", "--output_dir", {str(tmp_path / "a")!r}])
export.main(["--checkpoint", {str(run / "checkpoint-2")!r}, "--output_dir", {str(tmp_path / "b")!r}])
print(sorted(sys.modules.keys() & {{"diffusers", "peft", "torchao", "bitsandbytes", "torch._dynamo"}}))
"""
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "[]"
