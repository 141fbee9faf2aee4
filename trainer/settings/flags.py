"""Every flag of the two training scripts. A declaration says all that is known of its flag: see `Flag` in parser.py.

A default of None is either off, or is filled in by defaults.py once the model is known. Its help then says which.
"""

import argparse
from collections.abc import Callable
from functools import partial

from ..data.layouts import LAYOUTS
from ..engine.precision import MATMULS, PRECISIONS
from ..model.lora import DEFAULT_TARGETS
from ..model.solvers import SOLVERS
from ..toolbox import checkpointing, optimizers, samplers, schedules
from .parser import Parser, ShortHelp
from .values import best_number, frame_stage, glob_repeats, number, parse_shape, text_encoding

Declare = Callable[..., None]  # flag(names, kind, default, help, **facts)
_COUNT = number(int, 1)
_FEW = number(int, 1, 2**16)
_WHOLE = number(int, 0)
_POSITIVE = number(float, above=0)
_AMOUNT = number(float, 0)
_SHARE = number(float, 0, 1)
_DECAY = number(float, 0, below=1)


def make_parser(sharded: bool, add_flags: Callable[..., None] | None = None) -> Parser:
    """Make the parser of the LoRA script, or of the `sharded` one, with any flags that a script adds."""
    data = "" if add_flags else " --data_root DIR"  # a script with flags of its own may need no clips
    parser = Parser(
        usage=f"%(prog)s --pretrained_model_name_or_path MODEL{data} [flags]",
        description=f"{_describe_script(sharded, add_flags)}\n\nDefaults are in parentheses.",
        allow_abbrev=False,
        add_help=False,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=44, width=120),
    )
    parser.add_argument("-h", "--help", action=ShortHelp, nargs=0, default=argparse.SUPPRESS)
    parser.add_argument("--help_all", action="help", help="show every flag, and not only the usual ones")

    parser.begin_group("model")
    _model_flags(parser.declare)
    parser.begin_group("data")
    _data_flags(parser.declare)
    parser.begin_group(
        "pairs: SOURCE is a column, a list file, a folder that mirrors the clips' names, or one file for all"
    )
    _pairs_flags(parser.declare)
    parser.begin_group("encoding")
    _encoding_flags(parser.declare)
    parser.begin_group("run")
    _run_flags(parser.declare, sharded)
    parser.begin_group("adapter and exports")
    _adapter_flags(parser.declare, sharded)
    parser.begin_group("optimizer")
    _optimizer_flags(parser.declare, sharded)
    parser.begin_group("schedule, noise levels and averaging")
    _schedule_flags(parser.declare)
    parser.begin_group("memory and speed")
    _memory_flags(parser.declare, sharded)
    parser.begin_group("evaluation and samples")
    _eval_flags(parser.declare)
    parser.begin_group("reporting")
    _reporting_flags(parser.declare)
    if add_flags:
        parser.begin_group("this script's own")
        add_flags(parser.declare_for_script)
        parser.check_references()
    return parser


def _describe_script(sharded: bool, add_flags: Callable[..., None] | None) -> str:
    """Return the docstring of the file that defines `add_flags`, or else say what the stock script does."""
    if docstring := getattr(add_flags, "__globals__", {}).get("__doc__"):
        return docstring.strip()
    if sharded:
        return "Train all weights of CogVideoX (or an adapter) under torchrun, with FSDP2."
    return "Train a LoRA for CogVideoX."


def _model_flags(flag: Declare) -> None:
    flag(
        "config",
        str,
        None,
        "flat YAML or TOML keyed by flag name; the command line wins",
        metavar="FILE",
        path=True,
        single=True,
        short_help=True,
        stored=False,
    )
    flag(
        "pretrained_model_name_or_path",
        str,
        None,
        "a Hub name, or a folder in diffusers' layout",
        metavar="MODEL",
        short_help=True,
        for_exports=True,
    )
    flag("revision", str, None, "branch, tag or commit of a Hub model", for_exports=True)
    flag("variant", str, None, "variant of the weight files, such as fp16", for_exports=True)
    flag("cache_dir", str, None, "where Hub downloads go", metavar="DIR", path=True, for_output=True, for_exports=True)


def _data_flags(flag: Declare) -> None:
    flag(
        "instance_data_root data_root",
        str,
        None,
        "the folder of clips",
        metavar="DIR",
        path=True,
        single=True,
        short_help=True,
    )
    flag(
        "dataset_name",
        str,
        None,
        "a Hub dataset or a folder; with --data_root, only its listing is used",
        path=True,
        single=True,
    )
    flag("dataset_config_name", str, None, "the folder of that dataset to use", needs="dataset_name")
    flag(
        "dataset_file",
        str,
        None,
        "a CSV, JSON or JSON Lines table of files and captions",
        metavar="FILE",
        path=True,
        single=True,
    )
    flag("dataset_layout", LAYOUTS, None, "when several fit: list files, a table, or captions beside the clips")
    flag("video_column", str, None, "the list file or the column that names the clips", path=True)
    flag("caption_column", str, None, "the list file or the column that holds the captions", path=True)
    flag("caption_encoding", text_encoding, None, "of text files that are not Unicode, such as gbk", metavar="NAME")
    flag(
        "id_token",
        str,
        None,
        "the trigger word, put before every caption",
        short_help=True,
        fixed=True,
        for_exports=True,
    )
    flag("height", _COUNT, None, "in pixels, a multiple of 16 (the model's)", for_exports=True)
    flag("width", _COUNT, None, "in pixels, a multiple of 16 (the model's)", for_exports=True)
    flag("max_num_frames", _COUNT, None, "frames per clip, 8k+1 (the model's)", short_help=True, for_exports=True)
    flag(
        "fps",
        number(float, 0.01, 1000),
        None,
        "frames per second to pick from each clip (the model's)",
        for_exports=True,
    )
    flag(
        "video_resolution_buckets",
        parse_shape,
        None,
        "train at several shapes; each clip takes the nearest",
        nargs="+",
        metavar="FxHxW",
        for_clips=True,
        for_exports=True,
    )
    for name in ("frame", "height", "width"):
        text = "as in cogvideox-factory: each combination is a bucket"
        flag(f"{name}_buckets", _COUNT, None, text, nargs="+", for_clips=True)
    flag(
        "auto_buckets",
        bool,
        False,
        "give each clip its own length and aspect ratio, up to the size above",
        for_clips=True,
    )
    flag(
        "keep_whole",
        bool,
        False,
        "take frames from a clip's first to its last, at whatever speed that needs",
        for_clips=True,
    )
    flag(
        "windows",
        _WHOLE,
        1,
        "take up to this many windows of each clip, spread over it; 0 is as many as fit",
        for_clips=True,
    )
    flag(
        "window_stride",
        _POSITIVE,
        None,
        "start a window of each clip every so many seconds; they may overlap, and --windows limits their count",
        metavar="SECONDS",
        for_clips=True,
    )
    flag(
        "repeats",
        glob_repeats,
        None,
        "clips whose names match come up N times an epoch",
        nargs="+",
        metavar="GLOB=N",
        for_clips=True,
    )
    flag(
        "caption_variants",
        bool,
        False,
        "each line of a caption is a caption, and one is drawn for each sample",
        for_clips=True,
    )
    flag(
        "class_data_dir",
        str,
        None,
        "regularisation clips, which get no --id_token",
        metavar="DIR",
        path=True,
        single=True,
        for_clips=True,
    )
    flag("class_prompt", str, None, "the caption of regularisation clips that have none", needs="class_data_dir")
    flag(
        "class_share",
        number(float, above=0, below=1),
        0.5,
        "the share of steps that use regularisation clips",
        idle_without="class_data_dir",
    )
    flag(
        "video_reshape_mode",
        ("center", "random", "none"),
        "center",
        "where to crop each clip; none is another name for random",
    )
    flag("skip_frames_start", _WHOLE, 0, "source frames to drop from the start", for_clips=True)
    flag("skip_frames_end", _WHOLE, 0, "source frames to drop from the end", for_clips=True)
    flag(
        "random_flip",
        _SHARE,
        0.0,
        "probability of mirroring a clip; 0.5 if no number follows",
        nargs="?",
        const=0.5,
        for_clips=True,
    )
    flag("caption_dropout_p", _SHARE, 0.0, "share of samples given the empty prompt")
    flag("noised_image_dropout", _SHARE, 0.05, "I2V: share of samples whose image is zeroed")
    flag(
        "image_latent_scale",
        _POSITIVE,
        None,
        "I2V: factor on the encoded image (the stock pipeline's)",
        fixed=True,
        for_exports=True,
    )
    flag("check_data", bool, False, "write data_report.html and stop; loads no weights", short_help=True)
    flag("skip_bad_clips", bool, False, "train on the clips that are usable", short_help=True, for_clips=True)


def _pairs_flags(flag: Declare) -> None:
    flag(
        "controls",
        str,
        None,
        "a control video for each clip, such as its depth or pose",
        metavar="SOURCE",
        single=True,
        for_clips=True,
    )
    flag(
        "masks",
        str,
        None,
        "a still or moving mask for each clip: the loss counts where it is white",
        metavar="SOURCE",
        single=True,
        for_clips=True,
    )
    flag("allow_missing_masks", bool, False, "all of a clip counts if it has no mask", idle_without="masks")
    flag("unmasked_weight", _SHARE, 0.0, "how much the black of a mask counts", idle_without="masks")
    flag(
        "last_frame",
        _SHARE,
        0.0,
        "I2V: share of samples given their last frame too; 1 if no number follows",
        nargs="?",
        const=1.0,
        for_clips=True,
    )


def _encoding_flags(flag: Declare) -> None:
    flag(
        "latent_cache_dir",
        str,
        "./.cache/cogtune",
        "where encodings live, shared between runs",
        metavar="DIR",
        path=True,
    )
    flag("cache_only", bool, False, "encode the clips and captions into the cache, and stop")
    flag("dataloader_num_workers", number(int, 0, 1024), 1, "clips decoded in threads ahead of the VAE")
    flag("enable_tiling", bool, True, "run the VAE in tiles: less memory, slightly different latents")
    flag("enable_slicing", bool, False, "no effect: clips are always encoded one at a time")
    flag("pin_memory", bool, False, "no effect: batches are always pinned on their way to a GPU")
    flag("enable_model_cpu_offload", bool, False, "no effect: T5 and the VAE are always unloaded during training")


def _run_flags(flag: Declare, sharded: bool) -> None:
    flag(
        "output_dir",
        str,
        "cogvideox-full" if sharded else "cogvideox-lora",
        "where results go",
        metavar="DIR",
        path=True,
        short_help=True,
        for_output=True,
    )
    flag(
        "overwrite_output_dir", bool, False, "start afresh there, moving the earlier run to replaced-N/", one_time=True
    )
    flag("seed", _WHOLE, 0, "for clip order, noise, timesteps and dropout (0)")
    flag("train_batch_size", _FEW, 1, "samples per process and micro-batch", short_help=True)
    flag("gradient_accumulation_steps", _FEW, 1, "micro-batches per step", short_help=True)
    flag(
        "num_train_epochs",
        _COUNT,
        1,
        "length of the run, unless --max_train_steps is given",
        replaces="max_train_steps",
    )
    flag(
        "max_train_steps",
        _WHOLE,
        None,
        "length of the run in optimizer steps; 0 only evaluates --init_lora",
        short_help=True,
    )
    flag("stop_at_step", _COUNT, None, "save and stop after this step, leaving the schedule as it is", one_time=True)
    flag("checkpointing_steps", _COUNT, 500, "steps between checkpoints; the last step has one too", short_help=True)
    flag("checkpoints_total_limit", _COUNT, None, "how many checkpoints to keep")
    flag(
        "resume_from_checkpoint",
        str,
        None,
        "a path, a folder's name, or latest (afresh if there is none)",
        path=True,
        short_help=True,
        one_time=True,
        for_output=True,
    )
    flag("nccl_timeout", number(int, 1, 10**9), 1800, "seconds that a process waits for the others")


def _adapter_flags(flag: Declare, sharded: bool) -> None:
    rank_help = "the adapter's rank; unset trains all weights" if sharded else "the adapter's rank"
    flag(
        "rank",
        _COUNT,
        None if sharded else 128,
        rank_help,
        short_help=True,
        for_adapter=True,
        fixed=True,
        for_exports=True,
    )
    flag(
        "lora_alpha",
        _POSITIVE,
        None,
        "the adapter is scaled by alpha / rank (the rank)",
        for_adapter=True,
        fixed=True,
        for_exports=True,
    )
    flag(
        "target_modules",
        str,
        list(DEFAULT_TARGETS),
        "endings of the linear layers to adapt",
        nargs="+",
        for_adapter=True,
        fixed=True,
    )
    flag(
        "init_lora",
        str,
        None,
        "start from this adapter, with its rank and layers: a file, or a URL with #sha256=...",
        metavar="FILE",
        path=True,
        single=True,
        short_help=True,
        for_adapter=True,
    )
    flag(
        "init_lora_scale",
        _POSITIVE,
        1.0,
        "that adapter's strength; alpha / rank, if its file records no alpha",
        idle_without="init_lora",
    )
    flag(
        "lora_formats",
        tuple(checkpointing.LORA_FILES),
        ["diffusers"],
        "file formats to export; diffusers is always written",
        nargs="+",
        for_adapter=True,
        for_exports=True,
    )
    flag(
        "save_dtype",
        ("fp32", "bf16", "fp16"),
        None,
        "type of the exported weights (fp32 for an adapter, else the base's type)",
        for_output=True,
        for_exports=True,
    )
    flag("export_steps", _COUNT, None, "also write loadable weights to export-N/ this often", shown=sharded)


def _optimizer_flags(flag: Declare, sharded: bool) -> None:
    lr_note = "1e-5 without --rank" if sharded else "3e-4 for Muon, 1.0 for Prodigy"
    flag(
        "optimizer",
        str,
        "adamw",
        f"{', '.join(optimizers.OPTIMIZERS)}, or a class's import path",
        metavar="NAME",
        fixed=True,
    )
    flag("optimizer_args", dict, {}, "further arguments for the optimizer's constructor")
    flag("learning_rate", _POSITIVE, None, f"the peak learning rate (1e-4; {lr_note})", short_help=True)
    flag("scale_lr", bool, False, "multiply the learning rate by the global batch size")
    flag("adam_beta1 beta1", _DECAY, 0.9, "decay of the gradient's average")
    flag("adam_beta2 beta2", _DECAY, 0.95, "decay of the squared gradient's average")
    flag("prodigy_beta3 beta3", _DECAY, None, "Prodigy's (the root of beta2) or CAME's (0.9999)")
    flag("adam_weight_decay weight_decay", _AMOUNT, 1e-4, "weight decay")
    flag("adam_epsilon epsilon", _POSITIVE, 1e-8, "Adam's epsilon")
    flag("max_grad_norm", _AMOUNT, 1.0, "clip gradients to this norm; 0 is off")
    flag("use_8bit_adam use_8bit", bool, False, "8-bit optimizer state, from bitsandbytes or with --use_torchao")
    flag("use_4bit", bool, False, "4-bit optimizer state, from torchao")
    flag("use_torchao", bool, False, "take the low-bit optimizer from torchao")
    flag(
        "use_cpu_offload_optimizer",
        bool,
        False,
        "keep the optimizer's state in CPU RAM, and step there",
        shown=not sharded,
    )
    flag(
        "offload_gradients",
        bool,
        False,
        "move an offloaded optimizer's gradients there too",
        shown=not sharded,
        needs="use_cpu_offload_optimizer",
    )
    flag("prodigy_decouple", bool, False, "Prodigy: weight decay as in AdamW", shown=not sharded)
    flag("prodigy_use_bias_correction", bool, False, "Prodigy: Adam's bias correction", shown=not sharded)
    flag("prodigy_safeguard_warmup", bool, False, "Prodigy: keep warm-up out of its estimate", shown=not sharded)


def _schedule_flags(flag: Declare) -> None:
    flag(
        "lr_scheduler",
        tuple(schedules.SCHEDULES),
        "constant",
        ", ".join(schedules.SCHEDULES),
        metavar="NAME",
        short_help=True,
    )
    flag("lr_scheduler_args", dict, {}, "the schedule's options, such as lr_end=0 or min_lr=1e-6")
    flag("lr_warmup_steps", _WHOLE, None, "warm-up of linear, cosine and the like (a tenth of the run, at most 500)")
    flag("lr_num_cycles", _COUNT, 1, "cycles of cosine_with_restarts")
    flag("lr_power", _POSITIVE, 1.0, "exponent of polynomial and inverse")
    flag(
        "timestep_sampler",
        ("uniform", *samplers.DENSITIES),
        "uniform",
        f"uniform, {', '.join(samplers.DENSITIES)}",
        metavar="NAME",
    )
    flag("timestep_sampler_args", dict, {}, "the sampler's options, such as loc=0 scale=1")
    flag("stratified", bool, True, "spread the timesteps evenly over the global batch")
    flag(
        "use_ema",
        bool,
        False,
        "keep a moving average of the weights, sample with it and export it to ema/",
        short_help=True,
    )
    flag("ema_decay", _DECAY, 0.999, "the most that the EMA's decay reaches", idle_without="use_ema")
    flag(
        "ema_power",
        _AMOUNT,
        None,
        "the decay rises as 1 - (1 + step / inv_gamma)^-power; 0 is constant (0.75)",
        idle_without="use_ema",
    )
    flag(
        "ema_inv_gamma",
        _POSITIVE,
        None,
        "inv_gamma of that rise (1). Given alone, it sets the power to 1",
        idle_without="use_ema",
    )


def _memory_flags(flag: Declare, sharded: bool) -> None:
    flag("mixed_precision", ("no", "fp16", "bf16"), None, "the compute type (no on a CPU; bf16, or fp16 for 2b's LoRA)")
    flag("allow_tf32", bool, False, "let fp32 matmuls use TF32")
    flag(
        "recompute", ("auto", "none", "selective", "full"), None, "activation checkpointing (auto: the least that fits)"
    )
    flag("gradient_checkpointing", bool, False, "means --recompute full")
    flag("memory_budget", _POSITIVE, None, "GPU memory per process (what is free)", metavar="GIB", short_help=True)
    flag("host_memory_budget", _POSITIVE, None, "CPU RAM for offloading (what is free, less 2)", metavar="GIB")
    flag("fast_paths", bool, True, "use the faster block and adapter where they are verified to give the same")
    flag("compile", bool, False, "torch.compile each block", short_help=True)
    flag("offload_activations", bool, False, "keep what each recomputed block saves in CPU RAM")
    flag(
        "base_precision", PRECISIONS, "native", "quantise the frozen weights; lossy", shown=not sharded, short_help=True
    )
    flag("matmul_precision", MATMULS, "native", "multiply the frozen layers in 8 bits; lossy", shown=not sharded)
    flag(
        "frame_schedule",
        frame_stage,
        None,
        "train on FRAMES random latent frames of each clip until SHARE of the run is done; or auto, or none. Lossy",
        nargs="+",
        metavar="FRAMES:SHARE",
    )
    flag("blocks_to_swap", _WHOLE, 0, "blocks whose frozen weights stay in CPU RAM", shown=not sharded)
    flag(
        "dry_run", bool, False, "plan memory and work for a CUDA GPU, from the configs alone, and stop", short_help=True
    )
    flag("plan_ranks", _COUNT, None, "the number of GPUs for --dry_run", needs="dry_run")
    flag("dp_replicate", _COUNT, 1, "HSDP: this many copies, each sharded over its share of the GPUs", shown=sharded)
    flag(
        "context_parallel", _COUNT, 1, "split each sample's tokens over this many GPUs", shown=sharded, short_help=True
    )
    flag("cpu_offload", bool, False, "keep shards, gradients and optimizer state in CPU RAM", shown=sharded)


def _eval_flags(flag: Declare) -> None:
    flag("eval_steps", _COUNT, None, "steps between eval losses, which are measured at fixed noise")
    flag(
        "eval_data_root",
        str,
        None,
        "held-out clips for the eval loss, in place of four training clips",
        metavar="DIR",
        path=True,
        single=True,
        replaces="eval_share",
        for_clips=True,
    )
    flag(
        "eval_share",
        number(float, 0, below=1),
        None,
        "hold out about this share of the clips, 16 at most",
        short_help=True,
        replaces="eval_data_root",
    )
    flag(
        "best_by",
        best_number,
        "eval_loss",
        "the eval number whose lowest value picks the best checkpoint; with NAME:max, its highest",
        metavar="NAME",
    )
    flag(
        "scores_file",
        str,
        None,
        "with --max_train_steps 0: add a row for each clip to this CSV file",
        metavar="FILE",
        path=True,
        single=True,
        one_time=True,
    )
    flag(
        "validation_prompt",
        str,
        None,
        "prompts to sample at step 0, at the end, and as often as asked",
        short_help=True,
    )
    flag(
        "sample_only",
        bool,
        False,
        "load --init_lora, write a video for each --validation_prompt (without one, for each clip), and stop",
    )
    flag(
        "validation_images",
        str,
        None,
        "I2V: one image, or one per prompt",
        short_help=True,
        idle_without="validation_prompt",
    )
    flag(
        "validation_last_images",
        str,
        None,
        "with --last_frame: one last frame, or one per prompt",
        needs="last_frame",
        idle_without="validation_prompt",
    )
    flag(
        "validation_controls",
        str,
        None,
        "with --controls: one control video, or one per prompt",
        needs="controls",
        idle_without="validation_prompt",
    )
    flag("validation_prompt_separator", str, ":::", "separates prompts, and their files")
    flag("validation_steps", _COUNT, None, "steps between samples", short_help=True, idle_without="validation_prompt")
    flag("validation_epochs", _COUNT, None, "epochs between samples", idle_without="validation_prompt")
    flag("num_validation_videos", _FEW, 1, "samples per prompt", idle_without="validation_prompt")
    flag("num_inference_steps", number(int, 1, 1000), 50, "denoising steps of a sample", for_sampling=True)
    flag("guidance_scale", _AMOUNT, 6.0, "classifier-free guidance", for_sampling=True)
    flag(
        "use_dynamic_cfg",
        bool,
        False,
        "the pipeline's guidance that jumps from step to step, from 1 to 1 + scale",
        for_sampling=True,
    )
    flag("solver", SOLVERS, "stock", "the model's own, or one that needs about half the steps", for_sampling=True)
    flag("guidance_share", _SHARE, 1.0, "guide only this first share of the steps", for_sampling=True)


def _reporting_flags(flag: Declare) -> None:
    flag("report_to", ("none", "tensorboard", "wandb", "all"), "none", "trackers, beside metrics.csv and report.html")
    flag("tracker_name", str, "cogtune", "the trackers' project name", idle_without="report_to")
    flag(
        "logging_dir",
        str,
        "logs",
        "the trackers' folder, inside --output_dir",
        metavar="DIR",
        path=True,
        idle_without="report_to",
    )
    flag("push_to_hub", bool, False, "upload the exports, samples and model card at the end", for_output=True)
    flag(
        "hub_model_id",
        str,
        None,
        "the Hub repository (named after --output_dir)",
        idle_without="push_to_hub",
        for_output=True,
    )
    flag("hub_private", bool, True, "make a new repository private", idle_without="push_to_hub", for_output=True)
    flag("hub_token", str, None, "for the Hub; never written or logged", stored=False)
