"""What `ls common` shows, what each folder may import, and the paths from before the folders."""

import ast
import importlib
import re

import pytest
from helpers import ROOT

TOOLBOX = ["checkpointing", "device", "ema", "optimizers", "rope", "samplers", "schedules"]
FOLDERS = ["system", "formats", "model", "dataset", "engine", "startup", "loop"]


def imports(path):
    return [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]


def test_common_holds_the_toolbox_and_the_folders():
    assert sorted(path.stem for path in (ROOT / "common").glob("[!_]*")) == sorted(TOOLBOX + FOLDERS)


def test_each_folder_imports_only_the_toolbox_and_the_folders_before_it():
    for name in TOOLBOX:
        assert not [node for node in imports(ROOT / f"common/{name}.py") if node.level or "common" in node.module]
    for index, folder in enumerate(FOLDERS):
        for path in (ROOT / "common" / folder).glob("*.py"):
            reached = {node.module.partition(".")[0] for node in imports(path) if node.level == 2}
            assert reached <= {*TOOLBOX, *FOLDERS[:index]}, path
            assert not [node for node in imports(path) if not node.level and node.module.startswith("common")], path


def test_recipes_use_public_names_only():
    for path in (ROOT / "recipes").glob("[!_]*.py"):
        assert not re.findall(r"[. ]_[a-z]\w*", path.read_text()), path
        assert len(path.read_text().splitlines()) <= 125


def test_an_old_path_is_the_same_module():
    from common import packing, parallel
    from common.engine import frozen_weights
    from common.system import console

    assert packing is frozen_weights and parallel.say is console.say
    assert frozen_weights.__name__ == frozen_weights.__spec__.name == "common.engine.frozen_weights"
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("common.nothing")
