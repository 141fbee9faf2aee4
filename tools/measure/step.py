"""Measurements of the model: each lossy option's error, and the memory that merging an adapter takes."""

import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmark import random_batch
from common.checkpointing import named_trainable, write_adapter, write_weights
from tools.textures import PATTERNS, textured_clip
from tools.tiny import make_tiny_model, write_published_configs
from trainer.engine.precision import pack_blocks
from trainer.library_types import Transformer
from trainer.model.cogvideox import Shape, make_inputs
from trainer.model.exports import stock_shapes
from trainer.model.finding import open_base
from trainer.model.loading import load_transformer
from trainer.model.lora import DEFAULT_TARGETS, add_lora

CPU = torch.device("cpu")


class Precision(NamedTuple):
    """The options that can lose precision. The defaults lose none."""

    dtype: torch.dtype = torch.float32
    base: str = "native"
    matmul: str = "native"


_LOSSY_OPTIONS = {
    "--mixed_precision bf16": Precision(dtype=torch.bfloat16),
    "--base_precision int8": Precision(base="int8"),
    "--base_precision fp8": Precision(base="fp8"),
    "--base_precision nf4": Precision(base="nf4"),
    "--matmul_precision int8": Precision(matmul="int8"),
    "--matmul_precision fp8": Precision(matmul="fp8"),
}


def gradients(folder: Path) -> None:
    """Print how far each lossy option moves the adapter's gradient from that in fp32, for two models."""
    models = {"random weights": _random_model_gradient(folder), "facebook/dinov2-small": _dinov2_gradient}
    for title, gradient in models.items():
        exact = gradient(Precision())
        for flag, precision in _LOSSY_OPTIONS.items():
            error = (gradient(precision) - exact).norm() / exact.norm()
            print(f"{title}, {flag}: {error:.1%}")


def _random_model_gradient(folder: Path) -> Callable[[Precision], Tensor]:
    """Write a small 5b with random weights, and return a function that computes its adapter's gradient."""
    size = {"num_layers": 8, "num_attention_heads": 8, "attention_head_dim": 64}
    base = open_base(str(make_tiny_model(folder, "5b", transformer=size)))
    torch.manual_seed(0)
    batch = random_batch(base, Shape(9, 96, 128))

    def gradient(precision: Precision) -> Tensor:
        model = load_transformer(base, precision.dtype)
        add_lora(model, rank=16, alpha=16)
        pack_blocks(model, precision.base, 0, CPU, matmul=precision.matmul)
        inputs, target = make_inputs(base, batch, CPU, precision.dtype)
        return _adapter_gradient(model, lambda: F.mse_loss(model(**inputs).sample.float(), target))

    return gradient


def _dinov2_gradient(precision: Precision) -> Tensor:
    """Compute the gradient of an adapter on DINOv2, whose task is to restore the tokens of noised pictures.

    DINOv2 stands for a transformer that was really trained: unlike random weights, it has outliers in its activations.
    """
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    pictures = [textured_clip(Shape(1, 224, 224), "red", pattern, index) for index, pattern in enumerate(PATTERNS)]
    pixels = torch.cat(pictures) / 57 - 2  # about ImageNet's normalisation
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0))
    noisy = (pixels + noise).to(precision.dtype)
    target = model(pixels).last_hidden_state

    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = LoraConfig(r=16, lora_alpha=16, target_modules=[name for name in linears if "attention" in name])
    inject_adapter_in_model(config, model.to(precision.dtype))
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    pack_blocks(SimpleNamespace(transformer_blocks=blocks), precision.base, 0, CPU, matmul=precision.matmul)
    return _adapter_gradient(model, lambda: F.mse_loss(model(noisy).last_hidden_state.float(), target))


def _adapter_gradient(model: Transformer, loss: Callable[[], Tensor]) -> Tensor:
    """Give the adapter fixed random values, and return the gradient of `loss()` as one vector."""
    params = list(named_trainable(model).values())
    generator = torch.Generator().manual_seed(1)
    for p in params:
        p.data = 0.02 * torch.randn(p.shape, generator=generator)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss(), params)])


def baking(folder: Path) -> None:
    """Measure the peak memory of export.py --merge on a model of 5b's size. This needs 23 GB of disk."""
    # Start from a tiny model's folder, and put 5b's configs and a transformer of constant weights into it.
    model = make_tiny_model(folder / "model", "5b")
    write_published_configs(model, "5b")
    config = open_base(str(model)).transformer
    shapes = stock_shapes(config)
    (model / "transformer/diffusion_pytorch_model.safetensors").unlink()
    weights = {name: torch.tensor(0.01).expand(shape) for name, shape in shapes.items()}
    write_weights(model / "transformer", weights, config, torch.bfloat16, max_shard_size="1GB")

    endings = tuple(f"{target}.weight" for target in DEFAULT_TARGETS)
    layers = [name.removesuffix(".weight") for name in shapes if name.endswith(endings)]
    write_adapter(folder / "lora", {name: (torch.randn(128, 3072), torch.randn(3072, 128)) for name in layers})

    flags = f"--pretrained_model_name_or_path {model} --lora {folder}/lora --merge --output_dir {folder}/baked"
    subprocess.run([sys.executable, "export.py", *flags.split()], check=True)
    peak_kib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{peak_kib / 2**20:.2f} GiB resident at the peak")
