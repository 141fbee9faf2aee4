"""For sample.py: the mp4 files to write, which rank writes them, and what becomes of earlier ones."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..distributed import rank, world_size
from ..errors import plural
from ..files.video import read_tags
from ..toolbox import checkpointing
from .cells import Cell, Grid, cells_of
from .request import SampleRequest
from .sampler import VideoRequest


class Output(NamedTuple):
    """One mp4: a single video, or the grid of a comparison."""

    path: Path
    grid: Grid
    video: VideoRequest  # what its cells share
    tags: Mapping[str, Any] = {}  # see tags.py

    @property
    def cells(self) -> list[Cell]:
        return cells_of([self.grid])


def list_outputs(request: SampleRequest, grids: Sequence[Grid], inputs: Sequence[VideoRequest]) -> list[Output]:
    """List an mp4 for each combination of a grid, a seed and one of `inputs`, which differ in their images."""
    outputs = []
    for number, (grid, with_image) in enumerate(itertools.product(grids, inputs)):
        prompts = dict.fromkeys(row[0].prompt for row in grid)
        for seed in request.seeds:
            video = with_image._replace(number=number, prompt=" | ".join(prompts), seed=seed)
            outputs.append(Output(_path_for(request, video), grid, video))
    return outputs


def _path_for(request: SampleRequest, video: VideoRequest) -> Path:
    if not request.writes_to_folder:
        return request.output_path
    if request.output_folder == request.output_path:
        return request.output_folder / f"{video.name}.mp4"
    return request.output_folder / f"{request.output_path.stem}-{video.name}.mp4"


def share_of_rank(outputs: list[Output]) -> list[Output]:
    return outputs[rank() :: world_size()]


def rank_prefix() -> str:
    """Return the start of a message about this rank's share. A lone process needs none."""
    return f"process {rank()}: " if world_size() > 1 else ""


def without_finished(outputs: Sequence[Output]) -> list[Output]:
    """Leave out each output whose file is already there with the same key."""
    missing = [output for output in outputs if read_tags(output.path).get("key") != output.tags["key"]]
    finished_count = len(outputs) - len(missing)
    if finished_count:
        print(
            f"{rank_prefix()}{outputs[0].path.parent} already has {finished_count} of {plural(len(outputs), 'video')}"
        )
    return missing


def keep_earlier_video(path: Path) -> None:
    """Rename the file at this path, if there is one: sample.mp4 becomes sample-1.mp4, or the next that is free."""
    if not path.exists():
        return
    for number in itertools.count(1):
        new_path = path.with_stem(f"{path.stem}-{number}")
        if not new_path.exists():
            break
    checkpointing.move(path, new_path)
    print(f"the earlier {path} is now {new_path}")
