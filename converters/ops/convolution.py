"""Convolutions. They compute with channels last; between layers XLA cancels the transposes."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.ops.arguments import Ints, choose, per_axis
from converters.ops.arithmetic import add
from converters.ops.facts import Lookup, Matrix, outputs_on_axis
from converters.ops.promotion import promote
from converters.ops.registry import operator
from fusedops.kernels.convolution import convolve, mirrored


def margins(
    window: Sequence[int], padding: Ints | str, dilation: Ints, transposed: bool, output_padding: Ints
) -> tuple[tuple[int, int], ...]:
    """The zeros before and after each axis. A transposed convolution puts them round its spread-out input."""
    rank = len(window)
    reach = [(size - 1) * step for size, step in zip(window, per_axis(dilation, rank), strict=True)]
    if isinstance(padding, str):
        return choose(
            "padding", padding, {"valid": ((0, 0),) * rank, "same": tuple((r // 2, r - r // 2) for r in reach)}
        )
    if transposed:
        sides = zip(reach, per_axis(padding, rank), per_axis(output_padding, rank), strict=True)
        return tuple((r - pad, r - pad + extra) for r, pad, extra in sides)
    return tuple((pad, pad) for pad in per_axis(padding, rank))


def _kernel(argument: Lookup) -> list[Matrix]:
    return [Matrix(argument("weight"), output_axis=1 if argument("transposed") is True else 0)]


@operator(weights=("weight", "bias"), matrices=_kernel)
def convolution(
    x: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints | str, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    x, weight = promote(x, weight)
    if x.ndim < weight.ndim:
        x = jnp.moveaxis(x, -1, 1) if channels_last else x
        y = convolution(x[None], weight, bias, stride, padding, dilation, transposed, output_padding, groups)[0]
        return jnp.moveaxis(y, 1, -1) if channels_last else y
    rank = weight.ndim - 2
    stride, dilation, ones = per_axis(stride, rank), per_axis(dilation, rank), (1,) * rank
    pads = margins(weight.shape[2:], padding, dilation, transposed, output_padding)
    stride, spread = (ones, stride) if transposed else (stride, ones)
    x, kernel = x if channels_last else jnp.moveaxis(x, 1, -1), jnp.moveaxis(weight, (0, 1), (-1, -2))
    kernel = mirrored(kernel, groups) if transposed else kernel
    apply = functools.partial(
        convolve, window_strides=stride, padding=pads, lhs_dilation=spread, rhs_dilation=dilation,
        feature_group_count=groups,
    )  # fmt: skip
    if jnp.iscomplexobj(x):  # the tuned kernels are for real numbers
        real = apply(x.real, kernel.real) - apply(x.imag, kernel.imag)
        y = jax.lax.complex(real, apply(x.real, kernel.imag) + apply(x.imag, kernel.real))
    else:
        y = apply(x, kernel)
    y = y if bias is None else add(y, bias)
    return y if channels_last else jnp.moveaxis(y, -1, 1)


@operator(weights=("weight", "bias"), matrices=_kernel)
def _convolution(
    x: Array, weight: Array, bias: Array | None, stride: Ints, padding: Ints, dilation: Ints, transposed: bool,
    output_padding: Ints, groups: int, benchmark: bool = False, deterministic: bool = False,
    cudnn_enabled: bool = True, allow_tf32: bool = True, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    return convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding, groups, channels_last=channels_last
    )


@operator("conv1d", "conv2d", "conv3d", "_convolution_mode", weights=("weight", "bias"), matrices=outputs_on_axis(0))
def conv(
    x: Array, weight: Array, bias: Array | None = None, stride: Ints = 1, padding: Ints | str = 0, dilation: Ints = 1,
    groups: int = 1, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    return convolution(x, weight, bias, stride, padding, dilation, False, 0, groups, channels_last=channels_last)


@operator(
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", weights=("weight", "bias"), matrices=outputs_on_axis(1)
)
def conv_transpose(
    x: Array, weight: Array, bias: Array | None = None, stride: Ints = 1, padding: Ints = 0, output_padding: Ints = 0,
    groups: int = 1, dilation: Ints = 1, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    return convolution(
        x, weight, bias, stride, padding, dilation, True, output_padding, groups, channels_last=channels_last
    )
