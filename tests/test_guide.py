"""The commands of docs/first-lora.md, as they stand, on the tiny model and with fewer steps."""

import importlib
import re
import shlex

from helpers import ROOT, column
from PIL import Image
from reels import barred, shot, write
from safetensors.torch import load_file

from preparation import captioning
from trainer.video import scan_video
from trainer.weights import read_metadata


def test_the_guide_goes_from_footage_to_a_file_for_comfyui(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "footage/day.mp4", shot(0, 8, (64, 96)) + barred(shot(1, 2, (48, 96)), 8, 8, 0, 0))
    Image.fromarray(shot(2, 0.04, (96, 64))[0]).save("footage/photo.jpg")
    monkeypatch.setattr(captioning, "load_captioner", lambda name: lambda *seen: "A pattern drifts.")
    monkeypatch.setattr(captioning, "_token_counter", lambda: len)

    guide = (ROOT / "docs/first-lora.md").read_text().partition("## An effect")[0]
    commands = re.findall(r"```bash\npython (\w+)\.py (.*?)```", guide, re.S)
    assert [name for name, _ in commands] == ["prepare", *["train_cogvideox_lora"] * 2, "sample", "export"]
    for name, text in commands:
        text = re.sub(r"(_steps |checkpoint-)(\d+)", lambda found: f"{found[1]}{-(-int(found[2]) // 1000)}", text)
        text = text.replace("\\\n", " ").replace("zai-org/CogVideoX-5b", str(model()))
        fewer = " --num_inference_steps 1" if "prompt" in text else ""
        importlib.import_module(name).main(shlex.split(text + fewer))

    assert "4 usable clips" in (tmp_path / "my-lora/data_report.html").read_text()
    assert column(tmp_path / "my-lora", "step") == [1, 2] and scan_video(tmp_path / "compare.mp4").width == 3 * 212
    for name in re.findall(r"`(finished/\S+)`", guide):
        assert read_metadata(tmp_path / name)["trigger"] == "zxq"
    assert load_file("finished/comfyui.safetensors")["diffusion_model.blocks.0.q.lora_B.weight"].any()
