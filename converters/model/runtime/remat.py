"""Runs the nodes of a repeated block under `jax.checkpoint`, so that the backward pass computes them again.

The graphs stay as they are: a module only has a list of its blocks, from `model/blocks.py`. So saving, int8 and the
exports need not know of it.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import flax
import jax
from flax import nnx

from converters.common.errors import ConversionError, ConversionWarning, InputError
from converters.common.trees import Path, follow, nested_map, walk
from converters.graph.nodes import Callee, Graph, Node, Ref, leaves, names, reads
from converters.graph.variables import Member, Weight
from converters.layers.watching import is_watched
from converters.model.interface import Block, GraphModule, blocks_of
from converters.model.runtime.control.forms import leaves_of
from converters.model.runtime.control.lists import GrowingList
from converters.model.runtime.control.numbers import NeedsValue
from converters.model.runtime.control.surroundings import Surroundings
from converters.model.runtime.handles import Handle
from fusedops import checks
from fusedops.kernels.boundaries import is_exporting
from fusedops.kernels.recomputing import recomputed

if TYPE_CHECKING:
    from converters.model.runtime.executor import Frame

REMAT = "remat"
"""The node for a block. It exists only while a graph runs."""


def paths_in(node: Node) -> Iterator[Path]:
    """The submodules and Variables that it uses."""
    for leaf in leaves(node):
        match leaf:
            case Callee(path) | Member(path):
                yield path
            case Weight(paths):
                yield from paths


def with_remat_nodes(graph: Graph, module: GraphModule) -> Graph:
    """The graph with the nodes of each of the module's blocks moved into a `remat` node."""
    if not blocks_of(module) or is_exporting():
        return graph
    nodes = list(graph.nodes)
    for start, stop in reversed(_spans(graph.nodes, module)):
        inside = tuple(nodes[start:stop])
        read_later = set(reads((*nodes[stop:], graph.output)))
        results = tuple(name for node in inside for name in names(node.target) if name in read_later)
        nodes[start:stop] = [Node(REMAT, (Graph((), inside, tuple(map(Ref, results))),), {}, results)]
    return graph.replace(nodes=tuple(nodes))


class _Use(NamedTuple):
    """A node that uses weights, and the block that has them."""

    position: int
    block: Block | None
    is_whole_block: bool


def _spans(nodes: Sequence[Node], module: GraphModule) -> list[tuple[int, int]]:
    """A block that is a module with a graph is one `call` node. Any other lasts until other weights are used."""
    uses = list(_uses(nodes, module))
    spans: list[tuple[int, int]] = []
    for before, use, after in zip([None, *uses], uses, [*uses[1:], None], strict=False):
        if use.block is None:
            continue
        is_continued = before is not None and before.block is use.block and not use.is_whole_block
        start = spans.pop()[0] if is_continued else use.position
        spans.append((start, use.position + 1 if use.is_whole_block or after is None else after.position))
    return spans


def _uses(nodes: Sequence[Node], module: GraphModule) -> Iterator[_Use]:
    block_at = {path: block for block in blocks_of(module) for path in block}
    for position, node in enumerate(nodes):
        paths = [path for path in paths_in(node) if _has_weights(module, path)]
        blocks = {block_at.get(path[:depth]) for path in paths for depth in range(len(path) + 1)} - {None}
        # In a loop, each turn is recomputed by itself. A branch over several blocks likewise has them inside it.
        block = blocks.pop() if len(blocks) == 1 and node.op != "loop" else None
        if paths:
            is_call = node.op == "call" and block == (node.args[0].module,)
            yield _Use(position, block, is_call and isinstance(follow(module, node.args[0].module), GraphModule))


def _has_weights(module: GraphModule, path: Path) -> bool:
    try:
        return any(isinstance(node, nnx.Param) for _, node in walk(follow(module, path)))
    except AttributeError:  # the user has removed it, which the node itself will report
        return False


def run_remat(frame: "Frame", node: Node) -> Any:
    (block,) = node.blocks
    # `verify` and calibration keep the inner values that they watch, and those could not leave a checkpoint.
    if not frame.run.with_gradients or not _is_traced(frame, block) or is_watched(frame.module):
        return _run_block(frame, block)
    try:
        return _checkpointed(frame, node, block)
    except InputError:
        raise
    except (ConversionError, jax.errors.JAXTypeError, flax.errors.TraceContextError) as error:
        cause = str(error).partition("\n")[0]
    # It is no pure function of arrays: it writes to a weight, say, or takes a shape from the data.
    results = _run_block(frame, block)
    message = f"{frame.place()}: `remat=True` leaves out a block that cannot be recomputed. {cause}"
    warnings.warn(message, ConversionWarning, stacklevel=1)
    return results


def _run_block(frame: "Frame", block: Graph) -> Any:
    frame.run.may_remat = False
    try:
        return frame.block(block)
    finally:
        frame.run.may_remat = True


def _is_traced(frame: "Frame", block: Graph) -> bool:
    """Outside all of JAX's transformations there will be no backward pass."""
    inputs = leaves_of([frame.values.get(name) for name in reads(block)])
    if any(isinstance(leaf, Handle) and not leaf.is_concrete for leaf in inputs):
        return True
    return checks.is_traced(frame.module)


def _checkpointed(frame: "Frame", node: Node, block: Graph) -> Any:
    """The function closes over its inputs, so that sizes and masks stay known. It returns all that it changes."""
    run = frame.run
    surroundings = Surroundings(frame, node)
    outcome: dict[str, Any] = {}

    def function() -> Any:
        with surroundings.traced() as inner:
            known_taps = set(run.taps)
            output = _run_block(inner, block)
            taps = {key: run.taps.pop(key) for key in list(run.taps) if key not in known_taps}
            surroundings.note_changes()
            results = output, taps, surroundings.items()
            made = _made_inside(results, surroundings)
            outcome.update(results=nested_map(lambda leaf: leaf, results), made=made, with_gradients=run.with_gradients)
            return [leaf.stored() if isinstance(leaf, Handle) else leaf for leaf in made], surroundings.arrays()

    arrays, changed = recomputed(function)

    outside = _outside(outcome["made"], arrays, surroundings)
    output, taps, items = nested_map(lambda leaf: outside.get(id(leaf), leaf), outcome["results"])
    surroundings.put(items, changed)
    run.taps |= taps
    run.with_gradients = outcome["with_gradients"]
    return output


def _made_inside(results: Any, surroundings: Surroundings) -> list[Any]:
    """The tensors and the ragged values among them that are traced, each once."""

    def is_new(leaf: Any) -> bool:
        if isinstance(leaf, GrowingList):
            raise NeedsValue("it builds a list in a loop")
        if isinstance(leaf, Handle):
            return not (leaf.is_concrete or surroundings.has(leaf))
        return checks.is_traced(leaf)

    return list({id(leaf): leaf for leaf in leaves_of(results) if is_new(leaf)}.values())


def _outside(made: list[Any], arrays: list[Any], surroundings: Surroundings) -> dict[int, Any]:
    """For the id of each value that was made inside, the one that takes its place."""
    replacements: dict[int, Any] = {}
    by_root: dict[int, Handle] = {}
    for value, array in zip(made, arrays, strict=True):
        if not isinstance(value, Handle):
            replacements[id(value)] = array
            continue
        handle = replacements[id(value)] = type(value)(array, value.reordered)
        # A view has become a copy, so a later write to it or to its base must not pass in silence.
        root = value.lineage()[-1]
        twin = root if surroundings.has(root) else by_root.setdefault(id(root), handle)
        if twin is not handle:
            handle.may_be(twin)
    return replacements
