"""--max_train_steps 0: print the eval numbers of --init_lora. Nothing is trained, and no file of a run is changed."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..console import say
from ..data.cache import make_key
from ..data.extras import Extra
from ..data.footage import Footage
from ..distributed import from_rank_zero
from ..errors import plural, without_url_secrets
from ..files.run_files import SAMPLES, move_aside
from ..files.scores_file import add_scores, read_scores
from ..model.cogvideox import Base
from ..sampling.sampler import short_name
from ..settings.asked import with_changes
from ..settings.derived import SAMPLER_FLAGS, as_the_run_uses_it
from .dataset import examine_clips, open_eval_rows
from .findings import accept_data
from .listing import held_out_clips
from .loaded import as_validation_saw_it, loaded_model
from .run import Run
from .script import Script
from .start import check_script, checked_data, connected, make_setup
from .validation import Evaluation, run_eval


def eval_only(args: Namespace, base: Base, script: Script) -> None:
    """Measure the eval loss and the script's scores, on the clips that a run with these flags would take for them."""
    args, _ = as_validation_saw_it(args)
    args = with_changes(args, eval_steps=1, validation_prompt=None, class_data_dir=None)
    base = as_the_run_uses_it(base, args)
    extras = check_script(args, base, script)
    if args.scores_file:
        read_scores(Path(args.scores_file))  # so that a wrong file is refused before the work
    weights = without_url_secrets(args.init_lora) if args.init_lora else "base"
    video_name = f"eval-{short_name(' '.join(Path(weights).parts[-2:]))}-{make_key(weights)[:6]}"

    with connected(args) as device:
        setup = make_setup(args, base, device, extras)
        footage = _eval_footage(args, base, script, extras)
        say(f"evaluating only, on {plural(len(footage.eval), 'clip')} {_which_clips(args, script, footage)}")
        with loaded_model(setup, script, footage, extras, footage.shapes) as (run, model):
            earlier_videos = sorted((run.folder / SAMPLES).glob(f"{video_name}-*.mp4"))
            from_rank_zero(lambda: move_aside(run.folder, earlier_videos))
            result = run_eval(run, model, params={}, ema=None, step=0, video_name=video_name, must_stop=lambda: False)
        assert result
        if result.videos:
            say(f"wrote {plural(len(result.videos), 'video')} to {run.folder / SAMPLES}")
        if args.scores_file:
            from_rank_zero(lambda: add_scores(Path(args.scores_file), _score_rows(run, weights, result)))
            say(f"added {plural(len(result.by_clip), 'row')} for {weights} to {args.scores_file}")


def _score_rows(run: Run, weights: str, result: Evaluation) -> list[dict[str, float | str]]:
    """Return a row for each clip: its own numbers, and then the whole set's and the settings, which all rows repeat."""
    args = run.args
    settings = {"data": without_url_secrets(args.eval_data_root or args.instance_data_root or args.dataset_name or "")}
    if run.script.score:
        settings["sampling"] = " ".join(f"{name}={getattr(args, name)}" for name in SAMPLER_FLAGS)
    rows = []
    for source, numbers in zip(run.footage.eval, result.by_clip):
        cells = {name: value for name, value in numbers.items() if isinstance(value, float | str)}
        rows.append(cells | result.numbers | settings | {"weights": weights, "clip": source.label})
    return rows


def _eval_footage(args: Namespace, base: Base, script: Script, extras: Mapping[str, Extra]) -> Footage:
    """Return footage of the eval clips alone, so that no other clip is encoded."""
    if script.eval_dataset:
        return open_eval_rows(args, base, script.eval_dataset)
    if args.eval_data_root:  # then the training clips need not be here
        sources, faults = examine_clips(args, base, extras, held_out_clips(args, extras))
        footage = accept_data(args, Footage(sources, sources, faults, is_held_out=True), extras)
    else:
        footage = checked_data(args, base, script, extras, None)
    return replace(footage, train=footage.eval)


def _which_clips(args: Namespace, script: Script, footage: Footage) -> str:
    if script.eval_dataset:
        return "of the script's eval_dataset"
    if args.eval_data_root:
        return f"in {args.eval_data_root}"
    if footage.is_held_out:
        return "that --eval_share holds out"
    return "of the data; --eval_data_root takes them all"
