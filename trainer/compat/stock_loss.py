"""Recognise a checkpoint of afbaf1e's stock functions, so that a resume does not say that the script has changed.

A checkpoint holds a digest of the bytecode of `make_model` and `step_loss`, and of the globals that they name. Today's
stock functions compute the same, but have other digests.
"""

import inspect
import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..data.cache import make_key
from ..distributed import rank
from ..model.cogvideox import Batch, Shape, make_inputs, masked_mean, random_batch
from ..run.script import Script, Setup, script_losses


def step_loss(setup: Setup, model: Any, batch: Batch) -> dict[str, torch.Tensor]:
    """The loss of one micro-batch. Any other number in the result is logged."""
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype, setup.args.image_latent_scale)
    prediction = model(**inputs).sample.float()
    errors = F.mse_loss(prediction, target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}


def had_digest(script: Script, setup: Setup, digest: str) -> bool:
    """Whether afbaf1e gave `digest` to functions that compute what the script's do."""
    makers = [script.make_model]
    if isinstance(maker := script.make_model, FunctionType):  # its file imported `rank`, and it reads `args.rank`
        then = maker.__globals__ | {"rank": rank}
        makers.append(FunctionType(maker.__code__, then, None, maker.__defaults__, maker.__closure__))

    def matches(loss: Callable[..., Any]) -> bool:
        return any(make_key(_fingerprint([maker, loss])) == digest for maker in makers)

    return matches(script.step_loss) or (matches(step_loss) and _gives_the_stock_loss(script, setup))


def _gives_the_stock_loss(script: Script, setup: Setup) -> bool:
    """Compare the two on a random batch, with a stand-in for the model that depends on all of its inputs."""

    def model(hidden_states: Tensor, ofs: Tensor | None = None, **others: Any) -> SimpleNamespace:
        means = [tensor.float().mean() for tensor in tree_leaves([hidden_states, others]) if tensor is not None]
        return SimpleNamespace(sample=hidden_states[:, :, :16] + torch.stack(means).cos().sum())

    with torch.random.fork_rng(devices=[]), suppress(Exception):  # an edited loss may need more of the model
        batch = random_batch(setup.base, Shape(9, 32, 32), size=8)
        return torch.equal(script_losses(script, setup, model, batch)["loss"], step_loss(setup, model, batch)["loss"])
    return False


def _fingerprint(value: Any, seen: tuple[Any, ...] = ()) -> Any:
    """`fingerprint` as afbaf1e had it, which followed a function only within its own file."""
    if isinstance(value, partial):
        return [_fingerprint(part, seen) for part in (value.func, *value.args, *sorted(value.keywords.items()))]
    if inspect.isfunction(value) and value not in seen:
        return _fingerprint([value.__code__, value.__defaults__, *_referred_to(value)], (*seen, value))
    if isinstance(value, dict):
        return _fingerprint(list(value.items()), seen)
    if inspect.iscode(value):
        return [value.co_code.hex(), value.co_names, _fingerprint(value.co_consts, seen)]
    if isinstance(value, tuple | list):
        return [_fingerprint(item, seen) for item in value]
    if isinstance(value, Path) or (isinstance(value, str) and len(value) > 2 and os.path.exists(value)):
        files = sorted(Path(value).glob("*")) or [Path(value)]
        return [str(value), [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]]
    if isinstance(value, str | int | float | torch.dtype | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)


def _referred_to(function: Any) -> Iterator[Any]:
    """The constants, flags and helper functions of its own file that a function uses."""
    names, enclosed = sorted(_names(function.__code__)), inspect.getclosurevars(function).nonlocals
    for value in [*enclosed.values(), *(function.__globals__.get(name) for name in names)]:
        if isinstance(value, Namespace):
            yield [getattr(value, name, None) for name in names]
        elif not inspect.isfunction(value) or value.__module__ == function.__module__:
            yield value


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))
