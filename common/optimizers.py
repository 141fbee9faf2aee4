"""Make an optimizer from its name, and set its learning rate. Imports no sibling, so it can be copied alone."""

import contextlib
import importlib
import inspect
import io
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

OPTIMIZERS = {
    "adam": "torch.optim.Adam",
    "adamw": "torch.optim.AdamW",
    "adam-bnb": "bitsandbytes.optim.Adam",
    "adamw-bnb": "bitsandbytes.optim.AdamW",
    "adam-bnb-8bit": "bitsandbytes.optim.Adam8bit",
    "adamw-bnb-8bit": "bitsandbytes.optim.AdamW8bit",
    "adam-ao-8bit": "torchao.optim.Adam8bit",
    "adamw-ao-8bit": "torchao.optim.AdamW8bit",
    "adam-ao-4bit": "torchao.optim.Adam4bit",
    "adamw-ao-4bit": "torchao.optim.AdamW4bit",
    "prodigy": "prodigyopt.Prodigy",
    "came": "came_pytorch.CAME",
    "muon": f"{__name__}.Muon",
}


class Muon(Optimizer):
    """Step each matrix along its orthogonalised momentum (Jordan et al. 2024), and any other tensor as AdamW does.

    It is torch's Muon with `match_rms_adamw`, but in fp32, for gradients of any scale, and for many matrices at once.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-4,
        momentum: float = 0.7,
    ) -> None:
        super().__init__(params, dict(lr=lr, momentum=momentum, betas=betas, eps=eps, weight_decay=weight_decay))

    def step(self, closure: Any = None) -> Any:
        """Take one step. As in torch's optimizers, a `closure` computes the loss first, and that is returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        for group in self.param_groups:
            stepped = [p for p in group["params"] if p.grad is not None]
            for shape in dict.fromkeys(p.shape for p in stepped):
                alike, count = [p for p in stepped if p.shape == shape], max(1, 2**24 // shape.numel())
                torch._foreach_mul_(alike, 1 - group["lr"] * group["weight_decay"])
                for some in (alike[first : first + count] for first in range(0, len(alike), count)):  # 64 MB at a time
                    updates = self._muon(some, group) if len(shape) == 2 else [self._adam(p, group) for p in some]
                    torch._foreach_add_(some, updates, alpha=-group["lr"])

    def _muon(self, params: list[Any], group: dict[str, Any]) -> list[Tensor]:
        from torch.distributed.tensor import DTensor, distribute_tensor

        grads, means = [p.grad for p in params], [self._moment(p, "exp_avg") for p in params]
        torch._foreach_lerp_(means, grads, 1 - group["momentum"])
        ahead = torch.stack(grads).lerp_(torch.stack(means), group["momentum"])  # Nesterov's momentum
        x = ahead.full_tensor() if isinstance(ahead, DTensor) else ahead
        # The squares of tiny or huge values leave fp32's range, so the largest is first brought to 1.
        largest = torch.linalg.vector_norm(x, ord=torch.inf, dim=(1, 2), keepdim=True)
        x = x / largest.clamp(min=torch.finfo(x.dtype).tiny)
        is_tall = x.shape[1] > x.shape[2]
        x = (x.mT if is_tall else x) / x.norm(dim=(1, 2), keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
        for _ in range(5):  # each Newton-Schulz step takes the singular values nearer to 1
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        x = (x.mT if is_tall else x).contiguous() * (0.2 * x.shape[2] ** 0.5)  # about the size of Adam's update
        if isinstance(ahead, DTensor):
            x = distribute_tensor(x, ahead.device_mesh, ahead.placements, src_data_rank=None)
        return [x[index] for index in range(len(params))]

    def _adam(self, p: Any, group: dict[str, Any]) -> Tensor:
        (beta1, beta2), steps = group["betas"], self.state[p].setdefault("step", torch.zeros(())).add_(1).item()
        mean = self._moment(p, "exp_avg").lerp_(p.grad, 1 - beta1) / (1 - beta1**steps)
        square = self._moment(p, "exp_avg_sq").lerp_(p.grad.square(), 1 - beta2) / (1 - beta2**steps)
        return mean / (square.sqrt() + group["eps"])

    def _moment(self, p: Tensor, name: str) -> Tensor:
        return self.state[p][name] if name in self.state[p] else self.state[p].setdefault(name, torch.zeros_like(p))


def optimizer_class(name: str) -> type[Optimizer]:
    """Import the class for a name in OPTIMIZERS, or for an import path."""
    module, _, attribute = OPTIMIZERS.get(name.lower(), name).rpartition(".")
    if not module:
        raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(OPTIMIZERS)}, or give an import path")
    try:
        found = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot import the optimizer {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise ValueError(f"{name} is not a torch.optim.Optimizer class")
    return found


def make_optimizer(
    name: str,
    parts: nn.Module | Mapping[str, Tensor] | Iterable[nn.Module | Tensor | Mapping[str, Any]],
    lr: float,
    betas: tuple[float, float] = (0.9, 0.95),
    beta3: float | None = None,
    weight_decay: float = 1e-4,
    eps: float = 1e-8,
    options: Mapping[str, Any] | None = None,
    cpu_offload: bool = False,
    offload_gradients: bool = False,
) -> Optimizer:
    """Make an optimizer for the trainable parameters of a model, of several model parts, or for tensors, named or not.

    A part may also be one of torch's parameter groups, such as `{"params": ..., "lr": 16 * lr, "weight_decay": 0}`.
    `options` go to the constructor as they are. `cpu_offload` wraps it in torchao's CPUOffloadOptimizer, whose
    gradients must be clipped through `stepped_parameters`.
    """
    cls, parts = optimizer_class(name), parts.values() if isinstance(parts, Mapping) else parts
    groups = _parameter_groups([parts] if isinstance(parts, nn.Module) else parts, lr)

    accepted = inspect.signature(cls).parameters
    usual = {"betas": tuple(betas), "weight_decay": weight_decay, "eps": eps}
    kwargs: dict[str, Any] = {"lr": lr} | {key: value for key, value in usual.items() if key in accepted}
    if "eps" in accepted and isinstance(accepted["eps"].default, tuple):
        del kwargs["eps"]  # CAME and Adafactor take a pair with another meaning
    if cls.__name__ == "CAME":
        kwargs["betas"] = (*betas, 0.9999 if beta3 is None else beta3)
    elif "beta3" in accepted and beta3 is not None:
        kwargs["beta3"] = beta3
    if name.lower() in ("adam", "adamw") and "foreach" not in (options or {}):
        kwargs["fused"] = True
    kwargs |= options or {}
    if unknown := {key for group in groups for key in group} - {"params", "name", "lr_scale", *accepted, *kwargs}:
        raise ValueError(f"a parameter group sets {min(unknown)}, which {name} does not take")
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Prodigy announces its settings
            if cpu_offload:
                from torchao.optim import CPUOffloadOptimizer

                return CPUOffloadOptimizer(groups, cls, offload_gradients=offload_gradients, **kwargs)
            return cls(groups, **kwargs)
    except TypeError as error:
        raise ValueError(f"{name} rejects its options ({error}); it takes {', '.join(list(accepted)[1:])}") from error


def stepped_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the tensors whose `.grad` the next step reads. An offloaded optimizer reads its copies on the CPU."""
    if stream := getattr(optimizer, "stream", None):
        stream.synchronize()
    return [p for group in optimizer.param_groups for p in group["params"]]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set the learning rate. A group that was given one of its own keeps its ratio to the optimizer's."""
    groups = optimizer.param_groups
    if any("lr_scale" not in group for group in groups):  # built elsewhere, or a group was added since
        _note_rate_ratios(optimizer)
    for group in groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(lr * group["lr_scale"])  # torchao compiles its step around this tensor
        else:
            group["lr"] = lr * group["lr_scale"]


def effective_lr(optimizer: Optimizer) -> float | None:
    """Return Prodigy's estimated step size times the learning rate, or None for other optimizers."""
    group = optimizer.param_groups[0]
    return float(group["d"] * group["lr"]) if "d0" in group else None


def _parameter_groups(parts: Iterable[nn.Module | Tensor | Mapping[str, Any]], lr: float) -> list[dict[str, Any]]:
    """The groups that were given, after one for the trainable parameters that none of them holds."""
    loose: list[Tensor] = []
    groups = []
    for part in parts:
        if isinstance(part, Mapping):
            listed = [part["params"]] if isinstance(part["params"], Tensor) else part["params"]
            params = [p for p in listed if p.requires_grad]
            groups.append({**part, "params": params, "lr_scale": float(part["lr"]) / lr if "lr" in part else 1.0})
        else:
            loose += part.parameters() if isinstance(part, nn.Module) else [part]
    grouped = {p for group in groups for p in group["params"]}
    rest = [p for p in dict.fromkeys(loose) if p.requires_grad and p not in grouped]
    return [group for group in [{"params": rest, "lr_scale": 1.0}, *groups] if group["params"]]


def _note_rate_ratios(optimizer: Optimizer) -> None:
    """Record each group's ratio to the optimizer's learning rate, or to the first group's if none uses that."""
    groups = optimizer.param_groups
    own = getattr(optimizer, "defaults", {}).get("lr")
    is_used = own is not None and any("lr_scale" in group or group["lr"] == own for group in groups)
    reference = float(own if is_used else groups[0]["lr"])  # type: ignore[arg-type]
    for group in groups:
        group.setdefault("lr_scale", float(group["lr"]) / reference if reference else 1.0)
