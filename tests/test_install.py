"""Outside the checkout: installed from a wheel, and as a script copied with common/."""

import shutil
import zipfile

from helpers import ROOT, column, python


def test_a_wheel_and_a_copied_script_train(flags, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "common", source / "common")
    for path in [*ROOT.glob("*.py"), *(ROOT / name for name in ("pyproject.toml", "requirements.txt", "README.md"))]:
        shutil.copy(path, source)
    built = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"cogtune"}

    def installed(*arguments):
        return python(*arguments, cwd=tmp_path, PYTHONPATH=str(site))

    assert installed("-c", "from cogtune.common import ema; print(ema.ema_decay(0))").stdout == "0.999\n"
    result = installed("-m", "cogtune", "fsdp", *flags(tmp_path / "full"))
    assert column(tmp_path / "full", "step") == [1, 2], result.stderr
    # Nothing but our own progress bars: no library has had its say.
    assert {line.partition(":")[0] for line in result.stderr.splitlines() if line.strip()} <= {
        "training",
        "encoding captions",
        "encoding clips",
    }

    for path in source.glob("*.*"):
        if path.is_file() and path.name != "train_cogvideox_lora.py":
            path.unlink()
    result = python("train_cogvideox_lora.py", *flags(tmp_path / "lora"), cwd=source)
    assert column(tmp_path / "lora", "step") == [1, 2], result.stderr


def test_the_manuals_worked_change_applies_and_trains(flags, train, tmp_path):
    diff = (ROOT / "docs/hacking.md").read_text().partition("```diff\n")[2].partition("```")[0].splitlines(True)
    old, new = ("".join(line[1:] for line in diff if line[0] == sign) for sign in "-+")
    script = {"__name__": "min_snr"}
    exec((ROOT / "train_cogvideox_lora.py").read_text().replace(old, new), script)
    script["main"](flags(tmp_path / "changed", "--rank 4"))
    assert 0 < column(tmp_path / "changed", "loss")[0] < column(train(), "loss")[0]  # no weight is above 5 / 6
