import csv
import json
import linecache
import os
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import load_file

from common.checkpointing import named_trainable, read_weights
from trainer.model.cogvideox import make_inputs
from trainer.model.loading import load_transformer
from trainer.model.lora import add_lora

ROOT = Path(__file__).resolve().parent.parent
RELEASES = ROOT / "tests/released"
FIRST_RELEASE, LATEST_RELEASE = RELEASES / "fdba23b", RELEASES / "ef6b539"
CPU = torch.device("cpu")
_TORCHRUN = """
import gc
gc.disable()
import worker, peft, torch.distributed.fsdp, torch.distributed.run
from diffusers import CogVideoXImageToVideoPipeline, CogVideoXPipeline
gc.freeze()
gc.enable()
torch.distributed.run.main()
"""


class Latents:
    """A dataset of random rows for the tiny models, each made when it is asked for."""

    def __init__(self, count):
        self.count, self.asked = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        self.asked.append(range(self.count)[number])
        sizes, generator = {"latents": (3, 16, 4, 6), "text": (34, 32)}, torch.Generator().manual_seed(number)
        return {name: torch.randn(size, generator=generator) for name, size in sizes.items()}


def edited_script(path, edits=None):
    """A script as a module, with each piece of its text in `edits` replaced."""
    text = path.read_text()
    for old, new in (edits or {}).items():
        assert text.count(old) == 1, f"{path.name} has {old!r} {text.count(old)} times"
        text = text.replace(old, new)
    module = types.ModuleType(path.stem)
    linecache.cache[str(path)] = (len(text), None, text.splitlines(True), str(path))  # for the run's copy of it
    exec(compile(text, str(path), "exec"), vars(module))
    return module


SECTIONS = dict(
    re.findall(r"\n## ([^\n]*)\n(?:(?!\n## ).)*?```diff\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.S)
)


def with_diff(title, fsdp):
    """A script with the diff of the section of docs/hacking.md whose title begins so."""
    edits = {}
    for hunk in next(diff for name, diff in SECTIONS.items() if name.startswith(title)).split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        edits[old] = new
    return edited_script(ROOT / ("train_full_fsdp.py" if fsdp else "train_cogvideox_lora.py"), edits)


def column(out, name):
    with open(out / "metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def weights(out):
    """What a run exported, adapter or transformer."""
    adapter = out / "pytorch_lora_weights.safetensors"
    return load_file(adapter) if adapter.exists() else read_weights(out / "transformer")


def identical(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def error(a, b, origin=None):
    """The distance from a to b, relative to b (or to how far b has moved from `origin`)."""
    assert a.keys() == b.keys()
    apart = sum((a[name].double() - b[name].double()).square().sum() for name in b)
    size = sum((b[name].double() - (origin[name] if origin else 0)).square().sum() for name in b)
    return (apart / size).sqrt().item()


def adapted(base, dtype=torch.float32, stock=False, targets=("to_q", "to_k", "to_v", "to_out.0"), alpha=8):
    """The tiny transformer with a random rank-4 adapter: ours, or peft's as it comes."""
    from peft import LoraConfig

    model = load_transformer(base, dtype)
    if stock:
        model.add_adapter(LoraConfig(r=4, lora_alpha=alpha, target_modules=list(targets)))
    else:
        add_lora(model, 4, alpha, targets)
    generator = torch.Generator().manual_seed(1)
    for p in named_trainable(model).values():
        p.data = 0.1 * torch.randn(p.shape, generator=generator)
    return model


def gradients(base, model, batch, dtype=torch.float32, device=CPU):
    inputs, target = make_inputs(base, batch, device, dtype)
    model.zero_grad()
    torch.nn.functional.mse_loss(model(**inputs).sample.float(), target).backward()
    return {name: p.grad.cpu() for name, p in named_trainable(model).items()}


def python(*arguments, cwd=ROOT, timeout=1800, **env):
    """Run Python in a process group of its own, which is killed whole on a timeout."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": ""} | env
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to its workers
            raise
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def launch(ranks, jobs, folder, **env):
    """Run several jobs (see worker.py) under one torchrun. Importing costs more than a job, so its ranks are forked."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    env = {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), "TORCHDYNAMO_DISABLE": "1"} | env
    options = f"--standalone --local_addr 127.0.0.1 --nproc_per_node {ranks} --start-method fork --run-path"
    return python("-c", _TORCHRUN, *options.split(), ROOT / "tests/worker.py", folder / "jobs.json", **env)
