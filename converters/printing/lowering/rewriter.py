"""Collects the nodes of one graph. It simplifies each as it is added, and notes the type of its result.

Besides the operators of `ops/`, the nodes have these, which are nearer to JAX:

| Node | Meaning |
|---|---|
| `astype(x, dtype)` | A cast. The dtype is a name, or a tensor that has it. |
| `filled(shape, value, dtype)` | `jnp.full` |
| `subscript(x, key)`, `take_at(x, key)` | `x[key]`. Only the key of the second has arrays with axes. |
| `set_at(x, key, value)` | `x.at[key].set(value)` |
| `window(queries, keys, first, last)` | The keys that each query sees |
| `rotate_half(x)`, `count_values(x, count)` | The step of rotary positions, and how often each integer occurs |
| `assign(member, value)`, `assert(condition)` | What they say |
"""

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from converters.graph.builder import KEEP
from converters.graph.nodes import Argument, Items, Literal, Node, Rate, Ref, Training, leaves
from converters.graph.variables import Member
from converters.ops.python import WRITES
from converters.ops.registry import OPERATORS
from converters.printing.lowering.types import Type, result_of, tensor

Rule = Callable[..., Argument]
"""Takes the rewriter and a node's arguments. It returns the result, or `KEEP`."""

_RULES = collections.defaultdict[str, list[tuple[inspect.Signature, Rule]]](list)
_GENERAL_RULES: list[Callable[["Rewriter", Node], Argument]] = []

_EFFECTS = frozenset({*WRITES, "assert", "assign", "set_state", "call", "for_each", "loop", "while_loop"})


def rule(*ops: str) -> Callable[[Rule], Rule]:
    """Registers a rule. It applies to the nodes whose arguments fit its signature."""

    def register(function: Rule) -> Rule:
        for op in ops:
            _RULES[op].append((inspect.signature(function), function))
        return function

    return register


def rule_for_any(function: Callable[["Rewriter", Node], Argument]) -> Callable[["Rewriter", Node], Argument]:
    """Registers a rule that gets every node, after the rules for its operator."""
    _GENERAL_RULES.append(function)
    return function


def has_effect(node: Node) -> bool:
    if node.blocks and node.op not in _EFFECTS:
        return any(has_effect(inner) for block in node.blocks for inner in block.nodes)
    return node.op in _EFFECTS or (node.op in OPERATORS and bool(OPERATORS[node.op].statistics))


def is_elementwise(node: Node) -> bool:
    if node.op in OPERATORS and OPERATORS[node.op].elementwise:
        return not OPERATORS[node.op].is_random and node.op != "frexp"
    return node.op == "where" and len(node.args) == 3


class Rewriter:
    """
    Args:
      variable_at: gives the Variable of a `Member`.
      has_state: whether the model changes lists or Variables while it runs. If so, equal nodes may differ.
      is_whole_model: whether the graph is one of a model that was converted as a whole.
    """

    def __init__(self, variable_at: Callable[[Member], Any], has_state: bool, is_whole_model: bool) -> None:
        self.variable_at, self.has_state, self.is_whole_model = variable_at, has_state, is_whole_model
        self.nodes: list[Node] = []
        self.types: dict[str, Type] = {}
        self.makers: dict[str, Node] = {}
        self.known: dict[str, Argument] = {}
        """The results so far, by the text of their nodes."""
        self.facts: dict[Ref, bool] = {}
        """The conditions of the branches that it is in."""
        self.constants: set[Argument] = set()
        """The values that are known to have no gradient."""
        self._serials = itertools.count()

    def new(self, type: Type) -> Ref:
        name = f"%v{next(self._serials)}"
        self.types[name] = type
        return Ref(name)

    def type(self, argument: Argument) -> Type:
        match argument:
            case Ref(name):
                return self.types[name]
            case bool() | Training():
                return Type("number", "bool")
            case int():
                return Type("number", "int", size=argument)
            case float() | Rate():
                return Type("number", "float")
            case None:
                return Type("none")
            case Literal():
                return tensor(argument.dtype, argument.array.shape, is_host=True)
            case Member(path):
                value = self.variable_at(argument).get_value()
                return tensor(value.dtype, value.shape, name=path[-1]) if hasattr(value, "shape") else Type()
            case tuple():
                return Type("list" if isinstance(argument, Items) else "tuple", items=self._items(argument))
        return Type("text")

    def _items(self, values: tuple) -> tuple:
        return tuple(enumerate(map(self.type, values)))

    def maker(self, argument: Argument, *ops: str) -> Node | None:
        node = self.makers.get(argument.name) if isinstance(argument, Ref) else None
        return node if node is not None and node.op in ops else None

    def is_tensor(self, argument: Argument) -> bool:
        return self.type(argument).kind == "tensor"

    def emit(self, op: str, /, *args: Argument, **kwargs: Argument) -> Any:
        """The result of this node, by the first rule that applies."""
        for signature, function in _RULES.get(op, ()):
            try:
                signature.bind(self, *args, **kwargs)
            except TypeError:
                continue
            if (result := function(self, *args, **kwargs)) is not KEEP:
                return result
        for general in _GENERAL_RULES:
            if (result := general(self, Node(op, args, kwargs))) is not KEEP:
                return result
        return self.add(op, *args, **kwargs)

    def add(self, op: str, /, *args: Argument, gives: Type | None = None, **kwargs: Argument) -> Any:
        """Adds the node as it is, unless there is an equal one."""
        node = Node(op, args, kwargs)
        key = repr((op, args, kwargs)) if self._is_repeatable(node) else ""
        if key in self.known:
            return self.facts.get(self.known[key], self.known[key])
        result = self.new(gives or result_of(node, self.type))
        self.nodes.append(node.replace(target=result.name))
        self.makers[result.name] = self.nodes[-1]
        if key:
            self.known[key] = result
        return result

    def unpack(self, value: Argument, count: int) -> tuple[Ref, ...]:
        if isinstance(value, tuple):
            return value
        items = dict(self.type(value).items)
        results = tuple(self.new(items.get(index, items.get(..., Type()))) for index in range(count))
        self.nodes.append(Node("identity", (value,), {}, tuple(result.name for result in results)))
        self.makers |= dict.fromkeys((result.name for result in results), self.nodes[-1])
        return results

    @contextlib.contextmanager
    def scope(self) -> Iterator[list[Node]]:
        """Collects the nodes of a block."""
        outer = self.nodes, self.known, self.facts
        self.nodes, self.known, self.facts = [], dict(self.known), dict(self.facts)
        try:
            yield self.nodes
        finally:
            self.nodes, self.known, self.facts = outer

    def _is_repeatable(self, node: Node) -> bool:
        if node.op == "assert":
            return True
        if has_effect(node) or node.op in ("list", "dict") or (node.op in OPERATORS and OPERATORS[node.op].is_random):
            return False
        if node.op == "dot_product_attention":
            return False
        given = list(leaves(node))
        is_fixed = all(not isinstance(x, Member) and self.type(x).kind in ("tensor", "number", "none") for x in given)
        return not self.has_state or is_fixed or node.op == "__is__"
