"""report.html: the curves from metrics.csv, each prompt's samples over the steps, and the settings."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

from ..formats.html_page import table, write_page
from ..formats.metrics_file import BASELINE_FILE, read_metrics

_CHARTS = {
    "Eval loss (fixed noise)": ("eval_loss", "eval_loss_ema"),
    "Loss": ("loss",),
    "Learning rate": ("lr",),
    "Prodigy's effective rate": ("effective_lr",),
    "Gradient norm": ("grad_norm",),
}
_UNCHARTED = ("step", "step_time", "peak_memory_gib", "skipped")
_MAX_POINTS = 300  # longer curves are averaged in equal bins
Points = list[tuple[float, float]]


def write_report(folder: Path, settings: Mapping[str, Any], samples: Sequence[tuple[str, Mapping[int, Path]]]) -> None:
    """`samples` holds each prompt with its videos by step."""
    rows = read_metrics(folder / "metrics.csv")
    with suppress(OSError, ValueError):
        rows.insert(0, {"step": "0"} | {k: str(v) for k, v in json.loads((folder / BASELINE_FILE).read_text()).items()})

    def curve(column: str) -> Points:
        points = []
        for row in rows:
            with suppress(KeyError, ValueError):  # an empty cell, or one that a spreadsheet has made its own
                if math.isfinite(float(row[column])):
                    points.append((float(row["step"]), float(row[column])))
        size = -(-len(points) // _MAX_POINTS) or 1
        bins = (points[i : i + size] for i in range(0, len(points), size))
        return [(part[-1][0], fmean(y for _, y in part)) for part in bins]

    def body() -> Iterator[str]:
        yield f'<p class="soft">After step {rows[-1]["step"] if rows else 0}. Reload to see more.</p>'
        yield '<div class="charts">'
        for title, columns in _charts(rows).items():
            if curves := {column: points for column in columns if (points := curve(column))}:
                yield _chart(title, curves)
        yield "</div>"
        if samples:
            yield "<h2>Samples</h2>"
        for prompt, videos in samples:
            yield f'<h3>{escape(prompt)}</h3><div class="strip">'
            for step, path in sorted(videos.items()):
                source = quote(path.relative_to(folder).as_posix())
                yield f'<figure><video src="{source}" controls autoplay loop muted playsinline></video>'
                yield f"<figcaption>step {step}</figcaption></figure>"
            yield "</div>"
        yield "<h2>Settings</h2>"
        given = ((name, escape(str(value))) for name, value in settings.items() if value not in (None, {}))
        yield from table(("Flag", "Value"), given)

    write_page(folder / "report.html", f"Training report: {folder.resolve().name}", body())


def _charts(rows: Sequence[Mapping[str, str]]) -> dict[str, tuple[str, ...]]:
    """The usual charts, and one for each other number, with its average's curve."""
    known = {*_UNCHARTED, *(column for columns in _CHARTS.values() for column in columns)}
    others = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in known]
    own = [name for name in others if not (name.endswith("_ema") and name.removesuffix("_ema") in others)]
    return _CHARTS | {name: (name, f"{name}_ema") for name in own}


def _chart(title: str, curves: Mapping[str, Points]) -> str:
    xs, ys = zip(*(point for points in curves.values() for point in points))
    low, high = (min(ys), max(ys)) if max(ys) > min(ys) else (0, 2 * ys[0] or 1)

    def place(x: float, y: float) -> str:
        return f"{62 + 328 * x / (max(xs) or 1):.1f},{175 - 165 * (y - low) / (high - low):.1f}"

    shapes = [f'<text x="62" y="194">0</text><text x="390" y="194" text-anchor="end">step {max(xs):.0f}</text>']
    for share in (0, 0.5, 1):
        y, value = 175 - 165 * share, low + share * (high - low)
        shapes.append(
            f'<line x1="62" x2="390" y1="{y}" y2="{y}"/><text x="56" y="{y + 4}" text-anchor="end">{value:.4g}</text>'
        )
    legend = ""
    for (name, points), colour in zip(curves.items(), ("var(--line)", "var(--second)")):
        path = " ".join(place(*point) for point in [points[0], *points])  # a lone point shows as a dot
        shapes.append(f'<polyline stroke="{colour}" points="{path}"/>')
        label = f"{escape(name)} " if len(curves) > 1 else ""
        legend += f' <span style="color:{colour}">{label}{points[-1][1]:.4g}</span>'
    return (
        f'<figure><b>{escape(title)}</b>{legend}<svg viewBox="0 0 400 200" role="img">{"".join(shapes)}</svg></figure>'
    )
