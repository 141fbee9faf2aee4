"""Transitions, flashes and pauses, as prepare.py cuts by them and as the data report flags them."""

import re

import cv2
import numpy as np
import pytest
from reels import FPS, barred, blend, shot, write

from trainer.data.shots import find_stretches
from trainer.data.watching import watch
from trainer.files.video import timed_frames

DOWN, ACROSS = np.indices((180, 320))
WIPES = {
    "left": ACROSS / 320,
    "down": DOWN / 180,
    "diagonal": (ACROSS + DOWN) / 500,
    "iris": np.hypot(ACROSS - 160, DOWN - 90) / 184,
    "clock": (np.arctan2(ACROSS - 160, DOWN - 90) / np.pi + 1) / 2,
}


def kept(tmp_path, frames, times=None):
    stretches = find_stretches(watch(timed_frames(write(tmp_path / "a.mp4", frames, times)), None), 99)
    return [time for stretch in stretches if not stretch.problem for time in stretch[:2]]


def lit(frame, gain):
    return np.clip(frame * gain + 20 * (gain - 1), 0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("kind", "seconds"), [("dissolve", 2), ("dissolve", 3), ("left", 0.6), ("down", 2), *((kind, 1) for kind in WIPES)]
)
def test_a_slow_dissolve_or_a_wipe_is_left_out(kind, seconds, tmp_path):
    first, second, count = shot(11, 2.4 + seconds, speed=1.5), shot(12, 2.4 + seconds), round(seconds * FPS)
    middle = blend(first[60:], second[:count])
    if kind in WIPES:
        middle = [
            np.where((WIPES[kind] < (i + 0.5) / count)[..., None], second[i], first[60 + i]) for i in range(count)
        ]
    _, end, start, _ = kept(tmp_path, [*first[:60], *middle, *second[count:]])
    assert 1.9 < end < 2.4 + 0.15 * seconds and 2.4 + 0.85 * seconds < start < 2.9 + seconds


def test_a_pan_between_two_rests_and_a_change_of_light_are_no_transitions(tmp_path):
    wide = np.concatenate([shot(seed, 0.04)[0] for seed in (1, 2, 3)], axis=1)
    offsets = [*range(40), *range(40, 600, 14), *range(600, 640)]
    assert kept(tmp_path, [wide[:, offset : offset + 320] for offset in offsets]) == pytest.approx([0, 4.8])
    gains = np.interp(range(150), [50, 90], [1, 1.4])
    assert kept(tmp_path, [lit(frame, gain) for frame, gain in zip(shot(4, 6), gains)]) == pytest.approx([0, 6])


@pytest.mark.parametrize("gains", [[3.0], [1.5, 1.5], [2.5, 1.8, 1.4, 1.2, 1.1]])
def test_flashes_do_not_cut_a_shot(gains, tmp_path):
    frames = shot(0, 5)
    for first in (20, 41, 62, 90):
        frames[first : first + len(gains)] = [lit(frame, gain) for frame, gain in zip(frames[first:], gains)]
    assert kept(tmp_path, frames) == pytest.approx([0, 5])


def test_a_flash_between_two_shots_is_a_cut(tmp_path):
    frames = [*shot(0, 2), *[np.full((180, 320, 3), 255, np.uint8)] * 4, *shot(1, 2)]
    assert kept(tmp_path, frames) == pytest.approx([0, 2, 2.16, 4.16], abs=0.09)


@pytest.mark.parametrize("held", [49, 50])  # only one of the two is a frame that would be looked at anyway
def test_a_pause_that_is_stored_as_one_frame_is_left_out(held, tmp_path):
    times = [index / FPS + 4 * (index > held) for index in range(100)]
    assert kept(tmp_path, shot(0, 4), times) == pytest.approx([0, 2, 6, 8], abs=0.09)


def test_the_data_report_flags_what_prepare_finds(train, data):
    at_8_fps = [index / 8 for index in range(49)]
    black = [np.zeros((180, 320, 3), np.uint8)] * 10
    write(data / "late cut.mp4", [*black, *shot(0, 0.8, speed=3), *shot(1, 0.76, speed=3)], at_8_fps)
    write(data / "fast.mp4", shot(3, 7, speed=22))
    subtitled = barred(shot(2, 7, (128, 320)), 26, 26, 0, 0)
    for frame in subtitled:
        cv2.putText(frame, "Hello there, my friend", (60, 174), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 2)
    write(data / "bars.mp4", subtitled)
    write(data / "two.mp4", shot(4, 9) + shot(5, 5))
    rows = ["late cut.mp4,,", "fast.mp4,,", "bars.mp4,,", "bars.mp4,0.5,320:128:0:26", "two.mp4,7,", "two.mp4,1,"]
    (data / "metadata.csv").write_text("\n".join(["file_name,start_seconds,crop", *rows]))
    out = train(f"--data_root {data} --id_token zxq --max_num_frames 49 --width 64 --check_data")
    flags = re.findall(
        r'>([\w .()]+) <span class="soft">.*?class="flag">(.*?)</span>', (out / "data_report.html").read_text()
    )
    assert {name: found for name, found in flags if found} == {
        "late cut.mp4": "10 black frames<br>may have a cut at frame 31",
        "bars.mp4": "black bars",
        "two.mp4 (7.0 to 13.1 s)": "may have a cut at frame 17",
    }
