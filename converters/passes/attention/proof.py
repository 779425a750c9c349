"""Proves that a candidate is multi-head attention.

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
from converters.graph.nodes import Node, Ref, leaves
from converters.graph.units import Shape, Tensor
from converters.model.runtime.handles import Handle
from converters.ops.registry import pure_form
from converters.ops.spelled_attention import SOFTMAXES
from converters.passes.attention.candidate import Branch, Candidate, Projection, dropout_rate, is_scaling
from converters.passes.attention.core import FUSED, Mismatch, operand, require
from converters.passes.attention.probe import Probe, serials
from converters.passes.attention.weights import TensorPart, bias_part, output_rows, stored_root, tensor_part


class Sizes(NamedTuple):
    batch: int
    queries: int
    keys: int


_TRIALS = Sizes(3, 5, 7), Sizes(2, 11, 17)
"""Each size changes by another amount, so that none can pass for a constant, or for another size plus one."""


@dataclasses.dataclass(frozen=True)
class Proof:
    """What a candidate computes, in the terms of the fused layer."""

    batch_first: bool
    width: int
    heads: int
    weights: tuple[TensorPart, ...]
    biases: tuple[TensorPart | None, ...]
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


def prove(flow: Dataflow, candidate: Candidate, shapes: Mapping[str, Shape]) -> list[Trial]:
    """Two trials at different sizes that agree. Raises `Mismatch` if there are none."""
    for batch_first, rounds in _sizes_to_try(candidate, shapes):
        try:
            trials = [_trial(flow, candidate, shapes, batch_first, sizes) for sizes in rounds]
        except Mismatch:
            continue
        if trials[0].proof == trials[1].proof:
            return trials
    raise Mismatch


def _sizes_to_try(candidate: Candidate, shapes: Mapping[str, Shape]) -> Iterator[tuple[bool, list[Sizes]]]:
    """Pairs of trials, each with whether the batch comes first. From the most general to those that the file fixes."""
    query, key, value = (branch.projection.x for branch in candidate.branches)
    require(all(isinstance(x, Ref) for x in (query, key, value)))
    query_shape, key_shape = shapes.get(query.name, ()), shapes.get(key.name, ())
    for is_fixed, same_length, batch_first in itertools.product((False, True), (False, True), (True, False)):
        if query in (key, value) and not same_length:  # in self-attention, there are as many keys as queries
            continue
        rounds = [trial._replace(keys=trial.queries) if same_length else trial for trial in _TRIALS]
        if not is_fixed:
            yield batch_first, rounds
        elif len(query_shape) == len(key_shape) == 3:
            batch_axis, length_axis = (0, 1) if batch_first else (1, 0)
            stated = {
                "batch": query_shape[batch_axis],
                "queries": query_shape[length_axis],
                "keys": key_shape[length_axis],
            }
            fixed = {name: size for name, size in stated.items() if isinstance(size, int)}
            yield batch_first, [sizes._replace(**fixed) for sizes in rounds]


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


class _Heads(NamedTuple):
    """How the operands of the first product are laid out in one trial."""

    number: int
    depth: int
    leading: tuple[int, ...]
    """The axes before the length: the batch and the heads, or both on one axis."""
    appended_keys: int


def _trial(flow: Dataflow, candidate: Candidate, shapes: Mapping[str, Shape], batch_first: bool, sizes: Sizes) -> Trial:
    """Runs the candidate at these sizes, and raises `Mismatch` unless it does just what the fused layer would."""
    query_branch, key_branch, value_branch = candidate.branches
    probe = Probe(flow, shapes, _input_shapes(flow, candidate, batch_first, sizes))
    probe.inner = {*candidate.nodes, *candidate.after}
    width = probe.assumed[query_branch.projection.x][2]

    # Give each element of each projection's result a number of its own. Scaling would change those, so it is skipped.
    numbered = {branch.projection: _number_result(probe, branch.projection) for branch in candidate.branches}
    key_row, value_row = _learned_row(probe, key_branch), _learned_row(probe, value_branch)
    scalings = [step for branch in candidate.branches for step in branch.steps if is_scaling(step)]
    require(len(set(scalings)) == len(scalings))  # a step that two branches share would scale the scores twice
    scale_before = math.prod(_factor(probe, step) for step in scalings)

    # Run the views up to the products. The shapes that arrive tell the number of heads.
    query, key, value = (probe.array(branch.end) for branch in candidate.branches)
    require(query.ndim == key.ndim == value.ndim and query.ndim in (3, 4))
    if candidate.first_product.op != FUSED:
        key = key.swapaxes(-1, -2)  # a plain product takes the keys transposed
    depth = query.shape[-1]
    require(depth and width % depth == 0)
    count = width // depth
    leading = (sizes.batch, count) if query.ndim == 4 else (sizes.batch * count,)
    heads = _Heads(count, depth, leading, appended_keys=key.shape[-2] - sizes.keys)

    # `add_bias_kv` and `add_zero_attn` each append a row to the keys and the values, never to the queries.
    require((key_row is None) == (value_row is None))
    extra_rows = [-serials(width, start=1)] if key_row else []
    add_zero_attn = heads.appended_keys == len(extra_rows) + 1
    if add_zero_attn:
        extra_rows.append(np.zeros(width, int))
    require(heads.appended_keys == len(extra_rows))

    # Each number must have landed where the fused layer would put it.
    weights, biases = [], []
    for branch, arrived, rows in zip(
        candidate.branches, (query, key, value), ([], extra_rows, extra_rows), strict=True
    ):
        result = numbered[branch.projection]
        by_batch = result.numbers if batch_first else result.numbers.swapaxes(0, 1)
        features = _check_split(by_batch, arrived, rows, heads)
        weights.append(tensor_part(result.weight, result.weight_rows[features], branch.projection.output_axis))
        biases.append(bias_part(probe, branch.projection, by_batch.shape[2], features))

    middle = _check_middle(probe, candidate, sizes, heads)
    require(math.isclose(scale_before * middle.scale, depth**-0.5, rel_tol=1e-6))

    joined = _find_joined(probe, candidate, sizes, heads, batch_first)
    proof = Proof(
        batch_first=batch_first,
        width=width,
        heads=count,
        weights=tuple(weights),
        biases=tuple(biases),
        learned_rows=(key_row, value_row) if key_row and value_row else (),
        add_zero_attn=add_zero_attn,
        mask_heads=middle.mask_heads,
        weights_rank=len(leading) + 2,
        joined=joined.node,
        is_swapped=joined.is_swapped,
        is_flat=joined.is_flat,
    )
    return Trial(sizes, probe, proof)


def _input_shapes(flow: Dataflow, candidate: Candidate, batch_first: bool, sizes: Sizes) -> dict[Ref, tuple[int, ...]]:
    shapes: dict[Ref, tuple[int, ...]] = {}
    for branch, length in zip(candidate.branches, (sizes.queries, sizes.keys, sizes.keys), strict=True):
        projection = branch.projection
        weight = stored_root(flow, projection.weight).array
        require(weight.ndim == 2)
        features = weight.shape[1 - projection.output_axis]
        shape = (sizes.batch, length, features) if batch_first else (length, sizes.batch, features)
        require(shapes.setdefault(projection.x, shape) == shape)  # an input that is used twice has one shape
    return shapes


class _NumberedResult(NamedTuple):
    numbers: np.ndarray
    """Shaped as the projection's result, and counting from 1."""
    weight: Tensor
    weight_rows: np.ndarray
    """For each feature of the result, the output feature of `weight` that makes it."""


def _number_result(probe: Probe, projection: Projection) -> _NumberedResult:
    weight, weight_rows = output_rows(probe, projection.weight, projection.output_axis, rank=2)
    numbers = serials(*probe.assumed[projection.x][:2], len(weight_rows), start=1)
    probe.give(projection.node, numbers)
    return _NumberedResult(numbers, weight, weight_rows)


def _check_split(numbers: np.ndarray, arrived: np.ndarray, extra_rows: list[np.ndarray], heads: _Heads) -> slice:
    """Checks that `arrived` is a run of the features of `numbers`, split into heads. Returns which features those are.

    One projection may make the query, the key and the value side by side, so the run need not be all of them.
    """
    batch, _, features = numbers.shape
    width = heads.number * heads.depth
    start = int(arrived.flat[0]) - 1
    require(0 <= start <= features - width)
    appended = [np.broadcast_to(row, (batch, 1, width)) for row in extra_rows]
    sequence = np.concatenate([numbers[..., start : start + width], *appended], axis=1)
    by_head = sequence.reshape(batch, -1, heads.number, heads.depth).swapaxes(1, 2)
    require(np.array_equal(arrived, by_head.reshape(*heads.leading, -1, heads.depth)))
    return slice(start, start + width)


class _Middle(NamedTuple):
    scale: float
    mask_heads: tuple[int | None, ...]


def _check_middle(probe: Probe, candidate: Candidate, sizes: Sizes, heads: _Heads) -> _Middle:
    """Checks that the steps between the products only scale, mask and normalise the scores, and leave them in order."""
    first = candidate.first_product
    masked = {mask.node for mask in candidate.masks}

    def mask_heads(rank: int) -> int | None:
        return None if rank == 4 else heads.number

    if first.op == FUSED:
        given = arguments(first)["scale"]
        scale = heads.depth**-0.5 if given is None else probe.scalar(given)
        return _Middle(scale, (mask_heads(len(heads.leading) + 2),) * len(masked))

    plane = sizes.queries, sizes.keys + heads.appended_keys
    allowed_shapes = (sizes.batch, heads.number, *plane), (sizes.batch * heads.number, *plane)
    scores = array = serials(*heads.leading, *plane)
    probe.give(first, scores)
    scale = probe.scalar(arguments(first)["alpha"]) if first.op == "baddbmm" else 1.0
    ranks_at_masks = [scores.ndim] if first in masked else []
    for node in candidate.middle:
        if is_scaling(node):
            scale *= _factor(probe, node)
        elif node in masked:
            probe.give(node, array)
            ranks_at_masks.append(array.ndim)
        elif node.op in SOFTMAXES:
            probe.give(node, array)
            require(arguments(node)["dim"] in (-1, array.ndim - 1))
        elif dropout_rate(node) is not None:
            probe.give(node, array)
        array = probe.array(Ref(str(node.target)))
        require(array.shape in allowed_shapes and np.array_equal(array.ravel(), scores.ravel()))
    require(array.shape == scores.shape)
    return _Middle(scale, tuple(map(mask_heads, ranks_at_masks)))


class _Joined(NamedTuple):
    node: Node
    is_swapped: bool
    is_flat: bool


def _find_joined(probe: Probe, candidate: Candidate, sizes: Sizes, heads: _Heads, batch_first: bool) -> _Joined:
    """The last view after the second product that has the heads side by side, as the layer's output does."""
    result = serials(sizes.batch, heads.number, sizes.queries, heads.depth)
    probe.give(candidate.second_product, result.reshape(*heads.leading, sizes.queries, heads.depth))
    expected = result.swapaxes(1, 2).reshape(sizes.batch, sizes.queries, -1)
    if not batch_first:
        expected = expected.swapaxes(0, 1)

    found = None
    for node in (candidate.second_product, *candidate.after):
        try:
            array = probe.array(Ref(str(node.target)))
        except Mismatch:
            break
        # Where several forms fit, as they do for a batch of one, a later one in this order wins.
        for is_swapped, is_flat in itertools.product((True, False), repeat=2):
            form: np.ndarray = expected.swapaxes(0, 1) if is_swapped else expected
            if is_flat:
                form = form.reshape(-1, form.shape[2])
            if np.array_equal(array, form):
                found = _Joined(node, is_swapped, is_flat)
    if found is None:
        raise Mismatch
    return found
