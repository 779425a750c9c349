"""A channels-last convolution whose common forms are fast on the CPU."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels.dense import dense
from fusedops.kernels.depthwise import depthwise
from fusedops.kernels.devices import accumulator, on_one_cpu
from fusedops.kernels.linear import project
from fusedops.kernels.windows import Geometry, shifted_slices

MOST_TAPS = 49
"""Each tap is a term of the compiled program, so larger windows are left to XLA."""

LARGE_IMAGE = 400
"""In pixels. Below this, XLA's gradient of a dense kernel is as fast as ours."""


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
    plain = math.prod(lhs_dilation or ()) == 1 and all(option is None for option in rest.values())
    if layout == channels_last and plain and x.size and on_one_cpu(x):
        (*window, inputs, outputs), channels = kernel.shape, x.shape[-1]
        geometry = Geometry.of(x.shape[1:-1], window, window_strides, padding, rhs_dilation)
        size, taps = geometry.result_size(x.shape[1:-1]), math.prod(window)
        if min(size) > 0 and inputs == 1 < feature_group_count == channels and taps <= MOST_TAPS:
            wide = accumulator(x.dtype)
            copies = jnp.repeat(x.astype(wide), outputs // channels, -1)
            return depthwise(copies, kernel.squeeze(-2).astype(wide), geometry).astype(x.dtype)
        if min(size) > 0 and feature_group_count == 1 and inputs == channels:
            # Given a window larger than the image, XLA swaps the two, and is then 20 times as slow.
            if taps == 1 or math.prod(size) < taps <= MOST_TAPS:
                return project(jnp.concatenate(shifted_slices(x, geometry), -1), kernel.reshape(-1, outputs), precision)
            if len(size) == 2 and math.prod(size) >= LARGE_IMAGE and x.dtype == jnp.float32 and geometry.is_contiguous:
                return dense(x, kernel, geometry.padding, precision)
    return lax.conv_general_dilated(
        x, kernel, window_strides, padding, lhs_dilation, rhs_dilation, layout, feature_group_count,
        precision=precision, **rest,
    )  # fmt: skip
