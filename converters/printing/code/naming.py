"""Names the values of a method. Two get the same name only if they are never needed at the same time."""

import ast
import collections
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from converters.graph.nodes import Argument, Graph, Node, Ref, leaves, names
from converters.graph.stacks import FOR_EACH
from converters.printing.code.statements import Body
from converters.printing.syntax import identifier, mapped, nodes_in

_STREAM = re.compile(r"[xyzh]|out|input|inputs|hidden_states?|features|src|tgt|query|key|value")
"""The names that may stand for whatever becomes of their values."""
_VAGUE = re.compile(r"(x|input|argument|arg)_?\d*")
_SAME_MEANING = ("reshape", "astype", "subscript", "permute", "padded", "set_at", "flatten", "broadcast_to", "detach")
_UPDATING = ("add", "sub", "neg", "abs", "where", "minimum", "maximum", "cat", "if", "cond")
"""Their result may keep the name of their first operand, as in `total = total + x`."""
_BY_OPERATOR = {
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__", "logical_not", "logical_and"), "mask"),
    **dict.fromkeys(("cross_entropy_loss", "linear_cross_entropy", "mse_loss", "ctc_loss"), "loss"),
    **dict.fromkeys(("histc", "bincount"), "counts"),
    **dict.fromkeys(("rand", "randn", "rand_like", "randn_like", "fusedops.bernoulli"), "noise"),
    "softmax": "probabilities", "cumsum": "offsets", "list": "outputs", "dict": "kept",
    "window": "mask", "expand_mask": "attention_mask",
    "embedding": "embeddings", "mean": "mean", "sum": "total", "sigmoid": "gate", "format": "message",
}  # fmt: skip
_OF_RESULTS: dict[str, tuple[str, ...]]
_OF_RESULTS = {"sort": ("values", "order"), "topk": ("values", "indices"), "position_embeddings": ("cos", "sin")}
_OF_RESULTS |= dict.fromkeys(("equal_parts", "chunk", "split", "unbind"), ("first", "second", "third", "fourth"))
_OF_RESULTS |= dict.fromkeys(("hx", "lstm_cell"), ("h", "c"))
_OF_SIZES = {2: ("batch", "length"), 3: ("batch", "length", "width"), 4: ("batch", "channels", "height", "width")}
_SPARE = {
    "tensor": ("x", "y", "z", "h", "u", "v", "w"),
    "int": ("count", "size", "length", "position", "start", "end"),
    "float": ("factor", "rate", "amount"),
    "bool": ("flag", "condition"),
}
"""For a value of which nothing else is known."""


def with_names(body: Body, statements: list[ast.stmt]) -> list[ast.stmt]:
    liveness, wishes = _Liveness(statements, set(body.graph.inputs)), _Wishes(body)
    imported = {
        node.id.rpartition(":")[2] or node.id.partition(".")[0] for node in _names_in(statements) if ":" in node.id
    }
    reserved = {"self", "_", "i", "jnp", "np", *(name.rstrip(":") for name in imported)}
    chosen = {name: name for name in body.graph.inputs}
    for value in liveness.order:
        if value not in chosen:
            taken = reserved | {chosen[other] for other in liveness.conflicts[value] if other in chosen}
            partners = [chosen[other] for other in liveness.moves[value] if other in chosen]
            candidates = [*wishes.firm(value, partners), *partners, *wishes.for_value(value, liveness, chosen)]
            free = (name for name in candidates if identifier(name, taken) == name)
            chosen[value] = next(free, None) or identifier(candidates[0], taken)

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

    def __init__(self, body: Body) -> None:
        self.body = body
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
        self.is_wordy = any(name.endswith(("_ids", "_states", "_mask", "_values")) for name in body.graph.inputs)

    def _roles(self, node: Node) -> Iterator[tuple[str, Argument]]:
        if node.op == "dot_product_attention":
            yield from zip(("query", "key", "value"), node.args, strict=True)
            yield from ((name, node.kwargs[name]) for name in ("bias", "mask", "is_causal"))
        elif node.op == "linear_cross_entropy":
            yield "labels", node.args[2]
        elif node.op == "fields":
            yield from ((key, value) for key, value in node.args[0] if key != "last_hidden_state")
        elif node.op == "call":
            given = *zip([node.args[0].first], node.args[1:], strict=False), *node.kwargs.items()
            yield from ((name, value) for name, value in given if name and not _VAGUE.fullmatch(name))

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
        given = leaves(node.args[1:] if node.op == "where" else node.args)
        if node.op == "call":
            given = leaves((*node.args[1:], *node.kwargs.values())[:1])
        elif node.blocks:
            given = leaves(tuple(arg for arg in node.args if not isinstance(arg, Graph)))
        return [x for x in given if isinstance(x, Ref) and self.body.type(x).kind not in ("number", "list")]

    def firm(self, value: str, partners: list[str]) -> Iterator[str]:
        """What it should be called even if that takes an assignment, such as `hidden_states = inputs_embeds`."""
        yield from filter(None, [self.body.type(Ref(value)).label])
        if value in self.origins and value in self.by_user and not any(map(_STREAM.fullmatch, partners)):
            yield self.by_user[value]

    def for_value(self, value: str, liveness: _Liveness, chosen: Mapping[str, str]) -> Iterator[str]:
        """The best first."""
        if "/" in value:
            yield value.partition("/")[2]
            return
        made, type = self.body.makers.get(value), self.body.type(Ref(value))
        related = [value, *liveness.moves[value]]
        yield from filter(None, (self.body.type(Ref(each)).label for each in related))
        yield from (self.by_user[each] for each in related if each in self.by_user)
        if value in self.origins:
            yield from self._ancestors(self.origins[value], type.dtype, chosen, keeps_meaning=True)
        if made is not None and made.op == "size" and len(made.args) == 2:
            known, axis = _OF_SIZES.get(self.body.type(made.args[0]).rank or 3, ("batch",)), made.args[1]
            yield from known[axis : axis + 1] if isinstance(axis, int) and axis >= 0 else ()
            source = chosen.get(getattr(made.args[0], "name", ""), "")
            if source and axis in (0, 1):
                yield from (f"{source.partition('_')[0]}_{size}" for size in known[axis : axis + 1])
        if type.kind == "fields":
            yield "outputs"
        elif type.kind == "number":
            yield from ("index", "j", "k") if type.name == "index" else _SPARE.get(str(type.dtype), _SPARE["int"])
        else:
            yield from self._for_tensor(Ref(value), made, chosen)

    def _for_tensor(self, value: Ref, made: Node | None, chosen: Mapping[str, str]) -> Iterator[str]:
        type, position = self.body.type(value), names(made.target).index(value.name) if made else 0
        origin = made
        while origin and origin.op in (*_SAME_MEANING, "identity") and self.body.maker(origin.args[0]):
            origin = self.body.maker(origin.args[0])
        if made is not None and made.op == "identity" and isinstance(made.target, tuple) and origin is not None:
            whole = getattr(origin.args[0], "name", "") if origin is made else origin.op
            yield from _OF_RESULTS.get(whole, ())[position : position + 1]

        if made is not None and made.op in _SAME_MEANING:
            yield from self._ancestors(value, type.dtype, chosen, keeps_meaning=True)
        if type.name and not (type.name in (*self.body.graph.inputs, "mask") or _VAGUE.fullmatch(type.name)):
            yield type.name.replace("last_hidden_state", "hidden_states")
        if origin is not None and origin.op in _BY_OPERATOR:
            yield _BY_OPERATOR[origin.op]
        while origin and origin.op in ("add", "mul") and self.body.maker(origin.args[0]):
            origin = self.body.maker(origin.args[0])
        member = _member_of(origin)
        if "embed" in member or member in ("wte", "wpe"):
            yield "embeddings"
        if made is not None and not position:
            yield from self._ancestors(value, type.dtype, chosen, keeps_meaning=True)
        if type.name:
            yield type.name
        if self.is_wordy and not position and self._follows_a_call(value):
            yield "hidden_states"
        if member and (position or self.is_wordy):
            yield member + ("_state" if position else "_output")
        yield from _SPARE["tensor"]

    def _follows_a_call(self, value: Argument) -> bool:
        while (made := self.body.maker(value)) and made.op != "call" and not made.blocks:
            value = next(iter(self._operands(made)), None)
        return made is not None

    def _ancestors(
        self, value: Argument, dtype: str | None, chosen: Mapping[str, str], keeps_meaning: bool
    ) -> Iterator[str]:
        """The names of the nearest values that it is made of, if they suit it too."""
        if not isinstance(value, Ref):
            return
        own = self.body.type(value).dtype
        if value.name in chosen:
            is_alike = own is None or dtype is None or ("float" in own) == ("float" in dtype)
            if is_alike and (keeps_meaning or _STREAM.fullmatch(chosen[value.name])):
                yield chosen[value.name]
        elif (made := self.body.maker(value)) and made.op not in ("output_field", "size", "dot_product_attention"):
            sources = self._operands(made)
            if made.op in ("if", "cond"):
                results = (block.output[names(made.target).index(value.name)] for block in made.blocks)
                sources = [result for result in results if result != value]
            for at, operand in enumerate(sources):
                is_input = chosen.get(getattr(operand, "name", "")) in self.body.graph.inputs
                is_update = made.op in _UPDATING and not at and not is_input
                goes_on = made.op in _SAME_MEANING or is_update
                yield from self._ancestors(operand, dtype, chosen, keeps_meaning and goes_on)


def _member_of(call: Node | None) -> str:
    """The name of the module that a node calls, without its number."""
    if call is None or call.op != "call":
        return ""
    member = next((name for name in reversed(call.args[0].module) if not name.isdecimal()), "layer")
    return re.sub(r"^self_(?=.)|_?\d+$", "", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", member).lower())
