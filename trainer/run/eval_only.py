"""--max_train_steps 0: print the eval numbers of --init_lora. Nothing is trained, and no file of a run is written."""

from argparse import Namespace
from dataclasses import replace

from ..console import say
from ..data.footage import Footage
from ..errors import plural
from ..model.cogvideox import Base
from ..settings.asked import with_changes
from .dataset import examine_clips
from .findings import accept_data
from .listing import held_out_clips
from .loaded import as_validation_saw_it, loaded_model
from .script import Script
from .start import check_script, checked_data, connected, make_setup
from .validation import evaluate


def eval_only(args: Namespace, base: Base, script: Script) -> None:
    """Measure the eval loss on the clips that a run with these flags would take for it."""
    args, _ = as_validation_saw_it(args)
    args = with_changes(args, eval_steps=1, validation_prompt=None, class_data_dir=None)
    extras = check_script(args, base, script)
    with connected(args) as device:
        setup = make_setup(args, base, device, extras)
        if args.eval_data_root:  # then the training clips need not be here
            sources, faults = examine_clips(args, base, extras, held_out_clips(args, extras))
            footage = accept_data(args, Footage(sources, sources, faults, is_held_out=True), extras)
        else:
            footage = checked_data(args, base, script, extras, None)
        which = "that --eval_share holds out" if footage.is_held_out else "of the data; --eval_data_root takes them all"
        which = f"in {args.eval_data_root}" if args.eval_data_root else which
        say(f"evaluating only, on {plural(len(footage.eval), 'clip')} {which}")
        footage = replace(footage, train=footage.eval)
        with loaded_model(setup, script, footage, extras, footage.shapes) as (run, model):
            evaluate(run, 0, model, {}, None, must_stop=lambda: False)
