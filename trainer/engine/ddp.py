"""Train an adapter through accelerate: on one device, with DDP, or with DeepSpeed, whichever the launcher set up."""

import importlib.util
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..console import warn
from ..errors import UserError
from ..library_types import Transformer
from ..model.cogvideox import Batch

_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")


class LossModule(nn.Module):
    """A script's whole loss as one forward pass, so that DDP sees every use of the model in the loss."""

    def __init__(self, model: Transformer, losses: Callable[[Transformer, Batch], dict[str, Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.losses = losses

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.losses(self.model, batch)


def accelerate_model(
    model: LossModule,
    optimizer: Optimizer,
    device: torch.device,
    *,
    batch_size: int,
    accumulation: int,
    max_grad_norm: float,
) -> tuple[Any, Any, Any]:
    """Hand the model to accelerate or DeepSpeed. Return the accelerator, the model to call and the optimizer to step.

    With DeepSpeed, one `ZeroEngine` stands in for both the accelerator and the optimizer.
    """
    if uses_deepspeed():
        zero = ZeroEngine(
            model, optimizer, batch_size=batch_size, accumulation=accumulation, max_grad_norm=max_grad_norm
        )
        return zero, zero.engine, zero

    from accelerate import Accelerator, DistributedDataParallelKwargs

    ddp_options = DistributedDataParallelKwargs(
        broadcast_buffers=False,
        find_unused_parameters=True,  # a script may leave a branch out of some steps
    )
    accelerator = Accelerator(
        cpu=device.type == "cpu",  # without it, processes on a CPU run unconnected
        # The model already computes in the half type. Autocast would run every norm in fp32 and keep its copies.
        mixed_precision="no",
        dynamo_backend="no",  # --compile works block by block
        kwargs_handlers=[ddp_options],
    )
    accelerator.gradient_accumulation_steps = accumulation  # set here, it overrules the launcher's
    wrapped = accelerator.prepare(model)
    if wrapped is not model:
        wrapped.device_ids = None  # or DDP would move the batch to the GPU, and lose what is not a tensor
    return accelerator, wrapped, optimizer


def uses_deepspeed() -> bool:
    """Return whether `accelerate launch` was configured for DeepSpeed."""
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def read_zero_config() -> tuple[dict[str, Any], list[str]]:
    """Return the ZeRO section of the launcher's config, and the names of the sections that our flags overrule.

    Raise if the config cannot work.
    """
    from accelerate.utils import DeepSpeedPlugin

    if not importlib.util.find_spec("deepspeed"):
        raise UserError("accelerate is configured for DeepSpeed, which is not installed: pip install deepspeed")
    config = DeepSpeedPlugin().deepspeed_config
    zero_section = {key: value for key, value in config["zero_optimization"].items() if value != "auto"}
    stage = zero_section.get("stage")
    if stage not in (1, 2):
        raise UserError(f"DeepSpeed stage {stage}: use stage 2, or train_full_fsdp.py to shard weights")
    overruled = [key for key in ("optimizer", "scheduler") if key in config]
    return zero_section, overruled


class ZeroEngine:
    """DeepSpeed ZeRO behind the few accelerator and optimizer methods that the loop calls.

    accelerate's own wrapper steps inside `backward`, before the loop can skip a non-finite update, and it casts the
    adapter to the half type. So only the ZeRO section is taken from the accelerate config, and the flags decide the
    rest.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, batch_size: int, accumulation: int, max_grad_norm: float
    ) -> None:
        import deepspeed

        zero_section, overruled = read_zero_config()
        for key in overruled:
            warn(f"the DeepSpeed config's {key} is not used: --optimizer, --lr_scheduler and their flags are")
        config = {
            "zero_optimization": zero_section,
            "train_micro_batch_size_per_gpu": batch_size,
            "gradient_accumulation_steps": accumulation,
            "gradient_clipping": max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,
        }
        self.engine, self._zero_optimizer, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self._adam = optimizer  # ZeRO has replaced each group's parameters with this rank's flat partition
        self._accumulation = accumulation
        self._micro_steps = 0
        self._has_stepped = False

    # ---- As an accelerator ----

    @contextmanager
    def accumulate(self, model: nn.Module) -> Iterator[None]:
        self._micro_steps += 1
        is_last_micro_step = self._micro_steps % self._accumulation == 0
        self.engine.set_gradient_accumulation_boundary(is_last_micro_step)
        yield

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def clip_grad_norm_(self, params: Iterable[Tensor], max_norm: float) -> Tensor:
        """Only return the gradients' norm. The engine clips when it steps."""
        norm = float(self._zero_optimizer.scaled_global_norm())
        return torch.tensor(norm if norm >= 0 else math.nan)  # ZeRO reports a non-finite norm as -1

    # ---- As an optimizer ----

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._adam.param_groups

    def step(self) -> None:
        self.engine.step()
        self._has_stepped = True

    def zero_grad(self) -> None:
        if not self._has_stepped:
            # The engine drops its gradient partitions only in a step. So take a step that seems to have overflowed.
            self._zero_optimizer.scaled_global_norm = lambda: torch.tensor(math.inf)
            self.engine.step()
            del self._zero_optimizer.scaled_global_norm
        self._has_stepped = False

    def named_state(self, params: Mapping[str, Tensor]) -> dict[str, Any]:
        """Return the state as plain Adam would hold it, so that checkpoints move between DeepSpeed and other modes."""
        from deepspeed.utils import safe_get_full_optimizer_state

        partition_state = next(iter(self._adam.state.values()), None)
        if not partition_state:  # before the first step
            return {}
        states = {}
        for name, p in params.items():
            state = {"step": partition_state["step"].clone()}
            for moment in _ADAM_MOMENTS:
                state[moment] = safe_get_full_optimizer_state(p, moment).cpu()
            states[name] = state
        return states

    def load_named_state(self, params: Mapping[str, Tensor], saved: Mapping[str, Any]) -> None:
        """Load a state from `named_state`. Load the model's weights first, since ZeRO copies them here."""
        from deepspeed.utils import safe_set_full_optimizer_state

        self._zero_optimizer.refresh_fp32_params()
        if not saved:
            return

        # Adam makes its state at its first step. Make an empty state now, so that the saved moments have a place to go.
        step = next(iter(saved.values()))["step"]
        for group in self.param_groups:
            (partition,) = group["params"]
            empty_state = {"step": step.to(partition.device, copy=True)}
            for moment in _ADAM_MOMENTS:
                empty_state[moment] = torch.zeros_like(partition)
            self._adam.state[partition] = empty_state
        self._zero_optimizer._lazy_init_hp_params_optimizer_state()

        for name, state in saved.items():
            p = params[name]
            for moment in _ADAM_MOMENTS:
                safe_set_full_optimizer_state(p, state[moment].to(p.device), moment)
