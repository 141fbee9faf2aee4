"""Predictions against the allocator and against closed forms, and the choices made from them."""

import json
import math
import os
import re
import signal

import pytest
import torch
import worker
from helpers import CPU, ROOT, column, edited_script, error, identical, weights

import benchmark
import train_cogvideox_lora
import train_full_fsdp
import trainer
from common.optimizers import make_optimizer
from trainer.engine.counter import measure_peak
from trainer.engine.precision import pack_blocks
from trainer.engine.recompute import tune_blocks
from trainer.engine.trace import Job, trace_step, trace_vae
from trainer.errors import RunError, UserError
from trainer.model import tiny
from trainer.model.cogvideox import Shape, count_tokens, make_inputs, random_batch
from trainer.model.loading import base_from_configs, load_text_encoder, load_vae, open_base
from trainer.model.lora import add_lora
from trainer.model.sampling import decode_latents, decode_within_memory
from trainer.model.tiny import published_configs
from trainer.run import planner
from trainer.run.planner import USABLE, check_vae_fits, text_encoder_fits

SHAPE = Shape(9, 192, 256)


def architecture(layers=4, heads=4):
    configs = published_configs("5b")
    changed = {"num_layers": layers, "num_attention_heads": heads, "text_embed_dim": 256, "time_embed_dim": 64}
    return base_from_configs(configs["transformer"] | changed, configs["vae"], configs["scheduler"])


@pytest.mark.parametrize(
    ("mode", "rank", "precision"),
    [
        ("none", 8, "native"),
        ("selective", 8, "native"),
        ("full", 8, "native"),
        ("selective", None, "native"),
        ("none", 8, "int8"),
    ],
)
def test_the_predicted_peak_is_within_a_tenth_of_the_measured_one(mode, rank, precision):
    from diffusers import CogVideoXTransformer3DModel

    base = architecture()

    def build_and_train():  # all inside the measurement, so that weights and state are measured too
        model = CogVideoXTransformer3DModel(**base.transformer)
        if rank:
            add_lora(model, rank, rank)
        pack_blocks(model, precision, 0, CPU)
        tune_blocks(model, [mode] * 4)
        optimizer = make_optimizer("adamw", model, 1e-4)
        for _ in range(2):
            inputs, target = make_inputs(base, random_batch(base, SHAPE), CPU, torch.float32)
            torch.nn.functional.mse_loss(model(**inputs).sample, target).backward()
            optimizer.step()
            optimizer.zero_grad()

    predicted = trace_step(base, Job(SHAPE, torch.float32, rank=rank, base_precision=precision), [mode] * 4).peak
    assert predicted == pytest.approx(measure_peak(build_and_train, CPU), rel=0.1)


def test_work_is_the_closed_form():
    base, width = architecture(), 256
    tokens = count_tokens(base, SHAPE)
    matmuls, attention = 4 * 24 * tokens * width**2, 4 * 4 * tokens**2 * width
    work = {
        mode: trace_step(base, Job(SHAPE, torch.bfloat16), [mode] * 4).flop for mode in ("none", "selective", "full")
    }
    assert work["none"] == pytest.approx(3 * matmuls + 3.5 * attention, rel=0.01)
    assert work["full"] - work["selective"] == attention
    assert work["selective"] - work["none"] == pytest.approx(matmuls, rel=0.01)


def test_host_memory_is_counted_as_torch_pins_it():
    base = architecture(heads=3)  # a block's input is 576 video and 226 text tokens of 192 values, in 2 bytes each
    assert trace_step(base, Job(SHAPE, torch.bfloat16, rank=8), ["offload"] * 4).host == 4 * (2**18 + 2**17)


def test_auto_takes_the_least_work_that_fits_and_offloads_last():
    base, job = architecture(layers=3), Job(SHAPE, torch.bfloat16, rank=8)
    ladder = [["none", "none"], ["selective", "none"], ["selective"] * 2, ["full", "selective"], ["full"] * 2]
    ladder += [["offload", "full"], ["offload"] * 2]
    traces = [trace_step(base, job, [*modes, "none"]) for modes in ladder]
    for modes, trace in zip(ladder, traces):
        chosen, found = planner.choose_modes(base, job, (trace.peak + 1) / USABLE / 2**30)
        assert chosen == [*modes, "none"] and bool(found.host) == ("offload" in modes)
    assert [trace.flop for trace in traces] == sorted(trace.flop for trace in traces)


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


@pytest.mark.parametrize("target", [TARGETS[1], *(pytest.param(t, marks=pytest.mark.slow) for t in TARGETS)], ids=str)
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
    monkeypatch.setattr("trainer.run.advice.DRY_RUN_BUDGET", 1e-4)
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
    vae = load_vae(base, CPU, torch.float32, tiling=False)
    measured = measure_peak(lambda: vae.decode(torch.zeros(1, 16, 7, 12, 20)), CPU)
    assert trace_vae(base, shape, torch.float32, None, decode=True) == pytest.approx(measured, rel=0.3)
    with pytest.raises(UserError, match="pass --enable_tiling"):
        check_vae_fits(base, [shape], torch.float32, False, budget=0.01)

    full_size = open_base(str(tiny.write_published_configs(tmp_path, "5b")))
    assert [text_encoder_fits(full_size, torch.bfloat16, budget) for budget in (7, 11)] == [False, True]
    tokens = torch.arange(20)[None]
    whole, streamed = (load_text_encoder(base, CPU, torch.float32, streamed)(tokens)[0] for streamed in (False, True))
    assert torch.equal(whole, streamed)


def test_the_benchmark_reports_every_variant(capsys):
    results = benchmark.main(["--shape", "9x32x48", "--rounds", "2", "--no-compile"])
    assert len(results) == 9 and results["stock, checkpointing"]["speedup"] == 1
    assert results["ours, full"]["peak_gib"] < results["ours, auto"]["peak_gib"] < results["stock"]["peak_gib"]
    for figure in ("peak_gib", "predicted_gib"):
        names = ("lossy, about half the frames", "ours, auto", "ours, auto, feed-forward too")
        subset, plain, wider = (results[name][figure] for name in names)
        assert subset < plain < wider
    assert capsys.readouterr().out.count("x ") >= 10


def test_a_repeated_plan_traces_nothing_and_an_edited_step_is_traced_again(model, tmp_path, monkeypatch):
    more = f"--latent_cache_dir {tmp_path}/cache --validation_prompt a"
    first = dry_run(train_cogvideox_lora, model(), tmp_path, more)
    edited = edited_script(
        ROOT / "train_cogvideox_lora.py", {"(prediction, ": "(prediction + model(**inputs).sample, "}
    )
    assert dry_run(edited, model(), tmp_path, more)["tflop_per_step"] > 1.9 * first["tflop_per_step"]
    monkeypatch.setattr("trainer.engine.trace.faked", None)
    monkeypatch.setattr("trainer.run.script.script_model", None)
    assert dry_run(train_cogvideox_lora, model(), tmp_path, more) == first


def test_an_explicit_mode_survives_a_broken_tracer(train, tmp_path, monkeypatch, capsys):
    expected = weights(train("--recompute selective"))
    monkeypatch.setattr("trainer.engine.counter.FakeTensorMode", None)
    more = f"--recompute selective --memory_budget 5 --latent_cache_dir {tmp_path}/cache"
    assert identical(weights(train(more)), expected) and "2 selective; memory is not planned" in capsys.readouterr().out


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

    out, seen, real = train("--learning_rate 5e-2"), [], sample.decode_within_memory
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sample, "decode_within_memory", lambda *args: seen.append(args[2]) or real(*args))
    line = f"--pretrained_model_name_or_path {model()} --lora {out} --prompt a --num_inference_steps 2".split()
    sample.main(line)
    monkeypatch.setattr("trainer.run.planner.trace_vae", lambda *args, **kwargs: 0)  # the tiny VAE is the larger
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


def test_decoding_goes_on_in_smaller_tiles(model):
    base, shape = open_base(str(model())), Shape(1, 32, 48)
    vae, latents = load_vae(base, CPU, torch.float32, tiling=False), torch.randn(1, 1, 16, 4, 6)
    expected = decode_latents(base, vae, latents, shape)
    with worker.at_call(vae, "decode", 1, run_out):
        assert torch.equal(decode_within_memory(base, vae, latents, shape), expected)
    assert vae.use_tiling and vae.tile_sample_min_height == 144


def test_a_containers_limit_counts(tmp_path):
    from common.device import _left_in_container

    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nshmem 100\n")
    for limit, left in (("1000\n", 600), ("max\n", math.inf)):
        (tmp_path / "memory.max").write_text(limit)
        assert _left_in_container(tmp_path) == left


def with_more_passes(condition):
    passes = f"sum(model(**inputs).sample for _ in range(3 if {condition} else 1))"
    return edited_script(
        ROOT / "train_cogvideox_lora.py", {"model(**inputs).sample": passes, "import math": "import os"}
    )


@pytest.mark.parametrize(
    "condition",
    [
        "batch.step % 6 == 5",
        "not (1 + batch.step) % 70",
        "batch.step > 500.5 and batch.step % 97 == 11",
        "[0, 1, 0][batch.step % 3]",
    ],
)
def test_the_plan_is_for_the_most_expensive_kind_of_step(condition, model, tmp_path):
    more = f"--latent_cache_dir {tmp_path}/cache --max_train_steps 1000 --recompute none"
    always, sometimes = (dry_run(with_more_passes(text), model(), tmp_path, more) for text in ("True", condition))
    assert sometimes == always


def test_a_cached_count_says_so_and_never_refuses_a_run(model, tmp_path, monkeypatch, capsys):
    more = f"--latent_cache_dir {tmp_path}/cache --recompute none --height 256 --width 256"
    named, hidden = (with_more_passes(f"os.getenv({name})") for name in ("'MORE'", "'more'.upper()"))
    monkeypatch.setenv("MORE", "1")
    three = [dry_run(script, model(), tmp_path, more)["peak_gib"] for script in (named, hidden)]
    assert "cached" not in capsys.readouterr().out
    monkeypatch.delenv("MORE")
    one = dry_run(named, model(), tmp_path, more)["peak_gib"]
    assert one < three[0] / 2 and dry_run(hidden, model(), tmp_path, more)["peak_gib"] == three[1]
    assert "cached counts" in capsys.readouterr().out
    assert dry_run(hidden, model(), tmp_path, f"{more} --memory_budget {1.2 * one}")["peak_gib"] == one


@pytest.mark.parametrize("more", ["--check_data", ""])
def test_an_error_in_the_trace_is_said_and_no_column_is_called_unread(more, flags, clips, tmp_path, capsys):
    (tmp_path / "table.csv").write_text("file_name,text,weight\nvideos/000.mp4,a,1\n")
    script = with_more_passes("clean[clean > 0].numel() and batch.samples[0].columns['weight']")
    script.math = math
    script.main(flags(tmp_path / "out", f"--rank 4 --dataset_file {tmp_path}/table.csv {more}"))
    said = capsys.readouterr().err
    assert "the step cannot be counted" in said and "nothing reads" not in said
