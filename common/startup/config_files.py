"""Config files: read one as flag tokens, and write the one that repeats a run."""

import argparse
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..checkpointing import atomic_file
from ..formats.textfiles import read_text
from ..system.errors import UserError, suggest

MAX_CONFIG_BYTES = 256 * 1024
SCRIPT_KEYS = "set_by_script"
_MAX_DEPTH = 3  # the file, a flag's options, and an option's list
_TRUE, _FALSE, _NULL = ("true", "yes", "on"), ("false", "no", "off"), ("", "~", "null")


def config_tokens(name: str, parser: argparse.ArgumentParser) -> list[str]:
    actions = {option[2:]: a for a in parser._actions for option in a.option_strings if option.startswith("--")}
    actions = {key: a for key, a in actions.items() if key not in ("help", "config") and not key.startswith("no-")}
    tokens, set_by_script = [], script_settings(name)
    for written, value in _read(Path(name).expanduser()).items():
        key = written.strip().lstrip("-").replace("-", "_")
        if key == SCRIPT_KEYS or (written in set_by_script and key not in actions):
            continue
        if key not in actions:
            raise UserError(f"{name}: unknown key {written}{suggest(key, actions)}")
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
            tokens.append(f"--{key}={action.const if word in _TRUE else action.default}")
        else:
            tokens.append(f"--{key}={value}")
    return tokens


def script_settings(name: str) -> dict[str, Any]:
    """The entries that are no flags, but that the run's script had set by itself."""
    path = Path(name).expanduser()
    keys = _read(path).get(SCRIPT_KEYS)
    if not isinstance(keys, list) or path.suffix.lower() == ".toml":
        return {}
    try:
        typed = yaml.safe_load(read_text(path))
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} has a value that is not plain YAML") from error
    return {key: value for key, value in typed.items() if key in keys}


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    with atomic_file(path) as partial:
        partial.write_text(yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True), encoding="utf-8")


def _literal(value: Any) -> str:
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, list) else str(value)


def _read(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_CONFIG_BYTES)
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
    """Values stay text, for argparse to convert. YAML's own typing reads `no` as False and `010` as 8."""
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise ValueError(f"a config is flat: no aliases, and at most {_MAX_DEPTH} levels of nesting")

    def convert(node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if not node.style and node.value.lower() in _NULL else node.value
        if isinstance(node, yaml.SequenceNode):
            return [convert(item) for item in node.value]
        keys = [str(key.value) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise ValueError(f"{next(key for key in keys if keys.count(key) > 1)} is given twice")
        return {key: convert(value) for key, (_, value) in zip(keys, node.value)}

    root = yaml.compose(text, yaml.BaseLoader)
    return {} if root is None else convert(root)
