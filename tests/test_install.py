"""Outside the checkout: installed from a wheel, and as a script copied with common/ and trainer/."""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import diffusers
from helpers import LATEST_RELEASE, RELEASES, ROOT, column, error, python, weights
from reels import shot, write

from trainer import console
from trainer.settings.asked import parse_flags


def test_a_wheel_and_a_copied_script_train(flags, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site-packages"
    for folder in ("common", "trainer", "preparation", "recipes", "examples", "docs", "tools"):
        shutil.copytree(ROOT / folder, source / folder)
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
    built = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"cogtune"}

    def installed(*arguments):
        return python(*arguments, cwd=tmp_path, PYTHONPATH=str(site))

    assert {path.relative_to(site / "cogtune") for path in site.glob("cogtune/**/*.py")} == {
        path.relative_to(source) for path in source.rglob("*.py") if "build" not in path.parts
    }
    code = "from cogtune.common import ema"
    assert installed("-c", f"{code}; print(ema.ema_decay(0))").stdout == "0.999\n"
    version = next(tmp_path.glob("*.whl")).name.split("-")[1]
    assert installed("-m", "cogtune", "--version").stdout == f"cogtune {version}\n"
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    assert "--data_root" in installed("-m", "cogtune", "mine.py", "--help").stdout
    recipes_help = installed("-m", "cogtune", "recipe", "dpo", "--help").stdout
    assert "--dpo_beta" in recipes_help and "python -m cogtune recipe dpo" in recipes_help
    write(tmp_path / "footage/a.mp4", shot(0, 2, (32, 48)))
    printed = installed("-m", "cogtune", "prepare", "--data_root", "footage", "--caption_model", "none").stdout
    command = shlex.split(printed.splitlines()[-1])
    assert command[:4] == ["python", "-m", "cogtune", "lora"] and parse_flags(command[4:], False).id_token == "zxq"
    result = installed("-m", "cogtune", "fsdp", *flags(tmp_path / "full"))
    assert column(tmp_path / "full", "step") == [1, 2], result.stderr
    recorded = json.loads((tmp_path / "full/checkpoint-2/checkpoint.json").read_text())["versions"]
    assert (recorded["cogtune"], recorded["diffusers"]) == (version, diffusers.__version__)
    assert f"# cogtune {version}, python 3." in (tmp_path / "full/config.yaml").read_text()
    # Nothing but our own progress bars: no library has had its say.
    assert {line.partition(":")[0] for line in result.stderr.splitlines() if line.strip()} <= {
        "training",
        "encoding captions",
        "encoding clips",
    }

    (tmp_path / "empty").mkdir()
    refused = installed(
        "-m", "cogtune", "lora", "--config", "examples/lora-fast.yaml", *flags("out", "--data_root empty")
    )
    assert Path(re.search(r"\((\S+data.md)\)", refused.stderr)[1]).is_file()

    for release in [LATEST_RELEASE.name]:  # a released script, spelled for the package, resumes its stored run
        with zipfile.ZipFile(RELEASES / release / "stored.zip") as archive:
            archive.extractall(tmp_path / release)
        text = (RELEASES / release / "train_cogvideox_lora.py").read_text()
        (tmp_path / release / "old.py").write_text(
            text.replace("from common", "from cogtune.common")
            .replace("from trainer", "from cogtune.trainer")
            .replace("import trainer", "from cogtune import trainer")
        )
        expected, resume = (
            weights(tmp_path / release / "lora"),
            "--config lora/config.yaml --resume_from_checkpoint latest",
        )
        result = python("old.py", *resume.split(), cwd=tmp_path / release, PYTHONPATH=str(site))
        assert "resuming after 2" in result.stdout and result.returncode == 0, result.stderr
        assert "encoding" not in result.stderr
        assert error(weights(tmp_path / release / "lora"), expected) < 1e-4

    for path in source.glob("*.*"):
        if path.is_file() and path.name != "train_cogvideox_lora.py":
            path.unlink()
    result = python("train_cogvideox_lora.py", *flags(tmp_path / "lora"), cwd=source)
    assert column(tmp_path / "lora", "step") == [1, 2], result.stderr


OFFLINE_IMPORT = """
import socket, sys
socket.getaddrinfo = lambda *args, **kwargs: sys.exit("it tried the network")
import common, bitsandbytes
"""


def test_importing_bitsandbytes_neither_asks_the_hub_nor_prints():
    """It does both only on a CPU with AVX-512."""
    result = python("-c", "import os; os.environ.pop('LOCAL_KERNELS')" + OFFLINE_IMPORT, HF_HUB_OFFLINE="0")
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_installed_messages_name_commands_and_leave_a_users_files_alone(monkeypatch, capsys):
    monkeypatch.setattr(console, "_IS_INSTALLED", True)
    console.say("run prepare.py, python train_full_fsdp.py or recipes/inpaint.py, not my/sample.py or my-export.py")
    commands = "python -m cogtune prepare, python -m cogtune fsdp or python -m cogtune recipe inpaint"
    assert capsys.readouterr().out == f"run {commands}, not my/sample.py or my-export.py\n"
