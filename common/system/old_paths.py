"""Keep the first release's import paths, such as `common.run`, alive as the same module objects."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each old module, and where it went. If it was split, the files after the first hold the rest of its names.
_MOVED = {
    "errors": "system.errors system.process",
    "parallel": "system.parallel system.console",
    "textfiles": "formats.textfiles",
    "video": "formats.video",
    "weights": "formats.weights",
    "lora_files": "formats.lora_files formats.lora_reading",
    "pages": "formats.html_page",
    "cogvideox": "model.cogvideox model.batch",
    "architectures": "model.architectures",
    "loading": "model.loading model.text_encoder",
    "lora": "model.lora",
    "tiny": "model.tiny",
    "sampling": "model.pipeline",
    "clips": "dataset.clips",
    "buckets": "dataset.buckets",
    "survey": "dataset.inspection",
    "cache": "dataset.cache",
    "encoding": "dataset.encoding",
    "batches": "dataset.batches",
    "blocks": "engine.blocks",
    "recompute": "engine.recompute",
    "attention": "engine.attention_kernel",
    "packing": "engine.frozen_weights",
    "tracing": "engine.memory_trace engine.memory_counter",
    "sharding": "engine.sharding",
    "context_parallel": "engine.context_parallel",
    "launch": "engine.accelerator",
    "zero": "engine.deepspeed_zero",
    "flags": "startup.flags startup.flag_types startup.command_line",
    "config": "startup.config_files",
    "settings": "startup.settings startup.derived",
    "data": "startup.prepare_data startup.data_verdict",
    "data_report": "startup.data_report",
    "planner": "startup.planner startup.budget startup.advice startup.dry_run",
    "outputs": "startup.output_folder startup.resuming",
    "hub": "startup.hub startup.model_card",
    "run": "startup.run startup.start startup.summary",
    "guards": "loop.guards",
    "saving": "loop.saving",
    "validation": "loop.validation",
    "metrics": "loop.metrics",
    "trackers": "loop.trackers",
    "report": "loop.report",
}


def keep_old_paths(package: str) -> None:
    sys.meta_path.append(_OldPaths(package))


class _OldPaths:
    """A finder and loader. It comes last, so it is asked only for modules that have no file."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, old = name.rpartition(".")
        if parent == self.package and old in _MOVED:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        places = _MOVED[placeholder.__name__.rpartition(".")[2]].split()
        module, *parts = (importlib.import_module(f"{self.package}.{place}") for place in places)
        for part in parts:
            for name, value in vars(part).items():
                if not name.startswith("_"):
                    vars(module).setdefault(name, value)
        sys.modules[placeholder.__name__] = module  # the import statement returns what it finds here
