"""From a command line and its config file to parsed flags, with a note of which ones the user gave."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from ..system.console import say
from ..system.errors import UserError
from .config_files import config_tokens, script_settings
from .derived import stored_settings
from .flag_types import Parser
from .flags import make_parser
from .other_trainers import REASONS, refuse_cogvideo_command

_UNSET: Any = object()


def parse_flags(argv: list[str] | None, sharded: bool, add_flags: Callable[..., None] | None = None) -> Namespace:
    """A config file's entries become flags ahead of the command line: they get the same checks, and it wins."""
    parser, argv = make_parser(sharded, add_flags), sys.argv[1:] if argv is None else [str(token) for token in argv]
    refuse_cogvideo_command(argv, {word.partition("=")[0] for word in argv} - parser._option_string_actions.keys())
    repeats = parser.check_repeats(argv)
    finder = Parser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=os.path.expanduser)
    config = finder.parse_known_args(argv)[0].config
    tokens = config_tokens(config, parser) if config else []
    required = [action for action in parser._actions if action.required]
    for action in required:  # looked for below, once the file and the command line are joined
        action.required = False
    try:
        from_file, stray = parser.parse_known_args(tokens)
        parser.refuse_unknown(stray)
    except UserError as error:
        raise UserError(f"{config}: {error}") from error
    args, unknown = parser.parse_known_args(tokens + argv)
    parser.refuse_unknown(unknown, REASONS)

    marked = parser.parse_known_args(argv, Namespace(**dict.fromkeys(vars(args), _UNSET)))[0]
    defaults = vars(parser.parse_known_args([])[0])
    args._flags, args._repeats = list(vars(marked)), repeats
    args._own = set(parser.own_flags)
    args._typed = {name for name, value in vars(marked).items() if value is not _UNSET}
    args._given = args._typed | {name for name, value in vars(from_file).items() if value != defaults[name]}
    if missing := [action.option_strings[0] for action in required if action.dest not in args._given]:
        parser.error(f"this script needs {' and '.join(missing)}")
    args._from_script = script_settings(config) if config else {}
    for name, value in args._from_script.items():
        vars(args).setdefault(name, value)
    return args


def restore_script_settings(args: Namespace) -> None:
    """A script that parses a flag by itself and sets it on `args` has just put its default over the config's value."""
    for name, value in getattr(args, "_from_script", {}).items():
        spellings = (f"--{name}", f"--{name.replace('_', '-')}")
        is_typed = any(word.partition("=")[0] in spellings for word in sys.orig_argv)
        if not is_typed and name not in args._flags and stored_settings(args).get(name) != value:
            say(f"{name} is {value}, as in {args.config}, and not {getattr(args, name)}")
            setattr(args, name, value)
