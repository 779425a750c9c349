"""The table of graph operators."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Array

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Operator:
    """A pure function with the name, the arguments and the meaning of an ATen operator.

    The executor derives the in-place form (`relu_`), and fills two keyword-only parameters if the function has them:
    `rng`, which returns a fresh key at each call, and `channels_last`, which says that the first argument has its
    channel axis at the end, where the result must then have it too.
    """

    function: Callable[..., Any]
    elementwise: bool = False
    """Its tensors broadcast against each other, so it gives the same result in any order of axes."""
    view: bool = False
    """Its results share memory with its first argument, and only select or rearrange elements."""
    passes_through: bool = False
    """It returns its first argument itself where it has nothing to do, as a cast does."""

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


class Updates(NamedTuple):
    """Returned by an operator that also writes to some of its arguments, as batch norm does to its statistics."""

    result: Any
    arguments: Mapping[int, Array]


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **traits: bool) -> Callable[[Function], Function]:
    """Registers a function under `names`, or under its own."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names or [function.__name__], Operator(function, **traits)))
        return function

    return register


_OTHER_ARGUMENTS = {"normal_": "normal_functional", "bernoulli_": "fusedops.bernoulli"}
"""In-place operators whose namesake would take `x` for the mean or the chance."""


def pure_form(name: str) -> str:
    """`relu` for `relu_` and `__and__` for `__iand__`. Any other name is returned as it is."""
    pure = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    pure = _OTHER_ARGUMENTS.get(name, pure)
    return pure if name not in OPERATORS and pure in OPERATORS else name


def canonical_name(name: str) -> str:
    """`relu` for `aten::relu` or `torch.ops.aten.relu`. An operator of another library keeps its namespace."""
    return name.replace("::", ".").removeprefix("torch.").removeprefix("ops.").removeprefix("aten.")


ADDED_BY_USERS: set[str] = set()


def register_operator(name: str) -> Callable[[Function], Function]:
    """Teaches `load_model` an operator.

    The function gets the operator's arguments as the file has them, with JAX arrays for tensors, and must be pure.
    One that is supported already, perhaps since a later version, stays as it is, with a warning.

    Args:
      name: as the error about unsupported operators gives it, such as "special_i0e" or "my_library::scale".
    """
    if OPERATORS.get(name := canonical_name(name)) and name not in ADDED_BY_USERS:
        warnings.warn(f"{name!r} is supported already, so this function will not be used.", stacklevel=2)
        return lambda function: function
    ADDED_BY_USERS.add(name)
    return operator(name)
