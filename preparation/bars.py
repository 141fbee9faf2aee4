"""The path under which a release offered these names."""

from trainer.data.bars import NO_BARS, Bars, Edges, crop_text, find_edges, shot_bars

__all__ = ["NO_BARS", "Bars", "Edges", "crop_text", "find_edges", "shot_bars"]
