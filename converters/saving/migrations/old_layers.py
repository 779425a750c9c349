"""The layers that earlier releases made of operators, even where that took the weights from their paths."""

import re
from typing import NamedTuple

from flax import nnx

from converters.common.trees import Path, follow
from converters.graph.dataflow import argument, operator_of
from converters.graph.nodes import Argument, Node
from converters.graph.variables import Member, Weight
from converters.model.interface import GraphModule
from converters.ops.recurrent import CELLS, split_by_cell

_NORM = {"weight": "scale", "bias": "bias"}
_PRODUCT = {"weight": "kernel", "bias": "bias"}
_LAYERS = {
    "batch_norm": ("batch_norm", _NORM | {"running_mean": "mean", "running_var": "var", "batches": "batches"}),
    "(layer|rms|group|instance)_norm": ("norm", _NORM),
    "linear|fusedops.affine": ("linear", _PRODUCT),
    r"_?convolution(_mode)?|conv(_transpose)?\dd": ("conv", _PRODUCT),
    "embedding": ("embedding", {"weight": "embedding"}),
}
"""By the operators' names: the name of their layer, and its names for their parameters."""


class OldWeight(NamedTuple):
    variable: nnx.Variable
    path: Path
    """Inside the layer."""
    is_kernel: bool
    """Whether the layer had its inputs and outputs last, where the operator takes its outputs first."""


class OldLayer(NamedTuple):
    name: str
    """What it was called if it was added to a module."""
    weights: list[OldWeight]


def old_layer(module: GraphModule, node: Node) -> OldLayer | None:
    """None unless the node is such an operator, and reads Variables of `module` as they are."""
    name, arguments = _recurrent(node) if node.op in CELLS else _single(node)
    weights = []
    for inner, value in arguments.items():
        match value:
            case Member(path) | Weight([path]):
                is_kernel = inner[-1].startswith("kernel") and node.op != "fusedops.affine"
                weights.append(OldWeight(follow(module, path), inner, is_kernel))
    return OldLayer(name, weights) if weights else None


def _single(node: Node) -> tuple[str, dict[Path, Argument]]:
    for pattern, (name, attributes) in _LAYERS.items():
        if re.fullmatch(pattern, node.op) and (operator := operator_of(node)):
            taken = [parameter for parameter in attributes if parameter in operator.signature.parameters]
            return name, {(attributes[parameter],): argument(node, parameter) for parameter in taken}
    return "", {}


def _recurrent(node: Node) -> tuple[str, dict[Path, Argument]]:
    params, *settings = (argument(node, name) for name in ("params", "has_biases", "num_layers", "bidirectional"))
    is_known = isinstance(params, tuple) and all(isinstance(setting, int) for setting in settings)
    return node.op.partition("_")[0], {
        ("cells", str(row), name.replace("weight", "kernel")): value
        for row, cell in enumerate(split_by_cell(params, *settings) if is_known else ())
        for name, value in cell._asdict().items()
    }
