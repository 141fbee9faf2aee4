"""Generate videos with the stock pipeline: a base model, with an adapter or fine-tuned weights if you have them.

    python sample.py --lora cogvideox-lora --prompt "a cat"
    python sample.py --lora cogvideox-lora --prompt_file prompts.txt --seed 1 2 3 --output videos
    python sample.py --lora my-character my-style --lora_scale 1 0.6 --prompt "a cat"
    python sample.py --compare cogvideox-lora --lora_scale 0.7 1 --prompt "a cat" "a dog"

A run's folder names its own base model. The size, the fps and the I2V image scale default to those of training.
Under torchrun, the ranks share the videos. The same command makes only those of a folder that are still missing.
"""

import argparse
import signal
from pathlib import Path

from trainer.console import run_script
from trainer.engine.precision import PRECISIONS
from trainer.files.text import read_lines
from trainer.model.solvers import SOLVERS
from trainer.sampling.driver import make_videos
from trainer.sampling.request import SampleRequest
from trainer.settings.base_model import ModelSource, find_base_model
from trainer.settings.parser import Parser
from trainer.settings.values import number


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    make_videos(make_request(args))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the flags and --prompt_file. If no flag names the base model, take the one that the weights name."""
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.prompt_file:
        args.prompt += [line for line in read_lines(args.prompt_file) if line]
    if not args.prompt:
        parser.error("give a --prompt, or a --prompt_file that has one")

    weights = args.lora + (args.compare or [])
    if args.transformer:
        weights.append(args.transformer)
    model = find_base_model(ModelSource.from_flags(vars(args)), weights)
    vars(args).update(model._asdict())
    return args


def make_parser() -> Parser:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    count = number(int, 1)

    # The weights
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

    # The inputs
    add("--prompt", single=True, nargs="+", default=[], help="one text or several, each in quotes")
    add("--prompt_file", type=Path, metavar="FILE", help="more prompts, one on each line")
    add("--negative_prompt", default="", help="what guidance steers away from")
    add("--image", single=True, type=Path, nargs="+", default=[], help="I2V: the first frame, or several")
    add("--last_image", type=Path, help="I2V, for weights trained with --last_frame: the last frame")
    add(
        "--control",
        single=True,
        type=Path,
        help="the video to follow, for weights trained with --controls or a control model",
    )
    add("--image_latent_scale", type=number(float, above=0), help="I2V: factor on the encoded image")

    # The videos
    add("--output", type=Path, help="the mp4 to write, or a folder (sample.mp4; an earlier one is kept)")
    add("--num_frames", "--max_num_frames", type=count, help="frames to make, 8k+1")
    add("--height", type=count, help="a multiple of 16")
    add("--width", type=count, help="a multiple of 16")
    add("--fps", type=number(float, 0.01, 1000), help="frames per second of the mp4")
    add("--seed", type=number(int, 0), nargs="+", default=[0], help="of the noise, or several (0)")
    add("--num_inference_steps", type=number(int, 1, 1000), help="denoising steps (50, or as distilled)")
    add("--guidance_scale", type=number(float, 0), help="classifier-free guidance (6, or as distilled)")
    add("--use_dynamic_cfg", action="store_true", help="the pipeline's cosine schedule of guidance")
    add("--solver", choices=SOLVERS, default="stock", help="the model's own, or one that needs about half the steps")
    add("--guidance_share", type=number(float, 0, 1), default=1.0, help="guide only this first share of the steps (1)")

    # Memory and speed
    add("--mixed_precision", choices=("no", "fp16", "bf16"), help="the compute type (the model's own on a GPU)")
    add("--memory_budget", type=number(float, above=0), metavar="GIB", help="GPU memory (what is free)")
    add("--host_memory_budget", type=number(float, above=0), metavar="GIB", help="CPU RAM for swapped blocks")
    add("--base_precision", choices=PRECISIONS, default="native", help="quantise the blocks' weights; lossy")
    add("--blocks_to_swap", type=number(int, 0), help="blocks whose weights stay in CPU RAM (as few as fit)")
    add("--compile", action="store_true", help="torch.compile each block, which pays off over several videos")
    add("--dry_run", action="store_true", help="plan the memory for a CUDA GPU, from the configs alone, and stop")
    return parser


def make_request(args: argparse.Namespace) -> SampleRequest:
    return SampleRequest(
        model=ModelSource.from_flags(vars(args)),
        lora=tuple(args.lora),
        lora_scales=tuple(args.lora_scale),
        compare=None if args.compare is None else tuple(args.compare),
        transformer=args.transformer,
        prompts=tuple(args.prompt),
        has_prompt_file=bool(args.prompt_file),
        negative_prompt=args.negative_prompt,
        seeds=tuple(args.seed),
        images=tuple(args.image),
        last_image=args.last_image,
        control=args.control,
        image_latent_scale=args.image_latent_scale,
        output=args.output,
        frames=args.num_frames,
        height=args.height,
        width=args.width,
        fps=args.fps,
        num_inference_steps=args.num_inference_steps,
        guidance_scale=args.guidance_scale,
        use_dynamic_cfg=args.use_dynamic_cfg,
        solver=args.solver,
        guidance_share=args.guidance_share,
        mixed_precision=args.mixed_precision,
        memory_budget=args.memory_budget,
        host_memory_budget=args.host_memory_budget,
        base_precision=args.base_precision,
        blocks_to_swap=args.blocks_to_swap,
        compile=args.compile,
        dry_run=args.dry_run,
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that finished videos are written, as after Ctrl-C
    run_script(main)
