"""Every exact option against the gradients of the stock block with peft's adapter; the lossy ones within bounds."""

import pytest
import torch
from helpers import CPU, adapted, error, gradients
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from benchmark import random_batch
from tools.tiny import TINY_SHAPE
from trainer.engine import attention
from trainer.engine.precision import pack_blocks, place_model
from trainer.engine.recompute import MODES, tune_blocks
from trainer.model.cogvideox import Shape
from trainer.model.finding import open_base
from trainer.model.loading import load_transformer

WIDE = ("to_q", "ff.net.0.proj", "ff.net.2", "norm2.linear", "time_embedding.linear_1", "proj_out")


@pytest.mark.parametrize(("kind", "size"), [("2b", 1), ("5b-I2V", 2), ("1.5-5B-I2V", 1)])
@pytest.mark.parametrize("trains", ["attention", "wide", "all"])
def test_every_mode_gives_the_stock_gradients(kind, size, trains, model):
    base = open_base(str(model(kind)))
    batch = random_batch(base, TINY_SHAPE, size)

    def build(stock):
        if trains == "all":
            return load_transformer(base, torch.float32).requires_grad_(True)
        return adapted(base, stock=stock, **({"targets": WIDE} if trains == "wide" else {}))

    expected = gradients(base, build(stock=True), batch)
    for mode in MODES:
        ours = build(stock=False)
        tune_blocks(ours, [mode, mode])
        assert error(gradients(base, ours, batch), expected) < 1e-5, mode


def test_compiled_blocks_give_the_stock_gradients(model):
    base = open_base(str(model("5b")))
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base)
    tune_blocks(ours, ["selective", "none"], compile=True)
    assert error(gradients(base, ours, batch), gradients(base, adapted(base, stock=True), batch)) < 1e-5


@pytest.mark.parametrize(("modes", "precision"), [(["full", "selective"], "native"), (["offload", "none"], "nf4")])
def test_buckets_share_compiled_graphs_without_breaks(modes, precision, model, monkeypatch):
    torch._dynamo.reset()
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend=counter, **options))
    base = open_base(str(model("5b")))
    ours, plain = adapted(base), adapted(base)
    for one in (ours, plain):
        pack_blocks(one, precision, 0, CPU)
    tune_blocks(ours, modes, compile=True, many_shapes=True)
    for shape in (TINY_SHAPE, Shape(17, 32, 48), Shape(1, 64, 64), Shape(9, 80, 48)):
        batch = random_batch(base, shape)
        assert error(gradients(base, ours, batch), gradients(base, plain, batch)) < 1e-5
    assert counter.frame_count == 2  # one whole graph per mode

    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        gradients(base, ours, batch)
    assert any(sorted(tensor.shape) == [192, 768] for tensor in kept) == (precision == "native")  # none is unpacked


@pytest.mark.parametrize(
    ("precision", "low", "high"), [("native", 0, 1e-5), ("int8", 1e-4, 0.02), ("fp8", 1e-3, 0.08), ("nf4", 0.01, 0.3)]
)
def test_packed_weights_stay_within_their_gradient_error(precision, low, high, model):
    base = open_base(str(model("5b")))
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base)
    pack_blocks(ours, precision, blocks_to_swap=1, device=CPU)
    tune_blocks(ours, ["selective", "none"])
    assert low <= error(gradients(base, ours, batch), gradients(base, adapted(base, stock=True), batch)) < high
    first = ours.transformer_blocks[0].ff.net[2]
    assert first.packed[0].nbytes == {"native": 4, "int8": 1, "fp8": 1, "nf4": 0.5}[precision] * 192 * 768
    assert {p.dtype for p in ours.parameters() if p.requires_grad} == {torch.float32}


def test_bf16_is_as_near_to_fp32_as_the_stock_step_is(model):
    base = open_base(str(model("5b")))
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base, torch.bfloat16)
    tune_blocks(ours, ["none", "none"])
    exact = gradients(base, adapted(base, stock=True), batch)
    stock = gradients(base, adapted(base, torch.bfloat16, stock=True), batch, torch.bfloat16)
    assert error(gradients(base, ours, batch, torch.bfloat16), exact) < 1.5 * error(stock, exact)


@pytest.mark.parametrize(("mode", "attentions"), [("none", 2), ("selective", 2), ("selective_offload", 2), ("full", 4)])
def test_what_is_recomputed_and_that_nothing_waits_for_the_device(mode, attentions, model):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.name())
            return op(*args, **(kwargs or {}))

    base, names = open_base(str(model("5b"))), []
    batch, ours = random_batch(base, TINY_SHAPE), adapted(base)
    tune_blocks(ours, [mode, mode])
    gradients(base, ours, batch)
    with Recorder():
        gradients(base, ours, batch)
    assert sum("scaled_dot_product" in name and "backward" not in name for name in names) == attentions
    assert not {"aten::_local_scalar_dense", "aten::nonzero", "aten::item"} & set(names)


def test_the_fastest_kernel_is_chosen_and_the_quadratic_one_is_announced(monkeypatch, capsys):
    with attention.fastest_attention(CPU, torch.float32, 32, 256) as name:
        assert name == "flash"
    times = {SDPBackend.FLASH_ATTENTION: 2.0, SDPBackend.EFFICIENT_ATTENTION: 1.0}
    monkeypatch.setattr(attention, "_relative_error", lambda *args: 0)
    monkeypatch.setattr(attention, "_time_kernel", lambda kernel, *rest: times.get(kernel))
    with attention.fastest_attention(CPU, torch.float32, 32, 256) as name:
        assert name == "efficient" and not torch.backends.cuda.cudnn_sdp_enabled()
    times.clear()
    with attention.fastest_attention(CPU, torch.float32, 32, 256) as name:
        assert name == "math" and "square" in capsys.readouterr().err


def test_cudnn_races_only_if_it_is_on_and_right_for_every_size(monkeypatch):
    times = {SDPBackend.CUDNN_ATTENTION: 1.0, SDPBackend.FLASH_ATTENTION: 2.0}
    monkeypatch.setattr(attention, "_relative_error", lambda *args: 0)
    monkeypatch.setattr(attention, "_time_kernel", lambda kernel, *rest: times.get(kernel))

    def may_use_cudnn(version, *tokens):
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
        with attention.fastest_attention(CPU, torch.float32, 32, tokens[0], tokens):
            return torch.backends.cuda.cudnn_sdp_enabled()

    assert may_use_cudnn(92500, 17776) and may_use_cudnn(92600, 6976)
    assert not may_use_cudnn(92500, 6976) and not may_use_cudnn(92500, 17776, 6976)  # 5b's 49 and 17 frames
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        assert not may_use_cudnn(92600, 17776)


def test_fp32_weights_in_a_half_block_compile(model, monkeypatch):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **options: real(f, backend="aot_eager", **options))
    base = open_base(str(model("5b")))
    batch, ours, exact = random_batch(base, TINY_SHAPE), load_transformer(base), load_transformer(base)
    for one in (ours, exact):
        one.transformer_blocks.requires_grad_(True)
    place_model(ours, CPU, torch.bfloat16)
    tune_blocks(ours, ["selective", "full"], compile=True)
    assert error(gradients(base, ours, batch, torch.bfloat16), gradients(base, exact, batch)) < 0.03
