"""Attention kept on the host, a plan per shape, the race of kernels, smaller frames and low-precision matmuls."""

import json
from collections import Counter

import pytest
import torch
from helpers import CPU, adapted, column, error, gradients, identical, weights
from torch.nn import attention as flash
from torch.utils._python_dispatch import TorchDispatchMode

import benchmark
import train_cogvideox_lora
from benchmark import random_batch
from tools.tiny import TINY_SHAPE, make_tiny_model, moving_square, write_published_configs
from trainer.engine import attention
from trainer.engine.low_matmul import dequantise_weight, low_linear, low_linear_gradient, quantise_weight
from trainer.engine.precision import pack_blocks
from trainer.engine.recompute import tune_blocks
from trainer.errors import UserError
from trainer.files.video import write_video
from trainer.model.cogvideox import Shape
from trainer.model.finding import open_base
from trainer.plan.arithmetic import count_step
from trainer.plan.search import USABLE, Budget, choose_modes
from trainer.run import losses as losses_module
from trainer.settings import hardware


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.name()] += 1
        return op(*args, **(kwargs or {}))


def attention_calls(work):
    """The profiler sees into compiled graphs. A call that is only replayed shows there too, but makes no tensor."""
    with torch.profiler.profile() as profile:
        work()
    calls = [event for event in profile.events() if event.name == "aten::_scaled_dot_product_flash_attention_for_cpu"]
    return sum("aten::empty" in [child.name for child in event.cpu_children] for event in calls)


@pytest.fixture
def plan(tmp_path, flags):
    def make(kind, more):
        model = write_published_configs(tmp_path / kind, kind)
        line = f"--pretrained_model_name_or_path {model} --rank 64 --dry_run --output_dir {tmp_path}/out {more}"
        train_cogvideox_lora.main([*line.split(), "--latent_cache_dir", str(tmp_path / "cache")])
        return json.loads((tmp_path / "out/plan.json").read_text())

    return make


@pytest.mark.parametrize(("kind", "budgets", "most"), [("5b", (14.5, 12), 1050), ("1.5-5B", (22.5, 26), 4950)])
def test_small_cards_do_not_recompute_attention(kind, budgets, most, plan):
    found = plan(kind, "--memory_budget {} --host_memory_budget {}".format(*budgets))
    assert found["fits"] and found["copies_ahead"] and found["tflop_per_step"] <= most
    assert set(found["recompute"]) <= {"selective_offload", "selective", "none"}


def test_with_less_host_memory_the_plan_degrades_block_by_block(tmp_path):
    base = open_base(str(make_tiny_model(tmp_path, "5b", transformer={"num_layers": 7})))
    job = benchmark.lora_job(base, Shape(9, 128, 128), torch.float32, 4)
    roomy = count_step(job, ["selective_offload"] * 4 + ["selective"] * 2 + ["none"])
    recomputed = []
    for share in (1, 0.8, 0.55, 0.3, 0.01):
        modes = choose_modes(job, Budget((roomy.peak + 1) / USABLE / 2**30, spare_host=share * roomy.host))
        trace = count_step(job, modes)
        assert trace.peak <= roomy.peak and (trace.host <= share * roomy.host or share < 0.25)
        recomputed.append(modes.count("full") + modes.count("offload"))
    assert recomputed[0] == 0 and recomputed[-1] == 6 and recomputed == sorted(recomputed) and len(set(recomputed)) > 3


@pytest.mark.parametrize("trains_all", [False, True])
def test_compiled_the_host_mode_gives_the_stock_gradients_and_repeats_no_attention(trains_all, model, monkeypatch):
    torch._dynamo.reset()
    if trains_all:
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="aot_eager", **options))
    base = open_base(str(model("5b")))
    ours, stock = (
        adapted(base, stock=stock).requires_grad_(True) if trains_all else adapted(base, stock=stock)
        for stock in (False, True)
    )
    tune_blocks(ours, ["selective_offload"] * 2, compile=True, many_shapes=trains_all)
    for shape in [TINY_SHAPE, Shape(17, 32, 32), Shape(1, 64, 64)][: 1 + 2 * trains_all]:
        batch = random_batch(base, shape)
        assert error(gradients(base, ours, batch), gradients(base, stock, batch)) < 1e-5
    assert attention_calls(lambda: gradients(base, ours, batch)) == 2
    tune_blocks(ours, ["full"] * 2)
    assert attention_calls(lambda: gradients(base, ours, batch)) == 4


def test_smaller_shapes_get_their_own_modes(train, data, monkeypatch):
    for shape in (Shape(9, 256, 256), Shape(9, 32, 64)):
        write_video(data / f"{shape}.mp4", moving_square("red", "left", shape), 8)
    more = f"--data_root {data} --id_token z --video_resolution_buckets 9x256x256 9x32x64 --mixed_precision no"
    needed = json.loads((train(f"{more} --dry_run --recompute selective") / "plan.json").read_text())["peak_gib"]
    seen, real = [], losses_module.script_losses

    def noting(script, setup, model, batch):
        losses = real(script, setup, model, batch)
        seen.append((batch.latents.shape[-1], model.transformer_blocks[0].recompute_mode))
        return losses

    monkeypatch.setattr(losses_module, "script_losses", noting)
    tight = train(f"{more} --memory_budget {needed / 0.93}")
    assert {(width, mode == "none") for width, mode in seen} == {(8, True), (32, False)}
    assert error(weights(tight), weights(train(more))) < 1e-4


@pytest.mark.parametrize(
    ("more", "kind", "fsdp", "message"),
    [
        ("--matmul_precision int8", "5b", True, "is for train_cogvideox_lora.py"),
    ],
)
def test_refusals(more, kind, fsdp, message, train, no_weights):
    with pytest.raises(UserError, match=message):
        train(more, kind, fsdp=fsdp)


@pytest.mark.parametrize(
    ("matmul", "stored", "compiled", "most"),
    [
        ("int8", "native", False, 0.03),
        ("int8", "int8", True, 0.03),
        ("fp8", "fp8", False, 0.1),
        ("int8", "nf4", False, 0.3),
    ],
)
def test_low_precision_matmuls_run_both_ways_within_their_error(
    matmul, stored, compiled, most, base_of_few_tokens, monkeypatch
):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="aot_eager", **options))
    monkeypatch.setattr("trainer.engine.low_matmul._ROWS_AT_ONCE", 40)
    base = base_of_few_tokens
    batch, ours = random_batch(base, TINY_SHAPE, 2), adapted(base)
    pack_blocks(ours, stored, 1, CPU, matmul=matmul)
    tune_blocks(ours, ["none", "selective_offload"], compile=compiled)
    assert 1e-3 < error(gradients(base, ours, batch), gradients(base, adapted(base, stock=True), batch)) < most
    tune_blocks(ours, ["none", "none"])
    with Calls() as calls:
        gradients(base, ours, batch)
    # Six layers in two blocks, both ways and in two parts; no gradient goes back through the first three.
    assert calls.counts["aten::_int_mm" if matmul == "int8" else "aten::_scaled_mm"] == 2 * (24 - 3)


@pytest.fixture(scope="module")
def base_of_few_tokens(tmp_path_factory):
    return open_base(str(make_tiny_model(tmp_path_factory.mktemp("few"), "5b", transformer={"max_text_seq_length": 8})))


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_tiny_gradients_keep_their_precision(precision):
    weight, grad = 0.02 * torch.randn(64, 32), 1e-14 * torch.randn(40, 64)
    found = low_linear_gradient(grad, *quantise_weight(weight, precision), precision)
    assert error({"": found}, {"": grad @ weight}) < 0.06


@pytest.mark.parametrize("width", [384, 48])
def test_int8_keeps_the_small_values_beside_an_outlier(width):
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(2, 64, width, generator=generator)
    x[:, 0] = weight[:, 1] = 30
    values, scale = quantise_weight(weight, "int8")

    def unrotated(matrix):
        step = matrix.abs().amax(dim=1, keepdim=True) / 127
        return (matrix / step).round() * step

    def off(found, exact):
        return (found - exact).norm() / exact.norm()

    assert off(dequantise_weight(values, scale, "int8", torch.float32), weight) < 0.6 * off(unrotated(weight), weight)
    exact = x @ weight.T
    assert off(low_linear(x, values, scale, None, "int8"), exact) < 0.6 * off(unrotated(x) @ unrotated(weight).T, exact)


def test_the_low_matmul_is_used_only_where_it_wins_and_a_resume_keeps_the_choice(train, monkeypatch, capsys):
    def run(low_seconds, more=""):
        seconds = iter([1, low_seconds])
        monkeypatch.setattr(hardware, "best_seconds", lambda *args: next(seconds))
        return train(f"--matmul_precision int8 --checkpointing_steps 1 {more}"), capsys.readouterr()

    plain, (won, printed) = train(), run(0.5)
    assert "int8: 2.00x as fast" in printed.out and 0 < abs(column(won, "loss")[0] - column(plain, "loss")[0]) < 0.01
    assert identical(weights(run(2, f"--resume_from_checkpoint {won}/checkpoint-1")[0]), weights(won))
    lost, printed = run(2)
    assert "runs at 0.50x" in printed.err and identical(weights(lost), weights(plain))
    real = torch._int_mm
    for broken, message in ((lambda a, b: 2 * real(a, b), "off the plain"), (lambda a, b: real(a, a), "does not run")):
        monkeypatch.setattr(torch, "_int_mm", broken)
        assert message in run(0.5, "--max_train_steps 1")[1].err


def test_a_flash_version_wins_only_if_it_is_faster_and_right(monkeypatch, capsys):
    real = torch.nn.functional.scaled_dot_product_attention

    def activate(version):
        if version == "missing":
            raise ModuleNotFoundError(version)
        active.append(version)

    active, times = [], {None: 3, "slow": 4, "fast": 2, "wrong": 1}
    monkeypatch.setattr(flash, "activate_flash_attention_impl", activate)
    monkeypatch.setattr(flash, "restore_flash_attention_impl", active.clear)
    monkeypatch.setattr(attention, "_flash_versions", lambda device: ["missing", "slow", "wrong", "fast"])
    monkeypatch.setattr(attention, "best_seconds", lambda work, device: work() and times[next(iter(active), None)])

    def attend(q, k, v):
        return real(q, k, v, scale=0.1 if active == ["wrong"] and not torch.backends.cuda.math_sdp_enabled() else None)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attend)
    with attention.fastest_attention(CPU, torch.float32, 32, 128) as name:
        assert name == "fast" and active == ["fast"]
    assert not active and "kernel wrong is" in capsys.readouterr().err
    for dtype in (torch.bfloat16, torch.float16):  # rounding alone stays well within the limits
        found = attention._relative_error(flash.SDPBackend.FLASH_ATTENTION, CPU, dtype, 64)
        assert found < attention._MAX_ERROR[dtype] / 3
