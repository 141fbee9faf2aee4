"""Read the adapters that this project and other trainers write, each at the strength that it was trained at."""

import hashlib
import json
import math
import re
import shutil
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpointing import atomic_file, list_checkpoints
from ..system.console import warn
from ..system.errors import UserError
from .lora_files import LORA_FILES, Adapter, module_key
from .textfiles import read_text
from .weights import read_metadata, read_tensors

_OTHER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.bin")


def find_adapter(source: str, download_dir: Path) -> Path:
    """The file behind a path, a folder that holds an export, or a URL that may end in `#sha256=...`."""
    if re.match(r"https?://", source):
        return _download(source, download_dir)
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in (*LORA_FILES.values(), *_OTHER_FILES))):
        if candidate.is_file():
            return candidate
    mend = "give a .safetensors file, or the folder of a run"
    if (path / "transformer").is_dir() or (path / "shards").is_dir():
        mend = "it holds a full fine-tune, which sample.py takes as --transformer (from a checkpoint, after export.py)"
    elif checkpoints := list_checkpoints(path):
        mend = f"that run has not finished, so give one of its checkpoints, such as {checkpoints[-1]}"
    raise UserError(f"there is no adapter at {source}: {mend}")


def read_adapter(path: Path, modules: Iterable[str]) -> Adapter:
    """Read an adapter in any known format, whatever its alpha. `modules` are the names of the model's linear layers."""
    tensors = read_tensors(path)
    parts, config = _by_module(path, tensors, modules), _stored_config(path)
    if config.get("use_dora"):
        raise UserError(f"{path} is a DoRA, whose magnitudes a plain LoRA cannot hold")
    if "lora_alpha" not in config and not any("alpha" in part for part in parts.values()):
        config = config | _unrecorded_alpha(path, tensors)
    adapter = {}
    for module, part in parts.items():
        down, up = part["down"], part["up"]
        if down.ndim != 2 or up.ndim != 2 or not 0 < len(down) == up.shape[1]:
            raise UserError(f"{path} is not a whole LoRA: the two matrices of {module} do not fit each other")
        rank = len(down)
        try:
            alpha = float(part.get("alpha", _alpha_of(module, config, rank)))
        except (TypeError, ValueError, RuntimeError, AttributeError, OverflowError, re.error):
            alpha = math.nan
        if not abs(alpha) < 1e30:
            raise UserError(f"{path} gives {module} an alpha that is not a number")
        adapter[module] = (down, up * alpha / (rank**0.5 if config.get("use_rslora") else rank))
    return adapter


def _by_module(path: Path, tensors: Mapping[str, Tensor], modules: Iterable[str]) -> dict[str, dict[str, Tensor]]:
    """Each module's `down`, `up` and perhaps `alpha`. A tensor that is none of these is refused, by what it is."""
    names: dict[str, str] = {}
    for module in modules:
        keys = [module, f"diffusion_model.{module}", "lora_unet__" + module.replace(".", "_")]  # the last: VideoX-Fun
        with suppress(UserError):
            keys.extend(module_key(module, lora_format) for lora_format in LORA_FILES)
        names |= dict.fromkeys(keys, module)

    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        plain = re.sub(r"_orig_mod[._]|^module\.|(?<=^transformer\.)module\.", "", key)  # compiled or wrapped models
        match = re.fullmatch(r"(.+)\.(?:lora[._](A|B|down|up)(?:\.default)?\.weight|alpha)", plain)
        if not match or match[1] not in names:
            raise UserError(f"{path} {_what_it_is(key)}")
        role = {"A": "down", "B": "up", None: "alpha"}.get(match[2], match[2])
        parts.setdefault(names[match[1]], {})[role] = tensor.float()
    if not parts or any(not {"down", "up"} <= part.keys() for part in parts.values()):
        raise UserError(f"{path} is not a whole LoRA: each layer needs both of its matrices")
    return parts


def _what_it_is(key: str) -> str:
    if re.search("magnitude_vector|dora_scale", key):
        return f"is a DoRA, whose magnitudes a plain LoRA cannot hold ({key})"
    if re.match("lora_te|text_encoder", key):
        return (
            f"also adapts the text encoder ({key}), which is never adapted here: remove those tensors to use the rest"
        )
    if re.search("hada_|lokr_|oft_", key):
        return f"is a LoHa, LoKr or OFT adapter, which is not a LoRA ({key})"
    if re.search("lora_[AB].*bias|modules_to_save", key):
        return f"holds trained weights beside its LoRA ({key}), which an adapter here cannot hold"
    return f"is not a LoRA for this model: nothing in the model matches its key {key}"


def _stored_config(path: Path) -> dict[str, Any]:
    """peft's config: in the file beside it, or in the header as diffusers, finetrainers or kohya put it there."""
    header = {}
    with suppress(ValueError):  # torch's own format has none
        header = read_metadata(path)
    beside = path.with_name("adapter_config.json")
    text = header.get("lora_adapter_metadata") or header.get("lora_config") or "{}"
    if path.stem == "adapter_model" and beside.is_file():
        text = read_text(beside)
    try:
        config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"the settings stored with {path} are damaged, so its strength is not known") from error
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", header.get("ss_network_alpha", "")):
        config.setdefault("lora_alpha", header["ss_network_alpha"])
    return config


def _alpha_of(module: str, config: Mapping[str, Any], rank: int) -> Any:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return config.get("lora_alpha", rank)


def _unrecorded_alpha(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    has_bare_keys = all(key.startswith("transformer_blocks.") for key in tensors)
    has_rank_128 = all(128 in tensor.shape for tensor in tensors.values())
    if path.name == "adapter_model.safetensors" and has_bare_keys and has_rank_128:
        warn(f"{path} records no alpha. It is laid out as CogKit's, so it is read with CogKit's alpha of 64")
        return {"lora_alpha": 64}
    warn(
        f"{path} records no alpha, so alpha = rank is assumed. If it was trained with another, give alpha / rank as "
        "--lora_scale or --init_lora_scale (0.5 with the defaults of zai-org/CogVideo and CogKit)"
    )
    return {}


def _download(source: str, folder: Path) -> Path:
    url, _, fragment = source.partition("#")
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise UserError(f"{source}: after the # should come sha256= and 64 hex digits")
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.safetensors"
    if not (fragment and path.is_file()):  # without a checksum, the file behind the URL may have changed
        with atomic_file(path) as partial:
            try:
                with urllib.request.urlopen(url, timeout=60) as response, open(partial, "wb") as file:
                    shutil.copyfileobj(response, file)
            except OSError as error:
                raise UserError(f"cannot download {url}: {error}") from error
            with open(partial, "rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if fragment and found != fragment[7:].lower():
                raise UserError(f"{url} has sha256 {found}, not {fragment[7:]}")
    return path
