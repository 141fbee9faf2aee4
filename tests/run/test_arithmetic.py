"""The plan's arithmetic against a trace of every operator, an H100's allocator, a CPU's allocator and closed forms.

traced_steps.csv was counted by release 759d366, which ran each step on tensors without data. A mode that ends in +
leaves the last block without recomputation.
"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import yaml
from helpers import CPU

from benchmark import lora_job, measure_peak, random_batch
from common.optimizers import make_optimizer
from tools.tiny import published_configs
from trainer.engine.precision import pack_blocks
from trainer.engine.recompute import tune_blocks
from trainer.fast_paths import fast_paths
from trainer.model.cogvideox import Shape, count_tokens, make_inputs
from trainer.model.finding import base_from_configs
from trainer.model.loading import load_transformer
from trainer.model.lora import add_lora
from trainer.plan.arithmetic import Job, count_decoder_backward, count_denoising, count_step, count_vae
from trainer.plan.search import USABLE, Budget, choose_modes
from trainer.plan.sizes import size_of
from trainer.settings.values import parse_shape

SHAPE = Shape(9, 192, 256)
ROWS = list(csv.DictReader((Path(__file__).parent / "traced_steps.csv").read_text().splitlines()))
ATTENTION, FEED_FORWARD = ("to_q", "to_k", "to_v", "to_out.0"), ("ff.net.0.proj", "ff.net.2")
TARGETS = {"attention": ATTENTION, "all": ATTENTION + FEED_FORWARD, "qv": ("to_q", "to_v"), "ff": FEED_FORWARD}


def architecture(kind="5b", **changes):
    configs = published_configs(kind)
    return base_from_configs(configs["transformer"] | changes, configs["vae"], configs["scheduler"])


def small(layers=4, heads=4):
    return architecture(num_layers=layers, num_attention_heads=heads, text_embed_dim=256, time_embed_dim=64)


def job_for(base, shape, dtype, rank, targets=ATTENTION):
    if rank:
        return lora_job(base, shape, dtype, rank, targets)
    model = load_transformer(replace(base, weightless=True), dtype).requires_grad_(True)
    return Job(size_of(model), count_tokens(base, shape), dtype)


@cache
def published(kind, targets, rank, ranks, is_fast):
    base = architecture(kind)
    with fast_paths(is_fast == "1"):
        job = job_for(base, base.native_shape, base.native_dtype, int(rank or 0), TARGETS.get(targets))
    return base, replace(job, shards=int(ranks) if ranks else None)


@pytest.mark.parametrize("kind", ["2b", "5b", "5b-I2V", "1.5-5B", "1.5-5B-I2V"])
def test_the_plan_is_at_most_2_percent_under_and_6_over_the_trace_and_its_work_within_3(kind):
    rows = [row for row in ROWS if row["kind"] == kind]
    assert rows
    for row in rows:
        base, job = published(*list(row.values())[:5])
        changes = {name: yaml.safe_load(value) for name, value in (pair.split("=") for pair in row["changes"].split())}
        if "shape" in changes:
            changes["tokens"] = count_tokens(base, parse_shape(changes.pop("shape")))
        job, mode = replace(job, **changes), row["mode"]
        modes = [mode.rstrip("+")] * (len(job.model.blocks) - 1) + ["none" if mode.endswith("+") else mode]
        cost = count_denoising(job) if mode == "sample" else count_step(job, modes)
        assert 0.98 <= cost.peak / 2**20 / int(row["peak_mib"]) <= 1.06, row
        assert mode == "sample" or cost.flop / 1e12 == pytest.approx(float(row["tflop"]), rel=0.03), row


@pytest.mark.parametrize(
    ("modes", "gib"),
    [(["full"] * 42, 17.56), (["selective"] * 42, 21.86)],
    ids=["full", "selective"],
)
def test_the_peaks_measured_on_an_h100_hold(modes, gib):
    assert 0.98 <= count_step(published("5b", "attention", "64", "", "1")[1], modes).peak / 2**30 / gib <= 1.06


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

    base = small()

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

    job = replace(job_for(base, SHAPE, torch.float32, rank), base_precision=precision)
    assert count_step(job, [mode] * 4).peak == pytest.approx(measure_peak(build_and_train, CPU), rel=0.1)


def test_work_is_the_closed_form():
    job, width = job_for(small(), SHAPE, torch.bfloat16, None), 256
    matmuls, attention = 4 * 24 * job.tokens * width**2, 4 * 4 * job.tokens**2 * width
    work = {mode: count_step(job, [mode] * 4).flop for mode in ("none", "selective", "full")}
    assert work == {
        "none": 3 * matmuls + 3.5 * attention,
        "selective": 4 * matmuls + 3.5 * attention,
        "full": 4 * matmuls + 4.5 * attention,
    }


def test_host_memory_is_counted_as_torch_pins_it():
    base = small(heads=3)  # a block's input is 576 video and 226 text tokens of 192 values, in 2 bytes each
    assert count_step(lora_job(base, SHAPE, torch.bfloat16, 8), ["offload"] * 4).host == 4 * (2**18 + 2**17)


def test_auto_takes_the_least_work_that_fits_and_offloads_last():
    job = lora_job(small(layers=3), SHAPE, torch.bfloat16, 8)
    ladder = [["none", "none"], ["selective", "none"], ["selective"] * 2, ["full", "selective"], ["full"] * 2]
    ladder += [["offload", "full"], ["offload"] * 2]
    costs = [count_step(job, [*modes, "none"]) for modes in ladder]
    for modes, cost in zip(ladder, costs):
        assert choose_modes(job, Budget((cost.peak + 1) / USABLE / 2**30)) == [*modes, "none"]
        assert bool(cost.host) == ("offload" in modes)
    assert [cost.flop for cost in costs] == sorted(cost.flop for cost in costs)


@pytest.mark.parametrize(
    ("shape", "tile", "decodes", "traced_mib"),
    [
        (Shape(49, 480, 720), None, True, 15888),
        (Shape(49, 480, 720), (240, 360), True, 4571),
        (Shape(49, 480, 720), (240, 360), False, 2086),
        (Shape(81, 768, 1360), (240, 360), True, 6120),
        (Shape(81, 768, 1360), (240, 360), False, 2473),
        (Shape(81, 768, 1360), (96, 120), True, 2851),
    ],
)
def test_the_vaes_peak_is_at_most_7_percent_over_its_trace(shape, tile, decodes, traced_mib):
    assert 1 <= count_vae(architecture(), shape, torch.bfloat16, tile, decodes) / 2**20 / traced_mib <= 1.07


@pytest.mark.parametrize(("shape", "traced_mib"), [(Shape(9, 240, 368), 16962), (Shape(49, 480, 720), 23029)])
def test_decoding_with_a_gradient_is_counted_at_most_a_fifth_over_its_trace(shape, traced_mib):
    sizes = (architecture(), shape, torch.bfloat16, (240, 360))
    assert 1 <= (count_vae(*sizes, decodes=True) + count_decoder_backward(*sizes)) / 2**20 / traced_mib <= 1.2
