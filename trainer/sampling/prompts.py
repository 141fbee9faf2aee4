"""List the videos that --validation_prompt asks for."""

from argparse import Namespace
from collections.abc import Sequence
from typing import NamedTuple

from ..data.sources import Source
from ..model.cogvideox import Base, Shape
from ..settings.derived import per_prompt, validation_prompts
from .sampler import InputFile, VideoRequest, video_shape, with_inputs


class VideoJob(NamedTuple):
    """A video for a run to make."""

    video: VideoRequest
    source: Source | None = None  # the row that lends its extras
    is_row: bool = False  # its inputs are all that row's
    has_clip: bool = True  # or the row's file is a stand-in


def prompt_jobs(args: Namespace, base: Base, trained: Shape, sources: Sequence[Source] = ()) -> list[VideoJob]:
    """List each prompt's videos, with their files read. A script that has its own way to sample lends each a row."""
    jobs, flags = [], ("validation_images", "validation_controls", "validation_last_images")
    for index, prompt in enumerate(validation_prompts(args)):
        image, control, last = (InputFile(f"--{name}", per_prompt(args, getattr(args, name), index)) for name in flags)
        source = sources[index] if sources else None
        shape = source.shape if source else video_shape(base, trained, image.path)
        video = with_inputs(
            VideoRequest(index, prompt, args.seed, shape), args.fps, image=image, control=control, last_image=last
        )
        jobs += [VideoJob(video._replace(seed=args.seed + n), source) for n in range(args.num_validation_videos)]
    return jobs
