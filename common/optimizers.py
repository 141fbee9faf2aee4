"""Make an optimizer from its name, and set its learning rate. Imports no sibling, so it can be copied alone."""

import contextlib
import importlib
import inspect
import io
from collections.abc import Callable, Iterable, Mapping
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
_MAX_STACK_ELEMENTS = 2**24  # Muon works on 64 MB of fp32 at a time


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
    `options` go to the constructor as they are. `cpu_offload` wraps the optimizer in torchao's CPUOffloadOptimizer,
    whose gradients must be clipped through `stepped_parameters`.
    """
    cls = optimizer_class(name)
    if isinstance(parts, Mapping):
        parts = parts.values()
    elif isinstance(parts, nn.Module):
        parts = [parts]
    groups = _parameter_groups(parts, lr)

    options = options or {}
    kwargs = _constructor_arguments(cls, lr=lr, betas=betas, beta3=beta3, weight_decay=weight_decay, eps=eps)
    if name.lower() in ("adam", "adamw") and "foreach" not in options:
        kwargs["fused"] = True
    kwargs.update(options)

    accepted = list(inspect.signature(cls).parameters)
    group_keys = set().union(*groups)
    unknown_keys = group_keys - {"params", "name", "lr_scale", *accepted, *kwargs}
    if unknown_keys:
        raise ValueError(f"a parameter group sets {min(unknown_keys)}, which {name} does not take")

    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Prodigy announces its settings
            if cpu_offload:
                from torchao.optim import CPUOffloadOptimizer

                return CPUOffloadOptimizer(groups, cls, offload_gradients=offload_gradients, **kwargs)
            return cls(groups, **kwargs)
    except TypeError as error:
        raise ValueError(f"{name} rejects its options ({error}); it takes {', '.join(accepted[1:])}") from error


def optimizer_class(name: str) -> type[Optimizer]:
    """Import the class for a name in OPTIMIZERS, or for an import path."""
    import_path = OPTIMIZERS.get(name.lower(), name)
    module, _, class_name = import_path.rpartition(".")
    if not module:
        raise ValueError(f"unknown optimizer {name!r}: choose from {', '.join(OPTIMIZERS)}, or give an import path")
    try:
        cls = getattr(importlib.import_module(module), class_name)
    except (ImportError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot import the optimizer {name}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise ValueError(f"{name} is not a torch.optim.Optimizer class")
    return cls


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """Set the learning rate. A group that was given a rate of its own keeps its ratio to the optimizer's rate."""
    groups = optimizer.param_groups
    if any("lr_scale" not in group for group in groups):  # built elsewhere, or a group was added since
        _add_lr_scales(optimizer)
    for group in groups:
        group_lr = lr * group["lr_scale"]
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group_lr)  # torchao compiles its step around this tensor
        else:
            group["lr"] = group_lr


def effective_lr(optimizer: Optimizer) -> float | None:
    """Return Prodigy's estimated step size times the learning rate, or None for other optimizers."""
    group = optimizer.param_groups[0]
    is_prodigy = "d0" in group
    return float(group["d"] * group["lr"]) if is_prodigy else None


def stepped_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the tensors whose `.grad` the next step reads. An offloaded optimizer reads its copies on the CPU."""
    stream = getattr(optimizer, "stream", None)
    if stream:
        stream.synchronize()  # gradients may still be on their way to the CPU
    params = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params


def _parameter_groups(parts: Iterable[nn.Module | Tensor | Mapping[str, Any]], lr: float) -> list[dict[str, Any]]:
    """Return the groups among `parts`, after a default group of the trainable parameters that are in none of them."""
    params: list[Tensor] = []
    groups = []
    for part in parts:
        if isinstance(part, Mapping):
            groups.append(_trainable_group(part, lr))
        elif isinstance(part, nn.Module):
            params.extend(part.parameters())
        else:
            params.append(part)

    grouped = set()
    for group in groups:
        grouped.update(group["params"])
    distinct_params = dict.fromkeys(params)
    ungrouped = [p for p in distinct_params if p.requires_grad and p not in grouped]
    groups.insert(0, {"params": ungrouped, "lr_scale": 1.0})
    return [group for group in groups if group["params"]]


def _trainable_group(group: Mapping[str, Any], lr: float) -> dict[str, Any]:
    """Copy a parameter group without its frozen parameters, and add the ratio of its learning rate to `lr`."""
    params = group["params"]
    if isinstance(params, Tensor):
        params = [params]
    trainable = [p for p in params if p.requires_grad]
    lr_scale = float(group["lr"]) / lr if "lr" in group else 1.0
    return {**group, "params": trainable, "lr_scale": lr_scale}


def _constructor_arguments(
    cls: type[Optimizer], lr: float, betas: tuple[float, float], beta3: float | None, weight_decay: float, eps: float
) -> dict[str, Any]:
    """Return the common settings that this class takes, in the form in which it takes them."""
    accepted = inspect.signature(cls).parameters
    kwargs: dict[str, Any] = {"lr": lr}
    if "betas" in accepted:
        kwargs["betas"] = tuple(betas)
    if "weight_decay" in accepted:
        kwargs["weight_decay"] = weight_decay
    # The eps of CAME and Adafactor is a pair, with another meaning.
    if "eps" in accepted and not isinstance(accepted["eps"].default, tuple):
        kwargs["eps"] = eps
    if cls.__name__ == "CAME":
        kwargs["betas"] = (*betas, 0.9999 if beta3 is None else beta3)
    elif "beta3" in accepted and beta3 is not None:
        kwargs["beta3"] = beta3
    return kwargs


def _add_lr_scales(optimizer: Optimizer) -> None:
    """Record the ratio of each group's rate to the default rate, or to the first group's if none uses the default."""
    groups = optimizer.param_groups
    default_lr = getattr(optimizer, "defaults", {}).get("lr")
    if default_lr is not None and any("lr_scale" in group or group["lr"] == default_lr for group in groups):
        reference_lr = float(default_lr)
    else:
        reference_lr = float(groups[0]["lr"])
    for group in groups:
        if "lr_scale" not in group:
            group["lr_scale"] = float(group["lr"]) / reference_lr if reference_lr else 1.0


class Muon(Optimizer):
    """Step each matrix along its orthogonalised momentum (Jordan et al. 2024), and any other tensor as AdamW does.

    This is torch's Muon with `match_rms_adamw`, but in fp32, for gradients of any scale, and for many matrices at once.
    A step for a weight of shape (rows, columns), such as an adapter's (64, 3072), has three parts:

    1. Momentum. Keep a moving average of the gradient, and mix the newest gradient in once more (Nesterov's form).
    2. Orthogonalising. Write that mix as U S V^T. A few large singular values in S usually dominate, so a plain step
       would hardly move in the other directions. Muon steps along U V^T, which moves equally far in all 64.
    3. The scale. The entries of U V^T have a root mean square of 1 / sqrt(max(rows, columns)). Multiplying by
       0.2 * sqrt(max(rows, columns)) makes that 0.2 for every shape, which is about the size of Adam's update.

    An adapter has hundreds of small matrices in a few shapes. Taken one by one, they would cost more to launch than to
    compute. So matrices of one shape are stacked into (count, rows, columns), and each product is one batched call.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 3e-4,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 1e-4,
        momentum: float = 0.7,
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. As in torch's optimizers, a `closure` computes the loss first, and the loss is returned."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            self._step_group(group)
        return loss

    @torch.no_grad()
    def _step_group(self, group: dict[str, Any]) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for p in group["params"]:
            if p.grad is not None:
                by_shape.setdefault(p.shape, []).append(p)

        for shape, params in by_shape.items():
            torch._foreach_mul_(params, 1 - group["lr"] * group["weight_decay"])
            stack_size = max(1, _MAX_STACK_ELEMENTS // shape.numel())
            for first in range(0, len(params), stack_size):
                stack = params[first : first + stack_size]
                if len(shape) == 2:
                    updates = self._muon_updates(stack, group["momentum"])
                else:
                    updates = [self._adam_update(p, group) for p in stack]
                torch._foreach_add_(stack, updates, alpha=-group["lr"])

    def _muon_updates(self, params: list[Tensor], momentum: float) -> list[Tensor]:
        """Update the momentum of matrices of one shape, and return each matrix's update."""
        from torch.distributed.tensor import DTensor, distribute_tensor

        grads: list[Any] = [p.grad for p in params]
        averages = [self._moment(p, "exp_avg") for p in params]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        nesterov = torch.stack(grads).lerp_(torch.stack(averages), momentum)  # (count, rows, columns)

        # Under FSDP2 a rank holds only some rows. Orthogonalising needs them all, and each rank then keeps its own.
        matrices = nesterov.full_tensor() if isinstance(nesterov, DTensor) else nesterov
        scale = 0.2 * max(matrices.shape[1:]) ** 0.5
        updates = _orthogonalise(matrices) * scale
        if isinstance(nesterov, DTensor):
            updates = distribute_tensor(updates, nesterov.device_mesh, nesterov.placements, src_data_rank=None)
        return [updates[index] for index in range(len(params))]

    def _adam_update(self, p: Tensor, group: dict[str, Any]) -> Tensor:
        """Update the two moments of a tensor that is not a matrix, and return Adam's update."""
        grad: Any = p.grad
        beta1, beta2 = group["betas"]
        step_counter = self.state[p].setdefault("step", torch.zeros(()))
        steps = step_counter.add_(1).item()

        exp_avg = self._moment(p, "exp_avg").lerp_(grad, 1 - beta1)
        exp_avg_sq = self._moment(p, "exp_avg_sq").lerp_(grad.square(), 1 - beta2)
        # Both averages start at zero, and the divisions undo that bias.
        mean = exp_avg / (1 - beta1**steps)
        mean_square = exp_avg_sq / (1 - beta2**steps)
        return mean / (mean_square.sqrt() + group["eps"])

    def _moment(self, p: Tensor, name: str) -> Tensor:
        """Return one of a parameter's moving averages, which starts as zeros."""
        state = self.state[p]
        if name not in state:
            state[name] = torch.zeros_like(p)
        return state[name]


def _orthogonalise(x: Tensor) -> Tensor:
    """Return about U V^T for each matrix U S V^T of a stack (count, rows, columns), by Newton-Schulz iteration.

    An SVD would be slow. But with G = X X^T, the step X <- a X + (b G + c G G) X leaves U and V alone, and takes each
    singular value s to a s + b s^3 + c s^5. The coefficients make small values grow quickly, and hold the rest near 1.
    """
    a, b, c = 3.4445, -4.775, 2.0315
    tiny = torch.finfo(x.dtype).tiny

    # The squares of tiny or huge values leave fp32's range, so the largest value is first brought to 1.
    largest = torch.linalg.vector_norm(x, ord=torch.inf, dim=(1, 2), keepdim=True)
    x = x / largest.clamp(min=tiny)
    frobenius_norm = x.norm(dim=(1, 2), keepdim=True)

    is_tall = x.shape[1] > x.shape[2]
    if is_tall:
        x = x.mT  # so that G is the smaller square: (64, 64), and not (3072, 3072)
    x = x / frobenius_norm.clamp(min=tiny)  # the iteration needs singular values of at most 1
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G G
        x = torch.baddbmm(x, polynomial, x, beta=a)  # a X + polynomial X
    if is_tall:
        x = x.mT
    return x.contiguous()
