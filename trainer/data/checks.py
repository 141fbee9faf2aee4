"""Find what deserves a warning in a dataset: unused files, odd captions, and cuts or black bars in a clip."""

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
_DERIVED = r"mask(label)?|matte|alpha|depth|pose|canny|edges?|control|seg|thumb(nail)?|poster|preview|cover|proxy"


def unused_files(root: Path, clips: Iterable[Clip], not_data: Collection[Path] = ()) -> list[tuple[str, str]]:
    """List the files under `root` that belong to no clip, each with what it seems to be."""
    used = {os.path.abspath(path) for clip in clips for path in _files_of(clip)}
    passed_over = {os.path.realpath(path) for path in not_data} - {os.path.realpath(root)}
    unreadable: list[OSError] = []
    candidates = list(itertools.islice(_other_files(root, used, passed_over, unreadable), _MOST_FILES))
    # A link, or another case or form of accents, names the same file.
    identities = {_identity(path) for path in used} - {None} if candidates else set()
    found = [(_name(error.filename, root), "are folders that cannot be read") for error in unreadable]
    return found + [(_name(path, root), _guess(path)) for path in candidates if _identity(path) not in identities]


def is_ignored_file(name: str) -> bool:
    """Whether a file needs no warning, such as a README or a camera's sidecar file."""
    is_hidden_media = (
        re.fullmatch(r"\.[^_].*", name) and os.path.splitext(name)[1].lower() in VIDEO_SUFFIXES | STILL_SUFFIXES
    )
    return (is_system_file(name) and not is_hidden_media) or bool(_IGNORED.fullmatch(name))  # as in `...and then.mp4`


def clip_warnings(
    sources: Sequence[Source], fps: float, id_token: str | None, is_listed: bool, slowest: float = 1.1
) -> list[DataWarning]:
    """List what can be trained on, but may not be what was meant. Each warning completes "3 clips ...".

    With `is_listed`, the user has named each clip, so none is there by accident. A clip may be slowed down by the
    factor `slowest` without a warning.
    """
    warnings = []
    for source in sources:
        own_caption = source.clip.caption.removeprefix(id_token or "").strip()
        may_be_slowed = math.inf if source.clip.keep_whole else slowest
        found = [*_frame_warnings(source, fps, may_be_slowed), *_caption_warnings(own_caption)]
        warnings += [(source.label, warning) for warning in found]
    first_with: dict[object, str] = {}
    for source in sources:
        if first_with.setdefault((source.digest, source.frames, source.region), source.label) != source.label:
            warnings.append((source.label, "are exact copies of other clips, which therefore count twice"))
    return warnings if is_listed else warnings + list(_companion_warnings(sources))


def encoding_warnings(clips: Sequence[Clip]) -> list[DataWarning]:
    """List the caption files whose text encoding had to be guessed."""
    files = dict.fromkeys(path for clip in clips if not (clip.caption + clip.name).isascii() for path in clip.listed_in)
    return [(str(path), NOT_UNICODE) for path in files if is_encoding_guessed(path)]


def token_warnings(base: Base, captions: Mapping[str, str], lead: str = "have a caption") -> list[DataWarning]:
    """List the captions that T5 will not see whole, by their clips' names. Each warning begins with `lead`."""
    if not captions:
        return []
    tokenizer, warnings, names = load_tokenizer(base), [], list(captions)
    for start in range(0, len(names), 1024):
        part = names[start : start + 1024]
        for name, tokens in zip(part, tokenizer([captions[name] for name in part], verbose=False).input_ids):
            if len(tokens) > base.text_tokens:
                warnings.append((name, f"{lead} that is cut at {base.text_tokens} tokens"))
            if tokenizer.unk_token_id in tokens:
                warnings.append((name, f"{lead} with characters that T5 reads as one unknown token (it knows English)"))
    return warnings


def footage_seconds(sources: Sequence[Source]) -> tuple[float, float]:
    """Return the seconds that are trained on, and the seconds in the clips' files or in their rows' ranges."""
    offered = {}
    for source in sources:
        end = min(source.clip.end or source.file_seconds, source.file_seconds)
        offered[source.clip] = end - (source.clip.start or 0)
    return sum(source.span[1] - source.span[0] for source in sources), sum(offered.values())


def is_in_paired_folder(name: str) -> bool:
    """Whether the file lies in a folder with a name such as masks or depth."""
    return bool(re.search(rf"(^|/)({_DERIVED})s?/", name, flags=re.I))


def _files_of(clip: Clip) -> list[Path]:
    return [clip.path, *clip.listed_in, *(path for _, path in clip.paired_files), *([clip.image] if clip.image else [])]


def _other_files(root: Path, used: set[str], passed_over: set[str], unreadable: list[OSError]) -> Iterator[str]:
    for folder, children, files in os.walk(os.path.abspath(root), followlinks=True, onerror=unreadable.append):
        real = os.path.realpath(folder)
        if real in passed_over:
            children.clear()
            continue
        passed_over.add(real)
        outputs = run_outputs(folder, [*children, *files])
        children[:] = sorted(name for name in children if not is_ignored_file(name) and name not in outputs)
        for name in sorted(files):
            path = os.path.join(folder, name)
            if not (
                path in used or name in outputs or is_ignored_file(name) or os.path.join(real, name) in passed_over
            ):
                yield path


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None


def _name(path: str, root: Path) -> str:
    return Path(os.path.relpath(path, root)).as_posix()


def _guess(path: str) -> str:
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
    if source.shape.frames == 1 < source.frames_seen:
        yield f"have under 9 frames at --fps {fps:g}, so only their first is used"
    if any(paired.is_black for _, paired in source.paired_files):
        yield "have a mask that is all black, so that no part of them counts (but for --unmasked_weight)"
    if source.file_seconds and (source.clip.end or 0) > source.file_seconds + 0.5:
        yield "have an end_seconds beyond the end of their file"
    if source.blank:
        yield "are all black or of one flat colour (transparency is laid over black)"


def _caption_warnings(caption: str) -> Iterator[str]:
    if not caption:
        yield "have no caption, and train on --id_token alone"
    for what, pattern in _ODD_CAPTIONS.items():
        if re.search(pattern, caption):
            yield f"have a caption that looks like {what}"


def _companion_warnings(sources: Sequence[Source]) -> Iterator[DataWarning]:
    """Find other tools' files beside a clip: `a.webp` or `a-masklabel.png` beside `a.mp4`, or `masks/a.png`."""
    stems = Counter(os.path.splitext(name)[0] for name in {source.clip.name for source in sources})
    names = Counter(stem.rpartition("/")[2] for stem in stems)
    for source in sources:
        stem = os.path.splitext(source.clip.name)[0]
        is_twin = stems[stem] > 1 and source.frames_seen == 1
        shorter = re.sub(rf"([-_. ]({_DERIVED})\d*|\.(mp4|mov|mkv|webm))$", "", stem, flags=re.I)
        has_namesake = names[stem.rpartition("/")[2]] > 1 or not source.clip.listed_in
        is_in_folder = has_namesake and is_in_paired_folder(stem)
        if is_twin or is_in_folder or (shorter != stem and shorter in stems):
            yield source.clip.name, "look like another clip's mask, depth map or thumbnail, but train as clips"
