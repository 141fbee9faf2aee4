"""Token routing (TREAD, Krause et al. 2025): in training, some of the video's tokens skip the middle blocks.

    python -m recipes.tread --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips

The eval loss and samples use every token. So do the last steps, in which the model gets used to that again.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

import train_cogvideox_lora
from common.model.batch import Batch
from common.startup.flag_types import number
from common.startup.script import Script, Setup
from common.system.process import run_script


def add_flags(flag: Callable[..., None]) -> None:
    flag("routed_share", number(float, above=0, below=1), 0.5, "of the video's tokens, which skip the middle blocks")
    flag("routed_until", number(float, 0, 1), 0.8, "the share of the steps after which no token does")


def step_loss(setup: Setup, model: Any, batch: Batch) -> dict[str, Tensor]:
    if not model.training or batch.step >= setup.args.routed_until * setup.args.max_train_steps:
        return train_cogvideox_lora.step_loss(setup, model, batch)
    middle = model.transformer_blocks[1:-1]
    route: dict[str, Any] = {}

    def leave(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if block is middle[0]:
            video, tables = kwargs["hidden_states"], kwargs["image_rotary_emb"]
            order = torch.randperm(video.shape[1], generator=batch.samples[0].generator).to(video.device)
            kept = order[round(setup.args.routed_share * len(order)) :]
            route.update(whole=video, kept=kept, tables=tables and tuple(table[kept] for table in tables))
            kwargs = kwargs | {"hidden_states": video[:, kept]}
        return args, kwargs | {"image_rotary_emb": route["tables"]}

    def rejoin(block: nn.Module, args: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return route["whole"].index_copy(1, route["kept"], output[0]), output[1]

    with ExitStack() as hooks:
        for block in middle:
            hooks.enter_context(block.register_forward_pre_hook(leave, with_kwargs=True))
        hooks.enter_context(middle[-1].register_forward_hook(rejoin))
        return train_cogvideox_lora.step_loss(setup, model, batch)


def main(argv: list[str] | None = None) -> None:
    train_cogvideox_lora.main(argv, Script(train_cogvideox_lora.make_model, step_loss, add_flags=add_flags))


if __name__ == "__main__":
    run_script(main)
