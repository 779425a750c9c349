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
from converters.common.trees import Path, nested_map, walk
from converters.graph.nodes import CACHED, Graph
from converters.graph.stacks import FOR_EACH
from converters.layers.watching import own_class
from converters.model.interface import GraphModule, stored_graphs
from converters.model.runtime.bands import Bands, Diagonals
from converters.model.runtime.control.forms import leaves_of, nesting_of, with_leaves
from converters.model.runtime.handles import Handle
from converters.model.runtime.meshes import is_under_jit
from converters.ops.draws import Rehearsal
from converters.ops.python import MUTATORS, PYTHON
from converters.ops.registry import OPERATORS, pure_form
from fusedops.kernels.boundaries import is_exporting

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

_NOT_PURE = ("fusedops.cached", "fusedops.observe")
_KNOWN_PACKAGES = ("converters", "fusedops", "flax", "jax", "numpy")
"""Other code may keep what it sees in Python objects, which no value of an inner trace may reach."""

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
        run.repeats = Repeats(is_under_jit() and not is_exporting() and not any(map(_writes, _graphs_in(run.module))))
    if not (path and run.repeats.is_possible and run.with_gradients and all(map(_can_pass, leaves_of(inputs)))):
        return False
    module = caller.follow(path)
    others = (other for other in vars(caller.follow(path[:-1])).values() if other is not module)
    alike = [x for x in others if isinstance(x, GraphModule) and stored_graphs(x) == stored_graphs(module)]
    if not alike or not _is_self_contained(module):
        return False
    return any(run.repeats.graphdef_of(other) == run.repeats.graphdef_of(module) for other in alike)


def _graphs_in(module: nnx.Module) -> list[Graph]:
    """Those for `generate` do not count: it runs a copy of the model, in which they have the others' names."""
    methods = (method for _, inner in walk(module) for method in stored_graphs(inner).items())
    return [graph for name, graph in methods if not name.startswith(CACHED)]


@functools.lru_cache(maxsize=1024)
def _writes(graph: Graph) -> bool:
    return any(pure_form(n.op) != n.op or n.op in (*MUTATORS, "set_state") or "out" in n.kwargs for n in graph.walk())


@functools.lru_cache(maxsize=1024)
def _is_functional(graph: Graph) -> bool:
    def is_functional(op: str) -> bool:
        if op in OPERATORS:
            return not (OPERATORS[op].statistics or op in _NOT_PURE or op.startswith("ragged."))
        return op in PYTHON or op in ("call", "by_mode", "if", FOR_EACH)

    return all(is_functional(node.op) for node in graph.walk())


def _is_self_contained(block: GraphModule) -> bool:
    parts = [part for _, part in walk(block)]
    modules = [part for part in parts if isinstance(part, nnx.Module)]
    if any(own_class(module) is not type(module) or borrowed_by(module) for module in modules):
        return False
    if any(isinstance(part, Rehearsal) for part in parts):  # `verify` notes each draw
        return False
    classes = {cls for module in modules for cls in type(module).__mro__ if issubclass(cls, nnx.Module)}
    code = (*classes, *(part for part in parts if callable(part) and not isinstance(part, nnx.Module | nnx.Variable)))
    if not all(str(getattr(each, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES for each in code):
        return False
    # What `jit` has closed over can be read while it traces, and an argument cannot.
    arrays = jax.tree.leaves([part for part in parts if isinstance(part, nnx.Variable)])
    is_traced = bool(arrays) and all(isinstance(array, jax.core.Tracer) for array in arrays)
    return is_traced and all(map(_is_functional, _graphs_in(block)))


def _can_pass(leaf: Any) -> bool:
    if type(leaf) is Handle:
        return leaf.deferred is None or isinstance(leaf.structure, Bands | Diagonals)
    return isinstance(leaf, int | float | str | None)


def _is_argument(leaf: Any) -> bool:
    """Any other input is closed over, so that a mask keeps its structure, and positions stay known."""
    return isinstance(leaf, Handle) and leaf.holds_floats


def call_traced_once(frame: "Frame", method: str, inputs: Inputs) -> Any:
    """`frame.call(method, *args, **kwargs)`, where `can_share_trace` holds."""
    given = leaves_of(inputs)
    graphdef, state = nnx.split(frame.module)
    variables = [variable for _, variable in nnx.to_flat_state(state)]
    arrays = [leaf.stored() for leaf in given if _is_argument(leaf)]
    types = jax.tree.structure(state), tuple(map(jax.typeof, jax.tree.leaves((state, arrays))))
    key = graphdef, types, method, repr(nesting_of(inputs)), tuple(map(_key_of, given))
    assert frame.run.repeats is not None
    if key not in (traces := frame.run.repeats.traces):
        traces[key] = _trace(frame, graphdef, method, inputs)

    outputs, changed = traces[key](state, arrays)
    for index, value in changed.items():
        variables[index].set_value(value)
    return outputs.beside(given)


def _key_of(leaf: Any) -> Hashable:
    if _is_argument(leaf):
        return _Traits.of(leaf)
    return leaf if isinstance(leaf, Handle) else repr(leaf)


def _trace(frame: "Frame", graphdef: Any, method: str, inputs: Inputs) -> Callable[..., Any]:
    for leaf in leaves_of(inputs):
        if isinstance(leaf, Handle):
            leaf.stored()  # if the block were the first to compute it, it would not outlive that trace

    @jax.jit
    def block(state: nnx.State, arrays: list[jax.Array]) -> tuple[_Outputs, dict[int, Any]]:
        """Also returns the new values of its Variables, by their positions."""
        variables = [variable for _, variable in nnx.to_flat_state(state)]
        before = [jax.tree.leaves(variable) for variable in variables]
        remaining = iter(arrays)
        given = [_Traits.of(x).on(next(remaining)) if _is_argument(x) else x for x in leaves_of(inputs)]
        args, kwargs = with_leaves(inputs, given)

        output = frame.apart(nnx.merge(graphdef, state)).call(method, *args, **kwargs)

        changed = {
            index: variable.get_value()
            for index, (variable, old) in enumerate(zip(variables, before, strict=True))
            if list(map(id, old)) != list(map(id, jax.tree.leaves(variable)))
        }
        return _Outputs.of(output, given), changed

    return block


@dataclasses.dataclass(frozen=True)
class _Traits:
    """A handle without its array."""

    cls: type[Handle]
    channels_last: bool
    reordered: bool
    is_int32: bool

    @classmethod
    def of(cls, handle: Handle) -> "_Traits":
        return cls(type(handle), handle.channels_last, handle.reordered, handle.is_int32)

    def on(self, array: jax.Array) -> Handle:
        handle = self.cls(array, self.channels_last, self.reordered)
        handle.is_int32 = self.is_int32
        return handle


@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for one of a block's inputs, which it has returned."""

    position: int


class _Template:
    """A block's output, with `_Traits` or `_Given` for each traced tensor. JAX compares it by identity."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Outputs:
    arrays: list[jax.Array]
    template: _Template = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, output: Any, given: list[Any]) -> "_Outputs":
        arrays, positions = [], {id(leaf): position for position, leaf in enumerate(given)}

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Handle) and id(leaf) in positions:
                return _Given(positions[id(leaf)])
            if not isinstance(leaf, Handle) or leaf.is_concrete:
                return leaf
            arrays.append(leaf.stored())
            return _Traits.of(leaf)

        return cls(arrays, _Template(nested_map(stand_in, output)))

    def beside(self, given: list[Any]) -> Any:
        """The output of a call with these inputs."""
        remaining = iter(self.arrays)

        def restore(leaf: Any) -> Any:
            if isinstance(leaf, _Given):
                return given[leaf.position]
            return leaf.on(next(remaining)) if isinstance(leaf, _Traits) else leaf

        return nested_map(restore, self.template.nest)
