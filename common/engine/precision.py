"""Put a model on its device: frozen weights in the compute type, and trainable ones in fp32."""

from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..model.parts import replace_buffers
from ..system.errors import UserError
from .frozen_weights import pack_blocks


def place_model(
    model: Any,
    device: torch.device,
    dtype: torch.dtype,
    precision: str = "native",
    blocks_to_swap: int = 0,
    matmul: str = "native",
) -> None:
    """Tensor by tensor, so that the host never holds a second copy. See `pack_blocks` for the last three arguments."""
    pack_blocks(model, precision, blocks_to_swap, device, dtype=dtype, check=check_finite, matmul=matmul)
    for p in model.parameters():
        p.data = p.data.to(device, parameter_dtype(p, dtype), copy=p.requires_grad)
    replace_buffers(model, lambda buffer: buffer.to(device, dtype if buffer.is_floating_point() else None))
    compute_in(model, dtype)
    check_finite(dict(model.named_parameters()))


def check_finite(weights: Mapping[str, Tensor]) -> None:
    """Or every step would be skipped, and the clips be blamed."""
    for name, weight in weights.items():
        if weight.numel() and not weight.is_meta and not torch.stack(weight.detach().aminmax()).isfinite().all():
            raise UserError(
                f"the model's {name} is not finite in {weight.dtype}: its file is damaged or comes from a run that "
                "diverged, or it is too large for that type"
            )


def parameter_dtype(p: Tensor, dtype: torch.dtype) -> torch.dtype:
    """In a half type, most updates would round to nothing."""
    if p.requires_grad:
        return torch.float32
    return dtype if p.is_floating_point() else p.dtype


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Let each layer with fp32 weights of its own take and give `dtype`. The adapter sees to that by itself.

    Autocast around the whole model would do it too, but would run every norm in fp32 and keep its copies.
    """
    if dtype == torch.float32:
        return
    for name, module in model.named_modules():
        own = [p for p in module.parameters(recurse=False) if p.requires_grad]
        if isinstance(processor := getattr(module, "processor", None), nn.Module):  # called past its own forward
            own += [p for p in processor.parameters(recurse=False) if p.requires_grad]
        if own and name and ".lora_" not in name and not hasattr(module, "fp32_forward"):
            for p in own:
                p.data = p.data.float()
            vars(module).update(fp32_forward=module.forward, compute_dtype=dtype)
            module.forward = MethodType(_half_forward, module)


def _half_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = module.compute_dtype
    if type(module) in (nn.Linear, nn.LayerNorm):  # all that a block has, in a form that compiles
        x, weight = args[0].to(dtype), module.weight.to(dtype)
        bias = None if module.bias is None else module.bias.to(dtype)
        if type(module) is nn.Linear:
            return F.linear(x, weight, bias)
        return F.layer_norm(x, module.normalized_shape, weight, bias, module.eps)
    with torch.autocast(next(module.parameters()).device.type, dtype, cache_enabled=False):
        out = module.fp32_forward(*args, **kwargs)
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, out)
