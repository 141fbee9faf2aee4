"""Ranges, crops, windows, repeats, regularisation clips and caption variants."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import column, identical, weights
from PIL import Image
from reels import shown_times, time_coded, write

from tools.tiny import make_clips, moving_square
from trainer.data.batches import batches_at, epoch_length, sources_at
from trainer.data.encoding import source_frames
from trainer.data.extras import encoded, paired_mask
from trainer.data.frames import natural_shape, strided_windows
from trainer.errors import UserError
from trainer.files import video
from trainer.files.video import write_video
from trainer.files.weights import read_metadata
from trainer.model.cogvideox import Shape

STEADY = [index / 30 for index in range(600)]
VARIABLE = np.concatenate([np.arange(0, 5, 1 / 50), np.arange(5, 9, 1 / 10), np.arange(9, 20, 1 / 24)]).tolist()
KEYFRAMES = {"options": {"crf": "18", "g": "40"}}


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("a.mp4", STEADY, KEYFRAMES),
        ("a.mkv", VARIABLE, KEYFRAMES),
        ("a.mp4", [time + 3.7 for time in VARIABLE], KEYFRAMES),
        ("a.ts", [time + 100 for time in STEADY], KEYFRAMES),
        ("a.mp4", STEADY, {"options": {"x264-params": "open-gop=1:keyint=30"}}),
        ("a.webm", STEADY, {"codec": "libvpx-vp9", "options": {"g": "50", "crf": "10", "cpu-used": "8"}}),
        ("a.avi", [index / 25 for index in range(500)], {"codec": "mpeg4", "options": {"bf": "2", "b": "2M"}}),
    ],
)
def test_ranges_and_windows_show_the_times_that_they_name(name, times, options, examined, data):
    time_coded(data / name, times, **options)
    starts = [0, 2.5, 4.6, 6.03, 13.333, 18.8]
    rows = "".join(f"{name},{start},{start + 1.125}\n" for start in starts)
    (data / "metadata.csv").write_text(f"file_name,start_seconds,end_seconds\n{rows}")
    for source, start in zip(examined(), starts, strict=True):
        gap = 0.1 if len(times) != 600 and 4 < start < 9 else 1 / 24
        assert shown_times(source_frames(source)) == pytest.approx([start + k / 8 for k in range(9)], abs=gap)

    (data / "metadata.csv").write_text(f"file_name,start_seconds,end_seconds\n{name},10,\n")
    for most, count in ((0, 8), (3, 3), (99, 8)):
        shown = np.array([shown_times(source_frames(source)) for source in examined(f"--windows {most}")])
        assert shown[:, 0] == pytest.approx(np.linspace(10, 18.96, count), abs=0.05)
        assert np.diff(shown) == pytest.approx(1 / 8, abs=0.05) and (np.diff(shown.flatten()) > 0).all()


def test_the_frames_decoded_for_all_windows_grow_with_the_length(examined, data, monkeypatch):
    decoded, real = Counter(), video._decode_from

    def counting(path, stamp):
        for frame in real(path, stamp):
            decoded[path.name] += 1
            yield frame

    monkeypatch.setattr(video, "_decode_from", counting)
    for seconds in (15, 60):
        time_coded(data / f"{seconds}.mp4", [index / 30 for index in range(30 * seconds)], **KEYFRAMES)
    assert len([source_frames(source) for source in examined("--windows 0")]) == 13 + 53
    assert decoded["60.mp4"] / decoded["15.mp4"] == pytest.approx(4, rel=0.15) and decoded["60.mp4"] < 4 * 1800


def test_the_first_frame_is_decoded_before_a_seek(data, monkeypatch):
    """It alone names the encoder. Without that, FFmpeg garbles the 4:4:4 video of older versions of x264."""
    path, seen, real = time_coded(data / "a.mp4", STEADY, **KEYFRAMES), [], video.play
    monkeypatch.setattr(video, "play", lambda opened: (seen.append(one.decoded.time) or one for one in real(opened)))
    assert shown_times(video.read_frames(path, [300], (32, 48), stamps=[10.0])) == [10] and seen[0] == 0 and seen[1] > 8


def test_a_partner_gets_the_rows_range_and_crop(examined, data):
    def framed(frames):
        return [
            np.pad(frame, ((len(frame) // 4,) * 2, (len(frame), 0), (0, 0)), constant_values=128) for frame in frames
        ]

    for name, fps, size in (("a.mp4", 30, (64, 96)), ("depth/a.mkv", 12, (32, 48))):
        times = [index / fps for index in range(8 * fps)]
        plain = video.read_frames(time_coded(data / name, times, size), range(len(times)), size)
        write(data / name, framed(plain.permute(0, 2, 3, 1).numpy()), times)
    (data / "metadata.csv").write_text("file_name,start_seconds,crop\na.mp4,5.2,96:64:64:16\n")
    pixels = {name: encoded(lambda device: lambda frames: frames, source=name or None) for name in ("", "depth")}
    (batch,) = batches_at(examined(extras=pixels, encode=True), 0)
    assert batch.samples[0].crop == (16, 64, 64, 96) and batch.samples[0].frames[0] == 156
    for name, tolerance in (("", 0.025), ("depth", 0.06)):
        assert shown_times(batch.extras[name][0]) == pytest.approx([5.2 + k / 8 for k in range(9)], abs=tolerance)


def test_bad_cells_are_named_together(examined, data):
    time_coded(data / "a.mp4", STEADY[:60])
    cells = [
        "5,,,",
        "1,0.5,,",
        "soon,,,",
        ",,48:32:2:0,",
        ",,wide,",
        ",,,-1",
        ",,,1.5",
        '"0,5",0:00:01.9,48:32:0:0,2.0',
    ]
    (data / "metadata.csv").write_text(
        "file_name,start_seconds,end_seconds,crop,repeats\na.mp4," + "\na.mp4,".join(cells)
    )
    with pytest.raises(UserError, match="7 clips cannot be used") as raised:
        examined()
    for words in ("before its start_seconds", "not after", "'soon'", "reaches outside", "'wide'", "'-1'", "'1.5'"):
        assert words in str(raised.value)
    (source,) = examined("--skip_bad_clips")
    assert (source.clip.start, source.clip.end, source.clip.repeats) == (0.5, 1.9, 2)


def test_a_run_says_when_most_of_the_footage_is_unused(examined, data, capsys):
    time_coded(data / "a.mp4", STEADY)
    examined()
    assert "only 1 of the 20 seconds of footage are used (6%)" in capsys.readouterr().err
    examined("--windows 0")
    assert "seconds of footage" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "size", "expected"),
    [
        (10, (1080, 1620), (49, 480, 720)),
        (6.05, (1080, 1920), (49, 432, 768)),
        (3.2, (1920, 1080), (25, 768, 432)),
        (1.1, (500, 500), (9, 576, 576)),
        (0.01, (3000, 2000), (1, 720, 480)),
    ],
)
def test_auto_buckets_keep_the_speed_and_the_proportions(seconds, size, expected):
    assert natural_shape(np.arange(0, seconds, 1 / 30).tolist(), size, Shape(49, 480, 720), 8) == expected


def test_with_auto_buckets_samples_and_exports_take_the_commonest_proportions(train, data):
    for index, (frames, size) in enumerate([(17, (96, 64)), (9, (96, 64)), (17, (64, 96))]):
        write_video(data / f"{index}.mp4", moving_square("red", "left", Shape(frames, *size)), 8)
    out = train(f"--data_root {data} --id_token zxq --auto_buckets --max_num_frames 25 --max_train_steps 3")
    header = read_metadata(out / "pytorch_lora_weights.safetensors")
    assert (header["shape"], header["trigger"]) == ("17x48x32", "zxq") and "prompt='zxq " in (
        out / "README.md"
    ).read_text()


@pytest.fixture
def mixed(data):
    """Flags for three clips, a still and regularisation clips, with repeats and several captions."""
    make_clips(data, 3)
    Image.effect_noise((48, 32), 50).save(data / "still.png")
    rows = 'videos/000.mp4,"one\ntwo\n\nthree",3\nvideos/001.mp4,b,\nvideos/002.mp4,c,9\nstill.png,d,\n'
    (data / "metadata.csv").write_text(f"file_name,text,repeats\n{rows}")
    shutil.move(make_clips(data.parent / "more", 2) / "videos", data / "class")
    (data / "class/000.txt").write_text("its own")
    for name in ("videos.txt", "prompts.txt"):
        (data / name).unlink()
    return f"--repeats *2.mp4=2 --caption_variants --class_data_dir {data}/class --class_prompt usual --class_share 0.3"


def test_counted_draws_match_the_repeats_and_the_shares(examined, mixed):
    feed = examined(mixed, encode=True)
    assert epoch_length(feed) == 10
    for epoch in range(4):
        drawn = Counter(s.clip.name for step in range(10 * epoch, 10 * epoch + 10) for s in sources_at(feed, step))
        assert drawn.pop("000.mp4") + drawn.pop("001.mp4") == 3
        assert drawn == {"videos/000.mp4": 3, "videos/001.mp4": 1, "videos/002.mp4": 2, "still.png": 1}
    batches = [batch for step in range(600) for batch in batches_at(feed, step)]
    captions = Counter(batch.samples[0].caption for batch in batches)
    assert [captions.pop(f"zxq {word}") for word in ("one", "two", "three")] == pytest.approx([60] * 3, abs=18)
    assert captions == {"zxq b": 60, "zxq c": 120, "zxq d": 60, "its own": 90, "usual": 90}
    assert len({(batch.samples[0].caption, batch.text.sum().item()) for batch in batches}) == 8
    assert len({batch.text.sum().item() for batch in batches}) == 8


def test_a_resume_is_bit_identical_with_all_of_it_on(train, data, mixed):
    time_coded(data / "long.mp4", STEADY[:150], (96, 48))
    with open(data / "metadata.csv", "a") as table:
        table.write("long.mp4,e,\n")
    more = f"--data_root {data} --id_token zxq {mixed} --windows 0 --auto_buckets --train_batch_size 2"
    more += " --max_train_steps 7 --checkpointing_steps 2"
    straight = train(more)
    resumed = train(f"{more} --resume_from_checkpoint {straight}/checkpoint-2")
    assert identical(weights(resumed), weights(straight)) and column(resumed, "loss") == column(straight, "loss")


def test_regularisation_clips_need_no_masks(examined, mixed, data):
    for name in ("videos/000", "videos/001", "videos/002", "still"):
        (data / "masks/videos").mkdir(parents=True, exist_ok=True)
        Image.new("L", (48, 32), 100).save(data / f"masks/{name}.png")
    feed = examined(mixed, {"loss mask": paired_mask("masks")}, encode=True)
    for batch in (batch for step in range(10) for batch in batches_at(feed, step)):
        assert (batch.mask is None) == (not batch.samples[0].caption.startswith("zxq"))
        assert batch.mask is None or torch.allclose(batch.mask, torch.tensor(100 / 255))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--repeats nothing*=2", "matches no clip"),
        ("--repeats 3", "is not GLOB=N"),
        ("--class_prompt a", "needs --class_data_dir"),
        ("--class_data_dir {data}/class", "pass --class_prompt"),
        ("--class_data_dir {data}", "own folder"),
        ("--auto_buckets --video_resolution_buckets 9x32x48", "chooses the buckets"),
    ],
)
def test_refusals(more, message, examined, mixed, data):
    (data / "class/000.txt").unlink()
    with pytest.raises(UserError, match=message):
        examined(more.format(data=data))


@pytest.mark.parametrize(
    ("stride", "most", "starts"),
    [(0.5, 0, [0, 12, 24, 36, 48]), (0.5, 3, [0, 24, 48]), (1.5, 0, [0, 36]), (9, 0, [0]), (1e-9, 0, range(49))],
)
def test_strided_windows_start_every_stride_and_may_overlap(stride, most, starts):
    windows = strided_windows([frame / 24 for frame in range(73)], 9, 8, stride, most)
    assert [window.indices for window in windows] == [list(range(start, start + 25, 3)) for start in starts]
