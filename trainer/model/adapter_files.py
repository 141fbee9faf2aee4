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
from ..errors import UserError, without_secrets
from ..files.text import read_text
from ..files.weights import is_web_page, read_metadata, read_tensors
from ..toolbox import checkpointing

# What peft and older versions of diffusers call an adapter's file.
_OTHER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "pytorch_lora_weights.bin")
# peft's ways to start an adapter that change the base's weights too.
_INITS_THAT_CHANGE_THE_BASE = ("PiSSA", "OLoRA", "CorDA", "LoftQ", "LoRA-GA", "Astra")
# Keys of peft's config that make an adapter something other than a plain LoRA.
_OTHER_METHODS = (
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "arrow_config",
    "kasa_config",
)
# A tensor's key is a layer's path, followed by .lora_A.weight, .lora_A.default.weight, .lora_down.weight, .alpha, ...
_LORA_KEY = re.compile(r"(?P<layer>.+)\.(?:lora[._](?P<matrix>A|B|down|up)(?:\.\w+)?\.weight|alpha)")
_ROLES = {"A": "down", "down": "down", "B": "up", "up": "up", None: "alpha"}  # by the key's `matrix`


def has_lora_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in checkpointing.LORA_FILES.values())


def find_adapter(source: str, download_dir: Path) -> Path:
    """Find the adapter's file for a path, a folder that holds an export, or a URL that may end in `#sha256=...`."""
    if re.match(r"https?://", source):
        return _download(source, download_dir)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    for name in (*checkpointing.LORA_FILES.values(), *_OTHER_FILES):
        if (path / name).is_file():
            return path / name

    if (path / "transformer").is_dir() or (path / "shards").is_dir():
        advice = (
            "it holds a full fine-tune, which sample.py takes as --transformer (from a checkpoint, after export.py)"
        )
    elif checkpoints := checkpointing.list_checkpoints(path):
        advice = f"that run has not finished, so give one of its checkpoints, such as {checkpoints[-1]}"
    else:
        advice = "give a .safetensors file, or the folder of a run"
    raise UserError(f"there is no adapter at {source}: {advice}")


def read_adapter(path: Path, modules: Iterable[str]) -> checkpointing.Adapter:
    """Read an adapter in any known format, and fold its alpha into its `up` matrices.

    `modules` are the names of the model's linear layers.
    """
    tensors = read_tensors(path)
    layers = _group_by_module(path, tensors, modules)
    config = _stored_config(path, layers)
    _refuse_other_methods(path, config)
    if "lora_alpha" not in config and not _has_alpha_tensors(layers):
        config = config | _unrecorded_alpha(path, tensors)

    adapter = {}
    for module, layer in layers.items():
        down = layer["down"]  # (rank, in_features)
        up = layer["up"]  # (out_features, rank)
        if down.ndim != 2 or up.ndim != 2 or len(down) == 0 or len(down) != up.shape[1]:
            raise UserError(f"{path} is not a whole LoRA: the two matrices of {module} do not fit each other")
        rank = len(down)
        try:
            alpha = float(layer.get("alpha", _configured_alpha(module, config, rank)))
        except (TypeError, ValueError, RuntimeError, AttributeError, OverflowError, re.error):
            alpha = math.nan
        if math.isnan(alpha) or abs(alpha) >= 1e30:
            raise UserError(f"{path} gives {module} an alpha that is not a number")
        divisor = rank**0.5 if config.get("use_rslora") else rank
        adapter[module] = (down, up * alpha / divisor)
    return adapter


def _has_alpha_tensors(layers: Mapping[str, Mapping[str, Tensor]]) -> bool:
    return any("alpha" in layer for layer in layers.values())


def _refuse_other_methods(path: Path, config: Mapping[str, Any]) -> None:
    """Refuse a file that holds two matrices for each layer, but means more than adding their product to the base."""
    if config.get("use_dora"):
        raise UserError(f"{path} is a DoRA, whose magnitudes a plain LoRA cannot hold")
    init = str(config.get("init_lora_weights")).lower()
    for method in _INITS_THAT_CHANGE_THE_BASE:
        if init.startswith(method.lower().replace("-", "_")):
            raise UserError(
                f"{path} was trained with {method}, which changes the base's weights too, so it is wrong on the plain "
                "base. Merge it with peft, or have peft convert it to a LoRA (path_initial_model_for_weight_conversion)"
            )
    for key in _OTHER_METHODS:
        if config.get(key):
            raise UserError(f"{path} was trained with peft's {key}, so it is not a plain LoRA")


def adapter_ranks(path: Path, modules: Iterable[str]) -> dict[str, int]:
    """Read which layers an adapter covers, each with its rank."""
    layers = _group_by_module(path, read_tensors(path), modules)
    return {module: len(layer["down"]) for module, layer in layers.items()}


def _group_by_module(path: Path, tensors: Mapping[str, Tensor], modules: Iterable[str]) -> dict[str, dict[str, Tensor]]:
    """Group the tensors as each module's `down`, `up` and perhaps `alpha`. Any other tensor is refused."""
    spellings = _spellings(modules)
    layers: dict[str, dict[str, Tensor]] = {}
    prefixes = set()
    for key, tensor in tensors.items():
        parsed = _parse_key(key, spellings)
        if parsed is None:
            raise UserError(f"{path} {_why_not_a_lora(key)}")
        prefix, module, role = parsed
        prefixes.add(prefix)
        layer = layers.setdefault(module, {})
        if len(prefixes) > 1 or role in layer:
            raise UserError(f"{path} holds more than one adapter, or adapts more than one model ({key})")
        layer[role] = tensor.float()
    if not layers or not all("down" in layer and "up" in layer for layer in layers.values()):
        raise UserError(f"{path} is not a whole LoRA: each layer needs both of its matrices")
    return layers


def _spellings(modules: Iterable[str]) -> dict[str, str]:
    """Map each module's name in diffusers and in ComfyUI to the module.

    Formats spell a path with dots or with underscores, so all names are compared with underscores.
    """
    spellings = {}
    for module in modules:
        if module:  # the model itself has the empty name
            in_comfyui = checkpointing.comfyui_name(f"{module}.").removesuffix(".")
            spellings[module.replace(".", "_")] = module
            spellings[in_comfyui.replace(".", "_")] = module
    return spellings


def _parse_key(key: str, spellings: Mapping[str, str]) -> tuple[str, str, str] | None:
    """Split a tensor's key into its format's prefix, its module and its role. Return None if no module matches."""
    match = _LORA_KEY.fullmatch(re.sub(r"_orig_mod[._]", "", key))  # torch.compile adds _orig_mod
    if not match or re.search("text_encoder|lora_te|controlnet", key):
        return None
    # Drop words from the front, such as "transformer" or "lora_unet", until the rest names a module.
    words = re.split("[._]", match["layer"])
    for start in range(len(words)):
        spelling = "_".join(words[start:])
        if spelling in spellings:
            prefix = "_".join(words[:start])
            return prefix, spellings[spelling], _ROLES[match["matrix"]]
    return None


def _why_not_a_lora(key: str) -> str:
    """Explain why a file with this key cannot be read as a LoRA. The text follows the file's name."""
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


def _stored_config(path: Path, layers: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Any]:
    """Read peft's config: from the file beside the adapter, or from a header of diffusers, finetrainers or kohya."""
    header = {}
    with suppress(ValueError):  # torch's own format has no header
        header = read_metadata(path)
    text = header.get("lora_adapter_metadata") or header.get("lora_config") or "{}"

    # peft writes adapter_config.json beside adapter_model.*. A file of another name that records no settings may be
    # such a file, renamed.
    config_file = path.with_name("adapter_config.json")
    has_pefts_name = path.stem == "adapter_model"
    records_settings = text != "{}" or "ss_network_alpha" in header or _has_alpha_tensors(layers)
    may_be_renamed = not has_pefts_name and not records_settings and config_file.is_file()
    if may_be_renamed or (has_pefts_name and config_file.is_file()):
        text = read_text(config_file)
    try:
        config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"the settings stored with {path} are damaged, so its strength is not known") from error

    if may_be_renamed and not config.get("rank_pattern"):
        has_other_rank = any(len(layer["down"]) != config.get("r") for layer in layers.values())
        if has_other_rank:
            return {}  # the config is another adapter's
    kohya_alpha = header.get("ss_network_alpha", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", kohya_alpha):
        config.setdefault("lora_alpha", kohya_alpha)
    return config


def _configured_alpha(module: str, config: Mapping[str, Any], rank: int) -> Any:
    """Look up a module's alpha in peft's config. The config comes from the file, so the result may be anything."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return config.get("lora_alpha", rank)


def _unrecorded_alpha(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, float]:
    """Guess the alpha of a file that records none, and warn of the guess. Return it as an addition to the config."""
    has_bare_keys = all(key.startswith("transformer_blocks.") for key in tensors)
    has_rank_128 = all(128 in tensor.shape for tensor in tensors.values())
    if path.name == "adapter_model.safetensors" and has_bare_keys and has_rank_128:
        warn(f"{path} records no alpha. It is laid out as CogKit's, so it is read with CogKit's alpha of 64")
        return {"lora_alpha": 64}
    likely_scale = "0.5 with the defaults of zai-org/CogVideo and CogKit"
    if has_bare_keys:
        rank = max(min(tensor.shape) for tensor in tensors.values())
        likely_scale = f"1 / rank, here {1 / rank:.6g}, if it comes from CogVideo's SAT trainer, as DimensionX's do"
    warn(
        f"{path} records no alpha, so alpha = rank is assumed. If it was trained with another, give alpha / rank as "
        f"--lora_scale or --init_lora_scale ({likely_scale})"
    )
    return {}


def _download(source: str, folder: Path) -> Path:
    """Download an adapter into `folder`, and return its file. A URL with a checksum is downloaded only once."""
    url, _, fragment = source.partition("#")
    shown = without_secrets(url)
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise UserError(f"{shown}: after the # should come sha256= and 64 hex digits")
    expected = fragment.removeprefix("sha256=")

    # With a checksum, the file's name leaves out the URL's key, so that a stored config finds the file again.
    # Without a checksum, the file may have changed, so it is downloaded again.
    name = f"{shown}#{fragment}" if expected else source
    path = folder / f"{hashlib.sha256(name.encode()).hexdigest()}.safetensors"
    if expected and path.is_file():
        return path

    with checkpointing.atomic_file(path) as partial:
        try:
            _fetch(url, partial)
        except (OSError, ValueError, HTTPException) as error:
            raise UserError(f"cannot download {shown}: {_why_it_failed(error)}") from None
        if is_web_page(partial):
            if "/blob/" in url:
                advice = "replace /blob/ with /resolve/ for the Hub, or with /raw/"
            else:
                advice = "link to the file"
            raise UserError(f"{shown} is a web page, and not an adapter's file: {advice}")
        with open(partial, "rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if expected and checksum != expected.lower():
            raise UserError(f"{shown} has sha256 {checksum}, not {expected}")
    return path


def _why_it_failed(error: Exception) -> str:
    if isinstance(error, ValueError | InvalidURL):
        return "it is not a valid address"
    if getattr(error, "code", None) in (401, 403):
        return f"{error}. Give the URL with its key, which no stored config keeps"
    return str(error)


def _fetch(url: str, target: Path) -> None:
    """Save a URL's content as `target`. A `user:password@` in the URL is sent as basic auth, but not to a redirect."""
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
