"""Record what a release promises, for test_released.py. Run it in a checkout of that release:

    python tests/released/record.py tests/released/COMMIT

It writes the release's scripts, its public names (interface.json) and what two short runs leave on disk (stored.zip).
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

SCRIPTS = ("train_cogvideox_lora", "train_full_fsdp", "sample", "export", "benchmark")
FLAGS = "--pretrained_model_name_or_path model --data_root clips --latent_cache_dir cache --max_train_steps 4"
FLAGS += " --checkpointing_steps 2 --learning_rate 1e-2 --epsilon 1e-5 --use_ema --ema_decay 0.5 --random_flip"
FLAGS += " --caption_dropout_p 0.3 --train_batch_size 2 --eval_steps 2"


def parameters(function):
    """Each parameter's name and kind, and its default if it has one."""
    found = []
    for p in inspect.signature(function).parameters.values():
        default = None if p.default is p.empty else re.sub(r" at 0x\w+", "", repr(p.default))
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


def interface():
    from common.flags import make_parser

    modules = {}
    for path in [*sorted(Path("common").rglob("[!_]*.py")), *(Path(f"{name}.py") for name in SCRIPTS)]:
        module = importlib.import_module(".".join(path.with_suffix("").parts))
        names = [name for name in defined_names(path) if not name.startswith("_") and hasattr(module, name)]
        modules[module.__name__] = {name: describe(getattr(module, name)) for name in names}
    flags = {"lora": flag_defaults(make_parser(False)), "fsdp": flag_defaults(make_parser(True))}
    return {"modules": modules, "flags": flags}


def store_runs(target):
    import train_cogvideox_lora
    import train_full_fsdp
    from common import tiny

    sizes = {"num_attention_heads": 1, "attention_head_dim": 16, "time_embed_dim": 8, "text_embed_dim": 8}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tiny.make_tiny_model(
            Path("model"),
            "5b",
            transformer=sizes | {"max_text_seq_length": 32},
            vae={"block_out_channels": (2, 2, 2, 2), "norm_num_groups": 1},
            text_encoder={"d_model": 8, "d_ff": 8, "d_kv": 2},
        )
        tiny.make_clips(Path("clips"), 3)
        formats = "--lora_formats peft kohya comfyui"
        train_cogvideox_lora.main(f"{FLAGS} --output_dir lora --rank 2 --lora_alpha 6 {formats}".split())
        train_full_fsdp.main(f"{FLAGS} --output_dir fsdp".split())
        # The cache's notes and the model card name this temporary folder; the last checkpoint is only weight.
        left_out = ("notes", "README.md", "checkpoint-4", "report.html", ".lock")
        with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(Path().rglob("*")):
                if path.is_file() and not set(path.parts) & set(left_out):
                    archive.write(path)


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    out = Path(sys.argv[1]).resolve()
    out.mkdir(parents=True, exist_ok=True)
    for script in SCRIPTS:
        shutil.copy(f"{script}.py", out)
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items()]
    (out / "interface.json").write_text("{\n" + ",\n".join(lines).replace('}}, "', '}},\n"') + "\n}\n")
    store_runs(out / "stored.zip")
