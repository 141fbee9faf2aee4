"""Describe a model by the few numbers that its memory and its work follow from."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from ..engine.block import PROJECTIONS, verify_block
from ..library_types import Transformer, TransformerBlock
from ..model.cogvideox import all_blocks, is_trainable, kept_as_they_are


class Layer(NamedTuple):
    """A linear layer of a block."""

    inputs: int
    outputs: int
    rank: int  # of its adapter, or 0
    is_trained: bool  # its own weight

    @property
    def learns(self) -> bool:
        return self.is_trained or self.rank > 0


class Block(NamedTuple):
    layers: dict[str, Layer]  # by their names in PROJECTIONS
    parameters: int
    trainable: int
    runs_as_written: bool  # and not by the fast path


@dataclass(frozen=True, eq=False)
class ModelSize:
    width: int  # of a token
    heads: int
    text_tokens: int
    patch_values: int  # the latent values that one video token stands for
    blocks: tuple[Block, ...]  # the transformer's own
    added_blocks: tuple[Block, ...]  # those that train in added modules, such as a ControlNet's
    first_with_gradient: int  # the backward pass ends in this block
    trainable: int  # parameters
    frozen: int  # parameters and buffers that take the compute type
    kept_bytes: int  # of the frozen modules that a script has added, which keep their type
    outside_blocks: int  # parameters, without those


def size_of(model: Transformer) -> ModelSize:
    """Describe a model from `make_model`. It may have dummy weights."""
    config, kept = model.config, kept_as_they_are(model)
    blocks = [_block(block) for block in all_blocks(model)]
    own, added = blocks[: len(model.transformer_blocks)], blocks[len(model.transformer_blocks) :]
    after_the_blocks = {model.transformer_blocks, model.norm_final, model.norm_out, model.proj_out}
    learns_before = any(is_trainable(child) for child in model.children() if child not in after_the_blocks)
    parameters = [p for p in model.parameters() if p not in kept]
    trainable, total = sum(p.numel() for p in parameters if p.requires_grad), sum(p.numel() for p in parameters)
    return ModelSize(
        width=config.num_attention_heads * config.attention_head_dim,
        heads=config.num_attention_heads,
        text_tokens=config.max_text_seq_length,
        patch_values=config.in_channels * config.patch_size**2 * (config.patch_size_t or 1),
        blocks=tuple(own),
        added_blocks=tuple(block for block in added if block.trainable),
        first_with_gradient=next((i for i, block in enumerate(own) if block.trainable or learns_before), len(own) - 1),
        trainable=trainable,
        frozen=total - trainable + sum(buffer.numel() for buffer in model.buffers()),
        kept_bytes=sum(p.nbytes for p in kept),
        outside_blocks=total - sum(block.parameters for block in blocks),
    )


def _block(block: TransformerBlock) -> Block:
    modules = dict(block.named_modules())
    return Block(
        layers={name: _layer(modules.get(name)) for name in PROJECTIONS},
        parameters=sum(p.numel() for p in block.parameters()),
        trainable=sum(p.numel() for p in block.parameters() if p.requires_grad),
        runs_as_written=bool(verify_block(block)(block)),
    )


def _layer(module: Any) -> Layer:
    linear = getattr(module, "base_layer", module)
    if not isinstance(linear, nn.Linear):  # a script has put something else there
        return Layer(0, 0, 0, is_trained=module is not None and is_trainable(module))
    rank = max(getattr(module, "r", {}).values(), default=0)  # one adapter runs at a time
    return Layer(linear.in_features, linear.out_features, rank, linear.weight.requires_grad)
