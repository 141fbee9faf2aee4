"""A faster forward pass for diffusers' CogVideoXBlock, and the checks that it gives what the block's own would."""

import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..console import warn_once
from ..errors import UserError
from ..fast_paths import EditFinder, find_layer_edit, random_tensor, verify
from ..library_types import TransformerBlock

ARGUMENTS = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb", "attention_kwargs")
# The layers that the fast pass calls as modules, as the stock one does, with their outputs' widths in block widths.
PROJECTIONS = {"attn1.to_q": 1, "attn1.to_k": 1, "attn1.to_v": 1, "attn1.to_out.0": 1}
PROJECTIONS |= {"ff.net.0.proj": 4, "ff.net.2": 1, "norm1.linear": 6, "norm2.linear": 6}


def block_forward(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, turns: Tensor | None
) -> tuple[Tensor, ...]:
    """Compute what the stock block computes, from the same parameters, in fewer passes over memory."""
    return block_end(block, *block_start(block, video, text, temb, turns))


def block_start(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, turns: Tensor | None
) -> tuple[Tensor, ...]:
    """Run everything before the last projection, which needs no saved activation while it is frozen."""
    video, text = add_attention(block, video, text, *attend(*attention_inputs(block, video, text, temb, turns)))
    return feed_forward_start(block, video, text, temb)


def attention_inputs(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, turns: Tensor | None
) -> tuple[Tensor, ...]:
    """Compute the queries, keys and values, and the gates for attention's output."""
    attn, (joint, gates) = block.attn1, _modulate(block.norm1, video, text, temb)
    # (batch, tokens, heads, width) until the kernel: the norms and the rotation then run on contiguous memory.
    q, k, v = (project(joint).unflatten(2, (attn.heads, -1)) for project in (attn.to_q, attn.to_k, attn.to_v))
    q, k = attn.norm_q(q), attn.norm_k(k)
    if turns is not None:
        q, k = _rotate(q, turns), _rotate(k, turns)
    if split := getattr(attn, "token_split", None):  # set by split_tokens
        q, k, v = split.to_heads(q), split.to_heads(k), split.to_heads(v)
    return q, k, v, gates


def attend(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return out.transpose(1, 2), gates


def add_attention(
    block: TransformerBlock, video: Tensor, text: Tensor, out: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """Project attention's output, and add it to the residual stream."""
    if split := getattr(block.attn1, "token_split", None):
        out = split.to_tokens(out)
    return _add_gated(video, text, block.attn1.to_out[0](out.flatten(2)), gates)


def feed_forward_start(block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor) -> tuple[Tensor, ...]:
    joint, gates = _modulate(block.norm2, video, text, temb)
    return video, text, _activate(block.ff.net[0], joint), gates


def block_end(
    block: TransformerBlock, video: Tensor, text: Tensor, hidden: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    return _add_gated(video, text, block.ff.net[2](hidden), gates)


@lru_cache(maxsize=4)  # tensors hash by identity, so all blocks of a pass share one table
@torch.inference_mode(False)  # a table that a reference pass made is used in training too
def joint_rotary_table(cos: Tensor, sin: Tensor, text_length: int) -> Tensor:
    """Join (cos, sin) pairs for text and video. Text is rotated by zero, so no block has to slice it out."""
    turns = torch.stack([cos[:, ::2], sin[:, ::2]], dim=-1)
    still = torch.zeros_like(turns[:1])
    still[..., 0] = 1
    return torch.cat([still.expand(text_length, -1, -1), turns])[:, None]


@lru_cache(maxsize=4)
def _are_stock_tables(cos: Tensor, sin: Tensor, version: int) -> bool:
    """Whether each pair of channels has one fixed angle, as the fast path assumes."""
    if version:  # changed in place
        joint_rotary_table.cache_clear()
    is_fixed = cos.ndim == 2 and not (cos.requires_grad or sin.requires_grad)
    return is_fixed and all(bool((table[:, ::2] == table[:, 1::2]).all()) for table in (cos, sin))


def _modulate(norm: Any, video: Tensor, text: Tensor, temb: Tensor) -> tuple[Tensor, Tensor]:
    """Apply adaLN: normalise, scale, shift and join text and video. Also returns the gates, video's first."""
    shifts, scales, gates = norm.linear(F.silu(temb)).unflatten(1, (2, 3, -1)).unbind(2)
    layer, pieces = norm.norm, []
    for x, shift, scale in zip((video, text), shifts.unbind(1), (1 + scales).unbind(1)):
        if len(x) == 1 and layer.bias is not None:  # one sample's modulation folds into the norm's own affine
            weight, bias = layer.weight * scale[0], torch.addcmul(shift[0], layer.bias, scale[0])
            pieces.append(F.layer_norm(x, layer.normalized_shape, weight.to(x.dtype), bias.to(x.dtype), layer.eps))
        else:
            pieces.append(torch.addcmul(shift[:, None], layer(x), scale[:, None]))
    return torch.cat(pieces[::-1], dim=1), gates


def _add_gated(video: Tensor, text: Tensor, joint: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    text_part, video_part = joint.split([text.shape[1], video.shape[1]], dim=1)
    return torch.addcmul(video, video_part, gates[:, :1]), torch.addcmul(text, text_part, gates[:, 1:])


def _activate(layer: Any, x: Tensor) -> Tensor:
    if getattr(layer, "approximate", None) != "tanh" or "forward" in vars(layer):
        return layer(x)
    if not torch.compiler.is_compiling():
        return _GeluForward.apply(_GeluBackward.apply(layer.proj(x)))
    h = layer.proj(x)  # the same GELU, as (1 + tanh(u)) / 2 = sigmoid(2u): compiled, it takes half the time on a CPU
    return h * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h))


class _GeluBackward(torch.autograd.Function):
    """Computes GELU's gradient in place, since a block's memory peaks here, with tensors of four times its width.

    It is apart from GELU's value so that a recompute, which stops at the last saved tensor, does not make that again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            return torch.ops.aten.gelu_backward(grad, x, approximate="tanh")
        return torch.ops.aten.gelu_backward.grad_input(grad, x, approximate="tanh", grad_input=grad)


class _GeluForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Apply the rotary embedding in fp32. Eagerly that is one complex product; the compiler needs real numbers."""
    pairs = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        (a, b), (cos, sin) = pairs.unbind(-1), turns.unbind(-1)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(x.dtype)


def verify_block(block: TransformerBlock) -> EditFinder:
    """Compare the fast forward pass with the block's own, and return the check to make before each call."""
    try:
        width, heads = block.norm1.norm.normalized_shape[0], block.attn1.heads
    except AttributeError:
        return lambda block: "it has other layers"

    def examples(twin: Any) -> Iterator[tuple[Any, ...]]:
        angles = random_tensor(6, width // heads // 2).repeat_interleave(2, dim=1).float()
        for size, tables in itertools.product((1, 2), (None, (angles.cos(), angles.sin()))):
            video, text, temb = random_tensor(size, 6, width), random_tensor(size, 3, width), random_tensor(size, 8)
            yield video.requires_grad_(), text.requires_grad_(), temb.requires_grad_(), tables

    return verify(block, fast_forward, examples, {name: times * width for name, times in PROJECTIONS.items()})


def fast_forward(block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, tables: Any) -> tuple[Tensor, ...]:
    """`block_forward` with the stock block's arguments."""
    dtype = torch.promote_types(video.dtype, torch.float32)
    turns = joint_rotary_table(*tables, text.shape[1]).to(dtype) if tables else None
    return block_forward(block, video, text, temb, turns)


def find_block_edit(block: TransformerBlock) -> str | None:
    """Say why a block must run its own forward pass, or return None if the fast one gives the same."""
    return (vars(block).get("find_edit") or verify_block(block))(block)


def find_argument_edit(arguments: Mapping[str, Any]) -> str | None:
    """The same for the arguments of one call."""
    if others := [name for name, value in arguments.items() if name not in ARGUMENTS[:4] and not _is_empty(value)]:
        return f"it is given {others[0]}"
    tables = arguments.get("image_rotary_emb")
    if tables and not _are_stock_tables(*tables, sum(table._version for table in tables if not table.is_inference())):
        return "it is given rotary tables of the script's own"
    return None


def find_projection_edit(block: TransformerBlock) -> str | None:
    """Say why the layers that the fast pass calls cannot be compiled, or recomputed without a check."""
    for name in PROJECTIONS:
        layer = block.get_submodule(name)
        if found := find_layer_edit(layer, name):
            return found
        if "find_edit" in vars(layer) and (found := layer.find_edit(layer)):  # one of our adapters
            return f"in {name}, {found}"
    return None


def check_processor(block: TransformerBlock, arguments: Mapping[str, Any]) -> None:
    """Check that a script's attention processor gets its arguments.

    diffusers drops those that `__call__` does not name.
    """
    processor = getattr(getattr(block, "attn1", None), "processor", None)
    if processor is None or type(processor).__module__.startswith("diffusers."):
        return
    name, named = type(processor).__name__, inspect.signature(processor.__call__).parameters
    if arguments.get("image_rotary_emb") is not None and "image_rotary_emb" not in named:
        raise UserError(f"{name} would get no positions: its __call__ (not forward) must name image_rotary_emb")
    if dropped := [key for key in arguments.get("attention_kwargs") or () if key not in named]:
        warn_once(f"{name} does not get {', '.join(dropped)} from attention_kwargs: its __call__ must name each")


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict) and not value)
