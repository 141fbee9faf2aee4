"""Time this project's LoRA step beside the stock one, interleaved in one run. Needs no weights.

python benchmark.py                 # a small shape that suits a CPU
python benchmark.py --model 5b      # a published architecture at full size, on a GPU
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.optim import Optimizer

from common.checkpointing import named_trainable
from common.device import GIB, autocast, best_device, clip_gradients, describe_device, free_memory_gib, synchronize
from common.optimizers import make_optimizer
from tools.tiny import KINDS, published_configs
from trainer.console import progress, run_script
from trainer.engine.attention import best_seconds, fastest_attention
from trainer.engine.offload import copies_ahead
from trainer.engine.precision import MATMULS, PackedLinear, pack_blocks
from trainer.engine.recompute import MODES, tune_blocks
from trainer.errors import RunError
from trainer.library_types import Transformer
from trainer.model.cogvideox import (
    CONTROL,
    KEPT_FRAMES,
    Base,
    Batch,
    Shape,
    check_shape,
    count_tokens,
    latent_shape,
    make_inputs,
)
from trainer.model.finding import base_from_configs
from trainer.model.loading import load_transformer, release_memory
from trainer.model.lora import BLOCK_TARGETS, DEFAULT_TARGETS, add_lora, initial_lora
from trainer.model.subsets import default_frame_count, draw_frames, keep_frames, subset_shape, takes_subsets
from trainer.plan.arithmetic import Job, count_step
from trainer.plan.search import Budget, choose_modes
from trainer.plan.sizes import size_of
from trainer.settings.values import number, parse_shape

# The variants that others are compared with.
REFERENCE = "stock, checkpointing"
UNCHECKPOINTED = "stock"
FEED_FORWARD = "ours, auto, feed-forward too"

HOST_BLOCKS = 42  # as in 5b

Step = Callable[[], object]
Figures = dict[str, float]  # such as "seconds" and "peak_gib"


class Variant(NamedTuple):
    """One way of running a training step."""

    mode: str  # a recompute mode, or "auto"
    is_stock: bool = False  # diffusers, peft and torch, each as it comes
    compiled: bool = False
    matmul: str = "native"
    swaps: bool = False  # every block's frozen weights
    prefetches: bool = True  # on a GPU, copies run ahead on a second stream
    targets: Sequence[str] = DEFAULT_TARGETS
    takes_subset: bool = False  # of the frames


class Workload(NamedTuple):
    """What all variants share."""

    base: Base
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    rank: int
    budget_gib: float  # for the mode "auto"
    source: Transformer  # holds the frozen weights


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", choices=("small", *KINDS), default="small", help="small: 5b with 4 layers and 4 heads of 64")
    add("--shape", type=parse_shape, metavar="FxHxW", help="default: 17x224x336 for small, else the native shape")
    add("--rank", type=number(int, 1), help="default: 8 for small, else 64")
    add("--rounds", type=number(int, 1), help="timed steps per variant; default: 15 for small, else 5")
    add("--memory_budget", type=number(float, above=0), metavar="GIB", help="for auto; default: what is free")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="include the compiled variants")
    add("--offload", action="store_true", help="also time the other ways of keeping things in CPU RAM")
    add("--matmuls", nargs="+", choices=MATMULS[1:], default=[], help="also time these, as in --matmul_precision")
    add("--one_at_a_time", action="store_true", help="give each variant the whole GPU, as a run has; do not interleave")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> dict[str, Figures]:
    args = parse_args(argv)
    device = best_device()
    base = make_base(args.model)
    variants = choose_variants(args, base, device)
    workload = make_workload(args, base, device, variant_count=len(variants))
    rounds = args.rounds or (15 if args.model == "small" else 5)

    results = time_variants(workload, variants, rounds, args.one_at_a_time)
    release_memory()
    step_seconds = results.get(FEED_FORWARD, {}).get("seconds")
    if step_seconds:
        results |= time_optimizers(workload.source, workload.rank, step_seconds, rounds)
    results |= time_the_host(rounds)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return results


# ---- What to time ----


def make_base(model: str) -> Base:
    """Describe the architecture that --model names."""
    if model == "small":
        return published_base("5b", num_layers=4, num_attention_heads=4)
    return published_base(model)


def published_base(kind: str, **transformer_changes: int) -> Base:
    """Describe a published model, with some changes to its transformer's config."""
    configs = published_configs(kind)
    return base_from_configs(configs["transformer"] | transformer_changes, configs["vae"], configs["scheduler"])


def choose_variants(args: argparse.Namespace, base: Base, device: torch.device) -> dict[str, Variant]:
    """Return the variants to time, by name."""
    variants = {
        REFERENCE: Variant("full", is_stock=True),
        UNCHECKPOINTED: Variant("none", is_stock=True),
        "stock, checkpointing, compiled": Variant("full", is_stock=True, compiled=True),
        "ours, full": Variant("full"),
        "ours, selective": Variant("selective"),
        "ours, auto": Variant("auto"),
        "ours, auto, compiled": Variant("auto", compiled=True),
        "ours, selective_offload": Variant("selective_offload"),
        FEED_FORWARD: Variant("auto", targets=BLOCK_TARGETS),
    }
    if args.offload:
        variants["ours, offload"] = Variant("offload")
        variants["ours, full, swapped"] = Variant("full", swaps=True)
    if args.offload and device.type == "cuda":
        variants["ours, selective_offload, in turn"] = Variant("selective_offload", prefetches=False)
        variants["ours, full, swapped, in turn"] = Variant("full", swaps=True, prefetches=False)
    for matmul in args.matmuls:
        variants[f"lossy, {matmul}"] = Variant("auto", matmul=matmul)
        variants[f"lossy, {matmul}, compiled"] = Variant("auto", compiled=True, matmul=matmul)
    if takes_subsets(base):
        variants["lossy, about half the frames"] = Variant("auto", takes_subset=True)
    return {name: variant for name, variant in variants.items() if args.compile or not variant.compiled}


def make_workload(args: argparse.Namespace, base: Base, device: torch.device, variant_count: int) -> Workload:
    """Fill in what the flags leave open, make a model with random weights, and print what will be timed."""
    from diffusers import CogVideoXTransformer3DModel

    is_small = args.model == "small"
    shape = args.shape or (Shape(17, 224, 336) if is_small else base.native_shape)
    check_shape(base, shape)
    rank = args.rank or (8 if is_small else 64)
    dtype = base.native_dtype if device.type == "cuda" else torch.float32

    budget_gib = args.memory_budget
    if not budget_gib:
        budget_gib = free_memory_gib(device)
        if not args.one_at_a_time:
            budget_gib -= waiting_adapters_gib(base, rank, variant_count)

    with device:  # made in its own type, since 5b in fp32 would not fit a 24 GB GPU
        torch.set_default_dtype(dtype)
        source = CogVideoXTransformer3DModel(**base.transformer).to(dtype)
        torch.set_default_dtype(torch.float32)
    release_memory()

    tokens = count_tokens(base, shape)
    print(f"{args.model} at {shape} ({tokens:,} tokens), rank {rank}, {dtype}, on {describe_device(device)}")
    return Workload(base, shape, dtype, device, rank, budget_gib, source)


def waiting_adapters_gib(base: Base, rank: int, variant_count: int) -> float:
    """Return what the other variants' adapters and optimizer states take on the GPU, while one variant runs."""
    config = base.transformer
    width = config["num_attention_heads"] * config["attention_head_dim"]
    parameters = config["num_layers"] * 8 * rank * width  # 8 matrices a block
    bytes_per_parameter = 4 * 4  # four copies in fp32
    # All variants but one wait, and the matrices of the feed-forward layers are 1.25 times as large as attention's.
    adapters = variant_count - 1 + 1.25
    return adapters * parameters * bytes_per_parameter / GIB


# ---- Models and steps ----


def share_weights(source: Transformer) -> Transformer:
    """Make a second model over the same frozen tensors, so that every variant fits on the GPU at once."""
    with torch.device("meta"):
        model = type(source).from_config(source.config)
    model.load_state_dict(source.state_dict(), assign=True)
    for name, buffer in source.patch_embed.named_buffers():
        setattr(model.patch_embed, name, buffer)
    return model.requires_grad_(False).train()


def stock_model(source: Transformer, rank: int, checkpointing: bool, compiled: bool) -> tuple[Transformer, Optimizer]:
    """Return diffusers' transformer with peft's adapter, and torch's AdamW, each as it comes."""
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    model = share_weights(source)
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(DEFAULT_TARGETS)))
    cast_training_params(model)
    if checkpointing:
        model.enable_gradient_checkpointing()
    if compiled:
        for block in model.transformer_blocks:
            block.compile()
    return model, torch.optim.AdamW(named_trainable(model).values(), lr=1e-4)


def our_model(
    source: Transformer,
    rank: int,
    modes: list[str],
    compiled: bool,
    blocks_to_swap: int = 0,
    matmul: str = "native",
    targets: Sequence[str] = DEFAULT_TARGETS,
) -> tuple[Transformer, Optimizer]:
    """Return the transformer with an adapter, and AdamW, as this project's scripts set them up."""
    model = share_weights(source)
    add_lora(model, rank, rank, targets)
    model.load_state_dict(initial_lora(named_trainable(model), seed=0), strict=False)
    pack_blocks(model, "native", blocks_to_swap, source.device, matmul=matmul)
    tune_blocks(model, modes, compile=compiled)
    return model, make_optimizer("adamw", model, lr=1e-4)


def random_batch(base: Base, shape: Shape, size: int = 1) -> Batch:
    """Make a batch of the right sizes, with no data behind it."""
    latents = torch.randn(size, *latent_shape(base, shape))
    text = torch.randn(size, base.text_tokens, base.transformer["text_embed_dim"])
    image = torch.randn_like(latents[:, :1]) if base.takes_image else None
    noise = torch.randn_like(latents)
    timesteps = torch.randint(len(base.alphas_cumprod), (size,))
    extras = {CONTROL: torch.randn_like(latents)} if base.takes_control else {}
    return Batch(latents, text, image, noise, timesteps, extras=extras)


def make_step(
    base: Base,
    shape: Shape,
    dtype: torch.dtype,
    model: Transformer,
    optimizer: Optimizer,
    stock: bool,
    frames: int | None = None,
) -> Step:
    """Return a function that takes one training step on a random batch, or on a subset of `frames` of that batch."""
    device = model.proj_out.weight.device
    batch = random_batch(base, shape)
    if frames:
        kept_frames = draw_frames(base, shape, frames, torch.Generator())
        batch = batch.replace(extras={KEPT_FRAMES: kept_frames[None]})

    def step() -> None:
        _, inputs, target = keep_frames(base, batch, *make_inputs(base, batch, device, dtype))
        with autocast(device, dtype) if stock else nullcontext():
            prediction = model(**inputs).sample
        F.mse_loss(prediction.float(), target).backward()
        clip_gradients(named_trainable(model).values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        synchronize(device)

    return step


def lora_job(base: Base, shape: Shape, dtype: torch.dtype, rank: int, targets: Sequence[str] = DEFAULT_TARGETS) -> Job:
    """Describe the training of an adapter for the plan."""
    model = load_transformer(replace(base, weightless=True), dtype)
    add_lora(model, rank, rank, targets)
    return Job(size_of(model), count_tokens(base, shape), dtype)


def measure_peak(work: Callable[[], object], device: torch.device) -> int:
    """Measure the most bytes that `work` holds at once, from torch's allocator."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before

    # On a CPU, add up the profiler's events: an allocation has positive bytes, and a release negative.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


# ---- Timing the variants ----


class Trial(NamedTuple):
    """A variant that has taken its first steps."""

    figures: Figures
    times: list[float]
    step: Step | None  # None if it has been timed already


def time_variants(
    workload: Workload, variants: dict[str, Variant], rounds: int, one_at_a_time: bool
) -> dict[str, Figures]:
    """Time each variant that runs on this machine, print a table, and return the variants' figures."""
    trials = {}
    for name, variant in variants.items():
        trial = start_trial(workload, name, variant, rounds_alone=rounds if one_at_a_time else 0)
        if trial:
            trials[name] = trial
        release_memory()

    dropped = set()
    with progress("timing", rounds) as bar:
        for _ in range(rounds):  # interleaved, so that drift in the machine's speed falls on all alike
            for name, trial in trials.items():
                if trial.step is None or name in dropped:
                    continue
                try:
                    with as_in_training(workload, variants[name]):
                        if variants[name].swaps:
                            trial.step()  # from which the prefetcher learns the order of the weights
                        trial.times.append(best_seconds(trial.step, workload.device, tries=1))
                except torch.OutOfMemoryError:  # beside the optimizers of the variants that came after it
                    print(f"{name}: out of memory")
                    dropped.add(name)
            bar.update()

    times = {name: trial.times for name, trial in trials.items() if name not in dropped}
    results = {name: trials[name].figures | summarise_times(name, times) for name in times}
    print_table(results)
    return results


def start_trial(workload: Workload, name: str, variant: Variant, rounds_alone: int) -> Trial | None:
    """Build a variant and measure its memory, or print why the variant cannot run and return None.

    With `rounds_alone`, time the variant at once and let go of its model.
    """
    source = workload.source
    frames = default_frame_count(workload.base, workload.shape) if variant.takes_subset else None
    figures = {}
    if variant.is_stock:
        model, optimizer = stock_model(
            source, workload.rank, checkpointing=variant.mode == "full", compiled=variant.compiled
        )
    else:
        job, modes = plan_variant(workload, name, variant, frames)
        cost = count_step(job, modes)
        if cost.host > free_memory_gib(torch.device("cpu")) * GIB / 2:
            print(f"{name}: needs too much CPU RAM")
            return None
        model, optimizer = our_model(
            source,
            workload.rank,
            modes,
            compiled=variant.compiled,
            blocks_to_swap=job.blocks_to_swap,
            matmul=job.matmul,
            targets=variant.targets,
        )
        # The weights that this variant swaps are on the device all the same, for the other variants.
        figures["predicted_gib"] = (cost.peak + swapped_bytes(model)) / GIB

    step = make_step(
        workload.base, workload.shape, workload.dtype, model, optimizer, stock=variant.is_stock, frames=frames
    )
    try:
        with as_in_training(workload, variant):
            step()  # compiles, and makes the optimizer's state
            resident = resident_bytes(source, model, optimizer)
            figures["peak_gib"] = (resident + measure_peak(step, workload.device)) / GIB
            times = [best_seconds(step, workload.device, tries=1) for _ in range(rounds_alone)]
    except torch.OutOfMemoryError:
        print(f"{name}: out of memory")
        return None
    except RuntimeError as error:
        if variant.matmul == "native" and not isinstance(error, RunError):
            raise
        print(f"{name}: does not run here ({str(error).splitlines()[0]})")
        return None
    return Trial(figures, times, step=None if rounds_alone else step)


def plan_variant(workload: Workload, name: str, variant: Variant, frames: int | None) -> tuple[Job, list[str]]:
    """Return the job of one of our variants, and its recompute modes. Print the modes if the planner chose them."""
    base = workload.base
    block_count = base.transformer["num_layers"]
    on_cuda = workload.device.type == "cuda"
    shape = subset_shape(base, workload.shape, frames) if frames else workload.shape
    job = replace(
        lora_job(base, shape, workload.dtype, workload.rank, variant.targets),
        blocks_to_swap=block_count if variant.swaps else 0,
        matmul=variant.matmul,
        copies_ahead=variant.prefetches and on_cuda,
    )
    if variant.mode != "auto":
        return job, [variant.mode] * block_count

    modes = choose_modes(job, Budget(workload.budget_gib, on_cuda=on_cuda))
    counts = ", ".join(f"{count} {mode}" for mode, count in Counter(modes).items())
    print(f"{name}: {counts}")
    return job, modes


@contextmanager
def as_in_training(workload: Workload, variant: Variant) -> Iterator[None]:
    """Set up the attention kernel and the copy stream as a run would. The stock variants keep torch's own kernel."""
    device = workload.device
    head_dim = workload.base.transformer["attention_head_dim"]
    tokens = count_tokens(workload.base, workload.shape)
    kernel = nullcontext() if variant.is_stock else fastest_attention(device, workload.dtype, head_dim, tokens)
    with kernel, copies_ahead(variant.prefetches and device.type == "cuda"):
        yield


def swapped_bytes(model: Transformer) -> int:
    """Return the bytes of the frozen weights that a model keeps in CPU RAM."""
    size = 0
    for module in model.modules():
        if isinstance(module, PackedLinear) and module.is_swapped:
            size += sum(tensor.nbytes for tensor in module.packed)
    return size


def resident_bytes(source: Transformer, model: Transformer, optimizer: Optimizer) -> int:
    """Return the bytes of the frozen weights, the adapter and the optimizer's state."""
    tensors = [*source.parameters(), *source.buffers(), *named_trainable(model).values()]
    for state in optimizer.state.values():
        tensors += state.values()
    return sum(tensor.nbytes for tensor in tensors)


def summarise_times(name: str, times: dict[str, list[float]]) -> Figures:
    """Return one variant's median time, its range, and its speed-ups over the stock variants that ran."""
    seconds = times[name]
    figures = {"seconds": statistics.median(seconds), "fastest": min(seconds), "slowest": max(seconds)}
    if REFERENCE in times:
        figures["speedup"] = median_ratio(times[REFERENCE], seconds)
    if UNCHECKPOINTED in times:
        figures["speedup_uncheckpointed"] = median_ratio(times[UNCHECKPOINTED], seconds)
    return figures


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    """Return the median of each round's ratio, in which a drift in the machine's speed cancels."""
    return statistics.median(above / below for above, below in zip(numerators, denominators))


def print_table(results: dict[str, Figures]) -> None:
    def cell(figures: Figures, key: str, template: str) -> str:
        return template.format(figures[key]) if key in figures else ""

    print(f"{'':33}{'s/step':>8}{'range':>16}{'vs checkpointing':>18}{'vs stock':>10}{'peak GiB':>10}{'predicted':>11}")
    for name, figures in results.items():
        spread = f"{figures['fastest']:.3f}-{figures['slowest']:.3f}"
        speedup = cell(figures, "speedup", "{:.2f}x")
        over_stock = cell(figures, "speedup_uncheckpointed", "{:.2f}x")
        peak = cell(figures, "peak_gib", "{:.3f}")
        predicted = cell(figures, "predicted_gib", "{:.3f}")
        print(f"{name:33}{figures['seconds']:8.3f}{spread:>16}{speedup:>18}{over_stock:>10}{peak:>10}{predicted:>11}")


# ---- Timing the optimizers and the host ----


def time_optimizers(source: Transformer, rank: int, step_seconds: float, rounds: int) -> dict[str, Figures]:
    """Time the optimizers' steps alone, beside the `step_seconds` of a whole step with the same adapter."""
    print(f"\n{'the optimizer alone':33}{'s/step':>8}{'of a whole step':>18}")
    results = {}
    for name, times in time_interleaved(optimizer_steps(source, rank), source.device, rounds).items():
        seconds = statistics.median(times)
        share = seconds / step_seconds
        results[f"optimizer, {name}"] = {"seconds": seconds, "share": share}
        print(f"{name:33}{seconds:8.4f}{share:18.1%}")
    return results


def time_the_host(rounds: int) -> dict[str, Figures]:
    """Time steps whose tensors are so small that only Python's work is left. No GPU's step can be faster than that."""
    from diffusers import CogVideoXTransformer3DModel

    base = published_base(
        "5b",
        num_layers=HOST_BLOCKS,
        num_attention_heads=1,
        attention_head_dim=16,
        time_embed_dim=8,
        text_embed_dim=8,
        max_text_seq_length=2,
    )
    shape = Shape(1, 16, 16)
    rank = 2
    source = CogVideoXTransformer3DModel(**base.transformer)

    models = {REFERENCE: stock_model(source, rank, checkpointing=True, compiled=False)}
    for mode in MODES:
        models[f"ours, {mode}"] = our_model(source, rank, [mode] * HOST_BLOCKS, compiled=False)
    steps = {}
    for name, (model, optimizer) in models.items():
        steps[name] = make_step(base, shape, torch.float32, model, optimizer, stock=name == REFERENCE)
    for name, step in optimizer_steps(source, rank).items():
        steps[f"{name} alone"] = step

    title = f"on the host, {HOST_BLOCKS} tiny blocks"
    print(f"\n{title:33}{'s/step':>8}{'of checkpointing':>18}")
    times = time_interleaved(steps, source.device, rounds)
    results = {}
    for name in steps:
        seconds = statistics.median(times[name])
        share = median_ratio(times[name], times[REFERENCE])
        results[f"host, {name}"] = {"seconds": seconds, "share": share}
        print(f"{name:33}{seconds:8.3f}{share:18.2f}")
    return results


def optimizer_steps(source: Transformer, rank: int) -> dict[str, Step]:
    """Return each optimizer's step for the recommended adapter, which has 12 matrices in a block."""
    modes = ["none"] * len(source.transformer_blocks)
    model, _ = our_model(source, rank, modes, compiled=False, targets=BLOCK_TARGETS)
    for p in named_trainable(model).values():
        p.grad = torch.randn_like(p)
    return {name: make_optimizer(name, model, lr=1e-4).step for name in ("adamw", "muon")}


def time_interleaved(steps: dict[str, Step], device: torch.device, rounds: int) -> dict[str, list[float]]:
    """Time each step once in every round, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(1 + rounds):
        for name, step in steps.items():
            times[name].append(best_seconds(step, device, tries=1))
    return {name: seconds[1:] for name, seconds in times.items()}


if __name__ == "__main__":
    run_script(main)
