"""What sample.py makes: one video, or with --compare a grid of them."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpointing import list_checkpoints, named_trainable
from ..formats.lora_files import Adapter, has_lora_file
from ..model.cogvideox import Base
from ..model.lora import initial_lora
from ..model.parts import stock_name
from ..model.stacking import Stack, find_stack, joint_adapter, joint_extras
from ..system.errors import UserError, first_few


class Cell(NamedTuple):
    name: str
    stack: Stack
    strength: float  # of the whole stack
    prompt: str


def sample_cells(args: Namespace, downloads: Path) -> list[list[Cell]]:
    """A comparison has a row for each prompt and strength, and a column for the base and for each adapter."""
    if args.compare is None:
        if len(args.prompts) > 1:
            raise UserError("--prompt takes one text, so put quotes around it. With --compare it takes several")
        scales = args.lora_scales if args.loras else [1.0]
        return [[Cell("", find_stack(args.loras, scales, downloads), 1.0, args.prompt)]]
    if bool(args.compare) == bool(args.loras):
        raise UserError("name the adapters, checkpoints or runs to compare either after --compare or after --lora")
    sources = [found for source in args.compare or args.loras for found in _checkpoints_of(source)]
    stacks = {name: find_stack([source], [1.0], downloads) for name, source in zip(_short_names(sources), sources)}
    rows, nothing = [], Stack((), (), {})
    for prompt in (part.strip() for text in args.prompts for part in text.split(":::")):
        plain = Cell("no adapter", nothing, 1.0, prompt)
        for scale in args.lora_scales:
            rows.append(
                [plain, *(Cell(f"{name} at {scale:g}", stack, scale, prompt) for name, stack in stacks.items())]
            )
    return rows


def _checkpoints_of(source: str) -> list[str]:
    """A run's folder stands for all of its checkpoints."""
    path = Path(source).expanduser()
    found = [str(checkpoint) for checkpoint in list_checkpoints(path) if has_lora_file(checkpoint)]
    return found or [str(path) if path.exists() else source]


def _short_names(sources: list[str]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    paths = [Path(source).parts for source in sources]
    for length in range(1, max(map(len, paths))):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == len(set(sources)):
            return names
    return sources


def covering_adapter(base: Base, cells: list[Cell]) -> Adapter:
    """One with every layer and the highest rank that any of the cells needs."""
    covering: Adapter = {}
    for stack in dict.fromkeys(cell.stack for cell in cells):
        for module, pair in joint_adapter(base, stack).items():
            covering[module] = max(covering.get(module, pair), pair, key=lambda found: len(found[0]))
    return covering


@contextmanager
def cell_applied(base: Base, model: Any, cell: Cell, swaps_extras: bool) -> Iterator[None]:
    """The model with this cell's weights. Layers that its adapter does not cover get none."""
    adapter = joint_adapter(base, cell.stack, cell.strength)
    model.load_state_dict(initial_lora(named_trainable(model), seed=0, start=adapter), strict=False)
    extras = joint_extras(cell.stack) if swaps_extras else {}
    params = {stock_name(name): p for name, p in model.named_parameters() if stock_name(name) in extras}
    if packed := [name for name in extras if name.startswith("transformer_blocks.") and name not in params]:
        raise UserError(f"--compare cannot change {first_few(packed)} in blocks that are quantised or on the host")
    before = {name: p.data for name, p in params.items()}
    for name, p in params.items():
        p.data = extras[name].to(p)
    yield
    for name, p in params.items():
        p.data = before[name]
