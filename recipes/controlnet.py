"""A ControlNet: copies of the first blocks read a paired video, and steer the frozen model through zeroed outputs.

    python -m recipes.controlnet --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips --controls depth
    TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600 torchrun --nproc_per_node 8 -m recipes.controlnet --fsdp ...

The branch is exported as extra_weights.safetensors. With --rank, an adapter trains beside it. A sample follows the
control video of the clip that has its prompt as the caption, or else of the next held-out or training clip.
"""

import copy
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import train_cogvideox_lora
import train_full_fsdp
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    Transformer,
    add_lora,
    clean_latents,
    keep_frames,
    load_transformer,
    make_inputs,
    masked_mean,
    number,
    paired_video,
    parse_flags,
    run_script,
)


def add_flags(flag: Callable[..., None]) -> None:
    flag("controls", str, None, "each clip's control video: a column, a list file or a folder", required=True)
    flag("control_blocks", number(int, 1), 6, "how many blocks to copy, at most")
    flag("rank", number(int, 1), None, "also train an adapter of this rank")
    flag("learning_rate", number(float, above=0), 1e-4, "of the branch and the adapter")
    flag("fsdp", bool, False, "train with the loop of train_full_fsdp.py")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    return {"control": paired_video(args.controls)}


class ControlNet(nn.Module):
    """Trainable copies of the model's first `count` blocks, which also see the control video."""

    def __init__(self, model: Transformer, count: int) -> None:
        super().__init__()
        config = model.config
        width = config.num_attention_heads * config.attention_head_dim
        patch = (config.patch_size_t or 1, config.patch_size, config.patch_size)
        self.embed = nn.Conv3d(config.out_channels, width, kernel_size=patch, stride=patch)
        self.blocks = copy.deepcopy(model.transformer_blocks[:count]).requires_grad_(True)
        self.outputs = nn.ModuleList(nn.Linear(width, width) for _ in self.blocks)
        for p in self.outputs.parameters():
            nn.init.zeros_(p)  # so that training starts from the base model

    def forward(
        self, control: Tensor, hidden_states: Tensor, encoder_hidden_states: Tensor, **kwargs: Any
    ) -> list[Tensor]:
        """Return the residual to add after each of the model's first blocks.

        The arguments after `control` are the ones that the model's first block gets.
        """
        patches = self.embed(control.transpose(1, 2))  # (batch, width, frames, rows, columns)
        control_tokens = patches.flatten(2).transpose(1, 2)  # (batch, tokens, width)
        video = hidden_states + control_tokens
        text = encoder_hidden_states
        residuals = []
        for block, output in zip(self.blocks, self.outputs):
            video, text = block(hidden_states=video, encoder_hidden_states=text, **kwargs)
            residuals.append(output(video))
        return residuals


def make_model(setup: Setup) -> Transformer:
    args = setup.args
    model = load_transformer(setup.base)
    model.controlnet = ControlNet(model, args.control_blocks)
    if args.rank:
        add_lora(model, args.rank, args.lora_alpha, args.target_modules, seed=args.seed, start=setup.init_lora)
    return model


def predict(setup: Setup, model: Transformer, inputs: dict[str, Any], batch: Batch) -> Tensor:
    """Run the model with the branch hooked in. Both the loss and the samples call this function."""
    control = clean_latents(setup.base, batch.extras["control"], setup.device).to(setup.dtype)
    residuals: list[Tensor] = []

    def run_branch(block: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        residuals.extend(model.controlnet(control, **kwargs))

    def add_residual(block: nn.Module, args: tuple, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        video, text = output
        return video + residuals.pop(0), text

    # The branch runs just before the first block. Each steered block then takes the next residual.
    steered = model.transformer_blocks[: setup.args.control_blocks]
    with ExitStack() as hooks:  # which removes the hooks on the way out
        hooks.enter_context(steered[0].register_forward_pre_hook(run_branch, with_kwargs=True))
        for block in steered:
            hooks.enter_context(block.register_forward_hook(add_residual))
        return model(**inputs).sample


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    batch, inputs, target = keep_frames(setup.base, batch, inputs, target)
    prediction = predict(setup, model, inputs, batch).float()
    errors = F.mse_loss(prediction, target, reduction="none")
    return {"loss": masked_mean(errors, batch.mask)}


def main(argv: list[str] | None = None) -> None:
    script = Script(make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, predict=predict)
    args = parse_flags(argv, sharded=False, add_flags=add_flags)
    if args.fsdp:
        train_full_fsdp.main(argv, script)
    else:
        train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
