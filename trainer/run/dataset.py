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
from ..data.rows import Row, Rows, held_out_rows, open_dataset, probe_rows, row_checker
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
from .script import Script

MAX_EPOCH = 5_000_000
NOTHING_COUNTS = "every mask is black in the frames and the crop that are trained on, so the loss would always be 0"
QUANTILES = (0.125, 0.375, 0.625, 0.875)  # of the timesteps, at which the eval takes each clip
MOST_HELD_OUT = 16  # clips in an eval
EVAL_CLIPS = 4  # of the training clips, when none are held out
TensorSizes = tuple[tuple[int, ...], ...]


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
    clips, root = training_clips(args, extras)
    eval_clips = held_out_clips(args, extras) if args.eval_data_root else []
    train, faults = examine_clips(args, base, extras, without_other_splits(args, clips))

    evaluated = _spread_over(train)  # even without --eval_steps, since a script's loop may ask for an eval
    if args.eval_data_root:  # its loss is compared with the training loss, so its frames follow the same rule
        evaluated, eval_faults = examine_clips(args, base, extras, eval_clips, is_precut=_is_precut_set(train))
        faults += _in_folder(args.eval_data_root, eval_faults)

    regularisation_clips = class_clips(args, extras) if args.class_data_dir else []
    regularisation, regularisation_faults = examine_clips(args, base, extras, regularisation_clips)
    faults += _in_folder(args.class_data_dir, regularisation_faults)

    if args.train_batch_size > 1:
        train, unstackable = _with_stackable_tensors(train, extras)
        faults += unstackable
    listed = [*clips, *eval_clips, *regularisation_clips]
    warnings = _data_warnings(args, base, listed, train, evaluated if eval_clips else [], regularisation)

    held_files = _held_out_files(train, args.eval_share, resumed)
    if held_files:
        held_out = [source for source in train if content_of(source) in held_files]
        count = min(len(held_out), MOST_HELD_OUT)
        evaluated = [held_out[index * len(held_out) // count] for index in range(count)]
        train = [source for source in train if content_of(source) not in held_files]

    footage = Footage(
        train=train,
        eval=evaluated,
        faults=faults,
        unused=_unused(args, base, root, listed),
        warnings=warnings,
        regularisation=regularisation,
        is_held_out=bool(eval_clips or held_files),
        held_files=held_files,
    )
    warn_of_idle_stages(args, base, footage.shapes)
    return footage


def _spread_over(sources: list[Source]) -> list[Source]:
    """Choose a few training clips for the eval loss, at even steps through the data."""
    step = max(1, len(sources) // EVAL_CLIPS)
    return sources[::step][:EVAL_CLIPS]


def _in_folder(folder: str, files: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Put a folder before each file's name, in a list of files with reasons."""
    return [(f"{folder}/{name}", reason) for name, reason in files]


def open_rows(args: Namespace, base: Base, script: Script, resumed: RunRecord | None) -> Footage:
    """Take a script's dataset in place of clips. Only a few rows are read.

    The script's `eval_dataset` has the held-out rows, or else --eval_share holds out the first rows.
    """
    assert script.dataset
    shape = training_shapes(args)[0]
    read_raw, numbers = open_dataset(partial(script.dataset, args))
    digests = probe_rows(read_raw, numbers)
    read = _checked_reader(args, base, read_raw, numbers[0], "dataset")
    if "latents" not in read(numbers[0]):
        say(f"{'rows':11}have no latents, so batch.latents is zero")
    if script.eval_dataset:
        footage = open_eval_rows(args, base, script.eval_dataset)
        return replace(footage, rows=Rows(read, numbers, shape), row_digests=digests)

    if resumed and resumed.held_out is not None:
        held = len(resumed.held_out)
    else:
        held = min(round((args.eval_share or 0) * len(numbers)), len(numbers) // 2, MOST_HELD_OUT)
    if held:
        say(f"{'held out':11}the first {held} of {len(numbers):,} rows, for the eval loss")
    elif args.eval_share:
        say(f"{'held out':11}nothing. The eval loss is on training rows")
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


def open_eval_rows(args: Namespace, base: Base, make: Callable[[Namespace], Any]) -> Footage:
    """Return footage of all the rows of a script's `eval_dataset`. Each is read now, so a bad one costs no step."""
    read_raw, numbers = open_dataset(partial(make, args), title="eval_dataset", takes_every_split=True)
    read = _checked_reader(args, base, read_raw, numbers[0], "eval_dataset")
    rows = Rows(read, numbers, training_shapes(args)[0])
    evaluated = held_out_rows(rows)
    digests = [source.digest for source in evaluated]
    return Footage(train=[], eval=evaluated, faults=[], is_held_out=True, held_files=digests, rows=rows)


def _checked_reader(
    args: Namespace, base: Base, read: Callable[[int], Any], first_number: int, title: str
) -> Callable[[int], Row]:
    return row_checker(
        read,
        first_number,
        base,
        training_shapes(args)[0],
        title=title,
        id_token=args.id_token,
        caption_column=args.caption_column,
        is_batched=args.train_batch_size > 1,
    )


def read_all_rows(footage: Footage) -> list[str]:
    """Read every row of a dataset, and name all the bad ones. Returns the captions that T5 has yet to encode."""
    captions = []
    faults = []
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
    shapes = {source.shape for source in footage.train}
    return main_shape(sorted(shapes, key=lambda shape: (-sizes[shape[1:]], -shape.frames, shape)))


def _held_out_files(sources: Sequence[Source], share: float | None, resumed: RunRecord | None) -> set[str]:
    """Choose whole files for --eval_share, in an order that their contents give.

    A resumed run keeps its split, but a held-out file that now has repeats moves to training.
    """
    if not (share and sources):
        return set()
    clips_of_file = Counter(map(content_of, sources))
    repeated = {content_of(source) for source in sources if source.clip.repeats > 1}  # these are what is to be learned
    untrained = set(clips_of_file)
    chosen: set[str] = set()
    if resumed:
        untrained -= set(clips_of_file if resumed.trained_files is None else resumed.trained_files)
        chosen = (clips_of_file.keys() & set(resumed.held_out or ())) - repeated
    candidates = untrained - repeated

    target = share * len(sources)
    most = max(share, 0.5) * len(sources)
    held = sum(clips_of_file[file] for file in chosen)
    for file in sorted(candidates - chosen):
        count = clips_of_file[file]
        comes_nearer = held + count / 2 < target  # with this file, the count is closer to the target
        if comes_nearer and held < MOST_HELD_OUT and held + count <= most:
            chosen.add(file)
            held += count

    if not chosen or held == len(sources):
        if candidates:
            reason = f"every {'new file' if resumed else 'file'} holds too many of the clips (more files would help)"
        elif untrained:
            reason = "every file has repeats"
        else:
            reason = "the run has trained on every file"
        say(f"{'held out':11}nothing, as {reason}. The eval loss is on training clips")
        return set()
    names = sorted({source.clip.name for source in sources if content_of(source) in chosen})
    say(f"{'held out':11}{held:,} of {len(sources):,} clips, for the eval loss: {first_few(names)}")
    return chosen


def examine_clips(
    args: Namespace, base: Base, extras: Mapping[str, Extra], clips: list[Clip], is_precut: bool | None = None
) -> tuple[list[Source], list[BadClip]]:
    """Choose each clip's frames as the flags ask. Returns the usable clips, and the others with the reason for each.

    `is_precut` says whether the files were cut for training. By default, the clips themselves show that.
    """
    framing = FrameRules(
        shapes=training_shapes(args),
        bucketed=bool(args.video_resolution_buckets) or base.has_one_shape,
        fps=args.fps,
        skip_start=args.skip_frames_start,
        skip_end=args.skip_frames_end,
        only_shape=base.has_one_shape,
        windows=args.windows,
        window_stride=args.window_stride,
        auto_buckets=args.auto_buckets,
        keep_whole=args.keep_whole,
        is_precut=is_precut is not False,
    )
    total = sum(clip.repeats for clip in clips)
    if total > MAX_EPOCH:
        raise UserError(
            f"with their repeats, the clips make an epoch of {total:,} samples, and the limit is {MAX_EPOCH:,}. "
            "Divide the repeats: only their proportions matter beside --max_train_steps"
        )
    clips = [clip for clip in clips if clip.repeats]
    if not base.takes_image:
        clips = [replace(clip, image=None) for clip in clips]
    sources, faults = _scan_on_all_ranks(args, clips, framing, extras)
    is_precut_by_chance = any(source.has_exact_count for source in sources) and not _is_precut_set(sources)
    if is_precut is None and is_precut_by_chance:
        sources, faults = _scan_on_all_ranks(args, clips, replace(framing, is_precut=False), extras)
    return sources, faults


def _is_precut_set(sources: list[Source]) -> bool:
    """Whether most videos have just the frames of one of the shapes, as in a set that was cut for training."""
    videos = {source.clip for source in sources if source.file_seconds and source.frames_seen > 1}
    precut = {source.clip for source in sources if source.has_exact_count}
    return len(precut) > len(videos) / 2


def _scan_on_all_ranks(
    args: Namespace, clips: list[Clip], framing: FrameRules, extras: Mapping[str, Extra]
) -> tuple[list[Source], list[BadClip]]:
    share = math.ceil(len(clips) / world_size())
    rank_clips = clips[rank() * share : (rank() + 1) * share]
    scanned = scan_clips(rank_clips, framing, Path(args.latent_cache_dir), args.dataloader_num_workers, extras)
    sources = []
    faults = []
    for their_sources, their_faults in gather(scanned):
        sources += their_sources
        faults += their_faults
    return sources, faults


def _with_stackable_tensors(sources: list[Source], extras: Mapping[str, Extra]) -> tuple[list[Source], list[BadClip]]:
    """Drop the clips whose tensor files have another size than most in their bucket, as they cannot share a batch."""
    counts = Counter((source.shape, _tensor_sizes(source, extras)) for source in sources)
    commonest: dict[Shape, TensorSizes] = {}
    for (shape, sizes), _ in counts.most_common():
        commonest.setdefault(shape, sizes)

    stackable = []
    faults = []
    for source in sources:
        sizes = _tensor_sizes(source, extras)
        if sizes == commonest[source.shape]:
            stackable.append(source)
        else:
            reason = f"its tensors are {sizes}, and cannot share a batch with {commonest[source.shape]}"
            faults.append((source.clip.name, reason))
    return stackable, faults


def _tensor_sizes(source: Source, extras: Mapping[str, Extra]) -> TensorSizes:
    """Return the sizes of a clip's tensor files, without the dimensions that follow the clip's frames or pixels."""
    # A tensor that follows "frames" is (frames, ...), and one that follows "pixels" (frames, channels, height, width).
    own_dimensions = {None: slice(None), "frames": slice(1, None), "pixels": slice(1, 2)}
    sizes = []
    for name, paired in source.paired_files:
        if extras[name].kind == "tensor":
            sizes.append(paired.size[own_dimensions[extras[name].follows]])
    return tuple(sizes)


def _unused(args: Namespace, base: Base, root: Path, clips: list[Clip]) -> list[tuple[str, str]]:
    """List the files in the data's folders that nothing uses, each with what it seems to be."""
    named_by_flags = [base.folder, *(getattr(args, name) for name in flags_with(args, "path"))]
    for files in (args.validation_images, args.validation_last_images, args.validation_controls):
        named_by_flags += split_list(args, files)
    not_data = [Path(path).expanduser() for path in named_by_flags if isinstance(path, str | Path) and path]

    # prepare.py or the person has left these without rows on purpose, and their captions went into the table.
    prepared = set()
    for name in read_entries(root):
        if not is_mask_label(name):
            prepared |= {name, f"{name}.txt", f"{os.path.splitext(name)[0]}.txt"}
    in_root = unused_files(root, clips, not_data)
    unused = [(name, reason) for name, reason in in_root if normalize_accents(name) not in prepared]
    for folder in (args.eval_data_root, args.class_data_dir):
        if folder and not root.samefile(folder):
            unused += _in_folder(folder, unused_files(Path(folder), clips, not_data))
    return unused


def _data_warnings(
    args: Namespace,
    base: Base,
    clips: list[Clip],
    train: list[Source],
    held_out: list[Source],
    regularisation: list[Source],
) -> list[DataWarning]:
    """Collect what is doubtful about the clips, though they can be used."""
    slowest = 1.1  # the factor by which a clip may be slowed before that gets a warning
    if args.auto_buckets:
        slowest = 1.4
    if args.keep_whole:
        slowest = math.inf
    is_listed = any(clip.columns or len(clip.listed_in) > 1 for clip in clips)  # in a table, or in two lists
    warnings = [
        *clip_warnings(train, args.fps, args.id_token, is_listed, slowest),
        *clip_warnings(held_out, args.fps, args.id_token, True, slowest),
        *clip_warnings(regularisation, args.fps, None, True, slowest),
    ]
    if not (args.caption_encoding or prepared_encoding(Path(args.instance_data_root or "."))):
        warnings += encoding_warnings([clip for clip in clips if not clip.fault])
    if args.caption_variants and not any(clip.variants for clip in clips):
        warn("--caption_variants: no effect, since no caption has more than one line")
    warn_of_prompts(base, "--validation_prompt", validation_prompts(args))

    longest_captions = {}
    for source in [*regularisation, *held_out, *train]:
        longest_captions[source.label] = max(source.clip.variants or [source.clip.caption], key=len)
    warnings += token_warnings(base, longest_captions)
    return warnings + _overlap_warnings(train, held_out) + _image_warnings(base, clips, train)


def _overlap_warnings(train: list[Source], held_out: list[Source]) -> list[DataWarning]:
    if not held_out:
        return []
    trained_frames = {(source.digest, frame) for source in train for frame in source.frames}
    warnings = []
    for source in held_out:
        if any((source.digest, frame) in trained_frames for frame in source.frames):
            warnings.append((source.label, "are held out, but are training clips too"))
    return warnings


def _image_warnings(base: Base, clips: list[Clip], train: list[Source]) -> list[DataWarning]:
    if not base.takes_image:
        return [(clip.name, f"have an image listed, which {base.kind} does not take") for clip in clips if clip.image]
    stills = [source.clip.name for source in train if source.shape.frames == 1 and not source.clip.image]
    return [(name, "are stills, from which an I2V model learns only to copy its image") for name in stills]
