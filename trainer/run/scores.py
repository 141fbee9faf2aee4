"""Run a script's `score` on each eval clip, and turn the results into the numbers and videos of an eval."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..console import each, warn_once
from ..data.batches import fixed_batch
from ..data.cache import make_key
from ..data.sources import Source
from ..distributed import even_share, gather, read_on_every_rank
from ..errors import UserError
from ..files.run_files import SAMPLES
from ..files.video import write_video
from ..library_types import Transformer
from ..model.loading import release_memory
from ..sampling.sampler import short_name
from ..toolbox import devices
from .run import Run
from .script import seed_by_sample


class Scored(NamedTuple):
    """What `score` gave for one clip."""

    row: dict[str, Any]  # all but its videos, with single numbers as floats and other tensors on the CPU
    videos: dict[str, Path]  # by their names in the logs


def score_clips(run: Run, model: Transformer, video_name: str, must_stop: Callable[[], bool]) -> list[Scored] | None:
    """Return each eval clip's result, in the clips' order and on every rank, or None if the run `must_stop`.

    The videos' file names begin with `video_name`.
    """
    assert run.script.score
    share = even_share(list(enumerate(run.footage.eval)), run.args.context_parallel)
    by_index = {}
    with devices.evaluating(model):
        for (index, source), is_counted in each("scoring", share, is_quick=True):
            if must_stop():
                return None
            # As for a sample, the batch is at pure noise. The noise and all draws follow the clip, and not the rank.
            batch = read_on_every_rank(partial(fixed_batch, run.feed, source, quantile=0.0))
            batch = batch.replace(timesteps=torch.tensor([len(run.base.alphas_cumprod) - 1]))
            seed_by_sample(batch, run.device)
            result = run.script.score(run.setup, model, batch)
            row, videos = _sort_result(result)
            if is_counted:
                by_index[index] = Scored(row, _write_videos(run, videos, source, index, video_name))
    release_memory()
    for of_rank in gather(by_index):
        by_index |= of_rank
    return [by_index[index] for index in sorted(by_index)]


def _sort_result(result: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Split a result of `score` into its row and its videos, which are each (frames, 3, height, width)."""
    if not isinstance(result, Mapping):
        raise UserError(f'score returns a {type(result).__name__}. It must return a dict, such as {{"psnr": value}}')
    row = {}
    videos = {}
    for name, value in result.items():
        if isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim >= 4:
            videos[name] = _one_video(name, value)
            continue
        if isinstance(value, Tensor) and value.ndim == 5 and value.shape[2] == 3:
            warn_once(f"score's {name} is not uint8, so it goes to summarize. To write it as a video, use to_uint8")
        row[name] = _plain(value)
    return row, videos


def _one_video(name: str, video: Tensor) -> Tensor:
    frames = video[0] if video.ndim == 5 and len(video) == 1 else video
    if frames.ndim != 4 or frames.shape[1] != 3:
        raise UserError(f"score's video {name} is {list(video.shape)}, and must be (1, frames, 3, height, width)")
    return frames.cpu()


def _plain(value: Any) -> Any:
    """Return a single number as a float, and anything else with its tensors on the CPU."""
    is_single = isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1
    if is_single and not isinstance(value, str):
        return float(value.item())
    if isinstance(value, int):
        return float(value)
    return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), value)


def _write_videos(run: Run, videos: dict[str, Tensor], source: Source, index: int, video_name: str) -> dict[str, Path]:
    """Write one clip's videos to samples/, and return their paths by their names in the logs."""
    clip_label = f"{short_name(Path(source.clip.name).stem)}-{make_key(source.label)[:6]}"
    paths = {}
    for place, (name, frames) in enumerate(videos.items()):
        label = f"{index}-{clip_label}-score{place}-{short_name(name).replace('-', '_')}".removesuffix("-")
        path = run.folder / SAMPLES / f"{video_name}-{label}.mp4"
        tags = {"comment": json.dumps({"clip": source.label, "score": name})}
        write_video(path, frames, run.args.fps, tags)
        paths[f"scores/{label}"] = path
    return paths


def summarize(run: Run, rows: list[dict[str, Any]]) -> dict[str, float]:
    """Return the numbers to log for all the clips' rows: what the script's `summarize` gives, or else their means."""
    if not run.script.summarize:
        _check_all_numbers(rows)
        return column_means(rows)
    summary = run.script.summarize([dict(row) for row in rows])
    if not isinstance(summary, Mapping):
        raise UserError(f"summarize returns a {type(summary).__name__}. It must return a dict of single numbers")
    numbers = {name: _plain(value) for name, value in summary.items()}
    for name, number in numbers.items():
        if not isinstance(number, float):
            raise UserError(f"summarize returns {name}, which is not a single number")
    return numbers


def column_means(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each name's values over the rows that have that name."""
    values_by_name = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values_by_name[name].append(value)
    return {name: sum(values) / len(values) for name, values in values_by_name.items()}


def _check_all_numbers(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        for name, value in row.items():
            if not isinstance(value, float):
                raise UserError(
                    f"score returns {name}, which is neither a single number nor a uint8 video. "
                    "Take its mean, or give the script a summarize that turns it into numbers"
                )
