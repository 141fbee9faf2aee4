"""Recognise a checkpoint of afbaf1e's stock functions, so that a resume does not say that the script has changed.

A checkpoint holds a digest of the bytecode of `make_model` and `step_loss`, and of the globals that they name. Today's
stock functions compute the same, but have other digests.
"""

from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..data.cache import make_key
from ..data.extras import fingerprint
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
        return any(make_key(fingerprint([maker, loss])) == digest for maker in makers)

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
