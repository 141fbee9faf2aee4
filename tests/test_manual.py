"""The diffs in docs/hacking.md, applied to both scripts and run."""

import inspect
import itertools
import json
import re
import shutil
from collections import ChainMap
from types import SimpleNamespace

import diffusers
import pytest
import torch
from helpers import CPU, ROOT, SECTIONS, column, identical, weights, with_diff
from PIL import Image
from safetensors.torch import load_file

from benchmark import random_batch
from common.checkpointing import read_checkpoint_info
from tools.tiny import TINY_SHAPE, moving_square
from trainer import toolbox
from trainer.files.video import read_frames, write_video
from trainer.run.script import Setup
from trainer.settings.flags import make_parser
from trainer.settings.read import read_settings

both = pytest.mark.parametrize("fsdp", [False, True])


@pytest.fixture
def changed(flags, tmp_path):
    """Run a script with the diff of the section whose title begins so."""
    numbers = itertools.count()

    def run(title, fsdp, more="", kind="5b"):
        out = tmp_path / f"changed{next(numbers)}"
        with_diff(title, fsdp).main(flags(out, more if fsdp else f"--rank 4 {more}", kind))
        return out

    return run


def test_every_diff_has_a_test():
    assert len(SECTIONS) == 12  # those on the loop, state and scores are in run/test_own_loop.py


@both
def test_a_dataset_of_ones_own(fsdp, changed):
    out = changed("A dataset", fsdp, "--max_train_steps 1 --eval_share 0.3")
    assert read_checkpoint_info(out / "checkpoint-1")["held_out"] == ["row 0"]


@both
def test_another_noise_schedule_is_that_of_a_shifted_scheduler(fsdp, changed, train, model, tmp_path):
    """diffusers shifts before it rescales to zero terminal SNR, so neither side rescales here."""
    folders = {}
    for shift in (1.0, 4.0):
        folders[shift] = shutil.copytree(model(), tmp_path / f"shift{shift}")
        path = folders[shift] / "scheduler/scheduler_config.json"
        changes = {"snr_shift_scale": shift, "rescale_betas_zero_snr": False}
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    out = changed("Another noise", fsdp, f"--pretrained_model_name_or_path {folders[1]}")
    expected = train(f"--pretrained_model_name_or_path {folders[4]}", fsdp=fsdp)
    assert column(out, "loss") == pytest.approx(column(expected, "loss"), rel=1e-5)


@both
def test_another_loss(fsdp, changed, train):
    out, plain = changed("Another loss", fsdp, "--gamma 1 --eval_steps 2"), train(fsdp=fsdp)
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


def test_a_wider_input_follows_a_frame_schedule(changed, train, clips, tmp_path):
    data = shutil.copytree(clips, tmp_path / "data")
    shutil.copytree(clips / "videos", data / "controls")
    more = f"--data_root {data} --frame_schedule 2:0.5"
    assert column(changed("A wider", False, more), "loss")[0] == pytest.approx(column(train(more), "loss")[0])


@both
def test_with_the_true_flow_the_loss_is_zero_and_the_sampler_finds_the_clip(fsdp, changed, flags, tmp_path):
    args, base = read_settings(flags(tmp_path), fsdp)
    script, setup = with_diff("Another objective", fsdp), Setup(args, base, CPU, torch.float32)
    batch = random_batch(base, TINY_SHAPE)
    clean = batch.latents * base.vae["scaling_factor"]

    def flow(hidden_states, timestep, **others):
        return SimpleNamespace(sample=(hidden_states - clean) * 1000 / (timestep + 1))

    assert script.step_loss(setup, flow, batch)["loss"] < 1e-8
    torch.testing.assert_close(script.sample(setup, flow, batch), clean, atol=1e-4, rtol=0)
    assert len(list(changed("Another objective", fsdp, "--validation_prompt a").glob("samples/*"))) == 2


@both
def test_reading_a_block(fsdp, changed, train):
    out = changed("Reading", fsdp, "--recompute full")
    expected = column(train(fsdp=fsdp), "loss")[0] + 0.1 * column(out, "size")[0]
    assert column(out, "loss")[0] == pytest.approx(expected) and column(out, "size")[0] > 0.1


def test_the_toolbox_pages_loop_learns_and_resumes_exactly(tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.S)[1]
    found = []
    for folder, lengths in (("straight", [200]), ("resumed", [50, 200])):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        for steps in lengths:
            exec(code.replace(", 200\n", f", {steps}\n"), names := {})
        found.append(names["average"])
    assert names["first"] == 50
    assert identical(*found)
    assert found[0]["weight"].flatten().tolist() == pytest.approx([1] * 4, abs=0.02)


def test_the_toolbox_pages_signatures_are_the_functions_own():
    functions = ChainMap(*(vars(getattr(toolbox, file)) for file in toolbox.__all__[1:]))
    for row in re.findall(
        r"^\|.*`\w+\(.*", (ROOT / "docs/reference.md").read_text().partition("## The toolbox")[2], re.M
    ):
        for name, listed in re.findall(r"`(\w+)\((.*?)\)`", row):
            listed = re.findall(r"\w+", listed)
            assert list(inspect.signature(functions[name]).parameters)[: len(listed)] == listed


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], page.name


def test_every_flag_in_the_manual_exists():
    ours = set(make_parser(False)._option_string_actions)
    for path in [*(ROOT / f"{name}.py" for name in ("prepare", "sample", "export", "benchmark", "__main__"))]:
        ours |= set(re.findall(r"--\w+", path.read_text()))
    ours.add("--fsdp")  # some recipes'
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = re.sub(r"^\| `--model_path`.*", "", page.read_text(), flags=re.S | re.M)  # another trainer's
        text = re.sub(r"(torchrun|accelerate launch|#SBATCH|--rdzv)[^`\n]*|--load_tensors|--no-NAME|--name", "", text)
        assert not set(re.findall(r"--[a-z][\w-]*", text)) - ours, page.name
