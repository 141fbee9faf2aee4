"""A world model: an image-to-video adapter that follows an action for each frame, and rolls out long videos.

    python -m recipes.world_model --pretrained_model_name_or_path zai-org/CogVideoX-5b-I2V --data_root episodes \\
        --actions actions --action_size 4 --id_token game
    python -m recipes.world_model --config cogvideox-lora/config.yaml --init_lora cogvideox-lora --sample_only \\
        --data_root starts --rollout_actions plan.npy --output_dir rollouts

--actions names each episode's array of (frames, --action_size), such as actions/a.npy for a.mp4, in --data_root.
A row is the action that led to that frame, so the first is not used. Only the frames that --fps picks count,
so set --fps to the episodes' own. Training takes overlapping windows of the episodes, one every second.

A sample is several chunks, each of which starts from the last frame of the one before. The second command makes one for
each picture in the folder starts/. It follows --rollout_actions, of which N chunks take N * (frames - 1) + 1 rows.
Without that flag, a sample needs a clip with actions of its own, and repeats those --chunks times.
"""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_cogvideox_lora
import train_full_fsdp
import trainer
from trainer import Batch, Extra, Script, Setup, Transformer, UserError, number


def add_flags(flag: Callable[..., None]) -> None:
    flag("actions", str, None, "each episode's actions: a column, a list file or a folder", required=True)
    flag("action_size", number(int, 1), None, "the numbers in one frame's action", required=True, fixed=True)
    flag("chunks", number(int, 1, 100), 2, "how many chunks a sample has, without --rollout_actions")
    flag("rollout_actions", Path, None, "a .npy file of the actions that samples follow")
    flag("window_stride", float, 1.0, "the seconds between the starts of an episode's windows")
    flag("fsdp", bool, False, "train with the loop of train_full_fsdp.py")


def clip_extras(args: Namespace) -> dict[str, Extra]:
    actions = trainer.tensor_file(args.actions, follows="frames")
    return {"actions": actions, "no_text": trainer.rewritten_caption(lambda text: "")}


def make_model(setup: Setup) -> Transformer:
    if not setup.base.takes_image:
        raise UserError(f"a world model starts from a frame, so it needs an I2V model, and not {setup.base.kind}")
    model = train_full_fsdp.make_model(setup)  # it suits both loops: it adds an adapter if there is a --rank
    width = model.config.num_attention_heads * model.config.attention_head_dim
    frames_per_token = 4 * (model.config.patch_size_t or 1)
    last_layer = nn.Linear(256, width, bias=False)
    nn.init.zeros_(last_layer.weight)  # so that training starts from the base model
    model.action_embed = nn.Sequential(nn.Linear(frames_per_token * setup.args.action_size, 256), nn.SiLU(), last_layer)
    return model


def group_actions(setup: Setup, actions: Tensor) -> Tensor:
    """Turn (batch, frames, action) into a row for each latent frame, which holds the actions of its four frames."""
    if actions.shape[2:] != (setup.args.action_size,):
        raise UserError(f"an action has the shape {list(actions.shape[2:])}, and --action_size says otherwise")
    # The first latent frame is the given image, so no action has led to it.
    later = actions[:, 1:].float().unflatten(1, (-1, 4)).flatten(2)  # (batch, latent frames - 1, 4 * action)
    with_first = F.pad(later, (0, 0, 1, 0))  # a row of zeros in front
    return trainer.pad_frames(setup.base, with_first)


def predict(setup: Setup, model: Transformer, inputs: dict[str, Any], batch: Batch) -> Tensor:
    """Run the model with each frame's actions added to that frame's tokens."""
    by_latent_frame = group_actions(setup, batch.extras["actions"]).to(setup.device, setup.dtype)
    by_token_frame = by_latent_frame.unflatten(1, (-1, model.config.patch_size_t or 1)).flatten(2)
    embedded = model.action_embed(by_token_frame)  # (batch, frames of tokens, width)
    text_tokens = inputs["encoder_hidden_states"].shape[1]

    def add_actions(module: nn.Module, positional: tuple, tokens: Tensor) -> Tensor:
        tokens_per_frame = (tokens.shape[1] - text_tokens) // embedded.shape[1]
        for_video = embedded.repeat_interleave(tokens_per_frame, dim=1)
        return tokens + F.pad(for_video, (0, 0, text_tokens, 0))  # the text's tokens come first

    with model.patch_embed.register_forward_hook(add_actions):
        return model(**inputs).sample


def step_loss(setup: Setup, model: Transformer, batch: Batch) -> dict[str, Tensor]:
    inputs, target = trainer.make_inputs(setup.base, batch, setup.device, setup.dtype)
    errors = F.mse_loss(predict(setup, model, inputs, batch).float(), target, reduction="none")
    return {"loss": trainer.masked_mean(errors, batch.mask)}


def planned_actions(args: Namespace, batch: Batch) -> list[Tensor]:
    """Return each chunk's actions as (1, frames, action). Two chunks share a frame, and so its row."""
    if not args.rollout_actions:
        if "actions" not in batch.extras:
            raise UserError(f"{batch.samples[0].clip} has no actions of its own: give --rollout_actions")
        return [batch.extras["actions"]] * args.chunks
    try:
        plan = torch.from_numpy(np.load(args.rollout_actions))
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise UserError(f"--rollout_actions {args.rollout_actions} is no .npy file of numbers: {error}") from error
    frames = 4 * batch.latents.shape[1] - 3
    if plan.shape[1:] != (args.action_size,) or len(plan) < frames:
        raise UserError(f"--rollout_actions is {list(plan.shape)}, and one chunk needs [{frames}, {args.action_size}]")
    # The count does not go by this clip's length, since under FSDP all processes must call the model equally often.
    count = max(1, (len(plan) - 1) // max(1, args.max_num_frames - 1))
    starts = [chunk * (frames - 1) for chunk in range(count)]
    print(f"following {args.rollout_actions}: the chunks take {starts[-1] + frames} of its {len(plan)} rows")
    return [plan[None, start : start + frames] for start in starts]


def sample(setup: Setup, model: Transformer, batch: Batch) -> Tensor:
    vae = trainer.load_vae(setup.base, setup.device, setup.dtype, setup.args.enable_tiling)
    chunks: list[Tensor] = []
    for actions in planned_actions(setup.args, batch):
        batch = batch.replace(extras={**batch.extras, "actions": actions})
        latents = trainer.denoise(setup, model, batch, predict, negative=batch.extras["no_text"])
        video = trainer.to_uint8(trainer.decode_pixels(vae, trainer.vae_latents(setup.base, latents))).cpu()
        chunks.append(video[:, 1:] if chunks else video)  # a later chunk's first frame is there already

        noise = torch.randn(batch.noise.shape, generator=batch.samples[0].generator)
        batch = batch.replace(image=trainer.encode_pixels(vae, video[:, -1:]).cpu(), noise=noise)
    return torch.cat(chunks, dim=1)


def main(argv: list[str] | None = None) -> None:
    args = trainer.parse_flags(argv, sharded=False, add_flags=add_flags)
    script = Script(
        make_model,
        step_loss,
        add_flags=add_flags,
        clip_extras=clip_extras,
        sample=sample,
        refuses=["frame_schedule", "random_flip", "last_frame"],  # mirrored, an action would mean its opposite
    )
    loop = train_full_fsdp if args.fsdp else train_cogvideox_lora
    loop.main(argv, script)


if __name__ == "__main__":
    trainer.run_script(main)
