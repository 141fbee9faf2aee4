"""Notice what a script has done to a block, which the lean forward pass would skip and a recompute might miss."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from ..system.console import warn_once
from ..system.errors import UserError

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# What a script may set for one call and undo before the backward pass.
_SWITCHES = (
    *(*_HOOKS, "_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
    *("processor", "scaling", "_disable_adapters", "_active_adapter"),
)


def find_change(block: Any) -> str | None:
    """Why the block must run through its own modules, or None if the lean forward pass gives the same."""
    from diffusers.models.attention import FeedForward
    from diffusers.models.attention_processor import Attention, CogVideoXAttnProcessor2_0
    from diffusers.models.normalization import CogVideoXLayerNormZero
    from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock

    if type(block).forward is not CogVideoXBlock.forward:
        return "a forward method of its own"
    skipped = {"norm1": CogVideoXLayerNormZero, "attn1": Attention, "norm2": CogVideoXLayerNormZero, "ff": FeedForward}
    for name, stock in skipped.items():
        if type(getattr(block, name)) is not stock or "forward" in vars(getattr(block, name)):
            return f"its own {name}"
    if type(block.attn1.processor) is not CogVideoXAttnProcessor2_0:
        return "an attention processor"
    dropouts = [block.attn1.to_out[1], *block.ff.net[1::2]]
    is_stock = [type(block.norm1.norm), type(block.norm2.norm)] == [nn.LayerNorm] * 2 and len(block.ff.net) <= 4
    if not is_stock or any(type(layer) is not nn.Dropout for layer in dropouts):
        return "other layers"
    for module in block.modules():
        if module is not block and any(getattr(module, hooks) for hooks in _HOOKS):
            return "a hook inside it"
        if isinstance(module, nn.Dropout) and module.p > 0:
            return "dropout"
        if torch.is_grad_enabled() and _is_adapter_switched(module):
            return "a scaled or disabled adapter"
    return None


def check_processor(block: Any, arguments: Mapping[str, Any]) -> None:
    """diffusers gives a processor only the arguments that its `__call__` names, and drops the others."""
    processor = getattr(getattr(block, "attn1", None), "processor", None)
    if processor is None or type(processor).__module__.startswith("diffusers."):
        return
    name, named = type(processor).__name__, inspect.signature(processor.__call__).parameters
    if arguments.get("image_rotary_emb") is not None and "image_rotary_emb" not in named:
        raise UserError(f"{name} would get no positions: its __call__ (not forward) must name image_rotary_emb")
    if dropped := [key for key in arguments.get("attention_kwargs") or () if key not in named]:
        warn_once(f"{name} does not get {', '.join(dropped)} from attention_kwargs: its __call__ must name each")


def as_it_is_now(block: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """A context in which the block's hooks, processor and adapter are as they are at this call, for its recompute."""
    inside = [module for module in block.modules() if module is not block]
    now = [(m, name, _snapshot(getattr(m, name))) for m in inside for name in _SWITCHES if hasattr(m, name)]

    @contextmanager
    def restored() -> Iterator[None]:
        later = [(module, name, getattr(module, name)) for module, name, _ in now]
        try:
            for module, name, value in now:
                _set(module, name, value)
            yield
        finally:
            for module, name, value in later:
                _set(module, name, value)

    return restored


def _is_adapter_switched(layer: Any) -> bool:
    if "trained_scaling" not in vars(layer):  # set by add_lora
        return False
    is_scaled = not math.isclose(layer.scaling["default"], layer.trained_scaling)
    return is_scaled or layer.disable_adapters or layer.active_adapters != ["default"]


def _snapshot(value: Any) -> Any:
    return value.copy() if isinstance(value, dict | list) else value


def _set(module: nn.Module, name: str, value: Any) -> None:
    if getattr(module, name) is not value:
        delattr(module, name)  # a processor may be a module one time and not the next
        setattr(module, name, value)
