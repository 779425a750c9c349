"""Writes out the blocks that a live module's capture has only marked as repeating an earlier one."""

import functools
import json
from collections.abc import Mapping

from converters.frontends.torch.exported_modules import Level, Stack
from converters.frontends.torch.exported_sizes import Sizes
from converters.frontends.torch.markers import BLOCK_END, BLOCK_START, REPEATS
from converters.graph.builder import fresh
from converters.graph.calls import defined_names
from converters.graph.nodes import Argument, Node, Ref, names, substitute
from converters.graph.units import Shape, Tensor


def write_out_repeats(
    nodes: list[Node], stored: Mapping[str, Argument], stacks: dict[Node, Stack], shapes: dict[str, Shape], sizes: Sizes
) -> list[Node]:
    """Adds what it knows of the new nodes to `stacks`, `shapes` and `sizes`."""
    starts = {node.args[1]: index for index, node in enumerate(nodes) if node.op == BLOCK_START}
    ends = {node.args[1]: index for index, node in enumerate(nodes) if node.op == BLOCK_END}
    written: list[Node] = []
    for node in nodes:
        if node.op == REPEATS:
            shown, _, key, hidden = node.args
            given = [*shown, *(stored[name] for name in json.loads(hidden))]
            written += _copy(nodes[starts[key] : ends[key] + 1], node, given, stacks, shapes, sizes)
        elif node.op not in (BLOCK_START, BLOCK_END):
            written.append(node)
    return written


def _copy(
    block: list[Node],
    repeat: Node,
    given: list[Argument],
    stacks: dict[Node, Stack],
    shapes: dict[str, Shape],
    sizes: Sizes,
) -> list[Node]:
    start, *body, end = block
    renamed = {name: fresh(name) for name in defined_names(body)}
    results = zip(end.args[0], names(repeat.target), strict=True)
    renamed |= {value.name: name for value, name in results if isinstance(value, Ref) and value.name in renamed}
    for old, new in renamed.items():
        if old in shapes:
            shapes[new] = shapes[old]
        elif old in sizes:
            sizes[new] = sizes[old]
    values: dict[Argument, Argument] = dict(zip(start.args[0], given, strict=True))
    values |= {Ref(old): Ref(new) for old, new in renamed.items()}

    def change(leaf: Argument) -> Argument:
        return values.get(leaf, leaf) if isinstance(leaf, Ref | Tensor) else leaf

    first, here = stacks[start][-1], stacks[repeat][-1]

    @functools.cache
    def moved(level: Level) -> Level:
        if not f"{level.path}.".startswith(f"{first.path}."):
            return level
        return Level(here.key + level.key, here.path + level.path.removeprefix(first.path), level.kind)

    copies = [substitute(node, change, renamed.__getitem__) for node in body]
    stacks |= {new: tuple(map(moved, stacks[old])) for old, new in zip(body, copies, strict=True) if old in stacks}
    # A result that is no node's own, such as a constant.
    others = zip(substitute(end.args[0], change), names(repeat.target), strict=True)
    return copies + [Node("identity", (value,), {}, name) for value, name in others if value != Ref(name)]
