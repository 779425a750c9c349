"""Appends nodes to an ONNX graph."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from converters.export.onnx.sizes import Shape, Size, evaluate
from converters.ops.arguments import is_symbolic

Operand = ir.Value | np.ndarray
"""An array becomes an initializer."""

_SIZE_OPERATORS = {"add": "Add", "sub": "Sub", "mul": "Mul", "pow": "Pow", "mod": "Mod", "max": "Max", "min": "Min"}


def working_dtype(dtype: Any) -> np.dtype:
    """What the file computes in. Runtimes have all of their kernels only for float32 and int64."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.dtype(np.int64)
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(np.float64 if dtype == np.float64 else np.float32)
    return np.dtype(dtype)


def port_dtype(dtype: Any) -> np.dtype:
    """What an input or an output has. NumPy lacks bfloat16 and narrower floats, so runtimes cannot pass those."""
    is_foreign = jnp.issubdtype(dtype, jnp.floating) and not np.issubdtype(dtype, np.floating)
    return np.dtype(np.float32 if is_foreign else dtype)


def onnx_type(dtype: Any) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(dtype))


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def declare(value: ir.Value, dtype: Any, shape: Shape) -> ir.Value:
    """Records the type and the shape. Some of a runtime's fusions need them, and it cannot infer symbolic sizes."""
    value.dtype = onnx_type(dtype)
    value.shape = ir.Shape([str(size) if is_symbolic(size) else int(size) for size in shape])
    return value


class Builder:
    """Writes the main graph, or with `outer` the body of a loop or a branch, which sees all values around it."""

    def __init__(self, name: str, outer: "Builder | None" = None) -> None:
        self.graph = ir.Graph([], [], nodes=[], name=name)
        self.root: Builder = outer.root if outer else self
        self.layer: str = outer.layer if outer else ""
        """The path of the layer at hand, with which the names of its nodes start."""
        self.symbols: dict[str, Operand] = {}
        """The value of each symbolic size. Like all arithmetic on sizes, they lie in the main graph."""
        self._serials = itertools.count()
        self._size_step = functools.cache(self._compute_size)

    def _name(self, kind: str) -> str:
        return f"{self.layer}/{kind}_{next(self.root._serials)}"

    def input(self, dtype: Any, shape: Shape, name: str | None = None) -> ir.Value:
        self.graph.inputs.append(declare(ir.Value(name=name or self._name("input")), dtype, shape))
        return self.graph.inputs[-1]

    def output(self, x: Operand, dtype: Any, shape: Shape, name: str | None = None) -> None:
        """An output needs a node of its own, since `x` may be an input, a constant or another output."""
        value = declare(self.op("Identity", x), dtype, shape)
        value.name = name or value.name
        self.graph.outputs.append(value)

    def value(self, x: Operand) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        name = self._name("constant")
        value = ir.Value(name=name, const_value=ir.Tensor(np.asarray(x), name=name))
        self.root.graph.register_initializer(declare(value, x.dtype, x.shape))
        return value

    def ops(self, op: str, results: int, *inputs: Operand | None, **attributes: Any) -> Sequence[ir.Value]:
        """Appends a node with several results. An input of None is left out."""
        name = self._name(op)
        operands = [None if x is None else self.value(x) for x in inputs]
        outputs = [ir.Value(name=f"{name}.{index}") for index in range(results)]
        plain = jax.tree.map(lambda x: x.item() if isinstance(x, np.generic) else x, attributes)
        self.graph.append(ir.node(op, operands, plain, outputs=outputs, name=name))
        return outputs

    def op(self, op: str, *inputs: Operand | None, **attributes: Any) -> ir.Value:
        return self.ops(op, 1, *inputs, **attributes)[0]

    def cast(self, x: Operand, dtype: Any) -> Operand:
        return x.astype(dtype) if isinstance(x, np.ndarray) else self.op("Cast", x, to=onnx_type(dtype))

    def sizes(self, sizes: Sequence[Size]) -> Operand:
        """An int64 vector."""
        if not is_symbolic(*sizes):
            return integers(*sizes)
        parts = [self._size(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def scalar_size(self, size: Size) -> Operand:
        return self.op("Squeeze", self._size(size), integers(0)) if is_symbolic(size) else np.array(size, np.int64)

    def formula(self, text: str) -> Operand:
        """The value of a size that is given as text, as a vector of one."""
        value = evaluate(text, self.root.symbols, self.root._size_step)
        return integers(value) if isinstance(value, int) else value

    def _size(self, size: Size) -> Operand:
        return evaluate(size, self.root.symbols, self.root._size_step) if is_symbolic(size) else integers(size)

    def _compute_size(self, name: str, *operands: int | ir.Value) -> ir.Value:
        left, right = (integers(x) if isinstance(x, int) else x for x in operands)
        if name != "floordiv":
            return self.op(_SIZE_OPERATORS[name], left, right)
        # `Div` rounds toward zero, so the remainder is taken off first.
        return self.op("Div", self.op("Sub", left, self.op("Mod", left, right)), right)
