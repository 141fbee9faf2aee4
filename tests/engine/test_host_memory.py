"""Pinned memory without its rounding, loading without a copy, and short traces against whole ones."""

from itertools import pairwise

import pytest
import torch
from helpers import CPU

from trainer.engine.offload import PinnedSlabs, PinnedTensor, pinned_size
from trainer.model.finding import open_base
from trainer.model.loading import load_text_encoder


def test_a_large_tensor_takes_little_more_than_its_size_and_comes_back_whole():
    tensor = torch.randn(44880, 96).bfloat16()  # a thirty-second of a block's input in 1.5
    held = PinnedTensor(tensor)
    assert torch.equal(held.fetch(), tensor) and pinned_size(tensor.nbytes) > 1.9 * tensor.nbytes
    assert sum(pinned_size(piece.nbytes) for piece in held.pieces) < 1.05 * tensor.nbytes


def test_swapped_weights_share_slabs_without_overlapping():
    slabs, sizes = PinnedSlabs(), [2 * 3072 * n for n in (3072, 3072, 3072, 3072, 3072, 12288, 12288, 3072)] * 42
    places = sorted((*slabs.reserve(size), size) for size in sizes)
    assert all(a[0] < b[0] or a[1] + a[2] <= b[1] for a, b in pairwise(places))
    assert sum(sizes) <= slabs.size < 1.05 * sum(sizes) and sum(map(pinned_size, sizes)) > 1.7 * sum(sizes)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_text_encoder_is_that_of_transformers(streamed, dtype, model):
    from transformers import T5EncoderModel

    tokens, stock = torch.arange(20)[None], T5EncoderModel.from_pretrained(model() / "text_encoder", dtype=dtype)
    stock.requires_grad_(False)  # or its attention takes another kernel
    if dtype == torch.bfloat16:
        stock.to(dtype)  # transformers 5.0 leaves some layers in fp32 here too
    ours = load_text_encoder(open_base(str(model())), CPU, dtype, streamed)
    assert torch.equal(ours(tokens)[0], stock(tokens)[0])
    assert {p.dtype for p in ours.parameters()} == (
        {torch.float32} if streamed else {p.dtype for p in stock.parameters()}
    )


def test_large_tensors_of_any_size_share_one_size_of_chunk_and_come_back_as_they_were():
    for tokens in (44880, 39600):  # an eighth of a block's input in 1.5, in two buckets
        tensor = torch.ones(1, tokens, 6, 64, dtype=torch.bfloat16).cumsum(3).transpose(1, 2)
        held = PinnedTensor(tensor)
        assert torch.equal(held.fetch(), tensor) and held.fetch().stride()[1:] == tensor.stride()[1:]
        assert [piece.untyped_storage().nbytes() for piece in held.pieces] == [2**23] * -(-tensor.nbytes // 2**23)
