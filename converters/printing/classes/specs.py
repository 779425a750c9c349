"""How to build one member of one module. `constructors.py` compares these across the modules of a class."""

import dataclasses
from collections.abc import Mapping
from typing import Any

SIZES = ("features", "rows", "count", "shape", "bound")
"""The roles of constants that are sizes: of a layer, of a table, of a list, in a shape, and of a slice."""


@dataclasses.dataclass(frozen=True)
class Constant:
    value: Any
    role: str = ""
    hint: str = ""
    """What to call it if it becomes an argument."""
    is_passed_on: bool = False
    """It is an argument of another written class."""


@dataclasses.dataclass(frozen=True)
class Build:
    """The call of a constructor."""

    function: Any
    """A `Symbol` or a `Global`."""
    arguments: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    positional: int = 0
    """How many of the arguments may go by position."""
    takes_rngs: bool = True


@dataclasses.dataclass(frozen=True)
class Code:
    template: str
    parts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_loose: bool = False
    """It only gives a weight its first values, so any module's will do for all."""
    comment: str = ""


@dataclasses.dataclass(frozen=True)
class Layers:
    container: str
    items: Mapping[str, Any]
    is_numbered: bool
    channels_first: bool = False


Spec = Constant | Build | Code | Layers | tuple
