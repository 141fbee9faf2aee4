"""Whatever ends a run saves it first, and nothing that a person made is written over."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import worker
import yaml
from helpers import ROOT, column, identical, weights

import sample
import train_cogvideox_lora
import train_full_fsdp
from common.checkpointing import checkpoint_step, list_checkpoints
from trainer.console import warn_once
from trainer.errors import RunError, UserError

LATEST = "--resume_from_checkpoint latest"
both = pytest.mark.parametrize("fsdp", [False, True])


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("common.checkpointing._RETRY_SECONDS", (0, 0))
    warn_once.cache_clear()


def in_step(number, action, fsdp=False):
    script = train_full_fsdp if fsdp else train_cogvideox_lora
    return worker.at_call(script, "masked_mean", number, lambda found: (action(), found)[1])


def checkpoints(out):
    return [checkpoint_step(path) for path in list_checkpoints(out)]


def test_ctrl_c_is_answered_at_once_and_saves_after_the_pipe_has_closed(flags, tmp_path):
    slow = "import torch, train_cogvideox_lora as s, trainer as t; real = t.mean_losses; x = torch.ones(2000, 2000)\n"
    slow += "t.mean_losses = lambda found: (print('busy', flush=True), torch.matrix_power(x, 2**30), real(found))[2]\n"
    command = [sys.executable, "-c", f"{slow}t.run_script(s.main)", *flags(tmp_path, "--rank 4 --max_train_steps 9")]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if "busy" in line)
        process.send_signal(signal.SIGINT)
        assert "second Ctrl-C" in next(line for line in process.stdout if "SIGINT" in line)
        assert column(tmp_path, "step") == []  # still inside that one operator
        process.stdout.close()
        assert process.wait(timeout=120) == 0
    assert checkpoints(tmp_path) == [1]


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_other_signals_stop_as_sigterm_does_unless_they_are_ignored(name, train):
    number = getattr(signal, name)
    for handler, expected in ((signal.SIG_DFL, [2]), (signal.SIG_IGN, [4])):
        before = signal.signal(number, handler)
        with in_step(2, lambda: os.kill(os.getpid(), number)):
            assert checkpoints(train("--max_train_steps 4")) == expected
        assert signal.signal(number, before) == handler


@both
@pytest.mark.parametrize("failure", ["cache", "bug", "memory", "exit"])
def test_an_error_between_updates_saves_first(failure, fsdp, train, tmp_path):
    def fail():
        if failure != "cache":
            raise {"bug": KeyError, "memory": torch.OutOfMemoryError, "exit": SystemExit}[failure]
        shutil.rmtree(tmp_path / "cache")

    more, out = (
        f"--max_train_steps 4 --use_ema --recompute none --latent_cache_dir {tmp_path}/cache {LATEST}",
        tmp_path / "out",
    )
    with in_step(2 if failure == "cache" else 3, fail, fsdp), pytest.raises((RunError, KeyError, SystemExit)):
        train(more, out=out, fsdp=fsdp)
    assert checkpoints(out) in ([[2], [3]] if failure == "cache" else [[2]])  # the third batch may have been drawn
    assert identical(weights(train(more, out=out, fsdp=fsdp) / "ema"), weights(train(more, fsdp=fsdp) / "ema"))
    assert column(out, "step") == [1, 2, 3, 4]


def test_an_error_inside_an_update_saves_nothing(train, tmp_path):
    with worker.at_call(train_cogvideox_lora, "update_ema", 2, lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        train("--use_ema", out=tmp_path)
    assert checkpoints(tmp_path) == []


def test_a_moved_metrics_file_is_written_again(train, tmp_path):
    with in_step(3, lambda: (tmp_path / "metrics.csv").rename(tmp_path / "mine.csv")):
        train("--max_train_steps 4", out=tmp_path)
    assert column(tmp_path, "step") == column(tmp_path / "checkpoint-4", "step") == [1, 2, 3, 4]


def refusing(monkeypatch, name, times):
    real, left = os.replace, [times]

    def replace(source, target):
        if Path(target).name == name and left[0]:
            left[0] -= 1
            raise PermissionError(errno.EACCES, "held by a scanner", str(target))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


def test_reports_and_trackers_never_end_a_run(train, monkeypatch, capsys):
    refusing(monkeypatch, "report.html", 100)
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", lambda *args: 1 / 0)
    assert checkpoints(train("--report_to tensorboard")) == [2]
    said = capsys.readouterr().err
    assert said.count("report.html could not be written") == said.count("tensorboard is missing some") == 1


def test_a_refused_rename_of_a_checkpoint_is_retried_and_the_checkpoint_kept(train, monkeypatch, tmp_path, capsys):
    refusing(monkeypatch, "checkpoint-2", 1)
    straight = train()
    refusing(monkeypatch, "checkpoint-2", 6)
    with pytest.raises(PermissionError):
        train(out=tmp_path / "held")
    assert identical(weights(train(LATEST, out=tmp_path / "held")), weights(straight))
    assert "already at step 2" in capsys.readouterr().out


def test_what_a_person_wrote_or_edited_stays(train, tmp_path):
    out = tmp_path / "out"
    (out / "samples").mkdir(parents=True)
    mine = {"config.yaml": "seed: 3  # my notes\n", "samples/holiday.mp4": "mine"}
    for name, text in mine.items():
        (out / name).write_text(text)
    train(f"--config {out}/config.yaml", out=out)
    assert yaml.safe_load((out / "config.2.yaml").read_text())["seed"] == 3
    for name in ("README.md", "config.2.yaml"):
        mine[name] = (out / name).read_text().replace("seed: 3", "seed: 4").replace("## Usage", "## My usage")
        (out / name).write_text(mine[name])
    train(f"--config {out}/config.yaml --overwrite_output_dir", out=out)
    assert {name: (out / name).read_text() for name in mine} == mine


def test_going_back_sets_later_exports_samples_and_metrics_aside(train):
    more = "--max_train_steps 3 --export_steps 1 --validation_steps 1 --validation_prompt a --num_inference_steps 1"
    out = train(more, fsdp=True)
    later = weights(out / "export-3")
    train(f"{more} --learning_rate 1e-2 --resume_from_checkpoint checkpoint-1", out=out, fsdp=True)
    aside = out / "replaced-1"
    assert identical(weights(aside / "export-3"), later) and not identical(weights(out / "export-3"), later)
    assert sorted(path.name[10] for path in aside.glob("samples/*")) == ["2", "3"] and (out / "export-1").exists()
    assert column(aside, "lr") == [1e-3] * 3 and column(out, "lr") == [1e-3, 1e-2, 1e-2]


def test_the_last_healthy_checkpoint_outlives_a_divergence(train):
    more = f"--checkpointing_steps 1 --checkpoints_total_limit 1 --max_train_steps 20 {LATEST}"
    out = train(f"{more} --stop_at_step 3")
    healthy = weights(out)
    assert checkpoints(out) == [2, 3]
    with pytest.raises(RunError, match="not finite|non-finite"):
        train(f"{more} --learning_rate 1e15", out=out)
    assert identical(weights(out / "checkpoint-3"), healthy) and len(checkpoints(out)) <= 3


def test_a_checkpoint_without_its_metrics_leaves_the_runs_own(train):
    out = train()
    (out / "checkpoint-2/metrics.csv").unlink()
    assert column(train(f"{LATEST} --max_train_steps 3", out=out), "step") == [1, 2, 3]


def test_sample_keeps_the_last_sample_and_other_files(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    line = f"--pretrained_model_name_or_path {model()} --prompt a --num_inference_steps 1".split()
    for more in ([], [], ["--output=~/s.mp4"]):
        sample.main([*line, *more])
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "s.mp4", "sample-1.mp4", "sample.mp4"]
    Path("notes.txt").write_text("mine")
    with pytest.raises(UserError, match="would replace notes.txt"):
        sample.main([*line, "--output", "notes.txt"])


def test_a_ruinous_last_step_does_not_remove_the_checkpoint_before_it(train):
    out = train()
    train(f"{LATEST} --max_train_steps 3 --learning_rate 1e15 --checkpoints_total_limit 1", out=out)
    assert checkpoints(out) == [2, 3]


def test_an_export_outlives_going_back_though_its_checkpoint_is_gone(train):
    out = train("--max_train_steps 4 --checkpointing_steps 2")
    final = weights(out)
    shutil.rmtree(out / "checkpoint-4")
    train(f"{LATEST} --max_train_steps 3", out=out)
    assert identical(weights(out / "replaced-1"), final) and column(out / "replaced-1", "step") == [1, 2, 3, 4]


def test_damaged_and_renamed_checkpoints_do_not_push_out_sound_ones(train):
    out = train("--max_train_steps 4 --checkpointing_steps 1")
    (out / "checkpoint-3/state.pt").write_bytes(b"")
    shutil.copytree(out / "checkpoint-1", out / "checkpoint-9999")
    train(f"{LATEST} --max_train_steps 4 --checkpoints_total_limit 2", out=out)
    assert checkpoints(out) == [2, 3, 4] and (out / "replaced-1/checkpoint-9999").is_dir()


def test_going_back_to_another_branch_sticks_and_a_renamed_checkpoint_resumes(train):
    out = train("--checkpointing_steps 1")
    first = weights(out)
    train("--resume_from_checkpoint checkpoint-1 --learning_rate 0.5", out=out)
    train("--resume_from_checkpoint replaced-1/checkpoint-2 --max_train_steps 3", out=out)
    assert identical(weights(out), weights(train("--max_train_steps 3"))) and checkpoints(out) == [1, 3]
    other = train()
    (other / "checkpoint-2").rename(other / "best")
    assert identical(weights(train("--resume_from_checkpoint best", out=other)), first)


def test_the_models_folder_is_no_output_folder(train, model):
    with pytest.raises(UserError, match="base model's folder"):
        train("--overwrite_output_dir", out=model("5b"))


def test_an_outdated_or_damaged_export_is_named(train, capsys):
    out = train()
    with in_step(1, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        train(f"{LATEST} --max_train_steps 9", out=out)
    file = out / "pytorch_lora_weights.safetensors"
    file.write_bytes(file.read_bytes()[:-64] + bytes(64))
    train(f"--init_lora {out}")
    said = capsys.readouterr().err
    assert "those after step 2; " in said and "do not match their checksum" in said
