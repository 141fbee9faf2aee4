"""--frame_schedule: a step on a random subset of a clip's latent frames, each at its true position in time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..toolbox import devices
from .cogvideox import Base, Batch, Shape, latent_shape, pad_frames

AUTO_SHARE = 0.7  # --frame_schedule auto leaves frames out for this share of the steps


def takes_subsets(base: Base) -> bool:
    """Whether the model can train on a subset of frames, which needs all its positions to be rotary.

    2b and 5b-I2V add a position table to their tokens, and that table cannot skip frames.
    """
    return base.transformer["use_rotary_positional_embeddings"] and not base.has_one_shape


def default_frame_count(base: Base, shape: Shape) -> int:
    """Return how many latent frames (for 1.5, pairs) to keep by default.

    That is 7 of every 13, the share that `make quality` measures.
    """
    frames, _, _, _ = latent_shape(base, shape)
    return round(7 / 13 * frames / base.frames_per_token)


def draw_frames(
    base: Base,
    shape: Shape,
    count: int,
    generator: torch.Generator,
    has_last: bool = False,
    counted: Sequence[Tensor] = (),
) -> Tensor:
    """Choose `count` of a clip's latent frames, and return their indices in order.

    A token of 1.5 spans two frames, so there `count` pairs are chosen.
    The first frame is always kept, since it carries I2V's image. With `has_last`, so is the last frame.
    `counted` says for each sample which frames its mask counts. One of those is kept if `count` allows, or the
    sample's loss could be zero.
    """
    span = base.frames_per_token
    frames, _, _, _ = latent_shape(base, shape)
    # Each frame draws a score from 0 to 1, and the lowest scores are kept. So a negative score goes first.
    scores = torch.rand(frames // span, generator=generator)
    if has_last:
        scores[-1] -= 2
    scores[0] = -3
    for is_counted in counted:
        candidates = scores.where(is_counted.view(-1, span).any(dim=1), torch.inf)
        if 0 <= candidates.min() < torch.inf:  # the mask counts some frames, and none of them goes first yet
            scores[candidates.argmin()] -= 1
    kept = scores.argsort()[:count].sort().values
    return (span * kept[:, None] + torch.arange(span)).flatten()


def subset_shape(base: Base, shape: Shape, count: int) -> Shape:
    """Return the shape of a whole clip that costs as much as `count` of this clip's latent frames, or pairs."""
    latent_frames = count * base.frames_per_token
    return shape._replace(frames=min(shape.frames, 4 * latent_frames - 3))


def keep_frames(
    base: Base, batch: Batch, inputs: dict[str, Any], target: Tensor
) -> tuple[Batch, dict[str, Any], Tensor]:
    """Cut the batch's paired videos and masks, the transformer's inputs and the target down to this step's frames.

    Without --frame_schedule, or once the schedule has ended, all three come back as they are.
    """
    frames = target.shape[1]
    kept_frames = batch.kept_frames
    if kept_frames is None or kept_frames.shape[1] == frames:
        return batch, inputs, target
    kept = kept_frames[0]  # all samples of a batch keep the same frames

    # An extra is cut if it has the target's frames, height and width.
    extras = dict(batch.extras)
    for name, extra in batch.extras.items():
        if extra.ndim == 5 and extra.shape[3:] == target.shape[3:]:
            padded = pad_frames(base, extra)
            if padded.shape[1] == frames:
                extras[name] = padded[:, kept]
    batch = batch.replace(extras=extras)

    # The rotary tables have a row for each token. Taking the kept frames' rows keeps their true positions.
    kept = devices.to_device(kept, target.device)
    span = base.frames_per_token
    token_frames = kept[::span] // span
    tables = []
    for table in inputs["image_rotary_emb"]:
        by_frame = table.unflatten(0, (frames // span, -1))
        tables.append(by_frame[token_frames].flatten(0, 1))
    inputs = inputs | {"hidden_states": inputs["hidden_states"][:, kept], "image_rotary_emb": tuple(tables)}
    return batch, inputs, target[:, kept]
