"""A faster forward pass for diffusers' CogVideoXBlock, and the checks that it gives what the stock pass would.

A block updates two residual streams, and the timestep's embedding steers both:

    video   (batch, video tokens, width)        in 5b: 17,550 tokens of width 3072, in 48 heads of 64
    text    (batch, text tokens, width)         226 tokens
    temb    (batch, 512)

The block has two halves: attention, then the feed-forward layers. Each half starts with adaLN, in which a linear layer
turns `temb` into a shift, a scale and a gate for each stream. The streams are normalised, scaled, shifted and joined,
text first. The half works on the joint tokens. Its result is split again, gated, and added to the streams:

    attention_inputs     joint = adaLN(video, text)          (batch, tokens, width)
                         q, k, v = linear(joint)             (batch, tokens, heads, head_dim)
                         q and k are normalised and rotated
    attend               out = attention(q, k, v)            (batch, tokens, heads, head_dim)
    add_attention        video, text += gates * linear(out)
    feed_forward_start   joint = adaLN(video, text)          (batch, tokens, width)
                         hidden = gelu(linear(joint))        (batch, tokens, 4 * width)
    block_end            video, text += gates * linear(hidden)

The pass comes in these five pieces so that recompute.py can run some of them again, and not others.
"""

import inspect
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..console import warn_once
from ..errors import UserError
from ..fast_paths import EditFinder, find_layer_edit, random_tensor, verify
from ..library_types import TransformerBlock

CosSin = tuple[Tensor, Tensor]  # diffusers' rotary tables, each (video tokens, head_dim)

# The stock block's arguments, in their order. The fast pass takes all but the last.
_FAST_ARGUMENTS = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb")
ARGUMENTS = (*_FAST_ARGUMENTS, "attention_kwargs")

# The layers that the fast pass calls as modules, as the stock pass does, with their outputs' widths in block widths.
PROJECTIONS = {
    "attn1.to_q": 1,
    "attn1.to_k": 1,
    "attn1.to_v": 1,
    "attn1.to_out.0": 1,
    "ff.net.0.proj": 4,
    "ff.net.2": 1,
    "norm1.linear": 6,  # a shift, a scale and a gate, for video and for text
    "norm2.linear": 6,
}


# ---- The forward pass ----


def fast_forward(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, cos_sin: CosSin | None
) -> tuple[Tensor, Tensor]:
    """Run `block_forward` on the stock block's arguments."""
    rotary = None
    if cos_sin:
        at_least_fp32 = torch.promote_types(video.dtype, torch.float32)
        rotary = joint_rotary_table(*cos_sin, text.shape[1]).to(at_least_fp32)
    return block_forward(block, video, text, temb, rotary)


def block_forward(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, rotary: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Compute what the stock block computes, from the same parameters, in fewer passes over memory.

    `rotary` comes from `joint_rotary_table`. It is None in 2b, which adds positions to its embeddings instead.
    """
    video, text, hidden, gates = block_start(block, video, text, temb, rotary)
    return block_end(block, video, text, hidden, gates)


def block_start(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, rotary: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run everything before the last projection, which needs no saved activation while it is frozen."""
    q, k, v, gates = attention_inputs(block, video, text, temb, rotary)
    out = attend(q, k, v)
    del q, k, v  # or they would still take memory at the block's peak, in the feed-forward layers
    video, text = add_attention(block, video, text, out, gates)
    del out, gates
    return feed_forward_start(block, video, text, temb)


def attention_inputs(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, rotary: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the queries, keys and values, and the gates for attention's output."""
    attn = block.attn1
    joint, gates = _modulate(block.norm1, video, text, temb)

    # (batch, tokens, heads, head_dim) until the kernel, so that the norms and the rotation run on contiguous memory.
    by_head = (attn.heads, -1)
    q = attn.to_q(joint).unflatten(2, by_head)
    k = attn.to_k(joint).unflatten(2, by_head)
    v = attn.to_v(joint).unflatten(2, by_head)
    q = attn.norm_q(q)
    k = attn.norm_k(k)
    if rotary is not None:
        q = _rotate(q, rotary)
        k = _rotate(k, rotary)

    split = getattr(attn, "token_split", None)  # set by `split_tokens`, for context parallelism
    if split:
        q = split.to_heads(q)
        k = split.to_heads(k)
        v = split.to_heads(v)
    return q, k, v, gates


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend from every token to every token. The kernel wants the heads before the tokens."""
    out = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return out.transpose(1, 2)


def add_attention(
    block: TransformerBlock, video: Tensor, text: Tensor, out: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """Project attention's output, and add the result to the residual streams."""
    attn = block.attn1
    split = getattr(attn, "token_split", None)
    if split:
        out = split.to_tokens(out)
    joint = attn.to_out[0](out.flatten(2))
    return _add_gated(video, text, joint, gates)


def feed_forward_start(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run the first feed-forward layer, and return the arguments of `block_end`."""
    joint, gates = _modulate(block.norm2, video, text, temb)
    hidden = _project_and_activate(block.ff.net[0], joint)
    return video, text, hidden, gates


def block_end(
    block: TransformerBlock, video: Tensor, text: Tensor, hidden: Tensor, gates: Tensor
) -> tuple[Tensor, Tensor]:
    """Run the last projection, and add the result to the residual streams."""
    joint = block.ff.net[2](hidden)
    return _add_gated(video, text, joint, gates)


# ---- adaLN ----


def _modulate(ada_norm: Any, video: Tensor, text: Tensor, temb: Tensor) -> tuple[Tensor, Tensor]:
    """Normalise, scale and shift both streams. Return the joint tokens and the gates."""
    modulation = ada_norm.linear(F.silu(temb)).unflatten(1, (2, 3, -1))
    shifts, scales, gates = modulation.unbind(2)  # each (batch, 2, width): video's, then text's

    norm = ada_norm.norm
    streams = []
    for x, shift, scale in zip((video, text), shifts.unbind(1), (1 + scales).unbind(1)):
        if len(x) == 1 and norm.bias is not None:
            # One sample's modulation folds into the norm's own weight and bias, which saves a pass over the tokens.
            weight = norm.weight * scale[0]
            bias = torch.addcmul(shift[0], norm.bias, scale[0])
            streams.append(F.layer_norm(x, norm.normalized_shape, weight.to(x.dtype), bias.to(x.dtype), norm.eps))
        else:
            streams.append(torch.addcmul(shift[:, None], norm(x), scale[:, None]))
    video, text = streams
    return torch.cat([text, video], dim=1), gates


def _add_gated(video: Tensor, text: Tensor, joint: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """Add to each stream its part of the joint tokens, times its gate."""
    text_part, video_part = joint.split([text.shape[1], video.shape[1]], dim=1)
    video = torch.addcmul(video, video_part, gates[:, :1])
    text = torch.addcmul(text, text_part, gates[:, 1:])
    return video, text


# ---- GELU ----


def _project_and_activate(layer: Any, x: Tensor) -> Tensor:
    """Run diffusers' GELU module, which is a linear layer followed by the activation."""
    if getattr(layer, "approximate", None) != "tanh" or "forward" in vars(layer):
        return layer(x)
    h = layer.proj(x)
    if torch.compiler.is_compiling():
        # The same GELU, as (1 + tanh(u)) / 2 = sigmoid(2u). Compiled, this form takes half the time on a CPU.
        return h * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h))
    return _GeluForward.apply(_GeluBackward.apply(h))


class _GeluBackward(torch.autograd.Function):
    """The backward half of GELU: passes its input through, and computes GELU's gradient in place.

    In place, because a block's memory peaks here, with tensors of four times its width. GELU is cut in two because a
    recompute stops at the last saved tensor. That tensor is saved here, so `_GeluForward` need not run again.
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
    """The forward half of GELU: computes its value, saves nothing, and passes the gradient through."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return F.gelu(x, approximate="tanh")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


# ---- The rotary embedding ----


@lru_cache(maxsize=4)  # tensors hash by identity, so all blocks of a pass share one table
@torch.inference_mode(False)  # a table that a reference pass made is used in training too
def joint_rotary_table(cos: Tensor, sin: Tensor, text_length: int) -> Tensor:
    """Return a (cos, sin) pair for each joint token and pair of channels: (tokens, 1, head_dim / 2, 2).

    Text is rotated by an angle of zero, so that no block has to slice the text out.
    """
    video_table = torch.stack([cos[:, ::2], sin[:, ::2]], dim=-1)  # diffusers repeats each angle for both channels
    no_rotation = torch.zeros_like(video_table[:1])
    no_rotation[..., 0] = 1  # cos 0
    text_table = no_rotation.expand(text_length, -1, -1)
    return torch.cat([text_table, video_table])[:, None]  # the same for every head


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    """Rotate each pair of channels by its angle, in fp32."""
    at_least_fp32 = torch.promote_types(x.dtype, torch.float32)
    pairs = x.to(at_least_fp32).unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # the compiler needs real numbers
        real, imaginary = pairs.unbind(-1)
        cos, sin = rotary.unbind(-1)
        rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1)
    else:  # the same, as one complex product
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotary))
    return rotated.flatten(-2).to(x.dtype)


# ---- May the fast pass stand in for the block's own? ----


def verify_block(block: TransformerBlock) -> EditFinder:
    """Compare the fast forward pass with the block's own, and return the check to make before each call."""
    try:
        width = block.norm1.norm.normalized_shape[0]
        heads = block.attn1.heads
    except AttributeError:
        return lambda block: "it has other layers"

    def examples(small_copy: nn.Module) -> Iterator[tuple[Any, ...]]:
        video_tokens = 6
        text_tokens = 3
        head_dim = width // heads
        angles = random_tensor(video_tokens, head_dim // 2).repeat_interleave(2, dim=1).float()
        rotary_tables = (angles.cos(), angles.sin())
        for batch_size in (1, 2):  # `_modulate` has a branch for each
            for cos_sin in (None, rotary_tables):
                video = random_tensor(batch_size, video_tokens, width).requires_grad_()
                text = random_tensor(batch_size, text_tokens, width).requires_grad_()
                temb = random_tensor(batch_size, 8).requires_grad_()
                yield video, text, temb, cos_sin

    output_widths = {name: multiple * width for name, multiple in PROJECTIONS.items()}
    return verify(block, fast_forward, examples, output_widths)


def find_block_edit(block: TransformerBlock) -> str | None:
    """Say why a block must run its own forward pass, or return None if the fast pass gives the same."""
    find_edit = vars(block).get("find_edit") or verify_block(block)
    return find_edit(block)


def find_argument_edit(arguments: Mapping[str, Any]) -> str | None:
    """Say why the arguments of one call need the block's own forward pass, or return None."""
    for name, value in arguments.items():
        if name not in _FAST_ARGUMENTS and not _is_empty(value):
            return f"it is given {name}"

    cos_sin = arguments.get("image_rotary_emb")
    if cos_sin:
        in_place_changes = sum(table._version for table in cos_sin if not table.is_inference())
        if not _are_stock_tables(*cos_sin, in_place_changes):
            return "it is given rotary tables of the script's own"
    return None


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not value)


@lru_cache(maxsize=4)  # the comparison waits for the GPU, so it is made once for all blocks
def _are_stock_tables(cos: Tensor, sin: Tensor, in_place_changes: int) -> bool:
    """Return whether each pair of channels has one fixed angle, as the fast path assumes."""
    if in_place_changes:
        joint_rotary_table.cache_clear()
    if cos.ndim != 2 or cos.requires_grad or sin.requires_grad:
        return False
    return all(bool((table[:, ::2] == table[:, 1::2]).all()) for table in (cos, sin))


def find_projection_edit(block: TransformerBlock) -> str | None:
    """Say why the layers that the fast pass calls cannot be compiled, or recomputed without a check."""
    for name in PROJECTIONS:
        layer = block.get_submodule(name)
        if edit := find_layer_edit(layer, name):
            return edit
        if "find_edit" in vars(layer):  # one of our adapters
            edit = layer.find_edit(layer)
            if edit:
                return f"in {name}, {edit}"
    return None


def check_processor(block: TransformerBlock, arguments: Mapping[str, Any]) -> None:
    """Raise or warn if a script's attention processor would miss an argument.

    diffusers drops the arguments that the processor's `__call__` does not name.
    """
    attn = getattr(block, "attn1", None)
    processor = getattr(attn, "processor", None)
    if processor is None or type(processor).__module__.startswith("diffusers."):
        return

    name = type(processor).__name__
    parameters = inspect.signature(processor.__call__).parameters
    if arguments.get("image_rotary_emb") is not None and "image_rotary_emb" not in parameters:
        raise UserError(f"{name} would get no positions: its __call__ (not forward) must name image_rotary_emb")

    attention_kwargs = arguments.get("attention_kwargs") or {}
    dropped = [key for key in attention_kwargs if key not in parameters]
    if dropped:
        warn_once(f"{name} does not get {', '.join(dropped)} from attention_kwargs: its __call__ must name each")
