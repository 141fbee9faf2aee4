"""What was asked for, on the command line and in config files, kept apart from the values that it resolves to."""

import argparse
import copy
import os
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..errors import user_input
from .config_file import config_layers, entry_tokens, unset_flags
from .flags import make_parser
from .other_trainers import REASONS
from .parser import Flag, Parser, command_words


@dataclass(frozen=True)
class Asked:
    """A run's flags as they were given, before any default that depends on the model is filled in."""

    flags: Mapping[str, Flag]  # every declaration
    values: Mapping[str, Any]  # those that the command line or a config sets
    typed: Collection[str]  # the ones among them that are on the command line
    repeats: Collection[str]  # a message for each flag that was typed more than once

    def value_of(self, name: str) -> Any:
        return self.values.get(name, self.flags[name].default)


class Settings(Namespace):
    """Every flag by its name. Nothing changes it once `read_settings` has returned it."""

    __slots__ = ("asked",)  # which keeps that out of `vars(args)`
    asked: Asked


def parse_flags(argv: list[str] | None, sharded: bool, add_flags: Callable[..., None] | None = None) -> Namespace:
    """Parse the command line, over the config files, over the defaults. A file gets the same checks as flags."""
    parser = make_parser(sharded, add_flags)
    words = command_words(argv)
    repeats = parser.check_repeats(words)

    required = [action for action in parser._actions if action.required]
    for action in required:  # checked below, since a config may have it
        action.required = False
    defaults = parser.with_home_expanded(vars(parser.parse_known_args([])[0]))  # each through its type
    parser._defaults.clear()
    for action in parser._actions:  # from here on, a result holds only the flags that were given
        action.default = argparse.SUPPRESS

    typed = _parse(parser, words)
    values = _launchers_flags()
    if typed.get("config"):
        for path, entries in config_layers(typed["config"]):
            tokens = entry_tokens(entries, parser, str(path))
            with user_input(f"{path}: "):
                values = _overruled(parser, values, _parse(parser, tokens), unset_flags(entries, parser))
    values = _overruled(parser, values, typed)
    if missing := [action.option_strings[0] for action in required if action.dest not in values]:
        parser.error(f"this script needs {' and '.join(missing)}")

    flags = {name: replace(parser.flags[name], default=default) for name, default in defaults.items()}
    args = Settings(**copy.deepcopy(defaults | values), sharded=sharded)
    args.asked = Asked(flags, values, set(typed), repeats)
    return args


def was_given(args: Namespace, name: str) -> bool:
    """Whether the command line sets this flag, or a config gives it another value than its default.

    A run's own config.yaml lists every flag, so being there says little.
    """
    asked = args.asked
    return name in asked.typed or asked.value_of(name) != asked.flags[name].default


def flags_with(args: Namespace, fact: str) -> list[str]:
    """Return the names of the flags whose declarations state this fact, such as "fixed"."""
    return [name for name, flag in args.asked.flags.items() if getattr(flag, fact)]


def with_changes(args: Namespace, **changes: Any) -> Namespace:
    """Copy the settings, with some of them changed."""
    changed = copy.copy(args)
    vars(changed).update(changes)
    return changed


def _parse(parser: Parser, words: list[str]) -> dict[str, Any]:
    parsed, unknown = parser.parse_known_args(words)
    parser.refuse_unknown(unknown, REASONS)
    return parser.with_home_expanded(vars(parsed))


def _launchers_flags() -> dict[str, Any]:
    """Return what `accelerate launch` asks for. A config or the command line overrules it."""
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    return {"mixed_precision": precision} if precision in ("fp16", "bf16") else {}


def _overruled(
    parser: Parser, earlier: dict[str, Any], later: dict[str, Any], unset: Collection[str] = ()
) -> dict[str, Any]:
    """Return the earlier flags under the later ones, without those that the later ones unset or replace."""
    dropped = {*unset, *(parser.flags[name].replaces for name in later)}
    return {name: value for name, value in earlier.items() if name not in dropped} | later
