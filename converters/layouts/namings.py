"""Where a source names or lays out a tensor otherwise than the layout table does, as GPT-2's `Conv1D` does.

A module keeps these exceptions for the places below it. They therefore move with the module, and they also hold for a
new layer in such a place.
"""

import math
from typing import Any, NamedTuple

from flax import nnx

from converters.layouts.slots import Layout


class Naming(NamedTuple):
    """One source tensor. Its paths and its names start at the module that holds this record."""

    paths: tuple[str, ...]
    """Of the Variables that lie end to end along its first axis."""
    names: tuple[str, ...]
    """There are none for a path that the conversion has added, so that a graph can reach a weight from elsewhere."""
    layout: Layout
    rank: int
    """That of the Variables. The record does not hold for a layer of another kind."""

    def fits(self, variable: Any) -> bool:
        if not isinstance(variable, nnx.Variable) or getattr(variable.get_value(), "ndim", None) != self.rank:
            return False
        return self.layout.shape is None or math.prod(self.layout.shape) == variable.size


def namings_of(module: Any) -> tuple[Naming, ...]:
    return vars(module).get("_namings", ()) if isinstance(module, nnx.Module) else ()


def set_namings(module: nnx.Module, namings: tuple[Naming, ...]) -> None:
    module._namings = namings  # type: ignore[attr-defined]
