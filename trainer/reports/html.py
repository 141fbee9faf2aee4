"""Pages, tables and line charts for the two HTML reports. A page fetches nothing from the network."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from pathlib import Path
from statistics import fmean

from ..toolbox import checkpointing

Points = Sequence[tuple[float, float]]
COLOURS = ("#2b7bd6", "#e08a1e", "#2f9e44", "#c2255c", "#7048e8", "#868e96")
_PARTS = 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 388, 22, 180


def write_page(path: Path, title: str, body: Iterable[str], reloads: bool = False) -> None:
    """Write a self-contained page. `body` is HTML, so any text of a user's in it must have gone through `escape`."""
    style, script = (Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    with (
        checkpointing.atomic_file(path, sync=False) as partial,
        open(partial, "w", encoding="utf-8", errors="replace") as file,
    ):
        file.write('<!doctype html><html lang="en"><meta charset="utf-8">')
        file.write('<meta name="viewport" content="width=device-width">')
        if reloads:
            # page.js reloads it, and keeps the reader's place.
            file.write('<meta name="reloads"><noscript><meta http-equiv="refresh" content="30"></noscript>')
        file.write(f"<title>{escape(title)}</title><style>{style}</style>")
        file.write(f"<noscript><style>table {{ display: table }}</style></noscript><h1>{escape(title)}</h1>\n")
        file.writelines(body)
        file.write(f'<script type="module">{script}</script>')


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield a table's HTML.

    It stays hidden until page.js has shortened it, since 10,000 rows take a browser seconds.
    """
    headings = "".join(f"<th>{name}</th>" for name in header)
    yield f'<div class="wide"><table hidden><thead><tr>{headings}</tr></thead><tbody>\n'
    for row in rows:
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>\n"
    yield "</tbody></table></div>\n"


def line_chart(
    curves: Mapping[str, Points], x_name: str = "step", hover: bool = True, colours: Sequence[str] = COLOURS
) -> str:
    """Draw curves as SVG, with round numbers on the axes. With `hover`, pointing at a place shows its values.

    A long curve is drawn faintly through its highest and lowest points, under a bold line for its running mean.
    """
    drawn = [_extremes(points) for points in curves.values()]
    xs, ys = zip(*(point for points in drawn for point in points))
    across, down = _ticks(0, max(max(xs), 4 if x_name == "step" else 0)), _ticks(min(ys), max(ys))

    def left(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * x / across[-1], 1)

    def top(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - down[0]) / (down[-1] - down[0]), 1)

    shapes = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="212" text-anchor="middle">{escape(x_name)}</text>']
    shapes += [f'<text x="{left(x)}" y="196" text-anchor="middle">{x:,.10g}</text>' for x in across]
    for y in down:
        shapes.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{top(y)}" y2="{top(y)}" stroke="#8884"/>')
        shapes.append(f'<text x="{_LEFT - 6}" y="{top(y) + 4}" text-anchor="end">{y:.6g}</text>')

    def line(points: Points, colour: str, opacity: float) -> str:
        path = " ".join(f"{left(x)},{top(y)}" for x, y in points)
        return f'<polyline stroke="{colour}" opacity="{opacity}" stroke-width="1.6" fill="none" points="{path}"/>'

    for whole, points, colour in zip(curves.values(), drawn, colours):
        shapes.append(line(points, colour, 1 if len(points) == len(whole) else 0.3))
        if len(points) < len(whole):
            means = [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in _parts(whole)]
            shapes.append(line(means, colour, 1))
        if len(points) <= 30:
            shapes += [f'<circle cx="{left(x)}" cy="{top(y)}" r="2.2" fill="{colour}"/>' for x, y in points]

    places, values = sorted(set(xs)) if hover else [], [dict(points) for points in curves.values()]
    edges = [_LEFT, *((left(a) + left(b)) / 2 for a, b in zip(places, places[1:]))]
    for x, begin in zip(places, edges):  # each area reaches the right side under the next, so rounding leaves no gap
        found = [(f"{curve[x]:.6g}", colour) for curve, colour in zip(values, colours) if x in curve]
        coloured = (text if len(values) == 1 else f'<tspan fill="{colour}">{text}</tspan>' for text, colour in found)
        text = f"{escape(x_name)} {x:,.10g}: {', '.join(coloured)}"
        shapes.append(
            f'<g class="hover"><path d="M{begin:.1f} 0H{_RIGHT}V{_BOTTOM}H{begin:.1f}" fill="transparent"/>'
            f'<path d="M{left(x)} {_TOP}V{_BOTTOM}" stroke="#888"/><text x="4" y="12">{text}</text></g>'
        )
    style = 'fill="#888" font-size="11" font-family="sans-serif"'
    return f'<svg viewBox="0 0 410 216" role="img" {style}>{"".join(shapes)}</svg>'


def _parts(points: Points) -> list[Points]:
    size = math.ceil(len(points) / _PARTS)
    return [points[start : start + size] for start in range(0, len(points), size)]


def _extremes(points: Points) -> Points:
    """Thin a long curve to true points of its own: its ends, and the highest and the lowest of each part."""
    if len(points) <= 2 * _PARTS:
        return points
    kept = {choose(part, key=lambda point: point[1]) for part in _parts(points) for choose in (min, max)}
    return sorted({points[0], points[-1], *kept})


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = sorted([0, 2 * high or 1])
    unit = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 5)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]
