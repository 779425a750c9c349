"""The table of graph operators."""

import dataclasses
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from jaxtyping import Array

from converters.ops.facts import Lookup, Matrices, RangeRule, RangeRules, keeps_range

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Operator:
    """A pure function with the name, the arguments and the meaning of an ATen operator.

    The executor derives the in-place form (`relu_`), and fills two keyword-only parameters if the function has them:
    `rng`, a random stream, and `channels_last`, which says that the first argument has its channel axis at the end,
    where the result must then have it too.

    The fields hold all that the passes, the assembly, the executor and int8 know of it. They name its parameters.
    """

    function: Callable[..., Any]
    elementwise: bool = False
    """Its tensors broadcast against each other, so it gives the same result in any order of axes."""
    view: bool = False
    """Its results share memory with its first argument, and only select or rearrange elements."""
    reads_memory: bool = False
    """It addresses the memory behind its first argument, so the executor passes the tensor that owns that."""
    row_major: bool = False
    """Its result lies row by row in the source, even if its input does not, unless that is a batch of images."""
    passes_through: bool = False
    """It returns its first argument itself where it has nothing to do, as a cast does."""
    takes_masks: bool = False
    """The executor passes it a `Mask` as it is, where any other operator gets the array."""
    weights: tuple[str, ...] = ()
    """The parameters that take trained tensors."""
    statistics: tuple[str, ...] = ()
    """The parameters that it writes to in training, through `Updates`. Their tensors become `nnx.BatchStat`."""
    mode_flag: str | None = None
    """The parameter that is True in training."""
    rate: str | None = None
    """The parameter with its rate of dropout. At zero, the mode makes no difference."""
    refuses: Callable[[Lookup], str | None] | None = None
    """Describes the arguments of a call that it cannot run, such as "with a dtype", so that loading can refuse it."""
    matrices: Matrices | None = None
    """The weights for which int8 has scales."""
    int8_range: RangeRules | None = None
    """How an int8 range passes through it. A view keeps the range without saying so."""

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @property
    def is_random(self) -> bool:
        return "rng" in self.signature.parameters

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        """Of the parameters that can be passed by position."""
        parameters = self.signature.parameters.values()
        return {p.name: index for index, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}

    def range_rule(self, constant: Lookup) -> RangeRule | None:
        rules = keeps_range if self.view else self.int8_range
        return rules(constant) if rules else None


class Updates(NamedTuple):
    """Returned by an operator that also writes to its `statistics`, as batch norm does."""

    result: Any
    arguments: Mapping[str, Array]
    """The new values, by parameter."""


OPERATORS: dict[str, Operator] = {}


def operator(*names: str, **facts: Any) -> Callable[[Function], Function]:
    """Registers a function under `names`, or under its own. `facts` are the fields of `Operator`."""

    def register(function: Function) -> Function:
        entry = Operator(function, **facts)
        for parameter in filter(None, (*entry.weights, *entry.statistics, entry.mode_flag, entry.rate)):
            if parameter not in entry.signature.parameters:
                raise TypeError(f"The operator {names or function.__name__} has no parameter {parameter!r}.")
        OPERATORS.update(dict.fromkeys(names or [function.__name__], entry))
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
_LIKE_A_LAYER = re.compile(r"linear$|affine|conv|embedding|(batch|layer|group|instance|rms)_norm|lstm|gru|rnn_|prelu")


def register_operator(name: str) -> Callable[[Function], Function]:
    """Returns a decorator that adds an operator, so that `load_model` can convert the models that use it.

    The decorated function must be pure. It receives the same arguments as the source's operator, with JAX arrays in
    place of tensors. If fusedops already supports the operator, your function is not used and you get a warning.

    Args:
      name: the name in the error about unsupported operators, such as "special_i0e" or "my_library::scale".

    Examples:
      >>> @converters.register_operator("my_library::halve")
      ... def halve(x):
      ...     return x / 2
    """
    if OPERATORS.get(name := canonical_name(name)) and name not in ADDED_BY_USERS:
        warnings.warn(f"{name!r} is supported already, so this function will not be used.", stacklevel=2)
        return lambda function: function
    ADDED_BY_USERS.add(name)

    def register(function: Function) -> Function:
        # Users state no facts, so its name must tell whether a frozen model's constants are its weights.
        weights = tuple(inspect.signature(function).parameters) if _LIKE_A_LAYER.search(name) else ()
        return operator(name, weights=weights)(function)

    return register
