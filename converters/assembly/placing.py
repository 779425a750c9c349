"""Moves a finished model's tensors to their devices. Until then its Variables hold NumPy views of the source.

Each tensor is brought straight into its final layout, dtype and shards, one at a time. So loading needs little more
memory than the weights that this process keeps.
"""

import ctypes
import gc
import math
import mmap
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from flax.typing import Dtype
from numpy.lib.array_utils import byte_bounds

from converters.assembly.dtypes import stored_dtype
from converters.assembly.shardings import ShardingOption, shardings_for
from converters.common.trees import nested_map
from converters.formats.mapping import in_chunks
from fusedops.kernels.devices import default_device

_LARGE = 2**25
"""In bytes. For smaller models, collecting garbage would take longer than loading."""
_ALIGNMENT = 64
"""On a CPU, JAX takes over an array that is aligned so, and copies any other."""
_MOST_TO_DOUBLE = 2 / 3
"""Of a model's bytes. A second copy of a larger tensor would nearly double the memory that loading needs."""


class Disposable(NamedTuple):
    """A live module that only we hold. Loading it empties its weights one by one, to make room for ours."""

    module: Any


def place(model: nnx.Module, sharding: ShardingOption, param_dtype: Dtype | None, *, empties_source: bool) -> None:
    nodes = nnx.iter_graph(model)  # a tied weight comes once, under the path that it has in `nnx.state`
    variables = {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Variable)}
    shardings = shardings_for(variables, sharding, param_dtype)
    unplaced = {path: _addresses(variable.get_value()) for path, variable in variables.items()}
    total = sum(map(len, unplaced.values()))
    if total > _LARGE:
        # What was read and not mapped is freed as it is placed, but only once the conversion's own objects are gone.
        # Those are still young, as `load_model` collects rarely.
        gc.collect(generation=1)
    # A tensor is held twice for a moment, so the large ones come while a mapped file still leaves room for that.
    for path in sorted(variables, key=lambda path: -len(unplaced[path])):
        variable, addresses = variables[path], unplaced.pop(path)
        empties = empties_source and isinstance(variable, nnx.Param) and not _overlaps(addresses, unplaced.values())
        may_double = len(addresses) <= _MOST_TO_DOUBLE * total
        target = _Target(variable, shardings[path], param_dtype, empties, may_double)
        variable.set_value(nested_map(target.put, variable.get_value()))
    if total > _LARGE:
        _trim_heap()


class _Target(NamedTuple):
    """Where one Variable's arrays go."""

    variable: nnx.Variable
    sharding: jax.NamedSharding | None
    param_dtype: Dtype | None
    empties_source: bool
    may_double: bool

    def put(self, value: Any) -> Any:
        if isinstance(value, jax.Array) and self.sharding is not None:  # a random stream's key or count
            return jax.device_put(value, self.sharding)
        if not isinstance(value, np.ndarray | np.generic):
            return value
        array = np.asarray(value)
        dtype = stored_dtype(self.variable, array.dtype, self.param_dtype)
        copies: dict[str, np.ndarray] = {}

        def copy_of_shard(index: Any) -> np.ndarray:
            if (key := repr(index)) not in copies:  # several devices may hold the same shard
                copies[key] = _copy(array[*index, ...], dtype, self.empties_source and array.flags.forc)
            return copies[key]

        if self.sharding is None:
            placed = jax.device_put(copy_of_shard(()))
            if self.may_double and default_device().platform == "cpu":
                # Memory that JAX has taken over cannot be donated, so the first step of training would hold it twice.
                placed = jax.device_put(placed, may_alias=False)
        else:
            placed = jax.make_array_from_callback(array.shape, self.sharding, copy_of_shard, dtype)
        if self.empties_source:
            _empty(_addresses(array))
        # Otherwise the copies on the host would pile up while an accelerator takes them in.
        return jax.block_until_ready(placed)


def _copy(array: np.ndarray, dtype: np.dtype, empties_source: bool) -> np.ndarray:
    size = math.prod(array.shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, dtype, buffer=memory, offset=-memory.ctypes.data % _ALIGNMENT)
    for chunk in in_chunks(array):
        with np.errstate(over="ignore"):
            copy[chunk] = array[chunk]
        if empties_source and array[chunk].flags.forc:  # a chunk with gaps has other shards in them
            _empty(_addresses(array[chunk]))
    return copy


def _trim_heap() -> None:
    """Has glibc return the memory that the conversion has freed. Arrays are too large to ever use it again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


def _addresses(value: Any) -> range:
    return range(*byte_bounds(value)) if isinstance(value, np.ndarray) else range(0)


def _overlaps(addresses: range, others: Iterable[range]) -> bool:
    return any(other.start < addresses.stop and addresses.start < other.stop for other in others)


def _empty(addresses: range) -> None:
    """Returns the whole pages among them to the system, and what they held is lost.

    Dropping the tensor would not do: transformers keeps all of a checkpoint's tensors in one map of its file.
    """
    start = addresses.start + -addresses.start % mmap.PAGESIZE
    stop = addresses.stop - addresses.stop % mmap.PAGESIZE
    if start < stop and sys.platform != "win32":
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)
