"""What the columns of a table mean. A script's own rows find their captions and their split by the same rules."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import UserError, first_few
from ..files.text import column_name, normalize_accents
from ..files.video import STILL_SUFFIXES, VIDEO_SUFFIXES

VIDEO_COLUMNS = ("file_name", "video", "video_path", "image_path", "file_path", "filename")
CAPTION_COLUMNS = ("text", "caption", "prompt")
OPTION_COLUMNS = ("start_seconds", "end_seconds", "crop", "repeats", "keep_whole", "windows")
MAX_COUNT = 10_000  # of repeats or windows

# The Hub's names for splits.
_TRAINING_SPLITS = ("train", "training")
_OTHER_SPLITS = ("test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev")
# Other names that people give to a time range and its parts, such as trim_start, "in (s)" or time_range.
# They are matched against a name's letters and digits alone.
_SUBJECT = r"(?:clip|video|segment|seg|scene|shot|trim|cut|chunk|window|range|event|action|timestamp|time|frame|ts|t)*"
_UNIT = (
    r"(?:timestamp|timecode|time|ts|tc|pts|frame|idx|index|point|pos|in"
    r"|(?:milli)?sec(?:ond)?|min(?:ute)?|[hms])*"  # single letters also make plurals, and hh:mm:ss
)
_START_COLUMN = re.compile(rf"{_SUBJECT}(?:start|begin|from|in|onset){_UNIT}")
_END_COLUMN = re.compile(rf"{_SUBJECT}(?:end|stop|finish|until|to|out){_UNIT}")
_OFFSET_COLUMN = re.compile(rf"{_SUBJECT}(?:offset|seek){_UNIT}")
_LENGTH_COLUMN = re.compile(rf"{_SUBJECT}(?:duration|dur|length|len){_UNIT}")
_SPAN_COLUMN = re.compile(rf"{_SUBJECT}(?:range|span|interval|segment|trim|time|timestamp|timecode|startend){_UNIT}")
_TIME_WORD = re.compile(r"^pt|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|hours?|hrs?|days?|frames?|[ap]m|[hmsf]")
_CLOCK_TIME = re.compile(r"[0-9]{1,3}(?::[0-5][0-9]){1,2}(?:[.,][0-9]+)?")  # 1:05 or 0:01:05.5
_SECONDS = re.compile(r"((?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?)\s*(?:s|sec)?")  # 12.5, 12,5 s or 1e-3
_CROP = re.compile(r"(?:crop=)?([0-9]{1,6})\s*:\s*([0-9]{1,6})\s*:\s*([0-9]{1,6})\s*:\s*([0-9]{1,6})")


def column_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """List the names of the columns that any of the rows has, in the order of their first use."""
    names: dict[str, None] = {}
    for row in rows:
        names |= dict.fromkeys(row)
    return [name for name in names if name]


def find_columns(
    rows: Sequence[Mapping[str, Any]],
    chosen: str | None,
    default_names: Sequence[str],
    flag: str,
    is_needed: bool,
) -> list[str]:
    """Return the columns that hold one thing, such as the caption: the `chosen` one, or those with a default name.

    `flag` is for messages. Finding none is an error if a column was chosen, or if one `is_needed`.
    """
    columns = column_names(rows)
    candidates = [column_name(chosen)] if chosen else default_names
    matches = [name for name in candidates if name in columns]

    # Columns that are never filled in the same row, such as one for stills and one for clips, do not compete.
    for row in rows:
        values = {str(row[name]) for name in matches if row.get(name)}
        if len(values) > 1:
            raise UserError(f"has the columns {' and '.join(matches)}, which both fit: choose with {flag}")

    if rows and not matches and (chosen or is_needed):
        advice = f"name one with {flag}"
        if columns and os.path.splitext(columns[0])[1] in VIDEO_SUFFIXES | STILL_SUFFIXES:
            advice = 'write one record for each clip, as in [{"file_name": "a.mp4", "text": "a cat"}]'
        missing = chosen or " or ".join(default_names)
        raise UserError(f"has no column {missing}, only {first_few(columns, 20)}: {advice}")
    return matches


def cell_text(row: Mapping[str, Any], columns: Sequence[str], joins_lists: bool = False) -> str:
    """Return the text in the first of these columns that is filled. `joins_lists` makes lines of a list of texts."""
    value: Any = ""
    for name in columns:
        if row.get(name) not in (None, ""):
            value = row[name]
            break
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if joins_lists and isinstance(value, list) and all(isinstance(line, str) for line in value):
        value = "\n".join(value)
    if not isinstance(value, str | int | float):
        raise UserError(f"{columns[0]} should be one piece of text, not {str(value)[:60]}")
    return str(value).strip()


def tidy_caption(caption: str) -> str:
    """Return a caption without blank lines, runs of spaces or a terminal's codes."""
    caption = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\0", "", caption)  # a captioner's terminal output, sent to a file
    lines = [" ".join(line.split()) for line in caption.split("\n") if line.strip()]
    caption = normalize_accents("\n".join(lines))
    return caption.encode("utf-8", "replace").decode()  # JSON can hold half a character


def with_trigger_word(caption: str, word: str | None) -> str:
    """Put the trigger word before a caption, unless the caption begins with it already."""
    if not word or re.match(rf"{re.escape(word)}(?!\w)", caption):
        return caption
    return f"{word} {caption}".strip()


def split_of(*names: object) -> str | None:
    """Return "train" or "test" by the first of these names that is a split's, or None if none is."""
    for name in names:
        word = str(name).strip().lower()
        if word in _TRAINING_SPLITS:
            return "train"
        if word in _OTHER_SPLITS:
            return "test"
    return None


def training_indices(splits: Sequence[str | None]) -> list[int]:
    """Return the places of the rows to train on, from each row's `split_of`.

    Test rows are left out only where there is a training split too. Otherwise they are what was asked for.
    """
    if "train" not in splits:
        return list(range(len(splits)))
    return [index for index, split in enumerate(splits) if split != "test"]


def check_range_columns(rows: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a time range under other names than ours. It may count frames, or lie in a video that was cut since."""
    columns = column_names(rows)
    starts = _columns_like(_START_COLUMN, rows, _is_nonzero_time)
    ends = _columns_like(_END_COLUMN, rows, _is_nonzero_time)
    lengths = _columns_like(_LENGTH_COLUMN, rows, _is_nonzero_time)
    spans = _columns_like(_SPAN_COLUMN, rows, _is_two_times)
    if lengths or ends:  # alone, an offset could be of anything
        starts += _columns_like(_OFFSET_COLUMN, rows, _is_nonzero_time)

    for names, our_name in ((starts, "start_seconds"), (ends, "end_seconds")):
        if names and our_name not in columns:
            raise _range_error(names[0], "one end of a time range", f"rename it to {our_name}")
    if "end_seconds" in columns:
        return
    if spans:
        raise _range_error(spans[0], "a time range", "split it into start_seconds and end_seconds")
    if starts and lengths:  # alone, a duration is the file's
        raise _range_error(lengths[0], "the length of a time range", "give the range's end as end_seconds")


def _range_error(name: str, looks_like: str, advice: str) -> UserError:
    return UserError(
        f"has a column {name}, which looks like {looks_like}. If it counts seconds of the "
        f"row's file, {advice}. If it means anything else, rename it to source_{name}"
    )


def _columns_like(
    pattern: re.Pattern[str], rows: Sequence[Mapping[str, Any]], fits: Callable[[str], bool]
) -> list[str]:
    """List the columns whose name matches a pattern, and in which any cell `fits`."""
    names = [name for name in column_names(rows) if pattern.fullmatch(re.sub(r"[\W_]", "", name))]
    return [name for name in names if any(fits(str(row.get(name)).strip()) for row in rows)]


def _is_nonzero_time(text: str) -> bool:
    """Whether a text is a time after zero, in a form that we read or in another, such as 1m05s."""
    try:
        return bool(read_seconds("time", text))
    except UserError:
        digits = _TIME_WORD.sub("", text.lower())
        return bool(re.fullmatch(r"[0-9:;.,\s]+", digits) and re.search(r"[1-9]", digits))


def _is_two_times(text: str) -> bool:
    """Whether a text is a range, such as 8-10, "0:08 to 0:10" or [8, 10]."""
    without_units = _TIME_WORD.sub("", text.lower())
    time = r"['\"]?[0-9][0-9:.]*['\"]?"
    return bool(re.fullmatch(rf"[\[(\s]*{time}(?:[-–—>~,;\s]|to)+{time}[\])\s]*", without_units))


def row_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """Read a row's OPTION_COLUMNS, as fields for its `Clip`. An empty cell sets nothing."""
    cells = {}
    for name in OPTION_COLUMNS:
        value = row.get(name)
        cells[name] = "" if value is None else str(value).strip()

    start = read_seconds("start_seconds", cells["start_seconds"])
    end = read_seconds("end_seconds", cells["end_seconds"])
    if end is not None and end <= (start or 0):
        raise UserError(f"its end_seconds ({end:g}) is not after its start_seconds ({start or 0:g})")
    return {
        "start": start,
        "end": end,
        "crop": _read_crop(cells["crop"]),
        "repeats": _read_count("repeats", cells["repeats"] or "1"),
        "keep_whole": _read_switch("keep_whole", cells["keep_whole"]),
        "windows": _read_count("windows", cells["windows"]) if cells["windows"] else None,
    }


def read_seconds(name: str, text: str) -> float | None:
    """Parse a time as people write it: 12.5, 12,5 s, 0:12.5 or 0:00:12.5. An empty text gives None."""
    if not text:
        return None
    # Excel's clock starts at 12:00:00 AM.
    plain = re.sub(r"^12(:..:.+) ?AM$", r"0\1", text, flags=re.I).strip()
    if _CLOCK_TIME.fullmatch(plain):
        seconds = 0.0
        for part in plain.replace(",", ".").split(":"):
            seconds = 60 * seconds + float(part)
        return seconds
    if number := _SECONDS.fullmatch(plain):
        seconds = float(number[1].replace(",", "."))
        if math.isfinite(seconds):
            return seconds
    raise UserError(f"its {name} is {text[:40]!r}, which is not a number of seconds such as 12.5, or a time as in 1:05")


def _read_crop(text: str) -> tuple[int, ...] | None:
    """Parse a crop as FFmpeg writes it, into its width, height, left and top."""
    if not text:
        return None
    if match := _CROP.fullmatch(text):
        width, height, left, top = map(int, match.groups())
        if width and height:
            return width, height, left, top
    raise UserError(f"its crop is {text[:40]!r}, which is not WIDTH:HEIGHT:LEFT:TOP such as 1280:536:0:92")


def _read_count(name: str, text: str) -> int:
    whole = re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", text)  # a spreadsheet may write 3 as 3.00
    if not whole or int(whole[1]) > MAX_COUNT:
        raise UserError(f"its {name} is {text[:40]!r}, which is not a whole number from 0 to {MAX_COUNT:,}")
    return int(whole[1])


def _read_switch(name: str, text: str) -> bool:
    if text.lower() in ("yes", "true", "1", "1.0"):
        return True
    if text.lower() in ("", "no", "false", "0", "0.0"):
        return False
    raise UserError(f"its {name} is {text[:40]!r}, which is neither yes nor no")
