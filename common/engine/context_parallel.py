"""Ulysses context parallelism: a rank holds a slice of the tokens, and during attention a slice of the heads."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..system.errors import UserError

# (flat values, how many to receive from each rank, how many to send to each) -> the flat values received
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]


@dataclass
class _TokenSplit:
    """Slices may differ in size, so nothing is padded and no mask is needed."""

    rank: int
    all_to_all: AllToAll
    heads: list[int]  # per rank, as are the next two
    video: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # text and video

    def to_heads(self, x: Tensor) -> Tensor:
        return self.exchange(x, 2, self.heads, 1, self.tokens)

    def to_tokens(self, x: Tensor) -> Tensor:
        return self.exchange(x, 1, self.tokens, 2, self.heads)

    def exchange(self, x: Tensor, cut_dim: int, cuts: list[int], join_dim: int, joins: list[int]) -> Tensor:
        """Send each rank its cut of `x`, and join what arrives."""
        pieces = x.split(cuts, cut_dim)
        mine = pieces[self.rank]
        sizes = [mine.numel() // mine.shape[join_dim] * length for length in joins]
        flat = self.all_to_all(torch.cat([p.flatten() for p in pieces]), sizes, [p.numel() for p in pieces])
        shape = [-1 if dim == join_dim else size for dim, size in enumerate(mine.shape)]
        return torch.cat([piece.view(shape) for piece in flat.split(sizes)], join_dim)


def group_all_to_all(group: Any) -> AllToAll:
    from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

    return lambda flat, receive, send: wait_tensor(all_to_all_single_autograd(flat, receive, send, group))


def split_tokens(model: Any, rank: int, size: int, all_to_all: AllToAll) -> None:
    """Run the blocks (after `tune_blocks`) on this rank's tokens. The model's inputs and output stay whole.

    Tokens are rotated before they are exchanged, and attention does not depend on their order. Every rank computes the
    whole loss, so the mean of the ranks' gradients, which FSDP takes, is the true gradient.
    """

    def shares(count: int) -> list[int]:
        return [count // size + (i < count % size) for i in range(size)]

    split = _TokenSplit(rank, all_to_all, shares(model.config.num_attention_heads))

    def slice_tables(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tables = kwargs.get("image_rotary_emb")
        return args, kwargs | {"image_rotary_emb": tables and tuple(t.tensor_split(size)[rank] for t in tables)}

    def slice_tokens(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _refuse_what_needs_all_tokens(model)
        video, text = kwargs["hidden_states"], kwargs["encoder_hidden_states"]
        split.video = shares(video.shape[1])
        split.tokens = [v + t for v, t in zip(split.video, shares(text.shape[1]))]
        mine = [x.tensor_split(size, dim=1)[rank] for x in (video, text)]
        return args, kwargs | {"hidden_states": mine[0], "encoder_hidden_states": mine[1]}

    def join_output(module: Any, args: Any, out: Tensor) -> Tensor:
        return split.exchange(out.repeat(size, 1, 1), 0, [len(out)] * size, 1, split.video)

    model.register_forward_pre_hook(slice_tables, with_kwargs=True)
    model.transformer_blocks[0].register_forward_pre_hook(slice_tokens, with_kwargs=True)
    model.proj_out.register_forward_hook(join_output)
    for block in model.transformer_blocks:
        block.attn1.token_split = split


def _refuse_what_needs_all_tokens(model: Any) -> None:
    """From the first block to the output projection, a module gets one rank's tokens. Only our blocks allow for it."""
    blocks = {f"block {index}": block for index, block in enumerate(model.transformer_blocks)}
    if model.is_gradient_checkpointing or not all(hasattr(block, "recompute_mode") for block in blocks.values()):
        raise UserError("--context_parallel needs the blocks as tune_blocks leaves them")
    after = {name: getattr(model, name) for name in ("norm_final", "norm_out", "proj_out")}
    for name, module in (blocks | after).items():
        for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
            if not getattr(hook, "__module__", "").startswith((__name__, "torch.distributed")):
                raise UserError(f"a hook on {name} would see only one rank's tokens: drop --context_parallel")
