"""What `ls common` shows, and what each part may import."""

import ast
import graphlib
import importlib
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, python

import trainer

TOOLBOX = ["checkpointing", "device", "ema", "optimizers", "rope", "samplers", "schedules"]
FOLDERS = ["files", "model", "data", "engine", "plan", "settings", "sampling", "reports", "run"]


def imported(path):
    """The modules that a file imports, by their full names."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and path.name != "toolbox.py":
            yield importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def ours(path):
    return {name for name in imported(path) if name.partition(".")[0] in ("common", "trainer")}


def test_common_holds_the_toolbox_alone():
    assert sorted(path.stem for path in (ROOT / "common").glob("[!_]*")) == TOOLBOX


@pytest.mark.parametrize("name", TOOLBOX)
def test_a_toolbox_file_imports_nothing_of_ours(name):
    assert not ours(ROOT / f"common/{name}.py")


@pytest.mark.parametrize("folder", ["", *FOLDERS])
def test_a_folder_imports_only_the_folders_before_it(folder):
    later = FOLDERS[FOLDERS.index(folder) + 1 :] if folder else FOLDERS
    for path in (ROOT / "trainer" / folder).glob("[!_]*.py"):
        assert not [name for name in ours(path) if name.startswith(("common", *(f"trainer.{f}." for f in later)))], path


def test_no_files_import_each_other_in_a_circle():
    paths = [path for folder in ("trainer", "preparation") for path in (ROOT / folder).rglob("[!_]*.py")]
    graph = {".".join(path.relative_to(ROOT).with_suffix("").parts): set(imported(path)) for path in paths}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(paths)


@pytest.mark.parametrize("path", [*ROOT.glob("train_*.py"), *ROOT.glob("recipes/[!_]*.py")], ids=lambda path: path.stem)
def test_scripts_and_recipes_use_public_names_only(path):
    assert ours(path) <= {"common", "trainer", *(f"common.{name}" for name in TOOLBOX)}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "trainer":
            assert {alias.name for alias in node.names} <= set(trainer.__all__)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "trainer":
            assert node.attr in trainer.__all__


def test_importing_a_script_prints_nothing_and_leaves_diffusers_until_its_logs_are_quiet():
    recipes = ", ".join(f"recipes.{path.stem}" for path in ROOT.glob("recipes/[!_]*.py"))
    code = f"import sys, train_cogvideox_lora, train_full_fsdp, {recipes}; assert 'diffusers' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/reference.md").read_text()
    assert not [name for name in trainer.__all__ if not re.search(rf"`{name}[`(]", text)]


def test_a_missing_file_of_a_copied_toolbox_gives_pythons_own_error(tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    assert "No module named 'common.nothing'" in python("-c", "import common.nothing", cwd=tmp_path).stderr
