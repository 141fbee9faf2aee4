"""The two promises: programs written against a release keep working, and what it stored opens whole."""

import importlib
import json
import shutil
import sys
import zipfile

import pytest
import torch
from helpers import RELEASES, ROOT, column, edited_script, error, identical, released_script, weights
from released.record import PREPARE_FLAGS, RUNS, describe, flag_defaults, script_flags
from safetensors.torch import load_file

import export
import prepare
import sample
from trainer.settings.flags import make_parser

FIRST, SECOND = "fdba23b", "afbaf1e"
INTERFACES = {name: json.loads((RELEASES / name / "interface.json").read_text()) for name in (FIRST, SECOND)}
MODULES = [(release, path) for release, interface in INTERFACES.items() for path in interface["modules"]]
PLAIN_RUNS = [(release, name) for release in INTERFACES for name in ("lora", "fsdp")]
ALL_RUNS = list(dict.fromkeys([*PLAIN_RUNS, *((SECOND, name) for name in RUNS)]))


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """The release's models, clips, cache and runs, in the working folder."""
    with zipfile.ZipFile(RELEASES / release / "stored.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def no_encoding(monkeypatch):
    """The stored cache must answer for the VAE and T5."""
    import diffusers
    import transformers

    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "encode", None)
    monkeypatch.setattr(transformers.T5EncoderModel, "forward", None)


def script_of(release, name, copy):
    """The script that made a stored run: the release's copy of it, or today's."""
    module = RUNS[name][0]
    if copy or module == "every_field":
        return released_script(module.replace(".", "/"), release=release)
    return importlib.import_module(module)


def trained(folder):
    """Every weight that a run exported."""
    extra = folder / "extra_weights.safetensors"
    has_more = (folder / "transformer").is_dir() or (folder / "pytorch_lora_weights.safetensors").exists()
    return (weights(folder) if has_more else {}) | (load_file(extra) if extra.exists() else {})


def assert_still_callable(name, then, now):
    old, new = then.get("parameters", []), now.get("parameters", [])
    for place, (parameter, kind, default) in enumerate(old):
        found = next((p for p in new if p[0] == parameter), None) if kind != "POSITIONAL_OR_KEYWORD" else new[place]
        assert found and found[:2] == [parameter, kind], f"{name}: {parameter}"
        assert default is None or found[2] == default, f"{name}: the default of {parameter}"
    for parameter, kind, default in new:
        assert parameter in [p[0] for p in old] or default is not None or kind.startswith("VAR"), f"{name}: {parameter}"


@pytest.mark.parametrize("release, path", MODULES)
def test_every_name_is_there_and_takes_its_arguments(release, path):
    module = importlib.import_module(path)
    assert set(getattr(module, "__all__", vars(module))) >= INTERFACES[release]["modules"][path].keys()
    for name, then in INTERFACES[release]["modules"][path].items():
        value = getattr(module, name)
        assert_still_callable(name, then, describe(value))
        for member, was in then.get("members", {}).items():
            now = getattr(value, member)
            if was:
                assert_still_callable(f"{name}.{member}", was, describe(now))
        if isinstance(value, type) and issubclass(value, tuple) and "replace" not in then["members"]:
            assert list(value._fields) == [p[0] for p in then["parameters"]], f"{name} unpacks otherwise"


@pytest.mark.parametrize("release", INTERFACES)
def test_every_flag_is_there_with_its_default(release):
    for script, then in INTERFACES[release]["flags"].items():
        now = flag_defaults(make_parser(script == "fsdp")) if script in ("lora", "fsdp") else script_flags(script)
        assert now.items() >= then.items(), script


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize(
    "release, name, resumed", [*((*r, False) for r in PLAIN_RUNS), *((*r, True) for r in ALL_RUNS)]
)
def test_a_stored_config_checkpoint_and_cache_give_the_released_run(
    release, name, copy, resumed, stored, no_encoding, capsys
):
    entries = set(stored.glob("cache/v1/encodings/*/*"))
    resume = ["--resume_from_checkpoint", f"{name}/checkpoint-2"] if resumed else []
    script_of(release, name, copy).main(["--config", f"{name}/config.yaml", "--output_dir", "again", *resume])
    for part in ("", "ema"):
        assert error(trained(stored / "again" / part), trained(stored / name / part)) < 1e-4
    for number in ("loss", "grad_norm", "lr", "eval_loss", "eval_loss_ema"):
        assert column(stored / "again", number) == pytest.approx(column(stored / name, number), rel=1e-4)
    assert set(stored.glob("cache/v1/encodings/*/*")) == entries
    said = capsys.readouterr().out
    assert "other clips" not in said
    if sys.version_info[:2] == (3, 11):  # which made the stored runs; a script is known by its bytecode
        assert "has changed" not in said


@pytest.mark.parametrize("release, name", PLAIN_RUNS)
def test_a_stored_run_goes_on_in_its_own_folder(release, name, stored):
    expected = weights(stored / name)
    script_of(release, name, copy=False).main(["--config", f"{name}/config.yaml", "--resume_from_checkpoint", "latest"])
    assert error(weights(stored / name), expected) < 1e-4
    assert column(stored / name, "step") == [1, 2, 3, 4]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="a script is known by its bytecode")
@pytest.mark.parametrize("release", [SECOND])
@pytest.mark.parametrize(
    "edit",
    [
        {"signal * noise - sigma * clean": "noise"},
        {"to_device(timesteps, device)": "to_device(timesteps // 2, device)"},
        {"rotary_tables(base.transformer, frames, height, width, device)": "None"},
        {"args.lora_alpha / args.rank": "1.0"},
    ],
)
def test_an_edit_to_todays_script_is_still_announced_on_a_stored_checkpoint(release, edit, stored, capsys):
    script = edited_script(ROOT / "train_cogvideox_lora.py", edit)
    script.main(["--config", "lora/config.yaml", "--resume_from_checkpoint", "latest", "--stop_at_step", "2"])
    assert "has changed" in capsys.readouterr().out


@pytest.mark.parametrize("release, name", [*PLAIN_RUNS, (SECOND, "pairs")])
def test_export_reads_a_stored_checkpoint_as_its_released_copy_does(release, name, stored):
    for folder, script in (("now", export), ("then", released_script("export", release=release))):
        script.main(["--checkpoint", f"{name}/checkpoint-2", "--output_dir", folder])
    for part in ("", "ema"):
        assert identical(trained(stored / "now" / part), trained(stored / "then" / part))
    if name != "fsdp":
        assert identical(weights(stored / "now"), weights(stored / name / "checkpoint-2"))


@pytest.mark.parametrize("release", INTERFACES)
def test_stored_exports_sample_alike_in_every_format_and_with_the_released_script(release, stored, monkeypatch):
    import diffusers

    latents, real = [], diffusers.AutoencoderKLCogVideoX.decode
    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "decode", lambda vae, z: latents.append(z) or real(vae, z))
    flags = ["--pretrained_model_name_or_path", "model", "--prompt", "a", "--num_inference_steps", "2"]
    released_script("sample", release=release).main([*flags, "--lora", "lora"])
    for source in ("lora", "lora/peft", "lora/kohya.safetensors", "lora/comfyui.safetensors"):
        sample.main([*flags, "--lora", source])
        torch.testing.assert_close(latents[-1], latents[0], atol=1e-4, rtol=0)
    for script in (sample, released_script("sample", release=release)):
        script.main([*flags, "--transformer", "fsdp"])
    assert torch.allclose(latents[-1], latents[-2], atol=1e-4)
    assert not torch.allclose(latents[-1], latents[0], atol=1e-2)


@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("release", [SECOND])
def test_a_prepared_folder_is_left_as_it_is_and_is_cut_alike_afresh(release, copy, stored, monkeypatch):
    script, table = released_script("prepare", release=release) if copy else prepare, stored / "footage/metadata.csv"
    before = table.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("preparation.cutting.watch", None)  # the record says that every file has been cut
        script.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == before
    shutil.move(table, stored)
    script.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == before


@pytest.mark.parametrize("release", [SECOND])
def test_a_file_that_a_release_prepared_keeps_its_rows_when_it_is_renamed(release, stored):
    table, video = stored / "footage/metadata.csv", next(stored.glob("footage/*.mp4"))
    expected = table.read_bytes().replace(video.name.encode(), b"renamed.mp4")
    video.rename(video.with_name("renamed.mp4"))
    prepare.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == expected


@pytest.mark.parametrize("release", INTERFACES)
def test_the_released_benchmark_runs(release):
    results = released_script("benchmark", release=release).main(
        ["--shape", "9x32x48", "--rounds", "1", "--no-compile"]
    )
    assert results["ours, full"]["peak_gib"] < results["stock"]["peak_gib"]
