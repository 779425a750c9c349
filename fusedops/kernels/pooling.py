"""Max pooling of channels-last images on the CPU, where XLA's own trains nine times as slowly."""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from fusedops.kernels import backends, native
from fusedops.kernels.windows import Geometry, Image, tap_slices

MOST_TAPS = 27
"""In XLA, each tap is a term of the compiled program."""


def max_pool(x: Image, geometry: Geometry) -> Image:
    """Of equal values the first gets the gradient. The padding never wins."""
    implementation = backends.resolve(None)
    if native.applies(implementation, x, pays=lambda: x.shape[-1] >= 4 and math.prod(x.shape[1:]) >= 1024, widens=True):
        kernel = native.MaxPool(is_required=implementation == "native", in_xla=_largest_slice, geometry=geometry)
        return native.run(kernel, x)[0]
    return _largest_slice(x, geometry)


def _largest_slice(x: Image, geometry: Geometry) -> Image:
    margins = [(0, 0, 0), *((before, after, 0) for before, after in geometry.padding), (0, 0, 0)]
    padded = lax.pad(x, np.array(-np.inf, x.dtype), margins)
    shifted = tap_slices(padded, (1, *geometry.window, 1), (1, *geometry.strides, 1), (1, *geometry.dilation, 1))
    return functools.reduce(lambda best, new: jnp.where((new > best) | jnp.isnan(new), new, best), shifted)
