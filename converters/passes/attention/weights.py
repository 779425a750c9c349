"""Finds which part of which stored tensor a projection uses. A source often keeps all three in one."""

from typing import NamedTuple

import numpy as np

from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Argument
from converters.graph.units import WHOLE, Part, Tensor
from converters.model.runtime.handles import Handle
from converters.passes.attention.candidate import Projection
from converters.passes.attention.core import require
from converters.passes.attention.probe import Probe, serials


class TensorPart(NamedTuple):
    tensor: Tensor
    part: Part


def stored_root(flow: Dataflow, argument: Argument) -> Tensor:
    while node := flow.producer(argument, "chunk", "split", "split_with_sizes", "slice", "narrow", "getitem"):
        argument = node.args[0]
    require(isinstance(argument, Tensor))
    return argument


def output_rows(probe: Probe, argument: Argument, axis: int, rank: int) -> tuple[Tensor, np.ndarray]:
    """The stored tensor that a weight or a bias is cut from, and the output features of it that are left."""
    tensor = stored_root(probe.flow, argument)
    shape = tensor.array.shape
    require(len(shape) == rank)
    # Fill the tensor with the numbers of its output features, and see which of them the graph's slices keep.
    rows = serials(shape[axis]).reshape([-1 if other == axis else 1 for other in range(rank)])
    probe.values[tensor] = Handle(np.broadcast_to(rows, shape))
    left = np.moveaxis(probe.array(argument), axis, 0)
    require(left.shape[1:] == shape[:axis] + shape[axis + 1 :] and left.size)
    return tensor, left.reshape(len(left), -1)[:, 0]


def tensor_part(tensor: Tensor, rows: np.ndarray, axis: int) -> TensorPart:
    """`rows` must be one of several equal runs along `axis`, such as the middle third."""
    width, total = len(rows), tensor.array.shape[axis]
    require(total % width == 0 and rows[0] % width == 0)
    require(np.array_equal(rows, rows[0] + np.arange(width)))
    if total == width:
        return TensorPart(tensor, WHOLE)
    return TensorPart(tensor, Part(axis=axis, piece=int(rows[0]) // width, pieces=total // width))


def bias_part(probe: Probe, projection: Projection, all_features: int, features: slice) -> TensorPart | None:
    if projection.bias is None:
        return None
    bias, rows = output_rows(probe, projection.bias, axis=0, rank=1)
    require(len(rows) == all_features)
    return tensor_part(bias, rows[features], axis=0)
