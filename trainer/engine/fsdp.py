"""Shard the transformer's weights with FSDP2, and each sample's tokens with Ulysses context parallelism."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from ..distributed import world_size
from ..errors import UserError
from ..library_types import Transformer
from ..model.cogvideox import added_frozen_parameters, added_modules, all_blocks, is_trainable, replace_parameters
from .precision import check_finite, parameter_dtype

# ---- Sharding the weights ----


def make_mesh(device: torch.device, replicas: int, timeout: int) -> DeviceMesh:
    """Make the device mesh. Each of `replicas` copies of the model is sharded over neighbouring ranks."""
    sizes = {"replicate": replicas, "shard": world_size() // replicas}
    mesh = _mesh_with_timeout(device, sizes, timeout)
    return mesh if replicas > 1 else mesh["shard"]


def _mesh_with_timeout(device: torch.device, sizes: dict[str, int], timeout: int) -> DeviceMesh:
    """Make a mesh whose groups wait `timeout` seconds. By themselves they take torch's default, not the run's."""
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=timeout))
    return mesh


def set_weights_aside(model: Transformer) -> dict[str, Tensor]:
    """Take the weights out of the model, and return them. Next come `shard_model` and then `load_shards`."""
    weights = {name: p.detach() for name, p in model.named_parameters()}
    replace_parameters(model, lambda p: torch.empty_like(p, device="meta"))
    return weights


def shard_model(model: Transformer, mesh: DeviceMesh, dtype: torch.dtype, cpu_offload: bool = False) -> None:
    """Shard a model without weights, block by block: fp32 masters, `dtype` for compute, and fp32 reduction."""
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    # These stay whole, since a method such as a VAE's `decode` bypasses FSDP's hooks.
    unsharded = added_frozen_parameters(model)
    replace_parameters(model, lambda p: p if p in unsharded else p.to(parameter_dtype(p, dtype)))

    precision = MixedPrecisionPolicy(
        param_dtype=dtype,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # casting would round the rotary tables to bf16
    )
    offload = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if cpu_offload else OffloadPolicy()
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": precision,
        "offload_policy": offload,
        # The root reshards too, or weights gathered for a sample would stay in use after the EMA is swapped out.
        "reshard_after_forward": True,
    }
    added_units = list(_added_units(added_modules(model).values()))
    for module in dict.fromkeys([*all_blocks(model), *added_units]):  # each once: an added unit may be a block
        fully_shard(module, **options)
    fully_shard(model, ignored_params=unsharded or None, **options)

    for module in [model, *added_units]:
        _run_outside_inference_mode(module)


def _added_units(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the added modules that are sharded by themselves, so that a loss can call them outside the transformer."""
    for module in modules:
        if isinstance(module, nn.ModuleList | nn.ModuleDict):  # a container is never called
            yield from _added_units(module.children())
            continue
        # `tune_blocks` has given every transformer block a mode.
        has_blocks = any(hasattr(inner, "recompute_mode") for inner in module.modules())
        if is_trainable(module) or has_blocks:
            yield module


def _run_outside_inference_mode(module: nn.Module) -> None:
    """Replace inference mode with no_grad during a module's calls. FSDP cannot gather weights in inference mode."""
    contexts = ExitStack()

    def enter(*_: object) -> None:
        if torch.is_inference_mode_enabled():
            contexts.enter_context(torch.inference_mode(False))
            contexts.enter_context(torch.no_grad())

    def leave(*_: object) -> None:
        contexts.close()

    module.register_forward_pre_hook(enter, prepend=True)
    module.register_forward_hook(leave, always_call=True)


@torch.no_grad()
def load_shards(
    model: Transformer, weights: dict[str, Tensor], device: torch.device, cpu_offload: bool = False
) -> None:
    """Allocate this rank's shards, and fill them from the weights that were set aside."""
    buffers = dict(model.named_buffers())  # `to_empty` would leave garbage in 2b's position table
    model.to_empty(device="cpu" if cpu_offload else device)
    for name, buffer in buffers.items():
        module_path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(module_path), attribute, buffer.to(device))

    for name, p in model.named_parameters():
        whole = weights.pop(name)  # dropped in its turn, and with it the pages of its file
        is_sharded = hasattr(p, "to_local")
        if not is_sharded:
            p.data = whole.to(device, p.dtype)
            continue
        shard_count = p.device_mesh.shape[-1]
        shard_index = p.device_mesh.get_coordinate()[-1]
        first_row = shard_index * math.ceil(len(p) / shard_count)  # as torch.chunk cuts
        shard = p.to_local()
        shard.copy_(whole[first_row : first_row + len(shard)])
        check_finite({name: shard})

    if added_modules(model):
        # Otherwise an added module that is called before the transformer would take itself for FSDP's root.
        model._get_fsdp_state()._lazy_init()


# ---- Splitting the tokens ----

# (flat values, how many to receive from each rank, how many to send to each) -> the flat values received
AllToAll = Callable[[Tensor, list[int], list[int]], Tensor]
Call = tuple[tuple[Any, ...], dict[str, Any]]  # a module's args and kwargs


def parallelize_context(model: Transformer, device: torch.device, size: int, timeout: int) -> None:
    """Split each sample's tokens over `size` neighbouring ranks."""
    if size <= 1:
        return
    mesh = _mesh_with_timeout(device, {"data": world_size() // size, "context": size}, timeout)
    all_to_all = group_all_to_all(mesh.get_group("context"))
    split_tokens(model, rank=mesh.get_local_rank("context"), size=size, all_to_all=all_to_all)


def group_all_to_all(group: ProcessGroup) -> AllToAll:
    """Make a differentiable all-to-all for a process group."""
    from torch.distributed._functional_collectives import all_to_all_single_autograd, wait_tensor

    def all_to_all(flat: Tensor, receive_sizes: list[int], send_sizes: list[int]) -> Tensor:
        return wait_tensor(all_to_all_single_autograd(flat, receive_sizes, send_sizes, group))

    return all_to_all


def split_tokens(model: Transformer, rank: int, size: int, all_to_all: AllToAll) -> None:
    """Run the blocks (after `tune_blocks`) on this rank's tokens. The model's inputs and output stay whole.

    RoPE is applied before the exchange, so the order in which tokens arrive does not matter. Every rank computes the
    whole loss, so the mean of the ranks' gradients, which FSDP takes, is the true gradient.
    """
    split = _TokenSplit(rank, all_to_all, heads=_shares(model.config.num_attention_heads, size))

    def slice_rotary_tables(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        cos_sin = kwargs.get("image_rotary_emb")
        if cos_sin:
            cos_sin = tuple(table.tensor_split(size)[rank] for table in cos_sin)
        return args, kwargs | {"image_rotary_emb": cos_sin}

    def slice_tokens(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        _refuse_what_needs_all_tokens(model)
        video = kwargs["hidden_states"]
        text = kwargs["encoder_hidden_states"]
        video_shares = _shares(video.shape[1], size)
        text_shares = _shares(text.shape[1], size)
        split.video_tokens = video_shares
        split.tokens = [of_video + of_text for of_video, of_text in zip(video_shares, text_shares)]
        slices = {
            "hidden_states": video.tensor_split(size, dim=1)[rank],
            "encoder_hidden_states": text.tensor_split(size, dim=1)[rank],
        }
        return args, kwargs | slices

    def join_output(module: nn.Module, args: tuple[Any, ...], out: Tensor) -> Tensor:
        # An all-gather: every rank gets a copy of this rank's tokens.
        copies = out.repeat(size, 1, 1)
        return split.exchange(copies, cut_dim=0, cuts=[len(out)] * size, join_dim=1, joins=split.video_tokens)

    model.register_forward_pre_hook(slice_rotary_tables, with_kwargs=True)
    model.transformer_blocks[0].register_forward_pre_hook(slice_tokens, with_kwargs=True)
    model.proj_out.register_forward_hook(join_output)
    for block in model.transformer_blocks:
        block.attn1.token_split = split


def _shares(count: int, ranks: int) -> list[int]:
    """Divide `count` among the ranks as `tensor_split` does: the first ranks get one more."""
    share, remainder = divmod(count, ranks)
    return [share + 1 if rank < remainder else share for rank in range(ranks)]


@dataclass
class _TokenSplit:
    """How tokens and heads are divided among the ranks.

    Only attention mixes tokens, and attention never mixes heads. So a rank holds a slice of the tokens, and trades that
    slice for a slice of the heads during attention:

        (batch, this rank's tokens, all heads, head_dim)  <->  (batch, all tokens, this rank's heads, head_dim)

    Slices may differ in size, so nothing is padded and no mask is needed.
    """

    rank: int
    all_to_all: AllToAll
    # How many each rank holds:
    heads: list[int]
    video_tokens: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # text and video

    def to_heads(self, x: Tensor) -> Tensor:
        return self.exchange(x, cut_dim=2, cuts=self.heads, join_dim=1, joins=self.tokens)

    def to_tokens(self, x: Tensor) -> Tensor:
        return self.exchange(x, cut_dim=1, cuts=self.tokens, join_dim=2, joins=self.heads)

    def exchange(self, x: Tensor, cut_dim: int, cuts: list[int], join_dim: int, joins: list[int]) -> Tensor:
        """Cut `x` along `cut_dim`, send each rank its piece, and join the pieces that arrive along `join_dim`.

        `cuts` and `joins` give each rank's length in those two dimensions.
        """
        outgoing = x.split(cuts, cut_dim)
        send_sizes = [piece.numel() for piece in outgoing]

        # A piece that arrives has the shape of the piece that stays, but for its length in `join_dim`.
        staying = outgoing[self.rank]
        values_per_length = staying.numel() // staying.shape[join_dim]
        receive_sizes = [values_per_length * length for length in joins]
        shape = list(staying.shape)
        shape[join_dim] = -1

        received = self.all_to_all(torch.cat([piece.flatten() for piece in outgoing]), receive_sizes, send_sizes)
        incoming = [piece.view(shape) for piece in received.split(receive_sizes)]
        return torch.cat(incoming, join_dim)


def _refuse_what_needs_all_tokens(model: Transformer) -> None:
    """Raise if a hook, or a block that is not ours, would see only one rank's tokens."""
    are_blocks_tuned = all(hasattr(block, "recompute_mode") for block in model.transformer_blocks)
    if model.is_gradient_checkpointing or not are_blocks_tuned:
        raise UserError("--context_parallel needs the blocks as tune_blocks leaves them")

    blocks = {f"block {index}": block for index, block in enumerate(model.transformer_blocks)}
    output_layers = {name: getattr(model, name) for name in ("norm_final", "norm_out", "proj_out")}
    for name, module in (blocks | output_layers).items():
        for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
            is_ours_or_torchs = getattr(hook, "__module__", "").startswith((__name__, "torch.distributed"))
            if not is_ours_or_torchs:
                raise UserError(f"a hook on {name} would see only one process's tokens: drop --context_parallel")
