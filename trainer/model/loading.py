"""Find a base checkpoint, in a folder or on the Hub, and load its transformer, VAE and T5 one at a time."""

import gc
import inspect
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import UserError, first_few, user_input
from ..files.weights import check_weights, mapped_weights
from ..library_types import VAE, TextEncoder, Tokenizer, Transformer
from ..toolbox import checkpointing
from .cogvideox import Base, replace_buffers, replace_parameters, stock_name
from .downloads import download

_BESIDE_T5 = ("decoder.", "lm_head.", "shared.", "encoder.embed_tokens.")  # either of the last two is its embedding
_PARTS = ("transformer", "vae", "text_encoder")
# Only files that diffusers fetches too, so that a model which it has cached loads offline.
_SMALL_FILES = ["model_index.json", *(f"{part}/config.json" for part in _PARTS), "scheduler/*.json", "tokenizer/*"]


def open_base(name: str, revision: str | None = None, variant: str | None = None, **hub: Any) -> Base:
    """Read a checkpoint's configs. From the Hub only small files are fetched; see `fetch_weights`."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = download(name, "model", revision=revision, allow_patterns=_SMALL_FILES, **hub)
    if not (folder / "transformer/config.json").is_file():
        inside = (folder.absolute().parent / "transformer/config.json").is_file()
        advice = "give the folder above it" if inside else "it should hold transformer/, vae/, text_encoder/ and so on"
        raise UserError(f"{name} is not a CogVideoX model in diffusers' layout (no transformer/config.json): {advice}")
    if not (folder / "vae").exists() and not (folder / "scheduler").exists():
        raise UserError(
            f"{name} is a fine-tune, with no VAE or T5: give its base model here, and it as --transformer to sample.py "
            "or as --init_lora to train_full_fsdp.py"
        )
    transformer = _read_config(folder / "transformer/config.json", "CogVideoXTransformer3DModel")
    vae = _read_config(folder / "vae/config.json", "AutoencoderKLCogVideoX")
    scheduler = _read_config(folder / "scheduler/scheduler_config.json", "CogVideoX")
    base = base_from_configs(transformer, vae, scheduler, folder, variant)
    return replace(base, takes_control=_takes_control(base))


def base_from_configs(
    transformer: Mapping[str, Any],
    vae: Mapping[str, Any],
    scheduler: Mapping[str, Any],
    folder: Path = Path(),
    variant: str | None = None,
) -> Base:
    """Make a `Base` from the three configs, with diffusers' defaults for any key that they lack."""
    from diffusers import AutoencoderKLCogVideoX, CogVideoXDDIMScheduler, CogVideoXTransformer3DModel

    def complete(cls: Any, config: Mapping[str, Any]) -> dict[str, Any]:  # older configs lack the newer keys
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        return {p.name: config.get(p.name, p.default) for p in parameters}

    noise = CogVideoXDDIMScheduler.from_config(dict(scheduler))
    if noise.config.prediction_type != "v_prediction":
        raise UserError(f"the scheduler in {folder} predicts {noise.config.prediction_type}; CogVideoX predicts v")
    configs = complete(CogVideoXTransformer3DModel, transformer), complete(AutoencoderKLCogVideoX, vae)
    return Base(folder, variant, *configs, dict(scheduler), noise.alphas_cumprod.double())


def _read_config(path: Path, expected_class: str) -> dict[str, Any]:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        found = str(config.get("_class_name", expected_class))
    except (FileNotFoundError, NotADirectoryError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is missing or is not a config: download the model again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    _refuse_quantised(path.parent, config)
    if not found.startswith(expected_class):
        raise UserError(f"{path} describes a {found}, not a {expected_class}: this is not a CogVideoX model")
    return config


def _refuse_quantised(folder: Path, config: Mapping[str, Any]) -> None:
    if config.get("quantization_config"):
        raise UserError(f"{folder} is quantised. Give the plain model: --base_precision quantises it here")


def _check_tensors(folder: Path, variant: str | None, model: nn.Module, spare: tuple[str, ...] = ()) -> None:
    """Refuse weights unless they are just those of the model. Names that begin with one of `spare` are passed over."""
    with user_input():
        check_weights(checkpointing.weight_files(folder, variant))
    stored, expected = mapped_weights(folder, variant), model.state_dict()
    places = {*expected, *dict(model.named_buffers())}
    if foreign := [name for name in stored if name not in places and not name.startswith(spare)]:
        raise UserError(
            f"{folder} holds {first_few(foreign)}, for which the model has no place. If these are the scales of "
            "quantised weights, give the plain model: --base_precision quantises it here"
        )
    for name, tensor in expected.items():
        if not name.startswith(spare) and (name not in stored or stored[name].shape != tensor.shape):
            raise UserError(f"{folder} has no {name} of the right shape: it does not match its config.json")
        if name in stored and not stored[name].is_floating_point():
            raise UserError(f"{folder} is quantised ({name}). Give the plain model: --base_precision quantises it here")


def _takes_control(base: Base) -> bool:
    """Whether it is a control model. Only the pipeline named in model_index.json tells one from an I2V model."""
    pipeline = ""
    with suppress(OSError, ValueError, LookupError, TypeError):
        pipeline = str(json.loads((base.folder / "model_index.json").read_text(encoding="utf-8"))["_class_name"])
    has_i2v_parts = base.has_one_shape or base.transformer["ofs_embed_dim"]
    names_no_image = pipeline == "CogVideoXPipeline" and not has_i2v_parts
    return base.takes_image and ("control" in pipeline.lower() or names_no_image)


def check_task(base: Base) -> None:
    """Refuse a base whose input is not a video, alone or with its first frame or a control video."""
    channels, latent = base.transformer["in_channels"], base.vae["latent_channels"]
    if channels == 2 * latent + 1:
        kind, advice = "an inpainting model, such as CogVideoX-Fun's InP", "train and sample it with recipes/inpaint.py"
    elif channels not in (latent, 2 * latent) or base.transformer["out_channels"] != latent:
        kind, advice = "a model with widened layers", "docs/hacking.md shows how a script can feed them"
    else:
        return
    raise UserError(f"{base.folder} is {kind}, with {channels} input channels: {advice}")


def fetch_weights(base: Base, name: str, parts: Sequence[str] = _PARTS, **hub: Any) -> None:
    """Download the weights of a Hub model. For any model, check that they fit its configs, without loading them."""
    if not Path(name).expanduser().is_dir():
        others = [] if base.variant else ["*.fp16*", "*.bf16*"]
        index = f"*.safetensors.index.{base.variant}.json" if base.variant else "*.safetensors.index.json"
        wanted = [f"{part}/{files}" for part in parts for files in (f"*{base.variant or ''}*.safetensors", index)]
        # The snapshot's folder is named after its commit, so the weights are those of the configs already read.
        # A file that is cut off starts again, so with one at a time a cut costs one shard at most.
        which = {"revision": base.folder.name, "allow_patterns": wanted, "ignore_patterns": others}
        download(name, "model", max_workers=1, **which, **hub)
    _check_tokenizer(base)
    for part in parts:
        make = {"transformer": empty_transformer, "vae": empty_vae, "text_encoder": empty_text_encoder}[part]
        _check_tensors(base.folder / part, base.variant, make(base), _BESIDE_T5 if part == "text_encoder" else ())


def load_transformer(base: Base, dtype: torch.dtype | None = None, folder: Path | None = None) -> Transformer:
    """Load the frozen transformer on the CPU. `folder` gives fine-tuned weights in place of the base's.

    Without a `dtype` its weights are as stored, and memory-mapped: they take no RAM until they are placed.
    """
    source, variant = (Path(folder), None) if folder else (base.folder / "transformer", base.variant)
    if folder:
        config = _read_config(source / "config.json", "CogVideoXTransformer3DModel")
        base = replace(base, transformer={key: config.get(key, value) for key, value in base.transformer.items()})
    model = empty_transformer(base, real_buffers=not base.weightless).requires_grad_(False).eval()
    if base.weightless:
        return _stand_in(model, dtype or base.native_dtype)
    _check_tensors(source, variant, model)
    model.load_state_dict(mapped_weights(source, variant), strict=False, assign=True)
    # 2b's position table is computed in float64, and would be cast in every forward pass.
    replace_buffers(model, lambda buffer: buffer.to(dtype or torch.float32))
    for p in model.parameters():
        p.data = p.data.to(dtype or p.dtype)
    return model


def changed_frozen_weights(model: Transformer, base: Base) -> list[str]:
    """Name the frozen weights that no longer equal the base's. Only those that were written to are compared."""
    stored, changed = stored_weights(base), []
    for name, p in model.named_parameters():
        is_untouched = p._version == 0 and not p.untyped_storage().resizable()  # as only a mapped file's tensors are
        if p.requires_grad or is_untouched or p.is_meta or stock_name(name) not in stored:
            continue
        if not torch.equal(stored.pop(stock_name(name)).to(p.device, p.dtype), p):
            changed.append(stock_name(name))
    return changed


def stored_weights(base: Base) -> dict[str, torch.Tensor]:
    return mapped_weights(base.folder / "transformer", base.variant)


def empty_transformer(base: Base, real_buffers: bool = False) -> Transformer:
    """The transformer with no memory behind its parameters. Ask for real buffers to use it: 2b's is in no file."""
    from accelerate import init_empty_weights
    from diffusers import CogVideoXTransformer3DModel
    from diffusers.models.modeling_utils import no_init_weights

    with init_empty_weights() if real_buffers else torch.device("meta"), no_init_weights():
        return CogVideoXTransformer3DModel(**base.transformer)


def load_vae(base: Base, device: torch.device, dtype: torch.dtype, tiling: bool) -> VAE:
    """Load the frozen VAE onto the device."""
    from diffusers import AutoencoderKLCogVideoX

    if base.weightless:
        vae = _stand_in(empty_vae(base), dtype)
    else:
        vae = AutoencoderKLCogVideoX.from_pretrained(base.folder / "vae", variant=base.variant, dtype=dtype)
    if tiling:
        vae.enable_tiling()
    return vae.requires_grad_(False).to(device)


def empty_vae(base: Base) -> VAE:
    """Make the VAE with no memory behind its parameters."""
    from diffusers import AutoencoderKLCogVideoX

    with torch.device("meta"):
        return AutoencoderKLCogVideoX(**base.vae)


def _stand_in(model: Transformer, dtype: torch.dtype) -> Any:
    """Give a meta model dummy weights, which a script can edit as usual, but which all share one piece of memory."""
    shared = torch.zeros(max(tensor.numel() for tensor in [*model.parameters(), *model.buffers()]), dtype=dtype)
    replace_parameters(model, lambda p: shared[: p.numel()].view(p.shape))
    replace_buffers(model, lambda buffer: shared[: buffer.numel()].view(buffer.shape))
    model.has_dummy_weights = True
    return model


def load_tokenizer(base: Base) -> Tokenizer:
    from transformers import T5Tokenizer

    _check_tokenizer(base)
    return T5Tokenizer.from_pretrained(base.folder / "tokenizer")


def _check_tokenizer(base: Base) -> None:
    if not any((base.folder / "tokenizer" / file).is_file() for file in ("spiece.model", "tokenizer.json")):
        raise UserError(f"{base.folder / 'tokenizer'} has neither spiece.model nor tokenizer.json: download it again")


def load_text_encoder(base: Base, device: torch.device, dtype: torch.dtype, streamed: bool = False) -> TextEncoder:
    """Load T5 from memory-mapped files, so CPU RAM never holds a copy of all 9 GB.

    With `streamed`, each layer is on the device only while it runs.
    """
    folder, encoder = base.folder / "text_encoder", empty_text_encoder(base).requires_grad_(False).eval()
    weights = mapped_weights(folder, base.variant)
    del encoder.shared  # a second name for the embedding, which the forward pass does not use
    if "shared.weight" in weights:
        weights["encoder.embed_tokens.weight"] = weights["shared.weight"]
    if "encoder.embed_tokens.weight" not in weights:
        raise UserError(f"{folder} has no shared.weight: it does not match its config.json")
    encoder.load_state_dict(weights, strict=False, assign=True)
    weights.clear()  # so that each file's pages go as its tensors are moved

    stack = encoder.encoder
    for layer in [stack.embed_tokens, *stack.block, stack.final_layer_norm]:
        if streamed:
            _send_while_it_runs(layer, device, dtype)
        else:
            _send(layer, device, dtype)
    return encoder


def empty_text_encoder(base: Base) -> TextEncoder:
    """Make T5 with no memory behind its parameters."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config.from_pretrained(base.folder / "text_encoder")
    _refuse_quantised(base.folder / "text_encoder", vars(config))
    with torch.device("meta"):
        return T5EncoderModel(config)


def text_weight_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Choose a T5 weight's type. Its output projections overflow in fp16, so they stay in fp32, as in transformers."""
    return torch.float32 if dtype == torch.float16 and ".wo." in name else dtype


def _send(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for name, p in layer.named_parameters():
        p.data = p.data.to(device, text_weight_dtype(name, dtype))


def _send_while_it_runs(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    stored = [(p, p.data) for p in layer.parameters()]

    def take_back(*_: object) -> None:
        for p, data in stored:
            p.data = data

    layer.register_forward_pre_hook(lambda *_: _send(layer, device, dtype))
    layer.register_forward_hook(take_back, always_call=True)


def release_memory() -> None:
    """Free the memory of models that have gone out of scope."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
