"""Find and read an adapter's file, in any trainer's format."""

import base64
import hashlib
import json
import math
import re
import shutil
import urllib.parse
import urllib.request
from collections.abc import Iterable, Mapping
from contextlib import suppress
from http.client import HTTPException, InvalidURL
from pathlib import Path
from typing import Any

from torch import Tensor

from ..console import warn
from ..errors import UserError, without_keys
from ..files.text import read_text
from ..files.weights import is_web_page, read_metadata, read_tensors
from ..toolbox import checkpointing

_OTHER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.bin")
_CHANGE_THE_BASE = ("PiSSA", "OLoRA", "CorDA", "LoftQ", "LoRA-GA", "Astra")  # peft's ways to start an adapter
_OTHER_METHODS = (
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "arrow_config",
    "kasa_config",
)


def has_lora_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in checkpointing.LORA_FILES.values())


def find_adapter(source: str, download_dir: Path) -> Path:
    """Find the adapter's file for a path, a folder that holds an export, or a URL that may end in `#sha256=...`."""
    if re.match(r"https?://", source):
        return _download(source, download_dir)
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in (*checkpointing.LORA_FILES.values(), *_OTHER_FILES))):
        if candidate.is_file():
            return candidate
    advice = "give a .safetensors file, or the folder of a run"
    if (path / "transformer").is_dir() or (path / "shards").is_dir():
        advice = (
            "it holds a full fine-tune, which sample.py takes as --transformer (from a checkpoint, after export.py)"
        )
    elif checkpoints := checkpointing.list_checkpoints(path):
        advice = f"that run has not finished, so give one of its checkpoints, such as {checkpoints[-1]}"
    raise UserError(f"there is no adapter at {source}: {advice}")


def read_adapter(path: Path, modules: Iterable[str]) -> checkpointing.Adapter:
    """Read an adapter in any known format, whatever its alpha. `modules` are the names of the model's linear layers."""
    tensors = read_tensors(path)
    parts = _by_module(path, tensors, modules)
    config = _stored_config(path, parts)
    _refuse_other_methods(path, config)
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


def _refuse_other_methods(path: Path, config: Mapping[str, Any]) -> None:
    """Refuse the files that hold two matrices a layer, but do not stand for adding their product to the base."""
    if config.get("use_dora"):
        raise UserError(f"{path} is a DoRA, whose magnitudes a plain LoRA cannot hold")
    start = str(config.get("init_lora_weights")).lower()
    if method := next((name for name in _CHANGE_THE_BASE if start.startswith(name.lower().replace("-", "_"))), None):
        raise UserError(
            f"{path} was trained with {method}, which changes the base's weights too, so it is wrong on the plain "
            "base. Merge it with peft, or have peft convert it to a LoRA (path_initial_model_for_weight_conversion)"
        )
    if other := next((key for key in _OTHER_METHODS if config.get(key)), None):
        raise UserError(f"{path} was trained with peft's {other}, so it is not a plain LoRA")


def adapter_ranks(path: Path, modules: Iterable[str]) -> dict[str, int]:
    """Read which layers an adapter covers, each with its rank."""
    return {module: len(part["down"]) for module, part in _by_module(path, read_tensors(path), modules).items()}


def _by_module(path: Path, tensors: Mapping[str, Tensor], modules: Iterable[str]) -> dict[str, dict[str, Tensor]]:
    """Group the tensors as each module's `down`, `up` and perhaps `alpha`. Any other tensor is refused."""
    names = {}  # each format spells a module's path with dots or with underscores
    for module in filter(None, modules):
        names[module.replace(".", "_")] = names[checkpointing.comfyui_name(f"{module}.")[:-1].replace(".", "_")] = (
            module
        )
    parts: dict[str, dict[str, Tensor]] = {}
    prefixes = set()
    for key, tensor in tensors.items():
        match = re.fullmatch(
            r"(.+)\.(?:lora[._](A|B|down|up)(?:\.\w+)?\.weight|alpha)", re.sub(r"_orig_mod[._]", "", key)
        )
        words = re.split("[._]", match[1]) if match else []
        start = next((index for index in range(len(words)) if "_".join(words[index:]) in names), None)
        if not match or start is None or re.search("text_encoder|lora_te|controlnet", key):
            raise UserError(f"{path} {_what_it_is(key)}")
        prefixes.add("_".join(words[:start]))
        part = parts.setdefault(names["_".join(words[start:])], {})
        role = {"A": "down", "B": "up", None: "alpha"}.get(match[2], match[2])
        if len(prefixes) > 1 or role in part:
            raise UserError(f"{path} holds more than one adapter, or adapts more than one model ({key})")
        part[role] = tensor.float()
    if not parts or any(not {"down", "up"} <= part.keys() for part in parts.values()):
        raise UserError(f"{path} is not a whole LoRA: each layer needs both of its matrices")
    return parts


def _what_it_is(key: str) -> str:
    """Explain why a file with this key cannot be read as a LoRA."""
    if re.search("magnitude_vector|dora_scale", key):
        return f"is a DoRA, whose magnitudes a plain LoRA cannot hold ({key})"
    if re.search("lora_te|text_encoder", key):
        return (
            f"also adapts the text encoder ({key}), which is never adapted here: remove those tensors to use the rest"
        )
    if re.search("hada_|lokr_|oft_", key):
        return f"is a LoHa, LoKr or OFT adapter, which is not a LoRA ({key})"
    if re.search("lora_[AB].*bias|modules_to_save", key):
        return f"holds trained weights beside its LoRA ({key}), which an adapter here cannot hold"
    return f"is not a LoRA for this model: nothing in the model matches its key {key}"


def _stored_config(path: Path, parts: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    """peft's config: in the file beside it, or in the header as diffusers, finetrainers or kohya put it there."""
    header = {}
    with suppress(ValueError):  # torch's own format has none
        header = read_metadata(path)
    beside = path.with_name("adapter_config.json")
    text = header.get("lora_adapter_metadata") or header.get("lora_config") or "{}"
    records_its_own = text != "{}" or "ss_network_alpha" in header or any("alpha" in part for part in parts.values())
    is_renamed = path.stem != "adapter_model" and not records_its_own and beside.is_file()
    if beside.is_file() and (path.stem == "adapter_model" or is_renamed):
        text = read_text(beside)
    try:
        config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"the settings stored with {path} are damaged, so its strength is not known") from error
    if is_renamed and not config.get("rank_pattern") and any(len(p["down"]) != config.get("r") for p in parts.values()):
        return {}  # it is another adapter's
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", header.get("ss_network_alpha", "")):
        config.setdefault("lora_alpha", header["ss_network_alpha"])
    return config


def _alpha_of(module: str, config: Mapping[str, Any], rank: int) -> Any:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return config.get("lora_alpha", rank)


def _unrecorded_alpha(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Choose an alpha for a file that records none, and warn of it."""
    has_bare_keys = all(key.startswith("transformer_blocks.") for key in tensors)
    has_rank_128 = all(128 in tensor.shape for tensor in tensors.values())
    if path.name == "adapter_model.safetensors" and has_bare_keys and has_rank_128:
        warn(f"{path} records no alpha. It is laid out as CogKit's, so it is read with CogKit's alpha of 64")
        return {"lora_alpha": 64}
    usual = "0.5 with the defaults of zai-org/CogVideo and CogKit"
    if has_bare_keys:
        rank = max(min(tensor.shape) for tensor in tensors.values())
        usual = f"1 / rank, here {1 / rank:.6g}, if it comes from CogVideo's SAT trainer, as DimensionX's do"
    warn(
        f"{path} records no alpha, so alpha = rank is assumed. If it was trained with another, give alpha / rank as "
        f"--lora_scale or --init_lora_scale ({usual})"
    )
    return {}


def _download(source: str, folder: Path) -> Path:
    url, _, fragment = source.partition("#")
    shown = without_keys(url)
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise UserError(f"{shown}: after the # should come sha256= and 64 hex digits")
    # With a checksum, a stored config finds the file again without its key. Without one, the file may have changed.
    name = f"{shown}#{fragment}" if fragment else source
    path = folder / f"{hashlib.sha256(name.encode()).hexdigest()}.safetensors"
    if fragment and path.is_file():
        return path
    with checkpointing.atomic_file(path) as partial:
        try:
            _fetch(url, partial)
        except (OSError, ValueError, HTTPException) as error:
            reason = "it is not a valid address" if isinstance(error, ValueError | InvalidURL) else error
            needs_key = getattr(error, "code", None) in (401, 403)
            advice = ". Give the URL with its key, which no stored config keeps" if needs_key else ""
            raise UserError(f"cannot download {shown}: {reason}{advice}") from None
        if is_web_page(partial):
            advice = (
                "replace /blob/ with /resolve/ for the Hub, or with /raw/" if "/blob/" in url else "link to the file"
            )
            raise UserError(f"{shown} is a web page, and not an adapter's file: {advice}")
        with open(partial, "rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if fragment and checksum != fragment[7:].lower():
            raise UserError(f"{shown} has sha256 {checksum}, not {fragment[7:]}")
    return path


def _fetch(url: str, target: Path) -> None:
    parts = urllib.parse.urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if login:
        secret = base64.b64encode(urllib.parse.unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    with urllib.request.urlopen(request, timeout=60) as response, open(target, "wb") as file:
        shutil.copyfileobj(response, file)
        if response.length:  # what the server had promised, and did not send
            raise ConnectionError("the connection was dropped, so try again")
