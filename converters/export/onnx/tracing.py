"""Traces a model with some of its sizes left symbolic."""

import dataclasses
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import subjaxprs

from converters.export.onnx.comparisons import watching_comparisons
from converters.export.onnx.replacements import Replacer
from converters.export.onnx.signature import Call, output_arrays
from converters.export.onnx.sizes import Shape, evaluate
from fusedops.kernels.boundaries import exporting

Axis = tuple[int, int]
"""The index of an input, and one of its axes."""

_COMPARISON = re.compile(r"comparison '([^']+)' (==|[<>]=?) '([^']+)' is inconclusive")
_MOST_ASSUMPTIONS = 64


class Symbol(NamedTuple):
    """The size of an axis is `multiple * name`."""

    name: str
    multiple: int = 1


class Assumption(NamedTuple):
    """`larger >= smaller + gap`, as it is for the example. JAX could not decide a comparison without it."""

    larger: str
    smaller: str
    gap: int

    def __str__(self) -> str:
        return f"{self.larger} >= {int(self.smaller) + self.gap if self.smaller.isdecimal() else self._sum}"

    @property
    def _sum(self) -> str:
        return f"{self.smaller} + {self.gap}" if self.gap else self.smaller

    @property
    def opposite(self) -> "Assumption":
        return Assumption(self.smaller, self.larger, 1 - self.gap)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return evaluate(self.larger, sizes) >= evaluate(self.smaller, sizes) + self.gap


class Trace(NamedTuple):
    jaxpr: Any
    output_keys: list[str]
    symbols: dict[Axis, Symbol]
    assumptions: tuple[Assumption, ...]
    compares_sizes: bool = False
    """Whether the model has compared symbolic sizes, with the answers for sizes above zero."""


@dataclasses.dataclass(frozen=True)
class Tracer:
    model: nnx.Module
    """In eval mode. Each trace runs a copy of it."""
    call: Call
    replacer: Replacer
    assigned: set[str] = dataclasses.field(default_factory=set)
    """The paths of the Variables that a call has been seen to change."""

    def example_sizes(self, symbols: Mapping[Axis, Symbol]) -> dict[str, int]:
        examples = self.call.examples
        return {name: examples[index].shape[axis] // multiple for (index, axis), (name, multiple) in symbols.items()}

    def shapes(self, sizes: Mapping[Axis, Any]) -> list[Shape]:
        """The examples' shapes, with other sizes for some axes."""
        return [
            tuple(sizes.get((index, axis), size) for axis, size in enumerate(example.shape))
            for index, example in enumerate(self.call.examples)
        ]

    def trace_shapes(self, shapes: Sequence[Shape]) -> tuple[Any, list[str]]:
        """The jaxpr, with the weights as constants, and the keys of its outputs."""
        keys: list[str] = []

        def run(*arrays: jax.Array) -> list[jax.Array]:
            model = nnx.clone(self.model)
            self.replacer.watch_layers(model)
            before = _values(model)
            args, kwargs = self.call.arguments(arrays)
            outputs = output_arrays(model(*args, **kwargs))
            self.assigned.update(path for path, value in _values(model).items() if value is not before.get(path))
            keys.extend(key for key, _ in outputs)
            return [array for _, array in outputs]

        dtypes = (jax.dtypes.canonicalize_dtype(port.dtype) for port in self.call.inputs)
        with exporting(self.replacer):
            return jax.make_jaxpr(run)(*map(jax.ShapeDtypeStruct, shapes, dtypes)), keys

    def trace_assuming(self, symbols: Mapping[Axis, Symbol], assumptions: Sequence[Assumption]) -> Trace:
        scope = jax.export.SymbolicScope([str(assumption) for assumption in assumptions])
        sizes = {
            axis: multiple * jax.export.symbolic_shape(name, scope=scope)[0]
            for axis, (name, multiple) in symbols.items()
        }
        # The trace of the example has given the warnings.
        with warnings.catch_warnings(action="ignore"), watching_comparisons() as comparisons:
            jaxpr, keys = self.trace_shapes(self.shapes(sizes))
        # JAX leaves it to the compiler to check that a reshape keeps a symbolic number of elements.
        for equation in equations(jaxpr.jaxpr):
            before, after = equation.invars[:1], equation.outvars[:1]
            if equation.primitive.name == "reshape" and before[0].aval.size != after[0].aval.size:
                raise TypeError(f"cannot reshape an array of shape {before[0].aval.shape} to {after[0].aval.shape}.")
        return Trace(jaxpr, keys, dict(symbols), tuple(assumptions), comparisons.were_made)

    def trace(self, symbols: Mapping[Axis, Symbol], assumptions: Sequence[Assumption] = ()) -> Trace:
        """Where the model compares sizes, it takes the way that it takes for the example."""
        assumptions = list(assumptions)
        while True:
            try:
                return self.trace_assuming(symbols, assumptions)
            except Exception as error:
                needed = _needed_assumption(error, self.example_sizes(symbols))
                if needed is None or needed in assumptions or len(assumptions) == _MOST_ASSUMPTIONS:
                    raise
                assumptions.append(needed)


def equations(jaxpr: Any) -> Iterator[Any]:
    """With those of the functions, branches and loops inside."""
    yield from jaxpr.eqns
    for inner in subjaxprs(jaxpr):
        yield from equations(inner)


def _values(model: nnx.Module) -> dict[str, Any]:
    variables = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Variable))
    ordinary = ((path, node) for path, node in variables if not isinstance(node, nnx.RngState))
    return {".".join(map(str, path)): variable.get_raw_value() for path, variable in ordinary}


def undecided_comparison(error: BaseException | None) -> re.Match[str] | None:
    while error is not None:
        if found := _COMPARISON.search(str(error)):
            return found
        error = error.__cause__
    return None


def _needed_assumption(error: BaseException, sizes: Mapping[str, int]) -> Assumption | None:
    if (comparison := undecided_comparison(error)) is None:
        return None
    left, relation, right = comparison.groups()
    difference = evaluate(left, sizes) - evaluate(right, sizes)
    if relation == "==":
        if difference == 0:  # the size is not free
            return None
        relation = ">" if difference > 0 else "<"
    if relation in (">", ">="):
        assumption = Assumption(left, right, int(relation == ">"))
    else:
        assumption = Assumption(right, left, int(relation == "<"))
    return assumption if assumption.holds(sizes) else assumption.opposite
