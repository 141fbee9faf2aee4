"""The adapters that other trainers write, each read at its true strength, or refused for its real reason."""

import pytest
import torch
from helpers import gradients, weights
from safetensors.torch import save_file

from benchmark import random_batch
from tools.tiny import TINY_SHAPE
from trainer import add_lora
from trainer.errors import UserError
from trainer.model.adapter_files import read_adapter
from trainer.model.finding import open_base
from trainer.model.loading import load_transformer

MODULE = "transformer_blocks.0.attn1.to_q"
FLAT = MODULE.replace(".", "_")


def pair(key, rank=4, sides="AB"):
    generator = torch.Generator().manual_seed(0)
    down, up = torch.randn(rank, 192, generator=generator), torch.randn(192, rank, generator=generator)
    return {f"{key}.lora_{sides[0]}.weight": down / 20, f"{key}.lora_{sides[1]}.weight": up / 20}


def effect(path):
    down, up = read_adapter(path, [MODULE])[MODULE]
    return up @ down


KOHYA = ("down", "up")
FILES = {
    "finetrainers": ("a.safetensors", pair(f"transformer.{MODULE}"), {"lora_config": '{"r":4,"lora_alpha":2}'}, 0.5),
    "VideoX-Fun": (
        "a.safetensors",
        pair(f"lora_unet__{FLAT}", 4, KOHYA) | {f"lora_unet__{FLAT}.alpha": torch.tensor(1)},
        {},
        0.25,
    ),
    "kohya's header": ("a.safetensors", pair(f"lora_unet_{FLAT}", 4, KOHYA), {"ss_network_alpha": "8.0"}, 2),
    "CogKit": ("adapter_model.safetensors", pair(MODULE, 128), {"format": "pt"}, 0.5),
    "compiled, no alpha": ("a.safetensors", pair(f"transformer._orig_mod.{MODULE}"), {}, 1),
    "torch's format": ("pytorch_lora_weights.bin", pair(f"transformer.{MODULE}"), {}, 1),
}


@pytest.mark.parametrize("trainer", FILES)
def test_strengths(trainer, tmp_path, capsys):
    name, tensors, header, strength = FILES[trainer]
    torch.save(tensors, tmp_path / name) if name.endswith(".bin") else save_file(tensors, tmp_path / name, header)
    down, up, *_ = tensors.values()
    torch.testing.assert_close(effect(tmp_path / name), strength * up @ down)
    assert ("records no alpha" in capsys.readouterr().err) == (strength == 1 or trainer == "CogKit")


@pytest.mark.parametrize("rslora", [False, True])
def test_pefts_mixed_ranks_and_alphas_start_a_run_and_are_scaled(rslora, model, train, tmp_path):
    from peft import LoraConfig, get_peft_model

    base = open_base(str(model()))
    patterns = {"rank_pattern": {"to_k": 2}, "alpha_pattern": {"1.attn1.to_q": 1}, "use_rslora": rslora}
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_k"], init_lora_weights=False, **patterns)
    theirs = get_peft_model(load_transformer(base, torch.float32), config)
    theirs.save_pretrained(tmp_path / "peft", safe_serialization=rslora)
    with pytest.raises(UserError, match="pass --rank 4"):
        train(f"--init_lora {tmp_path}/peft --rank 2")
    ours = weights(train(f"--init_lora {tmp_path}/peft --init_lora_scale 0.5 --learning_rate 1e-30"))
    adapted_layers = {
        name: layer for name, layer in theirs.base_model.model.named_modules() if hasattr(layer, "lora_A")
    }
    for name, layer in adapted_layers.items():
        down, up = (ours[f"transformer.{name}.lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(up @ down, 0.5 * layer.get_delta_weight("default"))
        assert down.abs().sum(dim=1).min() > 0  # the added rows can learn
    assert len(adapted_layers) == 4


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        (f"transformer.{MODULE}.lora_magnitude_vector", "is a DoRA"),
        ("lora_te_encoder_block_0_layer_0_SelfAttention_q.lora_down.weight", "text encoder"),
        (f"lora_unet_{FLAT}.lokr_w1", "LoKr"),
        ("transformer.blocks.0.self_attn.q.lora_A.weight", "not a LoRA for this model"),
    ],
)
def test_what_cannot_be_read_is_named(key, reason, tmp_path):
    save_file(pair(f"transformer.{MODULE}") | {key: torch.ones(2)}, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=reason):
        effect(tmp_path / "a.safetensors")


def test_one_call_adds_an_adapter_that_learns(model):
    base = open_base(str(model()))
    transformer = load_transformer(base)
    add_lora(transformer, 4, 4)
    found = gradients(base, transformer, random_batch(base, TINY_SHAPE))
    assert all(gradient.any() for name, gradient in found.items() if "lora_B" in name)
