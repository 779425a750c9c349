"""Runs the views of a graph on arrays of serial numbers, which shows where each element goes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from converters.graph.dataflow import Dataflow, is_pure
from converters.graph.nodes import Argument, Items, Literal, Node, Ref, names
from converters.graph.units import Shape, Tensor
from converters.model.runtime import dispatch
from converters.model.runtime.handles import Handle
from converters.ops.tensors import QUERIES
from converters.passes.attention.core import CASTS, Mismatch, require

MAX_ELEMENTS = 2**26
_MAX_DEPTH = 40


def serials(*shape: int, start: int = 0) -> np.ndarray:
    require(np.prod(shape, dtype=float) <= MAX_ELEMENTS)
    return np.arange(start, start + np.prod(shape), dtype=np.int32).reshape(shape)


def blank(shape: tuple[int, ...]) -> Handle:
    return Handle(np.broadcast_to(np.float32(0), shape))


class Probe:
    """Evaluates on demand, from the values that it was given.

    Args:
      flow: the graph.
      shapes: those that the file states.
      inputs: the shapes to try for the query, the key and the value.
    """

    def __init__(self, flow: Dataflow, shapes: Mapping[str, Shape], inputs: Mapping[Ref, tuple[int, ...]]) -> None:
        self.flow, self.shapes, self.assumed = flow, shapes, dict(inputs)
        self.values: dict[Any, Any] = {ref: blank(shape) for ref, shape in inputs.items()}
        self.inner: set[Node] = set()
        """Nodes that lie between the projections and the output."""
        self._symbols = {
            stated: size
            for ref, shape in inputs.items()
            for stated, size in zip(shapes.get(ref.name, ()), shape, strict=False)
            if isinstance(stated, str)
        }

    def give(self, node: Node, array: np.ndarray) -> None:
        self.values[Ref(str(node.target))] = Handle(array)

    def array(self, argument: Argument) -> np.ndarray:
        value = self.value(argument)
        require(isinstance(value, Handle))
        return np.asarray(value.read())

    def scalar(self, argument: Argument) -> float:
        value = self.value(argument)
        value = np.asarray(value.read() if isinstance(value, Handle) else value)
        require(value.size == 1 and value.ndim <= 1 and value.dtype.kind in "if")
        return value.item()

    def value(self, argument: Argument, depth: int = 0) -> Any:
        match argument:
            case tuple():
                return (list if isinstance(argument, Items) else tuple)(self.value(a, depth) for a in argument)
            case Literal():
                return Handle(argument.array)
            case Ref() | Tensor() if argument in self.values:
                return self.values[argument]
            case Ref():
                node = self.flow.producer(argument)
                if node is None or not is_pure(node) or depth > _MAX_DEPTH:
                    raise Mismatch
                self._run(node, depth + (node not in self.inner))
                return self.values[argument]
        require(isinstance(argument, int | float | str | None))
        return argument

    def _run(self, node: Node, depth: int) -> None:
        if node.op in CASTS and node in self.inner:
            result = self.value(node.args[0], depth)
        elif node.op == "dtype":
            result = "float32"
        else:
            first = self._shaped_like(node.args[0], depth) if node.op in QUERIES else self.value(node.args[0], depth)
            kwargs = {name: self.value(value, depth) for name, value in node.kwargs.items()}
            args = first, *self.value(node.args[1:], depth)
            try:
                result = dispatch.apply(node.op, args, kwargs, rng=None)
            except Exception as error:  # the shapes that are being tried do not fit
                raise Mismatch from error
        targets = names(node.target)
        require(isinstance(node.target, str) or (isinstance(result, list | tuple) and len(result) == len(targets)))
        self.values.update(zip(map(Ref, targets), [result] if isinstance(node.target, str) else result, strict=True))

    def _shaped_like(self, argument: Argument, depth: int) -> Any:
        """Something with the shape of `argument`. One from further up is taken to be as the query, until checked."""
        if isinstance(argument, Tensor):
            return blank(argument.array.shape)
        if not isinstance(argument, Ref) or argument in self.values or self.flow.producer(argument) in self.inner:
            return self.value(argument, depth)
        stated = [self._symbols.get(size, size) for size in self.shapes.get(argument.name, [None])]  # type: ignore[arg-type]
        if all(isinstance(size, int) for size in stated):
            self.assumed[argument] = tuple(stated)  # type: ignore[arg-type]
            return blank(self.assumed[argument])
        if (maker := self.flow.producer(argument)) is not None and maker.op in ("size", "list"):
            return self.value(argument, depth)
        self.assumed[argument] = next(iter(self.assumed.values()))
        return blank(self.assumed[argument])
