"""Activation checkpointing: run each block in the recompute mode that the plan chose for it, compiled or not.

The backward pass needs tensors that the forward pass made. Call the size of a block's input, (batch, tokens, width),
one unit: in 5b at 49x480x720, that is 17,776 x 3072 x 2 bytes, or 104 MiB. A block with an adapter on its attention
saves about 13 units, and there are 42 blocks. So a block may drop those tensors, keep only what it needs to make them
again, and run a second time when the backward pass reaches the block:

    mode                keeps                           units on the GPU    runs again
    none                everything                      about 13            nothing
    selective           its input, attention's output   2                   all but attention
    full                its input                       1                   all
    selective_offload   as selective, in CPU RAM        0                   all but attention
    offload             as full, in CPU RAM             0                   all

Attention's work grows with the square of the tokens, while its output is only one unit. That is why `selective` keeps
that one tensor. plan/search.py chooses a mode for each block, and offload.py makes the copies to CPU RAM.

A block takes one of two routes. An unedited block runs the pieces in block.py, which are known to give the same result
twice. A block that a script has edited runs as written, and its second result is checked against its first.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

from ..console import say, warn_once
from ..errors import UserError
from ..fast_paths import layers_checked, original_forward, replace_forward
from ..library_types import Transformer, TransformerBlock
from ..model.cogvideox import all_blocks, is_trainable
from .block import (
    ARGUMENTS,
    CosSin,
    add_attention,
    attend,
    attention_inputs,
    block_end,
    block_forward,
    block_start,
    check_processor,
    fast_forward,
    feed_forward_start,
    find_argument_edit,
    find_projection_edit,
    joint_rotary_table,
    verify_block,
)
from .offload import KeptActivations, is_attention
from .repeatable import AttentionChecksums, checksum, checksums_match, make_repeatable

MODES = ("none", "selective", "full", "offload", "selective_offload")

BlockFunction = Callable[..., tuple[Tensor, ...]]  # a block's forward pass, or a piece of that pass


class _Tuning(NamedTuple):
    """What all the blocks of a model share."""

    in_mode: Callable[[BlockFunction, str], BlockFunction]  # `_in_mode`, with each result cached
    is_compiled: bool
    is_dynamic: bool  # one compiled graph serves every token count
    reported_edits: set[str | None]  # the user has been told of these


def tune_blocks(
    model: Transformer,
    modes: Sequence[str],
    compile: bool = False,
    many_shapes: bool = False,
    by_size: Mapping[tuple[int, int, int], Sequence[str]] | None = None,
) -> None:
    """Give each block the fast forward pass and its entry of `modes`. Parameter names stay as they are.

    Blocks in added modules take the first mode. With `many_shapes`, one compiled graph serves every token count.
    `by_size` gives other modes for latents of some (frames, height, width).
    A block for which the fast pass would give another result, now or later, runs as written, in the same mode.
    """
    unknown = set(modes) - set(MODES)
    if unknown:
        raise ValueError(f"unknown recompute mode {unknown.pop()!r}: choose from {', '.join(MODES)}")
    if len(modes) != len(model.transformer_blocks):
        raise ValueError(f"{len(modes)} recompute modes for {len(model.transformer_blocks)} blocks")
    if compile:
        # All blocks share graphs: one per mode, times two because the first block's input has no gradient.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)

    is_dynamic = compile and many_shapes
    tuning = _Tuning(
        in_mode=cache(partial(_in_mode, compile=compile, is_dynamic=is_dynamic)),
        is_compiled=compile,
        is_dynamic=is_dynamic,
        reported_edits=set(),
    )
    for block in all_blocks(model):
        replace_forward(block, partial(_forward, tuning))
        block.find_edit = verify_block(block)
        edit = block.find_edit(block) or find_projection_edit(block)
        tuning.reported_edits.add(edit)  # the run's summary names the edits that are there from the start

    def set_modes_for_call(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        size = call_size(args, kwargs)
        _set_modes(model, modes_for(model, size))

    _set_modes(model, modes)
    if not hasattr(model, "modes_by_size"):  # a model that is tuned again has the hook already
        model.register_forward_pre_hook(set_modes_for_call, with_kwargs=True)
    model.modes_by_size = {None: modes, **(by_size or {})}  # None stands for any other size


def call_size(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[int, int, int]:
    """Return the frames, height and width of the latents in a call of the transformer."""
    latents = args[0] if args else kwargs["hidden_states"]
    _, frames, _, height, width = latents.shape
    return frames, height, width


def modes_for(model: Transformer, size: tuple[int, int, int]) -> Sequence[str]:
    """Return the modes that a tuned model takes for latents of this size."""
    return model.modes_by_size.get(size, model.modes_by_size[None])


def _set_modes(model: Transformer, modes: Sequence[str]) -> None:
    """Set each block's mode. Blocks in added modules come last, and take the first mode."""
    for index, block in enumerate(all_blocks(model)):
        block.recompute_mode = modes[index] if index < len(modes) else modes[0]


def _forward(tuning: _Tuning, block: TransformerBlock, *args: Any, **kwargs: Any) -> Any:
    """Run a block by the fast path if that gives the block's own result, and otherwise as written."""
    arguments = dict(zip(ARGUMENTS, args)) | kwargs
    edit = block.find_edit(block) or find_argument_edit(arguments)
    if edit:
        attn = getattr(block, "attn1", None)
        if hasattr(attn, "token_split"):
            raise UserError(f"a block would see only one process's tokens ({edit}): drop --context_parallel")
        check_processor(block, arguments)
        return _edited_forward(tuning, block, edit, original_forward, args, kwargs)

    video = arguments["hidden_states"]
    text = arguments["encoder_hidden_states"]
    temb = arguments["temb"]
    cos_sin = arguments.get("image_rotary_emb")
    if torch.is_grad_enabled():
        # The fast pass calls an edited projection as the stock pass would, but a recompute must then be checked.
        edit = find_projection_edit(block)
        if edit:
            return _edited_forward(tuning, block, edit, fast_forward, (video, text, temb, cos_sin), {})
    return _unedited_forward(tuning, block, video, text, temb, cos_sin)


# ---- An unedited block ----


def _unedited_forward(
    tuning: _Tuning, block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, cos_sin: CosSin | None
) -> tuple[Tensor, ...]:
    """Run the fast pass in the block's recompute mode."""
    # The first block's inputs are slices of one tensor, whose strides would cost a compilation per shape.
    if video.stride(0) != video.shape[1:].numel():
        video = video.clone(memory_format=torch.contiguous_format)
        text = text.clone(memory_format=torch.contiguous_format)
    rotary = joint_rotary_table(*cos_sin, text.shape[1]) if cos_sin else None

    if not torch.is_grad_enabled():  # nothing is saved, so the mode does not matter
        if tuning.is_compiled and not block.training and not find_projection_edit(block):
            compiled_forward = tuning.in_mode(_sampling_forward, "none")
            return compiled_forward(block, video, text, temb, rotary)
        return block_forward(block, video, text, temb, rotary)

    if tuning.is_dynamic:  # in the dimension of the tokens
        torch._dynamo.maybe_mark_dynamic(video, 1)
        if rotary is not None:
            torch._dynamo.maybe_mark_dynamic(rotary, 0)

    mode = block.recompute_mode
    end_learns = temb.requires_grad or is_trainable(block.ff.net[2]) or is_trainable(block.norm2.linear)
    if mode == "none" or end_learns:
        forward = tuning.in_mode(block_forward, mode)
        return forward(block, video, text, temb, rotary)

    # A frozen last projection stays outside the recomputed part, which saves a sixth of the recomputed matmuls.
    start = tuning.in_mode(block_start, mode)
    return block_end(block, *start(block, video, text, temb, rotary))


def _sampling_forward(*args: Any) -> tuple[Tensor, ...]:
    """Run `block_forward` under another name.

    The compiler keeps graphs and sizes by function, so sampling's graphs then cannot disturb training's.
    """
    return block_forward(*args)


def _in_mode(body: BlockFunction, mode: str, compile: bool, is_dynamic: bool) -> BlockFunction:
    """Return a function that takes the arguments of `body`, and runs `body` in one recompute mode.

    `body` is `block_forward` or `block_start`, or in the mode "none" any function.
    """

    def maybe_compiled(function: BlockFunction) -> BlockFunction:
        return torch.compile(function, fullgraph=True) if compile else function

    if mode == "none":
        return maybe_compiled(body)
    if mode == "selective" and compile:
        return partial(maybe_compiled(_selective_in_one_graph), body)
    if "selective" in mode:
        after_attention = _rest_of_block if body is block_forward else _rest_of_start
        return partial(_selective, maybe_compiled(attention_inputs), maybe_compiled(after_attention), is_dynamic)
    return partial(_full, maybe_compiled(body))


def _full(
    body: BlockFunction, block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, rotary: Tensor | None
) -> tuple[Tensor, ...]:
    """Run `body`, and keep only its input. The backward pass runs all of `body` again."""
    kept = KeptActivations(offloads="offload" in block.recompute_mode)

    def run(video: Tensor, text: Tensor) -> tuple[Tensor, ...]:
        return body(block, video, text, temb, rotary)

    return _checkpoint_unedited(kept, block, run, video, text)


def _selective(
    before_attention: BlockFunction,
    after_attention: BlockFunction,
    is_dynamic: bool,
    block: TransformerBlock,
    video: Tensor,
    text: Tensor,
    temb: Tensor,
    rotary: Tensor | None,
) -> tuple[Tensor, ...]:
    """Run attention once, between two parts that are recomputed.

    torch's selective checkpoint would look at every operator in Python, which doubles a step's time on the host.
    Here Python looks only at the operators inside `attend`.
    """
    kept = KeptActivations(offloads="offload" in block.recompute_mode)
    keeping, replaying = kept.attention_contexts()
    contexts = itertools.chain([keeping], itertools.repeat(replaying))  # the first run keeps, and later runs replay

    def run(video: Tensor, text: Tensor) -> tuple[Tensor, ...]:
        q, k, v, gates = before_attention(block, video, text, temb, rotary)
        with next(contexts):
            out = attend(q, k, v)
        del q, k, v  # or they would still take memory at the block's peak
        if is_dynamic:
            torch._dynamo.maybe_mark_dynamic(out, 1)
        return after_attention(block, video, text, temb, out, gates)

    return _checkpoint_unedited(kept, block, run, video, text)


def _rest_of_start(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor
) -> tuple[Tensor, ...]:
    """Run what `block_start` runs after attention."""
    video, text = add_attention(block, video, text, out, gates)
    return feed_forward_start(block, video, text, temb)


def _rest_of_block(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor
) -> tuple[Tensor, ...]:
    """Run what `block_forward` runs after attention."""
    video, text, hidden, gates = _rest_of_start(block, video, text, temb, out, gates)
    return block_end(block, video, text, hidden, gates)


def _checkpoint_unedited(
    kept: KeptActivations, block: TransformerBlock, run: BlockFunction, video: Tensor, text: Tensor
) -> tuple[Tensor, ...]:
    """Call `run` now, and again in the backward pass."""
    run = layers_checked()(run)  # `_forward` has just found the block's layers unedited
    with kept.saved_tensors():
        # An unedited block draws no random numbers.
        return checkpoint(make_repeatable(block, run), video, text, use_reentrant=False, preserve_rng_state=False)


def _keep_attention(context: object, op: object, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_ATTENTION = partial(create_selective_checkpoint_contexts, _keep_attention)


def _selective_in_one_graph(body: BlockFunction, *args: Any) -> tuple[Tensor, ...]:
    """Run `body` in torch's selective checkpoint. In one graph, the compiler leaves out what is not needed again."""
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, context_fn=_KEEP_ATTENTION)


# ---- An edited block ----


def _edited_forward(
    tuning: _Tuning,
    block: TransformerBlock,
    edit: str,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run an edited block uncompiled, in its mode. Raise if a recompute does not give what the first pass gave."""
    _report_edit(tuning, edit)
    mode = block.recompute_mode
    if mode == "none" or not torch.is_grad_enabled():
        return forward(block, *args, **kwargs)

    # `run` gets every argument by position, since a tensor that it held in any other way would not be offloaded.
    positional_count = len(args)
    keyword_names = list(kwargs)
    checksums_by_pass: list[Tensor] = []

    def run(*values: Any) -> Any:
        keywords = dict(zip(keyword_names, values[positional_count:]))
        # The selective modes replay attention's output, so a change to attention's inputs would not show in `out`.
        with AttentionChecksums() as attention:
            out = forward(block, *values[:positional_count], **keywords)
        output_checksums = map(checksum, tree_leaves(out))
        checksums_by_pass.append(torch.cat([*attention.checksums, *output_checksums]))
        if not checksums_match(checksums_by_pass[0], checksums_by_pass[-1]):
            raise UserError(
                f"an edited block ({edit}) gave another result when it was recomputed, so its gradient would be wrong. "
                "Keep what changes between passes in an attribute of a module or processor, or pass --recompute none"
            )
        return out

    kept = KeptActivations(offloads="offload" in mode)
    options: dict[str, Any] = {}
    if "selective" in mode:
        options["context_fn"] = kept.attention_contexts
    with kept.saved_tensors(), set_checkpoint_early_stop(False):  # a recompute must go on as far as the check
        return checkpoint(make_repeatable(block, run), *args, *kwargs.values(), use_reentrant=False, **options)


def _report_edit(tuning: _Tuning, edit: str) -> None:
    """Tell the user, once, that a block runs as written."""
    if edit not in tuning.reported_edits:
        tuning.reported_edits.add(edit)
        say(f"{'fast paths':11}a block runs as written: {edit}")
    if tuning.is_compiled:
        warn_once(f"--compile leaves out a block that runs as written ({edit}), as it would not notice later changes")
