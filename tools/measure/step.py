"""Measurements of the model: each lossy option's error, and baking."""

import resource
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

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
from trainer.model.loading import load_transformer, open_base
from trainer.model.lora import DEFAULT_TARGETS, add_lora

CPU = torch.device("cpu")
# name: (the compute type, --base_precision, --matmul_precision)
_OPTIONS = {"--mixed_precision bf16": (torch.bfloat16, "native", "native")}
_OPTIONS |= {f"--base_precision {name}": (torch.float32, name, "native") for name in ("int8", "fp8", "nf4")}
_OPTIONS |= {f"--matmul_precision {name}": (torch.float32, "native", name) for name in ("int8", "fp8")}
Gradient = Callable[[torch.dtype, str, str], Tensor]


def gradients(folder: Path) -> None:
    for title, gradient in (("random weights", _of_random_weights(folder)), ("facebook/dinov2-small", _of_dinov2)):
        exact = gradient(torch.float32, "native", "native")
        for name, option in _OPTIONS.items():
            print(f"{title}, {name}: {(gradient(*option) - exact).norm() / exact.norm():.1%}")


def _of_random_weights(folder: Path) -> Gradient:
    size = {"num_layers": 8, "num_attention_heads": 8, "attention_head_dim": 64}
    base = open_base(str(make_tiny_model(folder, "5b", transformer=size)))
    torch.manual_seed(0)
    batch = random_batch(base, Shape(9, 96, 128))

    def gradient(dtype: torch.dtype, precision: str, matmul: str) -> Tensor:
        model = load_transformer(base, dtype)
        add_lora(model, 16, 16)
        pack_blocks(model, precision, 0, CPU, matmul=matmul)
        inputs, target = make_inputs(base, batch, CPU, dtype)
        return _adapter_gradient(model, lambda: F.mse_loss(model(**inputs).sample.float(), target))

    return gradient


def _of_dinov2(dtype: torch.dtype, precision: str, matmul: str) -> Tensor:
    """A really trained transformer, whose activations have outliers. It is to restore the tokens of noised pictures."""
    from peft import LoraConfig, inject_adapter_in_model
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").requires_grad_(False)
    pictures = [textured_clip(Shape(1, 224, 224), "red", pattern, index) for index, pattern in enumerate(PATTERNS)]
    pixels = torch.cat(pictures) / 57 - 2
    noise, target = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(0)), model(pixels)[0]
    names = [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and "attention" in name]
    inject_adapter_in_model(LoraConfig(r=16, lora_alpha=16, target_modules=names), model.to(dtype))
    blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    pack_blocks(SimpleNamespace(transformer_blocks=blocks), precision, 0, CPU, matmul=matmul)
    return _adapter_gradient(model, lambda: F.mse_loss(model((pixels + noise).to(dtype))[0].float(), target))


def _adapter_gradient(model: Transformer, loss: Callable[[], Tensor]) -> Tensor:
    params, generator = list(named_trainable(model).values()), torch.Generator().manual_seed(1)
    for p in params:
        p.data = 0.02 * torch.randn(p.shape, generator=generator)
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss(), params)])


def baking(folder: Path) -> None:
    """export.py --merge on a model of 5b's size, in a process of its own. It needs 23 GB of disk."""
    model = write_published_configs(make_tiny_model(folder / "model", "5b"), "5b")
    config = open_base(str(model)).transformer
    shapes, shards = stock_shapes(config), model / "transformer"
    (shards / "diffusion_pytorch_model.safetensors").unlink()
    weights = {name: torch.tensor(0.01).expand(shape) for name, shape in shapes.items()}
    write_weights(shards, weights, config, torch.bfloat16, None, "1GB")
    layers = [
        name.removesuffix(".weight") for name in shapes if name.endswith(tuple(f"{t}.weight" for t in DEFAULT_TARGETS))
    ]
    write_adapter(folder / "lora", {name: (torch.randn(128, 3072), torch.randn(3072, 128)) for name in layers})
    flags = f"--pretrained_model_name_or_path {model} --lora {folder}/lora --merge --output_dir {folder}/baked"
    subprocess.run([sys.executable, "export.py", *flags.split()], check=True)
    print(f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20:.2f} GiB resident at the peak")
