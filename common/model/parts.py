"""Tell the stock transformer's parts from those that a script added, and give parameters other tensors."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

_STOCK_PARTS = (
    *("patch_embed", "embedding_dropout", "time_proj", "time_embedding", "ofs_proj", "ofs_embedding"),
    *("transformer_blocks", "norm_final", "norm_out", "proj_out"),
)


def added_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that a script has set on the transformer, such as `model.head`."""
    return {name: child for name, child in model.named_children() if name not in _STOCK_PARTS}


def all_blocks(model: Any) -> list[Any]:
    """The transformer's blocks, then those in added modules: a copied branch's, or a second model's."""
    from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock

    inside = [module for added in added_modules(model).values() for module in added.modules()]
    return list(dict.fromkeys([*model.transformer_blocks, *(m for m in inside if isinstance(m, CogVideoXBlock))]))


def learns(module: nn.Module) -> bool:
    return any(p.requires_grad for p in module.parameters())


def stock_name(name: str) -> str:
    """A parameter's name without the level that an adapter puts above the layer that it adapts."""
    return name.replace(".base_layer.", ".")


def replace_parameters(model: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """Put `make(p)` in the place of each parameter. Tied parameters stay tied."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, p in list(module.named_parameters(recurse=False)):
            if p not in made:
                new = make(p)
                made[p] = new if isinstance(new, nn.Parameter) else nn.Parameter(new, p.requires_grad)
            module._parameters[name] = made[p]


def replace_buffers(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, make(buffer))
