"""Adapter files in four formats, each of which gives the trained effect when loaded at strength 1."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpointing import atomic_file
from ..system.errors import UserError
from .weights import save_tensors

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


def with_one_rank(adapter: Adapter) -> Adapter:
    """The same effect with every layer padded to the highest rank, since loaders assume that there is one."""
    rank = max(len(down) for down, _ in adapter.values())
    return {
        module: (F.pad(down, (0, 0, 0, rank - len(down))), F.pad(up, (0, rank - len(down))))
        for module, (down, up) in adapter.items()
    }


def write_adapter(
    folder: Path,
    adapter: Adapter,
    formats: Iterable[str] = ("diffusers",),
    dtype: torch.dtype = torch.float32,
    notes: Mapping[str, str] | None = None,
) -> None:
    """Write one file per format into `folder`. `notes` go into each file's header."""
    adapter = with_one_rank(adapter)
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
            save_tensors(tensors, partial, header)
        if lora_format == "peft":
            with atomic_file(folder / "peft/adapter_config.json") as partial:
                partial.write_text(json.dumps({"peft_type": "LORA"} | config, indent=2))


def has_lora_file(folder: Path) -> bool:
    return any((folder / name).is_file() for name in LORA_FILES.values())
