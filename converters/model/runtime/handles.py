"""Tensors that can be written to and viewed, on top of arrays that cannot."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from converters.common.errors import ConversionError
from converters.common.trees import nested_map
from converters.model.runtime.layout import ChannelsLast, array_in, in_source_layout
from converters.ops.deferred import Deferred
from converters.ops.views import MAY_COPY
from fusedops.kernels.boundaries import boundary

_REORDER = frozenset("permute transpose swapaxes swapdims t numpy_T mT movedim moveaxis".split())  # noqa: SIM905
_DETACH = frozenset({"detach", "data"})

_AMBIGUOUS = (
    "it writes in place to a tensor that may share memory with a reshaped one. That depends on strides that the file "
    "does not record. In the source, call `.clone()` before the write"
)
_MAYBE_SHARED = (
    "it writes in place to a tensor that may share memory with another. That depends on a branch or a loop that `jit` "
    "has compiled. In the source, call `.clone()` before the write"
)
_UNKNOWN_STRIDES = (
    "it depends on the strides of a tensor that was computed from a transposed one, which the file does not record; "
    "call `.contiguous()` on that tensor first"
)


class Handle:
    """One tensor of the source while a graph runs.

    A view remembers how it was taken from its base. It is taken again once the base has changed, and a write to it is
    scattered into the base.
    """

    # Only a view has these: its operator, how to take it again, and what its base then held.
    _op: str
    _take: Callable[[Any], Any]
    _seen: Any

    def __init__(self, array: Any, reordered: bool = False) -> None:
        self._array = array
        """An array, or a `Deferred` or a `ChannelsLast` that stands for one."""
        self.reordered = reordered
        """The source may have held it in another order than row by row."""
        self.on_write: Callable[[Any], None] | None = None
        """Set for a weight. Layers read their Variables themselves, so a write must reach those at once."""
        self.is_int32 = False
        """The source has int32 for it too. Any other int32 stands for the source's int64."""
        self._magnitude: tuple[Any, float] | None = None
        self._base: Handle | None = None
        self._put: Callable[[Any, Any], Any] | None = None
        self._twins: tuple[Handle, ...] = ()
        self._unreadable = ""
        """Why its elements cannot be told any more."""
        self._viewed = False

    def __str__(self) -> str:
        return f"a tensor of shape {self.shape}"

    def view(
        self, op: str, take: Callable[[Any], Any], array: Any, put: Callable[[Any, Any], Any] | None = None
    ) -> "Handle":
        """The view that `take` has just made of this tensor. `put(base, view)` is a faster way to write it back."""
        view = Handle(array, reordered=self.reordered or op in _REORDER)
        view._base, view._op, view._take, view._seen = self, op, take, self._current()
        view._put = put
        self._viewed = True
        return view

    def lineage(self) -> "list[Handle]":
        """Itself, the tensor that it is a view of, and so on."""
        return [self] if self._base is None else [self, *self._base.lineage()]

    def may_be(self, other: "Handle") -> None:
        """In the source, the two may share memory. So once one is written to, the other cannot be read."""
        root = other._root()
        self._twins += (root,)
        root._twins += (self,)

    def has_changed_from(self, state: dict[str, Any]) -> bool:
        """`state` is a copy of its `vars`. A write to a view counts as one to its base."""
        if self._base is not None:
            return state["_base"] is None
        return self._array is not state["_array"] or self._unreadable != state["_unreadable"]

    @property
    def is_concrete(self) -> bool:
        return not any(isinstance(array_in(handle._array), jax.core.Tracer | Deferred) for handle in self.lineage())

    @property
    def holds_floats(self) -> bool:
        """Whether it is a JAX array of floats, with nothing deferred about it."""
        return isinstance(array_in(self._array), jax.Array) and jnp.issubdtype(self._array.dtype, jnp.floating)

    @property
    def deferred(self) -> Deferred | None:
        array = self._current()
        return array if isinstance(array, Deferred) else None

    def stored(self) -> Any:
        """Its array, in the layout in which it lies."""
        array = self._current()
        return array.compute() if isinstance(array, Deferred) else array

    @property
    def structure(self) -> Any:
        """That of a `Deferred`, until the tensor is written to."""
        return getattr(self._current(), "structure", None) if isinstance(self._array, Deferred) else None

    @property
    def magnitude(self) -> float | None:
        """How far from zero its elements may be, if that has been noted since it was last written to."""
        return self._magnitude[1] if self._magnitude and self._magnitude[0] is self._current() else None

    @magnitude.setter
    def magnitude(self, value: float) -> None:
        self._magnitude = self._current(), value

    def snapshot(self) -> "Handle":
        """What it holds now, for code that may read it after it has been written to."""
        return Handle(self._current(), self.reordered)

    def _current(self) -> Any:
        if self._base is not None and self._base._current() is not self._seen:
            shares = self._shares_memory()
            if shares:
                self._array, self._seen = self._take(self._base.read()), self._base._current()
            else:
                self._base = None
                self._unreadable = _AMBIGUOUS if shares is None else ""
        if self._unreadable:
            raise ConversionError(self._unreadable)
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    def shape_and_dtype(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self._array.dtype)

    def read(self) -> Any:
        return in_source_layout(self.stored())

    def write(self, new: "Handle", tracked: bool = True) -> None:
        """Takes the elements of `new`. Unless `tracked`, gradients flow as if nothing had been written."""
        self._write(new, tracked)
        for twin in self._twins:
            twin._unreadable = _MAYBE_SHARED
        if self.on_write:
            self.on_write(self.read())

    def _write(self, new: "Handle", tracked: bool) -> None:
        old = self._current()
        if new.shape != self.shape:
            raise ValueError(f"a result of shape {new.shape} cannot be written to a tensor of shape {self.shape}")
        if self._base is None and tracked:  # a mask or a wide integer keeps its structure
            is_kept = new.structure is not None and new._array.dtype == old.dtype
            self._array = new._array if is_kept else new.stored().astype(old.dtype)
            return
        array = new.read().astype(old.dtype)
        if not tracked and jnp.issubdtype(old.dtype, jnp.inexact):
            finite = jnp.where(jnp.isfinite(before := self.read()), before, 0)
            array = jax.lax.stop_gradient(array) + (finite - jax.lax.stop_gradient(finite))
        self._array = array
        if (base := self._base) is None:
            return
        if shares := self._shares_memory():
            base.write(Handle(self._scatter(base.read())), self._op not in _DETACH)
            self._seen = base._current()
        else:
            self._base = None
            if shares is None:
                base._root()._unreadable = _AMBIGUOUS

    def become(self, op: str, take: Callable[[Any], Any]) -> None:
        """Turns into a view of what it was, as `squeeze_` makes a tensor do."""
        if self._viewed:
            raise ConversionError("it changes the shape of a tensor in place while other views of it exist")
        former = Handle(None)
        vars(former).update(vars(self))
        vars(self).update(vars(former.view(op, take, take(former.read()))))

    def memory(self) -> "tuple[Handle, np.ndarray]":
        """The tensor that owns its memory and lies row by row, and the place in that of each of its own elements."""
        self._current()
        if self._base is None:
            is_owner = None if self.reordered else True
        elif self._op == "contiguous" and self._root().reordered:
            is_owner = True
        else:
            is_owner = None if (shares := self._shares_memory()) is None else not shares
        if is_owner is None:
            raise ConversionError(_UNKNOWN_STRIDES)
        if is_owner:
            return self, np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        assert self._base is not None
        owner, positions = self._base.memory()
        if self._op in _DETACH:
            owner = owner.view(self._op, self._take, self._take(owner.read()))
        return owner, self._take(positions)

    def _root(self) -> "Handle":
        return self if self._base is None else self._base._root()

    def _positions(self) -> np.ndarray:
        """Each element's place in the root's memory. NumPy copies and strides them just as PyTorch does the data."""
        if self._base is None:
            return np.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        return self._take(self._base._positions())

    def _shares_memory(self) -> bool | None:
        assert self._base is not None
        if self._op not in MAY_COPY:
            return True
        if self._root().reordered:
            return None
        positions = self._base._positions()
        return np.may_share_memory(positions, self._take(positions))

    def _scatter(self, base: Any) -> Any:
        if self._put is not None:
            return self._put(base, self._array)
        places = self._take(np.arange(base.size, dtype=np.int32).reshape(base.shape))
        if places.size == base.size and (places.ravel() == np.arange(base.size)).all():
            return self._array.reshape(base.shape)
        if isinstance(base, np.ndarray) and isinstance(self._array, np.ndarray):
            base = base.copy()
            base.flat[places] = self._array
            return base
        return put_view(base, self._take, self._array)


@boundary
def put_view(base: Any, take: Callable[[Any], Any], view: Any) -> Any:
    """`base` with `view` in the places that `take` reads. XLA computes those, so that they are no large constant."""
    places = take(jnp.arange(base.size).reshape(base.shape))
    return jnp.ravel(base).at[places].set(view).reshape(base.shape)


def handles(value: Any) -> Iterator[Handle]:
    if isinstance(value, Handle):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from handles(item)


def wrap(value: Any, reordered: bool = False) -> Any:
    kinds = jax.Array | np.ndarray | Deferred | ChannelsLast
    return nested_map(lambda leaf: Handle(leaf, reordered) if isinstance(leaf, kinds) else leaf, value)


def unwrap(value: Any, read: Callable[[Handle], Any] = Handle.read) -> Any:
    return nested_map(lambda leaf: read(leaf) if isinstance(leaf, Handle) else leaf, value)
