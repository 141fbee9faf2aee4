"""Other people's weights are read rightly, or refused with the true reason."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import error, weights
from safetensors.torch import load_file, save_file

import export
from trainer.errors import UserError
from trainer.model.adapter_files import read_adapter
from trainer.model.finding import open_base
from trainer.model.loading import empty_transformer

TEXT_LENGTH = 32
LAYER = "transformer_blocks.0.attn1.to_k"
DOWN, UP = torch.randn(4, 192), torch.randn(192, 4)


@pytest.fixture
def read(model):
    modules = [name for name, _ in empty_transformer(open_base(str(model()))).named_modules()]
    return lambda path: {name: up @ down for name, (down, up) in read_adapter(path, modules).items()}


def peft_file(path, **config):
    save_file({f"base_model.model.{LAYER}.lora_A.weight": DOWN, f"base_model.model.{LAYER}.lora_B.weight": UP}, path)
    path.with_name("adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 16} | config))
    return path


def changed_base(model, tmp_path, change, part="transformer"):
    folder = shutil.copytree(model(), tmp_path / "base")
    path = next(folder.glob(f"{part}/*.safetensors"))
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    "config, name",
    [
        ({"init_lora_weights": "pissa"}, "PiSSA"),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA"),
        ({"init_lora_weights": "olora"}, "OLoRA"),
        ({"init_lora_weights": "lora_ga"}, "LoRA-GA"),
        ({"layer_replication": [[0, 1], [0, 2]]}, "layer_replication"),
    ],
)
def test_a_method_that_is_no_plain_lora_is_refused_by_name(config, name, read, tmp_path):
    with pytest.raises(UserError, match=name):
        read(peft_file(tmp_path / "adapter_model.safetensors", **config))


@pytest.mark.parametrize("rank, strength", [(4, 4), (8, 1)], ids=["its own", "another adapter's"])
def test_a_renamed_peft_file_takes_the_strength_of_its_config(rank, strength, read, tmp_path):
    found = read(peft_file(tmp_path / "mine.safetensors", r=rank, init_lora_weights="gaussian"))
    torch.testing.assert_close(found[LAYER], strength * UP @ DOWN)


@pytest.mark.parametrize(
    "key",
    [
        f"transformer.base_model.model.{LAYER}.lora_A.weight",
        "lora_transformer_blocks_0_attn1_to_k.lora_down.weight",
        "lora_transformer_transformer_blocks_0_attn1_to_k.lora_down.weight",
        f"model.diffusion_model.{LAYER}.lora_A.style.weight",
        "model.diffusion_model.blocks.0.k.lora_A.weight",
    ],
)
def test_a_layer_is_found_by_its_path_whatever_comes_before(key, read, tmp_path):
    save_file({key: DOWN, key.replace("_A", "_B").replace("_down", "_up"): UP}, tmp_path / "a.safetensors")
    torch.testing.assert_close(read(tmp_path / "a.safetensors"), {LAYER: UP @ DOWN})


def test_two_models_adapters_in_one_file_are_refused(read, tmp_path):
    sides = {"A": DOWN, "B": UP}
    tensors = {f"{model}.{LAYER}.lora_{s}.weight": t.clone() for model in ("a", "b") for s, t in sides.items()}
    save_file(tensors, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match="more than one"):
        read(tmp_path / "a.safetensors")


@pytest.mark.parametrize("part", ["transformer", "text_encoder", "vae"])
def test_a_tensor_that_the_model_has_no_place_for_is_an_error(part, model, train, tmp_path):
    base = changed_base(model, tmp_path, lambda tensors: tensors | {"layer.scale_weight": torch.ones(())}, part)
    with pytest.raises(UserError, match=f"{part} holds layer.scale_weight"):
        train(f"--pretrained_model_name_or_path {base}")
    if part == "transformer":
        flags = ["--lora", peft_file(tmp_path / "a.safetensors"), "--merge", "--output_dir", tmp_path / "merged"]
        with pytest.raises(UserError, match="scale_weight"):
            export.main([*flags, "--pretrained_model_name_or_path", base])


def test_a_base_that_bitsandbytes_has_quantised_is_called_so(model, train, tmp_path):
    path = shutil.copytree(model(), tmp_path / "base") / "transformer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": {"load_in_4bit": True}}))
    with pytest.raises(UserError, match="quantised.*--base_precision"):
        train(f"--pretrained_model_name_or_path {tmp_path}/base")


def test_a_base_in_plain_fp8_trains_and_is_merged_in_16_bits(model, train, tmp_path):
    base = changed_base(model, tmp_path, lambda tensors: {n: t.to(torch.float8_e4m3fn) for n, t in tensors.items()})
    out = train(f"--pretrained_model_name_or_path {base} --base_precision int8")
    export.main(["--lora", out, "--lora_scale", 64, "--merge", "--output_dir", tmp_path / "merged"])
    learned = (
        64 * weights(out)[f"transformer.{LAYER}.lora_B.weight"] @ weights(out)[f"transformer.{LAYER}.lora_A.weight"]
    )
    expected = weights(base)[f"{LAYER}.weight"].float() + learned
    assert torch.equal(weights(tmp_path / "merged")[f"{LAYER}.weight"], expected.bfloat16())


def test_ranks_that_only_fill_up_a_combined_adapter_learn(train, tmp_path):
    sources = [train("--target_modules to_q to_k"), train("--target_modules to_q")]
    export.main(["--lora", *sources, "--output_dir", tmp_path / "both"])
    learned = weights(train(f"--init_lora {tmp_path}/both --rank 8"))
    assert learned[f"transformer.{LAYER}.lora_B.weight"].any(dim=0).all()


def test_another_trainers_checkpoint_is_called_so_and_the_advice_works(train, tmp_path):
    theirs = tmp_path / "theirs/checkpoint-500"
    theirs.mkdir(parents=True)
    save_file(weights(train()), theirs / "pytorch_lora_weights.safetensors")
    (theirs / "optimizer.bin").touch()
    with pytest.raises(UserError, match="another trainer's") as refusal:
        train("--resume_from_checkpoint latest", out=theirs.parent)
    advice = re.search(r"--init_lora [^\s,]+", str(refusal.value))[0]
    assert error(weights(train(f"{advice} --learning_rate 1e-30")), weights(theirs)) < 1e-6


@pytest.mark.parametrize("kind", ["2b", "5b", "5b-I2V"])
def test_comfyuis_own_format_is_refused_where_its_loader_is_wrong(kind, train, tmp_path):
    with pytest.raises(UserError, match="wrong positions"):
        train("--lora_formats comfyui", kind)
    out = train("", kind)
    for source in (["--lora", out], ["--checkpoint", out / "checkpoint-2"]):
        with pytest.raises(UserError, match="wrong positions"):
            export.main([*source, "--lora_formats", "comfyui", "--output_dir", tmp_path / "exported"])


@pytest.mark.parametrize("name", ["diffusion_pytorch_model.safetensors", "config.json"])
def test_a_file_that_may_not_be_read_gives_the_systems_reason(name, train, monkeypatch):
    def refuse(path, *args, real=Path.open, **kwargs):  # root may read any file
        if (path.parent.name, path.name) == ("transformer", name):
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, *args, **kwargs)

    train("--cache_only")
    monkeypatch.setattr(Path, "open", refuse)
    with pytest.raises(UserError, match="Permission denied$"):
        train()
