"""The script's step with stand-ins for the weights and the data, which the planner traces."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..dataset.cache import make_key
from ..dataset.clips import Clip
from ..dataset.extra_encoding import example_extra
from ..dataset.fingerprints import fingerprint
from ..dataset.sources import Source
from ..engine.count_cache import counted
from ..engine.memory_trace import Step
from ..model.batch import Batch, Sample, Watched, join_batches
from ..model.cogvideox import Base, Shape, make_inputs, random_batch
from ..samplers import keyed_generator
from ..system.console import say, warn
from .derived import compute_dtype, stored_settings, was_given
from .script import Script, Setup, extras_of, script_losses, script_model

_CPU = torch.device("cpu")  # in a trace, it stands for the card
# A change to a flag that begins so leaves the counts of a step as they are.
_NOT_OF_THE_STEP = (
    *("output_dir", "memory_budget", "host_memory_budget", "dry_run", "recompute", "instance_data_root", "seed"),
    *("learning_rate", "lr_scheduler", "lr_warmup_steps", "adam_", "max_grad_norm", "ema_decay", "checkpoint"),
    *("eval_steps", "eval_data_root", "validation_", "num_inference_steps", "random_flip", "caption_dropout_p"),
)
_ADAPTER_FLAGS = ("rank", "lora_alpha", "target_modules", "lora_formats", "init_lora")


def rehearsal(
    script: Script, args: Namespace, base: Base, sources: Sequence[Source], device: torch.device, read: set[str]
) -> Step:
    """`sources` lend their columns and the sizes of their tensor files. Columns that the script reads join `read`."""
    setup = Setup(args, replace(base, weightless=True), _CPU, compute_dtype(args))
    extras, key = extras_of(script, args), _step_key(script, args, sources)
    make_model = cache(lambda: script_model(script.make_model, setup))

    def look_at_model() -> tuple[int, bool]:
        model = make_model()
        return len(model.transformer_blocks), any(hasattr(module, "lora_A") for module in model.modules())

    say("planning memory: the first time, that takes a few seconds")
    blocks, has_adapter = counted(Path(args.latent_cache_dir), [base.transformer, key], look_at_model)
    if not has_adapter and (flags := [f"--{name}" for name in _ADAPTER_FLAGS if args.rank and was_given(args, name)]):
        warn(f"the script's model has no adapter, so it does not use {', '.join(flags)}")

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
            columns=Watched(clip.columns, read),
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
        blocks=blocks,
        make_model=make_model,
        make_batch=make_batch,
        loss=lambda model, batch: script_losses(script, setup, model, batch)["loss"],
        denoise=denoise,
        columns=read,
        key=key,
    )


def _step_key(script: Script, args: Namespace, sources: Sequence[Source]) -> str:
    """The script's functions, every flag that they could read, and what the data lends to the example batch."""
    flags = {
        name: value
        for name, value in stored_settings(args).items()
        if name in args._own or not name.startswith(_NOT_OF_THE_STEP)
    }
    examples = {source.shape: source for source in reversed(sources)}.values()
    lent = [(source.clip.columns, [partner.size for _, partner in source.partners]) for source in examples]
    extras = {name: extra.key for name, extra in extras_of(script, args).items()}
    return make_key(fingerprint(list(vars(script).values())), flags, lent, extras)
