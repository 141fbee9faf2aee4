"""--dry_run's three answers: against the files of a real run, and against the steps that were timed on an H100."""

import json
import re

import diffusers
import pytest
import torch

import train_cogvideox_lora
import train_full_fsdp
from recipes import distill, inpaint, restore, reward
from tools import tiny
from trainer import Script, UserError
from trainer.run.whole_job import uncounted_work

SAMPLES = "--validation_prompt a --validation_steps 3 --num_inference_steps 1"


def plan_in(out):
    return json.loads((out / "plan.json").read_text())


def gib_of(paths):
    return sum(path.stat().st_size for path in paths if path.is_file()) / 2**30


@pytest.fixture
def full_size(tmp_path):
    def plan(more, script=train_cogvideox_lora):
        model = tiny.write_published_configs(tmp_path / "5b", "5b")
        script.main(f"--pretrained_model_name_or_path {model} --output_dir {tmp_path} --dry_run {more}".split())
        return plan_in(tmp_path)

    return plan


@pytest.mark.parametrize(
    "kind, fsdp, more",
    [
        ("5b", False, f"--rank 64 --checkpointing_steps 2 {SAMPLES} --random_flip --lora_formats kohya"),
        ("1.5-5B-I2V", False, "--rank 64 --optimizer muon --use_ema --save_dtype bf16 --mixed_precision bf16"),
        ("2b", True, "--export_steps 2 --use_ema --save_dtype fp32"),
    ],
)
def test_the_disk_space_is_what_the_run_writes(kind, fsdp, more, train, model, tmp_path):
    data = tiny.make_clips(tmp_path / "data", 2, tiny.Shape(9, 64, 96))
    common = f"--data_root {data} --latent_cache_dir {tmp_path}/cache --height 64 --width 96 --max_train_steps 5"
    more = f"{common} --mixed_precision no {more}"
    planned = plan_in(train(f"{more} --dry_run", kind, fsdp=fsdp))["disk_gib"]
    out = train(more, kind, fsdp=fsdp)
    in_checkpoints = set(out.glob("checkpoint-*/**/*"))
    written = {
        "model": gib_of(model(kind).rglob("*.safetensors")),
        "cache": gib_of((tmp_path / "cache").rglob("*.safetensors")),
        "checkpoints": gib_of(in_checkpoints),
        "exports": gib_of(set(out.rglob("*.safetensors")) - in_checkpoints),
    }
    assert planned == pytest.approx(written, rel=0.05)


def test_a_limit_leaves_room_for_three_more_checkpoints(train):
    def checkpoints_gib(more):
        return plan_in(train(f"--dry_run --checkpointing_steps 1 {more}"))["disk_gib"]["checkpoints"]

    assert checkpoints_gib("--max_train_steps 99 --checkpoints_total_limit 2") == checkpoints_gib("--max_train_steps 5")


def test_a_model_that_is_not_here_yet_counts_as_it_would_lie_on_the_disk(train, model, tmp_path):
    pipeline = diffusers.CogVideoXPipeline.from_pretrained(model())
    pipeline.transformer.to(torch.bfloat16)
    pipeline.save_pretrained(tmp_path / "model")
    weight_files = list((tmp_path / "model").rglob("*.safetensors"))
    stored = gib_of(weight_files)
    for path in weight_files:
        path.unlink()
    planned = plan_in(train(f"--dry_run --pretrained_model_name_or_path {tmp_path}/model"))["disk_gib"]["model"]
    assert planned == pytest.approx(stored, rel=0.02)


@pytest.mark.parametrize("mode, timed_seconds", [("full", 2.96), ("selective", 2.56), ("auto", 2.25)])
def test_the_hours_are_those_of_the_timed_steps(mode, timed_seconds, full_size, capsys):
    plan = full_size(f"--rank 64 --memory_budget 79 --max_train_steps 3600 --recompute {mode}")
    assert timed_seconds <= plan["h100_hours"] <= 1.07 * timed_seconds
    answers = capsys.readouterr().out.partition("\n\nThe details")[0].splitlines()[-3:]
    assert answers[0].startswith("It fits: ")
    assert f"about {plan['h100_hours']:.1f} hours on an H100. That is an estimate" in answers[1]
    assert re.match(r"It needs [\d.]+ GiB of disk, with the download: model 20.* without the cache\.", answers[2])


def test_more_gpus_share_the_hours_and_fp32_has_none(train, capsys):
    def hours(more):
        return plan_in(train(f"--dry_run --recompute none {more}"))["h100_hours"]

    assert hours("--plan_ranks 2 --max_train_steps 400") < 0.6 * hours("--max_train_steps 800")
    assert "on 2 H100s" in capsys.readouterr().out
    assert hours("--mixed_precision no") is None
    assert "no estimate of the hours" in capsys.readouterr().out


def test_it_says_so_when_the_job_does_not_fit(full_size, tmp_path, capsys):
    with pytest.raises(UserError, match="over the budget"):
        full_size("--memory_budget 22.5", train_full_fsdp)
    printed = capsys.readouterr().out
    assert "It does not fit: " in printed and "It fits" not in printed
    assert "That is without the cache and the checkpoints." in printed
    assert not plan_in(tmp_path)["fits"] and plan_in(tmp_path)["h100_hours"] is None


def test_it_names_the_work_that_it_cannot_count(flags, tmp_path, capsys):
    def uncounted(recipe):
        return uncounted_work(Script(train_cogvideox_lora.make_model, recipe.step_loss))

    assert uncounted(reward) == uncounted(distill) == ["the sampling in its loss"]
    assert uncounted(train_cogvideox_lora) == uncounted(inpaint) == []  # which calls denoise only for its samples
    restore.main(flags(tmp_path, "--rank 4 --dry_run"))
    assert plan_in(tmp_path)["uncounted"] == ["its score"]
    assert "more than the count can know: its score." in capsys.readouterr().out
