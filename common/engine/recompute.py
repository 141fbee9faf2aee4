"""Run each block in the way that the plan chose for it: kept, recomputed or offloaded, and compiled or not."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..model.parts import all_blocks, learns
from ..system.console import warn_once
from ..system.errors import UserError
from .block_changes import as_it_is_now, check_processor, find_change
from .blocks import block_end, block_forward, block_start, joint_turns
from .pinning import OnHost

# From the most memory to the least. What a block keeps for its backward pass:
MODES = (
    "none",  # everything
    "selective",  # its input and its attention's output
    "full",  # its input
    "offload",  # its input, on the host
)
_ARGUMENTS = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb", "attention_kwargs")


def tune_blocks(
    model: Any, modes: Sequence[str], compile: bool = False, many_shapes: bool = False, host: str = "cpu"
) -> None:
    """Give each block the lean forward pass and its entry of `modes`. Parameter names stay as they are.

    Blocks in added modules take the first mode. With `many_shapes`, one compiled graph serves every token count.
    A block that the script changes, now or later, runs through its own modules instead, in the same mode.
    """
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"unknown recompute mode {unknown.pop()!r}: choose from {', '.join(MODES)}")
    if len(modes) != len(model.transformer_blocks):
        raise ValueError(f"{len(modes)} recompute modes for {len(model.transformer_blocks)} blocks")
    if compile:  # all blocks share graphs: one per mode, times two because the first block's input has no gradient
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    for index, block in enumerate(all_blocks(model)):
        if not hasattr(block, "untuned_forward"):
            block.has_own_forward, block.untuned_forward = "forward" in vars(block), block.forward
        block.recompute_mode = modes[index] if index < len(modes) else modes[0]
        lean = {body: _lean(body, block.recompute_mode, compile, host) for body in (block_start, block_forward)}
        tuning = _Tuning(lean, compile, dynamic=compile and many_shapes, host=host)
        block.forward = MethodType(partial(_forward, tuning), block)


class _Tuning(NamedTuple):
    lean: dict[Callable[..., Any], Callable[..., Any]]  # each of the two bodies, as the mode runs it
    compiled: bool
    dynamic: bool
    host: str


def _lean(body: Callable[..., Any], mode: str, compile: bool, host: str) -> Callable[..., Any]:
    prepare: Callable[..., Any] = partial(torch.compile, fullgraph=True) if compile else lambda function: function
    if mode == "none":
        return prepare(body)
    if mode == "selective":
        return partial(prepare(_selective), body)
    return partial(_full, prepare(body), host if mode == "offload" else None)


def _forward(tuning: _Tuning, block: Any, *args: Any, **kwargs: Any) -> Any:
    change = "a forward method of its own" if block.has_own_forward else find_change(block)
    named = dict(zip(_ARGUMENTS, args)) | kwargs
    if not change and named.get("attention_kwargs"):
        change = "attention_kwargs"
    if change:
        return _changed_forward(tuning, block, change, args, kwargs)
    video, text, temb = (named[name] for name in _ARGUMENTS[:3])
    return _lean_forward(tuning, block, video, text, temb, named.get("image_rotary_emb"))


def _lean_forward(tuning: _Tuning, block: Any, video: Tensor, text: Tensor, temb: Tensor, tables: Any) -> Any:
    # The first block's inputs are slices of one tensor, whose strides would cost a compilation per shape.
    if video.stride(0) != video.shape[1:].numel():
        video, text = (x.clone(memory_format=torch.contiguous_format) for x in (video, text))
    turns = joint_turns(*tables, text.shape[1]) if tables else None
    if not torch.is_grad_enabled():  # sampling stays eager, so that it cannot disturb what training has compiled
        return block_forward(block, video, text, temb, turns)
    if tuning.dynamic:
        torch._dynamo.maybe_mark_dynamic(video, 1)
        if turns is not None:
            torch._dynamo.maybe_mark_dynamic(turns, 0)
    # A frozen last projection stays outside the recomputed part, which saves a sixth of the recomputed matmuls.
    end_learns = temb.requires_grad or learns(block.ff.net[2]) or learns(block.norm2.linear)
    if block.recompute_mode == "none" or end_learns:
        return tuning.lean[block_forward](block, video, text, temb, turns)
    return block_end(block, *tuning.lean[block_start](block, video, text, temb, turns))


def _changed_forward(tuning: _Tuning, block: Any, change: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if hasattr(getattr(block, "attn1", None), "token_split"):
        raise UserError(f"a block has {change}, which would see only one rank's tokens: drop --context_parallel")
    check_processor(block, dict(zip(_ARGUMENTS, args)) | kwargs)
    if tuning.compiled:
        warn_once(f"a block with {change} runs uncompiled, since a compiled graph would not notice later changes")
    if block.recompute_mode == "none" or not torch.is_grad_enabled():
        return block.untuned_forward(*args, **kwargs)
    restored, count, names = as_it_is_now(block), len(args), list(kwargs)

    def run(*values: Any) -> Any:  # a tensor that it held in any other way would not be offloaded
        with restored():
            return block.untuned_forward(*values[:count], **dict(zip(names, values[count:])))

    options: dict[str, Any] = {"context_fn": _KEEP_ATTENTION} if block.recompute_mode == "selective" else {}
    with _saved_on(tuning.host if block.recompute_mode == "offload" else None):
        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False, **options)


def _keep_attention(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    fused_attention = "_scaled_dot_product" in str(op)  # every fused kernel, on every device
    return CheckpointPolicy.MUST_SAVE if fused_attention else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_ATTENTION = partial(create_selective_checkpoint_contexts, _keep_attention)


def _selective(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, context_fn=_KEEP_ATTENTION)


def _full(
    body: Callable[..., Any], host: str | None, block: Any, video: Tensor, text: Tensor, temb: Tensor, turns: Any
) -> Any:
    def run(video: Tensor, text: Tensor) -> Any:
        return body(block, video, text, temb, turns)

    with _saved_on(host):
        return checkpoint(run, video, text, use_reentrant=False, preserve_rng_state=False)


def _saved_on(host: str | None) -> AbstractContextManager[Any]:
    return torch.autograd.graph.saved_tensors_hooks(partial(OnHost, host=host), OnHost.fetch) if host else nullcontext()
