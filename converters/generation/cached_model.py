"""Runs a model's own modules on new tokens alone.

A module whose code differs with a cache, as attention's does, has that code as a second graph, `_cached_forward`. In a
copy of the model that graph replaces `forward`, so whatever calls the module reaches it, even a user's wrapper.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array, Int

from converters.common.errors import ConversionError
from converters.common.trees import Path, follow_or_none
from converters.generation.choosing import Logits, Tokens
from converters.graph.nodes import CACHED, Graph
from converters.graph.provenance import DecodingStep
from converters.graph.stacks import stacks_in
from converters.layers import TiedLinear
from converters.layers.watching import watch
from converters.model.interface import GraphModule, graphs_of, kind_of, set_blocks, set_graphs, stack_of, stored_graphs
from converters.model.module import Model
from converters.model.runtime.executor import run_method
from converters.model.runtime.run import to_arrays

_STEP = "step"
"""In a copy, a `_cached_forward` that does not replace `forward`. The root's takes other arguments."""

_TOKEN_BY_TOKEN = (nnx.Linear, TiedLinear, nnx.Embed, nnx.LayerNorm, nnx.RMSNorm, nnx.Dropout)


def cached_graphs(module: Any) -> dict[str, Graph]:
    """By the names of the methods that they replace."""
    graphs = stored_graphs(module).items()
    return {name.removeprefix(CACHED): graph for name, graph in graphs if name.startswith(CACHED)}


def with_cached_graphs(model: Model) -> Model:
    """A copy for `run_step`, which shares the model's Variables."""
    twin = nnx.merge(*nnx.split(model))
    for _, module in nnx.iter_modules(twin):
        if isinstance(module, GraphModule):
            replacements = {_STEP: cached_graphs(twin)["forward"]} if module is twin else cached_graphs(module)
            set_graphs(module, stored_graphs(module) | replacements)
            set_blocks(module, ())  # no gradient is taken, so nothing needs to be computed again
    return twin


def filling_the_cache(model: Model) -> Model:
    """A copy whose `forward` also stores its keys and values, in a cache that is as long as its text."""
    twin = nnx.merge(*nnx.split(model))
    for _, module in list(nnx.iter_modules(twin)):
        if not isinstance(module, GraphModule):
            continue
        set_blocks(module, ())
        graph = cached_graphs(module).get("forward")
        if graph and any(node.op == "fusedops.cached" for node in graph.walk()):
            set_graphs(module, stored_graphs(module) | {_STEP: graph})
            watch(module, functools.partial(_also_with_cache, module))
    return twin


def _also_with_cache(attention: GraphModule, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Of the first run, XLA keeps only the keys and the values. The second has the prompt's own mask."""
    graph = stored_graphs(attention)[_STEP]
    if any(node.op == "stashed" for node in graph.walk()):
        raise ConversionError("its attention reads more of the cache than keys and values")
    run_method(attention, _STEP, *to_arrays((args, {name: x for name, x in kwargs.items() if name in graph.inputs})))
    return call(*args, **kwargs)


def run_step(
    twin: Model, tokens: Tokens, start: Int[Array, ""], slots: Int[Array, " length"], context: Mapping[str, Array]
) -> Logits:
    return getattr(twin, _STEP)(tokens, start, slots, context)  # as a method, which Qwix can see


def unknown_modules(model: Model, step: DecodingStep) -> list[str]:
    """The paths of the modules that a step calls, and that are not known to give the same with a cache as without."""
    return list(dict.fromkeys(".".join(path) for path in _unknown(model, (), step)))


def _unknown(module: Any, path: Path, step: DecodingStep) -> Iterator[Path]:
    if not isinstance(module, GraphModule):
        if not _works_token_by_token(module):
            yield path
        return
    usual, cached = stored_graphs(module), cached_graphs(module)
    # A graph that calls the layers of a list one by one would miss a change to that list.
    has_same_loops = all(set(stacks_in(usual.get(name, g))) <= set(stacks_in(g)) for name, g in cached.items())
    if (kind_of(module), bool(cached)) not in step.known_modules or not has_same_loops:
        yield path
        return
    for inner in _called_by(module, cached or graphs_of(module)):
        yield from _unknown(follow_or_none(module, inner), path + inner, step)


def _called_by(module: GraphModule, graphs: Mapping[str, Graph]) -> dict[Path, None]:
    called: dict[Path, None] = {}
    for graph in graphs.values():
        stacks = stacks_in(graph)
        for path in (node.args[0].module for node in graph.walk() if node.op == "call"):
            layers = (stack_of(follow_or_none(module, path)) or ()) if path in stacks else None
            called |= dict.fromkeys([path] if layers is None else [(*path, layer.name) for layer in layers])
    return called


def _works_token_by_token(layer: Any) -> bool:
    """A user's subclass may do anything, and so may a norm over other axes than the last."""
    if not isinstance(layer, _TOKEN_BY_TOKEN):
        return False
    is_stock = type(layer).__call__.__module__.startswith(("flax.", "fusedops.", "converters."))
    return is_stock and getattr(layer, "reduction_axes", -1) == -1
