"""The length and the proportions of a sample."""

import pytest
from PIL import Image

import sample
from trainer.files.video import scan_video


def sampled_shape(model, tmp_path, *more):
    common = ["--prompt", "a", "--num_inference_steps", 1, "--output", tmp_path / "a.mp4"]
    sample.main(["--pretrained_model_name_or_path", model, *common, *more])
    scan = scan_video(tmp_path / "a.mp4")
    return len(scan.times), scan.height, scan.width


@pytest.mark.parametrize(
    ("kind", "more", "expected", "said"),
    [
        ("1.5-5B-I2V", [], (48, 32), "will be 32x48"),
        ("1.5-5B-I2V", ["--height", 32], (32, 48), "56% of it is cropped away"),
        ("5b-I2V", [], (32, 48), "56% of it is cropped away"),
    ],
)
def test_a_portrait_image_is_followed_or_its_crop_is_said(kind, more, expected, said, model, train, tmp_path, capsys):
    more = [*more, "--lora", train("--max_train_steps 1", kind)]  # which gives the sample its small size
    Image.effect_noise((64, 96), 50).save(tmp_path / "a.png")
    assert sampled_shape(model(kind), tmp_path, "--image", tmp_path / "a.png", *more)[1:] == expected
    assert said in capsys.readouterr().out


def test_an_adapter_that_saw_only_photos_makes_videos(train, model, data, tmp_path):
    Image.effect_noise((64, 96), 50).save(data / "a.png")
    more = "--validation_prompt a --num_inference_steps 1 --max_train_steps 1"
    out = train(f"--data_root {data} --id_token zxq --auto_buckets {more}")
    assert sampled_shape(model(), tmp_path, "--lora", out) == (9, 48, 32)
    assert {len(scan_video(path).times) for path in out.glob("samples/*.mp4")} == {9}
    assert "num_frames=9" in (out / "README.md").read_text()


def test_a_square_image_gets_the_short_side_that_was_trained_at(model, train, tmp_path):
    out = train("--max_train_steps 1 --height 48 --width 96", "1.5-5B-I2V")
    Image.effect_noise((64, 64), 50).save(tmp_path / "a.png")
    assert sampled_shape(model("1.5-5B-I2V"), tmp_path, "--image", tmp_path / "a.png", "--lora", out)[1:] == (48, 48)
