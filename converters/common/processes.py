"""Saving and exporting a model whose weights are split over several processes, under `jax.distributed`.

Every process must make the same call, since each has only its own shards. A model that each process has whole is
written by whichever process asks, without the others.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from converters.common.errors import ConversionError
from converters.common.trees import nested_map


def _is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def gather(array: Any) -> np.ndarray:
    """The whole array, on this host."""
    return multihost_utils.process_allgather(array, tiled=True) if _is_split(array) else np.asarray(array)


def write_from_one_device(module: nnx.Module, inputs: Any, write: Callable[[Any, Any], object]) -> None:
    """For an export that traces the model. `write` gets it and `inputs` without their shardings, outside any mesh."""
    graphdef, state = nnx.split(module)
    on_a_mesh = [isinstance(getattr(x, "sharding", None), jax.NamedSharding) for x in jax.tree.leaves((state, inputs))]
    if not any(on_a_mesh) and jax.sharding.get_abstract_mesh().empty:
        write(module, inputs)
        return
    state = jax.tree.map(_on_one_device, state)
    inputs = nested_map(functools.partial(jax.tree.map, _on_one_device), inputs)

    def write_without_mesh() -> None:
        with jax.set_mesh(None):
            write(nnx.merge(graphdef, state), inputs)

    write_once(module, write_without_mesh)


def _on_one_device(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return array
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    whole = gather(jax.random.key_data(array) if is_key else array)
    with jax.set_mesh(None):
        placed = jnp.asarray(whole)
        return jax.random.wrap_key_data(placed, impl=jax.random.key_impl(array)) if is_key else placed


def write_once(module: nnx.Module, write: Callable[[], object]) -> None:
    """For a split model, only process 0 writes. The others wait for it, and fail if it has."""
    if jax.process_count() == 1 or not any(map(_is_split, jax.tree.leaves(nnx.state(module)))):
        write()
        return
    is_written = False
    try:
        if jax.process_index() == 0:
            write()
            is_written = True
    finally:
        is_written = bool(multihost_utils.broadcast_one_to_all(np.int32(is_written)))
    if not is_written:
        raise ConversionError("Process 0 could not write the model. Its own error says why.")
