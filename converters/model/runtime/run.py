"""One call of a model: its inputs and results, and the state that its graphs share."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.errors import ConversionError
from converters.common.frameworks import framework_of
from converters.common.trees import nested_map
from converters.formats.arrays import to_numpy
from converters.graph.nodes import Node
from converters.graph.variables import from_state, origin_of, to_state
from converters.layouts.slots import SAME, Layout
from converters.model.interface import GraphModule
from converters.model.runtime.control.numbers import as_traced
from converters.model.runtime.handles import Handle, unwrap, wrap
from converters.ops.dtypes import narrow
from fusedops.ragged import Ragged

if TYPE_CHECKING:
    from converters.model.runtime.repeats import Repeats

MAX_TURNS = 100_000
"""Of one compiled loop, and of all unrolled loops in one call together."""
TOO_MANY_TURNS = f"its loops run over {MAX_TURNS:,} times"
MAX_UNCOUNTED_TURNS = 5_000
"""Of its unrolled `while` loops. An endless one shows only by reaching this."""


def to_inputs(values: Any, dtype: Any = None) -> Any:
    """Turns any framework's tensors into JAX arrays, and gives the floating-point ones `dtype`, if that is set."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, Ragged):
            return jax.tree.map(convert, value)
        if isinstance(value, np.ndarray) or (framework_of(value) and hasattr(value, "shape")):
            value = jnp.asarray(narrow(to_numpy(value), "An input"))
        if dtype is not None and isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating):
            return value.astype(dtype)
        return value

    return nested_map(convert, values)


class Run:
    """What one call of a model shares among the graphs that it reaches."""

    def __init__(self, module: GraphModule, file: str) -> None:
        self.module, self.file = module, file
        self.with_gradients = True
        self.may_remat = True
        """False inside a block that is recomputed as a whole."""
        self.taps: dict[int | str, Any] = {}
        """What `tap` nodes have kept for `outputs=`, by number, and what `stash` nodes have, by name."""
        self.turns = self.uncounted_turns = 0
        self.unrolled: set[Node] = set()
        """The loops that could not be compiled."""
        self.optional_loops = 0
        """How many loops are being compiled now that would be unrolled if that failed."""
        self.repeats: Repeats | None = None
        """What `repeats.py` has found out and traced."""
        self.opened: dict[int, tuple[nnx.Variable, Any, Any]] = {}
        """For each Variable that was read: itself, its value now, and what that held at first."""

    def open(self, variable: nnx.Variable, dtype: Any) -> Any:
        if id(variable) not in self.opened:
            value = variable.get_value()
            if dtype is not None and isinstance(variable, nnx.Param):
                value = value.astype(dtype)
            plain = from_state(value)
            self.opened[id(variable)] = variable, wrap(plain), plain
            if (origin := origin_of(variable)) and origin.dtype == "int32" and hasattr(plain, "dtype"):
                self.opened[id(variable)][1].is_int32 = True
            if isinstance(variable, nnx.Param):
                self.opened[id(variable)][1].on_write = functools.partial(write_weight, [variable], SAME, 0)
        return self.opened[id(variable)][1]

    def count_turn(self, count: int | None) -> None:
        self.turns += 1
        self.uncounted_turns += count is None
        if max(self.turns, count or 0) > MAX_TURNS:
            raise ConversionError(TOO_MANY_TURNS)
        if self.uncounted_turns > MAX_UNCOUNTED_TURNS:
            raise ConversionError(f"its `while` loops run over {MAX_UNCOUNTED_TURNS:,} times, and may never end")

    def close(self) -> None:
        """Stores what the graphs assigned or wrote to."""
        for variable, value, before in self.opened.values():
            after = to_arrays(value)
            old, new = ((list(map(id, leaves)), nesting) for leaves, nesting in map(jax.tree.flatten, (before, after)))
            if old != new and not isinstance(variable, nnx.Param):  # a write to a weight has been stored already
                variable.set_value(to_state(after))


def write_weight(variables: list[nnx.Variable], layout: Layout, axis: int, whole: Any) -> None:
    parts = jnp.split(whole, len(variables), axis) if len(variables) > 1 else [whole]
    for variable, part in zip(variables, parts, strict=True):
        variable.set_value(jnp.asarray(layout.to_flax(part, variable.shape), variable.dtype))


def to_arrays(value: Any) -> Any:
    """Handles as the JAX arrays that a layer or the user gets."""

    def read(handle: Handle) -> jax.Array:
        array = handle.read()
        return jnp.asarray(narrow(array, "A constant")) if isinstance(array, np.ndarray) else array

    return unwrap(as_traced(value), read)
