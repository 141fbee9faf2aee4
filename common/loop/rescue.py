"""Whatever ends a run early, save the steps that it has taken first, if the state is sound."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from ..engine.deepspeed_zero import uses_deepspeed
from ..startup.run import Run
from ..system.console import never_fatal, say
from ..system.errors import Diverged, SharedError, must_end
from ..system.parallel import rank, world_size
from .pruning import looks_healthy, prune
from .saving import Tensors, save_checkpoint


@contextmanager
def save_on_error(
    run: Run, params: Tensors, optimizer: Any, ema: Tensors | None, scaler: Any = None
) -> Iterator[Callable[[int, bool], AbstractContextManager[None]]]:
    """Yield `updating(step, sound)`, a context for the lines that change the state.

    Outside it the state is that of a whole number of steps, so an error there is saved before it ends the run.
    """
    done: int | None = run.steps.start
    was_sound, current = True, run.steps.start

    @contextmanager
    def updating(step: int, sound: bool) -> Iterator[None]:
        nonlocal done, was_sound, current
        done, current = None, step
        yield
        done, was_sound = step + 1, sound
        if sound and rank() == 0 and (run.folder / f"checkpoint-{step}").is_dir():
            prune(run, last_sound=step + 1)  # this step has shown that checkpoint to be healthy

    try:
        yield updating
    except (Exception, SystemExit) as error:  # a second Ctrl-C asks not to wait
        if done and done > run.steps.start and not isinstance(error, Diverged):
            _save(run, done, error, partial(save_checkpoint, run, done, params, optimizer, ema, scaler))
        taken = current if done is None else done
        if taken > run.steps.start and not (run.folder / f"checkpoint-{taken}").is_dir():
            must_end(error)  # starting again would drop steps without a word
        raise
    if was_sound and rank() == 0 and looks_healthy(params):
        prune(run, last_sound=math.inf)


def _save(run: Run, step: int, error: BaseException, save: Callable[..., None]) -> None:
    # Other ranks may be waiting inside the step, unless they have the same error. Rank 0 alone has all of DDP's state.
    is_together = world_size() == 1 or isinstance(error, SharedError)
    if not is_together and (rank() > 0 or run.args.sharded or uses_deepspeed()):
        return
    if not (run.folder / f"checkpoint-{step}").is_dir():
        with never_fatal(f"the state after step {step} could not be saved"):
            save(alone=not is_together)
            say(f"saved the state after step {step}: go on with --resume_from_checkpoint latest")
