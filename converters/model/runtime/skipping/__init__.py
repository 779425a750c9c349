"""Under `jit`, leaves out the work on which no result depends: padding, unread rows, and logits without a label.

The call is traced to a jaxpr, so this sees the model as it is now, with its edits and adapters.

1. `analysis.py` goes backward from the results, and finds the `needs.py` of each array by the `rules.py` of its
   operators. Where there is no rule, everything is needed, so a result can only ever cost more time.
2. `replay.py` runs the jaxpr again, and passes each native product and attention a mask of the rows that it must
   compute. It also joins a cross entropy to its output layer (`losses.py`), which it does on accelerators too.

`padding.py` adds what `skip_padding=True` allows and refuses. On a CPU the replay also runs in float32 the few steps
that are slow in half precision (`unrounded.py`).
"""

from typing import Any

import jax
from flax import nnx

from converters.model.interface import GraphModule
from converters.model.runtime.isolation import can_trace_apart
from converters.model.runtime.meshes import is_under_jit
from converters.model.runtime.padding import Call
from converters.model.runtime.skipping import padding
from converters.model.runtime.skipping.analysis import Analysis, Findings, Plan
from converters.model.runtime.skipping.known import KnownValues
from converters.model.runtime.skipping.needs import everything
from converters.model.runtime.skipping.replay import Replay
from converters.model.runtime.tracing import TRACED, Trace, trace_call
from fusedops.kernels.boundaries import is_exporting
from fusedops.kernels.devices import on_one_device


def call_and_skip(
    call: Call, model: nnx.Module, inputs: Any, skips_padding: bool = False, is_written: bool = False
) -> Any:
    """`call(model, inputs)`. `is_written` says that the model is source, which the user may have edited."""
    if is_exporting() or not is_under_jit() or not _applies(model, inputs, is_written):
        return call(model, inputs)
    copies: list[nnx.Module] = []

    def call_copy(copy: nnx.Module, inputs: Any) -> Any:
        copies.append(copy)
        return call(copy, inputs)

    trace = trace_call(call_copy, model, inputs)
    if is_written and nnx.graphdef(copies[0]) != nnx.graphdef(model):  # it sets attributes, as `sow` does
        return call(model, inputs)
    plan, findings = _analyze(trace, skips_padding)
    replay = Replay(padding.Padding(findings).resolved)
    return trace.finish(replay.run(trace.program.jaxpr, replay.prepare(plan), trace.program.consts))


def check_skip_padding(call: Call, model: GraphModule, inputs: Any) -> None:
    """Raises a `ConversionError` if this call shows that the model cannot skip its padding."""
    if _applies(model, inputs):
        padding.check(_analyze(trace_call(call, model, inputs), skips_padding=True)[1])


def _applies(model: nnx.Module, inputs: Any, is_written: bool = False) -> bool:
    if any(isinstance(x, nnx.Variable) for x in jax.tree.leaves(inputs, lambda x: isinstance(x, nnx.Variable))):
        return False  # such as an `nnx.Rngs`, which another trace could not advance
    arrays = [x for x in jax.tree.leaves((nnx.state(model), inputs)) if isinstance(x, jax.Array)]
    has_known_sizes = not any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)
    is_sharded = not jax.sharding.get_abstract_mesh().empty or not all(map(on_one_device, arrays))
    return has_known_sizes and not is_sharded and can_trace_apart(model, trusts_code=is_written)


def _analyze(trace: Trace, skips_padding: bool) -> tuple[Plan, Findings]:
    values, weights = KnownValues(), set(map(id, jax.tree.leaves(trace.variables)))
    known = [None if id(constant) in weights else values.given(constant) for constant in trace.program.consts]
    shapes = [result.shape for result in trace.program.out_avals]
    outputs = sum(leaf is TRACED for leaf in jax.tree.leaves(trace.output))
    needs = [
        padding.need_of_result(number, shape) if skips_padding and number < outputs else everything(len(shape))
        for number, shape in enumerate(shapes)
    ]
    analysis = Analysis(values)
    plan, _ = analysis.run(trace.program.jaxpr, known, needs)
    return plan, analysis.findings
