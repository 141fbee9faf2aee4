"""Checking, caching and drawing: what is refused, what is encoded again, and what varies from step to step."""

import os
import shutil
import threading
import wave
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import diffusers
import pytest
import torch
import transformers
from helpers import CPU, column, identical, weights
from PIL import Image

import train_cogvideox_lora
import trainer
from tools import tiny
from trainer.data import batches, cache, encoding
from trainer.data.batches import batches_at, fixed_batch
from trainer.data.encoding import read_text_embedding
from trainer.errors import RunError, UserError
from trainer.files.video import read_frames, write_video
from trainer.model.cogvideox import Shape
from trainer.model.loading import load_vae
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.settings.read import read_settings


@pytest.fixture
def data(tmp_path):
    return tiny.make_clips(tmp_path / "data", 3, Shape(25, 32, 64), fps=16)


@pytest.fixture
def feed(flags, data, tmp_path):
    def make(more="", kind="5b"):
        more = f"--data_root {data} --latent_cache_dir {tmp_path}/cache {more}"
        args, base = read_settings(flags(tmp_path, more, kind), sharded=False)
        return encode_once(args, base, examine_data(args, base), CPU)

    return make


@pytest.fixture
def encoded(feed, monkeypatch):
    """How many (clips, captions) a start with these flags encodes."""
    written, real = [], encoding.write_entry
    monkeypatch.setattr(encoding, "write_entry", lambda *args: written.append("text" in args[2]) or real(*args))

    def count(more=""):
        written.clear()
        feed(more)
        return written.count(False), written.count(True)

    return count


def spoil(data):
    whole = (data / "videos/000.mp4").read_bytes()
    (data / "empty.mp4").touch()
    (data / "cut.mp4").write_bytes(whole[:-200])
    with wave.open(str(data / "sound.mp4"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    for name, lines in (("videos", "empty.mp4\ncut.mp4\nsound.mp4\n<b>gone.mp4\n"), ("prompts", "a\nb\nc\nd\n")):
        with open(data / f"{name}.txt", "a") as file:
            file.write(lines)


def test_all_bad_files_are_named_at_once_before_any_weights_load(train, data, no_weights):
    spoil(data)
    with pytest.raises(UserError) as refusal:
        train(f"--data_root {data}")
    for line in ("empty.mp4: is empty", "cut.mp4: is cut off", "sound.mp4: has no video", "gone.mp4: is missing"):
        assert line in str(refusal.value)


def test_skip_bad_clips_trains_on_the_rest(train, data):
    clean = train(f"--data_root {data}")
    spoil(data)
    assert identical(weights(train(f"--data_root {data} --skip_bad_clips --dataloader_num_workers 3")), weights(clean))


def test_the_data_report(train, data, tmp_path, no_weights):
    (data / "prompts.txt").write_text(f"<script>alert(1)</script>\n{'long ' * 60}\nc\n")
    spoil(data)
    with pytest.raises(UserError, match="4 clips"):
        train(f"--data_root {data} --check_data --max_num_frames 17 --keep_whole", out=tmp_path / "out")
    page = (tmp_path / "out/data_report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt;" in page and "&lt;b&gt;gone.mp4" in page
    assert [
        page.count(text) for text in ("data:image/jpeg", "<td>17x32x48", "<td>25%", "1.33x", "its caption is cut")
    ] == [
        3,
        3,
        3,
        3,
        1,
    ]


def test_a_change_encodes_exactly_what_it_affects(encoded, data, model, tmp_path):
    assert [encoded(), encoded(), encoded("--seed 1 --enable_slicing")] == [(3, 4), (0, 0), (0, 0)]
    write_video(data / "videos/001.mp4", tiny.moving_square("blue", "left", Shape(25, 32, 64)), 16)
    assert encoded() == (1, 0)
    (data / "prompts.txt").write_text((data / "prompts.txt").read_text().replace("green", "teal"))
    assert encoded() == (0, 1)
    assert [encoded("--fps 16"), encoded("--skip_frames_start 1"), encoded("--no-enable_tiling")] == [(3, 0)] * 3
    assert encoded("--skip_frames_end 12") == (3, 0)
    moved = shutil.copytree(model(), tmp_path / "moved")
    assert encoded(f"--pretrained_model_name_or_path {moved} --data_root {shutil.copytree(data, tmp_path / 'b')}") == (
        0,
        0,
    )
    shutil.copytree(tiny.make_tiny_model(tmp_path / "other", "5b", seed=1) / "vae", moved / "vae", dirs_exist_ok=True)
    assert encoded(f"--pretrained_model_name_or_path {moved}") == (3, 0)


def test_a_warm_start_reads_no_clip_and_loads_no_encoder(train, data, tmp_path, monkeypatch):
    more = f"--data_root {data} --latent_cache_dir {tmp_path}/fresh"
    train(f"{more} --cache_only")
    monkeypatch.setattr(av, "open", None)
    for encoder, call in ((diffusers.AutoencoderKLCogVideoX, "encode"), (transformers.T5EncoderModel, "forward")):
        monkeypatch.setattr(encoder, call, None)
    for load in ("load_vae", "load_text_encoder"):
        monkeypatch.setattr(encoding, load, None)
    with monkeypatch.context() as patch:  # nor is any file hashed, or any encoding read, just to check it
        patch.setattr(cache.hashlib, "file_digest", None)
        patch.setattr(cache, "_read", None)
        train(f"{more} --cache_only")
    assert column(train(more), "step") == [1, 2]


def test_the_encoders_are_gone_before_the_transformer_loads(train, tmp_path, monkeypatch):
    encoders, alive = [], []

    def noting(load):
        return lambda *args: encoders.append(weakref.ref(found := load(*args))) or found

    def load_transformer(base):
        if not base.weightless:  # the planner's call comes before the encoding
            alive.extend(encoder() is not None for encoder in encoders)
        return trainer.load_transformer(base)

    for name in ("load_vae", "load_text_encoder"):
        monkeypatch.setattr(encoding, name, noting(getattr(encoding, name)))
    monkeypatch.setattr(train_cogvideox_lora, "load_transformer", load_transformer)
    train(f"--latent_cache_dir {tmp_path}/cold")
    assert alive == [False, False]


def test_an_interrupted_encode_goes_on_and_a_damaged_entry_is_rebuilt(encoded, feed, tmp_path, monkeypatch):
    real = encoding.source_frames
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            encoding, "source_frames", lambda source: real(source) if "002" not in source.clip.name else 1 / 0
        )
        feed()
    assert encoded() == (1, 0)
    drawn, files = feed(), sorted((tmp_path / "cache").rglob("*.safetensors"))
    whole = [path.read_bytes() for path in files]
    files[0].write_bytes(whole[0][:100])
    files[1].write_bytes(whole[1][:-4] + b"\1\2\3\4")
    assert sum(encoded()) == 2 and [path.read_bytes() for path in files] == whole

    feed()
    for path, content in zip(files, whole):  # rot that leaves size and time as they were
        status = path.stat()
        path.write_bytes(content[:-4] + b"\1\2\3\4")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(RunError, match="damaged"):
        next(batches_at(drawn, 0))


def test_writers_at_once_never_show_half_an_entry(tmp_path):
    content = {"x": torch.arange(100_000.0)}

    def write_and_read(_):
        cache.write_entry(tmp_path, "key", content)
        return cache.has_entry(tmp_path, "key") and identical(cache.read_entry(tmp_path, "key"), content)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(write_and_read, range(40)))


def test_latents_are_fresh_samples_of_the_posterior_of_flipped_pixels(feed, data):
    drawn = feed("--random_flip 1")
    pixels = read_frames(data / "videos/000.mp4", range(0, 17, 2), (32, 64))[..., 8:56].flip(-1)
    posterior = (
        load_vae(drawn.base, CPU, torch.float32, False).encode(pixels.transpose(0, 1)[None] / 127.5 - 1).latent_dist
    )
    one = replace(drawn, sources=drawn.sources[:1])
    a, b = ((next(batches_at(one, step)).latents.transpose(1, 2) - posterior.mean) / posterior.std for step in (0, 1))
    assert a.std().item() == pytest.approx(1, abs=0.1) and (a - b).std().item() == pytest.approx(2**0.5, abs=0.15)


def test_augmentations_vary_with_the_cache_on(feed, monkeypatch):
    more = "--random_flip --video_reshape_mode random --caption_dropout_p 0.25 --noised_image_dropout 0.25"
    drawn = feed(more, "5b-I2V")
    monkeypatch.setattr(torch, "randn", lambda size, *more, **kwargs: torch.zeros(size, *more))  # the posterior's mean
    batches = [next(batches_at(replace(drawn, sources=drawn.sources[:1]), step)) for step in range(400)]
    assert len({batch.latents.sum().item() for batch in batches}) == 2 * 4
    assert len({batch.image.sum().item() for batch in batches}) == 2 * 4 * 4 + 1
    assert 70 < sum(not batch.image.any() for batch in batches) < 130
    assert 70 < sum(torch.equal(batch.text, read_text_embedding(drawn.encoding, "")) for batch in batches) < 130


def test_image_noise_has_the_published_level():
    sigmas = torch.tensor(
        [copy.std() for key in range(100) for copy in list(encoding._noised_copies(torch.zeros(999), key))[1:]]
    )
    assert [sigmas.log().mean().item(), sigmas.log().std().item()] == pytest.approx([-3, 0.5], abs=0.07)


def test_images_txt_gives_the_condition(feed, data):
    before = feed("", "5b-I2V")
    Image.new("RGB", (100, 100), "white").save(data / "white.png")
    (data / "images.txt").write_text("white.png\n" * 3)
    after = feed("", "5b-I2V")
    a, b, c = (fixed_batch(f, f.sources[i], 0.5) for f, i in ((before, 0), (after, 0), (after, 1)))
    assert torch.equal(a.latents, b.latents) and (b.image - c.image).abs().max() < 0.1 < (a.image - b.image).abs().max()


def test_stills_and_clips_mix_in_buckets(train, tmp_path, monkeypatch):
    write_video(tmp_path / "mixed/cats/001.mp4", tiny.moving_square("red", "left", Shape(17, 32, 48)), 8)
    write_video(tmp_path / "mixed/dogs/001.mp4", tiny.moving_square("red", "left", Shape(9, 48, 32)), 8)
    Image.new("RGB", (50, 50), "red").save(tmp_path / "mixed/a.png")
    seen, real = [], trainer.clean_latents
    monkeypatch.setattr(trainer, "clean_latents", lambda *a: seen.append(a[1].shape) or real(*a))
    more = f"--data_root {tmp_path}/mixed --id_token X --train_batch_size 2 --max_train_steps 6"
    train(f"{more} --video_resolution_buckets 17x32x48 9x48x32 1x32x32", "1.5-5B-I2V")
    assert set(seen) == {(2, 5, 16, 4, 6), (2, 3, 16, 6, 4), (2, 1, 16, 4, 4)}
    with pytest.raises(UserError, match="a.png: is a still"):
        train(more, "5b-I2V")


def test_the_next_batch_is_drawn_in_a_thread_while_a_step_runs(train, monkeypatch):
    drawn, real_draw, real_mean = {}, batches.batches_at, train_cogvideox_lora.masked_mean
    second_is_drawn = threading.Event()

    def draw(feed, step, *share):
        drawn[step] = threading.current_thread()
        if step == 1:
            second_is_drawn.set()
        return real_draw(feed, step, *share)

    def wait_in_the_first_step(*args):
        assert second_is_drawn.wait(60)
        return real_mean(*args)

    monkeypatch.setattr(batches, "batches_at", draw)
    monkeypatch.setattr(train_cogvideox_lora, "masked_mean", wait_in_the_first_step)
    train()
    assert list(drawn) == [0, 1] and threading.main_thread() not in drawn.values()
