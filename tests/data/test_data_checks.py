"""Every file and column is used, known clutter, or named; and what is doubtful trains, with a warning."""

import errno
import os
import re
import shutil

import av
import pillow_heif
import pytest
import torch
from helpers import column
from PIL import Image

import train_cogvideox_lora
from tools.tiny import moving_square
from trainer.errors import UserError
from trainer.files.video import read_picture, to_pil, write_video
from trainer.model.cogvideox import Shape
from trainer.run.dataset import examine_data
from trainer.settings.read import read_settings


@pytest.fixture
def data(tmp_path):
    write_video(tmp_path / "data/a.mp4", moving_square("red", "left"), 8)
    (tmp_path / "data/a.txt").write_text("a cat")
    return tmp_path / "data"


@pytest.fixture
def check(flags, data, tmp_path, capsys):
    """The captions by clip that a run would train on, and what it says of the data."""

    def run(more="", kind="5b"):
        line = flags(tmp_path / "out", f"--data_root {data} --check_data {more}", kind)
        train_cogvideox_lora.main(line)
        said = capsys.readouterr().err
        return {s.clip.name: s.clip.caption for s in examine_data(*read_settings(line, False)).train}, said

    return run


def picture(colour="red"):
    return to_pil(moving_square(colour, "left")[0])


def test_clips_are_found_by_trying_them(data, check):
    with av.open(str(data / "b.vob"), "w", "vob") as container:
        stream = container.add_stream("mpeg2video", 25)
        stream.codec_context.height, stream.codec_context.width = 32, 48
        for frame in moving_square("blue", "left", Shape(30, 32, 48)):
            container.mux(stream.encode(av.VideoFrame.from_image(to_pil(frame))))
        container.mux(stream.encode())
    pillow_heif.from_pillow(picture()).save(data / "c.HEIC", quality=95)
    picture("green").save(data / "d.jfif", "JPEG")
    shutil.copy(data / "c.HEIC", data / "a.heic")  # a live photo's still
    shutil.copy(data / "a.mp4", data / "...and then.mp4")
    (data / "e.xyz").write_bytes(b"nothing")
    for name in "bcde":
        (data / f"{name}.{'caption' if name == 'd' else 'txt'}").write_text(name)
    for name in ("README.md", ".DS_Store", "a.xmp"):
        (data / name).touch()
    captions, said = check()
    assert captions == {"a.mp4": "a cat", "b.vob": "b", "c.HEIC": "c", "d.jfif": "d"}
    assert "4 files in the data folder are not used" in said and all(
        name in said for name in ("a.heic", "...and then", "e.xyz", "e.txt")
    )
    assert (read_picture(data / "c.HEIC", 32, 48)[0].float() - moving_square("red", "left")[0]).abs().mean() < 5
    assert "e.xyz" in (data.parent / "out/data_report.html").read_text()


def test_a_folder_that_cannot_be_read_is_named(data, check, monkeypatch):
    def scan(path):
        if str(path).endswith("locked"):
            raise PermissionError(errno.EACCES, "denied", str(path))
        return real(path)

    (data / "locked").mkdir()
    real = os.scandir
    monkeypatch.setattr(os, "scandir", scan)
    assert "files that are folders that cannot be read: locked" in check()[1]


def test_the_token_does_not_hide_missing_captions(data, check):
    (data / "train").mkdir()
    write_video(data / "train/b.mp4", moving_square("blue", "left"), 8)
    (data / "train/metadata.jsonl").write_text('{"file_name": "b.mp4", "text": "a dog"}')
    captions, said = check("--id_token TOK")
    assert captions == {"a.mp4": "TOK a cat", "train/b.mp4": "TOK"}
    assert "seem to hold captions: train/metadata.jsonl" in said and "clips that have no caption, and train on" in said


def test_unlisted_files_and_unread_columns_are_named(data, check, train, capsys):
    (data / "a.txt").unlink()
    shutil.copy(data / "a.mp4", data / "forgotten.mp4")
    (data / "metadata.csv").write_text("file_name,text,Motion Score\na.mp4,a cat,3\n")
    train(f"--data_root {data}")
    said = capsys.readouterr()
    assert "forgotten.mp4" in said.err and "forgotten.mp4" in check()[1]
    assert re.search("not used, unless .*: motion_score", said.out)


@pytest.mark.parametrize("name", ["a.webp", "a_depth.jpg", "a.mp4.jpg", "masks/b.png"])
def test_a_companion_trains_as_it_did_but_is_named(name, data, check):
    (data / name).parent.mkdir(exist_ok=True)
    picture().save(data / name)
    captions, said = check("--id_token TOK")
    assert name in captions and f"but train as clips: {name}" in said


@pytest.mark.parametrize(("caption", "encoding"), [("żółty kot", "cp1250"), ("a café", "mac_roman")])
def test_a_guessed_encoding_is_said_and_can_be_named(caption, encoding, data, check):
    (data / "a.txt").write_bytes(caption.encode(encoding))
    assert re.search("--caption_encoding.*a.txt", check()[1])
    captions, said = check(f"--caption_encoding {encoding}")
    assert captions == {"a.mp4": caption} and "--caption_encoding" not in said
    (data / "a.txt").write_text(caption)
    assert check(f"--caption_encoding {encoding}")[0] == {"a.mp4": caption}  # Unicode stays Unicode


@pytest.mark.parametrize(
    ("caption", "doubt"),
    [
        ("一只猫在跑", "unknown token"),
        ("x" * 300, "cut at 34 tokens"),
        ("#NAME?", "spreadsheet's error"),
        ("nan", "empty value"),
        (r"{\rtf1\ansi a cat}", "markup"),
        ('{"caption": "a cat"}', "markup"),
        ("a cat b.mp4,a dog", "stray quote"),
        ("captions/a.txt", "file's name"),
        ("Itâ€™s a cat", "decoded wrongly"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_doubtful_captions_are_named_at_every_start(caption, doubt, data, check):
    (data / "a.txt").write_text(caption)
    for _ in range(2):
        assert re.search(f"clips that have a caption .*{doubt}.*: a.mp4", check("--id_token TOK")[1])


def test_plain_data_gets_no_warning(check):
    assert "warning" not in check()[1]


def test_half_a_caption_under_a_header_without_a_name_is_refused(data, check):
    (data / "a.txt").unlink()
    (data / "metadata.csv").write_text("file_name,text,\na.mp4,a cat, on a wall\n")
    with pytest.raises(UserError, match="3 cells under 2 headers"):
        check()


def test_blank_frames_copies_leaks_and_stills_for_i2v_are_named(data, check, tmp_path):
    drawing = Image.new("RGBA", (48, 32), (0, 0, 0, 0))
    drawing.paste((0, 0, 0, 255), (8, 8, 24, 24))
    drawing.save(data / "drawing.png")
    shutil.copy(data / "a.mp4", data / "again.mp4")
    write_video(
        data / "fade.mp4", moving_square("red", "left") * torch.arange(9).clamp(max=1).view(-1, 1, 1, 1).byte(), 8
    )
    said = check(f"--id_token TOK --eval_data_root {shutil.copytree(data, tmp_path / 'held')}", "1.5-5B-I2V")[1]
    assert re.search("all black.*: drawing.png", said) and not re.search("all black.*fade", said)
    assert re.search("exact copies.*: again.mp4", said) and "4 clips are held out, but are training clips too" in said
    assert "only to copy its image: drawing.png" in said


def test_the_data_folder_can_be_the_output_folder(data, train, capsys):
    more = f"--data_root {data} --id_token TOK --validation_prompt a --num_inference_steps 1 --use_ema"
    train(more, out=data)
    train(f"{more} --max_train_steps 3 --resume_from_checkpoint latest", out=data)
    said = capsys.readouterr()
    assert said.out.count(" 1 clip,") == 2 and "not used" not in said.err and column(data, "step") == [1, 2, 3]


def test_a_long_list_is_cut_and_written_whole(data, check):
    (data / "a.txt").unlink()
    (data / "metadata.csv").write_text("file_name,text\n" + "".join(f"{i}.mp4,a\n" for i in range(2000)))
    with pytest.raises(UserError, match="data_findings.txt") as refusal:
        check()
    assert str(refusal.value).count("\n") < 25
    assert (data.parent / "out/data_findings.txt").read_text().count("is missing") == 2000


def test_a_still_for_a_model_of_one_shape_is_given_no_bucket_to_try(data, check):
    picture().save(data / "b.png")
    with pytest.raises(UserError, match="b.png: is a still, .* takes no other length"):
        check("--id_token TOK", "5b-I2V")
