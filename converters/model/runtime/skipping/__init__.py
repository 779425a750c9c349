"""Under `jit`, leaves out the work on which no result depends: padding, unread rows, and logits without a label.

The call is traced to a jaxpr, so this sees the model as it is now, with its edits and adapters.

1. `analysis.py` goes backward from the results, and finds the `needs.py` of each array by the `rules.py` of its
   operators. Where there is no rule, everything is needed, so a result can only ever cost more time.
2. `replay.py` runs the jaxpr again, and passes each native product and attention a mask of the rows that it must
   compute. It also joins a cross entropy to its output layer (`losses.py`), which it does on accelerators too.

`padding.py` adds what `skip_padding=True` allows and refuses. On a CPU the replay also runs in float32 the few steps
that are slow in half precision (`unrounded.py`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax.extend.core import ClosedJaxpr

from converters.common.trees import nested_map
from converters.model.interface import GraphModule, skips_padding
from converters.model.runtime.isolation import can_trace_apart
from converters.model.runtime.meshes import is_unchanged, is_under_jit
from converters.model.runtime.padding import Call
from converters.model.runtime.skipping import padding
from converters.model.runtime.skipping.analysis import Analysis, Findings, Plan
from converters.model.runtime.skipping.known import KnownValues
from converters.model.runtime.skipping.needs import everything
from converters.model.runtime.skipping.replay import Replay
from fusedops.kernels.boundaries import is_exporting
from fusedops.kernels.devices import on_one_device

_TRACED = object()


class _Trace(NamedTuple):
    program: ClosedJaxpr
    variables: list[nnx.Variable]
    output: Any
    """The model's, with `_TRACED` for each of the program's first results."""
    changed: dict[int, Any]
    """Likewise the new values of its Variables, by their positions."""


def call_and_skip(call: Call, model: GraphModule, inputs: Any) -> Any:
    """`call(model, inputs)`."""
    if is_exporting() or not is_under_jit() or not _applies(model, inputs):
        return call(model, inputs)
    trace = _trace(call, model, inputs)
    plan, findings = _analyze(trace, skips_padding(model))
    replay = Replay(padding.Padding(findings).resolved)
    results = iter(replay.run(trace.program.jaxpr, replay.prepare(plan), trace.program.consts))
    output, changed = _map(lambda leaf: next(results) if leaf is _TRACED else leaf, (trace.output, trace.changed))
    for index, value in changed.items():
        trace.variables[index].set_value(value)
    return output


def check_skip_padding(call: Call, model: GraphModule, inputs: Any) -> None:
    """Raises a `ConversionError` if this call shows that the model cannot skip its padding."""
    if _applies(model, inputs):
        padding.check(_analyze(_trace(call, model, inputs), skips_padding=True)[1])


def _applies(model: GraphModule, inputs: Any) -> bool:
    arrays = [x for x in jax.tree.leaves((nnx.state(model), inputs)) if isinstance(x, jax.Array)]
    has_known_sizes = not any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
    is_sharded = not jax.sharding.get_abstract_mesh().empty or not all(map(on_one_device, arrays))
    return has_known_sizes and not is_sharded and can_trace_apart(model)


def _trace(call: Call, model: GraphModule, inputs: Any) -> _Trace:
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
            return _TRACED

        templates.extend(_map(take_out, (output, changed)))
        return results

    program = jax.make_jaxpr(traced_results)()
    return _Trace(program, [variable for _, variable in nnx.to_flat_state(state)], *templates)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    """`jax.tree.map` alone would sort the keys of a dict."""
    return nested_map(lambda leaf: jax.tree.map(change, leaf), value)


def _analyze(trace: _Trace, skips_padding: bool) -> tuple[Plan, Findings]:
    values, weights = KnownValues(), set(map(id, jax.tree.leaves(trace.variables)))
    known = [None if id(constant) in weights else values.given(constant) for constant in trace.program.consts]
    shapes = [result.shape for result in trace.program.out_avals]
    outputs = sum(leaf is _TRACED for leaf in jax.tree.leaves(trace.output))
    needs = [
        padding.need_of_result(number, shape) if skips_padding and number < outputs else everything(len(shape))
        for number, shape in enumerate(shapes)
    ]
    analysis = Analysis(values)
    plan, _ = analysis.run(trace.program.jaxpr, known, needs)
    return plan, analysis.findings
