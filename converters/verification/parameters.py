"""Counts the parameters of both sides in the same way. A weight that is held twice, or lost, shows in no output."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import nnx

from converters.common.frameworks import Framework
from converters.graph.variables import origin_of
from converters.model.entries import entries, unused_tensors


class ParameterCounts(NamedTuple):
    """The number of elements in all parameters. A tied one counts once."""

    source: int
    converted: int


def sizes_in(source: Any) -> dict[str, int]:
    """By name, the sizes of the parameters of a module of PyTorch or Paddle."""
    return {name: math.prod(parameter.shape) for name, parameter in source.named_parameters()}


def count(model: nnx.Module, framework: Framework, sizes: Mapping[str, int]) -> ParameterCounts:
    """`sizes` are the source's. What the model rightly keeps in another form than a `Param` counts on neither side.

    That is a tensor which nothing reads, one of integers, or the statistics of a batch norm, which Paddle lists too.
    """
    aside = {name for name, _ in unused_tensors(model, framework)}
    weights: dict[int, int] = {}
    for name, entry in entries(model, framework).items():
        for variable, layout, _ in entry.pieces:
            if not isinstance(variable, nnx.Param):
                aside.add(name)
            elif not entry.is_constant:  # a frozen script has no parameters
                weights[id(variable)] = math.prod(layout.source_shape(variable.shape))
    # A second copy of a weight has no entry of its own.
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param) and (origin := origin_of(node)) and not origin.is_constant:
            weights.setdefault(id(node), node.size)
    return ParameterCounts(sum(size for name, size in sizes.items() if name not in aside), sum(weights.values()))
