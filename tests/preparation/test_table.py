"""The table is the person's: its bytes stay, their edits are never lost, and files are known by their content."""

import errno
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image
from reels import shot, write

import prepare
import train_cogvideox_lora
from preparation import captioning, swapping, table
from preparation.record import claim_folder
from preparation.table import read_rows
from trainer.data import encoding
from trainer.errors import UserError

NONE = "--caption_model none"


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """A captioner that names the first pixel. A test may add functions to `before`, which it calls one at a time."""

    class Calls(list):
        before = []

    def describe(frames, seconds, instruction):
        if made.before:
            made.before.pop(0)()
        made.append(f"Grey {int(frames[0, 0, 0, 0])}.")
        return made[-1]

    made = Calls()
    monkeypatch.setattr(captioning, "load_captioner", lambda name: describe)
    monkeypatch.setattr(captioning, "_token_counter", lambda: len)
    monkeypatch.setattr(table, "_SETTLE_SECONDS", 0.01)
    monkeypatch.setattr(table, "_SAVE_SECONDS", 0)
    return made


def grey(path, level):
    Image.fromarray(np.full((32, 48, 3), level, np.uint8)).save(path)


def run(folder, more=""):
    prepare.main(["--data_root", str(folder), *shlex.split(more)])
    return [(row["file_name"], row["caption"]) for row in read_rows(folder, "cp1250" if "cp1250" in more else None)]


HEADER = "file_name,start_seconds,end_seconds,crop,caption"
# A table as a person has it, with {} where a caption is missing; what must be added to it; and its encoding.
DIALECTS = {
    "note": (f"My notes, kept\n\n{HEADER}\na.png,,,,{{}}\nb.png,,,,mine\n", "c.mp4,0.0000,2.0000,,ż\n", "utf-8"),
    "unnamed": (
        "file_name,,caption,,start_seconds,end_seconds\r\na.png,x,{},y,,\r\n\r\nb.png,z,mine,w,,",
        "\r\nc.mp4,,ż,,0.0000,2.0000\r\n",
        "utf-8-sig",
    ),
    "commas": (
        "Video;Start Seconds;end_seconds;text\nb.png;0,0;;żółć\na.png;;;{}\n",
        "c.mp4;0,0000;2,0000;ż\n",
        "cp1250",
    ),
    "quoted": (
        '"file_name","start_seconds","end_seconds","prompt"\n"b.png","","","two\n""lines"""\n"a.png","","","{}"\n',
        '"c.mp4","0.0000","2.0000","ż"\n',
        "utf-8",
    ),
    "tabs": (
        "\ufefffile_name\tcaption\tstart_seconds\tend_seconds\rb.png\tmine, too\ra.png\t{}\r",
        "c.mp4\tż\t0.0000\t2.0000\r",
        "utf-16-be",
    ),
}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("name", DIALECTS)
def test_the_persons_bytes_stay(name, link, data, tmp_path):
    (text, added, codec), path = DIALECTS[name], tmp_path / "mine.csv" if link else data / "metadata.csv"
    grey(data / "a.png", 50), grey(data / "b.png", 90), write(data / "c.mp4", shot(0, 2, (32, 48)))
    (data / "c.txt").write_text("ż")
    path.write_bytes(text.format("").encode(codec))
    path.chmod(0o640)
    if link:
        link(path, data / "metadata.csv")
    run(data, "--caption_encoding cp1250" * (codec == "cp1250"))
    assert path.read_bytes() == (text.format("Grey 50.") + added).encode(codec)
    assert path.samefile(data / "metadata.csv") and path.stat().st_mode & 0o777 == 0o640


def test_a_row_for_a_whole_file_only_grows_and_its_copies_hold_no_formula(data):
    write(data / "a.mp4", shot(0, 2.04, (32, 48)) + shot(1, 1.96, (32, 48)))
    (data / "metadata.csv").write_text("video,text,note\na.mp4,mine,=1+1\n")
    run(data)
    assert (data / "metadata.csv").read_text().splitlines() == [
        "video,text,note,start_seconds,end_seconds",
        "a.mp4,mine,=1+1,0.0000,2.0400",
        "a.mp4,mine, =1+1,2.0800,4.0000",
    ]


def test_what_the_tables_code_page_cannot_hold_waits_until_it_can(data, capsys):
    grey(data / "a.png", 50), grey(data / "猫.png", 90)
    before = "file_name,caption\na.png,café\n"
    (data / "metadata.csv").write_text(before, encoding="cp1252")
    run(data)
    assert "猫.png has characters that metadata.csv cannot hold" in capsys.readouterr().err
    assert (data / "metadata.csv").read_text(encoding="cp1252") == before
    (data / "metadata.csv").write_text(before, encoding="utf-8")
    assert run(data) == [("a.png", "café"), ("猫.png", "Grey 90.")]


@pytest.fixture
def greys(data):
    for level in (40, 80, 120):
        grey(data / f"{level:03}.png", level)
    run(data, NONE)
    return data / "metadata.csv"


ALL = [("040.png", "Grey 40."), ("080.png", "Grey 80."), ("120.png", "Grey 120.")]


def test_a_stray_quote_in_mid_run_is_named_at_once_and_costs_no_caption(greys, calls, capsys):
    before = greys.read_bytes()
    said, broken = [], before.replace(b"080", b'"080')
    calls.before += [lambda: greys.write_bytes(broken), lambda: said.append(capsys.readouterr())]
    with pytest.raises(UserError, match="line 3.*all results are kept"):
        run(greys.parent)
    assert "line 3" in said[0].err
    greys.write_bytes(before)
    assert run(greys.parent, NONE) == ALL and len(calls) == 3


def test_a_save_that_is_caught_halfway_is_left_to_finish(greys, calls):
    edited, files = greys.read_bytes().replace(b"120.png,,,,", b"120.png,,,,mine"), []

    def begin():
        files.append(open(greys, "wb", buffering=0))  # noqa: SIM115
        files[0].write(edited[: edited.index(b"080")])

    def finish():
        files[0].write(edited[edited.index(b"080") :])
        files[0].close()

    calls.before += [begin, finish]
    assert run(greys.parent) == [*ALL[:2], ("120.png", "mine")]


class Killed(BaseException):
    pass


@pytest.mark.parametrize("is_killed", [False, True])
@pytest.mark.parametrize("how", ["in place", "by a rename", "through a file that stays open"])
def test_a_save_just_before_the_table_is_replaced_is_kept(how, is_killed, greys):
    edited, real, files = greys.read_bytes().replace(b"120.png,,,,", b"120.png,,,,mine"), swapping._exchange, []

    def save_then_exchange(spare, path):
        patch.undo()
        if how == "in place":
            greys.write_bytes(edited)
        elif how == "by a rename":
            greys.with_name(".saved").write_bytes(edited)
            greys.with_name(".saved").replace(greys)
        else:
            file = open(greys, "r+b", buffering=0)  # noqa: SIM115
            files.append(threading.Timer(0.1, lambda: (file.write(edited), file.close())))
            files[0].start()
        real(spare, path)
        if is_killed:
            monkeypatch.setattr(swapping, "finish_swaps", lambda path: None)
            monkeypatch.setattr(captioning, "change_table", lambda *args: sys.exit("killed"))
            raise Killed

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.MonkeyPatch.context() as monkeypatch,
        suppress(Killed, SystemExit),
    ):
        patch.setattr(swapping, "_exchange", save_then_exchange)
        run(greys.parent)
    for timer in files:
        timer.join()
    assert run(greys.parent) == [*ALL[:2], ("120.png", "mine")]
    assert sorted(path.name for path in greys.parent.glob("*metadata*")) == ["metadata.csv"]


def test_a_file_system_without_modes_or_exchanges_is_prepared(greys, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for name in ("chmod", "link"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(swapping.ctypes, "CDLL", lambda name: None)
    assert run(greys.parent) == ALL


def test_a_table_that_was_open_during_a_run_and_is_saved_after_it(greys, calls, capsys):
    stale = greys.read_bytes()
    grey(greys.parent / "160.png", 160)
    run(greys.parent)
    greys.write_bytes(stale)
    capsys.readouterr()
    assert run(greys.parent) == ALL and "160.png. If you did not mean to delete them" in capsys.readouterr().out
    with pytest.raises(UserError, match="no footage named 16.png"):
        run(greys.parent, "--cut_again 16.png")
    for more in (f"{greys.parent}/160.png", ""):
        greys.write_bytes(stale)
        assert run(greys.parent, f"--cut_again {more}") == [*ALL, ("160.png", "Grey 160.")] and len(calls) == 4


def test_two_runs_cannot_work_on_one_folder(greys):
    errors = []
    with claim_folder(greys.parent):
        second = threading.Thread(target=lambda: errors.append(pytest.raises(UserError, run, greys.parent)))
        second.start(), second.join()
    assert errors[0].match("another prepare.py") and run(greys.parent) == ALL


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it starts its runs by forking")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_no_edit_and_no_caption_is_lost_to_saves_and_kills_at_random_moments(seed, data, tmp_path):
    rng, path, levels = random.Random(seed), data / "metadata.csv", range(30, 250, 2)
    for level in levels:
        grey(data / f"{level:03}.png", level)
    run(data, NONE)
    expected = {f"{level:03}.png": f"Grey {level}." for level in levels}

    def edit():
        """Open the table, think, change or delete a row, and save it in place, slowly, or by a rename."""
        lines = path.read_bytes().splitlines(keepends=True)
        time.sleep(rng.uniform(0, 0.1))
        index = rng.randrange(1, len(lines))
        name = lines[index].partition(b",")[0].decode()
        expected[name] = f"mine {rng.random()}"
        lines[index] = f"{name},,,,{expected[name]}\r\n".encode()
        if rng.random() < 0.2:
            del lines[index], expected[name]
        target = rng.choice([path, tmp_path / "saved"])
        with open(target, "wb", buffering=0) as file:
            file.write(b"".join(lines[:40]))
            time.sleep(rng.choice([0, 0.1]))
            file.write(b"".join(lines[40:]))
        os.replace(target, path)

    words = [sys.executable, ROOT / "tests/preparation/forking.py", data, tmp_path / "calls"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(words, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes) as runs:
        for is_killed in [True] * 6 + [False]:
            print(file=runs.stdin)
            child = int(runs.stdout.readline())
            for _ in range(rng.randint(1, 4)):
                time.sleep(rng.uniform(0, 0.25))
                edit()
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL if is_killed else 0)
            runs.stdout.readline()
        print(file=runs.stdin)  # the last save may have been of an older table
        assert [runs.stdout.readline(), runs.stdout.readline()][1] == "0\n"
    assert [(row["file_name"], row["caption"]) for row in read_rows(data)] == list(expected.items())
    assert len((tmp_path / "calls").read_text()) <= len(levels) + 6  # only one in the making is lost to a kill


def test_another_file_of_the_same_size_gets_no_caption_of_the_first(data, capsys):
    grey(data / "cat.bmp", 50), write(data / "cat.avi", shot(0, 2, (32, 48)), codec="rawvideo", options={"x": "0"})
    first = run(data)
    for name in ("cat.bmp", "cat.avi"):
        (data / name).unlink()
    grey(data / "dog.bmp", 90), write(data / "dog.avi", shot(1, 2, (32, 48)), codec="rawvideo", options={"x": "0"})
    assert run(data, NONE) == [*first, ("dog.avi", ""), ("dog.bmp", "")]
    assert "gone, so delete their rows: cat.avi, cat.bmp" in capsys.readouterr().err


def test_files_that_swap_their_names_are_named_and_their_rows_are_left(greys, capsys):
    run(greys.parent)
    for old, new in (("040", "x"), ("080", "040"), ("x", "080")):
        (greys.parent / f"{old}.png").rename(greys.parent / f"{new}.png")
    assert run(greys.parent) == ALL
    assert capsys.readouterr().err.rstrip().endswith("to cut them anew: 040.png, 080.png")


def test_a_copy_can_take_the_place_of_an_original_without_rows(greys):
    shutil.copy(greys.parent / "040.png", greys.parent / "copy.png")
    assert run(greys.parent) == ALL
    greys.write_bytes(greys.read_bytes().replace(b"040.png,,,,Grey 40.\r\n", b""))
    assert run(greys.parent, "--cut_again copy.png") == [*ALL[1:], ("copy.png", "Grey 40.")]


def test_a_file_with_another_picture_is_named_and_one_with_other_tags_is_not(greys, capsys):
    run(greys.parent)
    grey(greys.parent / "040.png", 200)
    Image.open(greys.parent / "080.png").save(greys.parent / "080.png", dpi=(300, 300))
    assert run(greys.parent) == ALL and capsys.readouterr().err.rstrip().endswith("to cut them anew: 040.png")
    greys.write_bytes(greys.read_bytes().replace(b"040.png,,,,Grey 40.\r\n", b""))
    assert run(greys.parent) == [*ALL[1:], ("040.png", "Grey 200.")]


def test_a_caption_without_a_letter_is_a_failure(greys, monkeypatch, capsys):
    monkeypatch.setattr(captioning, "load_captioner", lambda name: lambda *seen: "!" * 220)
    assert {caption for _, caption in run(greys.parent)} == {""} and "without a letter" in capsys.readouterr().err


def test_two_crops_of_one_range_get_a_caption_each(data):
    write(data / "a.mp4", [np.uint8([[60] * 32 + [180] * 32] * 32)[..., None].repeat(3, axis=2)] * 50)
    (data / "metadata.csv").write_text(f"{HEADER}\na.mp4,0,2,32:32:0:0,\na.mp4,0,2,30:32:34:0,\n")
    assert [int(caption[5:-1]) for _, caption in run(data)] == pytest.approx([60, 180], abs=3)


def test_a_heic_photo_gets_a_row_and_a_masklabel_none(data, capsys):
    pytest.importorskip("pillow_heif").register_heif_opener()
    Image.fromarray(shot(0, 0.04, (32, 48))[0]).save(data / "IMG_1.HEIC")
    write(data / "a.mp4", shot(1, 2, (32, 48))), grey(data / "a-masklabel.png", 255)
    assert [name for name, _ in run(data)] == ["IMG_1.HEIC", "a.mp4"]
    printed = capsys.readouterr()
    assert "--masks . --allow_missing_masks" in printed.out and "warning" not in printed.err


def test_what_no_table_can_hold_is_named(data, capsys):
    grey(data / "a.png", 50), grey(data / os.fsdecode(b"caf\xe9.png"), 90)
    (data / "a.txt").write_text("a line of a whole novel\n" * 8000)
    with pytest.raises(UserError, match="a.txt has over 20,000 characters"):
        run(data)
    (data / "a.txt").unlink()
    assert run(data) == [("a.png", "Grey 50.")] and "caf\\udce9.png" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["5b", "5b-I2V"])
def test_effect_clips_are_kept_whole_up_to_their_last_frame(kind, data, model, tmp_path, monkeypatch, capsys):
    write(data / "a.mp4", shot(2, 1.6, (32, 48)))
    still, effect = shot(0, 2, (32, 48), speed=0), shot(1, 0.2, (32, 48))
    write(data / "b.mp4", [*still, np.full((32, 48, 3), 255, np.uint8), *effect])
    shutil.copy(data / "b.mp4", data / "c.mp4")
    run(data, f"--keep_whole --pretrained_model_name_or_path {model(kind)}")
    assert [(row["start_seconds"], row["end_seconds"]) for row in read_rows(data)] == [
        ("0.0000", end) for end in ("1.6000", "2.2400", "2.2400")
    ]
    seen, real = {}, encoding.source_frames
    monkeypatch.setattr(encoding, "source_frames", lambda source: real(seen.setdefault(source.clip.name, source)))
    monkeypatch.chdir(tmp_path)
    train_cogvideox_lora.main([*shlex.split(capsys.readouterr().out.splitlines()[-1])[2:], "--cache_only"])
    assert [seen[name].frames[::8] for name in ("a.mp4", "b.mp4")] == [(0, 39), (0, 55)]


def test_lengths_suit_the_model(data, tmp_path, capsys):
    from tools.tiny import write_published_configs

    write(data / "a.mp4", shot(0, 14, (32, 48))), grey(data / "b.png", 90)
    for kind, ends in (("5b-I2V", ["6.1250", "12.2500"]), ("1.5-5B", ["5.0625", "10.1250", "14.0000", ""])):
        (data / "metadata.csv").unlink(missing_ok=True)
        write_published_configs(tmp_path / kind, kind)
        run(data, f"{NONE} --pretrained_model_name_or_path {tmp_path / kind}")
        assert [row["end_seconds"] for row in read_rows(data)] == ends
        command = capsys.readouterr().out.splitlines()[-1]
        assert str(tmp_path / kind) in command and "--auto_buckets" not in command


def test_an_open_file_is_noticed_under_a_relative_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("metadata.csv", "w"):
        assert swapping._is_open_for_writing(Path("metadata.csv"))
