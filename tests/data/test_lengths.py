"""How much of a clip's time its frames cover, and which frames of a paired video go with them."""

import pytest
from reels import shown_times, time_coded

from trainer.data.encoding import source_frames
from trainer.data.extra_encoding import read_paired_file
from trainer.data.extras import paired_video
from trainer.errors import UserError

LONG = "--max_num_frames 49"


def clip(folder, seconds, fps, name="a.mp4"):
    return time_coded(folder / name, [index / fps for index in range(round(seconds * fps))])


@pytest.mark.parametrize("windows", [1, 0])
@pytest.mark.parametrize(
    ("seconds", "fps", "count"), [(2, 30, 17), (2.4, 30, 17), (2.75, 24, 25), (6, 14 / 6, 49), (5.4, 25, 41)]
)
def test_auto_buckets_take_the_nearest_count_and_keep_the_ending(seconds, fps, count, windows, examined, data, capsys):
    clip(data, seconds, fps)
    (source,) = examined(f"{LONG} --auto_buckets --windows {windows}")
    shown = shown_times(source_frames(source))
    assert shown == pytest.approx([(seconds - 1 / fps) * k / (count - 1) for k in range(count)], abs=1.5 / fps)
    assert shown[-1] == pytest.approx(seconds - 1 / fps, abs=0.011)
    assert "slow motion" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("more", "count"), [(LONG, 41), ("--video_resolution_buckets 9x32x48 33x32x48 57x32x48 --max_num_frames 9", 33)]
)
def test_time_counts_and_not_stored_frames(more, count, examined, data):
    clip(data, 6, 14 / 6)
    (source,) = examined(more)
    assert shown_times(source_frames(source)) == pytest.approx([k / 8 for k in range(count)], abs=0.23)


@pytest.mark.parametrize(("seconds", "more"), [(8, LONG), (8, f"{LONG} --auto_buckets"), (1.3, ""), (3, LONG)])
def test_keep_whole_goes_from_the_first_frame_to_the_last(seconds, more, examined, data):
    clip(data, seconds, 30)
    (source,) = examined(f"{more} --keep_whole")
    steps = source.shape.frames - 1
    expected = [(seconds - 1 / 30) * k / steps for k in range(steps + 1)]
    assert shown_times(source_frames(source)) == pytest.approx(expected, abs=0.025)


def test_keep_whole_fills_the_one_length_of_an_i2v_model(train, data):
    clip(data, 0.2, 25)
    more = f"--data_root {data} --id_token zxq --check_data"
    with pytest.raises(UserError, match="--keep_whole would slow it down"):
        train(more, kind="5b-I2V")
    assert "1 usable clip (1 at 9x32x48)" in (train(f"{more} --keep_whole", "5b-I2V") / "data_report.html").read_text()


@pytest.mark.parametrize("row", ["a.mp4,", "a.mp4,0.5"])
@pytest.mark.parametrize("rate", [8, 60])
def test_a_paired_video_with_as_many_frames_is_paired_frame_for_frame(rate, row, examined, data):
    clip(data, 2, 30)
    clip(data, 60 / rate, rate, "depth/a.mp4")
    (data / "metadata.csv").write_text(f"file_name,start_seconds\n{row}\n")
    (source,) = examined(extras={"depth": paired_video("depth")})
    shown = shown_times(read_paired_file(paired_video("depth"), source.paired_files[0][1], source))
    assert shown == pytest.approx([index / rate for index in source.frames], abs=0.011)
