"""A checksum of an array's values, which is the same on every device and for every sharding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from converters.common.lazy import LazyArray, computed

_CHUNK = 2**16
"""So many items stay in the processor's cache."""


def checksum(array: Array | np.ndarray | LazyArray) -> int:
    """A sum of the bit patterns, weighted by their places."""
    array = computed(array)
    if isinstance(array, jax.Array) and [device.platform for device in array.devices()] != ["cpu"]:
        return int(_on_devices(array))
    return _on_host(np.asarray(array))  # compiling for each shape would take longer than the sums


def _weighted_sum(values: Array | np.ndarray, places: Array | np.ndarray) -> UInt32[Array, ""]:
    bits: Any = values.real.astype(np.float32).view(np.uint32)
    bits ^= bits >> 16  # the lower half of a bfloat16's is zero
    return (bits * (2 * places + 1)).sum(dtype=np.uint32)


@jax.jit
def _on_devices(array: Array) -> UInt32[Array, ""]:
    places = jnp.uint32(0)
    for size, index in zip(array.shape, jnp.indices(array.shape, jnp.uint32, sparse=True), strict=True):
        places = places * size + index
    return _weighted_sum(array, places)


def _on_host(array: np.ndarray) -> int:
    values, total = array.reshape(-1), 0
    offsets = np.arange(min(values.size, _CHUNK), dtype=np.uint32)
    for start in range(0, values.size, _CHUNK):
        chunk = values[start : start + _CHUNK]
        total += int(_weighted_sum(chunk, offsets[: chunk.size] + start % 2**32))
    return total % 2**32
