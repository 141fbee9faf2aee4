"""Read the record that prepare.py keeps of a folder. preparation/record.py describes it, and writes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UserError
from .clips import Clip
from .layouts import NO_CAPTION, find_clips

RECORD = ".prepared.jsonl"
Entry = dict[str, Any]  # what is known of one file
Record = dict[str, Entry]  # by the file's name
_ENTRY_FIELDS = {"bytes", "seconds", "signatures", "left_out"}  # which every entry has


def read_entries(root: Path) -> Record:
    """Read the entries by file name."""
    entries: Record = {}
    for line in record_lines(root):
        name = line.pop("name", None)
        if line.get("forgotten"):
            entries.pop(name, None)
        elif line.keys() >= _ENTRY_FIELDS:  # a whole entry
            entries[name] = line
        elif name in entries:  # some new fields
            entries[name] |= line
    return entries


def prepared_encoding(root: Path) -> str | None:
    """Return the --caption_encoding that prepare.py was last given for this folder."""
    encodings = [line["encoding"] for line in record_lines(root) if "encoding" in line]
    return encodings[-1] if encodings else None


def copied_captions(root: Path) -> dict[str, str]:
    """Return, by file name, the caption that prepare.py last copied into the table from the user's own files."""
    copied = {}
    for line in record_lines(root):
        if "source_of" in line:
            copied[line["source_of"]] = line["text"]
        for row in line.get("rows", ()):
            if row.get("caption"):
                copied[line["name"]] = row["caption"]
    return copied


def user_captions(root: Path, encoding: str | None) -> dict[str, str]:
    """Read, by file name, the captions that the user keeps outside the table: beside the files, or in lists.

    A clip whose text file is empty has the caption "". A clip without a text file is left out.
    """
    read = partial(find_clips, root, encoding=encoding, variants=True)
    readers = [partial(read, layout="beside", tries_all=True), partial(read, layout="lists")]
    readers += [partial(read, dataset_file=path) for path in sorted(root.glob("metadata.[jt]s*"))]
    captions: dict[str, str] = {}
    for reader in readers:
        with suppress(UserError):  # there is no such layout, or the table has taken its place
            for clip in reader():
                if clip.caption:
                    captions[clip.name] = caption_of(clip)
                elif clip.listed_in and clip.fault == NO_CAPTION:  # the text file beside the clip is empty
                    captions.setdefault(clip.name, "")
    return captions


def caption_of(clip: Clip) -> str:
    """Return all of a clip's captions, one on each line."""
    return "\n".join(clip.variants or [clip.caption])


def as_prepared(root: Path, encoding: str | None) -> Callable[[Clip], Clip]:
    """Make a function that brings a row of the prepared table up to date, before it gets its trigger word.

    A caption that is still as prepare.py copied it follows its source. A table of an earlier release gets `keep_whole`.
    """
    copied = copied_captions(root)
    current = user_captions(root, encoding) if copied else {}
    kept_whole = {name for name, entry in read_entries(root).items() if _was_kept_whole(entry)}

    def update(clip: Clip) -> Clip:
        if clip.name in kept_whole and "keep_whole" not in clip.columns:
            clip = replace(clip, keep_whole=True)
        if clip.caption == copied.get(clip.name):
            clip = replace(clip, caption=current.get(clip.name, clip.caption))
        return clip

    return update


def _was_kept_whole(entry: Entry) -> bool:
    rules = entry.get("rules")  # the fields of preparation.record.Rules, or None for its defaults
    return bool(rules and rules[0])


def record_lines(root: Path) -> Iterator[dict[str, Any]]:
    """Yield the record's lines in order, and nothing if the folder has no record."""
    with suppress(FileNotFoundError, NotADirectoryError), open(root / RECORD, "rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:  # blank, or cut off by a kill
                continue
            if isinstance(line, dict):
                yield line
