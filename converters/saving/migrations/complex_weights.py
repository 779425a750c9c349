"""Up to format 2 a complex weight was stored as such, and so a step against JAX's gradient climbed the loss.

It becomes a pair of reals, as in a new conversion. Flax's layers cannot compute with those, so they become graphs.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
from flax import nnx

from converters.common.trees import Path, follow
from converters.graph.builder import Builder
from converters.graph.nodes import Argument, Callee, Ref, canonical, substitute
from converters.graph.variables import Member, Weight, origin_of
from converters.layers import PaddedConv
from converters.layouts.slots import PAIRS, SAME, as_pairs
from converters.model.interface import GraphModule, set_graphs, stored_graphs
from converters.model.module import Model
from converters.ops.padding import MODES

_LAYERS = nnx.Linear | nnx.Conv | nnx.ConvTranspose | nnx.Embed


def store_as_pairs(model: GraphModule) -> None:
    modules = [module for _, module in nnx.iter_modules(model) if isinstance(module, GraphModule)]
    members = [(module, name, member) for module in modules for name, member in vars(module).items()]
    layers = {
        id(member): member for *_, member in members if isinstance(member, _LAYERS) and _is_complex(_weight(member))
    }
    held = [member for *_, member in members] + [member for layer in layers.values() for member in vars(layer).values()]
    variables = {id(member): member for member in held if _is_complex(member)}
    if not variables:
        return

    for module in modules:
        change = functools.partial(_relinked, module, variables, layers)
        set_graphs(module, {name: substitute(graph, change) for name, graph in stored_graphs(module).items()})
    graphs = {key: _as_graph(layer) for key, layer in layers.items()}
    for module, name, member in members:
        if id(member) in graphs:
            nnx.Pytree.__setattr__(module, name, graphs[id(member)])
    for variable in variables.values():
        origin = variable.origin
        variable.set_value(as_pairs(origin.layout.to_source(np.asarray(variable.get_value()))))
        variable.set_metadata(origin=dataclasses.replace(origin, layout=PAIRS))


def _is_complex(member: Any) -> bool:
    """A layer that the user has added stays as Flax has it."""
    return isinstance(member, nnx.Param) and origin_of(member) is not None and np.iscomplexobj(member.get_value())


def _weight(layer: Any) -> nnx.Variable:
    return layer.embedding if isinstance(layer, nnx.Embed) else layer.kernel


def _read(path: Path) -> Weight:
    return Weight((path,), PAIRS, axis=0)


def _relinked(module: GraphModule, variables: dict[int, Any], layers: dict[int, Any], leaf: Argument) -> Argument:
    match leaf:
        case Callee(path) if id(follow(module, path)) in layers:
            return Callee(path)
        case Member(path) | Weight([path]) if id(follow(module, path)) in variables:
            is_renamed = id(follow(module, path[:-1])) in layers and path[-1] != "bias"
            return _read((*path[:-1], "weight") if is_renamed else path)
    return leaf


def _as_graph(layer: Any) -> Model:
    members = {"weight": _weight(layer)} | ({} if getattr(layer, "bias", None) is None else {"bias": layer.bias})
    b, x = Builder(), Ref("input")
    weight, bias = _read(("weight",)), _read(("bias",)) if "bias" in members else None
    if isinstance(layer, nnx.Embed):
        padding = getattr(layer, "padding_idx", None)
        y = b.embedding(weight, x, -1 if padding is None else padding)
    elif isinstance(layer, nnx.Linear):
        y = b.emit("fusedops.affine" if layer.kernel.origin.layout == SAME else "linear", x, weight, bias)
    else:
        y = _convolution(b, layer, x, weight, bias)
    methods = {"forward": canonical(b.graph(["input"], y))}
    return Model(type(layer).__name__, members, methods, used=frozenset(members), rngs=None)


def _convolution(b: Builder, layer: Any, x: Argument, weight: Argument, bias: Argument) -> Argument:
    strides, dilation, margins = layer.strides, layer.kernel_dilation, layer.padding
    if isinstance(layer, nnx.ConvTranspose):
        sides = list(zip(layer.kernel_size, dilation, margins, strict=True))
        padding = tuple(step * (size - 1) - before for size, step, (before, _) in sides)
        output_padding = tuple(after - before for before, after in margins)
        return b.convolution(x, weight, bias, strides, padding, dilation, True, output_padding, 1)
    if isinstance(layer, PaddedConv):
        mode = next(name for name, ours in MODES.items() if ours == layer.mode)
        x = b.pad(x, sum(reversed(layer.margins), ()), mode)
    x = b.pad(x, sum(reversed(margins), ()))
    return b.convolution(x, weight, bias, strides, 0, dilation, False, 0, layer.feature_group_count)
