"""One tensor from a file of any usual kind. No reader here runs code that the file holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from ..system.errors import UserError

TENSOR_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def read_tensor(path: Path) -> Tensor:
    """Raises UserError with the reason when the file cannot be used."""
    if path.suffix.lower() not in TENSOR_SUFFIXES:
        raise UserError(f"is not a tensor file ({', '.join(TENSOR_SUFFIXES)})")
    try:
        found = _load(path)
        values = list(found.values()) if isinstance(found, Mapping) else [found]
        tensors = [torch.as_tensor(value) for value in values]
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # each reader has its own types, and a damaged archive raises almost any
        raise UserError(f"is damaged, or holds something other than numbers ({type(error).__name__})") from error
    if len(tensors) != 1:
        raise UserError(f"holds {len(tensors)} tensors, not one")
    if not tensors[0].isfinite().all():
        raise UserError("holds values that are not finite")
    return tensors[0].detach()


def _load(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        return load_file(path)
    if suffix in (".npy", ".npz"):
        return np.load(path, allow_pickle=False)
    return torch.load(path, map_location="cpu", weights_only=True)
