"""Shard the transformer's weights with FSDP2, and each sample's tokens with Ulysses context parallelism."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..distributed import world_size
from ..errors import UserError
from ..library_types import Transformer
from ..model.cogvideox import added_modules, all_blocks, is_trainable, kept_as_they_are, replace_parameters
from .precision import check_finite, parameter_dtype

# (flat values, how many to receive from each rank, how many to send to each) -> the flat values received
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]


def make_mesh(device: torch.device, replicas: int, timeout: int) -> DeviceMesh:
    """Make the device mesh. Each of `replicas` copies of the model is sharded over neighbouring ranks."""
    mesh = _mesh_of(device, {"replicate": replicas, "shard": world_size() // replicas}, timeout)
    return mesh if replicas > 1 else mesh["shard"]


def _mesh_of(device: torch.device, sizes: dict[str, int], timeout: int) -> DeviceMesh:
    """Make a mesh whose groups wait `timeout` seconds. By themselves they take torch's default, not the run's."""
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=timeout))
    return mesh


def set_weights_aside(model: Transformer) -> dict[str, Tensor]:
    """Leave the model without weights, for `shard_model`, and return them, for `load_shards`."""
    weights = {name: p.detach() for name, p in model.named_parameters()}
    replace_parameters(model, lambda p: torch.empty_like(p, device="meta"))
    return weights


def shard_model(model: Transformer, mesh: DeviceMesh, dtype: torch.dtype, cpu_offload: bool = False) -> None:
    """Shard a model without weights, block by block: fp32 masters, `dtype` for compute, and fp32 reduction."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    kept = kept_as_they_are(model)  # these stay whole, since a method such as a VAE's `decode` bypasses FSDP's hooks
    replace_parameters(model, lambda p: p if p in kept else p.to(parameter_dtype(p, dtype)))
    # Casting the inputs would round the rotary tables to bf16.
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cpu_offload else OffloadPolicy()
    # The root reshards too: a gathered copy that outlived sampling would hide the EMA's swap.
    options: dict[str, Any] = {"mp_policy": precision, "offload_policy": offload, "reshard_after_forward": True}
    for module in dict.fromkeys([*all_blocks(model), *_added_units(added_modules(model).values())]):
        fully_shard(module, mesh=mesh, **options)
    fully_shard(model, mesh=mesh, ignored_params=kept or None, **options)
    for module in [model, *_added_units(added_modules(model).values())]:
        _run_outside_inference_mode(module)


def _added_units(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """List the added modules that are sharded by themselves, so that a loss can call them outside the transformer."""
    for module in modules:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield from _added_units(module.children())
        elif is_trainable(module) or any(hasattr(inner, "recompute_mode") for inner in module.modules()):
            yield module


def _run_outside_inference_mode(module: nn.Module) -> None:
    """Replace inference mode with no_grad during a module's calls, since FSDP cannot gather weights in the former."""
    contexts = ExitStack()

    def enter(*_: object) -> None:
        if torch.is_inference_mode_enabled():
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.no_grad())

    module.register_forward_pre_hook(enter, prepend=True)
    module.register_forward_hook(lambda *_: contexts.close(), always_call=True)


@torch.no_grad()
def load_shards(
    model: Transformer, weights: dict[str, Tensor], device: torch.device, cpu_offload: bool = False
) -> None:
    """Allocate this rank's shards, and fill them from the weights that were set aside."""
    buffers = dict(model.named_buffers())  # `to_empty` would leave garbage in 2b's position table
    model.to_empty(device="cpu" if cpu_offload else device)
    for name, value in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, value.to(device))
    for name, p in model.named_parameters():
        whole = weights.pop(name)  # dropped in its turn, and with it the pages of its file
        if not hasattr(p, "to_local"):
            p.data = whole.to(device, p.dtype)
            continue
        local = p.to_local()
        first = p.device_mesh.get_coordinate()[-1] * -(-len(p) // p.device_mesh.shape[-1])  # as torch.chunk cuts
        check_finite({name: local.copy_(whole[first : first + len(local)])})
    if added_modules(model):  # or one that is called before the transformer would take itself for FSDP's root
        model._get_fsdp_state()._lazy_init()


def parallelize_context(model: Transformer, device: torch.device, size: int, timeout: int) -> None:
    """Split each sample's tokens over `size` neighbouring ranks."""
    if size > 1:
        mesh = _mesh_of(device, {"data": world_size() // size, "context": size}, timeout)
        split_tokens(model, mesh.get_local_rank("context"), size, group_all_to_all(mesh.get_group("context")))


@dataclass
class _TokenSplit:
    """How tokens and heads are divided: a rank holds a slice of the tokens, and during attention a slice of the heads.

    Slices may differ in size, so nothing is padded and no mask is needed.
    """

    rank: int
    all_to_all: AllToAll
    heads: list[int]  # per rank, as are the next two
    video: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # text and video

    def to_heads(self, x: Tensor) -> Tensor:
        return self.exchange(x, 2, self.heads, 1, self.tokens)

    def to_tokens(self, x: Tensor) -> Tensor:
        return self.exchange(x, 1, self.tokens, 2, self.heads)

    def exchange(self, x: Tensor, cut_dim: int, cuts: list[int], join_dim: int, joins: list[int]) -> Tensor:
        """Send each rank its cut of `x`, and join what arrives."""
        pieces = x.split(cuts, cut_dim)
        mine = pieces[self.rank]
        sizes = [mine.numel() // mine.shape[join_dim] * length for length in joins]
        flat = self.all_to_all(torch.cat([p.flatten() for p in pieces]), sizes, [p.numel() for p in pieces])
        shape = [-1 if dim == join_dim else size for dim, size in enumerate(mine.shape)]
        return torch.cat([piece.view(shape) for piece in flat.split(sizes)], join_dim)


def group_all_to_all(group: Any) -> AllToAll:
    """Make a differentiable all-to-all for a process group."""
    from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

    return lambda flat, receive, send: wait_tensor(all_to_all_single_autograd(flat, receive, send, group))


def split_tokens(model: Transformer, rank: int, size: int, all_to_all: AllToAll) -> None:
    """Run the blocks (after `tune_blocks`) on this rank's tokens. The model's inputs and output stay whole.

    Tokens are rotated before they are exchanged, and attention does not depend on their order. Every rank computes the
    whole loss, so the mean of the ranks' gradients, which FSDP takes, is the true gradient.
    """

    def shares(count: int) -> list[int]:
        return [count // size + (i < count % size) for i in range(size)]

    split = _TokenSplit(rank, all_to_all, shares(model.config.num_attention_heads))

    def slice_tables(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tables = kwargs.get("image_rotary_emb")
        return args, kwargs | {"image_rotary_emb": tables and tuple(t.tensor_split(size)[rank] for t in tables)}

    def slice_tokens(module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _refuse_what_needs_all_tokens(model)
        video, text = kwargs["hidden_states"], kwargs["encoder_hidden_states"]
        split.video = shares(video.shape[1])
        split.tokens = [v + t for v, t in zip(split.video, shares(text.shape[1]))]
        mine = [x.tensor_split(size, dim=1)[rank] for x in (video, text)]
        return args, kwargs | {"hidden_states": mine[0], "encoder_hidden_states": mine[1]}

    def join_output(module: Any, args: Any, out: Tensor) -> Tensor:
        return split.exchange(out.repeat(size, 1, 1), 0, [len(out)] * size, 1, split.video)

    model.register_forward_pre_hook(slice_tables, with_kwargs=True)
    model.transformer_blocks[0].register_forward_pre_hook(slice_tokens, with_kwargs=True)
    model.proj_out.register_forward_hook(join_output)
    for block in model.transformer_blocks:
        block.attn1.token_split = split


def _refuse_what_needs_all_tokens(model: Transformer) -> None:
    """Raise if a hook, or a block that is not ours, would see only one rank's tokens."""
    blocks = {f"block {index}": block for index, block in enumerate(model.transformer_blocks)}
    if model.is_gradient_checkpointing or not all(hasattr(block, "recompute_mode") for block in blocks.values()):
        raise UserError("--context_parallel needs the blocks as tune_blocks leaves them")
    after = {name: getattr(model, name) for name in ("norm_final", "norm_out", "proj_out")}
    for name, module in (blocks | after).items():
        for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
            if not getattr(hook, "__module__", "").startswith((__name__, "torch.distributed")):
                raise UserError(f"a hook on {name} would see only one rank's tokens: drop --context_parallel")
