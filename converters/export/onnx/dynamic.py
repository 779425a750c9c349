"""Finds which sizes of the inputs can vary, by tracing the model with them left symbolic.

An axis may vary alone, or together with others that have its size in the example, as the lengths of ids and their mask
do. Some models take only multiples of a number, as one does that halves an image five times and enlarges it again.
"""

import collections
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence

from converters.common.errors import printable
from converters.export.onnx.sizes import evaluate
from converters.export.onnx.tracing import Axis, Symbol, Trace, Tracer

_MOST_AXES_TO_COMBINE = 5
"""Among more axes of one size, not every subset is tried."""


def with_dynamic_sizes(
    tracer: Tracer, fixed: Trace, validate: Callable[[Trace], object] = lambda trace: None
) -> tuple[Trace, list[str]]:
    """The trace with the most symbolic sizes, and each way in which it holds for fewer inputs than the model.

    Args:
      tracer: of the model.
      fixed: the trace for the example's own sizes.
      validate: raises an error for a trace that cannot be used.
    """
    search = _Search(tracer, fixed, validate)
    for axes in search.candidates():
        search.free(axes)
    return search.best, search.caveats()


class _Search:
    def __init__(self, tracer: Tracer, fixed: Trace, validate: Callable[[Trace], object]) -> None:
        self.tracer, self.validate = tracer, validate
        self.fixed = self.best = fixed
        self.obstacles: dict[Axis, Exception] = {}
        """Why an axis stays fixed although the model takes other sizes."""

    def _size(self, axis: Axis) -> int:
        return self.tracer.call.examples[axis[0]].shape[axis[1]]

    def _fixed_axes(self) -> list[Axis]:
        call = self.tracer.call
        axes = [(index, axis) for index, x in enumerate(call.examples) for axis in range(x.ndim)]
        # The lengths of a `Ragged` follow the batch of its values.
        axes = [axis for axis in axes if axis[0] not in call.batches.values()]
        return [axis for axis in axes if axis not in self.best.symbols and self._size(axis) > 0]

    def candidates(self) -> Iterator[Sequence[Axis]]:
        """Sets of axes that may share a symbol: first each alone, then those of one size that are still fixed."""
        yield from ([axis] for axis in self._fixed_axes())
        by_size = collections.defaultdict(list)
        for axis in self._fixed_axes():
            by_size[self._size(axis)].append(axis)
        for axes in by_size.values():
            for group in _groups(axes):
                if self.best.symbols.keys().isdisjoint(group):
                    yield group

    def free(self, axes: Sequence[Axis]) -> None:
        (index, axis), batches = axes[0], self.tracer.call.batches
        name = self._new_name(f"{self.tracer.call.inputs[index].name}_dim{axis}")
        axes = [*axes, *((batches[index], 0) for index, axis in axes if axis == 0 and index in batches)]
        size = self._size(axes[0])

        obstacle = self._attempt(axes, Symbol(name))
        of_this_size = [symbol for other, symbol in self.best.symbols.items() if self._size(other) == size]
        if obstacle is None or any(self._attempt(axes, symbol) is None for symbol in dict.fromkeys(of_this_size)):
            return
        if not self._takes_another_size(axes):
            return
        multiples = [multiple for multiple in range(2, min(size, 128) + 1) if size % multiple == 0]
        # Strides are nearly always powers of two, and then one trace with the largest tells whether any will do.
        powers = [multiple for multiple in multiples if multiple.bit_count() == 1]
        before = self.best
        for candidates in (powers, [multiple for multiple in multiples if multiple not in powers][-3:]):
            for multiple in reversed(candidates):
                if self._attempt(axes, Symbol(name, multiple), before) is not None and candidates is powers:
                    break
            if self.best is not before:
                return
        self.obstacles[axes[0]] = obstacle

    def _new_name(self, wanted: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wanted, flags=re.ASCII)
        while name in {symbol.name for symbol in self.best.symbols.values()}:
            name += "_"
        return name

    def _attempt(self, axes: Sequence[Axis], symbol: Symbol, base: Trace | None = None) -> Exception | None:
        """Keeps the trace with these axes symbolic too, or returns why there is none."""
        base = base or self.best
        symbols = base.symbols | dict.fromkeys(axes, symbol)
        try:
            trace = self.tracer.trace(symbols, base.assumptions)
            self.validate(trace)
        except Exception as error:  # the model has run on the example, so whatever it raises is due to the sizes
            return error
        sizes = self.tracer.example_sizes(symbols)
        shapes = [tuple(evaluate(size, sizes) for size in aval.shape) for aval in trace.jaxpr.out_avals]
        if shapes != [aval.shape for aval in self.fixed.jaxpr.out_avals]:  # as when `squeeze` drops a batch of 1
            return ValueError("the shapes of the outputs depend on whether it is 1")
        self.best = trace
        return None

    def _takes_another_size(self, axes: Sequence[Axis]) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"):
                for factor in (2, 3):  # one may fit by chance, as a mask does that gets an axis for two heads
                    self.tracer.trace_shapes(self.tracer.shapes({axis: factor * self._size(axis) for axis in axes}))
        except Exception:
            return False
        return True

    def caveats(self) -> list[str]:
        messages = []
        for (index, axis), error in self.obstacles.items():
            if (index, axis) not in self.best.symbols:
                messages.append(
                    f"Axis {axis} of `{self.tracer.call.inputs[index].name}` is fixed at {self._size((index, axis))} "
                    f"in the ONNX file, although the model takes other sizes: {_summary(error)}"
                )
        for count, assumption in enumerate(self.best.assumptions):
            if self._runs_without(count):
                messages.append(
                    f"The ONNX file is correct only for sizes with `{assumption}`, as in the example, and raises an "
                    "error for others. There the model takes another branch. To use those, export it again with an "
                    "example of such a size."
                )
        return [printable(message.strip()) for message in messages]

    def _runs_without(self, count: int) -> bool:
        """Whether the model computes anything for sizes that break this assumption. Most are its own checks."""
        assumptions = self.best.assumptions
        try:
            self.tracer.trace_assuming(self.best.symbols, [*assumptions[:count], assumptions[count].opposite])
        except Exception:
            return False
        return True


def _summary(error: Exception) -> str:
    """The cause in a line, without JAX's advice, and with the layer that the executor has noted."""
    lines = [line.strip() for line in str(error).splitlines()] or [type(error).__name__]
    cause = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    # The executor's advice is for a size that comes from a tensor's values.
    cause = re.sub(r"it needs a value that is not known under `jit`.*", "it needs the size as a number", cause)
    places = [note for note in getattr(error, "__notes__", ()) if "failed at" in note]
    return " ".join([f"{cause.rstrip('.')}.", *places])


def _groups(axes: list[Axis]) -> list[tuple[Axis, ...]]:
    """Subsets of two or more, the likeliest first: those at one position in their inputs, then the largest."""
    groups = [tuple(axis for axis in axes if axis[1] == position) for position in sorted({axis for _, axis in axes})]
    groups.append(tuple(axes))
    if len(axes) <= _MOST_AXES_TO_COMBINE:
        groups += [group for count in range(len(axes), 1, -1) for group in itertools.combinations(axes, count)]
    else:  # such as a mask with two axes of the length, beside others of that size by chance
        groups += [tuple(axis for axis in axes if axis[1] != position) for position in sorted({a for _, a in axes})]
    return [group for group in dict.fromkeys(groups) if len(group) > 1]
