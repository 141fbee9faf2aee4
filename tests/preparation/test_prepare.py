"""prepare.py on reels whose shots are known."""

import csv
import hashlib
import re
import shlex
import shutil
import tracemalloc

import cv2
import numpy as np
import pytest
from helpers import ROOT, column, python
from PIL import Image
from reels import FPS, barred, blend, shot, write

import prepare
import train_cogvideox_lora
from preparation import captioning, cutting
from preparation.advice import training_command
from tools.tiny import published_configs
from trainer import parse_flags
from trainer.data.shots import find_stretches
from trainer.data.watching import watch
from trainer.errors import UserError
from trainer.files.video import timed_frames
from trainer.model.finding import base_from_configs

BLACK = np.zeros((180, 320, 3), np.uint8)


def make_reel(seed):
    """Pieces as (what it is, its frames, its bars). Those named "shot" are usable."""
    fading, into, out_of = shot(seed + 1, 5), shot(seed + 7, 5, speed=0.5), shot(seed + 8, 5, speed=0.5)
    first = shot(seed, 14)
    return [
        ("black", [BLACK] * 30, None),
        ("shot", first, (0, 0, 0, 0)),
        ("shot", barred(shot(seed + 2, 4.3, (134, 320)), 22, 24, 0, 0), (22, 24, 0, 0)),
        ("shot", shot(seed + 3, 4, speed=22), (0, 0, 0, 0)),
        ("shot", shot(seed + 9, 3.1, speed=15), (0, 0, 0, 0)),
        ("shot", fading[:100], (0, 0, 0, 0)),
        ("fade", blend(fading[100:], [BLACK] * 25), None),
        ("black", [BLACK] * 20, None),
        ("shot", shot(seed + 4, 5, gain=0.12), (0, 0, 0, 0)),
        ("shot", barred(shot(seed + 10, 3, (140, 240), gain=0.15), 20, 20, 40, 40), (20, 20, 40, 40)),
        ("shot", barred(shot(seed + 5, 7.4, (140, 240)), 20, 20, 40, 40), (20, 20, 40, 40)),
        ("frozen", shot(seed + 6, 3, speed=0), None),
        ("shot", into[:100], (0, 0, 0, 0)),
        ("fade", blend(into[100:], out_of[:25]), None),
        ("shot", out_of[25:], (0, 0, 0, 0)),
        ("repeat", first[:306], None),
    ]


def rows_of(folder):
    with open(folder / "metadata.csv", encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def run(folder, more="--caption_model none"):
    prepare.main(["--data_root", str(folder), *shlex.split(more)])
    return rows_of(folder)


@pytest.mark.parametrize("seed", [0, 100, *(pytest.param(100 * n, marks=pytest.mark.slow) for n in range(2, 12))])
def test_a_reel_of_known_shots(seed, tmp_path, capsys):
    pieces = make_reel(seed)
    path = write(tmp_path / "reel.mp4", [frame for _, frames, _ in pieces for frame in frames])
    digest, ends = hashlib.sha256(path.read_bytes()).digest(), np.cumsum([len(frames) for _, frames, _ in pieces])
    used = np.zeros(len(pieces))
    for row in run(tmp_path):
        first, stop = (round(FPS * float(row[name])) for name in ("start_seconds", "end_seconds"))
        index = np.searchsorted(ends, (first + stop) // 2, side="right")
        (kind, frames, bars), begin = pieces[index], ends[index] - len(pieces[index][1])
        before, after = (3 * (pieces[(index + step) % len(pieces)][0] == "fade") for step in (-1, 1))  # hardly visible
        assert kind == "shot" and begin - before <= first and stop <= ends[index] + after, row
        assert float(row["end_seconds"]) - float(row["start_seconds"]) <= 6.1251
        width, height, left, top = map(int, (row["crop"] or "320:180:0:0").split(":"))
        assert (top, 180 - top - height, left, 320 - left - width) == pytest.approx(bars, abs=4), row
        used[index] += (stop - first) / len(frames)
    usable = [(share, len(frames)) for share, (kind, frames, _) in zip(used, pieces) if kind == "shot"]
    share = np.average([share for share, _ in usable], weights=[count for _, count in usable])
    printed = capsys.readouterr().out
    print(f"{share:.1%} of the usable time is used")
    assert share > 0.9 and min(share for share, _ in usable) > 0.7
    assert all(f" s: {why}" in printed for why in ("black", "frozen", "a fade", "a copy of reel.mp4 at 1.2 s"))
    assert hashlib.sha256(path.read_bytes()).digest() == digest


def test_animation_on_threes_and_a_subject_on_black_are_left_whole(tmp_path):
    write(tmp_path / "held.mp4", [frame for frame in shot(0, 1, speed=25) for _ in range(5)])
    discs = [np.array(BLACK) for _ in range(100)]
    for index, frame in enumerate(discs):
        frame[np.hypot(*(np.indices((180, 320)) - np.array([90, 100 + index]).reshape(2, 1, 1))) < 50] = 200
    write(tmp_path / "disc.mp4", discs)
    assert [list(row.values())[:4] for row in run(tmp_path)] == [
        ["disc.mp4", "0.0000", "4.0000", ""],
        ["held.mp4", "0.0000", "5.0000", ""],
    ]


def test_memory_hardly_grows_with_the_length(tmp_path):
    peaks = []
    for repeats in (1, 6):
        path = write(tmp_path / f"{repeats}.mp4", shot(0, 10, (36, 64), speed=0.3) * repeats * 5)
        tracemalloc.start()
        find_stretches(watch(timed_frames(path), None), 6)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 4e6  # for 250 seconds more, whose frames would take 43 MB


@pytest.fixture
def footage(tmp_path):
    folder = tmp_path / "my footage"
    write(folder / "a.mp4", shot(0, 3, (64, 96)) + shot(1, 2, (64, 96)))
    write(folder / "day 2/=é.mp4", shot(2, 2, (96, 64)))
    Image.fromarray(barred(shot(3, 0.04, (40, 96)), 12, 12, 0, 0)[0]).save(folder / "photo.png")
    return folder


@pytest.fixture
def captioner(monkeypatch):
    """Notes what it is asked, and is interrupted at the call whose number is in `stops`."""
    calls, stops = [], []

    def describe(frames, seconds, instruction):
        calls.append((tuple(frames.shape), instruction))
        if len(calls) in stops:
            raise KeyboardInterrupt
        return f'The video shows -a "thing", number {len(calls)}. It is cut sh'

    monkeypatch.setattr(captioning, "load_captioner", lambda name: describe)
    monkeypatch.setattr(captioning, "_token_counter", lambda: len)
    return calls, stops


def test_a_second_run_keeps_captions_edits_and_deletions(footage, captioner):
    (calls, stops), table = captioner, footage / "metadata.csv"
    (footage / "photo.txt").write_text("my own words")
    stops.append(2)
    with pytest.raises(KeyboardInterrupt):
        run(footage, "--caption_instruction 'Say {it}'")
    assert [row["caption"] for row in rows_of(footage)] == [' -a "thing", number 1.', "", "", "my own words"]
    assert table.read_bytes().startswith(b"\xef\xbb\xbffile_name,start_seconds,end_seconds,crop,caption\r\n")
    assert rows_of(footage)[3]["crop"] == "96:40:0:12" and calls[0] == ((8, 3, 341, 512), "Say {it}")

    # Saved by a spreadsheet that writes semicolons and decimal commas, with a new column and without two rows.
    lines = ["file_name;start_seconds;end_seconds;crop;caption;repeats", "a.mp4;0,5;2,5;;mine;2", "a.mp4;3;5;;;"]
    table.write_text("\r\n".join(lines), encoding="cp1252")
    write(footage / "=new.mp4", shot(4, 2, (64, 96)))
    shutil.copy(footage / "a.mp4", footage / "copy.mp4")
    prepare.main(["--data_root", str(footage)])
    assert table.read_text(encoding="utf-8-sig").splitlines() == [
        *lines[:2],
        'a.mp4;3;5;;" -a ""thing"", number 3.";',
        './=new.mp4;0,0000;2,0000;;" -a ""thing"", number 4.";',
    ]
    before = table.stat().st_mtime_ns
    prepare.main(["--data_root", str(footage)])
    assert table.stat().st_mtime_ns == before and len(calls) == 4


def test_an_interrupted_run_goes_on_and_a_bad_file_is_named(footage, monkeypatch, capsys):
    watched, real = [], cutting.timed_frames

    def watch_once(path, *more):
        watched.append(path.name)
        if watched == ["a.mp4", "=é.mp4"]:
            raise KeyboardInterrupt
        return real(path, *more)

    monkeypatch.setattr(cutting, "timed_frames", watch_once)
    (footage / "broken.mp4").write_bytes(b"not a video")
    (footage / "metadata.csv").write_text("video,text,who\na.mp4,two shots,me\n")
    with pytest.raises(KeyboardInterrupt):
        run(footage)
    rows = run(footage)
    assert watched == ["a.mp4", "=é.mp4", "=é.mp4"] and "broken.mp4 is cut off" in capsys.readouterr().err
    assert [(row["text"], row["who"]) for row in rows] == [("two shots", "me")] * 2 + [("", "")] * 2


def test_the_printed_command_trains_on_the_table(footage, flags, tmp_path, capsys):
    (footage / "a.txt").write_text("a caption beside it")
    run(footage)
    words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words[:2] == ["python", "train_cogvideox_lora.py"]
    train_cogvideox_lora.main([*words[2:], *flags(tmp_path / "out", f"--data_root '{footage}' --rank 4")])
    assert column(tmp_path / "out", "step") == [1, 2] and "held out " in capsys.readouterr().out


@pytest.mark.parametrize("kind, image_scale", [(None, None), ("2b", None), ("5b-I2V", None), ("1.5-5B-I2V", 0.7)])
def test_the_printed_command_has_the_recommended_settings_and_comfyuis_image(kind, image_scale, tmp_path):
    configs = published_configs(kind or "5b")
    base = base_from_configs(configs["transformer"], configs["vae"], configs["scheduler"])
    rows = [{"file_name": "a.mp4", "start_seconds": "0", "end_seconds": "6", "crop": "720:480:0:0"}]
    printed = parse_flags(shlex.split(training_command(tmp_path, rows, kind, kind and base))[2:], False)
    example = parse_flags(["--config", str(ROOT / "examples/lora-fast.yaml")], False)
    assert printed.image_latent_scale == image_scale
    for name in ("target_modules", "optimizer", "lr_scheduler", "lr_power", "lr_warmup_steps", "frame_schedule"):
        assert getattr(printed, name) == getattr(example, name)


def test_renamed_and_removed_files_and_captions_that_come_later(footage, capsys):
    shutil.copy(footage / "day 2/=é.mp4", footage / "master.mkv")
    Image.open(footage / "photo.png").resize((192, 128)).save(footage / "photo2.jpg", quality=90)
    assert {row["file_name"] for row in run(footage)} == {"a.mp4", "day 2/=é.mp4", "photo.png"}
    (footage / "a.mp4").rename(footage / "dog.mp4")
    (footage / "day 2/=é.mp4").unlink()
    (footage / "dog.txt").write_text("a dog")
    found = [(row["file_name"], row["caption"]) for row in run(footage)]
    assert found == [("dog.mp4", "a dog")] * 2 + [("day 2/=é.mp4", ""), ("photo.png", ""), ("master.mkv", "")]
    assert "gone, so delete their rows: day 2/=é.mp4" in capsys.readouterr().err


def test_other_layouts_keep_their_columns_and_partners_get_no_rows(footage, flags, tmp_path, capsys):
    shutil.copytree(footage / "day 2", footage / "depth/day 2")
    write(footage / "depth/a.mp4", shot(7, 5, (64, 96)))
    shutil.copy(footage / "photo.png", footage / "depth")
    for folder in ("class", "class/depth"):
        write(footage / folder / "b.mp4", shot(8, 2, (64, 96)))
    (footage / "metadata.jsonl").write_text('{"video": "a.mp4", "text": "mine", "repeats": 3, "crop": "48:32:0:0"}')
    rows = [(row["file_name"], row["crop"], row["repeats"]) for row in run(footage)]
    assert rows[:2] == [("a.mp4", "48:32:0:0", "3")] * 2 and not any("depth" in name for name, *_ in rows)
    more = (
        f"--data_root '{footage}' --id_token zxq --controls depth --class_data_dir '{footage}/class' --class_prompt b"
    )
    train_cogvideox_lora.main(flags(tmp_path / "out", f"{more} --rank 4"))
    assert "4 clips (8 with repeats) and 1 for regularisation" in capsys.readouterr().out


def test_subtitles_do_not_hide_a_bar_and_a_black_ground_is_no_bar(tmp_path):
    frames = barred(shot(0, 2, (128, 320)), 26, 26, 0, 0)
    for frame in frames:
        cv2.putText(frame, "Hello there, my friend", (60, 174), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 255), 2)
    write(tmp_path / "a.mp4", frames)
    write(
        tmp_path / "b.mp4",
        [barred([frame], 60, 60, 4 * i, 260 - 4 * i)[0] for i, frame in enumerate(shot(1, 2, (60, 60)))],
    )
    assert [row["crop"] for row in run(tmp_path)] == ["320:128:0:26", ""]


def test_refusals(tmp_path, footage, capsys):
    with pytest.raises(UserError, match="no data folder"):
        run(tmp_path / "nowhere")
    (footage / "a.txt").write_bytes("żółć".encode("cp1250") * 3)
    run(shutil.copytree(footage, tmp_path / "guessed"))
    assert re.search("a.txt .*--caption_encoding", capsys.readouterr().err)
    with pytest.raises(UserError, match="cannot be loaded as a video-language model"):
        run(footage, f"--caption_encoding cp1250 --caption_model {tmp_path}")
    assert rows_of(footage)[0]["caption"] == "żółć" * 3


def test_a_caption_ends_with_a_whole_sentence_within_the_limit():
    text = "**In this video,** a cat sits.\n\n" + " ".join(f"It blinks {n} times." for n in range(99))
    caption = captioning.tidy_caption(text, lambda text: len(text.split()))
    assert caption.startswith("A cat sits. It") and caption.endswith("52 times.")


def test_training_imports_nothing_of_it():
    code = "import sys, train_cogvideox_lora, train_full_fsdp; print({'scenedetect', 'preparation'} & {*sys.modules})"
    assert python("-c", code).stdout.strip() == "set()"


@pytest.mark.slow
def test_a_real_captioner_sees_the_colours(tmp_path):
    from tools.tiny import moving_square
    from trainer.files.video import to_pil, write_video
    from trainer.model.cogvideox import Shape

    write_video(tmp_path / "a.mp4", moving_square("red", "left", Shape(17, 128, 192)), 8)
    to_pil(moving_square("blue", "left", Shape(9, 128, 192))[4]).save(tmp_path / "b.png")
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    asked = ["--caption_instruction", "What colour is the square?"]  # asked for a paragraph, it invents a scene
    result = python("prepare.py", "--data_root", tmp_path, "--caption_model", model, *asked, HF_HUB_OFFLINE="0")
    assert result.returncode == 0, result.stderr
    video, still = (row["caption"].lower() for row in rows_of(tmp_path))
    assert re.search("^device +", result.stdout, re.M)
    assert "red" in video and "blue" in still
