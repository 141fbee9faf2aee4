"""Copies that run ahead, on streams that do every copy as late as they may."""

import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import CPU, adapted, error, gradients
from torch.utils._python_dispatch import TorchDispatchMode

from benchmark import random_batch
from tools.tiny import TINY_SHAPE, make_tiny_model
from trainer import UserError
from trainer.engine.offload import check_pinning, copies_ahead
from trainer.engine.precision import pack_blocks
from trainer.engine.recompute import tune_blocks
from trainer.model.finding import open_base


class LateStreams(TorchDispatchMode):
    """Stands for torch.cuda. A copy spoils its target at once, and fills it only when it is waited for."""

    def __init__(self):
        super().__init__()
        self.queue, self.done, self.is_ordered, self.faults = [], 0, False, []
        self.clock, self.leads = 0, []  # in passes through a layer

    def Stream(self):
        return SimpleNamespace(wait_stream=lambda main: vars(self).update(is_ordered=True), record_event=self.record)

    def current_stream(self):
        return SimpleNamespace(wait_event=self.finish)

    @contextmanager
    def stream(self, stream):
        assert self.is_ordered
        with self:
            yield
        self.is_ordered = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is not torch.ops.aten.copy_.default:
            return op(*args, **(kwargs or {}))
        self.queue.append(
            (self.clock, [(weakref.ref(t.untyped_storage()), t.dtype, t.storage_offset(), t.shape) for t in args[:2]])
        )
        args[0].view(torch.uint8).fill_(255)  # NaN in every floating-point type
        return args[0]

    def record(self):
        return len(self.queue)

    def finish(self, event):
        for started, places in self.queue[self.done : event]:
            if any(storage() is None for storage, *_ in places):
                self.faults.append("memory was freed under a copy")
                continue
            target, source = (
                torch.empty(0, dtype=dtype).set_(s(), offset, shape) for s, dtype, offset, shape in places
            )
            target.copy_(source)
            self.leads.append(self.clock - started)
        self.done = max(self.done, event)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    size = {"num_layers": 4, "max_text_seq_length": 8}
    return open_base(str(make_tiny_model(tmp_path_factory.mktemp("deep"), "5b", transformer=size)))


@pytest.mark.parametrize(
    ("modes", "precision", "swapped"),
    [
        (["selective_offload"] * 4, "native", 0),
        (["offload", "selective_offload", "full", "none"], "native", 0),
        (["selective_offload", "selective", "offload", "none"], "int8", 3),
        (["full"] * 4, "native", 4),
    ],
)
def test_late_copies_give_the_same_gradients_and_start_ahead(modes, precision, swapped, base, monkeypatch):
    ours, plain, streams, real = adapted(base), adapted(base), LateStreams(), torch.Tensor.__matmul__
    pack_blocks(ours, precision, swapped, CPU)
    pack_blocks(plain, precision, 0, CPU)
    tune_blocks(ours, modes)
    batches = [random_batch(base, TINY_SHAPE) for _ in range(3)]
    expected = [gradients(base, plain, batch) for batch in batches]

    def ticking(work):
        return lambda *args, **more: vars(streams).update(clock=streams.clock + 1) or work(*args, **more)

    monkeypatch.setattr(torch.Tensor, "__matmul__", ticking(real))
    monkeypatch.setattr(torch.nn.functional, "linear", ticking(torch.nn.functional.linear))
    with copies_ahead(True, streams):
        for batch, wanted in zip(batches, expected):
            streams.leads.clear()
            assert error(gradients(base, ours, batch), wanted) < 1e-5
    assert not streams.faults and streams.done == len(streams.queue) > 0
    assert sum(lead > 0 for lead in streams.leads) > 0.7 * len(streams.leads)


def test_those_streams_do_show_a_missing_wait(base, monkeypatch):
    ours = adapted(base)
    tune_blocks(ours, ["selective_offload"] * 4)
    monkeypatch.setattr(LateStreams, "finish", lambda self, event: None)
    with copies_ahead(True, LateStreams()):
        assert not all(grad.isfinite().all() for grad in gradients(base, ours, random_batch(base, TINY_SHAPE)).values())


def test_memory_that_cannot_be_pinned_is_found_before_the_clips_are_encoded(train, monkeypatch, no_weights):
    def empty(*size, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return real(*size, **options)

    real = torch.empty
    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr("trainer.run.start.check_pinning", lambda _, size: check_pinning(torch.device("cuda"), size))
    for more in ("--offload_activations --frame_schedule 1:0.9", "--blocks_to_swap 1"):
        with pytest.raises(UserError, match="will not pin"):
            train(more)
