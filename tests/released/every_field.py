"""A user's script that uses each field of `Script` and each kind of extra."""

import torch
from torch import nn

import train_cogvideox_lora
from trainer import (
    Script,
    encoded,
    make_inputs,
    masked_mean,
    number,
    paired_image,
    paired_mask,
    paired_video,
    rewritten_caption,
    run_script,
    tensor_file,
)


def add_flags(flag):
    flag("gain_lr", number(float, above=0), 0.05, "of the gain")


def load_encoder(device, factor):
    return lambda frames: factor * frames.float().mean(dim=(0, 2, 3)) / 255


def clip_extras(args):
    return {
        "twin": paired_video("controls"),
        "picture": paired_image("masks"),
        "mask": paired_mask("masks"),
        "weight": tensor_file("tensors"),
        "colour": encoded(load_encoder, 2.0),
        "shouted": rewritten_caption(str.upper),
    }


def make_model(setup):
    model = train_cogvideox_lora.make_model(setup)
    model.gain = nn.Linear(3, 1)
    return model


def parameter_groups(setup, params):
    return [{"params": [p for name, p in params.items() if name.startswith("gain.")], "lr": setup.args.gain_lr}]


def predict(setup, model, inputs, batch):
    extras = {name: batch.extras[name].to(setup.device) for name in ("twin", "picture", "colour", "shouted")}
    hint = (extras["twin"] + extras["picture"]) * model.gain(extras["colour"]).view(-1, 1, 1, 1, 1)
    text = (inputs["encoder_hidden_states"] + extras["shouted"]) / 2
    return model(**inputs | {"hidden_states": inputs["hidden_states"] + hint, "encoder_hidden_states": text}).sample


def step_loss(setup, model, batch):
    inputs, target = make_inputs(setup.base, batch, setup.device, setup.dtype)
    errors = (predict(setup, model, inputs, batch).float() - target).square()
    weights = batch.extras["weight"].view(-1, 1, 1, 1, 1)
    return {"loss": masked_mean(weights * errors, batch.extras["mask"]), "plain": torch.mean(errors)}


def main(argv=None):
    train_cogvideox_lora.main(argv, Script(make_model, step_loss, add_flags, clip_extras, parameter_groups, predict))


if __name__ == "__main__":
    run_script(main)
