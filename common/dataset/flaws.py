"""What a look at a clip's own frames shows to be wrong with it: a cut, black bars, or black frames."""

import torch
from torch import Tensor

_BLACK = 10  # of 255


def find_flaws(frames: Tensor) -> list[str]:
    """From small uint8 frames (frames, 3, height, width), as training picks and crops them."""
    brightness = frames.amax(dim=1)
    is_black = brightness.flatten(1).amax(dim=1) <= _BLACK
    if is_black.all():
        return ["all black"]
    flaws = [f"{int(is_black.sum())} black frames"] if is_black.any() else []
    lit = (brightness.amax(dim=0) > _BLACK + 8).float()  # in any frame
    if _has_bars(lit.mean(dim=1)) or _has_bars(lit.mean(dim=0)):
        flaws.append("black bars")
    return flaws + [f"a cut at frame {index + 1}" for index in _cuts(frames[~is_black])]


def _has_bars(lit: Tensor) -> bool:
    """From the share of each line that is not black: both ends are, and the picture then begins at once."""

    def is_bar(lines: Tensor) -> bool:
        dark = int((lines > 0.1).int().argmax())
        return dark > 0 and bool(lines[dark : dark + 3].max() > 0.6)

    return is_bar(lit) and is_bar(lit.flip(0))


def _cuts(frames: Tensor) -> list[int]:
    """Frames that differ from the one before far more than their neighbours do, in their pixels or in their colours."""
    pixels, found = frames.float().flatten(2)[..., ::3], set()
    for values, least in ((pixels, 15), (pixels.sort(dim=2).values, 8)):
        change = values.diff(dim=0).abs().mean(dim=(1, 2))
        for index in torch.nonzero(change > least).flatten().tolist():
            around = torch.cat([change[max(0, index - 3) : index], change[index + 1 : index + 4]])
            if len(around) and change[index] > 3 * around.max():
                found.add(index + 1)
    return sorted(found)
