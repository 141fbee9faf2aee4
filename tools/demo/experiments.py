"""The demo's experiments: restoring a degraded clip, following actions for two chunks, and raising a reward."""

import itertools
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recipes import restore, reward, world_model
from tools.demo.pairs import as_image_model, cases
from tools.demo.parts import FOLDER, SIDE, SIZE, Outcome, generate, read_path, square_on, training_flags
from tools.tiny import DIRECTIONS, TINY_SHAPE
from trainer.files.metrics import read_metrics
from trainer.files.video import read_frames, to_pil, write_video

FRAMES = TINY_SHAPE.frames
SPEED = 2  # pixels a frame, for an action of 1
ROOM = SIZE[1] - SIDE  # the places from left to right that the square can have


def restore_degraded_clips(base: Path) -> Outcome:
    """Train the restoration recipe, and check that its videos of held-out clips are nearer to them than its inputs."""
    for name, count, seed in (("restore-clips", 150, 0), ("restore-held-out", 6, 3)):
        for index, (colour, path) in enumerate(cases(count, seed, corners=3)):
            write_video(FOLDER / name / f"{index}.mp4", square_on(path, colour), fps=8)
    more = f"--id_token square --eval_data_root {FOLDER}/restore-held-out --max_train_steps 700 --train_batch_size 3"
    more += " --rank 32 --learning_rate 3e-3 --max_blur 6 --max_shrink 8 --max_noise 100 --num_inference_steps 10"
    restore.main(training_flags(base, "restore", FOLDER / "restore-clips", more))

    last = read_metrics(FOLDER / "restore/metrics.csv")[-1]
    psnr = float(last["eval_psnr"])
    input_psnr = float(last["eval_input_psnr"])
    print(f"restoration: a PSNR of {psnr:.1f} dB on held-out clips, whose degraded inputs have {input_psnr:.1f}")
    row = []
    for video in sorted(FOLDER.glob("restore/samples/step-000700-*"))[:6]:
        row.append((video.stem.rpartition("-")[2], read_frames(video, range(FRAMES), SIZE)))
    return Outcome(row, faults=[] if psnr > input_psnr else ["restoration"])


def _episode(generator: torch.Generator, frames: int) -> tuple[Tensor, Tensor]:
    """Return a square's path and the action of each frame: -1 or 1 for left or right, which changes now and then."""
    top = int(torch.randint(SIZE[0] - SIDE + 1, (), generator=generator))
    lefts = [int(torch.randint(ROOM + 1, (), generator=generator))]
    actions = [1 if lefts[0] < ROOM / 2 else -1]
    for turns in (torch.rand(frames - 1, generator=generator) < 0.12).tolist():
        action = -actions[-1] if turns else actions[-1]
        if not 0 <= lefts[-1] + SPEED * action <= ROOM:
            action = -action
        actions.append(action)
        lefts.append(lefts[-1] + SPEED * action)
    return torch.tensor([(top, left) for left in lefts]), torch.tensor(actions).float()[:, None]


def follow_actions(base: Path) -> Outcome:
    """Train the world model, and roll out each two directions from one unseen frame."""
    episodes = FOLDER / "episodes"
    (episodes / "actions").mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    for index in range(40):
        path, actions = _episode(generator, frames=33)
        write_video(episodes / f"{index}.mp4", square_on(path, "red"), fps=8)
        np.save(episodes / f"actions/{index}.npy", actions.numpy())
    more = "--actions actions --action_size 1 --id_token game --window_stride 0.5"
    more += (
        " --fsdp --max_train_steps 1200 --learning_rate 2e-3"  # all weights, since this base has never seen an image
    )
    world_model.main(training_flags(as_image_model(base), "world", episodes, more))

    row, faults = [], []
    for first, second in itertools.product(DIRECTIONS, DIRECTIONS):
        video = _roll_out(first, second)
        lefts = read_path(video)[:: FRAMES - 1, 1]  # at the start, and at the end of each chunk
        moves = lefts.diff().tolist()
        print(f"actions {first}, then {second}: the square moves {moves[0]:+.0f}, then {moves[1]:+.0f} pixels")
        for direction, move in zip((first, second), moves):
            if move * _sign(direction) < SPEED * (FRAMES - 1) / 2:
                faults.append(f"actions {first}, then {second}")
        row.append((f"{first}, then {second}", video[::2]))
    return Outcome(row, faults)


def _sign(direction: str) -> int:
    return 1 if direction == "right" else -1


def _roll_out(first: str, second: str) -> Tensor:
    """Sample two chunks from a frame that leaves room for both moves. A turn back starts in the middle."""
    start = ROOM // 2 - _sign(first) * ROOM // 2 if first == second else ROOM // 2
    picture = FOLDER / "start.png"
    to_pil(square_on(torch.tensor([(7, start)]), "red")[0]).save(picture)
    actions = [_sign(first)] * FRAMES + [_sign(second)] * (FRAMES - 1)
    np.save(FOLDER / "plan.npy", np.array(actions, dtype=np.float32)[:, None])

    run = FOLDER / "world"
    out = FOLDER / f"world-{first}-{second}"
    flags = f"--fsdp --config {run}/config.yaml --init_lora {run} --sample_only --output_dir {out}"
    flags += f" --validation_prompt game --validation_images {picture} --rollout_actions {FOLDER}/plan.npy"
    world_model.main(f"{flags} --num_inference_steps 20 --guidance_scale 1".split())
    return read_frames(next(out.glob("samples/*.mp4")), range(2 * FRAMES - 1), SIZE)


def raise_a_reward(base: Path) -> Outcome:
    """Train the reward recipe on one direction of each colour, and check the other direction in the stock pipeline.

    A colour that is left out of training altogether does not reliably gain on so small a model.
    """
    from diffusers import CogVideoXPipeline

    seen = ["a red square moving left", "a green square moving right", "a blue square moving left"]
    unseen = ["a red square moving right", "a green square moving left", "a blue square moving right"]
    (FOLDER / "prompts.txt").write_text("\n".join(seen))
    more = f"--prompt_file {FOLDER}/prompts.txt --max_train_steps 40 --train_batch_size 2 --learning_rate 7e-4"
    more += " --rank 16 --num_inference_steps 8 --guidance_scale 2"
    reward.main(training_flags(base, "reward", FOLDER, more))

    pipeline = CogVideoXPipeline.from_pretrained(base)
    before = torch.stack([generate(pipeline, prompt) for prompt in unseen])
    pipeline.load_lora_weights(FOLDER / "reward")
    after = torch.stack([generate(pipeline, prompt) for prompt in unseen])
    rewards_before = reward.reward(before / 127.5 - 1)
    rewards_after = reward.reward(after / 127.5 - 1)
    print(f"the reward of unseen prompts goes from {rewards_before.mean():.2f} to {rewards_after.mean():.2f}")

    row = []
    for old, new in zip(before, after):
        row += [("before the reward", old), ("more colourful", new)]
    return Outcome(row, faults=[] if (rewards_after > rewards_before).all() else ["the reward"])
