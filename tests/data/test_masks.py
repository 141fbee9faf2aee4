"""Masks as people have them: with labels, one for all clips, for only some, and beside the clip."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import column
from PIL import Image
from reels import shot, write

from tools.tiny import moving_square
from trainer.data.batches import fixed_batch
from trainer.errors import UserError
from trainer.files.video import write_video
from trainer.model.cogvideox import Shape
from trainer.run.script import Script, extras_of

LEFT = np.broadcast_to(np.arange(48) < 16, (32, 48))
WEIGHTS = torch.tensor([1.0, 1, 0, 0, 0, 0]).expand(1, 3, 1, 4, 6)


@pytest.fixture
def masks_of(examined, data):
    """Each of two clips' weights for the loss."""
    for index, name in enumerate(("a.mp4", "day/b.mp4")):
        write(data / name, shot(index, 1.2, (32, 48)))

    def read(more):
        feed = examined(more, extras=partial(extras_of, Script(None, None)), encode=True)
        return {source.clip.name: fixed_batch(feed, source, 0.5).mask for source in feed.sources}

    return read


def save(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(LEFT * np.uint8(255)).save(path)


@pytest.mark.parametrize("form", ["palette", "colours", "ones", "video"])
def test_every_label_counts_whole(form, masks_of, data):
    labels = LEFT * np.uint8([1, 2, 7, 8]).repeat(8)[:, None]
    picture = Image.fromarray(labels)
    picture.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0, *[0] * 12, 128, 128, 128, 64, 0, 0])
    if form == "video":
        write(data / "m.mkv", [np.array(picture.convert("RGB"))] * 30, options={"crf": "8"})
    else:
        {"palette": picture, "colours": picture.convert("RGB"), "ones": Image.fromarray(labels.clip(0, 2))}[form].save(
            data / "m.png"
        )
    name, tolerance = ("m.mkv", 0.06) if form == "video" else ("m.png", 0)  # its colours bleed by a pixel
    torch.testing.assert_close(masks_of(f"--masks {name}")["a.mp4"], WEIGHTS, atol=tolerance, rtol=0)


def test_a_grey_palette_keeps_its_shades(masks_of, data):
    Image.fromarray(LEFT * np.uint8(102)).convert("P").save(data / "m.png")
    torch.testing.assert_close(masks_of("--masks m.png")["a.mp4"], 0.4 * WEIGHTS)


def test_one_picture_serves_every_clip_and_is_no_clip(masks_of, data):
    save(data / "logo.png")
    masks = masks_of(f"--masks {data}/logo.png")
    assert list(masks) == ["a.mp4", "day/b.mp4"] and all(torch.equal(mask, WEIGHTS) for mask in masks.values())


@pytest.mark.parametrize(("name", "source"), [("masks/day/b.png", "masks"), ("day/b-masklabel.png", ".")])
def test_a_clip_without_a_mask_counts_whole_if_that_is_asked_for(name, source, masks_of, data):
    save(data / name)
    with pytest.raises(UserError, match="a.mp4: its loss mask is missing.*--allow_missing_masks"):
        masks_of(f"--masks {source}")
    masks = masks_of(f"--masks {source} --allow_missing_masks")
    assert list(masks) == ["a.mp4", "day/b.mp4"]
    assert torch.equal(masks["a.mp4"], torch.ones_like(WEIGHTS)) and torch.equal(masks["day/b.mp4"], WEIGHTS)


def test_a_masklabel_that_is_not_used_as_a_mask_is_named(masks_of, data, capsys):
    save(data / "a-masklabel.png")
    masks_of("")
    assert "`--masks .` would use: a-masklabel.png" in capsys.readouterr().err


@pytest.mark.parametrize("source", ["logo.png", ".", "{data}"])
def test_held_out_clips_find_their_masks(source, masks_of, data, train, tmp_path):
    write(tmp_path / "held/a.mp4", shot(5, 1.2, (32, 48)))
    beside = [data / "a-masklabel.png", tmp_path / "held/a-masklabel.png"]
    for path in [data / "logo.png"] if source == "logo.png" else beside:
        save(path)
    more = f"--data_root {data} --id_token z --eval_data_root {tmp_path}/held --eval_steps 1 --allow_missing_masks"
    report = train(f"{more} --masks {source.format(data=data)} --check_data") / "data_report.html"
    assert report.read_text().count('alt="loss mask"') == (3 if source == "logo.png" else 2)


def test_links_in_the_folder_of_masks_are_not_walked(masks_of, data):
    for name in ("a.png", "day/b.png"):
        save(data / "masks" / name)
    for link in ("one", "two"):
        (data / "masks" / link).symlink_to(".")
    assert torch.equal(masks_of("--masks masks")["day/b.mp4"], WEIGHTS)


@pytest.mark.parametrize("label", [np.uint16(1), np.uint16(255), np.uint16(300), np.uint8(15)])
def test_a_mask_of_small_numbers_holds_labels(label, masks_of, data):
    Image.fromarray(LEFT * label).save(data / "mask.png")
    assert torch.equal(masks_of("--masks mask.png")["a.mp4"], WEIGHTS)


@pytest.mark.parametrize("white_columns", [0, 4], ids=["black", "white only where it is cropped"])
def test_a_run_in_which_nothing_counts_is_refused(white_columns, train, data):
    write(data / "wide.mp4", shot(0, 1.2, (32, 96)))
    Image.fromarray(np.broadcast_to(np.arange(96) < white_columns, (32, 96))).save(data / "mask.png")
    with pytest.raises(UserError, match="every mask is black"):
        train(f"--data_root {data} --id_token z --masks mask.png")


@pytest.mark.parametrize("kind", ["5b", "1.5-5B"])
def test_each_step_of_a_frame_schedule_keeps_a_frame_that_counts(kind, train, data):
    write_video(data / "a.mp4", moving_square("red", "left", Shape(25, 32, 48)), 8)
    late = torch.zeros(25, 3, 32, 48, dtype=torch.uint8)
    late[21:] = 255
    write_video(data / "a-masklabel.mp4", late, 8)
    more = "--id_token z --masks . --max_num_frames 25 --frame_schedule 2:0.99 --max_train_steps 12"
    assert min(column(train(f"--data_root {data} {more}", kind), "loss")) > 0
