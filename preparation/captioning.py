"""Captions for the rows that have none, from a video-language model."""

import importlib.util
import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.device import best_device
from trainer.console import each, warn
from trainer.data.clips import locate
from trainer.data.columns import row_options
from trainer.data.frames import frames_in_range
from trainer.data.prepared import read_entries
from trainer.errors import RunError, UserError, first_line
from trainer.files.video import Region, Timeline, read_frames, read_timeline, scan_video
from trainer.settings.hardware import announce_device, find_gpu_problem, lacks_bf16

from .record import add_to_record, claim_folder, identify, read_captions
from .table import CANNOT_HOLD, Row, Table, change_table, name_of, read_rows, saving_now_and_then

DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"  # trained on video, under Apache 2.0, and 4.3 GB in half precision
DEFAULT_INSTRUCTION = (
    "Describe this {kind} in one detailed paragraph of about 100 words, in the present tense. Begin with the main "
    "subject and its appearance. Then describe what it does, the setting, the light, and the camera's angle and any "
    "movement. Describe only what can be seen, and do not mention the {kind} itself."
)
MOST_TOKENS = 216  # T5 reads 226, and some are left for --id_token
_TOKENIZER = "google-t5/t5-small"  # it has the vocabulary of CogVideoX's T5
_FRAMES = 8  # that the model sees of a row
_LONG_SIDE = 512  # of those frames, in pixels
_OPENING = re.compile(
    r"^(in (the|this) (video|image|picture|clip),|(the|this) (video|image|picture|clip) "
    r"(shows|showcases|features|depicts|captures|presents))\s+",
    re.I,
)

Captioner = Callable[[Tensor, float, str], str]  # from uint8 frames, the seconds that they span, and an instruction


def caption_rows(root: Path, model: str | None, instruction: str | None, encoding: str | None = None) -> list[str]:
    """Caption the rows that have none. Returns a line for each row that got none.

    Each caption goes into the record at once, and from there into the table. So a caption that the table lacks, because
    a run was killed or an older table was saved over it, is not made twice. Without a `model`, no caption is made.
    """
    with claim_folder(root):
        author = f"{model} {instruction}"
        ready, unwritten = _recorded_captions(root, author)
        key_of = _row_key_function(root)
        faults: dict[str, None] = {}  # a set that keeps its order

        def fill_empty_cells(table: Table) -> None:
            for index, row in enumerate(table.rows):
                if row["caption"]:
                    continue
                caption = ready.get(key_of(row))
                if not caption:
                    continue
                if table.can_hold({"caption": caption}):
                    table.new_cells[index] = {"caption": caption}
                else:
                    faults[f"the caption of {row['file_name']} {CANNOT_HOLD}"] = None

        def save(attempts: int) -> None:
            table = change_table(root, encoding, fill_empty_cells, attempts)
            written = {key for key in unwritten if table.can_hold({"caption": ready[key]})}
            if written:
                add_to_record(root, [{"written": sorted(written)}])
                unwritten.difference_update(written)

        with saving_now_and_then(save) as save_if_due:
            uncaptioned = {key_of(row): row for row in read_rows(root, encoding) if not row["caption"]}
            waiting = {key: row for key, row in uncaptioned.items() if key not in ready}
            if model and waiting:
                for key, caption in _describe_rows(root, waiting, model, instruction, faults):
                    add_to_record(root, [{"caption_of": key, "text": caption, "by": author}])
                    ready[key] = caption
                    unwritten.add(key)
                    save_if_due()
    return list(faults)


def _recorded_captions(root: Path, author: str) -> tuple[dict[str, str], set[str]]:
    """Return the record's captions that may fill an empty cell, by key, and the keys that never reached the table.

    A caption that was in the table once is used again only if its `author`, the model and instruction, is the same.
    """
    ready = {}
    unwritten = set()
    for key, caption in read_captions(root).items():
        if caption["by"] == author or not caption["is_written"]:
            ready[key] = caption["text"]
        if not caption["is_written"]:
            unwritten.add(key)
    return ready, unwritten


def _row_key_function(root: Path) -> Callable[[Row], str]:
    """Make a function that names what a row shows: its file's content, its range and its crop."""
    record = read_entries(root)

    @cache
    def digest_of(listed: str) -> str:
        try:
            entry = record.get(name_of(root, {"file_name": listed}), {})
            return identify(locate(root, listed), entry)["digest"]
        except (OSError, ValueError):
            return listed

    def key_of(row: Row) -> str:
        try:
            options = row_options(row | {"repeats": ""})
        except UserError:  # captioning will name the cell
            return str(row)
        start = options["start"] or 0
        end = options["end"] or 0
        return f"{digest_of(row['file_name'])} {start:.3f} {end:.3f} {options['crop']}"

    return key_of


def _describe_rows(
    root: Path, rows: dict[str, Row], model: str, instruction: str | None, faults: dict[str, None]
) -> Iterator[tuple[str, str]]:
    """Yield each row's key with its caption. The rows that get no caption are noted in `faults`."""
    describe = load_captioner(model)
    count_tokens = _token_counter()
    timeline_of = lru_cache(maxsize=1)(read_timeline)  # a file's rows follow each other
    for key, row in each("captioning", rows.items()):
        try:
            frames, seconds = _frames_of(root, row, timeline_of)
            kind = "video" if len(frames) > 1 else "picture"
            answer = describe(frames, seconds, instruction or DEFAULT_INSTRUCTION.format(kind=kind))
            caption = tidy_caption(answer, count_tokens)
            if not any(map(str.isalpha, caption)):  # a model whose numbers overflow writes one sign over and over
                raise UserError(f"got a caption without a letter ({caption[:20]!r}): try another --caption_model")
            yield key, caption
        except UserError as error:
            faults[f"{row['file_name']} {error}"] = None


def load_captioner(name: str) -> Captioner:
    """Load a video-language model, and return a function that describes frames with it."""
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.video_utils import VideoMetadata

    announce_device(find_gpu_problem())
    device = best_device()
    if device.type == "cpu":
        dtype = torch.float32
    elif lacks_bf16():
        dtype = torch.float16
    else:
        dtype = torch.bfloat16
    if "smolvlm" in name.lower() and not importlib.util.find_spec("num2words"):
        raise UserError(f"{name} needs one more package: pip install num2words")
    try:
        processor = AutoProcessor.from_pretrained(name)
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device).eval()
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"--caption_model {name} cannot be loaded as a video-language model ({first_line(error)}). The table is "
            "written: run again with another model, or with none to write the captions yourself"
        ) from error

    @torch.no_grad()
    def describe(frames: Tensor, seconds: float, instruction: str) -> str:
        kind = "video" if len(frames) > 1 else "image"
        messages = [{"role": "user", "content": [{"type": kind}, {"type": "text", "text": instruction}]}]
        prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        media: dict[str, Any]
        if kind == "video":
            count = len(frames)
            fps = (count - 1) / seconds
            timing = VideoMetadata(count, fps=fps, duration=seconds, frames_indices=list(range(count)))
            media = {"videos": [[frames]], "video_metadata": [[timing]], "do_sample_frames": False}
        else:
            media = {"images": [frames[0]]}
        inputs = processor(text=[prompt], return_tensors="pt", **media).to(device, dtype)
        try:
            tokens = model.generate(**inputs, max_new_tokens=220, do_sample=False, repetition_penalty=1.15)
        except torch.OutOfMemoryError as error:
            raise RunError("out of memory: choose a smaller --caption_model. The captions so far are kept") from error
        prompt_length = inputs["input_ids"].shape[1]
        return processor.decode(tokens[0, prompt_length:], skip_special_tokens=True)

    return describe


def tidy_caption(text: str, count_tokens: Callable[[str], int]) -> str:
    """Make one paragraph that begins with its subject, and ends with a whole sentence within T5's limit."""
    text = re.sub(r"<think>.*?</think>|[*#`]", "", text, flags=re.S)  # reasoning and Markdown
    text = " ".join(text.split())
    text = _OPENING.sub("", text)
    text = text[:1].upper() + text[1:]

    sentences = re.split(r"(?<=[.!?])\s+", text)
    sentences = list(dict.fromkeys(sentences))  # small models repeat themselves
    is_cut_off = not re.search(r"[.!?][\"')]?$", sentences[-1])
    if len(sentences) > 1 and is_cut_off:
        sentences.pop()
    while len(sentences) > 1 and count_tokens(" ".join(sentences)) > MOST_TOKENS:
        sentences.pop()

    # Even one sentence may be too long.
    words = " ".join(sentences).split()
    while words and count_tokens(" ".join(words)) > MOST_TOKENS:
        words.pop()
    return " ".join(words)


def _token_counter() -> Callable[[str], int]:
    """Make a function that counts a text's tokens as T5 does, or that estimates them if the tokenizer is missing."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    except (OSError, ValueError):
        warn(f"{_TOKENIZER}'s tokenizer cannot be fetched, so captions are kept short by their number of characters")
        return lambda text: len(text) // 3
    return lambda text: len(tokenizer(text, verbose=False).input_ids)


def _frames_of(root: Path, row: Row, timeline_of: Callable[[Path], Timeline]) -> tuple[Tensor, float]:
    """Read a few cropped frames from all of a row's range. Returns them, and the seconds from the first to the last."""
    path = locate(root, row["file_name"])
    options = row_options(row)
    scan = scan_video(path, seconds=0)
    width, height, left, top = options["crop"] or (scan.width, scan.height, 0, 0)
    region = Region(top / scan.height, left / scan.width, height / scan.height, width / scan.width)
    scale = _LONG_SIDE / max(height, width)
    size = (max(32, round(height * scale)), max(32, round(width * scale)))
    if len(scan.times) == 1:
        return read_frames(path, [0], size, region=region), 0.0
    timeline = timeline_of(path)
    inside = frames_in_range(timeline.times, options["start"], options["end"])
    indices = np.linspace(inside[0], inside[-1], _FRAMES).round().astype(int).tolist()
    seconds = max(0.01, timeline.times[inside[-1]] - timeline.times[inside[0]])
    return read_frames(path, indices, size, region=region, stamps=timeline.stamps(indices)), seconds
