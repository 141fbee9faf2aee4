"""`make quality`, on a base of a few steps, and its measures against closed forms."""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from diffusers import DDPMScheduler, UNet2DModel
from helpers import ROOT, identical
from reels import shot, write

from common.checkpointing import read_weights
from common.samplers import keyed_generator
from tools import quality
from tools.race import base, clips, pretrained, runs, search
from trainer import UserError, parse_flags


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    write(folder / "footage/a.mp4", shot(0, 1, (160, 240)))
    base.pretrain(folder, runs.load_footage(folder / "footage"), 5, 2)
    return runs.Course(folder, folder / "footage", steps=4, clips=2, held_out=1, pretrained_steps=4)


def small_unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    return UNet2DModel(32, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)


@pytest.fixture
def image_model(tmp_path, monkeypatch):
    """A small U-Net in the published one's place."""
    small_unet().save_pretrained(tmp_path / "unet")
    DDPMScheduler().save_pretrained(tmp_path / "unet")
    monkeypatch.setattr(pretrained, "MODEL", str(tmp_path / "unet"))


@pytest.mark.parametrize("motion", ["left", "down", "swing"])
def test_the_judge_of_samples_measures_the_cameras_speed(motion):
    scene, speed = (
        clips.make_scene([], False, keyed_generator(0)),
        0.8 + 0.4 * torch.rand((), generator=keyed_generator(1)),
    )
    video = clips.film(scene, motion, keyed_generator(1))
    encoder = clips.fit_encoder([video])
    video = clips.decode(clips.encode(video, encoder), encoder)
    assert clips.motion_shown(video, motion) == pytest.approx(speed.item(), abs=0.2)
    assert abs(clips.motion_shown(video, "right" if motion == "swing" else "swing")) < 0.2
    assert clips.motion_shown(video[:1].expand_as(video), motion) == 0


def test_held_out_windows_share_no_pixel_with_the_others():
    video = torch.zeros(20, 3, 160, 200, dtype=torch.uint8)
    video[:, :, 80:] = 255
    for seed, is_held_out in enumerate([False, True] * 4):
        assert clips.make_scene([video], is_held_out, keyed_generator(seed)).unique().tolist() == [2 * is_held_out - 1]


@pytest.mark.parametrize("needed", [0.12, 0.35, 0.7, 2, 3])
def test_a_race_finds_the_best_rate_and_the_work_that_a_closed_form_gives(monkeypatch, needed):
    def fine_tune(course, concept, flags, work):
        args = runs.parse(runs.Course(None), flags)
        tuning = math.log(args.learning_rate / 4e-3) ** 2 if args.seed == runs.TUNING_SEED else 0
        assert args.seed == runs.TUNING_SEED or args.learning_rate**2 * work == pytest.approx(4e-3**2 * 0.4, rel=1e-4)
        return {"loss": 1 - 0.1 * math.log(work) + tuning, "motion": 3 + math.log(work)}

    monkeypatch.setattr(quality, "fine_tune", fine_tune)
    target = 1 - 0.1 * math.log(needed)
    result = quality.race_ours(None, "look", "--optimizer muon", target)
    assert result.flags == "--optimizer muon --learning_rate 0.004"
    expected = pytest.approx({"work": needed, "motion": 3 + math.log(needed)}) if needed <= 2 else None
    assert quality.at_equal_loss(result, target) == expected


def test_the_peers_search_finds_a_closed_forms_minimum_with_the_tuning_seed_alone(monkeypatch):
    final_flags = set()

    def fine_tune(course, concept, flags, work):
        args = runs.parse(course, flags)
        if args.seed != runs.TUNING_SEED:
            final_flags.add(flags.partition(" --seed")[0])
            return {"loss": 0}
        best_rate = 0.016 if args.lr_warmup_steps == 120 else 0.004  # so the rate must be searched again
        loss = 0.01 * math.log(args.learning_rate / best_rate) ** 2 + abs(args.lr_warmup_steps - 120)
        loss += abs(args.adam_beta1 - 0.5) + abs(args.adam_beta2 - 0.999) + (args.lr_scheduler != "linear")
        return {"loss": loss}

    monkeypatch.setattr(quality, "fine_tune", fine_tune)
    best = "--learning_rate 0.016 --adam_beta1 0.5 --lr_scheduler linear --adam_beta2 0.999 --lr_warmup_steps 120"
    assert quality.race_peer(runs.Course(None), "look").flags == best
    assert final_flags == {f"{quality.LAYERS} {best}"}


def test_the_search_leaves_a_rate_that_diverges():
    losses = {"--rate 1": 2, "--rate 2": 1, "--rate 4": math.nan, "--rate 8": math.nan}
    assert search.search([search.choice("rate", [1, 2, 4, 8], start=4)], losses.get) == "--rate 2"


def test_the_image_models_adapter_is_matrices_whose_product_adds_to_the_weights():
    adapted, merged = small_unet(), small_unet()
    pretrained.add_adapter(adapted, rank=2, seed=0)
    assert {p.ndim for p in adapted.parameters() if p.requires_grad} == {2}
    kinds = set()
    for name, layer in adapted.named_modules():
        if isinstance(layer, pretrained.Adapted):
            assert not layer.lora_B.weight.any()
            torch.nn.init.normal_(layer.lora_B.weight)
            weight = merged.get_submodule(name).weight
            weight.data += (layer.lora_B.weight @ layer.lora_A.weight).view_as(weight)
            kinds.add(weight.ndim)
    assert kinds == {2, 4}
    pictures = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(adapted(pictures, 5).sample, merged(pictures, 5).sample, atol=1e-4, rtol=0)


def test_the_image_models_loss_is_that_of_diffusers_scheduler(image_model):
    model, pictures, timesteps = small_unet(), torch.randn(2, 3, 32, 32), torch.tensor([3, 700])
    noise = torch.randn(pictures.shape, generator=keyed_generator(0))
    prediction = model(DDPMScheduler().add_noise(pictures, noise, timesteps), timesteps).sample
    loss = pretrained.noise_loss(model, pictures, timesteps, keyed_generator(0))
    torch.testing.assert_close(loss, (prediction - noise).square().mean())


def test_a_run_on_the_image_model_learns_in_the_steps_that_its_work_pays_for(course, image_model):
    flags = "--optimizer muon --learning_rate 0.01"
    result = runs.fine_tune(course, "pretrained", flags, 0.5)
    assert result["steps"] == 2
    assert result["loss"] < runs.fine_tune(course, "pretrained", flags, 0)["loss"]


def test_a_race_that_cannot_run_says_why_before_it_pretrains(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "MODEL", str(tmp_path / "missing"))
    with pytest.raises(UserError, match="cannot download"):
        quality.main(["--folder", str(tmp_path)])
    with pytest.raises(UserError, match="--workers must be 1 or more"):
        quality.main(["--folder", str(tmp_path), "--workers", "0"])


@pytest.mark.slow
def test_the_published_image_model_denoises_the_look():
    code = """
from tools.race import pretrained
videos = pretrained.make_videos([], range(2), is_held_out=True)
assert pretrained.held_out_loss(pretrained.make_model(8, 0), videos) < 0.1  # a prediction of zero has a loss of 1
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)


def test_the_final_figure_is_on_clips_that_chose_nothing(course):
    parts = [runs._clips(course, "look", part) for part in ("training", "tuning", "final")]
    assert len({latents.sum().item() for clips in parts for latents, _ in clips}) == 2 + 1 + 1
    assert runs.TUNING_SEED not in quality.SEEDS


def test_the_example_has_the_races_recommended_settings(course):
    example = parse_flags(["--config", ROOT / "examples/lora-fast.yaml"], False)
    entry = runs.parse(course, f"{quality.LAYERS} {quality.OURS['recommended']}")
    for name in vars(entry):
        if name.startswith(runs._HEEDED) and name not in ("learning_rate", "lora_alpha"):
            assert getattr(example, name) == getattr(entry, name), name


def test_a_run_takes_the_steps_that_its_work_pays_for_and_is_kept(course, monkeypatch):
    seen, real = [], runs.step_loss
    monkeypatch.setattr(runs.inspect, "getsource", lambda function: "")
    monkeypatch.setattr(runs, "_flop", lambda folder, targets, frames: frames)
    monkeypatch.setattr(
        runs, "step_loss", lambda *args: seen.append(args[2].extras.get(runs.KEPT_FRAMES)) or real(*args)
    )
    flags = "--learning_rate 1e-3 --frame_schedule 3:0.5"
    result = runs.fine_tune(course, "look", flags, 1)
    assert [kept.shape[1] for kept in seen if kept is not None] == [3] * 3 + [13] * 3  # 48 of the peers' 52
    assert result["loss"] < runs.fine_tune(course, "look", flags, 0)["loss"]
    monkeypatch.setattr(runs, "make_model", None)
    assert runs.fine_tune(course, "look", flags, 1)["loss"] == result["loss"]
    with pytest.raises(UserError, match="does not use --train_batch_size"):
        runs.fine_tune(course, "look", "--train_batch_size 2", 1)


@pytest.mark.slow
def test_pretraining_resumes_exactly(tmp_path, monkeypatch):
    for name in ("straight", "resumed"):
        (tmp_path / name).mkdir()
    base.pretrain(tmp_path / "straight", [], 4, 102)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(base, "make_schedule", lambda *args, real=base.make_schedule: failing(real(*args)))
        base.pretrain(tmp_path / "resumed", [], 4, 102)
    base.pretrain(tmp_path / "resumed", [], 4, 102)
    assert identical(*(read_weights(tmp_path / name / "transformer") for name in ("straight", "resumed")))


def failing(schedule):
    return lambda step: schedule(step) if step <= 100 else 1 / 0


@pytest.mark.slow
def test_the_whole_race_writes_its_results(course, image_model, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "ProcessPoolExecutor", lambda workers, **options: ThreadPoolExecutor(workers))
    monkeypatch.setattr(quality, "Course", lambda folder, footage: course._replace(folder=folder, steps=12))
    monkeypatch.setattr(runs, "sampled_motion", lambda *args: 0.0)
    for name, value in {"PRETRAINING_CLIPS": 5, "PRETRAINING_STEPS": 2, "SEEDS": (1,)}.items():
        monkeypatch.setattr(quality, name, value)
    quality.main(["--folder", str(tmp_path), "--footage", str(course.footage), "--workers", "1"])
    result = json.loads((tmp_path / "result.json").read_text())
    lines = (tmp_path / "table.md").read_text().splitlines()
    assert list(result) == ["look", "motion", "pretrained"]
    assert sum(line.startswith("| recommended |") for line in lines) >= 6  # two lengths or more, for each course
