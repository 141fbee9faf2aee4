"""The choices that a run makes from its plan, and what it does when a step takes more."""

import gc
import json
import math
import os
import re
import signal
from collections import Counter

import pytest
import torch
import worker
from helpers import CPU, column, error, weights

import benchmark
import train_cogvideox_lora
import train_full_fsdp
import trainer
from tools import tiny
from trainer.errors import RunError, UserError
from trainer.model.cogvideox import Shape
from trainer.model.finding import open_base
from trainer.model.loading import load_text_encoder, load_vae
from trainer.model.sampling import decode_latents
from trainer.plan.search import Budget, SamplePlan, check_vae_fits, text_encoder_fits
from trainer.sampling import driver
from trainer.sampling.sampler import Sampler, decode

TEXT_LENGTH = 226


def dry_run(script, folder, out, more):
    script.main(f"--pretrained_model_name_or_path {folder} --output_dir {out} --dry_run {more}".split())
    return json.loads((out / "plan.json").read_text())


TARGETS = [
    ("5b", "--rank 64 --memory_budget 70", 950),
    ("5b", "--rank 64 --memory_budget 22.5", 1100),
    ("5b", "--rank 64 --memory_budget 11 --base_precision fp8", 1300),
    ("5b", "--rank 64 --memory_budget 7 --base_precision nf4", 1300),
    ("1.5-5B", "--memory_budget 22.5", 6000),
    ("5b", "--plan_ranks 8 --memory_budget 22.5", 1600),
]


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_full_size_plans_from_the_configs_alone(target, tmp_path, no_weights):
    kind, more, most_work = target
    script = train_full_fsdp if "plan_ranks" in more else train_cogvideox_lora
    plan = dry_run(script, tiny.write_published_configs(tmp_path / "configs", kind), tmp_path, more)
    assert plan["fits"] and plan["peak_gib"] < plan["budget_gib"] and 900 < plan["tflop_per_step"] <= most_work


def test_plans_are_per_rank_and_for_the_largest_bucket(model, tmp_path):
    def plan(more):
        return dry_run(
            train_full_fsdp, model(), tmp_path, f"--use_ema --video_resolution_buckets 9x32x32 17x256x256 {more}"
        )

    one, four, split = plan(""), plan("--plan_ranks 4"), plan("--plan_ranks 2 --context_parallel 2")
    assert one["shape"] == "17x256x256" and one["ema_gib"] * 2**30 == 4 * 1262912
    assert four["optimizer_gib"] == one["optimizer_gib"] / 4 == plan("--plan_ranks 8 --dp_replicate 2")["optimizer_gib"]
    assert split["tflop_per_step"] == pytest.approx(one["tflop_per_step"] / 2, rel=0.02)
    offloaded = plan("--cpu_offload")
    assert offloaded["optimizer_gib"] == 0 and offloaded["host_gib"] > one["optimizer_gib"]


def test_when_nothing_fits_the_flags_that_it_names_do(train, model, tmp_path):
    least = dry_run(train_cogvideox_lora, model(), tmp_path, "--rank 4 --mixed_precision no --offload_activations")
    budget = f"--memory_budget {0.9 * least['peak_gib']}"
    with pytest.raises(UserError, match="Each of these would fit: ") as refusal:
        train(budget)
    remedies = str(refusal.value).partition("would fit: ")[2].rstrip(".").split("; ")
    assert len(remedies) >= 2
    for remedy in remedies:
        assert column(train(f"{budget} {remedy}"), "step") == [1, 2]


def test_a_dry_run_refuses_only_a_budget_that_was_given(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("trainer.plan.search.DRY_RUN_BUDGET", 1e-4)
    assert not dry_run(train_cogvideox_lora, model(), tmp_path, "--recompute none")["fits"]
    assert "over the budget" in capsys.readouterr().err
    with pytest.raises(UserError, match="over the budget"):
        dry_run(train_cogvideox_lora, model(), tmp_path, "--recompute none --memory_budget 1e-4")


def test_a_real_out_of_memory_error_gets_advice(train, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(trainer, "mean_losses", fail)
    with pytest.raises(RunError, match="out of memory.*--memory_budget.*fit"):
        train()


def test_encoding_and_sampling_keep_to_the_budget(model, tmp_path):
    base, shape = open_base(str(model())), Shape(25, 96, 160)
    with pytest.raises(UserError, match="pass --enable_tiling"):
        check_vae_fits(base, [shape], torch.float32, False, Budget(0.01))

    full_size = open_base(str(tiny.write_published_configs(tmp_path, "5b")))
    assert [text_encoder_fits(full_size, torch.bfloat16, Budget(budget)) for budget in (7, 11)] == [False, True]
    tokens = torch.arange(20)[None]
    whole, streamed = (load_text_encoder(base, CPU, torch.float32, streamed)(tokens)[0] for streamed in (False, True))
    assert torch.equal(whole, streamed)


def test_the_benchmark_reports_every_variant(capsys, monkeypatch):
    monkeypatch.setattr(benchmark, "HOST_BLOCKS", 1)
    results = benchmark.main(["--shape", "9x32x48", "--rounds", "2", "--no-compile"])
    assert Counter(name.partition(",")[0] for name in results) == dict(stock=2, ours=5, lossy=1, optimizer=2, host=8)
    assert results["stock, checkpointing"]["speedup"] == results["host, stock, checkpointing"]["share"] == 1
    assert results["ours, full"]["peak_gib"] < results["ours, auto"]["peak_gib"] < results["stock"]["peak_gib"]
    for figure in ("peak_gib", "predicted_gib"):
        names = ("lossy, about half the frames", "ours, auto", "ours, auto, feed-forward too")
        subset, plain, wider = (results[name][figure] for name in names)
        assert subset < plain < wider
    assert capsys.readouterr().out.count("x ") >= 10


@pytest.mark.parametrize("step", [1, 3])
def test_after_running_out_of_memory_auto_goes_on_with_a_leaner_plan(step, train, capsys):
    def fail(found):
        raise torch.OutOfMemoryError

    more = "--max_train_steps 4 --height 128 --width 128"
    with worker.at_call(train_cogvideox_lora, "masked_mean", step, fail):
        out = train(more)
    first, second = re.findall(r"recompute +([^;]*)", capsys.readouterr().out)
    assert first == "2 none" != second and column(out, "step") == [1, 2, 3, 4]
    assert error(weights(out), weights(train(more))) < 1e-4


def test_samples_are_the_same_when_they_are_made_in_less_memory(model, train, tmp_path, monkeypatch, capsys):
    import sample

    out, seen, real = train("--learning_rate 5e-2"), [], driver.decode
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver, "decode", lambda *args: seen.append(args[1]) or real(*args))
    line = f"--pretrained_model_name_or_path {model()} --lora {out} --prompt a --num_inference_steps 2".split()
    sample.main(line)
    monkeypatch.setattr("trainer.plan.search.count_vae", lambda *args, **kwargs: 0)  # the tiny VAE is the larger
    sample.main([*line, "--memory_budget", "0.005"])
    assert re.search("with [12] blocks", capsys.readouterr().out)
    torch.testing.assert_close(seen[1], seen[0], atol=1e-4, rtol=0)
    sample.main([*line, "--base_precision", "int8"])
    assert 1e-4 < error({"": seen[2]}, {"": seen[0]}) < 0.05


def run_out(found):
    raise torch.OutOfMemoryError


def test_a_leaner_attempt_goes_on_from_the_checkpoint_that_was_asked_for(train):
    more = "--max_train_steps 3 --checkpointing_steps 1 --height 128 --width 128"
    out = train(more)
    with worker.at_call(trainer, "place_model", 1, run_out):
        train(f"{more} --resume_from_checkpoint checkpoint-1 --learning_rate 1e-2", out=out)
    assert column(out, "lr") == [1e-3, 1e-2, 1e-2]


@pytest.mark.parametrize("where", ["update_ema", "masked_mean"])
def test_there_is_no_leaner_attempt_after_unsaved_steps_or_a_request_to_stop(where, train):
    def fail(found):
        if where == "masked_mean":
            os.kill(os.getpid(), signal.SIGTERM)
        run_out(found)

    with worker.at_call(train_cogvideox_lora, where, 3, fail), pytest.raises(RunError, match="out of memory"):
        train("--max_train_steps 4 --use_ema --height 128 --width 128")


def test_decoding_goes_on_in_smaller_tiles(model, capsys):
    base, shape = open_base(str(model())), Shape(1, 32, 48)
    vae, latents = load_vae(base, CPU, torch.float32, tiling=False), torch.randn(1, 1, 16, 4, 6)
    expected = decode_latents(base, vae, latents, shape)
    sampler = Sampler(base, CPU, vae, SamplePlan(None, False, None, 0, 0), {}, None, 8)
    with worker.at_call(vae, "decode", 1, run_out):
        assert torch.equal(decode(sampler, latents, shape), expected)
    assert "tiles of 200x144" in capsys.readouterr().err and not vae.use_tiling


def test_a_containers_limit_counts(tmp_path):
    from common.device import _left_in_container

    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nshmem 100\n")
    for limit, left in (("1000\n", 600), ("max\n", math.inf)):
        (tmp_path / "memory.max").write_text(limit)
        assert _left_in_container(tmp_path) == left


def test_a_dry_run_leaves_the_garbage_collector_on_when_it_fails(model, tmp_path):
    with pytest.raises(UserError, match="over the budget"):
        dry_run(train_cogvideox_lora, model(), tmp_path, "--recompute none --memory_budget 1e-4")
    assert gc.isenabled()
