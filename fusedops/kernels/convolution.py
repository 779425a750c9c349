"""A channels-last convolution whose depthwise form is fast on the CPU."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels.devices import accumulator, on_one_cpu

MOST_TAPS = 49
"""Each tap of a depthwise kernel is a term of the compiled program, so larger windows are left to XLA."""


def convolve(
    x: Float[Array, "batch *space inputs"],
    kernel: Float[Array, "*window inputs_per_group outputs"],
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    precision: PrecisionLike = None,
    **rest: Any,
) -> Float[Array, "batch *new_space outputs"]:
    """`lax.conv_general_dilated`, channels last by default. `nnx.Conv` takes it as its `conv_general_dilated`."""
    last = x.ndim - 1
    activations = (0, last, *range(1, last))
    channels_last = lax.ConvDimensionNumbers(activations, (last, last - 1, *range(last - 1)), activations)
    layout = lax.conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers or channels_last)
    depthwise = layout == channels_last and kernel.shape[-2] == 1 < feature_group_count == x.shape[-1]
    plain = math.prod(lhs_dilation or ()) == 1 and all(option is None for option in rest.values())
    if depthwise and plain and math.prod(kernel.shape[:-2]) <= MOST_TAPS and on_one_cpu(x):
        return _sum_of_slices(x, kernel, window_strides, padding, rhs_dilation or (1,) * (last - 1))
    return lax.conv_general_dilated(
        x, kernel, window_strides, padding, lhs_dilation, rhs_dilation, layout, feature_group_count,
        precision=precision, **rest,
    )  # fmt: skip


def _sum_of_slices(
    x: Array, kernel: Array, strides: Sequence[int], padding: str | Sequence[tuple[int, int]], dilation: Sequence[int]
) -> Array:
    window, dtype, wide = kernel.shape[:-2], x.dtype, accumulator(x.dtype)
    reach = (np.array(window) - 1) * dilation
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:-1], (reach + 1).tolist(), strides, padding)
    x = jnp.repeat(x, kernel.shape[-1] // x.shape[-1], -1) if kernel.shape[-1] > x.shape[-1] else x
    x = lax.pad(x.astype(wide), np.zeros((), wide), [(0, 0, 0), *((*pair, 0) for pair in padding), (0, 0, 0)])
    kernel = kernel.astype(wide)
    span = np.maximum(x.shape[1:-1] - reach, 0)

    def term(tap: tuple[int, ...]) -> Array:
        start = np.minimum(np.multiply(tap, dilation), x.shape[1:-1])
        shifted = lax.slice(
            x, [0, *start.tolist(), 0], [len(x), *(start + span).tolist(), x.shape[-1]], [1, *strides, 1]
        )
        return shifted * jnp.broadcast_to(kernel[(*tap, 0)], shifted.shape)

    return functools.reduce(operator.add, map(term, np.ndindex(window))).astype(dtype)
