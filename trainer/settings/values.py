"""The types of flags' values. Each turns a word of the command line into a value, or says what is wrong with it."""

import ast
import math
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from ..model.cogvideox import Shape

_LARGEST = 2**62  # of a number that has no other limit, so that it fits in an int64


def number(
    kind: type,
    least: float | None = None,
    most: float | None = None,
    *,
    above: float | None = None,
    below: float | None = None,
) -> Callable[[str], Any]:
    """Make a flag's type for a finite number from `least` to `most`, or strictly `above` and `below` other limits."""
    limits = {"at least": least, "at most": most, "above": above, "below": below}
    rule = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if limit is not None)
    noun = "whole number" if kind is int else "number"
    largest = _LARGEST if most is None else most

    def is_allowed(value: float) -> bool:
        return (
            -math.inf < value <= largest
            and (least is None or value >= least)
            and (above is None or value > above)
            and (below is None or value < below)
        )

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except (ValueError, OverflowError):
            value = math.nan  # which no limit allows
        if not is_allowed(value):
            raise ArgumentTypeError(f"{text!r} is not a {noun} {rule}".strip())
        return value

    parse.metavar = "N" if kind is int else "X"  # type: ignore[attr-defined]
    return parse


def text_encoding(name: str) -> str:
    """Accept the name of a text encoding that Python knows."""
    try:
        b"a".decode(name, errors="ignore")
    except (LookupError, ValueError):
        raise ArgumentTypeError(f"{name!r} is not a text encoding, such as cp1250 or gbk") from None
    return name


def glob_repeats(text: str) -> str:
    """Accept a rule of --repeats, as GLOB=N."""
    if not re.fullmatch(r".+=[0-9]{1,4}", text):
        raise ArgumentTypeError(f"{text!r} is not GLOB=N with N from 0 to 9999, such as 'close-ups/*=3'")
    return text


def frame_stage(text: str) -> str:
    """Accept a stage of --frame_schedule: FRAMES:SHARE, auto or none."""
    if text in ("auto", "none"):
        return text
    count, _, share = text.partition(":")
    parse_count = number(int, least=1)
    parse_share = number(float, above=0, most=1)
    try:
        parse_count(count)
        parse_share(share)
    except ArgumentTypeError:
        form = "FRAMES:SHARE, a count of latent frames and a share up to 1, such as 5:0.8, nor auto or none"
        raise ArgumentTypeError(f"{text!r} is not {form}") from None
    return text


def parse_shape(text: str) -> Shape:
    """Return the shape that FRAMESxHEIGHTxWIDTH spells."""
    if not re.fullmatch(r"\d{1,9}x\d{1,9}x\d{1,9}", text.lower()):
        raise ArgumentTypeError(f"{text!r} is not FRAMESxHEIGHTxWIDTH, such as 49x480x720")
    frames, height, width = map(int, text.lower().split("x"))
    return Shape(frames, height, width)


def literal_or_text(text: str) -> Any:
    """Return the Python literal that a text spells, such as a number or a tuple, or else the text itself."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def best_number(text: str) -> str:
    """Accept --best_by's NAME, NAME:min or NAME:max."""
    if not re.fullmatch(r"[^:]+(:min|:max)?", text):
        raise ArgumentTypeError(f"{text!r} is not NAME, NAME:min or NAME:max, such as psnr:max")
    return text
