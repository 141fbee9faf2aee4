"""Stand-ins for the modules that earlier releases had under `common`. The finder in its __init__.py asks for them."""

import importlib
from functools import cache
from types import ModuleType
from typing import Any

# Each of today's modules, with the modules of afbaf1e whose names it holds. The adapters come before the others.
_JOINED = {
    "compat.adapters": (
        "dataset.flaws dataset.probes formats.decoding formats.seeking formats.video model.lora startup.conflicts "
        "startup.retrying startup.start startup.training_model system.old_paths system.parallel "
    ),
    "console": "system.console system.process",
    "data.batches": "dataset.batches",
    "data.cache": "dataset.cache",
    "data.checks": "dataset.accounting dataset.doubts",
    "data.clips": "dataset.clips dataset.row_options",
    "data.encoding": "dataset.encoding dataset.extra_encoding",
    "data.extras": "dataset.extras",
    "data.fingerprint": "dataset.fingerprints",
    "data.frames": "dataset.buckets dataset.windows",
    "data.masks": "dataset.partners",
    "data.pairing": "dataset.pairing",
    "data.scan": "dataset.inspection dataset.partners dataset.probes dataset.sources",
    "decoding": "formats.decoding formats.video",
    "distributed": "system.parallel",
    "engine.attention": "engine.attention_kernel engine.timing",
    "engine.block": "engine.block_changes engine.blocks",
    "engine.counter": "engine.fake_model engine.memory_counter engine.repeated_blocks",
    "engine.ddp": "engine.accelerator engine.deepspeed_zero",
    "engine.fsdp": "engine.context_parallel engine.sharding",
    "engine.offload": "engine.copying engine.pinning engine.stash",
    "engine.precision": "engine.frozen_weights engine.low_matmul engine.precision",
    "engine.recompute": "engine.block_changes engine.recompute",
    "engine.trace": "engine.count_cache engine.memory_trace model.plain_step",
    "errors": "system.errors",
    "html": "formats.charts formats.html_page",
    "metrics": "formats.metrics_file",
    "model.cogvideox": "model.batch model.cogvideox model.conditions model.parts",
    "model.exports": "model.exports model.stacking",
    "model.loading": "model.loading model.text_encoder",
    "model.lora": "formats.lora_files formats.lora_reading model.lora",
    "model.sampling": "model.pipeline model.sample_inputs",
    "model.tiny": "model.architectures model.tiny",
    "run.build": "startup.summary startup.training_model",
    "settings.parser": "startup.flag_types",
    "run.advice": "startup.advice startup.dry_run startup.retrying",
    "run.data_report": "startup.data_report startup.data_verdict",
    "run.dataset": "startup.prepare_data",
    "run.folder": "loop.pruning startup.output_folder startup.resuming",
    "run.hub": "startup.hub startup.model_card",
    "run.listing": "startup.listings",
    "run.logs": "loop.metrics loop.report loop.trackers",
    "run.report": "loop.report",
    "run.planner": "startup.budget startup.ladder startup.planner startup.sample_plan",
    "run.sample_outputs": "formats.video_grid",
    "run.sample": "startup.sample_plan startup.sample_cells startup.sample_checks",
    "run.loop": "loop.guards",
    "run.saving": "loop.pruning loop.rescue loop.saving",
    "run.script": "startup.pairs startup.rehearsal startup.script",
    "run.start": "startup.run startup.start",
    "run.validation": "loop.losses loop.validation",
    "settings.checks": "startup.conflicts startup.notices startup.pairs",
    "settings.config_file": "startup.config_files",
    "settings.derived": "startup.derived",
    "settings.flags": "startup.flags",
    "settings.hardware": "startup.hardware startup.matmul_choice",
    "settings.other_trainers": "startup.other_trainers",
    "settings.read": "startup.command_line startup.settings",
    "text": "formats.stamps formats.textfiles",
    "video": "formats.seeking formats.video formats.video_grid",
    "weights": "formats.tensor_files formats.weights",
}
# Each module of fdba23b, with the modules of afbaf1e that it became.
_SPLIT = {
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
_RENAMED = {
    "CalledThrough": "TransformerProxy",
    "Counter": "MemoryCounter",
    "Doubt": "DataWarning",
    "Fault": "BadClip",
    "Feed": "EncodedDataset",
    "Footage": "ScannedDataset",
    "Framing": "FrameRules",
    "Lane": "CopyStream",
    "Layout": "ExportLayout",
    "OnHost": "PinnedTensor",
    "Partner": "PairedFile",
    "Piece": "TraceSegment",
    "Recipe": "EncodeConfig",
    "Scan": "VideoScan",
    "Slabs": "PinnedSlabs",
    "Source": "ScannedClip",
    "Stack": "AdapterStack",
    "Stash": "OffloadedActivations",
    "Step": "TraceableStep",
    "View": "Augmentation",
    "Watched": "TrackedDict",
    "Weight": "LazyTensor",
    "Zero": "ZeroEngine",
    "as_it_is_now": "snapshot_block",
    "clip_doubts": "clip_warnings",
    "counted": "remember_count",
    "current_lane": "current_copy_stream",
    "encoding_doubts": "encoding_warnings",
    "find_card_problem": "find_gpu_problem",
    "find_change": "find_block_edit",
    "forgiving_output": "ignore_broken_output",
    "from_leader": "from_rank_zero",
    "is_clutter": "is_ignored_file",
    "is_litter": "is_system_file",
    "joint_turns": "joint_rotary_table",
    "last_sound_step": "last_finite_step",
    "learns": "is_trainable",
    "missing_views": "missing_augmentations",
    "must_end": "forbid_retry",
    "never_fatal": "warn_on_error",
    "normal": "normalize_accents",
    "own_parts": "local_shards",
    "partner_folder": "is_in_paired_folder",
    "partner_of": "paired_file",
    "read_partner": "read_paired_file",
    "refuse_old_card": "refuse_old_gpu",
    "rehearsal": "traceable_step",
    "survey": "scan_clips",
    "token_doubts": "token_warnings",
    "total": "sum_over_ranks",
    "views": "augmentations",
    "wait_for_leader": "wait_for_rank_zero",
    "warn_of_doubts": "print_data_warnings",
    "with_partners": "with_paired_files",
}
_TRAINER = __name__.removesuffix(".compat.paths")


def old_module(package: str, path: str) -> ModuleType | None:
    """The stand-in for `package.path`, or None if no release had such a module."""
    paths = {old for olds in _JOINED.values() for old in olds.split()}
    if any(old.startswith(f"{path}.") for old in paths):
        folder = ModuleType(f"{package}.{path}")
        folder.__path__ = []
        return folder
    if path in paths or path in _SPLIT:
        return _stand_in(package, _SPLIT.get(path, path).split()[0])
    return None


@cache
def _stand_in(package: str, path: str) -> ModuleType:
    """One object serves both releases' paths. It has afbaf1e's name, which the fingerprints of scripts include."""
    parts = next((parts.split() for parts in _SPLIT.values() if parts.split()[0] == path), [path])
    homes = [home for home, olds in _JOINED.items() if set(parts) & set(olds.split())]

    @cache
    def find(name: str) -> tuple[ModuleType, str]:
        elsewhere = [] if name.startswith("_") else list(_JOINED)  # for a name that the old module only imported
        for module in map(_load, [] if name.startswith("__") else [*homes, *elsewhere]):
            for spelling in (_RENAMED.get(name, name), name):
                if spelling in vars(module):
                    return module, spelling
        raise AttributeError(f"module '{package}.{path}' has no attribute {name!r}")

    class StandIn(ModuleType):
        """It reads and writes today's modules, so that a script can still change a constant through it."""

        def __getattr__(self, name: str) -> Any:
            return getattr(*find(name))

        def __setattr__(self, name: str, value: Any) -> None:
            try:
                setattr(*find(name), value)
            except AttributeError:
                super().__setattr__(name, value)

        def __delattr__(self, name: str) -> None:
            delattr(*find(name))

    stand_in = StandIn(f"{package}.{path}")
    public = {name for home in homes for name in vars(_load(home)) if not name.startswith("_")}
    vars(stand_in)["__all__"] = sorted(public | {old for old, new in _RENAMED.items() if new in public})
    return stand_in


def _load(home: str) -> ModuleType:
    return importlib.import_module(f"{_TRAINER}.{home}")
