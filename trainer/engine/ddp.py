"""Train an adapter through accelerate: on one device, with DDP, or with DeepSpeed, whichever the launcher set up."""

import importlib.util
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..console import warn
from ..errors import UserError
from ..library_types import Transformer
from ..model.cogvideox import Batch

_MOMENTS = ("exp_avg", "exp_avg_sq")


class LossModule(nn.Module):
    """A script's whole loss as one forward pass, so that DDP sees every use of the model in it."""

    def __init__(self, model: nn.Module, losses: Callable[[Any, Batch], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model, self.losses = model, losses

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses(self.model, batch)


def accelerate_model(
    model: LossModule, optimizer: Any, device: torch.device, *, batch_size: int, accumulation: int, max_grad_norm: float
) -> tuple[Any, Any, Any]:
    """Hand the model to accelerate or DeepSpeed.

    Returns the accelerator, the model to call and the optimizer to step.
    """
    if uses_deepspeed():
        zero = ZeroEngine(model, optimizer, batch_size, accumulation, max_grad_norm)
        return zero, zero.engine, zero

    from accelerate import Accelerator, DistributedDataParallelKwargs

    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without it, processes on a CPU run unconnected
        # The model already computes in the half type. Autocast would run every norm in fp32 and keep its copies.
        mixed_precision="no",
        dynamo_backend="no",  # --compile works block by block
        # A script may leave a branch out of some steps.
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, find_unused_parameters=True)],
    )
    accelerator.gradient_accumulation_steps = accumulation  # set here, it overrules the launcher's
    wrapped = accelerator.prepare(model)
    if wrapped is not model:
        wrapped.device_ids = None  # or DDP would move the batch to the GPU, and lose what is not a tensor
    return accelerator, wrapped, optimizer


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def read_zero_config() -> tuple[dict[str, Any], list[str]]:
    """Read the launcher's ZeRO section, and name the sections that flags overrule. Refuses what cannot work."""
    from accelerate.utils import DeepSpeedPlugin

    if not importlib.util.find_spec("deepspeed"):
        raise UserError("accelerate is configured for DeepSpeed, which is not installed: pip install deepspeed")
    config = DeepSpeedPlugin().deepspeed_config
    section = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    if section.get("stage") not in (1, 2):
        raise UserError(f"DeepSpeed stage {section.get('stage')}: use stage 2, or train_full_fsdp.py to shard weights")
    return section, [key for key in ("optimizer", "scheduler") if key in config]


class ZeroEngine:
    """DeepSpeed ZeRO behind the few accelerator and optimizer methods that the loop calls.

    accelerate's own wrapper steps inside `backward`, before the loop can skip a non-finite update, and it casts the
    adapter to the half type. So only the ZeRO section is taken from the accelerate config, and the flags decide the
    rest.
    """

    def __init__(
        self, model: Transformer, optimizer: Any, batch_size: int, accumulation: int, max_grad_norm: float
    ) -> None:
        import deepspeed

        section, overruled = read_zero_config()
        for key in overruled:
            warn(f"the DeepSpeed config's {key} is not used: --optimizer, --lr_scheduler and their flags are")
        config = {
            "zero_optimization": section,
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
        }
        self.engine, self._partitioned, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self._inner, self._accumulation, self._micro_steps, self._stepped = optimizer, accumulation, 0, False

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._inner.param_groups

    @contextmanager
    def accumulate(self, model: Transformer) -> Iterator[None]:
        self._micro_steps += 1
        self.engine.set_gradient_accumulation_boundary(self._micro_steps % self._accumulation == 0)
        yield

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def clip_grad_norm_(self, params: Any, max_norm: float) -> Tensor:
        """Only return the norm. The engine clips when it steps, and reports a non-finite norm as -1."""
        norm = float(self._partitioned.scaled_global_norm())
        return torch.tensor(norm if norm >= 0 else math.nan)

    def step(self) -> None:
        self.engine.step()
        self._stepped = True

    def zero_grad(self) -> None:
        if not self._stepped:  # the engine drops its gradient partitions only in a step, or in one that overflowed
            self._partitioned.scaled_global_norm = lambda: torch.tensor(math.inf)
            self.engine.step()
            del self._partitioned.scaled_global_norm
        self._stepped = False

    def named_state(self, params: Mapping[str, Tensor]) -> dict[str, Any]:
        """The state as plain Adam would hold it, so that checkpoints move between DeepSpeed and the other modes."""
        from deepspeed.utils import safe_get_full_optimizer_state as gathered

        if not (state := next(iter(self._inner.state.values()), None)):
            return {}
        return {
            name: {"step": state["step"].clone(), **{key: gathered(p, key).cpu() for key in _MOMENTS}}
            for name, p in params.items()
        }

    def load_named_state(self, params: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        self._partitioned.refresh_fp32_params()
        if not saved:
            return
        for group in self.param_groups:
            (flat,) = group["params"]
            step = next(iter(saved.values()))["step"].to(flat.device, copy=True)
            self._inner.state[flat] = {"step": step, **{key: torch.zeros_like(flat) for key in _MOMENTS}}
        self._partitioned._lazy_init_hp_params_optimizer_state()
        for name, state in saved.items():
            for key in _MOMENTS:
                safe_set_full_optimizer_state(params[name], state[key].to(params[name].device), key)
