"""The part of `make gpu-check` that needs the published weights and some clips: do our claims hold for the real model?

Each function returns a section of the page, which holds only numbers: no caption, picture or file name of the clips.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F

import train_cogvideox_lora
from common.samplers import keyed_generator
from tools.solver_distances import distance_table, solver_distances
from trainer import Batch, Run, Script, Transformer, UserError, keep_frames, make_inputs, read_settings
from trainer.console import HOME, duration
from trainer.data.batches import fixed_batch
from trainer.data.encoding import read_text_embedding
from trainer.data.footage import Footage
from trainer.errors import plural
from trainer.files.metrics import column_points, read_metrics
from trainer.files.run_files import BASELINE_FILE, METRICS
from trainer.model.cogvideox import KEPT_FRAMES, Base
from trainer.model.loading import release_memory
from trainer.model.subsets import default_frame_count, draw_frames, takes_subsets
from trainer.run.dataset import QUANTILES
from trainer.run.loaded import loaded_model
from trainer.run.start import checked_data, connected, make_setup

_SCRIPT = Script(train_cogvideox_lora.make_model, train_cogvideox_lora.step_loss)
_RECOMMENDED = ["--config", str(HOME / "examples/lora-fast.yaml")]
_ADAMW = ["--optimizer", "adamw", "--learning_rate", "2e-4", "--lr_scheduler", "cosine"]
_RECOMMENDED_SHARE = 0.75  # of AdamW's steps, as the recommended 1500 stand for 2000
_EXACT_STEPS = 100
_MOST_CLIPS = 8  # for the loss on fewer frames


class Trial(NamedTuple):
    """What the three checks share."""

    model: str
    data_root: Path
    id_token: str | None
    folder: Path  # for the cache and the runs

    def flags(self, run_name: str) -> list[str]:
        """Return the flags that name the model, the clips and the folders. A fifth of the clips are held out."""
        flags = ["--pretrained_model_name_or_path", self.model, "--data_root", str(self.data_root)]
        flags += ["--latent_cache_dir", str(self.folder / "cache"), "--output_dir", str(self.folder / run_name)]
        flags += ["--eval_share", "0.2"]
        if self.id_token:
            flags += ["--id_token", self.id_token]
        return flags


def check_clips(trial: Trial) -> None:
    """Raise unless the clips will do, so that a mistake shows before any check has taken its time."""
    _, _, footage = _open(trial)
    if not footage.is_held_out:
        raise UserError(f"{trial.data_root} needs at least three videos, to hold one out. Twenty are better")


def _open(trial: Trial) -> tuple[Namespace, Base, Footage]:
    args, base = read_settings(trial.flags("base"), sharded=False)
    return args, base, checked_data(args, base, _SCRIPT, extras={}, resumed=None)


@contextmanager
def _base_model(trial: Trial) -> Iterator[tuple[Run, Transformer]]:
    """Yield a run with the encoded clips, and its model. A new adapter changes nothing, so that is the base."""
    args, base, footage = _open(trial)
    with connected(args) as device:
        setup = make_setup(args, base, device, extras={})
        with loaded_model(setup, _SCRIPT, footage, {}, footage.shapes) as (run, model), torch.no_grad():
            yield run, model


# ---- The loss on fewer frames ----


def loss_on_fewer_frames(trial: Trial) -> str:
    """Compare the base's loss on some latent frames alone with its loss on the same frames within the whole clip.

    --frame_schedule trains on such subsets. If the base were lost without the other frames, the adapter would spend
    its steps on making up for that.
    """
    _, base, footage = _open(trial)
    if not takes_subsets(base):
        return f"Skipped: {base.kind} cannot leave frames out."
    shape = base.native_shape
    sources = [source for source in [*footage.eval, *footage.train] if source.shape == shape][:_MOST_CLIPS]
    if not sources:
        return f"Skipped: no clip has {shape.frames} frames."

    count = default_frame_count(base, shape)
    lines = ["| Timestep | Within the whole clip | Alone | Ratio |", "|---|---|---|---|"]
    with _base_model(trial) as (run, model):
        for quantile in QUANTILES:
            losses = []
            for index, source in enumerate(sources):
                batch = fixed_batch(run.feed, source, quantile)
                kept = draw_frames(base, shape, count, keyed_generator("frames", index, quantile))
                losses.append(losses_on_frames(run, model, batch, kept))
            within, alone = map(fmean, zip(*losses))
            lines.append(f"| {batch.timesteps.item()} | {within:.4f} | {alone:.4f} | {alone / within:.3f} |")
    frames = f"{len(kept)} of {batch.noise.shape[1]} latent frames"
    heading = f"The base's loss on {frames}, with the same noise, as a mean of {plural(len(sources), 'clip')}:"
    return "\n".join([heading, "", *lines])


def losses_on_frames(run: Run, model: Transformer, batch: Batch, kept: torch.Tensor) -> tuple[float, float]:
    """Return the loss on the `kept` latent frames when the model sees all frames, and when it sees only those."""
    inputs, target = make_inputs(run.base, batch, run.device, run.dtype)
    within = model(**inputs).sample.float()[:, kept]
    _, inputs, target = keep_frames(run.base, batch.replace(extras={KEPT_FRAMES: kept[None]}), inputs, target)
    alone = model(**inputs).sample.float()
    return F.mse_loss(within, target).item(), F.mse_loss(alone, target).item()


# ---- The solvers ----


def solvers(trial: Trial) -> str:
    """Measure each solver's distance from the exact solution, for the caption of one held-out clip."""
    with _base_model(trial) as (run, model):
        source = max(run.footage.eval, key=lambda source: source.shape.frames)
        batch = fixed_batch(run.feed, source, QUANTILES[-1])
        negative = read_text_embedding(run.feed.encoding, "")
        distances = solver_distances(run.setup, model, batch, negative, _EXACT_STEPS)
    video = f"One video of {source.shape} in {run.dtype}, with a guidance of {run.args.guidance_scale:g}"
    return f"{video}. The distance is from {_EXACT_STEPS} multistep steps.\n\n{distance_table(distances)}"


# ---- The recommended settings against AdamW ----


def short_race(trial: Trial, steps: int) -> str:
    """Train AdamW for `steps` and the recommended settings for fewer, on the same layers, and compare the two."""
    recommended, _ = read_settings([*_RECOMMENDED, *trial.flags("recommended")], sharded=False)
    same_adapter = ["--rank", str(recommended.rank), "--target_modules", *recommended.target_modules]
    entries = {
        "adamw": ("AdamW at 2e-4, with a cosine schedule", [*_ADAMW, *same_adapter], steps),
        "recommended": ("examples/lora-fast.yaml", _RECOMMENDED, round(_RECOMMENDED_SHARE * steps)),
    }
    lines = ["| Settings | Steps | Their time | Held-out loss before | After |", "|---|---|---|---|---|"]
    for name, (title, flags, length) in entries.items():
        only_at_the_end = f"--max_train_steps {length} --eval_steps {length} --checkpointing_steps {length}"
        train_cogvideox_lora.main([*flags, *trial.flags(name), *only_at_the_end.split()])
        release_memory()

        rows = read_metrics(trial.folder / name / METRICS)
        seconds = sum(seconds for _, seconds in column_points(rows, "step_time"))
        before = json.loads((trial.folder / name / BASELINE_FILE).read_text(encoding="utf-8"))["eval_loss"]
        _, after = column_points(rows, "eval_loss")[-1]
        lines.append(f"| {title} | {length} | {duration(seconds)} | {before:.5f} | {after:.5f} |")

    _, _, footage = _open(trial)
    clips = f"{plural(len(footage.train), 'clip')}, with {len(footage.eval)} more held out"
    heading = f"An adapter of rank {recommended.rank} on {clips}. There is one seed, and neither rate was tuned."
    return "\n".join([heading, "", *lines])
