"""What a flag's value can be, and a parser whose errors are plain messages."""

import argparse
import ast
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..model.cogvideox import Shape
from ..system.errors import UserError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def number(kind: type, least: float | None = None, most: float = 2**62, **strict: float) -> Callable[[str], Any]:
    """An argparse type for a finite number from `least` to `most`, or strictly `above` and `below` others."""
    limits = {"at least": least, "at most": None if most == 2**62 else most} | strict
    wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)

    noun = "whole number" if kind is int else "number"

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        inside = strict.get("above", -math.inf) < value < strict.get("below", math.inf) and value <= most
        if not inside or (least is not None and value < least):
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {wanted}".strip())
        return value

    return parse


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"\d{1,9}x\d{1,9}x\d{1,9}", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not FRAMESxHEIGHTxWIDTH, such as 49x480x720")
    return Shape(*map(int, text.lower().split("x")))


class KeyValues(argparse.Action):
    """K=V ... into a dict. A value is a Python literal if it reads as one, and otherwise text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        options = {}
        for pair in values:
            key, equals, text = pair.partition("=")
            if not (key and equals):
                parser.error(f"{option_string} takes KEY=VALUE pairs, not {pair!r}")
            try:
                options[key] = ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
            except (ValueError, SyntaxError, RecursionError, MemoryError):
                options[key] = text
        setattr(namespace, self.dest, options)


def add_flag(group: Any, names: str, kind: Any, default: Any, text: str | None, **more: Any) -> None:
    """`kind` is a type, a tuple of choices, dict for K=V pairs, or bool for a switch. Without `text` it is hidden."""
    options = [f"--{name}" for name in names.split()]
    more |= {"default": default, "help": argparse.SUPPRESS if text is None else text + _shown(default)}
    if kind is bool:  # a switch that is off by default has its --no- form too, to overrule a config file
        dest = group.add_argument(*options, action="store_true", **more).dest
        off_text = f"turn {options[0]} off" if default else argparse.SUPPRESS
        off = [f"--no-{name}" for name in names.split()]
        group.add_argument(*off, action="store_false", dest=dest, default=default, help=off_text)
    elif isinstance(kind, tuple):
        by_text = {str(choice).lower(): choice for choice in kind}
        group.add_argument(*options, type=lambda word: by_text.get(word.lower(), word), choices=kind, **more)
    elif kind is dict:
        group.add_argument(*options, action=KeyValues, nargs="*", metavar="K=V", **more)
    else:
        more.setdefault("metavar", {str: "TEXT", int: "N", Path: "PATH"}.get(kind, "X"))
        group.add_argument(*options, type=kind, **more)


def _shown(default: Any) -> str:
    if default in (None, False, {}):
        return ""
    if isinstance(default, list):
        default = " ".join(map(str, default))
    return " (on)" if default is True else f" ({default})".replace("%", "%%")
