"""Whether a module can run inside a trace of its own, which no value may leave but as a result or in a Variable."""

import functools

from flax import nnx

from converters.common.trees import walk
from converters.graph.nodes import CACHED, Graph
from converters.layers.qwix_weights import is_being_set_up
from converters.layers.watching import is_watched
from converters.model.interface import stored_graphs
from converters.ops.draws import Rehearsal

_KEEP_VALUES = frozenset({"fusedops.cached", "fusedops.observe"})
_KNOWN_PACKAGES = ("converters", "fusedops", "flax", "jax", "numpy")
"""Other code may keep what it sees in Python objects."""


def can_trace_apart(module: nnx.Module, trusts_code: bool = False) -> bool:
    """`trusts_code` says that the code of the user's in it keeps no values."""
    if is_being_set_up(module):
        return False
    parts = [part for _, part in walk(module)]
    if is_watched(module) or any(isinstance(part, Rehearsal) for part in parts):  # `verify` notes each draw
        return False
    modules = [part for part in parts if isinstance(part, nnx.Module)]
    # Qwix makes a subclass for the model that it returns.
    own_classes = {getattr(cls, "_unquantized_type", cls) for cls in map(type, modules)}
    classes = {cls for own in own_classes for cls in own.__mro__ if issubclass(cls, nnx.Module)}
    code = (*classes, *(part for part in parts if callable(part) and not isinstance(part, nnx.Module | nnx.Variable)))
    is_known = all(str(getattr(each, "__module__", "")).partition(".")[0] in _KNOWN_PACKAGES for each in code)
    return (is_known or trusts_code) and not any(map(_keeps_values, graphs_in(module)))


def graphs_in(module: nnx.Module) -> list[Graph]:
    """Those for `generate` do not count: it runs a copy of the model, in which they have the others' names."""
    methods = (method for _, inner in walk(module) for method in stored_graphs(inner).items())
    return [graph for name, graph in methods if not name.startswith(CACHED)]


@functools.lru_cache(maxsize=1024)
def _keeps_values(graph: Graph) -> bool:
    return any(node.op in _KEEP_VALUES for node in graph.walk())
