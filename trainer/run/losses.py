"""Call the script's loss on a real batch, and notice there if it does more than the plan allows for."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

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

_earlier_leaves = WeakIdKeyDictionary()


class _Replanned(BaseException):  # and no Exception, which a script might catch
    """The passes so far have kept more than the new plan allows, so the loss starts again."""


def batch_losses(run: Run, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    """Call the script's `step_loss`. The result is a dict of single numbers, with the loss under "loss"."""
    if not torch.is_grad_enabled():
        return script_losses(run.script, run.setup, model, batch)
    states = [sample.generator.get_state() for sample in batch.samples]
    while True:
        with suppress(_Replanned), _within_the_plan(run, model):
            losses = script_losses(run.script, run.setup, model, batch)
            if batch.step < run.steps.start + 2:
                _check_what_it_trains(model, losses["loss"])
            return losses
        for sample, state in zip(batch.samples, states):
            sample.generator.set_state(state)


@contextmanager
def _within_the_plan(run: Run, model: Transformer) -> Iterator[None]:
    """Count each call of the model before it begins. If it would not fit, give the blocks leaner modes, or raise."""
    plan, took_gradients = run.plan, False
    kept: list[tuple[LatentSize, int, int]] = []  # each pass's latents, batch size and tokens

    def before(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inputs, size = dict(zip(("hidden_states", "encoder_hidden_states"), args)) | kwargs, call_size(args, kwargs)
        if torch.is_grad_enabled():
            text = inputs["encoder_hidden_states"]
            kept.append((size, len(text), text.shape[1] + video_tokens(run.base, *size)))
        if not (kept and hasattr(model, "modes_by_size")):
            return
        loads = [load for own in (gather(kept) if run.args.sharded else [kept]) for load in own]  # shards act as one
        _, batch_size, tokens = max(loads, key=lambda load: load[1] * load[2])
        job = replace(
            plan.job, passes=len(kept), runs_again=not torch.is_grad_enabled(), batch_size=batch_size, tokens=tokens
        )
        modes = modes_for(model, kept[-1][0])
        cost = count_step(job, modes)
        if plan.budget.holds(cost.peak, cost.host) or (cost.peak <= plan.cost.peak and cost.host <= plan.cost.host):
            return

        found = f"step_loss keeps {len(kept)} forward pass(es) of {batch_size} x {tokens:,} tokens"
        found += ", and then makes another" * job.runs_again
        leaner = plan_step(job, plan.budget, plan.asked)
        with user_input(f"{found}, which is more than was planned: "):
            check_plan(leaner)
        if leaner.modes == modes:
            return
        must_restart = len(kept) > 1 or job.runs_again
        if must_restart and took_gradients:  # it would add them twice
            raise UserError(f"{found}, and takes gradients in between: give its Script passes={len(kept)}")
        say(f"{'recompute':11}{describe_modes(leaner)}, since {found}. Script(passes=...) plans for more than one")
        model.modes_by_size |= {own: leaner.modes for own, _, _ in kept}
        if must_restart:
            raise _Replanned

    def after(module: Any, args: Any, output: Any) -> None:
        if output[0].requires_grad:
            output[0].register_hook(at_backward)

    def at_backward(gradient: Tensor) -> None:
        nonlocal took_gradients
        took_gradients = True
        del kept[-1:]  # a backward pass frees what its forward pass kept

    with model.register_forward_pre_hook(before, prepend=True, with_kwargs=True), model.register_forward_hook(after):
        yield


def _check_what_it_trains(model: Transformer, loss: Tensor) -> None:
    """Raise if the loss depends on a parameter outside the model, which no optimizer would step."""
    own, seen, waiting = set(model.parameters()), set(), [loss.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        leaf = getattr(node, "variable", None)
        if leaf is None or leaf in own or not leaf.untyped_storage().nbytes():  # FSDP has emptied its gathered copies
            continue
        if isinstance(leaf, nn.Parameter) or leaf in _earlier_leaves:  # a tensor that this step made is neither
            raise UserError(
                f"step_loss uses a tensor of the shape {list(leaf.shape)} that requires a gradient but is not in "
                "the model, so it would not be trained. In make_model, set its module on the model; or freeze it"
            )
        _earlier_leaves[leaf] = True
