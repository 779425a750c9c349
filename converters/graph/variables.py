"""The Variables of a converted model, and the arguments by which a finished graph refers to them."""

import dataclasses
from typing import Any

import jax
from flax import nnx

from converters.common.frameworks import Framework
from converters.common.trees import Path, nested_map
from converters.graph.units import WHOLE, Part
from converters.layers import Buffer as Buffer
from converters.layouts.slots import SAME, Layout
from converters.ops.rounding import WeightRounding


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A Python number or string inside a `Buffer`. `jit` does not trace it, so scripted code can branch on it."""

    value: int | float | str


@dataclasses.dataclass(frozen=True)
class Origin:
    """Each Variable's `origin` metadata: the source tensor that it came from, and how."""

    framework: Framework
    name: str
    """Empty if the name follows from where the Variable is now. `layouts.entries` gives every name."""
    dtype: str
    layout: Layout = SAME
    part: Part = WHOLE
    aliases: tuple[str, ...] = ()
    is_constant: bool = False
    """It is in the source's code, and not in its state dict."""
    is_frozen: bool = False
    """The source did not train it, though it trained others."""
    rounding: WeightRounding | None = None
    """How a quantised source rounds it before every use."""


def origin_of(variable: nnx.Variable) -> Origin | None:
    """None for a layer's that the user made. Variables that only the conversion needs have an `origin` of None."""
    return variable.get_metadata().get("origin")


@dataclasses.dataclass(frozen=True)
class Member:
    """The Variable at a path from the running module."""

    path: Path


@dataclasses.dataclass(frozen=True)
class Weight:
    """A source tensor that now lies in layers, put together again from the Variables at these paths."""

    paths: tuple[Path, ...]
    layout: Layout
    axis: int


def to_state(value: Any) -> Any:
    """What a Variable must hold for `from_state` to give `value`. Its Python values then stay known under `jit`."""
    return nested_map(lambda leaf: Static(leaf) if isinstance(leaf, int | float | str) else leaf, value)


def from_state(state: Any) -> Any:
    return nested_map(lambda leaf: leaf.value if isinstance(leaf, Static) else leaf, state)
