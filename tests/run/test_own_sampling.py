"""A script's own `sample`, --sample_only, and what an export says about needing its script."""

import shutil
from unittest import mock

import pytest
import torch
from helpers import identical, weights
from PIL import Image

import export
import sample
import train_cogvideox_lora as stock
import train_full_fsdp
import trainer
from tools.tiny import moving_square
from trainer import Script, UserError
from trainer.files.video import read_frames, scan_video, write_video
from trainer.model.loading import load_vae

SAMPLED = "--num_inference_steps 2 --learning_rate 5e-2"


def videos(out, pattern="*"):
    return [read_frames(path, range(9), (32, 48)).float() for path in sorted(out.glob(f"samples/{pattern}.mp4"))]


def are_close(ours, theirs):
    """H.264 can make one level in a few pixels into one level on average. Two steps of training make over twenty."""
    return len(ours) == len(theirs) > 0 and all((a - b).abs().mean() < 3 for a, b in zip(ours, theirs))


def ddim(setup, model, batch):
    """Guided DDIM, written out."""
    alphas, noisy = torch.cat([setup.base.alphas_cumprod, torch.ones(1)]).float(), batch.noise
    for now, then in ((999, 499), (499, -1)):
        found = []
        for text in (batch.extras["empty"], batch.text):
            at = batch.replace(text=text, timesteps=torch.tensor([now]))
            inputs, _ = trainer.make_inputs(setup.base, at, setup.device, setup.dtype)
            found.append(model(**inputs | {"hidden_states": trainer.add_conditions(setup.base, at, noisy)}).sample)
        v, signal, sigma = torch.lerp(*found, 6), alphas[now].sqrt(), (1 - alphas[now]).sqrt()
        clean, noise = signal * noisy - sigma * v, sigma * noisy + signal * v
        noisy = alphas[then].sqrt() * clean + (1 - alphas[then]).sqrt() * noise
    return noisy


def own(sampler=ddim, script=stock, **extras):
    extras["empty"] = trainer.rewritten_caption(lambda text: "")
    return Script(script.make_model, script.step_loss, clip_extras=lambda args: extras, sample=sampler)


def again(out, more):
    return f"--config {out}/config.yaml --init_lora {out} --sample_only --output_dir {out}-new {more}".split()


@pytest.mark.parametrize("kind, script", [("5b", stock), ("1.5-5B", stock), ("2b", train_full_fsdp)])
def test_an_own_sampler_gives_the_stock_pipelines_videos_in_validation_and_alone(kind, script, flags, train, tmp_path):
    more, out = f"{SAMPLED} --validation_prompt a:::b", tmp_path / "own"
    script.main(flags(out, more + " --rank 4" * (script is stock), kind), own(script=script))
    plain = train(more, kind, fsdp=script is not stock)
    assert identical(weights(out), weights(plain)) and are_close(videos(out), videos(plain))
    assert not are_close(videos(out, "step-000000*"), videos(out, "step-000002*"))

    script.main(again(out, ""), own(script=script))
    assert are_close(videos(tmp_path / "own-new"), videos(plain, "step-000002*"))
    assert {path.suffix for path in (tmp_path / "own-new").rglob("*")} == {"", ".mp4"}


def test_an_own_sampler_gets_the_rewritten_prompt(flags, tmp_path):
    def keep(setup, model, batch):
        seen[batch.samples[0].caption] = batch
        return batch.noise

    seen, script = {}, own(keep, longer=trainer.rewritten_caption(lambda text: f"{text} dog"))
    for out, prompt in (("short", "cat"), ("long", "cat dog")):
        stock.main(flags(tmp_path / out, f"--rank 4 --max_train_steps 1 --validation_prompt '{prompt}'"), script)
    assert torch.equal(seen["cat"].extras["longer"], seen["cat dog"].text)
    assert not torch.equal(seen["cat"].extras["longer"], seen["cat"].text)


def test_an_export_says_that_it_needs_its_script(flags, model, tmp_path):
    for name, script in (("a", own()), ("b", Script(stock.make_model, stock.step_loss, predict=lambda *_: None))):
        stock.main(flags(tmp_path / name, "--rank 4"), script)
        card = (tmp_path / name / "README.md").read_text()
        assert "test_own_sampling.py" in card and "--sample_only" in card and "from_pretrained" not in card
        for source in (tmp_path / name, tmp_path / name / "checkpoint-2"):
            with pytest.raises(UserError, match="need their training script, test_own_sampling.py"):
                sample.main(f"--pretrained_model_name_or_path {model()} --lora {source} --prompt a".split())


def test_other_ways_to_run_such_an_export_are_warned_of(flags, tmp_path, capsys):
    def warns(main, *arguments):
        capsys.readouterr()
        main(*arguments)
        return "test_own_sampling.py" in capsys.readouterr().err

    out = tmp_path / "a"
    assert warns(stock.main, flags(out, "--rank 4 --lora_formats kohya"), own())
    assert not warns(stock.main, flags(tmp_path / "b", "--rank 4"), own())
    assert warns(export.main, f"--checkpoint {out}/checkpoint-2 --output_dir {out}-x --lora_formats peft".split())
    assert identical(weights(tmp_path / "a-x"), weights(out))  # the diffusers format is always written
    line = again(tmp_path / "b", "--validation_prompt a --num_inference_steps 1")
    assert warns(stock.main, line) and not warns(stock.main, line, own())


@pytest.fixture
def new_rows(tmp_path):
    """Rows with a caption and a control video, and no clip."""
    for colour in ("red", "blue"):
        write_video(tmp_path / f"new/{colour}.mp4", moving_square(colour, "left"), 8)
    (tmp_path / "new/metadata.csv").write_text("text,control\na,red.mp4\nb,blue.mp4\n")
    return tmp_path / "new"


def test_a_row_needs_only_what_sampling_reads(flags, new_rows, tmp_path):
    def sampler(setup, model, batch):
        assert not batch.latents.any()
        return {"copy": batch.extras["control"], "inverse": 255 - batch.extras["control"]}

    pixels = trainer.encoded(lambda device: lambda frames: frames, source="control")
    extras = {"control": pixels, "for_the_loss": trainer.paired_mask("masks")}
    line = flags(tmp_path / "out", f"--rank 4 --sample_only --data_root {new_rows}")
    stock.main(line, own(sampler, **extras))
    given = [read_frames(new_rows / f"{colour}.mp4", range(9), (32, 48)).float() for colour in ("red", "blue")]
    for pattern, expected in (("*0", given), ("*-inverse", [255 - video for video in given])):
        assert [(a - b).abs().mean() < 3 for a, b in zip(videos(tmp_path / "out", pattern), expected)] == [True] * 2

    with pytest.raises(UserError, match="sampling reads the extra for_the_loss, but masks is no file or folder"):
        stock.main(line, own(lambda setup, model, batch: batch.extras["for_the_loss"], **extras))
    assert len(list(tmp_path.glob("out/replaced-1/samples/*"))) == 4
    with pytest.raises(UserError, match=r"sample returns torch.float32 \(3, 16, 4, 6\)"):
        stock.main(line, own(lambda setup, model, batch: batch.noise[0]))


def test_the_stock_script_samples_rows_of_controls_as_it_validates(train, clips, new_rows, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    shutil.copytree(clips / "videos", data / "depth")
    given = f"--validation_prompt a:::b --validation_controls {new_rows}/red.mp4:::{new_rows}/blue.mp4"
    out = train(f"{SAMPLED} --data_root {data} --controls depth {given}")
    stock.main([*again(out, f"--data_root {new_rows} --controls control"), "--validation_prompt", ""])
    assert are_close(videos(tmp_path / f"{out.name}-new"), videos(out, "step-000002*"))


def test_a_picture_is_an_i2v_rows_first_frame(train, tmp_path):
    (tmp_path / "new").mkdir()
    Image.new("RGB", (48, 32), "red").save(tmp_path / "new/a.png")
    (tmp_path / "new/a.txt").write_text("a")
    out = train(f"{SAMPLED} --validation_prompt a --validation_images {tmp_path}/new/a.png", "1.5-5B-I2V")
    stock.main([*again(out, f"--data_root {tmp_path}/new"), "--validation_prompt", ""])
    assert are_close(videos(tmp_path / f"{out.name}-new"), videos(out, "step-000002*"))


def test_prompts_need_no_data(train, model, tmp_path):
    out = train(f"{SAMPLED} --validation_prompt a")
    line = f"--pretrained_model_name_or_path {model()} --rank 4 --init_lora {out} --sample_only --validation_prompt a"
    line += f" --num_inference_steps 2 --max_num_frames 9 --height 32 --width 48 --latent_cache_dir {tmp_path}/cache"
    for name, script in (("stock", None), ("own", own())):
        stock.main(f"{line} --output_dir {tmp_path / name}".split(), script)
        assert are_close(videos(tmp_path / name), videos(out, "step-000002*"))


def test_sampling_only_takes_the_size_and_the_weights_that_validation_used(train, model, tmp_path):
    out = train(f"{SAMPLED} --validation_prompt a --use_ema --ema_decay 0.9 --ema_power 0 --width 64")
    alone = f"--init_lora {out} --sample_only --use_ema --validation_prompt a --num_inference_steps 2"
    stock.main(f"{alone} --latent_cache_dir {tmp_path}/cache --output_dir {tmp_path}/alone".split())
    sample.main(f"--lora {out}/ema --prompt a --num_inference_steps 2 --output {tmp_path}/a.mp4".split())
    (validated,), (made,) = out.glob("samples/step-000002*"), tmp_path.glob("alone/samples/*")
    assert validated.name == f"step-000002-{made.name}"
    for path in (made, tmp_path / "a.mp4"):
        assert scan_video(path)[1:3] == (32, 64)
        assert are_close(*([read_frames(file, range(9), (32, 64)).float()] for file in (path, validated)))


def test_sampling_only_loads_the_vae_once_for_all_its_videos(train):
    with mock.patch("trainer.run.videos.load_vae", wraps=load_vae) as loading:
        out = train("--sample_only --validation_prompt a:::b:::c --num_inference_steps 1")
    assert len(list(out.glob("samples/*.mp4"))) == 3 and loading.call_count == 1
