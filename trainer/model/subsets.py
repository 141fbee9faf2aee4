"""--frame_schedule: a step on a random subset of a clip's latent frames, each at its true position in time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..toolbox import devices
from .cogvideox import Base, Batch, Shape, latent_shape, pad_frames

AUTO_SHARE = 0.7  # of the steps, for which --frame_schedule auto leaves frames out


def takes_subsets(base: Base) -> bool:
    """Whether the model's positions are all rotary. 2b and 5b-I2V add a table, which has no gaps, to their tokens."""
    return base.transformer["use_rotary_positional_embeddings"] and not base.has_one_shape


def usual_count(base: Base, shape: Shape) -> int:
    """How many frames, or pairs, to keep: the share that won `make quality`, which is 7 of 13."""
    return round(7 / 13 * latent_shape(base, shape)[0] / base.frames_per_token)


def draw_frames(
    base: Base,
    shape: Shape,
    count: int,
    generator: torch.Generator,
    has_last: bool = False,
    counted: Sequence[Tensor] = (),
) -> Tensor:
    """Choose `count` of a clip's latent frames in order, or for 1.5, whose tokens span two frames, so many pairs.

    The first is always kept, since it carries I2V's image. With `has_last` the last is too, for the same reason.
    `counted` says for each sample which frames its mask counts. One of those comes next, or its loss could be zero.
    """
    span = base.frames_per_token
    order = torch.rand(latent_shape(base, shape)[0] // span, generator=generator)  # the lowest are kept
    order[-1] -= 2 * has_last
    order[0] = -3
    for frames in counted:
        candidates = order.where(frames.view(-1, span).any(dim=1), torch.inf)
        if 0 <= candidates.min() < torch.inf:
            order[candidates.argmin()] -= 1
    kept = order.argsort()[:count].sort().values
    return (span * kept[:, None] + torch.arange(span)).flatten()


def subset_shape(base: Base, shape: Shape, count: int) -> Shape:
    """The shape of a whole clip whose step costs as much as one on `count` of this clip's frames."""
    frames = count * base.frames_per_token
    return shape._replace(frames=min(shape.frames, 4 * frames - 3))


def keep_frames(
    base: Base, batch: Batch, inputs: dict[str, Any], target: Tensor
) -> tuple[Batch, dict[str, Any], Tensor]:
    """Cut the batch's pairs and masks, the transformer's inputs and the target down to this step's frames.

    Without --frame_schedule, or once it has ended, they come back as they are.
    """
    listed, frames = batch.kept_frames, target.shape[1]
    if listed is None or listed.shape[1] == frames:
        return batch, inputs, target
    extras = dict(batch.extras)
    for name, value in batch.extras.items():
        if value.ndim == 5 and value.shape[3:] == target.shape[3:] and pad_frames(base, value).shape[1] == frames:
            extras[name] = pad_frames(base, value)[:, listed[0]]
    batch = batch.replace(extras=extras)
    span, kept = base.frames_per_token, devices.to_device(listed[0], target.device)
    tables = (table.unflatten(0, (frames // span, -1)) for table in inputs["image_rotary_emb"])
    positions = tuple(table[kept[::span] // span].flatten(0, 1) for table in tables)
    inputs = inputs | {"hidden_states": inputs["hidden_states"][:, kept], "image_rotary_emb": positions}
    return batch, inputs, target[:, kept]
