"""Names the values of a method. Two get the same name only if they are never needed at the same time."""

import ast
import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from converters.graph.nodes import Argument, Node, Ref, leaves, names, reads
from converters.graph.stacks import FOR_EACH
from converters.printing.code.calls import signatures_for
from converters.printing.code.statements import Body
from converters.printing.syntax import identifier, mapped, nodes_in

_STREAM = re.compile(r"x|h|y|out|input|inputs|hidden_states?|features|src|tgt|inputs_embeds|query|key|value")
"""The names of parameters that may stand for what becomes of them."""
_VAGUE = re.compile(r"(x|input|argument|arg)_?\d*")
_SAME_MEANING = ("reshape", "astype", "subscript", "permute", "padded", "set_at", "flatten", "broadcast_to", "detach")
_BY_OPERATOR = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "logical_not", "logical_and"), "mask"),
    **dict.fromkeys(("cross_entropy_loss", "linear_cross_entropy", "mse_loss", "ctc_loss"), "loss"),
    "cat": "joined", "stack": "stacked", "softmax": "probabilities", "sub": "difference", "abs": "distance",
    "cumsum": "counts", "list": "outputs", "dict": "kept", "filled": "start", "rand": "noise",
    "embedding": "embeddings",
    "mean": "mean", "sum": "total", "sigmoid": "gate", "matmul": "product", "bmm": "product", "take_at": "selected",
}  # fmt: skip
_OF_RESULTS = {"sort": ("values", "order"), "topk": ("values", "indices"), "position_embeddings": ("cos", "sin")}
_OF_SIZES = {2: ("batch", "length"), 3: ("batch", "length", "width"), 4: ("batch", "channels", "height", "width")}


def with_names(body: Body, statements: list[ast.stmt], parameters: Mapping[str, str]) -> list[ast.stmt]:
    """`parameters` has the written name of each input."""
    liveness = _Liveness(statements, set(parameters))
    wishes = _Wishes(body, parameters)
    imported = {
        node.id.rpartition(":")[2] or node.id.partition(".")[0] for node in _names_in(statements) if ":" in node.id
    }
    reserved = {"self", "_", "jnp", "np", *(name.rstrip(":") for name in imported)}
    chosen = dict(parameters)
    for value in liveness.order:
        if value not in chosen:
            taken = reserved | {chosen[other] for other in liveness.conflicts[value] if other in chosen}
            partners = (chosen[other] for other in liveness.moves[value] if other in chosen)
            candidates = list(itertools.chain(partners, wishes.for_value(value, liveness, chosen)))
            free = (name for name in candidates if identifier(name, taken) == name)
            chosen[value] = next(free, None) or identifier(candidates[-1], taken)

    def rename(node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef):
            arguments = mapped(node.args, rename)
            return ast.FunctionDef(chosen[node.name], arguments, mapped(node.body, rename), [], lineno=0)
        if isinstance(node, ast.arg):
            return ast.arg(chosen.get(node.arg, node.arg))
        return ast.Name(chosen.get(node.id, node.id)) if isinstance(node, ast.Name) else None

    return mapped(statements, rename)


def _names_in(node: Any) -> list[ast.Name]:
    return [inner for inner in nodes_in(node) if isinstance(inner, ast.Name)]


class _Liveness:
    """Goes backward through the statements, and notes which values are needed whenever another is assigned."""

    def __init__(self, statements: list[ast.stmt], parameters: set[str]) -> None:
        self.parameters = parameters
        self.conflicts = collections.defaultdict[str, set[str]](set)
        self.moves = collections.defaultdict[str, list[str]](list)
        found = [
            node.name if isinstance(node, ast.FunctionDef) else getattr(node, "arg", getattr(node, "id", ""))
            for node in nodes_in(statements)
        ]
        self.order = [name for name in dict.fromkeys(found) if self._is_value(name or "")]
        self._block(statements, set())

    def _is_value(self, name: str) -> bool:
        return name.startswith("%") or name in self.parameters

    def _values(self, node: Any) -> set[str]:
        return {name.id for name in _names_in(node) if self._is_value(name.id)}

    def _clash(self, assigned: set[str], live: set[str]) -> None:
        for first, second in itertools.product(assigned, live | assigned):
            if first != second:
                self.conflicts[first].add(second)
                self.conflicts[second].add(first)

    def _block(self, statements: list[ast.stmt], live: set[str]) -> set[str]:
        for each in reversed(statements):
            live = self._statement(each, live)
        return live

    def _statement(self, each: ast.stmt, live: set[str]) -> set[str]:
        match each:
            case ast.Assign([ast.Name() | ast.Tuple() as target], value):
                self._clash(assigned := self._values(target), live)
                is_parallel = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
                for name, old in zip(target.elts, value.elts, strict=True) if is_parallel else [(target, value)]:  # type: ignore[attr-defined, union-attr]
                    if isinstance(name, ast.Name) and isinstance(old, ast.Name):
                        self.moves[name.id].append(old.id)
                        self.moves[old.id].append(name.id)
                return (live - assigned) | self._values(value)
            case ast.If(test, first, second):
                return self._block(first, live) | self._block(second, live) | self._values(test)
            case ast.For() | ast.While():
                head = self._values(each.iter if isinstance(each, ast.For) else each.test)
                assigned = self._values(each.target) if isinstance(each, ast.For) else set()
                around = live | head
                for _ in range(2):  # the second pass knows what the next turn needs
                    self._clash(assigned, inside := self._block(each.body, around))
                    around |= inside - assigned
                return around
            case ast.FunctionDef(name, arguments, statements):
                # An assignment makes a name local to the whole function, and the others are read when it is called.
                own = {argument.arg for argument in arguments.args if self._is_value(argument.arg)}
                self._clash(own, entry := self._block(statements, set()))
                for outer in entry - own:
                    self._clash({outer}, set(self.order) | self.parameters)
                self._clash({name}, set(self.order) | self.parameters)
                return (live - {name}) | (entry - own)
            case ast.Return() | ast.Raise():
                return self._values(each)
        return live | self._values(each)


class _Wishes:
    """The names that suit each value: what its users call it, what it is made of, and what makes it."""

    def __init__(self, body: Body, parameters: Mapping[str, str]) -> None:
        self.body, self.parameters = body, parameters
        self.by_user: dict[str, str] = {}
        self.origins: dict[str, Argument] = {}
        """For what a block takes: the value outside it."""
        for node in body.graph.walk():
            for name, argument in self._roles(node):
                self._note(argument, name)
            if node.op in (FOR_EACH, "loop", "while_loop"):
                block, initial = node.blocks[0], node.args[1 if node.op == FOR_EACH else 2]
                self.origins |= dict(zip(block.inputs[node.op != FOR_EACH :], initial, strict=False))
            if node.op == "custom_gradient":
                self.origins |= dict(zip(node.args[3].inputs[len(node.args[0]) :], node.args[2], strict=True))
        self.stream = "hidden_states" if any("_" in name for name in parameters.values()) else "x"

    def _roles(self, node: Node) -> Iterator[tuple[str, Argument]]:
        if node.op == "dot_product_attention":
            yield from zip(("query", "key", "value"), node.args, strict=True)
            yield from ((name, node.kwargs[name]) for name in ("bias", "mask") if name in node.kwargs)
        elif node.op == "linear_cross_entropy":
            yield "labels", node.args[2]
        elif node.op == "fields":
            yield from ((key, value) for key, value in node.args[0] if key != "last_hidden_state")
        elif node.op == "call":
            signature = next(iter(signatures_for(self.body.tree, self.body.part, node, self.body.signatures)), None)
            written = [name for _, name in signature.parameters] if signature else []
            given = (*zip(written, node.args[1:], strict=False), *node.kwargs.items())
            yield from ((name, value) for name, value in given if not _VAGUE.fullmatch(name))

    def _note(self, argument: Argument, name: str) -> None:
        """The name also suits what the value is only a later form of."""
        if type(argument) is tuple:
            for item, own in zip(argument, _OF_RESULTS.get(name, ()), strict=False):
                self._note(item, own)
        if isinstance(argument, Ref) and argument.name not in self.by_user:
            self.by_user[argument.name] = name
            made = self.body.maker(argument)
            goes_on = made is not None and (made.op in _SAME_MEANING or name in ("query", "key", "value"))
            if made and goes_on and made.op != "call" and not made.blocks and isinstance(made.target, str):
                self._note(next(iter(self._operands(made)), None), name)

    def _operands(self, node: Node) -> list[Ref]:
        given = leaves(
            tuple(node.args[1:2] if node.op == "call" else node.args[1:] if node.op == "where" else node.args)
        )
        return [x for x in given if isinstance(x, Ref) and self.body.type(x).kind not in ("number", "list")]

    def for_value(self, value: str, liveness: _Liveness, chosen: Mapping[str, str]) -> Iterator[str]:
        if "/" in value:
            yield value.partition("/")[2]
            return
        made, type = self.body.makers.get(value), self.body.type(Ref(value))
        related = [value, *liveness.moves[value]]
        yield from (self.by_user[each] for each in related if each in self.by_user)
        if value in self.origins:
            yield from self._ancestors(self.origins[value], type.dtype, chosen, keeps_meaning=True)
        if made is not None and made.op == "size" and len(made.args) == 2:
            known = _OF_SIZES.get(self.body.type(made.args[0]).rank or 3, ("batch",))
            axis = made.args[1]
            yield known[axis] if isinstance(axis, int) and 0 <= axis < len(known) else "size"
            return
        if type.kind in ("fields", "number"):
            yield type.name or ("outputs" if type.kind == "fields" else "flag" if type.dtype == "bool" else "count")
            return
        position = names(made.target).index(value) if made else 0
        if made is not None and made.op == "identity":
            source = self.body.maker(made.args[0])
            known = _OF_RESULTS.get(source.op if source else getattr(made.args[0], "name", ""), ())
            yield from known[position : position + 1]
        if made is not None and not position:
            yield from self._ancestors(Ref(value), type.dtype, chosen, keeps_meaning=True)
        yield from self._by_maker(made, type.name, position)

    def _ancestors(
        self, value: Argument, dtype: str | None, chosen: Mapping[str, str], keeps_meaning: bool
    ) -> Iterator[str]:
        """The names of the nearest values that it is made of, if they are of its sort."""
        if not isinstance(value, Ref):
            return
        own = self.body.type(value).dtype
        if value.name in chosen:
            name = chosen[value.name]
            is_alike = own is None or dtype is None or ("float" in own) == ("float" in dtype)
            is_its_own = value.name not in self.parameters and name not in _OF_RESULTS["position_embeddings"]
            if is_alike and (keeps_meaning or _STREAM.fullmatch(name) or is_its_own):
                yield name
        elif (made := self.body.maker(value)) and made.op not in ("output_field", "size"):
            sources = (
                [block.output[0] for block in made.blocks if block.output]
                if made.op in ("if", "cond")
                else self._operands(made)
            )
            for operand in sources:
                yield from self._ancestors(operand, dtype, chosen, keeps_meaning and made.op in _SAME_MEANING)

    def _by_maker(self, made: Node | None, own: str, position: int) -> Iterator[str]:
        while made is not None and made.op in (*_SAME_MEANING, "identity") and self.body.maker(made.args[0]):
            made = self.body.maker(made.args[0])
        if own == "last_hidden_state":
            yield "hidden_states"
        elif own:
            yield own
        if made is None:
            yield own or self.stream
        elif made.op == "call":
            member = next((name for name in reversed(made.args[0].module) if not name.isdecimal()), "layer")
            if "embed" in member or member in ("wte", "wpe"):
                yield "embeddings"
            if not position:
                yield from [self.stream] if self.stream != "x" else ["x", "y"]
            yield re.sub(r"^self_(?=.)|_?\d+$", "", member) + ("_state" if position else "_output")
        elif made.op in ("equal_parts", "chunk", "split", "unbind", "split_with_sizes"):
            yield ("first", "second", "third", "fourth")[position] if position < 4 else "part"
        elif not own:
            fallback = made.op if made.op.isalpha() and made.op not in ("add", "mul", "div", "if", "where") else "y"
            is_vague = fallback in (*_SAME_MEANING, "identity", "cond", "loop") or (not reads(made) and fallback == "y")
            yield _BY_OPERATOR.get(made.op, "y" if is_vague else fallback)
