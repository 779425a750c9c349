"""Turns the calls of a list's layers back into the loop that made them, so that users can change that list.

The steps around each call are compared. They are a loop if they are the same for every layer, and if each value that
they read is either the same every time or was made in the turn before.
"""

import collections
import contextlib
import itertools
from collections.abc import Mapping, Sequence

from converters.graph.builder import fresh, refs
from converters.graph.calls import defined_names
from converters.graph.nodes import CACHED, Argument, Callee, Graph, Node, Ref, leaves, reads, substitute
from converters.graph.stacks import FOR_EACH, Item
from converters.graph.units import Tensor, Unit


class _NoLoop(Exception):
    pass


def recover_loops(root: Unit) -> None:
    _recover(root, [unit for unit in root.units() if unit.is_list], with_cache=False)
    # The graphs for `generate` only follow: the others decide which lists can be changed.
    _recover(root, [unit for unit in root.units() if unit.stack is not None], with_cache=True)


def _recover(root: Unit, lists: Sequence[Unit], with_cache: bool) -> None:
    """A list becomes a stack only if each graph that uses it runs it by a loop."""
    uses = _uses_of_lists(root, with_cache)
    for stack in lists:
        # Code that also picks a layer by its number would be wrong for a changed list.
        if set(uses[stack].values()) != {len(stack.members)} or len(stack.members) != len(stack.children):
            continue
        with contextlib.suppress(_NoLoop):
            loops = {user: _with_loop(user.module, user.module.methods[user.method], stack) for user in uses[stack]}
            if len({items for _, items in loops.values()}) == 1:
                for user, (graph, items) in loops.items():
                    user.module.methods[user.method], stack.stack = graph, items


def _uses_of_lists(root: Unit, with_cache: bool) -> Mapping[Unit, collections.Counter[Callee]]:
    """For each list, how often each graph that lies outside its layers refers to something in them."""
    around = collections.defaultdict[Unit | Tensor, set[Unit]](set)
    units = root.units()
    for unit in reversed(units):
        for member in unit.members.values():
            if isinstance(member, Unit | Tensor):
                lists = around[unit] | {unit} if unit.is_list else around[unit]
                around[member] = around[member] & lists if member in around else lists
    uses = collections.defaultdict[Unit, collections.Counter[Callee]](collections.Counter)
    users = (Callee(unit, name) for unit in units for name in unit.methods if name.startswith(CACHED) == with_cache)
    for user in users:
        for leaf in leaves(user.module.methods[user.method]):
            if isinstance(leaf, Callee | Tensor):
                for used in around[leaf.module if isinstance(leaf, Callee) else leaf] - around[user.module]:
                    uses[used][user] += 1
    return uses


def _with_loop(unit: Unit, graph: Graph, stack: Unit) -> tuple[Graph, tuple[Item, ...]]:
    """One of the graphs of `unit` with a loop in place of its calls, and the items of that loop."""
    layers = list(stack.children.values())
    calls = [index for index, node in enumerate(graph.nodes) if node.op == "call" and node.args[0].module in layers]
    if [graph.nodes[index].args[0].module for index in calls] != layers or stack not in unit.units():
        raise _NoLoop
    lengths = {later - earlier for earlier, later in itertools.pairwise(calls)} or {1}
    if len(lengths) > 1:
        raise _NoLoop
    (length,) = lengths
    # A turn may start with steps that come before its call.
    for start in range(calls[0], max(calls[0] - length, -1), -1):
        stop = start + length * len(layers)
        turns = [graph.nodes[first : first + length] for first in range(start, stop, length)]
        read_later = set(reads((graph.nodes[stop:], graph.output)))
        try:
            loop = _loop(turns, stack, read_later) if len(turns) > 1 else _lone_layer(graph, stack, stack is unit)
        except _NoLoop:
            continue
        axes = (graph.nodes[index].args[0].channel_axis for index in calls)
        nodes = (*graph.nodes[:start], loop, *graph.nodes[stop:])
        return graph.replace(nodes=nodes), tuple(map(Item, stack.children, axes))
    raise _NoLoop


def _lone_layer(graph: Graph, stack: Unit, is_own: bool) -> Node:
    """One turn cannot show what is carried, unless it is all that a `Sequential` does."""
    call = graph.nodes[0]
    is_chain = len(graph.nodes) == 1 and call.args[1:] == refs(graph.inputs) and graph.output == refs(call.target)
    if not (is_own and is_chain and len(graph.inputs) == 1 and isinstance(call.target, str) and not call.kwargs):
        raise _NoLoop
    x, y = fresh(), fresh()
    body = Graph((x,), (Node("call", (Callee(stack, call.args[0].method), Ref(x)), {}, y),), (Ref(y),))
    return Node(FOR_EACH, (Callee(stack), call.args[1:], body), {}, (call.target,))


def _loop(turns: Sequence[tuple[Node, ...]], stack: Unit, read_later: set[str]) -> Node:
    layers = set(stack.children.values())

    def any_layer(leaf: Argument) -> Argument:
        return Callee(stack, leaf.method) if isinstance(leaf, Callee) and leaf.module in layers else leaf

    turns = [substitute(turn, any_layer) for turn in turns]
    if len({repr(substitute(turn, lambda leaf: None, lambda name: "")) for turn in turns}) > 1:
        raise _NoLoop
    made = [{name: place for place, name in enumerate(defined_names(turn))} for turn in turns]
    if any(not read_later.isdisjoint(names) for names in made[:-1]):
        raise _NoLoop

    carried: dict[int, tuple[str, Argument]] = {}
    """By the place of a value among those that a turn makes: its name in the body, and its first value."""

    def in_body(first: Argument, *later: Argument) -> Argument:
        """From what each turn has at one place among its arguments."""
        own = {_place(leaf, names) for leaf, names in zip((first, *later), made, strict=True)}
        if None not in own and len(own) == 1:
            return first
        if own == {None} and all(repr(leaf) == repr(first) for leaf in later):
            return first
        earlier = {_place(leaf, names) for leaf, names in zip(later, made, strict=False)}
        place = earlier.pop()
        if place is None or earlier or own != {None}:
            raise _NoLoop
        name, initial = carried.setdefault(place, (fresh(), first))
        if initial != first:
            raise _NoLoop
        return Ref(name)

    arguments = itertools.starmap(in_body, zip(*map(leaves, turns), strict=True))
    nodes = substitute(turns[0], lambda _: next(arguments))
    first, last = list(made[0]), list(made[-1])
    if not carried:
        raise _NoLoop
    for place, name in enumerate(last):
        if name in read_later:
            carried.setdefault(place, (fresh(), None))
    inputs, initial = zip(*carried.values(), strict=True)
    body = Graph(inputs, nodes, tuple(Ref(first[place]) for place in carried))
    return Node(FOR_EACH, (Callee(stack), initial, body), {}, tuple(last[place] for place in carried))


def _place(leaf: Argument, names: dict[str, int]) -> int | None:
    return names.get(leaf.name) if isinstance(leaf, Ref) else None
