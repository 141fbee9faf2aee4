"""Multiply by a frozen weight in int8 or fp8, for --matmul_precision.

Each row of both matrices is scaled to fill the one-byte type's range. The product is then scaled back.
"""

import torch
from torch import Tensor

_ROWS_AT_ONCE = 4096  # the product comes in 32 bits, which would take more memory than the whole layer otherwise does
_FP8_MAX = 448
_INT8_MAX = 127


def quantise_rows(matrix: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """Return a matrix in int8 or fp8, and an fp32 scale for each row.

    Unscaled, most weights would be fp8 subnormals.
    """
    row_max = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30)
    if precision == "fp8":
        scale = row_max / _FP8_MAX
        return (matrix / scale).to(torch.float8_e4m3fn), scale
    scale = row_max / _INT8_MAX
    return (matrix / scale).round_().to(torch.int8), scale


def suits_low_matmul(rows: int, weight_shape: tuple[int, ...]) -> bool:
    """Return whether CUDA's int8 and fp8 kernels take this size. Smaller matmuls would gain nothing anyway."""
    return rows > 16 and all(side % 16 == 0 for side in weight_shape)


def low_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    """Compute `F.linear(x, values * scale, bias)` for a matrix `x`, with the matmul in int8 or fp8."""

    def linear(rows: Tensor) -> Tensor:
        product = _low_product(rows, values.T, precision)
        out = product * scale.T if bias is None else torch.addcmul(bias, product, scale.T)
        # Compiled, torch 2.11 loses the gradient of a result that an operator has passed through as it is.
        return out if out.dtype == x.dtype else out.to(x.dtype)

    return _join_rows([linear(rows) for rows in _split_rows(x)])


def low_linear_gradient(grad: Tensor, values: Tensor, scale: Tensor, precision: str) -> Tensor:
    """Compute `grad @ (values * scale)`, with the matmul in int8 or fp8.

    The weight's scales move to the gradient, so the same values serve both passes.
    """
    column_major = values.T.contiguous().T  # as the kernels want their second matrix
    parts = [_low_product(rows * scale.T, column_major, precision).to(grad.dtype) for rows in _split_rows(grad)]
    return _join_rows(parts)


def _low_product(rows: Tensor, right: Tensor, precision: str) -> Tensor:
    """Quantise `rows`, and multiply them by `right`, which is in int8 or fp8 already."""
    left, scale = quantise_rows(rows, precision)
    if precision == "int8":
        return torch._int_mm(left, right) * scale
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
