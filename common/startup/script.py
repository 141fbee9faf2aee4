"""What a script hands over, so that the planner, the eval loss, samples and exports all follow its own code."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..dataset.extras import Extra
from ..formats.lora_files import Adapter
from ..model.batch import Batch, Watched
from ..model.cogvideox import Base
from ..model.parts import added_modules, learns
from ..system.errors import UserError
from .derived import stock_flag
from .pairs import FLAG_OF, pair_extras

_LOGGED_BY_THE_LOOP = ("step", "grad_norm", "lr", "effective_lr", "step_time", "peak_memory_gib", "skipped", "videos")


@dataclass(frozen=True)
class Setup:
    """What a script's functions get. The planner calls them before there is a `Run`, with a stand-in for each."""

    args: Namespace
    base: Base
    device: torch.device
    dtype: torch.dtype  # of frozen weights and activations
    init_lora: Adapter | None = None

    @property
    def has_controls(self) -> bool:
        """Whether --controls has put a control video into each batch, and so into what `make_inputs` returns."""
        return bool(stock_flag(self.args, "controls"))


@dataclass(frozen=True)
class Script:
    """A script's functions. docs/hacking.md has an example of each."""

    make_model: Callable[[Setup], Any]
    step_loss: Callable[[Setup, Any, Batch], Tensor | Mapping[str, Any]]
    add_flags: Callable[[Callable[..., None]], None] | None = None
    clip_extras: Callable[[Namespace], Mapping[str, Extra]] | None = None
    parameter_groups: Callable[[Setup, dict[str, Tensor]], list[dict[str, Any]]] | None = None
    predict: Callable[[Setup, Any, dict[str, Any], Batch], Tensor] | None = None  # the model's call, for samples


def extras_of(script: Script | None, args: Namespace) -> dict[str, Extra]:
    """What the flags and the script load with each clip."""
    return pair_extras(args) | dict(script.clip_extras(args) if script and script.clip_extras else {})


def script_model(make_model: Callable[[Setup], Any], setup: Setup) -> Any:
    """The script's model in training mode. Its new layers start alike in every run and on every rank."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(setup.args.seed)
        model = make_model(setup)
    if not hasattr(model, "transformer_blocks"):
        raise UserError("make_model must return the transformer. Set other modules on it, as in `model.head = ...`")
    if not learns(model):
        raise UserError("nothing in the model from make_model requires a gradient, so there is nothing to train")
    if setup.has_controls and model.config.in_channels == setup.base.vae["latent_channels"]:
        raise UserError("--controls needs a wider model: call accept_control(model) in this script's make_model")
    model.train()
    for module in added_modules(model).values():
        if not learns(module):
            module.eval()
    for name, module in model.named_modules():
        if module.training and getattr(module, "track_running_stats", False):
            raise UserError(f"{name} keeps running statistics, which are neither saved nor shared: use a GroupNorm")
    return model


def script_losses(script: Script, setup: Setup, model: Any, batch: Batch) -> dict[str, Tensor]:
    """The script's loss under the name `loss`, with any other numbers that it returns."""
    if batch.samples:  # dropout, and draws that name no generator, then also repeat in a resumed run
        _seed_torch(batch.samples[0].generator.initial_seed() ^ 1, setup.device)
    read: set[str] = set()
    found = script.step_loss(setup, model, batch.replace(extras=Watched(batch.extras, read)))
    for name, flag in FLAG_OF.items():
        if name in batch.extras and name not in read:
            raise UserError(f"--{flag} would have no effect: this script's step_loss does not use the batch's {name}")
    numbers = dict(found) if isinstance(found, Mapping) else {"loss": found}
    if not isinstance(numbers.get("loss"), Tensor):
        raise UserError('step_loss must return the loss, or a dict of numbers with the loss under "loss"')
    for name, value in numbers.items():
        numbers[name] = value = torch.as_tensor(value)
        if value.numel() != 1:
            raise UserError(f"step_loss returns {name} with the shape {list(value.shape)}: take its mean")
        if name in _LOGGED_BY_THE_LOOP or name.startswith("eval_"):
            raise UserError(f"step_loss returns a number named {name}, which the loop logs itself: rename it")
    return {name: value if name == "loss" else value.detach() for name, value in numbers.items()}


def _seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
