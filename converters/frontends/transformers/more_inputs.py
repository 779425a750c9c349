"""Adds three inputs that the capture did without: `inputs_embeds`, `logits_to_keep` and `num_items_in_batch`.

Each changes one step of the graphs. That change is first made to the source by a hook, and is kept only if the source
then computes what it does with the input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from converters.frontends.transformers.running import Inputs, are_equal, parameters_of, try_to_run
from converters.frontends.transformers.stand_ins import ordinary_token
from converters.graph import handing_down
from converters.graph.builder import KEEP, Builder, fresh, rewrite
from converters.graph.dataflow import Dataflow, argument, number, with_argument
from converters.graph.handing_down import (
    Place,
    graph_of,
    hand_down,
    make_optional,
    set_graph,
    ways_to,
    with_input,
    with_nodes,
)
from converters.graph.nodes import Argument, Callee, Graph, Items, Node, Ref, reads, stem
from converters.graph.optional import Default, given_or_default
from converters.graph.units import Unit

_EMBEDS, _KEPT, _ITEMS = "inputs_embeds", "logits_to_keep", "num_items_in_batch"
_MEAN, _SUM = 1, 2
_ANY_COUNT = 0.4
"""No batch has so many labels."""


def _way_to_holder(root: Unit, module: Any, find_layer: Callable[[], Any]) -> list[Place]:
    """The calls that lead to the first layer of that class and with that weight. Empty if there is none."""
    try:
        layer = find_layer()
    except NotImplementedError:
        return []
    holders = {
        root.descend(path.split("."))
        for path, other in module.named_modules()
        if path and type(other) is type(layer) and getattr(other, "weight", None) is getattr(layer, "weight", ())
    }
    return next(ways_to(Callee(root), holders.__contains__), [])


def _called_at(place: Place, root: Unit, module: Any) -> Any:
    path = next(path for path, unit in root.walk() if unit is place.node.args[0].module)
    return module.get_submodule(".".join(path))


def _gives_the_same(module: Any, expected: Any, inputs: Inputs) -> bool:
    outputs = None if expected is None else try_to_run(module, inputs)
    return outputs is not None and are_equal(expected, outputs)


def add_embeddings(root: Unit, module: Any, inputs: Inputs) -> None:
    """They take the place of the embedded ids. Code that reads only the ids' shape gets ids of any token."""
    ids = inputs.get("input_ids")
    if _EMBEDS in inputs or _EMBEDS not in parameters_of(module) or getattr(ids, "ndim", None) != 2:
        return
    way = _way_to_holder(root, module, module.get_input_embeddings)
    if not way or not all(_passes_no_embeddings(place) for place in way[:-1]):
        return
    token = ordinary_token(module)
    if not (steps := _embedding_steps(way[-1], _called_at(way[-1], root, module), module, inputs, token)):
        return

    given, owner, b = hand_down(way, _EMBEDS), way[-1].caller, Builder()
    last = steps[-1].replace(target=fresh())
    embedded = Graph((), (*steps[:-1], last), Ref(str(last.target)))
    b.emit("if", b.emit("__is__", given, None), embedded, Graph((), (), given), into=steps[-1].target)
    set_graph(owner, with_nodes(graph_of(owner), steps, b.nodes))

    def any_ids(b: Builder, inputs: handing_down.Inputs) -> Argument:
        if _EMBEDS not in inputs:
            return None
        block, embeddings = Builder(), inputs[_EMBEDS]
        shape = Items(block.size(embeddings, axis) for axis in (0, 1))
        default = Default(block.graph([embeddings.name], block.full(shape, token, dtype="int64")), (embeddings.name,))
        return given_or_default(b, inputs["input_ids"].name, [default], {})

    make_optional(Callee(root), "input_ids", any_ids)
    b = Builder()
    is_omitted = [b.emit("__is__", Ref(name), None) for name in ("input_ids", _EMBEDS)]
    b.emit("_assert", b.any(Items(is_omitted)), "it takes either `input_ids` or `inputs_embeds`, but got both.")
    b.check_rank(_EMBEDS, Ref(_EMBEDS), 3)
    root.methods["forward"] = root.methods["forward"].replace(nodes=(*b.nodes, *root.methods["forward"].nodes))


def _passes_no_embeddings(place: Place) -> bool:
    called = graph_of(place.node.args[0])
    return _EMBEDS not in map(stem, called.inputs) or _EMBEDS in called.fixed


def _embedding_steps(place: Place, layer: Any, module: Any, inputs: Inputs, token: int) -> list[Node]:
    """The nodes whose result `inputs_embeds` replaces: the layer's call, and in some models a scaling of its result."""
    candidates = [([place.node], 1.0)]
    scaling = Dataflow(graph_of(place.caller)).only_user(place.node)
    if scaling and scaling.op == "mul" and (factor := number(scaling.args[1])):
        candidates.append(([place.node, scaling], factor))

    ids = inputs["input_ids"]
    # With some padding, since a model that cannot see the ids may turn to the mask.
    if getattr(mask := inputs.get("attention_mask"), "shape", None) == ids.shape:
        inputs = inputs | {"attention_mask": torch.ones_like(mask).index_fill(1, ids.new_tensor(ids.shape[1] - 1), 0)}
    with torch.no_grad():
        embeddings = layer(ids).roll(1, -1) * candidates[-1][1]  # those of no token
    expected = try_to_run(module, inputs | {"input_ids": None, _EMBEDS: embeddings})
    for steps, factor in candidates:
        first = iter([embeddings / factor])  # a decoder may call the layer again
        with layer.register_forward_hook(lambda *_, first=first: next(first, None)):
            if _gives_the_same(module, expected, inputs | {"input_ids": torch.full_like(ids, token)}):
                return steps
    return []


def add_kept_logits(root: Unit, module: Any, inputs: Inputs) -> None:
    """The head gets only the last tokens, or those at the given places."""
    way = _way_to_holder(root, module, module.get_output_embeddings) if _KEPT in parameters_of(module) else []
    if _KEPT in inputs or not way or len(way[0].node.args) < 2:
        return
    expected = try_to_run(module, inputs | {_KEPT: 1})
    with _called_at(way[0], root, module).register_forward_pre_hook(lambda _, args: (args[0][:, -1:], *args[1:])):
        if not _gives_the_same(module, expected, inputs):
            return

    (graph, kept), call = with_input(root.methods["forward"], _KEPT, 0), way[0].node
    b, last, chosen = Builder(), Builder(), Builder()
    by_count = last.graph((), last.slice(call.args[1], 1, last.neg(kept), None))
    advice = "Under `jit`, close over a number instead of passing it in."
    chosen.check_guard(chosen.eq(chosen.dim(kept), 1), f"{_KEPT} is a Python number or a vector", advice)
    by_places = chosen.graph((), chosen.index(call.args[1], Items((None, kept))))
    hidden = b.emit("if", b.isinstance(kept, ("int",)), by_count, by_places)
    new_call = call.replace(args=(call.args[0], hidden, *call.args[2:]))
    root.methods["forward"] = with_nodes(graph, [call], [*b.nodes, new_call])


class _DividingBy(TorchFunctionMode):
    """Makes each cross entropy divide its sum by this count."""

    def __init__(self, count: float) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.cross_entropy and kwargs.get("reduction") == "mean":
            return func(*args, **kwargs | {"reduction": "sum"}) / self._count
        return func(*args, **kwargs)


def add_item_count(root: Unit, module: Any, inputs: Inputs) -> None:
    """The loss becomes a sum that is divided by it. A model that ignores it takes it too, as its source does."""
    if _ITEMS in inputs or (expected := try_to_run(module, inputs | {_ITEMS: _ANY_COUNT})) is None:
        return
    graph, count = with_input(root.methods["forward"], _ITEMS)

    def divided(b: Builder, node: Node) -> Argument:
        if node.op != "cross_entropy_loss" or argument(node, "reduction") != _MEAN:
            return KEEP
        mean, total = Builder(), Builder()
        by_count = total.graph((), total.div(total.add_node(with_argument(node, "reduction", _SUM)), count))
        return b.emit("if", b.emit("__is__", count, None), mean.graph((), mean.add_node(node)), by_count)

    with _DividingBy(_ANY_COUNT):
        divides = _gives_the_same(module, expected, inputs)
    changed = rewrite(graph, divided, blocks=True)
    if divides and count.name in reads(changed):
        root.methods["forward"] = changed
    elif _gives_the_same(module, expected, inputs):
        root.methods["forward"] = graph
