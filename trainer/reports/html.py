"""Pages, tables and line charts for the two HTML reports. A page fetches nothing from the network."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from ..toolbox import checkpointing

Points = Sequence[tuple[float, float]]
COLOURS = ("#2b7bd6", "#e08a1e", "#2f9e44", "#c2255c", "#7048e8", "#868e96", "#15aabf", "#a0522d", "#e64ac9", "#94a80d")
_PARTS = 150  # into which a long curve is cut, to thin it
_MAX_DOTS = 30  # a curve with more points is only a line
_VALUES_A_LINE = 4  # of a chart's readout, which would otherwise run off its right edge
# The edges of a chart's plot area, in the SVG's units.
_LEFT = 56
_RIGHT = 388
_TOP = 22
_BOTTOM = 180


def write_page(path: Path, title: str, body: Iterable[str], reloads: bool = False) -> None:
    """Write a self-contained page. `body` is HTML, so any text of a user's in it must have gone through `escape`."""
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    script = Path(__file__).with_name("page.js").read_text(encoding="utf-8")
    with (
        checkpointing.atomic_file(path, sync=False) as unfinished,
        open(unfinished, "w", encoding="utf-8", errors="replace") as file,
    ):
        file.write('<!doctype html><html lang="en"><meta charset="utf-8">')
        file.write('<meta name="viewport" content="width=device-width">')
        if reloads:
            # page.js reloads the page, and keeps the reader's place.
            file.write('<meta name="reloads"><noscript><meta http-equiv="refresh" content="30"></noscript>')
        file.write(f"<title>{escape(title)}</title><style>{style}</style>")
        file.write(f"<noscript><style>table {{ display: table }}</style></noscript><h1>{escape(title)}</h1>\n")
        file.writelines(body)
        file.write(f'<script type="module">{script}</script>')


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> Iterator[str]:
    """Yield a table's HTML. In one whose `kind` is "comparison", no value may be parted from its column's heading.

    The table stays hidden until page.js has shortened it, since 10,000 rows take a browser seconds.
    """
    headings = "".join(f"<th>{name}</th>" for name in header)
    yield f'<div class="wide {kind}"><table hidden><thead><tr>{headings}</tr></thead><tbody>\n'
    for row in rows:
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n"
    yield "</tbody></table></div>\n"


# ---- Charts ----


class _Axes(NamedTuple):
    """A chart's ticks, which also set its range."""

    x_ticks: list[float]  # from 0
    y_ticks: list[float]

    def svg_x(self, x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / self.x_ticks[-1], 1)

    def svg_y(self, y: float) -> float:
        low = self.y_ticks[0]
        high = self.y_ticks[-1]
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low), 1)


def line_chart(
    curves: Mapping[str, Points], x_name: str = "step", hover: bool = True, colours: Sequence[str] = COLOURS
) -> str:
    """Draw curves as SVG, with round numbers on the axes. With `hover`, pointing at a place shows its values.

    A long curve is drawn faintly through its highest and lowest points, under a bold line for its running mean.
    """
    thinned_curves = [_thinned(points) for points in curves.values()]
    xs, ys = zip(*itertools.chain(*thinned_curves))
    min_x_range = 4 if x_name == "step" else 0  # so that no tick falls between two steps
    axes = _Axes(x_ticks=_ticks(0, max(max(xs), min_x_range)), y_ticks=_ticks(min(ys), max(ys)))

    shapes = _draw_axes(axes, x_name)
    for points, thinned, colour in zip(curves.values(), thinned_curves, colours):
        shapes += _draw_curve(axes, points, thinned, colour)
    if hover:
        shapes += _draw_hover_areas(axes, sorted(set(xs)), curves, colours, x_name)
    style = 'fill="#888" font-size="11" font-family="sans-serif"'
    return f'<svg viewBox="0 0 410 216" role="img" {style}>{"".join(shapes)}</svg>'


def _draw_axes(axes: _Axes, x_name: str) -> list[str]:
    shapes = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="212" text-anchor="middle">{escape(x_name)}</text>']
    for tick in axes.x_ticks:
        shapes.append(f'<text x="{axes.svg_x(tick)}" y="196" text-anchor="middle">{tick:,.10g}</text>')
    for tick in axes.y_ticks:
        y = axes.svg_y(tick)
        shapes.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}" stroke="#8884"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:.6g}</text>')
    return shapes


def _draw_curve(axes: _Axes, points: Points, thinned: Points, colour: str) -> list[str]:
    if len(thinned) == len(points):
        shapes = [_draw_line(axes, thinned, colour, opacity=1)]
    else:
        means = [_mean_point(part) for part in _parts(points)]
        shapes = [_draw_line(axes, thinned, colour, opacity=0.3), _draw_line(axes, means, colour, opacity=1)]
    if len(thinned) <= _MAX_DOTS:
        for x, y in thinned:
            shapes.append(f'<circle cx="{axes.svg_x(x)}" cy="{axes.svg_y(y)}" r="2.2" fill="{colour}"/>')
    return shapes


def _draw_line(axes: _Axes, points: Points, colour: str, opacity: float) -> str:
    path = " ".join(f"{axes.svg_x(x)},{axes.svg_y(y)}" for x, y in points)
    return f'<polyline stroke="{colour}" opacity="{opacity}" stroke-width="1.6" fill="none" points="{path}"/>'


def _draw_hover_areas(
    axes: _Axes, xs: Sequence[float], curves: Mapping[str, Points], colours: Sequence[str], x_name: str
) -> list[str]:
    """Draw an invisible area around each x, which shows the curves' values there when it is pointed at.

    Each area reaches the right side of the chart, under the next area, so rounding leaves no gap.
    """
    values_by_x = [dict(points) for points in curves.values()]
    midpoints = [(axes.svg_x(x) + axes.svg_x(next_x)) / 2 for x, next_x in itertools.pairwise(xs)]
    shapes = []
    for x, left_edge in zip(xs, [_LEFT, *midpoints]):
        labels: list[str] = []
        for values, colour in zip(values_by_x, colours):
            if x in values:
                label = f"{values[x]:.6g}"
                starts_line = labels and len(labels) % _VALUES_A_LINE == 0
                position = ' x="4" dy="13"' if starts_line else ""
                labels.append(label if len(curves) == 1 else f'<tspan fill="{colour}"{position}>{label}</tspan>')
        text = f"{escape(x_name)} {x:,.10g}: {', '.join(labels)}"
        area = f'<path d="M{left_edge:.1f} 0H{_RIGHT}V{_BOTTOM}H{left_edge:.1f}" fill="transparent"/>'
        marker = f'<path d="M{axes.svg_x(x)} {_TOP}V{_BOTTOM}" stroke="#888"/>'
        shapes.append(f'<g class="hover" data-x="{x:.10g}">{area}{marker}<text x="4" y="12">{text}</text></g>')
    return shapes


def _thinned(points: Points) -> Points:
    """Thin a long curve to some of its true points: its ends, and the highest and the lowest of each part."""
    if len(points) <= 2 * _PARTS:
        return points
    kept = {points[0], points[-1]}
    for part in _parts(points):
        kept.add(min(part, key=lambda point: point[1]))
        kept.add(max(part, key=lambda point: point[1]))
    return sorted(kept)


def _parts(points: Points) -> list[Points]:
    size = math.ceil(len(points) / _PARTS)
    return [points[start : start + size] for start in range(0, len(points), size)]


def _mean_point(points: Points) -> tuple[float, float]:
    xs, ys = zip(*points)
    return fmean(xs), fmean(ys)


def _ticks(low: float, high: float) -> list[float]:
    """Return about five round numbers that span the range."""
    if high - low <= 1e-6 * abs(high):  # a flat curve goes in the middle
        low, high = sorted([0, 2 * high or 1])
    min_spacing = (high - low) / 5
    power_of_ten = 10 ** math.floor(math.log10(min_spacing))
    round_spacings = [power_of_ten * factor for factor in (1, 2, 5, 10)]
    spacing = min(spacing for spacing in round_spacings if spacing >= min_spacing)
    first = math.floor(low / spacing)
    last = math.ceil(high / spacing - 1e-9)  # so that a rounding error adds no tick
    return [index * spacing for index in range(first, last + 1)]
