"""Indexing at positions that are not constants. Each function has its operator's name and arguments."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from converters.model.runtime.control import lists
from converters.model.runtime.control.numbers import NeedsValue, Scheduled, Turns, at_turn
from converters.model.runtime.handles import Handle, unwrap
from converters.ops.indexing import in_range, spoiled_unless

Position = int | Scheduled | Handle


def _checked(index: Position, length: int) -> Array:
    """A position that depends on a tensor cannot raise an error. Out of range, `select` gives NaN."""
    if not isinstance(index, Scheduled):
        return jnp.asarray(unwrap(index))
    if not all(-length <= value < length for value in index.values()):
        raise IndexError(f"an index is out of range for an axis of length {length}")
    return index.traced().read()


def select(x: Handle, dim: int, index: Position) -> Handle:
    axis = dim % len(x.shape)
    position = _checked(index, x.shape[axis])
    is_valid = in_range(position, x.shape[axis], wraps=True) if isinstance(index, Handle) else True

    def take(base: Array) -> Array:
        return spoiled_unless(is_valid, jax.lax.dynamic_index_in_dim(base, position, axis, keepdims=False))

    def put(base: Array, view: Array) -> Array:
        return spoiled_unless(is_valid, jax.lax.dynamic_update_index_in_dim(base, view, position, axis))

    return x.view("select", take, take(x.read()), put)


def _window(x: Handle, axis: int, start: Array, size: int) -> Handle:
    take = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=axis)
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=axis)
    return x.view("slice", take, take(x.read()), put)


def _shared_turns(bounds: Sequence[Any]) -> Turns:
    owners = {bound.turns for bound in bounds if isinstance(bound, Scheduled)}
    if len(owners) != 1 or any(isinstance(bound, Handle) for bound in bounds):
        raise NeedsValue("the size of a slice depends on a tensor's value")
    return owners.pop()


def slice_along(x: Handle, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Handle:
    axis, turns = dim % len(x.shape), _shared_turns((start, end, step))

    def span(turn: int) -> range:
        return range(x.shape[axis])[at_turn(start, turn) : at_turn(end, turn) : at_turn(step, turn)]

    spans = Scheduled(turns, span).values()
    if any(len(each) != len(spans[0]) or each.step != 1 for each in spans):
        raise NeedsValue("the size of a slice depends on the iteration of a loop")
    first = Scheduled(turns, lambda turn: span(turn).start)
    return _window(x, axis, first.traced().read(), len(spans[0]))


def narrow(x: Handle, dim: int, start: Position, length: Any) -> Handle:
    if not isinstance(length, int):
        raise NeedsValue("the size of a slice depends on a tensor's value")
    axis = dim % len(x.shape)
    size = x.shape[axis]
    if isinstance(start, Scheduled) and any(value % size + length > size for value in start.values()):
        raise IndexError(f"{length} elements are out of range for an axis of length {size}")
    return _window(x, axis, _checked(start, size), length)


def _refuse_write(array: Array) -> None:
    raise NeedsValue("it writes to an item of a list that an index chooses")


def getitem(items: Sequence[Any], index: Position) -> Handle:
    if not isinstance(items, list | tuple) or not lists.are_alike(items):
        raise NeedsValue("an index chooses between items of different shapes")
    item = Handle(jax.lax.dynamic_index_in_dim(lists.stacked(items), _checked(index, len(items)), keepdims=False))
    item.on_write = _refuse_write  # it is a copy
    return item
