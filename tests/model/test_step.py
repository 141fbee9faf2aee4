"""A step's inputs against what the stock pipelines pass, and its loss against the closed form."""

from types import SimpleNamespace

import diffusers
import pytest
import torch
from helpers import CPU

from benchmark import random_batch
from common.rope import rotary_tables
from tools import tiny
from tools.tiny import KINDS, published_configs
from trainer.data.batches import fixed_batch
from trainer.errors import UserError
from trainer.files.video import read_picture, to_pil
from trainer.model.cogvideox import Shape, check_shape, count_tokens, make_inputs
from trainer.model.finding import base_from_configs, open_base
from trainer.model.loading import empty_transformer
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.settings.read import read_settings

TEXT_LENGTH = 226  # the stock pipelines' default


def published(kind):
    configs = published_configs(kind)
    return base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])


def shapes_of(kind):
    return [tiny.TINY_SHAPE] if kind == "5b-I2V" else [tiny.TINY_SHAPE, Shape(17, 48, 80), Shape(9, 64, 32)]


class Captured(Exception):
    pass


def capture(pipeline, shape, **more):
    def stop(module, args, kwargs):
        raise Captured(kwargs)

    pipeline.transformer.register_forward_pre_hook(stop, with_kwargs=True)
    if pipeline.transformer.config.patch_size_t:  # room for portrait; it changes no value
        pipeline.transformer.register_to_config(sample_height=300, sample_width=300)
    with pytest.raises(Captured) as caught:
        pipeline(num_frames=shape.frames, height=shape.height, width=shape.width, guidance_scale=1, **more)
    return caught.value.args[0]


def assert_same_inputs(ours, theirs, image_tolerance=0.0):
    assert ours["hidden_states"].shape == theirs["hidden_states"].shape
    close = torch.testing.assert_close
    close(ours["hidden_states"][:, :, 16:], theirs["hidden_states"][:, :, 16:], rtol=0, atol=image_tolerance)
    for name in ("encoder_hidden_states", "image_rotary_emb", "ofs"):
        close(ours.get(name), theirs.get(name), rtol=0, atol=0)
    assert (ours["timestep"].dtype, ours["timestep"].shape) == (theirs["timestep"].dtype, theirs["timestep"].shape)


@pytest.mark.parametrize(("kind", "shape"), [(kind, shape) for kind in KINDS for shape in shapes_of(kind)], ids=str)
def test_inputs_from_real_files_equal_the_pipelines(kind, shape, model, flags, tmp_path, monkeypatch):
    data = tiny.make_clips(tmp_path / "data", 1, shape)
    args, base = read_settings(flags(tmp_path, f"--data_root {data} --video_resolution_buckets {shape}", kind), False)
    feed = encode_once(args, base, examine_data(args, base), CPU)
    # The two would draw different samples of the posterior, so take its mean in both.
    monkeypatch.setattr(torch, "randn", lambda size, *more, **kwargs: torch.zeros(size, *more))
    batch = fixed_batch(feed, feed.sources[0], 0.5)
    ours, _ = make_inputs(base, batch, CPU, torch.float32)

    pipeline = diffusers.DiffusionPipeline.from_pretrained(model(kind))
    pipeline.vae.enable_tiling()
    image = {"image": to_pil(read_picture(data / "videos/000.mp4", *shape[1:])[0])} if base.takes_image else {}
    assert_same_inputs(ours, capture(pipeline, shape, prompt="a red square moving left", **image), 1e-4)
    assert base.kind.endswith(kind)
    if base.takes_image:
        assert ours["hidden_states"][:, 0, 16:].abs().mean() > 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_at_the_published_sizes_equal_the_pipelines(kind):
    """Full-size configs with no weights: the pipeline is stopped before it needs any."""
    base = published(kind)
    native = base.native_shape
    assert native == ((81, 768, 1360) if "1.5" in kind else (49, 480, 720))
    others = [] if base.has_one_shape else [Shape(17, 256, 512), Shape(native.frames, native.width, native.height)]
    for shape in [native, *others]:
        batch = random_batch(base, shape)
        with torch.device("meta"):
            vae = diffusers.AutoencoderKLCogVideoX(**base.vae)
        posterior = SimpleNamespace(sample=lambda generator, batch=batch: batch.image.transpose(1, 2))
        vae.encode = lambda image, posterior=posterior: SimpleNamespace(latent_dist=posterior)
        stock = diffusers.CogVideoXImageToVideoPipeline if base.takes_image else diffusers.CogVideoXPipeline
        scheduler = diffusers.CogVideoXDDIMScheduler(**base.scheduler)
        pipeline = type("OnCpu", (stock,), {"_execution_device": CPU})(
            None, None, vae, empty_transformer(base), scheduler
        )
        image = {"image": torch.rand(1, 3, *shape[1:])} if base.takes_image else {}
        theirs = capture(pipeline, shape, prompt_embeds=batch.text, **image)
        assert_same_inputs(make_inputs(base, batch, CPU, torch.float32)[0], theirs)


def test_published_architectures_have_the_published_sizes():
    counts = [sum(p.numel() for p in empty_transformer(published(kind)).parameters()) for kind in KINDS]
    assert counts == [1693783872, 5570283072, 5570479680, 5570676352, 5571594880]
    assert count_tokens(published("5b"), Shape(49, 480, 720)) == 17776
    assert count_tokens(published("1.5-5B"), Shape(81, 768, 1360)) == 45106


@pytest.mark.parametrize("kind", KINDS)
def test_loss_is_the_weighted_x0_form(kind, model):
    base = open_base(str(model(kind)))
    batch = random_batch(base, tiny.TINY_SHAPE, 4).replace(timesteps=torch.tensor([0, 300, 998, 999]))
    batch = batch.replace(latents=batch.latents[:, :3].double(), noise=batch.noise.double())
    inputs, target = make_inputs(base, batch, CPU, torch.float64)

    scheduler = diffusers.CogVideoXDDIMScheduler.from_pretrained(model(kind), subfolder="scheduler")
    clean = batch.latents * (1.15258426 if kind == "2b" else 0.7)
    clean = clean[:, [0, 0, 1, 2]] if "1.5" in kind else clean
    noisy = scheduler.add_noise(clean, batch.noise, batch.timesteps)
    prediction = torch.randn_like(target)
    x0 = scheduler.get_velocity(prediction, noisy, batch.timesteps)
    weight = 1 / (1 - scheduler.alphas_cumprod[batch.timesteps]).view(-1, 1, 1, 1, 1)
    torch.testing.assert_close(inputs["hidden_states"][:, :, :16], noisy, rtol=1e-12, atol=1e-12)
    usual = (weight * (x0 - clean) ** 2).mean().item()
    assert (prediction - target).square().mean().item() == pytest.approx(usual, rel=1e-10)


@pytest.mark.parametrize("kind", ["2b", "5b"])
def test_noise_level_is_right_at_the_first_timesteps_in_bf16(kind, model):
    base = open_base(str(model(kind)))
    batch = random_batch(base, tiny.TINY_SHAPE, 11).replace(timesteps=torch.arange(11))
    inputs, target = make_inputs(base, batch.replace(latents=0 * batch.latents), CPU, torch.bfloat16)
    level = inputs["hidden_states"].double().flatten(1).norm(dim=1) / batch.noise.double().flatten(1).norm(dim=1)
    scheduler = diffusers.CogVideoXDDIMScheduler.from_pretrained(model(kind), subfolder="scheduler")
    torch.testing.assert_close(level, (1 - scheduler.alphas_cumprod[:11]).sqrt(), rtol=1e-3, atol=0)
    assert (inputs["hidden_states"].dtype, target.dtype) == (torch.bfloat16, torch.float32)


def test_rotary_tables_are_fp32_and_made_once_per_shape():
    config = published("5b").transformer
    assert rotary_tables(config, 3, 4, 6) is rotary_tables(config, 3, 4, 6)
    assert rotary_tables(config, 3, 4, 6)[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        ("5b", Shape(48, 480, 720), "8k.1, not 48 .nearest: 41 or 49"),
        ("5b", Shape(13, 480, 720), "nearest: 9 or 17"),
        ("2b", Shape(49, 488, 8), "nearest: 480 or 496.*width.*nearest: 16"),
        ("5b-I2V", Shape(17, 480, 720), "only 49x480x720"),
        ("1.5-5B", Shape(8001, 768, 1360), "limits"),
    ],
)
def test_shapes_are_refused_with_the_nearest_valid_ones(kind, shape, message):
    with pytest.raises(UserError, match=message):
        check_shape(published(kind), shape)
