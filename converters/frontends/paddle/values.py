"""What a rule knows of a Paddle variable, and the builder that it emits nodes with."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any

from numpy.lib.array_utils import normalize_axis_index

from converters.common.errors import ConversionError
from converters.formats.paddle_program import Variable
from converters.graph.builder import Builder
from converters.graph.nodes import Argument, Items, Ref, Target, Training
from converters.graph.units import Tensor

MOST_ITEMS = 16
"""The longest constant whose elements are followed through a program."""

Sizes = Annotated[Sequence[Any], "Python integers, or values of the graph that hold one each"]
Scratch = Annotated[None, "memory that Paddle's kernel works in, which is never read"]
Number = Annotated[Any, "a Python number, or a tensor without axes"]


@dataclasses.dataclass(frozen=True)
class Value:
    """A dense tensor, or with `lengths` a LoD tensor as rows.

    Those rows are `[batch * steps, ...]`, padding included. They have the axes that the program declares, so whatever
    treats each row alone needs no change for them.
    """

    ref: Argument
    shape: tuple[int | None, ...] = ()
    dtype: str = ""
    lengths: Ref | None = None
    items: tuple[Any, ...] | None = None
    """The elements of a constant or of a list of sizes. Following them keeps shape arithmetic out of the graph."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int, added: int = 0) -> int:
        """An axis to work along, counted from the front, once `added` more are there."""
        axis = normalize_axis_index(axis, max(self.rank + added, 1))
        if axis == 0:
            self.require_dense()
        return axis

    def require_dense(self) -> None:
        if self.lengths is not None:
            raise ConversionError("it works across the rows of a LoD tensor")


@dataclasses.dataclass(frozen=True)
class Sequences(Value):
    """A LoD tensor as a `Ragged`. A rule that returns one gives its `lengths` only if they are those of an input."""


@dataclasses.dataclass(frozen=True)
class TensorArray(Value):
    """A Python list of tensors. Operators change it in place."""


def stored_value(tensor: Tensor) -> Value:
    """Paddle's constant folding stores sizes and axes. They are read now, so that they are known under `jit`."""
    array = tensor.array
    could_be_sizes = array.dtype.kind == "i" and array.ndim <= 1 and array.size <= MOST_ITEMS
    items = tuple(array.ravel().tolist()) if could_be_sizes else None
    return Value(tensor, array.shape, array.dtype.name, items=items)


def _lowered(argument: Any) -> Argument:
    if isinstance(argument, list | tuple):
        return (Items if isinstance(argument, list | Items) else tuple)(map(_lowered, argument))
    return argument.ref if isinstance(argument, Value) else argument


class Emitter(Builder):
    """A builder that also takes values and lists as arguments."""

    is_pir = knows_mode = is_in_loop = False
    declared = Variable((), "")
    """What the program says of the first result of the operation at hand."""

    def emit(self, op: str, /, *args: Any, into: Target | int | None = None, **kwargs: Any) -> Any:
        return super().emit(op, *_lowered(args), into=into, **{name: _lowered(arg) for name, arg in kwargs.items()})

    def is_training(self, is_test: bool, flag: str = "deterministic") -> Argument:
        """Saving an inference model sets `is_test` throughout, so in a file it means nothing."""
        return not is_test if self.knows_mode else Training(flag)

    def scalar_as_declared(self, result: Argument) -> Argument:
        """Before 2.5, Paddle had no tensors without axes."""
        return self.reshape(result, [1]) if self.declared.shape == (1,) else result
