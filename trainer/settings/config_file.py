"""Config files: read one as flag tokens, and write the one that repeats a run."""

import argparse
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..console import HOME, warn_once
from ..errors import UserError, first_few, suggest
from ..files.earlier_releases import is_stored_config, upgrade_config
from ..files.text import has_stamp, is_as_stamped, is_encoding_guessed, read_text, stamped
from ..toolbox import checkpointing
from ..versions import describe_versions

MAX_CONFIG_BYTES = 256 * 1024
DERIVED_KEYS = "derived"  # by flag, what was asked for and what that became
_MAX_DEPTH = 4  # the file, its derived entries, one flag's pair, and a list in that pair
_BACKSLASH = "a backslash inside double quotes begins an escape such as \\n: use single quotes, or forward slashes"
_TRUE = ("true", "yes", "on")
_FALSE = ("false", "no", "off")
_NULL = ("", "~", "null")
_CUT_OFF_BY_HASH = re.compile(r"""^(\w+): [^"'#\n]*(?<= )#[^\s#]""", re.MULTILINE)  # as in `id_token: a #tag`
_SPACE = r"[^\S\n]"  # of any kind, within a line
_AROUND_VALUES = re.compile(
    rf"^{_SPACE}*(?:-|[\w-]+{_SPACE}*[:=])?{_SPACE}*"  # before a value, with its key or its dash
    rf"|{_SPACE}+(?=#|$)",  # and after it
    re.MULTILINE,
)


def config_layers(name: str, extended_by: Sequence[Path] = ()) -> list[tuple[Path, dict[str, Any]]]:
    """Read a config and those that it `extends`. Returns each file with its entries, the most basic one first."""
    path = find_config(Path(name).expanduser())
    if path.resolve() in [other.resolve() for other in extended_by]:
        circle = ", which extends ".join(map(str, [*extended_by, path]))
        raise UserError(f"a config cannot extend itself, and these go round in a circle: {circle}")
    entries = _as_asked(upgrade_config(read_config(path), name))
    parent = entries.pop("extends", None)
    if not parent:
        return [(path, entries)]
    if not isinstance(parent, str):
        raise UserError(f"{name}: extends takes one file, which may extend another")
    earlier = config_layers(str(path.parent / os.path.expanduser(parent)), [*extended_by, path])
    return [*earlier, (path, entries)]


def find_config(path: Path) -> Path:
    """Return the path, or for a missing examples/NAME the package's own, so that the manual's commands run anywhere."""
    packaged = HOME / "examples" / path.name
    return packaged if not path.exists() and path.parent.name == "examples" and packaged.is_file() else path


def unset_flags(entries: Mapping[str, Any], parser: argparse.ArgumentParser) -> set[str]:
    """Return the flags that these entries set to nothing, by their names on `args`."""
    actions = _actions_by_key(parser)
    unset = set()
    for written, value in entries.items():
        action = actions.get(_key(written))
        if action and _is_unset(value, action, is_stored_config(entries)):
            unset.add(action.dest)
    return unset


def _actions_by_key(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    actions = {}
    for option, action in parser._option_string_actions.items():
        if option.startswith("--") and option != "--config" and not option.startswith(("--no-", "--help")):
            actions[option[2:]] = action
    return actions


def _key(written: str) -> str:
    return written.strip().lstrip("-").replace("-", "_")


def _is_unset(value: Any, action: argparse.Action, is_stored: bool) -> bool:
    """Whether an entry is null. So is None in a file that a person wrote, unless the flag has such a choice."""
    has_such_a_choice = "none" in (action.choices or ()) or (action.dest, value) == ("frame_schedule", "none")
    return value is None or (str(value).lower() == "none" and not has_such_a_choice and not is_stored)


def entry_tokens(
    entries: Mapping[str, Any], parser: argparse.ArgumentParser, name: str, is_stored: bool = False
) -> list[str]:
    """Turn config entries into the command-line words that set them. `name` is their file, for messages."""
    actions = _actions_by_key(parser)
    is_stored = is_stored or is_stored_config(entries)
    tokens = []
    unknown = []
    spelling_of: dict[str, str] = {}  # how the file first names each flag, which may have aliases
    for written, value in entries.items():
        key = _key(written)
        if key not in actions:
            unknown.append(f"{written}{suggest(key, actions)}")
            continue
        action = actions[key]
        first_spelling = spelling_of.setdefault(action.dest, written)
        if first_spelling != written:
            warn_once(f"{name} has both {first_spelling} and {written}: the later one is used")
        if not _is_unset(value, action, is_stored):
            tokens += _flag_tokens(key, value, action, name)
    if unknown:
        raise UserError(f"{name}: unknown key {first_few(unknown, 20)}")
    return tokens


def _flag_tokens(key: str, value: Any, action: argparse.Action, file_name: str) -> list[str]:
    """Return the command-line words that give one flag this value."""
    if action.nargs in ("+", "*"):
        return [f"--{key}", *_words(value)]
    if isinstance(value, list | dict):
        hint = "; join several with :::" if key.startswith("validation") else ""
        raise UserError(f"{file_name}: {key} takes one value{hint}")

    word = str(value).lower()
    is_switch = action.nargs == 0
    may_be_switch = action.nargs == "?"
    if word in _FALSE and (is_switch or may_be_switch):
        return [f"--no-{key}"]
    if word in _TRUE and is_switch:
        return [f"--{key}"]
    if word in _TRUE and may_be_switch:
        return [f"--{key}={action.const}"]
    if is_switch:
        raise UserError(f"{file_name}: {key} is a switch: write true or false, not {value!r}")
    return [f"--{key}={value}"]


def _words(value: Any) -> list[str]:
    """Return the value of a flag that takes several words. A mapping becomes K=V pairs."""
    if isinstance(value, dict):
        return [f"{key}={_literal(inner)}" for key, inner in value.items()]
    if isinstance(value, list):
        return [str(item).strip() for item in value]  # a no-break space after a comma would be part of the word
    return str(value).split()


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """Write config.yaml, with the run's versions, and a checksum by which a later run can tell if it was edited."""
    text = f"{_dump(settings)}# {describe_versions()}\n"
    with checkpointing.atomic_file(path) as partial:
        partial.write_text(stamped(text, "# {}"), encoding="utf-8")


def is_written_by_a_run(path: Path) -> bool:
    """Whether the file exists and is as a run left it, so that it may be replaced."""
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    if has_stamp(text):
        return is_as_stamped(text, "# {}")
    with suppress(ValueError, yaml.YAMLError):  # without a stamp, it must be just as a run would write it
        return is_stored_config(read_config(path)) and text == _dump(yaml.safe_load(text))
    return False


def _dump(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def _as_asked(entries: dict[str, Any]) -> dict[str, Any]:
    """Replace each derived value that nobody has edited with what was asked for, so that it is derived again."""
    derived = entries.pop(DERIVED_KEYS, None)
    if not isinstance(derived, dict):
        return entries
    for name, pair in derived.items():
        if isinstance(pair, list) and len(pair) == 2 and entries.get(name) == pair[1]:
            # These two have a default of their own, which --init_lora overruled.
            entries[name] = None if name in ("rank", "target_modules") else pair[0]
    return entries


def _literal(value: Any) -> str:
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, list) else str(value)


def read_config(path: Path) -> dict[str, Any]:
    """Read a config's entries as they stand. YAML's values are text."""
    path = find_config(path)
    is_toml = path.suffix.lower() == ".toml"
    text = _with_plain_spaces(read_text(path, MAX_CONFIG_BYTES))
    cut_off = _CUT_OFF_BY_HASH.search(text)
    if cut_off and not is_toml:
        warn_once(f"in {path}, the value of {cut_off[1]} ends at its #, which begins a comment: put quotes around it")
    if is_encoding_guessed(path):
        warn_once(f"{path} is not UTF-8, and was read as Windows-1252: save it as UTF-8 if that is wrong")
    try:
        entries = tomllib.loads(text) if is_toml else _read_yaml(text)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which could hold a token
        raise UserError(f"{path}, {_describe_yaml_error(error, text)}") from None
    except (ValueError, yaml.YAMLError) as error:
        hint = f". Perhaps {_BACKSLASH}" if is_toml and "\\" in text else ""
        raise UserError(f"{path}: {error}{hint}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply: a config is flat") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} should hold lines such as `learning_rate: 1e-4`, with a space after the colon")
    if not is_stored_config(entries):
        _check_quotes(path, text, entries)
    return entries


def _describe_yaml_error(error: yaml.MarkedYAMLError, text: str) -> str:
    line_numbers = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
    for number in line_numbers:
        if mistake := _mistake_in(text.split("\n")[number - 1]):
            return f"line {number}: not YAML ({mistake})"
    return f"line {line_numbers[0] if line_numbers else '?'}: not YAML ({error.problem})"


def _with_plain_spaces(text: str) -> str:
    """Replace the no-break spaces that a web page puts around keys and values, where YAML takes them for letters."""

    def plain(match: re.Match[str]) -> str:
        return re.sub(r"[^\S\t ]", " ", match[0])

    return _AROUND_VALUES.sub(plain, text)


def _mistake_in(line: str) -> str | None:
    """Name the usual mistake in a line that is not YAML, and its fix."""
    if re.search(r'"[^"]*\\', line):
        return _BACKSLASH
    if re.match(r"\s*[\w-]+:\s+[^\s\"'\[{].*:(\s|$)", line) or re.match(r"\s*[\w-]+:\s+[*&%@`]", line):
        return "its value holds a colon or another of YAML's signs: put single quotes around the value"
    if re.match(r"\s*[\w-]+:\S", line):
        return "its colon needs a space after it"
    if re.match(r"\s+[\w-]+:", line):
        return "it begins with a space or a tab: begin each key at the start of its line"
    return None


def _check_quotes(path: Path, text: str, entries: Mapping[str, Any]) -> None:
    """Refuse a value that its quotes have changed in silence."""
    for key, value in entries.items():
        if not isinstance(value, str):
            continue
        has_escape = re.search(rf'^\s*{re.escape(key)}\s*[:=]\s*"[^"]*\\', text, re.M)
        if has_escape and not value.isprintable() and "prompt" not in key:
            raise UserError(f"{path}: {key} comes out as {value!r}, as {_BACKSLASH}")
        if re.search(rf"^\s*{re.escape(key)}:\s*[“„‘].*[”“’]\s*(#.*)?$", text, re.M):
            raise UserError(f"{path}: {key} stands in curly quotes, which would be part of it: use straight ones")


def _read_yaml(text: str) -> Any:
    depth = 0
    for event in yaml.parse(text, _TextLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise ValueError(f"a config is flat: no aliases, and at most {_MAX_DEPTH} levels of nesting")
    return yaml.load(text, _TextLoader) or {}


class _TextLoader(yaml.BaseLoader):
    """Leaves values as text, for argparse to convert. YAML's own typing would read `no` as False and `010` as 8."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value.lower() in _NULL else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [str(key.value) for key, _ in node.value]
        if repeated := [key for key, count in Counter(keys).items() if count > 1]:
            raise ValueError(f"{repeated[0]} is given twice")
        return {key: self.construct_object(value, deep) for key, (_, value) in zip(keys, node.value)}
