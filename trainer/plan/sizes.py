"""Describe a model by the few numbers that its memory and its work follow from."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..engine.block import PROJECTIONS, verify_block
from ..library_types import Transformer, TransformerBlock
from ..model.cogvideox import added_frozen_parameters, all_blocks, is_trainable


class Layer(NamedTuple):
    """A linear layer of a block."""

    inputs: int
    outputs: int
    rank: int  # of its adapter, or 0
    is_trained: bool  # its own weight, as in full fine-tuning

    @property
    def learns(self) -> bool:
        return self.is_trained or self.rank > 0

    @property
    def weight_size(self) -> int:
        return self.inputs * self.outputs

    @property
    def adapter_size(self) -> int:
        return self.rank * (self.inputs + self.outputs)


class Block(NamedTuple):
    """A transformer block."""

    layers: dict[str, Layer]  # by their names in PROJECTIONS
    parameters: int
    trainable: int  # parameters
    runs_as_written: bool  # and not by the fast path


@dataclass(frozen=True, eq=False)
class ModelSize:
    """A transformer, with the modules that a script has added."""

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
    outside_blocks: int  # parameters outside the blocks and outside those frozen modules


def size_of(model: Transformer) -> ModelSize:
    """Describe a model from `make_model`. The model may have dummy weights."""
    config = model.config
    every_block = [_describe_block(block) for block in all_blocks(model)]
    block_count = len(model.transformer_blocks)
    blocks = every_block[:block_count]
    added_blocks = every_block[block_count:]

    keep_their_type = added_frozen_parameters(model)
    parameters = [p for p in model.parameters() if p not in keep_their_type]
    total = sum(p.numel() for p in parameters)
    trainable = sum(p.numel() for p in parameters if p.requires_grad)
    buffers = sum(buffer.numel() for buffer in model.buffers())
    return ModelSize(
        width=config.num_attention_heads * config.attention_head_dim,
        heads=config.num_attention_heads,
        text_tokens=config.max_text_seq_length,
        patch_values=config.in_channels * config.patch_size**2 * (config.patch_size_t or 1),
        blocks=tuple(blocks),
        added_blocks=tuple(block for block in added_blocks if block.trainable),
        first_with_gradient=_first_with_gradient(model, blocks),
        trainable=trainable,
        frozen=total - trainable + buffers,
        kept_bytes=sum(p.nbytes for p in keep_their_type),
        outside_blocks=total - sum(block.parameters for block in every_block),
    )


def _first_with_gradient(model: Transformer, blocks: list[Block]) -> int:
    """Return the index of the earliest block that the backward pass must go through, or else of the last block."""
    blocks_and_after = {model.transformer_blocks, model.norm_final, model.norm_out, model.proj_out}
    before_the_blocks = [child for child in model.children() if child not in blocks_and_after]
    learns_before = any(is_trainable(child) for child in before_the_blocks)
    for index, block in enumerate(blocks):
        if learns_before or block.trainable:
            return index
    return len(blocks) - 1


def _describe_block(block: TransformerBlock) -> Block:
    modules = dict(block.named_modules())
    find_edit = verify_block(block)
    return Block(
        layers={name: _describe_layer(modules.get(name)) for name in PROJECTIONS},
        parameters=sum(p.numel() for p in block.parameters()),
        trainable=sum(p.numel() for p in block.parameters() if p.requires_grad),
        runs_as_written=bool(find_edit(block)),
    )


def _describe_layer(module: nn.Module | None) -> Layer:
    linear = getattr(module, "base_layer", module)  # peft wraps the layers that it adapts
    if not isinstance(linear, nn.Linear):  # a script has put something else there
        return Layer(inputs=0, outputs=0, rank=0, is_trained=module is not None and is_trainable(module))
    adapter_ranks = getattr(module, "r", {}).values()
    return Layer(
        inputs=linear.in_features,
        outputs=linear.out_features,
        rank=max(adapter_ranks, default=0),  # one adapter runs at a time
        is_trained=linear.weight.requires_grad,
    )
