"""What a script asks for with each clip: found, checked, in step with the clip, and cached."""

import linecache
import sys
from collections import deque
from fractions import Fraction
from functools import cached_property
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CPU
from PIL import Image

from tools.tiny import make_clips
from trainer.data.batches import batches_at
from trainer.data.extras import edited_video, encoded, paired_image, paired_mask, paired_video, tensor_file
from trainer.data.fingerprints import fingerprint
from trainer.errors import UserError
from trainer.files.video import write_video
from trainer.run.dataset import examine_data
from trainer.run.feed import encode_once
from trainer.run.findings import accept_data
from trainer.settings.read import read_settings


def timed(path, fps, seconds, size=(64, 96)):
    """A video whose brightness is 100 times its time."""
    levels = (100 * torch.arange(round(fps * seconds)) / fps).round().byte()
    write_video(path, levels.view(-1, 1, 1, 1).expand(-1, 3, *size), fps)
    return path


def pixels(device):
    return lambda frames: frames


@pytest.fixture
def batches(flags, tmp_path):
    """The first batches of a run whose script asks for these extras."""

    def draw(extras, more="", steps=1, kind="5b"):
        line = flags(tmp_path / "out", f"--data_root {tmp_path}/data --id_token a {more}", kind)
        args, base = read_settings(line, sharded=False)
        feed = encode_once(args, base, accept_data(args, examine_data(args, base, extras), extras), CPU, extras)
        return [batch for step in range(steps) for batch in batches_at(feed, step)]

    return draw


@pytest.mark.parametrize("skip", [0, 7])
def test_a_partner_at_another_rate_and_size_is_read_at_the_clips_moments(skip, batches, tmp_path):
    timed(tmp_path / "data/a.mp4", 30, 2)
    timed(tmp_path / "data/control/a.mkv", 12, 2, (32, 48))
    (batch,) = batches(
        {"clip": encoded(pixels), "control": encoded(pixels, source="control")}, f"--skip_frames_start {skip}"
    )
    clip, control = (batch.extras[name].float().mean(dim=(0, 2, 3, 4)) / 100 for name in ("clip", "control"))
    assert clip.tolist() == pytest.approx([skip / 30 + k / 8 for k in range(9)], abs=0.04)
    assert (control - clip).abs().max() < 1 / 24 + 0.02


def test_every_kind_follows_the_crop_and_the_flip(batches, tmp_path):
    frames = torch.zeros(9, 3, 32, 128, dtype=torch.uint8)
    frames[..., 40:72] = 255
    for folder in ("", "same"):
        write_video(tmp_path / "data" / folder / "a.mp4", frames, 8)
    (tmp_path / "data/tensors").mkdir()
    np.save(tmp_path / "data/tensors/a.npy", torch.arange(128.0).expand(9, 1, 32, 128).numpy())
    extras = {
        "pixels": encoded(pixels),
        "video": paired_video("same"),
        "image": paired_image("same"),
        "mask": paired_mask("same"),
        "columns": tensor_file("tensors", follows="pixels"),
        "whole": tensor_file("tensors"),
    }
    drawn = batches(extras, "--random_flip --video_reshape_mode random", steps=24)
    assert len({(batch.samples[0].crop, batch.samples[0].flip) for batch in drawn}) >= 6
    for batch in drawn:
        (sample,), found = batch.samples, batch.extras
        columns = torch.arange(48.0) + sample.crop[1]
        columns = columns.flip(0) if sample.flip else columns
        white = ((columns >= 40) & (columns < 72)).float()
        assert sample.crop[::2] == (0, 32) and sample.frames == tuple(range(9))
        torch.testing.assert_close(found["columns"][0, 0, 0, 0], columns)
        torch.testing.assert_close(found["pixels"][0, 0, 0, 0] / 255, white, atol=0.05, rtol=0)
        torch.testing.assert_close(found["mask"][0, 2, 0, 0], white.view(6, 8).mean(dim=1), atol=0.01, rtol=0)
        assert (found["video"] - batch.latents).abs().max() < 0.05  # but for the posterior's spread
        assert found["image"].shape == (1, 1, 16, 4, 6) and found["whole"].shape == (1, 9, 1, 32, 128)


def test_a_column_a_list_and_a_folder_name_the_same_partners(batches, tmp_path):
    data = make_clips(tmp_path / "data", 2)
    (data / "numbers").mkdir()
    for index in range(2):
        torch.save(torch.arange(9) + 10 * index, data / f"numbers/00{index}.pt")
    (data / "listed.txt").write_text("numbers/000.pt\nnumbers/001.pt\n")
    (data / "table.csv").write_text(
        "file_name,text,Their File\nvideos/000.mp4,a,numbers/000.pt\nvideos/001.mp4,b,numbers/001.pt"
    )
    for source, more in (("numbers", ""), ("listed.txt", ""), ("their file", "--dataset_file table.csv")):
        (batch,) = batches({"n": tensor_file(source, follows="frames")}, f"--train_batch_size 2 {more}")
        assert batch.extras["n"][:, 1].tolist() == [1 + 10 * int(s.clip[-5]) for s in batch.samples]
    with pytest.raises(UserError, match="no column .there are: file_name, text, their_file"):
        batches({"n": tensor_file("nothing")}, "--dataset_file table.csv")


def test_bad_partners_are_named_together(batches, tmp_path):
    data = tmp_path / "data"
    for name in ("good", "missing", "short", "square", "twice", "still"):
        timed(data / f"{name}.mp4", 8, 2)
    for name, seconds, size in (("good.mp4", 1.2, (32, 48)), ("short.mp4", 0.5, (32, 48)), ("square.mp4", 2, (48, 48))):
        timed(data / "control" / name, 8, seconds, size)
    for name in ("twice.png", "twice.jpg", "still.png"):
        Image.new("RGB", (48, 32)).save(data / "control" / name)
    with pytest.raises(UserError, match="5 clips cannot") as refusal:
        batches({"control": paired_video("control")})
    for reason in (
        "missing.mp4: its control is missing",
        "ends at 0.38 s",
        "other proportions",
        "remove one",
        "ends at 0.00",
    ):
        assert reason in str(refusal.value)
    assert batches({"control": paired_video("control")}, "--skip_bad_clips")[0].samples[0].clip == "good.mp4"


def test_held_out_clips_never_take_a_training_clips_partner(batches, tmp_path):
    for folder in ("data", "controls", "held"):
        timed(tmp_path / folder / "a.mp4", 8, 2)
    with pytest.raises(UserError, match="need a .*held/controls of their own"):
        batches({"control": paired_video(tmp_path / "controls")}, f"--eval_data_root {tmp_path}/held")


def test_an_encoder_runs_on_two_clips_at_a_start_and_on_all_only_when_its_result_has_changed(batches, tmp_path):
    def value(number):
        def load(device):
            return lambda frames: calls.append(1) or torch.tensor(number)

        calls = []
        return batches({"x": encoded(load)})[0].extras["x"].item(), len(calls)

    for index in range(5):
        timed(tmp_path / f"data/{index}.mp4", 8, 1.2 + index / 8)
    assert value(2)[1] == 5
    assert value(2) == (2, 2)
    assert value(3)[0] == 3
    assert value(2)[0] == 2 and value(2)[1] <= 4


MIDDLE_EDITS = {
    "in the function": "def load(device): return lambda frames: torch.tensor({n} if level(frames) == 2 else 0)",
    "in a constant": "N = {n}\ndef load(device): return lambda frames: torch.tensor(N * (level(frames) == 2))",
    "in a helper": "def n(): return {n}\ndef load(device): return lambda f: torch.tensor(n() * (level(f) == 2))",
    "in a class": "class E:\n def __call__(s, f): return torch.tensor({n} * (level(f) == 2))\ndef load(d): return E()",
    "in a flag": "A = Namespace(n={n})\ndef load(device): return lambda f: torch.tensor(A.n * (level(f) == 2))",
}


@pytest.mark.parametrize("name", MIDDLE_EDITS)
def test_an_edit_that_shows_only_on_a_middle_clip_encodes_again_and_one_elsewhere_does_not(name, batches, tmp_path):
    for index in range(4):
        write_video(tmp_path / f"data/{index}.mp4", torch.full((9, 3, 32, 48), 40 * index, dtype=torch.uint8), 8)
    helper = "level = lambda frames: calls.append(1) or round(frames.float().mean().item() / 40)\n"

    def run(n, elsewhere=""):
        path = tmp_path / "mine.py"
        path.write_text(f"{elsewhere}\n{IMPORTS}{helper}{MIDDLE_EDITS[name].format(n=n)}\n")
        linecache.clearcache()
        names = {"__name__": "mine", "calls": []}
        with mock.patch.dict(sys.modules, mine=SimpleNamespace(__file__=str(path))):
            exec(compile(path.read_text(), str(path), "exec"), names)
            drawn = batches({"x": encoded(names["load"])}, steps=4)
        return max(batch.extras["x"].item() for batch in drawn), len(names["calls"])

    assert [run(1), run(2), run(2, "def step_loss(): pass")] == [(1, 4), (2, 4), (2, 2)]


@pytest.mark.parametrize(
    "code",
    [
        "class A:\n def k(s): return {n}\nclass C(A): pass\nc = C()",
        "class C:\n @property\n def k(s): return {n}\nc = C()",
        "class C:\n @cached_property\n def k(s): return {n}\nc = C()",
        "class c:\n _K = {n}",
        "class c:\n @classmethod\n def _k(s): return {n}",
        "class C:\n __slots__ = ['k']\nc = C()\nc.k = {n}",
        "c = SimpleNamespace(k={n})",
        "c = np.float32({n})",
        "c = deque([{n}])",
        "c = Fraction(1, {n})",
        "c = slice({n})",
        "c = torch.nn.AvgPool2d({n})",
        "c = [torch.float16, torch.float32][{n} - 1]",
    ],
)
def test_a_fingerprint_follows_a_value_wherever_it_lives(code, tmp_path):
    def key(number):
        path = tmp_path / "mine.py"
        path.write_text(f"{code.format(n=number)}\ndef load(device): return c\n")
        linecache.clearcache()
        names = {value.__name__: value for value in (cached_property, SimpleNamespace, deque, Fraction, torch)}
        names |= {"__name__": "mine", "np": np}
        with mock.patch.dict(sys.modules, mine=SimpleNamespace(__file__=str(path))):
            exec(compile(path.read_text(), str(path), "exec"), names)
            return fingerprint(names["load"], ())

    assert key(1) == key(1) != key(2)


def test_two_encoders_that_agree_on_the_checked_clips_keep_their_own_values(batches, tmp_path):
    for index in range(4):
        write_video(tmp_path / f"data/{index}.mp4", torch.full((9, 3, 32, 48), 40 * index, dtype=torch.uint8), 8)

    def finds(level):
        return encoded(lambda device: lambda frames: (frames.float().mean() / 40).round() == level)

    for _ in range(2):
        drawn = batches({"1.mp4": finds(1), "2.mp4": finds(2)}, steps=4)
        assert all(found.item() == (name == b.samples[0].clip) for b in drawn for name, found in b.extras.items())


def test_an_edit_that_keeps_the_means_is_seen_to_change_and_a_random_one_is_not(batches, tmp_path):
    write_video(tmp_path / "data/a.mp4", torch.randint(255, (9, 3, 64, 64), dtype=torch.uint8), 8)

    def latents(edit):
        torch.seed()
        return batches({"x": edited_video(edit)}, "--height 64 --width 64")[0].extras["x"]

    def blocky(size):
        return lambda frames: F.interpolate(F.avg_pool2d(frames / 127.5 - 1, size), scale_factor=size)

    assert not torch.equal(latents(blocky(2)), latents(blocky(8)))
    assert torch.equal(*(latents(lambda frames: torch.rand(frames.shape)) for _ in range(2)))


ENCODERS = {
    "a tensor": "GAIN = torch.tensor({n}.)\ndef load(device): return lambda frames: GAIN",
    "an array": "GAIN = np.full(2000, {n}.)\ndef load(device): return lambda frames: torch.tensor(GAIN[1000])",
    "a layer": "L = torch.nn.PReLU(init={n})\ndef load(device): return lambda frames: -L(torch.tensor(-1.))",
    "an object": "C = SimpleNamespace(a=[{n}])\ndef load(device): return lambda frames: torch.tensor(C.a[0])",
    "a set": "def load(device): return lambda frames: torch.tensor(1 + (2 in {{0, {n}}}))",
    "a class": "class E:\n def __call__(self, frames): return torch.tensor({n})\ndef load(device): return E()",
    "a class as load": "class load:\n def __init__(s, device): pass\n def __call__(s, f): return torch.tensor({n})",
    "a method": "class E:\n def load(s, d): return lambda f: torch.tensor(s.n)\ne = E(); e.n = {n}; load = e.load",
    "a keyword": "def load(device, *, n={n}): return lambda frames: torch.tensor(n)",
    "a decorated helper": "@cache\ndef n(): return {n}\ndef load(device): return lambda frames: torch.tensor(n())",
    "another file": "from beside import gain\ndef load(device): return lambda frames: torch.tensor(gain())",
    "a module": "import beside\ndef load(device): return lambda frames: torch.tensor(beside.gain())",
    "a late import": "def load(device):\n from beside import gain\n return lambda frames: torch.tensor(gain())",
    "a variable": "def load(device): return lambda frames: torch.tensor(int(os.environ['GAIN']))",
    "a file": "def load(device): return lambda frames: torch.load('gain.pt')",
    "a folder": "def load(device): return lambda frames: torch.load(os.path.join('encoder', 'part', 'w.pt'))",
    "a helper's flag": "A = Namespace(n={n})\ndef h(a): return a.n\ndef load(d): return lambda f: torch.tensor(h(A))",
}
IMPORTS = """import os, torch, numpy as np
from argparse import Namespace
from functools import cache
from types import SimpleNamespace
"""


def encoder(text):
    names = {"__name__": "mine"}
    exec(compile(IMPORTS + text, "mine.py", "exec"), names)
    return encoded(names["load"])


@pytest.mark.parametrize("name", ENCODERS)
def test_a_change_to_anything_that_an_encoder_reaches_encodes_again(name, batches, tmp_path, monkeypatch):
    timed(tmp_path / "data/a.mp4", 8, 2)
    (tmp_path / "encoder/part").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for n in (1, 2):
        monkeypatch.setenv("GAIN", str(n))
        (tmp_path / "beside.py").write_text(f"N = {n}\ndef gain(): return N")
        for path in ("gain.pt", "encoder/part/w.pt"):
            torch.save(torch.tensor(n), path)
        assert batches({"x": encoder(ENCODERS[name].format(n=n))})[0].extras["x"].item() == n
        sys.modules.pop("beside", None)
