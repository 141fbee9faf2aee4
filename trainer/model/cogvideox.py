"""CogVideoX as training sees it: the checkpoint's configs, a batch, and the transformer's inputs and parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..library_types import Transformer, TransformerBlock
from ..toolbox import devices, rope

# The names of the built-in extras. The spaces keep them apart from a script's own names.
CONTROL = "control video"  # --controls
MASK = "loss mask"  # --masks
LAST_IMAGE = "last frame"  # --last_frame
KEPT_FRAMES = "kept frames"  # --frame_schedule

MAX_TOKENS = 1_000_000  # per sample; 1.5 at its native size has 45,106
MAX_SIDE = 8192
_STOCK_PARTS = (
    "patch_embed",
    "embedding_dropout",
    "time_proj",
    "time_embedding",
    "ofs_proj",
    "ofs_embedding",
    "transformer_blocks",
    "norm_final",
    "norm_out",
    "proj_out",
)
_watchers: list[set[str]] = []  # see `extras_in_use`


class Shape(NamedTuple):
    """A clip's size in pixels."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"

    @property
    def latent_frames(self) -> int:
        """The VAE encodes the first frame alone, and the rest in fours."""
        return (self.frames - 1) // 4 + 1


@dataclass(frozen=True, eq=False)
class Base:
    """A base checkpoint, known by its configs. No weights are held here."""

    folder: Path
    variant: str | None
    transformer: dict[str, Any]  # this and the next two are the parts' configs
    vae: dict[str, Any]
    scheduler: dict[str, Any]
    alphas_cumprod: Tensor  # float64; the last entry is 0, so never divide by it
    weightless: bool = False  # for the planner: its parts load with dummy weights, and no file is opened
    takes_control: bool = False  # as CogVideoX-Fun's Pose and Control models do; they are as wide as an I2V model
    chosen_image_scale: float | None = None  # the run's --image_latent_scale
    sampler_options: Mapping[str, Any] = field(default_factory=dict)  # the run's steps and guidance

    @property
    def takes_image(self) -> bool:
        has_double_input = self.transformer["in_channels"] == 2 * self.vae["latent_channels"]
        return has_double_input and not self.takes_control

    @property
    def has_one_shape(self) -> bool:
        """Whether it is 5b-I2V, whose stored position table diffusers would silently swap at another frame count."""
        return self.transformer["use_learned_positional_embeddings"]

    @property
    def text_tokens(self) -> int:
        return self.transformer["max_text_seq_length"]

    @property
    def frames_per_token(self) -> int:
        """The latent frames that one token covers: two in 1.5, and otherwise one."""
        return self.transformer["patch_size_t"] or 1

    @property
    def kind(self) -> str:
        """A name such as CogVideoX-5b-I2V, worked out from the configs."""
        if self.transformer["patch_size_t"]:
            name = "CogVideoX1.5-5B"
        elif self.transformer["use_rotary_positional_embeddings"]:
            name = "CogVideoX-5b"
        else:
            name = "CogVideoX-2b"
        if self.takes_control:
            return f"{name}-Control"
        return f"{name}-I2V" if self.takes_image else name

    @property
    def native_shape(self) -> Shape:
        config = self.transformer
        if config["patch_size_t"]:  # 1.5's config does not give the size that it was trained at
            return Shape(81, 768, 1360)
        return Shape(config["sample_frames"], 8 * config["sample_height"], 8 * config["sample_width"])

    @property
    def native_fps(self) -> int:
        return 16 if self.transformer["patch_size_t"] else 8

    @property
    def native_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.transformer["use_rotary_positional_embeddings"] else torch.float16

    @property
    def image_latent_scale(self) -> float:
        """What this run multiplies an encoded image by."""
        return self.chosen_image_scale or self.stock_image_scale

    @property
    def stock_image_scale(self) -> float:
        """What the stock pipeline multiplies an encoded image by."""
        factor = self.vae["scaling_factor"]
        return 1 / factor if self.vae["invert_scale_latents"] else factor


def latent_shape(base: Base, shape: Shape) -> tuple[int, int, int, int]:
    """Return the latents' (frames, channels, height, width), with 1.5's padding to an even frame count."""
    padding = -shape.latent_frames % base.frames_per_token
    frames = shape.latent_frames + padding
    return frames, base.vae["latent_channels"], shape.height // 8, shape.width // 8


def count_tokens(base: Base, shape: Shape) -> int:
    """Count one sample's text and video tokens."""
    frames, _, height, width = latent_shape(base, shape)
    return base.text_tokens + video_tokens(base, frames, height, width)


def video_tokens(base: Base, frames: int, height: int, width: int) -> int:
    """Count the tokens of latents of this size."""
    latents_per_token = base.transformer["patch_size"] ** 2 * base.frames_per_token
    return frames * height * width // latents_per_token


def check_shape(base: Base, shape: Shape) -> None:
    """Raise if the model cannot take this shape, and name the nearest shape that it can."""
    if base.has_one_shape and shape != base.native_shape:
        raise UserError(f"{base.kind} takes only {base.native_shape} (frames x height x width), not {shape}")

    faults = []
    for name, value in shape._asdict().items():
        if name == "frames":
            rule = "8k+1"
            nearest = _nearest_valid(value, smallest=1, step=8)
        else:
            rule = "a multiple of 16"
            nearest = _nearest_valid(value, smallest=16, step=16)
        if value not in nearest:
            faults.append(f"{name} must be {rule}, not {value} (nearest: {' or '.join(map(str, nearest))})")
    if faults:
        raise UserError(f"{base.kind} cannot take {shape}: " + "; ".join(faults))

    tokens = count_tokens(base, shape)
    if max(shape) > MAX_SIDE or tokens > MAX_TOKENS:
        raise UserError(
            f"{shape} is {tokens:,} tokens per sample; the limits are {MAX_TOKENS:,} tokens and "
            f"{MAX_SIDE} frames or pixels a side. The native shape is {base.native_shape}"
        )


def _nearest_valid(value: int, smallest: int, step: int) -> list[int]:
    """Return the sizes on either side of `value` among smallest, smallest + step, ... A valid `value` is the first."""
    if value < smallest:
        return [smallest]
    below = value - (value - smallest) % step
    return [below, below + step]


def sample_shape(base: Base, trained: Shape) -> Shape:
    """Choose the shape of samples: the trained shape, but a run on photos samples videos of the native length."""
    if trained.frames > 1:
        return trained
    return trained._replace(frames=base.native_shape.frames)


@dataclass(frozen=True)
class Sample:
    """Where one row of a batch came from, and how it was drawn."""

    clip: str  # its name, relative to the data folder
    path: Path
    caption: str  # as encoded: with the token before it, or empty if it was dropped
    columns: Mapping[str, Any]  # its row of the table, by lower-case column name
    frames: tuple[int, ...]  # the file's frames that were taken
    crop: tuple[float, float, float, float]  # top, left, height and width, in the file's pixels as displayed
    flip: bool  # mirrored after the crop
    generator: torch.Generator  # the script's own: a function of the seed, the step and the place in the global batch


@dataclass(frozen=True, eq=False)
class Batch:
    """One micro-batch, on the CPU and in fp32."""

    latents: Tensor  # (batch, frames, 16, height / 8, width / 8), as the VAE gives them
    text: Tensor  # (batch, 226, 4096)
    image: Tensor | None  # I2V: one latent frame
    noise: Tensor  # like the latents, but it covers 1.5's padding too
    timesteps: Tensor  # (batch,)
    samples: Sequence[Sample] = ()
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # by name, each with the batch's axis first
    step: int = 0  # from 0

    @property
    def control(self) -> Tensor | None:
        """With --controls: the control video's latents, like `latents`."""
        return self._use(CONTROL)

    @property
    def mask(self) -> Tensor | None:
        """With --masks: how much each latent counts, shaped like a step's target but with one channel."""
        return self._use(MASK)

    @property
    def last_image(self) -> Tensor | None:
        """With --last_frame: one latent frame like `image`, all zeros for a sample that goes without."""
        return self._use(LAST_IMAGE)

    @property
    def kept_frames(self) -> Tensor | None:
        """With --frame_schedule: the latent frames that this step trains on, as (batch, count)."""
        return self._use(KEPT_FRAMES)

    def _use(self, name: str) -> Tensor | None:
        """Return a built-in extra, and tell `extras_in_use` that it was asked for."""
        for used in _watchers:
            used.add(name)
        return self.extras.get(name)

    def replace(self, **changes: Any) -> "Batch":
        """Return a copy with these fields changed."""
        return replace(self, **changes)


@contextmanager
def extras_in_use() -> Iterator[set[str]]:
    """Yield a set that collects the names of the built-in extras that are read, from any batch, inside the block."""
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def join_batches(batches: Sequence[Batch]) -> Batch:
    """Concatenate batches of one shape."""
    first = batches[0]
    return Batch(
        latents=torch.cat([batch.latents for batch in batches]),
        text=torch.cat([batch.text for batch in batches]),
        image=None if first.image is None else torch.cat([batch.image for batch in batches]),  # type: ignore[misc]
        noise=torch.cat([batch.noise for batch in batches]),
        timesteps=torch.cat([batch.timesteps for batch in batches]),
        samples=[sample for batch in batches for sample in batch.samples],
        extras={name: torch.cat([batch.extras[name] for batch in batches]) for name in first.extras},
        step=first.step,
    )


def pad_frames(base: Base, tensor: Tensor) -> Tensor:
    """Pad axis 1 to the even number of latent frames that 1.5 needs, by repeating the first frame."""
    missing = -tensor.shape[1] % base.frames_per_token
    return torch.cat([tensor[:, :missing], tensor], dim=1)


def clean_latents(base: Base, latents: Tensor, device: torch.device) -> Tensor:
    """Turn the VAE's latents into what the transformer sees: on the device, scaled and padded."""
    return pad_frames(base, devices.to_device(latents, device) * base.vae["scaling_factor"])


def vae_latents(base: Base, clean: Tensor) -> Tensor:
    """Undo `clean_latents`: turn the transformer's latents into the VAE's, without the scale and 1.5's padding."""
    padding = base.frames_per_token - 1  # a clip has an odd number of latent frames
    return clean[:, padding:] / base.vae["scaling_factor"]


def add_conditions(base: Base, batch: Batch, noisy: Tensor, image_latent_scale: float | None = None) -> Tensor:
    """Append the batch's first and last frame, or its control video, as 16 more channels. Text-to-video has neither."""
    if batch.image is not None:
        # A video of zeros, but for the frames that are given.
        condition = torch.zeros_like(noisy)
        image_scale = image_latent_scale or base.image_latent_scale
        if batch.last_image is not None:
            condition[:, -1:] = devices.to_device(batch.last_image, noisy.device) * image_scale
        condition[:, :1] = devices.to_device(batch.image, noisy.device) * image_scale
        noisy = torch.cat([noisy, condition], dim=2)
    if batch.control is not None:
        noisy = torch.cat([noisy, clean_latents(base, batch.control, noisy.device)], dim=2)
    return noisy


def make_inputs(
    base: Base, batch: Batch, device: torch.device, dtype: torch.dtype, image_latent_scale: float | None = None
) -> tuple[dict[str, Any], Tensor]:
    """Noise the batch as the two scripts do. Return the transformer's keyword arguments and the fp32 v target.

    This is a copy of the scripts' noising, so an edit to a script's `step_loss` does not change it.
    Plain MSE on v equals the x0 loss weighted by 1 / (1 - alpha_bar). The scheduler's own `add_noise` is not
    used: it rounds alpha_bar to the sample's type, which in bf16 leaves the first timesteps without any noise.
    """
    clean = clean_latents(base, batch.latents, device)
    noise = devices.to_device(batch.noise, device)
    alpha_bar = base.alphas_cumprod[batch.timesteps].view(-1, 1, 1, 1, 1)
    signal = devices.to_device(alpha_bar.sqrt().to(noise.dtype), device)
    sigma = devices.to_device((1 - alpha_bar).sqrt().to(noise.dtype), device)
    noisy = signal * clean + sigma * noise
    target = signal * noise - sigma * clean
    return transformer_inputs(base, batch, noisy, dtype, image_latent_scale), target


def transformer_inputs(
    base: Base, batch: Batch, noisy: Tensor, dtype: torch.dtype, image_latent_scale: float | None = None
) -> dict[str, Any]:
    """Return the transformer's keyword arguments for a noisy video, with the batch's text, timesteps and conditions."""
    device = noisy.device
    _, frames, _, height, width = noisy.shape
    inputs = {
        "hidden_states": add_conditions(base, batch, noisy, image_latent_scale).to(dtype),
        "encoder_hidden_states": devices.to_device(batch.text, device).to(dtype),
        "timestep": devices.to_device(batch.timesteps, device),
        "image_rotary_emb": rope.rotary_tables(base.transformer, frames, height, width, device),
    }
    if base.transformer["ofs_embed_dim"]:  # a constant that only 1.5-5B-I2V reads
        inputs["ofs"] = torch.full((1,), 2.0, device=device, dtype=dtype)
    return inputs


def masked_mean(errors: Tensor, mask: Tensor | None) -> Tensor:
    """Average each sample's errors where its mask is white. No mask, or a full one, gives the plain mean.

    Each sample is normalised by itself, so the result does not depend on how a batch is split over ranks.
    """
    if mask is None:
        return errors.mean()
    weights = mask.to(errors.device)
    area = weights.flatten(1).mean(dim=1).clamp(min=1e-12)  # an all-black mask gives 0, not NaN
    per_sample = (weights * errors).flatten(1).mean(dim=1) / area
    return per_sample.mean()


def accept_control(model: Transformer) -> None:
    """Give a text-to-video model 16 more input channels, and train its input projection.

    The new columns are zero, so training starts from the base model.
    A model that already takes a control video is left as it is.
    """
    if model.config.in_channels != model.config.out_channels:
        return
    layer = model.patch_embed.proj  # a convolution, or in 1.5 a linear layer; in both the channels vary slowest
    layer.weight = nn.Parameter(torch.cat([layer.weight, torch.zeros_like(layer.weight)], dim=1))
    if isinstance(layer, nn.Linear):
        layer.in_features = layer.weight.shape[1]
    else:
        layer.in_channels = layer.weight.shape[1]
    layer.requires_grad_(True)
    model.register_to_config(in_channels=2 * model.config.in_channels)


def added_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules that a script has set on the transformer, such as `model.head`."""
    return {name: child for name, child in model.named_children() if name not in _STOCK_PARTS}


def all_blocks(model: Transformer) -> list[TransformerBlock]:
    """List the transformer's blocks, then the blocks in added modules: a copied branch's, or a second model's."""
    from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock

    blocks = list(model.transformer_blocks)
    for added in added_modules(model).values():
        blocks += [module for module in added.modules() if isinstance(module, CogVideoXBlock)]
    return list(dict.fromkeys(blocks))  # a shared block is listed once


def added_frozen_parameters(model: Transformer) -> set[nn.Parameter]:
    """Find the frozen parameters that a script has added, such as a VAE's. A second transformer's are left out."""
    blocks = set(all_blocks(model))
    kept = {p for p in model.parameters(recurse=False) if not p.requires_grad}
    for module in added_modules(model).values():
        has_blocks = not blocks.isdisjoint(module.modules())
        if not is_trainable(module) and not has_blocks:
            kept.update(module.parameters())
    return kept


def is_trainable(module: nn.Module) -> bool:
    """Whether any of the module's parameters requires a gradient."""
    return any(p.requires_grad for p in module.parameters())


def stock_name(name: str) -> str:
    """Return a parameter's name in the stock model, without the `.base_layer` that peft inserts."""
    return name.replace(".base_layer.", ".")


def replace_parameters(model: nn.Module, make: Callable[[nn.Parameter], Tensor]) -> None:
    """Put `make(p)` in the place of each parameter. Tied parameters stay tied."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, p in list(module.named_parameters(recurse=False)):
            if p not in replacements:
                new = make(p)
                if not isinstance(new, nn.Parameter):
                    new = nn.Parameter(new, p.requires_grad)
                replacements[p] = new
            module._parameters[name] = replacements[p]


def replace_buffers(model: nn.Module, make: Callable[[Tensor], Tensor]) -> None:
    """Put `make(buffer)` in the place of each buffer."""
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, make(buffer))
