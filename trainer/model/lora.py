"""LoRA: add an adapter to the transformer, and read other trainers' files."""

import hashlib
import json
import math
import re
import shutil
import urllib.request
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..console import warn
from ..errors import UserError, suggest
from ..fast_paths import find_layer_edit, own_forward, random_tensor, replace_forward, verify
from ..text import read_text
from ..toolbox import LORA_FILES, Adapter, atomic_file, comfyui_name, keyed_generator, list_checkpoints
from ..weights import read_metadata, read_tensors
from .cogvideox import added_modules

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
DEFAULT_TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
BLOCK_TARGETS = (*DEFAULT_TARGETS, "ff.net.0.proj", "ff.net.2")


def add_lora(
    model: Any, rank: int, alpha: float, targets: Sequence[str] = DEFAULT_TARGETS, name: str = "default"
) -> None:
    """Freeze the model and add an adapter. Its values come from `initial_lora`, since the model may have none yet.

    What the script has already added or unfrozen stays trainable. An adapter of another `name` is active only inside
    `use_adapter`, and is exported among the extra weights.
    """
    from peft import LoraConfig

    paths = list(target_layers(model, targets))
    chosen = [p for p in model.parameters() if p.requires_grad]
    if len(chosen) == len(list(model.parameters())):  # a new model, in which nothing has been chosen
        chosen = [p for module in added_modules(model).values() for p in module.parameters()]
    model.requires_grad_(False)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):  # peft warns of a second adapter
        model.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=paths, init_lora_weights=False), name)
    for layer in _adapted_layers(model):
        layer._active_adapter = ["default"]
    for layer in map(model.get_submodule, paths):
        for linear in (layer.lora_A[name], layer.lora_B[name]):
            linear.weight = nn.Parameter(torch.zeros_like(linear.weight, dtype=torch.float32))
        replace_forward(layer, _forward)
        layer.find_edit = verify(layer, _fast_forward, _examples, {"base_layer": layer.out_features})
    for p in chosen:
        p.requires_grad_(True)


def target_layers(model: nn.Module, targets: Sequence[str]) -> dict[str, nn.Linear]:
    """The linear layers whose names end in one of `targets`. A target that matches none is an error."""
    added = tuple(f"{name}." for name in added_modules(model))
    modules = {name: getattr(module, "base_layer", module) for name, module in model.named_modules()}
    linears = {name: module for name, module in modules.items() if isinstance(module, nn.Linear)}
    linears = {name: layer for name, layer in linears.items() if not re.search(r"\.(base_layer|lora_)", name)}
    linears = {name: layer for name, layer in linears.items() if not name.startswith(added)} or linears
    found = set()
    for target in targets:
        matches = {name for name in linears if f".{name}".endswith(f".{target}")}
        if not matches:
            known = sorted({name.split(".", 2)[2] if "blocks" in name else name for name in linears})
            raise UserError(
                f"--target_modules {target} matches no linear layer{suggest(target, known)}. "
                f"Give one of these, or its ending: {' '.join(known)}"
            )
        found |= matches
    return {name: layer for name, layer in linears.items() if name in found}


def _forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Run an adapted layer by the fast path if that gives peft's result. A compiled block has checked that already."""
    is_plain = not (args or kwargs) and len(layer.active_adapters) == 1 and layer.active_adapters[0] in layer.lora_A
    if is_plain and (torch.compiler.is_compiling() or not find_adapter_edit(layer)):
        return _fast_forward(layer, x)
    return own_forward(layer, x, *args, **kwargs)


def find_adapter_edit(layer: Any) -> str | None:
    """Say why an adapted layer must run peft's own forward pass, or return None."""
    return layer.find_edit(layer) or find_layer_edit(layer.base_layer, "base_layer")


def _fast_forward(layer: Any, x: Tensor) -> Tensor:
    """Compute peft's result in fewer passes: cast the small weights, not the activations, and add inside the matmul."""
    name = layer.active_adapters[0]
    down, up = layer.lora_A[name].weight.to(x.dtype), layer.lora_B[name].weight.to(x.dtype)
    rows = x.flatten(0, -2)
    out = layer.base_layer(rows)
    low = rows @ down.T
    return out.addmm_(low, up.T.to(low.dtype), alpha=layer.scaling[name]).unflatten(0, x.shape[:-1])


def _examples(twin: Any) -> Iterator[tuple[Tensor]]:
    for name in twin.lora_A:
        twin._active_adapter = [name]
        yield (random_tensor(2, 3, twin.in_features).requires_grad_(),)


def initial_lora(
    params: Mapping[str, Tensor], seed: int, scale: float = 1.0, start: Adapter | None = None
) -> dict[str, Tensor]:
    """Return the adapter's starting values by name: random A and zero B, or those with the effect of `start`.

    They depend only on the seed and the names, so every script and rank starts alike. `scale` is alpha / rank.
    """
    values = {}
    for name, p in params.items():
        module, _, rest = name.partition(".lora_")
        if not rest.startswith(("A.", "B.")):
            continue  # any other trainable weight keeps the value that it has
        if rest.startswith("A"):
            bound = p.shape[1] ** -0.5
            values[name] = torch.empty(p.shape).uniform_(-bound, bound, generator=keyed_generator(seed, name))
        else:
            values[name] = torch.zeros(p.shape)
        if start and module in start and rest.endswith(".default.weight"):
            down, up = start[module]
            if rest.startswith("A"):
                is_used = down.any(dim=1) | up.any(dim=0)  # a rank that is zero in both would never learn
                values[name][: len(down)][is_used] = down[is_used].float()
            else:
                values[name][:, : len(down)] = up / scale
    return values


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    """Run as the base model inside a `with` block."""
    return _switched(model, "_disable_adapters", True)


def use_adapter(model: nn.Module, name: str) -> AbstractContextManager[None]:
    """Run with the adapter of this name, in place of the default one, inside a `with` block.

    A step updates only the adapters that its loss depends on. The others, and their optimizer state, stay as they are.
    """
    if name not in adapter_names(model):
        raise UserError(f"the model has no adapter named {name!r}, only {', '.join(adapter_names(model)) or 'none'}")
    return _switched(model, "_active_adapter", [name])


def adapter_names(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(name for layer in _adapted_layers(model) for name in layer.lora_A))


def is_of_another_adapter(name: str) -> bool:
    """Whether a parameter belongs to a named adapter, such as a critic. Stock sampling uses only the default one."""
    return bool(re.search(r"\.lora_[AB]\.(?!default\.)", name))


@contextmanager
def _switched(model: nn.Module, switch: str, value: Any) -> Iterator[None]:
    """Set one of peft's switches directly. Its own methods would also freeze adapters, in the middle of a step."""
    before = {layer: getattr(layer, switch) for layer in _adapted_layers(model)}
    try:
        for layer in before:
            setattr(layer, switch, value)
        yield
    finally:
        for layer, earlier in before.items():
            setattr(layer, switch, earlier)


def _adapted_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if hasattr(layer, "lora_A")]


def check_adapter(adapter: Adapter, layers: Mapping[str, nn.Linear], rank: int | None = None) -> None:
    """Refuse an adapter of which any part would be dropped or would not fit."""
    for name, (down, up) in adapter.items():
        if name not in layers:
            raise UserError(f"the adapter covers {name}, which is not in this model or not in --target_modules")
        if (len(up), down.shape[1]) != (layers[name].out_features, layers[name].in_features):
            raise UserError(f"the adapter's {name} has another width than this model's: it is for another base model")
    highest = max(len(down) for down, _ in adapter.values())  # layers of a lower rank are filled up
    if rank is not None and highest != rank:
        raise UserError(f"the adapter has rank {highest}, not {rank}: pass --rank {highest}")


def has_lora_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in LORA_FILES.values())


def find_adapter(source: str, download_dir: Path) -> Path:
    """Find the adapter's file for a path, a folder that holds an export, or a URL that may end in `#sha256=...`."""
    if re.match(r"https?://", source):
        return _download(source, download_dir)
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in (*LORA_FILES.values(), *_OTHER_FILES))):
        if candidate.is_file():
            return candidate
    advice = "give a .safetensors file, or the folder of a run"
    if (path / "transformer").is_dir() or (path / "shards").is_dir():
        advice = (
            "it holds a full fine-tune, which sample.py takes as --transformer (from a checkpoint, after export.py)"
        )
    elif checkpoints := list_checkpoints(path):
        advice = f"that run has not finished, so give one of its checkpoints, such as {checkpoints[-1]}"
    raise UserError(f"there is no adapter at {source}: {advice}")


def read_adapter(path: Path, modules: Iterable[str]) -> Adapter:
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
        names[module.replace(".", "_")] = names[comfyui_name(f"{module}.")[:-1].replace(".", "_")] = module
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
    if fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
        raise UserError(f"{source}: after the # should come sha256= and 64 hex digits")
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.safetensors"
    if not (fragment and path.is_file()):  # without a checksum, the file behind the URL may have changed
        with atomic_file(path) as partial:
            try:
                with urllib.request.urlopen(url, timeout=60) as response, open(partial, "wb") as file:
                    shutil.copyfileobj(response, file)
                    if response.length:  # what the server had promised, and did not send
                        raise ConnectionError("the connection was dropped, so try again")
            except OSError as error:
                raise UserError(f"cannot download {url}: {error}") from error
            with open(partial, "rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if fragment and found != fragment[7:].lower():
                raise UserError(f"{url} has sha256 {found}, not {fragment[7:]}")
    return path
