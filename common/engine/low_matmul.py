"""Matmuls in int8 or fp8, on torch's own kernels. Each row of either side has its own scale."""

import torch
from torch import Tensor

BYTE_TYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
_ROWS_AT_ONCE = 4096  # the product comes in 32 bits, which would take more memory than the whole layer otherwise does


def quantise_rows(matrix: Tensor, precision: str) -> tuple[Tensor, Tensor]:
    """The values, and an fp32 scale for each row. Unscaled, most weights would fall among fp8's subnormals."""
    scale = matrix.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-30) / (448 if precision == "fp8" else 127)
    scaled = matrix / scale
    return (scaled if precision == "fp8" else scaled.round_()).to(BYTE_TYPES[precision]), scale


def suits_low_matmul(rows: int, weight_shape: tuple[int, ...]) -> bool:
    """CUDA's kernels take nothing smaller or odder, and there would be nothing to gain."""
    return rows > 16 and all(side % 16 == 0 for side in weight_shape)


def low_linear(x: Tensor, values: Tensor, scale: Tensor, bias: Tensor | None, precision: str) -> Tensor:
    """`F.linear` of a matrix, with the weight `values * scale`."""

    def of_rows(rows: Tensor) -> Tensor:
        product = _product(rows, values.T, precision)
        out = product * scale.T if bias is None else torch.addcmul(bias, product, scale.T)
        # Compiled, torch 2.11 loses the gradient of a result that an operator has passed through as it is.
        return out if out.dtype == x.dtype else out.to(x.dtype)

    return _joined([of_rows(rows) for rows in _parts(x)])


def low_linear_gradient(grad: Tensor, values: Tensor, scale: Tensor, precision: str) -> Tensor:
    """`grad @ (values * scale)`. The weight's scales move to the gradient, so the same values serve both ways."""
    by_columns = values.T.contiguous().T  # as the kernels want their second matrix
    return _joined([_product(rows * scale.T, by_columns, precision).to(grad.dtype) for rows in _parts(grad)])


def _product(rows: Tensor, right: Tensor, precision: str) -> Tensor:
    left, scale = quantise_rows(rows, precision)
    if precision == "int8":
        return torch._int_mm(left, right) * scale
    one = scale.new_ones(())  # scales for each row inside the kernel would rule out the RTX 40 series on older torch
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.bfloat16) * scale


def _parts(matrix: Tensor) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():  # it fuses the steps around the product, and a count would fix the shape
        return (matrix,)
    return matrix.tensor_split(-(-len(matrix) // _ROWS_AT_ONCE))


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
