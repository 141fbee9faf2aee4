"""Run each block in the way that the plan chose for it: kept, recomputed or offloaded, and compiled or not."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from .blocks import block_end, block_forward, block_start, joint_turns

# From the most memory to the least. What a block keeps for its backward pass:
MODES = (
    "none",  # everything
    "selective",  # its input and its attention's output
    "full",  # its input
    "offload",  # its input, on the host
)


def tune_blocks(
    model: Any, modes: Sequence[str], compile: bool = False, many_shapes: bool = False, host: str = "cpu"
) -> None:
    """Give each block the lean forward pass and its entry of `modes`. Parameter names stay as they are.

    Call it after adding the adapter. With `many_shapes`, one compiled graph serves every token count.
    """
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"unknown recompute mode {unknown.pop()!r}: choose from {', '.join(MODES)}")
    if compile:  # all blocks share graphs: one per mode, times two because the first block's input has no gradient
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    prepare: Callable[..., Any] = partial(torch.compile, fullgraph=True) if compile else lambda function: function
    temb_learns = any(p.requires_grad for name, p in model.named_parameters() if "_embedding." in name)
    for block, mode in zip(model.transformer_blocks, modes, strict=True):
        # A frozen last projection stays outside the recomputed part, which saves a sixth of the recomputed matmuls.
        last = [*block.ff.net[2].parameters(), *block.norm2.linear.parameters()]
        apart = mode != "none" and not temb_learns and not any(p.requires_grad for p in last)
        body = block_start if apart else block_forward
        if mode == "selective":
            run = partial(prepare(_selective), body)
        elif mode == "none":
            run = prepare(body)
        else:
            run = partial(_full, prepare(body), host if mode == "offload" else None)
        first = block is model.transformer_blocks[0]
        block.forward = MethodType(partial(_forward, run, apart, first, compile and many_shapes), block)


def _forward(
    run: Callable[..., Any],
    apart: bool,
    first: bool,
    dynamic: bool,
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, ...]:
    video, text = hidden_states, encoder_hidden_states
    if first:  # its inputs are slices of one tensor, whose strides would cost a compilation per shape
        video, text = (x.clone(memory_format=torch.contiguous_format) for x in (video, text))
    turns = joint_turns(*image_rotary_emb, text.shape[1]) if image_rotary_emb else None
    if not torch.is_grad_enabled():  # sampling stays eager, so that it cannot disturb what training has compiled
        return block_forward(block, video, text, temb, turns)
    if dynamic:
        torch._dynamo.maybe_mark_dynamic(video, 1)
        if turns is not None:
            torch._dynamo.maybe_mark_dynamic(turns, 0)
    out = run(block, video, text, temb, turns)
    return block_end(block, *out) if apart else out


def _keep_attention(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    fused_attention = "_scaled_dot_product" in str(op)  # every fused kernel, on every device
    return CheckpointPolicy.MUST_SAVE if fused_attention else CheckpointPolicy.PREFER_RECOMPUTE


def _selective(body: Callable[..., Any], *args: Any) -> Any:
    contexts = partial(create_selective_checkpoint_contexts, _keep_attention)
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts)


def _full(
    body: Callable[..., Any], host: str | None, block: Any, video: Tensor, text: Tensor, temb: Tensor, turns: Any
) -> Any:
    def run(video: Tensor, text: Tensor) -> Any:
        return body(block, video, text, temb, turns)

    device = video.device

    def to_host(tensor: Tensor) -> Tensor:
        return tensor.detach().to(host, copy=True, non_blocking=device.type == "cuda")  # non-blocking pins it

    def to_device(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=device.type == "cuda")

    with torch.autograd.graph.saved_tensors_hooks(to_host, to_device) if host else nullcontext():
        return checkpoint(run, video, text, use_reentrant=False, preserve_rng_state=False)
