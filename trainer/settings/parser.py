"""The argument parser that all the scripts share. It keeps what each flag's declaration says about that flag."""

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

from ..console import as_installed, say
from ..errors import UserError, suggest
from .values import literal_or_text

_METAVARS = {str: "TEXT", int: "N", Path: "PATH"}


@dataclass(frozen=True)
class Flag:
    """All that is known of a flag beside its type. A declaration gives these as keywords."""

    default: Any = None
    # On the command line
    path: bool = False  # it names a file or a folder, so ~ is expanded
    single: bool = False  # giving it twice is refused, as the second value would replace a whole input
    short_help: bool = False  # --help shows it, and not only --help_all
    # Beside other flags
    needs: str | None = None  # another flag, without which this one is refused
    idle_without: str | None = None  # another flag, without which this one only has no effect
    replaces: str | None = None  # another flag for the same thing: giving this one drops a config's value of that
    for_clips: bool = False  # it acts on clips' files, so a script's own dataset refuses it
    for_adapter: bool = False  # it has no effect on a model without an adapter
    # In config.yaml and checkpoints
    for_sampling: bool = False  # it gets a warning in a run that samples nothing
    stored: bool = True  # False for a secret
    one_time: bool = False  # it is about this start alone, so its default is stored in place of its value
    fixed: bool = False  # a resume may not change it
    for_output: bool = False  # it says where or how results are written, and not how they were trained
    for_exports: bool = False  # export.py reads it from a checkpoint
    by_script: bool = False  # the script has declared it, or changed its default


_FACTS = [field.name for field in fields(Flag) if field.name != "default"]  # the keywords that argparse does not know


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are plain messages, and which drops no word in silence."""

    def __init__(self, **options: Any) -> None:
        self.flags: dict[str, Flag] = {}  # by their names on `args`
        self._group: Any = None
        super().__init__(**options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        """As in argparse, but it also takes the fields of `Flag`, and adds to the group that was begun last."""
        facts = {name: options.pop(name) for name in _FACTS if name in options}
        facts.setdefault("path", options.get("type") is Path)
        add = self._group.add_argument if self._group else super().add_argument
        action = add(*names, **options)
        if action.default is not argparse.SUPPRESS:
            self.flags.setdefault(action.dest, Flag(action.default, **facts))
        return action

    def begin_group(self, title: str) -> None:
        self._group = self.add_argument_group(title)

    def declare(self, names: str, kind: Any, default: Any, text: str, shown: bool = True, **options: Any) -> None:
        """Declare a flag. `names` may hold aliases, between spaces. Unless it is `shown`, --help_all leaves it out.

        `kind` is a type, a tuple of choices, dict for K=V pairs, or bool for a switch.
        """
        spellings = [f"--{name}" for name in names.split()]
        options["default"] = default
        note = " (required)" if options.get("required") else _in_parentheses(default)
        options["help"] = text + note if shown else argparse.SUPPRESS
        if kind is bool:  # every switch has a --no- form too, to overrule a config file
            options["action"] = argparse.BooleanOptionalAction
        elif kind is dict:
            options |= {"action": _KeyValues, "nargs": "*", "metavar": "K=V"}
        elif isinstance(kind, tuple):
            by_text = {str(choice).lower(): choice for choice in kind}
            options["type"] = lambda word: by_text.get(word.lower(), word)
            options["choices"] = kind
        else:
            options["type"] = kind
            options.setdefault("metavar", getattr(kind, "metavar", _METAVARS.get(kind, "X")))
        name = self.add_argument(*spellings, **options).dest
        if options.get("nargs") == "?":  # a switch that may take a value
            self.add_argument(
                f"--no-{name}", dest=name, action="store_const", const=default, default=default, help=argparse.SUPPRESS
            )

    def declare_for_script(self, name: str, kind: Any, default: Any, text: str = "", **options: Any) -> None:
        """Declare a script's own flag, or give one of ours another default.

        A script's `add_flags` gets this method as its `flag`.
        """
        name = _flag_name(name)
        text = text.replace("%", "%%")
        options |= {"by_script": True, "short_help": True}
        if f"--{name}" in self._option_string_actions:
            self._change_default(name, kind, default, text, options)
        else:
            self.declare(name, kind, default, text, **options)

    def check_references(self) -> None:
        """Raise if a declaration names another flag that does not exist. An alias becomes that flag's own name."""
        for name, flag in self.flags.items():
            for fact in ("needs", "idle_without", "replaces"):
                if not (spelling := getattr(flag, fact)):
                    continue
                action = self._option_string_actions.get(f"--{_flag_name(spelling)}")
                if not action:
                    raise UserError(f"the script's --{name} names no flag as its {fact}{suggest(spelling, self.flags)}")
                self.flags[name] = replace(self.flags[name], **{fact: action.dest})  # type: ignore[arg-type]

    def _change_default(self, name: str, kind: Any, default: Any, text: str, options: Mapping[str, Any]) -> None:
        """Give one of our flags another default. It keeps its meaning, and `kind` only adds limits."""
        action = self._option_string_actions[f"--{name}"]
        our_type: Any = action.type
        if our_type and default is not None:
            try:
                default = _converted(default, action)
            except (argparse.ArgumentTypeError, ValueError) as error:
                raise UserError(f"the script's default for --{name}: {error}. A new flag needs a new name") from None

        def within_both(word: str) -> Any:
            kind(word)
            return our_type(word)

        if our_type and callable(kind):
            within_both.__name__ = getattr(kind, "__name__", "such")  # argparse says "invalid int value" by it
            action.type = within_both
        if text:
            action.help = text + _in_parentheses(default)
        action.required = options.get("required", False)
        self.set_defaults(**{action.dest: default})
        facts = {fact: options[fact] for fact in _FACTS if fact in options}
        self.flags[action.dest] = replace(self.flags[action.dest], default=default, **facts)

    def format_help(self) -> str:
        return as_installed(super().format_help())

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse as argparse does, but refuse unknown and repeated flags, and expand ~ in paths."""
        words = command_words(args)
        parsed, unknown = self.parse_known_args(words, namespace)
        self.refuse_unknown(unknown)
        for message in self.check_repeats(words):
            say(message)
        vars(parsed).update(self.with_home_expanded(vars(parsed)))
        return parsed

    def with_home_expanded(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return flags' values with ~ expanded in the paths. A shell leaves it after an = and in a config."""
        paths = [name for name in values if name in self.flags and self.flags[name].path]
        return {**values, **{name: _expand_home(values[name]) for name in paths}}

    def refuse_unknown(self, words: Sequence[str], reasons: Mapping[str, str] | None = None) -> None:
        """Raise one error for all unknown flags. Their values are never shown, since one could be a token."""
        if not words:
            return
        unknown = dict.fromkeys(word.partition("=")[0] for word in words if re.match(r"--?[A-Za-z]", word))
        if not unknown:
            self.error(f"{len(words)} words belong to no flag: put quotes around a value that has spaces")
        described = []
        for flag in unknown:
            if reasons and flag in reasons:
                described.append(f"{flag}: {reasons[flag]}")
            else:
                described.append(flag + suggest(flag, self._option_string_actions))
        noun = "flags" if len(described) > 1 else "flag"
        self.error(f"unknown {noun} {'; '.join(described)}")

    def check_repeats(self, words: Sequence[str]) -> list[str]:
        """Refuse a second value for a `single` flag. For any other flag, return a message that says which counts."""
        uses: dict[str, list[list[str]]] = defaultdict(list)  # for each flag, its spelling and its values each time
        current: list[str] = []
        for word in words:
            option, equals, value = word.partition("=")
            if option in self._option_string_actions:
                current = [option, value] if equals else [option]
                uses[self._option_string_actions[option].dest].append(current)
            else:
                current.append(word)

        messages = []
        for name, times in uses.items():
            option, *last_values = times[-1]
            negations = {spelling.startswith("--no-") for spelling, *_ in times}
            if len(negations) == 1 and all(values == last_values for _, *values in times):
                continue
            if name in self.flags and self.flags[name].single:
                self.error(f"{option} is given twice, and takes one: drop one, or put what both hold together")
            messages.append(f"{option} is given more than once: the last one counts")
        return messages


class ShortHelp(argparse.Action):
    """Print the help of only the flags that have `short_help`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        for action in parser._actions:
            is_short = action.dest in parser.flags and parser.flags[action.dest].short_help
            if not is_short and action.dest != "help_all":
                action.help = argparse.SUPPRESS
        parser.print_help()
        parser.exit()


class _KeyValues(argparse.Action):
    """Parse K=V words into a dict."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        options = {}
        for pair in values:
            key, equals, text = pair.partition("=")
            if not (key and equals):
                parser.error(f"{option_string} takes KEY=VALUE pairs, not {pair!r}")
            options[key] = literal_or_text(text)
        setattr(namespace, self.dest, options)


def command_words(argv: Sequence[object] | None) -> list[str]:
    """Return these words as texts, or without any, the process's own command line."""
    return sys.argv[1:] if argv is None else [str(word) for word in argv]


def _flag_name(spelling: str) -> str:
    return spelling.lstrip("-").replace("-", "_")


def _converted(default: Any, action: Any) -> Any:
    """Pass a default through a flag's type, as if it had been typed."""
    if isinstance(default, list | tuple):
        return [action.type(str(word)) for word in default]
    if action.nargs == "+":
        return [action.type(word) for word in str(default).split()]
    return action.type(str(default))


def _expand_home(value: Any) -> Any:
    if isinstance(value, list):
        return [_expand_home(item) for item in value]
    if isinstance(value, str | Path):
        return type(value)(os.path.expanduser(value))
    return value


def _in_parentheses(default: Any) -> str:
    """Format a default for the end of a flag's help. One that means "off" is not shown."""
    if default in (None, False, {}):
        return ""
    if default is True:
        return " (on)"
    if isinstance(default, list):
        default = " ".join(map(str, default))
    return f" ({default})".replace("%", "%%")
