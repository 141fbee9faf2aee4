"""Damage is found before it is used, and does not stand in the way of what is sound."""

import hashlib
import os
import shutil
import time
import zipfile
from unittest import mock

import av
import pytest
import torch
from helpers import FIRST_RELEASE, column, identical, weights
from safetensors.torch import save_file

import export
from common.checkpointing import DamagedCheckpoint, verify_checkpoint, write_adapter
from tools.tiny import make_clips, moving_square
from trainer import load_transformer, place_model
from trainer.data.cache import file_digest
from trainer.errors import UserError
from trainer.files.video import write_video
from trainer.model.finding import open_base

LATEST = "--resume_from_checkpoint latest"


def zero_some(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 2048] = bytes(2048)
    path.write_bytes(content)


def state_file(checkpoint):
    return next(path for name in ("state.pt", "shards/*.distcp") for path in checkpoint.glob(name))


DAMAGE = {
    "zeroed": lambda folder: zero_some(state_file(folder)),
    "emptied": lambda folder: [path.write_bytes(b"") for path in folder.rglob("*") if path.is_file()],
    "missing": lambda folder: state_file(folder).unlink(),
    "undescribed": lambda folder: (folder / "checkpoint.json").unlink(),
    "another step": lambda folder: (folder / "checkpoint.json").write_text(
        (folder / "checkpoint.json").read_text().replace('"step": 2', '"step": 3')
    ),
}


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_damaged_checkpoint_is_refused_by_name_and_skipped_by_latest(fsdp, train, tmp_path, capsys):
    straight = train("--checkpointing_steps 1", fsdp=fsdp)
    for name, damage in DAMAGE.items():
        for wanted in ("latest", "checkpoint-1"):
            out = shutil.copytree(straight, tmp_path / f"{name}-{wanted}".replace(" ", "-"))
            damage(out / "checkpoint-2")
            with pytest.raises(UserError, match="checkpoint-2"):
                train("--resume_from_checkpoint checkpoint-2", out=out, fsdp=fsdp)
            with pytest.raises(UserError, match="checkpoint-2"):
                export.main(["--checkpoint", f"{out}/checkpoint-2", "--output_dir", f"{out}/exported"])
            train(f"--resume_from_checkpoint {wanted}", out=out, fsdp=fsdp)
            assert identical(weights(out), weights(straight)) and (out / "replaced-1/checkpoint-2").is_dir()
            assert ("skipping a checkpoint" in capsys.readouterr().err) == (wanted == "latest")


@pytest.mark.parametrize("name", ["lora", "fsdp"])
def test_damage_to_a_released_checkpoint_is_found_without_checksums(name, tmp_path):
    with zipfile.ZipFile(FIRST_RELEASE / "stored.zip") as archive:
        archive.extractall(tmp_path)
    assert "files" not in verify_checkpoint(tmp_path / name / "checkpoint-2")
    zero_some(state_file(tmp_path / name / "checkpoint-2"))
    with pytest.raises(DamagedCheckpoint):
        verify_checkpoint(tmp_path / name / "checkpoint-2")


def test_latest_never_starts_afresh_over_damaged_checkpoints(train):
    out = train()
    zero_some(out / "checkpoint-2/state.pt")
    with pytest.raises(UserError, match="no checkpoint in .* is intact"):
        train(LATEST, out=out)


def test_nothing_is_moved_before_the_checkpoint_has_loaded(train, monkeypatch):
    out = train("--checkpointing_steps 1")
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    monkeypatch.setattr("common.checkpointing.load_state", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train("--resume_from_checkpoint checkpoint-1", out=out)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(("more", "fsdp"), [("", False), ("--base_precision int8", False), ("", True)])
def test_a_base_with_a_nan_is_named(more, fsdp, train, model, tmp_path):
    broken, tensors = shutil.copytree(model(), tmp_path / "broken"), weights(model())
    tensors["transformer_blocks.1.ff.net.2.weight"][3, 3] = torch.nan
    save_file(tensors, next(broken.glob("transformer/*.safetensors")))
    with pytest.raises(UserError, match="transformer_blocks.1.ff.net.2.weight is not finite"):
        train(f"--pretrained_model_name_or_path {broken} {more}", fsdp=fsdp)


def test_adapters_that_are_not_finite_are_neither_read_nor_written(train, tmp_path):
    tensors = weights(train())
    next(iter(tensors.values()))[0, 0] = torch.nan
    save_file(tensors, tmp_path / "nan.safetensors")
    with pytest.raises(UserError, match="--init_lora: .*not finite"):
        train(f"--init_lora {tmp_path}/nan.safetensors")
    with pytest.raises(FloatingPointError, match="not finite in torch.float16"):
        write_adapter(tmp_path / "half", {"proj_out": (torch.ones(1, 2), torch.full((2, 1), 1e6))}, dtype=torch.float16)
    assert not list(tmp_path.glob("half/*"))


@pytest.mark.parametrize(
    "failure", [av.error.OSError(5, "I/O error"), MemoryError(), OSError(5, "I/O error")], ids=repr
)
def test_a_passing_failure_is_not_remembered(failure, train, tmp_path, monkeypatch):
    more = f"--latent_cache_dir {tmp_path}/cache"
    with monkeypatch.context() as patch, pytest.raises(UserError, match="videos/000.mp4"):
        patch.setattr(av, "open", mock.Mock(side_effect=failure))
        train(more)
    assert column(train(more), "step") == [1, 2]


def test_a_clip_that_is_replaced_after_its_check_is_noticed(train, tmp_path, monkeypatch):
    data = make_clips(tmp_path / "data", 1)
    clip, more = data / "videos/000.mp4", f"--data_root {data} --latent_cache_dir {tmp_path}/cache"
    original = clip.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(UserError, match="000.mp4 was changed"):
        patch.setattr(
            "trainer.run.start.check_plan",
            lambda *_: write_video(clip, moving_square("blue", "left"), 8),
        )
        train(more)
    clip.write_bytes(original)
    assert identical(weights(train(more)), weights(train(f"--data_root {data}")))


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(tmp_path):
    path = tmp_path / "a"
    path.write_text("one")
    first, status = file_digest(tmp_path, path), path.stat()
    time.sleep(0.02)
    path.write_text("two")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_digest(tmp_path, path) == hashlib.sha256(b"two").hexdigest() != first


@pytest.mark.parametrize("precision", ["native", "int8"])
def test_a_weight_that_overflows_the_compute_type_is_named(precision, model):
    transformer = load_transformer(open_base(str(model("5b")))).requires_grad_(False)
    transformer.transformer_blocks[0].ff.net[2].weight.data = transformer.transformer_blocks[0].ff.net[2].weight + 1e6
    with pytest.raises(UserError, match="ff.net.2.weight is not finite in torch.float16"):
        place_model(transformer, torch.device("cpu"), torch.float16, precision)
