"""The settings as a run stores them: in its checkpoints, in config.yaml and in the headers of its exports."""

import copy
import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import user_input, without_url_secrets
from ..model.cogvideox import Shape
from .asked import flags_with
from .config_file import DERIVED_KEYS, entry_tokens
from .flags import make_parser


def stored_settings(args: Namespace) -> dict[str, Any]:
    """Return the settings as plain data, without secrets, and without what only this invocation was told."""
    flags = args.asked.flags
    settings = {}
    for name, value in vars(args).items():
        if name == "sharded" or name.startswith("_") or (name in flags and not flags[name].stored):
            continue
        settings[name] = value
    for name in flags_with(args, "one_time"):
        settings[name] = flags[name].default
    return _as_plain_data(settings)


def config_entries(args: Namespace, lists_derived: bool = True) -> dict[str, Any]:
    """Return what config.yaml holds: the flags, and for each derived one, what was asked for and what that became."""
    entries = {name: value for name, value in stored_settings(args).items() if name in args.asked.flags}
    derived = {}
    for name, resolved in entries.items():
        asked = _as_plain_data(args.asked.value_of(name))
        is_respelled = name.endswith(("buckets", "formats"))
        is_reset = args.asked.flags[name].one_time
        is_kept = name == "frame_schedule" and asked is None  # from a resumed run, so a new run could not derive it
        if lists_derived and asked != resolved and not (is_respelled or is_reset or is_kept):
            derived[name] = [asked, copy.deepcopy(resolved)]  # YAML would write the same list again as an alias
    return entries | {DERIVED_KEYS: derived}


def settings_header(args: Namespace, shape: Shape) -> dict[str, str]:
    """Return what sampling needs to know of the settings, for the header of each exported file."""
    header = {
        "shape": shape,
        "fps": args.fps,
        "image_latent_scale": args.image_latent_scale,
        "trigger": args.id_token,
    }
    if args.last_frame:
        header["last_frame"] = args.last_frame
        header["padding_slot"] = "zeros"  # CogVideoX 1.5 pads with a latent frame, which samplers fill differently
    return {key: str(value) for key, value in header.items() if value}


def export_settings(settings: Mapping[str, Any], checkpoint: Path) -> Namespace:
    """Parse the stored settings that an export needs, with the same checks as flags."""
    parser = make_parser(sharded=True)
    entries = {name: settings.get(name) for name, flag in parser.flags.items() if flag.for_exports}
    with user_input(f"the settings in {checkpoint} are damaged: "):
        args, _ = parser.parse_known_args(entry_tokens(entries, parser, "checkpoint.json", is_stored=True))
        needed = [args.pretrained_model_name_or_path, args.max_num_frames, args.height, args.width]
        if not all(needed) or (args.rank and not args.lora_alpha):
            raise ValueError("they lack the base model, the size or the adapter's alpha")
    return args


def _as_plain_data(value: Any) -> Any:
    """Return a value as JSON would give it back, with shapes and paths as texts."""
    if isinstance(value, dict):
        return {str(name): _as_plain_data(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_as_plain_data(inner) for inner in value]
    if isinstance(value, Shape):
        return str(value)
    return without_url_secrets(json.loads(json.dumps(value, default=str)))
