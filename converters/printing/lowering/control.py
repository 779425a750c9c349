"""Branches and loops."""

from typing import TYPE_CHECKING, Any, NamedTuple

from converters.graph.nodes import Argument, Callee, Graph, Node, Ref, Training, names, reads, substitute
from converters.graph.stacks import FOR_EACH
from converters.model.runtime import derivatives
from converters.ops.python import MUTATORS
from converters.printing.lowering.numbers import number_in, plain, tensor_behind
from converters.printing.lowering.rewriter import Rewriter
from converters.printing.lowering.tensors import LARGEST_INDEX
from converters.printing.lowering.types import Type, joined, tensor
from converters.printing.parts import Each
from converters.printing.syntax import Unwritable

if TYPE_CHECKING:
    from converters.printing.lowering.methods import Method

_RAISING = ("raise", "unsupported")


class _Side(NamedTuple):
    nodes: list[Node]
    output: Argument

    @property
    def raises(self) -> bool:
        return any(node.op in _RAISING for node in self.nodes)


def _condition(b: Rewriter, value: Argument) -> Argument:
    value = tensor_behind(b, plain(b, value))
    if (made := b.maker(value, "bool")) and b.type(made.args[0]).kind == "number":
        value = made.args[0]
    return b.emit("reshape", value, ()) if b.type(value).is_traced else value


def _as_array(b: Rewriter, value: Argument) -> Argument:
    """A condition on values stays an array, as in `if self.training and torch.rand(()) < rate`."""
    return tensor_behind(b, value) if b.maker(value, "bool") else value


def branch(method: "Method", node: Node) -> Argument:
    b = method.b
    blocks = node.blocks[::-1] if node.op == "by_mode" else node.blocks
    condition: Any = Training() if node.op == "by_mode" else _condition(b, method.resolve(node.args[0]))
    while made := b.maker(condition, "__not__", "logical_not"):
        condition, blocks = made.args[0], blocks[::-1]
    condition = b.facts.get(condition, condition)
    if isinstance(condition, int | float | None):
        return method.block(blocks[not condition])

    def side(index: int) -> _Side:
        with method.scope() as nodes:
            if b.type(condition).dtype == "bool" and not b.is_tensor(condition):
                b.facts[condition] = index == 0
            return _Side(nodes, substitute(method.block(blocks[index]), lambda leaf: _as_array(b, leaf)))

    sides = side(0), side(1)
    if sides[0].raises != sides[1].raises:  # it is a check, and the other side simply follows
        checks = [Graph((), tuple(each.nodes) if each.raises else (), ()) for each in sides]
        is_known = not b.type(condition).is_traced
        if not is_known:
            failure = condition if sides[0].raises else b.emit("logical_not", condition)
            condition, checks = (
                b.add("is_known_true", failure, gives=Type("number", "bool")),
                checks[:: 1 if sides[0].raises else -1],
            )
        b.nodes.append(Node("if", (condition, *checks)))
        return method.block(blocks[sides[0].raises])

    choices: dict[Ref, tuple[Argument, Argument]] = {}
    pending: list[Any] = []
    result = _joined(b, sides[0].output, sides[1].output, choices, pending) if node.target else None
    graphs = [Graph((), tuple(sides[at].nodes), tuple(pair[at] for pair in choices.values())) for at in (0, 1)]
    is_traced = b.type(condition).is_traced and _can_be_traced(b, graphs)
    b.nodes.append(Node("cond" if is_traced else "if", (condition, *graphs), {}, tuple(each.name for each in choices)))
    inner = {name for each in sides for made in each.nodes for name in names(made.target)}
    for choice, pair in choices.items():
        if is_traced:
            b.types[choice.name] = b.type(choice).replace(kind="tensor", is_host=False, size=None)
        known = {at == 0: value for at, value in enumerate(pair) if inner.isdisjoint(reads(value))}
        method.choices[choice] = condition, known
    return substitute(result, lambda leaf: b.emit("fields", leaf.pairs) if isinstance(leaf, _Fields) else leaf)


class _Fields:
    """An output class that both sides build, and that is built after them instead."""

    def __init__(self, pairs: tuple) -> None:
        self.pairs = pairs


def _joined(b: Rewriter, first: Argument, second: Argument, choices: dict, pending: list) -> Argument:
    if repr(first) == repr(second):
        return first
    if type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(_joined(b, *pair, choices, pending) for pair in zip(first, second, strict=True))
    tables = [dict(made.args[0]) for each in (first, second) if (made := b.maker(each, "fields"))]
    if len(tables) == 2 and not any(isinstance(value, tuple) for table in tables for value in table.values()):
        most, fewest = sorted(tables, key=len, reverse=True)
        if [key for key in most if key in fewest] == list(fewest) and not pending:
            pending.append(most)
            one, other = tables
            return _Fields(tuple((key, _joined(b, one.get(key), other.get(key), choices, pending)) for key in most))
    types = [b.type(first), b.type(second)]
    if any(type.is_traced and (type.dtype, type.shape) == ("bool", ()) for type in types):
        types = [tensor(bool, ()) if type == Type("number", "bool") else type for type in types]
    choice = b.new(joined(*types))
    choices[choice] = first, second
    return choice


def _changes_lists(blocks: list[Graph]) -> bool:
    return any(node.op in (*MUTATORS, "set_state") for block in blocks for node in block.walk())


def _can_be_traced(b: Rewriter, blocks: list[Graph]) -> bool:
    """JAX needs arrays from both sides. Otherwise Python's `if` still works outside `jit`."""
    pairs = zip(*(map(b.type, block.output) for block in blocks), strict=True)
    ranks_agree = all(None in (x.rank, y.rank) or x.rank == y.rank for x, y in pairs)
    return ranks_agree and not _changes_lists(blocks)


def _for_a_turn(type: Type) -> Type:
    return type.for_another_graph().replace(is_host=type.is_host)


def for_each(method: "Method", node: Node) -> Argument:
    """Arguments after the body have a value for each layer."""
    b, (stack, _, body, *_) = method.b, node.args
    initial, each = method.resolve(node.args[1]), method.resolve(node.args[3:])
    layer = Each(stack.module, stack.method)

    def in_turn(leaf: Argument) -> Argument:
        return Each(leaf.module, leaf.method) if isinstance(leaf, Callee) and leaf.module == stack.module else leaf

    body = substitute(body, in_turn)
    given = [_for_a_turn(method.common_type(map(b.type, values))) for values in each]
    types = [_for_a_turn(b.type(value)) for value in initial]
    while True:
        inputs = [b.new(type) for type in (*types, *given)]
        with method.scope() as nodes:
            output = method.block(body, inputs)
        before, types = types, [joined(type, _for_a_turn(b.type(x))) for type, x in zip(types, output, strict=True)]
        if types == before:
            break
    results = tuple(map(b.new, types))
    graph = Graph(tuple(value.name for value in inputs), tuple(nodes), tuple(output))
    b.nodes.append(Node(FOR_EACH, (layer, tuple(initial), graph, *each), {}, tuple(value.name for value in results)))
    return results


def loop(method: "Method", node: Node) -> Argument:
    """A loop over sizes is Python's. One whose length depends on values goes to `functional.while_loop`."""
    b, body = method.b, node.args[3]
    count, going, initial = method.resolve(node.args[:3])
    count = tensor_behind(b, plain(b, count))
    count = None if isinstance(count, int) and count >= LARGEST_INDEX else count
    going = _condition(b, going)

    graph, start, results = _body(method, body, initial, is_traced=False)
    is_traced = any(b.type(value).is_traced for value in (count, going, graph.output[0]))
    if is_traced := is_traced and not _changes_lists([graph]):
        graph, start, results = _body(method, body, initial, is_traced=True)
        count = _bound(b, graph, start) if count is None else count
    target = tuple(made.args[0].name if (made := b.maker(result, "NumToTensor")) else result.name for result in results)
    position = len(b.nodes) - sum(b.maker(result, "NumToTensor") is not None for result in results)
    b.nodes.insert(position, Node("while_loop" if is_traced else "loop", (count, going, start, graph), {}, target))
    return results


def _body(method: "Method", body: Graph, initial: tuple, is_traced: bool) -> tuple[Graph, tuple, tuple]:
    """The body, the first values and the results. A tensor that always holds a known number is carried as that."""
    b = method.b
    are_numbers = [not is_traced and number_in(b, value) is not None for value in initial]

    def type_of(value: Argument) -> Type:
        type = _for_a_turn(b.type(value))
        if is_traced and type.kind == "number":
            return tensor({"int": int, "float": "float32", "bool": bool}.get(str(type.dtype)), ())
        return type.replace(is_host=False) if is_traced else type

    def as_given(values: Any) -> tuple:
        return tuple(b.emit("NumToTensor", x) if flag else x for x, flag in zip(values, are_numbers, strict=True))

    types: list[Type] = []
    while True:
        start = tuple(plain(b, value) if flag else value for value, flag in zip(initial, are_numbers, strict=True))
        types = types or list(map(type_of, start))
        index, *inputs = (b.new(type) for type in (type_of(0).replace(name="index"), *types))
        with method.scope() as nodes:
            going, *output = method.block(body, [index, *as_given(inputs)])
            going = _condition(b, going)
        still = [flag and number_in(b, value) is not None for value, flag in zip(output, are_numbers, strict=True)]
        if still != are_numbers:
            are_numbers[:], types = still, []
            continue
        output = [plain(b, value) if flag else value for value, flag in zip(output, are_numbers, strict=True)]
        before, types = types, [joined(type, type_of(value)) for type, value in zip(types, output, strict=True)]
        if types == before:
            graph = Graph(tuple(value.name for value in (index, *inputs)), tuple(nodes), (going, *output))
            return graph, start, as_given(map(b.new, types))


def _bound(b: Rewriter, body: Graph, start: tuple) -> int | None:
    """The most turns that it takes, if it goes on only while a counter is below a constant."""
    pending = [body.output[0]]
    while pending:
        made = b.maker(pending.pop(), "logical_and", "__and__", "reshape", "astype", "lt")
        if made and made.op != "lt":
            pending += made.args
        elif made and isinstance(end := made.args[1], int) and made.args[0] in body.output[1:]:
            position = body.output[1:].index(made.args[0])
            step, first = b.maker(made.args[0], "add"), plain(b, start[position])
            if step and step.args == (Ref(body.inputs[1 + position]), 1) and isinstance(first, int):
                return max(end - first, 1)
    return None


def custom_gradient(method: "Method", node: Node) -> Argument:
    b, backward = method.b, node.args[3]
    outputs, inputs, saved = method.resolve(node.args[:3])
    if not method.tracks_gradients:
        return tuple(b.emit("detach", output) for output in outputs)
    cotangents = [b.new(_for_a_turn(b.type(output)).replace(name="grad")) for output in outputs]
    given = [*cotangents, *(b.new(_for_a_turn(b.type(value))) for value in saved)]
    with method.scope() as nodes:
        b.known = {}  # it runs later, so it may read nothing of the forward pass but what is saved
        gradients = method.block(backward, given)
    results = tuple(b.new(b.type(output)) for output in outputs)
    graph = Graph(tuple(value.name for value in given), tuple(nodes), tuple(gradients))
    b.nodes.append(Node("custom_gradient", (outputs, inputs, saved, graph), {}, tuple(each.name for each in results)))
    return results


def refuse_transform(method: "Method", node: Node) -> Argument:
    raise Unwritable("its code takes a derivative or uses `vmap` (`torch.autograd.grad`, `torch.vmap` or `torch.func`)")


CONTROL = {
    **dict.fromkeys(derivatives.RUNNERS, refuse_transform),
    **dict.fromkeys(("if", "cond", "by_mode"), branch),
    FOR_EACH: for_each,
    "loop": loop,
    "custom_gradient": custom_gradient,
}
