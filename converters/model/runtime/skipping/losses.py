"""Finds the output layer whose logits a cross entropy reads, so that the two can run together, in chunks."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jaxtyping import Array, Bool, Float, Int

from converters.model.runtime.skipping.jaxprs import ELEMENTWISE, apply, kernel_of, unwrapped
from converters.model.runtime.skipping.rules import parts_of
from fusedops.kernels import cross_entropy, native
from fusedops.kernels.devices import accumulator
from fusedops.kernels.linear import project

_REARRANGING = ("reshape", "transpose", "slice")

Producers = Mapping[Any, JaxprEqn]
Product = Callable[[Array, Array, Array | None], Array]
"""Takes the rows, the kernel, and which rows are needed."""


class _Elementwise(NamedTuple):
    """A step on the logits, such as a bias, a cast or a soft cap."""

    equation: JaxprEqn
    others: dict[int, Any]
    """Its operands apart from the logits, by position. Each is a scalar, or has a number for each class."""


class OutputLayer(NamedTuple):
    x: Any
    kernel: Any
    product: Product
    steps: list[_Elementwise]
    rows: Int[np.ndarray, "*rows"]
    """For each label, the row of `x` that it belongs to."""

    def loss(self, read: Callable[[Any], Array], labels: Array, counts: Array, smoothing: Array | None = None) -> Array:
        """`read` gives the value of a variable of the jaxpr."""
        x = read(self.x)
        x = x.reshape(-1, x.shape[-1])
        x = x if np.array_equal(self.rows.ravel(), np.arange(len(x))) else x[self.rows.ravel()]
        others = [jnp.asarray(read(atom)) for step in self.steps for atom in step.others.values()]
        steps = tuple((step.equation, tuple(step.others)) for step in self.steps)
        layer, weights = functools.partial(_logits, self.product, steps), [read(self.kernel), *others]
        return cross_entropy.chunked_sum(layer, labels.ravel(), counts.ravel(), smoothing, x, *weights)


def _logits(
    product: Product, steps: tuple, x: Float[Array, "rows features"], needed: Bool[Array, " rows"] | None,
    kernel: Array, *others: Array,
) -> Float[Array, "rows classes"]:  # fmt: skip
    logits, remaining = product(x, kernel, needed), iter(others)
    for equation, positions in steps:
        operands = [logits] * len(equation.invars)
        for position in positions:
            other = next(remaining).reshape(1, -1)
            wide = other.astype(accumulator(other.dtype))  # for the sum in its gradient
            operands[position] = jnp.broadcast_to(wide, logits.shape).astype(other.dtype)
        (logits,) = apply(equation, *operands)
    return logits


def is_loss(equation: JaxprEqn, name: str = "summed_cross_entropy") -> bool:
    """Its first operands are the rows, their labels, and which of them count."""
    return equation.primitive.name == "jit" and equation.params["name"].strip("_") == name


def output_layer_of(loss: JaxprEqn, producers: Producers) -> OutputLayer | None:
    """None unless the logits come from a product, and take more memory than its input."""
    logits, chain = loss.invars[0], list[JaxprEqn]()
    while (equation := producers.get(logits)) and not (product := _as_product(equation)):
        name = equation.primitive.name
        wide = {x for x in equation.invars if _per_class(x, producers) is None}
        if len(wide) != 1 or (name not in ELEMENTWISE and name not in _REARRANGING):
            return None
        chain.insert(0, equation)
        logits = wide.pop()
    if equation is None or product is None:
        return None

    x, kernel = equation.invars[:2]
    *leading, classes = _shape(logits)
    if classes <= _shape(x)[-1] or math.prod(leading) <= cross_entropy.FEWEST_ROWS:
        return None
    rows, axis, steps = np.arange(math.prod(leading)).reshape(*leading, 1), len(leading), []
    for step in chain:  # `axis` has the classes
        name, shape, is_last = step.primitive.name, _shape(step.outvars[0]), axis == rows.ndim - 1
        if name == "transpose":
            rows, axis = rows.transpose(step.params["permutation"]), step.params["permutation"].index(axis)
        elif name == "reshape" and is_last and step.params["dimensions"] is None and shape[-1:] == (classes,):
            rows = rows.reshape(*shape[:-1], 1)
            axis = rows.ndim - 1
        elif name == "slice":
            rows = rows[tuple(parts_of(step))]
        elif name in ELEMENTWISE and is_last:
            others = {at: _per_class(operand, producers) for at, operand in enumerate(step.invars)}
            steps.append(_Elementwise(step, {at: other for at, other in others.items() if other is not None}))
        else:
            return None
        if shape[axis] != classes:
            return None
    return OutputLayer(x, kernel, product, steps, rows[..., 0]) if axis == rows.ndim - 1 else None


def _shape(atom: Any) -> tuple[int, ...]:
    return atom.aval.shape


def _per_class(atom: Any, producers: Producers) -> Any:
    """If it is the same for all rows, the scalar or the vector that it was broadcast from."""
    if isinstance(atom, Literal) or math.prod(_shape(atom)[:-1]) == 1:
        return atom
    equation = producers.get(atom)
    if equation is None or equation.primitive.name != "broadcast_in_dim":
        return None
    source, axes = equation.invars[0], equation.params["broadcast_dimensions"]
    return _per_class(source, producers) if not axes or axes[-1] == len(_shape(atom)) - 1 else None


def _as_product(equation: JaxprEqn) -> Product | None:
    if isinstance(linear := kernel_of(equation), native.Linear) and len(equation.invars) == 3:
        return lambda x, kernel, needed: native.run(linear, x, kernel, np.True_ if needed is None else needed)[0]
    if (dot := unwrapped(equation)).primitive.name != "dot_general":
        return None
    x, kernel = dot.invars
    (summed, kernel_summed), (shared, _) = dot.params["dimension_numbers"]
    has_one_dtype = len({atom.aval.dtype for atom in (x, kernel, *dot.outvars)}) == 1  # type: ignore[attr-defined]
    if shared or tuple(summed) != (len(_shape(x)) - 1,) or len(_shape(kernel)) != 2 or not has_one_dtype:
        return None
    precision, is_transposed = dot.params["precision"], kernel_summed[0] == 1
    return lambda x, kernel, needed: project(x, kernel, precision, is_transposed=is_transposed, needed=needed)
