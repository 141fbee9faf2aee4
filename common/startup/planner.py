"""Choose the least work that fits the memory budget, and say which flags would help when nothing does."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import torch

from ..checkpointing import atomic_file
from ..device import GIB, free_memory_gib
from ..engine.memory_trace import Job, Trace, trace_step, trace_vae, vae_size
from ..engine.recompute import MODES
from ..model.cogvideox import Base, Shape, count_tokens
from ..system.errors import RunError, UserError
from ..system.parallel import gather, local_world_size, rank, say, warn
from .settings import compute_dtype, rank_count, training_shapes

USABLE = 0.94  # of the budget; the rest is for fragmentation and the kernels' workspaces
_DRY_RUN_BUDGET = 22.5  # a 24 GB card, when there is neither a budget nor a GPU to ask
_SMALLER_TILES = ((144, 200), (96, 120))  # their overlaps are whole latents, as the VAE's blending needs


@dataclass(frozen=True)
class Plan:
    job: Job
    modes: list[str]  # one per block
    trace: Trace
    budget: float  # GiB
    decode_tile: tuple[int, int] | None  # for samples; None decodes whole frames
    sample_peak: int  # bytes; 0 when it was not counted

    @property
    def peak(self) -> int:
        return max(self.trace.peak, self.sample_peak)


def memory_budget(args: Namespace, device: torch.device) -> float:
    """GiB for each rank. They all take the smallest, so that they make the same plan."""
    free = free_memory_gib(device) / (local_world_size() if device.type == "cpu" else 1)
    return args.memory_budget or min(gather(free))


def choose_modes(base: Base, job: Job, budget: float) -> tuple[list[str], Trace]:
    """The first rung of the ladder that fits, or else its last.

    The ladder moves one block at a time to the next mode. Selective recompute frees a dozen tensors for about the
    work that full recompute then spends on one, so every block takes a step before any takes the next.
    """
    blocks = base.transformer["num_layers"]
    span = max(blocks - 1, 1)  # the last block's activations are needed at once, so recomputing it saves nothing

    def rung(index: int) -> list[str]:
        level, moved = divmod(index, span)
        return [MODES[level + (i < moved)] if i < span else "none" for i in range(blocks)]

    def excess(index: int) -> float:
        return trace_step(base, job, rung(index)).peak - USABLE * budget * GIB

    low, high = next(
        ((low, high) for low, high in pairwise([-1, *range(0, 4 * span, span)]) if excess(high) <= 0),
        (3 * span - 1, 3 * span),
    )
    while high - low > 1:  # the peak is nearly linear between corners, so interpolation needs few traces
        guess = low + int((high - low) * excess(low) / (excess(low) - excess(high)))
        guess = min(max(guess, low + 1), high - 1)
        low, high = (low, guess) if excess(guess) <= 0 else (guess, high)
    return rung(high), trace_step(base, job, rung(high))


def make_plan(args: Namespace, base: Base, shapes: Collection[Shape], budget: float, count_samples: bool) -> Plan:
    """The plan for the largest of `shapes`. It may not fit: see `check_plan`."""
    ranks = rank_count(args)
    job = Job(
        max(sorted(shapes), key=lambda shape: count_tokens(base, shape)),
        compute_dtype(args),
        batch_size=args.train_batch_size,
        rank=args.rank,
        targets=tuple(args.target_modules),
        optimizer=args.optimizer,
        ema=args.use_ema,
        accumulates=args.gradient_accumulation_steps > 1,
        base_precision=args.base_precision,
        blocks_to_swap=args.blocks_to_swap,
        optimizer_on_host=args.use_cpu_offload_optimizer,
        ddp=not args.sharded and ranks > 1,
        shards=ranks // args.dp_replicate if args.sharded else None,
        shards_on_host=args.cpu_offload,
        context_parallel=args.context_parallel,
    )
    if args.recompute == "auto" and not args.offload_activations:
        modes, trace = choose_modes(base, job, budget)
    else:
        modes = ["offload" if args.offload_activations else args.recompute] * base.transformer["num_layers"]
        trace = trace_step(base, job, modes)

    tile, sample_peak = _vae_tile(base, args.enable_tiling), 0
    if args.validation_prompt and count_samples:
        sample = replace(job, shape=training_shapes(args)[0], batch_size=1 + (args.guidance_scale > 1))
        for tile in (_vae_tile(base, args.enable_tiling), *_SMALLER_TILES):
            sample_peak = trace.resident + trace_vae(base, sample.shape, job.dtype, tile, decode=True)
            if _fits(sample_peak, budget):
                break
        sample_peak = max(sample_peak, trace_step(base, sample, modes, training=False).peak + vae_size(base, job.dtype))
    return Plan(job, modes, trace, budget, tile, sample_peak)


def check_plan(args: Namespace, base: Base, plan: Plan) -> None:
    if _fits(plan.peak, plan.budget):
        return
    what = "the step" if plan.peak == plan.trace.peak else "sampling for --validation_prompt"
    message = (
        f"{what} needs {plan.peak / GIB:.3g} GiB, and with the safety margin that is over the budget of "
        f"{plan.budget:.3g} GiB. {_advice(args, base, plan.job, plan.budget)}"
    )
    if args.memory_budget or (args.recompute == "auto" and not args.dry_run):
        raise UserError(message)
    warn(message)  # no budget was given, and the mode was asked for or the card is only assumed


@contextmanager
def advice_on_out_of_memory(args: Namespace, base: Base, plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        smaller = 0.9 * min(plan.budget, plan.peak / GIB / USABLE)
        raise RunError(
            f"out of memory, though {plan.peak / GIB:.3g} GiB was planned (is another program using the card?). "
            f"Aim for --memory_budget {smaller:.3g}. {_advice(args, base, plan.job, smaller)} "
            "Checkpoints are whole: go on with --resume_from_checkpoint latest"
        ) from error


def text_encoder_fits(base: Base, dtype: torch.dtype, budget: float) -> bool:
    from transformers import T5Config, T5EncoderModel

    with torch.device("meta"):
        encoder = T5EncoderModel(T5Config.from_pretrained(base.folder / "text_encoder"))
    # In fp16, transformers keeps T5's output projections in fp32.
    sizes = (
        p.numel() * (4 if dtype == torch.float16 and ".wo." in n else dtype.itemsize)
        for n, p in encoder.named_parameters()
    )
    return _fits(sum(sizes), budget)


def check_vae_fits(base: Base, shapes: Collection[Shape], dtype: torch.dtype, tiling: bool, budget: float) -> None:
    peak = max(trace_vae(base, shape, dtype, _vae_tile(base, tiling), decode=False) for shape in shapes)
    if not _fits(peak, budget):
        mend = "run --cache_only with a larger budget" if tiling else "pass --enable_tiling"
        raise UserError(f"encoding needs {peak / GIB:.3g} GiB, which is over the budget of {budget:.3g} GiB: {mend}")


def describe_modes(plan: Plan) -> str:
    text = ", ".join(f"{count} {mode}" for mode, count in Counter(plan.modes).items())
    return text + (f"; needs {plan.trace.host / GIB:.3g} GiB of host memory" if plan.trace.host else "")


def dry_run(args: Namespace, base: Base) -> None:
    """Print the plan for a CUDA card, and write plan.json."""
    card = free_memory_gib(torch.device("cuda", 0)) if torch.cuda.is_available() else _DRY_RUN_BUDGET
    plan = make_plan(args, base, training_shapes(args), args.memory_budget or card, count_samples=True)
    job, trace, per_step = plan.job, plan.trace, args.gradient_accumulation_steps
    sizes = {name: getattr(trace, name) for name in ("weights", "optimizer", "ema", "buffers", "activations")}
    sizes |= {"sampling": plan.sample_peak, "peak": plan.peak, "host": trace.host}
    figures = {f"{name}_gib": size / GIB for name, size in sizes.items()}
    figures |= {"budget_gib": plan.budget, "tflop_per_step": trace.flop * per_step / 1e12}
    figures |= {"traffic_gb_per_step": trace.traffic * per_step / 1e9}
    choices = {
        "fits": _fits(plan.peak, plan.budget),
        "model": base.kind,
        "shape": str(job.shape),
        "tokens": count_tokens(base, job.shape),
        "ranks": rank_count(args),
        "mixed_precision": args.mixed_precision,
        "base_precision": job.base_precision,
        "blocks_to_swap": job.blocks_to_swap,
        "offload_activations": "offload" in plan.modes,
        "recompute": plan.modes,
    }
    if rank() == 0:
        with atomic_file(Path(args.output_dir) / "plan.json") as partial:
            partial.write_text(json.dumps(figures | choices, indent=1))
    say(f"{base.kind} at {job.shape}, {job.dtype}, on {rank_count(args)} x CUDA. Counted, per rank:")
    for name, value in figures.items():
        if value:
            say(f"  {name:22}{value:10,.2f}")
    say(f"  blocks: {describe_modes(plan)}")
    check_plan(args, base, plan)


def _fits(size: int, budget: float) -> bool:
    return size <= USABLE * budget * GIB


def _vae_tile(base: Base, tiling: bool) -> tuple[int, int] | None:
    return (base.vae["sample_height"] // 2, base.vae["sample_width"] // 2) if tiling else None


def _advice(args: Namespace, base: Base, job: Job, budget: float) -> str:
    """Trace each remedy at the leanest recompute, and name those that fit."""
    blocks = base.transformer["num_layers"]

    def peak(candidate: Job) -> int:
        return trace_step(base, candidate, ["offload"] * blocks).peak

    if _fits(peak(job), budget):
        if args.recompute != "auto":
            return "The step fits with --recompute auto."
        return "The step itself fits" + (
            ": drop --validation_prompt, or make the first shape smaller." if args.validation_prompt else "."
        )
    remedies: dict[str, dict[str, object]] = {}
    if job.batch_size > 1:
        accumulate = job.batch_size * args.gradient_accumulation_steps
        remedies[f"--train_batch_size 1 --gradient_accumulation_steps {accumulate}"] = {
            "batch_size": 1,
            "accumulates": True,
        }
    if job.shards:
        remedies["--cpu_offload"] = {"shards_on_host": True}
        remedies["--optimizer adamw-ao-8bit"] = {"optimizer": "adamw-ao-8bit"}
        if rank_count(args) % (wider := 2 * job.context_parallel) == 0:
            remedies[f"--context_parallel {wider}"] = {"context_parallel": wider}
    else:
        remedies |= {f"--base_precision {name}": {"base_precision": name} for name in ("fp8", "nf4")}
        everything = replace(job, blocks_to_swap=blocks)
        per_block = (peak(job) - peak(everything)) / max(blocks - job.blocks_to_swap, 1)
        swaps = min(blocks, job.blocks_to_swap + 1 + int((peak(job) - USABLE * budget * GIB) / max(per_block, 1)))
        remedies[f"--blocks_to_swap {swaps}"] = {"blocks_to_swap": swaps}
        remedies["--use_8bit_adam"] = {"optimizer": "adamw-bnb-8bit"}
    auto = "" if args.recompute == "auto" else " (with --recompute auto)"
    if fitting := [flags for flags, change in remedies.items() if _fits(peak(replace(job, **change)), budget)]:  # type: ignore[arg-type]
        return f"Each of these would fit{auto}: {'; '.join(fitting)}."
    remedies.pop("--base_precision fp8", None)
    least = peak(replace(job, **{key: value for change in remedies.values() for key, value in change.items()}))  # type: ignore[arg-type]
    if _fits(least, budget):
        return f"These together would fit{auto}: {' '.join(remedies)}."
    return f"Even {' '.join(remedies)} needs {least / GIB:.3g} GiB: lower --height, --width or --max_num_frames."
