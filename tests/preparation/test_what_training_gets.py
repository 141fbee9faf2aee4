"""Training gets from the table what prepare.py was told and what it said, with no flag repeated."""

import codecs
import re
import shlex

import numpy as np
import pytest
from PIL import Image
from reels import shot, write

import prepare
from preparation.table import read_rows
from trainer.data.checks import clip_warnings, footage_seconds
from trainer.files.text import read_text

GBK = "a rabbit’s den — “cozy”"


@pytest.fixture
def prepared(data, monkeypatch):
    monkeypatch.setattr("preparation.table._SETTLE_SECONDS", 0.01)

    def run(more=""):
        prepare.main(["--data_root", str(data), "--caption_model", "none", *shlex.split(more)])
        return read_rows(data)

    return run


def figure(top, bottom, size=(320, 180)):
    """Two seconds of a striped figure that sways before a plain wall. Its head is red."""
    frames = np.full((50, *size, 3), 120, np.uint8)
    for index, frame in enumerate(frames):
        left = 60 + round(12 * np.sin(index / 4))
        frame[top:bottom, left : left + 50] = np.where(np.arange(bottom - top) % 24 < 12, 40, 220)[:, None, None]
        frame[top : top + 30, left : left + 50] = 120
        frame[top : top + 30, left + 12 : left + 38] = (230, 30, 30)
    return list(frames)


@pytest.mark.parametrize("is_photo", [False, True])
@pytest.mark.parametrize("top, bottom", [(25, 300), (90, 315), (215, 305)])
def test_upright_footage_keeps_its_subjects_head(top, bottom, is_photo, prepared, data, capsys):
    if is_photo:
        Image.fromarray(figure(top, bottom)[0]).save(data / "a.png")
    else:
        write(data / "a.mp4", figure(top, bottom))
    (row,) = prepared()
    width, height, left, first = map(int, row["crop"].split(":"))
    assert (width, height, left) == (180, 120, 0)
    assert first <= top + 2 and min(bottom, top + 90) <= first + height
    assert "loses 62% of the picture" in capsys.readouterr().out


def texture(contrast, size=(320, 180)):
    """A grey picture of random blocks, with the same amount of detail everywhere."""
    height, width = size
    blocks = np.random.default_rng(0).choice([-contrast, contrast], (height // 10, width // 10))
    grey = 120 + np.kron(blocks, np.ones((10, 10), int))
    return np.dstack([grey] * 3).astype(np.uint8)


def test_a_close_up_keeps_its_face_rather_than_the_top_of_its_head(prepared, data):
    picture = texture(20)
    picture[:40] = texture(50)[:40]  # hair
    picture[100:180] = texture(70)[100:180]  # from the eyes to the mouth
    Image.fromarray(picture).save(data / "a.png")
    _, height, _, first = map(int, prepared()[0]["crop"].split(":"))
    assert first <= 100 and first + height >= 180


@pytest.mark.parametrize("top", [25, 40, 90])
def test_a_figure_before_a_busy_wall_keeps_its_head(top, prepared, data):
    frames = [np.where(frame == 120, texture(25), frame) for frame in figure(top, 315)]
    write(data / "a.mp4", frames)
    _, height, _, first = map(int, prepared()[0]["crop"].split(":"))
    assert first <= top + 2 and top + 30 <= first + height


def test_wide_footage_is_cropped_to_its_subject_and_usual_footage_is_not(prepared, data):
    write(data / "a.mp4", figure(10, 110, (120, 480)))
    write(data / "b.mp4", shot(0, 2))
    wide, usual = prepared()
    width, _, left, _ = map(int, wide["crop"].split(":"))
    assert left <= 48 and left + width >= 122 and not usual["crop"]


def test_uncropped_keeps_the_whole_picture(prepared, data):
    write(data / "a.mp4", figure(25, 300))
    assert not prepared("--uncropped")[0]["crop"]


def test_uncropped_undoes_its_own_crops_but_not_black_bars_or_an_edit(prepared, data, capsys):
    write(data / "a.mp4", figure(25, 300))
    write(data / "bars.mp4", [np.pad(frame, ((0, 0), (70, 70), (0, 0))) for frame in figure(90, 315)])
    write(data / "edited.mp4", figure(215, 305))
    crop_to_edit = prepared()[2]["crop"]
    table = data / "metadata.csv"
    table.write_bytes(table.read_bytes().replace(crop_to_edit.encode(), b"180:120:0:7"))
    (data / "a.mp4").rename(data / "renamed.mp4")

    renamed, bars, edited = prepared("--uncropped")
    assert not renamed["crop"] and edited["crop"] == "180:120:0:7"
    width, height, _, _ = map(int, bars["crop"].split(":"))
    assert height == 320 and 170 <= width <= 180
    said = capsys.readouterr().out
    assert "undid the crops of 2 rows" in said and "keep a crop: bars.mp4, edited.mp4" in said
    assert prepared() == [renamed, bars, edited]


def test_upright_training_names_a_landscape_crop_and_its_remedy(prepared, examined, data):
    def is_warned(flags):
        warnings = clip_warnings(examined(flags), fps=8, id_token="zxq", is_listed=True)
        return any("landscape crop" in text and "--uncropped" in text for _, text in warnings)

    write(data / "a.mp4", figure(25, 300))
    prepared()
    assert is_warned("--height 48 --width 32") and not is_warned("--height 32 --width 48")
    prepared("--uncropped")
    assert not is_warned("--height 48 --width 32")


@pytest.mark.parametrize("more", ["", "--keep_whole", "--seconds 20"])
def test_the_seconds_that_it_reports_are_those_that_are_trained_on(more, prepared, examined, data, capsys):
    for seed, seconds in enumerate([2, 2.8, 5, 13.6]):
        write(data / f"{seed}.mp4", shot(seed, seconds, (32, 48)))
    prepared(more)
    said = re.findall(r"([\d.]+) of [\d.]+ s", capsys.readouterr().out)
    assert said[:3] == ["2.0", "2.8" if "whole" in more else "2.1", "5.0"]
    assert footage_seconds(examined("--max_num_frames 49"))[0] == pytest.approx(sum(map(float, said)), abs=0.2)


def test_a_table_of_an_earlier_release_is_kept_whole_by_its_record(prepared, examined, data):
    write(data / "a.mp4", shot(0, 3, (32, 48)))
    prepared("--keep_whole")
    (data / "metadata.csv").write_text("file_name,start_seconds,end_seconds\na.mp4,0,3\n")
    assert examined()[0].frames[-1] == 74


@pytest.mark.parametrize("source", ["a.txt", "prompts.txt"])
def test_a_cell_that_is_as_it_was_written_follows_its_source(source, prepared, examined, data):
    write(data / "a.mp4", shot(0, 7.5, (32, 48)))
    if source == "prompts.txt":
        (data / "videos.txt").write_text("a.mp4")
    (data / source).write_text("a dgo")
    prepared()
    table = data / "metadata.csv"
    table.write_bytes(table.read_bytes().replace(b"a dgo", b"mine", 1))
    for corrected in ("a dog", "a brown dog"):
        (data / source).write_text(corrected)
        assert [source.clip.caption for source in examined()] == [f"zxq {corrected}", "zxq mine"]
        assert [row["caption"] for row in prepared()] == ["mine", corrected]


@pytest.mark.parametrize("emptied", [b"", b"\n", codecs.BOM_UTF8, codecs.BOM_UTF16_LE])
def test_emptying_a_caption_file_empties_its_unedited_cells(emptied, prepared, examined, data, caplog):
    write(data / "a.mp4", shot(0, 7.5, (32, 48)))
    (data / "a.txt").write_text("a dog")
    prepared()
    table = data / "metadata.csv"
    table.write_bytes(table.read_bytes().replace(b"a dog", b"mine", 1))
    (data / "a.txt").write_bytes(emptied)
    assert [source.clip.caption for source in examined()] == ["zxq", "zxq mine"]
    assert [row["caption"] for row in prepared()] == ["mine", ""]
    assert "could not be decoded" not in caplog.text

    (data / "a.txt").write_text("a cat")
    assert [row["caption"] for row in prepared()] == ["mine", "a cat"]
    (data / "a.txt").unlink()  # as after moving all captions into the table
    assert [row["caption"] for row in prepared()] == ["mine", "a cat"]


def test_an_empty_caption_file_leaves_a_models_caption_alone(prepared, data, monkeypatch):
    monkeypatch.setattr("preparation.captioning.load_captioner", lambda name: lambda *args: "A dog.")
    monkeypatch.setattr("preparation.captioning._token_counter", lambda: len)
    write(data / "a.mp4", shot(0, 2, (32, 48)))
    (data / "a.txt").write_text("a cat")
    prepared()
    (data / "a.txt").write_text("")
    assert [prepared(more)[0]["caption"] for more in ("--caption_model any", "")] == ["A dog.", "A dog."]


def test_the_advised_code_page_mends_the_table_and_is_remembered(prepared, examined, data, capsys):
    write(data / "a.mp4", shot(0, 2, (32, 48)))
    (data / "a.txt").write_bytes(GBK.encode("gbk"))
    assert prepared()[0]["caption"] != GBK and "gbk or cp932" in capsys.readouterr().err
    assert [prepared(more)[0]["caption"] for more in ("--caption_encoding gbk", "")] == [GBK, GBK]
    assert examined()[0].clip.caption == f"zxq {GBK}"


@pytest.mark.parametrize(
    "name, text",
    [
        ("cp932", "①犬"),
        ("macintosh", "café"),
        ("MS936", "兔子"),
        ("Windows-1250", "żółć"),
        ("l2", "żółć"),
        ("KOI8_R", "кот"),
        ("utf_16_le", "a cat"),
    ],
)
def test_any_name_of_a_codec_works(name, text, tmp_path):
    (tmp_path / "a.txt").write_bytes(text.encode(name))
    assert read_text(tmp_path / "a.txt", encoding=name) == text
