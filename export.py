"""Write loadable weights from a checkpoint of either training script. One process; no GPU and no data.

python export.py --checkpoint cogvideox-full/checkpoint-500 --output_dir exported
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from common.checkpointing import atomic_folder, read_checkpoint_info, read_plain_state, shard_reader
from common.formats.lora_files import LORA_FILES, write_adapter
from common.formats.weights import stored_dtype, weight_readers, write_weights
from common.model.loading import empty_transformer, fetch_weights, open_base
from common.model.lora import adapter_from
from common.startup.derived import DTYPES, export_notes
from common.startup.flag_types import Parser
from common.system.errors import UserError, user_input
from common.system.process import run_script

Readers = dict[str, Callable[[], Tensor]]


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--checkpoint", type=Path, required=True, help="a checkpoint-N folder")
    add("--output_dir", type=Path, required=True, help="a new or empty folder; the EMA goes to its ema/")
    add("--lora_formats", nargs="+", choices=tuple(LORA_FILES), help="of an adapter (the run's)")
    add("--save_dtype", choices=("fp32", "bf16", "fp16"), help="(the run's)")
    add("--pretrained_model_name_or_path", metavar="MODEL", help="the base of a full fine-tune, if it has moved")
    return parser.parse_args(argv)


def tensor_readers(checkpoint: Path, sharded: bool, part: str) -> Readers:
    """By name, a function that reads one whole tensor of the checkpoint's `weights` or `ema`."""
    if not sharded:
        return {name: tensor.detach for name, tensor in read_plain_state(checkpoint)[part].items()}
    import torch.distributed.checkpoint as dcp

    def reader(key: str, size: torch.Size) -> Callable[[], Tensor]:
        def read() -> Tensor:
            state = {key: torch.empty(size)}
            with warnings.catch_warnings(action="ignore"):  # that there is no process group
                dcp.load(state, storage_reader=shard_reader(checkpoint), no_dist=True)
            return state[key]

        return read

    entries = shard_reader(checkpoint).read_metadata().state_dict_metadata.items()
    return {key.removeprefix(f"{part}."): reader(key, e.size) for key, e in entries if key.startswith(f"{part}.")}


def export_transformer(folder: Path, readers: Readers, args: argparse.Namespace, run: argparse.Namespace) -> None:
    name = args.pretrained_model_name_or_path or run.pretrained_model_name_or_path
    base = open_base(name, run.revision, run.variant, cache_dir=run.cache_dir)
    fetch_weights(base, name, cache_dir=run.cache_dir)
    shapes = {name: tensor.shape for name, tensor in empty_transformer(base).state_dict().items()}
    if readers.keys() - shapes.keys():
        raise UserError(f"{name} is not the base model of {args.checkpoint}")
    stored = weight_readers(base.folder / "transformer", base.variant)  # for buffers, which do not train
    chosen = args.save_dtype or run.save_dtype
    dtype = DTYPES[chosen] if chosen else stored_dtype(base.folder / "transformer", base.variant)

    def fetch(name: str) -> Tensor:
        return readers[name]() if name in readers else stored[name](...)

    with atomic_folder(folder / "transformer") as partial:
        write_weights(partial, shapes, fetch, base.transformer, dtype, export_notes(run))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.output_dir.exists() and any(args.output_dir.iterdir()):
        raise UserError(f"{args.output_dir} is not empty: choose another --output_dir")
    with user_input():
        info = read_checkpoint_info(args.checkpoint)
        run = argparse.Namespace(**info["settings"])
        parts = {args.output_dir: "weights"} | ({args.output_dir / "ema": "ema"} if info["ema"] else {})
        found = {folder: tensor_readers(args.checkpoint, info["sharded"], part) for folder, part in parts.items()}
    if args.lora_formats and not run.rank:
        raise UserError(f"{args.checkpoint} is a full fine-tune: --lora_formats does not apply")
    for folder, readers in found.items():
        if run.rank:
            adapter = adapter_from({name: read() for name, read in readers.items()}, run.lora_alpha / run.rank)
            dtype = DTYPES[args.save_dtype or run.save_dtype or "fp32"]
            write_adapter(folder, adapter, args.lora_formats or run.lora_formats, dtype, export_notes(run))
        else:
            export_transformer(folder, readers, args, run)
    print(f"weights after step {info['step']} are in {args.output_dir}")


if __name__ == "__main__":
    run_script(main)
