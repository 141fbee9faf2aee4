"""Read a picture as a viewer shows it: upright, in sRGB, and over black."""

import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ..errors import UserError
from .decoding import PQ, check_size, colour_filters, over_black, run_filters

_ROUNDING = 2  # of 255: what converting from one sRGB profile to another changes
_CODE_POINTS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}  # which Pillow does not report


class Photo(NamedTuple):
    pixels: Tensor  # uint8 (3, height, width)
    corrections: list[str]  # as for a video's frame


def open_photo(path: Path) -> Any:
    """Open a picture with Pillow, whatever its name."""
    with open(path, "rb") as file:
        head = file.read(12)
    if head[4:8] == b"ftyp" and head[8:].startswith((b"hei", b"hev", b"mif", b"msf")):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    return Image.open(path, formats=[name for name in Image.ID if name != "EPS"])  # that one would run Ghostscript


def read_photo(path: Path) -> Photo:
    """Read a picture, or raise UserError with the reason why it cannot be used."""
    try:
        with open_photo(path) as file:
            check_size(file.height, file.width)
            if getattr(file, "is_animated", False) and file.format in ("WEBP", "PNG", "AVIF", "GIF"):
                raise UserError(f"is an animated {file.format}: convert it to mp4, or name it .gif if it is one")
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
                values = np.asarray(image)  # what is not 0 stays so, since it may be a mask's label
                image = Image.fromarray(np.maximum(values >> 8, values > 0).astype(np.uint8))
            pixels = np.array(image.convert("RGBA"))
            primaries, transfer = _code_points(path, file)
            colours = _by_code_points(pixels, primaries, transfer)
            colours = _by_profile(image, file.info.get("icc_profile")) if colours is None else colours
    except (PermissionError, UserError):
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UserError(f"is cut off, damaged or not an image ({error})") from error
    is_converted = colours is not None and np.abs(colours.astype(np.int16) - pixels[..., :3]).max() > _ROUNDING
    if is_converted:
        pixels[..., :3] = colours
    corrections = (["colours", "peak"] if transfer == PQ else ["colours"]) if is_converted else []
    return Photo(over_black(torch.from_numpy(pixels).permute(2, 0, 1)), corrections)


def _by_profile(image: Any, profile: bytes | None) -> np.ndarray | None:
    """Convert to sRGB by an ICC profile. Viewers ignore a profile that is damaged or does not fit, and so does this."""
    if not profile:
        return None
    mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(profile[16:20], "RGB")  # the header names its colour space
    if (mode == "CMYK") != (image.mode == "CMYK") or (mode == "L" and Image.getmodebase(image.mode) != "L"):
        return None
    try:
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image.convert(mode), io.BytesIO(profile), srgb, outputMode="RGB"))  # type: ignore[arg-type]
    except ImageCms.PyCMSError:
        return None


def _code_points(path: Path, file: Any) -> tuple[int, int]:
    """Return the primaries and the transfer that a picture states as a video does, or zeros."""
    if stated := file.info.get("nclx_profile"):
        return stated["color_primaries"], stated["transfer_characteristics"]
    if file.format not in _CODE_POINTS:
        return 0, 0
    with open(path, "rb") as raw:
        found = re.search(_CODE_POINTS[file.format], raw.read(2**14), re.S)
    return (found[1][0], found[2][0]) if found else (0, 0)


def _by_code_points(pixels: np.ndarray, primaries: int, transfer: int) -> np.ndarray | None:
    """Map an HDR or wide-gamut picture as a video's frame is mapped."""
    if not primaries:
        return None
    frame: Any = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[..., :3]), "rgb24")
    frame.color_primaries, frame.color_trc = primaries, transfer
    filters = colour_filters(frame)
    return run_filters([frame], filters).to_ndarray() if filters else None
