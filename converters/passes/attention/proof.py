"""Proves that an outline is multi-head attention.

There are many ways to split and join heads, and some that look right and are not. So instead of matching operators,
it numbers the elements of each projection, runs the graph's own views on the numbers, and checks where they land.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from converters.graph.dataflow import Dataflow, arguments
from converters.graph.nodes import Argument, Node, Ref, leaves
from converters.graph.units import Part, Shape, Tensor
from converters.ops.registry import pure_form
from converters.passes.attention.outline import (
    FUSED,
    SOFTMAX,
    Branch,
    Mismatch,
    Outline,
    Projection,
    dropout_rate,
    is_scaling,
    operand,
    require,
)
from converters.passes.attention.probe import Probe, serials
from converters.runtime.handles import Handle


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int


_TRIALS = Sizes(3, 5, 7), Sizes(2, 11, 17)
"""Each size changes by another amount, so that none can pass for a constant, or for another size plus one."""


class Piece(NamedTuple):
    tensor: Tensor
    part: Part


@dataclasses.dataclass(frozen=True)
class Proof:
    """What an outline computes, in the terms of the fused layer."""

    batch_first: bool
    width: int
    heads: int
    weights: tuple[Piece, ...]
    biases: tuple[Piece | None, ...]
    learned_rows: tuple[Tensor, ...]
    add_zero_attn: bool
    mask_heads: tuple[int | None, ...]
    """For each mask, the number of heads if its scores have batch and heads on one axis."""
    weights_rank: int
    joined: Node
    """The view that has the heads side by side again."""
    is_swapped: bool
    """Whether that has batch and length in the other order than the inputs."""
    is_flat: bool
    """Whether it has them on one axis."""


class Trial(NamedTuple):
    sizes: Sizes
    probe: Probe
    proof: Proof


def prove(flow: Dataflow, outline: Outline, shapes: Mapping[str, Shape]) -> list[Trial]:
    """Two trials at different sizes that agree. Raises `Mismatch` if there are none."""
    for batch_first, rounds in _candidates(outline, shapes):
        try:
            trials = [_trial(flow, outline, shapes, batch_first, sizes) for sizes in rounds]
        except Mismatch:
            continue
        if trials[0].proof == trials[1].proof:
            return trials
    raise Mismatch


def _candidates(outline: Outline, shapes: Mapping[str, Shape]) -> Iterator[tuple[bool, list[Sizes]]]:
    """From the most general sizes to those that the file fixes."""
    query, key, value = (branch.projection.x for branch in outline.branches)
    require(all(isinstance(x, Ref) for x in (query, key, value)))
    stated = [shapes.get(x.name, ()) for x in (query, key)]
    for is_fixed, same_length, batch_first in itertools.product((False, True), (False, True), (True, False)):
        if (query in (key, value) and not same_length) or (is_fixed and not all(len(s) == 3 for s in stated)):
            continue
        rounds = [trial._replace(keys=trial.queries) if same_length else trial for trial in _TRIALS]
        if is_fixed:
            known = stated[0][not batch_first], stated[0][batch_first], stated[1][batch_first]
            rounds = [Sizes(*(k if isinstance(k, int) else n for k, n in zip(known, s, strict=True))) for s in rounds]
        yield batch_first, rounds


def _stored_root(flow: Dataflow, argument: Argument) -> Tensor:
    while node := flow.producer(argument, "chunk", "split", "split_with_sizes", "slice", "narrow", "getitem"):
        argument = node.args[0]
    require(isinstance(argument, Tensor))
    return argument


def _rows(probe: Probe, argument: Argument, axis: int, rank: int) -> tuple[Tensor, np.ndarray]:
    """The stored tensor that a weight or a bias is cut from, and the output features of it that are left."""
    tensor = _stored_root(probe.flow, argument)
    shape = tensor.array.shape
    require(len(shape) == rank)
    rows = serials(shape[axis]).reshape([-1 if other == axis else 1 for other in range(rank)])
    probe.values[tensor] = Handle(np.broadcast_to(rows, shape))
    left = np.moveaxis(probe.array(argument), axis, 0)
    require(left.shape[1:] == shape[:axis] + shape[axis + 1 :] and left.size)
    return tensor, left.reshape(len(left), -1)[:, 0]


def _piece(tensor: Tensor, rows: np.ndarray, axis: int) -> Piece:
    width, total = len(rows), tensor.array.shape[axis]
    require(total % width == rows[0] % width == 0 and (rows == rows[0] + np.arange(width)).all())
    return Piece(tensor, Part(axis if total > width else 0, int(rows[0]) // width, total // width))


def _output_axis(projection: Projection) -> int:
    return int(projection.framework == "paddle")


def _skip(probe: Probe, node: Node) -> None:
    """Lets the serial numbers through a step that changes only values."""
    probe.give(node, probe.array(operand(node)))


def _factor(probe: Probe, node: Node) -> float:
    factor = probe.scalar(node.args[1])
    require(factor > 0)
    _skip(probe, node)
    return factor if pure_form(node.op) == "mul" else 1 / factor


def _learned_row(probe: Probe, branch: Branch) -> Tensor | None:
    """The stored row that is appended to the keys or the values. Its elements get the numbers -1, -2 and so on."""
    for step in (step for step in branch.steps if step.op == "cat"):
        for item in leaves(step.args[0][1:]):
            node = probe.flow.producer(item, "repeat", "expand")
            if node is not None and isinstance(row := node.args[0], Tensor):
                probe.values[row] = Handle(-serials(*row.array.shape, start=1))
                return row
    return None


def _trial(flow: Dataflow, outline: Outline, shapes: Mapping[str, Shape], batch_first: bool, sizes: Sizes) -> Trial:
    batch, queries, keys = sizes
    projections = [branch.projection for branch in outline.branches]

    def laid_out(length: int, width: int) -> tuple[int, int, int]:
        return (batch, length, width) if batch_first else (length, batch, width)

    inputs: dict[Ref, tuple[int, ...]] = {}
    for found, length in zip(projections, (queries, keys, keys), strict=True):
        stored = _stored_root(flow, found.weight).array.shape
        require(len(stored) == 2)
        shape = laid_out(length, stored[1 - _output_axis(found)])
        require(inputs.setdefault(found.x, shape) == shape)
    probe = Probe(flow, shapes, inputs)
    probe.inner = {*outline.nodes, *outline.after}
    width = inputs[projections[0].x][2]

    numbered, cuts = {}, {}
    for found in projections:
        cuts[found] = _rows(probe, found.weight, _output_axis(found), 2)
        numbered[found] = serials(*inputs[found.x][:2], len(cuts[found][1]), start=1)
        probe.give(found.node, numbered[found])
    learned = [_learned_row(probe, branch) for branch in outline.branches[1:]]
    scalings = [step for branch in outline.branches for step in branch.steps if is_scaling(step)]
    require(len(set(scalings)) == len(scalings))
    scale = math.prod(_factor(probe, step) for step in scalings)

    query, key, value = (probe.array(branch.end) for branch in outline.branches)
    require(query.ndim == key.ndim == value.ndim in (3, 4) and query.shape[-1] and width % query.shape[-1] == 0)
    key = key if outline.first_product.op == FUSED else key.swapaxes(-1, -2)
    depth = query.shape[-1]
    heads, extra = width // depth, key.shape[-2] - keys
    leading = (batch, heads) if query.ndim == 4 else (batch * heads,)
    add_zero_attn = extra - bool(learned[0])
    require(add_zero_attn in (0, 1) and bool(learned[0]) == bool(learned[1]))

    weights, biases = [], []
    for index, (found, array) in enumerate(zip(projections, (query, key, value), strict=True)):
        whole = numbered[found] if batch_first else numbered[found].swapaxes(0, 1)
        start = int(array.flat[0]) - 1
        require(0 <= start <= whole.shape[2] - width)
        appended = [-serials(width, start=1)] * bool(learned[0]) + [np.zeros(width, int)] * add_zero_attn
        rows = [np.broadcast_to(row, (batch, 1, width)) for row in appended if index]
        expected = np.concatenate([whole[..., start : start + width], *rows], 1).reshape(batch, -1, heads, depth)
        require(np.array_equal(array, expected.swapaxes(1, 2).reshape(*leading, -1, depth)))
        weights.append(_piece(cuts[found][0], cuts[found][1][start : start + width], _output_axis(found)))
        bias = None if found.bias is None else _rows(probe, found.bias, 0, 1)
        require(bias is None or len(bias[1]) == whole.shape[2])
        biases.append(bias and _piece(bias[0], bias[1][start : start + width], 0))

    plane = queries, keys + extra
    factor, mask_heads, weights_rank = _middle(probe, outline, (batch, heads), leading, plane, depth)
    require(math.isclose(scale * factor, depth**-0.5, rel_tol=1e-6))

    result = serials(batch, heads, queries, depth)
    probe.give(outline.second_product, result.reshape(*leading, queries, depth))
    joined = _joined(probe, outline, result.swapaxes(1, 2).reshape(batch, queries, width), batch_first)
    learned_rows = tuple(row for row in learned if row)
    found_parts = tuple(weights), tuple(biases), learned_rows, bool(add_zero_attn), mask_heads, weights_rank
    return Trial(sizes, probe, Proof(batch_first, width, heads, *found_parts, *joined))


def _middle(
    probe: Probe, outline: Outline, full: tuple[int, int], leading: tuple[int, ...], plane: tuple[int, int], depth: int
) -> tuple[float, tuple[int | None, ...], int]:
    """Checks the steps between the products. Returns their scale, the masks' heads, and the rank of the weights."""
    first, masked = outline.first_product, {mask.node for mask in outline.masks}
    if first.op == FUSED:
        scale = arguments(first)["scale"]
        heads = (None if len(leading) == 2 else full[1],) * len(masked)
        return depth**-0.5 if scale is None else probe.scalar(scale), heads, len(leading) + 2
    scores = serials(*leading, *plane)
    probe.give(first, scores)
    scale = probe.scalar(arguments(first)["alpha"]) if first.op == "baddbmm" else 1.0
    ranks, array = [scores.ndim] * (first in masked), scores
    for node in outline.middle:
        if is_scaling(node):
            scale *= _factor(probe, node)
        elif node in masked or node.op in SOFTMAX or dropout_rate(node) is not None:
            probe.give(node, array)
            ranks += [array.ndim] * (node in masked)
            require(node.op not in SOFTMAX or arguments(node)["dim"] in (-1, array.ndim - 1))
        array = probe.array(Ref(str(node.target)))
        require(array.shape in ((*full, *plane), (math.prod(full), *plane)) and (array.ravel() == scores.ravel()).all())
    require(array.shape == scores.shape)
    return scale, tuple(None if rank == 4 else full[1] for rank in ranks), scores.ndim


def _joined(probe: Probe, outline: Outline, expected: np.ndarray, batch_first: bool) -> tuple[Node, bool, bool]:
    """The last view that has the layer's output, in either order and perhaps flat."""
    found, expected = None, expected if batch_first else expected.swapaxes(0, 1)
    for node in (outline.second_product, *outline.after):
        try:
            array = probe.array(Ref(str(node.target)))
        except Mismatch:
            break
        for is_swapped, is_flat in itertools.product((True, False), repeat=2):
            form = expected.swapaxes(0, 1) if is_swapped else expected
            if np.array_equal(array, form.reshape(-1, form.shape[2]) if is_flat else form):
                found = node, is_swapped, is_flat
    if found is None:
        raise Mismatch
    return found
