"""Released names that today's code has no use for, written on top of what it has."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..console import warn
from ..data.bars import find_edges, shot_bars
from ..data.scan import scan_frames
from ..data.transitions import sudden_changes
from ..decoding import Frame, Video, own_size, show
from ..distributed import read_on_every_rank
from ..engine.trace import plain_loss
from ..errors import UserError
from ..model.cogvideox import Base, Batch
from ..model.exports import find_extra_weights
from ..model.loading import load_transformer
from ..model.lora import Adapter, add_lora, initial_lora
from ..run import build, start
from ..run.advice import OutOfMemory
from ..run.loop import MAX_ATTEMPTS, prepare_retry
from ..run.script import FLAG_OF, Script, Setup
from ..run.start import Run
from ..settings.checks import conflicts_in_flags, conflicts_with_machine, conflicts_with_model, raise_conflicts
from ..settings.derived import settings_info, stock_flag
from ..toolbox import named_trainable
from ..video import Region, inspect_frames, read_frames


def keep_old_paths(package: str) -> None:
    """Importing `common` does this."""


def refuse(conflicts: dict[str, object]) -> None:
    raise_conflicts(reason for reason, applies in conflicts.items() if applies)


def flag_conflicts(args: Namespace) -> dict[str, object]:
    return dict.fromkeys(conflicts_in_flags(args), True)


def model_conflicts(args: Namespace, base: Base) -> dict[str, object]:
    return dict.fromkeys(conflicts_with_model(args, base), True)


def platform_conflicts(args: Namespace) -> dict[str, object]:
    return dict.fromkeys(conflicts_with_machine(args), True)


def read_moments(
    path: Path,
    indices: Sequence[int],
    stamps: Sequence[float] | None,
    size: tuple[int, int],
    region: Region | None = None,
    smooth: bool = True,
) -> Tensor:
    return read_frames(path, indices, size, smooth, region, stamps)


def is_blank(path: Path, indices: Sequence[int]) -> bool:
    return not indices or inspect_frames(path, indices)[0]


def is_window_blank(path: Path, cache: Path, frames: Sequence[int], stamps: Sequence[float] | None) -> bool:
    return scan_frames(path, cache, frames, stamps)[1]


def find_flaws(frames: Tensor) -> list[str]:
    pixels = frames.permute(0, 2, 3, 1).numpy()
    lit = np.flatnonzero(pixels.max(axis=(1, 2, 3)) > 10)
    if not len(lit):
        return ["all black"]
    flaws = [f"{len(pixels) - len(lit)} black frames"] if len(lit) < len(pixels) else []
    if any(shot_bars([find_edges(frame.max(axis=2)) for frame in pixels[lit[::4]]])):
        flaws.append("black bars")
    coarse = pixels[lit, ::2, ::2]
    cuts = sudden_changes(coarse, 15) | sudden_changes(coarse, 8, by_colour=True)
    return flaws + [f"a cut at frame {lit[index] + 1}" for index in sorted(cuts)]


def _lone_frame(decoded: Any, aspect: Any, converter: Any) -> Frame:
    frame = Frame(Video(None, None, None, (), aspect, converter), decoded, None)
    frame.video.size = own_size(frame)
    return frame


def displayed_size(frame: Any, stream: Any) -> tuple[int, int]:
    return _lone_frame(frame, stream.sample_aspect_ratio, None).video.size


def displayed_pixels(frame: Any, converter: Any) -> Tensor:
    return show(_lone_frame(frame, None, converter))


def _stock_model(setup: Setup) -> Any:
    args, model = setup.args, load_transformer(setup.base)
    if not args.rank:
        return model.requires_grad_(True)
    add_lora(model, args.rank, args.lora_alpha, args.target_modules)
    values = initial_lora(named_trainable(model), args.seed, args.lora_alpha / args.rank, setup.init_lora)
    model.load_state_dict(values, strict=False)
    return model


def _stock_loss(setup: Setup, model: Any, batch: Batch) -> Tensor:
    return plain_loss(setup.base, model, batch, setup.device, setup.dtype, setup.args.image_latent_scale)


STOCK_SCRIPT = Script(_stock_model, _stock_loss)  # plans and evaluates for a program that hands over no `Script`


def _without_script(args: Namespace) -> Script:
    info = settings_info(args)  # such a program may have parsed a flag of one of these names by itself
    info.own = {*info.own, *(name for name in FLAG_OF.values() if name not in info.given)}
    if flags := [f"--{name}" for name in ("controls", "masks") if stock_flag(args, name)]:
        raise UserError(f"this script has no make_model and step_loss to heed {flags[0]}: copy today's script")
    return STOCK_SCRIPT


def stops_early(args: Namespace, base: Base, script: Script | None = None) -> bool:
    return start.stops_early(args, base, script or _without_script(args))


@contextmanager
def start_run(args: Namespace, base: Base, script: Script | None = None) -> Iterator[Run]:
    if args.init_lora and not script:
        if Path(args.init_lora, "transformer").is_dir():
            raise UserError(
                f"--init_lora: {args.init_lora} is a full fine-tune, which needs today's train_full_fsdp.py"
            )
        if extra := find_extra_weights(Path(args.init_lora)):
            warn(f"{extra} is not loaded: this script builds its model without `build_model`")
    with start.start_run(args, base, script or _without_script(args)) as run:
        if not script:
            run.notes["code"] = None
        yield run


def build_model(run: Run, make_model: Callable[[Setup], Any]) -> Any:
    if run.script is STOCK_SCRIPT:
        run = replace(run, script=replace(STOCK_SCRIPT, make_model=make_model))
    return build.build_model(run)


def leaner_attempts(args: Namespace) -> Iterator[AbstractContextManager[None]]:
    limits: list[int] = []

    @contextmanager
    def attempt(is_last: bool) -> Iterator[None]:
        try:
            yield
        except OutOfMemory as error:
            if is_last or not error.peak_limit:
                raise
            limits.append(error.peak_limit)

    for number in range(1, MAX_ATTEMPTS + 1):
        yield attempt(number == MAX_ATTEMPTS)
        if not limits:
            return
        prepare_retry(args, limits.pop())


def read_together(items: Iterable[Any]) -> list[Any]:
    return read_on_every_rank(lambda: list(items))


def adapter_from(weights: Mapping[str, Tensor], scale: float) -> Adapter:
    """Trained weights by parameter name, as an adapter of strength 1."""
    suffix = ".lora_A.default.weight"
    return {
        name.removesuffix(suffix): (
            down.detach().cpu(),
            weights[name.replace("lora_A", "lora_B")].detach().cpu() * scale,
        )
        for name, down in weights.items()
        if name.endswith(suffix)
    }
