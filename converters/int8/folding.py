"""Folds each batch norm into the layer before it, where the graphs show that this changes nothing."""

import collections
from collections.abc import Collection, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from converters.common.trees import follow, walk
from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Callee, leaves
from converters.graph.provenance import UnusedTensor
from converters.graph.variables import Member, Weight, origin_of
from converters.layers import Identity
from converters.layouts.namings import Naming, namings_of, set_namings
from converters.layouts.slots import SAME
from converters.model.entries import names_by_variable
from converters.model.interface import graphs_of, set_unused_tensors, unused_tensors_of
from converters.model.module import Model
from fusedops import StaticBatchNorm
from fusedops.batchnorm import Normalization


def fold_batch_norms(model: Model, ranks: dict[int, set[int]], skipped: Collection[int]) -> None:
    """In place. `ranks` has the numbers of axes that each layer's input was seen with, by the layer's id."""
    for owner, layer, norm_call in list(_pairs(model)):
        norm, axis = follow(owner, norm_call.module), norm_call.channel_axis
        # A linear layer's features are last, and an unbatched convolution's are first.
        is_aligned = axis == 1 and ranks.get(id(layer)) == {layer.kernel.ndim}
        if is_aligned and id(layer) not in skipped and id(norm) not in skipped and norm.axis == -1:
            names = names_by_variable(owner)
            if layer.bias is None:
                _keep_name_of_bias(owner, layer, norm, names)
            identity = _fold(layer, norm, names, ".".join(norm_call.module))
            setattr(follow(owner, norm_call.module[:-1]), norm_call.module[-1], identity)


def _pairs(model: Model) -> Iterator[tuple[Model, Any, Callee]]:
    """Each layer whose only call feeds only the only call of a batch norm, and whose weights nothing else reads."""
    containers = [module for _, module in nnx.iter_modules(model) if isinstance(module, Model)]
    uses = collections.Counter(id(node) for _, node in walk(model) if isinstance(node, nnx.Variable))
    for owner in containers:
        for leaf in leaves(tuple(graphs_of(owner).values())):
            match leaf:
                case Callee(path) | Member(path):
                    uses[id(follow(owner, path))] += 1
                case Weight(paths):
                    uses.update(id(follow(owner, path)) for path in paths)

    def is_private(module: nnx.Module) -> bool:
        return all(uses[id(node)] == 1 for _, node in walk(module) if isinstance(node, nnx.Module | nnx.Variable))

    for owner in containers:
        for flow in map(Dataflow, graphs_of(owner).values()):
            for node in flow.graph.nodes:
                before = flow.producer(node.args[1], "call") if node.op == "call" and len(node.args) == 2 else None
                if before is None or flow.only_user(before) is not node:
                    continue
                layer, norm = (follow(owner, call.args[0].module) for call in (before, node))
                fits = isinstance(layer, nnx.Linear | nnx.Conv | nnx.ConvTranspose) and isinstance(norm, Normalization)
                # Folding makes a bias, and the source needs a place to take it back.
                has_bias = fits and (layer.bias is not None or norm.bias is not None)
                if has_bias and is_private(layer) and is_private(norm):
                    yield owner, layer, node.args[0]


def _keep_name_of_bias(owner: Model, layer: Any, norm: Any, names: dict[int, list[str]]) -> None:
    """The layer is about to get the norm's bias, which the source still has in the norm."""
    if not ((origin := origin_of(norm.bias)) and origin.name):
        path = next(prefix for prefix, node in walk(owner) if node is layer)
        naming = Naming((f"{path}bias",), tuple(names[id(norm.bias)]), SAME, rank=1)
        set_namings(owner, (*namings_of(owner), naming))


def _fold(layer: Any, norm: Normalization, names: dict[int, list[str]], path: str) -> Identity:
    """Changes `layer`. What takes the norm's place holds the tensors that make the source's norm do nothing."""
    folded = StaticBatchNorm.fold_into(norm, layer)  # type: ignore[arg-type]
    layer.kernel.set_value(folded.kernel[...])
    neutral = [(norm.mean, 0), (norm.var, 1 - norm.epsilon), (norm.scale, 1), (getattr(norm, "batches", None), 0)]
    if layer.bias is None:
        layer.bias, layer.use_bias = nnx.data(norm.bias), True
    else:
        neutral.append((norm.bias, 0))
    layer.bias.set_value(jnp.asarray(folded.bias[...], layer.bias.dtype))
    identity, unused = Identity(), list(unused_tensors_of(norm))
    for variable, value in neutral:
        if variable is not None and (origin := origin_of(variable)):
            array = origin.layout.to_source(np.full(variable.shape, value, origin.dtype))
            name = origin.name or names[id(variable)][0].removeprefix(f"{path}.")
            unused.append(UnusedTensor.of(name, array, is_local=not origin.name))
    set_unused_tensors(identity, tuple(unused))
    return identity
