"""Record what a release promises, for test_released.py. Run it in a checkout of that release:

    python tests/released/record.py tests/released/COMMIT

It writes the release's scripts, its public names and flags (interface.json), and what some short runs leave on disk
(stored.zip). The folder must already hold an every_field.py: a user's script, written against that release.
"""

import ast
import contextlib
import importlib
import inspect
import json
import re
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

SCRIPTS = ("train_cogvideox_lora", "train_full_fsdp", "sample", "export", "benchmark", "prepare")
FLAGS = "--latent_cache_dir cache --max_train_steps 4 --checkpointing_steps 2 --learning_rate 1e-2 --epsilon 1e-5"
FLAGS += " --use_ema --ema_decay 0.5 --random_flip --caption_dropout_p 0.3 --train_batch_size 2 --eval_steps 2"
FLAGS += " --max_num_frames 9 --height 32 --width 48 --fps 8"
PREPARE_FLAGS = "--data_root footage --caption_model none --seconds 3"
LORA = "train_cogvideox_lora"
# Each stored run's folder, with its script and its own flags.
RUNS = {
    "lora": (LORA, "--data_root clips --rank 2 --lora_alpha 6 --lora_formats peft kohya comfyui"),
    "fsdp": ("train_full_fsdp", "--data_root clips"),
    "pairs": (LORA, "--data_root clips --rank 2 --controls controls --masks masks"),
    "last_frame": (LORA, "--data_root clips --rank 2 --last_frame 0.5 --pretrained_model_name_or_path i2v"),
    "windows": (LORA, "--data_root footage --rank 2 --windows 0 --auto_buckets --id_token zxq"),
    "every_field": ("every_field", "--data_root clips --rank 2 --validation_prompt a --num_inference_steps 1"),
    "dpo": ("recipes.dpo", "--data_root clips --rank 2 --rejected controls --dpo_beta 5"),
    "preserve": ("recipes.preserve", "--data_root clips --rank 2 --id_token zxq"),
    "controlnet": ("recipes.controlnet", "--data_root clips --controls controls --control_blocks 1"),
}


def parameters(function):
    """Each parameter's name and kind, and its default if it has one."""
    found = []
    for p in inspect.signature(function).parameters.values():
        default = None if p.default is p.empty else re.sub(r" at 0x\w+| from '[^']*'", "", repr(p.default))
        found.append([p.name, p.kind.name, default])
    return found


def describe(value):
    if inspect.isclass(value) and not issubclass(value, Exception):
        members = {name: describe(member) for name, member in vars(value).items() if not name.startswith("_")}
        return {"parameters": parameters(value), "members": members}
    if inspect.isfunction(inspect.unwrap(value) if callable(value) else value):
        return {"parameters": parameters(value)}
    return {}


def defined_names(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            yield from (n.id for n in names if isinstance(n.ctx, ast.Store))


def flag_defaults(parser):
    return {option: repr(action.default) for action in parser._actions for option in action.option_strings}


def script_flags(name):
    """The flags of a script that makes its parser only to use it at once."""
    with mock.patch("argparse.ArgumentParser.parse_known_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            importlib.import_module(name).main([])
        return flag_defaults(parse.call_args.args[0])


def interface():
    from common.flags import make_parser

    files = [path for folder in ("common", "preparation", "recipes") for path in Path(folder).rglob("[!_]*.py")]
    modules = {}
    for path in [*sorted(files), *(Path(f"{name}.py") for name in SCRIPTS)]:
        module = importlib.import_module(".".join(path.with_suffix("").parts))
        names = [name for name in defined_names(path) if not name.startswith("_") and hasattr(module, name)]
        modules[module.__name__] = {name: describe(getattr(module, name)) for name in names}
    flags = {"lora": flag_defaults(make_parser(False)), "fsdp": flag_defaults(make_parser(True))}
    return {"modules": modules, "flags": flags | {name: script_flags(name) for name in SCRIPTS[2:]}}


def make_inputs():
    """Two models, clips with a file of each kind paired with them, and raw footage, in the working folder."""
    import reels
    import torch
    from PIL import Image

    from common import tiny, video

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
    for folder in ("masks", "tensors"):
        Path("clips", folder).mkdir()
    for index in range(3):
        video.write_video(
            Path(f"clips/controls/{index:03}.mp4"), tiny.moving_square("blue", "left", level=index / 2), 8
        )
        video.to_pil(tiny.moving_square("yellow", "right")[3 * index]).save(f"clips/masks/{index:03}.png")
        torch.save(torch.tensor([1.0 + index]), f"clips/tensors/{index:03}.pt")
    frames = [*reels.shot(0, 3, (64, 96)), *reels.barred(reels.shot(1, 1.5, (48, 96)), 8, 8, 0, 0)]
    reels.write(Path("footage/reel.mp4"), frames, options={"crf": "30"})
    Path("footage/reel.txt").write_text("a pan")
    Image.fromarray(reels.shot(2, 1, (64, 96))[0].copy()).save("footage/photo.jpg")


def store_runs(target):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        make_inputs()
        importlib.import_module("prepare").main(PREPARE_FLAGS.split())
        for name, (script, flags) in RUNS.items():
            words = f"--pretrained_model_name_or_path model {FLAGS} {flags} --output_dir {name}".split()
            importlib.import_module(script).main(words)
        # The cache's notes and the model card name this machine; the last checkpoint is only weight.
        left_out = ("notes", "README.md", "checkpoint-4", "report.html", ".lock")
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and not set(path.parts) & set(left_out):
                    archive.write(path)


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(Path.cwd()), str(Path.cwd() / "tests"), str(out)]
    (out / "recipes").mkdir(exist_ok=True)
    for path in [*(Path(f"{name}.py") for name in SCRIPTS), *Path("recipes").glob("[!_]*.py")]:
        shutil.copy(path, out / path)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items()]
    (out / "interface.json").write_text("{\n" + ",\n".join(lines).replace('}}, "', '}},\n"') + "\n}\n")
    store_runs(out / "stored.zip")
