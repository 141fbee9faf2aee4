"""denoise and the solvers against the stock pipelines and a closed form, and pixels against the plain VAE."""

import json
import shutil
from types import SimpleNamespace

import diffusers
import pytest
import torch
from helpers import CPU, adapted

import trainer
from benchmark import random_batch
from tools.tiny import KINDS, TINY_SHAPE, moving_square
from trainer import Setup, UserError
from trainer.files.video import to_pil
from trainer.model.solvers import SOLVERS, make_scheduler


@pytest.fixture
def parts(flags, tmp_path):
    def make(more="", kind="5b"):
        args, base = trainer.read_settings(flags(tmp_path, f"--num_inference_steps 4 {more}", kind), False)
        batch = random_batch(base, TINY_SHAPE)
        return Setup(args, base, CPU, torch.float32), adapted(base), batch, batch.text.flip(1)

    return make


def stock_latents(setup, model, batch, negative, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(setup.base.folder, transformer=model)
    if setup.base.takes_image:
        options["image"] = to_pil(moving_square("red", "left")[0])
        posterior = SimpleNamespace(sample=lambda generator: batch.image.transpose(1, 2))
        pipeline.vae.encode = lambda image: SimpleNamespace(latent_dist=posterior)
    options |= {"num_frames": 9, "height": 32, "width": 48, "output_type": "latent", "num_inference_steps": 4}
    return pipeline(prompt_embeds=batch.text, negative_prompt_embeds=negative, latents=batch.noise, **options).frames


@pytest.mark.parametrize("kind", KINDS)
def test_denoise_is_the_stock_pipeline(kind, parts):
    setup, model, batch, negative = parts(kind=kind)
    latents = trainer.denoise(setup, model, batch, negative=negative)
    torch.testing.assert_close(latents, stock_latents(setup, model, batch, negative), atol=1e-4, rtol=1e-4)
    assert not latents.requires_grad


def test_and_with_the_noisy_scheduler_and_dynamic_guidance(parts, model, tmp_path):
    folder = shutil.copytree(model(), tmp_path / "dpm")
    for path in (folder / "scheduler/scheduler_config.json", folder / "model_index.json"):
        path.write_text(json.dumps(json.loads(path.read_text())).replace("DDIM", "DPM"))
    setup, model, batch, negative = parts(f"--pretrained_model_name_or_path {folder} --use_dynamic_cfg")
    batch = batch.replace(samples=[SimpleNamespace(generator=torch.Generator().manual_seed(3))])
    options = {"generator": torch.Generator().manual_seed(3), "use_dynamic_cfg": True}
    expected = stock_latents(setup, model, batch, negative, **options)
    torch.testing.assert_close(trainer.denoise(setup, model, batch, negative=negative), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_sampler_and_denoise_agree_and_unguided_steps_take_one_pass(solver, parts):
    setup, model, batch, negative = parts(f"--solver {solver} --guidance_share 0.5")
    rows = []
    model.proj_out.register_forward_hook(lambda module, args, out: rows.append(len(out)))
    pipeline = trainer.make_pipeline(setup.base, model, None, CPU)
    sampled = trainer.generate_latents(pipeline, TINY_SHAPE, batch.text, negative, None, 0, latents=batch.noise)
    assert rows == [2, 2, 1, 1]
    latents = trainer.denoise(setup, model, batch, negative=negative)
    assert len(rows) == 4 + 6
    torch.testing.assert_close(latents, sampled, atol=1e-4, rtol=1e-4)
    if solver == "stock":  # the stock pipeline, with its guidance turned off after the second step

        def unguide(pipeline, index, timestep, tensors):
            pipeline._guidance_scale = 6 if index < 1 else 1
            return {}

        expected = stock_latents(setup, model, batch, negative, callback_on_step_end=unguide)
        torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "deviation"), [("2b", 2.0), ("5b", 0.3), ("5b", 10.0)])
def test_on_a_gaussian_20_multistep_steps_are_nearer_to_the_closed_form_than_50_stock(kind, deviation, parts):
    """For clips from N(mean, deviation^2), the exact solution takes the noise z to mean + deviation z."""
    setup, _, batch, _ = parts("--guidance_scale 1", kind)
    mean = 0.5

    def predict(setup, model, inputs, batch):
        alpha_bar = setup.base.alphas_cumprod[batch.timesteps[0]].float()
        signal, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        z = (inputs["hidden_states"] - signal * mean) / (signal**2 * deviation**2 + sigma**2)
        return signal * sigma * z - sigma * (mean + signal * deviation**2 * z)

    def off(solver, steps):
        latents = trainer.denoise(setup, None, batch, predict, solver=solver, steps=steps)
        return (latents - (mean + deviation * batch.noise)).norm() / latents.norm()

    assert off("multistep", 20) < off("stock", 50) < 0.1
    assert off("multistep", 500) < 2e-3


def test_every_count_of_multistep_steps_starts_at_pure_noise_and_falls(parts):
    scheduler = make_scheduler(parts()[0].base, "multistep")
    for count in range(1, 1001):
        scheduler.set_timesteps(count)
        timesteps = scheduler.timesteps
        assert len(timesteps) == count and timesteps[0] == 999 and timesteps[-1] >= 0 and (timesteps.diff() < 0).all()


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_gradient_through_all_steps_is_the_finite_difference_and_the_last_step_alone_has_less(solver, parts):
    setup, _, batch, negative = parts(f"--solver {solver}")
    gain = torch.ones((), requires_grad=True)

    def total(gain, gradient_steps):
        def predict(setup, model, inputs, batch):
            return gain * inputs["hidden_states"].tanh() + inputs["encoder_hidden_states"][0, 0, 0]

        return (
            trainer.denoise(setup, None, batch, predict, negative=negative, gradient_steps=gradient_steps)
            .square()
            .mean()
        )

    whole, last = (torch.autograd.grad(total(gain, steps), gain)[0] for steps in (4, 1))
    assert whole.item() == pytest.approx((total(1.01, 0) - total(0.99, 0)).item() / 0.02, rel=1e-2)
    assert last != 0 and last.item() != pytest.approx(whole.item(), rel=0.1)


def test_guidance_without_a_negative_text_is_refused(parts):
    with pytest.raises(UserError, match="needs `negative`"):
        trainer.denoise(*parts()[:3])


@pytest.mark.parametrize(("kind", "tiling"), [("2b", False), ("1.5-5B-I2V", True)])
def test_pixels_and_their_gradients_are_the_plain_vaes(kind, tiling, parts):
    base = parts(kind=kind)[0].base
    vae = trainer.load_vae(base, CPU, torch.float32, tiling)
    pixels = torch.randn(2, 17, 3, 48, 96, requires_grad=True)
    latents = torch.randn(2, 5, 16, 6, 12, requires_grad=True)
    cases = [
        (latents, trainer.decode_pixels(vae, latents), vae.decode(latents.transpose(1, 2)).sample),
        (pixels, trainer.encode_pixels(vae, pixels), vae.encode(pixels.transpose(1, 2)).latent_dist.mean),
    ]
    for given, ours, plain in cases:
        plain = plain.transpose(1, 2)
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
        direction = torch.randn_like(plain)
        gradient, expected = (torch.autograd.grad(result, given, direction)[0] for result in (ours, plain))
        assert (gradient - expected).norm() < 1e-4 * expected.norm()
    torch.testing.assert_close(trainer.vae_latents(base, trainer.clean_latents(base, latents, CPU)), latents)
    with pytest.raises(UserError, match="vae_latents first"):
        trainer.decode_pixels(vae, torch.zeros(1, 4, 16, 4, 6))


def test_decoding_without_a_gradient_goes_on_in_smaller_tiles(parts, capsys):
    vae = trainer.load_vae(parts()[0].base, CPU, torch.float32, tiling=False)
    latents = torch.randn(1, 1, 16, 20, 4)

    def refuse_large_tiles(decoder, inputs):
        if inputs[0].shape[-2] > 12:
            raise torch.OutOfMemoryError

    vae.decoder.register_forward_pre_hook(refuse_large_tiles)
    pixels = trainer.decode_pixels(vae, latents)
    assert "tiles of 120x96" in capsys.readouterr().err and not vae.use_tiling
    with pytest.raises(torch.OutOfMemoryError):  # in a step, the run answers with a leaner plan
        trainer.decode_pixels(vae, latents.clone().requires_grad_())

    vae.enable_tiling(96, 120)
    assert torch.equal(pixels, vae.decode(latents.transpose(1, 2)).sample.transpose(1, 2))


def test_what_decoding_holds_for_its_gradient_does_not_grow_with_the_tiles(parts):
    vae = trainer.load_vae(parts()[0].base, CPU, torch.float32, True)
    vae.enable_tiling(32, 48)

    def held(decode, width):
        latents, results = torch.randn(1, 5, 16, 4, width, requires_grad=True), []
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            results.append(decode(latents))
        events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        return sum(event.nbytes() for event in events) / results[0].nbytes

    assert held(lambda latents: vae.decode(latents.transpose(1, 2)).sample, 6) > 50
    assert held(lambda latents: trainer.decode_pixels(vae, latents), 14) < 2  # little but the video itself
