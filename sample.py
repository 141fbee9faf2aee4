"""Generate an mp4 with the stock pipeline: a base model, with an adapter or fine-tuned weights if you have them.

    python sample.py --pretrained_model_name_or_path zai-org/CogVideoX-5b --lora cogvideox-lora --prompt "a cat"

Size, rate and the I2V image scale default to those that the adapter or the weights were trained with.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import torch

from common.checkpointing import move
from common.dataset.encoding import tokenize
from common.device import best_device, check_device, free_memory_gib
from common.engine.precision import place_model
from common.formats.lora_files import has_lora_file, module_key, with_one_rank
from common.formats.lora_reading import find_adapter, read_adapter
from common.formats.video import read_picture, write_video
from common.formats.weights import read_metadata, weight_files
from common.model.cogvideox import Base, Shape, check_shape
from common.model.exports import find_extra_weights, load_extra_weights, sort_extra_weights
from common.model.loading import (
    check_task,
    empty_transformer,
    fetch_weights,
    load_text_encoder,
    load_tokenizer,
    load_transformer,
    load_vae,
    open_base,
    release_memory,
)
from common.model.lora import check_adapter
from common.model.pipeline import decode_latents, generate_latents, make_pipeline
from common.startup.budget import text_encoder_fits
from common.startup.derived import DTYPES
from common.startup.flag_types import Parser, number, parse_shape
from common.startup.model_card import sampling_flags
from common.startup.notices import warn_if_file
from common.system.console import warn
from common.system.errors import UserError, first_few, user_input
from common.system.process import run_script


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
    add("--mixed_precision", choices=("no", "fp16", "bf16"), help="(no on a CPU, else the checkpoint's type)")
    args = parser.parse_args(argv)
    args.output_is_usual, args.output = not args.output, args.output or Path("sample.mp4")
    return args


def read_lora(path: Path, base: Base, strength: float) -> dict[str, torch.Tensor]:
    """Any of the formats, as the state dict that `load_lora_weights` takes."""
    layers = {name: m for name, m in empty_transformer(base).named_modules() if isinstance(m, torch.nn.Linear)}
    adapter = read_adapter(path, layers)
    check_adapter(adapter, layers)
    return {
        f"{module_key(module, 'diffusers')}.lora_{side}.weight": tensor
        for module, (down, up) in with_one_rank(adapter).items()
        for side, tensor in (("A", down), ("B", up * strength))
    }


def find_transformer(folder: Path, base: Base) -> Path:
    folder = folder / "transformer" if (folder / "transformer").is_dir() else folder
    if not (folder / "config.json").is_file():
        raise UserError(f"--transformer: {folder} has no config.json; give the folder of a full fine-tune")
    from diffusers import CogVideoXTransformer3DModel

    config = CogVideoXTransformer3DModel.load_config(folder)
    for key in ("in_channels", "out_channels", "patch_size_t", "use_rotary_positional_embeddings", "text_embed_dim"):
        if config.get(key) != base.transformer[key]:
            raise UserError(
                f"--transformer: {folder} has another {key} than {base.kind}, so sample.py cannot run it. "
                f"If a changed script trained it, sample with that: {sampling_flags(str(folder.parent))}"
            )
    return folder


def check_extra_weights(path: Path, base: Base) -> None:
    """Refuse weights that only their training script can run. Name those that the stock model can do without."""
    fitting, resized, foreign = sort_extra_weights(path, base)
    if resized or (not fitting and not has_lora_file(path.parent) and not (path.parent / "transformer").is_dir()):
        raise UserError(
            f"sample.py cannot apply {path}: only its training script has layers for {first_few(resized or foreign)}. "
            f"Sample with that script: {sampling_flags(str(path.parent))}"
        )
    if foreign:
        warn(f"sampling without {first_few(foreign)} in {path}: only the training script has those modules")


def check_output(args: argparse.Namespace) -> None:
    """Before the minutes of sampling."""
    if args.output.is_dir():
        raise UserError(f"--output {args.output} is a folder: name the mp4 file")
    if args.output.exists() and (
        args.output.suffix.lower() != ".mp4" or args.image and args.output.samefile(args.image)
    ):
        raise UserError(f"--output would replace {args.output}, which is not an earlier sample")
    args.output.parent.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=args.output.parent).close()
    if args.lora_scale != 1 and not args.lora:
        warn("--lora_scale: no effect without --lora")


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args, device = parse_args(argv), best_device()
    base = open_base(args.pretrained_model_name_or_path, args.revision, args.variant, cache_dir=args.cache_dir)
    check_task(base)
    warn_if_file("--prompt", [args.prompt])
    dtype = DTYPES[args.mixed_precision or "no"] if args.mixed_precision or device.type == "cpu" else base.native_dtype
    tuned = find_transformer(args.transformer, base) if args.transformer else None
    extra = find_extra_weights(Path(args.lora or args.transformer)) if args.lora or args.transformer else None
    if extra:
        check_extra_weights(extra, base)
    has_adapter = args.lora and (not extra or has_lora_file(extra.parent))
    lora = find_adapter(args.lora, Path(".cache/cogtune/downloads")) if has_adapter else None
    lora_state = read_lora(lora, base, args.lora_scale) if lora else None
    with user_input():
        check_device(device, dtype)
        source = lora or (tuned and weight_files(tuned)[0]) or extra
        trained = read_metadata(source) if source and source.suffix == ".safetensors" else {}

    usual = parse_shape(trained["shape"]) if "shape" in trained else base.native_shape
    shape = Shape(args.num_frames or usual.frames, args.height or usual.height, args.width or usual.width)
    check_shape(base, shape)
    if base.takes_image != bool(args.image):
        raise UserError(f"{base.kind} {'needs' if base.takes_image else 'takes no'} --image")
    if args.image:
        with user_input(f"--image: {args.image} "):
            read_picture(args.image, shape.height, shape.width)
    check_output(args)
    fetch_weights(base, args.pretrained_model_name_or_path, cache_dir=args.cache_dir)

    # T5 comes and goes before the transformer loads, so the card never holds both.
    encoder = load_text_encoder(base, device, dtype, not text_encoder_fits(base, dtype, free_memory_gib(device)))
    tokens = [tokenize(load_tokenizer(base), base, text).to(device) for text in (args.prompt, args.negative_prompt)]
    text, negative = (encoder(tokens[0])[0].to(dtype), encoder(tokens[1])[0].to(dtype))
    del encoder
    release_memory()

    vae = load_vae(base, device, dtype, tiling=True)
    scale = args.image_latent_scale or float(trained.get("image_latent_scale", 0))
    transformer = load_transformer(base, folder=tuned)
    if extra:
        load_extra_weights(transformer, extra)
    place_model(transformer, device, dtype)
    pipeline = make_pipeline(base, transformer, vae, device, scale)
    if lora_state:
        pipeline.load_lora_weights(lora_state)
    options = {name: getattr(args, name) for name in ("num_inference_steps", "guidance_scale", "use_dynamic_cfg")}
    latents = generate_latents(pipeline, shape, text, negative, args.image, args.seed, **options)
    fps = args.fps or float(trained.get("fps", base.native_fps))
    frames = decode_latents(base, vae, latents, shape)
    if args.output_is_usual and args.output.exists():  # nobody asked for the last sample to be replaced
        earlier = next(path for n in itertools.count(1) if not (path := Path(f"sample-{n}.mp4")).exists())
        move(args.output, earlier)
        print(f"the earlier {args.output} is now {earlier}")
    write_video(args.output, frames, fps)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    run_script(main)
