"""What a micro-batch holds. It is on the CPU, and its floating-point tensors are fp32."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The extras behind --controls, --masks and --last_frame. With their spaces, they clash with no script's names.
CONTROL, MASK, LAST_IMAGE = "control video", "loss mask", "last frame"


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


class _Tensors(NamedTuple):
    latents: Tensor  # (batch, frames, 16, height / 8, width / 8), as the VAE gives them
    text: Tensor  # (batch, 226, 4096)
    image: Tensor | None  # I2V: one latent frame
    noise: Tensor  # like the latents, but it covers 1.5's padding too
    timesteps: Tensor  # (batch,)


class Batch(_Tensors):
    """It unpacks as its five tensors; `samples`, `extras` and `step` are attributes."""

    samples: Sequence[Sample] = ()
    extras: Mapping[str, Tensor] = {}  # what the script asked for, by name, each with the batch's axis first
    step: int = 0  # from 0

    def __new__(
        cls,
        latents: Tensor,
        text: Tensor,
        image: Tensor | None,
        noise: Tensor,
        timesteps: Tensor,
        samples: Sequence[Sample] = (),
        extras: Mapping[str, Tensor] | None = None,
        step: int = 0,
    ) -> "Batch":
        batch = super().__new__(cls, latents, text, image, noise, timesteps)
        batch.samples, batch.extras, batch.step = samples, extras or {}, step
        return batch

    @property
    def control(self) -> Tensor | None:
        """With --controls: the control video's latents, like `latents`."""
        return self.extras.get(CONTROL)

    @property
    def mask(self) -> Tensor | None:
        """With --masks: how much each latent counts, shaped like a step's target but with one channel."""
        return self.extras.get(MASK)

    @property
    def last_image(self) -> Tensor | None:
        """With --last_frame: one latent frame like `image`, all zeros for a sample that goes without."""
        return self.extras.get(LAST_IMAGE)

    def replace(self, **changes: Any) -> "Batch":
        """A copy with these fields changed."""
        return Batch(**(self._asdict() | vars(self) | changes))

    _replace = replace


class Watched(dict[str, Any]):
    """A dict that notes in `read` which of its keys are asked for."""

    def __init__(self, entries: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(entries)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def join_batches(batches: Sequence[Batch]) -> Batch:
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
