"""Under `jit`, traces the equal blocks of a model once, as one inner `jit` that takes a block's state.

JAX then also differentiates and lowers that code once. XLA inlines the calls, so the compiled program is the same.
Nothing is kept from one call of the model to the next.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import jax
from flax import nnx

from converters.common.ties import borrowed_by
from converters.common.trees import Path, walk
from converters.graph.nodes import Graph
from converters.graph.stacks import FOR_EACH
from converters.model.interface import GraphModule, stored_graphs
from converters.model.runtime.control.forms import leaves_of, nesting_of, with_leaves
from converters.model.runtime.handles import Handle
from converters.model.runtime.isolation import can_trace_apart, graphs_in
from converters.model.runtime.masks import is_mask
from converters.model.runtime.meshes import is_under_jit
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import OPERATORS, pure_form
from fusedops.kernels.boundaries import is_exporting

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame


Inputs = tuple[tuple, dict[str, Any]]


@dataclasses.dataclass
class Repeats:
    """For one call of a model."""

    is_possible: bool
    graphdefs: dict[GraphModule, Hashable] = dataclasses.field(default_factory=dict)
    traces: dict[Hashable, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    def graphdef_of(self, module: GraphModule) -> Hashable:
        if module not in self.graphdefs:
            self.graphdefs[module] = nnx.graphdef(module)
        return self.graphdefs[module]


def can_share_trace(caller: "Frame", path: Path, inputs: Inputs) -> bool:
    """Whether the module at `path` is a pure function of its state and of these inputs, and has an equal neighbour."""
    run = caller.run
    if run.repeats is None:
        # Where something is written to, it would matter which of a block's results share memory.
        run.repeats = Repeats(is_under_jit() and not is_exporting() and not any(map(_writes, graphs_in(run.module))))
    if not (path and run.repeats.is_possible and run.with_gradients and all(map(_can_pass, leaves_of(inputs)))):
        return False
    module = caller.follow(path)
    others = (other for other in vars(caller.follow(path[:-1])).values() if other is not module)
    alike = [x for x in others if isinstance(x, GraphModule) and stored_graphs(x) == stored_graphs(module)]
    if not alike or not _is_self_contained(module):
        return False
    return any(run.repeats.graphdef_of(other) == run.repeats.graphdef_of(module) for other in alike)


@functools.lru_cache(maxsize=1024)
def _writes(graph: Graph) -> bool:
    return any(pure_form(n.op) != n.op or n.op in (*MUTATORS, "set_state") or "out" in n.kwargs for n in graph.walk())


@functools.lru_cache(maxsize=1024)
def _is_functional(graph: Graph) -> bool:
    def is_functional(op: str) -> bool:
        if op in ("_assert", "check_guard"):  # it may have to wait for the end of the whole call
            return False
        if op in OPERATORS:
            return not (OPERATORS[op].statistics or op.startswith("ragged."))
        return op in PYTHON or op in ("call", "by_mode", "if", FOR_EACH)

    return all(is_functional(node.op) for node in graph.walk())


def _is_self_contained(block: GraphModule) -> bool:
    parts = [part for _, part in walk(block)]
    if not can_trace_apart(block) or any(borrowed_by(part) for part in parts):
        return False
    # What `jit` has closed over can be read while it traces, and an argument cannot.
    arrays = jax.tree.leaves([part for part in parts if isinstance(part, nnx.Variable)])
    is_traced = bool(arrays) and all(isinstance(array, jax.core.Tracer) for array in arrays)
    return is_traced and all(map(_is_functional, graphs_in(block)))


def _can_pass(leaf: Any) -> bool:
    if type(leaf) is Handle:
        return leaf.deferred is None or is_mask(leaf)
    return isinstance(leaf, int | float | str | None)


def _is_argument(leaf: Any) -> bool:
    """Any other input is closed over, so that a mask keeps its structure, and positions stay known."""
    return isinstance(leaf, Handle) and leaf.holds_floats


def call_traced_once(frame: "Frame", method: str, inputs: Inputs) -> Any:
    """`frame.call(method, *args, **kwargs)`, where `can_share_trace` holds."""
    given = leaves_of(inputs)
    graphdef, state = nnx.split(frame.module)
    variables = [variable for _, variable in nnx.to_flat_state(state)]
    tensors = {position: _Tensor.of(leaf) for position, leaf in enumerate(given) if _is_argument(leaf)}
    types = jax.tree.structure((state, tensors)), tuple(map(jax.typeof, jax.tree.leaves((state, tensors))))
    others = tuple(leaf if isinstance(leaf, Handle) else repr(leaf) for leaf in given if not _is_argument(leaf))
    key = graphdef, types, method, repr(nesting_of(inputs)), others
    assert frame.run.repeats is not None
    if key not in (traces := frame.run.repeats.traces):
        traces[key] = _trace(frame, graphdef, method, inputs)

    output, made, changed = traces[key](state, tensors)
    for index, value in changed.items():
        variables[index].set_value(value)
    results = {position: tensor.handle() for position, tensor in made.items()}
    results |= {position: given[origin] for position, origin in output.passed_on.items()}
    return _replaced(output.nest, results)


def _trace(frame: "Frame", graphdef: Any, method: str, inputs: Inputs) -> Callable[..., Any]:
    @jax.jit
    def block(state: nnx.State, tensors: dict[int, _Tensor]) -> tuple[_Output, dict[int, _Tensor], dict[int, Any]]:
        """Returns its output, the new tensors in that, and the new values of its Variables, by their positions."""
        variables = [variable for _, variable in nnx.to_flat_state(state)]
        before = [jax.tree.leaves(variable) for variable in variables]
        args, kwargs = _replaced(inputs, {position: tensor.handle() for position, tensor in tensors.items()})
        origins = {id(leaf): position for position, leaf in enumerate(leaves_of((args, kwargs)))}

        output = frame.apart(nnx.merge(graphdef, state)).call(method, *args, **kwargs)

        results = {position: x for position, x in enumerate(leaves_of(output)) if isinstance(x, Handle)}
        passed_on = {position: origins[id(x)] for position, x in results.items() if id(x) in origins}
        made = {position: _Tensor.of(x) for position, x in results.items() if not (id(x) in origins or x.is_concrete)}
        changed = {
            index: variable.get_value()
            for index, (variable, old) in enumerate(zip(variables, before, strict=True))
            if list(map(id, old)) != list(map(id, jax.tree.leaves(variable)))
        }
        return _Output(_replaced(output, dict.fromkeys(made | passed_on)), passed_on), made, changed

    return block


def _replaced(nest: Any, new: dict[int, Any]) -> Any:
    """With other leaves at some positions."""
    return with_leaves(nest, (new.get(position, leaf) for position, leaf in enumerate(leaves_of(nest))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Tensor:
    """A handle on its way into or out of `jit`."""

    stored: Any
    reordered: bool = dataclasses.field(metadata={"static": True})
    is_int32: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, handle: Handle) -> "_Tensor":
        return cls(handle.stored(), handle.reordered, handle.is_int32)

    def handle(self) -> Handle:
        handle = Handle(self.stored, self.reordered)
        handle.is_int32 = self.is_int32
        return handle


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Output:
    """What a block returns, without its traced tensors."""

    nest: Any
    passed_on: dict[int, int]
    """For each of its inputs that it returns, the positions among the results and among the inputs."""
