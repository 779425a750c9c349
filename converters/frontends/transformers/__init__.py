"""Captures a model of Hugging Face's transformers. It relies on that library's conventions, and on no architecture.

| File | Job |
|---|---|
| `reading.py` | Has transformers read the model |
| `peft_layers.py` | Takes PEFT's adapters out of it |
| `describing.py`, `checkpoint_layout.py` | Note what `save_pretrained` will need |
| `restacking.py` | Finds the config for a changed stack of blocks |
| `examples.py` | Makes example inputs |
| `stand_ins.py` | Finds the value that is as good as leaving out a mask or the token types |
| `defaults.py` | Writes the graphs that fill in the inputs that a call leaves out |
| `optional_masks.py` | Lets a block take None for its mask |
| `positions.py` | Finds the most tokens that the model takes |
| `rules.py` | Finds what its `generate` does beyond continuing a prompt |
| `decoding.py` | Captures a step of generation, as more methods of the same modules |
| `losses.py` | Finds a form of the loss that can be captured |
| `patches.py` | Holds all that a capture changes in transformers |
| `running.py` | Runs the model for the others |
"""

import contextlib
import dataclasses
from typing import Any

import torch
from transformers.utils import ModelOutput, find_labels

from converters.common.caveats import Caveat, listed
from converters.common.errors import ConversionError
from converters.frontends.observing import CAPTURE_LOCK
from converters.frontends.signatures import Methods
from converters.frontends.torch import live
from converters.frontends.torch.live.exporting import quietly
from converters.frontends.torch.live.inputs import Example, example_for
from converters.frontends.torch.live.methods import calling, inputs_for
from converters.frontends.transformers.decoding import capture_step
from converters.frontends.transformers.defaults import decoder_inputs_for, defaults_of
from converters.frontends.transformers.describing import describe
from converters.frontends.transformers.examples import example_inputs
from converters.frontends.transformers.losses import problem_type_of, with_padded_ctc_targets
from converters.frontends.transformers.optional_masks import make_masks_optional
from converters.frontends.transformers.patches import (
    reading_omitted_masks,
    with_stateless_longrope,
    without_cache,
    without_idle_masks,
)
from converters.frontends.transformers.positions import length_limits
from converters.frontends.transformers.running import Inputs, are_equal, encoding_once, parameters_of, try_to_run
from converters.frontends.transformers.stand_ins import FILL_VALUES, StandIn, stand_in_for
from converters.graph.builder import Builder
from converters.graph.dataflow import Dataflow
from converters.graph.nodes import Graph, Node, Ref
from converters.graph.optional import with_defaults, with_other_output
from converters.graph.units import Unit

_OWN_BOOKKEEPING = "attribute `_output_capturing_hooks_installed`, but"
"""From the caveat for a flag that transformers sets when it first returns hidden states. No result depends on it."""


def capture(
    module: Any, args: tuple, kwargs: dict[str, Any], dynamic_shapes: Any, methods: Methods, may_generate: bool
) -> Unit:
    """Captures the model with all its example inputs, and then makes those optional that the source can do without."""
    with CAPTURE_LOCK, with_stateless_longrope(module):
        if not (args or kwargs):
            kwargs = example_inputs(module, (), {})
        if dynamic_shapes is None:
            with quietly():
                kwargs = kwargs | decoder_inputs_for(module, example_for(module, args, kwargs, None).by_name)
        example = example_for(module, args, kwargs, dynamic_shapes)

        masks = [name for name in FILL_VALUES if name in example.by_name]
        with encoding_once(module):
            stand_ins = {name: stand_in_for(module, name, example.by_name) for name in masks}
        marked = [name for name, stand_in in stand_ins.items() if stand_in is StandIn.MARKED]
        example = _with_integers(example, marked)
        own_inputs = {name: inputs_for(module, name, own, example) for name, own in methods.items()}
        with without_idle_masks(module), reading_omitted_masks(module) if marked else contextlib.nullcontext():
            root = _capture_most(module, example.args, example.kwargs, example.dynamic_shapes, own_inputs)

        inputs = {name: x for name, x in example.by_name.items() if name in root.methods["forward"].inputs}
        with quietly(), encoding_once(module):
            root.methods["forward"] = _called_as_the_source(root.methods["forward"], module, inputs, stand_ins)
            step = capture_step(module, inputs, root) if may_generate else None
            for name, own in own_inputs.items():
                with calling(module, name):
                    root.methods[name] = _with_optional_inputs(root.methods[name], module, *own)
        make_masks_optional(root, module, inputs)
    root.caveats = [caveat for caveat in root.caveats if _OWN_BOOKKEEPING not in caveat.text]
    assert root.source is not None
    root.source = dataclasses.replace(root.source, pretrained=describe(module)._replace(decoding_step=step))
    return root


def _with_optional_inputs(graph: Graph, module: Any, args: tuple, kwargs: Inputs) -> Graph:
    """For another method than `forward`. Its capture may not have read a mask of `OMITTED`."""
    inputs = example_for(module, args, kwargs, None).by_name
    stand_ins = {name: stand_in_for(module, name, inputs) for name in FILL_VALUES if name in inputs}
    usable = {name: None if stand_in is StandIn.MARKED else stand_in for name, stand_in in stand_ins.items()}
    return _called_as_the_source(graph, module, inputs, usable)


def _with_integers(example: Example, names: list[str]) -> Example:
    """A graph that is captured with a boolean mask could not be passed one of `OMITTED`."""
    inputs = {name: x.long() if name in names else x for name, x in example.by_name.items()}
    args = tuple(inputs.pop(name) for name in example.names)
    return example._replace(args=args, kwargs=inputs)


def _capture_most(module: Any, args: tuple, kwargs: Inputs, dynamic_shapes: Any, methods: Methods) -> Unit:
    """If the code for the loss cannot be captured, the model is still of use without it."""
    labels = [name for name in find_labels(type(module)) if name in kwargs]
    try:
        with with_padded_ctc_targets(module, kwargs), without_cache(module):
            return live.capture(module, args, kwargs, dynamic_shapes, methods)
    except ConversionError as error:
        if not labels:
            raise
        cause = str(error).partition("\n")[0]

    # A classifier that is not told its kind of problem may look at the labels' values to choose a loss.
    if not args and (problem_type := problem_type_of(module, kwargs)):
        with without_cache(module):
            module.config.problem_type = problem_type
            return _capture_most(module, args, kwargs, dynamic_shapes, methods)

    kwargs = {name: x for name, x in kwargs.items() if name not in labels}
    root = _capture_most(module, args, kwargs, dynamic_shapes, methods)
    text = f"it takes no {listed([f'`{name}`' for name in labels])}, so compute the loss from its outputs. {cause}"
    root.caveats.append(Caveat(("",), text))
    return root


def _called_as_the_source(graph: Graph, module: Any, inputs: Inputs, stand_ins: dict[str, StandIn | None]) -> Graph:
    labels = [name for name in find_labels(type(module)) if isinstance(inputs.get(name), torch.Tensor)]
    required = {name: x for name, x in inputs.items() if name not in FILL_VALUES and name not in labels}
    if (outputs := try_to_run(module, required)) is None:
        return graph

    limits = length_limits(module, required).items()
    checks = [Node("check_length", (name, Ref(name), limit)) for name, limit in limits]
    graph = graph.replace(nodes=(*checks, *graph.nodes))

    graph, without_loss = _with_fields_of(outputs, graph)
    graph = with_defaults(graph, defaults_of(module, graph, inputs, labels, required, stand_ins))
    # The defaults read the other inputs' shapes, before the graph's own checks could refuse a list.
    tensors = [name for name, x in inputs.items() if isinstance(x, torch.Tensor)]
    checks = [Node("check_rank", (name, Ref(name), inputs[name].ndim)) for name in tensors]
    graph = graph.replace(nodes=(*checks, *graph.nodes))
    if labels:
        graph = with_other_output(graph, labels, without_loss)
    if _ignores_token_types(module, required, outputs) and "token_type_ids" not in graph.inputs:
        # A tokenizer may give them all the same.
        defaults = {**graph.defaults, "token_type_ids": None}
        graph = graph.replace(inputs=(*graph.inputs, "token_type_ids"), defaults=defaults)
    return graph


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
