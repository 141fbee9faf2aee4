"""--dry_run's work by part, against torch's count of a real run."""

import json
import re
import shlex
import shutil
from collections import Counter

import pytest
import torch
from helpers import ROOT
from torch.nn.attention import SDPBackend
from torch.utils.flop_counter import FlopCounterMode

import sample
import train_cogvideox_lora
from benchmark import lora_job
from tools import tiny
from trainer.model.finding import open_base
from trainer.model.loading import empty_vae
from trainer.model.sampling import DEFAULT_STEPS
from trainer.plan.arithmetic import vae_flop
from trainer.run import loop, start
from trainer.run.whole_job import sample_flop


def test_each_part_is_what_torch_counts_in_the_run(train, tmp_path, monkeypatch):
    counted = Counter()

    def counting(part, work):
        def run(*args, **options):
            with FlopCounterMode(display=False) as counter:
                result = work(*args, **options)
            counted[part] += counter.get_total_flops() / 1e12
            return result

        return run

    data = tiny.make_clips(tmp_path / "data", 2, tiny.Shape(9, 64, 96))
    more = f"--data_root {data} --latent_cache_dir {tmp_path}/cache --height 64 --width 96 --max_train_steps 3"
    more += " --eval_steps 2 --validation_prompt a:::b --recompute none --mixed_precision no"
    more += " --num_inference_steps 4 --guidance_share 0.25"
    planned = json.loads((train(f"{more} --dry_run") / "plan.json").read_text())["job_tflop"]

    monkeypatch.setattr("trainer.engine.attention.race_kernels", lambda *args: {(SDPBackend.MATH, None): 1.0})
    for part, (owner, name) in {
        "encoding": (start, "encode_once"),
        "eval": (loop, "run_eval"),
        "samples": (loop, "write_samples"),
        "all but encoding": (train_cogvideox_lora, "train"),
    }.items():
        monkeypatch.setattr(owner, name, counting(part, getattr(owner, name)))
    train(more)
    counted["steps"] = counted.pop("all but encoding") - counted["eval"] - counted["samples"]
    assert planned == pytest.approx(counted, rel=0.08)


def test_at_most_a_quarter_of_the_guides_job_is_not_training(tmp_path, monkeypatch):
    guide = (ROOT / "docs/first-lora.md").read_text().replace("\\\n", "")
    (training,) = re.findall(r"^python train_cogvideox_lora.py (.*--validation_prompt.*)", guide, re.M)
    comparing = sample.parse_args(
        [*shlex.split(re.search(r"^python sample.py (.*)", guide, re.M)[1]), "--pretrained_model_name_or_path", "5b"]
    )
    model = tiny.write_published_configs(tmp_path / "5b", "5b")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "footage").mkdir()
    for number in range(50):
        (tmp_path / f"footage/{number}.mp4").touch()
    monkeypatch.chdir(tmp_path)
    train_cogvideox_lora.main([*shlex.split(training), "--pretrained_model_name_or_path", model, "--dry_run"])
    parts = json.loads((tmp_path / "footage-lora/plan.json").read_text())["job_tflop"]

    base = open_base(str(model))
    job = lora_job(base, base.native_shape, base.native_dtype, 64)
    cells = len(comparing.compare) * len(comparing.lora_scale) + 1
    steps = comparing.num_inference_steps or DEFAULT_STEPS
    parts["comparison"] = cells * sample_flop(base, job, base.native_shape, steps, 6) / 1e12
    assert len(parts) == 5 and parts["steps"] >= 0.75 * sum(parts.values())


@pytest.mark.parametrize("frames", [1, 17])
def test_the_vaes_work_is_what_torch_counts(frames, tmp_path):
    base = open_base(str(tiny.write_published_configs(tmp_path, "5b")))
    shape = tiny.Shape(frames, 64, 96)
    vae = empty_vae(base)
    pixels = torch.empty(1, 3, *shape, device="meta")
    latents = torch.empty(1, 16, shape.latent_frames, 8, 12, device="meta")
    for decodes, network, inputs in [(False, vae.encoder, pixels), (True, vae.decoder, latents)]:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            network(inputs)
        assert vae_flop(base, shape, tiling=False, decodes=decodes) == counter.get_total_flops()
