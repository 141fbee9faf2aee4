"""Multiply by a frozen weight in int8 or fp8, for --matmul_precision.

Each row of both matrices is scaled to fill the one-byte type's range. The product is then scaled back.

int8's steps are all of one size, so a single outlier leaves the rest of its row only a few of them. Trained
transformers have such outliers. So for int8, the rows of both matrices are first rotated by a Hadamard matrix H, which
spreads each value over 128 columns. The product stays the same, since (x H) (W H)^T = x W^T.
"""

import math
from functools import cache

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096  # the product comes in 32 bits, which would take more memory than the whole layer otherwise does
_FP8_MAX = 448
_INT8_MAX = 127
_HADAMARD_BLOCK = 128  # columns that are rotated together


def quantise_weight(weight: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Return a weight's values in int8 or fp8, and an fp32 scale for each row."""
    return _quantise_rows(_rotate(weight, precision), precision)


def dequantise_weight(values: Tensor, scale: Tensor, precision: str, dtype: torch.dtype) -> Tensor:
    """Undo `quantise_weight`."""
    return _rotate(values.to(dtype).mul_(scale), precision)


def _rotate(matrix: Tensor, precision: str) -> Tensor:
    """For int8, multiply each block of a matrix's columns by H. Rotating twice gives the matrix back."""
    if precision != "int8":  # fp8's steps shrink with its values, so outliers cost it nothing
        return matrix
    size = math.gcd(matrix.shape[1], _HADAMARD_BLOCK)
    make = _hadamard if torch.compiler.is_compiling() else _cached_hadamard
    blocks = matrix.reshape(-1, size)
    rotated = blocks @ make(size, matrix.device, matrix.dtype)
    return rotated.view(matrix.shape)


def _hadamard(size: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return Sylvester's Hadamard matrix, whose size is a power of two. It is scaled to be its own inverse.

    An entry is negative if its row's and its column's numbers have an odd count of bits in common.
    """
    numbers = torch.arange(size, device=device)
    common = numbers[:, None] & numbers
    count = torch.zeros_like(common)
    for bit in range(size.bit_length()):
        count = count + (common >> bit & 1)
    signs = 1 - 2 * (count % 2)
    return (signs / math.sqrt(size)).to(dtype)


_cached_hadamard = cache(_hadamard)


def _quantise_rows(matrix: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Return a matrix in int8 or fp8, and an fp32 scale for each row. Unscaled, most weights would be subnormal."""
    highest = matrix.amax(dim=1, keepdim=True)
    lowest = matrix.amin(dim=1, keepdim=True)  # two readings of the matrix cost less than writing its abs()
    row_max = torch.maximum(highest, -lowest).float().clamp(min=1e-30)
    if precision == "fp8":
        scale = row_max / _FP8_MAX
        return (matrix / scale).to(torch.float8_e4m3fn), scale
    scale = row_max / _INT8_MAX
    # For int8, the matrix is always a rotated or scaled copy. So if that is in fp32 already, it is divided in place.
    scaled = matrix.div_(scale) if matrix.dtype == torch.float32 else matrix / scale
    return scaled.round_().to(torch.int8), scale


def suits_low_matmul(rows: int, weight_shape: tuple[int, ...]) -> bool:
    """Return whether CUDA's int8 and fp8 kernels take this size. Smaller matmuls would gain nothing anyway."""
    return rows > 16 and all(side % 16 == 0 for side in weight_shape)


def low_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    """Compute `F.linear` for a matrix `x` and a weight from `quantise_weight`, with the matmul in int8 or fp8."""

    def linear(rows: Tensor) -> Tensor:
        product = _low_product(_rotate(rows, precision), values.T, precision)
        out = product.mul_(scale.T) if bias is None else torch.addcmul(bias, product, scale.T, out=product)
        # Compiled, torch 2.11 loses the gradient of a result that an operator has passed through as it is.
        return out if out.dtype == x.dtype else out.to(x.dtype)

    return _join_rows([linear(rows) for rows in _split_rows(x)])


def low_linear_gradient(grad: Tensor, values: Tensor, scale: Tensor, precision: str) -> Tensor:
    """Compute `grad @ weight` for a weight from `quantise_weight`, with the matmul in int8 or fp8.

    The weight's scales move to the gradient, so the same values serve both passes.
    """
    column_major = values.T.contiguous().T  # as the kernels want their second matrix
    parts = []
    for rows in _split_rows(grad):
        product = _low_product(rows * scale.T, column_major, precision)
        parts.append(_rotate(product.to(grad.dtype), precision))
    return _join_rows(parts)


def _low_product(rows: Tensor, right: Tensor, precision: str) -> Tensor:
    """Quantise `rows`, and multiply them by `right`, which is in int8 or fp8 already."""
    left, scale = _quantise_rows(rows, precision)
    if precision == "int8":
        return torch._int_mm(left, right).float().mul_(scale)
    one = scale.new_ones(())  # scales for each row inside the kernel would rule out the RTX 40 series on older torch
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16) * scale


def _split_rows(matrix: Tensor) -> tuple[Tensor, ...]:
    """Cut a matrix into nearly equal parts of at most `_ROWS_AT_ONCE` rows."""
    if torch.compiler.is_compiling():
        return (matrix,)  # the compiler fuses the steps around the product, and a count would fix the shape
    count = (len(matrix) + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE
    return matrix.tensor_split(count)


def _join_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
