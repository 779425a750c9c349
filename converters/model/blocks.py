"""`remat=True`: finds a finished model's repeated blocks, which `model/runtime/remat.py` then recomputes."""

import collections
import re
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from flax import nnx

from converters.common.errors import ConversionWarning
from converters.common.trees import Path, follow, walk
from converters.graph.nodes import Callee, Graph, leaves
from converters.model.interface import Block, GraphModule, graphs_of, kind_of, set_blocks
from converters.model.runtime.remat import paths_in

_MOST = 0.75
"""A stage has more than this share of its weights in its blocks."""
_LONGEST_PERIOD = 64
"""The most layers in a block that is told only by its repetition."""


def set_remat(model: GraphModule) -> None:
    """Tells each module which blocks its graphs reach."""
    blocks: list[Block] = [(path,) for path in _nested_blocks(model, ())]
    blocks = blocks or [block for path, module in _modules(model) for block in _repeated_layers(module, path)]
    has_any = False
    for here, module in _modules(model):
        below = [tuple(path[len(here) :] for path in block) for block in blocks if _lies_below(block[0], here)]
        if below and graphs_of(module):
            set_blocks(module, tuple(below))
            has_any = True
    if not has_any:
        message = "`remat=True` has no effect, as this model repeats no block. Wrap parts of it in `nnx.remat` instead."
        warnings.warn(message, ConversionWarning, stacklevel=3)


def _lies_below(path: Path, here: Path) -> bool:
    return len(path) > len(here) and path[: len(here)] == here


def _children(module: Any) -> dict[str, GraphModule]:
    return {name: child for name, child in vars(module).items() if isinstance(child, GraphModule)}


def _modules(module: GraphModule, path: Path = ()) -> Iterator[tuple[Path, GraphModule]]:
    yield path, module
    for name, child in _children(module).items():
        yield from _modules(child, (*path, name))


def _weight_shapes(node: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(inner.shape for _, inner in walk(node) if isinstance(inner, nnx.Param))


def _size(module: GraphModule) -> int:
    return sum(inner.size for _, inner in walk(module) if isinstance(inner, nnx.Param))


def _nested_blocks(module: GraphModule, path: Path) -> Iterator[Path]:
    """The outermost submodules that are repeated. Of a stage that is little more than a list of blocks, those."""
    repeated = _repeated_children(module)
    for name, child in _children(module).items():
        inner = list(_nested_blocks(child, (*path, name)))
        if name in repeated and not _is_stage(child, [block[len(path) + 1 :] for block in inner]):
            yield (*path, name)
        else:
            yield from inner


def _is_stage(module: GraphModule, blocks: list[Path]) -> bool:
    # A stage's blocks are its children, or those of a list in it. A layer's experts lie deeper.
    near = [follow(module, path) for path in blocks if len(path) <= 2]
    # A convolution with its norm is only a step of a block, though it is often numbered too.
    whole = [block for block in near if sum(len(shape) > 1 for shape in _weight_shapes(block)) > 1]
    return sum(map(_size, whole)) > _MOST * _size(module)


def _repeated_children(module: GraphModule) -> set[str]:
    """Those that are numbered and alike, such as `0` and `1` or `block1` and `block2`, or that run several times."""
    children = {name: child for name, child in _children(module).items() if _weight_shapes(child)}
    families = collections.defaultdict[Hashable, list[str]](list)
    for name, child in children.items():
        if re.search(r"\d", name):
            families[re.sub(r"\d+", "", name), kind_of(child)].append(name)
    alike = {name for names in families.values() if len(names) > 1 for name in names}

    # A trace or an export gives a module one method for each call, and a script calls one method again.
    calls = collections.Counter[Path]()
    for graph in graphs_of(module).values():
        calls |= collections.Counter(x.module for x in leaves(graph) if isinstance(x, Callee) and x.method == "forward")
    is_reused = {name: "forward1" in graphs_of(child) or calls[name,] > 1 for name, child in children.items()}
    # A shared embedding is reused too, but has only one weight.
    return alike | {name for name, child in children.items() if is_reused[name] and len(_weight_shapes(child)) > 2}


def _repeated_layers(module: GraphModule, here: Path) -> Iterator[Block]:
    """For a flat graph without names, such as a Paddle program or a frozen script: runs of layers that repeat."""
    for graph in graphs_of(module).values():
        layers = _weighted_layers(module, graph)
        shapes = [_weight_shapes(follow(module, path)) for path in layers]
        for first, period, count in repeats_in(shapes):
            for start in range(first, first + period * count, period):
                yield tuple(here + path for path in layers[start : start + period])


def _weighted_layers(module: GraphModule, graph: Graph) -> list[Path]:
    paths = dict.fromkeys(path for node in graph.nodes for path in paths_in(node))
    members = {path: follow(module, path) for path in paths}
    return [path for path, member in members.items() if _weight_shapes(member) and not isinstance(member, GraphModule)]


def repeats_in(items: list[Any]) -> Iterator[tuple[int, int, int]]:
    """The start, the period and the count of each. From left to right, it takes the period that covers most items."""
    start = 0
    while start < len(items):
        periods = range(1, min(_LONGEST_PERIOD, (len(items) - start) // 2) + 1)
        covered = {period: period * count for period in periods if (count := _count(items, start, period)) > 1}
        if not covered:
            start += 1
            continue
        period = max(covered, key=covered.__getitem__)
        yield start, period, covered[period] // period
        start += covered[period]


def _count(items: list[Any], start: int, period: int) -> int:
    count = 1
    while items[start + count * period :][:period] == items[start:][:period]:
        count += 1
    return count
