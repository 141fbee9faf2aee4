"""Adapters stacked, compared, combined and baked, against the stock pipeline with set_adapters."""

import shutil

import diffusers
import pytest
import torch
from helpers import identical, weights
from safetensors.torch import load_file

import export
import sample
from common.checkpointing import LORA_FILES, save_tensors, write_adapter
from trainer.errors import UserError
from trainer.files.run_files import EXTRA_FILE
from trainer.files.video import read_frames, scan_video
from trainer.files.weights import read_metadata
from trainer.sampling import driver

TEXT_LENGTH = 226  # the stock pipelines' default
SCALES = [0.8, -0.5]


@pytest.fixture
def two(tmp_path):
    """Adapters of other ranks, on layers that partly overlap."""
    layers = {"a": {"0.attn1.to_q": 192, "1.attn1.to_v": 192}, "b": {"1.attn1.to_v": 192, "0.ff.net.2": 768}}
    for rank, (name, widths) in enumerate(layers.items(), 2):
        adapter = {
            f"transformer_blocks.{m}": (torch.randn(rank, w) / 9, torch.randn(192, rank)) for m, w in widths.items()
        }
        write_adapter(tmp_path / name, adapter, ["diffusers", "kohya"], notes={"trigger": name, "shape": "9x32x48"})
    return [tmp_path / "a", tmp_path / "b"]


def stock(model, adapters=(), scales=(), prompt="a b", **parts):
    pipeline = diffusers.CogVideoXPipeline.from_pretrained(model, **parts)
    for index, folder in enumerate(adapters):
        pipeline.load_lora_weights(folder, weight_name=LORA_FILES["diffusers"], adapter_name=f"n{index}")
    if adapters:
        pipeline.set_adapters([f"n{index}" for index in range(len(adapters))], list(scales))
    options = {"num_frames": 9, "num_inference_steps": 2, "output_type": "latent"}
    return pipeline(prompt, generator=torch.Generator().manual_seed(0), **options).frames


def sampled(monkeypatch, model, out, *flags):
    found, real = [], driver.decode
    monkeypatch.setattr(driver, "decode", lambda *args: found.append(args[1]) or real(*args))
    sample.main([*f"--pretrained_model_name_or_path {model} --num_inference_steps 2 --output {out}".split(), *flags])
    return found


def test_stacked_combined_and_baked_adapters_equal_set_adapters(two, model, tmp_path, monkeypatch):
    expected = stock(model(), two, SCALES)
    assert not torch.allclose(expected, stock(model(), two[:1], SCALES[:1]), atol=0.05)
    given = ["--lora", two[0], two[1] / "kohya.safetensors", "--lora_scale", *SCALES]
    found = sampled(monkeypatch, model(), tmp_path / "a.mp4", *given, "--prompt", "a b")

    given += ["--pretrained_model_name_or_path", model(), "--output_dir"]
    export.main([*given, tmp_path / "both", "--lora_formats", "kohya"])
    export.main([*given, tmp_path / "baked", "--merge"])
    baked = diffusers.CogVideoXTransformer3DModel.from_pretrained(tmp_path / "baked", subfolder="transformer")
    found += [stock(model(), [tmp_path / "both"], [1]), stock(model(), transformer=baked)]
    for latents in found:
        torch.testing.assert_close(latents, expected, atol=2e-4, rtol=0)
    for path in (tmp_path / "both/kohya.safetensors", *tmp_path.glob("baked/transformer/*.safetensors")):
        assert read_metadata(path)["trigger"] == "a b"


def test_baking_holds_one_shard_at_a_time(two, model, tmp_path, monkeypatch):
    from common import checkpointing as files

    held, real = [], files.save_tensors
    monkeypatch.setattr("trainer.model.stacking._SHARD_SIZE", "1MB")
    monkeypatch.setattr(
        files, "save_tensors", lambda t, *a: held.append(sum(x.nbytes for x in t.values())) or real(t, *a)
    )
    given = ["--lora", two[0], "--lora_scale", 0, "--pretrained_model_name_or_path", model()]
    export.main([*given, "--merge", "--output_dir", tmp_path / "baked"])
    assert len(held) > 3 and max(held) <= 1e6 and identical(weights(tmp_path / "baked"), weights(model()))


def test_a_comparison_loads_the_model_once_and_each_cell_is_its_own_sample(two, model, tmp_path, monkeypatch):
    save_tensors({"norm_final.bias": torch.ones(192)}, two[0] / EXTRA_FILE)
    loads, real = [], driver.load_transformer
    monkeypatch.setattr(
        driver, "load_transformer", lambda *args, **more: loads.append(args[0].weightless) or real(*args, **more)
    )
    given = ["--compare", *two, "--lora_scale", 1, 0.5, "--prompt", "a b", "b a"]
    found = sampled(monkeypatch, model(), tmp_path / "grid.mp4", *given)
    assert loads.count(False) == 1 and len(found) == 2 * (1 + 2 * 2)
    changed = diffusers.CogVideoXTransformer3DModel.from_pretrained(model() / "transformer")
    changed.load_state_dict(load_file(two[0] / "extra_weights.safetensors"), strict=False)
    expected = {
        2: stock(model(), two[1:], [1]),
        3: stock(model(), two[:1], [0.5], transformer=changed),
        5: stock(model(), prompt="b a"),
    }
    for place, latents in expected.items():
        torch.testing.assert_close(found[place], latents, atol=2e-4, rtol=0)
    scan = scan_video(tmp_path / "grid.mp4")
    assert (len(scan.times), scan.height, scan.width) == (9, 4 * (138 + 36), 3 * 212)
    assert (
        read_frames(tmp_path / "grid.mp4", [0], (scan.height, scan.width))[..., :30, 212:424].max() > 200
    )  # its label


def test_a_runs_folder_compares_its_checkpoints(train, model, tmp_path, monkeypatch, capsys):
    out = train("--checkpointing_steps 1 --id_token zxq")
    assert len(sampled(monkeypatch, model(), tmp_path / "grid.mp4", "--compare", out, "--prompt", "a")) == 3
    printed = capsys.readouterr()
    assert "checkpoint-1 at 1" in printed.out and "the prompt lacks 'zxq'" in printed.err


def test_refusals(two, model, tmp_path):
    for name, folder in enumerate(two):
        save_tensors({"norm_final.bias": torch.full((192,), float(name))}, folder / EXTRA_FILE, {})
    common = ["--pretrained_model_name_or_path", model(), "--output_dir", tmp_path / "out"]
    for more, message in (
        (["--lora", *two, "--lora_scale", 1, 1, 1], "3 strengths for 2 adapters"),
        (["--lora", *two], "both replace norm_final.bias"),
        (["--lora", two[0], "--merge", "--lora_formats", "kohya"], "does not apply"),
        ([], "either --checkpoint or --lora"),
    ):
        with pytest.raises(UserError, match=message):
            export.main([*common, *more])
    assert not (tmp_path / "out").exists()


def test_a_grid_that_is_too_large_is_refused_before_anything_loads(two, model, tmp_path, no_weights):
    for step in range(40):
        shutil.copytree(two[1], tmp_path / f"run/{step}")
    common = ["--pretrained_model_name_or_path", model(), "--output", tmp_path / "grid.mp4", "--prompt", "a"]
    with pytest.raises(UserError, match="40 adapters, and a grid holds 37"):
        sample.main([*common, "--compare", *(tmp_path / "run").iterdir()])
    with pytest.raises(UserError, match="61 rows"):
        sample.main([*common, *range(60), "--compare", two[1]])


def test_a_checkpoint_that_is_pruned_during_a_comparison_leaves_a_black_cell(two, model, tmp_path, monkeypatch):
    real, gone = driver.denoise, shutil.copytree(two[1], tmp_path / "gone")
    monkeypatch.setattr(driver, "denoise", lambda *a, **k: shutil.rmtree(gone, True) or real(*a, **k))
    sampled(monkeypatch, model(), tmp_path / "grid.mp4", "--compare", gone, two[1], "--prompt", "a")
    cells = read_frames(tmp_path / "grid.mp4", [0], (174, 3 * 212))[0, :, 40:].chunk(3, dim=-1)
    assert [cell[..., 8:-8].max() > 20 for cell in cells] == [True, False, True]
