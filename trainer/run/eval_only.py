"""--max_train_steps 0: print the eval numbers of --init_lora. Nothing is trained, and no file of a run is written."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace

from ..console import say
from ..data.extras import Extra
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
        footage = _eval_footage(args, base, script, extras)
        say(f"evaluating only, on {plural(len(footage.eval), 'clip')} {_which_clips(args, footage)}")
        with loaded_model(setup, script, footage, extras, footage.shapes) as (run, model):
            evaluate(run, step=0, model=model, params={}, ema=None, must_stop=lambda: False)


def _eval_footage(args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra]) -> Footage:
    """Return footage of the eval clips alone, so that no other clip is encoded."""
    if args.eval_data_root:  # then the training clips need not be here
        sources, faults = examine_clips(args, base, extras, held_out_clips(args, extras))
        footage = accept_data(args, Footage(sources, sources, faults, is_held_out=True), extras)
    else:
        footage = checked_data(args, base, script, extras, None)
    return replace(footage, train=footage.eval)


def _which_clips(args: Namespace, footage: Footage) -> str:
    if args.eval_data_root:
        return f"in {args.eval_data_root}"
    if footage.is_held_out:
        return "that --eval_share holds out"
    return "of the data; --eval_data_root takes them all"
