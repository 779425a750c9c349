"""Traces one call of a module to a jaxpr, for code that then runs that program in a way of its own."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import ClosedJaxpr

from converters.common.trees import nested_map
from converters.model.runtime.meshes import is_unchanged
from converters.model.runtime.padding import Call

TRACED = object()


class Trace(NamedTuple):
    program: ClosedJaxpr
    variables: list[nnx.Variable]
    output: Any
    """The model's, with `TRACED` for each of the program's first results."""
    changed: dict[int, Any]
    """Likewise the new values of its Variables, by their positions."""

    def finish(self, results: Iterable[Any]) -> Any:
        """From the program's results, updates the module's Variables and returns the call's output."""
        remaining = iter(results)
        output, changed = _map(lambda leaf: next(remaining) if leaf is TRACED else leaf, (self.output, self.changed))
        for index, value in changed.items():
            self.variables[index].set_value(value)
        return output


def trace_call(call: Call, model: nnx.Module, inputs: Any) -> Trace:
    """Weights and inputs are closed over, so that those which are concrete stay so."""
    graphdef, state = nnx.split(model)
    templates: list[Any] = []

    def traced_results() -> list[jax.Array]:
        own = jax.tree.map(lambda leaf: leaf, state)  # new Variables, which this trace may write to
        variables = [variable for _, variable in nnx.to_flat_state(own)]
        before = [jax.tree.flatten(variable) for variable in variables]
        output = call(nnx.merge(graphdef, own), inputs)
        changed = {at: x.get_value() for at, x in enumerate(variables) if not is_unchanged(x, before[at])}
        results: list[jax.Array] = []

        def take_out(leaf: Any) -> Any:
            if not isinstance(leaf, jax.core.Tracer):
                return leaf
            results.append(leaf)
            return TRACED

        templates.extend(_map(take_out, (output, changed)))
        return results

    program = jax.make_jaxpr(traced_results)()
    return Trace(program, [variable for _, variable in nnx.to_flat_state(state)], *templates)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """`jax.tree.map` alone would sort the keys of a dict."""
    return nested_map(lambda leaf: jax.tree.map(change, leaf), value)
