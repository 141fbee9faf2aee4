"""Config files: read one as flag tokens, and write the one that repeats a run."""

import argparse
import os
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ..console import HOME, warn_once
from ..errors import UserError, first_few, suggest
from ..files.text import has_stamp, is_as_stamped, is_encoding_guessed, read_text, stamped
from ..toolbox import WARM_UP_BY_DEFAULT, atomic_file

MAX_CONFIG_BYTES = 256 * 1024
DERIVED_KEYS = "derived"  # by flag, what was asked for and what that became
_MAX_DEPTH = 3  # the file, a flag's options, and an option's list
_TRUE, _FALSE, _NULL = ("true", "yes", "on"), ("false", "no", "off"), ("", "~", "null")


def config_tokens(name: str, parser: argparse.ArgumentParser, is_extended: bool = False) -> list[str]:
    """Read a YAML or TOML config as command-line words, after those of the file that it `extends`."""
    path = Path(name).expanduser()
    entries, earlier = _as_asked(read_config(path)), []
    if other := entries.pop("extends", None):
        if is_extended:
            raise UserError(f"{name} is extended by another config, so it cannot extend one itself")
        earlier = config_tokens(str(path.parent / os.path.expanduser(str(other))), parser, is_extended=True)
    if entries.pop("size_schedule", None) not in (None, "none", ["none"]):
        raise UserError(f"{name}: size_schedule is gone, since it harmed the motion: delete it, or use frame_schedule")
    for key in entries.pop("set_by_script", None) or ():  # earlier releases also stored what a script had put on `args`
        entries.pop(str(key), None)
    return earlier + entry_tokens(entries, parser, name)


def entry_tokens(entries: Mapping[str, Any], parser: argparse.ArgumentParser, name: str) -> list[str]:
    """Turn config entries into the command-line words that set them. `name` is their file, for messages."""
    actions = {option[2:]: a for a in parser._actions for option in a.option_strings if option.startswith("--")}
    actions = {key: a for key, a in actions.items() if key != "config" and not key.startswith(("no-", "help"))}
    tokens, unknown = [], []
    action_keys: dict[str, str] = {}
    for written, value in entries.items():
        key = written.strip().lstrip("-").replace("-", "_")
        if key not in actions:
            unknown.append(f"{written}{suggest(key, actions)}")
            continue
        if action_keys.setdefault(actions[key].dest, written) != written:
            warn_once(f"{name} has both {action_keys[actions[key].dest]} and {written}: the later one is used")
        action, word = actions[key], str(value).lower()
        if value is None:
            continue
        if action.nargs in ("+", "*"):
            if isinstance(value, dict):
                value = [f"{k}={_literal(v)}" for k, v in value.items()]
            tokens += [f"--{key}", *map(str, value if isinstance(value, list) else str(value).split())]
        elif isinstance(value, list | dict):
            hint = "; join several with :::" if key.startswith("validation") else ""
            raise UserError(f"{name}: {key} takes one value{hint}")
        elif action.nargs == 0:
            if word not in _TRUE + _FALSE:
                raise UserError(f"{name}: {key} is a switch: write true or false, not {value!r}")
            tokens.append(f"--{key}" if word in _TRUE else f"--no-{key}")
        elif action.nargs == "?" and word in _TRUE + _FALSE:
            tokens.append(f"--{key}={action.const}" if word in _TRUE else f"--no-{key}")
        else:
            tokens.append(f"--{key}={value}")
    if unknown:
        raise UserError(f"{name}: unknown key {first_few(unknown, 20)}")
    return tokens


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    """Write config.yaml, with a checksum line by which a later run can tell whether it was edited."""
    with atomic_file(path) as partial:
        partial.write_text(stamped(_dump(settings), "# {}"), encoding="utf-8")


def is_written_by_a_run(path: Path) -> bool:
    """Whether the file exists and is as a run left it, so that it may be replaced."""
    if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
        return False
    text = path.read_text(encoding="utf-8", errors="replace")
    if has_stamp(text):
        return is_as_stamped(text, "# {}")
    with suppress(ValueError, yaml.YAMLError):  # the first release's files have no stamp, but hold every flag
        return _is_complete(read_config(path)) and text == _dump(yaml.safe_load(text))
    return False


def is_stored_config(name: str) -> bool:
    """Whether a run wrote the file, even if it has been edited since."""
    return _is_complete(read_config(Path(name).expanduser()))


def _dump(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)


def _is_complete(entries: Mapping[str, Any]) -> bool:
    """Whether the entries hold every flag, as only a file that a run wrote does."""
    return {"nccl_timeout", "prodigy_safeguard_warmup", "plan_ranks", "logging_dir"} <= entries.keys()


def _as_asked(entries: dict[str, Any]) -> dict[str, Any]:
    """Replace each derived value that nobody has edited with what was asked for, so that it is derived again."""
    derived = entries.pop(DERIVED_KEYS, None)
    if derived is None and _is_complete(entries):
        derived = _derived_in_first_release(entries)
    entries.pop("data_rules", None)  # a flag that is gone
    if _is_complete(entries) and not entries.get("ema_power"):  # written while the next two had other defaults
        if entries.get("use_ema") == "true":
            entries["ema_power"] = "0"
        if entries.get("lr_warmup_steps") == "500" and entries.get("lr_scheduler") not in WARM_UP_BY_DEFAULT:
            entries["lr_warmup_steps"] = None
    for name, pair in derived.items() if isinstance(derived, dict) else ():
        if isinstance(pair, list) and len(pair) == 2 and entries.get(name) == pair[1]:
            entries[name] = pair[0]
    return entries


def _derived_in_first_release(entries: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Work out the derived values of a file from the first release, which does not list them."""
    optimizer = str(entries.get("optimizer"))
    derived: dict[str, list[Any]] = {"lora_alpha": [None, f"{entries.get('rank')}.0"]}
    derived["recompute"] = [None, "full" if entries.get("gradient_checkpointing") == "true" else "auto"]
    derived["learning_rate"] = [None, "0.0001" if entries.get("rank") else "1.0e-05"]
    if optimizer == "prodigy":
        derived["learning_rate"] = [None, "1.0"]
    is_torchao = "true" in (entries.get("use_torchao"), entries.get("use_4bit"))
    if is_torchao or (entries.get("use_8bit_adam") == "true" and "-bnb-" in optimizer):
        derived["optimizer"] = [optimizer.partition("-")[0], optimizer]
    return derived


def _literal(value: Any) -> str:
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, list) else str(value)


def read_config(path: Path) -> dict[str, Any]:
    """Read a config's entries as they stand. YAML's values are text."""
    if not path.exists() and path.parent.name == "examples" and (HOME / "examples" / path.name).is_file():
        path = HOME / "examples" / path.name  # so that the manual's commands run anywhere
    text = read_text(path, MAX_CONFIG_BYTES)
    if path.suffix.lower() != ".toml" and (cut_off := re.search(r"^(\w+): [^\"'#\n]*(?<= )#[^\s#]", text, re.M)):
        warn_once(f"in {path}, the value of {cut_off[1]} ends at its #, which begins a comment: put quotes around it")
    if is_encoding_guessed(path):
        warn_once(f"{path} is not UTF-8, and was read as Windows-1252: save it as UTF-8 if that is wrong")
    try:
        entries = tomllib.loads(text) if path.suffix.lower() == ".toml" else _read_yaml(text)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which could hold a token
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"{path}, line {line}: not YAML ({error.problem})") from None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path}: {error}") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply: a config is flat") from None
    if not isinstance(entries, dict):
        raise UserError(f"{path} should hold lines such as `learning_rate: 1e-4`")
    return entries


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
