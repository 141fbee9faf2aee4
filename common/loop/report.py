"""report.html: the curves from metrics.csv, each prompt's samples over the steps, and the settings."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

from ..formats.html_page import table, write_page

_CHARTS = {
    "Eval loss (fixed noise)": ("eval_loss", "eval_loss_ema"),
    "Loss": ("loss",),
    "Learning rate": ("lr",),
    "Prodigy's effective rate": ("effective_lr",),
    "Gradient norm": ("grad_norm",),
}
_MAX_POINTS = 300  # longer curves are averaged in equal bins
Points = list[tuple[float, float]]


def write_report(folder: Path, settings: Mapping[str, Any], samples: Sequence[tuple[str, Mapping[int, Path]]]) -> None:
    """`samples` holds each prompt with its videos by step."""
    with open(folder / "metrics.csv", newline="") as file:
        rows = list(csv.DictReader(file))

    def curve(column: str) -> Points:
        points = [(float(row["step"]), float(row[column])) for row in rows if row.get(column)]
        points = [point for point in points if math.isfinite(point[1])]
        size = -(-len(points) // _MAX_POINTS) or 1
        bins = (points[i : i + size] for i in range(0, len(points), size))
        return [(part[-1][0], fmean(y for _, y in part)) for part in bins]

    def body() -> Iterator[str]:
        yield f'<p class="soft">After step {rows[-1]["step"] if rows else 0}. Reload to see more.</p>'
        yield '<div class="charts">'
        for title, columns in _CHARTS.items():
            if curves := {column: points for column in columns if (points := curve(column))}:
                yield _chart(title, curves)
        yield "</div>" + "<h2>Samples</h2>" * bool(samples)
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


def _chart(title: str, curves: Mapping[str, Points]) -> str:
    xs, ys = zip(*(point for points in curves.values() for point in points))
    low, high = (min(ys), max(ys)) if max(ys) > min(ys) else (0, 2 * ys[0] or 1)

    def place(x: float, y: float) -> str:
        return f"{62 + 328 * x / max(xs):.1f},{175 - 165 * (y - low) / (high - low):.1f}"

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
        legend += f' <span style="color:{colour}">{name + " " if len(curves) > 1 else ""}{points[-1][1]:.4g}</span>'
    return f'<figure><b>{title}</b>{legend}<svg viewBox="0 0 400 200" role="img">{"".join(shapes)}</svg></figure>'
