"""Read a picture as a viewer shows it: upright, in sRGB, and over black."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from ..errors import UserError
from .decoding import PQ, check_size, colour_filters, over_black, run_filters

_ROUNDING = 2  # of 255: what converting from one sRGB profile to another changes
_HEIF_BRANDS = (b"hei", b"hev", b"mif", b"msf")
# Where a file states its primaries and its transfer, which Pillow does not report for these formats.
_CODE_POINT_PATTERNS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}


class Photo(NamedTuple):
    pixels: Tensor  # uint8 (3, height, width)
    corrections: list[str]  # as for a video's frame


def read_photo(path: Path) -> Photo:
    """Read a picture, or raise UserError with the reason why it cannot be used."""
    try:
        with open_photo(path) as file:
            image = _upright_image(file)
            rgba = np.array(image.convert("RGBA"))
            primaries, transfer = _code_points(path, file)
            srgb = _srgb_by_code_points(rgba, primaries, transfer)
            if srgb is None:
                srgb = _srgb_by_profile(image, file.info.get("icc_profile"))
    except (PermissionError, UserError):
        raise
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise UserError(f"is cut off, damaged or not an image ({error})") from error

    corrections = []
    if srgb is not None:
        largest_change = np.abs(srgb.astype(np.int16) - rgba[..., :3]).max()
        if largest_change > _ROUNDING:
            rgba[..., :3] = srgb
            corrections = ["colours", "peak"] if transfer == PQ else ["colours"]
    pixels = over_black(torch.from_numpy(rgba).permute(2, 0, 1))
    return Photo(pixels, corrections)


def open_photo(path: Path) -> Image.Image:
    """Open a picture with Pillow, whatever the file's name."""
    with open(path, "rb") as file:
        head = file.read(12)
    if head[4:8] == b"ftyp" and head[8:].startswith(_HEIF_BRANDS):
        from pillow_heif import register_heif_opener

        register_heif_opener()
    Image.init()
    formats = [name for name in Image.ID if name != "EPS"]  # opening EPS would run Ghostscript
    return Image.open(path, formats=formats)


def _upright_image(file: Image.Image) -> Image.Image:
    """Decode an open picture, upright and with 8-bit values. Refuse a picture that is animated or too large."""
    check_size(file.height, file.width)
    if getattr(file, "is_animated", False) and file.format in ("WEBP", "PNG", "AVIF", "GIF"):
        raise UserError(f"is an animated {file.format}: convert it to mp4, or name it .gif if it is one")
    image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        values = np.asarray(image)
        high_bytes = np.maximum(values >> 8, values > 0)  # a value above 0 stays so, since it may be a mask's label
        image = Image.fromarray(high_bytes.astype(np.uint8))
    return image


def _code_points(path: Path, file: Image.Image) -> tuple[int, int]:
    """Return the codes of the primaries and the transfer, if a picture states them as a video does, or else zeros."""
    profile = file.info.get("nclx_profile")
    if profile:
        return profile["color_primaries"], profile["transfer_characteristics"]
    if file.format not in _CODE_POINT_PATTERNS:
        return 0, 0
    with open(path, "rb") as raw:
        head = raw.read(2**14)
    match = re.search(_CODE_POINT_PATTERNS[file.format], head, re.S)
    if not match:
        return 0, 0
    return ord(match[1]), ord(match[2])


def _srgb_by_code_points(rgba: np.ndarray, primaries: int, transfer: int) -> np.ndarray | None:
    """Map an HDR or wide-gamut picture as a video's frame is mapped. Return None for any other picture."""
    if not primaries:
        return None
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgba[..., :3]), "rgb24")
    frame.color_primaries = primaries
    frame.color_trc = transfer
    filters = colour_filters(frame)
    return run_filters([frame], filters).to_ndarray() if filters else None


def _srgb_by_profile(image: Image.Image, profile: bytes | None) -> np.ndarray | None:
    """Convert to sRGB by an ICC profile. Return None if the profile is damaged or does not fit: viewers ignore it."""
    if not profile:
        return None
    colour_space = profile[16:20]  # in the profile's header
    mode = {b"GRAY": "L", b"CMYK": "CMYK"}.get(colour_space, "RGB")
    if (mode == "CMYK") != (image.mode == "CMYK"):
        return None
    if mode == "L" and Image.getmodebase(image.mode) != "L":
        return None
    try:
        source = io.BytesIO(profile)
        srgb = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(image.convert(mode), source, srgb, outputMode="RGB")  # type: ignore[arg-type]
        return np.asarray(converted)
    except ImageCms.PyCMSError:
        return None
