"""Captions for the rows that have none, from a video-language model."""

import importlib.util
import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.device import best_device
from trainer.console import progress, warn
from trainer.data.clips import locate, row_options
from trainer.data.frames import frames_in_range
from trainer.errors import RunError, UserError, first_line
from trainer.settings.hardware import lacks_bf16
from trainer.video import Region, read_frames, read_timeline, scan_video

from .table import Row, read_rows, write_rows

DEFAULT_MODEL = "Qwen/Qwen3-VL-2B-Instruct"  # trained on video, under Apache 2.0, and 4.3 GB in half precision
DEFAULT_INSTRUCTION = (
    "Describe this {kind} in one detailed paragraph of about 100 words, in the present tense. Begin with the main "
    "subject and its appearance. Then describe what it does, the setting, the light, and the camera's angle and any "
    "movement. Describe only what can be seen, and do not mention the {kind} itself."
)
MOST_TOKENS = 216  # T5 reads 226, and some are left for --id_token
_TOKENIZER = "google-t5/t5-small"  # it has the vocabulary of CogVideoX's T5
_FRAMES, _LONG_SIDE = 8, 512

Captioner = Callable[[Tensor, float, str], str]  # from uint8 frames, the seconds that they span, and an instruction


def caption_rows(root: Path, model: str, instruction: str | None, encoding: str | None = None) -> list[str]:
    """Caption the rows that have none, and save each at once. Returns a line for each row that got none."""
    waiting = [row for row in read_rows(root, encoding) if not row["caption"]]
    if not waiting:
        return []
    describe, count_tokens, faults = load_captioner(model), _token_counter(), []
    with progress("captioning", len(waiting)) as bar:
        for row in waiting:
            try:
                frames, seconds = _frames_of(root, row)
                usual = DEFAULT_INSTRUCTION.format(kind="video" if len(frames) > 1 else "picture")
                caption = tidy_caption(describe(frames, seconds, instruction or usual), count_tokens)
                if not caption:
                    raise UserError("got an empty caption")
                _save(root, row, caption, encoding)
            except UserError as error:
                faults.append(f"{row['file_name']} {error}")
            bar.update()
    return faults


def load_captioner(name: str) -> Captioner:
    from transformers import AutoModelForImageTextToText, AutoProcessor
    from transformers.video_utils import VideoMetadata

    device = best_device()
    dtype = torch.float32 if device.type == "cpu" else torch.float16 if lacks_bf16() else torch.bfloat16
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
        seen: dict[str, Any] = {"images": [frames[0]]}
        if kind == "video":
            count = len(frames)
            timing = VideoMetadata(
                count, fps=(count - 1) / seconds, duration=seconds, frames_indices=list(range(count))
            )
            seen = {"videos": [[frames]], "video_metadata": [[timing]], "do_sample_frames": False}
        inputs = processor(text=[prompt], return_tensors="pt", **seen).to(device, dtype)
        try:
            tokens = model.generate(**inputs, max_new_tokens=220, do_sample=False, repetition_penalty=1.15)
        except torch.OutOfMemoryError as error:
            raise RunError("out of memory: choose a smaller --caption_model. The captions so far are kept") from error
        return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return describe


def tidy_caption(text: str, count_tokens: Callable[[str], int]) -> str:
    """One paragraph that begins with its subject, and ends with a whole sentence within T5's limit."""
    text = " ".join(re.sub(r"<think>.*?</think>|[*#`]", "", text, flags=re.S).split())
    opening = r"(in (the|this) (video|image|picture|clip),|(the|this) (video|image|picture|clip) "
    opening += r"(shows|showcases|features|depicts|captures|presents))\s+"
    text = re.sub(f"^{opening}", "", text, flags=re.I)
    sentences = list(dict.fromkeys(re.split(r"(?<=[.!?])\s+", text[:1].upper() + text[1:])))  # small models loop
    if len(sentences) > 1 and not re.search(r"[.!?][\"')]?$", sentences[-1]):
        sentences.pop()
    while len(sentences) > 1 and count_tokens(" ".join(sentences)) > MOST_TOKENS:
        sentences.pop()
    words = " ".join(sentences).split()
    while words and count_tokens(" ".join(words)) > MOST_TOKENS:
        words.pop()
    return " ".join(words)


def _token_counter() -> Callable[[str], int]:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    except (OSError, ValueError):
        warn(f"{_TOKENIZER}'s tokenizer cannot be fetched, so captions are kept short by their number of characters")
        return lambda text: len(text) // 3
    return lambda text: len(tokenizer(text, verbose=False).input_ids)


_timeline = lru_cache(maxsize=1)(read_timeline)  # a file's rows follow each other


def _frames_of(root: Path, row: Row) -> tuple[Tensor, float]:
    """A few frames from all of the row's range, with its crop, and the seconds between the first and the last."""
    path, options = locate(root, row["file_name"]), row_options(row)
    scan = scan_video(path, seconds=0)
    width, height, left, top = options["crop"] or (scan.width, scan.height, 0, 0)
    region = Region(top / scan.height, left / scan.width, height / scan.height, width / scan.width)
    scale = _LONG_SIDE / max(height, width)
    size = (max(32, round(height * scale)), max(32, round(width * scale)))
    if len(scan.times) == 1:
        return read_frames(path, [0], size, region=region), 0.0
    timeline = _timeline(path)
    inside = frames_in_range(timeline.times, options["start"], options["end"])
    indices = np.linspace(inside[0], inside[-1], _FRAMES).round().astype(int).tolist()
    seconds = max(0.01, timeline.times[inside[-1]] - timeline.times[inside[0]])
    return read_frames(path, indices, size, region=region, stamps=timeline.stamps(indices)), seconds


def _save(root: Path, row: Row, caption: str, encoding: str | None) -> None:
    """Put a caption into the table as it is now. The row may have been deleted or captioned by hand in the meantime."""
    rows = read_rows(root, encoding)
    for now in rows:
        if not now["caption"] and now["file_name"] == row["file_name"] and _range(now) == _range(row):
            now["caption"] = caption
    write_rows(root, rows, encoding)


def _range(row: Row) -> object:
    try:
        return row_options({name: row[name] for name in ("start_seconds", "end_seconds")})
    except UserError:
        return None
