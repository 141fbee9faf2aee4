"""The recommended config works as it stands on every model and with every recipe, and advice can be followed."""

import importlib
import json
import re

import pytest
import torch
from helpers import ROOT, column, identical, weights
from PIL import Image

import train_cogvideox_lora
import train_full_fsdp
import trainer
from tools.tiny import KINDS, write_published_configs
from trainer import Script, UserError, read_settings

FAST = f"--config {ROOT}/examples/lora-fast.yaml"
AUTO = f"{FAST} --frame_schedule auto"


@pytest.mark.parametrize(
    "kind, more, stages",
    [
        *zip(KINDS, [""] * 5, [None, ["7:0.7"], None, ["6:0.7"], ["6:0.7"]]),
        ("1.5-5B-I2V", "--max_num_frames 49", ["4:0.7"]),
        ("1.5-5B-I2V", "--max_num_frames 17 --last_frame", None),
        ("5b", "--max_num_frames 1", None),
    ],
)
def test_auto_leaves_out_the_recommended_share_where_the_model_can(kind, more, stages, tmp_path, capsys):
    model = write_published_configs(tmp_path, kind)
    args, _ = read_settings(f"{AUTO} --pretrained_model_name_or_path {model} --dry_run {more}".split(), False)
    assert args.frame_schedule == stages and "warning" not in capsys.readouterr().err


def test_auto_trains_as_its_schedule_does_also_when_a_resume_first_asks_for_it(train):
    auto, spelled = train(AUTO), train(f"{FAST} --frame_schedule 2:0.7")
    assert identical(weights(auto), weights(spelled))
    whole = train(FAST)
    assert not identical(weights(auto), weights(whole))
    resumed = []
    for schedule in ("auto", "2:0.7"):
        stopped = train(f"{FAST} --max_train_steps 4 --stop_at_step 1")
        resumed.append(weights(train(f"{FAST} --max_train_steps 4 --frame_schedule {schedule}", out=stopped)))
    assert identical(*resumed)


def test_a_resume_keeps_a_frame_schedule_that_its_config_no_longer_has_unless_told_otherwise(train):
    straight = weights(train(f"{FAST} --frame_schedule 1:0.9"))
    for more, is_kept in (("", True), ("--frame_schedule none", False)):
        stopped = train(f"{FAST} --frame_schedule 1:0.9 --stop_at_step 1")
        assert identical(weights(train(f"{FAST} {more}", out=stopped)), straight) == is_kept


def test_a_loss_that_takes_whole_clips_trains_under_auto_and_copies_of_its_batch_count(flags, clips, tmp_path):
    def step_loss(setup, model, batch):
        batch = batch.replace(extras={**batch.extras, "x": torch.ones(1)})
        inputs, target = trainer.make_inputs(setup.base, batch, setup.device, setup.dtype)
        return trainer.masked_mean((model(**inputs).sample - target).square(), batch.mask)

    Image.new("L", (48, 32), 255).save(tmp_path / "mask.png")
    masks = f"--masks {tmp_path}/mask.png"
    # The second run resumes the first, and its schedule is still one that may be dropped.
    for out, more in (("auto", f"{masks} --frame_schedule auto --stop_at_step 1"), ("auto", masks), ("none", "")):
        words = flags(tmp_path / out, f"{FAST} --rank 4 {more}")
        train_cogvideox_lora.main(words, Script(train_cogvideox_lora.make_model, step_loss))
    assert column(tmp_path / "auto", "loss") == pytest.approx(column(tmp_path / "none", "loss"))


@pytest.mark.parametrize("early", ["", "--dry_run"])
@pytest.mark.parametrize(
    "recipe, more",
    [
        ("repa", "--frame_schedule 2:0.5"),
        ("distill", "--frame_schedule 2:0.5"),
        ("distill", "--masks m"),
        ("dpo", "--masks m --rejected r"),
    ],
)
def test_a_flag_that_a_recipe_cannot_honour_is_refused_with_the_other_flags(
    recipe, more, early, flags, tmp_path, no_weights
):
    with pytest.raises(UserError, match=f"cannot honour {more.split()[0]}"):
        importlib.import_module(f"recipes.{recipe}").main(flags(tmp_path / "out", f"{FAST} {more} {early}"))


def test_a_warm_up_that_outlasts_the_run_is_named(flags, tmp_path, capsys):
    read_settings(flags(tmp_path, f"{FAST} --lr_warmup_steps 500 --max_train_steps 40"), False)
    assert re.search("--lr_warmup_steps 500 .* 40 steps.* only 8%", capsys.readouterr().err)


def test_the_plans_advice_for_sharded_muon_works(tmp_path):
    model = write_published_configs(tmp_path / "model", "5b")
    line = f"{FAST} --pretrained_model_name_or_path {model} --output_dir {tmp_path} --dry_run --plan_ranks 2"
    line += " --memory_budget 10"
    with pytest.raises(UserError, match="--cpu_offload") as refusal:
        train_full_fsdp.main(line.split())
    for remedy in str(refusal.value).partition("fit: ")[2].rstrip(".").split("; "):
        train_full_fsdp.main(f"{line} {remedy}".split())
        assert json.loads((tmp_path / "plan.json").read_text())["fits"]


def test_the_guides_flags_and_ram_suit_a_16_gb_gpu(tmp_path):
    guide = " ".join((ROOT / "docs/first-lora.md").read_text().split())
    swap, free = re.search(r"16 GB GPU, add `(.*?)`, and keep at least (\d+) GiB", guide).groups()
    model = write_published_configs(tmp_path / "model", "5b")
    line = f"{FAST} --pretrained_model_name_or_path {model} --output_dir {tmp_path} --dry_run {swap}"
    spared = int(free) - trainer.plan.search._HOST_RESERVE
    train_cogvideox_lora.main(
        f"{line} --validation_prompt a --memory_budget 14.5 --host_memory_budget {spared}".split()
    )
    assert json.loads((tmp_path / "plan.json").read_text())["fits"]
