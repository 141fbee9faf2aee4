"""The charts of a run's own numbers in report.html."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import chain

from ..files.metrics import EVAL_CLIPS, column_points, on_latest_clips
from .html import COLOURS, Points, line_chart

Rows = Sequence[Mapping[str, str]]
_CHARTS = {
    "Eval loss (fixed noise)": ("eval_loss", "eval_loss_ema"),
    "Loss": ("loss",),
    "Learning rate": ("lr",),
    "Prodigy's effective learning rate": ("effective_lr",),
    "Gradient norm": ("grad_norm",),
}
_UNCHARTED = ("step", "step_time", "peak_memory_gib", "skipped", EVAL_CLIPS)


def charts_section(rows: Rows) -> Iterator[str]:
    yield '<div class="charts">'
    for title, columns in _chart_columns(rows).items():
        curves: dict[str, Points] = {}
        for column in columns:
            curves.update(_curves(rows, column))
        yield titled_chart(title, curves)
    yield "</div>"


def _chart_columns(rows: Rows) -> dict[str, tuple[str, ...]]:
    """Return each chart's columns by its title. Each number of a script's own gets a chart, with its EMA's curve."""
    built_in = {*_UNCHARTED, *chain(*_CHARTS.values())}
    logged = dict.fromkeys(chain.from_iterable(rows))  # in the order in which they first appear
    script_columns = [name for name in logged if name not in built_in]
    charts = dict(_CHARTS)
    for name in script_columns:
        is_ema_of_another = name.endswith("_ema") and name.removesuffix("_ema") in script_columns
        if not is_ema_of_another:
            charts[name] = (name, f"{name}_ema")
    return charts


def _curves(rows: Rows, column: str) -> Iterator[tuple[str, Points]]:
    """Yield a column's curve with its name. Eval losses on other clips than the latest are a second curve."""
    latest_rows = on_latest_clips(rows) if column.startswith("eval_") else rows
    if points := column_points(latest_rows, column):
        yield column, points
    latest_steps = {row["step"] for row in latest_rows}
    earlier_rows = [row for row in rows if row["step"] not in latest_steps]
    if points := column_points(earlier_rows, column):
        yield f"{column} on earlier clips", points


def titled_chart(
    title: str, curves: Mapping[str, Points], colours: Sequence[str] = COLOURS, legends: Sequence[str] = ()
) -> str:
    """Return a chart's HTML, or nothing if there is no curve. Without `legends`, each curve's is its last value."""
    if not curves:
        return ""
    if not legends:
        legends = [last_value(name if len(curves) > 1 else "", points) for name, points in curves.items()]
    spans = [f'<span style="color:{colour}">{escape(legend)}</span>' for legend, colour in zip(legends, colours)]
    chart = line_chart(curves, colours=colours)
    return f'<figure><b>{escape(title)}</b>{chart}<div class="legend">{"".join(spans)}</div></figure>'


def last_value(name: str, points: Points) -> str:
    """Return a legend with a curve's last value, after its name if it has one."""
    _, value = points[-1]
    return f"{name}: last {value:.4g}" if name else f"last {value:.4g}"
