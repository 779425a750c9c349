"""Pooling, resizing and padding of images of any size. The graph's own operators compute with the sizes in NumPy."""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from converters.export.onnx.builder import Builder, Operand
from converters.export.onnx.lowering.products import are_plain, pads_attribute
from converters.export.onnx.node import node, write_nodes
from converters.export.onnx.replacements.registry import is_traced_float, replaces
from converters.export.onnx.sizes import Shape, Size
from converters.ops.arguments import Ints, as_tuple, is_symbolic, per_axis
from converters.ops.interpolation import scale_factors
from converters.ops.padding import MODES

_LARGEST_WINDOW = 64


def on_images(*names: str, options: tuple = ()) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a replacement that takes `options`, and then a float array with its channels first."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(x: Array, *args: Any, channels_last: bool = False, **kwargs: Any) -> Any:
            if not is_traced_float(x):
                return NotImplemented
            y = function(*options, jnp.moveaxis(x, -1, 1) if channels_last else x, *args, **kwargs)
            return jnp.moveaxis(y, 1, -1) if channels_last and y is not NotImplemented else y

        replaces(*names)(replacement)
        return function

    return register


def _fixed(window: Shape) -> Shape:
    """Paddle shrinks a window to an image that is smaller. The file keeps its full size, and needs images that fit."""

    def largest(size: Size) -> Size:
        bounds = (bound for bound in range(1, _LARGEST_WINDOW) if jax.core.min_dim(size, bound) == size)
        bound = next(bounds, size) if is_symbolic(size) else size
        if size < bound:  # the export notes this comparison, and the file checks it
            raise ValueError("the image is smaller than a pooling window")
        return bound

    return tuple(map(largest, window))


def _margins(window: Shape, strides: Shape, padding: Shape, ceil_mode: bool) -> list[Shape]:
    """PyTorch's `ceil_mode` keeps each window that starts inside the input. More padding at the end does the same."""
    if not ceil_mode:
        return [(pad, pad) for pad in padding]
    return [(pad, min(pad + step, size) - 1) for size, step, pad in zip(window, strides, padding, strict=True)]


def _maximum(x: Array, window: Shape, strides: Shape, margins: Sequence[Shape], dilation: Shape) -> Array:
    ones = (1,) * (x.ndim - len(window))
    padding = [(0, 0)] * len(ones) + list(margins)
    lowest = np.array(-np.inf, x.dtype)
    return lax.reduce_window(x, lowest, lax.max, (*ones, *window), (*ones, *strides), padding, None, (*ones, *dilation))


def _average(x: Array, window: Shape, strides: Shape, margins: Sequence[Shape], counted: Sequence[Shape]) -> Any:
    """`counted` is the part of the margins whose zeros count."""
    if (
        is_symbolic(*window)
        or not are_plain(margins)
        or any(max(pair) >= size for pair, size in zip(margins, window, strict=True))
    ):
        return NotImplemented
    if x.ndim != len(window) + 2:
        return _average(x[None], window, strides, margins, counted)[0]
    counts_all = list(counted) == list(margins)
    if not counts_all:
        x = jnp.pad(x, [(0, 0), (0, 0), *counted]) if np.any(counted) else x
        margins = np.subtract(margins, counted).tolist()
    sizes = [
        (length + sum(pair) - size) // step + 1
        for length, pair, size, step in zip(x.shape[2:], margins, window, strides, strict=True)
    ]
    attributes: dict[str, Any] = {
        "kernel_shape": list(window),
        "strides": list(strides),
        "pads": pads_attribute(margins),
    }
    return node("AveragePool", x, shape=(*x.shape[:2], *sizes), count_include_pad=int(counts_all), **attributes)


def max_pool(
    rank: int, x: Array, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1,
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    window, strides, padding, dilation = (
        per_axis(option, rank) for option in (kernel_size, as_tuple(stride) or kernel_size, padding, dilation)
    )
    if window == x.shape[-rank:] and not any(padding) and math.prod(dilation) == 1:
        return x.max(range(-rank, 0), keepdims=True)
    window = _fixed(window)
    extent = tuple((size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True))
    return _maximum(x, window, strides, _margins(extent, strides, padding, ceil_mode), dilation)


def avg_pool(
    rank: int, x: Array, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    window, strides, padding = (
        per_axis(option, rank) for option in (kernel_size, as_tuple(stride) or kernel_size, padding)
    )
    if divisor_override:
        return NotImplemented
    if window == x.shape[-rank:] and not any(padding):
        return adaptive_avg_pool(rank, x, 1)
    window = _fixed(window)
    counted = [(pad, pad) if count_include_pad else (0, 0) for pad in padding]
    margins = [(before, max(after, before)) for before, after in _margins(window, strides, padding, ceil_mode)]
    return _average(x, window, strides, margins, counted)


def adaptive_avg_pool(rank: int, x: Array, output_size: Ints) -> Any:
    counts, lengths = per_axis(output_size, rank), x.shape[-rank:]
    if x.ndim == rank + 2 and all(count == 1 for count in counts):
        return node("GlobalAveragePool", x, shape=(*x.shape[:2], *counts))
    if not is_symbolic(*lengths, *counts) and not np.mod(lengths, counts).any():
        window, margins = tuple(np.floor_divide(lengths, counts).tolist()), [(0, 0)] * rank
        return _average(x, window, window, margins, margins)
    for axis, count, length in zip(range(x.ndim - rank, x.ndim), counts, lengths, strict=True):
        if count != length:
            is_inside = _adaptive_windows(length, count).astype(x.dtype)
            x = jnp.moveaxis(jnp.tensordot(x, is_inside / is_inside.sum(0, keepdims=True), (axis, 0)), -1, axis)
    return x


def _adaptive_windows(length: Size, count: Size) -> Array:
    """`[length, count]`: whether a position lies in a window."""
    position, window = jnp.arange(length)[:, None], jnp.arange(count)[None]
    return ((position + 1) * count > window * length) & (position * count < (window + 1) * length)


def global_max_pool(rank: int, x: Array, output_size: Ints) -> Any:
    if not is_traced_float(x) or any(count != 1 for count in as_tuple(output_size)):
        return NotImplemented
    y = x.max(range(-rank, 0), keepdims=True)
    return y, x.reshape(*x.shape[:-rank], math.prod(x.shape[-rank:])).argmax(-1).reshape(y.shape)


for _rank in (1, 2, 3):
    on_images(f"max_pool{_rank}d", options=(_rank,))(max_pool)
    on_images(f"avg_pool{_rank}d", options=(_rank,))(avg_pool)
    on_images(f"adaptive_avg_pool{_rank}d", f"_adaptive_avg_pool{_rank}d", options=(_rank,))(adaptive_avg_pool)
    replaces(f"adaptive_max_pool{_rank}d")(functools.partial(global_max_pool, _rank))


@on_images("paddle.pool")
def paddle_pool(
    x: Array, is_max: bool, window: Shape, strides: Shape, padding: Sequence[Shape] | None, ceil_mode: bool,
    exclusive: bool,
) -> Any:  # fmt: skip
    window = _fixed(window)
    padding = [tuple(pair) for pair in padding or lax.padtype_to_pads(x.shape[2:], window, strides, "SAME")]
    margins = [(before, after + (step - 1) * ceil_mode) for (before, after), step in zip(padding, strides, strict=True)]
    if is_max:
        return jnp.maximum(_maximum(x, window, strides, margins, (1,) * len(window)), jnp.finfo(x.dtype).min)
    if not exclusive and any(before != after for before, after in padding):
        return NotImplemented
    return _average(x, window, strides, margins, [(0, 0)] * len(window) if exclusive else padding)


def _resize(x: Array, sizes: Shape | None, scales: Sequence[float | None], mode: str, coordinates: str) -> Any:
    """With `scales`, positions follow from those and not from the rounded sizes."""
    lengths = x.shape[2:]
    if all(scales):
        # ONNX multiplies the sizes in single precision. That is exact only for a simple fraction.
        fractions = [Fraction(scale) for scale in scales]  # type: ignore[arg-type]
        scaled = tuple(length * f.numerator // f.denominator for length, f in zip(lengths, fractions, strict=True))
        if any(f.denominator > 256 for f in fractions) or (sizes and tuple(sizes) != scaled):
            return NotImplemented
        sizes = scaled
    if sizes is None or (mode == "cubic" and x.ndim != 4) or (any(scales) and not all(scales)):
        return NotImplemented
    is_enlarged_evenly = all(size % length == 0 for size, length in zip(sizes, lengths, strict=True))
    if mode == "nearest" and not is_enlarged_evenly:  # a position on a boundary could round the other way
        return NotImplemented
    shape = (*x.shape[:2], *sizes)
    attributes = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}

    def write(b: Builder, x: Operand) -> list[Operand]:
        if all(scales) and coordinates != "align_corners":
            return [b.op("Resize", x, None, np.array([1, 1, *scales], np.float32), **attributes)]
        return [b.op("Resize", x, None, None, b.sizes(shape), **attributes)]

    return write_nodes(write, x, shapes=[shape])[0]


def _output_sizes(x: Array, output_size: Ints | None) -> Shape | None:
    return per_axis(output_size, x.ndim - 2) if output_size else None


def upsample_nearest(offset: float, x: Array, output_size: Ints | None, *scales: Any, **named: Any) -> Any:
    sizes, factors = _output_sizes(x, output_size), scale_factors(x.ndim - 2, scales, named)
    y = _resize(x, sizes, factors, "nearest", "asymmetric")
    if y is not NotImplemented or sizes is None or any(factors):
        return y
    for axis, size in enumerate(sizes, 2):
        step = jnp.asarray(x.shape[axis], jnp.float32) / jnp.asarray(size, jnp.float32)
        x = jnp.take(x, ((jnp.arange(size, dtype=jnp.float32) + offset) * step).astype(int), axis, mode="clip")
    return x


def upsample_smoothly(
    mode: str, x: Array, output_size: Ints | None, align_corners: bool, *scales: Any, **named: Any
) -> Any:
    coordinates = "align_corners" if align_corners else "half_pixel"
    return _resize(x, _output_sizes(x, output_size), scale_factors(x.ndim - 2, scales, named), mode, coordinates)


for _rank in (1, 2, 3):
    on_images(f"upsample_nearest{_rank}d", options=(0.0,))(upsample_nearest)
    on_images(f"_upsample_nearest_exact{_rank}d", options=(0.5,))(upsample_nearest)
on_images("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", options=("linear",))(upsample_smoothly)
on_images("upsample_bicubic2d", options=("cubic",))(upsample_smoothly)


@on_images("paddle.resize")
def paddle_resize(
    x: Array, sizes: Shape | None, scales: Sequence[float], method: str, align_corners: bool, half_pixel: bool
) -> Any:
    if method == "nearest" and (align_corners or not half_pixel):
        return NotImplemented
    mode = {"nearest": "nearest", "bicubic": "cubic"}.get(method, "linear")
    coordinates = "half_pixel" if half_pixel and mode != "nearest" else "asymmetric"
    if not is_symbolic(*sizes or ()) and 1 in (sizes or ()):  # Paddle then reads the first element
        return NotImplemented
    factors: Sequence[Any] = scales or [None] * (x.ndim - 2)
    return _resize(x, sizes or None, factors, mode, "align_corners" if align_corners else coordinates)


@on_images("pad")
def pad(x: Array, pad: Shape, mode: str = "constant", value: float | None = None) -> Any:
    margins = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    if mode not in ("reflect", "replicate") or not are_plain(margins):
        return NotImplemented
    shape = tuple(length + sum(pair) for length, pair in zip(x.shape, margins, strict=True))
    return node("Pad", x, jnp.array(pads_attribute(margins)), shape=shape, mode=MODES[mode])
