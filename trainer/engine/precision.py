"""Put a model on its device: trainable weights in fp32, and frozen ones in the compute type or quantised.

A packed layer unpacks its weight for each matmul and keeps nothing but the packed form for the backward pass.
Layerwise casting and group offloading do not: the graph holds their unpacked copies unless the block is recomputed.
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
from ..fast_paths import are_layers_checked, find_layer_edit, has_hooks, has_other_forward, own_forward, replace_forward
from ..library_types import Transformer
from ..model.cogvideox import is_trainable, kept_as_they_are, replace_buffers
from .offload import PinnedSlabs, fetch_weights_ahead

MATMULS = ("native", "int8", "fp8")
PRECISIONS = ("native", "fp8", "int8", "nf4")
_NF4_BLOCK = 64
BYTE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_ROWS_AT_ONCE = 4096  # the product comes in 32 bits, which would take more memory than the whole layer otherwise does


def place_model(
    model: Transformer,
    device: torch.device,
    dtype: torch.dtype,
    precision: str = "native",
    blocks_to_swap: int = 0,
    matmul: str = "native",
) -> None:
    """Move the model to the device: trainable weights in fp32, and frozen ones in `dtype`.

    A frozen module or a buffer that the script has added keeps its type. It goes tensor by tensor, so
    CPU RAM never holds a second copy. `pack_blocks` explains the last three arguments.
    """
    pack_blocks(model, precision, blocks_to_swap, device, dtype=dtype, matmul=matmul)
    kept = kept_as_they_are(model)
    for p in model.parameters():
        p.data = p.data.to(device, None if p in kept else parameter_dtype(p, dtype), copy=p.requires_grad)
    tables = {getattr(module, "pos_embedding", None) for module in model.modules()}  # the stock model's only buffer
    replace_buffers(model, lambda buffer: buffer.to(device, dtype if buffer in tables else None))
    compute_in(model, dtype)
    check_finite(dict(model.named_parameters()))


def check_finite(weights: Mapping[str, Tensor]) -> None:
    """Raise if a weight is not finite, or every step would be skipped with a warning that blames the clips."""
    for name, weight in weights.items():
        if weight.numel() and not torch.stack(weight.detach().aminmax()).isfinite().all():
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
    """Let each layer with fp32 weights of its own take and give `dtype`. LoRA layers do that by themselves.

    Autocast around the whole model would do it too, but would run every norm in fp32 and keep its copies.
    """
    if dtype == torch.float32:
        return
    for name, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if p.requires_grad]
        if isinstance(processor := getattr(module, "processor", None), nn.Module):  # called past its own forward
            own += [p for p in processor.parameters(recurse=False) if p.requires_grad]
        if own and name and ".lora_" not in name and "our_forward" not in vars(module):
            for p in own:
                p.data = p.data.float()
            vars(module)["compute_dtype"] = dtype
            replace_forward(module, _half_forward)


def _half_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = module.compute_dtype
    # These two are all that a block has, in a form that compiles.
    if type(module) in (nn.Linear, nn.LayerNorm) and (are_layers_checked() or not find_layer_edit(module)):
        x, weight = args[0].to(dtype), module.weight.to(dtype)
        bias = None if module.bias is None else module.bias.to(dtype)
        if type(module) is nn.Linear:
            return F.linear(x, weight, bias)
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    with torch.autocast(next(module.parameters()).device.type, dtype, cache_enabled=False):
        out = own_forward(module, *args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, out)


def pack_blocks(
    model: Transformer,
    precision: str,
    blocks_to_swap: int,
    device: torch.device,
    dtype: torch.dtype | None = None,
    matmul: str = "native",
) -> None:
    """Pack the frozen linear layers of every block, one at a time. Call it after adding the adapter.

    The first `blocks_to_swap` blocks keep them in CPU RAM. With a `dtype`, each is cast to that first.
    `matmul` is the precision in which they then multiply.
    """
    slabs = PinnedSlabs()
    for index, block in enumerate(model.transformer_blocks):
        swapped = index < blocks_to_swap
        if precision == matmul == "native" and not swapped:
            continue
        for name in [name for name, module in block.named_modules() if type(module) is nn.Linear]:
            linear = block.get_submodule(name)
            if is_trainable(linear) or has_hooks(linear) or has_other_forward(linear):  # packing would lose those
                continue
            weight = linear.weight.data = linear.weight.data.to(device, dtype if linear.weight.itemsize == 1 else None)
            check_finite({f"transformer_blocks.{index}.{name}.weight": weight})
            packed = PackedLinear(linear, precision, device, swapped, slabs, dtype, matmul)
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
        self.precision, self.shape, self.bias = precision, tuple(linear.weight.shape), linear.bias
        packed = _pack(linear.weight.detach().to(device), precision, dtype or linear.weight.dtype)
        if is_swapped and device.type == "cuda":
            packed = [(slabs or PinnedSlabs()).pin(tensor) for tensor in packed]
        elif is_swapped:
            packed = [tensor.cpu() for tensor in packed]
        self.is_swapped, self.matmul = is_swapped, matmul
        self.packed = packed  # not buffers, which `model.to` would move and cast

    def forward(self, x: Tensor) -> Tensor:
        scale = self.packed[1] if len(self.packed) > 1 else None
        is_low = self.matmul != "native" and suits_low_matmul(x.numel() // x.shape[-1], self.shape)
        if torch.compiler.is_compiling() and not is_low:  # unless told to recompute it, it keeps the unpacked weight
            unpack = partial(_unpack, precision=self.precision, shape=self.shape, device=x.device, dtype=x.dtype)
            return F.linear(x, checkpoint(unpack, self.packed[0], scale, use_reentrant=False), self.bias)
        runs_ahead = self.is_swapped and not torch.compiler.is_compiling()
        how = _MatmulOptions(self.precision, self.shape, self.matmul if is_low else "native", runs_ahead)
        out = _PackedMatmul.apply(x.flatten(0, -2), self.bias, self.packed[0], scale, how)
        return out if x.ndim == 2 else out.unflatten(0, x.shape[:-1])


class _MatmulOptions(NamedTuple):
    precision: str
    shape: tuple[int, ...]
    matmul: str
    runs_ahead: bool


class _PackedMatmul(torch.autograd.Function):
    """Unpacks the weight in both passes, so that autograd saves only its packed form."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Any, values: Tensor, scale: Any, how: _MatmulOptions) -> Tensor:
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


def _operand(values: Tensor, scale: Any, how: _MatmulOptions, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight on the device: in the type of `x`, or for a low-precision matmul in one byte with its rows' scales."""
    if how.runs_ahead:
        values, *scales = fetch_weights_ahead([values] if scale is None else [values, scale], x.device)
        scale = scales[0] if scales else None
    if how.matmul == how.precision != "native":
        return values.to(x.device, non_blocking=True), scale.to(x.device, non_blocking=True)
    weight = _unpack(values, scale, how.precision, how.shape, x.device, x.dtype)
    return (weight, None) if how.matmul == "native" else quantise_rows(weight, how.matmul)


def _pack(weight: Tensor, precision: str, dtype: torch.dtype) -> list[Tensor]:
    """Quantise a weight. On the CPU it goes a few rows at a time, since quantising takes several copies in fp32."""
    if precision == "native":
        return [weight.to(dtype)]
    rows = _NF4_BLOCK if weight.is_cpu else len(weight)
    parts = [_quantise(part.to(dtype), precision) for part in weight.split(rows)]
    return [torch.cat(pieces) for pieces in zip(*parts)]


def _quantise(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    if precision == "nf4":
        import bitsandbytes  # noqa: F401  (registers its operators)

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


def quantise_rows(matrix: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Quantise to int8 or fp8, with an fp32 scale for each row. Unscaled, most weights would be fp8 subnormals."""
    scale = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / (448 if precision == "fp8" else 127)
    scaled = matrix / scale
    return (scaled if precision == "fp8" else scaled.round_()).to(BYTE_TYPES[precision]), scale


def suits_low_matmul(rows: int, weight_shape: tuple[int, ...]) -> bool:
    """Whether CUDA's int8 and fp8 kernels take this size. Smaller ones would gain nothing anyway."""
    return rows > 16 and all(side % 16 == 0 for side in weight_shape)


def low_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    """`F.linear` of a matrix, with the weight `values * scale`."""

    def of_rows(rows: Tensor) -> Tensor:
        product = _product(rows, values.T, precision)
        out = product * scale.T if bias is None else torch.addcmul(bias, product, scale.T)
        # Compiled, torch 2.11 loses the gradient of a result that an operator has passed through as it is.
        return out if out.dtype == x.dtype else out.to(x.dtype)

    return _joined([of_rows(rows) for rows in _parts(x)])


def low_linear_gradient(grad: Tensor, values: Tensor, scale: Tensor, precision: str) -> Tensor:
    """`grad @ (values * scale)`. The weight's scales move to the gradient, so the same values serve both ways."""
    by_columns = values.T.contiguous().T  # as the kernels want their second matrix
    return _joined([_product(rows * scale.T, by_columns, precision).to(grad.dtype) for rows in _parts(grad)])


def _product(rows: Tensor, right: Tensor, precision: str) -> Tensor:
    left, scale = quantise_rows(rows, precision)
    if precision == "int8":
        return torch._int_mm(left, right) * scale
    one = scale.new_ones(())  # scales for each row inside the kernel would rule out the RTX 40 series on older torch
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16) * scale


def _parts(matrix: Tensor) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():  # it fuses the steps around the product, and a count would fix the shape
        return (matrix,)
    return matrix.tensor_split(-(-len(matrix) // _ROWS_AT_ONCE))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
