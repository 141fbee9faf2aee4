"""For sample.py: the tags that say how an mp4 was made, and the key by which a finished mp4 is known again."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..data.cache import file_digest, make_key
from ..data.encoding import encoder_digests
from ..model.cogvideox import Base
from ..settings.base_model import ModelSource
from ..toolbox import checkpointing
from .cells import extras_beside, stack_digest
from .outputs import Output
from .request import SampleRequest
from .sampler import changed_options


def output_tags(request: SampleRequest, base: Base, output: Output) -> dict[str, Any]:
    """Return the tags that name an mp4's weights and inputs, without their paths. `write_sample` adds the rest."""
    model = request.model.pretrained_model_name_or_path
    if _is_folder(request.model):
        model = base.folder.resolve().name

    adapters = []
    for cell in output.cells:
        adapters += [(file, scale * cell.strength) for file, scale in cell.stack.adapters]
    adapters = list(dict.fromkeys(adapters))  # each once, in order

    return {
        "negative_prompt": request.negative_prompt,
        "model": model,
        "transformer": _name_of(request.transformer),
        "control": _name_of(request.control),
        "last_image": _name_of(request.last_image),
        "adapters": [{"file": _name_with_folder(file), "strength": strength} for file, strength in adapters],
    }


def output_key(
    request: SampleRequest,
    base: Base,
    output: Output,
    *,
    tuned: Path | None,
    options: Mapping[str, Any],
    fps: float,
    image_scale: float,
    dtype: torch.dtype,
    cache: Path,
) -> str:
    """Hash all that decides an mp4's frames. Weights and pictures count by their content, wherever they lie.

    Finished videos carry this key, so any change to its parts or their order makes them all again.
    """
    video = output.video
    files = [video.image, request.control, request.last_image]
    if tuned:
        files += extras_beside(tuned)
        files += checkpointing.weight_files(tuned)
    if _is_folder(request.model):
        files += checkpointing.weight_files(base.folder / "transformer", base.variant)
        files += sorted(base.folder.glob("scheduler/*.json"))
        version = make_key(encoder_digests(base, cache))
    else:
        version = base.folder.name  # a snapshot of the Hub is named after its commit

    digests = [file_digest(cache, path) if path else None for path in files]
    cells = [(cell.name, cell.strength, stack_digest(base, cell.stack)) for cell in output.cells]
    flags = list(changed_options(options).values())
    flags += [request.negative_prompt, request.base_precision, request.model.variant]
    return make_key(version, digests, cells, video.prompt, video.seed, video.shape, flags, (fps, image_scale, dtype))


def _is_folder(model: ModelSource) -> bool:
    return Path(model.pretrained_model_name_or_path).expanduser().is_dir()


def _name_of(path: Path | None) -> str | None:
    return path.resolve().name if path else None


def _name_with_folder(file: Path) -> str:
    """Name an adapter's file with the folder that it lies in, since every run's file has the same name."""
    return "/".join(file.resolve().parts[-2:])
