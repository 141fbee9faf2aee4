"""Fail each write, rename, sync and print of a short run in turn. The same command must then finish, losing nothing."""

import builtins
import errno
import io
import itertools
import os
import random
import shutil
import sys
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
from helpers import column, identical, weights
from safetensors.torch import load_file, save_file

from common.checkpointing import list_checkpoints, verify_checkpoint
from tools.tiny import make_tiny_model
from trainer.console import ignore_broken_output

FLAGS = "--max_train_steps 3 --checkpointing_steps 1 --checkpoints_total_limit 2 --use_ema --random_flip --eval_steps 3"
FLAGS += " --resume_from_checkpoint latest"
SCRIPT_FLAGS = {False: "--lora_formats peft", True: "--export_steps 1"}


@contextmanager
def failing(number, lasting=False):
    """Fail operation `number` (from 0), and if `lasting` every later one too. Yields the list of those seen."""
    seen = []

    def count(kind):
        seen.append(kind)
        if len(seen) == number + 1 or (lasting and len(seen) > number):
            code = errno.EPIPE if kind == "print" else errno.ENOSPC
            raise OSError(code, os.strerror(code))

    def counted(kind, real):
        return lambda *args, **kwargs: (count(kind), real(*args, **kwargs))[1]

    def opening(file, mode="r", *args, **kwargs):
        opened = real_open(file, mode, *args, **kwargs)
        if set(mode) & set("wa") and not str(file).startswith("/proc"):
            try:
                count("write")  # once the file is there and empty, as on a full disk
            except OSError:
                opened.close()
                raise
        return opened

    class Stream(io.StringIO):
        def write(self, text):
            if text.strip() and "%|" not in text:  # how often a bar is drawn depends on the clock
                count("print")
            return len(text)

    real_open = io.open
    with pytest.MonkeyPatch.context() as patch:
        for owner in (builtins, io):
            patch.setattr(owner, "open", opening)
        for name, kind in (("replace", "rename"), ("rename", "rename"), ("fsync", "sync")):
            patch.setattr(os, name, counted(kind, getattr(os, name)))
        patch.setattr("common.checkpointing.save_file", counted("write", save_file))
        patch.setattr("common.checkpointing._RETRY_SECONDS", (0,))
        patch.setattr(sys, "stdout", Stream())
        patch.setattr(sys, "stderr", Stream())
        with ignore_broken_output():  # as `run_script` does around every `main`
            yield seen


def check_faults(train, tmp_path, fsdp, sampled):
    least = {"num_layers": 1, "num_attention_heads": 1, "max_text_seq_length": 8}  # it runs hundreds of times
    model = make_tiny_model(tmp_path / "model", "5b", transformer=least)
    more = f"{FLAGS} {SCRIPT_FLAGS[fsdp]} --pretrained_model_name_or_path {model}"
    straight, earlier = train(more, fsdp=fsdp), train(f"{more} --stop_at_step 1", fsdp=fsdp)
    first_export = weights(earlier)
    out = shutil.copytree(earlier, tmp_path / "out")
    with failing(-2) as seen:
        train(more, out=out, fsdp=fsdp)
    shutil.rmtree(out)
    assert set(seen) == {"write", "rename", "sync", "print"}
    cases = list(itertools.product(range(len(seen)), (False, True)))
    if sampled:
        by_kind = [[case for case in cases if seen[case[0]] == kind] for kind in sorted(set(seen))]
        cases = [case for group in by_kind for case in random.Random(0).sample(group, 3)]
    print(f"{len(seen)} operations: {Counter(seen)}")

    for number, lasting in cases:
        out, case = shutil.copytree(earlier, tmp_path / "out"), (number, seen[number], lasting)
        with failing(number, lasting) as now, suppress(OSError):
            train(more, out=out, fsdp=fsdp)
        assert now[: number + 1] == seen[: number + 1], case
        assert seen[number] != "print" or lasting or (out / "checkpoint-3").is_dir(), case
        assert [verify_checkpoint(path) for path in list_checkpoints(out)], case
        left = [*out.glob("*.safetensors"), *out.glob("*transformer*/*.safetensors")]
        assert any(identical(load_file(path), known) for path in left for known in (first_export, weights(straight))), (
            case
        )

        train(more, out=out, fsdp=fsdp)
        for part in ("", "ema"):
            assert identical(weights(out / part), weights(straight / part)), case
        assert not fsdp or identical(weights(out / "export-1"), first_export), case
        assert lasting or column(out, "loss") == column(straight, "loss"), case
        shutil.rmtree(out)


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_sample_of_the_faults(fsdp, train, tmp_path):
    check_faults(train, tmp_path, fsdp, sampled=True)


@pytest.mark.slow
@pytest.mark.parametrize("fsdp", [False, True])
def test_all_the_faults(fsdp, train, tmp_path):
    check_faults(train, tmp_path, fsdp, sampled=False)
