"""Put a model on its device: frozen weights in the compute type, and trainable ones in fp32."""

from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.parts import replace_buffers
from .frozen_weights import pack_blocks


def place_model(
    model: Any, device: torch.device, dtype: torch.dtype, precision: str = "native", blocks_to_swap: int = 0
) -> None:
    """Tensor by tensor, so that the host never holds a second copy. See `pack_blocks` for the last two arguments."""
    pack_blocks(model, precision, blocks_to_swap, device, dtype=dtype)
    for p in model.parameters():
        p.data = p.data.to(device, parameter_dtype(p, dtype), copy=p.requires_grad)
    replace_buffers(model, lambda buffer: buffer.to(device, dtype if buffer.is_floating_point() else None))
    compute_in(model, dtype)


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
        if own and name and ".lora_" not in name and not hasattr(module, "fp32_forward"):
            for p in own:
                p.data = p.data.float()
            module.fp32_forward = module.forward  # type: ignore[assignment]
            module.forward = MethodType(partial(_forward_in, dtype), module)


def _forward_in(dtype: torch.dtype, module: Any, *args: Any, **kwargs: Any) -> Any:
    if type(module) is nn.LayerNorm:
        weight, bias = (p if p is None else p.to(dtype) for p in (module.weight, module.bias))
        return F.layer_norm(args[0].to(dtype), module.normalized_shape, weight, bias, module.eps)
    with torch.autocast(next(module.parameters()).device.type, dtype, cache_enabled=False):
        out = module.fp32_forward(*args, **kwargs)
    return out.to(dtype) if isinstance(out, Tensor) and out.is_floating_point() else out
