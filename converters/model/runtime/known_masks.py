"""Written source passes a mask around as a plain array. This remembers what the array was made of.

So attention can still leave out the keys outside a window, and the array is then never computed under `jit`. An array
cannot change, so the record stays true. Code that makes another array of it just gets no record.
"""

import weakref

import jax
import jax.numpy as jnp

from converters.ops.masks import Mask

_MASKS: dict[int, Mask] = {}


def as_array(mask: Mask) -> jax.Array:
    array = jnp.array(mask.dense())  # a new one, which no other mask has
    _MASKS[id(array)] = mask
    weakref.finalize(array, _MASKS.pop, id(array), None)
    return array


def mask_behind(array: object) -> Mask | None:
    return _MASKS.get(id(array))
