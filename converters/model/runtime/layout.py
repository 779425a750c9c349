"""Lets images stay in Flax's layout from one convolution to the next, across modules.

Graphs speak of the source's layout, which has the channels on axis 1. A layer that wants them last leaves its result
so, as a `ChannelsLast`. Operators that can work on that pass it on, and any other reader gets the source's layout.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from converters.ops.registry import Operator


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ChannelsLast:
    """It is a pytree, so it passes through `jit` and `checkpoint` as it is."""

    array: Shaped[Array, "batch *space channels"]

    @property
    def shape(self) -> tuple[int, ...]:
        batch, *space, channels = self.array.shape
        return batch, channels, *space

    @property
    def dtype(self) -> Any:
        return self.array.dtype

    def astype(self, dtype: Any) -> "ChannelsLast":
        return ChannelsLast(self.array.astype(dtype))


def array_in(stored: Any) -> Any:
    """The array as it lies, for code to which the order of its axes does not matter."""
    return stored.array if isinstance(stored, ChannelsLast) else stored


def in_source_layout(stored: Any) -> Any:
    return jnp.moveaxis(stored.array, -1, 1) if isinstance(stored, ChannelsLast) else stored


def with_channels_last(stored: Any, rank: int) -> Any:
    """The array with `rank` axes and axis 1 last. A scalar stays one, to keep its weak say in promotion."""
    if not stored.shape or (isinstance(stored, ChannelsLast) and len(stored.shape) == rank):
        return array_in(stored)
    return jnp.moveaxis(in_source_layout(stored).reshape((1,) * (rank - len(stored.shape)) + stored.shape), 1, -1)


def stays_last(operator: Operator, operands: Sequence[Any], rank: int) -> bool:
    """Whether the operator runs with the channels last. It does if one of the operands that may have them so does."""
    has_one = any(isinstance(x, ChannelsLast) and len(x.shape) == rank for x in operands)
    return has_one and (operator.elementwise or all(len(x.shape) == rank for x in operands))


def call_layer(layer: Any, stored: Any, axis: int) -> Any:
    """For a layer that wants last the channels which the graph has on `axis`."""
    rank = len(stored.shape)
    if rank > 2 and axis % rank == 1:
        return ChannelsLast(layer(jnp.asarray(with_channels_last(stored, rank))))
    return jnp.moveaxis(layer(jnp.moveaxis(in_source_layout(stored), axis, -1)), -1, axis)
