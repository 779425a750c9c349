"""Derivatives and `vmap` inside a model's own code.

PyTorch differentiates a value that has been computed already, along whatever steps made it, in whichever modules. JAX
differentiates a function. So a call of such a model is first traced to a jaxpr, as it is now, with its edits and its
random numbers. A `variable` node marks an input there, and a `vjp`, `jvp` or `vmap` node leaves a placeholder. Then the
jaxpr runs, and each placeholder applies JAX's transform to the equations that lead from its variables to its outputs.
"""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, get_opaque_trace_state
from jaxtyping import Array

from converters.common.errors import ConversionError
from converters.graph.nodes import Graph, Node
from converters.model.interface import GraphModule
from converters.model.runtime.handles import Handle, wrap
from converters.model.runtime.isolation import graphs_in
from converters.model.runtime.padding import Call
from converters.model.runtime.run import to_arrays
from converters.model.runtime.skipping.jaxprs import apply, in_place_of
from converters.model.runtime.tracing import trace_call

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

VARIABLE = "variable"
"""`variable(x)` is a copy of `x`, which the transforms can take as an input."""

TRANSFORMS = ("vjp", "jvp", "vmap")
"""Each takes three lists: outputs, the variables that they were computed from, and what to apply that function to.

That is a cotangent for each output, a tangent for each variable, or a batch of values for each variable.
"""

_variable_p, _transform_p = Primitive("variable"), Primitive("transform")
_transform_p.multiple_results = True
_variable_p.def_abstract_eval(lambda x: x)

_RECORDING = contextvars.ContextVar[Any]("the trace that records derivatives", default=None)


def _parts(operands: Sequence[Any], outputs: int, inputs: int) -> tuple[Sequence[Any], ...]:
    return operands[:outputs], operands[outputs : outputs + inputs], operands[outputs + inputs :]


@_transform_p.def_abstract_eval
def _types_of_results(*operands: Any, kind: str, counts: tuple[int, int]) -> Sequence[Any]:
    outputs, inputs, given = _parts(operands, *counts)
    if kind == "vmap":
        return [jax.core.ShapedArray((given[0].shape[0], *y.shape), y.dtype) for y in outputs]
    return inputs if kind == "vjp" else outputs


def _is_recording() -> bool:
    return _RECORDING.get() is not None and _RECORDING.get() == get_opaque_trace_state()


def run_variable(frame: "Frame", node: Node) -> Handle:
    x = to_arrays(frame.evaluate(node.args[0]))
    if _RECORDING.get() is not None and not _is_recording():
        raise ConversionError("it starts a derivative inside a block, a loop or a branch that JAX traces by itself")
    return Handle(_variable_p.bind(x) if _is_recording() else x)


def run_transform(frame: "Frame", node: Node) -> list[Handle]:
    if not _is_recording():
        raise ConversionError("it takes a derivative inside a block, a loop or a branch that JAX traces by itself")
    outputs, inputs, given = to_arrays(frame.evaluate(node.args))
    return wrap(_transform_p.bind(*outputs, *inputs, *given, kind=node.op, counts=(len(outputs), len(inputs))))


def has_transforms(module: GraphModule) -> bool:
    return any(map(_has_transforms, graphs_in(module)))


@functools.lru_cache(maxsize=1024)
def _has_transforms(graph: Graph) -> bool:
    return any(node.op in TRANSFORMS for node in graph.walk())


def call_with_derivatives(call: Call, module: GraphModule, inputs: Any) -> Any:
    """`call(module, inputs)`."""
    if _is_recording():  # a module of the user's has called this one
        return call(module, inputs)

    def recording(module: Any, inputs: Any) -> Any:
        token = _RECORDING.set(get_opaque_trace_state())
        try:
            return call(module, inputs)
        finally:
            _RECORDING.reset(token)

    trace = trace_call(recording, module, inputs)
    jaxpr = trace.program.jaxpr
    values = dict(zip(jaxpr.constvars, trace.program.consts, strict=True))
    _Tape(jaxpr.eqns).run(jaxpr.eqns, values, {})
    return trace.finish(_read(values, jaxpr.outvars))


def _read(values: Mapping[Var, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def _variables_in(atoms: Sequence[Any]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


class _Tape:
    def __init__(self, equations: Sequence[JaxprEqn]) -> None:
        self._equations = equations
        self._variables = {each.outvars[0] for each in equations if each.primitive is _variable_p}

    def run(self, equations: Sequence[JaxprEqn], values: dict[Var, Any], offsets: Mapping[Var, Array]) -> None:
        """Adds their results to `values`. `offsets` has the zeros that the derivatives under way add to variables."""
        for equation in equations:
            with in_place_of(equation):
                if equation.primitive is _transform_p:
                    results = self._transform(equation, values, offsets)
                elif equation.primitive is _variable_p:
                    (x,), (variable,) = _read(values, equation.invars), equation.outvars
                    results = [x + offsets[variable] if variable in offsets else x]
                else:
                    results = apply(equation, *_read(values, equation.invars))
            values.update(zip(equation.outvars, results, strict=True))

    def _between(self, inputs: Sequence[Var], outputs: Sequence[Any]) -> list[JaxprEqn]:
        """The equations that depend on `inputs`, and that `outputs` depend on."""
        reached, later = set(inputs), []
        for equation in self._equations:
            if not reached.isdisjoint(_variables_in(equation.invars)):
                reached.update(equation.outvars)
                later.append(equation)
        needed, path = _variables_in(outputs), []
        for equation in reversed(later):
            if not needed.isdisjoint(equation.outvars):
                needed |= _variables_in(equation.invars)
                path.append(equation)
        return path[::-1]

    def _transform(self, equation: JaxprEqn, values: Mapping[Var, Any], offsets: Mapping[Var, Array]) -> Sequence[Any]:
        outputs, inputs, operands = _parts(equation.invars, *equation.params["counts"])
        if not all(isinstance(x, Var) and x in self._variables for x in inputs):
            raise ConversionError(
                "The model takes a derivative for a tensor that it has written to in place, or that lies outside the "
                "module that was called. Call the module that computes from it, or make a new tensor in the source."
            )
        path, given = self._between(inputs, outputs), _read(values, operands)

        def function(changed: Mapping[Var, Any], offsets: Mapping[Var, Array]) -> list[Array]:
            inner = {**values, **changed}
            self.run(path, inner, offsets)
            return list(map(jnp.asarray, _read(inner, outputs)))

        # One input may be computed from another. Adding to each, instead of replacing it, keeps that way open.
        def shifted(*shifts: Array) -> list[Array]:
            changed, sums = {x: values[x] for x in inputs}, dict(offsets)
            for x, shift in zip(inputs, shifts, strict=True):
                changed[x], sums[x] = changed[x] + shift, sums.get(x, 0) + shift
            return function(changed, sums)

        if equation.params["kind"] == "vmap":
            return jax.vmap(lambda *rows: function(dict(zip(inputs, rows, strict=True)), offsets))(*given)
        zeros = [jnp.zeros_like(values[x]) for x in inputs]
        if equation.params["kind"] == "jvp":
            return jax.jvp(shifted, zeros, _like(zeros, given))[1]
        results, pull_back = jax.vjp(shifted, *zeros)
        return pull_back(_like(results, given))


def _like(models: Sequence[Array], arrays: Sequence[Any]) -> list[Array]:
    return [jnp.asarray(x, model.dtype) for x, model in zip(arrays, models, strict=True)]


RUNNERS: dict[str, Callable[["Frame", Node], Any]] = {
    VARIABLE: run_variable,
    **dict.fromkeys(TRANSFORMS, run_transform),
}
