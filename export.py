"""Write loadable weights from a checkpoint of either training script. One process; no GPU and no data.

python export.py --checkpoint cogvideox-full/checkpoint-500 --output_dir exported
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from common.formats.lora_files import LORA_FILES
from common.model.exports import Weight, check_base, checkpoint_weights, recorded_layout, write_exports
from common.model.loading import fetch_weights, open_base
from common.startup.derived import DTYPES, export_notes
from common.startup.flag_types import Parser
from common.startup.resuming import export_settings, verified_info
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
    return {name: weight.read for name, weight in checkpoint_weights(checkpoint, sharded, part).items()}


def export_transformer(folder: Path, readers: Readers, args: argparse.Namespace, run: argparse.Namespace) -> None:
    weights = {name: Weight(read().shape, read) for name, read in readers.items()}
    _export(folder, weights, {"settings": vars(run)}, args)


def _export(folder: Path, weights: dict[str, Weight], info: dict[str, Any], args: argparse.Namespace) -> None:
    run, base = export_settings(info["settings"], args.checkpoint), None
    shapes = {name: weight.shape for name, weight in weights.items()}
    is_whole = info["layout"]["config"] if "layout" in info else not run.rank
    if is_whole:  # what did not train comes from the base
        name = args.pretrained_model_name_or_path or run.pretrained_model_name_or_path
        base = open_base(name, run.revision, run.variant, cache_dir=run.cache_dir)
        fetch_weights(base, name, cache_dir=run.cache_dir)
    layout = recorded_layout(info | {"settings": vars(run)}, base.transformer if base else None, shapes)
    if base and layout.config:
        check_base(base, layout.config, shapes, info.get("changed_frozen", []))
    if args.lora_formats and not layout.adapter:
        raise UserError(f"{args.checkpoint} holds no adapter: --lora_formats does not apply")
    formats, dtype = args.lora_formats or run.lora_formats, DTYPES.get(args.save_dtype or run.save_dtype)
    write_exports(folder, weights, layout, base, formats, dtype, export_notes(run))


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    if args.output_dir.exists() and any(args.output_dir.iterdir()):
        raise UserError(f"{args.output_dir} is not empty: choose another --output_dir")
    with user_input():
        info = verified_info(args.checkpoint)
        _export(args.output_dir, checkpoint_weights(args.checkpoint, info["sharded"], "weights"), info, args)
        if info["ema"]:
            _export(args.output_dir / "ema", checkpoint_weights(args.checkpoint, info["sharded"], "ema"), info, args)
    print(f"weights after step {info['step']} are in {args.output_dir}")


if __name__ == "__main__":
    run_script(main)
