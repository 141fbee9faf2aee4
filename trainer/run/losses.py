"""Call the script's loss on a real batch, and notice there if it does more than the plan allows for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..console import say
from ..distributed import gather
from ..engine.recompute import call_size, modes_for
from ..errors import UserError, user_input
from ..library_types import Transformer
from ..model.cogvideox import Batch, video_tokens
from ..plan.advice import check_plan
from ..plan.arithmetic import count_step
from ..plan.search import LatentSize, describe_modes, plan_step
from .run import Run
from .script import script_losses

_earlier_leaves = WeakIdKeyDictionary()  # tensors outside the model that an earlier loss has depended on


class KeptPass(NamedTuple):
    """A forward pass whose activations wait for the backward pass."""

    size: LatentSize
    batch_size: int
    tokens: int


def batch_losses(run: Run, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """Call the script's `step_loss`. The result is a dict of single numbers, with the loss under "loss"."""
    if not torch.is_grad_enabled():
        return script_losses(run.script, run.setup, model, batch)
    with _within_the_plan(run, model):
        losses = script_losses(run.script, run.setup, model, batch)
    if batch.step < run.steps.start + 2:  # it takes two steps to tell a lasting tensor from one that a step makes
        _check_what_it_trains({*model.parameters(), *run.setup.kept.parameters()}, losses["loss"])
    return losses


@contextmanager
def _within_the_plan(run: Run, model: Transformer) -> Iterator[None]:
    """Follow the forward passes that the block keeps, and check before each call of the model that it will fit."""
    kept: list[KeptPass] = []

    def before_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not torch.is_grad_enabled():  # such a pass keeps nothing, and takes about as much as a backward pass
            return
        size = call_size(args, kwargs)
        text = args[1] if len(args) > 1 else kwargs["encoder_hidden_states"]
        tokens = text.shape[1] + video_tokens(run.base, *size)
        kept.append(KeptPass(size, batch_size=len(text), tokens=tokens))
        if hasattr(model, "modes_by_size"):
            _make_room(run, model, kept)

    def after_forward(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if output[0].requires_grad:
            output[0].register_hook(at_backward)

    def at_backward(gradient: Tensor) -> None:
        del kept[-1:]  # a backward pass frees what its forward pass kept

    with (
        model.register_forward_pre_hook(before_forward, prepend=True, with_kwargs=True),
        model.register_forward_hook(after_forward),
    ):
        yield


def _make_room(run: Run, model: Transformer, kept: list[KeptPass]) -> None:
    """Check that the model's next call fits. A step's first pass gets leaner modes if it must, and a later one raises.

    By a later pass it is too late, since the earlier ones hold their activations.
    """
    plan = run.plan
    every_pass = kept
    if run.args.sharded:  # the shards must all choose alike
        every_pass = [kept_pass for of_rank in gather(kept) for kept_pass in of_rank]
    largest = max(every_pass, key=lambda kept_pass: kept_pass.batch_size * kept_pass.tokens)
    job = replace(
        plan.job,
        passes=max(len(kept), plan.job.passes),
        batch_size=largest.batch_size,
        tokens=largest.tokens,
    )
    modes = modes_for(model, kept[-1].size)
    cost = count_step(job, modes)
    is_as_planned = cost.peak <= plan.cost.peak and cost.host <= plan.cost.host
    if is_as_planned or plan.budget.holds(cost.peak, cost.host):
        return

    passes_kept = "1 forward pass" if len(kept) == 1 else f"{len(kept)} forward passes"
    cause = f"step_loss keeps {passes_kept} of {largest.batch_size} x {largest.tokens:,} tokens"
    leaner = plan_step(job, plan.budget, plan.asked)
    with user_input(f"{cause}, which is more than was planned: "):
        check_plan(leaner)
    if leaner.modes == modes:
        return
    if len(kept) > 1:
        passes = max(len(kept), plan.job.passes + 1)
        raise UserError(f"{cause}, which is more than was planned and does not fit: give its Script passes={passes}")
    say(f"{'recompute':11}{describe_modes(leaner)}, since {cause}")
    model.modes_by_size[kept[0].size] = leaner.modes


def _check_what_it_trains(parameters: set[Tensor], loss: Tensor) -> None:
    """Raise if the loss depends on a parameter that is not one of these, since no checkpoint would hold it."""
    for leaf in _graph_leaves(loss):
        if leaf in parameters or leaf.untyped_storage().nbytes() == 0:  # FSDP has emptied its gathered copies
            continue
        if isinstance(leaf, nn.Parameter) or leaf in _earlier_leaves:  # a tensor that this step made is neither
            raise UserError(
                f"step_loss uses a tensor of the shape {list(leaf.shape)} that requires a gradient but is not in "
                "the model, so it would not be trained. In make_model, set its module on the model; or freeze it; "
                "or give it and an optimizer of its own to setup.keep"
            )
        _earlier_leaves[leaf] = True


def _graph_leaves(loss: Tensor) -> Iterator[Tensor]:
    """Yield each tensor into which the loss's backward pass would put a gradient."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            yield node.variable
