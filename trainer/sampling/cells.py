"""For sample.py: which weights each video takes, and how one model takes each set of weights in turn."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..data.cache import make_key
from ..errors import UserError, first_few, without_secrets
from ..library_types import Transformer
from ..model.adapter_files import has_lora_file
from ..model.cogvideox import Base, stock_name
from ..model.exports import find_extra_weights
from ..model.lora import initial_lora
from ..model.stacking import AdapterStack, find_stack, joint_adapter, joint_extras
from ..toolbox import checkpointing
from .request import SampleRequest


class Cell(NamedTuple):
    """A prompt with the weights to sample it with."""

    name: str  # its label in a comparison, and otherwise empty
    stack: AdapterStack
    strength: float  # of the whole stack
    prompt: str

    @property
    def description(self) -> str:
        return ", ".join(part for part in (self.name, self.prompt) if part)


Grid = list[list[Cell]]  # the rows of one mp4


def sample_grids(request: SampleRequest, downloads: Path) -> list[Grid]:
    """List a grid of one cell for each prompt, or with --compare one grid for all the prompts."""
    if request.is_comparison:
        if bool(request.compare) == bool(request.lora):
            raise UserError("name the adapters, checkpoints or runs to compare either after --compare or after --lora")
        return [_comparison_grid(request.compare or request.lora, request.lora_scales, request.prompts, downloads)]

    scales = request.lora_scales if request.lora else [1.0]
    stack = find_stack(request.lora, scales, downloads)
    cells = [Cell(name="", stack=stack, strength=1.0, prompt=prompt) for prompt in request.prompts]
    return [[[cell]] for cell in cells]


def _comparison_grid(sources: Sequence[str], scales: Sequence[float], texts: Sequence[str], downloads: Path) -> Grid:
    """Make a row for each prompt and strength, with a column for the base model and one for each adapter."""
    adapters = []
    for source in sources:
        adapters += _checkpoints_of(source)
    stacks = {}
    for name, adapter in zip(_short_names(adapters), adapters):
        stacks[name] = find_stack([adapter], [1.0], downloads)
    prompts = []
    for text in texts:
        prompts += [part.strip() for part in text.split(":::")]  # --validation_prompt's default separator

    no_adapter = AdapterStack(adapters=(), extras=(), header={})
    rows = []
    for prompt in prompts:
        base_cell = Cell("no adapter", no_adapter, 1.0, prompt)
        for scale in scales:
            adapter_cells = [Cell(f"{name} at {scale:g}", stack, scale, prompt) for name, stack in stacks.items()]
            rows.append([base_cell, *adapter_cells])
    return rows


def _checkpoints_of(source: str) -> list[str]:
    """Expand a run's folder to all of its checkpoints. Any other source stands for itself."""
    path = Path(source).expanduser()
    checkpoints = [str(folder) for folder in checkpointing.list_checkpoints(path) if has_lora_file(folder)]
    if checkpoints:
        return checkpoints
    return [str(path) if path.exists() else source]


def _short_names(sources: list[str]) -> list[str]:
    """Name each source by the fewest last parts of its path that tell all the sources apart."""
    distinct_count = len(set(sources))
    full_names = [without_secrets(source) for source in sources]
    if len(set(full_names)) < distinct_count:  # URLs that differ only in what is hidden
        full_names = [f"{name} ({number})" for number, name in enumerate(full_names, 1)]
    paths = [Path(name).parts for name in full_names]
    longest = max(len(parts) for parts in paths)
    for length in range(1, longest):
        names = ["/".join(parts[-length:]) for parts in paths]
        if len(set(names)) == distinct_count:
            return names
    return full_names


def cells_of(grids: Sequence[Grid]) -> list[Cell]:
    """List the grids' cells row by row, each once. The base model's cell is in the row of every strength."""
    cells = []
    for grid in grids:
        for row in grid:
            cells += row
    return list(dict.fromkeys(cells))


def extras_beside(tuned: Path | None) -> list[Path]:
    """List the file of extra weights that belongs to a fine-tuned transformer, if there is one."""
    file = find_extra_weights(tuned) if tuned else None
    return [file] if file else []


def covering_adapter(base: Base, cells: Sequence[Cell]) -> checkpointing.Adapter:
    """Make an adapter with every layer and the highest rank that any cell needs, so that one model serves them all."""
    covering: checkpointing.Adapter = {}
    ranks: dict[str, int] = {}
    for stack in dict.fromkeys(cell.stack for cell in cells):
        for module, (down, up) in joint_adapter(base, stack).items():
            if module not in covering or len(down) > ranks[module]:
                covering[module] = (down, up)
                ranks[module] = len(down)
    return covering


@cache
def stack_digest(base: Base, stack: AdapterStack) -> str:
    """Hash what a stack does to the model, whichever files and formats the stack comes in."""
    tensors = joint_extras(stack)
    for module, (down, up) in joint_adapter(base, stack).items():
        tensors[f"{module}.down"] = down
        tensors[f"{module}.up"] = up
    return make_key(sorted(tensors), checkpointing.tensors_checksum(tensors))


@contextmanager
def cell_applied(base: Base, model: Transformer, cell: Cell, swaps_extras: bool) -> Iterator[None]:
    """Give the model a cell's weights inside the block. Layers that the cell's adapter does not cover get zeros.

    The next cell overwrites the whole adapter, so only the extra weights have to be put back.
    """
    adapter = joint_adapter(base, cell.stack, cell.strength)
    lora_weights = initial_lora(checkpointing.named_trainable(model), seed=0, start=adapter)
    model.load_state_dict(lora_weights, strict=False)

    extras = joint_extras(cell.stack) if swaps_extras else {}
    params = {stock_name(name): p for name, p in model.named_parameters() if stock_name(name) in extras}
    packed = [name for name in extras if name.startswith("transformer_blocks.") and name not in params]
    if packed:
        raise UserError(f"--compare cannot change {first_few(packed)} in blocks that are quantised or in CPU RAM")
    originals = {name: p.data for name, p in params.items()}
    for name, p in params.items():
        p.data = extras[name].to(p)
    yield
    for name, p in params.items():
        p.data = originals[name]
