"""The GPU check's logic and the Colab notebook's cells, on the CPU and the tiny model."""

import json
import re
import shutil
import subprocess
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import CPU, ROOT, column

from benchmark import random_batch
from tools import gpu_check, tiny, weights_check
from trainer.engine import recompute
from trainer.errors import RunError, UserError
from trainer.files.video import scan_video
from trainer.model.finding import open_base
from trainer.model.loading import load_transformer


def test_the_gpu_check_writes_every_section(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gpu_check.main(["--model", model(), "--folder", tmp_path])
    page = (tmp_path / "gpu-check.md").read_text()
    assert page.count("\n## ") == 6 and f"torch {version('torch')}" in page and "end 0.00% of their way" in page
    assert page.count("0.00% (") == 5 and "wrote sample.mp4: 9x32x48" in page
    measured, predicted = map(float, re.search(r"ours, full  .* (\S+) +(\S+)\n", page).groups())
    assert predicted == pytest.approx(measured, rel=0.15) and "ours, offload" in page
    assert "--one_at_a_time" in page and re.search(r"auto: 4 none\n", page)
    assert all(words in page for words in ("- flash_attention: ", "With int8 matmuls", "swapped"))
    for row in ("lossy, about half the frames", "ours, auto, feed-forward too"):
        assert float(re.search(rf"^{row} +([\d.]+) ", page, re.M)[1]) > 0


def test_a_failed_check_is_recorded_and_the_rest_go_on(model, tmp_path, monkeypatch):
    real = recompute._unedited_forward
    # As a kernel that is wrong only on the device would be: the check at the start runs on the CPU, and cannot see it.
    monkeypatch.setattr(recompute, "_unedited_forward", lambda *args: tuple(x.flip(-1) for x in real(*args)))
    for name in ("resume", "make_sample", "speed_and_memory"):
        monkeypatch.setattr(gpu_check, name, lambda *args: "went on")
    with pytest.raises(RunError, match="what failed: Parity"):
        gpu_check.main(["--model", model(), "--folder", tmp_path])
    page = (tmp_path / "gpu-check.md").read_text()
    assert "more than rounding" in page and page.count("went on") == 3


def test_without_a_network_it_takes_random_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "write_full_size_model", write := mock.Mock())
    monkeypatch.setattr(gpu_check, "free_memory_gib", lambda device: 15)
    name, about = gpu_check.find_model(gpu_check.parse_args(["--folder", tmp_path]), CPU)
    assert name == str(tmp_path / "2b/model") and "could not be downloaded" in about
    write.assert_called_once_with(tmp_path / "2b", "2b")


def rows_under(title, page):
    section = page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


def test_with_clips_the_page_tests_our_claims_even_when_the_time_is_up(model, clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = f"--model {model()} --folder {tmp_path} --data_root {clips} --id_token zxq --steps 8 --minutes 1e-9"
    gpu_check.main(line.split())
    page = (tmp_path / "gpu-check.md").read_text()
    assert page.count("Skipped") == 6 and not any(private in page for private in ("zxq", "square", ".mp4", "/tmp"))

    assert "on 2 of 3 latent frames" in page and len(rows_under("The loss on fewer frames", page)) == 4
    distances = {tuple(row[:3]): float(row[4].rstrip("%")) for row in rows_under("The solvers' distances", page)}
    assert 0 < distances["stock", "50", "1"] < distances["stock", "20", "1"]

    adamw, recommended = rows_under("The recommended settings against AdamW", page)
    assert (adamw[1], recommended[1]) == ("8", "6") and adamw[3] == recommended[3]
    settings = {}
    for name, row in (("adamw", adamw), ("recommended", recommended)):
        assert float(row[3]) > float(row[4]) == pytest.approx(column(tmp_path / "work" / name, "eval_loss")[-1], 1e-4)
        settings[name] = json.loads((tmp_path / f"work/{name}/checkpoint-{row[1]}/checkpoint.json").read_text())
    peer, ours = (record["settings"] for record in settings.values())
    assert (peer["optimizer"], ours["optimizer"]) == ("adamw", "muon")
    assert all(peer[name] == ours[name] for name in ("rank", "lora_alpha", "target_modules"))


def test_frames_lose_nothing_alone_if_the_model_never_looks_at_other_frames(model):
    base = open_base(str(model()))
    transformer = load_transformer(base, torch.float32)
    run = SimpleNamespace(base=base, device=CPU, dtype=torch.float32)
    batch = random_batch(base, tiny.TINY_SHAPE)
    within, alone = weights_check.losses_on_frames(run, transformer, batch, torch.tensor([0, 2]))
    assert alone != pytest.approx(within, rel=1e-6)
    for block in transformer.transformer_blocks:
        block.attn1.to_out[0].weight.zero_()
    within, alone = weights_check.losses_on_frames(run, transformer, batch, torch.tensor([0, 2]))
    assert alone == pytest.approx(within, rel=1e-6)


def test_the_claims_need_the_published_weights_and_a_clip_to_hold_out(model, clips, tmp_path):
    with pytest.raises(UserError, match="cannot be reached"):
        gpu_check.find_model(gpu_check.parse_args(["--folder", tmp_path, "--data_root", clips]), CPU)
    two = tiny.make_clips(tmp_path / "two", count=2)
    with pytest.raises(UserError, match="at least three videos"):
        gpu_check.main(["--model", model(), "--folder", tmp_path, "--data_root", two])
    assert not (tmp_path / "gpu-check.md").exists()
    trial = weights_check.Trial(str(model("2b")), clips, None, tmp_path)
    assert weights_check.loss_on_fewer_frames(trial) == "Skipped: CogVideoX-2b cannot leave frames out."


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("target, command", [("test-gpu", "-m pytest"), ("gpu-check", "-m tools.gpu_check")])
def test_the_gpu_targets_take_the_machines_packages_if_there_is_no_venv(target, command, tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "python").write_text('#!/bin/sh\necho "$@"\n')  # as one that has every package, and a GPU
    (tmp_path / "python").chmod(0o755)
    done = subprocess.run(["make", target, "PYTHON=./python"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"\n{command}" in done.stdout and "venv" not in done.stdout


def test_make_test_gpu_names_every_file_with_gpu_tests():
    marked = [path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu", path.read_text())]
    assert marked and all(path.relative_to(ROOT).as_posix() in (ROOT / "Makefile").read_text() for path in marked)


@pytest.mark.slow
def test_the_notebook_goes_from_clips_to_a_video(model, clips, tmp_path, monkeypatch):
    notebook, names = json.loads((ROOT / "examples/colab.ipynb").read_text()), {}
    settings, *cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    monkeypatch.chdir(tmp_path)
    exec(settings, names)
    names |= {"SOURCE": str(ROOT), "MODEL": str(model("2b")), "CLIPS": str(clips), "OUTPUT": str(tmp_path / "out")}
    names |= {"STEPS": 2, "FRAMES": 9}
    for cell in cells:
        exec(cell, names)
    assert column(tmp_path / "out", "step") == [1, 2] and len(scan_video(tmp_path / "out/video.mp4").times) == 9
