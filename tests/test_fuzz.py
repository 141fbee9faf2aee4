"""Whatever is in a file, each of our readers gives a result or a UserError. Seeded, so a failure repeats."""

import copy
import json
import os
import random
import shutil
import sys
import time
import zipfile
from collections import Counter
from contextlib import suppress

import pytest
import safetensors.torch
import torch
import yaml
from helpers import FIRST_RELEASE, weights
from torch import nn

import export
from common.checkpointing import LORA_FILES, write_adapter
from tools.tiny import moving_square
from trainer.data.footage import Footage
from trainer.errors import UserError
from trainer.files.metrics import read_metrics
from trainer.files.video import write_video
from trainer.model.adapter_files import read_adapter
from trainer.model.lora import check_adapter
from trainer.reports.report import write_report
from trainer.run.dataset import examine_data
from trainer.run.findings import accept_data
from trainer.run.folder import find_resume
from trainer.run.record import describe_run
from trainer.settings.asked import parse_flags
from trainer.settings.config_file import is_written_by_a_run
from trainer.settings.read import read_settings

ROUNDS = int(os.environ.get("COGTUNE_FUZZ_ROUNDS", 80))
PIECES = [
    b"\0",
    b'"',
    b",",
    b"\n",
    b"\r",
    b"\xff",
    b"\xef\xbb\xbf",
    b"{",
    b"}",
    b"[",
    b"]",
    b":",
    b"- ",
    b"null",
    b"true",
]
PIECES += [
    b"1e999",
    b"-1",
    b"9" * 5000,
    b"../",
    b"\\",
    b"&a ",
    b"*a",
    b"!!python/name:os.x ",
    b"\\ud800",
    b"? ",
    b"=",
    b"~x",
]
VALUES = [None, True, -1, 1e999, 10**400, "", "\0", "x" * 5000, [], [[]], {}, {"": None}, {"(": 1}, "--seed"]


def mutated(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, length = rng.randrange(len(content) + 1), rng.choice([0, 0, 1, 3, 40])
        content[at : at + length] = rng.choice([rng.choice(PIECES), rng.randbytes(length), b"", content[:length]])
    return bytes(content[: rng.randrange(len(content) + 1)] if rng.random() < 0.1 else content)


def with_odd_value(tree, rng):
    """The same JSON-like data, with one part of it replaced or removed."""
    if not isinstance(tree, dict | list) or not tree or rng.random() < 0.1:
        return rng.choice(VALUES)
    tree, key = copy.copy(tree), rng.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
    if rng.random() < 0.15:
        del tree[key]
    else:
        tree[key] = with_odd_value(tree[key], rng)
    return tree


def survives(read, path, make):
    """Both outcomes must occur, or the mutations are too wild or too tame to show anything."""
    outcomes = Counter()
    for seed in range(ROUNDS):
        path.write_bytes(make(random.Random(seed)))
        started = time.process_time()
        try:
            read()
            outcomes["read"] += 1
        except UserError:
            outcomes["refused"] += 1
        assert time.process_time() - started < 10, seed
    assert len(outcomes) == 2, outcomes


LISTINGS = {
    "a.txt": "a café\r\nby night",
    "videos.txt": "a.mp4\nb.mp4\n",
    "metadata.csv": 'file_name,text,n\na.mp4,"a cat, café",1\nb.mp4,a dog,2\n',
    "metadata.jsonl": '{"file_name": "a.mp4", "text": ["a cat"]}\n{"video": "b.mp4", "text": "a dog", "n": 1}\n',
    "metadata.json": '{"data": [{"file_name": "a.mp4", "text": "a cat"}, {"file_name": "b.mp4", "text": "b"}]}',
}


@pytest.mark.parametrize("name", LISTINGS)
def test_captions_lists_and_tables(name, model, flags, tmp_path):
    data = tmp_path / "data"
    for clip in ("a", "b") if name != "a.txt" else "a":
        write_video(data / f"{clip}.mp4", moving_square("red", "left"), 8)
    if name == "videos.txt":
        (data / "prompts.txt").write_text("a cat\na dog\n")
    args, base = read_settings(flags(tmp_path / "out", f"--data_root {data}"), sharded=False)

    def make(rng):
        if name == "metadata.json" and rng.random() < 0.5:
            return json.dumps(with_odd_value(json.loads(LISTINGS[name]), rng)).encode()
        return mutated(LISTINGS[name].encode(rng.choice(["utf-8", "utf-8", "utf-16", "cp1252"])), rng)

    survives(lambda: accept_data(args, examine_data(args, base), {}), data / name, make)


@pytest.mark.parametrize("name", ["written.yaml", "short.yaml", "a.toml"])
def test_configs(name, train, tmp_path):
    written = (train("--optimizer_args eps=1e-7 --video_resolution_buckets 9x32x48") / "config.yaml").read_bytes()
    texts = {
        "written.yaml": written,
        "short.yaml": b"rank: 4\nrandom_flip: yes\noptimizer_args: {betas: [0.5, 0.6]}\nset_by_script: [a]\na: 1\n",
        "a.toml": b'rank = 4\nuse_ema = true\ntarget_modules = ["to_q"]\n[optimizer_args]\neps = 1e-7\n',
    }

    def make(rng):
        if name != "a.toml" and rng.random() < 0.5:
            return yaml.safe_dump(with_odd_value(yaml.safe_load(texts[name]), rng)).encode()
        return mutated(texts[name], rng)

    path = tmp_path / name
    survives(lambda: (is_written_by_a_run(path), parse_flags(["--config", path], False)), path, make)


@pytest.mark.parametrize(
    "name", ["kohya.safetensors", "pytorch_lora_weights.safetensors", "peft/adapter_config.json", "a.bin"]
)
def test_adapters(name, tmp_path):
    layers = {"transformer_blocks.0.attn1.to_q": nn.Linear(3, 3)}
    write_adapter(tmp_path, dict.fromkeys(layers, (torch.ones(2, 3), torch.ones(3, 2))), LORA_FILES)
    torch.save(weights(tmp_path), tmp_path / "a.bin")
    content = (tmp_path / name).read_bytes()
    config = {"r": 2, "lora_alpha": 4, "alpha_pattern": {"to_q": 1}, "use_rslora": False}

    def make(rng):
        if rng.random() < 0.5 or name == "a.bin":
            return mutated(content, rng)
        odd = json.dumps(with_odd_value(config, rng))
        if name.endswith(".json"):
            return odd.encode()
        tensors = safetensors.torch.load(content)
        tensors[rng.choice(sorted(tensors))] = torch.ones(
            rng.choice([(), (0,), (2,), (0, 3), (2, 3), (3, 2), (2, 3, 1)])
        )
        return safetensors.torch.save(tensors, {"lora_config": odd})

    path = tmp_path / ("peft/adapter_model.safetensors" if name.endswith(".json") else name)
    survives(lambda: check_adapter(read_adapter(path, layers), layers, 2), tmp_path / name, make)


@pytest.mark.parametrize(
    "name",
    ["lora/checkpoint.json", "lora/state.pt", "lora/metrics.csv", "fsdp/checkpoint.json", "fsdp/shards/.metadata"],
)
def test_checkpoints(name, tmp_path, monkeypatch):
    """The first release's, since today's checksums would stop every mutation at the door."""
    with zipfile.ZipFile(FIRST_RELEASE / "stored.zip") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules[__name__], "ROUNDS", ROUNDS // 4)
    run, _, file = name.partition("/")
    path = tmp_path / run / "checkpoint-2" / file
    content = path.read_bytes()
    args, base = read_settings(["--config", f"{run}/config.yaml", "--resume_from_checkpoint", "latest"], run == "fsdp")
    known = json.loads((tmp_path / run / "checkpoint-2/checkpoint.json").read_text())

    def make(rng):
        if rng.random() < 0.1:
            return content
        if file == "checkpoint.json" and rng.random() < 0.7:
            return json.dumps(with_odd_value(known, rng)).encode()
        return mutated(content, rng)

    def read():
        if file == "metrics.csv":
            shutil.copy(path, tmp_path)
            write_report(tmp_path, {})
            if len(read_metrics(path)) != 2:
                raise UserError("rows were lost")
            return
        shutil.rmtree("exported", ignore_errors=True)
        with suppress(UserError):
            describe_run(
                args, base, Footage([], [], []), resumed=find_resume(args), script_texts={}, matmul="native", header={}
            )
        if "shards" in file and path.read_bytes() == content:
            return  # a sound export of shards takes a second
        export.main(["--checkpoint", f"{run}/checkpoint-2", "--output_dir", "exported"])

    survives(read, path, make)
