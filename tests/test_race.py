"""`make quality`, on a base of a few steps, and its measures against closed forms."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, identical
from reels import shot, write

from common.checkpointing import read_weights
from common.samplers import keyed_generator
from tools import quality
from tools.race import base, clips, runs
from trainer import UserError, parse_flags


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    write(folder / "footage/a.mp4", shot(0, 1, (160, 240)))
    base.pretrain(folder, runs.load_footage(folder / "footage"), 5, 2)
    return runs.Course(folder, folder / "footage", steps=4, clips=2, held_out=1)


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


def test_a_race_finds_the_best_rate_and_the_work_that_a_closed_form_gives(monkeypatch):
    def fine_tune(course, concept, flags, work):
        args = runs.parse(runs.Course(None), flags)
        tuning = math.log(args.learning_rate / 6e-3) ** 2 if args.seed == runs.TUNING_SEED else 0
        return {"loss": 1 - 0.1 * math.log(work) + tuning, "motion": 1}

    monkeypatch.setattr(quality, "fine_tune", fine_tune)
    for needed, expected in ((0.15, 0.15), (0.6, 0.6), (2, math.inf)):
        target = 1 - 0.1 * math.log(needed)
        result = quality.race(None, "look", "recommended", target)
        assert result.rate == 6e-3
        assert quality.work_to_reach(quality.mean_curve(result), target) == pytest.approx(expected)


def test_the_final_figure_is_on_clips_that_chose_nothing(course):
    parts = [runs._clips(course, "look", part) for part in ("training", "tuning", "final")]
    assert len({latents.sum().item() for clips in parts for latents, _ in clips}) == 2 + 1 + 1
    assert runs.TUNING_SEED not in quality.SEEDS


def test_the_example_has_the_races_recommended_settings(course):
    example = parse_flags(["--config", ROOT / "examples/lora-fast.yaml"], False)
    assert example.frame_schedule == ["auto"]
    example.frame_schedule = ["7:0.7"]  # which that gives for 5b
    entry = runs.parse(course, quality.OURS["recommended"][0])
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
def test_the_whole_race_writes_its_results(course, tmp_path, monkeypatch):
    monkeypatch.setattr(quality, "ProcessPoolExecutor", lambda **options: ThreadPoolExecutor(1))
    monkeypatch.setattr(quality, "Course", lambda folder, footage: course._replace(folder=folder, steps=12))
    monkeypatch.setattr(runs, "sampled_motion", lambda *args: 0.0)
    small = {"PRETRAINING_CLIPS": 5, "PRETRAINING_STEPS": 2, "SEEDS": (1,)}
    small |= {"PEERS": {"strongest peer": quality.PEERS["strongest peer"]}}
    for name, value in (small | {"OURS": {"recommended": quality.OURS["recommended"]}}).items():
        monkeypatch.setattr(quality, name, value)
    quality.main(["--folder", str(tmp_path), "--footage", str(course.footage)])
    result = json.loads((tmp_path / "result.json").read_text())
    lines = (tmp_path / "table.md").read_text().splitlines()
    assert result.keys() == {"look", "motion"}
    assert sum(line.startswith("| recommended") for line in lines) >= 4  # two lengths or more, for each concept
