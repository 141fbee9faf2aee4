"""Give a model tensors that have shapes but no data, for the length of a trace."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from ..model.parts import replace_buffers, replace_parameters
from ..rope import forget_tables
from .blocks import joint_turns
from .frozen_weights import PackedLinear, pack_blocks
from .memory_counter import HOST

_CPU, _META = torch.device("cpu"), torch.device("meta")


@contextmanager
def faked(
    model: nn.Module,
    dtype_of: Callable[[Tensor], torch.dtype],
    precision: str = "native",
    blocks_to_swap: int = 0,
    matmul: str = "native",
) -> Iterator[None]:
    """The tensors claim to be on the CPU: on the meta device, attention would take the quadratic path.

    Afterwards the model is as it was, since making one takes longer than tracing it.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)

    def meta(tensor: Tensor) -> Tensor:
        dtype = dtype_of(tensor) if tensor.is_floating_point() else tensor.dtype
        return torch.empty(tensor.shape, dtype=dtype, device=_META)

    def fake(tensor: Tensor, device: torch.device = _CPU) -> Tensor:
        made = FakeTensor(mode, tensor, device)  # directly: through the mode's operators it takes ten times as long
        made._is_param = isinstance(tensor, nn.Parameter)  # type: ignore[attr-defined]
        return made

    before = {
        m: {k: v.copy() if type(v) in (dict, OrderedDict) else v for k, v in vars(m).items()} for m in model.modules()
    }
    try:
        replace_parameters(model, meta)
        if hasattr(model, "transformer_blocks"):
            pack_blocks(model, precision, blocks_to_swap, _META, HOST, matmul=matmul)
        replace_parameters(model, fake)
        replace_buffers(model, lambda buffer: fake(meta(buffer)))
        for layer in model.modules():
            if isinstance(layer, PackedLinear):
                layer.packed = [fake(t, torch.device(HOST) if layer.is_swapped else _CPU) for t in layer.packed]
        with mode:
            yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
        forget_tables()  # or a real step could be handed a fake table
        joint_turns.cache_clear()
