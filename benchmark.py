"""Time this project's LoRA step beside the stock one, interleaved in one run. Needs no weights.

python benchmark.py                 # a small shape that suits a CPU
python benchmark.py --model 5b      # a published architecture at full size, on a GPU
"""

import argparse
import json
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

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
from trainer.engine.precision import MATMULS, pack_blocks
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
from trainer.model.loading import base_from_configs, load_transformer, release_memory
from trainer.model.lora import BLOCK_TARGETS, DEFAULT_TARGETS, add_lora, initial_lora
from trainer.model.subsets import draw_frames, keep_frames, subset_shape, takes_subsets, usual_count
from trainer.plan.arithmetic import Job, count_step
from trainer.plan.search import Budget, choose_modes
from trainer.plan.sizes import size_of
from trainer.settings.parser import number, parse_shape

REFERENCE, UNCHECKPOINTED = "stock, checkpointing", "stock"
# name: (recompute, compiled)
STOCK = {REFERENCE: ("full", False), UNCHECKPOINTED: ("none", False), "stock, checkpointing, compiled": ("full", True)}
OURS = {f"ours, {mode}": (mode, False) for mode in ("full", "selective", "auto")}
OURS["ours, auto, compiled"] = ("auto", True)
HOST_BLOCKS = 42  # as in 5b
_FEED_FORWARD, _SUBSET = "ours, auto, feed-forward too", "lossy, about half the frames"


class Variant(NamedTuple):
    mode: str
    compiled: bool = False
    matmul: str = "native"
    swaps: bool = False  # every block's frozen weights
    ahead: bool = True  # copies, on a GPU


def variants(args: argparse.Namespace, on_cuda: bool) -> dict[str, Variant]:
    found = {name: Variant(*how) for name, how in (STOCK | OURS).items()}
    found["ours, selective_offload"] = Variant("selective_offload")
    found[_FEED_FORWARD] = Variant("auto")
    if args.offload:
        found["ours, offload"] = Variant("offload")
        found["ours, full, swapped"] = Variant("full", swaps=True)
    if args.offload and on_cuda:
        found["ours, selective_offload, in turn"] = Variant("selective_offload", ahead=False)
        found["ours, full, swapped, in turn"] = Variant("full", swaps=True, ahead=False)
    for matmul in args.matmuls:
        found[f"lossy, {matmul}"] = Variant("auto", matmul=matmul)
        found[f"lossy, {matmul}, compiled"] = Variant("auto", compiled=True, matmul=matmul)
    found[_SUBSET] = Variant("auto")
    return {name: variant for name, variant in found.items() if args.compile or not variant.compiled}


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


def share_weights(source: Any) -> Any:
    """A second model over the same frozen tensors, so that every variant fits on the GPU at once."""
    with torch.device("meta"):
        model = type(source).from_config(source.config)
    model.load_state_dict(source.state_dict(), assign=True)
    for name, buffer in source.patch_embed.named_buffers():
        setattr(model.patch_embed, name, buffer)
    return model.requires_grad_(False).train()


def stock_model(source: Any, rank: int, checkpointing: bool, compiled: bool) -> tuple[Any, torch.optim.Optimizer]:
    """diffusers' transformer with peft's adapter and torch's AdamW, each as it comes."""
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    model = share_weights(source)
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(DEFAULT_TARGETS)))
    cast_training_params(model)
    if checkpointing:
        model.enable_gradient_checkpointing()
    for block in model.transformer_blocks if compiled else ():
        block.compile()
    return model, torch.optim.AdamW(named_trainable(model).values(), lr=1e-4)


def our_model(
    source: Any,
    rank: int,
    modes: list[str],
    compiled: bool,
    blocks_to_swap: int = 0,
    matmul: str = "native",
    targets: Sequence[str] = DEFAULT_TARGETS,
) -> tuple[Any, torch.optim.Optimizer]:
    model = share_weights(source)
    add_lora(model, rank, rank, targets)
    model.load_state_dict(initial_lora(named_trainable(model), seed=0), strict=False)
    pack_blocks(model, "native", blocks_to_swap, source.device, matmul=matmul)
    tune_blocks(model, modes, compiled)
    return model, make_optimizer("adamw", model, lr=1e-4)


def random_batch(base: Base, shape: Shape, size: int = 1) -> Batch:
    """A batch of the right sizes with no data behind it."""
    latents = torch.randn(size, *latent_shape(base, shape))
    text = torch.randn(size, base.text_tokens, base.transformer["text_embed_dim"])
    image = torch.randn_like(latents[:, :1]) if base.takes_image else None
    noise, timesteps = torch.randn_like(latents), torch.randint(len(base.alphas_cumprod), (size,))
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
) -> Callable[[], None]:
    batch, device = random_batch(base, shape), model.proj_out.weight.device
    if frames:
        batch = batch.replace(extras={KEPT_FRAMES: draw_frames(base, shape, frames, torch.Generator())[None]})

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
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    return max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def main(argv: list[str] | None = None) -> dict[str, dict[str, float]]:
    args = parse_args(argv)
    from diffusers import CogVideoXTransformer3DModel

    small, device = args.model == "small", best_device()
    configs = published_configs("5b" if small else args.model)
    configs["transformer"] |= {"num_layers": 4, "num_attention_heads": 4} if small else {}
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])
    shape = args.shape or (Shape(17, 224, 336) if small else base.native_shape)
    check_shape(base, shape)
    rank, rounds = args.rank or (8 if small else 64), args.rounds or (15 if small else 5)
    dtype = base.native_dtype if device.type == "cuda" else torch.float32
    chosen, blocks = variants(args, device.type == "cuda"), base.transformer["num_layers"]
    if not takes_subsets(base):
        del chosen[_SUBSET]
    # The other variants' adapters and optimizer states wait on the GPU too: four fp32 copies of 8 matrices a block.
    # The feed-forward layers' are 1.25 times as large.
    width = base.transformer["num_attention_heads"] * base.transformer["attention_head_dim"]
    waiting = (len(chosen) + 0.25) * base.transformer["num_layers"] * 8 * rank * width * 16 / GIB
    budget = args.memory_budget or free_memory_gib(device) - (0 if args.one_at_a_time else waiting)
    with device:  # made in its own type, since 5b in fp32 would not fit a 24 GB GPU
        torch.set_default_dtype(dtype)
        source = CogVideoXTransformer3DModel(**base.transformer).to(dtype)
        torch.set_default_dtype(torch.float32)
    release_memory()
    frozen = sum(t.nbytes for t in [*source.parameters(), *source.buffers()])

    tokens, head_dim = count_tokens(base, shape), base.transformer["attention_head_dim"]
    print(f"{args.model} at {shape} ({tokens:,} tokens), rank {rank}, {dtype}, on {describe_device(device)}")

    def as_in_training(name: str) -> AbstractContextManager[object]:
        return nullcontext() if name in STOCK else fastest_attention(device, dtype, head_dim, tokens)

    steps, results = {}, {}
    times: dict[str, list[float]] = {}
    for name, variant in chosen.items():
        result, stock, ahead = {}, name in STOCK, variant.ahead and device.type == "cuda"
        targets = BLOCK_TARGETS if name == _FEED_FORWARD else DEFAULT_TARGETS
        frames = usual_count(base, shape) if name == _SUBSET else None
        if stock:
            model, optimizer = stock_model(source, rank, variant.mode == "full", variant.compiled)
        else:
            job = lora_job(base, subset_shape(base, shape, frames) if frames else shape, dtype, rank, targets)
            job = replace(job, blocks_to_swap=blocks * variant.swaps, matmul=variant.matmul, copies_ahead=ahead)
            modes = [variant.mode] * blocks
            if variant.mode == "auto":
                modes = choose_modes(job, Budget(budget, on_cuda=device.type == "cuda"))
                print(f"{name}: {', '.join(f'{count} {mode}' for mode, count in Counter(modes).items())}")
            cost = count_step(job, modes)
            if cost.host > free_memory_gib(torch.device("cpu")) * GIB / 2:
                print(f"{name}: needs too much CPU RAM")
                continue
            model, optimizer = our_model(source, rank, modes, variant.compiled, job.blocks_to_swap, job.matmul, targets)
            # The weights that it swaps are on the device all the same, for the other variants.
            swapped = sum(t.nbytes for m in model.modules() if getattr(m, "is_swapped", False) for t in m.packed)
            result["predicted_gib"] = (cost.peak + swapped) / GIB
        step = make_step(base, shape, dtype, model, optimizer, stock, frames)
        try:
            with as_in_training(name), copies_ahead(ahead):
                step()  # compiles, and makes the optimizer's state
                state = [t for state in optimizer.state.values() for t in state.values()]
                held = frozen + sum(t.nbytes for t in [*named_trainable(model).values(), *state])
                result["peak_gib"] = (held + measure_peak(step, device)) / GIB
                if args.one_at_a_time:
                    times[name] = [best_seconds(step, device, tries=1) for _ in range(rounds)]
                else:
                    steps[name] = step
            results[name] = result
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory")
        except RuntimeError as error:
            if variant.matmul == "native" and not isinstance(error, RunError):
                raise
            print(f"{name}: does not run here ({str(error).splitlines()[0]})")
        state = []
        del model, optimizer, step
        release_memory()

    times |= {name: [] for name in steps}
    with progress("timing", rounds) as bar:
        for _ in range(rounds):  # interleaved, so that drift in the machine's speed falls on all alike
            for name in [name for name in steps if name in times]:
                try:
                    with as_in_training(name), copies_ahead(chosen[name].ahead and device.type == "cuda"):
                        if chosen[name].swaps:
                            steps[name]()  # from which it learns the order of the weights
                        times[name].append(best_seconds(steps[name], device, tries=1))
                except torch.OutOfMemoryError:  # beside the optimizers of the variants that came after it
                    print(f"{name}: out of memory")
                    del times[name], results[name]
            bar.update()
    report(times, results)
    steps.clear()
    release_memory()
    results |= time_optimizers(source, rank, results.get(_FEED_FORWARD, {}).get("seconds"), rounds)
    results |= time_the_host(rounds)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))
    return results


def optimizer_steps(source: Any, rank: int) -> dict[str, Callable[[], object]]:
    """Make each optimizer's step for the recommended adapter, which has 12 matrices in a block."""
    model = our_model(source, rank, ["none"] * len(source.transformer_blocks), False, targets=BLOCK_TARGETS)[0]
    for p in named_trainable(model).values():
        p.grad = torch.randn_like(p)
    return {name: make_optimizer(name, model, lr=1e-4).step for name in ("adamw", "muon")}


def interleaved(steps: dict[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, list[float]]:
    """Time each step once in every round, after a round to warm up."""
    found = [{name: best_seconds(step, device, tries=1) for name, step in steps.items()} for _ in range(rounds + 1)]
    return {name: [times[name] for times in found[1:]] for name in steps}


def time_optimizers(source: Any, rank: int, step_seconds: float | None, rounds: int) -> dict[str, dict[str, float]]:
    """Time the optimizers' steps alone, beside a whole step with the same adapter."""
    if not step_seconds:
        return {}
    print(f"\n{'the optimizer alone':33}{'s/step':>8}{'of a whole step':>18}")
    results = {}
    for name, times in interleaved(optimizer_steps(source, rank), source.device, rounds).items():
        seconds = statistics.median(times)
        results[f"optimizer, {name}"] = {"seconds": seconds, "share": seconds / step_seconds}
        print(f"{name:33}{seconds:8.4f}{seconds / step_seconds:18.1%}")
    return results


def time_the_host(rounds: int) -> dict[str, dict[str, float]]:
    """Time steps whose tensors are so small that only Python's work is left. No GPU's step can be faster than that."""
    from diffusers import CogVideoXTransformer3DModel

    configs, shape = published_configs("5b"), Shape(1, 16, 16)
    configs["transformer"] |= {"num_layers": HOST_BLOCKS, "num_attention_heads": 1, "attention_head_dim": 16}
    configs["transformer"] |= {"time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": 2}
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])
    source = CogVideoXTransformer3DModel(**base.transformer)
    models = {REFERENCE: stock_model(source, 2, checkpointing=True, compiled=False)}
    models |= {f"ours, {mode}": our_model(source, 2, [mode] * HOST_BLOCKS, compiled=False) for mode in MODES}
    steps = {name: make_step(base, shape, torch.float32, *pair, name == REFERENCE) for name, pair in models.items()}
    alone = {f"{name} alone": step for name, step in optimizer_steps(source, 2).items()}

    print(f"\n{f'on the host, {HOST_BLOCKS} tiny blocks':33}{'s/step':>8}{'of checkpointing':>18}")
    times, results = interleaved(steps | alone, source.device, rounds), {}
    for name, own in times.items():
        share = statistics.median(ours / theirs for ours, theirs in zip(own, times[REFERENCE]))
        results[f"host, {name}"] = {"seconds": statistics.median(own), "share": share}
        print(f"{name:33}{statistics.median(own):8.3f}{share:18.2f}")
    return results


def report(times: dict[str, list[float]], results: dict[str, dict[str, float]]) -> None:
    """Add each variant's median time and speed-ups to `results`, and print them."""
    print(f"{'':33}{'s/step':>8}{'range':>16}{'vs checkpointing':>18}{'vs stock':>10}{'peak GiB':>10}{'predicted':>11}")
    for name, result in results.items():
        result |= {"seconds": statistics.median(times[name]), "fastest": min(times[name]), "slowest": max(times[name])}
        for key, other in (("speedup", REFERENCE), ("speedup_uncheckpointed", UNCHECKPOINTED)):
            if other in times:
                result[key] = statistics.median(theirs / ours for theirs, ours in zip(times[other], times[name]))
        cells = [
            f"{result[key]:{width - len(unit)}.{digits}f}{unit}" if key in result else " " * width
            for key, width, digits, unit in (
                ("speedup", 18, 2, "x"),
                ("speedup_uncheckpointed", 10, 2, "x"),
                ("peak_gib", 10, 3, ""),
                ("predicted_gib", 11, 3, ""),
            )
        ]
        spread = f"{result['fastest']:.3f}-{result['slowest']:.3f}"
        print(f"{name:33}{result['seconds']:8.3f}{spread:>16}{''.join(cells)}")


if __name__ == "__main__":
    run_script(main)
