"""Activation checkpointing: run each block in the recompute mode that the plan chose for it, compiled or not."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ..console import warn_once
from ..errors import UserError
from ..model.cogvideox import all_blocks, is_trainable
from .block import (
    add_attention,
    attend,
    attention_inputs,
    block_end,
    block_forward,
    block_start,
    check_processor,
    feed_forward_start,
    find_block_edit,
    joint_rotary_table,
    snapshot_switches,
)
from .offload import OffloadedActivations, is_attention

# What a block keeps for its backward pass:
MODES = (
    "none",  # everything
    "selective",  # its input and its attention's output
    "full",  # its input
    "offload",  # its input, in CPU RAM
    "selective_offload",  # its input and its attention's output, in CPU RAM
)
_ARGUMENTS = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb", "attention_kwargs")


def tune_blocks(
    model: Any,
    modes: Sequence[str],
    compile: bool = False,
    many_shapes: bool = False,
    host: str = "cpu",
    by_size: Mapping[tuple[int, int, int], Sequence[str]] | None = None,
) -> None:
    """Give each block the fast forward pass and its entry of `modes`. Parameter names stay as they are.

    Blocks in added modules take the first mode. With `many_shapes`, one compiled graph serves every token count.
    Latents whose frames, height and width are in `by_size` get the modes there.
    A block that the script changes, now or later, runs through its own modules instead, in the same mode.
    """
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"unknown recompute mode {unknown.pop()!r}: choose from {', '.join(MODES)}")
    if len(modes) != len(model.transformer_blocks):
        raise ValueError(f"{len(modes)} recompute modes for {len(model.transformer_blocks)} blocks")
    if compile:  # all blocks share graphs: one per mode, times two because the first block's input has no gradient
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    blocks, dynamic = all_blocks(model), compile and many_shapes
    tuning = _Tuning(cache(partial(_lean, compile=compile, host=host, dynamic=dynamic)), compile, dynamic, host)
    for block in blocks:
        if not hasattr(block, "untuned_forward"):
            block.has_own_forward, block.untuned_forward = "forward" in vars(block), block.forward
        block.forward = MethodType(partial(_forward, tuning), block)

    def set_modes(chosen: Sequence[str]) -> None:
        for index, block in enumerate(blocks):
            block.recompute_mode = chosen[index] if index < len(chosen) else chosen[0]

    def choose_modes(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        _, frames, _, height, width = (args[0] if args else kwargs["hidden_states"]).shape
        set_modes((by_size or {}).get((frames, height, width), modes))

    set_modes(modes)
    if earlier := vars(model).pop("modes_hook", None):
        earlier.remove()
    if by_size:
        model.modes_hook = model.register_forward_pre_hook(choose_modes, with_kwargs=True)


class _Tuning(NamedTuple):
    lean: Callable[..., Any]  # from one of the two bodies and a mode, to that body as the mode runs it
    compiled: bool
    dynamic: bool
    host: str


def _lean(body: Callable[..., Any], mode: str, compile: bool, host: str, dynamic: bool) -> Callable[..., Any]:
    """Wrap a block's body for one recompute mode."""
    prepare: Callable[..., Any] = partial(torch.compile, fullgraph=True) if compile else lambda function: function
    if mode == "none":
        return prepare(body)
    if mode == "selective":
        return partial(prepare(_selective), body)
    if mode == "selective_offload":
        rest = _rest_of_block if body is block_forward else _rest_of_start
        return partial(_selective_offload, prepare(attention_inputs), prepare(rest), host, dynamic)
    return partial(_full, prepare(body), host if mode == "offload" else None)


def _forward(tuning: _Tuning, block: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a block by the fast path, unless the script has edited it."""
    change = "a forward method of its own" if block.has_own_forward else find_block_edit(block)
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
    turns = joint_rotary_table(*tables, text.shape[1]) if tables else None
    if not torch.is_grad_enabled():  # sampling stays eager, so that it cannot disturb what training has compiled
        return block_forward(block, video, text, temb, turns)
    if tuning.dynamic:
        torch._dynamo.maybe_mark_dynamic(video, 1)
        if turns is not None:
            torch._dynamo.maybe_mark_dynamic(turns, 0)
    # A frozen last projection stays outside the recomputed part, which saves a sixth of the recomputed matmuls.
    end_learns = temb.requires_grad or is_trainable(block.ff.net[2]) or is_trainable(block.norm2.linear)
    if block.recompute_mode == "none" or end_learns:
        return tuning.lean(block_forward, block.recompute_mode)(block, video, text, temb, turns)
    return block_end(block, *tuning.lean(block_start, block.recompute_mode)(block, video, text, temb, turns))


def _changed_forward(tuning: _Tuning, block: Any, change: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an edited block through diffusers' own forward pass, in its recompute mode."""
    if hasattr(getattr(block, "attn1", None), "token_split"):
        raise UserError(f"a block has {change}, which would see only one rank's tokens: drop --context_parallel")
    check_processor(block, dict(zip(_ARGUMENTS, args)) | kwargs)
    if tuning.compiled:
        warn_once(f"a block with {change} runs uncompiled, since a compiled graph would not notice later changes")
    if block.recompute_mode == "none" or not torch.is_grad_enabled():
        return block.untuned_forward(*args, **kwargs)
    restored, count, names = snapshot_switches(block), len(args), list(kwargs)

    def run(*values: Any) -> Any:  # a tensor that it held in any other way would not be offloaded
        with restored():
            return block.untuned_forward(*values[:count], **dict(zip(names, values[count:])))

    stash = OffloadedActivations(tuning.host) if "offload" in block.recompute_mode else None
    options: dict[str, Any] = {}
    if "selective" in block.recompute_mode:
        options["context_fn"] = stash.attention_modes if stash else _KEEP_ATTENTION
    with stash.saved_tensors() if stash else nullcontext():
        return checkpoint(run, *args, *kwargs.values(), use_reentrant=False, **options)


def _keep_attention(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_ATTENTION = partial(create_selective_checkpoint_contexts, _keep_attention)


def _selective(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, context_fn=_KEEP_ATTENTION)


def _full(
    body: Callable[..., Any], host: str | None, block: Any, video: Tensor, text: Tensor, temb: Tensor, turns: Any
) -> Any:
    def run(video: Tensor, text: Tensor) -> Any:
        return body(block, video, text, temb, turns)

    with OffloadedActivations(host).saved_tensors() if host else nullcontext():
        return checkpoint(run, video, text, use_reentrant=False, preserve_rng_state=False)


def _selective_offload(
    before: Callable[..., Any],
    after: Callable[..., Any],
    host: str,
    dynamic: bool,
    block: Any,
    video: Tensor,
    text: Tensor,
    temb: Tensor,
    turns: Any,
) -> Any:
    """Run attention between two parts that may be compiled, since a compiled graph could not offload its output."""
    stash = OffloadedActivations(host)
    keeping, replaying = stash.attention_modes()
    modes = itertools.chain([keeping], itertools.repeat(replaying))

    def run(video: Tensor, text: Tensor) -> Any:
        inputs = before(block, video, text, temb, turns)
        with next(modes):
            out, gates = attend(*inputs)
        del inputs
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(out, 1)
        return after(block, video, text, temb, out, gates)

    with stash.saved_tensors():
        return checkpoint(run, video, text, use_reentrant=False, preserve_rng_state=False)


def _rest_of_start(block: Any, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor) -> Any:
    return feed_forward_start(block, *add_attention(block, video, text, out, gates), temb)


def _rest_of_block(block: Any, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor) -> Any:
    return block_end(block, *_rest_of_start(block, video, text, temb, out, gates))
