"""Finds the shared Variables that NNX would list under another name than their first one in the source."""

import collections

from flax import nnx

from converters.common.ties import Borrower, Tie, set_ties
from converters.common.trees import Path, follow, walk
from converters.model.interface import GraphModule, set_used_names, used_names


def keep_first_names(model: GraphModule) -> None:
    """For a model that has just been assembled, whose members are still in the source's order."""
    paths = collections.defaultdict[int, list[Path]](list)
    for prefix, node in walk(model):
        if isinstance(node, nnx.Param):
            paths[id(node)].append(tuple(prefix.split(".")[:-1]))

    ties = collections.defaultdict[Path, list[Tie]](list)
    for owner, *others in paths.values():
        # A layer may stand at several paths. `jax.jit` gives each a copy of it, which needs a tie of its own.
        earlier = {id(follow(model, other[:-1])) for other in others if other < owner}
        for other in others:
            layer = follow(model, other[:-1])
            if id(layer) in earlier and isinstance(layer, Borrower) and layer is not follow(model, owner[:-1]):
                around = next(owner[:end] for end in reversed(range(len(owner))) if owner[:end] == other[:end])
                ties[around].append(Tie(owner[len(around) :], other[len(around) :]))
                _mark_as_used(model, owner)
    for path, found in ties.items():
        set_ties(follow(model, path), tuple(found))


def _mark_as_used(model: GraphModule, path: Path) -> None:
    """The layer that holds the weight may never be called itself. To replace it still has an effect."""
    for depth, name in enumerate(path):
        if isinstance(module := follow(model, path[:depth]), GraphModule):
            set_used_names(module, used_names(module) | {name})
