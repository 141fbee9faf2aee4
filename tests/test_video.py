"""Frames as a player shows them, and the rules for picking them."""

import itertools
import random
from collections import Counter
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image

from tools.tiny import moving_square
from trainer.data.frames import bucket_numbers, choose_bucket, clips_at, longest_shape, pick_frames, steps_per_epoch
from trainer.errors import UserError
from trainer.files.video import read_frames, scan_video, write_video
from trainer.model.cogvideox import Shape


def encode(path, pictures, times=None, codec="libx264", pixels="yuv420p", setup=None, convert=None, options=None):
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 30, {"crf": "1"} if codec == "libx264" else {})
        (stream.height, stream.width), stream.pix_fmt = pictures[0].shape[:2], pixels
        stream.codec_context.time_base = Fraction(1, 6000)
        if setup:
            setup(stream)
        for i, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "rgba" if picture.shape[2] == 4 else "rgb24")
            frame = frame.reformat(format=pixels, **(convert or {}))
            frame.pts, frame.time_base = round(6000 * (times[i] if times else i / 30)), Fraction(1, 6000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def flat(colour, height=32, width=48):
    return np.full((height, width, len(colour)), colour, np.uint8)


def first_frame(path):
    scan = scan_video(path)
    return read_frames(path, [0], (scan.height, scan.width))[0].permute(1, 2, 0).numpy().astype(int)


VARIABLE = [k / 8 + gap for k in range(20) for gap in ([0, 0.02, 0.05, 0.09] if k % 3 else [0])]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
@pytest.mark.parametrize("rate", [24, 30, 60, "variable", "late", "edit list"])
def test_frames_are_picked_by_time(rate, suffix, tmp_path):
    """A frame's brightness is 90 times its time, so each pick can be read back as one."""
    step = 1 / (rate if isinstance(rate, int) else 24)
    times = VARIABLE if rate == "variable" else [i * step for i in range(round(2.5 / step))]
    pictures = [flat([round(90 * time)] * 3) for time in times]
    if rate == "late":
        times = [time + 7 for time in times]
    elif rate == "edit list" and suffix == "mp4":  # frames before zero are in the file, but are not shown
        pictures, times = [flat([255] * 3)] * 6 + pictures, [(i - 6) * step for i in range(6)] + times
    path = encode(tmp_path / f"a.{suffix}", pictures, times)
    indices, slowdown = pick_frames(scan_video(path, 17 / 8, 17).times, 17, 8)
    shown = read_frames(path, indices, (16, 16)).float().mean(dim=(1, 2, 3)) / 90
    assert slowdown == 1 and (shown - torch.arange(17) / 8).abs().max() < 0.035


def test_short_prepared_and_long_clips(tmp_path):
    assert pick_frames([i / 30 for i in range(49)], 49, 8) == (list(range(49)), pytest.approx(3.75))
    assert pick_frames([i / 4 for i in range(49)], 49, 8)[0] == list(range(49))
    assert pick_frames([i / 30 for i in range(17)], 9, 8)[0] == list(range(0, 17, 2))
    assert [longest_shape(n, Shape(49, 1, 1)).frames for n in (1, 8, 9, 48, 49, 500)] == [1, 1, 9, 41, 49, 49]
    path = encode(tmp_path / "long.mp4", [flat([0, 0, 0])] * 600)
    assert len(scan_video(path, 1, 9).times) == 32  # the rest is never decoded
    assert len(scan_video(path, skip_start=10, skip_end=20).times) == 570


def test_bucket_choice():
    wide, long, tall, still, small = (
        Shape(9, 32, 48),
        Shape(17, 32, 48),
        Shape(9, 48, 32),
        Shape(1, 32, 32),
        Shape(9, 16, 24),
    )

    def choice(frames, rate, size=(320, 480)):
        return choose_bucket([i / rate for i in range(frames)], size, [small, wide, long, tall, still], 8)

    assert [choice(90, 30), choice(40, 30), choice(20, 60), choice(1, 1)] == [long, wide, wide, still]
    assert [choice(90, 30, (480, 300)), choice(9, 8, (20, 30))] == [tall, small]
    assert choice(5, 8) == wide  # whose size it then takes, with fewer frames


def test_every_clip_gets_its_share_of_a_run_with_one_shape_a_step():
    rng = random.Random(0)
    for seed in range(30):
        shapes, size = [Shape(rng.choice([1, 9, 17]), 16, 16) for _ in range(rng.randint(1, 40))], rng.randint(1, 6)
        steps = steps_per_epoch(bucket_numbers(shapes), size)
        buckets = bucket_numbers(shapes)
        batches = [clips_at(buckets, size, seed, step) for step in range(100 * steps)]
        assert all(len(batch) == size and len({shapes[i] for i in batch}) == 1 for batch in batches)
        seen = Counter(i for batch in batches for i in batch)
        assert len(seen) == len(shapes)
        for shape, count in Counter(shapes).items():
            share = sum(times for i, times in seen.items() if shapes[i] == shape) / seen.total()
            assert share == pytest.approx(count / len(shapes), abs=0.02)
    shapes = [Shape(1, 16, 16)] * 20 + [Shape(9, 16, 16)] * 20
    order = [shapes[clips_at(bucket_numbers(shapes), 1, 0, step)[0]] for step in range(80)]
    assert sum(a != b for a, b in zip(order, order[1:])) > 20 and order[:40] != order[40:]


@pytest.mark.parametrize(
    ("degrees", "mirrored"), [(0, False), (90, False), (180, False), (270, False), (0, True), (90, True)]
)
def test_display_matrix(degrees, mirrored, tmp_path):
    picture = flat([0, 0, 0])
    picture[:16, :16] = 255
    path = encode(tmp_path / "a.mp4", [picture], setup=lambda s: s.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(picture, degrees // 90)
    assert np.abs(first_frame(path) - (expected[:, ::-1] if mirrored else expected)).mean() < 2


def test_non_square_pixels(tmp_path):
    path = encode(
        tmp_path / "a.mp4", [flat([0, 0, 0])], setup=lambda s: setattr(s.codec_context, "sample_aspect_ratio", 2)
    )
    assert first_frame(path).shape == (32, 96, 3)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize(("matrix", "code"), [("ITU601", 6), ("ITU709", 1), ("BT2020", 9)])
@pytest.mark.parametrize("colour_range", [1, 2])
def test_colour_matrix_range_and_depth(pixels, matrix, code, colour_range, tmp_path):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = code, colour_range

    convert = {"dst_colorspace": matrix, "dst_color_range": colour_range}
    path = encode(tmp_path / "a.mp4", [flat([220, 40, 30])], pixels=pixels, setup=tag, convert=convert)
    assert np.abs(first_frame(path) - [220, 40, 30]).max() <= 3


def test_alpha_gif_odd_sizes_hdr_and_our_own_files(tmp_path):
    clear = encode(tmp_path / "a.mov", [flat([200, 100, 0, 128], 31, 45)], codec="png", pixels="rgba")
    assert first_frame(clear).shape == (31, 45, 3) and first_frame(clear)[0, 0].tolist() == [100, 50, 0]
    first, *rest = (Image.fromarray(flat([20 * i, 0, 0])) for i in range(10))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=100)
    assert scan_video(tmp_path / "a.gif").times == pytest.approx([i / 10 for i in range(10)])
    assert read_frames(tmp_path / "a.gif", [9], (32, 48))[0, :, 0, 0].tolist() == [180, 0, 0]
    hdr = encode(tmp_path / "h.mp4", [flat([9, 9, 9])], setup=lambda s: setattr(s.codec_context, "color_trc", 16))
    assert scan_video(hdr).hdr and not scan_video(clear).hdr
    write_video(tmp_path / "ours.mp4", torch.from_numpy(flat([220, 40, 30])).permute(2, 0, 1)[None], 8)
    assert np.abs(first_frame(tmp_path / "ours.mp4") - [220, 40, 30]).max() <= 3


def test_stills_and_antialiasing(tmp_path):
    picture, exif = flat([0, 0, 0]), Image.Exif()
    picture[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(picture).save(tmp_path / "a.JPG", exif=exif)
    assert np.abs(first_frame(tmp_path / "a.JPG") - np.rot90(picture, -1)).mean() < 2
    Image.fromarray(np.full((8, 8), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert first_frame(tmp_path / "deep.png")[0, 0].tolist() == [128] * 3
    Image.fromarray(np.tile(np.uint8([255, 0, 0]), (90, 30))).save(tmp_path / "lines.png")
    assert (read_frames(tmp_path / "lines.png", [0], (10, 10)).float() - 85).abs().max() < 15


@pytest.mark.parametrize("name", ["index-last.mp4", "index-first.mp4", "a.mkv", "a.avi"])
def test_a_cut_off_file_is_found_though_its_start_plays(name, tmp_path):
    noise = list(np.random.default_rng(0).integers(0, 255, (120, 32, 48, 3), np.uint8))
    path = encode(tmp_path / name, noise, options={"movflags": "faststart"} if "first" in name else None)
    assert len(scan_video(path).times) == 120
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(UserError, match="cut off"):
        scan_video(path, 0.1, 1)


def test_a_playlist_is_not_followed_and_huge_frames_are_refused(tmp_path):
    encode(tmp_path / "real.mp4", [flat([0, 0, 0])])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(UserError, match="not a video"):
        scan_video(tmp_path / "list.mp4")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    with pytest.raises(UserError, match="limits"):
        scan_video(tmp_path / "huge.png")


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    path = tmp_path / "a.mp4"
    write_video(path, moving_square("red", "left"), 8)
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandl\xff\xfe"))
    assert len(scan_video(path).times) == 9


def test_the_same_frames_always_give_the_same_file(tmp_path):
    """With AVX-512, x264's result would depend on whatever lay in memory before."""
    contents = set()
    for _, colour, level in itertools.product(range(30), ("red", "blue", "green"), (0.24, 0.5, 0.87)):
        write_video(tmp_path / "a.mp4", moving_square(colour, "right", level=level), 8)
        contents.add((tmp_path / "a.mp4").read_bytes())
    assert len(contents) == 9
