"""Generate an mp4 with the stock pipeline: a base model, with an adapter or fine-tuned weights if you have them.

    python sample.py --pretrained_model_name_or_path zai-org/CogVideoX-5b --lora cogvideox-lora --prompt "a cat"

Size, rate and the I2V image scale default to those that the adapter or the weights were trained with.
"""

import argparse
import itertools
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from common.checkpointing import move, named_trainable
from common.dataset.encoding import tokenize
from common.device import best_device, check_device
from common.engine.frozen_weights import PRECISIONS
from common.engine.precision import place_model
from common.engine.recompute import tune_blocks
from common.formats.lora_files import Adapter, has_lora_file, module_key, with_one_rank
from common.formats.lora_reading import find_adapter, read_adapter
from common.formats.video import read_picture, write_video
from common.formats.weights import read_metadata, weight_files
from common.model.cogvideox import Base, Shape, check_shape
from common.model.exports import (
    EXTRA_FILE,
    find_extra_weights,
    load_extra_weights,
    sort_extra_weights,
    warn_if_outdated,
)
from common.model.loading import (
    check_task,
    empty_transformer,
    fetch_weights,
    load_tokenizer,
    load_transformer,
    load_vae,
    open_base,
    release_memory,
)
from common.model.lora import add_lora, check_adapter, initial_lora
from common.model.pipeline import CalledThrough, decode_within_memory, generate_latents, make_pipeline
from common.model.text_encoder import load_text_encoder
from common.startup.budget import text_encoder_fits
from common.startup.derived import DTYPES
from common.startup.flag_types import Parser, number, parse_shape
from common.startup.hardware import (
    announce_device,
    find_card_problem,
    lacks_bf16,
    refuse_old_card,
    refuse_the_cpu_by_accident,
)
from common.startup.model_card import sampling_flags
from common.startup.notices import warn_if_file, warn_of_prompts
from common.startup.sample_plan import plan_for_flags
from common.system.console import warn
from common.system.errors import RunError, UserError, first_few, user_input
from common.system.process import run_script

_CACHE = Path(".cache/cogtune")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, count = parser.add_argument, number(int, 1)
    add("--pretrained_model_name_or_path", required=True, metavar="MODEL", help="the base: a Hub name or a folder")
    add("--revision", help="branch, tag or commit of a Hub model")
    add("--variant", help="variant of the weight files, such as fp16")
    add("--cache_dir", help="where Hub downloads go")
    add("--lora", help="an adapter in any of the four formats: a file, a run's folder or a URL")
    add("--lora_scale", type=number(float), default=1.0, help="its strength (1, as trained)")
    add("--transformer", type=Path, help="fine-tuned weights: a run's folder, or the transformer/ in it")
    add("--prompt", required=True)
    add("--negative_prompt", default="")
    add("--image", type=Path, help="I2V: the first frame")
    add("--image_latent_scale", type=number(float, above=0), help="I2V: factor on the encoded image")
    add("--output", type=Path, help="(sample.mp4; an earlier one is then kept as sample-N.mp4)")
    add("--num_frames", "--max_num_frames", type=count, help="8k+1")
    add("--height", type=count, help="a multiple of 16")
    add("--width", type=count, help="a multiple of 16")
    add("--fps", type=number(float, 0.01, 1000), help="of the file")
    add("--seed", type=number(int, 0), default=0, help="(0)")
    add("--num_inference_steps", type=number(int, 1, 1000), default=50, help="(50)")
    add("--guidance_scale", type=number(float, 0), default=6.0, help="(6)")
    add("--use_dynamic_cfg", action="store_true", help="the pipeline's cosine schedule of guidance")
    add("--mixed_precision", choices=("no", "fp16", "bf16"), help="(no on a CPU; the checkpoint's type, or fp16)")
    add("--memory_budget", type=number(float, above=0), metavar="GIB", help="(what the device has free)")
    add("--host_memory_budget", type=number(float, above=0), metavar="GIB", help="for swapped blocks (what is free)")
    add("--base_precision", choices=PRECISIONS, default="native", help="of the blocks' weights; lossy (native)")
    add("--blocks_to_swap", type=number(int, 0), help="blocks whose weights stay on the host (as few as fit)")
    add("--dry_run", action="store_true", help="plan the memory for a CUDA card, from the configs alone, and stop")
    args = parser.parse_args(argv)
    args.output_is_usual, args.output = not args.output, args.output or Path("sample.mp4")
    return args


def _read_adapter(path: Path, base: Base, strength: float) -> Adapter:
    layers = {name: m for name, m in empty_transformer(base).named_modules() if isinstance(m, torch.nn.Linear)}
    adapter = read_adapter(path, layers)
    check_adapter(adapter, layers)
    return {module: (down, up * strength) for module, (down, up) in with_one_rank(adapter).items()}


def read_lora(path: Path, base: Base, strength: float) -> dict[str, torch.Tensor]:
    """Any of the formats, as the state dict that `load_lora_weights` takes."""
    return {
        f"{module_key(module, 'diffusers')}.lora_{side}.weight": tensor
        for module, (down, up) in _read_adapter(path, base, strength).items()
        for side, tensor in (("A", down), ("B", up))
    }


def find_transformer(folder: Path, base: Base) -> Path:
    folder = folder / "transformer" if (folder / "transformer").is_dir() else folder
    if not (folder / "config.json").is_file():
        raise UserError(
            f"--transformer: {folder} has no config.json; give a full fine-tune, or what export.py makes of one"
        )
    from diffusers import CogVideoXTransformer3DModel

    config = CogVideoXTransformer3DModel.load_config(folder)
    for key in ("in_channels", "out_channels", "patch_size_t", "use_rotary_positional_embeddings", "text_embed_dim"):
        if config.get(key) != base.transformer[key]:
            raise UserError(
                f"--transformer: {folder} has another {key} than {base.kind}, so sample.py cannot run it. "
                f"If a changed script trained it, sample with that: {sampling_flags(str(folder.parent))}"
            )
    return folder


def _check_extra_weights(path: Path, base: Base) -> None:
    """Refuse weights that only their training script can run. Name those that the stock model can do without."""
    fitting, resized, foreign = sort_extra_weights(path, base)
    if resized or (not fitting and not has_lora_file(path.parent) and not (path.parent / "transformer").is_dir()):
        raise UserError(
            f"sample.py cannot apply {path}: only its training script has layers for {first_few(resized or foreign)}. "
            f"Sample with that script: {sampling_flags(str(path.parent))}"
        )
    if foreign:
        warn(f"sampling without {first_few(foreign)} in {path}: only the training script has those modules")


def _check_output(args: argparse.Namespace) -> None:
    """Before the minutes of sampling."""
    if args.output.is_dir():
        raise UserError(f"--output {args.output} is a folder: name the mp4 file")
    if args.output.exists() and (
        args.output.suffix.lower() != ".mp4" or (args.image and args.output.samefile(args.image))
    ):
        raise UserError(f"--output would replace {args.output}, which cannot be an earlier sample")
    if args.output.suffix.lower() != ".mp4":
        warn(f"{args.output} will be an mp4 file, whatever its name")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=args.output.parent).close()
    if args.lora_scale != 1 and not args.lora:
        warn("--lora_scale: no effect without --lora")


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    card_problem, args, device = find_card_problem(), parse_args(argv), best_device()
    announce_device()
    if card_problem:
        warn(card_problem)
    refuse_old_card()
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, cache_dir=args.cache_dir)
    check_task(base)
    warn_if_file("--prompt", [args.prompt])

    tuned = find_transformer(args.transformer, base) if args.transformer else None
    extras = dict.fromkeys(filter(None, (find_extra_weights(Path(path)) for path in (tuned, args.lora) if path)))
    for path in filter(None, (args.lora, args.transformer)):
        warn_if_outdated(Path(path))
    for extra in extras:
        _check_extra_weights(extra, base)
    is_only_extra = args.lora and Path(args.lora, EXTRA_FILE).is_file() and not has_lora_file(Path(args.lora))
    lora = find_adapter(args.lora, _CACHE / "downloads") if args.lora and not is_only_extra else None
    adapter = _read_adapter(lora, base, args.lora_scale) if lora else None
    with user_input():
        source = lora or (tuned and weight_files(tuned)[0]) or next(iter(extras), None)
        trained = read_metadata(source) if source and source.suffix == ".safetensors" else {}
    shape, dtype = _choose_shape(args, base, trained), _choose_dtype(args, base, device)
    plan, budget = plan_for_flags(args, base, shape, dtype, adapter, device, _CACHE)
    if args.dry_run:
        return
    refuse_the_cpu_by_accident(card_problem, base)
    _check_inputs(args, base, shape, device, dtype)
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir)

    # T5, the transformer and the VAE take turns on the card.
    encoder = load_text_encoder(base, device, dtype, streamed=not text_encoder_fits(base, dtype, budget))
    tokens = [tokenize(load_tokenizer(base), base, text).to(device) for text in (args.prompt, args.negative_prompt)]
    text, negative = (encoder(tokens[0])[0].to(dtype), encoder(tokens[1])[0].to(dtype))
    del encoder
    release_memory()

    model = _make_model(base, tuned, list(extras), adapter)
    place_model(model, device, dtype, args.base_precision, plan.blocks_to_swap)
    tune_blocks(model, ["none"] * len(model.transformer_blocks))
    vae = load_vae(base, device if base.takes_image else torch.device("cpu"), dtype, tiling=True)
    scale = args.image_latent_scale or float(trained.get("image_latent_scale", 0))
    transformer = CalledThrough(partial(_predict, model), model, base, plan.split_guidance)
    pipeline = make_pipeline(base, transformer, vae, device, scale)
    options = {name: getattr(args, name) for name in ("num_inference_steps", "guidance_scale", "use_dynamic_cfg")}
    latents = generate_latents(pipeline, shape, text, negative, args.image, args.seed, **options)
    del model, transformer, pipeline
    release_memory()
    if not latents.isfinite().all():
        raise RunError(f"the sample is not finite in {dtype}: try a lower --lora_scale or another --mixed_precision")

    vae.to(device).enable_tiling(*plan.decode_tile or ())
    _write(
        args, decode_within_memory(base, vae, latents, shape), args.fps or float(trained.get("fps", base.native_fps))
    )


def _choose_shape(args: argparse.Namespace, base: Base, trained: dict[str, str]) -> Shape:
    usual = base.native_shape
    with suppress(KeyError, argparse.ArgumentTypeError):  # another trainer's header may mean something else by it
        usual = parse_shape(trained["shape"])
    shape = Shape(args.num_frames or usual.frames, args.height or usual.height, args.width or usual.width)
    check_shape(base, shape)
    return shape


def _choose_dtype(args: argparse.Namespace, base: Base, device: torch.device) -> torch.dtype:
    if args.mixed_precision:
        return DTYPES[args.mixed_precision]
    if device.type == "cpu" and not args.dry_run:
        return torch.float32
    return torch.float16 if lacks_bf16() else base.native_dtype


def _check_inputs(args: argparse.Namespace, base: Base, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
    with user_input():
        check_device(device, dtype)
    if device.type == "mps" and args.base_precision == "fp8":
        raise UserError("Apple's GPU has no fp8: use --base_precision int8")
    if dtype == torch.bfloat16 and lacks_bf16():
        warn("this card only emulates bf16, slowly and in far more memory than planned: leave out --mixed_precision")
    if base.takes_image != bool(args.image):
        raise UserError(f"{base.kind} {'needs' if base.takes_image else 'takes no'} --image")
    if args.image:
        with user_input(f"--image: {args.image} "):
            read_picture(args.image, shape.height, shape.width)
    warn_of_prompts(base, "the prompt", [args.prompt, args.negative_prompt])
    if args.image_latent_scale and not base.takes_image:
        warn(f"--image_latent_scale: no effect on {base.kind}, which takes no image")
    if args.negative_prompt and args.guidance_scale <= 1:
        warn("--negative_prompt: no effect unless --guidance_scale is above 1")
    _check_output(args)


def _make_model(base: Base, tuned: Path | None, extras: list[Path], adapter: Adapter | None) -> Any:
    model = load_transformer(base, folder=tuned)
    for extra in extras:
        load_extra_weights(model, extra)
    if adapter:
        rank = len(next(iter(adapter.values()))[0])
        add_lora(model, rank, rank, list(adapter))
        model.load_state_dict(initial_lora(named_trainable(model), seed=0, start=adapter), strict=False)
    return model.eval()


def _predict(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    return model(**inputs).sample


def _write(args: argparse.Namespace, frames: torch.Tensor, fps: float) -> None:
    if args.output_is_usual and args.output.exists():  # nobody asked for the last sample to be replaced
        earlier = next(path for n in itertools.count(1) if not (path := Path(f"sample-{n}.mp4")).exists())
        move(args.output, earlier)
        print(f"the earlier {args.output} is now {earlier}")
    write_video(args.output, frames, fps)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    run_script(main)
