"""data_report.html: every clip as the model will get it, and every file that cannot be used."""

import base64
import io
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from html import escape
from pathlib import Path

import torch
from torch import Tensor

from ..dataset.encoding import is_too_long, source_frames
from ..dataset.extra_encoding import read_partner
from ..dataset.extras import Extra
from ..dataset.sources import Source
from ..formats.html_page import table, write_page
from ..formats.video import cover_size, crop, to_pil
from ..model.cogvideox import Base, Shape
from ..model.loading import load_tokenizer
from ..system.console import progress, say
from .prepare_data import Footage

_STRIP_FRAMES, _STRIP_HEIGHT = 5, 72


def write_data_report(args: Namespace, base: Base, footage: Footage, extras: Mapping[str, Extra] | None = None) -> None:
    tokenizer, limit = load_tokenizer(base), base.transformer["max_text_seq_length"]
    sources = [*footage.train, *(footage.eval if args.eval_data_root else ())]

    def marked(text: str, doubtful: bool) -> str:
        return f'<span class="flag">{text}</span>' if doubtful else text

    def rows() -> Iterator[tuple[str, ...]]:
        with progress("reporting", len(sources), delay=2, leave=False) as bar:
            for index, source in enumerate(sources):
                _, height, width = source.shape
                covered = cover_size(source.size, height, width)
                cropped = 1 - height * width / (covered[0] * covered[1])
                long = is_too_long(tokenizer, base, source.clip.caption)
                about = f"{source.size[1]}x{source.size[0]}"
                if index >= len(footage.train):
                    about += ", held out"
                if source.hdr:
                    about += marked(", HDR", True)
                yield (
                    f'{_strips(source, extras or {})}{escape(source.clip.name)} <span class="soft">{about}</span>',
                    escape(source.clip.caption),
                    str(source.shape),
                    marked(f"{cropped:.0%}", cropped > 0.3),
                    marked(f"{source.slowdown:.2f}x", abs(source.slowdown - 1) > 0.1),
                    marked("yes, cut" if long else "no", long),
                )
                bar.update()

    counts = ", ".join(f"{n} at {shape}" for shape, n in Counter(s.shape for s in footage.train).most_common())
    summary = f"{len(footage.train)} usable clips ({counts or 'none'}), {len(footage.faults)} unusable"
    if footage.unused:
        summary += f", {len(footage.unused)} other files not used"

    def body() -> Iterator[str]:
        yield f'<p>{summary}. <span class="soft">Frames at {args.fps:g} fps, shown with the centre crop.</span></p>'
        if footage.faults:
            yield "<h2>Unusable</h2>"
            yield from table(("File", "Reason"), ((escape(name), escape(why)) for name, why in footage.faults))
        for title, findings in (("Doubtful", footage.doubts), ("Not used", footage.unused)):
            if findings:
                yield f"<h2>{title}</h2>"
                yield from table(("File", "Among those that"), ((escape(name), escape(why)) for name, why in findings))
        yield "<h2>Usable</h2>"
        yield from table(("Clip", "Caption", "Bucket", "Cropped", "Slow-down", f"Over {limit} tokens"), rows())

    path = Path(args.output_dir) / "data_report.html"
    write_page(path, "Data report", body())
    say(f"{summary}: see {path}")


def _strips(source: Source, extras: Mapping[str, Extra]) -> str:
    """A few of the clip's frames, and under them the same moments of each file that is paired with it."""
    frames, height, width = source.shape
    small = replace(source, shape=Shape(frames, _STRIP_HEIGHT, round(width * _STRIP_HEIGHT / height)))
    strips = {"frames": source_frames(small)}
    for name, partner in source.partners:
        if name in extras and extras[name].kind != "tensor":
            strips[name] = read_partner(extras[name], partner, small)
    return "".join(_picture(name, crop(pixels, *small.shape[1:])) for name, pixels in strips.items())


def _picture(title: str, frames: Tensor) -> str:
    shown = torch.linspace(0, len(frames) - 1, min(len(frames), _STRIP_FRAMES)).round().int()
    jpeg = io.BytesIO()
    to_pil(torch.cat(list(frames[shown]), dim=-1)).save(jpeg, "JPEG", quality=80)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return f'<img alt="{escape(title)}" title="{escape(title)}" loading="lazy" src="{source}">'
