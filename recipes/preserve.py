"""Teach a trigger word without changing what other prompts give. It needs no regularisation clips.

    python -m recipes.preserve --pretrained_model_name_or_path zai-org/CogVideoX-5b --data_root clips --id_token zxq

Each clip is also denoised under its caption without the trigger word, where the adapter is held to the base model's
output. So name the kind of thing in the captions: "zxq a dog runs" teaches your dog, and keeps "a dog runs" as it was.
A step makes three forward and two backward passes, in place of one each. `drift` is how far the adapter has strayed.
"""

import re
from argparse import Namespace
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import train_cogvideox_lora
from trainer import (
    Batch,
    Extra,
    Script,
    Setup,
    Transformer,
    UserError,
    adapter_off,
    keep_frames,
    make_inputs,
    masked_mean,
    number,
    rewritten_caption,
    run_script,
)


def add_flags(flag: Callable[..., None]) -> None:
    flag("preserve_weight", number(float, above=0), 1.0, "how firmly the adapter is held to the base model")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    if not args.id_token:
        raise UserError("this recipe needs the trigger word, as --id_token")
    if args.class_data_dir:
        raise UserError("this recipe takes the place of regularisation clips: drop --class_data_dir")
    trigger = re.compile(rf"(?<!\w){re.escape(args.id_token)}(?!\w)")  # as a whole word

    def without_trigger(caption: str) -> str:
        words = trigger.sub("", caption).split()  # wherever it stands, not only at the start
        return " ".join(words)

    return {"plain_text": rewritten_caption(without_trigger)}


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    batch, inputs, target = keep_frames(setup.base, batch, inputs, target)
    plain_text = batch.extras["plain_text"].to(setup.device, setup.dtype)
    plain_inputs = inputs | {"encoder_hidden_states": plain_text}
    with torch.no_grad(), adapter_off(model):
        base_prediction = model(**plain_inputs).sample.float()

    # With the trigger word, the adapter learns the clip.
    errors = F.mse_loss(model(**inputs).sample.float(), target, reduction="none")
    learning = masked_mean(errors, batch.mask)
    # Without the trigger word, the adapter should change nothing.
    drift = F.mse_loss(model(**plain_inputs).sample.float(), base_prediction)

    loss = learning + setup.args.preserve_weight * drift
    return {"loss": loss, "learning": learning, "drift": drift}


def main(argv: list[str] | None = None) -> None:
    script = Script(train_cogvideox_lora.make_model, step_loss, add_flags=add_flags, clip_extras=clip_extras, passes=2)
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
