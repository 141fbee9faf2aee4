"""A run cannot be lost: every interruption against a straight run."""

import json
import os
import pickle
import resource
import shutil
import signal

import pytest
import torch
import worker
from helpers import ROOT, column, error, identical, python, weights

import train_cogvideox_lora
from common import checkpointing
from common.checkpointing import list_checkpoints, read_plain_state
from common.optimizers import OPTIMIZERS
from trainer.console import run_script
from trainer.errors import RunError, UserError
from trainer.run.folder import claim_folder

BUSY = "--use_ema --ema_power 0.7 --gradient_accumulation_steps 2 --caption_dropout_p 0.3 --random_flip"
BUSY += " --lr_scheduler cosine --lr_warmup_steps 1 --max_train_steps 4"
LATEST = "--resume_from_checkpoint latest"


def assert_same_run(a, b):
    assert identical(weights(a), weights(b)) and identical(weights(a / "ema"), weights(b / "ema"))
    for name in ("step", "loss", "grad_norm", "lr"):
        assert column(a, name) == column(b, name)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resume_in_mid_epoch_is_bit_identical(optimizer, train, eager):
    more = f"{BUSY} --rank 32 --optimizer {optimizer}" + " --learning_rate 1" * (optimizer == "prodigy")
    straight, stopped = train(more), train(f"{more} --stop_at_step 2")
    assert column(stopped, "step") == [1, 2]
    assert_same_run(train(f"{more} {LATEST}", out=stopped), straight)
    assert bool(column(straight, "effective_lr")) == (optimizer == "prodigy")


def test_a_copied_checkpoint_resumes_alone_with_the_fp16_scaler(train, tmp_path):
    more = f"{BUSY} --mixed_precision fp16 --checkpointing_steps 2"
    straight = train(more, "2b")
    copy = shutil.copytree(straight / "checkpoint-2", tmp_path / "elsewhere")
    resumed = train(f"{more} --resume_from_checkpoint {copy}", "2b")
    assert_same_run(resumed, straight)
    assert read_plain_state(resumed / "checkpoint-4")["scaler"]["_growth_tracker"] == 4


KILLS = [
    ("torch.save", 2),  # the state is written, its description is not
    ("common.checkpointing._sync", 14),
    ("common.checkpointing.save_state", 1),
    ("common.checkpointing.prune_checkpoints", 2),
    ("common.checkpointing.list_checkpoints", 2),  # about to prune
    ("common.checkpointing.save_file", 3),
    ("common.checkpointing.save_file", 5),  # the final export
    ("train_cogvideox_lora.masked_mean", 1),
    ("train_cogvideox_lora.masked_mean", 6),
    ("train_cogvideox_lora.update_ema", 3),
    ("trainer.run.loop.evaluate", 4),
]


@pytest.mark.parametrize("moment", [*KILLS[:1], *(pytest.param(m, marks=pytest.mark.slow) for m in KILLS[1:])], ids=str)
def test_kill_9_loses_nothing(moment, train, flags, tmp_path, short_evals):
    more = f"{BUSY} --rank 4 --checkpointing_steps 1 --checkpoints_total_limit 1 {LATEST}"
    straight, out = train(more), tmp_path / "killed"
    (tmp_path / "jobs.json").write_text(json.dumps([["lora", flags(out, more), moment]]))
    threads = str(torch.get_num_threads())
    killed = python("tests/worker.py", tmp_path / "jobs.json", PYTHONPATH=str(ROOT), OMP_NUM_THREADS=threads)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert list_checkpoints(out) or moment[1] == 1
    assert_same_run(train(more, out=out), straight)
    assert sorted(path.name for path in out.glob("*checkpoint*")) == ["checkpoint-3", "checkpoint-4"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_step_and_saves(number, train):
    with worker.at_call(train_cogvideox_lora, "masked_mean", 3, lambda found: os.kill(os.getpid(), number) or found):
        out = train(BUSY)
    assert [path.name for path in list_checkpoints(out)] == ["checkpoint-2"]
    assert_same_run(train(f"{BUSY} {LATEST}", out=out), train(BUSY))


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_full_disk_leaves_the_earlier_checkpoint_whole(fsdp, train, monkeypatch, capsys):
    more = f"{BUSY} --checkpoints_total_limit 1 {LATEST}"
    out, limits = train(f"{more} --stop_at_step 2", fsdp=fsdp), resource.getrlimit(resource.RLIMIT_FSIZE)
    real = checkpointing.save_state

    def cramped(*args, **kwargs):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            real(*args, **kwargs)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(checkpointing, "save_state", cramped)
        patch.setenv("COGTUNE_VERBOSE", "1")
        run_script(lambda: train(more, out=out, fsdp=fsdp))
    assert "the disk is full" in capsys.readouterr().err
    assert [path.name for path in out.glob("*checkpoint*")] == ["checkpoint-2"]
    assert_same_run(train(more, out=out, fsdp=fsdp), train(more, fsdp=fsdp))


def test_other_settings_are_applied_and_announced(train, capsys):
    out = train()
    before = weights(out)
    train(f"{LATEST} --learning_rate 1e-30 --max_train_steps 3 --beta1 0.5 --use_ema", out=out)
    assert column(out, "lr") == [1e-3, 1e-3, 1e-30]
    assert identical(weights(out), before) and identical(weights(out / "ema"), before)
    said = capsys.readouterr().out
    assert "--learning_rate: 1e-30 (was 0.001)" in said and "--adam_beta1: 0.5" in said


@pytest.mark.parametrize(
    ("more", "kind", "named"),
    [
        ("--rank 8", "5b", "--rank: 8 .was 4"),
        ("--lora_alpha 8", "5b", "--lora_alpha"),
        ("--optimizer came", "5b", "--optimizer"),
        ("--train_batch_size 2", "5b", "global batch"),
        ("--target_modules to_q", "5b", "--target_modules"),
        ("", "2b", "base model"),
        ("--resume_from_checkpoint checkpoint-7", "5b", "no checkpoint checkpoint-7 .*checkpoint-2"),
    ],
)
def test_settings_that_cannot_change_are_refused_by_name(more, kind, named, train):
    out = train()
    config = (out / "config.yaml").read_text()
    with pytest.raises(UserError, match=named):
        train(f"{LATEST} {more}", kind, out=out)
    assert (out / "config.yaml").read_text() == config


def test_no_run_writes_over_another(train):
    out, other = train(), train("--seed 1")
    before = weights(out)
    for more in ("", f"--resume_from_checkpoint {other}/checkpoint-2"):
        with pytest.raises(UserError, match="another run"):
            train(more, out=out)
    with claim_folder(out), pytest.raises(UserError, match="another run is writing"):
        train(LATEST, out=out)
    train("--seed 1 --overwrite_output_dir", out=out)
    assert identical(weights(out), weights(other)) and identical(weights(out / "replaced-1"), before)


def test_going_back_to_an_earlier_checkpoint_sets_the_later_ones_aside(train):
    out = train("--max_train_steps 4 --checkpointing_steps 1")
    train("--resume_from_checkpoint checkpoint-1 --checkpoints_total_limit 1", out=out)
    assert [path.name for path in list_checkpoints(out)] == ["checkpoint-1", "checkpoint-2"]
    assert column(out, "step") == [1, 2]
    assert len(list_checkpoints(out / "replaced-1")) == 3


def test_newer_damaged_and_hostile_checkpoints_are_refused(train):
    out, sharded = train(), train(fsdp=True)
    (out / "checkpoint-2/state.pt").write_bytes(b"PK")
    with pytest.raises(UserError, match="state.pt is missing or damaged"):
        train(LATEST, out=out)
    (out / "checkpoint-2/checkpoint.json").write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        train(LATEST, out=out)
    (sharded / "checkpoint-2/shards/.metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match="names builtins.print"):
        train(LATEST, out=sharded, fsdp=True)


def test_a_non_finite_step_changes_nothing_and_names_its_clip(train, capsys):
    with worker.inject(train_cogvideox_lora, "nan"):
        out = train("--use_ema --ema_decay 0.5 --checkpointing_steps 1 --max_train_steps 3")
    one, two, three = (read_plain_state(path) for path in list_checkpoints(out))
    for part in ("weights", "optimizer", "ema"):
        torch.testing.assert_close(two[part], one[part], rtol=0, atol=0)
    assert 0 < error(three["weights"], two["weights"]) < 1 and column(out, "skipped") == [0, 1, 0]
    assert "Its clips: videos/00" in capsys.readouterr().err


def test_several_non_finite_steps_end_the_run_but_scaler_overflows_do_not(train, monkeypatch):
    real = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda *args, **kwargs: real(*args, init_scale=2.0**32, **kwargs))
    skipped = column(train("--mixed_precision fp16 --max_train_steps 22"), "skipped")
    assert skipped[:6] == [1] * 6 and skipped[-1] == 0
    monkeypatch.setattr(train_cogvideox_lora, "masked_mean", lambda errors, mask: errors.mean() / 0)
    with pytest.raises(RunError, match="5 steps in a row.*videos/"):
        train("--max_train_steps 9")
