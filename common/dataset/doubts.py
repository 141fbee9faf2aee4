"""What can be trained on, but may not be what was meant. A doubt ends a sentence that begins "3 clips"."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..formats.textfiles import is_encoding_guessed
from .clips import Clip
from .sources import Source

Doubt = tuple[str, str]  # a clip's or a file's name, and the doubt

_ODD_CAPTIONS = {
    "a spreadsheet's error or an empty value": r"^(#[A-Z/0]+[?!]?|Err:\d+|(?i:nan|none|null|n/a|true|false))$",
    "markup or code": r'^(\{\\rtf|<\?xml|<!DOCTYPE|<html|<think>|```|\{\s*"|\[\s*[{"\']|WEBVTT)|\d\d:\d\d[,.]\d+ -->',
    "several rows of a table, joined by a stray quote": r"\.(?i:mp4|mov|mkv|webm|png|jpe?g)[,;]\S",
    "a file's name or an address": r"^(https?://\S+|\S+\.(?i:txt|mp4|mov|mkv|png|jpe?g|webp))$",
    "text that an earlier program decoded wrongly": "\ufffd|â€|[ÃÂ][\xa0-\xbf]|\\?{4}",
}
_DERIVED = r"mask(label)?|matte|alpha|depth|pose|canny|edges?|control|seg|thumb(nail)?|poster|preview|cover|proxy"


def clip_doubts(sources: Sequence[Source], fps: float, id_token: str | None, is_listed: bool) -> list[Doubt]:
    """`is_listed`: the user has named each clip, so none is there by accident."""
    doubts = []
    for source in sources:
        own_caption = source.clip.caption.removeprefix(id_token or "").strip()
        found = [*_frame_doubts(source, fps), *_caption_doubts(own_caption, id_token)]
        doubts += [(source.label, doubt) for doubt in found]
    first_with: dict[object, str] = {}
    for source in sources:
        if first_with.setdefault((source.digest, source.frames, source.region), source.label) != source.label:
            doubts.append((source.label, "are exact copies of other clips, which therefore count twice"))
    return doubts if is_listed else doubts + list(_companions(sources))


def footage_seconds(sources: Sequence[Source]) -> tuple[float, float]:
    """How much is trained on, of how much the clips hold: their files, or the ranges that their rows name."""
    offered = {}
    for source in sources:
        end = min(source.clip.end or source.file_seconds, source.file_seconds)
        offered[source.clip] = end - (source.clip.start or 0)
    return sum(source.span[1] - source.span[0] for source in sources), sum(offered.values())


def encoding_doubts(clips: Sequence[Clip]) -> list[Doubt]:
    files = dict.fromkeys(path for clip in clips if not (clip.caption + clip.name).isascii() for path in clip.listed_in)
    doubt = (
        "are not UTF-8, and were read as Windows-1252. If their captions come out wrong, name the code page with "
        "--caption_encoding, such as cp1250, cp1251, gbk or shift_jis"
    )
    return [(str(path), doubt) for path in files if is_encoding_guessed(path)]


def token_doubts(tokenizer: Any, limit: int, captions: Mapping[str, str]) -> list[Doubt]:
    """What T5 will not see of each caption, by its clip's name."""
    doubts, names = [], list(captions)
    for start in range(0, len(names), 1024):
        part = names[start : start + 1024]
        for name, tokens in zip(part, tokenizer([captions[name] for name in part], verbose=False).input_ids):
            if len(tokens) > limit:
                doubts.append((name, f"have a caption that is cut at {limit} tokens"))
            if tokenizer.unk_token_id in tokens:
                doubts.append(
                    (name, "have a caption with characters that T5 reads as one unknown token (it knows English)")
                )
    return doubts


def _frame_doubts(source: Source, fps: float) -> Iterator[str]:
    if source.hdr:
        yield "are HDR and are used without tone mapping, so they will look washed out"
    if source.slowdown > 1.1:
        yield f"are too short for --fps {fps:g} and will be learned in slow motion"
    if source.shape.frames == 1 < source.frames_seen:
        yield "have under 9 frames, so only their first is used"
    if any(partner.is_black for _, partner in source.partners):
        yield "have a mask that is all black, so that no part of them counts (but for --unmasked_weight)"
    if source.file_seconds and (source.clip.end or 0) > source.file_seconds + 0.5:
        yield "have an end_seconds beyond the end of their file"
    if source.blank:
        yield "are all black or of one flat colour (transparency is laid over black)"


def _caption_doubts(caption: str, id_token: str | None) -> Iterator[str]:
    if id_token and f"{caption} ".startswith(f"{id_token} "):
        yield "have a caption that begins with --id_token already, so they get it twice"
    if not caption:
        yield "have no caption, and train on --id_token alone"
    for what, pattern in _ODD_CAPTIONS.items():
        if re.search(pattern, caption):
            yield f"have a caption that looks like {what}"


def partner_folder(name: str) -> bool:
    """Whether the file lies in a folder with a name such as masks or depth."""
    return bool(re.search(rf"(^|/)({_DERIVED})s?/", name, flags=re.I))


def _companions(sources: Sequence[Source]) -> Iterator[Doubt]:
    """Files that other tools keep beside a clip: `a.webp` or `a-masklabel.png` beside `a.mp4`, or `masks/a.png`."""
    stems = Counter(os.path.splitext(name)[0] for name in {source.clip.name for source in sources})
    names = Counter(stem.rpartition("/")[2] for stem in stems)
    for source in sources:
        stem = os.path.splitext(source.clip.name)[0]
        is_twin = stems[stem] > 1 and source.frames_seen == 1
        shorter = re.sub(rf"([-_. ]({_DERIVED})\d*|\.(mp4|mov|mkv|webm))$", "", stem, flags=re.I)
        has_namesake = names[stem.rpartition("/")[2]] > 1 or not source.clip.listed_in
        is_in_folder = has_namesake and partner_folder(stem)
        if is_twin or is_in_folder or (shorter != stem and shorter in stems):
            yield source.clip.name, "look like another clip's mask, depth map or thumbnail, but train as clips"
