"""Depthwise convolution for the CPU, where XLA's own is not vectorised.

The result and both gradients are each a sum of shifted slices, which XLA turns into one loop along the channels.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from fusedops.kernels.devices import vary_together
from fusedops.kernels.windows import Geometry, Image, pad, shifted_slices

Kernel = Float[Array, "*window channels"]

_TILE = 25
"""The most output positions that the kernel's gradient sums at a time. Each is a term of the compiled program."""


def _correlate(x: Image, taps: Image, strides: tuple[int, ...], dilation: tuple[int, ...]) -> Image:
    """Without padding. `taps` has a batch of 1, or that of `x`."""
    window = taps.shape[1:-1]
    slices = shifted_slices(x, Geometry(window, strides, (), dilation))
    weights = (lax.slice(taps, [0, *tap, 0], [len(taps), *np.add(tap, 1), x.shape[-1]]) for tap in np.ndindex(window))
    return functools.reduce(operator.add, map(lax.mul, slices, weights))


def _input_gradient(d_y: Image, kernel: Kernel, size: tuple[int, ...], g: Geometry) -> Image:
    covered = np.subtract(d_y.shape[1:-1], 1) * g.strides + 1
    spread = pad(d_y, g.reach - g.before, size + g.before - covered, np.subtract(g.strides, 1))
    return _correlate(spread, jnp.flip(kernel, range(len(size)))[None], (1,) * len(size), g.dilation)


def _kernel_gradient(d_y: Image, x: Image, g: Geometry) -> Kernel:
    """Correlates `x` with `d_y`, a tile at a time. Autodiff would store and then sum a whole image for each tap."""
    (batch, *size, channels), rank = d_y.shape, d_y.ndim - 2
    counts = -(-np.array(size) // round(_TILE ** (1 / rank)))
    tile = -(-np.array(size) // counts)
    tiles = pad(d_y, 0, counts * tile - size).reshape(batch, *np.ravel([counts, tile], "F"), channels)
    tiles = jnp.moveaxis(tiles, range(1, 2 * rank, 2), range(rank)).reshape(-1, batch, *tile, channels)
    x = pad(x, g.before, (counts * tile - 1) * g.strides + 1 + g.reach - g.before - x.shape[1:-1])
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
    return _correlate(pad(x, *np.transpose(g.padding)), kernel[None], g.strides, g.dilation)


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
