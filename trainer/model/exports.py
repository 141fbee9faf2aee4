"""Turn trained weights into loadable files, and read what those files hold.

A full fine-tune becomes `transformer/`, and an adapter its usual files. Whatever else was trained goes to
`extra_weights.safetensors` beside them, by parameter name.
"""

import json
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..console import say_once, warn, warn_once
from ..distributed import rank
from ..errors import UserError, first_few, user_input
from ..files.run_files import EXTRA_FILE
from ..files.weights import read_metadata, read_tensors
from ..library_types import Transformer
from ..toolbox import checkpointing
from .cogvideox import Base, is_trainable, stock_name
from .loading import stored_weights
from .lora import is_of_another_adapter

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
_MOST_ROUNDING = 0.1  # of the change to the base, beyond which a whole transformer is written in fp32
_PROBED_MATRICES, PROBED_ROWS = 16, 32  # on which that is measured


class LazyTensor(NamedTuple):
    """A tensor that is read only when its turn comes."""

    shape: torch.Size
    full_tensor: Callable[[], Tensor]  # named as FSDP2's, so that `whole_tensor` takes both


@dataclass(frozen=True)
class ExportLayout:
    """What an export needs to know of the model beside its trained weights. Checkpoints record it."""

    adapter: dict[str, float]  # the layers whose adapter a stock loader takes, each with its alpha / rank
    config: dict[str, Any] | None  # of a full fine-tune, which is written whole


def describe_model(model: Transformer, base: Base, may_be_whole: bool) -> ExportLayout:
    """Work out how to export a live model. Only the FSDP script's models `may_be_whole`, as a `transformer/`."""
    stock = stock_shapes(base.transformer)
    adapter, is_adapted = {}, False
    for name, layer in model.named_modules():
        if "default" in getattr(layer, "lora_A", ()):
            is_adapted = True
            fits_base = stock.get(f"{name}.weight") == (layer.out_features, layer.in_features)
            if fits_base and is_trainable(layer.lora_A) and is_trainable(layer.lora_B):
                adapter[name] = layer.scaling["default"]
    trains_base = any(name in stock for name in checkpointing.named_trainable(model))
    if not may_be_whole or is_adapted or not trains_base:
        return ExportLayout(adapter, None)
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    config = fitted_config({key: model.config.get(key, value) for key, value in base.transformer.items()}, shapes)
    config["num_layers"] = len(model.transformer_blocks)
    is_loadable = all(shapes.get(name) == shape for name, shape in stock_shapes(config).items())
    return ExportLayout(adapter, config if is_loadable else None)


def export_record(model: Transformer, base: Base, may_be_whole: bool) -> dict[str, Any]:
    """Collect what a checkpoint must say for export.py to export it. Every rank calls it."""
    layout, changed = describe_model(model, base, may_be_whole), []
    stored = stored_weights(base) if layout.config else {}
    for name, p in model.named_parameters():
        if not p.requires_grad and name in stored:
            changed += [] if torch.equal(stored.pop(name).to(p.dtype), checkpointing.whole_tensor(p)) else [name]
    return {"layout": asdict(layout), "changed_frozen": changed}


def recorded_layout(
    notes: Mapping[str, Any], base_config: Mapping[str, Any] | None, shapes: Mapping[str, torch.Size]
) -> ExportLayout:
    """The layout in a checkpoint's notes. One of the first release has none, and is taken at its flags and shapes."""
    if "layout" in notes:
        return ExportLayout(**notes["layout"])
    settings = notes["settings"]
    if not settings["rank"]:
        return ExportLayout({}, fitted_config(base_config, shapes) if base_config else None)
    layers = [name.removesuffix(_DOWN) for name in shapes if name.endswith(_DOWN)]
    whole = [name for name in layers if name + _UP in shapes]
    return ExportLayout({name: settings["lora_alpha"] / shapes[name + _DOWN][0] for name in whole}, None)


def fitted_config(config: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> dict[str, Any]:
    """Update `config` to the input and output channels that these tensors have, since a script may widen them."""
    fitted = dict(config)
    patch = config["patch_size"] ** 2 * (config["patch_size_t"] or 1)
    if shape := shapes.get("patch_embed.proj.weight"):
        fitted["in_channels"] = shape[1:].numel() // patch  # type: ignore[attr-defined]
    if shape := shapes.get("proj_out.weight"):
        fitted["out_channels"] = shape[0] // patch
    return fitted


def stock_shapes(config: Mapping[str, Any]) -> dict[str, torch.Size]:
    """The tensors that diffusers' transformer stores with this config."""
    return _stock_shapes(json.dumps(dict(config)))


@lru_cache(maxsize=8)
def _stock_shapes(config: str) -> dict[str, torch.Size]:
    from diffusers import CogVideoXTransformer3DModel

    with torch.device("meta"):
        model = CogVideoXTransformer3DModel(**json.loads(config))
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def checkpoint_weights(checkpoint: Path, sharded: bool, part: str) -> dict[str, Any]:
    """A checkpoint's `weights` or `ema`, for one process."""
    if not sharded:
        return checkpointing.read_plain_state(checkpoint)[part]
    import torch.distributed.checkpoint as dcp

    def read(key: str, size: torch.Size) -> Tensor:
        state = {key: torch.empty(size)}
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load(state, storage_reader=checkpointing.shard_reader(checkpoint), no_dist=True)
        return state[key]

    entries = checkpointing.shard_reader(checkpoint).read_metadata().state_dict_metadata
    sizes = {key: entry.size for key, entry in entries.items() if key.startswith(f"{part}.")}
    return {key.removeprefix(f"{part}."): LazyTensor(size, partial(read, key, size)) for key, size in sizes.items()}


def write_exports(
    folder: Path,
    trained: Mapping[str, Any],
    layout: ExportLayout,
    base: Base | None,
    formats: Sequence[str] = ("diffusers",),
    dtype: torch.dtype | None = None,
    notes: Mapping[str, str] | None = None,
    frozen: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write the trained weights, and return the paths as `exports_in` lists them.

    Every rank calls it, and rank 0 writes. A full fine-tune also needs `base` and the live model's `frozen` tensors.
    """
    rest = dict(trained)
    pairs = {name: (rest.pop(name + _DOWN), rest.pop(name + _UP)) for name in layout.adapter}
    whole = {name: rest.pop(name) for name in stock_shapes(layout.config) if name in rest} if layout.config else {}
    if layout.config and base:
        _write_transformer(folder / "transformer", whole, frozen or {}, layout.config, base, dtype, notes)

    dtype = dtype or torch.float32
    adapter = {
        name: (checkpointing.whole_tensor(down), checkpointing.whole_tensor(up) * layout.adapter[name])
        for name, (down, up) in pairs.items()
    }
    extra = {stock_name(name): checkpointing.whole_tensor(weight).to(dtype) for name, weight in rest.items()}
    if extra and rank() == 0:
        checkpointing.save_tensors(extra, folder / EXTRA_FILE, notes)
    if adapter and rank() == 0:  # the file that `export_header` reads comes last, so its step holds for all the others
        checkpointing.write_adapter(
            folder, adapter, sorted(formats, key=lambda name: name == "diffusers"), dtype, notes
        )
    written = [checkpointing.LORA_FILES[name].split("/")[0] for name in formats] if adapter else []
    written += [name for name, content in (("transformer", layout.config), (EXTRA_FILE, extra)) if content]
    return [folder / name for name in written]


def _write_transformer(
    folder: Path,
    trained: Mapping[str, Any],
    frozen: Mapping[str, Any],
    config: Mapping[str, Any],
    base: Base,
    dtype: torch.dtype | None,
    notes: Mapping[str, str] | None,
) -> None:
    stored = stored_weights(base)

    def untrained(name: str) -> Tensor:
        original = stored.pop(name, None)  # so that its pages are let go
        live = checkpointing.whole_tensor(frozen.get(name, original))
        # If it is unchanged, export it as stored, and not as rounded to the compute type.
        return original if original is not None and torch.equal(original.to(live.dtype), live) else live

    weights = {name: LazyTensor(shape, partial(untrained, name)) for name, shape in stock_shapes(config).items()}
    # Gathering is slow, so a few matrices from all depths stand for the rest.
    matrices = [name for name, tensor in stored.items() if name in trained and tensor.ndim > 1]
    matrices = [name for name in sorted(matrices) if stored[name].shape == trained[name].shape]
    probed = matrices[:: max(1, len(matrices) // _PROBED_MATRICES)]
    rows = [
        (stored[name][:PROBED_ROWS], checkpointing.whole_tensor(trained[name])[:PROBED_ROWS].clone()) for name in probed
    ]
    dtype = export_dtype(base, dtype, rows)
    stored = {name: tensor for name, tensor in stored.items() if name not in trained}
    with checkpointing.atomic_folder(folder, all_ranks=True) as unfinished:
        checkpointing.write_weights(unfinished, weights | dict(trained), config, dtype, notes)


def export_dtype(base: Base, asked: torch.dtype | None, rows: Sequence[tuple[Tensor, Tensor]]) -> torch.dtype:
    """Choose the type of a whole transformer: the base's own, unless too much of the change would round away in it.

    `rows` holds parts of some weights, as the base has them and as they are now.
    """
    stored = stored_weights(base)["proj_out.weight"].dtype
    dtype = asked or (stored if stored.itemsize > 1 else base.native_dtype)
    change = math.hypot(*((now.float() - before.float()).norm() for before, now in rows))
    rounding = math.hypot(*((now.to(dtype).float() - now.float()).norm() for _, now in rows))
    if not change or rounding <= _MOST_ROUNDING * change:
        return dtype
    finding = f"in {dtype}, rounding is {rounding / change:.0%} as large as what these weights change in the base"
    if asked:
        warn_once(f"{finding}: --save_dtype fp32 keeps it all")
        return dtype
    say_once(f"{finding}, so they are written in fp32. A program that loads them in {dtype} rounds them again")
    return torch.float32


def check_base(
    base: Base, config: Mapping[str, Any], trained: Mapping[str, torch.Size], changed: Sequence[str]
) -> None:
    """Refuse to complete a checkpoint's weights from a base that does not have the rest of them."""
    if changed:
        raise UserError(
            f"the training script changed frozen weights ({first_few(changed)}), which no checkpoint holds. "
            "Export with that script: resume from the checkpoint with --stop_at_step at its step"
        )
    stored = stock_shapes(base.transformer)
    expected = stock_shapes(config).items()
    if any(trained.get(name, stored.get(name)) != shape for name, shape in expected):
        raise UserError(f"{base.folder} is not the base model of this checkpoint")


def export_header(folder: Path) -> dict[str, str]:
    """The notes in the header of the export in a folder, if it has one, or of one of its files."""
    inside = [*checkpointing.LORA_FILES.values(), EXTRA_FILE, "adapter_model.safetensors"]
    shards = [*folder.glob("transformer/*.safetensors"), *folder.glob("diffusion_pytorch_model*.safetensors")]
    for path in [*(folder / name for name in inside), *shards, folder]:
        with suppress(ValueError):
            return read_metadata(path)
    return {}


def exported_step(folder: Path) -> int | None:
    step = export_header(folder).get("step", "")
    return int(step) if step.isdecimal() else None


def warn_if_outdated(folder: Path) -> None:
    """Warn if the folder has a checkpoint that is later than its export, as when an extended run was stopped."""
    step, checkpoints = exported_step(folder), checkpointing.list_checkpoints(folder)
    if step is not None and checkpoints and checkpointing.checkpoint_step(checkpoints[-1]) > step:
        warn(f"the weights in {folder} are those after step {step}; {checkpoints[-1]} is later")


def warn_of_formats(formats: Sequence[str], script: str | None) -> None:
    """Warn of formats for other programs, if the weights need their own `script` to sample."""
    if script and (others := [name for name in formats if name != "diffusers"]):
        warn_once(f"--lora_formats {' '.join(others)}: no other program samples these weights as {script} does")


def find_extra_weights(path: Path) -> Path | None:
    """The extra weights that belong with an export: its folder, one of its adapter files, or its transformer/."""
    folder = path if path.is_dir() else path.parent
    if path.is_file() and path.name not in {
        EXTRA_FILE,
        *(Path(name).name for name in checkpointing.LORA_FILES.values()),
    }:
        return None  # some other file that lies in the same folder
    if folder.name in ("peft", "transformer") and not (folder / EXTRA_FILE).is_file():
        folder = folder.parent
    return folder / EXTRA_FILE if (folder / EXTRA_FILE).is_file() else None


def sort_extra_weights(path: Path, base: Base) -> tuple[list[str], list[str], list[str]]:
    """Sort the file's names into those that fit the stock transformer, those of another shape, and those it lacks."""
    stock = stock_shapes(base.transformer)
    with user_input():
        read_metadata(path)
    with safe_open(path, "pt") as file:
        shapes = {name: torch.Size(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    shapes = {name: shape for name, shape in shapes.items() if not is_of_another_adapter(name)}
    fitting = [name for name in shapes if stock.get(name) == shapes[name]]
    resized = [name for name in shapes if name in stock and name not in fitting]
    return fitting, resized, [name for name in shapes if name not in stock]


@torch.no_grad()
def load_extra_weights(model: nn.Module, source: Path | Mapping[str, Tensor]) -> list[str]:
    """Give the model those of the file's tensors that it has a place for, and return the names of the others."""
    params = {stock_name(name): p for name, p in [*model.named_parameters(), *model.named_buffers()]}
    left = []
    for name, value in (source if isinstance(source, Mapping) else read_tensors(Path(source))).items():
        if name in params and params[name].shape == value.shape:
            params[name].data = value.to(params[name].device)
        else:
            left.append(name)
    return left
