"""The argument parser that all the scripts share, and the types of flags' values."""

import argparse
import ast
import math
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from ..console import as_installed, say
from ..errors import UserError, suggest
from ..model.cogvideox import Shape

# These may be given only once, since a second value would silently replace a whole input.
_ONCE: tuple[str, ...] = ("config", "instance_data_root", "dataset_file", "dataset_name", "eval_data_root", "init_lora")
_ONCE += ("class_data_dir", "controls", "masks")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are plain messages, and which drops no word in silence."""

    own_flags: tuple[str, ...] = ()  # those that a script has declared

    def format_help(self) -> str:
        return as_installed(super().format_help())

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse as argparse does, but refuse unknown and repeated flags, and expand `~` in paths."""
        words = sys.argv[1:] if args is None else [str(word) for word in args]
        parsed, unknown = self.parse_known_args(words, namespace)
        self.refuse_unknown(unknown)
        for message in self.check_repeats(
            words, once=("lora", "transformer", "prompt", "image", "checkpoint", "control", "compare")
        ):
            say(message)
        for name, value in vars(parsed).items():
            if isinstance(value, Path) or (isinstance(value, str) and name in ("lora", "cache_dir")):
                setattr(parsed, name, type(value)(os.path.expanduser(value)))
            elif isinstance(value, list) and name == "lora":
                parsed.lora = [os.path.expanduser(source) for source in value]
        return parsed

    def refuse_unknown(self, words: Sequence[str], reasons: Mapping[str, str] | None = None) -> None:
        """Raise one error for all unknown flags. Their values are never shown, since one could be a token."""
        if not words:
            return
        flags = dict.fromkeys(word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z]", word))
        if not flags:
            self.error(f"{len(words)} words belong to no flag: put quotes around a value that has spaces")
        named = []
        for flag in flags:
            reason = (reasons or {}).get(flag)
            named.append(f"{flag}: {reason}" if reason else flag + suggest(flag, self._option_string_actions))
        self.error(("unknown flags " if len(named) > 1 else "unknown flag ") + "; ".join(named))

    def check_repeats(self, words: Sequence[str], once: Collection[str] = _ONCE) -> list[str]:
        """Refuse a second value for the flags in `once`. For any other, return a message that says which one counts."""
        given: dict[str, list[list[str]]] = defaultdict(list)
        current: list[str] = []
        for word in words:
            option, equals, value = word.partition("=")
            if option in self._option_string_actions:
                current = [option, value] if equals else [option]
                given[self._option_string_actions[option].dest].append(current)
            else:
                current.append(word)
        messages = []
        for name, uses in given.items():
            option, *last = uses[-1]
            if any(values != last for _, *values in uses):
                if name in once:
                    self.error(f"{option} is given twice, and takes one: drop one, or put what both hold together")
                messages.append(f"{option} is given more than once: the last one counts")
        return messages


def number(kind: type, least: float | None = None, most: float = 2**62, **strict: float) -> Callable[[str], Any]:
    """Make a flag's type for a finite number from `least` to `most`, or strictly `above` and `below` others."""
    limits = {"at least": least, "at most": None if most == 2**62 else most} | strict
    wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if limit is not None)

    noun = "whole number" if kind is int else "number"

    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except (ValueError, OverflowError):
            value = math.nan
        inside = strict.get("above", -math.inf) < value < strict.get("below", math.inf) and value <= most
        if not inside or (least is not None and value < least):
            raise argparse.ArgumentTypeError(f"{text!r} is not a {noun} {wanted}".strip())
        return value

    return parse


def text_encoding(name: str) -> str:
    try:
        b"a".decode(name, errors="ignore")
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(f"{name!r} is not a text encoding, such as cp1250 or gbk") from None
    return name


def glob_repeats(text: str) -> str:
    if not re.fullmatch(r".+=[0-9]{1,4}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not GLOB=N with N from 0 to 9999, such as 'close-ups/*=3'")
    return text


def frame_stage(text: str) -> str:
    count, _, share = text.partition(":")
    try:
        if text not in ("auto", "none"):
            number(int, 1)(count)
            number(float, above=0, most=1)(share)
    except argparse.ArgumentTypeError:
        form = "FRAMES:SHARE, a count of latent frames and a share up to 1, such as 5:0.8, nor auto or none"
        raise argparse.ArgumentTypeError(f"{text!r} is not {form}") from None
    return text


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"\d{1,9}x\d{1,9}x\d{1,9}", text.lower()):
        raise argparse.ArgumentTypeError(f"{text!r} is not FRAMESxHEIGHTxWIDTH, such as 49x480x720")
    return Shape(*map(int, text.lower().split("x")))


class KeyValues(argparse.Action):
    """Parses K=V words into a dict. A value is a Python literal if it reads as one, and otherwise text."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        options = {}
        for pair in values:
            key, equals, text = pair.partition("=")
            if not (key and equals):
                parser.error(f"{option_string} takes KEY=VALUE pairs, not {pair!r}")
            try:
                options[key] = ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
            except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                options[key] = text
        setattr(namespace, self.dest, options)


class ShortHelp(argparse.Action):
    """Print the help of only the flags in `const`, and of those that the script has declared."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        for action in parser._actions:
            if action.dest not in (*self.const, *parser.own_flags):
                action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()


def add_flag(group: Any, names: str, kind: Any, default: Any, text: str | None, **more: Any) -> None:
    """Declare a flag. `kind` is a type, a tuple of choices, dict for K=V pairs, or bool for a switch.

    Without `text`, the flag is left out of --help.
    """
    options = [f"--{name}" for name in names.split()]
    more |= {"default": default, "help": argparse.SUPPRESS if text is None else text + _shown(default)}
    if kind is bool:  # every switch has a --no- form too, to overrule a config file
        group.add_argument(*options, action=argparse.BooleanOptionalAction, **more)
    elif isinstance(kind, tuple):
        by_text = {str(choice).lower(): choice for choice in kind}
        group.add_argument(*options, type=lambda word: by_text.get(word.lower(), word), choices=kind, **more)
    elif kind is dict:
        group.add_argument(*options, action=KeyValues, nargs="*", metavar="K=V", **more)
    else:
        more.setdefault("metavar", {str: "TEXT", int: "N", Path: "PATH"}.get(kind, "X"))
        dest = group.add_argument(*options, type=kind, **more).dest
        if more.get("nargs") == "?":  # a switch that may take a value
            off_options = {"action": "store_const", "const": default, "default": default, "help": argparse.SUPPRESS}
            group.add_argument(f"--no-{dest}", dest=dest, **off_options)


def change_default(parser: Parser, name: str, kind: Any, default: Any, text: str, required: bool) -> str:
    """Give a flag another default, and return its name on `args`. It keeps its meaning, and `kind` adds limits."""
    action = parser._option_string_actions[f"--{name}"]
    convert: Any = action.type
    if convert and default is not None:
        words = default if isinstance(default, list | tuple) else str(default).split() if action.nargs == "+" else None
        try:
            default = [convert(str(word)) for word in words] if words is not None else convert(str(default))
        except (argparse.ArgumentTypeError, ValueError) as error:
            raise UserError(f"the script's default for --{name}: {error}. A new flag needs a new name") from None

    def within_both(word: str) -> Any:
        kind(word)
        return convert(word)

    if convert and callable(kind):
        action.type = within_both
    action.required, action.help = required, f"{text}{_shown(default)}" if text else action.help
    parser.set_defaults(**{action.dest: default})
    return action.dest


def _shown(default: Any) -> str:
    if default in (None, False, {}):
        return ""
    if isinstance(default, list):
        default = " ".join(map(str, default))
    return " (on)" if default is True else f" ({default})".replace("%", "%%")
