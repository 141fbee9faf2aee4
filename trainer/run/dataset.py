"""Check the dataset that the flags name, and choose its eval clips. The ranks share the work."""

import itertools
import math
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..console import each, say, warn
from ..data.checks import DataWarning, clip_warnings, encoding_warnings, token_warnings, unused_files
from ..data.clips import Clip, is_mask_label
from ..data.extras import Extra
from ..data.footage import Footage
from ..data.prepared import prepared_encoding, read_entries
from ..data.rows import Rows, open_dataset, probe_rows, row_checker
from ..data.scan import BadClip, FrameRules, scan_clips
from ..data.sources import Source, content_of
from ..distributed import gather, rank, world_size
from ..errors import UserError, bullets, first_few, plural
from ..files.checkpoints import RunRecord
from ..files.text import normalize_accents
from ..model.cogvideox import Base, Shape
from ..settings.asked import flags_with
from ..settings.derived import main_shape, split_list, training_shapes, validation_prompts
from ..settings.warnings import warn_of_idle_stages, warn_of_prompts
from .listing import class_clips, held_out_clips, training_clips, without_other_splits

MAX_EPOCH = 5_000_000
NOTHING_COUNTS = "every mask is black in the frames and the crop that are trained on, so the loss would always be 0"
QUANTILES = (0.125, 0.375, 0.625, 0.875)  # of the timesteps, at which the eval takes each clip
MOST_HELD_OUT = 16  # clips in an eval
EVAL_CLIPS = 4  # of the training clips, when none are held out


def examine_data(
    args: Namespace,
    base: Base,
    extras: Mapping[str, Extra] | None = None,
    resumed: RunRecord | None = None,
) -> Footage:
    """Scan the training, eval and regularisation clips with their paired files.

    `resumed` is the record of the checkpoint that the run goes on from.
    """
    extras = extras or {}
    examine = partial(examine_clips, args, base, extras)
    clips, root = training_clips(args, extras)
    held_out = held_out_clips(args, extras) if args.eval_data_root else []
    train, faults = examine(without_other_splits(args, clips))
    evaluated = train[:: max(1, len(train) // EVAL_CLIPS)][:EVAL_CLIPS] if args.eval_steps else []
    if args.eval_data_root:
        evaluated, more = examine(held_out)
        faults += [(f"{args.eval_data_root}/{name}", reason) for name, reason in more]
    for_class = class_clips(args, extras) if args.class_data_dir else []
    regularisation, more = examine(for_class)
    faults += [(f"{args.class_data_dir}/{name}", reason) for name, reason in more]
    if args.train_batch_size > 1:
        train, more = _with_stackable_tensors(train, extras)
        faults += more
    listed = [*clips, *held_out, *for_class]
    warnings = _data_warnings(args, base, listed, train, evaluated if held_out else [], regularisation)
    if chosen := _held_out_files(train, args.eval_share, resumed):
        held = [source for source in train if content_of(source) in chosen]
        count = min(len(held), MOST_HELD_OUT)
        evaluated = [held[index * len(held) // count] for index in range(count)]
        train = [source for source in train if content_of(source) not in chosen]
    unused = _unused(args, base, root, listed)
    footage = Footage(
        train, evaluated, faults, unused, warnings, regularisation, bool(held_out or chosen), held_files=chosen
    )
    warn_of_idle_stages(args, base, footage.shapes)
    return footage


def open_rows(args: Namespace, base: Base, make: Callable[[Namespace], Any], resumed: RunRecord | None) -> Footage:
    """Take a script's dataset in place of clips. Only a few rows are read. --eval_share holds out the first rows."""
    shape = training_shapes(args)[0]
    read_raw, numbers = open_dataset(partial(make, args))
    digests = probe_rows(read_raw, numbers)
    read = row_checker(
        read_raw,
        numbers[0],
        base,
        shape,
        id_token=args.id_token,
        caption_column=args.caption_column,
        is_batched=args.train_batch_size > 1,
    )
    if "latents" not in read(numbers[0]):
        say(f"{'rows':11}have no latents, so batch.latents is zero")
    if resumed and resumed.held_out is not None:
        held = len(resumed.held_out)
    else:
        held = min(round((args.eval_share or 0) * len(numbers)), len(numbers) // 2, MOST_HELD_OUT)
    if held:
        say(f"{'held out':11}the first {held} of {len(numbers):,} rows, for the eval loss")
    evaluated = list(Rows(read, numbers[: held or EVAL_CLIPS], shape))
    return Footage(
        train=[],
        eval=evaluated,
        faults=[],
        is_held_out=held > 0,
        held_files=[source.digest for source in evaluated[:held]],
        rows=Rows(read, numbers[held:], shape),
        row_digests=digests,
    )


def read_all_rows(footage: Footage) -> list[str]:
    """Read every row of a dataset, and name all the bad ones. Returns the captions of those that have no text."""
    captions, faults = [], []
    held_out = footage.eval if footage.is_held_out else []
    sources = itertools.chain(held_out, footage.rows or ())
    for source in each("reading rows", sources, len(held_out) + len(footage.rows or ()), is_quick=True):
        assert source.read_row
        try:
            row = source.read_row()
            if "text" not in row:
                captions.append(row["caption"])
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(f"{plural(len(faults), 'row')} cannot be used:{bullets(faults)}")
    return captions


def run_shape(args: Namespace, footage: Footage) -> Shape:
    """Choose the shape for samples and exports. With --auto_buckets it is the longest of the commonest size."""
    if not args.auto_buckets:
        return main_shape(training_shapes(args))
    sizes = Counter(source.shape[1:] for source in footage.train)
    return main_shape(sorted({source.shape for source in footage.train}, key=lambda s: (-sizes[s[1:]], -s.frames, s)))


def _held_out_files(sources: Sequence[Source], share: float | None, resumed: RunRecord | None) -> set[str]:
    """Choose whole files for --eval_share, in an order that their contents give.

    In a resumed run, the files that it held out or trained on stay on their side.
    """
    if not (share and sources):
        return set()
    rows = Counter(map(content_of, sources))
    trained: set[str] = set()
    chosen: set[str] = set()
    if resumed:
        trained.update(rows if resumed.trained_files is None else resumed.trained_files)
        chosen.update(rows.keys() & set(resumed.held_out or ()))
    held = sum(rows[file] for file in chosen)
    repeated = {content_of(source) for source in sources if source.clip.repeats > 1}  # these are what is to be learned
    candidates = rows.keys() - trained - repeated
    for file in sorted(candidates - chosen):
        comes_nearer = held + rows[file] / 2 < share * len(sources)  # so it never reaches twice the share
        if comes_nearer and held < MOST_HELD_OUT and held + rows[file] <= max(share, 0.5) * len(sources):
            chosen.add(file)
            held += rows[file]

    if not chosen or held == len(sources):
        if candidates:
            why = f"every {'new ' if resumed else ''}file is too large a part of the data"
        else:
            why = "every file has repeats" if rows.keys() - trained else "the run has trained on every file"
        say(f"{'held out':11}nothing, as {why}. The eval loss is on training clips")
        return set()
    names = sorted({source.clip.name for source in sources if content_of(source) in chosen})
    say(f"{'held out':11}{held:,} of {len(sources):,} clips, for the eval loss: {first_few(names)}")
    return chosen


def examine_clips(
    args: Namespace, base: Base, extras: Mapping[str, Extra], clips: list[Clip]
) -> tuple[list[Source], list[BadClip]]:
    """Choose each clip's frames as the flags ask. Returns the usable clips, and the others with the reason for each."""
    framing = FrameRules(
        shapes=training_shapes(args),
        bucketed=bool(args.video_resolution_buckets) or base.has_one_shape,
        fps=args.fps,
        skip_start=args.skip_frames_start,
        skip_end=args.skip_frames_end,
        only_shape=base.has_one_shape,
        windows=args.windows,
        auto_buckets=args.auto_buckets,
        keep_whole=args.keep_whole,
    )
    if (total := sum(clip.repeats for clip in clips)) > MAX_EPOCH:
        raise UserError(
            f"with their repeats, the clips make an epoch of {total:,} samples, and the limit is {MAX_EPOCH:,}. "
            "Divide the repeats: only their proportions matter beside --max_train_steps"
        )
    clips = [clip for clip in clips if clip.repeats]
    clips = clips if base.takes_image else [replace(clip, image=None) for clip in clips]
    sources, faults = _scan_on_all_ranks(args, clips, framing, extras)

    # In a set that was cut for training, most files have just a shape's frames. In any other, that is by chance.
    videos = {source.clip for source in sources if source.file_seconds and source.frames_seen > 1}
    precut = {source.clip for source in sources if source.is_precut}
    if 0 < len(precut) <= len(videos) / 2:
        sources, faults = _scan_on_all_ranks(args, clips, replace(framing, is_precut=False), extras)
    return sources, faults


def _scan_on_all_ranks(
    args: Namespace, clips: list[Clip], framing: FrameRules, extras: Mapping[str, Extra]
) -> tuple[list[Source], list[BadClip]]:
    share = math.ceil(len(clips) / world_size())
    mine = clips[rank() * share :][:share]
    scanned = scan_clips(mine, framing, Path(args.latent_cache_dir), args.dataloader_num_workers, extras)
    sources, faults = [], []
    for their_sources, their_faults in gather(scanned):
        sources += their_sources
        faults += their_faults
    return sources, faults


def _with_stackable_tensors(sources: list[Source], extras: Mapping[str, Extra]) -> tuple[list[Source], list[BadClip]]:
    """Drop the clips whose tensor files have another size than most in their bucket, as they cannot share a batch."""

    def sizes(source: Source) -> tuple[tuple[int, ...], ...]:
        kept = {None: slice(None), "frames": slice(1, None), "pixels": slice(1, 2)}
        return tuple(p.size[kept[extras[n].follows]] for n, p in source.paired_files if extras[n].kind == "tensor")

    counts = Counter((source.shape, sizes(source)) for source in sources)
    usual = dict(reversed([key for key, _ in counts.most_common()]))
    odd = [source for source in sources if sizes(source) != usual[source.shape]]
    faults = [(s.clip.name, f"its tensors are {sizes(s)}, and cannot share a batch with {usual[s.shape]}") for s in odd]
    return [source for source in sources if sizes(source) == usual[source.shape]], faults


def _unused(args: Namespace, base: Base, root: Path, clips: list[Clip]) -> list[tuple[str, str]]:
    given = [base.folder, *(getattr(args, name) for name in flags_with(args, "path"))]
    for files in (args.validation_images, args.validation_last_images, args.validation_controls):
        given += split_list(args, files)
    not_data = [Path(path).expanduser() for path in given if isinstance(path, str | Path) and path]
    # prepare.py or the person has left these without rows on purpose, and their captions went into the table.
    seen = {name for name in read_entries(root) if not is_mask_label(name)}
    seen |= {f"{stem}.txt" for name in seen for stem in (name, os.path.splitext(name)[0])}
    unused = [(name, why) for name, why in unused_files(root, clips, not_data) if normalize_accents(name) not in seen]
    for other in (args.eval_data_root, args.class_data_dir):
        if other and not root.samefile(other):
            unused += [(f"{other}/{name}", reason) for name, reason in unused_files(Path(other), clips, not_data)]
    return unused


def _data_warnings(
    args: Namespace,
    base: Base,
    clips: list[Clip],
    train: list[Source],
    held_out: list[Source],
    regularisation: list[Source],
) -> list[DataWarning]:
    is_listed = any(clip.columns or len(clip.listed_in) > 1 for clip in clips)  # in a table, or in two lists
    slowest = math.inf if args.keep_whole else 1.4 if args.auto_buckets else 1.1  # as was asked for
    warnings = [
        *clip_warnings(train, args.fps, args.id_token, is_listed, slowest),
        *clip_warnings(held_out, args.fps, args.id_token, True, slowest),
        *clip_warnings(regularisation, args.fps, None, True, slowest),
    ]
    if not (args.caption_encoding or prepared_encoding(Path(args.instance_data_root or "."))):
        warnings += encoding_warnings([clip for clip in clips if not clip.fault])
    captions = {
        s.label: max(s.clip.variants or [s.clip.caption], key=len) for s in [*regularisation, *held_out, *train]
    }
    if args.caption_variants and not any(clip.variants for clip in clips):
        warn("--caption_variants: no effect, since no caption has more than one line")
    warn_of_prompts(base, "--validation_prompt", validation_prompts(args))
    warnings += token_warnings(base, captions)

    trained = {(source.digest, frame) for source in train for frame in source.frames} if held_out else set()
    seen = [source for source in held_out if any((source.digest, frame) in trained for frame in source.frames)]
    warnings += [(source.label, "are held out, but are training clips too") for source in seen]
    if base.takes_image:
        stills = [source.clip.name for source in train if source.shape.frames == 1 and not source.clip.image]
        warnings += [(name, "are stills, from which an I2V model learns only to copy its image") for name in stills]
    else:
        warnings += [
            (clip.name, f"have an image listed, which {base.kind} does not take") for clip in clips if clip.image
        ]
    return warnings
