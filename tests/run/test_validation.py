"""Eval loss, samples, the report and the trackers."""

import re

import diffusers
import pytest
import torch
from helpers import column, identical, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_cogvideox_lora
import train_cogvideox_lora as stock
from common.checkpointing import list_checkpoints
from common.device import evaluating
from tools import tiny
from trainer import Script, UserError
from trainer.files.video import read_picture, to_pil
from trainer.run import validation
from trainer.sampling import sampler

TEXT_LENGTH = 226  # the stock pipelines' default
SAMPLED = "--num_inference_steps 2 --validation_prompt"
ALIKE = "a very long prompt that begins just like the other one and ends <i>"


@pytest.mark.parametrize("fsdp", [False, True])
def test_validation_changes_nothing_in_training(fsdp, train):
    more = "--use_ema --ema_decay 0.5 --max_train_steps 6 --caption_dropout_p 0.5"
    watched = f"{SAMPLED} '{ALIKE} here:::{ALIKE} there' --validation_epochs 1 --num_validation_videos 2 --eval_steps 2"
    plain, out = train(more, fsdp=fsdp), train(f"{more} {watched}", fsdp=fsdp)
    assert identical(weights(out), weights(plain)) and identical(weights(out / "ema"), weights(plain / "ema"))
    videos = list(out.glob("samples/*.mp4"))
    assert sorted(path.name[:11] for path in videos) == [f"step-00000{step}" for step in (0, 5, 6) for _ in range(4)]
    assert len({path.read_bytes() for path in videos}) == 12
    page = (out / "report.html").read_text()
    assert page.count("<video") == 12 and page.partition("<details")[0].count("<svg") == 4
    assert "<i>" not in page and "http" not in page


def test_eval_loss_repeats_exactly_and_uses_held_out_clips(train, tmp_path):
    still = "--learning_rate 1e-30 --eval_steps 1"
    first, second = column(train(still), "eval_loss")
    assert [first, second] == [first] * 2 == column(train(f"{still} --seed 3 --random_flip"), "eval_loss")
    held_out = tiny.make_clips(tmp_path / "held", 1)
    on_held_out = column(train(f"{still} --eval_data_root {held_out}"), "eval_loss")
    assert on_held_out == column(train(f"{still} --data_root {held_out}"), "eval_loss") != [first] * 2


@pytest.mark.parametrize("kind", ["5b", "1.5-5B-I2V"])
def test_samples_are_the_stock_pipelines_with_the_average(kind, train, model, clips, tmp_path, monkeypatch):
    written, real = [], sampler.write_video
    monkeypatch.setattr(sampler, "write_video", lambda *args: written.append(args[1]) or real(*args))
    image = {"image": to_pil(read_picture(clips / "videos/000.mp4", 32, 48)[0])} if "I2V" in kind else {}
    more = f"{SAMPLED} cat --use_ema --ema_decay 0.5 --learning_rate 5e-2 --seed 7 --guidance_scale 3 --use_dynamic_cfg"
    out = train(more + f" --validation_images {clips}/videos/000.mp4" * bool(image), kind)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(model(kind))
    options = {"num_frames": 9, "height": 32, "width": 48, "guidance_scale": 3, "use_dynamic_cfg": True, **image}
    for video in written:
        generator = torch.Generator().manual_seed(7)
        expected = pipeline(
            prompt="cat", num_inference_steps=2, generator=generator, output_type="pt", **options
        ).frames[0]
        assert (video - 255 * expected).abs().max() < 1
        pipeline.load_lora_weights(out / "ema")
    assert len(written) == 2


def test_a_checkpoint_is_saved_before_sampling(train, tmp_path, monkeypatch):
    real = validation.write_videos
    monkeypatch.setattr(validation, "write_videos", lambda run, step, *rest: 1 / 0 if step else real(run, step, *rest))
    with pytest.raises(ZeroDivisionError):
        train(f"{SAMPLED} cat --validation_steps 1", out=tmp_path / "out")
    assert [path.name for path in list_checkpoints(tmp_path / "out")] == ["checkpoint-1"]


def test_modes_are_restored_after_an_error():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Dropout().eval())
    with pytest.raises(KeyError), evaluating(model):
        assert not model[0].training and not torch.is_grad_enabled()
        raise KeyError
    assert [module.training for module in model] == [True, False]


def test_trackers_get_scalars_and_videos_but_not_the_token(train, monkeypatch, tmp_path):
    import wandb

    monkeypatch.setattr("sys.argv", ["train.py", "--hub_token", "hf_secret"])
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    out = train(f"{SAMPLED} cat --report_to all --tracker_name mine --logging_dir board --hub_token hf_secret")
    wandb.teardown()
    events = EventAccumulator(str(out / "board/mine")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(column(out, "loss"))
    assert [image.encoded_image_string[:3] for image in events.Images(events.Tags()["images"][0])] == [b"GIF"] * 2
    assert len(list(out.glob("board/wandb/offline-*/files/media/**/*.mp4"))) == 2
    assert b"grad_norm" in next(out.glob("board/wandb/offline-*/*.wandb")).read_bytes()
    assert not any(b"hf_secret" in path.read_bytes() for path in out.rglob("*") if path.is_file())


def test_the_eval_has_one_meaning_and_best_by_picks_the_checkpoint(flags, tmp_path):
    def step_loss(setup, model, batch):
        loss = stock.step_loss(setup, model, batch)["loss"]
        return {"loss": loss * (1 + 9 * (batch.step % 2)), "plain": loss, "worse": -loss}

    def run(out, name):
        more = "--rank 4 --max_train_steps 5 --eval_steps 1 --checkpointing_steps 1 --checkpoints_total_limit 1"
        stock.main(flags(tmp_path / out, f"{more} --best_by {name}"), Script(stock.make_model, step_loss))
        return tmp_path / out

    out = run("out", "eval_worse")
    assert column(out, "eval_loss") == column(out, "eval_plain") == sorted(column(out, "eval_plain"), reverse=True)
    assert sorted(path.name for path in out.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4", "checkpoint-5"]
    assert "best checkpoint is checkpoint-1" in (out / "report.html").read_text()
    with pytest.raises(UserError, match="no number eval_wores, only eval_loss, eval_plain, eval_worse"):
        run("other", "wores")


def test_predict_gets_the_samplers_timestep(flags, tmp_path, capsys):
    def predict(setup, model, inputs, batch):
        print("timesteps", batch.timesteps.tolist())
        return model(**inputs).sample

    line = flags(tmp_path, "--rank 4 --max_train_steps 1 --validation_prompt a --num_inference_steps 2")
    stock.main(line, Script(stock.make_model, stock.step_loss, predict=predict))
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("timesteps")]
    assert said == ["timesteps [999, 999]", "timesteps [499, 499]"] * 2


@pytest.mark.parametrize("fsdp", [False, True])
def test_no_steps_print_the_eval_loss_of_the_run_and_change_no_file(fsdp, train, capsys):
    more = "--eval_share 0.3 --random_flip --frame_schedule 2:0.5 --validation_prompt a --num_inference_steps 1"
    out = train(more, fsdp=fsdp)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    capsys.readouterr()
    train(f"{more} --init_lora {out} --max_train_steps 0", out=out, fsdp=fsdp)
    (printed,) = re.findall(r"eval_loss (\S+)", capsys.readouterr().out)
    assert float(printed) == pytest.approx(column(out, "eval_loss")[-1], abs=1e-5)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_an_eval_alone_needs_only_its_own_clips(train, clips, shared_cache, tmp_path, capsys):
    out = train(f"--eval_data_root {clips}")
    (tmp_path / "run.yaml").write_text("resume_from_checkpoint: latest\nmax_num_frames: 9")
    flags = ["--config", tmp_path / "run.yaml", "--init_lora", out, "--eval_data_root", clips, "--max_train_steps", 0]
    capsys.readouterr()
    train_cogvideox_lora.main([*flags, "--latent_cache_dir", shared_cache, "--output_dir", tmp_path / "none"])
    (printed,) = re.findall(r"eval_loss (\S+)", capsys.readouterr().out)
    assert float(printed) == pytest.approx(column(out, "eval_loss")[-1], abs=1e-5)
    assert not (tmp_path / "none").exists()
