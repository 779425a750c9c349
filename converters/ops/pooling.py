"""Pooling over sliding and adaptive windows."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from converters.ops.arguments import Ints, along, as_tuple, per_axis, spatial_axes
from converters.ops.facts import keeps_range
from converters.ops.indexing import in_range, spoiled_unless
from converters.ops.promotion import cast, integer, is_inexact, result_type, widened
from converters.ops.registry import operator
from converters.ops.tangents import with_gradient_of
from fusedops.kernels import pooling
from fusedops.kernels.devices import on_cpu
from fusedops.kernels.windows import Geometry

Positions = Int[np.ndarray, "windows taps"]
"""What each window reads along one axis. A window that is cut short repeats a position."""


class Slide(NamedTuple):
    """How a window moves along one axis."""

    length: int
    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def starts(self) -> np.ndarray:
        last = self.length + self.padding - self.extent
        if self.ceil_mode:  # a window may hang over the end, but must start inside the input
            last = min(last + self.stride, self.length) - 1
        if last < -self.padding:
            raise ValueError(f"A window of {self.extent} does not fit an axis of {self.length}")
        return np.arange(-self.padding, last + 1, self.stride)

    @property
    def pads(self) -> tuple[int, int]:
        return self.padding, max(int(self.starts[-1]) + self.extent - self.length, 0)

    @property
    def positions(self) -> Positions:
        positions = self.starts[:, None] + self.dilation * np.arange(self.taps)
        inside = (positions >= 0) & (positions < self.length)
        return np.where(inside, positions, np.take_along_axis(positions, inside.argmax(1)[:, None], 1))

    def counts(self, with_padding: bool) -> np.ndarray:
        margin = self.padding if with_padding else 0
        return np.minimum(self.starts + self.taps, self.length + margin) - np.maximum(self.starts, -margin)


def slides(
    x: Array, axes: list[int], kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints = 1,
    ceil_mode: bool = False,
) -> dict[int, Slide]:  # fmt: skip
    options = (
        per_axis(option, len(axes)) for option in (kernel_size, as_tuple(stride) or kernel_size, padding, dilation)
    )
    return {
        axis: Slide(x.shape[axis], taps, step, pad, gap, ceil_mode)
        for axis, taps, step, pad, gap in zip(axes, *options, strict=True)
    }


def _reduce(x: Array, windows: dict[int, Slide], identity: float, combine: Callable[[Array, Array], Array]) -> Array:
    every = [windows.get(axis, Slide(1)) for axis in range(x.ndim)]
    taps, strides, pads = zip(*((slide.taps, slide.stride, slide.pads) for slide in every), strict=True)
    return lax.reduce_window(x, np.array(identity, x.dtype), combine, taps, strides, pads)


def _max_pool_on_cpu(x: Array, windows: dict[int, Slide]) -> Array:
    taps, strides, pads, dilation = zip(
        *((s.taps, s.stride, s.pads, s.dilation) for s in windows.values()), strict=True
    )
    *batch, channels = (axis for axis in range(x.ndim) if axis not in windows)
    order = (*batch, *windows, channels)
    images = x.transpose(order) if batch else x.transpose(order)[None]
    y = pooling.max_pool(images, Geometry(taps, strides, pads, dilation))
    return (y if batch else y[0]).transpose(np.argsort(order))


def _first_maxima(x: Array, windows: Mapping[int, Positions | Array]) -> tuple[Array, Array]:
    """Each window's first largest element, and its index among the flattened pooled axes."""
    pooled = [length if axis in windows else 1 for axis, length in enumerate(x.shape)]
    indices = jnp.broadcast_to(jnp.arange(math.prod(pooled), dtype=integer()).reshape(pooled), x.shape)
    for axis, positions in reversed(list(windows.items())):
        x, indices = jnp.take(x, positions, axis), jnp.take(indices, positions, axis)
        best = x.argmax(axis + 1, keepdims=True)
        x, indices = (jnp.take_along_axis(taken, best, axis + 1).squeeze(axis + 1) for taken in (x, indices))
    return x, indices


def max_pool_with_indices(
    rank: int, x: Array, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:  # fmt: skip
    windows = slides(x, spatial_axes(x, rank), kernel_size, stride, padding, dilation, ceil_mode)
    return _first_maxima(x, {axis: slide.positions for axis, slide in windows.items()})


def max_pool(
    rank: int, x: Array, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, dilation: Ints = 1,
    ceil_mode: bool = False, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    windows = slides(x, spatial_axes(x, rank, channels_last), kernel_size, stride, padding, dilation, ceil_mode)
    if is_inexact(x.dtype) and x.size and on_cpu() and math.prod(s.taps for s in windows.values()) <= pooling.MOST_TAPS:
        return _max_pool_on_cpu(cast(x), windows)
    if is_inexact(x.dtype) and math.prod(as_tuple(dilation)) == 1:  # JAX cannot differentiate a dilated window
        return _reduce(cast(x), windows, -math.inf, lax.max)
    return _first_maxima(x, {axis: slide.positions for axis, slide in windows.items()})[0]


def avg_pool(
    rank: int, x: Array, kernel_size: Ints, stride: Ints = (), padding: Ints = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None, *, channels_last: bool = False,
) -> Array:  # fmt: skip
    windows = slides(x, spatial_axes(x, rank, channels_last), kernel_size, stride, padding, ceil_mode=ceil_mode)
    sums = _reduce(widened(x), windows, 0, lax.add)
    counts = math.prod(along(slide.counts(count_include_pad), axis, x) for axis, slide in windows.items())
    return (sums / (divisor_override or counts)).astype(result_type(x))


def _adaptive(length: int, count: int) -> tuple[Positions, np.ndarray]:
    """The positions of `count` windows that cover an axis, and how many of each window's are distinct."""
    starts, stops = np.arange(count) * length // count, -(np.arange(1, count + 1) * -length // count)
    return np.minimum(starts[:, None] + np.arange(max(stops - starts)), stops[:, None] - 1), stops - starts


def adaptive_avg_pool(rank: int, x: Array, output_size: Ints, *, channels_last: bool = False) -> Array:
    y = widened(x)
    for axis, count in zip(spatial_axes(x, rank, channels_last), per_axis(output_size, rank), strict=True):
        length = x.shape[axis]
        if length % count == 0:
            y = y.reshape(*y.shape[:axis], count, length // count, *y.shape[axis + 1 :]).mean(axis + 1)
        else:
            positions, sizes = _adaptive(length, count)
            distinct = np.where(np.arange(positions.shape[1]) < sizes[:, None], positions, length)
            y = jnp.take(y, distinct, axis, fill_value=0).sum(axis + 1) / along(sizes, axis, y)
    return y.astype(result_type(x))


def adaptive_max_pool(rank: int, x: Array, output_size: Ints) -> tuple[Array, Array]:
    counts = zip(spatial_axes(x, rank), per_axis(output_size, rank), strict=True)
    return _first_maxima(x, {axis: _adaptive(x.shape[axis], count)[0] for axis, count in counts})


def _fractional_positions(length: int, count: int, taps: int, sample: Array) -> Array:
    """Windows whose distance is a fraction. A `sample` between 0 and 1 says how their starts are rounded."""
    distance = np.float32(length - taps) / np.float32(max(count - 1, 1))
    starts = ((jnp.arange(count) + sample) * distance).astype(integer()) - (sample * distance).astype(integer())
    return starts.at[-1].set(length - taps)[:, None] + jnp.arange(taps)[None]


def fractional_max_pool(
    rank: int, x: Array, kernel_size: Ints, output_size: Ints, random_samples: Array
) -> tuple[Array, Array]:
    """Each channel of each image has samples of its own, one for each axis."""
    lengths, counts, taps = x.shape[-rank:], per_axis(output_size, rank), per_axis(kernel_size, rank)

    def pool(plane: Array, samples: Array) -> tuple[Array, Array]:
        samples = samples[::-1] if rank == 2 else samples  # only there does the width come first
        return _first_maxima(plane, dict(enumerate(map(_fractional_positions, lengths, counts, taps, samples))))

    planes = x.reshape(-1, *lengths)
    maxima, indices = jax.vmap(pool)(planes, random_samples.reshape(-1, rank)[: planes.shape[0]])
    shape = *x.shape[:-rank], *counts
    return maxima.reshape(shape), indices.reshape(shape)


for _rank in (1, 2, 3):
    operator(f"max_pool{_rank}d", int8_range=keeps_range)(functools.partial(max_pool, _rank))
    operator(f"max_pool{_rank}d_with_indices")(functools.partial(max_pool_with_indices, _rank))
    operator(f"avg_pool{_rank}d", int8_range=keeps_range)(functools.partial(avg_pool, _rank))
    operator(f"adaptive_avg_pool{_rank}d", int8_range=keeps_range)(functools.partial(adaptive_avg_pool, _rank))
    operator(f"adaptive_max_pool{_rank}d", int8_range=keeps_range)(functools.partial(adaptive_max_pool, _rank))
for _rank in (2, 3):
    operator(f"fractional_max_pool{_rank}d")(functools.partial(fractional_max_pool, _rank))
    operator(f"_adaptive_avg_pool{_rank}d", int8_range=keeps_range)(functools.partial(adaptive_avg_pool, _rank))


@operator("max_unpool2d", "max_unpool3d")
def max_unpool(x: Array, indices: Array, output_size: Ints, stride: Ints = (), padding: Ints = ()) -> Array:
    """Puts each maximum back where `indices` says that it was found."""
    size = as_tuple(output_size)
    leading = x.shape[: -len(size)]
    flat = math.prod(leading), math.prod(x.shape[-len(size) :])
    values = cast(x).reshape(flat)
    places = jnp.zeros((flat[0], math.prod(size)), x.dtype).at[jnp.arange(flat[0])[:, None], indices.reshape(flat)]
    # Overlapping windows may name one place twice. It is written once, but each of them gets its gradient.
    y = with_gradient_of(places.set(lax.stop_gradient(values)), places.add(values)).reshape(*leading, *size)
    return spoiled_unless(in_range(indices, math.prod(size)), y)
