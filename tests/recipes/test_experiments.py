"""The recipes that work in pixels or sample by themselves: restore, world_model and reward."""

import json

import numpy as np
import pytest
import torch
from helpers import column, error, identical, launch, weights

from recipes import restore, reward, world_model
from tools.tiny import make_clips, moving_square, write_published_configs
from trainer import UserError
from trainer.files.video import read_frames, scan_video, write_video
from trainer.model.cogvideox import Shape

pytestmark = pytest.mark.usefixtures("short_evals")
RECIPES = {"restore": restore, "world_model": world_model, "reward": reward}
BUSY = "--max_train_steps 3 --checkpointing_steps 1 --eval_steps 3 --eval_share 0.4 --epsilon 1e-5"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = make_clips(tmp_path_factory.mktemp("data"), count=3)
    for index, direction in enumerate(["left", "right"]):
        write_video(folder / f"episodes/{index}.mp4", moving_square("red", direction, Shape(17, 32, 48)), 8)
        (folder / "episodes/actions").mkdir(exist_ok=True)
        np.save(folder / f"episodes/actions/{index}.npy", np.arange(34.0).reshape(17, 2) / 17 - index)
    (folder / "wishes.txt").write_text("a cat\n\na dog\na bird\n")
    return folder


@pytest.fixture(scope="module")
def line(flags, data):
    own = {
        "restore": f"--data_root {data}",
        "world_model": f"--data_root {data}/episodes --actions actions --action_size 2 --id_token game",
        "reward": f"--prompt_file {data}/wishes.txt",
    }

    def line(name, out, more="", kind=None):
        kind = kind or ("1.5-5B-I2V" if name == "world_model" else "5b")
        return flags(out, f"--rank 4 --num_inference_steps 2 {own[name]} {more}", kind)

    return line


@pytest.fixture(scope="module")
def two_ranks(line, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), []
    for name in RECIPES:
        for loop in ("", "--fsdp"):
            out = folder / f"{name}{loop}"
            jobs.append([f"recipes.{name}", line(name, out, f"{BUSY} {loop}")])
            resume = f"--resume_from_checkpoint {out}/checkpoint-1"
            jobs.append([f"recipes.{name}", line(name, f"{out}-resumed", f"{BUSY} {loop} {resume}")])
    result = launch(2, jobs, folder)
    assert result.returncode == 0, result.stderr[-5000:]
    return folder


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_resumes_exactly_and_two_ranks_give_one_process(name, two_ranks, line, tmp_path):
    RECIPES[name].main(line(name, tmp_path, f"{BUSY} --train_batch_size 2"))
    for loop in ("", "--fsdp"):
        out = two_ranks / f"{name}{loop}"
        assert identical(weights(two_ranks / f"{name}{loop}-resumed"), weights(out))
        for number in ("loss", "grad_norm", "eval_loss", *(["eval_psnr", "eval_ssim"] if name == "restore" else [])):
            assert column(out, number) == pytest.approx(column(tmp_path, number), rel=2e-3, abs=1e-4)
        assert error(weights(out), weights(tmp_path)) < 1e-3


def test_restore_degrades_afresh_scores_by_the_formula_and_restores_new_clips(line, tmp_path, monkeypatch):
    def noting(args, frames, generator):
        pairs.append((frames, real(args, frames, generator)))
        return pairs[-1][1]

    pairs, real = [], restore.degrade
    monkeypatch.setattr(restore, "degrade", noting)
    one = make_clips(tmp_path / "one", count=1)
    restore.main(line("restore", tmp_path / "out", f"--data_root {one} --frame_schedule 2:0.5", "1.5-5B"))
    _, scored, first, second, _, scored_again = pairs  # an eval loss and a score, two steps, and those two again
    assert torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert torch.equal(scored[1], scored_again[1])
    psnr = 10 * (255**2 / (scored[0].float() - scored[1].float()).square().mean()).log10()
    assert column(tmp_path / "out", "eval_input_psnr") == pytest.approx([psnr.item()], rel=1e-4)

    out = tmp_path / "out"
    assert "planning.py" not in {path.name for path in (out / "script_copy").iterdir()}
    restore.main(f"--config {out}/config.yaml --init_lora {out} --sample_only --output_dir {tmp_path}/new".split())
    assert len(pairs) == 6 and len(list(tmp_path.glob("new/samples/*.mp4"))) == 1


@pytest.mark.parametrize("kind", ["5b-I2V", "1.5-5B-I2V"])
def test_each_chunk_starts_from_the_last_frame_and_takes_its_own_actions(kind, line, tmp_path, monkeypatch):
    def predict(setup, model, inputs, batch):
        calls.append((torch.is_grad_enabled(), batch.extras["actions"][0], batch.image, batch.samples[0].frames))
        return real(setup, model, inputs, batch)

    calls, real = [], world_model.predict
    monkeypatch.setattr(world_model, "predict", predict)
    plan = np.random.default_rng(0).normal(size=(25, 2))
    np.save(tmp_path / "plan.npy", plan)
    more = f"--window_stride 0.5 --max_train_steps 6 --validation_prompt a --rollout_actions {tmp_path}/plan.npy"
    world_model.main(line("world_model", tmp_path, f"{more} --num_inference_steps 1 --guidance_scale 1", kind))

    steps = [call for call in calls if call[0]]
    assert sorted(frames[0] for *_, frames in steps) == [0, 0, 4, 4, 8, 8]
    for _, actions, _, frames in steps:
        assert (17 * (actions[:, 0] - actions[0, 0])).tolist() == pytest.approx(
            [2.0 * (f - frames[0]) for f in frames], abs=1e-4
        )
        assert (17 * actions[0, 0].item()) % 17 == pytest.approx(2 * frames[0], abs=1e-4)
    assert all(np.array_equal(calls[chunk][1], plan[8 * chunk : 8 * chunk + 9]) for chunk in range(3))
    path = next(tmp_path.glob("samples/step-000000*"))
    assert len(scan_video(path).times) == 25 and not torch.equal(calls[0][2], calls[1][2])
    assert read_frames(path, [8], (32, 48)).float().std() > 0


def test_the_reward_is_its_formula_and_rises_on_held_out_prompts(line, tmp_path):
    half_red = torch.zeros(1, 2, 3, 100, 100)
    half_red[:, 0, 0] = 1  # red - green is 1 or 0, and yellow - blue is 0.5 or 0
    assert reward.reward(half_red).item() == pytest.approx(1.3 * (0.5**2 + 0.25**2) ** 0.5, rel=1e-3)
    reward.main(line("reward", tmp_path, "--eval_share 0.4 --max_train_steps 8 --learning_rate 2e-2", "1.5-5B"))
    assert (
        column(tmp_path, "eval_reward")[-1] > 1.03 * json.loads((tmp_path / "baseline.json").read_text())["eval_reward"]
    )


def test_by_count_the_reward_fits_80_gb_for_5b_and_its_decoder_is_in_the_plan(tmp_path):
    model = write_published_configs(tmp_path / "5b", "5b")
    words = f"--pretrained_model_name_or_path {model} --prompt_file none --output_dir {tmp_path} --dry_run".split()
    reward.main([*words, "--memory_budget", "79"])
    assert json.loads((tmp_path / "plan.json").read_text())["fits"]
    with pytest.raises(UserError):  # the plain LoRA fits there
        reward.main([*words, "--memory_budget", "22.5"])
