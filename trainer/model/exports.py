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

_DOWN = ".lora_A.default.weight"
_UP = ".lora_B.default.weight"
# A whole transformer is written in fp32 if rounding would exceed this share of its change from the base.
_MAX_ROUNDING = 0.1
# That share is measured on the first rows of a few matrices.
_PROBED_MATRICES = 16
PROBED_ROWS = 32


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
    adapted = {name: layer for name, layer in model.named_modules() if "default" in getattr(layer, "lora_A", ())}
    scales = {}
    for name, layer in adapted.items():
        fits_base = stock.get(f"{name}.weight") == (layer.out_features, layer.in_features)
        if fits_base and is_trainable(layer.lora_A) and is_trainable(layer.lora_B):
            scales[name] = layer.scaling["default"]

    trains_base = any(name in stock for name in checkpointing.named_trainable(model))
    is_full_fine_tune = may_be_whole and trains_base and not adapted
    config = _loadable_config(model, base) if is_full_fine_tune else None
    return ExportLayout(adapter=scales, config=config)


def _loadable_config(model: Transformer, base: Base) -> dict[str, Any] | None:
    """Return the config with which diffusers could load this model's weights, or None if there is no such config."""
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    config = {key: model.config.get(key, value) for key, value in base.transformer.items()}
    config = fitted_config(config, shapes)
    config["num_layers"] = len(model.transformer_blocks)
    is_loadable = all(shapes.get(name) == shape for name, shape in stock_shapes(config).items())
    return config if is_loadable else None


def export_record(model: Transformer, base: Base, may_be_whole: bool) -> dict[str, Any]:
    """Collect what a checkpoint's record must say for export.py to export it. Every rank calls this function."""
    layout = describe_model(model, base, may_be_whole)
    # A checkpoint holds no frozen weights, so export.py takes a full fine-tune's from the base.
    stored = stored_weights(base) if layout.config else {}
    changed = []
    for name, p in model.named_parameters():
        if p.requires_grad or name not in stored:
            continue
        if not torch.equal(stored.pop(name).to(p.dtype), checkpointing.whole_tensor(p)):
            changed.append(name)
    return {"layout": asdict(layout), "changed_frozen": changed}


def fitted_config(config: Mapping[str, Any], shapes: Mapping[str, torch.Size]) -> dict[str, Any]:
    """Update `config` to the input and output channels that these tensors have, since a script may widen them."""
    fitted = dict(config)
    values_per_channel = config["patch_size"] ** 2 * (config["patch_size_t"] or 1)  # in one token
    if shape := shapes.get("patch_embed.proj.weight"):
        fitted["in_channels"] = shape[1:].numel() // values_per_channel  # type: ignore[attr-defined]
    if shape := shapes.get("proj_out.weight"):
        fitted["out_channels"] = shape[0] // values_per_channel
    return fitted


def stock_shapes(config: Mapping[str, Any]) -> dict[str, torch.Size]:
    """Return the shape of each tensor that diffusers' transformer stores with this config."""
    return _stock_shapes(json.dumps(dict(config)))  # as text, since the cache needs a hashable key


@lru_cache(maxsize=8)
def _stock_shapes(config: str) -> dict[str, torch.Size]:
    from diffusers import CogVideoXTransformer3DModel

    with torch.device("meta"):
        model = CogVideoXTransformer3DModel(**json.loads(config))
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def checkpoint_weights(checkpoint: Path, sharded: bool, part: str) -> dict[str, Any]:
    """Read a checkpoint's `weights` or `ema` in one process. A sharded checkpoint gives `LazyTensor`s."""
    if not sharded:
        return checkpointing.read_plain_state(checkpoint)[part]
    import torch.distributed.checkpoint as dcp

    def read(key: str, size: torch.Size) -> Tensor:
        state = {key: torch.empty(size)}
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load(state, storage_reader=checkpointing.shard_reader(checkpoint), no_dist=True)
        return state[key]

    entries = checkpointing.shard_reader(checkpoint).read_metadata().state_dict_metadata
    prefix = f"{part}."
    weights = {}
    for key, entry in entries.items():
        if key.startswith(prefix):
            weights[key.removeprefix(prefix)] = LazyTensor(entry.size, partial(read, key, entry.size))
    return weights


def write_exports(
    folder: Path,
    trained: Mapping[str, Any],
    layout: ExportLayout,
    base: Base | None,
    formats: Sequence[str] = ("diffusers",),
    dtype: torch.dtype | None = None,
    header: Mapping[str, str] | None = None,
    frozen: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write the trained weights with `header` in each file, and return the paths as `exports_in` lists them.

    Every rank calls this function, and rank 0 writes. A full fine-tune also needs `base` and the live model's
    `frozen` tensors.
    """
    # The adapter and the whole transformer take their weights out of `rest`. What remains are the extra weights.
    rest = dict(trained)
    pairs = {name: (rest.pop(name + _DOWN), rest.pop(name + _UP)) for name in layout.adapter}
    if layout.config:
        stock_names = [name for name in stock_shapes(layout.config) if name in rest]
        stock_weights = {name: rest.pop(name) for name in stock_names}
        if base:
            _write_transformer(folder / "transformer", stock_weights, frozen or {}, layout.config, base, dtype, header)

    dtype = dtype or torch.float32
    adapter = {}
    for name, (down, up) in pairs.items():
        scale = layout.adapter[name]
        adapter[name] = (checkpointing.whole_tensor(down), checkpointing.whole_tensor(up) * scale)
    extra = {stock_name(name): checkpointing.whole_tensor(weight).to(dtype) for name, weight in rest.items()}
    if extra and rank() == 0:
        checkpointing.save_tensors(extra, folder / EXTRA_FILE, header)
    if adapter and rank() == 0:
        # `export_header` reads diffusers' file. That file is written last, so its step holds for all the others.
        diffusers_last = sorted(formats, key=lambda name: name == "diffusers")
        checkpointing.write_adapter(folder, adapter, diffusers_last, dtype, header)

    written = []
    if adapter:
        written += [checkpointing.LORA_FILES[name].split("/")[0] for name in formats]  # peft's is a folder
    if layout.config:
        written.append("transformer")
    if extra:
        written.append(EXTRA_FILE)
    return [folder / name for name in written]


def _write_transformer(
    folder: Path,
    trained: Mapping[str, Any],
    frozen: Mapping[str, Any],
    config: Mapping[str, Any],
    base: Base,
    dtype: torch.dtype | None,
    header: Mapping[str, str] | None,
) -> None:
    """Write a whole transformer. A tensor that was not trained comes from `frozen`, or else from the base."""
    stored = stored_weights(base)
    dtype = export_dtype(base, dtype, _probed_rows(stored, trained))
    stored = {name: tensor for name, tensor in stored.items() if name not in trained}

    def read_untrained(name: str) -> Tensor:
        original = stored.pop(name, None)  # popped, so that its pages are let go
        live = checkpointing.whole_tensor(frozen.get(name, original))
        if original is not None and torch.equal(original.to(live.dtype), live):
            return original  # as stored, and not as rounded to the compute type
        return live

    untrained = {name: LazyTensor(shape, partial(read_untrained, name)) for name, shape in stock_shapes(config).items()}
    with checkpointing.atomic_folder(folder, all_ranks=True) as unfinished:
        checkpointing.write_weights(unfinished, untrained | dict(trained), config, dtype, header)


def _probed_rows(stored: Mapping[str, Tensor], trained: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
    """Return the first rows of some trained matrices, before and after training.

    Gathering a sharded matrix is slow, so a few matrices from all depths stand for the rest.
    """
    matrices = []
    for name in sorted(stored):
        if name in trained and stored[name].ndim > 1 and stored[name].shape == trained[name].shape:
            matrices.append(name)
    stride = max(1, len(matrices) // _PROBED_MATRICES)
    rows = []
    for name in matrices[::stride]:
        before = stored[name][:PROBED_ROWS]
        after = checkpointing.whole_tensor(trained[name])[:PROBED_ROWS].clone()  # a view would keep the whole matrix
        rows.append((before, after))
    return rows


def export_dtype(base: Base, requested: torch.dtype | None, rows: Sequence[tuple[Tensor, Tensor]]) -> torch.dtype:
    """Choose the type of a whole transformer: the base's type, or fp32 if too much of the change would round away.

    A `requested` type always wins. `rows` holds parts of some weights, before and after the change.
    """
    base_dtype = stored_weights(base)["proj_out.weight"].dtype
    if base_dtype.itemsize == 1:  # a base that is stored in fp8
        base_dtype = base.native_dtype
    dtype = requested or base_dtype

    changes = [(after.float() - before.float()).norm() for before, after in rows]
    roundings = [(after.to(dtype).float() - after.float()).norm() for _, after in rows]
    change = math.hypot(*changes)
    rounding = math.hypot(*roundings)
    if not change or rounding <= _MAX_ROUNDING * change:
        return dtype
    finding = f"in {dtype}, rounding is {rounding / change:.0%} as large as what these weights change in the base"
    if requested:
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
    available = {**stored, **trained}
    for name, shape in stock_shapes(config).items():
        if available.get(name) != shape:
            raise UserError(f"{base.folder} is not the base model of this checkpoint")


def export_header(folder: Path) -> dict[str, str]:
    """Return the header of the export in a folder, or {} if there is none. `folder` may also be the file itself."""
    names = [*checkpointing.LORA_FILES.values(), EXTRA_FILE, "adapter_model.safetensors"]
    candidates = [folder / name for name in names]
    candidates += folder.glob("transformer/*.safetensors")
    candidates += folder.glob("diffusion_pytorch_model*.safetensors")
    candidates.append(folder)
    for path in candidates:
        with suppress(ValueError):  # it is missing, or is not a safetensors file
            return read_metadata(path)
    return {}


def exported_step(folder: Path) -> int | None:
    """Return the step after which a folder's export was written, or None if no header says."""
    step = export_header(folder).get("step", "")
    return int(step) if step.isdecimal() else None


def warn_if_outdated(folder: Path) -> None:
    """Warn if the folder has a checkpoint that is later than its export, as when an extended run was stopped."""
    step = exported_step(folder)
    checkpoints = checkpointing.list_checkpoints(folder)
    if step is not None and checkpoints and checkpointing.checkpoint_step(checkpoints[-1]) > step:
        warn(f"the weights in {folder} are those after step {step}; {checkpoints[-1]} is later")


def warn_of_formats(formats: Sequence[str], script: str | None) -> None:
    """Warn of formats for other programs, if the weights need their own `script` to sample."""
    others = [name for name in formats if name != "diffusers"]
    if script and others:
        warn_once(f"--lora_formats {' '.join(others)}: no other program samples these weights as {script} does")


def find_extra_weights(path: Path) -> Path | None:
    """Find the extra weights of an export, given its folder, one of its adapter files, or its transformer/."""
    adapter_files = {Path(name).name for name in checkpointing.LORA_FILES.values()}
    if path.is_file() and path.name != EXTRA_FILE and path.name not in adapter_files:
        return None  # some other file that lies in the same folder
    folder = path if path.is_dir() else path.parent
    if folder.name in ("peft", "transformer") and not (folder / EXTRA_FILE).is_file():
        folder = folder.parent
    extra_file = folder / EXTRA_FILE
    return extra_file if extra_file.is_file() else None


def sort_extra_weights(path: Path, base: Base) -> tuple[list[str], list[str], list[str]]:
    """Sort the names of a file's tensors into three lists: fitting, resized and foreign.

    The stock transformer has a fitting tensor in the same shape, a resized one in another shape, and no foreign one.
    """
    stock = stock_shapes(base.transformer)
    with user_input():
        read_metadata(path)  # so that a damaged file gets a plain message
    with safe_open(path, "pt") as file:
        shapes = {name: torch.Size(file.get_slice(name).get_shape()) for name in file.offset_keys()}

    fitting, resized, foreign = [], [], []
    for name, shape in shapes.items():
        if is_of_another_adapter(name):
            continue
        if name not in stock:
            foreign.append(name)
        elif stock[name] == shape:
            fitting.append(name)
        else:
            resized.append(name)
    return fitting, resized, foreign


@torch.no_grad()
def load_extra_weights(model: nn.Module, source: Path | Mapping[str, Tensor]) -> list[str]:
    """Load each of the file's tensors that the model has a place for, and return the names of the others."""
    tensors = source if isinstance(source, Mapping) else read_tensors(Path(source))
    places = {stock_name(name): p for name, p in [*model.named_parameters(), *model.named_buffers()]}
    unplaced = []
    for name, tensor in tensors.items():
        if name in places and places[name].shape == tensor.shape:
            places[name].data = tensor.to(places[name].device)
        else:
            unplaced.append(name)
    return unplaced
