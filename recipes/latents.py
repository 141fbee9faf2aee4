"""Train from latents that are encoded already: a Hugging Face data set in Parquet or Arrow files.

    python -m recipes.latents --pretrained_model_name_or_path zai-org/CogVideoX-5b --dataset_name latents

--dataset_name is a folder, one file, or a name on the Hub. Where there is a train split, only that is used.
A row has `latents` (frames, 16, height / 8, width / 8), as the VAE gives them, and either `text`, which is T5's
output, or a `caption`. Any other column of arrays becomes an extra. This recipe needs `pip install pyarrow`.

Rows are read where they lie, when they are drawn. In Parquet that decodes a row's group up to it, so keep the groups
small, or use the Arrow files of `save_to_disk`.
"""

import itertools
import re
from argparse import Namespace
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import train_cogvideox_lora
from trainer import Script, UserError, run_script

Part = tuple[int, Callable[[int], Any]]  # a count of rows, and a function that gives one as a table


def add_flags(flag: Callable[..., None]) -> None:
    flag("dataset_name", str, None, "the latents, in place of clips: Parquet or Arrow files, or a name on the Hub")


def find_files(args: Namespace) -> list[Path]:
    name = args.dataset_name or args.instance_data_root or args.dataset_file
    if not name:
        raise UserError("this recipe needs its Parquet or Arrow files, as --dataset_name")
    root = Path(name)
    if not root.exists():
        from huggingface_hub import snapshot_download

        try:
            root = Path(snapshot_download(name, repo_type="dataset", cache_dir=args.cache_dir, token=args.hub_token))
        except (OSError, ValueError) as error:
            raise UserError(f"there is no file or folder {name}, and the Hub gave no data set of that name") from error
    root /= args.dataset_config_name or ""
    found = [root] if root.is_file() else sorted([*root.rglob("[!.]*.parquet"), *root.rglob("[!.]*.arrow")])
    found = [path for path in found if not path.name.startswith("cache-")]  # what `map` has left beside the data
    training = [path for path in found if re.search(r"(^|[-_/])train[-_./]", path.relative_to(root).as_posix())]
    if not found:
        raise UserError(f"{root} holds no .parquet or .arrow files")
    return training or found


def open_parts(path: Path) -> list[Part]:
    """Read only where a file's rows lie."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def from_group(group: int, index: int) -> Any:
        with pq.ParquetFile(path, metadata=layout, buffer_size=2**20, pre_buffer=False) as file:
            return next(itertools.islice(file.iter_batches(16, [group]), index // 16, None)).slice(index % 16, 1)

    if path.suffix == ".parquet":
        layout = pq.read_metadata(path)
        return [(layout.row_group(i).num_rows, partial(from_group, i)) for i in range(layout.num_row_groups)]
    mapped = pa.memory_map(str(path))
    table = (pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream)(mapped).read_all()
    return [(len(table), partial(table.slice, length=1))]


def as_value(column: Any) -> Any:
    """Turn a column of one row into an array if it holds nested lists of numbers, and otherwise into plain Python."""
    import pyarrow as pa
    import pyarrow.compute as pc

    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = getattr(column, "storage", column)
    shape: list[int] = []
    while hasattr(values, "value_lengths") and len(lengths := pc.unique(pc.list_value_length(values))) == 1:
        values, shape = values.flatten(), [*shape, lengths[0].as_py()]
    is_array = shape and None not in shape and pa.types.is_primitive(values.type)
    if not is_array:
        return getattr(column, "storage", column)[0].as_py()
    if isinstance(column.type, pa.FixedShapeTensorType):
        shape = column.type.shape
    return values.to_numpy(zero_copy_only=False).reshape(shape)


class Table(Sequence[dict[str, Any]]):
    """The rows of all the parts, one after another."""

    def __init__(self, parts: list[Part]) -> None:
        self.readers = [read for _, read in parts]
        self.starts = list(itertools.accumulate((count for count, _ in parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: Any) -> Any:
        part = bisect_right(self.starts, index) - 1
        row = self.readers[part](index - self.starts[part])
        if "latents" not in row.column_names:
            raise UserError(f"the data set has no column named latents, only {', '.join(row.column_names)}")
        return {name: as_value(row[name]) for name in row.column_names}


def dataset(args: Namespace) -> Table:
    parts = []
    for path in find_files(args):
        try:
            parts += open_parts(path)
        except ImportError as error:
            raise UserError("this recipe needs one more package: pip install pyarrow") from error
        except (OSError, ValueError) as error:
            raise UserError(f"{path} is not a whole Parquet or Arrow file ({error})") from error
    return Table(parts)


def main(argv: list[str] | None = None) -> None:
    script = Script(train_cogvideox_lora.make_model, train_cogvideox_lora.step_loss, add_flags, dataset=dataset)
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
