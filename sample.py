"""Generate videos with the stock pipeline: a base model, with an adapter or fine-tuned weights if you have them.

    python sample.py --lora cogvideox-lora --prompt "a cat"
    python sample.py --lora cogvideox-lora --prompt_file prompts.txt --seed 1 2 3 --output videos
    python sample.py --lora my-character my-style --lora_scale 1 0.6 --prompt "a cat"
    python sample.py --compare cogvideox-lora --lora_scale 0.7 1 --prompt "a cat" "a dog"

A run's folder names its own base model. The size, the fps and the I2V image scale default to those of training.
Under torchrun, the ranks share the videos. The same command makes only those of a folder that are still missing.
"""

import argparse
import itertools
import math
import signal
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.checkpointing import Adapter, move, weight_files
from common.device import best_device
from trainer.console import run_script, warn
from trainer.data.cache import file_digest, make_key
from trainer.data.encoding import tokenize
from trainer.distributed import rank, world_size
from trainer.engine.attention import fastest_attention
from trainer.engine.offload import check_pinning, copies_ahead
from trainer.engine.precision import PRECISIONS, place_model
from trainer.engine.recompute import tune_blocks
from trainer.errors import RunError, UserError, first_few
from trainer.files.text import read_lines
from trainer.files.video import read_tags
from trainer.library_types import Transformer
from trainer.model.cogvideox import CONTROL, LAST_IMAGE, Base, Shape, accept_control, count_tokens
from trainer.model.exports import load_extra_weights
from trainer.model.finding import check_task, open_base
from trainer.model.loading import (
    fetch_weights,
    load_text_encoder,
    load_tokenizer,
    load_transformer,
    load_vae,
    release_memory,
)
from trainer.model.lora import add_lora
from trainer.model.stacking import joint_extras
from trainer.plan.advice import plan_sampling_only
from trainer.plan.arithmetic import Job, count_denoising, pinned_for_step
from trainer.plan.search import Budget, SamplePlan, find_budget, plan_samples, text_encoder_fits
from trainer.plan.sizes import size_of
from trainer.sampling.cells import (
    Cell,
    cell_applied,
    check_inputs,
    check_sampled_weights,
    covering_adapter,
    extras_beside,
    is_several,
    sample_grids,
    stack_digest,
    warn_of_trigger,
)
from trainer.sampling.outputs import (
    Output,
    cell_size,
    check_grid_size,
    labelled,
    list_outputs,
    time_estimator,
    video_grid,
)
from trainer.sampling.sampler import (
    Sampler,
    VideoRequest,
    decode,
    denoise,
    encode_inputs,
    sampling_flags,
    trained_shape,
    video_shape,
    with_inputs,
    write_sample,
)
from trainer.settings.base_model import ModelSource, find_base_model
from trainer.settings.checks import raise_conflicts, swap_conflicts
from trainer.settings.derived import DTYPES, SAMPLER_FLAGS
from trainer.settings.hardware import (
    announce_device,
    find_gpu_problem,
    lacks_bf16,
    refuse_old_gpu,
    refuse_the_cpu_by_accident,
)
from trainer.settings.parser import Parser
from trainer.settings.values import number
from trainer.settings.warnings import warn_if_file

_CACHE = Path(".cache/cogtune")
_SET_BY_EXPORTS = ("num_inference_steps", "guidance_scale")  # a distilled adapter brings its own


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, count = parser.add_argument, number(int, 1)
    add("--pretrained_model_name_or_path", metavar="MODEL", help="the base: a Hub name or a folder (the run's own)")
    add("--revision", help="branch, tag or commit of a Hub model")
    add("--variant", help="variant of the weight files, such as fp16")
    add("--cache_dir", path=True, help="where Hub downloads go")
    add(
        "--lora",
        path=True,
        single=True,
        nargs="+",
        default=[],
        help="adapters to stack, in any format: files, runs' folders or URLs",
    )
    add("--lora_scale", type=number(float), nargs="+", default=[1.0], help="their strengths (1, as trained)")
    add(
        "--compare",
        path=True,
        single=True,
        nargs="*",
        metavar="LORA",
        help="a grid of these, or of a run's checkpoints, at each strength",
    )
    add("--transformer", single=True, type=Path, help="fine-tuned weights: a run's folder, or the transformer/ in it")
    add("--prompt", single=True, nargs="+", default=[], help="one text or several, each in quotes")
    add("--prompt_file", type=Path, metavar="FILE", help="more prompts, one on each line")
    add("--negative_prompt", default="", help="what guidance steers away from")
    add("--image", single=True, type=Path, nargs="+", default=[None], help="I2V: the first frame, or several")
    add("--last_image", type=Path, help="I2V, for weights trained with --last_frame: the last frame")
    add(
        "--control",
        single=True,
        type=Path,
        help="the video to follow, for weights trained with --controls or a control model",
    )
    add("--image_latent_scale", type=number(float, above=0), help="I2V: factor on the encoded image")
    add("--output", type=Path, help="the mp4 to write, or a folder for several (sample.mp4; an earlier one is kept)")
    add("--num_frames", "--max_num_frames", type=count, help="frames to make, 8k+1")
    add("--height", type=count, help="a multiple of 16")
    add("--width", type=count, help="a multiple of 16")
    add("--fps", type=number(float, 0.01, 1000), help="frames per second of the mp4")
    add("--seed", type=number(int, 0), nargs="+", default=[0], help="of the noise, or several (0)")
    add("--num_inference_steps", type=number(int, 1, 1000), default=50, help="denoising steps (50, or as distilled)")
    add("--guidance_scale", type=number(float, 0), default=6.0, help="classifier-free guidance (6, or as distilled)")
    add("--use_dynamic_cfg", action="store_true", help="the pipeline's cosine schedule of guidance")
    add("--mixed_precision", choices=("no", "fp16", "bf16"), help="the compute type (the checkpoint's on a GPU)")
    add("--memory_budget", type=number(float, above=0), metavar="GIB", help="GPU memory (what is free)")
    add("--host_memory_budget", type=number(float, above=0), metavar="GIB", help="CPU RAM for swapped blocks")
    add("--base_precision", choices=PRECISIONS, default="native", help="quantise the blocks' weights; lossy")
    add("--blocks_to_swap", type=number(int, 0), help="blocks whose weights stay in CPU RAM (as few as fit)")
    add("--compile", action="store_true", help="torch.compile each block, which pays off over several videos")
    add("--dry_run", action="store_true", help="plan the memory for a CUDA GPU, from the configs alone, and stop")
    unset = argparse.Namespace(**dict.fromkeys(_SET_BY_EXPORTS))  # argparse leaves these None unless they are given
    args = parser.parse_args(argv, unset)
    args.output_is_usual, args.output = not args.output, args.output or Path("sample.mp4")
    args.usual = {name: parser.get_default(name) for name in _SET_BY_EXPORTS if getattr(args, name) is None}
    vars(args).update(args.usual)
    args.prompt += filter(None, read_lines(args.prompt_file) if args.prompt_file else ())
    if not args.prompt:
        parser.error("give a --prompt, or a --prompt_file that has one")
    weights = [*args.lora, *(args.compare or ()), *filter(None, [args.transformer])]
    vars(args).update(find_base_model(ModelSource.from_flags(vars(args)), weights)._asdict())
    return args


def find_transformer(folder: Path, base: Base, has_control: bool = False) -> Path:
    """Find the fine-tuned transformer in a folder, and check that it suits the base model."""
    folder = folder / "transformer" if (folder / "transformer").is_dir() else folder
    if not (folder / "config.json").is_file():
        raise UserError(
            f"--transformer: {folder} has no config.json; give a full fine-tune, or what export.py makes of one"
        )
    from diffusers import CogVideoXTransformer3DModel

    config = CogVideoXTransformer3DModel.load_config(folder)
    if has_control and config.get("in_channels") == 2 * base.vae["latent_channels"]:
        config["in_channels"] = base.transformer["in_channels"]
    for key in ("in_channels", "out_channels", "patch_size_t", "use_rotary_positional_embeddings", "text_embed_dim"):
        if config.get(key) != base.transformer[key]:
            raise UserError(
                f"--transformer: {folder} has another {key} than {base.kind}, so sample.py cannot run it. "
                "If it was trained with --controls, pass --control. "
                f"If a changed script trained it, sample with that: {sampling_flags('RUN')}, "
                "where RUN is the run's folder"
            )
    return folder


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    gpu_problem, args, device = find_gpu_problem(), parse_args(argv), best_device()
    announce_device(gpu_problem)
    refuse_old_gpu()
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, cache_dir=args.cache_dir)
    check_task(base)
    warn_if_file("--prompt", args.prompt)
    if len(args.prompt) > 2 and not args.prompt_file and all(len(prompt.split()) == 1 for prompt in args.prompt):
        warn("each word after --prompt is a prompt of its own: if they are one text, put quotes around it")

    grids = sample_grids(args, _CACHE / "downloads")
    cells = [cell for grid in grids for row in grid for cell in row]
    prompts = list(dict.fromkeys(cell.prompt for cell in cells))
    tuned = find_transformer(args.transformer, base, bool(args.control)) if args.transformer else None
    trained = check_sampled_weights(args, base, tuned, cells)
    for name, usual in args.usual.items():
        with suppress(KeyError, ValueError):
            setattr(args, name, type(usual)(trained[name]))
            print(f"--{name} is {trained[name]}, as these weights were trained for")
    usual_shape, sizes = trained_shape(trained, base.native_shape), (args.num_frames, args.height, args.width)
    shapes = {image: video_shape(base, usual_shape, image, *sizes) for image in args.image}
    largest_shape, dtype = max(shapes.values(), key=math.prod), _choose_dtype(args, base, device)
    check_grid_size(grids[0], largest_shape)
    largest = covering_adapter(base, cells)
    budget = find_budget(device, args.memory_budget, args.host_memory_budget, args.dry_run)
    plan = _plan(args, base, largest_shape, dtype, largest, budget)
    if args.dry_run:
        return
    refuse_the_cpu_by_accident(gpu_problem, base)
    fps = args.fps or float(trained.get("fps", base.native_fps))
    inputs = []
    for image, shape in shapes.items():
        files = {"--image": image, "--control": args.control, "--last_image": args.last_image}
        inputs.append(with_inputs(VideoRequest(0, "", 0, shape), files, fps))
    outputs = list_outputs(args, grids, inputs)
    check_inputs(args, base, prompts, device, dtype)
    warn_of_trigger(trained, prompts)
    scale = args.image_latent_scale or float(trained.get("image_latent_scale", 0))
    facts = {output.path: _facts(args, base, output, tuned, fps, scale, dtype) for output in outputs}
    outputs = _still_to_make(args, outputs, facts)
    count = sum(len(output.cells) for output in outputs)
    if not count:
        return
    if count > 1:
        print(f"{_whose()}{count} videos of {args.num_inference_steps} steps each")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    check_pinning(device, pinned_for_step(plan.job, modes=()))
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir)

    # T5, the transformer and the VAE take turns on the GPU.
    encoder = load_text_encoder(base, device, dtype, streamed=not text_encoder_fits(base, dtype, budget))
    tokenizer, texts = load_tokenizer(base), {}
    for prompt in {args.negative_prompt, *(cell.prompt for output in outputs for cell in output.cells)}:
        texts[prompt] = encoder(tokenize(tokenizer, base, prompt).to(device))[0].cpu()
    del encoder
    release_memory()

    options = {name: getattr(args, name) for name in SAMPLER_FLAGS}
    sampler = Sampler(base, device, load_vae(base, torch.device("cpu"), dtype, tiling=True), plan, options, scale, fps)
    # Before the transformer takes its room. Outputs of one shape share these.
    given = {v.shape: encode_inputs(sampler, {CONTROL: v.control, LAST_IMAGE: v.last_image}) for v in inputs}
    model = _make_model(args, base, tuned, cells, largest)
    place_model(model, device, dtype, args.base_precision, plan.job.blocks_to_swap)
    tune_blocks(model, ["none"] * len(model.transformer_blocks), args.compile)
    head_dim, stack = base.transformer["attention_head_dim"], ExitStack()
    timer = time_estimator(count * args.num_inference_steps, device)

    # A video is decoded at once if that fits beside the transformer, and otherwise when the transformer is gone.
    decodes_at_once, places = budget.holds(count_denoising(plan.job).resident + plan.peak), itertools.count(1)
    waiting: list[tuple[Output, dict[Cell, torch.Tensor]]] = []
    not_finite: list[Path] = []

    def write_waiting() -> None:
        while waiting:
            output, latents = waiting.pop(0)
            if any(found.isfinite().all() for found in latents.values()):
                is_whole = len(latents) == len(output.cells)
                own = facts[output.path] | ({} if is_whole else {"key": None})
                _write(args, sampler, output, _decoded(args, sampler, output, latents), own)
            elif latents:
                not_finite.append(output.path)

    try:
        stack.enter_context(fastest_attention(device, dtype, head_dim, plan.job.tokens))
        stack.enter_context(copies_ahead(plan.job.copies_ahead))
        for output in outputs:
            latents = dict[Cell, torch.Tensor]()
            waiting.append((output, latents))
            for cell in output.cells:
                if count > 1:
                    about = ", ".join(filter(None, [cell.name, cell.prompt]))
                    print(f"{_whose()}video {next(places)} of {count}: {about}")
                if not all(path.exists() for path, _ in cell.stack.adapters):
                    warn(f"the adapter of {cell.name or output.path} is gone, as a live run's old checkpoints go")
                    continue
                video, both = output.video, (texts[cell.prompt], texts[args.negative_prompt])
                with cell_applied(base, model, cell, args.compare is not None):
                    latents[cell] = denoise(
                        sampler, model, video, both, given=given[video.shape], callback_on_step_end=timer
                    )
            if decodes_at_once and output is not outputs[-1]:
                write_waiting()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # which hold the transformer
        raise
    finally:  # so an error or Ctrl-C costs only the video that was being made
        stack.close()
        del model
        release_memory()
        write_waiting()
    if not_finite:
        advice = "try a lower --lora_scale or another --mixed_precision"
        raise RunError(f"the sample is not finite in {dtype}, so {first_few(not_finite)} is not written: {advice}")


def _plan(
    args: argparse.Namespace, base: Base, shape: Shape, dtype: torch.dtype, adapter: Adapter, budget: Budget
) -> SamplePlan:
    """Plan the memory for the frozen transformer with this adapter, and no optimizer."""
    raise_conflicts(swap_conflicts(args, base))
    model = load_transformer(replace(base, weightless=True))
    _add_adapter(model, adapter)
    job = Job(size_of(model), count_tokens(base, shape), dtype, optimizer="none", base_precision=args.base_precision)
    plan_for = partial(
        plan_samples, base, shape=shape, budget=budget, is_guided=args.guidance_scale > 1, frees_model=True
    )
    return plan_sampling_only(plan_for, job, budget, args.blocks_to_swap)


def _decoded(
    args: argparse.Namespace, sampler: Sampler, output: Output, latents: dict[Cell, torch.Tensor]
) -> torch.Tensor:
    """Decode one video, or a comparison's grid. A cell that could not be made stays black."""
    shape = output.video.shape
    if args.compare is None:
        return decode(sampler, latents[output.cells[0]], shape)
    size, videos = cell_size(len(output.grid), len(output.grid[0]), shape.height, shape.width), {}
    for cell in output.cells:
        if cell in latents:
            videos[cell] = labelled(decode(sampler, latents[cell], shape), [cell.name, cell.prompt], size)
        else:
            black = torch.zeros(shape.frames, 3, *size, dtype=torch.uint8)
            videos[cell] = labelled(black, [cell.name, "not made"], size)
    return video_grid([[videos[cell] for cell in row] for row in output.grid])


def _make_model(
    args: argparse.Namespace, base: Base, tuned: Path | None, cells: list[Cell], adapter: Adapter
) -> Transformer:
    """Load the transformer, with room for the adapter. In a comparison, extra weights come with each cell."""
    model = load_transformer(base, folder=tuned)
    if args.control:
        accept_control(model)
    for path in extras_beside(tuned):
        load_extra_weights(model, path)
    if args.compare is None:
        load_extra_weights(model, joint_extras(cells[0].stack))
    _add_adapter(model, adapter)
    return model.eval()


def _add_adapter(model: Transformer, adapter: Adapter) -> None:
    if adapter:
        rank = max(len(down) for down, _ in adapter.values())
        add_lora(model, rank, rank, list(adapter))


def _choose_dtype(args: argparse.Namespace, base: Base, device: torch.device) -> torch.dtype:
    if args.mixed_precision:
        return DTYPES[args.mixed_precision]
    if device.type == "cpu" and not args.dry_run:
        return torch.float32
    return torch.float16 if lacks_bf16() else base.native_dtype


def _facts(
    args: argparse.Namespace, base: Base, output: Output, tuned: Path | None, *settings: object
) -> dict[str, Any]:
    """Collect an mp4's tags, which name files without their folders. Its `key` stands for all that decides it."""
    model = args.pretrained_model_name_or_path
    is_local = Path(model).expanduser().is_dir()
    facts = {"negative_prompt": args.negative_prompt, "model": base.folder.resolve().name if is_local else model}
    for name in ("transformer", "control", "last_image"):
        facts[name] = getattr(args, name) and getattr(args, name).resolve().name
    adapters = dict.fromkeys(
        (file, scale * cell.strength) for cell in output.cells for file, scale in cell.stack.adapters
    )
    facts["adapters"] = [{"file": _with_folder(file), "strength": strength} for file, strength in adapters]
    if not is_several(args):  # a lone video is always made
        return facts

    # Weights and pictures count by their content, wherever they lie. A snapshot of the Hub is named after its commit.
    video = output.video
    files = [video.image, args.control, args.last_image, *extras_beside(tuned), *(weight_files(tuned) if tuned else ())]
    files += weight_files(base.folder / "transformer", base.variant) if is_local else []
    digests = [path and file_digest(_CACHE, path) for path in files]
    cells = [(cell.name, cell.strength, stack_digest(base, cell.stack)) for cell in output.cells]
    flags = [getattr(args, name) for name in (*SAMPLER_FLAGS, "negative_prompt", "base_precision", "variant")]
    commit = None if is_local else base.folder.name
    return facts | {"key": make_key(commit, digests, cells, video.prompt, video.seed, video.shape, flags, settings)}


def _with_folder(file: Path) -> str:
    """Name an adapter's file with the folder that it lies in, since every run's file has the same name."""
    return "/".join(file.resolve().parts[-2:])


def _still_to_make(args: argparse.Namespace, outputs: list[Output], facts: dict[Path, Any]) -> list[Output]:
    """Take this rank's share of the outputs, without those that are there already. A lone video is always made."""
    mine = outputs[rank() :: world_size()]  # shared out first, since another rank may be writing by now
    if not is_several(args):
        return mine
    missing = [output for output in mine if read_tags(output.path).get("key") != facts[output.path]["key"]]
    if len(missing) < len(mine):
        print(f"{_whose()}{len(mine) - len(missing)} of {len(mine)} videos are already in {mine[0].path.parent}")
    return missing


def _whose() -> str:
    return f"rank {rank()}: " if world_size() > 1 else ""


def _write(args: argparse.Namespace, sampler: Sampler, output: Output, frames: torch.Tensor, facts: Any) -> None:
    path, is_named = output.path, output.path == args.output and not args.output_is_usual
    if path.exists() and not is_named:  # nobody asked for the last sample to be replaced
        earlier = next(other for n in itertools.count(1) if not (other := path.with_stem(f"{path.stem}-{n}")).exists())
        move(path, earlier)
        print(f"the earlier {path} is now {earlier}")
    write_sample(sampler, path, frames, output.video, **facts)
    print(f"wrote {path}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished videos are written, as after Ctrl-C
    run_script(main)
