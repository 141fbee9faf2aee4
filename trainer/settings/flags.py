"""Every flag of the two training scripts, declared once."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from ..data.layouts import LAYOUTS
from ..engine.precision import MATMULS, PRECISIONS
from ..model.lora import DEFAULT_TARGETS
from ..toolbox import checkpointing, optimizers, samplers, schedules
from .parser import (
    Parser,
    ShortHelp,
    add_flag,
    change_default,
    frame_stage,
    glob_repeats,
    number,
    parse_shape,
    text_encoding,
)

_USUAL = """help_all config pretrained_model_name_or_path instance_data_root id_token max_num_frames check_data
    skip_bad_clips output_dir train_batch_size gradient_accumulation_steps max_train_steps checkpointing_steps
    resume_from_checkpoint rank init_lora learning_rate lr_scheduler use_ema memory_budget compile base_precision
    dry_run context_parallel eval_share validation_prompt validation_images validation_steps""".split()  # noqa: SIM905


def make_parser(sharded: bool, add_flags: Callable[..., None] | None = None) -> Parser:
    """Declare every flag of the training scripts. Defaults that depend on the model are filled in by read.py."""
    what = "all weights of CogVideoX (or an adapter) under torchrun, with FSDP2" if sharded else "a LoRA for CogVideoX"
    usage = "%(prog)s --pretrained_model_name_or_path MODEL --data_root DIR [flags]"
    description = f"Train {what}. Defaults are in parentheses."
    layout = partial(argparse.HelpFormatter, max_help_position=44, width=120)
    parser = Parser(usage=usage, description=description, allow_abbrev=False, add_help=False, formatter_class=layout)
    parser.add_argument("-h", "--help", action=ShortHelp, nargs=0, const=_USUAL, default=argparse.SUPPRESS)
    parser.add_argument("--help_all", action="help", help="show every flag, and not only the usual ones")
    count, whole, positive = number(int, 1), number(int, 0), number(float, above=0)
    amount, share, beta = number(float, 0), number(float, 0, 1), number(float, 0, below=1)
    few = number(int, 1, 2**16)
    groups: list[Any] = []

    def group(title: str) -> None:
        groups.append(parser.add_argument_group(title))

    def flag(names: str, kind: Any, default: Any, text: str, only: bool = True, **more: Any) -> None:
        """Declare a flag in the latest group. Unless `only` holds, this script's --help leaves it out."""
        if kind in (count, whole, few):
            more.setdefault("metavar", "N")
        add_flag(groups[-1], names, kind, default, text if only else None, **more)

    group("model")
    flag("config", str, None, "flat YAML or TOML keyed by flag name; the command line wins", metavar="FILE")
    flag("pretrained_model_name_or_path", str, None, "a Hub name, or a folder in diffusers' layout", metavar="MODEL")
    flag("revision", str, None, "branch, tag or commit of a Hub model")
    flag("variant", str, None, "variant of the weight files, such as fp16")
    flag("cache_dir", str, None, "where Hub downloads go", metavar="DIR")

    group("data")
    flag("instance_data_root data_root", str, None, "the folder of clips", metavar="DIR")
    flag("dataset_name", str, None, "a Hub dataset or a folder; with --data_root, only its listing is used")
    flag("dataset_config_name", str, None, "the folder of that dataset to use")
    flag("dataset_file", str, None, "a CSV, JSON or JSON Lines table of files and captions", metavar="FILE")
    flag("dataset_layout", LAYOUTS, None, "when several fit: list files, a table, or captions beside the clips")
    flag("video_column", str, None, "the list file or the column that names the clips")
    flag("caption_column", str, None, "the list file or the column that holds the captions")
    flag("caption_encoding", text_encoding, None, "of text files that are not Unicode, such as gbk", metavar="NAME")
    flag("id_token", str, None, "the trigger word, put before every caption")
    flag("height", count, None, "in pixels, a multiple of 16 (the checkpoint's)")
    flag("width", count, None, "in pixels, a multiple of 16 (the checkpoint's)")
    flag("max_num_frames", count, None, "frames per clip, 8k+1 (the checkpoint's)")
    flag("fps", number(float, 0.01, 1000), None, "frames per second to pick from each clip (the checkpoint's)")
    flag(
        "video_resolution_buckets",
        parse_shape,
        None,
        "train at several shapes; each clip takes the nearest",
        nargs="+",
        metavar="FxHxW",
    )
    for name in ("frame", "height", "width"):
        flag(f"{name}_buckets", count, None, "as in cogvideox-factory: each combination is a bucket", nargs="+")
    flag("auto_buckets", bool, False, "give each clip its own length and aspect ratio, up to the size above")
    flag("keep_whole", bool, False, "take frames from a clip's first to its last, at whatever speed that needs")
    flag("windows", whole, 1, "take up to this many windows of each clip, spread over it; 0 is as many as fit")
    flag("repeats", glob_repeats, None, "clips whose names match come up N times an epoch", nargs="+", metavar="GLOB=N")
    flag("caption_variants", bool, False, "each line of a caption is a caption, and one is drawn for each sample")
    flag("class_data_dir", str, None, "regularisation clips, which get no --id_token", metavar="DIR")
    flag("class_prompt", str, None, "the caption of regularisation clips that have none")
    flag("class_share", number(float, above=0, below=1), 0.5, "the share of steps that use regularisation clips")
    flag(
        "video_reshape_mode",
        ("center", "random", "none"),
        "center",
        "where to crop each clip; none is another name for random",
    )
    flag("skip_frames_start", whole, 0, "source frames to drop from the start")
    flag("skip_frames_end", whole, 0, "source frames to drop from the end")
    flag("random_flip", share, 0.0, "probability of mirroring a clip; 0.5 without X", nargs="?", const=0.5)
    flag("caption_dropout_p", share, 0.0, "share of samples given the empty prompt")
    flag("noised_image_dropout", share, 0.05, "I2V: share of samples whose image is zeroed")
    flag("image_latent_scale", positive, None, "I2V: factor on the encoded image (the stock pipeline's)")
    flag("check_data", bool, False, "write data_report.html and stop; loads no weights")
    flag("skip_bad_clips", bool, False, "train on the clips that are usable")

    group("pairs: SOURCE is a column, a list file, a folder that mirrors the clips' names, or one file for all")
    flag("controls", str, None, "a control video for each clip, such as its depth or pose", metavar="SOURCE")
    flag(
        "masks", str, None, "a still or moving mask for each clip: the loss counts where it is white", metavar="SOURCE"
    )
    flag("allow_missing_masks", bool, False, "all of a clip counts if it has no mask")
    flag("unmasked_weight", share, 0.0, "how much the black of a mask counts")
    flag(
        "last_frame", share, 0.0, "I2V: share of samples given their last frame too; 1 without X", nargs="?", const=1.0
    )

    group("encoding")
    flag("latent_cache_dir", str, "./.cache/cogtune", "where encodings live, shared between runs", metavar="DIR")
    flag("cache_only", bool, False, "encode the clips and captions into the cache, and stop")
    flag("dataloader_num_workers", number(int, 0, 1024), 1, "clips decoded in threads ahead of the VAE", metavar="N")
    flag("enable_tiling", bool, True, "run the VAE in tiles: less memory, slightly different latents")
    flag("enable_slicing", bool, False, "no effect: clips are always encoded one at a time")
    flag("pin_memory", bool, False, "no effect: batches are always pinned on their way to a GPU")
    flag("enable_model_cpu_offload", bool, False, "no effect: T5 and the VAE are always unloaded during training")

    group("run")
    flag("output_dir", str, "cogvideox-full" if sharded else "cogvideox-lora", "where results go", metavar="DIR")
    flag("overwrite_output_dir", bool, False, "start afresh there, moving the earlier run to replaced-N/")
    flag("seed", whole, 0, "for clip order, noise, timesteps and dropout (0)")
    flag("train_batch_size", few, 1, "samples per process and micro-batch")
    flag("gradient_accumulation_steps", few, 1, "micro-batches per step")
    flag("num_train_epochs", count, 1, "length of the run, unless --max_train_steps is given")
    flag("max_train_steps", whole, None, "length of the run in optimizer steps; 0 only evaluates --init_lora")
    flag("stop_at_step", count, None, "save and stop after this step, leaving the schedule as it is")
    flag("checkpointing_steps", count, 500, "steps between checkpoints; the last step has one too")
    flag("checkpoints_total_limit", count, None, "how many checkpoints to keep")
    flag("resume_from_checkpoint", str, None, "a path, a folder's name, or latest (afresh if there is none)")
    flag("nccl_timeout", number(int, 1, 10**9), 1800, "seconds that a process waits for the others", metavar="N")

    group("adapter and exports")
    flag("rank", count, None if sharded else 128, "the adapter's rank" + "; unset trains all weights" * sharded)
    flag("lora_alpha", positive, None, "the adapter is scaled by alpha / rank (the rank)")
    flag("target_modules", str, list(DEFAULT_TARGETS), "endings of the linear layers to adapt", nargs="+")
    flag(
        "init_lora",
        str,
        None,
        "start from this adapter, with its rank and layers: a file, or a URL with #sha256=...",
        metavar="FILE",
    )
    flag("init_lora_scale", positive, 1.0, "that adapter's strength; alpha / rank, if its file records no alpha")
    flag(
        "lora_formats",
        tuple(checkpointing.LORA_FILES),
        ["diffusers"],
        "file formats to export; diffusers is always written",
        nargs="+",
    )
    flag(
        "save_dtype",
        ("fp32", "bf16", "fp16"),
        None,
        "type of the exported weights (fp32 for an adapter, else the base's type)",
    )
    flag("export_steps", count, None, "also write loadable weights to export-N/ this often", only=sharded)

    group("optimizer")
    lr_note = "1e-5 without --rank" if sharded else "3e-4 for Muon, 1.0 for Prodigy"
    flag("optimizer", str, "adamw", f"{', '.join(optimizers.OPTIMIZERS)}, or a class's import path", metavar="NAME")
    flag("optimizer_args", dict, {}, "further arguments for the optimizer's constructor")
    flag("learning_rate", positive, None, f"the peak learning rate (1e-4; {lr_note})")
    flag("scale_lr", bool, False, "multiply the learning rate by the global batch size")
    flag("adam_beta1 beta1", beta, 0.9, "decay of the gradient's average")
    flag("adam_beta2 beta2", beta, 0.95, "decay of the squared gradient's average")
    flag("prodigy_beta3 beta3", beta, None, "Prodigy's (the root of beta2) or CAME's (0.9999)")
    flag("adam_weight_decay weight_decay", amount, 1e-4, "weight decay")
    flag("adam_epsilon epsilon", positive, 1e-8, "Adam's epsilon")
    flag("max_grad_norm", amount, 1.0, "clip gradients to this norm; 0 is off")
    flag("use_8bit_adam use_8bit", bool, False, "8-bit optimizer state, from bitsandbytes or with --use_torchao")
    flag("use_4bit", bool, False, "4-bit optimizer state, from torchao")
    flag("use_torchao", bool, False, "take the low-bit optimizer from torchao")
    flag(
        "use_cpu_offload_optimizer",
        bool,
        False,
        "keep the optimizer's state in CPU RAM, and step there",
        only=not sharded,
    )
    flag("offload_gradients", bool, False, "move an offloaded optimizer's gradients there too", only=not sharded)
    flag("prodigy_decouple", bool, False, "Prodigy: weight decay as in AdamW", only=not sharded)
    flag("prodigy_use_bias_correction", bool, False, "Prodigy: Adam's bias correction", only=not sharded)
    flag("prodigy_safeguard_warmup", bool, False, "Prodigy: keep warm-up out of its estimate", only=not sharded)

    group("schedule, noise levels and averaging")
    flag("lr_scheduler", tuple(schedules.SCHEDULES), "constant", ", ".join(schedules.SCHEDULES), metavar="NAME")
    flag("lr_scheduler_args", dict, {}, "the schedule's options, such as lr_end=0 or min_lr=1e-6")
    flag("lr_warmup_steps", whole, None, "warm-up of linear, cosine and the like (a tenth of the run, at most 500)")
    flag("lr_num_cycles", count, 1, "cycles of cosine_with_restarts")
    flag("lr_power", positive, 1.0, "exponent of polynomial and inverse")
    flag(
        "timestep_sampler",
        ("uniform", *samplers.DENSITIES),
        "uniform",
        f"uniform, {', '.join(samplers.DENSITIES)}",
        metavar="NAME",
    )
    flag("timestep_sampler_args", dict, {}, "the sampler's options, such as loc=0 scale=1")
    flag("stratified", bool, True, "spread the timesteps evenly over the global batch")
    flag("use_ema", bool, False, "keep a moving average of the weights, sample with it and export it to ema/")
    flag("ema_decay", beta, 0.999, "the most that the EMA's decay reaches")
    flag("ema_power", amount, None, "the decay rises as 1 - (1 + step / inv_gamma)^-power; 0 is constant (0.75)")
    flag("ema_inv_gamma", positive, None, "inv_gamma of that rise (1). Given alone, it sets the power to 1")

    group("memory and speed")
    flag("mixed_precision", ("no", "fp16", "bf16"), None, "the compute type (no on a CPU; bf16, or fp16 for 2b's LoRA)")
    flag("allow_tf32", bool, False, "let fp32 matmuls use TF32")
    flag(
        "recompute", ("auto", "none", "selective", "full"), None, "activation checkpointing (auto: the least that fits)"
    )
    flag("gradient_checkpointing", bool, False, "means --recompute full")
    flag("memory_budget", positive, None, "GPU memory per process (what is free)", metavar="GIB")
    flag("host_memory_budget", positive, None, "CPU RAM for offloading (what is free, less 2)", metavar="GIB")
    flag("fast_paths", bool, True, "use the faster block and adapter where they are verified to give the same")
    flag("compile", bool, False, "torch.compile each block")
    flag("offload_activations", bool, False, "keep what each recomputed block saves in CPU RAM")
    flag("base_precision", PRECISIONS, "native", "quantise the frozen weights; lossy", only=not sharded)
    flag("matmul_precision", MATMULS, "native", "multiply the frozen layers in 8 bits; lossy", only=not sharded)
    flag(
        "frame_schedule",
        frame_stage,
        None,
        "train on so many random latent frames of each clip until that share of the steps, or auto; lossy",
        nargs="+",
        metavar="FRAMES:SHARE",
    )
    flag("blocks_to_swap", whole, 0, "blocks whose frozen weights stay in CPU RAM", only=not sharded)
    flag("dry_run", bool, False, "plan memory and work for a CUDA GPU, from the configs alone, and stop")
    flag("plan_ranks", count, None, "the number of GPUs for --dry_run")
    flag("dp_replicate", count, 1, "HSDP: this many copies, each sharded over its share of ranks", only=sharded)
    flag("context_parallel", count, 1, "split each sample's tokens over this many ranks", only=sharded)
    flag("cpu_offload", bool, False, "keep shards, gradients and optimizer state in CPU RAM", only=sharded)

    group("evaluation and samples")
    flag("eval_steps", count, None, "steps between eval losses, which are measured at fixed noise")
    flag(
        "eval_data_root", str, None, "held-out clips for the eval loss, in place of four training clips", metavar="DIR"
    )
    flag("eval_share", number(float, 0, below=1), None, "hold out about this share of the clips, 16 at most")
    flag("best_by", str, "eval_loss", "the eval number whose lowest value picks the best checkpoint", metavar="NAME")
    flag("validation_prompt", str, None, "prompts to sample at step 0, at the end, and as often as asked")
    flag("sample_only", bool, False, "load --init_lora, write a video for each prompt or else each row, and stop")
    flag("validation_images", str, None, "I2V: one image, or one per prompt")
    flag("validation_last_images", str, None, "with --last_frame: one last frame, or one per prompt")
    flag("validation_controls", str, None, "with --controls: one control video, or one per prompt")
    flag("validation_prompt_separator", str, ":::", "separates prompts, and their files")
    flag("validation_steps", count, None, "steps between samples")
    flag("validation_epochs", count, None, "epochs between samples")
    flag("num_validation_videos", few, 1, "samples per prompt")
    flag("num_inference_steps", number(int, 1, 1000), 50, "denoising steps of a sample", metavar="N")
    flag("guidance_scale", amount, 6.0, "classifier-free guidance")
    flag("use_dynamic_cfg", bool, False, "the pipeline's guidance that jumps from step to step, from 1 to 1 + scale")

    group("reporting")
    flag("report_to", ("none", "tensorboard", "wandb", "all"), "none", "trackers, beside metrics.csv and report.html")
    flag("tracker_name", str, "cogtune", "the trackers' project name")
    flag("logging_dir", str, "logs", "the trackers' folder, inside --output_dir", metavar="DIR")
    flag("push_to_hub", bool, False, "upload the exports, samples and model card at the end")
    flag("hub_model_id", str, None, "the Hub repository (named after --output_dir)")
    flag("hub_private", bool, True, "make a new repository private")
    flag("hub_token", str, None, "for the Hub; never written or logged")

    def own_flag(name: str, kind: Any, default: Any, text: str = "", **more: Any) -> None:
        """Declare a script's own flag, or give one of the flags above another default."""
        name, text = name.lstrip("-").replace("-", "_"), text.replace("%", "%%")
        if f"--{name}" in parser._option_string_actions:
            name = change_default(parser, name, kind, default, text, more.get("required", False))
        else:
            flag(name, kind, default, text, **more)
        parser.own_flags = (*parser.own_flags, name)

    if add_flags:
        group("this script's own")
        add_flags(own_flag)
    return parser
