"""Put a model on its device: trainable weights in fp32, and frozen ones in the compute type or quantised.

A packed layer unpacks its weight for each matmul and keeps nothing but the packed form for the backward pass.
With diffusers' layerwise casting or group offloading, the graph would hold the unpacked copies instead.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ..errors import UserError
from ..fast_paths import (
    are_layers_checked,
    find_layer_edit,
    has_hooks,
    has_other_forward,
    original_forward,
    replace_forward,
)
from ..library_types import Transformer
from ..model.cogvideox import added_frozen_parameters, is_trainable, replace_buffers
from .low_matmul import dequantise_weight, low_linear, low_linear_gradient, quantise_weight, suits_low_matmul
from .offload import PinnedSlabs, fetch_weights_ahead

PRECISIONS = ("native", "fp8", "int8", "nf4")  # in which frozen weights are stored
MATMULS = ("native", "int8", "fp8")  # in which frozen weights are multiplied
_NF4_BLOCK = 64  # values that share a scale


# ---- Placing the model ----


def place_model(
    model: Transformer,
    device: torch.device,
    dtype: torch.dtype,
    precision: str = "native",
    blocks_to_swap: int = 0,
    matmul: str = "native",
) -> None:
    """Move the model to the device: trainable weights in fp32, and frozen ones in `dtype`.

    A frozen module or a buffer that the script has added keeps its type. The model moves tensor by tensor, so CPU RAM
    never holds a second copy. `pack_blocks` explains the last three arguments.
    """
    pack_blocks(model, precision, blocks_to_swap, device, dtype=dtype, matmul=matmul)

    keep_their_type = added_frozen_parameters(model)
    for p in model.parameters():
        new_dtype = None if p in keep_their_type else parameter_dtype(p, dtype)
        p.data = p.data.to(device, new_dtype, copy=p.requires_grad)

    # The stock model's only buffers are position tables. A script's own buffers keep their types.
    position_tables = {getattr(module, "pos_embedding", None) for module in model.modules()}

    def place_buffer(buffer: Tensor) -> Tensor:
        return buffer.to(device, dtype if buffer in position_tables else None)

    replace_buffers(model, place_buffer)
    compute_in(model, dtype)
    check_finite(dict(model.named_parameters()))


def check_finite(weights: Mapping[str, Tensor]) -> None:
    """Raise if a weight is not finite. Otherwise every step would be skipped, with a warning that blames the clips."""
    for name, weight in weights.items():
        if not weight.numel():
            continue
        extremes = torch.stack(weight.detach().aminmax())  # a NaN shows here too, and no mask of the weight is made
        if not extremes.isfinite().all():
            raise UserError(
                f"the model's {name} is not finite in {weight.dtype}: its file is damaged or comes from a run that "
                "diverged, or it is too large for that type"
            )


def parameter_dtype(p: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Choose a parameter's type. Trainable ones are fp32, because in a half type most updates round to nothing."""
    if p.requires_grad:
        return torch.float32
    return dtype if p.is_floating_point() else p.dtype


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Let each layer with trainable fp32 weights take and return `dtype`. LoRA layers do so by themselves.

    Autocast around the whole model would work too, but would run every norm in fp32 and keep its copies.
    """
    if dtype == torch.float32:
        return
    for name, module in model.named_modules():
        if module is model or ".lora_" in name or "our_forward" in vars(module):
            continue
        trainable = _direct_trainable_parameters(module)
        if not trainable:
            continue
        for p in trainable:
            p.data = p.data.float()
        vars(module)["compute_dtype"] = dtype
        replace_forward(module, _half_forward)


def _direct_trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """List the trainable parameters of a module itself and of its attention processor, without their submodules'."""
    parameters = list(module.parameters(recurse=False))
    processor = getattr(module, "processor", None)
    if isinstance(processor, nn.Module):  # a call of a processor bypasses its forward method
        parameters += processor.parameters(recurse=False)
    return [p for p in parameters if p.requires_grad]


def _half_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a module with fp32 weights in its `compute_dtype`."""
    dtype = module.compute_dtype

    # A block has only these two kinds of layer. They are cast by hand, in a form that compiles.
    is_plain_layer = type(module) in (nn.Linear, nn.LayerNorm)
    if is_plain_layer and (are_layers_checked() or not find_layer_edit(module)):
        x = args[0].to(dtype)
        weight = module.weight.to(dtype)
        bias = None if module.bias is None else module.bias.to(dtype)
        if type(module) is nn.Linear:
            return F.linear(x, weight, bias)
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    device = next(module.parameters()).device
    with torch.autocast(device.type, dtype, cache_enabled=False):
        out = original_forward(module, *args, **kwargs)
    return tree_map_only(Tensor, cast, out)


# ---- Packed layers ----


def pack_blocks(
    model: Transformer,
    precision: str,
    blocks_to_swap: int,
    device: torch.device,
    dtype: torch.dtype | None = None,
    matmul: str = "native",
) -> None:
    """Replace the frozen linear layers of every block with packed ones, one at a time. Add the adapter first.

    The weights are cast to `dtype` if there is one, stored in `precision`, and multiplied in `matmul`.
    The first `blocks_to_swap` blocks keep their packed weights in CPU RAM.
    """
    slabs = PinnedSlabs()
    for index, block in enumerate(model.transformer_blocks):
        is_swapped = index < blocks_to_swap
        if precision == "native" and matmul == "native" and not is_swapped:
            continue
        # Names and not layers, so that each layer's memory is freed as soon as the layer is replaced.
        names = [name for name, module in block.named_modules() if type(module) is nn.Linear]
        for name in names:
            linear = block.get_submodule(name)
            if is_trainable(linear) or has_hooks(linear) or has_other_forward(linear):  # packing would lose those
                continue
            linear.weight.data = linear.weight.data.to(device, dtype)  # in fp16, a large weight overflows here
            check_finite({f"transformer_blocks.{index}.{name}.weight": linear.weight.data})
            packed = PackedLinear(
                linear, precision, device, is_swapped=is_swapped, slabs=slabs, dtype=dtype, matmul=matmul
            )
            block.set_submodule(name, packed)


class PackedLinear(nn.Module):
    """A frozen linear layer whose weight is quantised, kept in CPU RAM, or both."""

    def __init__(
        self,
        linear: nn.Linear,
        precision: str,
        device: torch.device,
        is_swapped: bool = False,
        slabs: PinnedSlabs | None = None,
        dtype: torch.dtype | None = None,
        matmul: str = "native",
    ) -> None:
        super().__init__()
        self.precision = precision
        self.matmul = matmul
        self.is_swapped = is_swapped
        self.shape = tuple(linear.weight.shape)
        self.bias = linear.bias

        packed = _pack(linear.weight.detach().to(device), precision, dtype or linear.weight.dtype)
        if is_swapped and device.type == "cuda":
            packed = [(slabs or PinnedSlabs()).pin(tensor) for tensor in packed]
        elif is_swapped:
            packed = [tensor.cpu() for tensor in packed]
        self.packed = packed  # not buffers, which `model.to` would move and cast

    def forward(self, x: Tensor) -> Tensor:
        values = self.packed[0]
        scale = self.packed[1] if len(self.packed) > 1 else None
        is_compiling = torch.compiler.is_compiling()
        matmul = self.matmul
        if matmul != "native" and not suits_low_matmul(x.numel() // x.shape[-1], self.shape):
            matmul = "native"

        if is_compiling and matmul == "native":
            # The compiler would keep the unpacked weight for the backward pass, unless told to recompute the weight.
            unpack = partial(_unpack, precision=self.precision, shape=self.shape, device=x.device, dtype=x.dtype)
            weight = checkpoint(unpack, values, scale, use_reentrant=False)
            return F.linear(x, weight, self.bias)

        prefetches = self.is_swapped and not is_compiling
        options = _MatmulOptions(self.precision, self.shape, matmul, prefetches)
        out = _PackedMatmul.apply(x.flatten(0, -2), self.bias, values, scale, options)
        return out if x.ndim == 2 else out.unflatten(0, x.shape[:-1])


class _MatmulOptions(NamedTuple):
    precision: str  # one of PRECISIONS
    shape: tuple[int, ...]  # of the unpacked weight
    matmul: str  # one of MATMULS
    prefetches: bool  # the weight comes from CPU RAM, on the second stream


class _PackedMatmul(torch.autograd.Function):
    """A linear layer that unpacks its weight in both passes, so that autograd saves only the packed form."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, values: Tensor, scale: Tensor | None, options: _MatmulOptions
    ) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(values, scale)
        weight, row_scale = _weight_for_matmul(values, scale, options, x)
        if row_scale is None:
            return F.linear(x, weight, bias)
        return low_linear(x, weight, row_scale, bias, options.matmul)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, scale = ctx.saved_tensors
        weight, row_scale = _weight_for_matmul(values, scale, ctx.options, grad)
        if row_scale is None:
            x_grad = grad @ weight
        else:
            x_grad = low_linear_gradient(grad, weight, row_scale, ctx.options.matmul)
        return x_grad, None, None, None, None  # all but the input is frozen


def _weight_for_matmul(
    values: Tensor, scale: Tensor | None, options: _MatmulOptions, x: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return a packed weight on the device of `x`, and the scales of the weight's rows.

    For a native matmul, the weight is in the type of `x` and has no scales. Otherwise the weight is in int8 or fp8.
    """
    if options.prefetches:
        if scale is None:
            (values,) = fetch_weights_ahead([values], x.device)
        else:
            values, scale = fetch_weights_ahead([values, scale], x.device)

    if scale is not None and options.matmul == options.precision:  # stored just as the kernel takes it
        return values.to(x.device, non_blocking=True), scale.to(x.device, non_blocking=True)
    weight = _unpack(values, scale, options.precision, options.shape, x.device, x.dtype)
    if options.matmul == "native":
        return weight, None
    return quantise_weight(weight, options.matmul)


def _pack(weight: Tensor, precision: str, dtype: torch.dtype) -> list[Tensor]:
    """Return a weight as it is stored: [values] in the native precision, and otherwise [values, scale]."""
    if precision == "native":
        return [weight.to(dtype)]
    # On the CPU, a few rows at a time, since quantising takes several copies in fp32.
    # With as many rows as an NF4 block has values, each chunk holds whole blocks.
    rows_at_once = _NF4_BLOCK if weight.is_cpu else len(weight)
    parts = [_quantise(rows.to(dtype), precision) for rows in weight.split(rows_at_once)]
    values, scales = zip(*parts)
    return [torch.cat(values), torch.cat(scales)]


def _quantise(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Return a weight's quantised values and their scales."""
    if precision == "nf4":
        import bitsandbytes  # noqa: F401  (registers its operators)

        return torch.ops.bitsandbytes.quantize_4bit(weight, _NF4_BLOCK, "nf4", torch.uint8)
    return quantise_weight(weight, precision)


def _unpack(
    values: Tensor,
    scale: Tensor | None,
    precision: str,
    shape: tuple[int, ...],
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Undo `_pack`, on the device."""
    values = values.to(device, non_blocking=True)
    if scale is None:  # the native precision
        return values
    scale = scale.to(device, non_blocking=True)
    if precision == "nf4":
        return torch.ops.bitsandbytes.dequantize_4bit(values, scale, _NF4_BLOCK, "nf4", shape, dtype)
    return dequantise_weight(values, scale, precision, dtype)
