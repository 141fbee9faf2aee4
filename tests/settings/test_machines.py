"""Stand-ins for the machines that people have. Each gets the right choice or message, before any download."""

import errno
import os
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, identical, weights

import sample
from common.device import GIB, best_device
from tools.tiny import make_tiny_model, write_published_configs
from train_cogvideox_lora import make_model, step_loss
from trainer.console import command_line, run_script, warn_once
from trainer.errors import RunError, UserError
from trainer.model.cogvideox import Shape
from trainer.model.finding import open_base
from trainer.plan.advice import check_plan
from trainer.plan.search import Budget, check_vae_fits, find_budget
from trainer.run.planning import plan_run
from trainer.run.script import Script, Setup
from trainer.settings.derived import compute_dtype, training_shapes
from trainer.settings.hardware import find_gpu_problem
from trainer.settings.read import read_settings


@pytest.fixture
def card(monkeypatch):
    """Pretend to have a card, as far as settings and plans look."""

    def pretend(capability=(8, 6), free=23.0, ram=64.0):
        properties = SimpleNamespace(name="Stand-in", total_memory=(free + 0.5) * GIB)
        answers = {"is_available": True, "device_count": 1, "get_device_capability": capability}
        answers |= {"is_bf16_supported": capability >= (8, 0), "get_arch_list": ["sm_75", "sm_80", "sm_90a"]}
        answers |= {"get_device_properties": properties, "mem_get_info": (free * GIB, properties.total_memory)}
        stand_in = SimpleNamespace(
            **vars(torch.cuda) | {name: mock.Mock(return_value=v) for name, v in answers.items()}
        )
        ours = SimpleNamespace(**vars(torch) | {"cuda": stand_in})  # torch itself must not believe it
        for module in ("common.device", "trainer.settings.hardware", "trainer.plan.search"):
            monkeypatch.setattr(f"{module}.torch", ours)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=ram * GIB, total=ram * GIB))

    return pretend


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *args, **kwargs: pytest.fail("a download"))
    monkeypatch.chdir(tmp_path)
    warn_once.cache_clear()


def settings(model, more="", sharded=False):
    return read_settings(f"--pretrained_model_name_or_path {model} --data_root . {more}".split(), sharded)


def full_size(kind):
    return write_published_configs(Path(kind), kind)


def plan_for(kind, more):
    args, base = settings(full_size(kind), f"--rank 64 {more}")
    setup, shapes = Setup(args, base, best_device(), compute_dtype(args)), training_shapes(args)
    budget = find_budget(setup.device, args.memory_budget, args.host_memory_budget)
    plan = plan_run(
        setup, Script(make_model, step_loss), shapes, shapes[0] if args.validation_prompt else None, budget, "native"
    )
    check_plan(plan)
    return plan


def test_an_old_driver_is_named_first_and_keeps_a_large_model_off_the_cpu(model, monkeypatch, capsys):
    def is_available():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020).", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    settings(model())
    said = capsys.readouterr()
    assert said.out.startswith("device     cpu") and re.search("driver is too old.*580.*whl/cu126", said.err)
    with pytest.raises(UserError, match="too large to fall back on the CPU"):
        settings(full_size("5b"))


@pytest.mark.parametrize(("answer", "build"), [("RTX 4070, 581.29, 8.9", "cu130"), ("GTX 1080, 581.29, 6.1", "cu126")])
def test_a_cpu_only_torch_beside_a_card_gets_its_install_command(answer, build, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: SimpleNamespace(stdout=f"{answer}\n"))
    assert find_gpu_problem() is None  # the tests hide all cards on purpose
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert re.fullmatch(f"{answer[:8]} is there, .*for the CPU only.*whl/{build}", find_gpu_problem())


def test_a_card_that_this_torch_has_no_kernels_for(card):
    card(capability=(6, 1))
    with pytest.raises(UserError, match="is sm_61, and this torch starts at sm_75.*cu126"):
        settings("someone/model")


def test_a_card_without_bf16(card, model, capsys):
    card(capability=(7, 5), free=14.6)
    assert settings(model())[0].mixed_precision == "fp16" and capsys.readouterr().out.startswith("device     cuda:0")
    sample.main(f"--pretrained_model_name_or_path {model()} --prompt a --dry_run".split())
    assert "torch.float16" in capsys.readouterr().out
    with pytest.raises(UserError, match="bf16, which this GPU lacks"):
        settings("someone/model", sharded=True)


def test_the_cards_snippet_takes_fp16_there(train):
    snippet = (train() / "README.md").read_text().partition("\ndtype")[2].partition("pipe = ")[0]
    for has_bf16, expected in ((True, "bf16"), (False, "fp16")):
        cuda = SimpleNamespace(is_available=lambda: True, is_bf16_supported=mock.Mock(return_value=has_bf16))
        exec(f"dtype{snippet}", names := {"torch": SimpleNamespace(cuda=cuda, bfloat16="bf16", float16="fp16")})
        assert names["dtype"] == expected


@pytest.mark.slow
def test_a_host_of_12_gb_is_not_asked_to_pin_more(card):
    card(free=11, ram=10.5)
    with pytest.raises(UserError, match=r"keeps [\d.]+ GiB in CPU RAM, which is over the 8.5 GiB"):
        plan_for("1.5-5B", "--base_precision nf4")


def test_a_card_smaller_than_the_budget_is_planned_for_as_it_is(card, capsys):
    card(free=10)
    plan = plan_for("2b", "--memory_budget 22.5")
    assert (
        plan.budget.gib == 10 and 8 < plan.peak / GIB <= 9.2 and "more than the GPU has free" in capsys.readouterr().err
    )


def test_2b_does_everything_in_fp16_on_a_t4_with_12_gb_of_ram(card, capsys):
    card(capability=(7, 5), free=14.6, ram=10.5)
    plan = plan_for("2b", "--validation_prompt a")
    assert plan.job.dtype == torch.float16 and plan.cost.host == 0 and 0 < plan.sampling.peak < 13.8 * GIB
    sample.main(["--pretrained_model_name_or_path", "2b", "--prompt", "a", "--dry_run"])
    assert "with 0 blocks" in capsys.readouterr().out


def test_5b_trains_validates_and_samples_in_7_gib(card, capsys):
    card(free=7)
    plan = plan_for("5b", "--base_precision nf4 --validation_prompt a")
    assert 0 < plan.sampling.peak <= plan.peak <= 6.2 * GIB
    check_vae_fits(open_base("5b"), [Shape(49, 480, 720)], torch.bfloat16, True, Budget(7, on_cuda=True))
    sample.main(["--pretrained_model_name_or_path", "5b", "--prompt", "a", "--dry_run"])
    assert float(re.search(r"([\d.]+) GiB of 7, with [1-9]", capsys.readouterr().out)[1]) <= 6.2
    with pytest.raises(UserError, match="--base_precision nf4 would fit"):
        sample.main(
            ["--pretrained_model_name_or_path", "5b", "--prompt", "a", "--dry_run", "--host_memory_budget", "0.1"]
        )


def test_windows_lacks_nccl_and_triton(card, monkeypatch):
    card()
    monkeypatch.setattr(dist, "is_nccl_available", lambda: False)
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UserError, match="need NCCL.*WSL 2"):
        settings("someone/model", sharded=True)
    with pytest.raises(UserError, match="needs Triton"):
        settings("someone/model", "--compile")


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_run_needs_none_of_the_calls_that_windows_lacks(fsdp, train, monkeypatch):
    def open_file(path, *args, **kwargs):
        if os.path.isdir(path) and "dir_fd" not in kwargs:
            raise PermissionError(errno.EACCES, "a folder", str(path))
        return real(path, *args, **kwargs)

    expected, real = weights(train(fsdp=fsdp)), os.open
    monkeypatch.delattr(dist, "HashStore")
    for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
        monkeypatch.delattr(signal, name)
    monkeypatch.setattr("common.checkpointing.os", SimpleNamespace(**vars(os) | {"open": open_file}))
    out = train("--stop_at_step 1", fsdp=fsdp)
    assert identical(weights(train("--resume_from_checkpoint latest", out=out, fsdp=fsdp)), expected)


def test_the_1_5_example_trains_with_comfyuis_image_and_anything_else_is_warned_of(model, capsys):
    settings(model("1.5-5B-I2V"), f"--config {ROOT}/examples/lora-1.5-i2v.yaml --validation_images a.png")
    assert "ComfyUI" not in capsys.readouterr().err
    settings(model("1.5-5B-I2V"), "--lora_formats comfyui")
    assert "and these weights by 1.43" in capsys.readouterr().err


@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_an_rtx_50_with_an_old_driver_is_told_to_update_it(cuda, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("trainer.settings.hardware._ask_the_driver", lambda: ("RTX 5070", 572, (12, 0)))
    assert "Update the driver to 580" in find_gpu_problem() and "cu126" not in find_gpu_problem()


def test_what_would_crash_late_on_this_gpu_is_refused_at_the_start(card, model, monkeypatch):
    card((8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    with pytest.raises(UserError, match="--compile cannot use fp8"):
        settings(model(), "--compile --base_precision fp8")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UserError, match="adamw-ao-8bit needs Triton"):
        settings(model(), "--optimizer adamw-ao-8bit")


@pytest.mark.parametrize(
    ("release", "expected"), [("6.6.87-microsoft-standard-WSL2", None), ("6.8.0", "expandable_segments:True")]
)
def test_expandable_segments_are_off_under_wsl(release, expected, monkeypatch):
    monkeypatch.setattr("platform.release", lambda: release)
    with mock.patch.dict(os.environ, clear=True):
        run_script(lambda: None)
        assert os.environ.get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_windows_quotes(monkeypatch):
    monkeypatch.setattr("trainer.console.sys", SimpleNamespace(platform="win32"))
    assert command_line("python", r"C:\my runs\a", r"D:\b") == r'python "C:\my runs\a" D:\b'


def test_a_dropped_download_is_not_blamed_on_the_name(monkeypatch):
    failure = RuntimeError("Data processing error: error decoding response body")
    monkeypatch.setattr("huggingface_hub.snapshot_download", mock.Mock(side_effect=failure))
    with pytest.raises(RunError, match="broke off.*run again"):
        open_base("someone/model")


def test_a_fun_2b_model_is_told_how_its_own_code_differs(tmp_path, capsys):
    settings(make_tiny_model(tmp_path / "fun", "2b", transformer={"in_channels": 33}))
    assert re.search("position table.*snr_shift_scale", capsys.readouterr().err)
