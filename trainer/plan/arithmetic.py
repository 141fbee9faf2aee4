"""The memory and the work of a training step, by arithmetic.

Activations are counted in one unit: u = batch x tokens x width x bytes, which is the size of a block's input. A step's
memory peaks in the backward pass of some block. The blocks before it still hold what they kept, that block holds all of
its own tensors and a few gradients, and the blocks after it have left the gradients of their weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..engine.offload import PinnedSlabs, pinned_bytes
from ..model.cogvideox import Base, Shape
from ..model.loading import empty_text_encoder, empty_vae
from .sizes import Block, Layer, ModelSize

FP32 = 4  # bytes
# An optimizer's bytes for each parameter, by the end of its name. Any other is taken for Adam, with 8.
_STATE_BYTES = {"8bit": 2 + 8 / 256, "4bit": 1 + 8 / 128, "prodigy": 16, "came": 4, "muon": 4, "none": 0}


@dataclass(frozen=True)
class Job:
    """All that decides one rank's memory, but for the recompute modes."""

    model: ModelSize
    tokens: int  # of one sample, with its text
    dtype: torch.dtype
    batch_size: int = 1
    passes: int = 1  # the forward passes that a step keeps for its backward pass
    runs_again: bool = False  # it makes a further pass, without gradients, while those are kept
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
    copies_ahead: bool = False  # which takes room for what is on its way

    @property
    def rows(self) -> int:
        """The tokens of a micro-batch that this rank holds."""
        return self.batch_size * self.tokens // self.context_parallel

    @property
    def u(self) -> int:
        return self.rows * self.model.width * self.dtype.itemsize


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
    model, first = job.model, job.model.first_with_gradient
    blocks = [(block, modes[0]) for block in model.added_blocks] + list(zip(model.blocks, modes))[first:]
    kept = [kept_bytes(job, block, mode) for block, mode in blocks]
    gradient_bytes = 0 if job.shards_on_host else FP32 / (job.shards or 1)

    peak, held = 0.0, (job.passes - 1) * sum(kept)  # the other passes wait for their turn
    without_gradient = 0  # parameters in the blocks that the backward pass has yet to reach
    for (block, _), own in zip(blocks, kept):
        gradients = gradient_bytes * (model.trainable - without_gradient)
        peak = max(peak, held + saved_bytes(job, block) + backward_bytes(job, block) + gradients)
        held += own
        if job.accumulation == job.passes == 1:
            without_gradient += block.trainable
    if job.runs_again:
        earlier_gradients = gradient_bytes * model.trainable * (job.accumulation > 1)
        peak = max(peak, held + _forward_bytes(job) + earlier_gradients)
    # Each pass also has its latents, noise, target, prediction and so on. An added block hands on its output.
    peak += job.passes * (_latent_bytes(job) + len(model.added_blocks) * job.u)

    still = _between_steps(job, modes)
    host = still.host + job.passes * sum(host_bytes(job, mode) for _, mode in blocks)
    flop = sum(block_flop(job, block, mode) for block, mode in blocks)
    flop += sum(forward_flop(job, block) for block in model.blocks[:first])
    return still._replace(activations=int(peak), host=host, flop=job.passes * flop)


def count_denoising(job: Job) -> Cost:
    """Count one step of a sample."""
    flop = sum(forward_flop(job, block) for block in job.model.blocks + job.model.added_blocks)
    return _between_steps(job, ["none"])._replace(activations=_forward_bytes(job) + _latent_bytes(job), flop=flop)


# ---- One block ----


def saved_bytes(job: Job, block: Block) -> float:
    """What a block saves for its backward pass, if nothing is recomputed."""
    learns = {name for name, layer in block.layers.items() if layer.learns}
    # As written, peft keeps a copy of an adapter's input in fp32, and not the input.
    copies = {name for name, layer in block.layers.items() if layer.rank and block.runs_as_written}
    copies = copies if job.dtype != torch.float32 else set()
    learns -= copies
    units = 2.0  # the inputs of its two norms
    units += 2  # the queries and keys, before their norms
    units += 4  # attention's queries, keys, values and output
    units += 4  # GELU's input, which is four times as wide
    # A layer that learns needs its input too. That of to_out is attention's output, which is there already.
    units += bool(learns & {"attn1.to_q", "attn1.to_k", "attn1.to_v"}) + ("ff.net.0.proj" in learns)
    units += 4 * ("ff.net.2" in learns)
    # A modulation that learns needs what its gate multiplies. With one sample, its scale folds into the norm.
    units += len(learns & {"norm1.linear", "norm2.linear"}) * (1 if job.batch_size == 1 else 2)
    units += job.context_parallel > 1  # attention's output again, after the exchange

    # For each token and head: the mean and deviation in the two norms, and attention's log-sum.
    size = units * job.u + job.rows * job.model.heads * (4 * job.dtype.itemsize + FP32)
    for name, layer in block.layers.items():
        # An adapter saves its thin product, and both matrices in the compute type.
        size += layer.rank * (job.rows + layer.inputs + layer.outputs) * job.dtype.itemsize
        size += job.rows * layer.inputs * FP32 * (name in copies)
    return size + 3 * job.u * (block.runs_as_written and bool(learns & {"norm1.linear"}))


def backward_bytes(job: Job, block: Block) -> float:
    """The gradients that a block has in flight, as its backward pass goes through the feed-forward layers."""
    units = 1 + 1 + 4  # those of its output, of the last layer's output, and of that layer's input
    units += 3 * (block.layers["ff.net.2"].rank > 0)  # its adapter makes a second of the last, as the second goes
    units += 3 * block.runs_as_written + 4 * (job.matmul != "native")
    return units * job.u + _unpacked_bytes(job)


def _forward_bytes(job: Job) -> int:
    """What a pass without gradients takes. It keeps nothing, so it peaks in the feed-forward layers."""
    # The embeddings, the block's input, the stream after attention, and its norm; then 4 u before GELU and 4 u after.
    units = 4 + 8 + any(block.runs_as_written for block in job.model.blocks)
    return units * job.u + _unpacked_bytes(job)


def kept_bytes(job: Job, block: Block, mode: str) -> float:
    """What stays on the device from a block's forward pass until its backward pass."""
    if mode == "none":
        return saved_bytes(job, block)
    log_sum = job.rows * job.model.heads * FP32
    return {"selective": 2 * job.u + log_sum, "full": job.u}.get(mode, 0)


def host_bytes(job: Job, mode: str) -> int:
    """What waits in pinned CPU RAM instead."""
    text = job.u * job.model.text_tokens // job.tokens
    sizes = {"offload": [job.u - text, text]}
    sizes["selective_offload"] = [*sizes["offload"], job.u, job.rows * job.model.heads * FP32]
    return sum(map(pinned_bytes, sizes.get(mode, ())))


def pinned_for_step(job: Job, modes: Sequence[str]) -> int:
    """The bytes of CPU RAM that a step pins for swapped weights and offloaded activations."""
    _, swapped = _packed_weights(job.model, job.dtype, job.base_precision, job.blocks_to_swap)
    return swapped + job.passes * sum(host_bytes(job, mode) for mode in modes)


def forward_flop(job: Job, block: Block) -> int:
    return _attention_flop(job) + sum(_layer_flop(job, layer) for layer in _token_layers(block))


def block_flop(job: Job, block: Block, mode: str) -> int:
    """The work of both passes. A matmul takes as much again for each of its two factors that needs a gradient."""
    forward, attention = forward_flop(job, block), _attention_flop(job)
    backward = forward + 3 * attention // 2  # attention's backward pass is 2.5 times its forward pass
    for layer in _token_layers(block):
        trained = layer.inputs * layer.outputs * layer.is_trained + layer.rank * (layer.inputs + layer.outputs)
        backward += 2 * job.rows * trained
    if mode == "none":
        return forward + backward

    again = forward - attention if "selective" in mode else forward
    last = block.layers["ff.net.2"]
    if not (block.layers["norm2.linear"].learns or last.rank or block.runs_as_written):
        again -= _layer_flop(job, last)  # nothing after it is saved
    return forward + backward + again


def _attention_flop(job: Job) -> int:
    return 4 * job.rows * job.tokens * job.model.width


def _layer_flop(job: Job, layer: Layer) -> int:
    return 2 * job.rows * (layer.inputs * layer.outputs + layer.rank * (layer.inputs + layer.outputs))


def _token_layers(block: Block) -> list[Layer]:
    """The layers that run on every token. The modulations run once for each sample."""
    return [layer for name, layer in block.layers.items() if not name.startswith("norm")]


def _unpacked_bytes(job: Job) -> int:
    """The largest weight, while it is fetched or dequantised for its matmul."""
    is_packed = job.base_precision != "native" or job.matmul != "native" or job.blocks_to_swap > 0
    return is_packed * 4 * job.model.width**2 * job.dtype.itemsize


def _latent_bytes(job: Job) -> int:
    return 8 * job.batch_size * job.tokens * job.model.patch_values * FP32


# ---- What stays between steps ----


def _between_steps(job: Job, modes: Sequence[str]) -> Cost:
    """The weights, the optimizer's state, the EMA and the buffers for communication."""
    model, shards = job.model, job.shards or 1
    trainable = model.trainable // shards
    packed, swapped = _packed_weights(model, job.dtype, job.base_precision, job.blocks_to_swap)
    weights = FP32 * trainable + model.frozen * job.dtype.itemsize // shards + packed
    optimizer = int(trainable * next((size for end, size in _STATE_BYTES.items() if job.optimizer.endswith(end)), 8))
    ema, host = FP32 * trainable * job.ema, swapped
    if job.shards_on_host or job.optimizer_on_host:
        # So are the weights and gradients that it steps. Pinning rounds each of those up, by a half on average.
        host, optimizer = host + optimizer + 3 * FP32 * trainable, 0
    if job.shards_on_host:
        host, weights, ema = host + ema + 3 * (weights - FP32 * trainable) // 2, 0, 0

    buffers = FP32 * trainable * job.ddp  # DDP's buckets
    if job.shards:  # the gathered root, a gathered block, the next with its copy, and a block's whole gradients twice
        buffers = (model.outside_blocks + 3 * model.blocks[0].parameters) * job.dtype.itemsize
        buffers += max(block.trainable for block in model.blocks + model.added_blocks) * (job.dtype.itemsize + FP32)
    if job.copies_ahead:  # one more block's activations, and one more swapped layer
        buffers += job.u * max({"offload": 1, "selective_offload": 2}.get(mode, 0) for mode in modes)
        buffers += _layer_bytes(4 * model.width, model.width, job.dtype, job.base_precision) * (job.blocks_to_swap > 0)
    return Cost(weights + model.kept_bytes, optimizer, ema, buffers, activations=0, host=host, flop=0)


@lru_cache
def _packed_weights(model: ModelSize, dtype: torch.dtype, precision: str, blocks_to_swap: int) -> tuple[int, int]:
    """How quantising and swapping change the frozen weights' bytes on the device, and what they take in CPU RAM."""
    change, slabs = 0, PinnedSlabs()
    for index, block in enumerate(model.blocks):
        for layer in (layer for layer in block.layers.values() if not layer.is_trained):
            size = _layer_bytes(layer.inputs, layer.outputs, dtype, precision)
            change -= layer.inputs * layer.outputs * dtype.itemsize
            if index < blocks_to_swap:
                slabs.reserve(size)
            else:
                change += size
    return change, slabs.size


def _layer_bytes(inputs: int, outputs: int, dtype: torch.dtype, precision: str) -> int:
    if precision == "native":
        return inputs * outputs * dtype.itemsize
    if precision == "nf4":  # half a byte, and a scale for every 64
        return inputs * outputs // 2 + inputs * outputs // 64 * FP32
    return inputs * outputs + outputs * FP32  # a byte, and a scale for each row


# ---- The VAE and T5 ----


def count_vae(base: Base, shape: Shape, dtype: torch.dtype, tile: tuple[int, int] | None, decodes: bool) -> int:
    """Count the VAE's peak, with its weights. It takes one tile and 9 frames at a time, and peaks at full size."""
    height, width = map(min, shape[1:], tile or shape[1:])
    channels = base.vae["block_out_channels"][1 if decodes else 0]  # the decoder upsamples before it narrows
    # It holds about six tensors of those frames. Each layer carries four or five frames' worth over to the next nine,
    # and while those are made, both sets are there. The two numbers are fitted to the published VAE.
    carried = 4.5 * (base.vae["layers_per_block"] + decodes) * (2 if shape.frames > 9 else 1)
    frames = int(6 * min(shape.frames, 9) + carried)
    video = 3 * shape.frames * shape.height * shape.width * (4 if decodes else 1)  # tiles, rows, the whole and a copy
    return (vae_parameters(base) + frames * channels * height * width + video) * dtype.itemsize


@lru_cache(maxsize=1)
def vae_parameters(base: Base) -> int:
    return sum(p.numel() for p in empty_vae(base).parameters())


def vae_flop(base: Base, shape: Shape, tiling: bool, decodes: bool) -> float:
    """Count the work of encoding or decoding one video, as torch does from the sizes alone."""
    vae = empty_vae(base)
    latents = (base.vae["latent_channels"], shape.latent_frames, shape.height // 8, shape.width // 8)
    coder, size = (vae.decoder, latents) if decodes else (vae.encoder, (3, *shape))
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        coder(torch.empty(1, *size, device="meta"))
    flop = float(counter.get_total_flops())
    tiles = vae.tile_sample_min_height, vae.tile_sample_min_width
    if tiling and (shape.height > tiles[0] or shape.width > tiles[1]):  # what tiles share is worked out twice
        for side, tile, overlap in zip(
            shape[1:], tiles, (vae.tile_overlap_factor_height, vae.tile_overlap_factor_width)
        ):
            flop *= sum(min(tile, side - start) for start in range(0, side, int(tile * (1 - overlap)))) / side
    return flop


def text_flop(base: Base) -> int:
    """Count the work of encoding one caption."""
    parameters = sum(p.numel() for p in empty_text_encoder(base).encoder.block.parameters())
    return 2 * parameters * base.text_tokens
