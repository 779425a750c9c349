"""Makes a file fail on the sizes that its trace does not hold for.

ONNX has no assertion, and runtimes check only the sizes that are fixed. So each condition reads from a table at an
index that is out of range unless it holds. The node is named after the condition, which the runtime's error quotes.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from converters.export.onnx.builder import Builder, Operand, integers
from converters.export.onnx.tracing import Trace


def read_sizes(b: Builder, trace: Trace, inputs: Sequence[ir.Value]) -> Operand | None:
    """Gives the builder the value of each symbol. Returns a zero that can be computed only if the trace holds."""
    zeros = []
    for condition, holds in _conditions(b, trace, inputs):
        zeros.append(b.op("Gather", integers(0), b.cast(b.op("Not", holds), np.int64)))
        node: ir.Node = zeros[-1].producer()  # type: ignore[assignment]
        node.name = f"This file needs sizes with {condition}"
    return functools.reduce(functools.partial(b.op, "Add"), zeros) if zeros else None


def _conditions(b: Builder, trace: Trace, inputs: Sequence[ir.Value]) -> Iterator[tuple[str, Operand]]:
    for (index, axis), (name, multiple) in trace.symbols.items():
        size = b.op("Gather", b.op("Shape", inputs[index]), integers(axis))
        if name not in b.symbols:
            b.symbols[name] = size if multiple == 1 else b.op("Div", size, integers(multiple))
        if b.symbols[name] is not size:
            formula = name if multiple == 1 else f"{multiple}*{name}"
            yield f"{inputs[index].name}.shape[{axis}] == {formula}", b.op("Equal", size, b.formula(formula))

    for assumption in trace.assumptions:
        least = b.formula(f"{assumption.smaller} + {assumption.gap}")
        yield str(assumption), b.op("GreaterOrEqual", b.formula(assumption.larger), least)
    for name in b.symbols if trace.compares_sizes else ():
        yield f"{name} > 0", b.op("Greater", b.symbols[name], integers(0))


def guarded(b: Builder, output: Operand, zero: Operand | None) -> Operand:
    """Makes an output depend on the conditions, so that no optimiser removes them."""
    if zero is None:
        return output
    return b.op("Reshape", output, b.op("Add", b.op("Shape", output), zero), allowzero=1)
