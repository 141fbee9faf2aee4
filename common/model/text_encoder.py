"""T5. Its weights stay backed by their files, so the host never holds a copy of all 9 GB."""

from typing import Any

import torch
from torch import nn

from ..formats.weights import mapped_weights
from ..system.errors import UserError
from .cogvideox import Base


def load_text_encoder(base: Base, device: torch.device, dtype: torch.dtype, streamed: bool = False) -> Any:
    """T5, cast and moved tensor by tensor. `streamed` does that for each layer only while it runs."""
    folder, encoder = base.folder / "text_encoder", empty_text_encoder(base).requires_grad_(False).eval()
    weights = mapped_weights(folder, base.variant)
    embedding = weights.get("shared.weight", weights.get("encoder.embed_tokens.weight"))
    del encoder.shared  # a second name for the embedding, which the forward pass does not use
    for name, expected in encoder.state_dict().items():
        weight = embedding if name == "encoder.embed_tokens.weight" else weights.get(name)
        if weight is None or weight.shape != expected.shape:
            raise UserError(f"{folder} has no {name} of the right shape: it does not match its config.json")
        weights[name] = weight
    encoder.load_state_dict(weights, strict=False, assign=True)
    weights.clear()  # so that each file's pages go as its tensors are moved

    stack = encoder.encoder
    for layer in [stack.embed_tokens, *stack.block, stack.final_layer_norm]:
        if streamed:
            _send_while_it_runs(layer, device, dtype)
        else:
            _send(layer, device, dtype)
    return encoder


def empty_text_encoder(base: Base) -> Any:
    from transformers import T5Config, T5EncoderModel

    with torch.device("meta"):
        return T5EncoderModel(T5Config.from_pretrained(base.folder / "text_encoder"))


def text_weight_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """T5's output projections overflow in fp16, so they stay in fp32 there, as transformers keeps them."""
    return torch.float32 if dtype == torch.float16 and ".wo." in name else dtype


def _send(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for name, p in layer.named_parameters():
        p.data = p.data.to(device, text_weight_dtype(name, dtype))


def _send_while_it_runs(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    stored = [(p, p.data) for p in layer.parameters()]

    def take_back(*_: object) -> None:
        for p, data in stored:
            p.data = data

    layer.register_forward_pre_hook(lambda *_: _send(layer, device, dtype))
    layer.register_forward_hook(take_back, always_call=True)
