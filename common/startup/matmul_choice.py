"""--matmul_precision is used only where it runs, is right, and is faster than the plain matmul."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ..checkpointing import read_checkpoint_info
from ..engine.frozen_weights import PackedLinear
from ..engine.timing import best_seconds
from ..model.cogvideox import Base, count_tokens
from ..model.loading import release_memory
from ..system.console import say, warn
from ..system.parallel import gather
from .derived import compute_dtype, sample_shape

_MOST_ERROR = 0.1  # on normal values, int8 gives about 0.02 and fp8 0.06 through two layers
_LEAST_GAIN = 1.03
_MOST_ROWS = 8192  # enough to fill a card


def choose_matmul(args: Namespace, base: Base, device: torch.device, checkpoint: Path | None) -> str:
    """All ranks choose alike. A resumed run does as it did before, so that timing cannot change its result."""
    asked = args.matmul_precision
    if asked == "native":
        return asked
    saved = read_checkpoint_info(checkpoint) if checkpoint else {"settings": {}}
    earlier = saved.get("matmul") if saved["settings"].get("matmul_precision") == asked else None
    try:
        error, gain = _compare(args, base, device)
        problem = None if error < _MOST_ERROR else f"is {error:.0%} off the plain matmul"
    except (RuntimeError, NotImplementedError) as failure:  # no such kernel on this card
        error, gain, problem = 0, 0, f"does not run here ({str(failure).strip().splitlines()[0][:200]})"
    release_memory()  # or the plan would find that much less of the card free
    if not problem and earlier == "native":
        problem = "was not used before this checkpoint"
    elif not problem and not earlier and gain < _LEAST_GAIN:
        problem = f"runs at {gain:.2f}x the speed of the plain matmul here"
        problem += "" if args.compile else " (--compile may change that)"
    if problem := next(filter(None, gather(problem)), None):
        warn(f"--matmul_precision {asked} {problem}: using the plain one")
        return "native"
    say(f"{'matmuls':11}{asked}: {gain:.2f}x as fast as the plain ones (timed), and {error:.1%} off")
    return asked


def _compare(args: Namespace, base: Base, device: torch.device) -> tuple[float, float]:
    """The error and the speed-up, forward and backward, for two layers like a block's feed-forward ones."""
    width = base.transformer["num_attention_heads"] * base.transformer["attention_head_dim"]
    rows, dtype = min(_MOST_ROWS, args.train_batch_size * count_tokens(base, sample_shape(args))), compute_dtype(args)
    with torch.random.fork_rng(devices=[]):
        linears = [nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)]
        x, grad = torch.randn(2, rows, width).to(device, dtype)

    def both_ways(layers: nn.Module) -> Tensor:
        given = x.detach().requires_grad_()
        out = layers(given)
        return torch.cat([out.detach(), *torch.autograd.grad(out, given, grad)]).float()

    results, seconds = [], []
    for matmul in ("native", args.matmul_precision):
        layers = nn.Sequential(
            *(PackedLinear(linear, args.base_precision, device, None, dtype=dtype, matmul=matmul) for linear in linears)
        )
        if args.compile:
            layers.compile()
        results.append(both_ways(layers))
        seconds.append(best_seconds(partial(both_ways, layers), device))
    return ((results[1] - results[0]).norm() / results[0].norm()).item(), seconds[0] / seconds[1]
