"""The blocks' modes that do the least work within so much memory on the device and on the host."""

from itertools import pairwise

from ..engine.memory_trace import Job, Trace, count_blocks, trace_step
from ..model.cogvideox import Base


def modes_within(base: Base, job: Job, room: float, host_room: float = 0) -> tuple[list[str], Trace]:
    """The first rung of the ladder that fits in `room` bytes, or else its last.

    Attention's output goes to the host for as many blocks as `host_room` holds. Inputs go there if they must.
    """
    span = max(count_blocks(base, job) - 1, 1)  # the last block's activations are needed at once, so it keeps them

    def trace(modes: list[str]) -> Trace:
        return trace_step(base, job, [*modes, "none"][: count_blocks(base, job)])

    def first_that_fits(on_host: int) -> list[str]:
        rungs, corners = _ladder(span, on_host)

        def excess(index: int) -> float:
            return trace(rungs[index]).peak - room

        stretches = pairwise([-1, *corners])
        low, high = next(((a, b) for a, b in stretches if excess(b) <= 0), (corners[-1] - 1, corners[-1]))
        while high - low > 1:  # the peak is nearly linear between corners, so interpolation needs few traces
            guess = low + int((high - low) * excess(low) / (excess(low) - excess(high)))
            guess = min(max(guess, low + 1), high - 1)
            low, high = (low, guess) if excess(guess) <= 0 else (guess, high)
        return rungs[high]

    on_host = 0
    if host_room and trace(["none"] * span).peak > room and trace(["selective"] * span).peak > room:
        least, most = (trace([mode] * span).host for mode in ("selective", "selective_offload"))
        on_host = int(span * min(1, max(0, (host_room - least) / (most - least))))
    modes = first_that_fits(on_host)
    if on_host and trace(modes).host > host_room:
        modes = first_that_fits(0)
    return [*modes, "none"][: count_blocks(base, job)], trace(modes)


def _ladder(span: int, on_host: int) -> tuple[list[list[str]], list[int]]:
    """Rungs that each take less of the device than the one before, and the places where one kind of move ends.

    Selective recompute frees a dozen tensors for about the work that full recompute then spends on one, so every block
    takes that step first. Moving to the host costs no work, so it comes next.
    """
    traded = min(on_host, span - on_host)
    stages = [
        [{block: "selective"} for block in range(span)],
        [{block: "selective_offload"} for block in range(on_host)],
        [{block: "full"} for block in range(on_host, span)],
        # With the host full, one block gives up its attention's output there to make room for another's input.
        [{block: "offload", on_host + block: "offload"} for block in range(traded)],
        [{block: "offload"} for block in [*range(traded, on_host), *range(on_host + traded, span)]],
    ]
    rungs, corners = [["none"] * span], [0]
    for moves in filter(None, stages):
        for move in moves:
            rungs.append([move.get(block, mode) for block, mode in enumerate(rungs[-1])])
        corners.append(len(rungs) - 1)
    return rungs, corners
