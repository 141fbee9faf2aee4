"""--dry_run's work by part, against torch's count of a real run."""

import json
from collections import Counter

import pytest
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import FlopCounterMode

import train_cogvideox_lora
from trainer.model import tiny
from trainer.run import loop, start


def test_each_part_is_what_torch_counts_in_the_run(train, tmp_path, monkeypatch):
    counted = Counter()

    def counting(part, work):
        def run(*args):
            with FlopCounterMode(display=False) as counter:
                result = work(*args)
            counted[part] += counter.get_total_flops() / 1e12
            return result

        return run

    data = tiny.make_clips(tmp_path / "data", 2, tiny.Shape(9, 64, 96))
    more = f"--data_root {data} --latent_cache_dir {tmp_path}/cache --height 64 --width 96 --max_train_steps 3"
    more += " --eval_steps 2 --validation_prompt a:::b --num_inference_steps 2 --recompute none --mixed_precision no"
    planned = json.loads((train(f"{more} --dry_run") / "plan.json").read_text())["job_tflop"]

    monkeypatch.setattr("trainer.engine.attention.race_kernels", lambda *args: {(SDPBackend.MATH, None): 1.0})
    for part, (owner, name) in {
        "encoding": (start, "encode_once"),
        "eval": (loop, "evaluate"),
        "samples": (loop, "write_samples"),
        "all but encoding": (train_cogvideox_lora, "train"),
    }.items():
        monkeypatch.setattr(owner, name, counting(part, getattr(owner, name)))
    train(more)
    counted["steps"] = counted.pop("all but encoding") - counted["eval"] - counted["samples"]
    assert planned == pytest.approx(counted, rel=0.08)
