"""Make a trace short: of the blocks that are alike, one runs, and its memory and work stand for the others'.

The trace is cut where each block's forward and backward pass begin. A skipped block takes its twin's pieces.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..model.parts import learns
from .block_changes import find_change
from .memory_counter import Counter, Piece


@dataclass
class BlockCost:
    forward: Piece | None = None
    backward: Piece | None = None


class RepeatedBlocks:
    """`costs` may come from earlier traces of the same job. `skipped` fills with the parameters that did not run."""

    def __init__(self, model: Any, counter: Counter, costs: dict[object, BlockCost]) -> None:
        self.blocks, self.counter, self.costs = list(model.transformer_blocks), counter, costs
        self.skipped: set[Tensor] = set()
        self._pieces: list[Piece | Callable[[], Piece | None]] = []
        self._filling: tuple[BlockCost, str] | None = None
        from diffusers import CogVideoXTransformer3DModel

        # Only in the stock loop over the blocks is it known that nothing else happens between them.
        if type(model).forward is CogVideoXTransformer3DModel.forward and "forward" not in vars(model):
            for index, block in enumerate(self.blocks):
                block.forward = partial(self._forward, index, block.forward)

    def total(self) -> Piece:
        self._cut()
        pieces = (piece() if callable(piece) else piece for piece in self._pieces)
        return functools.reduce(Piece.then, filter(None, pieces))

    def _forward(self, index: int, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._cut()
        key = None if args else self._likeness(index, kwargs)
        is_known = key in self.costs
        cost = self.costs.setdefault(key, BlockCost()) if key else None
        if cost and is_known:
            self.skipped.update(self.blocks[index].parameters())
            self._pieces.append(lambda: cost.forward)
            out = tuple(kwargs[name].view_as(kwargs[name]) for name in ("hidden_states", "encoder_hidden_states"))
        else:
            self._filling = (cost, "forward") if cost else None
            out = real(*args, **kwargs)
        self._cut_before_backward(out, cost, is_known)
        return out

    def _cut_before_backward(self, out: Any, cost: BlockCost | None, is_known: bool) -> None:
        has_begun = False

        def begin(gradient: Tensor) -> None:
            nonlocal has_begun
            if has_begun:
                return
            has_begun = True
            self._cut()
            if cost and is_known:
                self._pieces.append(lambda: cost.backward)
            elif cost:
                self._filling = (cost, "backward")

        for tensor in out if isinstance(out, tuple) else ():
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                tensor.register_hook(begin)

    def _cut(self) -> None:
        piece = self.counter.cut()
        self._pieces.append(piece)
        if self._filling:
            setattr(*self._filling, piece)
        self._filling = None

    def _likeness(self, index: int, arguments: Mapping[str, Any]) -> object:
        """What blocks that cost the same have in common. None for one that must run: the ends, and changed ones."""
        block, video = self.blocks[index], arguments.get("hidden_states")
        if not 0 < index < len(self.blocks) - 1 or video is None or arguments.get("attention_kwargs"):
            return None
        around = self.blocks[index - 1 : index + 2]
        if any(b._forward_hooks or b._forward_pre_hooks for b in around) or block.has_own_forward or find_change(block):
            return None
        if torch.is_grad_enabled() and learns(block) and not video.requires_grad:
            return None  # the backward pass ends in it
        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        packed = [t for module in block.modules() for t in getattr(module, "packed", ())]
        kinds = tuple((t.shape, t.dtype, t.requires_grad) for t in [*tensors, *block.parameters()])
        is_off = any(getattr(module, "_disable_adapters", False) for module in block.modules())
        return block.recompute_mode, torch.is_grad_enabled(), is_off, kinds, tuple(t.device for t in packed[:1])
