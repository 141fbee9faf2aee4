"""The seven toolbox files against reference values, diffusers and closed forms."""

import math
import mmap
import random
import re
import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from diffusers import CogVideoXDDIMScheduler
from diffusers.optimization import get_scheduler
from helpers import CPU, ROOT, error, identical, python
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from common import checkpointing, device, ema, samplers
from common.checkpointing import load_state, named_trainable, save_state
from common.optimizers import OPTIMIZERS, Muon, make_optimizer, set_lr, stepped_parameters
from common.schedules import SCHEDULES, make_schedule
from trainer.settings.other_trainers import optimizer_name

# Computed with k-diffusion (Katherine Crowson), but for split_log_normal, which is from its quantile function.
U, STEPS = [0.02, 0.25, 0.5, 0.75, 0.98], [0, 1, 10, 100, 1000, 10000]
BOUNDS = {"min_value": 0.01, "max_value": 80.0}
SIGMAS = {
    "log_normal": ({"loc": -1.2, "scale": 1.2}, [0.02561707, 0.1340708, 0.3011942, 0.6766423, 3.541309]),
    "log_logistic": (BOUNDS | {"scale": 0.5}, [0.1432025, 0.5774056, 0.9999438, 1.731625, 6.973169]),
    "log_uniform": (BOUNDS, [0.01196911, 0.09457416, 0.8944272, 8.45897, 66.83873]),
    "v_diffusion": (BOUNDS | {"sigma_data": 0.5}, [0.02546614, 0.2150217, 0.5069214, 1.208172, 13.45606]),
    "cosine_interpolated": (
        {"image_d": 512, "noise_d_high": 256, "sigma_data": 0.5, "min_value": 0.001, "max_value": 1000.0},
        [196.157, 11.33635, 2.817312, 0.6964192, 0.03374145],
    ),
    "split_log_normal": (
        {"loc": -0.5, "scale_1": 0.8, "scale_2": 1.6},
        [0.1347095, 0.4700522, 1.009871, 2.507872, 19.53377],
    ),
}
RATES = {
    "inverse": (
        {"inv_gamma": 100.0, "power": 0.5, "min_lr": 2e-4},
        [1e-4, 1.890571e-4, 6.542559e-4, 7.070899e-4, 3.015113e-4, 2e-4],
    ),
    "exponential": ({"num_steps": 500, "min_lr": 1e-5}, [1e-4, 1.897368e-4, 6.767424e-4, 8.705298e-4, 2.5e-4, 1e-5]),
    "constant": ({}, [1e-4, 1.9e-4, 6.861894e-4, 9.999761e-4, 1e-3, 1e-3]),
}
ALPHAS = CogVideoXDDIMScheduler(rescale_betas_zero_snr=True).alphas_cumprod


def test_each_toolbox_file_imports_alone(tmp_path):
    names = ["optimizers", "schedules", "ema", "samplers", "rope", "device", "checkpointing"]
    for name in names:
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / f"common/{name}.py", tmp_path / name)
    code = f"""import sys
for name in {names}:
    sys.path[0] = name
    print(__import__(name).__name__)
    del sys.modules[name]"""
    assert python("-c", code, cwd=tmp_path).stdout.split() == names


@pytest.mark.parametrize("name", SIGMAS)
def test_densities_and_their_nearest_timesteps(name):
    options, expected = SIGMAS[name]
    u = torch.tensor(U, dtype=torch.float64)
    assert samplers.DENSITIES[name](u, **options).tolist() == pytest.approx(expected, rel=1e-4)
    table = ((1 - ALPHAS) / ALPHAS).sqrt().log()
    nearest = (table - torch.tensor(expected).log()[:, None]).abs().argmin(dim=1)
    assert torch.equal(samplers.timesteps_from_uniforms(u, ALPHAS, name, options), nearest)


@pytest.mark.parametrize("name", ["uniform", *SIGMAS])
def test_samplers_are_monotone_and_in_range_up_to_the_edges(name):
    u = torch.cat([torch.tensor([0, 1e-300, 1 - 2**-53], dtype=torch.float64), torch.rand(2000).double()]).sort().values
    timesteps = samplers.timesteps_from_uniforms(u, ALPHAS, name)
    timesteps = timesteps.flip(0) if name == "cosine_interpolated" else timesteps
    assert (timesteps.diff() >= 0).all() and timesteps[0] <= 1 and 997 <= timesteps[-1] <= 999


def test_each_stratum_gets_exactly_one_draw():
    for seed, count in enumerate(random.Random(0).choices(range(1, 300), k=100)):
        u = samplers.draw_uniforms(count, samplers.keyed_generator(seed))
        assert sorted((u * count).long().tolist()) == list(range(count))
    every = samplers.timesteps_from_uniforms(samplers.draw_uniforms(1000, samplers.keyed_generator()), ALPHAS)
    assert sorted(every.tolist()) == list(range(1000)) != every.tolist()


@pytest.mark.parametrize("name", RATES)
def test_closed_form_schedules(name):
    lr_at = make_schedule(name, 1e-3, 100, options=RATES[name][0] | {"warmup": 0.9})
    assert [lr_at(step) for step in STEPS] == pytest.approx(RATES[name][1], rel=1e-6)


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name not in ("inverse", "exponential")])
def test_schedules_follow_diffusers(name):
    rng, options = random.Random(0), {"step_rules": "1:10,0.1:20,0.01"} if name == "piecewise_constant" else {}
    for total, warmup in [(1, 0), (5, 9), (30, 29), *((rng.randint(21, 60), rng.randint(0, 20)) for _ in range(8))]:
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
        warmup = 0 if name in ("constant", "piecewise_constant") else warmup
        own = {"cosine_with_restarts": {"num_cycles": 3}, "polynomial": {"power": 2}}.get(name, {})
        theirs = get_scheduler(name, optimizer, options.get("step_rules"), warmup, total, **own)
        ours = make_schedule(name, 0.3, total, warmup, options=options, **own)
        for step in range(total):
            assert ours(step) == pytest.approx(theirs.get_last_lr()[0])
            optimizer.step()
            theirs.step()


def test_schedule_options():
    assert make_schedule("cosine", 1, 100, options={"num_cycles": 1})(50) == pytest.approx(0)
    assert make_schedule("polynomial", 1, 100, options={"lr_end": 0.5})(50) == pytest.approx(0.75)


def test_a_schedules_arguments_are_honoured_or_refused():
    assert make_schedule("cosine", 1, 100, num_cycles=2)(25) == pytest.approx(0)
    assert make_schedule("inverse", 1, 100, warmup_steps=4)(1) == pytest.approx(1 / 4 / 2)
    assert make_schedule("constant", 1, 100, warmup_steps=4)(3) == 0.75
    with pytest.raises(ValueError, match="power"):
        make_schedule("linear", 1, 100, power=2)


def test_the_params_dict_serves_the_optimizer_and_the_clip():
    params = {"w": nn.Parameter(torch.zeros(4))}
    optimizer = make_optimizer("torch.optim.SGD", params, lr=1, weight_decay=0)
    params["w"].grad = torch.ones(4)
    assert device.clip_gradients(params, 1) == 2
    optimizer.step()
    assert params["w"].tolist() == pytest.approx([-0.5] * 4)


def test_ema_decay_and_its_edges():
    expected = [0.0, 0.4053964, 0.83444, 0.9686123, 0.9943808, 0.999]
    assert [ema.ema_decay(step, 0.999, power=0.75) for step in STEPS] == pytest.approx(expected, rel=1e-6)
    rng = random.Random(0)
    for _ in range(50):
        low, high, start = rng.uniform(0, 0.5), rng.uniform(0.5, 1), rng.randint(0, 20)
        options = (high, rng.uniform(0.3, 2), rng.uniform(0.1, 10), low, start)
        values = [ema.ema_decay(step, *options) for step in [*range(50), 10**30]]
        assert values == sorted(values) and values[start] == low and values[-1] == high


def test_ema_moves_under_bf16_weights_and_the_swap_is_undone():
    params = {"w": nn.Parameter(torch.ones(3, dtype=torch.bfloat16)), "frozen": torch.ones(1)}
    average = ema.init_ema(params)
    params["w"].data.fill_(2)
    for _ in range(100):
        ema.update_ema(average, params, 0.999)
    assert list(average) == ["w"] and average["w"][0].item() == pytest.approx(2 - 0.999**100, rel=1e-5)
    with pytest.raises(KeyError), ema.ema_weights(average, params):
        assert torch.equal(params["w"], average["w"].bfloat16())
        raise KeyError
    assert params["w"].tolist() == [2, 2, 2]


def descend(layer, optimizer, steps, clip=0.0):
    x, losses = torch.randn(32, 128, generator=torch.Generator().manual_seed(0)), []
    for _ in range(steps):
        loss = layer(x).square().mean()
        loss.backward()
        device.clip_gradients(stepped_parameters(optimizer), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", [*OPTIMIZERS, "torch.optim.RMSprop"])
def test_each_optimizer_lowers_the_loss_at_the_rate_asked_for(name, eager):
    moves = []
    for factor in (1, 3):
        torch.manual_seed(0)
        layer, rate = nn.Linear(128, 64), 1.0 if name == "prodigy" else 1e-3
        start = layer.weight.detach().clone()
        optimizer = make_optimizer(name, layer, lr=123.0, betas=(0.8, 0.9), weight_decay=0)
        set_lr(optimizer, rate * factor)
        first = descend(layer, optimizer, 1)[0]
        moves.append((layer.weight - start).abs().median().item())
    assert moves[1] == pytest.approx(3 * moves[0], rel=0.02)
    assert descend(layer, optimizer, 30)[-1] < 0.7 * first
    if name.startswith("adam"):  # its first step is the rate itself
        assert moves[0] == pytest.approx(1e-3, rel=0.02) and optimizer.param_groups[0]["betas"] == (0.8, 0.9)
    if name.endswith("bit"):
        state = optimizer.state[layer.weight]
        codes = state["state1"] if "bnb" in name else state["exp_avg"].codes
        assert codes.dtype == torch.uint8 and codes.numel() == 128 * 64 * int(name[-4]) // 8


def three_steps(make, gradient_scale=1.0):
    """How far some matrices, a vector and a convolution's weight move."""
    generator = torch.Generator().manual_seed(0)
    sizes = [(8, 96), (96, 8), (8, 96), (16, 16), (7,), (4, 3, 2, 2)]
    start = [torch.randn(size, generator=generator) for size in sizes]
    params = [nn.Parameter(tensor.clone()) for tensor in start]
    optimizers = make(params)
    for _ in range(3):
        for p in params:
            p.grad = gradient_scale * torch.randn(p.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return [p.detach() - before for p, before in zip(params, start)]


def muon(params):
    return [make_optimizer("muon", params, 0.01, weight_decay=0.5)]


def test_muon_is_torchs_for_matrices_and_adamw_for_the_rest():
    def torchs(params):
        options = {"momentum": 0.7, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5}
        return torch.optim.Muon(params[:4], 0.01, **options), torch.optim.AdamW(
            params[4:], 0.01, (0.9, 0.95), 1e-8, 0.5
        )

    for ours, theirs in zip(three_steps(muon), three_steps(torchs), strict=True):
        assert (ours - theirs).norm() < (0.02 if ours.ndim == 2 else 1e-4) * theirs.norm()  # torch's is in bf16


def test_muons_step_does_not_depend_on_the_gradients_scale():
    for usual, faint in zip(three_steps(muon)[:4], three_steps(muon, 1e-9)):
        torch.testing.assert_close(faint, usual, atol=1e-6, rtol=0)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_muons_step_is_the_same_where_the_gradients_squares_leave_fp32(scale):
    for usual, extreme in zip(three_steps(muon)[:4], three_steps(muon, scale)):
        torch.testing.assert_close(extreme, usual, atol=1e-6, rtol=0)


def test_muon_has_defaults_and_stays_finite_while_its_momentum_dies_away():
    p = nn.Parameter(torch.zeros(4, 8))
    optimizer = Muon([p], lr=1e-3)
    assert optimizer.step(lambda: p.sum().backward() or 7) == 7
    p.grad = torch.zeros_like(p)
    for _ in range(400):
        optimizer.step()
    assert p.abs().max() < 400 * 1e-3


def test_muons_step_on_5bs_adapter_is_a_few_launches_and_little_work():
    sizes = [(64, 3072), (3072, 64)] * 5 + [(64, 12288), (12288, 64)]
    params = [nn.Parameter(torch.empty(size, device="meta")) for size in sizes * 42]
    optimizer, launches = muon(params)[0], []
    for p in params:
        p.grad, optimizer.state[p]["exp_avg"] = torch.empty_like(p), torch.empty_like(p)

    class Launches(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            launches.extend([] if op.is_view else [op])
            return op(*args, **(kwargs or {}))

    with FlopCounterMode(display=False) as counter, Launches():
        optimizer.step()
    assert len(params) == 504 and len(launches) < 350
    assert counter.get_total_flops() < 0.0005 * 400e12  # of a step on 7 latent frames


def test_optimizer_names_and_options():
    assert optimizer_name("AdamW", use_8bit=True) == "adamw-bnb-8bit"
    assert optimizer_name("adam", use_8bit=True, use_torchao=True) == "adam-ao-8bit"
    assert optimizer_name("adamw-ao-4bit", use_4bit=True) == optimizer_name("adamw", use_4bit=True) == "adamw-ao-4bit"
    for name, switches in (("adamx", {}), ("came", {"use_8bit": True}), ("adam-ao-4bit", {"use_8bit": True})):
        with pytest.raises(ValueError, match=name):
            optimizer_name(name, **switches)
    parts = [nn.Linear(2, 2), nn.Linear(2, 2)]
    came = make_optimizer("came", parts, 1e-3).param_groups[0]
    assert (came["betas"], came["eps"], len(came["params"])) == ((0.9, 0.95, 0.9999), (1e-30, 1e-16), 4)
    assert make_optimizer("prodigy", parts, 1, beta3=0.5).param_groups[0]["beta3"] == 0.5
    assert make_optimizer("adamw", parts, 1).param_groups[0]["fused"]
    with pytest.raises(ValueError, match="not a torch.optim.Optimizer"):
        make_optimizer("os.system", parts, 1)


@pytest.mark.parametrize("offload_gradients", [False, True])
def test_the_offloaded_optimizer_clips_and_resumes_like_the_plain_one(offload_gradients, tmp_path, monkeypatch):
    """Its streams are mocked, so this checks the logic and not the overlap."""
    from torchao.optim import cpu_offload

    real = torch.empty_like
    monkeypatch.setattr(cpu_offload, "get_available_devices", lambda: ["cuda"])
    monkeypatch.setattr(torch, "empty_like", lambda *args, pin_memory=False, **options: real(*args, **options))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *args: None)
    for name, value in (("Stream", mock.Mock), ("current_stream", mock.Mock), ("stream", nullcontext)):
        monkeypatch.setattr(torch.cuda, name, value)

    def build(seed, offload):
        torch.manual_seed(seed)
        layer = nn.Linear(128, 64)
        return layer, make_optimizer("adamw", layer, 1e-2, cpu_offload=offload, offload_gradients=offload_gradients)

    plain, first, second = build(0, False), build(0, True), build(1, True)
    descend(*plain, steps=6, clip=0.05)
    descend(*first, steps=3, clip=0.05)
    save_state(tmp_path, 3, named_trainable(first[0]), first[1])
    load_state(tmp_path, named_trainable(second[0]), second[1])
    descend(*second, steps=3, clip=0.05)
    assert error(second[0].state_dict(), plain[0].state_dict()) < 1e-6


def test_device_helpers():
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4).requires_grad_(False))
    assert device.count_parameters(model) == (16, 24, 16 / 24, ("float32",))
    for p in model[0].parameters():
        p.grad = torch.full_like(p, 2.0)
    assert device.clip_gradients(model.parameters(), 0) == device.clip_gradients(model.parameters(), 1) == 8
    assert device.gradient_norm(model.parameters()).item() == pytest.approx(1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        device.check_device(CPU, dtype)
        with device.autocast(CPU, dtype):
            assert model[0](torch.ones(3)).dtype == dtype
    with pytest.raises(ValueError, match="cuda:99 cannot compute"):
        device.check_device(torch.device("cuda:99"))
    before = torch.backends.cuda.matmul.allow_tf32
    with device.tf32(not before):
        assert torch.backends.cuda.matmul.allow_tf32 != before
    assert torch.backends.cuda.matmul.allow_tf32 == before


def fresh_memory():
    """A tensor of 256 MB, in pages that an earlier test cannot have left resident."""
    return torch.frombuffer(mmap.mmap(-1, 2**28), dtype=torch.float32).fill_(1)


def test_peak_memory_sees_an_allocation():
    device.reset_peak_memory(CPU)
    before, held = device.peak_memory_gib(CPU), fresh_memory()
    assert math.isclose(device.peak_memory_gib(CPU) - before, held.nbytes / 2**30, rel_tol=0.2)


@pytest.mark.parametrize("ours", [True, False])
def test_parameter_groups_keep_their_ratio_and_their_options_through_a_resume(ours, tmp_path):
    def build():
        params = {name: torch.ones(2, requires_grad=True) for name in "abc"}
        groups = [{"params": [params["b"]], "lr": 16e-3, "weight_decay": 0}, {"params": [params["c"]]}]
        if ours:
            return params, make_optimizer("adamw", [params["a"], *groups], 1e-3, weight_decay=0.1)
        return params, torch.optim.AdamW([groups[0], {"params": [params["a"]]}, groups[1]], 1e-3, weight_decay=0.1)

    params, optimizer = build()
    set_lr(optimizer, 0.0)  # as a warm-up begins
    save_state(tmp_path, 1, params, optimizer)
    params, optimizer = build()
    load_state(tmp_path, params, optimizer)
    set_lr(optimizer, 0.01)
    sum(params.values()).sum().backward()
    optimizer.step()
    assert [p[0].item() for p in params.values()] == pytest.approx([0.989, 0.84, 0.989])


def test_a_group_with_a_misspelt_option_is_refused():
    with pytest.raises(ValueError, match="sets wd, which adamw does not take"):
        make_optimizer("adamw", [{"params": [torch.ones(1, requires_grad=True)], "wd": 0}], 1e-3)


@pytest.mark.parametrize("lora_format", checkpointing.LORA_FILES)
def test_an_adapter_is_read_back_from_each_format(lora_format, tmp_path):
    adapter = {
        "transformer_blocks.0.attn1.to_q": (torch.randn(4, 8), torch.randn(8, 4)),
        "transformer_blocks.1.ff.net.2": (torch.randn(2, 32), torch.randn(8, 2)),
    }
    checkpointing.write_adapter(tmp_path, adapter, [lora_format])
    for module, (down, up) in checkpointing.read_own_adapter(tmp_path, adapter, lora_format).items():
        assert len(down) == 4
        torch.testing.assert_close(up @ down, adapter[module][1] @ adapter[module][0])
    path = tmp_path / checkpointing.LORA_FILES[lora_format]
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    with pytest.raises(ValueError, match="strength is not known"):
        checkpointing.read_own_adapter(tmp_path, adapter, lora_format)


def test_the_line_of_memory_follows_an_allocation():
    def figures():
        return [float(number) for number in re.findall(r"[\d.]+", device.describe_memory(torch.device("cpu")))]

    before, held = figures(), fresh_memory()
    allocated, peak, reserved = figures()
    assert allocated - before[0] == pytest.approx(held.nbytes / 2**30, abs=0.03)
    assert allocated <= peak + 0.01 and allocated <= reserved


def test_weights_that_are_written_again_replace_all_of_the_earlier_ones(tmp_path):
    for value, size in enumerate((100, "1MB", 200, 100)):
        weights = {name: torch.full((20,), float(value)) for name in "abcd"}
        checkpointing.write_weights(tmp_path, weights, {}, torch.float32, max_shard_size=size)
        assert identical(checkpointing.read_weights(tmp_path), weights)
