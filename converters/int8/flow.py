"""Follows a finished model's tensors through its nested graphs, as if they were one flat graph."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from converters.common.trees import follow, follow_or_none, walk
from converters.graph.builder import bound_inputs
from converters.graph.dataflow import argument
from converters.graph.nodes import Argument, Graph, Node, Ref, Target, leaves, names, stem, substitute
from converters.graph.variables import Member, Weight
from converters.layers import Identity
from converters.model.interface import GraphModule, graphs_of
from converters.model.runtime.signature import FORWARD
from converters.ops.guards import GUARDS
from converters.ops.registry import OPERATORS, Operator, pure_form
from converters.ops.tensors import QUERIES

ROUNDING = "fusedops.round_activation"
_CHANGE_NO_VALUE = {"identity", "alias", "clone", "contiguous", "detach", "dropout", "get_state", ROUNDING}
_READ_NO_VALUE = {"dtype", *QUERIES, *GUARDS}

_FUNCTIONS = {id(jax.nn.relu): "relu", id(jax.nn.relu6): "relu6"}
"""Those that a user may have put in the place of a layer, and that say something about a range."""


class Place(NamedTuple):
    """Where a node stands. The node runs more than once if its module is called more than once."""

    module: str
    method: str
    target: Target


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor. An operator that writes in place counts as making another."""

    maker: "Step | None" = None
    depends_on_inputs: bool = True
    readers: "list[Step | None]" = dataclasses.field(default_factory=list)
    """None stands for a reader that is not followed, such as the caller of the model."""
    overwritten_at: int | None = None
    """The position of the first step that writes to it."""
    rounded_to: nnx.Variable | None = None


@dataclasses.dataclass(eq=False)
class Step:
    """One run of an operator or of a layer."""

    position: int
    place: Place
    node: Node
    """With a `Value` for each argument that is computed, and a Variable for each that is stored."""
    layer: Any
    """None for an operator."""
    result: Value = dataclasses.field(init=False)
    """The first, if there are several."""
    other_results: list[Value] = dataclasses.field(default_factory=list)

    @property
    def inputs(self) -> tuple[Any, ...]:
        """Its arguments by position."""
        return self.node.args[1:] if self.node.op == "call" else self.node.args

    @property
    def op(self) -> str:
        return _FUNCTIONS.get(id(self.layer)) or pure_form(self.node.op)

    @property
    def operator(self) -> Operator | None:
        return OPERATORS.get(self.op)

    @property
    def rectifier_limit(self) -> float | None:
        """The largest result of a ReLU or a ReLU6, and None for any other step."""
        if self.op == "hardtanh" and argument(self.node, "min_val") == 0:
            limit = argument(self.node, "max_val")
            return limit if isinstance(limit, int | float) else None
        return {"relu": float("inf"), "relu6": 6.0}.get(self.op)

    @property
    def only_selects(self) -> bool:
        """Whether each element of the result is an element of the first input."""
        operator = self.operator
        return operator is not None and (operator.view or "max_pool" in self.op or "upsample_nearest" in self.op)


class _Record(tuple):
    """The values in a dict, an output class or a named tuple."""

    keys: tuple = ()
    """Empty once an operator may have changed it."""

    @classmethod
    def of(cls, keys: Any, values: Any) -> "_Record":
        record = cls(values)
        record.keys = tuple(keys)
        return record


def first_paths(model: GraphModule) -> dict[int, str]:
    """The path of each module by its id. A shared one goes by its first path."""
    return {id(node): prefix.removesuffix(".") for prefix, node in reversed(list(walk(model)))}


class Flow:
    """What `forward` does now, in eval mode.

    Attributes:
      steps: in their order.
      inputs: by name.
      layers: the first result of each module, by its path.
      tensors: by the names in the graphs, each after the path of its module.
      in_root: the names of those that the model's own graph computes.
    """

    def __init__(self, model: GraphModule) -> None:
        self.steps: list[Step] = []
        self.layers: dict[str, Value] = {}
        self.tensors: dict[str, Value] = {}
        self._paths = first_paths(model)
        self._stashed: dict[str, Any] = {}
        forward = graphs_of(model).get("forward", Graph((), (), None))  # a script need not have one
        scope = {name: Value() for name in forward.inputs}
        self.inputs = {stem(name): value for name, value in scope.items()}
        self.in_root = {stem(name) for node in forward.nodes for name in names(node.target)}
        self._lose(self._run(model, "forward", forward, scope))

    @property
    def named(self) -> dict[str, Value]:
        """Under the names that `int8_scales` uses."""
        return self.tensors | self.layers | self.inputs

    def _lose(self, values: Any) -> None:
        for value in values_in(values):
            value.readers.append(None)

    def _run(self, module: GraphModule, method: str, graph: Graph, scope: dict[str, Any]) -> Any:
        def resolve(leaf: Argument) -> Any:
            match leaf:
                case Ref(name):
                    return scope.get(name)
                case Member(path) | Weight((path, *_)):
                    return follow_or_none(module, path)
            return leaf

        path = self._paths[id(module)]
        made = names(tuple(node.target for node in graph.nodes if node.op != ROUNDING))
        stems = collections.Counter(map(stem, made))
        for node in graph.nodes:
            place = Place(path, method, node.target)
            args = tuple(arg for arg in node.args if not isinstance(arg, Graph))
            resolved = substitute(node.replace(args=args), resolve)
            if node.op == "by_mode":
                in_eval, in_training = node.blocks
                self._run(module, method, in_training, dict(scope))
                result = self._run(module, method, in_eval, dict(scope))
            elif node.blocks:
                for block in node.blocks:
                    self._lose(self._run(module, method, block, scope | {name: Value() for name in block.inputs}))
                result = self._add_step(place, resolved).result
                result.depends_on_inputs = True
            elif node.op == "call":
                result = self._call(module, place, resolved)
            else:
                result = self._operator(place, resolved)

            self._bind(node.target, result, scope)
            for name in names(node.target):
                if isinstance(scope[name], Value) and stem(name) and stems[stem(name)] == 1:
                    self.tensors[f"{path}.{stem(name)}".lstrip(".")] = scope[name]
        return substitute(graph.output, resolve)

    def _bind(self, target: Target, result: Any, scope: dict[str, Any]) -> None:
        if isinstance(target, str):
            scope[target] = result
            return
        if not (isinstance(result, tuple) and len(result) == len(target)):
            others = [Value() for _ in target[1:]]
            if isinstance(result, Value) and result.maker:
                result.maker.other_results += others
            result = [result, *others]
        for inner, part in zip(target, result, strict=False):
            self._bind(inner, part, scope)

    def _call(self, module: GraphModule, place: Place, node: Node) -> Any:
        callee, *args = node.args
        layer = follow(module, callee.module)
        graphs = graphs_of(layer)
        method = _method_for(callee.method, graphs)
        if method in graphs:
            result = self._run(layer, method, graphs[method], bound_inputs(graphs[method], args, node.kwargs))
        elif isinstance(layer, Identity | nnx.Dropout):
            result = args[0]
        else:
            result = self._add_step(place, node, layer).result
        if values := values_in(result):
            # One function may stand in many places.
            path = self._paths[id(layer)] if isinstance(layer, nnx.Module) else ".".join((place.module, *callee.module))
            self.layers[path.lstrip(".")] = values[0]
        return result

    def _operator(self, place: Place, node: Node) -> Any:
        first = node.args[0] if node.args else None
        match node.op, node.args:
            case "dict" | "fields", (tuple() as pairs, *_) if all(isinstance(pair, tuple) for pair in pairs):
                return _Record.of((key for key, _ in pairs), (value for _, value in pairs))
            case "named_tuple", (_, keys, tuple() as values):
                return _Record.of(keys, values)
            case "getitem" | "field", (_Record() as record, str(key)) if key in record.keys:
                return record[record.keys.index(key)]
            case "getitem", (tuple() as items, int(index)) if type(items) is tuple and index < len(items):
                return items[index]
            # What is left of `x += y`, and of an activation that works in place.
            case "type_as", (Value(maker=Step() as maker) as result, x) if values_in(maker.inputs[:1]) == [x]:
                return result
            case "copy_", (x, Value(maker=Step() as maker) as result) if maker.rectifier_limit and maker.inputs[0] is x:
                return result
            case "stash", (name, value):
                self._stashed[name] = value
                return None
            case "stashed", (name,):
                return self._stashed.get(name)
        if node.op == ROUNDING and isinstance(first, Value):
            first.rounded_to = node.args[1]
        if node.op in _CHANGE_NO_VALUE:
            return first
        if node.op in _READ_NO_VALUE:
            return Value(depends_on_inputs=False)
        if isinstance(first, _Record):
            first.keys = ()

        step = self._add_step(place, node)
        if step.op != node.op and step.rectifier_limit is None:  # rectifying keeps a rounded value on its steps
            while isinstance(first, Value):  # the write reaches whatever it is a view of
                first.overwritten_at = first.overwritten_at or step.position
                first = first.maker.inputs[0] if first.maker and first.maker.only_selects else None
        return step.result

    def _add_step(self, place: Place, node: Node, layer: Any = None) -> Step:
        step = Step(len(self.steps) + 1, place, node, layer)
        read = values_in(node)
        for value in read:
            value.readers.append(step)
        step.result = Value(step, any(value.depends_on_inputs for value in read))
        self.steps.append(step)
        return step


def _method_for(called: str, graphs: Mapping[str, Graph]) -> str:
    """A module that the user has moved may have recorded its only call under another name than the caller's."""
    variants = [name for name in graphs if FORWARD.fullmatch(name)]
    is_moved = called not in graphs and FORWARD.fullmatch(called) and len(variants) == 1
    return variants[0] if is_moved else called


def values_in(nest: Any) -> list[Value]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Value)]
