"""The diffs in docs/hacking.md, applied to both scripts and run."""

import itertools
import re
import shutil

import diffusers
import pytest
from helpers import ROOT, column, edited_script, weights
from PIL import Image
from safetensors.torch import load_file

from trainer.model.tiny import moving_square
from trainer.video import read_frames, write_video

SECTIONS = dict(
    re.findall(r"\n## ([^\n]*)\n(?:(?!\n## ).)*?```diff\n(.*?)```", (ROOT / "docs/hacking.md").read_text(), re.S)
)
both = pytest.mark.parametrize("fsdp", [False, True])


@pytest.fixture
def changed(flags, tmp_path):
    """Run a script with the diff of the section whose title begins so."""
    numbers = itertools.count()

    def run(title, fsdp, more="", kind="5b"):
        edits = {}
        for hunk in next(diff for name, diff in SECTIONS.items() if name.startswith(title)).split("@@\n"):
            old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
            edits[old] = new
        out = tmp_path / f"changed{next(numbers)}"
        script = edited_script(ROOT / ("train_full_fsdp.py" if fsdp else "train_cogvideox_lora.py"), edits)
        script.main(flags(out, more if fsdp else f"--rank 4 {more}", kind))
        return out

    return run


def test_every_diff_has_a_test():
    assert len(SECTIONS) == 5


@both
def test_another_loss(fsdp, changed, train):
    out, plain = changed("Other noise", fsdp, "--gamma 1 --eval_steps 2"), train(fsdp=fsdp)
    assert column(out, "plain")[0] == pytest.approx(column(plain, "loss")[0])
    assert 0 < column(out, "eval_loss")[0] < column(out, "eval_plain")[0] / 2  # no weight is above a half


@both
def test_more_data_per_clip(fsdp, changed, train, tmp_path):
    data = tmp_path / "data"
    write_video(data / "a.mp4", moving_square("red", "left"), 8)
    (data / "masks").mkdir()
    Image.new("L", (96, 64), 255).save(data / "masks/a.png")
    (data / "metadata.csv").write_text("file_name,text,Weight\na.mp4,a square,3\n")
    out, plain = (
        changed("More data", fsdp, f"--data_root {data}", "1.5-5B"),
        train(f"--data_root {data}", "1.5-5B", fsdp=fsdp),
    )
    assert column(out, "loss")[0] == pytest.approx(3 * column(plain, "loss")[0])


@both
def test_more_trainable_modules(fsdp, changed):
    out = changed("More trainable", fsdp, "--max_train_steps 1 --validation_prompt a --num_inference_steps 1")
    extra = load_file(out / "extra_weights.safetensors")
    assert extra["text_gain.weight"].abs().max() == pytest.approx(1e-2, rel=1e-2)
    assert (weights(out) if fsdp else extra)["norm_final.bias"].abs().max() == pytest.approx(1e-3, rel=1e-2)


@both
@pytest.mark.parametrize("kind", ["2b", "1.5-5B-I2V"])
def test_a_wider_projection(kind, fsdp, changed, train, clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    shutil.copytree(clips / "videos", data / "controls")
    more = f"--data_root {data} --validation_prompt a --num_inference_steps 1"
    more += f" --validation_images {clips}/videos/000.mp4" if "I2V" in kind else ""
    out, plain = changed("A wider", fsdp, more, kind), train(more, kind, fsdp=fsdp)
    assert column(out, "loss")[0] == pytest.approx(column(plain, "loss")[0])
    first, theirs = (read_frames(next(run.glob("samples/step-000000*")), [4], (32, 48)).float() for run in (out, plain))
    assert (first - theirs).abs().mean() < 1 and "cannot run" in (out / "README.md").read_text()
    if fsdp:
        loaded = diffusers.CogVideoXTransformer3DModel.from_pretrained(out / "transformer")
        assert loaded.config.in_channels == (48 if "I2V" in kind else 32)
    trained = weights(out) if fsdp else load_file(out / "extra_weights.safetensors")
    assert trained["patch_embed.proj.weight"][:, -1].abs().max() > 0


@both
def test_reading_a_block(fsdp, changed, train):
    out = changed("Reading", fsdp, "--recompute full")
    expected = column(train(fsdp=fsdp), "loss")[0] + 0.1 * column(out, "size")[0]
    assert column(out, "loss")[0] == pytest.approx(expected) and column(out, "size")[0] > 0.1
