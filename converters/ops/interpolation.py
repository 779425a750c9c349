"""Resizing, one axis at a time. Positions are found in the precision of the image, to round as PyTorch's do."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from converters.common.errors import ConversionError
from converters.ops.arguments import along, per_axis, spatial_axes
from converters.ops.facts import keeps_range
from converters.ops.promotion import cast, is_inexact, result_type, widened
from converters.ops.registry import operator

Resize = Callable[[Array, int, int, float | None], Array]
"""Takes a tensor, an axis, its new length, and the scale factor if one was given."""

_SMALL_IMAGE = 128
"""The sum of an output's sides."""


def _precision(x: Array) -> type[np.floating]:
    return np.float64 if x.dtype == np.float64 else np.float32


def _step(real: type[np.floating], length: int, size: int, scale: float | None) -> np.floating:
    return real(1 / scale) if scale else real(length) / real(size)


def _corner_step(real: type[np.floating], length: int, size: int) -> np.floating:
    return real(length - 1) / real(size - 1) if size > 1 else real(0)


def _nearest(offset: float, real: type[np.floating], x: Array, axis: int, size: int, scale: float | None) -> Array:
    length = x.shape[axis]
    centers = (np.arange(size, dtype=real) + offset) * _step(real, length, size, scale)
    positions = np.minimum(centers.astype(np.float32).astype(int), length - 1)
    if size % length == 0 and np.array_equal(positions, np.arange(size) * length // size):
        return jnp.repeat(x, size // length, axis)  # its gradient is a sum, which is faster than a scatter
    return jnp.take(x, positions, axis, mode="clip")


def _centers(x: Array, axis: int, size: int, scale: float | None, align_corners: bool) -> np.ndarray:
    """Where each output lies among the inputs."""
    length, real = x.shape[axis], _precision(x)
    outputs = np.arange(size, dtype=real)
    if align_corners:
        return outputs * _corner_step(real, length, size)
    return (outputs + 0.5) * _step(real, length, size, scale) - 0.5


def blend(x: Array, axis: int, first: np.ndarray, weights: Sequence[np.ndarray]) -> Array:
    """A weighted sum of the neighbours from `first` on. Beyond the edge, the edge repeats."""
    positions = (np.clip(first.astype(int) + tap, 0, x.shape[axis] - 1) for tap in range(len(weights)))
    terms = (
        jnp.take(x, p, axis, mode="clip") * along(cast(w, x.dtype), axis, x)
        for p, w in zip(positions, weights, strict=True)
    )
    return functools.reduce(jnp.add, terms)


def _triangle(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(distance), 0)


def cubic_weight(distance: Any, a: float = -0.75) -> Any:
    """Keys's cubic convolution kernel, for a NumPy or a JAX array."""
    where, d = distance.__array_namespace__().where, abs(distance)
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = a * (((d - 5) * d + 8) * d - 4)
    return where(d <= 1, near, where(d >= 2, 0, far))


def _linear(align_corners: bool, x: Array, axis: int, size: int, scale: float | None) -> Array:
    if size == x.shape[axis]:
        return x
    first, fraction = np.divmod(_centers(x, axis, size, scale, align_corners), 1)
    return blend(x, axis, first, [1 - fraction, fraction])


def _cubic(align_corners: bool, x: Array, axis: int, size: int, scale: float | None) -> Array:
    below, fraction = np.divmod(_centers(x, axis, size, scale, align_corners), 1)
    return blend(x, axis, below - 1, [cubic_weight(fraction - tap) for tap in (-1, 0, 1, 2)])


def _antialiased(
    kernel: Callable[[np.ndarray], np.ndarray], align_corners: bool, x: Array, axis: int, size: int, scale: float | None
) -> Array:
    """As Pillow resizes: the kernel widens when the axis shrinks, and is renormalised where the edge cuts it."""
    length = x.shape[axis]
    if size == length:
        return x
    real = _precision(x)
    step = _corner_step(real, length, size) if align_corners else _step(real, length, size, scale)
    weights = kernel((np.arange(length)[:, None] + 0.5 - step * (np.arange(size) + 0.5)) / np.maximum(step, 1))
    return jnp.moveaxis(
        jnp.tensordot(x, cast(weights / weights.sum(0), x.dtype), (axis, 0), precision="highest"), -1, axis
    )


def _byte_weights(
    kernel: Callable[[np.ndarray], np.ndarray], antialias: bool, align_corners: bool, length: int, size: int,
    scale: float | None,
) -> Float[np.ndarray, "length size"]:  # fmt: skip
    """The same weights as for floats, as one matrix. For bytes PyTorch finds them in double precision."""
    step = (length - 1) / max(size - 1, 1) * (size > 1) if align_corners else 1 / (scale or size / length)
    outputs = np.arange(size)
    if antialias:
        weights = kernel((np.arange(length)[:, None] + 0.5 - step * (outputs + 0.5)) / max(step, 1))
        return weights / weights.sum(0)
    centers = outputs * step if align_corners else (outputs + 0.5) * step - 0.5
    taps, weights = np.floor(centers).astype(int) + np.arange(-1, 3)[:, None], np.zeros((length, size))
    np.add.at(weights, (taps.clip(0, length - 1), outputs), kernel(centers - taps))
    return weights


def _on_bytes(
    kernel: Callable[[np.ndarray], np.ndarray], antialias: bool, align_corners: bool, x: Array, axis: int, size: int,
    scale: float | None,
) -> Array:  # fmt: skip
    """As Pillow does: the weights are integers of 16 bits, and the result is rounded after each axis."""
    if size == x.shape[axis]:
        return x
    weights = _byte_weights(kernel, antialias, align_corners, x.shape[axis], size, scale)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * 2 ** (bits + 1)) >= 2**15), 22)
    integers = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    sums = jnp.tensordot(x.astype(jnp.int32), integers, (axis, 0)) + 2 ** (bits - 1)
    return jnp.moveaxis((sums >> bits).clip(0, 255).astype(jnp.uint8), -1, axis)


def scale_factors(rank: int, scales: Sequence[Any], named: dict[str, Any]) -> list[float | None]:
    """One for each axis. They come as one list, or one by one, and by position or by name."""
    names = ["scales"] if rank == 1 else ["scales_d", "scales_h", "scales_w"][-rank:]
    if scales and isinstance(scales[0], Sequence):
        scales = scales[0]
    given = dict(zip(names, named.get("scale_factors") or scales, strict=False)) | named
    return [given.get(name) for name in names]


def _resize(
    resize: Resize, x: Array, output_size: Sequence[int] | None, scales: Sequence[Any], named: dict[str, Any],
    channels_last: bool,
) -> Array:  # fmt: skip
    rank = x.ndim - 2
    factors: list[Any] = scale_factors(rank, scales, named)
    steps = list(enumerate(zip(spatial_axes(x, rank, channels_last), factors, strict=True)))
    if x.dtype == jnp.uint8:  # rounding makes the order matter, and PyTorch starts with the width
        steps.reverse()
    for index, (axis, factor) in steps:
        size = per_axis(output_size, rank)[index] if output_size else int(x.shape[axis] * factor)
        x = resize(x, axis, size, factor)
    return x


def upsample_nearest(
    offset: float, x: Array, output_size: Sequence[int] | None, *scales: Any, channels_last: bool = False, **named: Any
) -> Array:
    x, real = cast(x), _precision(x)
    if real is np.float64 and x.ndim > 3:  # PyTorch's kernel for small images and volumes always has single precision
        lengths = [x.shape[axis] for axis in spatial_axes(x, x.ndim - 2, channels_last)]
        factors: Any = scale_factors(x.ndim - 2, scales, named)
        sizes = per_axis(output_size, x.ndim - 2) if output_size else np.multiply(lengths, factors).astype(int)
        real = np.float32 if sum(sizes) <= _SMALL_IMAGE else real
    return _resize(functools.partial(_nearest, offset, real), x, output_size, scales, named, channels_last)


def upsample_smoothly(
    method: Callable[..., Array], kernel: Callable[[np.ndarray], np.ndarray], antialias: bool, x: Array,
    output_size: Sequence[int] | None, align_corners: bool, *scales: Any, channels_last: bool = False, **named: Any,
) -> Array:  # fmt: skip
    if x.dtype == jnp.uint8 and x.ndim == 4:  # the only integers that PyTorch interpolates
        resize = functools.partial(_on_bytes, kernel, antialias, align_corners)
        return _resize(resize, cast(x), output_size, scales, named, channels_last)
    if not is_inexact(x.dtype):
        raise ConversionError(f"Interpolating {x.dtype} values is not supported. Convert them to floats first.")
    y = _resize(functools.partial(method, align_corners), widened(x), output_size, scales, named, channels_last)
    return y.astype(result_type(x))


_pillow_cubic = functools.partial(cubic_weight, a=-0.5)

SMOOTH: dict[str, tuple[Callable[..., Array], Callable[[np.ndarray], np.ndarray], bool]] = {
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": (_linear, _triangle, False),
    "upsample_bicubic2d": (_cubic, cubic_weight, False),
    "_upsample_bilinear2d_aa": (functools.partial(_antialiased, _triangle), _triangle, True),
    "_upsample_bicubic2d_aa": (functools.partial(_antialiased, _pillow_cubic), _pillow_cubic, True),
}
"""How each resizes floats, and then its kernel and whether that widens, from which it resizes bytes."""

for _name, _offset in (("upsample_nearest", 0), ("_upsample_nearest_exact", 0.5)):
    _register = operator(f"{_name}1d", f"{_name}2d", f"{_name}3d", int8_range=keeps_range)
    _register(functools.partial(upsample_nearest, _offset))
for _names, _method in SMOOTH.items():
    operator(*_names.split())(functools.partial(upsample_smoothly, *_method))
