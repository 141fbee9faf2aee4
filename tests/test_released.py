"""The two promises: programs written against a release keep working, and what it stored opens whole."""

import importlib
import json
import zipfile

import pytest
import torch
from helpers import RELEASED, column, error, identical, released_script, weights
from released.record import describe, flag_defaults

import export
import sample
import train_cogvideox_lora
import train_full_fsdp
from common.startup.flags import make_parser

INTERFACE = json.loads((RELEASED / "interface.json").read_text())
TODAY = {"lora": train_cogvideox_lora, "fsdp": train_full_fsdp}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The release's model, clips, cache and two runs, in the working folder."""
    with zipfile.ZipFile(RELEASED / "stored.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def assert_still_callable(name, then, now):
    old, new = then.get("parameters", []), now.get("parameters", [])
    for place, (parameter, kind, default) in enumerate(old):
        found = next((p for p in new if p[0] == parameter), None) if kind != "POSITIONAL_OR_KEYWORD" else new[place]
        assert found and found[:2] == [parameter, kind], f"{name}: {parameter}"
        assert default is None or found[2] == default, f"{name}: the default of {parameter}"
    for parameter, kind, default in new:
        assert parameter in [p[0] for p in old] or default is not None or kind.startswith("VAR"), f"{name}: {parameter}"


@pytest.mark.parametrize("path", INTERFACE["modules"])
def test_every_name_is_there_and_takes_its_arguments(path):
    module = importlib.import_module(path)
    for name, then in INTERFACE["modules"][path].items():
        value = getattr(module, name)
        assert_still_callable(name, then, describe(value))
        for member, was in then.get("members", {}).items():
            now = getattr(value, member)
            if was:
                assert_still_callable(f"{name}.{member}", was, describe(now))


def test_tuples_unpack_as_they_did():
    for path, names in INTERFACE["modules"].items():
        for name, then in names.items():
            value = getattr(importlib.import_module(path), name)
            if isinstance(value, type) and issubclass(value, tuple):
                assert list(value._fields) == [p[0] for p in then["parameters"]]


@pytest.mark.parametrize("script", TODAY)
def test_every_flag_is_there_with_its_default(script):
    assert flag_defaults(make_parser(script == "fsdp")).items() >= INTERFACE["flags"][script].items()


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("name", TODAY)
def test_a_stored_config_checkpoint_and_cache_give_the_released_run(name, copy, resumed, stored, no_encoding):
    script = released_script(TODAY[name].__name__) if copy else TODAY[name]
    resume = ["--resume_from_checkpoint", f"{name}/checkpoint-2"] if resumed else []
    script.main(["--config", f"{name}/config.yaml", "--output_dir", "again", *resume])
    for part in ("", "ema"):
        assert error(weights(stored / "again" / part), weights(stored / name / part)) < 1e-4
    for number in ("loss", "grad_norm", "lr", "eval_loss", "eval_loss_ema"):
        assert column(stored / "again", number) == pytest.approx(column(stored / name, number), rel=1e-4)


@pytest.fixture
def no_encoding(monkeypatch):
    """The stored cache must answer for the VAE and T5."""
    import diffusers
    import transformers

    for cls in (diffusers.AutoencoderKLCogVideoX, transformers.T5EncoderModel):
        monkeypatch.setattr(cls, "forward" if "T5" in cls.__name__ else "encode", None)


@pytest.mark.parametrize("name", TODAY)
def test_a_stored_run_goes_on_in_its_own_folder(name, stored):
    expected = weights(stored / name)
    TODAY[name].main(["--config", f"{name}/config.yaml", "--resume_from_checkpoint", "latest"])
    assert error(weights(stored / name), expected) < 1e-4 and column(stored / name, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("name", TODAY)
def test_export_reads_a_stored_checkpoint_as_its_released_copy_does(name, stored):
    for folder, script in (("now", export), ("then", released_script("export"))):
        script.main(["--checkpoint", f"{name}/checkpoint-2", "--output_dir", folder])
    for part in ("", "ema"):
        assert identical(weights(stored / "now" / part), weights(stored / "then" / part))
    if name == "lora":
        assert identical(weights(stored / "now"), weights(stored / "lora/checkpoint-2"))


def test_stored_exports_sample_alike_in_every_format_and_with_the_released_script(stored, monkeypatch):
    import diffusers

    latents, real = [], diffusers.AutoencoderKLCogVideoX.decode
    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "decode", lambda vae, z: latents.append(z) or real(vae, z))
    flags = ["--pretrained_model_name_or_path", "model", "--prompt", "a", "--num_inference_steps", "2"]
    released_script("sample").main([*flags, "--lora", "lora"])
    for source in ("lora", "lora/peft", "lora/kohya.safetensors", "lora/comfyui.safetensors"):
        sample.main([*flags, "--lora", source])
        torch.testing.assert_close(latents[-1], latents[0], atol=1e-4, rtol=0)
    for script in (sample, released_script("sample")):
        script.main([*flags, "--transformer", "fsdp"])
    assert torch.allclose(latents[-1], latents[-2], atol=1e-4) and not torch.allclose(
        latents[-1], latents[0], atol=1e-2
    )


def test_the_released_benchmark_runs():
    results = released_script("benchmark").main(["--shape", "9x32x48", "--rounds", "1", "--no-compile"])
    assert results["ours, full"]["peak_gib"] < results["stock"]["peak_gib"]
