"""Record what a release promises, for test_released.py. Run it in a checkout of that release:

    python tests/released/record.py tests/released/COMMIT

It copies the release's two full scripts, and zips what some short runs leave on disk. Only the latest release's scripts
are kept, so delete those of the one before.
"""

import contextlib
import importlib
import runpy
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

LORA, FSDP = "train_cogvideox_lora", "train_full_fsdp"
COMMON = "--pretrained_model_name_or_path model --max_train_steps 4 --checkpointing_steps 2 --learning_rate 1e-2"
COMMON += " --max_num_frames 9 --height 32 --width 48 --fps 8 --train_batch_size 2"
FLAGS = f"{COMMON} --latent_cache_dir cache --epsilon 1e-5 --use_ema --ema_decay 0.5 --random_flip"
FLAGS += " --caption_dropout_p 0.3 --eval_steps 2"
MINIMAL_FLAGS = (
    f"{COMMON} --data_root captioned --rank 2 --lr_scheduler linear --max_train_steps 20 --output_dir minimal"
)
PREPARE_FLAGS = "--data_root footage --caption_model none --seconds 3"
# Each stored run's folder, with its script and its own flags. Earlier releases have only some of them.
RUNS = {
    "lora": (LORA, "--data_root clips --rank 2 --lora_alpha 6 --lora_formats peft kohya"),
    "fsdp": (FSDP, "--data_root clips"),
    "pairs": (LORA, "--data_root clips --rank 2 --controls controls --masks masks"),
    "last_frame": (LORA, "--data_root clips --rank 2 --last_frame 0.5 --pretrained_model_name_or_path i2v"),
    "windows": (LORA, "--data_root footage --rank 2 --windows 0 --auto_buckets --id_token zxq"),
    "every_field": ("released.every_field", "--data_root clips --rank 2 --validation_prompt a --num_inference_steps 1"),
    "dpo": ("recipes.dpo", "--data_root clips --rank 2 --rejected controls --dpo_beta 5"),
    "preserve": ("recipes.preserve", "--data_root clips --rank 2 --id_token zxq"),
    "controlnet": ("recipes.controlnet", "--data_root clips --controls controls --control_blocks 1"),
    "distill": ("recipes.distill", "--data_root clips --rank 2 --critic_steps 1 --num_inference_steps 2"),
    "inpaint": ("recipes.inpaint", "--data_root clips --rank 2 --paint masks"),
    "muon": (LORA, "--data_root clips --rank 2 --optimizer muon --frame_schedule 2:0.75 --eval_share 0.3"),
    # This one leaves open every default, and every rule for reading data, that a later release has changed.
    "defaults": (
        LORA,
        "--dataset_name mixed --rank 2 --max_num_frames 17 --id_token zxq --lr_scheduler linear --learning_rate 1"
        " --eval_share 0.2 --masks . --allow_missing_masks --frame_schedule 2:0.75 --max_train_steps 8",
    ),
}


def command(name):
    """The command line that made a stored run."""
    return f"{FLAGS} {RUNS[name][1]} --output_dir {name}".split()


def run_minimal(path, flags):
    with mock.patch.object(sys, "argv", [str(path), *flags.split()]):
        runpy.run_path(str(path))


def make_inputs():
    """Two models, clips with a file of each kind paired with them, and raw footage, in the working folder."""
    import reels
    import torch
    from PIL import Image

    from tools import tiny
    from trainer.files import video

    sizes = {"num_attention_heads": 1, "attention_head_dim": 16, "time_embed_dim": 8, "text_embed_dim": 8}
    for folder, kind in (("model", "5b"), ("i2v", "1.5-5B-I2V")):
        tiny.make_tiny_model(
            Path(folder),
            kind,
            transformer=sizes | {"max_text_seq_length": 32},
            vae={"block_out_channels": (2, 2, 2, 2), "norm_num_groups": 1},
            text_encoder={"d_model": 8, "d_ff": 8, "d_kv": 2},
        )
    tiny.make_clips(Path("clips"), 3)
    shutil.copytree("clips/videos", "captioned")
    for folder in ("masks", "tensors"):
        Path("clips", folder).mkdir()
    for index in range(3):
        video.write_video(
            Path(f"clips/controls/{index:03}.mp4"), tiny.moving_square("blue", "left", level=index / 2), 8
        )
        video.to_pil(tiny.moving_square("yellow", "right")[3 * index]).save(f"clips/masks/{index:03}.png")
        torch.save(torch.tensor([1.0 + index]), f"clips/tensors/{index:03}.pt")
        Path(f"captioned/{index:03}.txt").write_text(f"square {index}")
    frames = [*reels.shot(0, 3, (64, 96)), *reels.barred(reels.shot(1, 1.5, (48, 96)), 8, 8, 0, 0)]
    reels.write(Path("footage/reel.mp4"), frames, options={"crf": "30"})
    Path("footage/reel.txt").write_text("a pan")
    Image.fromarray(reels.shot(2, 1, (64, 96))[0].copy()).save("footage/photo.jpg")

    lengths = {"train/a.mp4": 2.5, "train/b.mp4": 2.5, "train/c.mp4": 1.5, "train/d.mp4": 1.2, "test/e.mp4": 2.5}
    for seed, (name, seconds) in enumerate(lengths.items()):
        reels.write(Path("mixed", name), reels.shot(seed, seconds, (32, 48)), options={"crf": "30"})
    Image.fromarray(reels.shot(9, 1, (32, 48))[0].copy()).save("mixed/train/f.jpg")
    rows = "".join(f"{name},zxq a pan\n" for name in [*lengths, "train/f.jpg"])
    Path("mixed/metadata.csv").write_text(f"file_name,text\n{rows}")
    late = torch.zeros(20, 3, 32, 48, dtype=torch.uint8)
    late[14:] = 255
    for name in "abcd":
        video.write_video(Path(f"mixed/train/{name}-masklabel.mp4"), late, 8)


def store_runs(root, target):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_inputs()
        importlib.import_module("prepare").main(PREPARE_FLAGS.split())
        for name, (script, _) in RUNS.items():
            importlib.import_module(script).main(command(name))
        run_minimal(root / "train_minimal.py", MINIMAL_FLAGS)
        # The cache's notes and the model card name this machine; the later checkpoints are only weight.
        left_out = {"notes", "README.md", "report.html", ".lock", *(f"checkpoint-{step}" for step in (4, 6, 8, 20))}
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and not set(path.parts) & left_out:
                    archive.write(path)


if __name__ == "__main__":
    out, root = Path(sys.argv[1]).resolve(), Path.cwd()
    sys.path[:0] = [str(root), str(Path(__file__).resolve().parents[1])]
    out.mkdir(exist_ok=True)
    for name in (LORA, FSDP):
        shutil.copy(f"{name}.py", out)
    store_runs(root, out / "stored.zip")
