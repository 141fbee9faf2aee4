"""The commands in report.html make a video with the best checkpoint's weights, whatever those need."""

import html
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, identical, weights
from PIL import Image

import export
import sample
import train_cogvideox_lora as stock
from trainer import Script
from trainer.reports.commands import how_to_export

pytestmark = pytest.mark.usefixtures("short_evals")
EVALUATED = "--max_train_steps 1 --eval_steps 1"
STOCK = Script(stock.make_model, stock.step_loss)


@pytest.fixture(autouse=True)
def in_a_folder_with_an_odd_name(tmp_path, monkeypatch):
    (tmp_path / "<my> $work").mkdir()
    monkeypatch.chdir(tmp_path / "<my> $work")
    Image.new("RGB", (48, 32), "red").save("FIRST_FRAME.png")


def paste(out, monkeypatch, script=None):
    """Run the page's commands from another folder, and return the words of the last."""
    (block,) = re.findall("<pre><code>([^<]*)</code></pre>", (out / "report.html").read_text())
    monkeypatch.chdir(ROOT)
    (cd, folder), *commands = map(shlex.split, html.unescape(block).splitlines())
    assert cd == "cd"
    monkeypatch.chdir(folder)
    for _, file, *words in commands:
        assert Path(file).is_file()
        if Path(file).name == "export.py":
            export.main(words)
        elif Path(file).name == "sample.py":
            sample.main([*words, "--num_inference_steps", "1"])
        else:
            stock.main([*words, "--num_inference_steps", "1"], script)
    return words


def test_an_adapter_is_sampled_with_the_runs_prompt_which_stays_text(train, monkeypatch):
    prompt = "<i>it's $HOME; `ls`"
    more = f"--id_token zxq --num_inference_steps 1 --validation_prompt {shlex.quote(f'{prompt}:::b')}"
    words = paste(train(f"{EVALUATED} {more}", out=Path("run")), monkeypatch)
    assert words == ["--lora", "run/checkpoint-1", "--prompt", f"zxq {prompt}"] and Path("sample.mp4").is_file()


@pytest.mark.parametrize(
    ("more", "kind", "fsdp", "expected"),
    [
        ("--use_ema --best_by loss_ema", "5b-I2V", False, "--lora run-checkpoint-1/ema"),
        ("", "2b", True, "--transformer run-checkpoint-1"),
    ],
)
def test_averaged_weights_and_a_full_fine_tune_are_exported_first(more, kind, fsdp, expected, train, monkeypatch):
    out = train(f"{EVALUATED} {more}", kind, out=Path("run"), fsdp=fsdp)
    words = paste(out, monkeypatch)
    assert words[:2] == expected.split() and Path("sample.mp4").is_file()
    assert identical(weights(Path(words[1])), weights(out / "ema" if more else out))
    assert ("YOUR PROMPT and FIRST_FRAME.png with your own" in (out / "report.html").read_text()) == ("I2V" in kind)


def noise(setup, model, batch):
    return batch.noise


@pytest.mark.parametrize(("best_by", "expected"), [("loss", "run/checkpoint-1"), ("one:max", "run-checkpoint-1/ema")])
def test_a_script_with_its_own_sampler_is_given_the_weights_that_were_best(best_by, expected, flags, monkeypatch):
    monkeypatch.setattr("sys.argv", [__file__])
    script = replace(STOCK, sample=noise, score=lambda *args: {"one": 1})
    stock.main(flags("run", f"{EVALUATED} --rank 4 --use_ema --best_by {best_by}", "5b-I2V"), script)
    words = paste(Path("run"), monkeypatch, script)
    assert words[words.index("--init_lora") + 1] == expected
    (folder,) = re.findall("videos will be in <code>(.*?)</code>", Path("run/report.html").read_text())
    assert len(list(Path(folder).glob("*.mp4"))) == 1


def test_weights_that_the_stock_model_has_no_place_for_are_sampled_by_their_script(flags, monkeypatch):
    def make_model(setup):
        model = stock.make_model(setup)
        layer = model.proj_out
        layer.bias = torch.nn.Parameter(layer.bias[None].clone())
        return model

    monkeypatch.setattr("sys.argv", [__file__])
    script = replace(STOCK, make_model=make_model)
    stock.main(flags("run", f"{EVALUATED} --rank 4"), script)
    assert "--sample_only" in paste(Path("run"), monkeypatch, script)


def test_a_control_video_is_asked_for(train, clips, monkeypatch):
    shutil.copytree(clips / "videos", "depth")
    shutil.copy(min(Path("depth").iterdir()), "CONTROL.mp4")
    words = paste(train(f"{EVALUATED} --controls {shlex.quote(str(Path('depth').resolve()))}"), monkeypatch)
    assert words[-2:] == ["--control", "CONTROL.mp4"] and Path("sample.mp4").is_file()


def test_in_the_installed_package_the_commands_are_its_own(monkeypatch):
    monkeypatch.setattr("trainer.console._IS_INSTALLED", True)
    commands = how_to_export(Path("export.py/checkpoint-1"))  # a user's folder keeps its name, whatever that is
    assert "\npython -m cogtune export --checkpoint export.py/checkpoint-1 " in commands
