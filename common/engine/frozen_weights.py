"""Frozen weights in less device memory: quantised, kept on the host, or both.

A packed layer unpacks its weight for each matmul and keeps nothing but the packed form for the backward pass.
Layerwise casting and group offloading do not: the graph holds their unpacked copies unless the block is recomputed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..model.parts import learns
from .copying import fetch_weights_ahead
from .low_matmul import BYTE_TYPES, low_linear, low_linear_gradient, quantise_rows, suits_low_matmul
from .pinning import Slabs

MATMULS = ("native", "int8", "fp8")
PRECISIONS = ("native", "fp8", "int8", "nf4")
_NF4_BLOCK = 64


def pack_blocks(
    model: Any,
    precision: str,
    blocks_to_swap: int,
    device: torch.device,
    host: str = "cpu",
    dtype: torch.dtype | None = None,
    check: Callable[[dict[str, Tensor]], None] | None = None,
    matmul: str = "native",
) -> None:
    """Pack the frozen linear layers of every block, one at a time. Call it after adding the adapter.

    The first `blocks_to_swap` blocks keep them on the host. With a `dtype`, each is cast to that first;
    `check` sees each before it is packed. `matmul` is the precision in which they then multiply.
    """
    slabs = Slabs()
    for index, block in enumerate(model.transformer_blocks):
        swapped = index < blocks_to_swap
        if precision == matmul == "native" and not swapped:
            continue
        for name in [name for name, module in block.named_modules() if type(module) is nn.Linear]:
            linear = block.get_submodule(name)
            is_watched = linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear)
            if learns(linear) or is_watched:  # a packed layer would lose its gradient or its hooks
                continue
            if check:
                linear.weight.data = linear.weight.data.to(device)
                check({f"transformer_blocks.{index}.{name}.weight": linear.weight})
            packed = PackedLinear(linear, precision, device, host if swapped else None, slabs, dtype, matmul)
            block.set_submodule(name, packed)


class PackedLinear(nn.Module):
    def __init__(
        self,
        linear: nn.Linear,
        precision: str,
        device: torch.device,
        host: str | None,
        slabs: Slabs | None = None,
        dtype: torch.dtype | None = None,
        matmul: str = "native",
    ) -> None:
        super().__init__()
        self.precision, self.shape, self.bias = precision, tuple(linear.weight.shape), linear.bias
        packed = _pack(linear.weight.detach().to(device), precision, dtype or linear.weight.dtype)
        if host:
            packed = [(slabs or Slabs()).pin(t) if device.type == "cuda" else t.to(host) for t in packed]
        self.is_swapped, self.matmul = host is not None, matmul
        self.packed = packed  # not buffers, which `model.to` would move and cast

    def forward(self, x: Tensor) -> Tensor:
        scale = self.packed[1] if len(self.packed) > 1 else None
        is_low = self.matmul != "native" and suits_low_matmul(x.numel() // x.shape[-1], self.shape)
        if torch.compiler.is_compiling() and not is_low:  # unless told to recompute it, it keeps the unpacked weight
            unpack = partial(_unpack, precision=self.precision, shape=self.shape, device=x.device, dtype=x.dtype)
            return F.linear(x, checkpoint(unpack, self.packed[0], scale, use_reentrant=False), self.bias)
        runs_ahead = self.is_swapped and not torch.compiler.is_compiling()
        how = _How(self.precision, self.shape, self.matmul if is_low else "native", runs_ahead)
        out = _PackedMatmul.apply(x.flatten(0, -2), self.bias, self.packed[0], scale, how)
        return out if x.ndim == 2 else out.unflatten(0, x.shape[:-1])


class _How(NamedTuple):
    precision: str
    shape: tuple[int, ...]
    matmul: str
    runs_ahead: bool


class _PackedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, values: Tensor, scale: Any, how: _How) -> Tensor:
        ctx.how = how
        ctx.save_for_backward(values, scale)
        weight, row_scale = _operand(values, scale, how, x)
        return F.linear(x, weight, bias) if row_scale is None else low_linear(x, weight, row_scale, bias, how.matmul)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, scale = ctx.saved_tensors
        weight, row_scale = _operand(values, scale, ctx.how, grad)
        found = grad @ weight if row_scale is None else low_linear_gradient(grad, weight, row_scale, ctx.how.matmul)
        return found, None, None, None, None


def _operand(values: Tensor, scale: Any, how: _How, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight on the device: in the type of `x`, or for a low-precision matmul in one byte with its rows' scales."""
    if how.runs_ahead:
        values, *scales = fetch_weights_ahead([values] if scale is None else [values, scale], x.device)
        scale = scales[0] if scales else None
    if how.matmul == how.precision != "native":
        return values.to(x.device, non_blocking=True), scale.to(x.device, non_blocking=True)
    weight = _unpack(values, scale, how.precision, how.shape, x.device, x.dtype)
    return (weight, None) if how.matmul == "native" else quantise_rows(weight, how.matmul)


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
            torch.empty(rows, width, dtype=BYTE_TYPES[precision], device=device),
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
    return quantise_rows(weight, precision)


def _unpack(values: Tensor, scale: Any, precision: str, shape: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    values = values.to(device, non_blocking=True)
    if precision == "native":
        return values
    scale = scale.to(device, non_blocking=True)
    if precision == "nf4":
        return torch.ops.bitsandbytes.dequantize_4bit(values, scale, _NF4_BLOCK, "nf4", shape, dtype)
    return values.to(dtype).mul_(scale)
