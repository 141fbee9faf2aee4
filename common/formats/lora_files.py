"""Adapter files in four formats, each of which gives the trained effect when loaded at strength 1."""

import hashlib
import json
import re
import shutil
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..checkpointing import atomic_file
from ..system.errors import UserError, user_input
from .weights import read_metadata

# Module name to (down, up), with alpha / rank folded into `up`: the layer gains up @ down. Loaders differ in whether
# they honour an alpha, so every file says alpha = rank and none of them can get the strength wrong.
Adapter = dict[str, tuple[Tensor, Tensor]]

LORA_FILES = {
    "diffusers": "pytorch_lora_weights.safetensors",
    "peft": "peft/adapter_model.safetensors",
    "kohya": "kohya.safetensors",
    "comfyui": "comfyui.safetensors",
}
_COMFYUI = {
    "attn1.to_q": "q",
    "attn1.to_k": "k",
    "attn1.to_v": "v",
    "attn1.to_out.0": "attn_out",
    "ff.net.0.proj": "ff_proj",
    "ff.net.2": "ff_out",
}


def module_key(module: str, lora_format: str) -> str:
    """What a format calls a module."""
    if lora_format == "kohya":
        return "lora_unet_" + module.replace(".", "_")
    if lora_format != "comfyui":
        return ("transformer." if lora_format == "diffusers" else "base_model.model.") + module
    match = re.fullmatch(r"transformer_blocks\.(\d+)\.(.+)", module)
    if not match or match[2] not in _COMFYUI:
        raise UserError(f"the comfyui format has no name for {module}: it covers {', '.join(_COMFYUI)}")
    return f"diffusion_model.blocks.{match[1]}.{_COMFYUI[match[2]]}"


def write_adapter(
    folder: Path,
    adapter: Adapter,
    formats: Iterable[str] = ("diffusers",),
    dtype: torch.dtype = torch.float32,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Write one file per format into `folder`. `notes` go into each file's header."""
    rank = len(next(iter(adapter.values()))[0])
    config = {"r": rank, "lora_alpha": rank, "target_modules": sorted(adapter)}
    for lora_format in formats:
        tensors, header = {}, {"format": "pt", **(notes or {})}
        for module, pair in adapter.items():
            key = module_key(module, lora_format)
            for side, tensor in zip(("down", "up") if lora_format == "kohya" else "AB", pair):
                tensors[f"{key}.lora_{side}.weight"] = tensor.to(dtype).contiguous()
            if lora_format in ("kohya", "comfyui"):
                tensors[f"{key}.alpha"] = torch.tensor(float(rank))
        if lora_format == "diffusers":
            header["lora_adapter_metadata"] = json.dumps({f"transformer.{k}": v for k, v in config.items()})
        with atomic_file(folder / LORA_FILES[lora_format]) as partial:
            save_file(tensors, partial, header)
        if lora_format == "peft":
            with atomic_file(folder / "peft/adapter_config.json") as partial:
                partial.write_text(json.dumps({"peft_type": "LORA"} | config, indent=2))


def has_lora_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in LORA_FILES.values())


def find_adapter(source: str, download_dir: Path) -> Path:
    """The file behind a path, a folder that holds an export, or a URL that may end in `#sha256=...`."""
    if re.match(r"https?://", source):
        return _download(source, download_dir)
    path = Path(source).expanduser()
    for candidate in (path, *(path / name for name in (*LORA_FILES.values(), "adapter_model.safetensors"))):
        if candidate.is_file():
            return candidate
    raise UserError(f"there is no adapter at {source}: give a .safetensors file, or the folder of a run")


def read_adapter(path: Path, modules: Iterable[str]) -> Adapter:
    """Read any of the four formats, whatever its alpha. `modules` are the names of the model's linear layers."""
    with user_input():
        config = _stored_config(path)
    if config.get("use_dora") or config.get("alpha_pattern"):
        raise UserError(f"{path} uses DoRA or an alpha per layer, which cannot be read")
    names: dict[str, str] = {}
    for module in modules:
        keys = [module, f"diffusion_model.{module}", *(module_key(module, f) for f in ("diffusers", "peft", "kohya"))]
        if module.endswith(tuple(_COMFYUI)):
            keys.append(module_key(module, "comfyui"))
        names |= dict.fromkeys(keys, module)

    parts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in load_file(path).items():
        match = re.fullmatch(r"(.+)\.(?:lora_(A|B|down|up)(?:\.default)?\.weight|alpha)", key)
        if not match or match[1] not in names:
            raise UserError(f"{path} is not a LoRA for this model: nothing in it matches the key {key}")
        role = {"A": "down", "B": "up", None: "alpha"}.get(match[2], match[2])
        parts.setdefault(names[match[1]], {})[role] = tensor.float()
    if not parts or any(not {"down", "up"} <= part.keys() for part in parts.values()):
        raise UserError(f"{path} is not a whole LoRA: each layer needs both of its matrices")
    adapter = {}
    for module, part in parts.items():
        rank = len(part["down"])
        alpha = float(part.get("alpha", config.get("lora_alpha", rank)))
        adapter[module] = (part["down"], part["up"] * alpha / (rank**0.5 if config.get("use_rslora") else rank))
    return adapter


def _stored_config(path: Path) -> dict[str, Any]:
    header = read_metadata(path)
    beside = path.with_name("adapter_config.json")
    if path.name == "adapter_model.safetensors" and beside.is_file():
        return json.loads(beside.read_text(encoding="utf-8"))
    config = json.loads(header.get("lora_adapter_metadata", "{}"))
    return {key.removeprefix("transformer."): value for key, value in config.items()}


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
