"""A setting does what it seems to, or says that it does not. A failure that a user can mend names its cause."""

import errno
import os
import re
import shutil
from unittest import mock

import pytest
import torch
import yaml
from helpers import ROOT

import sample
import train_cogvideox_lora
import train_full_fsdp
from tools.tiny import make_tiny_model
from trainer.console import run_script
from trainer.errors import UserError
from trainer.files.run_files import exports_in
from trainer.files.video import scan_video
from trainer.files.weights import read_metadata
from trainer.model.finding import open_base
from trainer.settings.read import read_settings


def settings(*words, sharded=False):
    return read_settings([str(word) for word in words], sharded)[0]


def as_first_released(path):
    entries = yaml.safe_load(path.read_text())
    del entries["derived"]
    path.write_text(yaml.safe_dump(entries, sort_keys=False))


@pytest.mark.parametrize("released", [False, True])
def test_what_was_derived_is_derived_again(released, train):
    path = train("--rank 64 --use_8bit --gradient_checkpointing") / "config.yaml"
    if released:
        as_first_released(path)
    same = settings("--config", path)
    assert (same.lora_alpha, same.optimizer, same.recompute) == (64, "adamw-bnb-8bit", "full")
    other = settings("--config", path, "--rank", 8, "--no-use_8bit", "--no-gradient_checkpointing")
    assert (other.lora_alpha, other.optimizer, other.recompute) == (8, "adamw", "auto")
    assert settings("--config", path, "--dry_run").mixed_precision == ("no" if released else "bf16")


def test_what_was_asked_for_or_edited_stays(train, capsys):
    path = train("--lora_alpha 4 --mixed_precision no") / "config.yaml"
    again = settings("--config", path, "--rank", 8, "--dry_run")
    assert (again.lora_alpha, again.mixed_precision) == (4, "no") and "the scale is 0.5" in capsys.readouterr().err
    path = train() / "config.yaml"
    path.write_text(path.read_text().replace("\nlora_alpha: 4.0", "\nlora_alpha: 2"))
    assert settings("--config", path).lora_alpha == 2


@pytest.mark.parametrize(
    ("more", "warning"),
    [
        ("--lr_warmup_steps 500", "--lr_warmup_steps: no effect with --lr_scheduler constant"),
        ("--lr_scheduler cosine --lr_num_cycles 3", "--lr_num_cycles: no effect"),
        ("--ema_decay 0.9", "without --use_ema"),
        ("--validation_steps 1", "without --validation_prompt"),
        ("--num_train_epochs 3", "beside --max_train_steps"),
        ("--prodigy_decouple", "no effect with --optimizer adamw"),
        ("--optimizer torch.optim.SGD --beta1 0.5", "--adam_beta1: no effect"),
        ("--noised_image_dropout 0.5", "takes no image"),
        ("--video_resolution_buckets 9x32x32", "--width: no effect beside buckets"),
        (f"--validation_prompt {ROOT}/README.md --num_inference_steps 1", "that file is not read"),
    ],
    ids=lambda value: value[:24],
)
def test_warnings(more, warning, train, capsys):
    train(more)
    assert warning in capsys.readouterr().err


def test_a_plain_run_and_its_repeat_get_no_warning(train, tmp_path, capsys):
    train_cogvideox_lora.main(["--config", train() / "config.yaml", "--output_dir", tmp_path / "again"])
    assert "warning" not in capsys.readouterr().err


def test_samples_are_videos_though_the_first_bucket_is_for_stills(train):
    out = train("--video_resolution_buckets 1x32x48 9x32x48 --validation_prompt a --num_inference_steps 1")
    assert len(scan_video(next(out.glob("samples/*"))).times) == 9 and "num_frames=9" in (out / "README.md").read_text()
    assert read_metadata(out / "pytorch_lora_weights.safetensors")["shape"] == "9x32x48"


def test_an_extended_run_leaves_nothing_stale(train):
    out = train("--use_ema --lora_formats kohya peft")
    finished = {"ema", "peft", "kohya.safetensors", "pytorch_lora_weights.safetensors"}
    train("--max_train_steps 3 --resume_from_checkpoint latest", out=out)
    assert [path.name for path in exports_in(out)] == ["pytorch_lora_weights.safetensors"]
    assert {path.name for path in (out / "replaced-1").iterdir()} == finished


def test_repeated_flags(capsys, flags, tmp_path):
    with pytest.raises(UserError, match="--data_root is given twice"):
        settings("--instance_data_root", "a", "--data_root=b")
    with pytest.raises(UserError, match="--lora is given twice"):
        sample.parse_args(["--pretrained_model_name_or_path", "m", "--prompt", "a", "--lora", "a", "--lora", "b"])
    args = settings(*flags(tmp_path), "--seed", 1, "--seed", 2, "--random_flip", "--no-random_flip")
    assert (args.seed, args.random_flip) == (2, 0) and "--seed is given more than once" in capsys.readouterr().out
    settings(*flags(tmp_path), "--use_ema", "--no-use_ema")
    assert "--no-use_ema is given more than once" in capsys.readouterr().out


def test_unknown_flags_come_at_once_with_only_close_guesses():
    with pytest.raises(UserError) as refusal:
        settings("--lerning_rate", 1, "--use_wandb", "--token=hf_secret", "--max-train-steps", 5, "--load_tensors")
    text = str(refusal.value)
    assert re.findall(r"did you mean (\S+)\?", text) == ["--learning_rate", "--max_train_steps"]
    assert "--use_wandb" in text and "hf_secret" not in text and "encoded once, and cached" in text


@pytest.mark.parametrize(("kind", "fsdp"), [("5b", False), ("5b-I2V", False), ("5b", True)])
def test_cogvideox_factorys_flags_run(kind, fsdp, model, clips, tmp_path):
    line = f"""--pretrained_model_name_or_path {model(kind)} --data_root {clips} --caption_column prompts.txt
        --video_column videos.txt --id_token BW --height_buckets 32 --width_buckets 48 --frame_buckets 9 17
        --dataloader_num_workers 8 --pin_memory --enable_model_cpu_offload --max_num_frames 9 --max_train_steps 1
        --gradient_checkpointing --enable_slicing --enable_tiling --beta1 0.9 --weight_decay 0.001 --allow_tf32
        --nccl_timeout 1800 --mixed_precision bf16 --output_dir {tmp_path} --latent_cache_dir {tmp_path}/cache"""
    (train_full_fsdp if fsdp else train_cogvideox_lora).main(line.split())
    assert settings("--config", tmp_path / "config.yaml", sharded=fsdp).video_resolution_buckets == [(9, 32, 48)]


def test_a_command_for_cogvideos_trainer_is_sent_to_the_table(train):
    with pytest.raises(UserError, match="docs/training.md"):
        train("--model_path a --training_type lora")


class ScheduleFree(torch.optim.SGD):
    train = eval = lambda self: None


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ("--rank 1000000000", "GiB by itself"),
        ("--train_batch_size 1000000000", "at most 65536"),
        (f"--optimizer {__name__}.ScheduleFree", "is schedule-free"),
        ("--optimizer torch.optim.LBFGS", "cannot take a plain step"),
        ("--caption_encoding latin-99", "not a text encoding"),
    ],
)
def test_refusals(more, reason, train, no_weights):
    with pytest.raises(UserError, match=reason):
        train(more)


@pytest.mark.parametrize(("channels", "reason"), [(33, "inpainting"), (48, "widened")])
def test_a_base_of_another_kind_is_refused_by_name(channels, reason, train, tmp_path):
    other = make_tiny_model(tmp_path / "model", "5b", transformer={"in_channels": channels})
    with pytest.raises(UserError, match=reason):
        train(f"--pretrained_model_name_or_path {other}")


def test_latest_beside_exports_alone_does_not_advise_latest(train):
    out = train()
    shutil.rmtree(out / "checkpoint-2")
    with pytest.raises(UserError, match="no checkpoint to go on from. Pass another"):
        train("--resume_from_checkpoint latest", out=out)


@pytest.mark.parametrize("flag", ["--output_dir", "--latent_cache_dir"])
def test_a_folder_that_cannot_be_written_gets_one_line(flag, train, monkeypatch, tmp_path, capsys):
    def make(path, *args, **kwargs):
        if "read-only" in str(path):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real(path, *args, **kwargs)

    real = os.mkdir
    monkeypatch.setattr(os, "mkdir", make)
    monkeypatch.setenv("COGTUNE_VERBOSE", "1")
    with pytest.raises(SystemExit, match="2"):
        run_script(lambda: train(f"{flag} {tmp_path}/read-only"))
    assert re.search("error: cannot use .*read-only.*: Read-only file system\n$", capsys.readouterr().err)


def test_a_full_disk_in_a_download_is_not_blamed_on_the_name(monkeypatch):
    failure = OSError(28, "No space left on device")
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=failure))
    with pytest.raises(UserError, match="cannot be downloaded to this disk .No space.*--cache_dir"):
        open_base("someone/model")


def test_users_text_is_no_markup_in_the_card(train, tmp_path):
    card = (train("--id_token 'a```b'", out=tmp_path / "<b>x_y") / "README.md").read_text()
    assert "# &lt;b&gt;x\\_y\n" in card and "```` a```b ````" in card and "\n````python\n" in card


def test_a_scripts_own_error_keeps_its_traceback_whatever_it_was_handling(tmp_path):
    def main():
        try:
            (tmp_path / "optional.json").read_text()
        except FileNotFoundError:
            return {}["typo"]

    with pytest.raises(KeyError):
        run_script(main)
