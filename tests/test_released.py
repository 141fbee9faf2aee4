"""The two promises: a copy of a released script keeps working, and what any release stored opens whole."""

import hashlib
import importlib
import shutil
import zipfile

import pytest
import torch
from helpers import LATEST_RELEASE, RELEASES, ROOT, column, edited_script, error, identical, weights
from released.record import MINIMAL_FLAGS, PREPARE_FLAGS, RUNS, command, run_minimal
from safetensors.torch import load_file

import export
import prepare
import sample
import train_cogvideox_lora
from common.checkpointing import read_checkpoint_info

FIRST, SECOND, THIRD, LATEST = EACH = "fdba23b", "afbaf1e", "759d366", LATEST_RELEASE.name
OWN_ENCODERS = ("every_field", "inpaint")  # the results of a script's own encoder or edit were keyed by its bytecode
# These gave a lone photo a whole step in each epoch, and the last also trained on its test split.
READ_WRONGLY = [(SECOND, "windows"), (THIRD, "windows"), (THIRD, "defaults")]
PLAIN_RUNS = [(release, name) for release in EACH for name in ("lora", "fsdp")]
ALL_RUNS = [
    (release, name)
    for release in EACH
    for name in RUNS
    if f"{name}/config.yaml" in zipfile.ZipFile(RELEASES / release / "stored.zip").namelist()
    and (release, name) not in READ_WRONGLY
]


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


def trained(folder):
    """Every weight that a run exported."""
    extra = folder / "extra_weights.safetensors"
    has_more = (folder / "transformer").is_dir() or (folder / "pytorch_lora_weights.safetensors").exists()
    return (weights(folder) if has_more else {}) | (load_file(extra) if extra.exists() else {})


def assert_runs_as_it_did(script, flags, name, stored, capsys):
    entries = set(stored.glob("cache/v1/encodings/*/*"))
    script.main([*flags, "--output_dir", "again"])
    for part in ("", "ema"):
        assert error(trained(stored / "again" / part), trained(stored / name / part)) < 1e-4
    for number in ("loss", "grad_norm", "lr", "eval_loss", "eval_loss_ema"):
        assert column(stored / "again", number) == pytest.approx(column(stored / name, number), rel=1e-4)
    added = set(stored.glob("cache/v1/encodings/*/*")) - entries
    assert all(name in OWN_ENCODERS and load_file(path).keys() & {"value", "edit"} for path in added)
    assert "other clips" not in capsys.readouterr().out


@pytest.mark.parametrize("release, name", ALL_RUNS)
def test_a_stored_run_resumes_by_its_config(release, name, stored, request, capsys):
    if name not in OWN_ENCODERS:
        request.getfixturevalue("no_encoding")
    flags = ["--config", f"{name}/config.yaml", "--resume_from_checkpoint", f"{name}/checkpoint-2"]
    assert_runs_as_it_did(importlib.import_module(RUNS[name][0]), flags, name, stored, capsys)


@pytest.mark.parametrize("release, name", READ_WRONGLY)
def test_a_run_whose_data_was_read_wrongly_opens_whole_and_is_told_of_todays_rules(release, name, stored, capsys):
    flags = ["--config", f"{name}/config.yaml", "--resume_from_checkpoint", f"{name}/checkpoint-2"]
    train_cogvideox_lora.main([*flags, "--output_dir", "opened", "--stop_at_step", "2"])
    assert identical(weights(stored / "opened"), weights(stored / name / "checkpoint-2"))
    capsys.readouterr()
    train_cogvideox_lora.main([*flags, "--output_dir", "again", "--stop_at_step", "3"])
    said = capsys.readouterr()
    assert "other clips" in said.out and "other flags" not in said.err
    assert column(stored / "again", "lr") == column(stored / name, "lr")[:3]
    before, after = map(read_checkpoint_info, [stored / name / "checkpoint-2", stored / "again/checkpoint-3"])
    assert after["held_out"] == before.get("held_out", [])
    assert not {hashlib.sha256(path.read_bytes()).hexdigest() for path in stored.glob("mixed/test/*")} & {
        *after["data_files"]
    }


@pytest.mark.parametrize("release, name", [*PLAIN_RUNS, (LATEST, "defaults")])
def test_a_stored_run_resumes_by_its_command_line_and_a_copy_of_a_script(release, name, stored, no_encoding, capsys):
    flags = [*command(name), "--resume_from_checkpoint", f"{name}/checkpoint-2"]
    assert_runs_as_it_did(edited_script(LATEST_RELEASE / f"{RUNS[name][0]}.py"), flags, name, stored, capsys)


@pytest.mark.parametrize("release, name", PLAIN_RUNS)
def test_a_stored_config_repeats_its_run(release, name, stored, no_encoding, capsys):
    flags = ["--config", f"{name}/config.yaml"]
    assert_runs_as_it_did(importlib.import_module(RUNS[name][0]), flags, name, stored, capsys)


@pytest.mark.parametrize("release", [THIRD, LATEST])
def test_a_stored_run_of_the_minimal_script_resumes(release, stored):
    expected = [weights(stored / "minimal" / part) for part in ("", "ema")]
    run_minimal(ROOT / "train_minimal.py", MINIMAL_FLAGS)
    assert error(weights(stored / "minimal"), expected[0]) < 1e-4
    assert error(weights(stored / "minimal/ema"), expected[1]) < 1e-4


@pytest.mark.parametrize("release, name", PLAIN_RUNS)
def test_a_stored_run_goes_on_in_its_own_folder(release, name, stored):
    expected = weights(stored / name)
    importlib.import_module(RUNS[name][0]).main(
        ["--config", f"{name}/config.yaml", "--resume_from_checkpoint", "latest"]
    )
    assert error(weights(stored / name), expected) < 1e-4
    assert column(stored / name, "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("release, name", [*PLAIN_RUNS, (SECOND, "pairs")])
def test_export_gives_what_a_run_that_ends_at_the_stored_checkpoint_does(release, name, stored):
    export.main(["--checkpoint", f"{name}/checkpoint-2", "--output_dir", "now"])
    flags = f"--config {name}/config.yaml --resume_from_checkpoint latest --stop_at_step 2"
    importlib.import_module(RUNS[name][0]).main(flags.split())
    for part in ("", "ema"):
        assert identical(trained(stored / "now" / part), trained(stored / name / part))
    if name != "fsdp":
        assert identical(weights(stored / "now"), weights(stored / name / "checkpoint-2"))


@pytest.mark.parametrize("release", EACH)
def test_stored_exports_sample_as_in_the_stock_pipeline(release, stored, monkeypatch):
    import diffusers

    latents, real = [], diffusers.AutoencoderKLCogVideoX.decode
    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "decode", lambda vae, z: latents.append(z) or real(vae, z))

    def stock(pipe):
        length = pipe.transformer.config.max_text_seq_length
        pipe("a", num_inference_steps=2, max_sequence_length=length, generator=torch.Generator().manual_seed(0))
        return latents[-1]

    flags = ["--prompt", "a", "--num_inference_steps", "2"]
    pipe = diffusers.CogVideoXPipeline.from_pretrained("model")
    pipe.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")
    expected = stock(pipe)
    for source in ("lora", "lora/peft", *stored.glob("lora/[kc]o*.safetensors")):  # kohya's, and ComfyUI's
        sample.main([*flags, "--lora", source])
        torch.testing.assert_close(latents[-1], expected, atol=1e-4, rtol=0)
    pipe.transformer = diffusers.CogVideoXTransformer3DModel.from_pretrained("fsdp/transformer")
    expected = stock(pipe)
    sample.main([*flags, "--transformer", "fsdp"])
    torch.testing.assert_close(latents[-1], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("release", [SECOND, THIRD, LATEST])
def test_a_prepared_folder_is_left_as_it_is_and_is_cut_alike_afresh(release, stored, monkeypatch):
    table = stored / "footage/metadata.csv"
    before = table.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("preparation.cutting.watch", None)  # the record says that every file has been cut
        prepare.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == before
    shutil.move(table, stored)
    prepare.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == before


@pytest.mark.parametrize("release", [SECOND, THIRD, LATEST])
def test_a_file_that_a_release_prepared_keeps_its_rows_when_it_is_renamed(release, stored):
    table, video = stored / "footage/metadata.csv", next(stored.glob("footage/*.mp4"))
    expected = table.read_bytes().replace(video.name.encode(), b"renamed.mp4")
    video.rename(video.with_name("renamed.mp4"))
    prepare.main(PREPARE_FLAGS.split())
    assert table.read_bytes() == expected
