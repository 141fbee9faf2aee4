"""Frozen weights in less device memory: quantised, kept on the host, or both.

A packed layer unpacks its weight for each matmul and keeps nothing but the packed form for the backward pass.
Layerwise casting and group offloading do not: the graph holds their unpacked copies unless the block is recomputed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..model.parts import learns
from .pinning import Slabs

PRECISIONS = ("native", "fp8", "int8", "nf4")
_NF4_BLOCK = 64
_BYTES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}


def pack_blocks(
    model: Any,
    precision: str,
    blocks_to_swap: int,
    device: torch.device,
    host: str = "cpu",
    dtype: torch.dtype | None = None,
    check: Callable[[dict[str, Tensor]], None] | None = None,
) -> None:
    """Pack the frozen linear layers of every block, one at a time. Call it after adding the adapter.

    The first `blocks_to_swap` blocks keep them on the host. With a `dtype`, each is cast to that first;
    `check` sees each before it is packed.
    """
    slabs = Slabs()
    for index, block in enumerate(model.transformer_blocks):
        swapped = index < blocks_to_swap
        if precision == "native" and not swapped:
            continue
        for name in [name for name, module in block.named_modules() if type(module) is nn.Linear]:
            linear = block.get_submodule(name)
            is_watched = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
            if learns(linear) or is_watched:  # a packed layer would lose its gradient or its hooks
                continue
            if check:
                linear.weight.data = linear.weight.data.to(device)
                check({f"transformer_blocks.{index}.{name}.weight": linear.weight})
            block.set_submodule(name, PackedLinear(linear, precision, device, host if swapped else None, slabs, dtype))


class PackedLinear(nn.Module):
    def __init__(
        self,
        linear: nn.Linear,
        precision: str,
        device: torch.device,
        host: str | None,
        slabs: Slabs | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.precision, self.shape, self.bias = precision, tuple(linear.weight.shape), linear.bias
        packed = _pack(linear.weight.detach().to(device), precision, dtype or linear.weight.dtype)
        if host:
            packed = [(slabs or Slabs()).pin(t) if device.type == "cuda" else t.to(host) for t in packed]
        self.is_swapped = host is not None
        self.packed = packed  # not buffers, which `model.to` would move and cast

    def forward(self, x: Tensor) -> Tensor:
        scale = self.packed[1] if len(self.packed) > 1 else None
        if torch.compiler.is_compiling():  # unless told to recompute it, the compiler keeps the unpacked weight
            unpack = partial(_unpack, precision=self.precision, shape=self.shape, device=x.device, dtype=x.dtype)
            return F.linear(x, checkpoint(unpack, self.packed[0], scale, use_reentrant=False), self.bias)
        return _PackedMatmul.apply(x, self.bias, self.packed[0], scale, self.precision, self.shape)


class _PackedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, values: Tensor, scale: Any, precision: str, shape: Any) -> Tensor:
        ctx.precision, ctx.shape = precision, shape
        ctx.save_for_backward(values, scale)
        return F.linear(x, _unpack(values, scale, precision, shape, x.device, x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, scale = ctx.saved_tensors
        weight = _unpack(values, scale, ctx.precision, ctx.shape, grad.device, grad.dtype)
        return grad @ weight, None, None, None, None, None


def _pack(weight: Tensor, precision: str, dtype: torch.dtype) -> list[Tensor]:
    """On the host it goes a few rows at a time, since quantising takes several copies in fp32."""
    if precision == "native":
        return [weight.to(dtype)]
    (rows, width), device = weight.shape, weight.device
    if precision == "nf4":
        import bitsandbytes  # noqa: F401  (registers its operators)

        values = torch.empty(-(-rows * width // 2), 1, dtype=torch.uint8, device=device)
        scale = torch.empty(-(-rows * width // _NF4_BLOCK), device=device)
    else:
        values, scale = (
            torch.empty(rows, width, dtype=_BYTES[precision], device=device),
            torch.empty(rows, 1, device=device),
        )
    if weight.is_meta:  # the planner's
        return [values, scale]
    first_value = first_scale = 0
    for part in weight.split(_NF4_BLOCK if weight.is_cpu else rows):
        some_values, some_scales = _quantise(part.to(dtype), precision)
        values[first_value : first_value + len(some_values)] = some_values
        scale[first_scale : first_scale + len(some_scales)] = some_scales
        first_value, first_scale = first_value + len(some_values), first_scale + len(some_scales)
    return [values, scale]


def _quantise(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    if precision == "nf4":
        return torch.ops.bitsandbytes.quantize_4bit(weight, _NF4_BLOCK, "nf4", torch.uint8)
    # A scale per row: unscaled, most weights would fall among fp8's subnormals.
    scale = weight.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / (448 if precision == "fp8" else 127)
    scaled = weight / scale
    return (scaled if precision == "fp8" else scaled.round_()).to(_BYTES[precision]), scale


def _unpack(values: Tensor, scale: Any, precision: str, shape: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = values.to(device, non_blocking=True)
    if precision == "native":
        return values
    scale = scale.to(device, non_blocking=True)
    if precision == "nf4":
        return torch.ops.bitsandbytes.dequantize_4bit(values, scale, _NF4_BLOCK, "nf4", shape, dtype)
    return values.to(dtype).mul_(scale)
