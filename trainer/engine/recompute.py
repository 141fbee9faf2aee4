"""Activation checkpointing: run each block in the recompute mode that the plan chose for it, compiled or not."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

from ..console import say, warn_once
from ..errors import UserError
from ..fast_paths import layers_checked, own_forward, replace_forward
from ..library_types import Transformer, TransformerBlock
from ..model.cogvideox import all_blocks, is_trainable
from .block import (
    ARGUMENTS,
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

# What a block keeps for its backward pass:
MODES = (
    "none",  # everything
    "selective",  # its input and its attention's output
    "full",  # its input
    "offload",  # its input, in CPU RAM
    "selective_offload",  # its input and its attention's output, in CPU RAM
)


def tune_blocks(
    model: Transformer,
    modes: Sequence[str],
    compile: bool = False,
    many_shapes: bool = False,
    by_size: Mapping[tuple[int, int, int], Sequence[str]] | None = None,
) -> None:
    """Give each block the fast forward pass and its entry of `modes`. Parameter names stay as they are.

    Blocks in added modules take the first mode. With `many_shapes`, one compiled graph serves every token count.
    Latents whose frames, height and width are in `by_size` get the modes there.
    A block for which the fast pass would give anything else, now or later, runs as written, in the same mode.
    """
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"unknown recompute mode {unknown.pop()!r}: choose from {', '.join(MODES)}")
    if len(modes) != len(model.transformer_blocks):
        raise ValueError(f"{len(modes)} recompute modes for {len(model.transformer_blocks)} blocks")
    if compile:  # all blocks share graphs: one per mode, times two because the first block's input has no gradient
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    blocks, dynamic = all_blocks(model), compile and many_shapes
    lean = cache(partial(_lean, compile=compile, dynamic=dynamic))
    tuning = _Tuning(lean, compile, dynamic, reported=set())
    for block in blocks:
        replace_forward(block, partial(_forward, tuning))
        block.find_edit = verify_block(block)
        tuning.reported.add(block.find_edit(block) or find_projection_edit(block))  # the summary names these

    _set_modes(model, modes)
    if not hasattr(model, "modes_by_size"):
        model.register_forward_pre_hook(
            lambda _, args, kwargs: _set_modes(model, modes_for(model, call_size(args, kwargs))), with_kwargs=True
        )
    model.modes_by_size = {None: modes, **(by_size or {})}


def call_size(args: Any, kwargs: Mapping[str, Any]) -> tuple[int, int, int]:
    """The frames, height and width of the latents in a call of the transformer."""
    _, frames, _, height, width = (args[0] if args else kwargs["hidden_states"]).shape
    return frames, height, width


def modes_for(model: Transformer, size: tuple[int, int, int]) -> Sequence[str]:
    """The modes that a tuned model takes for latents of this size."""
    return model.modes_by_size.get(size, model.modes_by_size[None])


def _set_modes(model: Transformer, modes: Sequence[str]) -> None:
    for index, block in enumerate(all_blocks(model)):
        block.recompute_mode = modes[index] if index < len(modes) else modes[0]


class _Tuning(NamedTuple):
    lean: Callable[..., Any]  # from one of the two bodies and a mode, to that body as the mode runs it
    compiled: bool
    dynamic: bool
    reported: set[str | None]  # the edits that the user has been told of


def _lean(body: Callable[..., Any], mode: str, compile: bool, dynamic: bool) -> Callable[..., Any]:
    """Wrap a block's body for one recompute mode."""
    prepare: Callable[..., Any] = partial(torch.compile, fullgraph=True) if compile else lambda function: function
    if mode == "none":
        return prepare(body)
    if mode == "selective" and compile:  # in one graph, so that the compiler leaves out what is not needed again
        return partial(prepare(_selective_graph), body)
    if "selective" in mode:
        rest = _rest_of_block if body is block_forward else _rest_of_start
        return partial(_selective, prepare(attention_inputs), prepare(rest), dynamic)
    return partial(_full, prepare(body))


def _forward(tuning: _Tuning, block: TransformerBlock, *args: Any, **kwargs: Any) -> Any:
    """Run a block by the fast path if that gives its own result, and otherwise as written."""
    named = dict(zip(ARGUMENTS, args)) | kwargs
    if edit := block.find_edit(block) or find_argument_edit(named):
        if hasattr(getattr(block, "attn1", None), "token_split"):
            raise UserError(f"a block would see only one rank's tokens ({edit}): drop --context_parallel")
        check_processor(block, named)
        return _checked_forward(tuning, block, edit, own_forward, args, kwargs)
    video, text, temb, tables = (named.get(name) for name in ARGUMENTS[:4])
    if torch.is_grad_enabled() and (edit := find_projection_edit(block)):
        return _checked_forward(tuning, block, edit, fast_forward, (video, text, temb, tables), {})
    return _lean_forward(tuning, block, video, text, temb, tables)


def _lean_forward(tuning: _Tuning, block: TransformerBlock, video: Any, text: Any, temb: Any, tables: Any) -> Any:
    # The first block's inputs are slices of one tensor, whose strides would cost a compilation per shape.
    if video.stride(0) != video.shape[1:].numel():
        video, text = (x.clone(memory_format=torch.contiguous_format) for x in (video, text))
    turns = joint_rotary_table(*tables, text.shape[1]) if tables else None
    if not torch.is_grad_enabled():
        is_compiled = tuning.compiled and not block.training and not find_projection_edit(block)
        return (tuning.lean(_for_samples, "none") if is_compiled else block_forward)(block, video, text, temb, turns)
    if tuning.dynamic:
        torch._dynamo.maybe_mark_dynamic(video, 1)
        if turns is not None:
            torch._dynamo.maybe_mark_dynamic(turns, 0)
    # A frozen last projection stays outside the recomputed part, which saves a sixth of the recomputed matmuls.
    end_learns = temb.requires_grad or is_trainable(block.ff.net[2]) or is_trainable(block.norm2.linear)
    if block.recompute_mode == "none" or end_learns:
        return tuning.lean(block_forward, block.recompute_mode)(block, video, text, temb, turns)
    return block_end(block, *tuning.lean(block_start, block.recompute_mode)(block, video, text, temb, turns))


def _for_samples(*args: Any) -> Any:
    """The compiler keeps graphs and sizes by function, so those of samples cannot disturb training's."""
    return block_forward(*args)


def _checked_forward(
    tuning: _Tuning, block: TransformerBlock, edit: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Run an edited block uncompiled. If it is recomputed, raise unless that gives what the first pass gave."""
    _report(tuning, edit)
    if block.recompute_mode == "none" or not torch.is_grad_enabled():
        return forward(block, *args, **kwargs)
    count, names = len(args), list(kwargs)
    passes: list[Tensor] = []

    def run(*values: Any) -> Any:  # a tensor that it held in any other way would not be offloaded
        # The selective modes replay attention's output, so a change to its inputs would not show in the block's.
        with _AttentionInputs() as attention:
            out = forward(block, *values[:count], **dict(zip(names, values[count:])))
        passes.append(torch.cat([*attention.checksums, *map(_checksum, tree_leaves(out))]))
        if not _are_close(passes[0], passes[-1]):
            raise UserError(
                f"an edited block ({edit}) gave another result when it was recomputed, so its gradient would be wrong. "
                "Keep what changes between passes in an attribute of a module or processor, or pass --recompute none"
            )
        return out

    kept_activations = KeptActivations("offload" in block.recompute_mode)
    options: dict[str, Any] = (
        {"context_fn": kept_activations.attention_modes} if "selective" in block.recompute_mode else {}
    )
    with kept_activations.saved_tensors(), set_checkpoint_early_stop(False):
        return checkpoint(_repeatable(block, run), *args, *kwargs.values(), use_reentrant=False, **options)


def _report(tuning: _Tuning, edit: str) -> None:
    if edit not in tuning.reported:
        tuning.reported.add(edit)
        say(f"{'fast paths':11}a block runs as written: {edit}")
    if tuning.compiled:
        warn_once(f"--compile leaves out a block that runs as written ({edit}), as it would not notice later changes")


class _AttentionInputs(TorchFunctionMode):
    """Collects a checksum of each argument that attention is given."""

    def __init__(self) -> None:
        super().__init__()
        self.checksums: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            for value in tree_leaves([args, kwargs]):
                if isinstance(value, Tensor | float):
                    self.checksums.append(_checksum(torch.as_tensor(value, device=args[0].device if args else None)))
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def _checksum(x: Any) -> Tensor:
    """A weighted mean over the tokens, so that it changes if any of them changes or moves."""
    x = torch.atleast_2d(x if x.is_floating_point() else x.sum(dim=-1).float())
    weights = torch.arange(x.shape[-2], device=x.device).cos() * x.shape[-2] ** -0.5
    return (weights.to(x.dtype) @ x).flatten().float().nan_to_num(0, 0, 0)


def _are_close(first: Tensor, again: Tensor) -> bool:
    if first is again:
        return True
    with _disable_current_modes():  # a selective recompute allows only the operations of the first pass
        return first.shape == again.shape and bool(torch.isclose(first, again, 1e-3, 1e-5).all())


def _repeatable(block: TransformerBlock, run: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `run` so that a recompute finds the block as its first pass did, whatever the script has set since."""
    restored, calls = snapshot_block(block), itertools.count()

    def repeat(*args: Any) -> Any:
        with restored() if next(calls) else nullcontext():
            return run(*args)

    return repeat


def snapshot_block(block: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """Return a context in which the attributes, hooks and processors of a block's modules are as they are now."""
    states: list[Any] = [vars(module) for module in block.modules()]
    states += [vars(state[name]) for state in states for name in ("processor", "token_split") if name in state]
    states += [value for state in states for value in state.values() if isinstance(value, (dict, list))]
    saved = [state.copy() if state else () for state in states]  # nearly all are empty dicts of hooks

    @contextmanager
    def restored() -> Iterator[None]:
        changed = [(now, then) for now, then in zip(states, saved) if (now or then) and _entries(now) != _entries(then)]
        later = [(now, now.copy()) for now, _ in changed]
        _put(changed)
        try:
            yield
        finally:
            _put(later)

    return restored


def _put(contents: list[tuple[Any, Any]]) -> None:
    for state, content in contents:
        state.clear()
        (state.update if isinstance(state, dict) else state.extend)(content)


def _entries(state: Any) -> list[int]:
    return list(map(id, state.values() if isinstance(state, dict) else state))


def _keep_attention(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


_KEEP_ATTENTION = partial(create_selective_checkpoint_contexts, _keep_attention)


def _selective_graph(body: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, context_fn=_KEEP_ATTENTION)


def _full(
    body: Callable[..., Any], block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, turns: Any
) -> Any:
    kept_activations = KeptActivations("offload" in block.recompute_mode)
    return _recomputed(kept_activations, block, lambda video, text: body(block, video, text, temb, turns), video, text)


def _selective(
    before: Callable[..., Any],
    after: Callable[..., Any],
    dynamic: bool,
    block: TransformerBlock,
    video: Tensor,
    text: Tensor,
    temb: Tensor,
    turns: Any,
) -> Any:
    """Run attention once, between two parts that are recomputed.

    torch's selective checkpoint would look at every operator in Python, which doubles a step's time on the host.
    """
    kept_activations = KeptActivations("offload" in block.recompute_mode)
    keeping, replaying = kept_activations.attention_modes()
    modes = itertools.chain([keeping], itertools.repeat(replaying))

    def run(video: Tensor, text: Tensor) -> Any:
        inputs = before(block, video, text, temb, turns)
        with next(modes):
            out, gates = attend(*inputs)
        del inputs
        if dynamic:
            torch._dynamo.maybe_mark_dynamic(out, 1)
        return after(block, video, text, temb, out, gates)

    return _recomputed(kept_activations, block, run, video, text)


def _recomputed(
    kept_activations: KeptActivations, block: TransformerBlock, run: Callable[..., Any], video: Tensor, text: Tensor
) -> Any:
    """Call `run` now, and again in the backward pass. `_forward` has just found the block's layers unedited."""
    repeat = _repeatable(block, layers_checked()(run))
    with kept_activations.saved_tensors():
        return checkpoint(repeat, video, text, use_reentrant=False, preserve_rng_state=False)


def _rest_of_start(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor
) -> Any:
    return feed_forward_start(block, *add_attention(block, video, text, out, gates), temb)


def _rest_of_block(
    block: TransformerBlock, video: Tensor, text: Tensor, temb: Tensor, out: Tensor, gates: Tensor
) -> Any:
    return block_end(block, *_rest_of_start(block, video, text, temb, out, gates))
