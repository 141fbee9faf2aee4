"""Shard the transformer with FSDP2, and fill each rank's shards straight from the files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..formats.weights import weight_readers
from ..model.cogvideox import Base
from ..model.parts import added_modules, all_blocks, learns, replace_parameters, stock_name
from ..system.errors import UserError
from ..system.parallel import world_size
from .context_parallel import group_all_to_all, split_tokens
from .precision import check_finite, parameter_dtype


def make_mesh(device: torch.device, replicas: int = 1) -> DeviceMesh:
    """Each of `replicas` copies is sharded over neighbouring ranks, context-parallel ones included."""
    mesh = init_device_mesh(device.type, (replicas, world_size() // replicas), mesh_dim_names=("replicate", "shard"))
    return mesh if replicas > 1 else mesh["shard"]


def parallelize_context(model: Any, device: torch.device, size: int) -> None:
    """Split each sample's tokens over `size` neighbouring ranks."""
    if size > 1:
        mesh = init_device_mesh(device.type, (world_size() // size, size), mesh_dim_names=("data", "context"))
        split_tokens(model, mesh.get_local_rank("context"), size, group_all_to_all(mesh.get_group("context")))


def shard_model(model: Any, mesh: DeviceMesh, dtype: torch.dtype, cpu_offload: bool = False) -> None:
    """Shard a model without weights, block by block: fp32 masters, `dtype` for compute, and fp32 reduction."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    replace_parameters(model, lambda p: p.to(parameter_dtype(p, dtype)))  # frozen weights need no master copy
    # Casting the inputs would round the rotary tables to bf16.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cpu_offload else OffloadPolicy()
    # The root reshards too: a gathered copy that outlived sampling would hide the EMA's swap.
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": True}
    for module in dict.fromkeys([*all_blocks(model), *_added_units(added_modules(model).values())]):
        fully_shard(module, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, ignored_params=unsharded_parameters(model) or None, **options)
    for module in [model, *_added_units(added_modules(model).values())]:
        _run_outside_inference_mode(module)


def unsharded_parameters(model: Any) -> set[nn.Parameter]:
    """Those of frozen added modules with no blocks in them, such as a VAE: its methods would go round FSDP's hooks."""
    blocks = set(all_blocks(model))
    whole = [m for m in added_modules(model).values() if not learns(m) and blocks.isdisjoint(m.modules())]
    return {p for module in whole for p in module.parameters()}


@torch.no_grad()
def load_shards(
    model: Any, base: Base, device: torch.device, cpu_offload: bool = False, values: Mapping[str, Tensor] | None = None
) -> None:
    """Give a sharded model its memory, and weights: `values`, else those that were set aside, else the base's."""
    files = weight_readers(base.folder / "transformer", base.variant)
    given = vars(model).pop("weights_set_aside", {}) | dict(values or {})

    def read(name: str, rows: Any) -> Tensor:
        if name in given:
            return given.pop(name)[rows]  # dropped at once, and with it the pages of its file
        if stock_name(name) not in files:
            raise UserError(f"the base model has no tensor {name}: if the script added it, pass it in `values`")
        return files[stock_name(name)](rows)

    buffers = dict(model.named_buffers())  # `to_empty` would leave garbage in 2b's position table
    model.to_empty(device="cpu" if cpu_offload else device)
    for name, computed in buffers.items():
        owner, _, attribute = name.rpartition(".")
        value = read(name, ...) if name in given or name in files else computed
        value = value.float() if value.dtype == torch.float64 else value
        setattr(model.get_submodule(owner), attribute, value.to(device))
    for name, p in model.named_parameters():
        if not hasattr(p, "to_local"):
            p.data = read(name, ...).to(device, p.dtype)
            continue
        local = p.to_local()
        first = p.device_mesh.get_coordinate()[-1] * -(-len(p) // p.device_mesh.shape[-1])  # as torch.chunk cuts
        rows = read(name, slice(first, first + len(local)))
        if rows.shape != local.shape:
            raise UserError(f"{name} has another shape than the base model's: pass its starting value in `values`")
        check_finite({name: local.copy_(rows)})
    if added_modules(model):  # or one that is called before the transformer would take itself for FSDP's root
        model._get_fsdp_state()._lazy_init()


def _added_units(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Each added module is gathered when it is called, so a loss can use it outside the transformer's forward pass."""
    for module in modules:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield from _added_units(module.children())
        elif learns(module) or any(hasattr(inner, "recompute_mode") for inner in module.modules()):
            yield module


def set_weights_aside(model: Any) -> None:
    """Leave the model without weights, for `shard_model`. `load_shards` takes each rank's rows of them back."""
    model.weights_set_aside = {name: t.detach() for name, t in [*model.named_parameters(), *model.named_buffers()]}
    replace_parameters(model, lambda p: torch.empty_like(p, device="meta"))


def _run_outside_inference_mode(module: nn.Module) -> None:
    """FSDP cannot gather weights in inference mode. Such a call runs without gradients instead, to the same effect."""
    contexts = ExitStack()

    def enter(*_: object) -> None:
        if torch.is_inference_mode_enabled():
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.no_grad())

    module.register_forward_pre_hook(enter, prepend=True)
    module.register_forward_hook(lambda *_: contexts.close(), always_call=True)
