"""The table's crop that removes black bars. trainer/data/flaws.py finds them."""

from trainer.data.flaws import NO_BARS, Bars, Edges, find_edges, shot_bars

__all__ = ["NO_BARS", "Bars", "Edges", "crop_text", "find_edges", "shot_bars"]


def crop_text(bars: Bars, size: tuple[int, int]) -> str:
    """Format bars as the table's crop. It is empty for no bars, and for bars that would leave hardly any picture."""
    top, bottom, left, right = bars
    height, width = size[0] - top - bottom, size[1] - left - right
    return f"{width}:{height}:{left}:{top}" if any(bars) and min(height / size[0], width / size[1]) > 0.2 else ""
