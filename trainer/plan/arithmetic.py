"""The memory and the work of a training step, by arithmetic.

Activations are counted in one unit, `Job.hidden_bytes`: the size of a block's input, (batch, tokens, width). For one
49x480x720 clip in 5b, a unit is 17,776 x 3072 x 2 bytes, or 104 MiB. Nearly every tensor in a block is one unit, or
four in the feed-forward layers, so a block's memory is a small sum (see engine/block.py for the tensors).

Memory grows through the forward pass, as each block keeps what its recompute mode says, and shrinks through the
backward pass. The peak comes in the backward pass of some block, when the device holds:

    weights, optimizer state, EMA, buffers      `_between_steps`
    what the blocks before it have kept         `kept_bytes`: about 13 units each without recompute, or else 2, 1 or 0
    all of that block's own tensors             `saved_bytes`: about 13 units, kept or just recomputed
    the gradients that flow through it          `backward_bytes`: about 6 units
    the weights' gradients so far               4 bytes for each trainable parameter in this block and after it

`count_step` adds these up for each block, and takes the largest sum. Nothing runs, so search.py can try many plans.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..engine.offload import PinnedSlabs, pinned_bytes
from ..model.cogvideox import Base, Shape
from ..model.loading import empty_text_encoder, empty_vae
from .sizes import Block, Layer, ModelSize

FP32 = 4  # bytes
# An optimizer's bytes for each parameter, by the end of its name. Any other optimizer is taken for Adam.
_STATE_BYTES = {"8bit": 2 + 8 / 256, "4bit": 1 + 8 / 128, "prodigy": 16, "came": 4, "muon": 4, "none": 0}
_ADAM_STATE_BYTES = 2 * FP32

Tile = tuple[int, int] | None  # the height and width that the VAE takes at a time, or None for whole frames


@dataclass(frozen=True)
class Job:
    """All that decides one rank's memory, but for the recompute modes."""

    model: ModelSize
    tokens: int  # of one sample, with its text
    dtype: torch.dtype
    batch_size: int = 1
    passes: int = 1  # the forward passes that a step keeps for its backward pass
    runs_again: bool = False  # the step makes a further pass, without gradients, while those are kept
    extra_bytes: int = 0  # what the loss holds outside the transformer, such as a VAE's activations
    optimizer: str = "adamw"
    ema: bool = False
    accumulation: int = 1  # micro-batches in a step
    base_precision: str = "native"
    blocks_to_swap: int = 0
    optimizer_on_host: bool = False
    ddp: bool = False
    shards: int | None = None  # FSDP: how many ranks share a copy
    shards_on_host: bool = False
    context_parallel: int = 1
    matmul: str = "native"
    copies_ahead: bool = False  # prefetching takes room for what is on its way

    @property
    def local_tokens(self) -> int:
        """The tokens of a micro-batch that this rank holds."""
        return self.batch_size * self.tokens // self.context_parallel

    @property
    def hidden_bytes(self) -> int:
        """The size of a block's input, which is the unit for activations."""
        return self.local_tokens * self.model.width * self.dtype.itemsize


class Cost(NamedTuple):
    """One rank's bytes, on its device and in CPU RAM (`host`), and the work of one micro-batch."""

    weights: int
    optimizer: int
    ema: int
    buffers: int  # for communication
    activations: int  # and gradients, at the peak
    host: int
    flop: int

    @property
    def resident(self) -> int:
        return self.weights + self.optimizer + self.ema + self.buffers

    @property
    def peak(self) -> int:
        return self.resident + self.activations


def count_step(job: Job, modes: Sequence[str]) -> Cost:
    """Count one micro-batch, forward and backward, with a recompute mode for each block."""
    model = job.model
    first = model.first_with_gradient
    # The blocks that have a backward pass, each with its mode. Added blocks run first, and take the first mode.
    blocks = [(block, modes[0]) for block in model.added_blocks]
    blocks += zip(model.blocks[first:], modes[first:])

    offloaded = sum(host_bytes(job, mode) for _, mode in blocks)
    flop = sum(block_flop(job, block, mode) for block, mode in blocks)
    flop += sum(forward_flop(job, block) for block in model.blocks[:first])

    resident = _between_steps(job, modes)
    return resident._replace(
        activations=_peak_activations(job, blocks) + job.extra_bytes,
        host=resident.host + job.passes * offloaded,
        flop=job.passes * flop,
    )


def _peak_activations(job: Job, blocks: list[tuple[Block, str]]) -> int:
    """Count the most bytes that activations and gradients take at once, given each block with its mode."""
    model = job.model
    kept_by_block = [kept_bytes(job, block, mode) for block, mode in blocks]
    bytes_per_gradient = 0 if job.shards_on_host else FP32 / (job.shards or 1)
    # After an earlier micro-batch or pass, all the weights' gradients are there already.
    starts_without_gradients = job.accumulation == 1 and job.passes == 1

    peak = 0.0
    held = (job.passes - 1) * sum(kept_by_block)  # the other passes wait for their turn
    without_gradient = 0  # parameters in the blocks that the backward pass has yet to reach
    for (block, _), kept in zip(blocks, kept_by_block):
        gradients = bytes_per_gradient * (model.trainable - without_gradient)
        peak = max(peak, held + saved_bytes(job, block) + backward_bytes(job, block) + gradients)
        held += kept
        if starts_without_gradients:
            without_gradient += block.trainable

    if job.runs_again:
        earlier_gradients = bytes_per_gradient * model.trainable if job.accumulation > 1 else 0
        peak = max(peak, held + _forward_bytes(job) + earlier_gradients)

    added_outputs = len(model.added_blocks) * job.hidden_bytes  # each added block hands on its output
    peak += job.passes * (_latent_bytes(job) + added_outputs)
    return int(peak)


def count_denoising(job: Job) -> Cost:
    """Count one denoising step of a sample."""
    resident = _between_steps(job, modes=["none"])
    return resident._replace(
        activations=_forward_bytes(job) + _latent_bytes(job),
        flop=sum(forward_flop(job, block) for block in job.model.blocks + job.model.added_blocks),
    )


def pinned_for_step(job: Job, modes: Sequence[str]) -> int:
    """Count the bytes of CPU RAM that a step pins for swapped weights and offloaded activations."""
    packed = _packed_weights(job.model, job.dtype, job.base_precision, job.blocks_to_swap)
    offloaded = sum(host_bytes(job, mode) for mode in modes)
    return packed.host + job.passes * offloaded


# ---- One block's memory ----


def saved_bytes(job: Job, block: Block) -> int:
    """Count what a block saves for its backward pass, if nothing is recomputed."""
    # As written, peft keeps a copy of an adapter's input in fp32, and not the input.
    copies_input = set()
    if block.runs_as_written and job.dtype != torch.float32:
        copies_input = {name for name, layer in block.layers.items() if layer.rank}
    learns = {name for name, layer in block.layers.items() if layer.learns} - copies_input

    units = 2  # the inputs of its two norms
    units += 2  # the queries and keys, before their norms
    units += 4  # attention's queries, keys, values and output
    units += 4  # GELU's input, which is four times as wide
    if job.context_parallel > 1:
        units += 1  # attention's output again, after the exchange

    # A layer that learns needs its input too. The input of to_out is attention's output, which is there already.
    if learns & {"attn1.to_q", "attn1.to_k", "attn1.to_v"}:
        units += 1
    if "ff.net.0.proj" in learns:
        units += 1
    if "ff.net.2" in learns:
        units += 4

    # A modulation that learns needs what its gate multiplies, and what its scale multiplies.
    # With one sample, the scale folds into the norm.
    learning_modulations = len(learns & {"norm1.linear", "norm2.linear"})
    units += learning_modulations * (1 if job.batch_size == 1 else 2)
    if block.runs_as_written and "norm1.linear" in learns:
        units += 3

    # For each token and head: the mean and the deviation in the norms of the queries and of the keys.
    norm_statistics = job.local_tokens * job.model.heads * 4 * job.dtype.itemsize
    size = units * job.hidden_bytes + norm_statistics + _log_sum_bytes(job)
    for name, layer in block.layers.items():
        # An adapter saves its thin product, and both matrices in the compute type.
        size += (job.local_tokens * layer.rank + layer.adapter_size) * job.dtype.itemsize
        if name in copies_input:
            size += job.local_tokens * layer.inputs * FP32
    return size


def backward_bytes(job: Job, block: Block) -> int:
    """Count the gradients that a block has in flight, as its backward pass goes through the feed-forward layers."""
    units = 1 + 1 + 4  # the gradients of the block's output, of the last layer's output, and of that layer's input
    if block.layers["ff.net.2"].rank > 0:
        units += 4 - 1  # the adapter makes a second gradient of the layer's input, as that of the layer's output goes
    if block.runs_as_written:
        units += 3
    if job.matmul != "native":
        units += 4
    return units * job.hidden_bytes + _unpacked_bytes(job)


def _forward_bytes(job: Job) -> int:
    """Count what a pass without gradients takes. Such a pass keeps nothing, so it peaks in the feed-forward layers."""
    units = 4  # the embeddings, the block's input, the stream after attention, and that stream's norm
    units += 4 + 4  # GELU's input and output
    if any(block.runs_as_written for block in job.model.blocks):
        units += 1
    return units * job.hidden_bytes + _unpacked_bytes(job)


def kept_bytes(job: Job, block: Block, mode: str) -> int:
    """Count what stays on the device from a block's forward pass until its backward pass."""
    if mode == "none":
        return saved_bytes(job, block)
    if mode == "selective":
        return 2 * job.hidden_bytes + _log_sum_bytes(job)  # the block's input, and attention's results
    if mode == "full":
        return job.hidden_bytes
    return 0  # it is offloaded


def host_bytes(job: Job, mode: str) -> int:
    """Count what waits in pinned CPU RAM from a block's forward pass until its backward pass."""
    if mode not in ("offload", "selective_offload"):
        return 0
    text = job.hidden_bytes * job.model.text_tokens // job.tokens
    video = job.hidden_bytes - text
    tensors = [video, text]
    if mode == "selective_offload":
        tensors += [job.hidden_bytes, _log_sum_bytes(job)]  # attention's results
    return sum(pinned_bytes(size) for size in tensors)


def _log_sum_bytes(job: Job) -> int:
    """Count the log-sum-exp that a fused attention kernel saves for each token and head."""
    return job.local_tokens * job.model.heads * FP32


def _unpacked_bytes(job: Job) -> int:
    """Count the largest weight, a feed-forward layer's, while it is fetched or dequantised for its matmul."""
    is_packed = job.base_precision != "native" or job.matmul != "native" or job.blocks_to_swap > 0
    if not is_packed:
        return 0
    return 4 * job.model.width**2 * job.dtype.itemsize


def _latent_bytes(job: Job) -> int:
    """Count a pass's latents, noise, target, prediction and so on: eight tensors in fp32."""
    return 8 * job.batch_size * job.tokens * job.model.patch_values * FP32


# ---- One block's work ----


def forward_flop(job: Job, block: Block) -> int:
    """Count the work of a block's forward pass."""
    return _attention_flop(job) + sum(_layer_flop(job, layer) for layer in _token_layers(block))


def block_flop(job: Job, block: Block, mode: str) -> int:
    """Count the work of a block's forward pass, its backward pass, and its recompute if it has one."""
    forward = forward_flop(job, block)
    attention = _attention_flop(job)

    # A matmul takes its forward work again for each of its two factors that needs a gradient: always the input, and
    # the weight if that is trained. Attention's backward pass is 2.5 times its forward pass.
    backward = forward + 3 * attention // 2
    for layer in _token_layers(block):
        trained = layer.adapter_size
        if layer.is_trained:
            trained += layer.weight_size
        backward += 2 * job.local_tokens * trained
    if mode == "none":
        return forward + backward

    recomputed = forward
    if "selective" in mode:
        recomputed -= attention
    last_layer = block.layers["ff.net.2"]
    saves_after_last_layer = block.layers["norm2.linear"].learns or last_layer.rank or block.runs_as_written
    if not saves_after_last_layer:
        recomputed -= _layer_flop(job, last_layer)  # a recompute stops at the last saved tensor
    return forward + backward + recomputed


def _attention_flop(job: Job) -> int:
    """Count attention's two matmuls, with a multiplication and an addition for each pair of tokens and channel."""
    return 4 * job.local_tokens * job.tokens * job.model.width


def _layer_flop(job: Job, layer: Layer) -> int:
    """Count a linear layer's forward pass, with a multiplication and an addition for each token and parameter."""
    return 2 * job.local_tokens * (layer.weight_size + layer.adapter_size)


def _token_layers(block: Block) -> list[Layer]:
    """List the layers that run on every token. The modulations run only once for each sample."""
    return [layer for name, layer in block.layers.items() if not name.startswith("norm")]


# ---- What stays between steps ----


def _between_steps(job: Job, modes: Sequence[str]) -> Cost:
    """Count the weights, the optimizer's state, the EMA and the buffers for communication."""
    model = job.model
    shards = job.shards or 1
    trainable = model.trainable // shards
    packed = _packed_weights(model, job.dtype, job.base_precision, job.blocks_to_swap)

    trainable_weights = FP32 * trainable
    frozen_weights = model.frozen * job.dtype.itemsize // shards + packed.device_change
    weights = trainable_weights + frozen_weights
    optimizer = int(trainable * state_bytes_per_parameter(job.optimizer))
    ema = trainable_weights if job.ema else 0
    host = packed.host

    if job.shards_on_host or job.optimizer_on_host:
        # The optimizer's state moves to CPU RAM, with the weights and the gradients that the optimizer steps.
        # Pinning rounds each of those two up, by a half on average.
        host += optimizer + 3 * trainable_weights
        optimizer = 0
    if job.shards_on_host:
        host += ema + 3 * frozen_weights // 2
        weights = 0
        ema = 0

    return Cost(
        weights=weights + model.kept_bytes,
        optimizer=optimizer,
        ema=ema,
        buffers=_communication_bytes(job) + _prefetch_bytes(job, modes),
        activations=0,
        host=host,
        flop=0,
    )


def state_bytes_per_parameter(optimizer: str) -> float:
    """Count an optimizer's state, by the optimizer's name."""
    for ending, size in _STATE_BYTES.items():
        if optimizer.endswith(ending):
            return size
    return _ADAM_STATE_BYTES


def _communication_bytes(job: Job) -> int:
    """Count the buffers of FSDP or DDP."""
    model = job.model
    if job.shards:
        # The gathered root, a gathered block, and the next block with its copy.
        gathered = (model.outside_blocks + 3 * model.blocks[0].parameters) * job.dtype.itemsize
        # One block's whole gradients, in the compute type and again in fp32.
        most_trainable = max(block.trainable for block in model.blocks + model.added_blocks)
        return gathered + most_trainable * (job.dtype.itemsize + FP32)
    if job.ddp:
        return FP32 * model.trainable  # the gradients' buckets
    return 0


def _prefetch_bytes(job: Job, modes: Sequence[str]) -> int:
    """Count what is on its way from CPU RAM: one more block's activations, and one more swapped layer."""
    if not job.copies_ahead:
        return 0
    size = 0
    if "selective_offload" in modes:
        size += 2 * job.hidden_bytes
    elif "offload" in modes:
        size += job.hidden_bytes
    if job.blocks_to_swap > 0:
        width = job.model.width
        size += _layer_bytes(inputs=4 * width, outputs=width, dtype=job.dtype, precision=job.base_precision)
    return size


class _PackedWeights(NamedTuple):
    device_change: int  # in bytes, against frozen weights that are all on the device in the compute type
    host: int


@lru_cache
def _packed_weights(model: ModelSize, dtype: torch.dtype, precision: str, blocks_to_swap: int) -> _PackedWeights:
    """Count how quantising and swapping change the frozen weights on the device, and what they take in CPU RAM."""
    device_change = 0
    slabs = PinnedSlabs()
    for index, block in enumerate(model.blocks):
        for layer in block.layers.values():
            if layer.is_trained:
                continue
            device_change -= layer.weight_size * dtype.itemsize
            packed_bytes = _layer_bytes(layer.inputs, layer.outputs, dtype, precision)
            if index < blocks_to_swap:
                slabs.reserve(packed_bytes)
            else:
                device_change += packed_bytes
    return _PackedWeights(device_change, host=slabs.size)


def _layer_bytes(inputs: int, outputs: int, dtype: torch.dtype, precision: str) -> int:
    """Count a frozen weight as it is stored."""
    values = inputs * outputs
    if precision == "native":
        return values * dtype.itemsize
    if precision == "nf4":
        return values // 2 + values // 64 * FP32  # half a byte each, and a scale for every 64
    return values + outputs * FP32  # a byte each, and a scale for each row


# ---- The VAE and T5 ----

_VAE_FRAMES_AT_ONCE = 9


def count_vae(base: Base, shape: Shape, dtype: torch.dtype, tile: Tile, decodes: bool) -> int:
    """Count the VAE's peak, with its weights. The VAE takes one tile and 9 frames at a time, and peaks at full size."""
    tile_height, tile_width = tile or (shape.height, shape.width)
    pixels = min(shape.height, tile_height) * min(shape.width, tile_width)
    if decodes:
        channels = base.vae["block_out_channels"][1]  # the decoder upsamples before it narrows
        layers = base.vae["layers_per_block"] + 1
        video_copies = 4  # the tiles, their rows, the whole and a copy
    else:
        channels = base.vae["block_out_channels"][0]
        layers = base.vae["layers_per_block"]
        video_copies = 1

    # The VAE holds about six tensors of its frames, and each layer carries four or five frames' worth over to the next
    # nine frames. The two numbers are fitted to the published VAE.
    working_frames = 6 * min(shape.frames, _VAE_FRAMES_AT_ONCE)
    carried_frames = 4.5 * layers
    if shape.frames > _VAE_FRAMES_AT_ONCE:
        carried_frames *= 2  # while the new set is made, the old set is still there
    activations = int(working_frames + carried_frames) * channels * pixels

    video = 3 * shape.frames * shape.height * shape.width
    return (vae_parameters(base) + activations + video_copies * video) * dtype.itemsize


def count_decoder_backward(base: Base, shape: Shape, dtype: torch.dtype, tile: Tile) -> int:
    """Count what `decode_pixels` holds for its gradient, beside what `count_vae` counts for the forward pass.

    That is all that one group of frames saves, and what the tile's other groups hand on. torch lists both from the
    sizes alone.
    """
    tile_height, tile_width = tile or (shape.height, shape.width)
    size = (min(shape.height, tile_height) // 8, min(shape.width, tile_width) // 8)
    first_group = min(shape.latent_frames, 3)  # the largest: the later ones have two latent frames
    latents = torch.empty(1, base.vae["latent_channels"], first_group, *size, device="meta", requires_grad=True)

    saved = {}  # by storage, since several layers may save one tensor

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            storage = tensor.untyped_storage()
            saved[storage] = storage.nbytes() // tensor.itemsize
        return tensor

    decoder = empty_vae(base).requires_grad_(False).decoder
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _, carried = decoder(latents)
    carried_values = sum(tensor.numel() for tensor in tree_leaves(carried) if tensor is not None)
    groups = max(1, shape.latent_frames // 2)
    return (sum(saved.values()) + groups * carried_values) * dtype.itemsize


@lru_cache(maxsize=1)
def vae_parameters(base: Base) -> int:
    return sum(p.numel() for p in empty_vae(base).parameters())


def vae_flop(base: Base, shape: Shape, tiling: bool, decodes: bool) -> float:
    """Count the work of encoding or decoding one video, which is nearly all in convolutions."""
    vae = empty_vae(base)
    network = vae.decoder if decodes else vae.encoder
    if decodes:
        frames, height, width = shape.latent_frames, shape.height // 8, shape.width // 8
        stages = [network.conv_in, network.mid_block, *network.up_blocks, network.norm_out, network.conv_out]
    else:
        frames, height, width = shape
        stages = [network.conv_in, *network.down_blocks, network.mid_block, network.conv_out]

    # A convolution takes a multiplication and an addition for each of its weights, at each place of its output.
    flop = 0.0
    for stage in stages:
        for layer in stage.modules():
            if hasattr(layer, "compress_time"):  # it doubles or halves the picture, before its own convolution
                factor = 2 if decodes else 0.5
                height = int(factor * height)
                width = int(factor * width)
                if layer.compress_time:
                    frames = 1 + int(factor * (frames - 1))  # the first frame stays alone
            if isinstance(layer, nn.Conv2d | nn.Conv3d):
                flop += 2 * layer.weight.numel() * frames * height * width

    tile_height = vae.tile_sample_min_height
    tile_width = vae.tile_sample_min_width
    if tiling and (shape.height > tile_height or shape.width > tile_width):
        flop *= _overlap_factor(shape.height, tile_height, vae.tile_overlap_factor_height)
        flop *= _overlap_factor(shape.width, tile_width, vae.tile_overlap_factor_width)
    return flop


def _overlap_factor(side: int, tile: int, overlap: float) -> float:
    """Return the length of all tiles along one side, over that side's length. What tiles share is worked out twice."""
    stride = int(tile * (1 - overlap))
    return sum(min(tile, side - start) for start in range(0, side, stride)) / side


def text_flop(base: Base) -> int:
    """Count the work of encoding one caption."""
    parameters = sum(p.numel() for p in empty_text_encoder(base).encoder.block.parameters())
    return 2 * parameters * base.text_tokens
