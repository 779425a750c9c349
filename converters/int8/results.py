"""Rounds the results of convolutions and of residual sums, which an integer kernel writes as integers."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from flax import nnx

from converters.common.trees import walk
from converters.graph.builder import KEEP, Builder, fresh, rewrite
from converters.graph.nodes import Argument, Node, canonical
from converters.graph.variables import Member
from converters.int8.flow import ROUNDING, Flow, Place, Step, Value, first_paths
from converters.int8.layers import IntegerRange
from converters.model.interface import GraphModule, graphs_of, set_graphs

_RANGES = "int8_ranges"
"""The attribute in which a module keeps the ranges that its graphs round to."""


class Site(NamedTuple):
    """A tensor that a graph rounds: one operand of the node at this place, or else its result."""

    place: Place
    operand: int | None = None


class Plan:
    """Which tensors to round, besides the inputs of layers.

    Attributes:
      rectified: for each site, the limit of the ReLU that alone reads it, or None if there is no such ReLU. A rectified
        result gets the ReLU's range, and rounding to that range then does the ReLU's work.
      origins: for an operand's site, or the id of a layer, the results whose integers it reads unchanged. It must
        share their range, or a runtime would have to convert in between. None stands for any other tensor.
    """

    def __init__(self, model: GraphModule, skipped: Collection[int]) -> None:
        self.rectified: dict[Site, float | None] = {}
        self.origins: dict[Site | int, set[Site | None]] = {}
        self._results: dict[Value, Site] = {}
        skipped_paths = {prefix.removesuffix(".") for prefix, node in walk(model) if id(node) in skipped}
        for step in Flow(model).steps:
            if step.layer is not None and step.inputs:
                self._note_reader(id(step.layer), step, step.inputs[0])
            if isinstance(step.layer, nnx.Conv) and id(step.layer) not in skipped:
                self._add_result(step)
            elif self._is_residual_sum(step) and step.place.module not in skipped_paths:
                for index, operand in enumerate(step.inputs):
                    self.rectified[Site(step.place, index)] = None
                    self._note_reader(Site(step.place, index), step, operand)
                self._add_result(step)

    def _is_residual_sum(self, step: Step) -> bool:
        if step.op != "add" or len(step.inputs) != 2 or step.node.kwargs.get("alpha", 1) != 1:
            return False
        are_activations = all(isinstance(operand, Value) and operand.depends_on_inputs for operand in step.inputs)
        return are_activations and any(self._origin(operand, step) for operand in step.inputs)

    def _add_result(self, step: Step) -> None:
        limits = {reader.rectifier_limit if reader else None for reader in step.result.readers}
        limit = limits.pop() if len(limits) == 1 else None
        site = Site(step.place)
        # A node that runs twice has one range, so a ReLU must follow it both times.
        self.rectified[site] = limit if self.rectified.get(site, limit) == limit else None
        self._results[step.result] = site

    def _note_reader(self, reader: Site | int, step: Step, value: Any) -> None:
        self.origins.setdefault(reader, set()).add(self._origin(value, step))

    def _origin(self, value: Any, reader: Step) -> Site | None:
        is_after_relu = False
        while isinstance(value, Value) and (value.overwritten_at or reader.position) >= reader.position:
            if site := self._results.get(value):
                return None if is_after_relu and self.rectified[site] is None else site
            if value.maker is None or not (value.maker.only_selects or value.maker.rectifier_limit):
                return None
            is_after_relu |= value.maker.rectifier_limit is not None
            value = value.maker.inputs[0]
        return None


def _modules(model: GraphModule) -> dict[str, GraphModule]:
    """A shared one comes once, under its first path."""
    paths = first_paths(model)
    return {paths[id(node)]: node for _, node in walk(model) if isinstance(node, GraphModule)}


def _insert(model: GraphModule, sites: Collection[Site], emit: Callable[..., Argument]) -> None:
    """Passes the tensor at each site through the node that `emit(b, x, module, site)` adds."""

    def rule(module: GraphModule, path: str, method: str, b: Builder, node: Node) -> Argument:
        def at(operand: int | None, x: Argument) -> Argument:
            site = Site(place, operand)
            return emit(b, x, module, site) if site in sites else x

        place = Place(path, method, node.target)
        if Site(place) not in sites:
            return KEEP
        name = fresh(str(node.target))  # the source's name for the tensor stays with the node that computes it
        if node.op == "call":
            return at(None, b.emit("call", *node.args, **node.kwargs, into=name))
        total = at(None, b.add(at(0, node.args[0]), at(1, node.args[1]), into=name))
        return b.copy_(node.args[0], total) if node.op == "add_" else total

    modules = _modules(model)
    for path in sorted({site.place.module for site in sites}):
        module = modules[path]
        graphs = graphs_of(module)
        for method, graph in graphs.items():
            rewritten = rewrite(graph, functools.partial(rule, module, path, method), blocks=True)
            graphs[method] = canonical(rewritten, keeps_stems=True)  # so that equal blocks stay equal
        set_graphs(module, graphs)


def observing(model: GraphModule, observers: Mapping[Site, Callable[..., None]]) -> Any:
    """A copy of `model` that shows each site's tensor to its observer."""
    twin = nnx.clone(model)
    _insert(twin, observers, lambda b, x, module, site: b.emit("fusedops.observe", x, observers[site]))
    return twin


def add_rounding(model: GraphModule, ranges: Mapping[Site, IntegerRange]) -> None:
    def emit(b: Builder, x: Argument, module: GraphModule, site: Site) -> Argument:
        if _RANGES not in vars(module):
            nnx.Module.__setattr__(module, _RANGES, nnx.List())  # a `Model` would warn that no graph calls it
        kept = vars(module)[_RANGES]
        kept.append(ranges[site])
        return b.emit(ROUNDING, x, Member((_RANGES, str(len(kept) - 1))))

    _insert(model, ranges, emit)


def remove_rounding(model: GraphModule) -> None:
    def rule(b: Builder, node: Node) -> Argument:
        return node.args[0] if node.op == ROUNDING else KEEP

    for module in _modules(model).values():
        if _RANGES in vars(module):
            set_graphs(module, {name: rewrite(graph, rule, blocks=True) for name, graph in graphs_of(module).items()})
            delattr(module, _RANGES)
