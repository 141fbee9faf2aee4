"""Train a LoRA for a text-to-video CogVideoX (2b, 5b or 1.5-5B). The whole job is in this file: read it top to bottom.

    python train_minimal.py --pretrained_model_name_or_path zai-org/CogVideoX-2b --data_root clips

Use `torchrun --nproc_per_node 8` for several GPUs. Each clip, such as clips/a.mp4, takes its caption from clips/a.txt.
Run the same command again to resume. It needs only common/, and gives train_cogvideox_lora.py's weights, to rounding.
"""

import argparse
import glob
import hashlib
import os
import warnings
from pathlib import Path

import av
import torch
import torch.nn.functional as F
from av.video.reformatter import Interpolation
from torchvision.transforms.functional import center_crop
from tqdm import tqdm

from common import checkpointing, optimizers, rope, samplers, schedules
from common.device import autocast, best_device, clip_gradients, describe_device
from common.ema import ema_decay, ema_weights, init_ema, update_ema

# ---- Flags ----
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--pretrained_model_name_or_path", required=True, help="a Hub name, or a diffusers folder")
parser.add_argument("--data_root", type=Path, required=True, help="the folder of clips and captions")
parser.add_argument("--output_dir", type=Path, default=Path("cogvideox-minimal"))
parser.add_argument("--max_num_frames", type=int, help="8k+1. The size and fps default to the checkpoint's")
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
args = parser.parse_args()
for name, value in vars(args).items():
    if name != "seed" and isinstance(value, int | float) and not 0 < value < (1 if name == "ema_decay" else torch.inf):
        parser.error(f"--{name} cannot be {value}")
USE_FULL = "use train_cogvideox_lora.py"  # for whatever this script would get wrong
base = args.pretrained_model_name_or_path

from diffusers import CogVideoXPipeline  # noqa: E402  (only now, so that --help is quick)
from diffusers import CogVideoXTransformer3DModel as Transformer  # noqa: E402
from peft import LoraConfig  # noqa: E402

# ---- The device. torchrun starts one process per GPU, and plain `python` is rank 0 of 1 ----
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
with warnings.catch_warnings(record=True, action="always") as complaints:  # such as that the driver is too old
    device = best_device()
dtype = torch.float32 if device.type == "cpu" else torch.bfloat16  # of the frozen weights and the activations
print(f"device: {describe_device(device)}")
if device.type == "cpu" and (complaints or torch.cuda.device_count()):
    parser.error(f"torch cannot use the GPU or its driver: {USE_FULL} to see why, or set CUDA_VISIBLE_DEVICES=-1")
if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
    parser.error(f"this GPU has no bf16: {USE_FULL}, which trains in fp16 there")
if int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) < world_size:
    parser.error(f"this script runs on one machine: {USE_FULL}")
if device.type == "cuda":
    torch.cuda.set_device(device)
if world_size > 1:
    torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")

# ---- Check the sizes, the data and the output folder, before any weights load ----
try:
    config = Transformer.load_config(base, subfolder="transformer")
except (OSError, ValueError) as error:
    parser.error(f"cannot load the model: {error}")
if config["in_channels"] != config["out_channels"] or config.get("quantization_config"):
    parser.error(f"this script trains text-to-video models that are not quantised: {USE_FULL}")
is_15 = bool(config.get("patch_size_t"))  # CogVideoX 1.5, whose config does not give the size that it was trained at
stated = (config["sample_frames"], 8 * config["sample_height"], 8 * config["sample_width"], 8)
asked = (args.max_num_frames, args.height, args.width, args.fps)
num_frames, height, width, fps = (flag or own for flag, own in zip(asked, (81, 768, 1360, 16) if is_15 else stated))
if num_frames % 8 != 1 or height % 16 or width % 16:
    parser.error("--max_num_frames must be 8k+1, and --height and --width multiples of 16")

checkpoints = checkpointing.list_checkpoints(args.output_dir)  # a run that has begun is not refused for its files
files = sorted(glob.glob("**/*.*", root_dir=args.data_root, recursive=True))
names = [name for name in files if name.lower().endswith((".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".gif"))]
for path in (args.data_root / name for name in sorted({*files} - {*names}) if not checkpoints):
    if (path.suffix != ".txt" and path.with_suffix(".txt").exists()) or path.stem in ("metadata", "videos", "prompts"):
        parser.error(f"this script would leave out {path}: {USE_FULL}, which reads photos, tables and other videos")
if not names:
    parser.error(f"there is no mp4 or other video in {args.data_root}")


def pick_frames(path: Path) -> list[int]:
    """Choose frames from the start of a clip, by timestamp so that it keeps its true speed."""
    stamps: list[float] = []
    with av.open(path) as container:
        for frame in container.decode(video=(best := container.streams.video.index(container.streams.best("video")))):
            stamps.append(frame.time)
            if len(stamps) > num_frames and stamps[-1] - stamps[0] > num_frames / fps:
                break
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = memoryview(bytes(matrix)).cast("i")[:5] if matrix else (1, 0, 0, 0, 1)
        is_distorted = a * d < b * c or (container.streams.video[best].sample_aspect_ratio or 1) != 1
    is_hdr = frame.color_trc in (16, 18) or frame.color_primaries in (9, 11, 12)
    if (is_distorted or is_hdr or frame.rotation % 90 or frame.interlaced_frame) and not checkpoints:
        raise ValueError(f"it is HDR, wide-gamut, mirrored, tilted, anamorphic or interlaced: {USE_FULL}")
    times = torch.tensor(stamps, dtype=torch.float64) - stamps[0]
    wanted, half_gap = torch.arange(num_frames) / fps, 0.49 * times.diff().median()
    if len(times) != num_frames and wanted[-1] <= times[-1] + half_gap:  # the nearest frame to each moment
        return (torch.searchsorted(times, wanted + half_gap, right=True) - 1).tolist()
    if len(times) != num_frames and not checkpoints:
        raise ValueError(f"its {times[-1]:.1f} s are too short for {num_frames} frames at {fps:g} fps: {USE_FULL}")
    return torch.linspace(0, len(times) - 1, num_frames).round().long().tolist()  # it was made for training


sources, digest = [], hashlib.sha256()
for path in (args.data_root / name for name in names):
    try:
        caption = " ".join(path.with_suffix(".txt").read_text(encoding="utf-8-sig").split())
        sources.append((path, caption, pick_frames(path)))
    except (OSError, ValueError, TypeError, UnboundLocalError, av.FFmpegError) as error:
        parser.error(f"cannot use {path} or its caption (a UTF-8 .txt file of the same name): {error}")
    if not caption or "\0" in caption:
        parser.error(f"the caption of {path} is empty, or is not UTF-8")
    digest.update(path.read_bytes() + caption.encode())
global_batch = args.train_batch_size * world_size
steps_per_epoch = -(-len(sources) // global_batch)
total_steps = args.max_train_steps or steps_per_epoch
may_change = ("output_dir", "max_train_steps", "checkpointing_steps", "train_batch_size")
flags = {name: value for name, value in vars(args).items() if name not in may_change}
flags |= {"data_root": names, "train_batch_size x GPUs": global_batch}
warmup = 0 if args.lr_scheduler == "constant" else schedules.default_warmup(total_steps)
notes: dict = {"minimal_flags": flags, "data": digest.hexdigest(), "ema_power": 0.75, "warmup_steps": warmup}
try:
    with checkpointing.atomic_file(args.output_dir / ".writable") as path:
        path.touch()
    if checkpoints:
        saved = checkpointing.verify_checkpoint(checkpoints[-1])
        if changed := [name for name in flags if saved.get("minimal_flags", {}).get(name) != flags[name]]:
            raise ValueError(f"it holds another script's run, or one with another --{changed[0]}")
        if saved.get("data", notes["data"]) != notes["data"]:
            raise ValueError("it holds a run on other clips or captions")
        notes |= {name: saved.get(name, 0) for name in ("ema_power", "warmup_steps")}  # as the run started
    elif any(args.output_dir.glob("*.safetensors")) or checkpointing.checkpoint_folders(args.output_dir):
        raise ValueError("it holds the weights of another run")
    model, misfits = Transformer.from_pretrained(base, subfolder="transformer", dtype=dtype, output_loading_info=True)
    if any(misfits.values()):
        raise ValueError(f"the model's weights do not match its config: {USE_FULL} to see why")
    pipe = CogVideoXPipeline.from_pretrained(base, transformer=model, dtype=dtype)  # with T5 and the VAE
except (OSError, ValueError) as error:
    parser.error(f"cannot train into {args.output_dir}: {error}")


# ---- Encode every clip and caption once, and keep the results in RAM ----
def to_pixels(frame: av.VideoFrame) -> torch.Tensor:
    """A decoded frame as uint8 (3, height, width): turned upright, scaled to cover the size, and cropped."""
    exact = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    is_untagged_hd = frame.colorspace == 2 and (frame.width >= 1280 or frame.height > 576)  # players assume BT.709
    rgb = frame.reformat(format="rgb24", src_colorspace="ITU709" if is_untagged_hd else None, interpolation=exact)
    pixels = torch.from_numpy(rgb.to_ndarray()).permute(2, 0, 1).rot90(round(frame.rotation / 90), (1, 2))
    scale = max(height / pixels.shape[1], width / pixels.shape[2])
    size = [round(side * scale) for side in pixels.shape[1:]]
    return center_crop(F.interpolate(pixels[None], size, mode="bicubic", antialias=True)[0], [height, width])


# The noise schedule: the signal's share at each timestep. If you change it here, sample with the same change.
alphas_cumprod, scaling_factor = pipe.scheduler.alphas_cumprod.double(), pipe.vae.config.scaling_factor
pipe.text_encoder.to(device)
pipe.vae.to(device).enable_tiling()
clips, length = [], model.config.max_text_seq_length
for path, caption, picked in tqdm(sources, "encoding", disable=rank > 0):
    with av.open(path) as file:
        frames = zip(range(picked[-1] + 1), file.decode(file.streams.best("video")))  # type: ignore[arg-type]
        kept = {index: to_pixels(frame) for index, frame in frames if index in picked}  # type: ignore[arg-type]
    pixels = torch.stack([kept[index] for index in picked])
    with torch.no_grad():
        text = pipe.encode_prompt(caption, None, False, max_sequence_length=length, device=device)
        # The VAE shrinks each side 8 times and time 4 times, into 16 channels. It gives a Gaussian, not one latent.
        posterior = pipe.vae.encode((pixels / 127.5 - 1).transpose(0, 1)[None].to(device, dtype)).latent_dist
    mean, std = (x.transpose(1, 2).float().cpu() for x in (posterior.mean, posterior.std))  # (1, frames, 16, h, w)
    clips.append((mean, std, text[0].cpu()))
del pipe, posterior  # T5 and the VAE are no longer needed

# ---- The adapter: each attention projection W becomes W + B A, and only the thin matrices A and B train ----
model.requires_grad_(False)
model.add_adapter(LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
params = checkpointing.named_trainable(model)
for name, p in params.items():  # B starts at zero, so the model starts as the base. Both are kept in fp32
    bound = p.shape[1] ** -0.5 if "lora_A" in name else 0
    p.data = torch.empty(p.shape).uniform_(-bound, bound, generator=samplers.keyed_generator(args.seed, name))
model.to(device).train().enable_gradient_checkpointing()  # recompute each block in the backward pass, to save memory
ddp_model = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model  # it averages the gradients

optimizer = optimizers.make_optimizer("adamw", params, args.learning_rate)
lr_at = schedules.make_schedule(args.lr_scheduler, args.learning_rate, total_steps, notes["warmup_steps"])
ema = init_ema(params)
# Every random draw below is a function of (seed, step), so a resume has no data loader or RNG to restore.
first_step = checkpointing.load_state(checkpoints[-1], params, optimizer, ema) if checkpoints else 0
print(f"{len(clips)} clips: {first_step} steps done already, {max(0, total_steps - first_step)} to go")


def save_adapter(folder: Path) -> None:
    """Write the adapter so that `pipe.load_lora_weights(folder)` loads it. sample.py reads the notes in its header."""
    downs = {name.partition(".lora_A")[0]: p for name, p in params.items() if ".lora_A" in name}
    adapter = {layer: (down, params[f"{layer}.lora_B.default.weight"]) for layer, down in downs.items()}
    header = {"shape": f"{num_frames}x{height}x{width}", "fps": str(fps)}
    header["base_model"] = os.path.abspath(base) if os.path.isdir(base) else base
    checkpointing.write_adapter(folder, adapter, notes=header)


# ---- One step's batch ----
def draw_batch(step: int) -> list[torch.Tensor]:
    """This rank's share of the global batch: scaled latents, noise, timesteps and text embeddings."""
    epoch, index = divmod(step, steps_per_epoch)
    shuffle = samplers.keyed_generator(args.seed, "order", epoch)
    order = torch.randperm(len(clips), generator=shuffle)
    start = global_batch * torch.randperm(steps_per_epoch, generator=shuffle)[index]
    # Stratified: each sample's timestep comes from its own part of the range, which makes the gradient less noisy.
    u = samplers.draw_uniforms(global_batch, samplers.keyed_generator(args.seed, "timesteps", step))
    timesteps = samplers.timesteps_from_uniforms(u, alphas_cumprod, args.timestep_sampler, None, min(height, width))
    samples = []
    for place in range(rank * args.train_batch_size, (rank + 1) * args.train_batch_size):
        mean, std, text = clips[order[(start + place) % len(clips)]]
        generator = samplers.keyed_generator(args.seed, step, place)  # by place in the global batch, not by rank
        torch.rand(5, generator=generator, dtype=torch.float64)  # skip the full script's draws for flips and dropout
        pad = mean.shape[1] % 2 if is_15 else 0  # 1.5 takes latent frames in pairs, so repeat the first
        noise = torch.randn(1, pad + mean.shape[1], *mean.shape[2:], generator=generator)
        latents = scaling_factor * (mean + std * torch.randn(mean.shape, generator=generator))
        samples.append((torch.cat([latents[:, :pad], latents], dim=1), noise, timesteps[place].view(1), text))
    return [torch.cat(tensors).to(device) for tensors in zip(*samples)]


# ---- Train ----
for step in range(first_step, total_steps):
    clean, noise, timesteps, text = draw_batch(step)

    # Mix each clip with noise. Timestep 0 is almost the clean clip, and 999 is pure noise.
    alpha_bar = alphas_cumprod[timesteps.cpu()].view(-1, 1, 1, 1, 1)
    signal, sigma = alpha_bar.sqrt().to(clean), (1 - alpha_bar).sqrt().to(clean)
    noisy = signal * clean + sigma * noise
    target = signal * noise - sigma * clean  # "v": the model learns this, from which both clip and noise follow

    # Rotary tables tell attention each token's frame, row and column. They are None for 2b, which adds positions.
    rotary = rope.rotary_tables(model.config, noisy.shape[1], noisy.shape[3], noisy.shape[4], device)
    with autocast(device, dtype):
        prediction = ddp_model(noisy.to(dtype), text, timesteps, image_rotary_emb=rotary).sample
    loss = F.mse_loss(prediction.float(), target)
    loss.backward()

    grad_norm = clip_gradients(params, max_norm=1.0)
    if not grad_norm.isfinite():
        raise SystemExit(f"step {step + 1} diverged: start again with a lower --learning_rate")
    optimizers.set_lr(optimizer, lr_at(step))
    optimizer.step()
    optimizer.zero_grad()
    update_ema(ema, params, ema_decay(step, args.ema_decay, notes["ema_power"]))

    done = step + 1
    if rank == 0:
        print(f"step {done}: loss {loss.item():.4f}, gradient norm {grad_norm.item():.4f}, lr {lr_at(step):.2e}")
        if done % args.checkpointing_steps == 0 or done == total_steps:
            with checkpointing.atomic_folder(args.output_dir / f"checkpoint-{done}") as folder:  # all or nothing
                checkpointing.save_state(folder, done, params, optimizer, ema, notes=notes)
                save_adapter(folder)
            checkpointing.prune_checkpoints(args.output_dir, keep=2)

# ---- Export the adapter, and its moving average ----
if rank == 0:
    save_adapter(args.output_dir)
    with ema_weights(ema, params):
        save_adapter(args.output_dir / "ema")
    print(f"wrote {args.output_dir / 'pytorch_lora_weights.safetensors'}")
if world_size > 1:
    torch.distributed.destroy_process_group()
