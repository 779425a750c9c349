"""Depthwise convolution for the CPU, where XLA's own is not vectorised.

The result and both gradients are each a sum of shifted slices, which XLA turns into one loop along the channels.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from fusedops.kernels.devices import vary_together

Image = Float[Array, "batch *space channels"]
Kernel = Float[Array, "*window channels"]

_TILE = 25
"""The most output positions that the kernel's gradient sums at a time. Each is a term of the compiled program."""


class Geometry(NamedTuple):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]

    @classmethod
    def of(
        cls, size: Sequence[int], window: Sequence[int], strides: Sequence[int],
        padding: str | Sequence[tuple[int, int]], dilation: Sequence[int] | None,
    ) -> "Geometry":  # fmt: skip
        unpadded = cls(tuple(window), tuple(strides), (), tuple(dilation or (1,) * len(window)))
        if isinstance(padding, str):
            padding = lax.padtype_to_pads(size, (unpadded.reach + 1).tolist(), strides, padding)
        return unpadded._replace(padding=tuple((before, after) for before, after in padding))

    def fits(self, size: Sequence[int]) -> bool:
        return bool(np.all(size + np.sum(self.padding, 1) > self.reach))

    @property
    def is_pointwise(self) -> bool:
        return max(self.window) == 1 and not np.any(self.padding)

    @property
    def is_contiguous(self) -> bool:
        """Whether it skips and crops nothing."""
        return max(*self.strides, *self.dilation) == 1 and bool(np.min(self.padding) >= 0)

    @property
    def reach(self) -> np.ndarray:
        return np.subtract(self.window, 1) * self.dilation

    @property
    def before(self) -> np.ndarray:
        return np.array(self.padding)[:, 0]


def _pad(x: Image, before: ArrayLike, after: ArrayLike, between: ArrayLike = 0) -> Image:
    spatial = np.broadcast_to(np.stack(np.broadcast_arrays(before, after, between), -1), (x.ndim - 2, 3))
    return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *map(tuple, spatial.tolist()), (0, 0, 0)])


def _correlate(x: Image, taps: Image, strides: tuple[int, ...], dilation: tuple[int, ...]) -> Image:
    """Without padding. `taps` has a batch of 1, or that of `x`."""
    window = taps.shape[1:-1]
    span = x.shape[1:-1] - np.subtract(window, 1) * dilation

    def term(tap: tuple[int, ...]) -> Image:
        start = np.multiply(tap, dilation)
        shifted = lax.slice(x, [0, *start, 0], [len(x), *(start + span), x.shape[-1]], [1, *strides, 1])
        return lax.mul(shifted, lax.slice(taps, [0, *tap, 0], [len(taps), *np.add(tap, 1), x.shape[-1]]))

    return functools.reduce(operator.add, map(term, np.ndindex(window)))


def _input_gradient(d_y: Image, kernel: Kernel, size: tuple[int, ...], g: Geometry) -> Image:
    covered = np.subtract(d_y.shape[1:-1], 1) * g.strides + 1
    spread = _pad(d_y, g.reach - g.before, size + g.before - covered, np.subtract(g.strides, 1))
    return _correlate(spread, jnp.flip(kernel, range(len(size)))[None], (1,) * len(size), g.dilation)


def _kernel_gradient(d_y: Image, x: Image, g: Geometry) -> Kernel:
    """Correlates `x` with `d_y`, a tile at a time. Autodiff would store and then sum a whole image for each tap."""
    (batch, *size, channels), rank = d_y.shape, d_y.ndim - 2
    counts = -(-np.array(size) // round(_TILE ** (1 / rank)))
    tile = -(-np.array(size) // counts)
    tiles = _pad(d_y, 0, counts * tile - size).reshape(batch, *np.ravel([counts, tile], "F"), channels)
    tiles = jnp.moveaxis(tiles, range(1, 2 * rank, 2), range(rank)).reshape(-1, batch, *tile, channels)
    x = _pad(x, g.before, (counts * tile - 1) * g.strides + 1 + g.reach - g.before - x.shape[1:-1])
    corners = np.indices(counts).reshape(rank, -1).T * tile * g.strides

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or transposing it would store the slices of all tiles
    def add_tile(total: Image, step: tuple[Array, Image]) -> tuple[Image, None]:
        corner, taps = step
        extent = (tile - 1) * g.strides + 1 + g.reach
        patch = lax.dynamic_slice(x, [0, *corner, 0], [batch, *extent, channels], allow_negative_indices=False)
        return total + _correlate(patch, taps, g.dilation, g.strides), None

    zeros = jnp.zeros_like(x, shape=(batch, *g.window, channels))
    return lax.scan(add_tile, zeros, (corners, tiles))[0].sum(0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _depthwise(x: Image, kernel: Kernel, g: Geometry) -> Image:
    return _correlate(_pad(x, *np.transpose(g.padding)), kernel[None], g.strides, g.dilation)


@_depthwise.defjvp
def _depthwise_jvp(g: Geometry, primals: tuple[Image, Kernel], tangents: tuple[Image, Kernel]) -> tuple[Image, Image]:
    """Reverse mode transposes this rule back into the two gradients. A `custom_vjp` would rule out forward mode."""
    (x, kernel), y = primals, _depthwise(*primals, g)

    def gradients(d_y: Image) -> tuple[Image, Kernel]:
        return _input_gradient(d_y, kernel, x.shape[1:-1], g), _kernel_gradient(d_y, x, g)

    return y, jax.linear_transpose(gradients, y)(tangents)[0]


@functools.partial(jax.jit, static_argnums=2)  # so that layers of one shape are traced once
def depthwise(x: Image, kernel: Kernel, geometry: Geometry) -> Image:
    """Convolves each channel with its own kernel. The window must fit in the padded image."""
    return _depthwise(*vary_together((x, kernel)), geometry)
