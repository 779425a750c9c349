"""The executor's values as the plain arrays that pass into and out of JAX's control flow."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from converters.common.trees import nested_map
from converters.model.runtime.control.numbers import Scheduled, TracedNumber, is_number
from converters.model.runtime.handles import Handle
from converters.model.runtime.layout import ChannelsLast, with_channels_last
from converters.ops.dtypes import narrow
from converters.ops.python import UNDEFINED


@dataclasses.dataclass(frozen=True)
class Form:
    """What must be the same about a value in both branches, or in all turns."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_number: bool
    channels_last: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        return "a number" if self.is_number else f"a {self.dtype} tensor of shape {self.shape}"

    def to_array(self, value: Any) -> Array:
        if value is UNDEFINED:
            value = Handle(jnp.zeros(self.shape, self.dtype))
        elif isinstance(value, Scheduled):
            value = value.traced()
        elif is_number(value):
            value = Handle(np.asarray(value))
        array = with_channels_last(value.stored(), len(self.shape)) if self.channels_last else value.read()
        if isinstance(array, np.ndarray):
            array = narrow(array, "A constant")
        return jnp.asarray(array, self.dtype)

    def from_array(self, array: Array) -> Any:
        if not self.is_number:
            return Handle(ChannelsLast(array) if self.channels_last else array)
        return TracedNumber(array) if isinstance(array, jax.core.Tracer) else array.item()


def form_of(value: Any) -> Form | None:
    """None for what no array can hold, such as a string."""
    if isinstance(value, Scheduled):
        value = value.at(0)
    if is_number(value):
        return Form((), jax.dtypes.canonicalize_dtype(type(value)), is_number=True)
    if not isinstance(value, Handle):
        return None
    dtype = jax.dtypes.canonicalize_dtype(value.shape_and_dtype().dtype)
    channels_last = value.deferred is None and isinstance(value.stored(), ChannelsLast)
    return Form(value.shape, dtype, isinstance(value, TracedNumber), channels_last)


def describe(value: Any) -> str:
    return str(form_of(value) or f"a {type(value).__name__}")


def is_same(first: Any, second: Any) -> bool:
    """Whether they are one object, or equal constants."""
    if first is second:
        return True
    return isinstance(first, int | float | str) and type(first) is type(second) and first == second


def leaves_of(nest: Any) -> list[Any]:
    found: list[Any] = []
    nested_map(found.append, nest)
    return found


def nesting_of(nest: Any) -> Any:
    return nested_map(lambda leaf: None, nest)


def with_leaves(nest: Any, leaves: Iterable[Any]) -> Any:
    remaining = iter(leaves)
    return nested_map(lambda leaf: next(remaining), nest)
