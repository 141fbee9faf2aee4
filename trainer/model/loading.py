"""Check a base model's weights, and load its transformer, VAE and T5 one at a time."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from .finding import PARTS, download_weights, read_config, refuse_quantised

# Tensors that T5's files may or may not hold. The encoder's embedding is under either of the last two names.
_OPTIONAL_IN_T5 = ("decoder.", "lm_head.", "shared.", "encoder.embed_tokens.")


def _check_tensors(folder: Path, variant: str | None, model: nn.Module, optional: tuple[str, ...] = ()) -> None:
    """Refuse a folder's weights unless they are exactly the model's.

    A tensor whose name begins with one of `optional` may be missing, or may have no place in the model.
    """
    with user_input():
        check_weights(checkpointing.weight_files(folder, variant))
    stored = mapped_weights(folder, variant)
    expected = model.state_dict()
    places = set(expected) | {name for name, _ in model.named_buffers()}
    foreign = [name for name in stored if name not in places and not name.startswith(optional)]
    if foreign:
        raise UserError(
            f"{folder} holds {first_few(foreign)}, for which the model has no place. If these are the scales of "
            "quantised weights, give the plain model: --base_precision quantises it here"
        )
    for name, tensor in expected.items():
        fits = name in stored and stored[name].shape == tensor.shape
        if not fits and not name.startswith(optional):
            raise UserError(f"{folder} has no {name} of the right shape: it does not match its config.json")
        if name in stored and not stored[name].is_floating_point():
            raise UserError(f"{folder} is quantised ({name}). Give the plain model: --base_precision quantises it here")


def fetch_weights(base: Base, name: str, parts: Sequence[str] = PARTS, **hub: Any) -> None:
    """Download the weights of a Hub model. For any model, check that they fit its configs, without loading them."""
    if not Path(name).expanduser().is_dir():
        download_weights(base, name, parts, **hub)
    _check_tokenizer(base)
    make_empty = {"transformer": empty_transformer, "vae": empty_vae, "text_encoder": empty_text_encoder}
    for part in parts:
        model = make_empty[part](base)
        optional = _OPTIONAL_IN_T5 if part == "text_encoder" else ()
        _check_tensors(base.folder / part, base.variant, model, optional)


def load_transformer(base: Base, dtype: torch.dtype | None = None, folder: Path | None = None) -> Transformer:
    """Load the frozen transformer on the CPU. `folder` gives fine-tuned weights in place of the base's.

    Without a `dtype` its weights are as stored, and memory-mapped: they take no RAM until they are placed.
    """
    if folder:
        source = Path(folder)
        variant = None
        tuned_config = read_config(source / "config.json", "CogVideoXTransformer3DModel")
        config = {key: tuned_config.get(key, value) for key, value in base.transformer.items()}
        base = replace(base, transformer=config)
    else:
        source = base.folder / "transformer"
        variant = base.variant
    model = empty_transformer(base, real_buffers=not base.weightless).requires_grad_(False).eval()
    if base.weightless:
        return _with_dummy_weights(model, dtype or base.native_dtype)
    _check_tensors(source, variant, model)
    model.load_state_dict(mapped_weights(source, variant), strict=False, assign=True)
    # 2b's position table is computed in float64, and would be cast in every forward pass.
    replace_buffers(model, lambda buffer: buffer.to(dtype or torch.float32))
    for p in model.parameters():
        p.data = p.data.to(dtype or p.dtype)
    return model


def changed_frozen_weights(model: Transformer, base: Base) -> list[str]:
    """Name the frozen weights that no longer equal the base's. Only weights that were written to are compared."""
    stored = stored_weights(base)
    changed = []
    for live_name, p in model.named_parameters():
        name = stock_name(live_name)
        is_mapped = not p.untyped_storage().resizable()  # only a mapped file's tensors cannot be resized
        is_untouched = is_mapped and p._version == 0
        if p.requires_grad or is_untouched or p.is_meta or name not in stored:
            continue
        if not torch.equal(stored.pop(name).to(p.device, p.dtype), p):
            changed.append(name)
    return changed


def stored_weights(base: Base) -> dict[str, torch.Tensor]:
    """Return the base transformer's tensors, memory-mapped."""
    return mapped_weights(base.folder / "transformer", base.variant)


def empty_transformer(base: Base, real_buffers: bool = False) -> Transformer:
    """Make the transformer with no memory behind its parameters.

    A model that is to run needs `real_buffers`, since 2b's position table is in no file.
    """
    from accelerate import init_empty_weights
    from diffusers import CogVideoXTransformer3DModel
    from diffusers.models.modeling_utils import no_init_weights

    without_memory = init_empty_weights() if real_buffers else torch.device("meta")
    with without_memory, no_init_weights():
        return CogVideoXTransformer3DModel(**base.transformer)


def load_vae(base: Base, device: torch.device, dtype: torch.dtype, tiling: bool) -> VAE:
    """Load the frozen VAE onto the device."""
    from diffusers import AutoencoderKLCogVideoX

    if base.weightless:
        vae = _with_dummy_weights(empty_vae(base), dtype)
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


def _with_dummy_weights(model: Transformer | VAE, dtype: torch.dtype) -> Transformer | VAE:
    """Give a meta model dummy weights, which a script can edit as usual, but which all share one piece of memory."""
    largest = max(tensor.numel() for tensor in [*model.parameters(), *model.buffers()])
    shared = torch.zeros(largest, dtype=dtype)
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
    folder = base.folder / "text_encoder"
    encoder = empty_text_encoder(base).requires_grad_(False).eval()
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
    refuse_quantised(base.folder / "text_encoder", vars(config))
    with torch.device("meta"):
        return T5EncoderModel(config)


def text_weight_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Choose a T5 weight's type. Its output projections overflow in fp16, so they stay in fp32, as in transformers."""
    return torch.float32 if dtype == torch.float16 and ".wo." in name else dtype


def _send(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for name, p in layer.named_parameters():
        p.data = p.data.to(device, text_weight_dtype(name, dtype))


def _send_while_it_runs(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Copy a layer's weights to the device before each forward pass, and go back to the mapped ones after it."""
    stored = [(p, p.data) for p in layer.parameters()]

    def take_back(*_: object) -> None:
        for p, data in stored:
            p.data = data

    layer.register_forward_pre_hook(lambda *_: _send(layer, device, dtype))
    layer.register_forward_hook(take_back, always_call=True)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's garbage collector in a block that imports the model libraries, or makes a model without weights.

    Such a block makes a million objects that all stay, and the collector would walk them again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def release_memory() -> None:
    """Free the memory of models that have gone out of scope."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
