"""Turn the pixels of a mask into weights for the loss."""

import torch
import torch.nn.functional as F
from torch import Tensor

MASK_NOISE = 8  # of 255: what video compression leaves in a mask's black and white
_COLOURED = 48  # of 255, between a pixel's channels. The darkest label of the usual palette has 64
_LEAST_LABEL = 32  # of 255: the least that a coloured label has in its brightest channel


def has_labels(pixels: Tensor, is_lossless: bool) -> bool:
    """Whether uint8 frames mark objects on black by colours, as SAM 2's do, or by small numbers, and not by shades."""
    brightest = pixels.amax(dim=1)  # of each pixel's channels
    if brightest.max() < _LEAST_LABEL:  # small numbers, which in a compressed file could be noise
        return is_lossless and bool(brightest.any())
    background = brightest[brightest < _LEAST_LABEL]
    if len(background) and background.median() >= MASK_NOISE:
        return False  # labels lie on true black, so a dark grey background means shades
    saturation = brightest - pixels.amin(dim=1)
    return bool(saturation.max() > _COLOURED)


def mask_whiteness(pixels: Tensor, is_lossless: bool) -> Tensor:
    """Return how much each pixel counts, from 0 to 1, as (frames, 1, height, width). Every label counts whole."""
    if has_labels(pixels, is_lossless):
        threshold = _LEAST_LABEL if pixels.max() >= _LEAST_LABEL else 1
        return (pixels.amax(dim=1, keepdim=True) >= threshold).float()
    grey = pixels.float().mean(dim=1, keepdim=True)
    grey[grey < MASK_NOISE] = 0
    grey[grey > 255 - MASK_NOISE] = 255
    return grey / 255


def latent_mask(whiteness: Tensor) -> Tensor:
    """Shrink a mask to the latents' size. A latent covers 8x8 pixels: of one frame at first, and of four after that."""
    small = F.avg_pool2d(whiteness, 8)
    small[small < 1 / 65] = 0  # one white pixel of the 64 would give 1 / 64
    groups_of_four = small[1:].unflatten(0, (len(small) // 4, 4))
    return torch.cat([small[:1], groups_of_four.mean(dim=1)])
