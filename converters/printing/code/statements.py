"""Writes the nodes in order. A value that is used once goes into the expression that uses it."""

import ast
import collections
from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from converters.common.trees import Path, follow_or_none, walk
from converters.graph.dataflow import is_random
from converters.graph.nodes import Argument, Callee, Graph, Items, Literal, Node, Rate, Ref, Training, names, reads
from converters.graph.variables import Member
from converters.layers import TiedLinear
from converters.ops.dtypes import to_dtype
from converters.ops.python import UNDEFINED
from converters.printing.code import blocks
from converters.printing.code.calls import CALL, Bound, Instance
from converters.printing.code.operators import expression
from converters.printing.lowering.rewriter import has_effect
from converters.printing.lowering.types import Type, Varying
from converters.printing.parts import Part, Tree
from converters.printing.syntax import (
    ANY,
    LONGEST_EXPRESSION,
    OWN,
    Global,
    assign,
    attribute,
    call,
    code,
    dtype_symbol,
    literal,
    negated,
    statement,
    width,
)

_NEED_VALUES = "int float bool item tolist if loop arange repeat_interleave tensor_split one_hot nonzero masked_select"
_TESTS = ("__is__", "__not__")
"""These are written again wherever they are used."""
_SHORTEST_NAMED = 24

_STATEMENTS = {
    "assert": "assert a",
    "_assert": "assert a",
    "raise": "raise ValueError(a)",
    "unsupported": "raise NotImplementedError(a)",
}


class Body:
    """The statements of one method. Until `naming.py` has run, values have their names in the graph."""

    def __init__(
        self, tree: Tree, parts: Sequence[Part], graph: Graph, types: Mapping[str, Type], has_state: bool,
        fields: Mapping[Path, str] | None = None,
    ) -> None:  # fmt: skip
        """`parts` are the modules of the class. A block of a flat program has its layers in `fields`."""
        self.tree, self.parts, self.graph, self.types, self._fields = tree, parts, graph, types, fields or {}
        self.has_state = has_state
        self.makers = {name: node for node in graph.walk() for name in names(node.target)}
        self.uses = collections.Counter(reads(graph))
        self.statements: list[ast.stmt] = []
        self.pending: dict[str, ast.expr] = {}
        """The values that are waiting for their one use."""
        self.inlined: dict[str, ast.expr] = {}
        self.layer: ast.expr | None = None
        """In a loop over a list, the layer whose turn it is."""
        self.node = Node("")
        self._known = self._needed_while_tracing()
        self._drawing = [source for node in graph.walk() if (source := self._state_of(node))]

    def write(self) -> list[ast.stmt]:
        return self.block(self.graph, returns=True)

    def type(self, argument: Argument) -> Type:
        if isinstance(argument, Ref):
            return self.types.get(argument.name, Type())
        if isinstance(argument, Member | Literal):
            return Type("tensor")
        argument = _example_of(argument) if isinstance(argument, Varying) else argument
        return Type("number", type(argument).__name__) if isinstance(argument, int | float) else Type()

    def maker(self, argument: Argument) -> Node | None:
        return self.makers.get(argument.name) if isinstance(argument, Ref) else None

    @property
    def must_stay_known(self) -> bool:
        return self.node.target in self._known

    def _needed_while_tracing(self) -> set[str]:
        """The tensors from which Python's numbers and conditions come. `jnp` would make tracers of them."""
        readers = (node for node in self.graph.walk() if node.op in _NEED_VALUES.split())
        pending, found = [name for node in readers for name in _own_reads(node)], set[str]()
        while pending:
            if (name := pending.pop()) not in found and self.types.get(name, Type()).is_host and name in self.makers:
                found.add(name)
                pending += reads(self.makers[name])
        return found

    def _holder_of(self, path: Path) -> Part:
        return next((part for part in self.parts if follow_or_none(part.module, path) is not None), self.parts[0])

    def at(self, path: Path) -> Any:
        return self.tree.at(self._holder_of(path), path)

    def access(self, path: Path) -> Any:
        for layer, field in self._fields.items():
            if path[: len(layer)] == layer:
                return self.tree.access(self.parts[0], path, known=(layer, attribute(code("self"), field)))
        return self.tree.access(self._holder_of(path), path)

    def value(self, argument: Argument) -> Any:
        match argument:
            case Ref(name) if name in self.pending:
                self.inlined[name] = self.pending[name]
                return self.pending[name]
            case Ref(name):
                made = self.makers.get(name)
                return expression(self, made, False) if made and self._is_test(made) else ast.Name(name)
            case Instance():
                return call(Global(OWN, argument.name).node, *map(self.value, argument.fields))
            case Bound(is_each=True):
                return self.layer
            case Callee(path):
                return self.access(path)
            case Member(path):
                is_weight = path[-1] in ("kernel", "embedding", "weight")
                if is_weight and isinstance(self.at(path[:-1]), _WITH_ADAPTERS):
                    return code("L.weight_of(layer)", layer=self.access(path[:-1]))
                return code("variable[...]", variable=self.access(path))
            case Varying():
                constant = literal(_example_of(argument))
                constant.varying = argument
                return constant
            case Rate(path):
                return attribute(self.access(path), "rate")
            case Training(flag):
                return negated(attribute(code("self"), flag))
            case Literal(values, dtype):
                return code("np.array(values, dtype)", values=values, dtype=dtype_symbol(_narrowed(dtype)))
            case tuple() if not hasattr(argument, "template"):
                return (ast.List if isinstance(argument, Items) else ast.Tuple)(list(map(self.value, argument)))
        return literal(argument)

    def named(self, argument: Argument) -> Any:
        """The value under a name, for an expression that reads it twice."""
        if isinstance(argument, Ref) and argument.name in self.pending:
            self.statements.append(assign(ast.Name(argument.name), self.pending.pop(argument.name)))
        return self.value(argument)

    def _is_test(self, node: Node) -> bool:
        operand = self.maker(node.args[0]) if node.op in _TESTS else None
        return node.op == "__is__" or (node.op == "__not__" and operand is not None and operand.op == "__is__")

    def fitted(self, build: Any) -> Any:
        """What `build` returns, once it is short enough. The values that it has taken in are no longer pending."""
        while True:
            self.inlined = {}
            result = build()
            waiting = {name: value for name, value in self.inlined.items() if name in self.pending}
            longest = max(waiting, key=lambda name: width(waiting[name]), default=None)
            is_whole = longest is None or waiting[longest] is result or width(waiting[longest]) < _SHORTEST_NAMED
            if longest is None or is_whole or width(result) <= LONGEST_EXPRESSION:
                for name in waiting:
                    del self.pending[name]
                return result
            self.named(Ref(longest))

    def add(self, *statements: ast.stmt) -> None:
        """Whatever is pending may read state that these change, and is then computed first."""
        if self.has_state:
            for name in list(self.pending):
                self.named(Ref(name))
        self.statements += statements

    def block(self, graph: Graph, targets: Sequence[str] = (), returns: bool = False) -> list[ast.stmt]:
        """The statements of a block, which assigns its results to `targets` or returns them."""
        outer, self.statements = (self.statements, self.pending), []
        self.pending = {}
        direct = collections.Counter(name for part in (*graph.nodes, graph.output) for name in _own_reads(part))
        nodes, has_returned = list(graph.nodes), False
        while nodes:
            self.node = node = nodes.pop(0)
            if (
                node.op == "if"
                and returns
                and not nodes
                and (graph.output,) == tuple(map(Ref, names(node.target)))
                and len(node.target) == 1
            ):
                blocks.returning_branch(self, node)
                has_returned = True
            elif node.blocks:
                blocks.BLOCKS[node.op](self, node)
                if self._is_short_choice(node, direct):
                    self.pending[str(node.target[0])] = literal(blocks.as_choice(self.statements.pop()))
            elif node.op == "size" and len(sizes := self._sizes_beside(node, nodes, direct)) > 1:
                nodes = [other for other in nodes if other not in sizes]
                self._write_sizes(sizes)
            elif self._is_single(node, direct) and nodes and _unpacks(nodes[0], node):
                self._write(node.replace(target=nodes.pop(0).target), is_single=False)
            else:
                self._write(node, is_single=self._is_single(node, direct))
        if returns and not has_returned:
            self.add(ast.Return(self.fitted(lambda: self.value(graph.output))))
        elif targets:
            self.move(targets, graph.output)
        for name in list(self.pending):  # its one use has been left out
            if self.makers[name].op != "size":
                self.named(Ref(name))
        written, (self.statements, self.pending) = self.statements, outer
        return written

    def move(self, targets: Sequence[str], values: tuple) -> None:
        """Assigns all at once, as the next turn of a loop needs."""
        if pairs := [pair for pair in zip(targets, values, strict=True) if pair[1] is not UNDEFINED]:
            target, value = zip(*pairs, strict=True) if len(pairs) > 1 else pairs[0]
            self.add(assign(self.target(target, is_used=True), self.fitted(lambda: self.value(value))))

    def target(self, target: Any, is_used: bool = False) -> ast.expr:
        if isinstance(target, str):
            return ast.Name(target if is_used or self.uses[target] else "_")
        return ast.Tuple([self.target(each, is_used) for each in target])

    def _is_single(self, node: Node, direct: Mapping[str, int]) -> bool:
        return isinstance(node.target, str) and self.uses[node.target] == direct.get(node.target, 0) == 1

    def _is_short_choice(self, node: Node, direct: Mapping[str, int]) -> bool:
        """Whether the branch just written only chooses a number, which is used once."""
        if node.op != "if" or len(node.target) != 1 or has_effect(node):
            return False
        is_number = self.type(Ref(str(node.target[0]))).kind == "number"
        is_single = self._is_single(node.replace(target=node.target[0]), direct)
        return is_number and is_single and blocks.as_choice(self.statements[-1]) is not None

    def _sizes_beside(self, node: Node, later: list[Node], direct: Mapping[str, int]) -> list[Node]:
        """The sizes of one tensor, if their axes are neighbours and one of them needs a name."""
        if len(node.args) != 2:
            return []
        alike = (other for other in (node, *later) if other.op == "size" and other.args[0] == node.args[0])
        named = [other for other in alike if len(other.args) == 2 and isinstance(other.args[1], int)]
        named.sort(key=lambda other: other.args[1])
        axes = [other.args[1] for other in named]
        if all(self._is_single(other, direct) for other in named):
            return []
        return named if node in named and axes[0] >= 0 and axes == list(range(axes[0], axes[-1] + 1)) else []

    def _write_sizes(self, sizes: list[Node]) -> None:
        x, first, end = sizes[0].args[0], sizes[0].args[1], sizes[-1].args[1] + 1
        shape = code("x.shape", x=self.named(x))
        span = ast.Slice(literal(first) if first else None, None if end == self.type(x).rank else literal(end))
        value = ast.Subscript(shape, span) if span.lower or span.upper else shape
        self.statements.append(assign(self.target(tuple(node.target for node in sizes)), value))

    def _state_of(self, node: Node) -> Any:
        """The random stream or the statistics that it advances."""
        if is_random(node) or "rngs" in node.kwargs:
            return node, "rngs"
        if node.op != "call":
            return None
        variables = (x for _, x in walk(self.at(node.args[0].module)))
        return (
            (node, node.args[0].module) if any(isinstance(x, nnx.RngState | nnx.BatchStat) for x in variables) else None
        )

    def changes_state(self, node: Node) -> bool:
        """Whether its blocks may change a Variable. JAX's loops and branches must then be given the module."""
        inner = [each for block in node.blocks for each in block.walk()]
        return any(self._state_of(each) or (self.has_state and has_effect(each)) for each in inner)

    def _may_wait(self, node: Node) -> bool:
        if self.has_state:
            return not has_effect(node) and all(self._state_of(node) != source for source in self._drawing)
        later = [state for other, state in self._drawing[::-1] if other is node]
        return not later or next(other for other, state in self._drawing[::-1] if state == later[0]) is node

    def _write(self, node: Node, is_single: bool) -> None:
        if self._is_test(node):
            self.named(node.args[0] if node.op == "__is__" else None)
            return
        if (written := self._statement(node)) is not None:
            self.add(written)
            return
        value = self.fitted(lambda: self._expression(node))
        if node.op == "append" and self.uses[str(node.target)]:  # it gives the list
            self.add(ast.Expr(value), assign(self.target(node.target), value.func.value))
        elif is_single and self._may_wait(node) and not self._is_long_call(node):
            self.pending[str(node.target)] = value
        elif any(self.uses[name] for name in names(node.target)):
            self.add(assign(self.target(node.target), value))
        else:
            self.add(ast.Expr(value))

    def _is_long_call(self, node: Node) -> bool:
        """One that may take several lines, after which a reader would miss what else is done with its result."""
        if node.op != "call":
            return False
        has_fields = self.type(Ref(str(node.target))).kind == "fields"
        return isinstance(node.args[0], Instance) or (has_fields and len(set(reads(node))) > 3)

    def _statement(self, node: Node) -> ast.stmt | None:
        if node.op in _STATEMENTS:
            return self.fitted(lambda: statement(_STATEMENTS[node.op], a=self.value(node.args[0])))
        if node.op in ("assign", "set_state"):
            template = "variable[...] = value" if node.op == "assign" else "variable.set_value(F.as_state(value))"
            variable = self.access(node.args[0].path)
            return self.fitted(lambda: statement(template, variable=variable, value=self.value(node.args[1])))
        if node.op == "_set_item" and not self.uses[str(node.target)]:
            values = dict(zip("abc", node.args, strict=True))
            return self.fitted(lambda: statement("a[b] = c", **{k: self.value(v) for k, v in values.items()}))
        return None

    def _expression(self, node: Node) -> Any:
        if node.op == "identity":
            return self.value(node.args[0])
        if node.op == "append":
            self.named(node.args[0])
        if node.op != "call":
            return expression(self, node, self.must_stay_known)
        callee = node.args[0]
        args, kwargs = callee.shortest(node.args[1:], node.kwargs)
        function = self.value(callee) if callee.method == CALL else attribute(self.value(callee), callee.method)
        return call(function, *map(self.value, args), **{name: self.value(x) for name, x in kwargs.items()})


def _unpacks(node: Node, maker: Node) -> bool:
    return node.op == "identity" and isinstance(node.target, tuple) and node.args == (Ref(str(maker.target)),)


def _example_of(constant: Varying) -> Any:
    return next(value for value in constant.values if value is not ANY)


_WITH_ADAPTERS = nnx.Linear | nnx.Conv | nnx.Embed | TiedLinear


def _own_reads(part: Any) -> list[str]:
    """Without those in its blocks, which may run later or several times."""
    if not isinstance(part, Node):
        return reads(part)
    return reads((*(arg for arg in part.args if not isinstance(arg, Graph)), *part.kwargs.values()))


def _narrowed(dtype: str) -> str:
    """That of a constant, as JAX would have it."""
    return "float32" if dtype == "float64" and to_dtype(dtype).name == "float32" else dtype
