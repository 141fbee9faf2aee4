"""Train from latents that are encoded already: a Hugging Face data set in Parquet or Arrow files.

    python -m recipes.latents --pretrained_model_name_or_path zai-org/CogVideoX-5b --dataset_name latents

--dataset_name is a folder, one file, or a name on the Hub. Where there is a train split, only that is used.
A row has `latents` (frames, 16, height / 8, width / 8), as the VAE gives them, and either `text`, which is T5's
output, or a caption. Any other column of arrays becomes an extra. This recipe needs `pip install datasets`.

The files of `save_to_disk` are read where they lie. `datasets` first copies any others into its cache.
"""

import importlib.util
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import train_cogvideox_lora
from trainer import Script, UserError, run_script

if TYPE_CHECKING:  # both packages are optional
    import datasets
    import pyarrow as pa


def add_flags(flag: Callable[..., None]) -> None:
    flag("dataset_name", str, None, "the latents, in place of clips: Parquet or Arrow files, or a name on the Hub")


def load_splits(name: str, args: Namespace) -> dict[str, "datasets.Dataset"]:
    """Load the splits of a file, a folder or a name on the Hub."""
    import datasets

    path = Path(name)
    folder = path / (args.dataset_config_name or "")
    if (folder / "dataset_dict.json").is_file():  # from save_to_disk, with several splits
        return datasets.load_from_disk(folder)
    if (folder / "state.json").is_file():  # from save_to_disk, with one split
        return {"train": datasets.load_from_disk(folder)}
    if path.is_file():
        kind = "arrow" if path.suffix == ".arrow" else "parquet"
        return datasets.load_dataset(kind, data_files=str(path), cache_dir=args.cache_dir)
    if path.is_dir() and folder.is_dir():
        return datasets.load_dataset(str(folder.resolve()), cache_dir=args.cache_dir)
    return datasets.load_dataset(name, args.dataset_config_name, cache_dir=args.cache_dir, token=args.hub_token)


def as_value(column: "pa.Array | pa.ChunkedArray") -> Any:
    """Turn a column of one row into an array if it holds nested lists of numbers, and otherwise into plain Python."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    storage = getattr(column, "storage", column)  # an extension type, such as a tensor, wraps plain lists

    # Flatten one level of lists at a time. Each level whose lists are equally long is an axis.
    values = storage
    shape: list[int] = []
    while hasattr(values, "value_lengths"):
        lengths = pc.unique(pc.list_value_length(values))
        if len(lengths) != 1:
            break
        shape.append(lengths[0].as_py())
        values = values.flatten()

    is_array = shape and None not in shape and pa.types.is_primitive(values.type)
    if not is_array:
        return storage[0].as_py()
    if isinstance(column.type, pa.FixedShapeTensorType):
        shape = column.type.shape
    return values.to_numpy(zero_copy_only=False).reshape(shape)


class Table(Sequence[dict[str, Any]]):
    """A split whose rows hold NumPy arrays. The formats of `datasets` would go through Python lists."""

    def __init__(self, split: "datasets.Dataset") -> None:
        self.split = split.with_format("arrow")
        self.column_names = split.column_names

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):  # a whole column
            return self.split.with_format(None)[index]
        row = self.split[index]
        return {name: as_value(row[name]) for name in self.column_names}


def dataset(args: Namespace) -> Table:
    """Return the rows to train on."""
    name = args.dataset_name or args.instance_data_root or args.dataset_file
    if not name:
        raise UserError("this recipe needs its Parquet or Arrow files, as --dataset_name")
    if not importlib.util.find_spec("datasets"):
        raise UserError("this recipe needs one more package: pip install datasets")
    try:
        splits = load_splits(name, args)
    except Exception as error:  # each format and each failure of the Hub has a class of its own
        raise UserError(f"{name} is not a whole data set in Parquet or Arrow ({error.__cause__ or error})") from error
    if "train" not in splits and len(splits) > 1:
        raise UserError(f"{name} has no train split, only {', '.join(splits)}: name the file or folder of one")
    split = splits["train"] if "train" in splits else next(iter(splits.values()))
    if "latents" not in split.column_names:
        raise UserError(f"{name} has no column named latents, only {', '.join(split.column_names)}")
    return Table(split)


def main(argv: list[str] | None = None) -> None:
    script = Script(
        train_cogvideox_lora.make_model, train_cogvideox_lora.step_loss, add_flags=add_flags, dataset=dataset
    )
    train_cogvideox_lora.main(argv, script)


if __name__ == "__main__":
    run_script(main)
