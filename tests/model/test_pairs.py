"""--controls, --masks and --last_frame, against the stock pipelines and closed forms."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from helpers import CPU, ROOT, column, error, identical, weights
from PIL import Image
from safetensors.torch import load_file

import export
import sample
import train_cogvideox_lora
from recipes import dpo
from tools.tiny import moving_square
from trainer import Script
from trainer.data.batches import batches_at, fixed_batch
from trainer.errors import UserError
from trainer.files.video import read_frames, to_pil, write_video
from trainer.files.weights import read_metadata
from trainer.model.cogvideox import accept_control, make_inputs, masked_mean
from trainer.model.finding import open_base
from trainer.model.loading import load_vae
from trainer.sampling import driver

TEXT_LENGTH = 226  # the stock pipelines' default


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two clips that are twice too wide, each with a control of noise and a mask that is white in a band."""
    folder, generator = tmp_path_factory.mktemp("pairs"), torch.Generator().manual_seed(0)
    for name in "ab":
        for part in ("", "depth"):
            coarse = torch.randint(256, (9, 3, 4, 12), generator=generator, dtype=torch.uint8)
            write_video(folder / part / f"{name}.mp4", torch.nn.functional.interpolate(coarse, (32, 96)), 8)
        (folder / f"{name}.txt").write_text(f"clip {name}")
        mask = Image.new("L", (192, 64))
        mask.paste(255, (80, 0, 112, 32))
        (folder / "masks").mkdir(exist_ok=True)
        mask.save(folder / f"masks/{name}.png")
    (folder / "metadata.csv").write_text("file_name,text\na.mp4,clip a\nb.mp4,clip b\n")
    return folder


@pytest.fixture
def batches(train, data, monkeypatch):
    """The run, and its first batches."""

    def draw(more, kind="5b", steps=6):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(train_cogvideox_lora, "train", found.append)
            train(f"--data_root {data} {more}", kind)
        return found[0], [batch for step in range(steps) for batch in batches_at(found[0].feed, step)]

    return draw


def seen(path, about):
    """The frames that a sample shows of a file of the clip's size."""
    left = round(about.crop[1])
    frames = read_frames(path, about.frames, (32, 96))[..., left : left + 48]
    return frames.flip(-1) if about.flip else frames


def control_pipeline(folder, transformer=None):
    pipeline = diffusers.CogVideoXFunControlPipeline.from_pretrained(folder)
    pipeline.transformer = transformer or pipeline.transformer
    accept_control(pipeline.transformer)
    return pipeline


def latents_of(monkeypatch, flags):
    found, real = [], driver.decode
    with monkeypatch.context() as patch:
        patch.setattr(driver, "decode", lambda *args: found.append(args[1]) or real(*args))
        sample.main(f"{flags} --prompt a --num_inference_steps 2".split())
    return found[0]


def record_calls(monkeypatch, calls):
    def denoise(sampler, model, *args, **kwargs):
        with model.register_forward_pre_hook(lambda _, args, inputs: calls.append(inputs), with_kwargs=True):
            return real(sampler, model, *args, **kwargs)

    real = driver.denoise
    monkeypatch.setattr(driver, "denoise", denoise)


@pytest.mark.parametrize("kind", ["2b", "5b"])
def test_the_inputs_are_the_control_pipelines(kind, batches, data, model):
    run, found = batches("--controls depth --random_flip --video_reshape_mode random", kind)
    assert len({(batch.samples[0].crop, batch.samples[0].flip) for batch in found}) > 3
    pipeline, calls = control_pipeline(model(kind)), []
    pipeline.transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    for batch in found:
        about = batch.samples[0]
        ours, _ = make_inputs(run.base, batch.replace(timesteps=torch.tensor([999])), CPU, torch.float32)
        control = [to_pil(frame) for frame in seen(data / "depth" / about.clip, about)]
        pipeline(about.caption, control_video=control, latents=batch.noise, num_inference_steps=1, guidance_scale=1)
        torch.testing.assert_close(ours, {name: calls[-1][name] for name in ours}, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "fsdp"), [("2b", False), ("5b", True), ("1.5-5B", False)])
def test_the_widened_model_starts_as_the_base_and_learns_to_use_the_control(kind, fsdp, train, data):
    more = f"--data_root {data} --eval_steps 2 --validation_prompt a --num_inference_steps 1"
    out = train(f"{more} --controls depth --validation_controls {data}/depth/a.mp4", kind, fsdp=fsdp)
    plain = train(more, kind, fsdp=fsdp)
    assert column(out, "loss")[0] == pytest.approx(column(plain, "loss")[0], rel=1e-6)
    first, theirs = (read_frames(next(run.glob("samples/step-000000*")), [4], (32, 48)).float() for run in (out, plain))
    assert (first - theirs).abs().mean() < 0.5
    projection = (weights(out) if fsdp else load_file(out / "extra_weights.safetensors"))["patch_embed.proj.weight"]
    assert projection.chunk(2, dim=1)[1].abs().mean() > 1e-4


def test_on_1_5_the_control_is_padded_like_the_video(batches, data, tmp_path, train, model, monkeypatch):
    run, (batch,) = batches("--controls depth", "1.5-5B", steps=1)
    control = make_inputs(run.base, batch, CPU, torch.float32)[0]["hidden_states"][:, :, 16:]
    pixels = seen(data / "depth" / batch.samples[0].clip, batch.samples[0]).transpose(0, 1)[None] / 127.5 - 1
    mode = load_vae(run.base, CPU, torch.float32, False).encode(pixels).latent_dist.mode().transpose(1, 2)
    torch.testing.assert_close(control, 0.7 * mode[:, [0, 0, 1, 2]])

    out, calls = train(f"--data_root {data} --controls depth", "1.5-5B"), []
    record_calls(monkeypatch, calls)
    flags = f"--pretrained_model_name_or_path {model('1.5-5B')} --lora {out} --output {tmp_path}/a.mp4"
    latents_of(monkeypatch, f"{flags} --control {data}/depth/{batch.samples[0].clip}")
    torch.testing.assert_close(calls[0]["hidden_states"][:, :, 16:], control.expand(2, -1, -1, -1, -1))
    with pytest.raises(UserError, match="--control"):
        latents_of(monkeypatch, flags)


@pytest.mark.parametrize("fsdp", [False, True])
def test_sample_py_the_card_and_a_merged_export_agree_with_the_stock_pipeline(fsdp, train, data, model, monkeypatch):
    out = train(f"--data_root {data} --controls depth --learning_rate 1e-2", fsdp=fsdp)
    control = [to_pil(frame) for frame in read_frames(data / "depth/a.mp4", range(9), (32, 96))[..., 24:72]]
    flags = f"--pretrained_model_name_or_path {model()} --control {data}/depth/a.mp4 --output {out}/a.mp4"
    ours = latents_of(monkeypatch, f"{flags} {'--transformer' if fsdp else '--lora'} {out}")

    export.main(f"--checkpoint {out}/checkpoint-2 --merge --output_dir {out}/merged".split())
    merged = diffusers.CogVideoXTransformer3DModel.from_pretrained(out / "merged/transformer")
    card = {}
    exec(re.search(r"```python\n(.*?)\ncontrol = ", (out / "README.md").read_text(), re.S)[1], card)
    for pipeline in (diffusers.CogVideoXFunControlPipeline.from_pretrained(model(), transformer=merged), card["pipe"]):
        options = {"generator": torch.Generator().manual_seed(0), "num_inference_steps": 2, "output_type": "latent"}
        torch.testing.assert_close(pipeline("a", control_video=control, **options).frames, ours, atol=1e-3, rtol=0)
    torch.testing.assert_close(latents_of(monkeypatch, f"{flags} --transformer {out}/merged"), ours, atol=1e-3, rtol=0)


def test_a_control_model_is_recognised_and_trains_as_it_is(train, data, model, tmp_path, monkeypatch):
    pipeline = control_pipeline(model())
    torch.nn.init.normal_(pipeline.transformer.patch_embed.proj.weight, std=0.1)
    pipeline.save_pretrained(tmp_path / "fun")
    more = f"--pretrained_model_name_or_path {tmp_path}/fun --data_root {data}"
    assert open_base(str(tmp_path / "fun")).kind == "CogVideoX-5b-Control"
    with pytest.raises(UserError, match="takes a control video.*--controls"):
        train(more)
    out = train(f"{more} --controls depth --lora_formats kohya --learning_rate 1e-2")
    assert not (out / "extra_weights.safetensors").exists()

    pipeline.load_lora_weights(out, weight_name="pytorch_lora_weights.safetensors")
    control = [to_pil(frame) for frame in read_frames(data / "depth/a.mp4", range(9), (32, 96))[..., 24:72]]
    options = {"generator": torch.Generator().manual_seed(0), "num_inference_steps": 2, "output_type": "latent"}
    flags = f"--lora {out} --control {data}/depth/a.mp4 --output {out}/a.mp4 --pretrained_model_name_or_path"
    expected = pipeline("a", control_video=control, **options).frames
    torch.testing.assert_close(latents_of(monkeypatch, f"{flags} {tmp_path}/fun"), expected, atol=1e-3, rtol=0)
    with pytest.raises(UserError, match="do not widen it"):
        latents_of(monkeypatch, f"{flags} {model()}")


def test_a_control_at_12_fps_reaches_the_vae_in_step_with_a_clip_at_30(train, tmp_path, monkeypatch):
    for name, fps, size in (("a.mp4", 30, (64, 96)), ("depth/a.mkv", 12, (32, 48))):
        levels = (100 * torch.arange(2 * fps) / fps).round().byte()
        write_video(tmp_path / "data" / name, levels.view(-1, 1, 1, 1).expand(-1, 3, *size), fps)
    times, real = [], diffusers.AutoencoderKLCogVideoX.encode

    def encode(vae, pixels):
        times.append((pixels.mean(dim=(0, 1, 3, 4)) + 1) * 1.275)
        return real(vae, pixels)

    monkeypatch.setattr(diffusers.AutoencoderKLCogVideoX, "encode", encode)
    train(f"--data_root {tmp_path}/data --id_token a --controls depth --skip_frames_start 9 --cache_only")
    clip, control = times
    assert clip.tolist() == pytest.approx([0.3 + k / 8 for k in range(9)], abs=0.04)
    assert (control - clip).abs().max() < 1 / 24 + 0.02


@pytest.mark.parametrize("kind", ["5b", "1.5-5B"])
def test_the_gradient_is_exactly_zero_outside_the_mask(kind, batches):
    run, found = batches("--masks masks --random_flip --video_reshape_mode random", kind, steps=12)
    assert len({(batch.samples[0].crop, batch.samples[0].flip) for batch in found}) > 5
    for batch in found:
        prediction = torch.randn_like(batch.noise, requires_grad=True)

        def model(prediction=prediction, **inputs):
            return diffusers.models.modeling_outputs.Transformer2DModelOutput(prediction)

        train_cogvideox_lora.step_loss(run.setup, model, batch)["loss"].backward()
        about, white = batch.samples[0], torch.zeros(32, 96)
        white[:16, 40:56] = 1
        white = white[:, round(about.crop[1]) :][:, :48].flip(-1 if about.flip else ())
        inside = torch.nn.functional.max_pool2d(white[None], 8)[0] > 0
        assert not prediction.grad[..., ~inside].any() and prediction.grad[..., inside].all()


def test_a_full_mask_gives_the_plain_run_and_a_black_one_is_refused(train, data, tmp_path, capsys):
    folder = shutil.copytree(data, tmp_path / "data")
    plain = train(f"--data_root {folder} --eval_steps 2")
    for level, more in ((255, ""), (0, "--unmasked_weight 1"), (0, "")):
        for name in "ab":
            Image.new("L", (96, 32), level).save(folder / f"masks/{name}.png")
        if not (level or more):
            with pytest.raises(UserError, match="every mask is black"):
                train(f"--data_root {folder} --masks masks")
            continue
        out = train(f"--data_root {folder} --eval_steps 2 --masks masks {more}")
        assert ("2 clips have a mask that is all black" in capsys.readouterr().err) == (level == 0)
        for name in ("loss", "eval_loss"):
            assert column(out, name) == pytest.approx(column(plain, name), rel=1e-5)


def test_each_sample_is_weighted_by_its_own_mask():
    errors, mask = torch.tensor([[1.0, 2, 4], [8, 16, 32]]), torch.tensor([[1, 0.5, 0], [0, 0, 1]])
    assert masked_mean(errors, mask) == pytest.approx((2 / 1.5 + 32) / 2)


@pytest.mark.parametrize("kind", ["5b-I2V", "1.5-5B-I2V"])
def test_the_last_frame_is_encoded_like_the_first_and_takes_the_last_slot(kind, batches, data, model):
    run, found = batches("--last_frame 0.5 --noised_image_dropout 0.2", kind, steps=200)
    has_first, has_last = ([bool(getattr(b, name).any()) for b in found] for name in ("image", "last_image"))
    assert sum(has_last) / sum(has_first) == pytest.approx(0.5, abs=0.1) and all(map(bool.__ge__, has_first, has_last))

    batch = fixed_batch(run.feed, run.footage.train[0], 0.5)
    ours = make_inputs(run.base, batch, CPU, torch.float32)[0]["hidden_states"][:, :, 16:]
    pipeline, frames = (
        diffusers.CogVideoXImageToVideoPipeline.from_pretrained(model(kind)),
        seen(data / "a.mp4", batch.samples[0]),
    )
    count = 4 * ours.shape[1] - 3
    first, last = (pipeline.prepare_latents(frames[[i]] / 127.5 - 1, 1, 16, count, 32, 48)[1] for i in (0, -1))
    first[:, -1] = last[:, 0]
    torch.testing.assert_close(ours, first, atol=0.07, rtol=0)  # both draw from the posterior
    assert not ours[:, 1:-1].any() and (ours[:, 0] - ours[:, -1]).abs().mean() > 0.2


def test_a_column_names_the_last_frame_and_samples_take_one(train, data, model, tmp_path, monkeypatch, batches):
    folder = shutil.copytree(data, tmp_path / "data")
    to_pil(moving_square("red", "left")[0]).save(folder / "end.png")
    (folder / "metadata.csv").write_text("file_name,text,last_image\na.mp4,clip a,end.png\nb.mp4,clip b,\n")
    more = f"--data_root {folder} --last_frame --noised_image_dropout 0"
    named, own = ({b.samples[0].clip: b for b in batches(m, "5b-I2V", 2)[1]} for m in (more, "--last_frame"))
    assert torch.equal(named["b.mp4"].last_image, own["b.mp4"].last_image)
    assert not torch.allclose(named["a.mp4"].last_image, own["a.mp4"].last_image, atol=0.3)

    more += f" --validation_prompt a --num_inference_steps 2 --validation_images {folder}/a.mp4"
    out = train(f"{more} --validation_last_images {folder}/end.png", "5b-I2V")
    assert read_metadata(out / "pytorch_lora_weights.safetensors")["last_frame"] == "1.0"
    flags = (
        f"--pretrained_model_name_or_path {model('5b-I2V')} --lora {out} --image {folder}/a.mp4 --output {out}/a.mp4"
    )
    without = latents_of(monkeypatch, flags)
    ours = latents_of(monkeypatch, f"{flags} --last_image {folder}/end.png")
    videos = [read_frames(path, [8], (32, 48)).float() for path in (out / "a.mp4", next(out.glob("samples/*002-*")))]
    assert (videos[0] - videos[1]).abs().mean() < 0.5 and error({"": ours}, {"": without}) > 0.02

    monkeypatch.chdir(tmp_path)
    shutil.copy(folder / "end.png", "last.png")
    card, first = {}, to_pil(read_frames(folder / "a.mp4", [0], (32, 96))[0, ..., 24:72])
    exec(re.search(r"```python\n(.*?)\nvideo = ", (out / "README.md").read_text(), re.S)[1], card)
    calls = []
    card["pipe"].transformer.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    card["pipe"](first, "a", num_frames=9, num_inference_steps=1)
    record_calls(monkeypatch, calls)
    latents_of(monkeypatch, f"{flags} --last_image last.png")
    torch.testing.assert_close(*(call["hidden_states"][:, :, 16:] for call in calls[:2]), atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("more", "kind", "fsdp"),
    [("--controls depth --masks masks", "1.5-5B", False), ("--last_frame 0.5 --masks masks", "5b-I2V", True)],
)
def test_a_resume_is_bit_identical(more, kind, fsdp, train, data):
    more += f" --data_root {data} --random_flip --max_train_steps 3 --checkpointing_steps 1"
    straight = train(more, kind, fsdp=fsdp)
    resumed = train(f"{more} --resume_from_checkpoint {straight}/checkpoint-1", kind, fsdp=fsdp)
    assert identical(weights(resumed), weights(straight)) and column(resumed, "loss") == column(straight, "loss")


def test_bad_partners_are_named_together_and_the_report_shows_each_pair(train, data, tmp_path):
    folder = shutil.copytree(data, tmp_path / "data")
    (folder / "metadata.csv").unlink()
    for name, frames in (("short", torch.zeros(4, 3, 32, 96)), ("square", torch.zeros(9, 3, 32, 32)), ("lone", None)):
        shutil.copy(folder / "a.mp4", folder / f"{name}.mp4")
        shutil.copy(folder / "masks/a.png", folder / f"masks/{name}.png")
        if frames is not None:
            write_video(folder / f"depth/{name}.mp4", frames.byte(), 8)
    more = f"--data_root {folder} --id_token a --controls depth --masks masks --check_data"
    with pytest.raises(UserError, match=r"(?s)3 clips.*lone.* is missing.*short.* ends at.*square.* other proportions"):
        train(more, out=tmp_path / "out")
    page = (tmp_path / "out/data_report.html").read_text()
    assert [page.count(f'alt="{name}"') for name in ("frames", "control video", "loss mask")] == [2, 2, 2]


def test_the_planner_counts_the_wider_layer(train, data):
    plans = [json.loads((train(f"--dry_run {more}") / "plan.json").read_text()) for more in ("", "--controls depth")]
    assert (plans[1]["optimizer_gib"] - plans[0]["optimizer_gib"]) * 2**30 == pytest.approx(8 * 192 * (32 * 4 + 1))


@pytest.mark.parametrize(
    ("more", "kind", "message"),
    [
        ("--controls depth", "5b-I2V", "takes an image"),
        ("--last_frame", "5b", "needs an image-to-video model"),
        ("--controls depth --lora_formats comfyui", "1.5-5B", "cannot carry"),
        ("--controls depth --validation_prompt a", "5b", "pass --validation_controls"),
        ("--controls depth --validation_prompt a --validation_controls gone.mp4", "5b", "gone.mp4 is missing"),
        ("--validation_prompt a --validation_controls a.mp4", "5b", "needs --controls"),
        ("--controls depth --target_modules proj", "1.5-5B", "leave it out of --target_modules"),
        ("--masks nowhere", "5b", "no file or folder"),
    ],
)
def test_refusals(more, kind, message, train, data, no_weights):
    with pytest.raises(UserError, match=message):
        train(f"--data_root {data} {more}", kind)


def test_a_script_that_would_ignore_a_condition_is_refused(flags, data, tmp_path, train):
    line = flags(tmp_path / "out", f"--data_root {data} --rank 4 --masks masks")
    with pytest.raises(UserError, match="--masks would have no effect"):
        script = Script(train_cogvideox_lora.make_model, dpo.step_loss, dpo.add_flags, dpo.clip_extras)
        train_cogvideox_lora.main([*line, "--rejected", "depth"], script)
    out = train(f"--data_root {data} --controls depth")
    with pytest.raises(UserError, match="kohya format cannot carry"):
        export.main(f"--checkpoint {out}/checkpoint-2 --lora_formats kohya --output_dir {tmp_path}/kohya".split())


@pytest.mark.parametrize(
    ("name", "kind", "files"),
    [("controls", "5b", ["controls"]), ("masks", "5b", []), ("last-frame", "5b-I2V", ["images", "last_images"])],
)
def test_the_examples_run(name, kind, files, train, data):
    more = " ".join(f"--validation_{flag} {data}/a.mp4" for flag in files)
    out = train(f"--config {ROOT}/examples/lora-{name}.yaml --data_root {data} --num_inference_steps 1 {more}", kind)
    assert column(out, "step") == [1, 2] and len(list(out.glob("samples/*.mp4"))) == 2
