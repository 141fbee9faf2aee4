"""Train a LoRA for a text-to-video CogVideoX (2b, 5b or 1.5-5B). The whole job is in this file: read it top to bottom.

    python train_minimal.py --pretrained_model_name_or_path zai-org/CogVideoX-2b --data_root clips

Use `torchrun --nproc_per_node 8` for several GPUs. Each clip, such as clips/a.mp4, takes its caption from clips/a.txt.
Run the same command again to resume. It needs only common/, and gives train_cogvideox_lora.py's weights, to rounding.

It plans no memory. At the native size it needs 19.7 GiB of GPU memory for 5b, and 31.1 GiB for 1.5-5B (both counted).
"""

import argparse
import glob
import hashlib
import math
import os
import warnings
from argparse import Namespace
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import av
import torch
import torch.nn.functional as F
from av.video.reformatter import Interpolation
from torch import Tensor, nn
from torchvision.transforms.functional import center_crop
from tqdm import tqdm

from common import __version__, checkpointing, optimizers, rope, samplers, schedules
from common.device import autocast, best_device, clip_gradients, describe_device, is_cudnn_attention_faulty
from common.ema import ema_decay, ema_weights, init_ema, update_ema

# torchrun starts one process per GPU, and plain `python` is rank 0 of 1.
RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
USE_FULL = "use train_cogvideox_lora.py"  # for whatever this script would get wrong
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif")


class Clip(NamedTuple):
    path: Path
    caption: str
    frames: list[int]  # those of the file that are trained on


class Encoded(NamedTuple):
    """A clip as the model learns it. The VAE gives a Gaussian over latents, and not one latent."""

    mean: Tensor  # (1, latent frames, 16, height / 8, width / 8)
    std: Tensor
    text: Tensor  # T5's output: (1, 226, 4096)


class Data(NamedTuple):
    clips: list[Encoded]
    alphas_cumprod: Tensor  # the noise schedule: the signal's share at each timestep
    scaling_factor: float  # from the VAE's latents to the transformer's
    frames_per_token: int  # 1.5 takes latent frames in pairs


# ---- The model, the loss and the loop ----


def add_adapter(model: Any, rank: int, seed: int) -> dict[str, nn.Parameter]:
    """Turn each attention projection W into W + B A. Returns the thin matrices A and B, which are all that trains."""
    from peft import LoraConfig

    model.requires_grad_(False)
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    params = checkpointing.named_trainable(model)
    for name, p in params.items():  # B starts at zero, so the model starts as the base. Both are kept in fp32
        bound = p.shape[1] ** -0.5 if "lora_A" in name else 0
        p.data = torch.empty(p.shape).uniform_(-bound, bound, generator=samplers.keyed_generator(seed, name))
    return params


def diffusion_loss(model: Any, config: Any, batch: list[Tensor], alphas_cumprod: Tensor, dtype: torch.dtype) -> Tensor:
    """Mix each clip with noise, and return the error of the model's prediction."""
    clean, noise, timesteps, text = batch

    # Timestep 0 is almost the clean clip, and 999 is pure noise. If you change this, sample with the same change.
    alpha_bar = alphas_cumprod[timesteps.cpu()].view(-1, 1, 1, 1, 1)
    signal = alpha_bar.sqrt().to(clean)
    sigma = (1 - alpha_bar).sqrt().to(clean)
    noisy = signal * clean + sigma * noise
    target = signal * noise - sigma * clean  # "v": the model learns this, from which both clip and noise follow

    # Rotary tables tell attention each token's frame, row and column. They are None for 2b, which adds positions.
    _, frames, _, height, width = noisy.shape
    rotary = rope.rotary_tables(config, frames, height, width, noisy.device)
    with autocast(noisy.device, dtype):
        prediction = model(noisy.to(dtype), text, timesteps, image_rotary_emb=rotary).sample
    return F.mse_loss(prediction.float(), target)


def train(args: Namespace, model: Any, data: Data, record: dict, device: torch.device, dtype: torch.dtype) -> None:
    """Take the steps that are left, and export the adapter. The `record` goes into each checkpoint."""
    params = add_adapter(model, args.rank, args.seed)
    model.to(device).train()
    model.enable_gradient_checkpointing()  # recompute each block in the backward pass, to save memory
    ddp_model = nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model  # it averages the gradients

    total_steps = record["total_steps"]
    optimizer = optimizers.make_optimizer("adamw", params, args.learning_rate)
    lr_at = schedules.make_schedule(args.lr_scheduler, args.learning_rate, total_steps, record["warmup_steps"])
    ema = init_ema(params)

    # Every random draw is a function of (seed, step), so a resume has no data loader or generator to restore.
    checkpoints = checkpointing.list_checkpoints(args.output_dir)
    first_step = checkpointing.load_state(checkpoints[-1], params, optimizer, ema) if checkpoints else 0
    print(f"clips: {len(data.clips)}, steps done: {first_step}, steps to go: {max(0, total_steps - first_step)}")
    if RANK == 0 and first_step < total_steps:
        keep_finished_export(args.output_dir, first_step)

    for step in range(first_step, total_steps):
        batch = [tensor.to(device) for tensor in draw_batch(args, data, step)]
        loss = diffusion_loss(ddp_model, model.config, batch, data.alphas_cumprod, dtype)
        loss.backward()

        grad_norm = clip_gradients(params, max_norm=1.0)
        if not grad_norm.isfinite():
            raise SystemExit(f"step {step + 1} diverged: start again with a lower --learning_rate")
        optimizers.set_lr(optimizer, lr_at(step))
        optimizer.step()
        optimizer.zero_grad()
        update_ema(ema, params, ema_decay(step, args.ema_decay, record["ema_power"]))

        done = step + 1
        if RANK == 0:
            print(f"step {done}: loss {loss.item():.4f}, gradient norm {grad_norm.item():.4f}, lr {lr_at(step):.2e}")
        if RANK == 0 and (done % args.checkpointing_steps == 0 or done == total_steps):
            with checkpointing.atomic_folder(args.output_dir / f"checkpoint-{done}") as folder:  # all or nothing
                checkpointing.save_state(folder, done, params, optimizer, ema, notes=record)
                save_adapter(args, params, folder)
            checkpointing.prune_checkpoints(args.output_dir, keep=2)

    if RANK == 0:
        save_adapter(args, params, args.output_dir)
        with ema_weights(ema, params):
            save_adapter(args, params, args.output_dir / "ema")
        print(f"wrote {args.output_dir / 'pytorch_lora_weights.safetensors'}")


def draw_batch(args: Namespace, data: Data, step: int) -> list[Tensor]:
    """Return this rank's share of a step's global batch: scaled latents, noise, timesteps and text embeddings."""
    global_batch = args.train_batch_size * WORLD_SIZE
    steps_per_epoch = math.ceil(len(data.clips) / global_batch)
    epoch, index = divmod(step, steps_per_epoch)
    shuffle = samplers.keyed_generator(args.seed, "order", epoch)
    order = torch.randperm(len(data.clips), generator=shuffle)
    start = global_batch * torch.randperm(steps_per_epoch, generator=shuffle)[index]

    # Stratified: each sample's timestep comes from its own part of the range, which makes the gradient less noisy.
    uniforms = samplers.draw_uniforms(global_batch, samplers.keyed_generator(args.seed, "timesteps", step))
    short_side = min(args.height, args.width)
    timesteps = samplers.timesteps_from_uniforms(uniforms, data.alphas_cumprod, args.timestep_sampler, None, short_side)

    samples = []
    for place in range(RANK * args.train_batch_size, (RANK + 1) * args.train_batch_size):
        mean, std, text = data.clips[order[(start + place) % len(order)]]
        generator = samplers.keyed_generator(args.seed, step, place)  # by place in the global batch, not by rank
        torch.rand(5, generator=generator, dtype=torch.float64)  # skip the full script's draws for flips and dropout
        padding = -mean.shape[1] % data.frames_per_token  # an odd count gets its first frame twice
        noise = torch.randn(1, padding + mean.shape[1], *mean.shape[2:], generator=generator)
        latents = data.scaling_factor * (mean + std * torch.randn(mean.shape, generator=generator))
        latents = torch.cat([latents[:, :padding], latents], dim=1)
        samples.append((latents, noise, timesteps[place].view(1), text))
    return [torch.cat(tensors) for tensors in zip(*samples)]


def save_adapter(args: Namespace, params: dict[str, nn.Parameter], folder: Path) -> None:
    """Write the adapter so that `pipe.load_lora_weights(folder)` loads it. sample.py reads the notes in its header."""
    adapter: checkpointing.Adapter = {}
    for name, down in params.items():
        if ".lora_A" in name:
            layer = name.partition(".lora_A")[0]
            adapter[layer] = (down, params[f"{layer}.lora_B.default.weight"])
    header = {"shape": f"{args.max_num_frames}x{args.height}x{args.width}", "fps": str(args.fps)}
    base = args.pretrained_model_name_or_path
    if os.path.isdir(base):  # its path stays on this machine
        header["base_folder"] = checkpointing.remember_folder(Path(base))
    else:
        header["base_model"] = base
    checkpointing.write_adapter(folder, adapter, notes=header)


def keep_finished_export(folder: Path, step: int) -> None:
    """Move a finished run's export to export-N/, before a longer run replaces it."""
    for name in ("ema", "pytorch_lora_weights.safetensors"):
        if (folder / name).exists():
            (folder / f"export-{step}").mkdir(exist_ok=True)
            checkpointing.move(folder / name, folder / f"export-{step}" / name)


# ---- Encode every clip and caption once, and keep the results in RAM ----


@torch.no_grad()
def encode(args: Namespace, pipe: Any, clips: list[Clip], device: torch.device) -> Data:
    pipe.text_encoder.to(device)
    pipe.vae.to(device).enable_tiling()
    config = pipe.transformer.config
    encoded = []
    for clip in tqdm(clips, "encoding", disable=RANK > 0):
        length = config.max_text_seq_length
        text, _ = pipe.encode_prompt(clip.caption, None, False, max_sequence_length=length, device=device)
        pixels = read_pixels(clip, args.height, args.width) / 127.5 - 1
        # The VAE shrinks each side 8 times and time 4 times, into 16 channels. It takes the channels before the frames.
        posterior = pipe.vae.encode(pixels.transpose(0, 1)[None].to(device, pipe.vae.dtype)).latent_dist
        mean = posterior.mean.transpose(1, 2).float().cpu()
        std = posterior.std.transpose(1, 2).float().cpu()
        encoded.append(Encoded(mean, std, text.cpu()))
    alphas_cumprod = pipe.scheduler.alphas_cumprod.double()
    return Data(encoded, alphas_cumprod, pipe.vae.config.scaling_factor, config.patch_size_t or 1)


def read_pixels(clip: Clip, height: int, width: int) -> Tensor:
    """Decode a clip's frames as uint8 (frames, 3, height, width)."""
    pictures = {}
    with av.open(clip.path) as file:
        stream: Any = file.streams.best("video")
        for index, frame in zip(range(clip.frames[-1] + 1), file.decode(stream)):
            if index in clip.frames:
                pictures[index] = to_pixels(frame, height, width)
    return torch.stack([pictures[index] for index in clip.frames])


def to_pixels(frame: Any, height: int, width: int) -> Tensor:
    """Convert a decoded frame to uint8 (3, height, width): turned upright, scaled to cover the size, and cropped."""
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    is_untagged_hd = frame.colorspace == 2 and (frame.width >= 1280 or frame.height > 576)  # players assume BT.709
    rgb = frame.reformat(format="rgb24", src_colorspace="ITU709" if is_untagged_hd else None, interpolation=exact)
    pixels = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1)
    pixels = pixels.rot90(round(frame.rotation / 90), (1, 2))
    scale = max(height / pixels.shape[1], width / pixels.shape[2])
    size = [round(side * scale) for side in pixels.shape[1:]]
    pixels = F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0]
    return center_crop(pixels, [height, width])


# ---- Checks, which all come before any weights load. Each raises ValueError ----


def choose_device() -> tuple[torch.device, torch.dtype]:
    """Return this process's device, and the type of the frozen weights and the activations."""
    with warnings.catch_warnings(record=True, action="always") as complaints:  # such as that the driver is too old
        device = best_device()
    print(f"device: {describe_device(device)}")
    if device.type == "cpu" and (complaints or torch.cuda.device_count()):
        raise ValueError(
            f"torch cannot use the GPU or its driver: {USE_FULL} to see why, or set CUDA_VISIBLE_DEVICES=-1"
        )
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise ValueError(f"this GPU has no bf16: {USE_FULL}, which trains in fp16 there")
    if int(os.environ.get("LOCAL_WORLD_SIZE", WORLD_SIZE)) < WORLD_SIZE:
        raise ValueError(f"this script runs on one machine: {USE_FULL}")
    return device, torch.float32 if device.type == "cpu" else torch.bfloat16


def with_sizes(args: Namespace) -> Namespace:
    """Return the flags, with the model's own size and fps where they give none."""
    from diffusers import CogVideoXTransformer3DModel

    config = CogVideoXTransformer3DModel.load_config(args.pretrained_model_name_or_path, subfolder="transformer")
    if config["in_channels"] != config["out_channels"] or config.get("quantization_config"):
        raise ValueError(f"this script trains text-to-video models that are not quantised: {USE_FULL}")
    if config.get("patch_size_t"):  # CogVideoX 1.5, whose config does not give the size that it was trained at
        native = (81, 768, 1360, 16)
    else:
        native = (config["sample_frames"], 8 * config["sample_height"], 8 * config["sample_width"], 8)
    sized = Namespace(**vars(args))
    for name, value in zip(("max_num_frames", "height", "width", "fps"), native):
        setattr(sized, name, getattr(args, name) or value)
    if sized.max_num_frames % 8 != 1 or sized.height % 16 or sized.width % 16:
        raise ValueError("--max_num_frames must be 8k+1, and --height and --width multiples of 16")
    return sized


def find_clips(args: Namespace, is_new_run: bool) -> list[Clip]:
    """List the clips with their captions and frames. A run that has begun is not refused for its files."""
    paths = [args.data_root / name for name in sorted(glob.glob("**/*.*", root_dir=args.data_root, recursive=True))]
    videos = [path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES]
    for path in sorted({*paths} - {*videos}):
        has_caption = path.suffix != ".txt" and path.with_suffix(".txt").exists()
        if is_new_run and (has_caption or path.stem in ("metadata", "videos", "prompts")):
            raise ValueError(f"this script would leave out {path}: {USE_FULL}, which reads photos and tables too")
    if not videos:
        raise ValueError(f"there is no mp4 or other video in {args.data_root}")

    captions, times = {}, {}
    for path in videos:
        try:
            captions[path] = " ".join(path.with_suffix(".txt").read_text(encoding="utf-8-sig").split())
            times[path] = frame_times(path, args.max_num_frames, args.fps, is_new_run)
        except (OSError, ValueError, TypeError, UnboundLocalError, av.FFmpegError) as error:
            raise ValueError(f"cannot use {path} or its caption (a UTF-8 .txt of the same name): {error}") from error
        if not captions[path] or "\0" in captions[path]:
            raise ValueError(f"the caption of {path} is empty, or is not UTF-8")

    # If most files have just the frames that we need, they were cut for training, and keep all of them.
    count = args.max_num_frames
    is_precut = sum(len(own) == count for own in times.values()) > len(videos) / 2
    clips = []
    for path in videos:
        frames = pick_frames(times[path], count, args.fps)
        keeps_every_frame = is_precut and len(times[path]) == count
        if keeps_every_frame or (frames is None and not is_new_run):
            frames = torch.linspace(0, len(times[path]) - 1, count).round().long().tolist()
        if frames is None:
            needed = f"{count} frames at {args.fps:g} fps"
            raise ValueError(f"cannot use {path} as its {times[path][-1]:.1f} s are too short for {needed}: {USE_FULL}")
        clips.append(Clip(path, captions[path], frames))
    return clips


def frame_times(path: Path, count: int, fps: float, is_strict: bool) -> Tensor:
    """Return the seconds at which a file's first frames are shown, as far as `count` frames at `fps` need."""
    stamps: list[float] = []
    with av.open(path) as file:
        stream: Any = file.streams.best("video")
        for frame in file.decode(stream):
            stamps.append(frame.time)
            if len(stamps) > count and stamps[-1] - stamps[0] > count / fps:
                break
        if is_strict and needs_correcting(frame, stream):
            raise ValueError(f"it is HDR, wide-gamut, mirrored, tilted, anamorphic or interlaced: {USE_FULL}")
    return torch.tensor(stamps, dtype=torch.float64) - stamps[0]


def needs_correcting(frame: Any, stream: Any) -> bool:
    """Whether a player would do more to this frame than `to_pixels` does."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = memoryview(bytes(matrix)).cast("i")[:5] if matrix else (1, 0, 0, 0, 1)
    is_mirrored = a * d < b * c
    is_anamorphic = (stream.sample_aspect_ratio or 1) != 1
    is_hdr = frame.color_trc in (16, 18) or frame.color_primaries in (9, 11, 12)
    return bool(is_mirrored or is_anamorphic or is_hdr or frame.rotation % 90 or frame.interlaced_frame)


def pick_frames(times: Tensor, count: int, fps: float) -> list[int] | None:
    """Return the nearest frame to each moment, so that a clip keeps its true speed, or None if it is too short."""
    moments = torch.arange(count) / fps
    half_gap = 0.49 * times.diff().median().nan_to_num()  # a single frame has no gaps
    if moments[-1] > times[-1] + half_gap:
        if moments[-1] > 1.05 * times[-1]:
            return None
        moments = moments * times[-1] / moments[-1]  # a clip that falls just short is slowed by a few percent
    return (torch.searchsorted(times, moments + half_gap, right=True) - 1).tolist()


def describe_run(typed: Namespace, clips: list[Clip]) -> dict:
    """Return what each checkpoint records of the run, after checking that the output folder holds no other."""
    global_batch = typed.train_batch_size * WORLD_SIZE
    may_change = ("output_dir", "max_train_steps", "checkpointing_steps", "train_batch_size")
    flags = {name: value for name, value in vars(typed).items() if name not in may_change}
    flags["data_root"] = [str(clip.path.relative_to(typed.data_root)) for clip in clips]
    flags["train_batch_size x GPUs"] = global_batch
    digest = hashlib.sha256()
    for clip in clips:
        digest.update(clip.path.read_bytes() + clip.caption.encode())
    total_steps = typed.max_train_steps or math.ceil(len(clips) / global_batch)
    record = {
        "minimal_flags": flags,
        "data": digest.hexdigest(),
        "total_steps": total_steps,
        "versions": {"cogtune": __version__} | {name: version(name) for name in ("torch", "diffusers", "peft", "av")},
        "ema_power": 0.75,
        "warmup_steps": 0 if typed.lr_scheduler == "constant" else schedules.default_warmup(total_steps),
    }

    folder = typed.output_dir
    checkpoints = checkpointing.list_checkpoints(folder)
    if not checkpoints:
        if any(folder.glob("*.safetensors")) or checkpointing.checkpoint_folders(folder):
            raise ValueError(f"{folder} holds the weights of another run")
        return record
    saved = checkpointing.verify_checkpoint(checkpoints[-1])
    for name, value in flags.items():
        if saved.get("minimal_flags", {}).get(name) != value:
            raise ValueError(f"{folder} holds another script's run, or one with another --{name}")
    if saved.get("data", record["data"]) != record["data"]:
        raise ValueError(f"{folder} holds a run on other clips or captions")
    return record | {name: saved.get(name, 0) for name in ("ema_power", "warmup_steps")}  # as the run started


def load_pipeline(base: str, dtype: torch.dtype) -> Any:
    """Load the transformer with T5 and the VAE."""
    from diffusers import CogVideoXPipeline, CogVideoXTransformer3DModel

    model, misfits = CogVideoXTransformer3DModel.from_pretrained(
        base, subfolder="transformer", dtype=dtype, output_loading_info=True
    )
    if any(misfits.values()):
        raise ValueError(f"the model's weights do not match its config: {USE_FULL} to see why")
    return CogVideoXPipeline.from_pretrained(base, transformer=model, dtype=dtype)


# ---- The flags, and the order of the job ----


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pretrained_model_name_or_path", required=True, help="a Hub name, or a diffusers folder")
    parser.add_argument("--data_root", type=Path, required=True, help="the folder of clips and captions")
    parser.add_argument("--output_dir", type=Path, default=Path("cogvideox-minimal"))
    parser.add_argument("--max_num_frames", type=int, help="8k+1. The size and fps default to the model's")
    parser.add_argument("--height", type=int, help="a multiple of 16")
    parser.add_argument("--width", type=int, help="a multiple of 16")
    parser.add_argument("--fps", type=float, help="frames per second to pick from each clip")
    parser.add_argument("--rank", type=int, default=128)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--train_batch_size", type=int, default=1, help="per GPU")
    parser.add_argument("--max_train_steps", type=int, help="the default is one epoch")
    parser.add_argument("--checkpointing_steps", type=int, default=500, help="Ctrl-C loses the steps since the last")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lr_scheduler", choices=["constant", "linear", "cosine"], default="constant")
    parser.add_argument("--timestep_sampler", choices=["uniform", *samplers.DENSITIES], default="uniform")
    parser.add_argument("--ema_decay", type=float, default=0.999, help="the most that the average's decay reaches")
    return parser


def check_numbers(args: Namespace) -> None:
    for name, value in vars(args).items():
        limit = 1 if name == "ema_decay" else math.inf
        if name != "seed" and isinstance(value, int | float) and not 0 < value < limit:
            raise ValueError(f"--{name} cannot be {value}")


def main() -> None:
    parser = make_parser()
    typed = parser.parse_args()
    with ExitStack() as until_the_end:
        try:
            check_numbers(typed)
            device, dtype = choose_device()
            args = with_sizes(typed)
            clips = find_clips(args, is_new_run=not checkpointing.list_checkpoints(args.output_dir))
            if RANK == 0:
                checkpointing.check_output_folder(args.output_dir)
                refusal = f"another run is writing to {args.output_dir}"
                until_the_end.enter_context(checkpointing.locked(args.output_dir / ".lock", refusal))
            record = describe_run(typed, clips)
            pipe = load_pipeline(args.pretrained_model_name_or_path, dtype)
        except (OSError, ValueError) as error:
            parser.error(str(error))

        if device.type == "cuda":
            torch.cuda.set_device(device)
        if WORLD_SIZE > 1:
            torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = pipe.transformer
        data = encode(args, pipe, clips, device)
        del pipe  # T5 and the VAE are no longer needed

        _, frames, _, height, width = data.clips[0].mean.shape
        video_tokens = math.ceil(frames / data.frames_per_token) * height * width // model.config.patch_size**2
        if device.type == "cuda" and is_cudnn_attention_faulty(model.config.max_text_seq_length + video_tokens):
            torch.backends.cuda.enable_cudnn_sdp(False)
        train(args, model, data, record, device, dtype)
    if WORLD_SIZE > 1:
        torch.distributed.destroy_process_group()


main()
