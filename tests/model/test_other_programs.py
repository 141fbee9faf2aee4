"""Files for ComfyUI, other trainers' adapters and flags, and what a model card must say."""

import os
import re

import pytest
import torch
from helpers import identical, weights
from safetensors.torch import load_file, save_file

import export
from common.checkpointing import read_weights, write_adapter
from trainer.errors import UserError
from trainer.files.weights import read_metadata
from trainer.settings.read import read_settings


def test_one_file_holds_what_the_shards_would(train, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.model.stacking._SHARD_SIZE", "1MB")
    adapter, full = train("--id_token zxq"), train(fsdp=True)
    export.main(["--lora", adapter, "--merge", "--output_dir", tmp_path / "shards"])
    assert len(list(tmp_path.glob("shards/transformer/*.safetensors"))) > 2
    cases = [("--lora", adapter, tmp_path / "shards"), ("--checkpoint", full / "checkpoint-2", full)]
    for flag, source, expected in cases:
        export.main([flag, source, "--single_file", "--output_dir", tmp_path / flag[2:]])
        (path,) = (tmp_path / flag[2:]).iterdir()
        assert identical(load_file(path), read_weights(expected / "transformer"))
    assert read_metadata(tmp_path / "lora/transformer.safetensors")["trigger"] == "zxq"
    with pytest.raises(UserError, match="suits only CogVideoX 1.5"):
        export.main(["--lora", adapter, "--single_file", "--lora_formats", "comfyui", "--output_dir", tmp_path / "no"])
    assert not (tmp_path / "no").exists()


def test_comfyui_gets_its_own_names_for_1_5_and_a_word_about_the_image_scale(train, tmp_path, capsys):
    run = train("--max_train_steps 1", "1.5-5B-I2V")
    for name, more in (
        ("ours", "--single_file"),
        ("theirs", "--single_file --lora_formats comfyui"),
        ("lora", "--lora_formats comfyui"),
    ):
        capsys.readouterr()
        export.main(["--lora", run, *more.split(), "--output_dir", tmp_path / name])
        assert re.search("warning: .*kijai.*--image_latent_scale 0.7", capsys.readouterr().err)
    ours, theirs = (load_file(tmp_path / name / "transformer.safetensors") for name in ("ours", "theirs"))
    pairs = {"time_embedding.linear_1": "time_embedding_linear_1", "ofs_embedding.linear_2": "ofs_embedding_linear_2"}
    inner = {"attn1.to_k": "k", "attn1.norm_q": "norm_q", "attn1.to_out.0": "attn_out", "norm1.linear": "norm1.linear"}
    inner |= {"ff.net.0.proj": "ff_proj", "ff.net.2": "ff_out"}
    pairs |= {f"transformer_blocks.1.{a}": f"blocks.1.{b}" for a, b in inner.items()} | {"proj_out": "proj_out"}
    assert len(ours) == len(theirs) and not [name for name in theirs if re.search(r"attn1|\.net\.|transformer", name)]
    assert all(torch.equal(ours[f"{a}.weight"], theirs[f"{b}.weight"]) for a, b in pairs.items())


def test_exports_get_the_umasks_mode_and_the_card_names_the_licence(train):
    before = os.umask(0o027)
    try:
        runs = [train("--lora_formats kohya --max_train_steps 1", "2b"), train("--max_train_steps 1", fsdp=True)]
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for run in runs for path in run.rglob("*.safetensors")} == {0o640}
    assert "license: apache-2.0" in (runs[0] / "README.md").read_text()
    assert "is under the [CogVideoX License]" in (runs[1] / "README.md").read_text()


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("layers", [["0.attn1.to_q", "1.ff.net.0.proj"], ["0.attn1.to_v", "1.attn1.to_v"]])
def test_init_lora_gives_its_rank_and_its_layers(layers, fsdp, flags, tmp_path):
    import train_cogvideox_lora
    import train_full_fsdp

    adapter = {
        f"transformer_blocks.{m}": (torch.randn(3, 192), torch.randn(768 if "ff" in m else 192, 3) / 99) for m in layers
    }
    write_adapter(tmp_path / "start", adapter)
    start, script = weights(tmp_path / "start"), train_full_fsdp if fsdp else train_cogvideox_lora
    more = f"--init_lora {tmp_path}/start --learning_rate 1e-7 --resume_from_checkpoint latest --lora_formats peft"
    script.main(flags(tmp_path / "out", more))
    (tmp_path / "start").rename(tmp_path / "gone")  # which a resumed run does not need
    script.main(flags(tmp_path / "out", f"{more} --max_train_steps 3"))
    torch.testing.assert_close(weights(tmp_path / "out"), start, atol=1e-5, rtol=0)


def test_an_adapter_of_the_sat_trainer_is_told_its_strength(model, tmp_path, capsys):
    tensors = {
        f"transformer_blocks.0.attn1.to_q.lora_{side}.weight": torch.ones(size)
        for side, size in (("A", (16, 192)), ("B", (192, 16)))
    }
    save_file(tensors, tmp_path / "orbit.safetensors")
    export.main(
        [
            "--pretrained_model_name_or_path",
            model(),
            "--lora",
            tmp_path / "orbit.safetensors",
            "--output_dir",
            tmp_path / "out",
        ]
    )
    assert "1 / rank, here 0.0625" in capsys.readouterr().err


def test_other_trainers_flags_are_told_their_twins(flags, tmp_path):
    twins = {"lr": "learning_rate", "network_dim": "rank", "network_alpha": "lora_alpha", "trigger_word": "id_token"}
    for theirs, ours in (twins | {"model_name": "pretrained_model_name_or_path"}).items():
        with pytest.raises(UserError, match=f"^unknown flag --{theirs}: here it is --{ours}"):
            read_settings(flags(tmp_path, f"--{theirs} 1"), sharded=False)
