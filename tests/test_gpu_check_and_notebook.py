"""The GPU check's logic and the Colab notebook's cells, on the CPU and the tiny model."""

import json
import re
from importlib.metadata import version
from unittest import mock

import pytest
from helpers import CPU, ROOT, column

from tools import gpu_check
from trainer.engine import recompute
from trainer.errors import RunError
from trainer.files.video import scan_video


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
