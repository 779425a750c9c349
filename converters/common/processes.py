"""Saving and exporting a model whose weights are split over several processes, under `jax.distributed`.

Every process must make the same call, since each has only its own shards. A model that each process has whole is
written by whichever process asks, without the others.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from converters.common.errors import ConversionError
from converters.common.lazy import LazyArray, computed
from converters.common.trees import nested_map

_DONE, _FAILED = -1, -2


def _is_split(array: Any) -> bool:
    return isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated)


def is_sharded(module: nnx.Module) -> bool:
    return any(isinstance(x, jax.Array) and not x.is_fully_replicated for x in jax.tree.leaves(nnx.state(module)))


def gather(array: Any) -> np.ndarray:
    """The whole array, on this host."""
    array = computed(array)
    if _is_split(array):
        return multihost_utils.process_allgather(array, tiled=True)
    if isinstance(array, jax.Array) and array.is_fully_replicated:
        array = array.addressable_data(0)
    if isinstance(array, jax.Array) and [device.platform for device in array.devices()] != ["cpu"]:
        # JAX keeps the host's copy for as long as the array lives, so that must not be the model's own array.
        array = jax.device_put(array, may_alias=False)
    return np.asarray(array)


def gathered_later(array: Any) -> LazyArray:
    return LazyArray(tuple(array.shape), np.dtype(array.dtype), lambda: gather(array))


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
    write_tensors_once(module, {}, lambda _: write())


def write_tensors_once(
    module: nnx.Module, tensors: Mapping[str, LazyArray], write: Callable[[Mapping[str, LazyArray]], object]
) -> None:
    """As `write_once`. Whenever `write` reads one of the tensors that it gets, the other processes join in."""
    if jax.process_count() == 1 or not any(map(_is_split, jax.tree.leaves(nnx.state(module)))):
        write(tensors)
    elif jax.process_index() == 0:
        _lead(tensors, write)
    else:
        _follow(list(tensors.values()))


def _lead(tensors: Mapping[str, LazyArray], write: Callable[[Mapping[str, LazyArray]], object]) -> None:
    def announcing(position: int, tensor: LazyArray) -> LazyArray:
        def read() -> np.ndarray:
            _from_process_0(position)
            return gather(tensor)

        return dataclasses.replace(tensor, read=read)

    outcome = _FAILED
    try:
        write({name: announcing(position, tensor) for position, (name, tensor) in enumerate(tensors.items())})
        outcome = _DONE
    finally:
        _from_process_0(outcome)


def _follow(tensors: list[LazyArray]) -> None:
    while (position := _from_process_0(0)) >= 0:
        with contextlib.suppress(ConversionError):  # process 0 gets the same, and then tells the others
            gather(tensors[position])
    if position == _FAILED:
        raise ConversionError("Process 0 could not write the model. Its own error says why.")


def _from_process_0(number: int) -> int:
    return int(multihost_utils.broadcast_one_to_all(np.int32(number)))
