"""sample.py as people use it: many videos from one load, a run's own model, and any number of steps."""

import json
from functools import partial
from types import SimpleNamespace

import av
import pytest
import torch
from helpers import CPU
from PIL import Image
from torch.nn.attention import SDPBackend

import sample
from trainer.errors import UserError
from trainer.files.video import read_frames
from trainer.model.finding import open_base
from trainer.model.sampling import make_pipeline
from trainer.sampling import driver


def tags(path):
    with av.open(str(path)) as container:
        return json.loads(container.metadata["comment"])


@pytest.mark.parametrize("budget", [[], ["--memory_budget", 0.03]])  # with the second, decoding waits for the end
def test_each_combination_is_the_video_that_it_would_be_alone(budget, train, tmp_path, monkeypatch, capsys):
    run, loads, real = train("--max_train_steps 1", "5b-I2V"), [], driver.load_transformer
    monkeypatch.setattr(driver, "load_transformer", lambda *a, **k: loads.append(a) or real(*a, **k))
    images = [tmp_path / f"{name}.png" for name in "xy"]
    for path in images:
        Image.effect_noise((48, 32), 90).save(path)
    (tmp_path / "prompts.txt").write_text("\nb é\n\n")
    common = ["--lora", run, "--num_inference_steps", 2, *budget]
    many = ["--prompt", "a", "--prompt_file", tmp_path / "prompts.txt", "--seed", 1, 2, "--image", *images]
    sample.main([*common, *many, "--output", tmp_path / "many/take.mp4"])
    made = {(t["prompt"], t["image"], t["seed"]): path for path in tmp_path.glob("many/*") for t in [tags(path)]}
    assert made.keys() == {(p, image.name, seed) for p in ("a", "b é") for image in images for seed in (1, 2)}
    assert sum(not base.weightless for (base,) in loads) == 1 and "8 videos of 2 steps" in capsys.readouterr().out

    sample.main([*common, "--prompt", "b é", "--seed", 2, "--image", images[1], "--output", tmp_path / "one.mp4"])
    alone, *others = (read_frames(path, range(9), (32, 48)) for path in (tmp_path / "one.mp4", *made.values()))
    assert [key for key, frames in zip(made, others) if torch.equal(frames, alone)] == [("b é", images[1].name, 2)]
    assert tags(tmp_path / "one.mp4")["adapters"] == [
        {"file": f"{run.name}/pytorch_lora_weights.safetensors", "strength": 1}
    ]


@pytest.mark.parametrize("fits", [True, False])
def test_finished_videos_are_kept_when_a_later_one_fails(fits, model, tmp_path, monkeypatch):
    real, on_disk = driver.denoise, []

    def generate(*arguments, **options):
        if arguments[2].seed == 3:
            on_disk.extend(tmp_path.glob("*.mp4"))
            raise KeyboardInterrupt
        return real(*arguments, **options)

    monkeypatch.setattr(driver, "denoise", generate)
    monkeypatch.setattr(driver, "count_denoising", lambda job: SimpleNamespace(resident=0 if fits else 2**50))
    flags = ["--prompt", "a", "--seed", 1, 2, 3, 4, "--num_inference_steps", 1, "--output", tmp_path]
    with pytest.raises(KeyboardInterrupt):
        sample.main(["--pretrained_model_name_or_path", model(), *flags])
    assert sorted(tags(path)["seed"] for path in tmp_path.glob("*.mp4")) == [1, 2] and len(on_disk) == 2 * fits


def test_a_runs_folder_names_its_model(train, model, tmp_path):
    run = train("--max_train_steps 1 --use_ema")
    for source in (run, run / "checkpoint-1", run / "ema", run / "pytorch_lora_weights.safetensors"):
        assert sample.parse_args(["--lora", source, "--prompt", "a"]).pretrained_model_name_or_path == str(model("5b"))
    (run / "checkpoint-1").rename(tmp_path / "elsewhere")
    assert sample.parse_args(["--lora", run, "--prompt", "a"]).pretrained_model_name_or_path == str(model("5b"))
    with pytest.raises(UserError, match="do not name their base model"):
        sample.parse_args(["--lora", tmp_path, "--prompt", "a"])


@pytest.mark.parametrize("steps", [1, 28, 35, 50, 60, 61, 64, 103, 121, 122])
def test_every_count_of_steps_takes_all_the_noise_out(steps, model):
    base = open_base(str(model()))
    scheduler = make_pipeline(base, None, None, CPU).scheduler
    scheduler.set_timesteps(steps)
    clean, x = torch.tensor([0.5], dtype=torch.float64), torch.tensor([2.0], dtype=torch.float64)
    for t in scheduler.timesteps:  # with a model that knows the answer
        kept = base.alphas_cumprod[t]
        x = scheduler.step((kept.sqrt() * x - clean) / (1 - kept).sqrt(), t, x, return_dict=False)[0]
    assert len(scheduler.timesteps) == steps and x.item() == pytest.approx(0.5, abs=1e-5)


def test_a_prompt_without_quotes_is_warned_of(model, tmp_path, capsys):
    flags = ["--pretrained_model_name_or_path", model(), "--output", tmp_path / "out", "--num_inference_steps", 1]
    sample.main([*flags, "--prompt", "a", "grey", "cat"])
    assert "put quotes around it" in capsys.readouterr().err and len(list(tmp_path.glob("out/*.mp4"))) == 3


def test_an_output_without_a_videos_extension_is_a_folder_for_one_video_too(train, tmp_path, capsys):
    run = train("--max_train_steps 1")
    flags = ["--compare", run, "--prompt", "a", "--num_inference_steps", 1, "--output", tmp_path / "grids"]
    sample.main(flags)
    (video,) = (tmp_path / "grids").iterdir()
    assert video.suffix == ".mp4" and tags(video)["prompt"] == "a"

    sample.main(flags)
    assert "already has 1 of 1 video" in capsys.readouterr().out
    assert list((tmp_path / "grids").iterdir()) == [video]


def test_ranks_share_the_videos_and_a_second_start_makes_only_the_missing_ones(train, tmp_path, monkeypatch):
    run, made, real = train("--max_train_steps 1"), [], driver.denoise
    monkeypatch.setattr(driver, "denoise", lambda *a, **k: made.append(a[2].seed) or real(*a, **k))

    def start(folder, *more):
        made.clear()
        flags = ["--lora", run, "--prompt", "a", "--seed", 1, 2, 3, "--num_inference_steps", 1, *more]
        sample.main([*flags, "--output", tmp_path / folder])
        return made

    def videos(folder):
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    with monkeypatch.context() as launcher:
        launcher.setenv("WORLD_SIZE", "2")
        for rank, seeds in enumerate([[1, 3], [2]]):
            launcher.setenv("RANK", str(rank))
            assert start("shared") == seeds
    assert start("alone") == [1, 2, 3] and videos("alone") == videos("shared")

    next(tmp_path.glob("shared/*seed2.mp4")).unlink()
    assert start("shared") == [2] and videos("alone") == videos("shared")
    assert start("shared") == []
    assert start("shared", "--guidance_scale", 2) == [1, 2, 3] and len(videos("shared")) == 6
    train("--max_train_steps 1 --seed 1 --overwrite_output_dir", out=run)
    assert start("alone") == [1, 2, 3]


def test_compiled_sampling_gives_the_same_video_with_the_fastest_attention(train, tmp_path, monkeypatch):
    run, graphs, kernels, real = train("--max_train_steps 1"), [], [], driver.denoise
    compile_without_code = partial(torch.compile, backend=lambda graph, inputs: graphs.append(graph) or graph)
    monkeypatch.setattr(torch, "compile", compile_without_code)
    monkeypatch.setattr("trainer.engine.attention.race_kernels", lambda *args: {(SDPBackend.MATH, None): 1.0})
    monkeypatch.setattr(
        driver, "denoise", lambda *a, **k: kernels.append(torch.backends.cuda.flash_sdp_enabled()) or real(*a, **k)
    )
    for name, more in (("eager.mp4", []), ("compiled.mp4", ["--compile"])):
        sample.main(["--lora", run, "--prompt", "a", "--num_inference_steps", 2, "--output", tmp_path / name, *more])
    eager, compiled = (
        read_frames(tmp_path / name, range(9), (32, 48)).float() for name in ("eager.mp4", "compiled.mp4")
    )
    assert (eager - compiled).abs().mean() < 2
    assert len(graphs) == 1 and kernels == [False, False]


def test_a_checkpoint_that_does_not_exist_is_named_with_those_that_do(train):
    out = train()
    with pytest.raises(UserError, match="checkpoint-9 does not exist.*has checkpoint-2"):
        sample.main(["--lora", str(out / "checkpoint-9"), "--prompt", "a"])
