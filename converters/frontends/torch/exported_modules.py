"""Cuts the flat graph of an export back into the calls of the source's modules."""

import collections
import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from converters.frontends.torch.exported_sizes import Sizes, give_own_sizes
from converters.frontends.torch.markers import RETURNS, TAKES, depth_of, recorded_interface
from converters.frontends.torch.shared import is_standard_class
from converters.graph.calls import Call, calls_in, nodes_in
from converters.graph.dataflow import is_pure, prune
from converters.graph.nodes import Argument, Graph, Node, Ref, names, reads, substitute
from converters.graph.units import Shape


class Level(NamedTuple):
    key: str
    """Differs between two calls of one module."""
    path: str
    kind: str


Stack = tuple[Level, ...]


def as_calls(flat: Graph, stacks: Mapping[Node, Stack], shapes: Mapping[str, Shape], sizes: Sizes) -> Call:
    """The tree of calls, without the nodes that nothing needs. `stacks` has the calls that each was recorded in."""
    markers, stacks = _by_markers(flat.nodes, stacks)
    needed = _needed_nodes(flat, stacks, markers)
    run, calls = _nest([node for node in flat.nodes if node in needed], stacks)
    known = {name for node in needed if node.op != RETURNS for name in (*names(node.target), *reads(node))}
    for level, call in calls.items():
        if len(pair := markers.get(level, ())) == 2:
            interface = recorded_interface(*pair)
            call.interface = interface.with_result(_only(known, interface.result))
    give_own_sizes(run, flat, shapes, sizes)

    interfaces = [call.interface for call in calls_in(run.steps) if call.interface]
    passed = tuple((interface.arguments, interface.result) for interface in interfaces)
    _keep(run, set(prune(Graph((), tuple(nodes_in(run.steps)), (flat.output, passed))).nodes))
    return run


def _by_markers(
    nodes: Iterable[Node], recorded: Mapping[Node, Stack]
) -> tuple[dict[Level, list[Node]], dict[Node, Stack]]:
    """The markers around each call, and each node's stack.

    Markers tell exactly where a call starts and ends. What the exporter has recorded serves for the calls without them.
    """
    marked = {recorded[node][-1].path for node in nodes if node.op == TAKES and recorded.get(node)}
    if not marked:
        return {}, dict(recorded)
    markers = collections.defaultdict[Level, list[Node]](list)
    stacks: dict[Node, Stack] = {}
    running: dict[int, Level] = {}
    for position, node in enumerate(nodes):
        own = recorded.get(node, ())
        if node.op in (TAKES, RETURNS) and own:
            depth = depth_of(node)
            level = own[-1]._replace(key=str(position)) if node.op == TAKES else running[depth]
            running = {outer: call for outer, call in running.items() if outer < depth} | {depth: level}
            markers[level].append(node)
        stacks[node] = (*running.values(), *(level for level in own[-1:] if level.path not in marked))
        if node.op == RETURNS and own:
            running.popitem()
    return markers, stacks


def _needed_nodes(flat: Graph, stacks: Mapping[Node, Stack], markers: Mapping[Level, list[Node]]) -> set[Node]:
    """A call that is needed at all takes all its arguments, and returns all its results."""
    makers = {name: node for node in flat.nodes for name in names(node.target)}
    pending = [node for node in flat.nodes if not (is_pure(node) or node.op in (TAKES, RETURNS))]
    pending += [makers[name] for name in reads(flat.output) if name in makers]
    needed, levels = set[Node](), set[Level]()
    while pending:
        if (node := pending.pop()) in needed:
            continue
        needed.add(node)
        pending += [makers[name] for name in reads(node) if name in makers]
        for level in set(stacks.get(node, ())) - levels:
            levels.add(level)
            # PyTorch's own layers become Flax's, which compute only what is asked for, such as attention's weights.
            pending += markers.get(level, [])[: 1 if is_standard_class(level.kind) else 2]
    return needed


def _only(known: Collection[str], nest: Argument) -> Argument:
    return substitute(nest, lambda leaf: None if isinstance(leaf, Ref) and leaf.name not in known else leaf)


def _shared(first: Stack, second: Stack) -> Stack:
    return tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _nest(nodes: list[Node], stacks: Mapping[Node, Stack]) -> tuple[Call, dict[Level, Call]]:
    following, coming = Stack(), dict[Node, Stack]()
    for node in reversed(nodes):
        following = coming[node] = stacks.get(node, following)
    current, running, calls = Stack(), [Call("", "")], dict[Level, Call]()
    for node in nodes:
        # A node that the exporter added has no stack. It goes where it interrupts no call.
        kept = _shared(current, coming[node])
        current = stacks.get(node, kept)
        del running[len(kept) + 1 :]
        for level in current[len(kept) :]:
            calls[level] = Call(level.path, level.kind)
            running[-1].steps.append(calls[level])
            running.append(calls[level])
        if node.op not in (TAKES, RETURNS):
            running[-1].steps.append(node)
    return running[0], calls


def _keep(call: Call, nodes: Collection[Node]) -> None:
    call.steps = [step for step in call.steps if isinstance(step, Call) or step in nodes]
    for step in call.steps:
        if isinstance(step, Call):
            _keep(step, nodes)
