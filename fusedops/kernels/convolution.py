"""A channels-last convolution whose common forms are fast on the CPU."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jaxtyping import Array, Float

from fusedops.kernels import backends, native
from fusedops.kernels.dense import dense
from fusedops.kernels.depthwise import depthwise
from fusedops.kernels.devices import accumulator, on_one_cpu
from fusedops.kernels.interception import can_convolve, current_rule, hidden
from fusedops.kernels.linear import project_in_xla
from fusedops.kernels.windows import Geometry, Image, shifted_slices

MOST_TAPS = 49
"""Each tap is a term of the compiled program, so larger windows are left to XLA."""

LARGE_IMAGE = 400
"""In pixels. Below this, XLA's gradient of a dense kernel is as fast as ours."""


def convolve(
    x: Float[Array, "batch *space inputs"],
    kernel: Any,  # `[*window, inputs_per_group, outputs]`, which Qwix may have quantised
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
    layout = lax.conv_dimension_numbers(x.shape, kernel.shape, dimension_numbers or _channels_last(x.ndim))
    rule = current_rule("conv_general_dilated")
    run = lax.conv_general_dilated if rule and can_convolve(rule, feature_group_count) else _convolve
    return run(
        x, kernel, window_strides, padding, lhs_dilation, rhs_dilation, layout, feature_group_count,
        precision=precision, **rest,
    )  # fmt: skip


@hidden()
def _convolve(
    x: Array, kernel: Float[Array, "*window inputs_per_group outputs"], window_strides: Sequence[int], padding: Any,
    lhs_dilation: Sequence[int] | None, rhs_dilation: Sequence[int] | None, layout: Any,
    feature_group_count: int, precision: PrecisionLike, **rest: Any,
) -> Array:  # fmt: skip
    implementation = backends.resolve(None)
    is_plain = layout == _channels_last(x.ndim) and all(option is None for option in rest.values())
    fits = x.shape[-1] == kernel.shape[-2] * feature_group_count and kernel.shape[-1] % feature_group_count == 0
    if implementation != "reference" and is_plain and fits and x.size:
        size, window, is_required = x.shape[1:-1], kernel.shape[:-2], implementation == "native"
        if lhs_dilation is None or math.prod(lhs_dilation) == 1:
            geometry = Geometry.of(size, window, window_strides, padding, rhs_dilation)
            if min(geometry.result_size(size)) > 0:
                if _is_native(implementation, x, kernel):
                    return _native(x, kernel, geometry, precision, is_required=is_required)
                return _tuned(x, kernel, geometry, precision)
        elif math.prod(window_strides) == 1 and not isinstance(padding, str) and _is_native(implementation, x, kernel):
            geometry = Geometry.of(size, window, lhs_dilation, padding, rhs_dilation).transposed()
            if min(geometry.input_size(size)) > 0:
                return _native_transposed(x, kernel, geometry, feature_group_count, precision, is_required=is_required)
    return lax.conv_general_dilated(
        x, kernel, window_strides, padding, lhs_dilation, rhs_dilation, layout, feature_group_count,
        precision=precision, **rest,
    )  # fmt: skip


def mirrored(kernel: Float[Array, "*window _inputs _outputs"], groups: int) -> Float[Array, "*window _rows _columns"]:
    """The kernel of the transposed convolution, which runs on an input that is spread out by the strides."""
    *window, inputs, outputs = kernel.shape
    swapped = kernel.reshape(*window, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return jnp.flip(swapped.reshape(*window, outputs // groups, groups * inputs), range(len(window)))


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    last = rank - 1
    activations = (0, last, *range(1, last))
    return lax.ConvDimensionNumbers(activations, (last, last - 1, *range(last - 1)), activations)


def _is_native(implementation: str | None, x: Image, kernel: Array) -> bool:
    pays = functools.partial(_suits_native, x, kernel)
    return x.ndim - 2 <= native.MOST_AXES and native.applies(implementation, x, kernel, pays=pays, widens=True)


def _suits_native(x: Image, kernel: Array) -> bool:
    """Its vectors run along the output channels. With a single one, or a few depthwise ones, XLA is faster."""
    inputs, outputs = kernel.shape[-2:]
    is_depthwise = inputs == 1 < x.shape[-1]
    return outputs >= 8 if is_depthwise else outputs > 1


def _native(x: Image, kernel: Array, geometry: Geometry, precision: PrecisionLike, *, is_required: bool) -> Image:
    (inputs, outputs), channels = kernel.shape[-2:], x.shape[-1]
    if inputs == 1 < channels < outputs:
        x = jnp.repeat(x, outputs // channels, -1)  # the depthwise kernel has one output for each input
    precision = native.resolve_precision(precision)
    convolution = native.Convolution(is_required=is_required, in_xla=_tuned, geometry=geometry, precision=precision)
    return native.run(convolution, x, kernel)[0]


def _native_transposed(
    x: Image, kernel: Array, geometry: Geometry, groups: int, precision: PrecisionLike, *, is_required: bool
) -> Image:
    """It multiplies none of the zeros between the pixels. `geometry` is that of the plain convolution."""
    convolution = native.TransposedConvolution(
        is_required=is_required,
        in_xla=_spread_out,
        geometry=geometry,
        groups=groups,
        precision=native.resolve_precision(precision),
    )
    return native.run(convolution, x, mirrored(kernel, groups))[0]


def _spread_out(x: Image, kernel: Array, geometry: Geometry, groups: int, precision: PrecisionLike) -> Image:
    window, spread, padding, dilation = geometry.transposed()
    return lax.conv_general_dilated(
        x, mirrored(kernel, groups), (1,) * len(window), padding, spread, dilation, _channels_last(x.ndim), groups,
        precision=precision,
    )  # fmt: skip


def _tuned(x: Image, kernel: Array, geometry: Geometry, precision: PrecisionLike) -> Image:
    (inputs, outputs), channels = kernel.shape[-2:], x.shape[-1]
    groups, taps = channels // inputs, math.prod(geometry.window)
    pixels = math.prod(geometry.result_size(x.shape[1:-1]))
    if on_one_cpu(x) and inputs == 1 < groups and taps <= MOST_TAPS:
        wide = accumulator(x.dtype)
        copies = jnp.repeat(x.astype(wide), outputs // channels, -1)
        return depthwise(copies, kernel.squeeze(-2).astype(wide), geometry).astype(x.dtype)
    if on_one_cpu(x) and groups == 1:
        # Given a window larger than the image, XLA swaps the two, and is then 20 times as slow.
        if taps == 1 or pixels < taps <= MOST_TAPS:
            patches = jnp.concatenate(shifted_slices(x, geometry), -1)
            return project_in_xla(patches, kernel.reshape(-1, outputs), precision)
        if x.ndim == 4 and pixels >= LARGE_IMAGE and x.dtype == jnp.float32 and geometry.is_contiguous:
            return dense(x, kernel, geometry.padding, precision)
    return lax.conv_general_dilated(
        x, kernel, geometry.strides, geometry.padding, None, geometry.dilation, _channels_last(x.ndim), groups,
        precision=precision,
    )  # fmt: skip
