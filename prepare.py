"""Turn a folder of raw videos and photos into a table that training reads. No source file is ever changed.

    python prepare.py --data_root footage

It finds the shots, cuts them into windows, finds black bars, leaves out what is black, frozen or repeated, and writes a
caption for each window, all into footage/metadata.csv. Edit that as you like. Run again, it adds only new files and
new captions.
"""

import argparse
import importlib.util
from pathlib import Path

from preparation.advice import rules_for, target_for, training_command
from preparation.captioning import DEFAULT_MODEL, caption_rows
from preparation.record import TABLE, add_to_record, claim_folder, prepared_model, remember_model
from preparation.table import read_rows
from trainer.console import INSTALL_PREPARE, run_script, say, warn
from trainer.data.prepared import prepared_encoding
from trainer.errors import UserError, bullets, plural
from trainer.model.finding import open_base
from trainer.settings.parser import Parser
from trainer.settings.values import number, text_encoding


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--data_root", type=Path, required=True, metavar="DIR", help="the videos and photos, in any depth of folders")
    add("--pretrained_model_name_or_path", metavar="MODEL", help="the model that will be trained (as before, or 5b)")
    add("--seconds", type=number(float, 0.2), help="the longest window (the model's length)")
    add("--keep_whole", action="store_true", help="one row for each file, for clips that are cut already")
    add("--uncropped", action="store_true", help="keep whole pictures, in earlier rows too, to train upright")
    add("--cut_again", nargs="*", metavar="FILE", help="bring back the rows of these files, or of all that lost theirs")
    add(
        "--caption_model", default=DEFAULT_MODEL, metavar="NAME", help=f"a Hub name, a folder or none ({DEFAULT_MODEL})"
    )
    add("--caption_instruction", metavar="TEXT", help="what to ask that model, in place of the usual")
    add("--caption_encoding", type=text_encoding, metavar="NAME", help="of captions that are not Unicode, such as gbk")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    root = args.data_root
    caption_model = None if args.caption_model.lower() == "none" else args.caption_model
    if not importlib.util.find_spec("scenedetect"):
        raise UserError(f"prepare.py needs more packages than training does: {INSTALL_PREPARE}")
    if args.caption_instruction and caption_model is None:
        warn("--caption_instruction: no effect with --caption_model none")
    if args.seconds and args.keep_whole:
        raise UserError("--keep_whole cuts nothing, so it has no use for --seconds: drop one of them")
    from preparation.cutting import cut_new_files, undo_subject_crops  # only now, since it imports scenedetect

    # The model and the code page are as in the last run, unless the flags name others.
    model = args.pretrained_model_name_or_path
    if not model and root.is_dir():
        model = prepared_model(root)
        if model:
            say(f"preparing for {model}, as before. --pretrained_model_name_or_path names another")
    encoding = args.caption_encoding or prepared_encoding(root)

    base = open_base(model) if model else None
    target = target_for(base)._replace(is_cropped=not args.uncropped)
    rules = rules_for(base, args.keep_whole)
    seconds = args.seconds or target.seconds
    with claim_folder(root):
        try:
            faults = cut_new_files(root, seconds, encoding, rules, args.cut_again, target)
        finally:  # and not before, since a folder without a table starts a new record
            if model:
                remember_model(root, model)
            if encoding != prepared_encoding(root):
                add_to_record(root, [{"encoding": encoding}])
        if args.uncropped:
            undo_subject_crops(root, encoding)
        faults += caption_rows(root, caption_model, args.caption_instruction, encoding)
        rows = read_rows(root, encoding)
    if not rows:
        raise UserError(f"nothing in {root} can be trained on: {TABLE} has no rows{bullets(faults)}")
    if faults:
        warn(f"these were passed over, and will be tried again the next time:{bullets(faults, len(faults))}")

    say(f"\n{root / TABLE} has {plural(len(rows), 'row')}. Open it in a spreadsheet to fix captions and delete rows.")
    uncaptioned = [row for row in rows if not row["caption"]]
    if uncaptioned:
        say(f"Type captions in the rows that have none ({len(uncaptioned)}), or they train on your trigger word alone.")
    command = training_command(root, rows, model, base)
    say(f"To train, with your own trigger word in place of zxq:\n\n{command}")


if __name__ == "__main__":
    run_script(main)
