"""Make the videos that sample.py asks for: check the request, plan the memory, and sample from one load of a model."""

import math
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..console import duration, say, warn
from ..data.encoding import tokenize
from ..errors import RunError, first_few, plural
from ..library_types import Transformer
from ..model.cogvideox import CONTROL, LAST_IMAGE, Base, Shape, accept_control, count_tokens
from ..model.exports import load_extra_weights
from ..model.finding import check_task, open_base
from ..model.loading import fetch_weights, load_text_encoder, load_tokenizer, load_transformer, load_vae, release_memory
from ..model.lora import add_lora
from ..model.sampling import DEFAULT_GUIDANCE, DEFAULT_STEPS
from ..model.stacking import joint_extras
from ..plan.arithmetic import Job, count_denoising
from ..plan.search import Budget, SamplePlan, find_budget, text_encoder_fits
from ..plan.sizes import size_of
from ..settings.checks import raise_conflicts, swap_conflicts
from ..settings.derived import DTYPES
from ..settings.hardware import (
    announce_device,
    default_precision,
    find_gpu_problem,
    refuse_old_gpu,
    refuse_the_cpu_by_accident,
)
from ..toolbox import checkpointing, devices
from .cells import Cell, Grid, cell_applied, cells_of, covering_adapter, extras_beside, sample_grids
from .checks import check_inputs, check_sampled_weights, find_transformer, warn_of_mistaken_prompts, warn_of_trigger
from .comparison import check_grid_size, draw_grid
from .frozen import check_frozen_pinning, place_frozen_model, plan_frozen_model, running_as_planned
from .outputs import Output, keep_earlier_video, list_outputs, rank_prefix, share_of_rank, without_finished
from .request import SampleRequest
from .sampler import (
    InputFile,
    Sampler,
    VideoRequest,
    decode,
    denoise,
    encode_inputs,
    trained_shape,
    video_shape,
    with_inputs,
    write_sample,
)
from .tags import output_key, output_tags

_CACHE = Path(".cache/cogtune")

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class _Setup:
    """A request, with all that was found and chosen for it before any weights are loaded."""

    request: SampleRequest
    base: Base
    device: torch.device
    dtype: torch.dtype
    grids: list[Grid]
    tuned: Path | None  # the folder of the fine-tuned transformer
    adapter: checkpointing.Adapter  # large enough for every cell's adapter
    header: Mapping[str, str]  # what the weights say about sampling
    options: dict[str, Any]  # the pipeline's, by SAMPLER_FLAGS
    shapes: dict[Path | None, Shape]  # by the image that a video starts from
    budget: Budget
    plan: SamplePlan

    @property
    def fps(self) -> float:
        return self.request.fps or float(self.header.get("fps", self.base.native_fps))

    @property
    def image_scale(self) -> float:
        """The factor on an encoded image, or 0 for the stock pipeline's."""
        return self.request.image_latent_scale or float(self.header.get("image_latent_scale", 0))


@torch.no_grad()
def make_videos(request: SampleRequest) -> None:
    """Make and write this rank's share of the videos that are still missing. A dry run only prints the plan."""
    gpu_problem = find_gpu_problem()
    announce_device(gpu_problem)
    refuse_old_gpu()

    # 1. Find the weights, choose what the flags leave open, and plan the memory.
    setup = _make_setup(request)
    if request.dry_run:
        return
    refuse_the_cpu_by_accident(gpu_problem, setup.base)

    # 2. Check the inputs, and list the files to write.
    outputs = _outputs_to_make(setup)
    if not outputs:
        return
    video_count = _count_videos(outputs)
    if video_count > 1:
        print(f"{rank_prefix()}{video_count} videos of {plural(setup.options['num_inference_steps'], 'step')} each")

    # 3. Sample. T5, the transformer and the VAE take turns on the GPU.
    if setup.device.type == "cuda":
        torch.cuda.set_device(setup.device)
    check_frozen_pinning(setup.device, setup.plan.job)
    fetch_weights(setup.base, request.model.pretrained_model_name_or_path, cache_dir=request.model.cache_dir)
    embeddings = _encode_prompts(setup, outputs)
    release_memory()
    _sample_and_write(setup, outputs, embeddings)


# ---- Before any weights are loaded ----


def _make_setup(request: SampleRequest) -> _Setup:
    """Find and check the weights, choose the settings that the request leaves open, and plan the memory."""
    device = devices.best_device()
    source = request.model
    base = open_base(source.pretrained_model_name_or_path, source.revision, source.variant, cache_dir=source.cache_dir)
    check_task(base)
    warn_of_mistaken_prompts(request.prompts, request.has_prompt_file)

    grids = sample_grids(request, downloads=_CACHE / "downloads")
    cells = cells_of(grids)
    tuned = None
    if request.transformer:
        tuned = find_transformer(request.transformer, base, has_control=bool(request.control))
    header = check_sampled_weights(request, base, tuned, cells)

    options = _pipeline_options(request, header)
    dtype = DTYPES[request.mixed_precision or default_precision(base, request.dry_run)]
    trained = trained_shape(header, otherwise=base.native_shape)
    shapes = {
        image: video_shape(base, trained, image, request.frames, request.height, request.width)
        for image in request.images or (None,)
    }
    largest_shape = max(shapes.values(), key=math.prod)
    check_grid_size(grids[0], largest_shape)

    adapter = covering_adapter(base, cells)
    budget = find_budget(device, request.memory_budget, request.host_memory_budget, request.dry_run)
    raise_conflicts(swap_conflicts(request.blocks_to_swap, base))
    plan = plan_frozen_model(
        base,
        _make_job(base, adapter, largest_shape, dtype, request.base_precision),
        largest_shape,
        budget,
        is_guided=options["guidance_scale"] > 1,
        blocks_to_swap=request.blocks_to_swap,
        frees_model=True,
    )
    return _Setup(
        request=request,
        base=base,
        device=device,
        dtype=dtype,
        grids=grids,
        tuned=tuned,
        adapter=adapter,
        header=header,
        options=options,
        shapes=shapes,
        budget=budget,
        plan=plan,
    )


def _pipeline_options(request: SampleRequest, header: Mapping[str, str]) -> dict[str, Any]:
    """Return the steps and the guidance: as the flags say, or else as the weights' header says, or the defaults."""
    steps = request.num_inference_steps
    if steps is None:
        steps = _as_trained(header, "num_inference_steps", DEFAULT_STEPS)
    guidance = request.guidance_scale
    if guidance is None:
        guidance = _as_trained(header, "guidance_scale", DEFAULT_GUIDANCE)
    return {
        "num_inference_steps": steps,
        "guidance_scale": guidance,
        "use_dynamic_cfg": request.use_dynamic_cfg,
        "solver": request.solver,
        "guidance_share": request.guidance_share,
    }


def _as_trained(header: Mapping[str, str], flag: str, default: Number) -> Number:
    """Return and print the header's value for a flag, or else return the default."""
    with suppress(KeyError, ValueError):  # another trainer's header may mean something else by the word
        value = type(default)(header[flag])
        print(f"--{flag} is {header[flag]}, as these weights were trained for")
        return value
    return default


def _make_job(base: Base, adapter: checkpointing.Adapter, shape: Shape, dtype: torch.dtype, precision: str) -> Job:
    """Describe the transformer with this adapter for the plan. No weights are read."""
    model = load_transformer(replace(base, weightless=True))
    _add_adapter_layers(model, adapter)
    return Job(size_of(model), count_tokens(base, shape), dtype, base_precision=precision)


def _add_adapter_layers(model: Transformer, adapter: checkpointing.Adapter) -> None:
    """Give the model LoRA layers that can hold this adapter. `cell_applied` fills them."""
    if adapter:
        rank = max(len(down) for down, _ in adapter.values())
        add_lora(model, rank, rank, list(adapter))


def _outputs_to_make(setup: _Setup) -> list[Output]:
    """Read and check the inputs, and return the outputs that this rank has to make, with their tags."""
    request = setup.request
    inputs = [_read_inputs(setup, image) for image in setup.shapes]
    prompts = list(dict.fromkeys(cell.prompt for cell in cells_of(setup.grids)))
    check_inputs(request, setup.base, prompts, setup.device, setup.dtype, setup.options["guidance_scale"])
    warn_of_trigger(setup.header, prompts)

    outputs = [_with_tags(setup, output) for output in list_outputs(request, setup.grids, inputs)]
    outputs = share_of_rank(outputs)  # before looking at the folder, since another rank may be writing by now
    if request.writes_to_folder:  # a video that --output names is always made
        outputs = without_finished(outputs)
    return outputs


def _read_inputs(setup: _Setup, image: Path | None) -> VideoRequest:
    """Return a video with this image and the request's other files. `list_outputs` gives it a prompt and a seed."""
    return with_inputs(
        VideoRequest(number=0, prompt="", seed=0, shape=setup.shapes[image]),
        setup.fps,
        image=InputFile("--image", image),
        control=InputFile("--control", setup.request.control),
        last_image=InputFile("--last_image", setup.request.last_image),
    )


def _with_tags(setup: _Setup, output: Output) -> Output:
    tags = output_tags(setup.request, setup.base, output)
    if setup.request.writes_to_folder:
        tags["key"] = output_key(
            setup.request,
            setup.base,
            output,
            tuned=setup.tuned,
            options=setup.options,
            fps=setup.fps,
            image_scale=setup.image_scale,
            dtype=setup.dtype,
            cache=_CACHE,
        )
    return output._replace(tags=tags)


def _count_videos(outputs: Sequence[Output]) -> int:
    return sum(len(output.cells) for output in outputs)


# ---- Sampling ----


class _Denoised(NamedTuple):
    """An output that waits to be decoded, with the latents of those of its cells that are made."""

    output: Output
    latents: dict[Cell, Tensor]


def _encode_prompts(setup: _Setup, outputs: Sequence[Output]) -> dict[str, Tensor]:
    """Return T5's embedding of each prompt and of the negative prompt, in CPU RAM."""
    base = setup.base
    fits = text_encoder_fits(base, setup.dtype, setup.budget)
    encoder = load_text_encoder(base, setup.device, setup.dtype, streamed=not fits)
    tokenizer = load_tokenizer(base)

    prompts = {setup.request.negative_prompt}
    for output in outputs:
        prompts.update(cell.prompt for cell in output.cells)
    embeddings = {}
    for prompt in prompts:
        tokens = tokenize(tokenizer, base, prompt).to(setup.device)
        embeddings[prompt] = encoder(tokens)[0].cpu()
    return embeddings


def _sample_and_write(setup: _Setup, outputs: Sequence[Output], embeddings: Mapping[str, Tensor]) -> None:
    """Denoise, decode and write the outputs. An error or Ctrl-C costs only the video that was being made."""
    sampler = Sampler(
        base=setup.base,
        device=setup.device,
        vae=load_vae(setup.base, torch.device("cpu"), setup.dtype, tiling=True),
        plan=setup.plan,
        options=setup.options,
        image_scale=setup.image_scale,
        fps=setup.fps,
    )
    waiting: list[_Denoised] = []
    not_finite: list[Path] = []

    def write_waiting() -> None:
        while waiting:
            output, latents = waiting.pop(0)
            if any(tensor.isfinite().all() for tensor in latents.values()):
                _decode_and_write(setup.request, sampler, output, latents)
            elif latents:
                not_finite.append(output.path)

    try:
        _denoise_outputs(setup, sampler, outputs, embeddings, waiting, write_waiting)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # they hold the transformer, whose room the VAE may need
        raise
    finally:
        release_memory()
        write_waiting()
    if not_finite:
        advice = "try a lower --lora_scale or another --mixed_precision"
        raise RunError(
            f"the sample is not finite in {setup.dtype}, so {first_few(not_finite)} is not written: {advice}"
        )


def _denoise_outputs(
    setup: _Setup,
    sampler: Sampler,
    outputs: Sequence[Output],
    embeddings: Mapping[str, Tensor],
    waiting: list[_Denoised],
    write_waiting: Callable[[], None],
) -> None:
    """Load the transformer, and add each output's latents to `waiting`. The transformer is gone when this returns."""
    request = setup.request
    job = setup.plan.job
    conditions = _encode_conditions(sampler, outputs)  # before the transformer takes its room
    model = _load_model(setup)

    video_count = _count_videos(outputs)
    video_number = 0
    timer = _time_estimator(video_count * setup.options["num_inference_steps"], setup.device)
    # A video is decoded at once if that fits beside the transformer, and otherwise when the transformer is gone.
    decodes_at_once = setup.budget.holds(count_denoising(job).resident + setup.plan.peak)

    with running_as_planned(setup.base, setup.device, job):
        for output in outputs:
            latents: dict[Cell, Tensor] = {}
            waiting.append(_Denoised(output, latents))  # already, so that an interrupted grid keeps its cells
            for cell in output.cells:
                video_number += 1
                if video_count > 1:
                    print(f"{rank_prefix()}video {video_number} of {video_count}: {cell.description}")
                if not all(path.exists() for path, _ in cell.stack.adapters):
                    warn(f"the adapter of {cell.name or output.path} is gone, as a live run's old checkpoints go")
                    continue
                texts = (embeddings[cell.prompt], embeddings[request.negative_prompt])
                with cell_applied(setup.base, model, cell, swaps_extras=request.is_comparison):
                    latents[cell] = denoise(
                        sampler,
                        model,
                        output.video,
                        texts,
                        conditions=conditions[output.video.shape],
                        callback_on_step_end=timer,
                    )
            if decodes_at_once and output is not outputs[-1]:
                write_waiting()


def _encode_conditions(sampler: Sampler, outputs: Sequence[Output]) -> dict[Shape, dict[str, Tensor]]:
    """Encode the control video and the last image once for each shape. Outputs of one shape share them."""
    videos = {output.video.shape: output.video for output in outputs}
    return {
        shape: encode_inputs(sampler, {CONTROL: video.control, LAST_IMAGE: video.last_image})
        for shape, video in videos.items()
    }


def _load_model(setup: _Setup) -> Transformer:
    """Load and place the transformer, with room for every cell's adapter."""
    model = load_transformer(setup.base, folder=setup.tuned)
    if setup.request.control:
        accept_control(model)
    for path in extras_beside(setup.tuned):
        load_extra_weights(model, path)
    if not setup.request.is_comparison:  # in a comparison, extra weights come with each cell
        stack = cells_of(setup.grids)[0].stack
        load_extra_weights(model, joint_extras(stack))
    _add_adapter_layers(model, setup.adapter)
    model.eval()
    place_frozen_model(model, setup.device, setup.plan.job, compiles=setup.request.compile)
    return model


def _time_estimator(total_steps: int, device: torch.device) -> Callable[..., dict[str, Any]]:
    """Make a pipeline's callback that times the second step, and says how long all the steps will take."""
    step_ends: list[float] = []

    def after_step(*arguments: Any) -> dict[str, Any]:
        if len(step_ends) < 2:  # the first step also warms up
            devices.synchronize(device)
            step_ends.append(time.monotonic())
            if len(step_ends) == 2:
                step_seconds = step_ends[1] - step_ends[0]
                say(f"at this pace, the sampling takes about {duration(total_steps * step_seconds)}")
        return {}

    return after_step


def _decode_and_write(request: SampleRequest, sampler: Sampler, output: Output, latents: Mapping[Cell, Tensor]) -> None:
    """Write one video, or a comparison's grid."""
    shape = output.video.shape

    def decode_cell(cell: Cell) -> Tensor | None:
        return decode(sampler, latents[cell], shape) if cell in latents else None

    if request.is_comparison:
        frames = draw_grid(output.grid, shape, decode_cell)
    else:
        frames = decode(sampler, latents[output.cells[0]], shape)

    tags = dict(output.tags)
    if len(latents) < len(output.cells):
        tags.pop("key", None)  # so that the same command makes this grid again
    if output.path != request.output:  # only a file that --output names may be replaced
        keep_earlier_video(output.path)
    write_sample(sampler, output.path, frames, output.video, **tags)
    print(f"wrote {output.path}")
