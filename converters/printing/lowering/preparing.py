"""Changes to a stored graph that are easier before its nodes are rewritten one by one."""

import itertools
from collections.abc import Iterator
from typing import Any

from converters.graph.builder import fresh
from converters.graph.nodes import Argument, Callee, Graph, Items, Node, Ref, leaves, names, reads, substitute
from converters.graph.stacks import FOR_EACH
from converters.printing.lowering.strides import check_strides
from converters.printing.lowering.tokens import without_made_up_ids
from converters.printing.lowering.writes import with_own_names, without_writes
from converters.printing.parts import LIST, Part, Tree, blamed_on
from converters.printing.syntax import Unwritable

_KEEPING, _FETCHING = ("stash", "tap"), ("stashed", "tapped")
_KEPT = "kept"


def prepare(tree: Tree) -> None:
    for part in tree.parts.values():
        with blamed_on(part):
            for name, graph in part.graphs.items():
                check_strides(tree, part, graph)
                graph = without_made_up_ids(without_writes(with_own_names(graph)), keeps_check=part is tree.top)
                part.graphs[name] = _with_loops(tree, part, _with_whole_branches(graph))
    _pass_kept_values(tree)


def replaced(part: Any, values: dict[str, Argument]) -> Any:
    return substitute(part, lambda leaf: values.get(leaf.name, leaf) if isinstance(leaf, Ref) else leaf)


def _with_whole_branches(graph: Graph) -> Graph:
    """Paddle has a `cond` for each side of a branch, and a third that chooses their results. This joins them."""
    nodes: list[Node] = []
    same: dict[Argument, tuple[Argument, bool]] = {}
    """For the negation or the cast of a condition: that condition, and whether the two agree."""
    for node in graph.nodes:
        node = node.replace(args=tuple(_with_whole_branches(x) if isinstance(x, Graph) else x for x in node.args))
        last = nodes[-1] if nodes and nodes[-1].op == "cond" else None
        is_cast = node.op == "to" and node.kwargs.get("dtype") == "int32"
        if last and (node.op == "logical_not" or is_cast) and node.args[0] not in map(Ref, names(last.target)):
            base, agrees = same.get(node.args[0], (node.args[0], True))
            same[Ref(str(node.target))] = base, agrees == is_cast
            nodes.insert(-1, node)
            continue
        if node.op == "logical_not":
            same[Ref(str(node.target))] = node.args[0], False
        if not (last and node.op == "cond"):
            nodes.append(node)
            continue
        (first, agrees), (second, other) = (same.get(each.args[0], (each.args[0], True)) for each in (last, node))
        is_joinable = first == second and all(isinstance(x.output, tuple) for x in (*last.blocks, *node.blocks))
        if not is_joinable:
            nodes.append(node)
            continue
        blocks = []
        for earlier, later in zip(last.blocks, node.blocks[:: 1 if agrees == other else -1], strict=True):
            later = replaced(later, dict(zip(map(str, last.target), earlier.output, strict=True)))
            blocks.append(Graph((), (*earlier.nodes, *later.nodes), (*earlier.output, *later.output)))
        nodes[-1] = Node("cond", (last.args[0], *blocks), {}, (*last.target, *node.target))
    return graph.replace(nodes=tuple(nodes))


def _with_loops(tree: Tree, part: Part, graph: Graph) -> Graph:
    """The passes make a loop only where users may change the list. Source can have one wherever the calls are alike."""
    for start, node in enumerate(graph.nodes):
        if node.op != "call" or node.args[0].module[-1:] != ("0",) or len(node.args[0].module) < 2:
            continue
        path = node.args[0].module[:-1]
        stack = tree.part_of(tree.at(part, path))
        if stack is None or stack.container != LIST or not stack.is_numbered:
            continue
        calls = graph.nodes[start : start + len(stack.members)]
        callees = [Callee((*path, name), node.args[0].method) for name in stack.members]
        if [call.args[:1] for call in calls] != [(callee,) for callee in callees]:
            continue
        rest = graph.replace(nodes=graph.nodes[start + len(calls) :])
        if looped := _as_loop(Callee(path, node.args[0].method), calls, rest):
            return _with_loops(tree, part, looped.replace(nodes=(*graph.nodes[:start], *looped.nodes)))
    return graph


def _as_loop(stack: Callee, calls: tuple[Node, ...], rest: Graph) -> Graph | None:
    """`rest` with a loop in front of it. An argument is the same for all, is carried, or is given for each layer."""
    first = calls[0]
    if len({(len(call.args), tuple(call.kwargs), repr(substitute(call.target, lambda _: 0))) for call in calls}) > 1:
        return None
    results = list(zip(*(map(Ref, names(call.target)) for call in calls), strict=True))
    made = {result.name for column in results for result in column}
    carried: dict[int, tuple[str, Argument]] = {}
    """By the position of a result: the name that it has in the next turn, and its first value."""
    each: dict[str, tuple] = {}
    given: list[Argument] = []
    for column in zip(*((*call.args[1:], *call.kwargs.values()) for call in calls), strict=True):
        sources = (at for at, outputs in enumerate(results) if column[1:] == outputs[:-1] and at not in carried)
        if (position := next(sources, None)) is not None and (len(calls) > 1 or not given):
            carried[position] = fresh(), column[0]
            given.append(Ref(carried[position][0]))
        elif made.intersection(reads(column)):
            return None
        elif len(set(map(repr, column))) == 1:
            given.append(column[0])
        else:
            each[name := fresh()] = column
            given.append(Ref(name))
    if not carried:
        return None

    before, inside = list[Node](), list[Node]()
    for position, column in enumerate(results):
        if len(column) > 1 and column[0].name in reads(rest):  # as for `output_hidden_states`
            before.append(Node("list", (Items(),), {}, outputs := fresh()))
            inside.append(Node("append", (Ref(outputs), column[0])))
            rest = _with_collected(rest, column, Ref(outputs))
        if {result.name for result in column[:-1]}.intersection(reads(rest)):
            return None
        if column[-1].name in reads(rest):
            carried.setdefault(position, (fresh(), None))

    count = len(first.args) - 1
    call = Node("call", (stack, *given[:count]), dict(zip(first.kwargs, given[count:], strict=True)), first.target)
    inputs, initial = zip(*carried.values(), strict=True)
    body = Graph((*inputs, *each), (call, *inside), tuple(results[position][0] for position in carried))
    target = tuple(results[position][-1].name for position in carried)
    loop = Node(FOR_EACH, (stack, initial, body, *each.values()), {}, target)
    return rest.replace(nodes=(*before, loop, *rest.nodes))


def _with_collected(graph: Graph, results: tuple[Ref, ...], outputs: Ref) -> Graph:
    """A tuple that ends with all these results gets them from the list."""
    nodes: list[Node] = []

    def visit(argument: Argument) -> Argument:
        if type(argument) is not tuple:
            return argument
        if argument[-len(results) :] != results:
            return tuple(map(visit, argument))
        nodes.append(Node("extended", (argument[: -len(results)], outputs), {}, fresh()))
        return Ref(str(nodes[-1].target))

    for node in graph.nodes:
        args = tuple(map(visit, node.args))
        nodes.append(node.replace(args=args))
    output = visit(graph.output)
    return graph.replace(nodes=tuple(nodes), output=output)


def _pass_kept_values(tree: Tree) -> None:
    """What one module leaves for another in a Python object goes into a dict, which their callers pass down."""

    def ops_below(part: Part) -> Iterator[str]:
        below = (inner for inner in tree.parts.values() if inner.path[: len(part.path)] == part.path)
        return (node.op for inner in below for graph in inner.graphs.values() for node in graph.walk())

    def count(part: Part) -> int:
        return sum(op in (*_KEEPING, *_FETCHING) for op in ops_below(part))

    if not (total := count(tree.top)):
        return
    counts = {part: found for part in tree.parts.values() if part.graphs and (found := count(part))}
    owner = next((part for part, found in counts.items() if found == total), tree.top)
    takers = {part for part in counts if len(part.path) > len(owner.path)}
    for part in (owner, *takers):
        with blamed_on(part):
            if part.container or (part is owner and set(_KEEPING).isdisjoint(ops_below(part))):
                raise Unwritable("it reads or passes on a value that another module leaves in a Python object")
            part.graphs = {name: _with_dict(tree, part, g, takers) for name, g in part.graphs.items()}


def _with_dict(tree: Tree, part: Part, graph: Graph, takers: set[Part]) -> Graph:
    kept = Ref(next(name for n in itertools.count() if (name := _KEPT + "_" * n) not in graph.inputs))

    def change(node: Node) -> Iterator[Node]:
        args = tuple(rewritten(arg) if isinstance(arg, Graph) else arg for arg in node.args)
        if node.op in _KEEPING:
            store = Graph((), (Node("_set_item", (kept, *args[:2])),), ())
            yield Node("__isnot__", (kept, None), {}, is_given := fresh())
            yield Node("if", (Ref(is_given) if part in takers else True, store, Graph((), (), ())))
        elif node.op in _FETCHING:
            yield Node("getitem", (kept, args[0]), {}, node.target)
        elif node.op == "call" and _reaches(tree, part, node.args[0], takers):
            yield node.replace(kwargs={**node.kwargs, _KEPT: kept})
        else:
            yield node.replace(args=args)

    def rewritten(block: Graph) -> Graph:
        return block.replace(nodes=tuple(new for node in block.nodes for new in change(node)))

    graph = rewritten(graph)
    if part in takers:
        return graph.replace(inputs=(*graph.inputs, kept.name), defaults={**graph.defaults, kept.name: None})
    return graph.replace(nodes=(Node("dict", (), {}, kept.name), *graph.nodes))


def _reaches(tree: Tree, part: Part, callee: Callee, takers: set[Part]) -> bool:
    inner = tree.part_of(tree.at(part, callee.module))
    if inner is None or inner.graphs:
        return inner in takers
    inside = [tree.part_of(layer) in takers for layer in leaves(tuple(inner.members.values()))]
    if any(inside) and not all(inside):
        raise Unwritable(f"only some layers of `{'.'.join(callee.module)}` leave a value for another module")
    return any(inside)
