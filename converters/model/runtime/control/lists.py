"""Lists with one tensor for each turn of a loop. Each is kept as one array, so a long one compiles as fast."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array
from numpy.lib.array_utils import normalize_axis_index

from converters.model.runtime.control.numbers import NeedsValue, Scheduled, Turns, at_turn
from converters.model.runtime.handles import Handle
from converters.ops.deferred import Deferred
from converters.ops.views import select


class Row(Deferred):
    """`whole[index]`, taken only if something reads it alone."""

    def __init__(self, whole: Array, index: int, take: Callable[[], Array]) -> None:
        super().__init__(whole.shape[1:], whole.dtype, take)  # not cached: it may be read inside a branch first
        self.whole, self.index = whole, index


def rows_of(whole: Array) -> list[Handle]:
    return [Handle(Row(whole, index, functools.partial(select, whole, 0, index))) for index in range(whole.shape[0])]


def unbind(x: Handle, dim: int = 0) -> list[Handle]:
    """Like the operator, but it splits `x` only if a part is read alone."""
    whole = jnp.moveaxis(x.read(), dim, 0)
    splits: list[tuple[Any, Sequence[Array]]] = []

    def row(index: int) -> Array:
        # One split has a cheaper gradient than a slice for each row. It is valid only in the trace that made it.
        trace = get_opaque_trace_state()
        if not splits or splits[0][0] != trace:
            splits[:] = [(trace, jnp.unstack(whole))]
        return splits[0][1][index]

    views = []
    for index in range(whole.shape[0]):
        take = functools.partial(select, dim=dim, index=index)
        views.append(x.view("unbind", take, Row(whole, index, functools.partial(row, index))))
    return views


def _row(item: Any) -> Row | None:
    deferred = item.deferred if isinstance(item, Handle) else None
    return deferred if isinstance(deferred, Row) else None


def has_rows(items: Any) -> bool:
    return isinstance(items, list) and any(map(_row, items))


def are_alike(items: Sequence[Any]) -> bool:
    return all(isinstance(item, Handle) for item in items) and len({item.shape_and_dtype() for item in items}) == 1


def stacked(items: Sequence[Handle]) -> Array:
    """Tensors that `are_alike`, along a new first axis."""
    pieces: list[Array] = []
    starts: dict[int, int] = {}  # where the rows of each whole array lie once the pieces are joined
    order, length = [], 0
    for item in items:
        row = _row(item)
        piece = row.whole if row else item.read()[None]
        if id(piece) not in starts:
            starts[id(piece)] = length
            pieces.append(piece)
            length += piece.shape[0]
        order.append(starts[id(piece)] + (row.index if row else 0))
    joined = jnp.concatenate(pieces)
    if order == list(range(order[0], order[0] + len(order))):
        return jax.lax.slice_in_dim(joined, order[0], order[-1] + 1)
    return joined[np.array(order)]


def stack(tensors: Sequence[Handle], dim: int = 0) -> Handle:
    return Handle(jnp.moveaxis(stacked(tensors), 0, dim))


def cat(tensors: Sequence[Handle], dim: int = 0) -> Handle:
    shape = list(tensors[0].shape)
    axis = normalize_axis_index(dim, len(shape))
    shape[axis] *= len(tensors)
    return Handle(jnp.moveaxis(stacked(tensors), 0, axis).reshape(shape))


class GrowingList:
    """Stands for a list that a compiled loop appends to. The body can read its last item, and what it adds itself."""

    def __init__(self, turns: Turns, first_length: int, last: list[Any], growth: int | None) -> None:
        """`growth` is the number of items that each turn adds, once a trial has shown it."""
        self.turns, self.first_length, self.growth = turns, first_length, growth
        self.items = list(last)
        self._inherited = len(last)
        self._distances: list[Scheduled] = []
        """From the end of the list to each item that the body has read or written."""

    @property
    def added(self) -> list[Any]:
        return self.items[self._inherited :]

    def __bool__(self) -> bool:
        raise NeedsValue("it tests a list that grows in a loop")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__

    def append(self, item: Any) -> "GrowingList":
        self.items.append(item)
        return self

    def extend(self, items: Sequence[Any]) -> "GrowingList":
        self.items.extend(items)
        return self

    def length(self) -> Scheduled:
        so_far = len(self.added)

        def at(turn: int) -> int:
            # A trial is asked about later turns only after it has ended, when `added` holds a whole turn's items.
            growth = len(self.added) if self.growth is None else self.growth
            return self.first_length + turn * growth + so_far

        return Scheduled(self.turns, at)

    def read(self, index: Any) -> Any:
        from_end = self._from_end(index)
        if not -len(self.items) <= from_end < 0:
            raise NeedsValue("it reads what an earlier iteration of a loop added to a list")
        return self.items[from_end]

    def write(self, index: Any, item: Any) -> None:
        """Paddle appends by writing just past the end."""
        if self._from_end(index) != 0:
            raise NeedsValue("it replaces an item of a list that grows in a loop")
        self.append(item)

    def _from_end(self, index: Any) -> int:
        if isinstance(index, int) and index < 0:
            return index
        if not isinstance(index, int | Scheduled):
            raise NeedsValue("it indexes a growing list with a tensor's value")
        length = self.length()
        self._distances.append(Scheduled(self.turns, lambda turn: at_turn(index, turn) - length.at(turn)))
        return self._distances[-1].at(0)

    def check_distances(self) -> None:
        """The body was traced for those of the first turn."""
        if any(len(set(distance.values())) > 1 for distance in self._distances):
            raise NeedsValue("it reads what an earlier iteration of a loop added to a list")
