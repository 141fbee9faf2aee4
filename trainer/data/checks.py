"""Find what deserves a warning in a dataset: unused files, odd captions, slow motion and copies."""

import itertools
import math
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ..files.run_files import run_outputs
from ..files.text import is_encoding_guessed
from ..files.video import STILL_SUFFIXES, VIDEO_SUFFIXES
from ..model.cogvideox import Base
from ..model.loading import load_tokenizer
from .clips import Clip, is_mask_label, is_system_file
from .sources import Source

CAPTION_LIKE = "seem to hold captions"
NOT_UNICODE = (
    "are not UTF-8, and were read as Windows-1252. If their captions come out wrong, name the code page with "
    "--caption_encoding, such as cp1250, cp1251, gbk or cp932"
)
_CAPTION_SUFFIXES = (
    *(".txt", ".caption", ".captions", ".cap", ".prompt", ".tags", ".rtf", ".doc", ".docx"),
    *(".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow", ".xlsx", ".xls", ".ods"),
)
_IGNORED = re.compile(r"(readme|licen[cs]e|citation)(\.\w+)?|__pycache__|.*\.(xmp|aae|thm|lrv|lrf|pyc)", re.I)
_MOST_FILES = 100_000  # a table's folder may be someone's whole home
DataWarning = tuple[str, str]  # a clip's or a file's name, and the warning
_ODD_CAPTIONS = {
    "a spreadsheet's error or an empty value": r"^(#[A-Z/0]+[?!]?|Err:\d+|(?i:nan|none|null|n/a|true|false))$",
    "markup or code": r'^(\{\\rtf|<\?xml|<!DOCTYPE|<html|<think>|```|\{\s*"|\[\s*[{"\']|WEBVTT)|\d\d:\d\d[,.]\d+ -->',
    "several rows of a table, joined by a stray quote": r"\.(?i:mp4|mov|mkv|webm|png|jpe?g)[,;]\S",
    "a file's name or an address": r"^(https?://\S+|\S+\.(?i:txt|mp4|mov|mkv|png|jpe?g|webp))$",
    "text that an earlier program decoded wrongly": "\ufffd|â€|[ÃÂ][\xa0-\xbf]|\\?{4}",
}
# Words in the names of files that were made from a clip.
_PAIRED_WORDS = r"mask(label)?|matte|alpha|depth|pose|canny|edges?|control|seg|thumb(nail)?|poster|preview|cover|proxy"


def unused_files(root: Path, clips: Iterable[Clip], not_data: Collection[Path] = ()) -> list[tuple[str, str]]:
    """List the files under `root` that belong to no clip, each with what it seems to be."""
    used: set[str] = set()
    for clip in clips:
        used.update(os.path.abspath(path) for path in _files_of(clip))
    passed_over = {os.path.realpath(path) for path in not_data} - {os.path.realpath(root)}
    unreadable: list[OSError] = []
    candidates = list(itertools.islice(_other_files(root, used, passed_over, unreadable), _MOST_FILES))

    unused = [(_relative_name(error.filename, root), "are folders that cannot be read") for error in unreadable]
    if not candidates:
        return unused
    # A link, or another case or form of accents, names the same file.
    used_identities = {_identity(path) for path in used} - {None}
    for path in candidates:
        if _identity(path) not in used_identities:
            unused.append((_relative_name(path, root), _guess_kind(path)))
    return unused


def is_ignored_file(name: str) -> bool:
    """Whether a file needs no warning, such as a README or a camera's sidecar file."""
    if _IGNORED.fullmatch(name):
        return True
    # A clip may be hidden by accident, as `...and then.mp4` is. Names that begin with `._` are macOS's own.
    suffix = os.path.splitext(name)[1].lower()
    is_hidden_media = re.fullmatch(r"\.[^_].*", name) and suffix in VIDEO_SUFFIXES | STILL_SUFFIXES
    return is_system_file(name) and not is_hidden_media


def clip_warnings(
    sources: Sequence[Source], fps: float, id_token: str | None, is_listed: bool, slowest: float = 1.1
) -> list[DataWarning]:
    """List what can be trained on, but may not be what was meant. Each warning completes "3 clips ...".

    With `is_listed`, the user has named each clip, so none is there by accident. A clip may be slowed down by the
    factor `slowest` without a warning.
    """
    warnings = []
    for source in sources:
        caption = source.clip.caption.removeprefix(id_token or "").strip()
        allowed_slowdown = math.inf if source.clip.keep_whole else slowest
        texts = [*_frame_warnings(source, fps, allowed_slowdown), *_caption_warnings(caption)]
        warnings += [(source.label, text) for text in texts]
    warnings += _copy_warnings(sources)
    if not is_listed:
        warnings += _stray_paired_file_warnings(sources)
    return warnings


def encoding_warnings(clips: Sequence[Clip]) -> list[DataWarning]:
    """List the caption files whose text encoding had to be guessed."""
    files: list[Path] = []
    for clip in clips:
        if not (clip.caption.isascii() and clip.name.isascii()):
            files += clip.listed_in
    return [(str(path), NOT_UNICODE) for path in dict.fromkeys(files) if is_encoding_guessed(path)]


def token_warnings(base: Base, captions: Mapping[str, str], lead: str = "have a caption") -> list[DataWarning]:
    """List the captions that T5 will not see whole, by their clips' names. Each warning begins with `lead`."""
    if not captions:
        return []
    tokenizer = load_tokenizer(base)
    names = list(captions)
    warnings = []
    for start in range(0, len(names), 1024):
        chunk = names[start : start + 1024]
        token_ids = tokenizer([captions[name] for name in chunk], verbose=False).input_ids
        for name, tokens in zip(chunk, token_ids):
            if len(tokens) > base.text_tokens:
                warnings.append((name, f"{lead} that is cut at {base.text_tokens} tokens"))
            if tokenizer.unk_token_id in tokens:
                warnings.append((name, f"{lead} with characters that T5 reads as one unknown token (it knows English)"))
    return warnings


def footage_seconds(sources: Sequence[Source]) -> tuple[float, float]:
    """Return the seconds that are trained on, and the seconds in the clips' files or in their rows' ranges."""
    trained = sum(source.span[1] - source.span[0] for source in sources)
    offered = {}  # by clip, so that a clip with several windows counts once
    for source in sources:
        end = min(source.clip.end or source.file_seconds, source.file_seconds)
        offered[source.clip] = end - (source.clip.start or 0)
    return trained, sum(offered.values())


def is_in_paired_folder(name: str) -> bool:
    """Whether the file lies in a folder with a name such as masks or depth."""
    return bool(re.search(rf"(^|/)({_PAIRED_WORDS})s?/", name, flags=re.I))


def _files_of(clip: Clip) -> list[Path]:
    files = [clip.path, *clip.listed_in]
    files += [path for _, path in clip.paired_files]
    if clip.image:
        files.append(clip.image)
    return files


def _other_files(root: Path, used: set[str], passed_over: set[str], unreadable: list[OSError]) -> Iterator[str]:
    """Yield the files under `root` that are not used, ignored or written by a run.

    Each folder is added to `passed_over`, so that links cannot lead in circles. Errors are added to `unreadable`.
    """
    for folder, children, files in os.walk(os.path.abspath(root), followlinks=True, onerror=unreadable.append):
        real_folder = os.path.realpath(folder)
        if real_folder in passed_over:
            children.clear()
            continue
        passed_over.add(real_folder)
        outputs = run_outputs(folder, [*children, *files])
        children[:] = sorted(name for name in children if not is_ignored_file(name) and name not in outputs)
        for name in sorted(files):
            path = os.path.join(folder, name)
            if path in used or name in outputs or is_ignored_file(name):
                continue
            if os.path.join(real_folder, name) not in passed_over:
                yield path


def _identity(path: str) -> tuple[int, int] | None:
    """Return a file's device and inode, which are the same under all its names, or None if they are unknown."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _relative_name(path: str, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _guess_kind(path: str) -> str:
    """Say what an unused file seems to be, in words that complete "3 files ..."."""
    suffix = os.path.splitext(path)[1].lower()
    if os.path.basename(path).startswith("."):
        return "are hidden, as their names begin with a dot"
    if is_mask_label(path):
        return "seem to be masks, which `--masks .` would use"
    if suffix in _CAPTION_SUFFIXES:
        return CAPTION_LIKE
    kind = mimetypes.guess_type(f"a{suffix}")[0] or ""
    if suffix in VIDEO_SUFFIXES | STILL_SUFFIXES or kind.startswith(("video/", "image/")):
        return "seem to be videos or pictures, but are not listed, have no caption or do not open"
    return "are not clips with a caption"


def _frame_warnings(source: Source, fps: float, slowest: float) -> Iterator[str]:
    if source.slowdown > slowest:
        yield f"are too short for --fps {fps:g} and will be learned in slow motion"
    if source.slowdown < 0.5 and slowest == math.inf:
        yield "will be learned at over twice their speed: cut them shorter, or drop --keep_whole"
    if source.shape.frames == 1 and source.frames_seen > 1:
        yield f"have under 9 frames at --fps {fps:g}, so only their first is used"
    if any(paired.is_black for _, paired in source.paired_files):
        yield "have a mask that is all black, so that no part of them counts (but for --unmasked_weight)"
    if source.file_seconds and (source.clip.end or 0) > source.file_seconds + 0.5:
        yield "have an end_seconds beyond the end of their file"
    if source.blank:
        yield "are all black or of one flat colour (transparency is laid over black)"
    if _is_cropped_both_ways(source):
        yield (
            "have a landscape crop in the table but an upright training size, so little of the picture is left: "
            "run prepare.py again with --uncropped, or empty their crop cells"
        )


def _is_cropped_both_ways(source: Source) -> bool:
    """Whether a clip's row crops an upright or square picture to landscape, and training crops that to upright."""
    full_height, full_width = source.full_size
    height, width = source.size
    is_made_landscape = full_width <= full_height and width > height
    return is_made_landscape and source.shape.height > source.shape.width


def _caption_warnings(caption: str) -> Iterator[str]:
    if not caption:
        yield "have no caption, and train on --id_token alone"
    for what, pattern in _ODD_CAPTIONS.items():
        if re.search(pattern, caption):
            yield f"have a caption that looks like {what}"


def _copy_warnings(sources: Sequence[Source]) -> Iterator[DataWarning]:
    """Find the clips that show the same frames of the same content as an earlier clip."""
    first_labels: dict[object, str] = {}
    for source in sources:
        content = (source.digest, source.frames, source.region)
        first_label = first_labels.setdefault(content, source.label)
        if first_label != source.label:
            yield source.label, "are exact copies of other clips, which therefore count twice"


def _stray_paired_file_warnings(sources: Sequence[Source]) -> Iterator[DataWarning]:
    """Find the clips that look like files which another tool has made from a clip."""
    names = {source.clip.name for source in sources}
    stems = Counter(os.path.splitext(name)[0] for name in names)
    stems_without_folder = Counter(stem.rpartition("/")[2] for stem in stems)
    for source in sources:
        stem = os.path.splitext(source.clip.name)[0]
        # a.webp beside a.mp4
        is_thumbnail = stems[stem] > 1 and source.frames_seen == 1
        # a-masklabel.png or a.mp4.jpg beside a.mp4
        original = re.sub(rf"([-_. ]({_PAIRED_WORDS})\d*|\.(mp4|mov|mkv|webm))$", "", stem, flags=re.I)
        is_named_after_clip = original != stem and original in stems
        # masks/a.png, if another clip is named a or if it has no caption file
        has_namesake = stems_without_folder[stem.rpartition("/")[2]] > 1
        is_in_folder = (has_namesake or not source.clip.listed_in) and is_in_paired_folder(stem)
        if is_thumbnail or is_named_after_clip or is_in_folder:
            yield source.clip.name, "look like another clip's mask, depth map or thumbnail, but train as clips"
