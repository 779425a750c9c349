"""Turns a method that was captured with all its inputs into one that is called as the source is."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

import torch
from transformers.utils import ModelOutput, find_labels

from converters.frontends.signatures import positional_parameters
from converters.frontends.transformers.defaults import defaults_of
from converters.frontends.transformers.more_inputs import add_embeddings, add_item_count, add_kept_logits
from converters.frontends.transformers.positions import Numbering, length_limits, make_positions_optional
from converters.frontends.transformers.running import Inputs, are_equal, parameters_of, try_to_run
from converters.frontends.transformers.stand_ins import FILL_VALUES, StandIn, ids_for, stand_in_for
from converters.graph.builder import Builder
from converters.graph.dataflow import Dataflow
from converters.graph.handing_down import graph_of, make_optional, reaches, set_graph, with_input
from converters.graph.nodes import Callee, Graph, Node, Ref
from converters.graph.optional import Default, filled_with, given_or_default, with_defaults, with_other_output
from converters.graph.units import Unit
from converters.ops.given_masks import CHOSEN
from converters.passes.classes import for_any_classes


def call_as_the_source(
    method: Callee, module: Any, inputs: Inputs, numbering: Numbering | None, packs: bool | None
) -> None:
    """Calling `module` must run that method. `inputs` are its examples. `positions.py` finds the last two."""
    root, is_forward = method.module, method.method == "forward"
    labels = [name for name in find_labels(type(module)) if isinstance(inputs.get(name), torch.Tensor)]
    optional = {*FILL_VALUES, *labels, *(["position_ids"] if numbering else [])}
    required = {name: x for name, x in inputs.items() if name not in optional}
    if numbering is not None:
        make_positions_optional(method, numbering)
    if (outputs := try_to_run(module, required)) is None:
        return

    if is_forward:
        add_kept_logits(root, module, required)
    stand_ins = {name: stand_in_for(module, name, inputs) for name in FILL_VALUES if name in inputs}
    defaults = defaults_of(module, graph_of(method), inputs, labels, required, stand_ins, packs)
    of_any_form = _hand_down_masks(method, inputs, stand_ins, defaults) if packs is not None else []
    if packs and "attention_mask" not in of_any_form and _fill_mask_beside_builders(method, inputs, stand_ins):
        del defaults["attention_mask"]

    graph = for_any_classes(graph_of(method), root.shapes)
    graph, without_loss = _with_fields_of(outputs, graph)
    graph = _checked_by(_length_checks(module, required, graph), graph)
    graph = with_defaults(graph, {name: choices for name, choices in defaults.items() if name not in of_any_form})
    set_graph(method, with_other_output(graph, labels, without_loss) if labels else graph)
    if is_forward and labels:
        add_item_count(root, module, inputs)
    if is_forward:
        add_embeddings(root, module, inputs)

    # The defaults read the other inputs' shapes, before the graph's own checks could refuse a list.
    tensors = [name for name, x in inputs.items() if isinstance(x, torch.Tensor) and name not in of_any_form]
    checks = [Node("check_rank", (name, Ref(name), inputs[name].ndim)) for name in tensors]
    graph = _checked_by(checks, graph_of(method))
    if "token_type_ids" not in graph.inputs and _ignores_token_types(module, required, outputs):
        graph, _ = with_input(graph, "token_type_ids")  # a tokenizer may give them all the same
    set_graph(method, graph)
    if is_forward:
        _order_inputs(root, inspect.signature(module.forward), examples=inputs)


def _hand_down_masks(
    method: Callee, inputs: Inputs, stand_ins: Mapping[str, StandIn | None], defaults: Mapping[str, list[Default]]
) -> list[str]:
    """Returns the masks that only transformers' builders read. Those need no default, and may have four axes."""
    handed = []
    for name in ("attention_mask", "decoder_attention_mask"):
        if stand_ins.get(name) is not StandIn.FILLED or any(choice.if_given for choice in defaults[name]):
            continue
        has_like = getattr(inputs.get(ids_for(name)), "shape", None) == inputs[name].shape
        if has_like and make_optional(method, name, fill=lambda *_: None, like=ids_for(name)):
            handed.append(name)
    return handed


def _fill_mask_beside_builders(method: Callee, inputs: Inputs, stand_ins: Mapping[str, StandIn | None]) -> bool:
    """A row is packed only if the builders get no mask. Other code, such as a router's loss, then gets ones."""
    name, ids = "attention_mask", inputs.get("input_ids")
    if stand_ins.get(name) is not StandIn.FILLED or getattr(ids, "shape", None) != inputs[name].shape:
        return False
    ones = filled_with(1, str(inputs[name].dtype).removeprefix("torch."), [("input_ids", 0), ("input_ids", 1)])

    def fill(b: Builder, own: Mapping[str, Ref]) -> Ref | None:
        return given_or_default(b, own[name].name, [ones], own) if "input_ids" in own else None

    return make_optional(method, name, fill, like="input_ids") and reaches(graph_of(method), name, CHOSEN)


def _checked_by(checks: Collection[Node], graph: Graph) -> Graph:
    return graph.replace(nodes=(*checks, *graph.nodes))


def _length_checks(module: Any, required: Inputs, graph: Graph) -> list[Node]:
    b = Builder()
    for name, limit in length_limits(module, required).items():
        # A packed row may be longer, since each of its documents starts again.
        is_packable = name == "input_ids" and "position_ids" in graph.inputs
        b.check_length(name, Ref(name), limit, **({"positions": Ref("position_ids")} if is_packable else {}))
    return b.nodes


def _with_fields_of(outputs: Any, graph: Graph) -> tuple[Graph, Graph]:
    """Gives the graph's result the fields that are None. Also returns how to make `outputs`, which have no loss."""
    result = Dataflow(graph).producer(graph.output, "fields")
    if result is None or not isinstance(outputs, ModelOutput):
        is_tuple = isinstance(graph.output, tuple) and isinstance(outputs, tuple)
        return graph, Graph((), (), graph.output[-len(outputs) :] if is_tuple else graph.output)
    declared = tuple(field.name for field in dataclasses.fields(outputs))
    nodes = (node.replace(args=(*node.args, declared)) if node is result else node for node in graph.nodes)
    b = Builder()
    fields = b.fields(tuple((name, value) for name, value in result.args[0] if name in outputs), declared)
    return graph.replace(nodes=tuple(nodes)), b.graph((), fields)


def _ignores_token_types(module: Any, inputs: Inputs, outputs: Any) -> bool:
    if not isinstance(inputs.get("input_ids"), torch.Tensor) or "token_type_ids" in parameters_of(module):
        return False
    return are_equal(outputs, try_to_run(module, inputs | {"token_type_ids": torch.ones_like(inputs["input_ids"])}))


def _order_inputs(root: Unit, signature: inspect.Signature, examples: Collection[str]) -> None:
    """Puts the inputs that have been added in the source's order. An export still needs only the `examples`."""
    assert root.source is not None
    graph = root.methods["forward"]
    places = {name: place for place, name in enumerate(signature.parameters)}
    # The capture may have added an underscore to a name.
    names = sorted(graph.inputs, key=lambda name: places.get(name, places.get(name[:-1], len(places))))
    root.methods["forward"] = graph.replace(inputs=tuple(names))
    declared = tuple(
        spec for spec in root.source.signature.inputs if spec.name != "position_ids" or spec.name in examples
    )
    root.source = root.source.with_signature(parameters=positional_parameters(signature, names), inputs=declared)
