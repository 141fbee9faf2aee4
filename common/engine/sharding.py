"""Shard the transformer with FSDP2, and fill each rank's shards straight from the files."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..formats.weights import weight_readers
from ..model.cogvideox import Base
from ..system.errors import UserError
from ..system.parallel import world_size
from .context_parallel import group_all_to_all, split_tokens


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

    for module in model.modules():  # frozen weights need no master copy
        for name, p in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(p.to(torch.float32 if p.requires_grad else dtype), p.requires_grad))
    # Casting the inputs would round the rotary tables to bf16.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cpu_offload else OffloadPolicy()
    # The root reshards too: a gathered copy that outlived sampling would hide the EMA's swap.
    for module in [*model.transformer_blocks, model]:
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload, reshard_after_forward=True)


@torch.no_grad()
def load_shards(
    model: Any, base: Base, device: torch.device, cpu_offload: bool = False, values: Mapping[str, Tensor] | None = None
) -> None:
    """Give a sharded model its memory and its weights. `values` holds those that are in no file: an adapter's."""
    folder = base.folder / "transformer"
    readers: dict[str, Callable[[Any], Tensor]] = weight_readers(folder, base.variant)
    readers |= {name: value.__getitem__ for name, value in (values or {}).items()}
    buffers = dict(model.named_buffers())  # `to_empty` would leave garbage in 2b's position table
    model.to_empty(device="cpu" if cpu_offload else device)
    for name, computed in buffers.items():
        owner, _, attribute = name.rpartition(".")
        value = readers[name](...) if name in readers else computed.float()
        setattr(model.get_submodule(owner), attribute, value.to(device))
    for name, p in model.named_parameters():
        if not (read := readers.get(name.replace(".base_layer", ""))):
            raise UserError(f"{folder} has no tensor {name}: its weights and its config.json do not belong together")
        local = p.to_local()
        first = p.device_mesh.get_coordinate()[-1] * -(-len(p) // p.device_mesh.shape[-1])  # as torch.chunk cuts
        if len(local):
            local.copy_(read(slice(first, first + len(local))))
