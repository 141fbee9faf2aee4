"""README.md beside the exports: what they are, and how to load them with stock diffusers."""

from argparse import Namespace
from pathlib import Path

import yaml

from ..checkpointing import atomic_file
from ..formats.lora_files import LORA_FILES
from ..model.cogvideox import Base
from ..system.console import warn
from .derived import training_shapes, validation_inputs

SIGNATURE = "Trained with cogtune"


def write_model_card(args: Namespace, base: Base, repository: str | None, steps: int) -> None:
    path, source = Path(args.output_dir) / "README.md", args.pretrained_model_name_or_path
    if path.exists() and SIGNATURE.encode() not in path.read_bytes():
        return warn(f"{path} is not a model card of ours, so it is left as it is")
    task = "image-to-video" if base.takes_image else "text-to-video"
    header = {"library_name": "diffusers", "pipeline_tag": task, "tags": ["cogvideox", *["lora"] * bool(args.rank)]}
    if not Path(source).expanduser().is_dir():
        header["base_model"] = source
    what = f"A rank-{args.rank} LoRA for" if args.rank else "A full fine-tune of"
    notes = [f"{what} {base.kind}. {SIGNATURE} for {steps} steps at {training_shapes(args)[0]}, {args.fps:g} fps."]
    notes += [f"Begin prompts with `{args.id_token}`."] * bool(args.id_token)
    notes += ["Load it at strength 1: alpha is folded into the weights."] * bool(args.rank)
    notes += ["`ema/` holds the same files for the averaged weights."] * args.use_ema
    title = (repository or path.parent.resolve().name).rpartition("/")[2]
    usage = "\n".join(_usage(args, base, repository or str(path.parent.resolve())))
    card = (
        f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\n{' '.join(notes)}\n\n## Usage\n\n```python\n{usage}\n```\n"
    )
    with atomic_file(path) as partial:
        partial.write_text(card, encoding="utf-8")


def _usage(args: Namespace, base: Base, location: str) -> list[str]:
    """Stock diffusers only, with what this run needs beyond its defaults."""
    pipeline = "CogVideoXImageToVideoPipeline" if base.takes_image else "CogVideoXPipeline"
    frames, height, width = training_shapes(args)[0]
    prompt = next((prompt for prompt, _ in validation_inputs(args)), f"{args.id_token or ''} your prompt".strip())
    source = repr(args.pretrained_model_name_or_path)
    source += "".join(f", {name}={value!r}" for name in ("revision", "variant") if (value := getattr(args, name)))
    lines = [
        "import torch",
        f"from diffusers import {pipeline}" + ", CogVideoXTransformer3DModel" * (not args.rank),
        "from diffusers.utils import export_to_video" + ", load_image" * base.takes_image + "  # needs imageio[ffmpeg]",
        "",
        f"dtype = {base.native_dtype} if torch.cuda.is_available() else torch.float32",
    ]
    if args.rank:
        lines += [f"pipe = {pipeline}.from_pretrained({source}, torch_dtype=dtype)"]
        lines += [f"pipe.load_lora_weights({location!r}, weight_name={LORA_FILES['diffusers']!r})"]
    else:
        lines += [
            f"model = CogVideoXTransformer3DModel.from_pretrained({location!r}, "
            "subfolder='transformer', torch_dtype=dtype)"
        ]
        lines += [f"pipe = {pipeline}.from_pretrained({source}, transformer=model, torch_dtype=dtype)"]
    lines += ["if torch.cuda.is_available():", "    pipe.enable_model_cpu_offload()", "pipe.vae.enable_tiling()"]
    config = base.transformer
    if config["patch_size_t"] and (height > 8 * config["sample_height"] or width > 8 * config["sample_width"]):
        side = max(height, width) // 8
        lines += [
            f"pipe.transformer.register_to_config(sample_height={side}, sample_width={side})  # room for this size"
        ]
    if base.takes_image and args.image_latent_scale != base.image_latent_scale:
        lines += [
            "prepare = pipe.prepare_latents  # trained with another scale on the encoded image than the pipeline's",
            "pipe.prepare_latents = lambda *a, **k: [x * s for x, s in zip(prepare(*a, **k), "
            f"(1, {args.image_latent_scale / base.image_latent_scale!r}))]",
        ]
    image = "image=load_image('image.png'), " * base.takes_image
    lines += [f"video = pipe({image}prompt={prompt!r}, num_frames={frames}, height={height}, width={width}).frames[0]"]
    return [*lines, f"export_to_video(video, 'output.mp4', fps={args.fps:g})"]
