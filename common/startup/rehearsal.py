"""The script's step with stand-ins for the weights and the data, which the planner traces."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..dataset.clips import Clip
from ..dataset.extra_encoding import example_extra
from ..dataset.inspection import Source
from ..engine.memory_trace import Step
from ..model.batch import Batch, Sample, join_batches
from ..model.cogvideox import Base, Shape, make_inputs, random_batch
from ..samplers import keyed_generator
from ..system.console import warn
from .derived import compute_dtype, was_given
from .script import Script, Setup, extras_of, script_losses, script_model

_CPU = torch.device("cpu")  # in a trace, it stands for the card
_ADAPTER_FLAGS = ("rank", "lora_alpha", "target_modules", "lora_formats", "init_lora")


class _WatchedColumns(dict[str, Any]):
    """A row of the table that notes which of its columns are asked for."""

    def __init__(self, row: Mapping[str, Any], read: set[str]) -> None:
        super().__init__(row)
        self.read = read

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def rehearsal(
    script: Script, args: Namespace, base: Base, sources: Sequence[Source], device: torch.device, read: set[str]
) -> Step:
    """`sources` lend their columns and the sizes of their tensor files. Columns that the script reads join `read`."""
    setup = Setup(args, replace(base, weightless=True), _CPU, compute_dtype(args))
    extras, model = extras_of(script, args), script_model(script.make_model, setup)
    _check_adapter_is_there(args, model)

    @cache
    def example_extras(shape: Shape, source: Source | None) -> dict[str, Tensor]:
        partners, folder = dict(source.partners if source else ()), Path(args.latent_cache_dir)
        return {n: example_extra(base, extra, shape, partners.get(n), folder, device) for n, extra in extras.items()}

    def make_batch(shape: Shape, size: int) -> Batch:
        source = next((s for s in sources if s.shape == shape), sources[0] if sources else None)
        clip = source.clip if source else Clip("clip.mp4", Path("clip.mp4"), "a caption")
        sample = Sample(
            clip=clip.name,
            path=clip.path,
            caption=clip.caption,
            columns=_WatchedColumns(clip.columns, read),
            frames=tuple(range(shape.frames)),
            crop=(0, 0, shape.height, shape.width),
            flip=False,
            generator=keyed_generator("rehearsal"),
        )
        last_step = (args.max_train_steps or 1) - 1  # by then, whatever a script phases in has begun
        one = random_batch(base, shape).replace(samples=[sample], extras=example_extras(shape, source), step=last_step)
        unpadded = one.latents[:, : (shape.frames + 3) // 4]
        return join_batches([one.replace(latents=unpadded)] * size)

    def denoise(model: Any, batch: Batch) -> object:
        inputs, _ = make_inputs(base, batch, _CPU, setup.dtype)
        return script.predict(setup, model, inputs, batch) if script.predict else model(**inputs)

    return Step(
        blocks=len(model.transformer_blocks),
        make_model=lambda: script_model(script.make_model, setup),
        make_batch=make_batch,
        loss=lambda model, batch: script_losses(script, setup, model, batch)["loss"],
        denoise=denoise,
    )


def _check_adapter_is_there(args: Namespace, model: Any) -> None:
    if args.rank and not any(hasattr(module, "lora_A") for module in model.modules()):
        flags = [f"--{name}" for name in _ADAPTER_FLAGS if was_given(args, name)]
        if flags:
            warn(f"the script's model has no adapter, so it does not use {', '.join(flags)}")
